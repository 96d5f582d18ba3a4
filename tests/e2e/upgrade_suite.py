"""Work that a released binary started continues under this build.

It needs that binary, so it is not collected by default:
RELEASED_BINARY=path/to/tunnel tests/run tests/e2e/upgrade_suite.py
"""

import json
import os
import signal
import threading
from collections import Counter
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest
import random_tables
from harness import wait_until
from mock_bucket import kill_after_checkpoint
from proxies import MarkerProxy, TcpProxy
from tree_migration import kill_running_process

RELEASED_BINARY = Path(os.environ["RELEASED_BINARY"]).resolve()
ROW_COUNT = 400_000
CSV_TEXT = random_tables.generate_csv(range(ROW_COUNT))
TEXT_OPTIONS = [
    *["--field-delimiter", ",", "--record-delimiter", "\\n", "--header", "true"],
    *["--null-indicator", "\\N", "--null-indicator", 'é"', "--charset", "utf-8"],
    *["--quote", '"', "--escape", "\\", "--decimal-separator", "."],
    *["--date-format-pattern", "dd/MM/yyyy HH:mm", "--time-zone", "Asia/Tokyo"],
]


@pytest.fixture
def released_cli(tunnel):
    return tunnel.with_binary(RELEASED_BINARY)


@pytest.mark.parametrize(
    ("target", "mode"),
    [
        ("t", []),
        ("t/p=a", ["--overwrite"]),
        ("t", ["--overwrite=dynamic"]),
        ("t", ["--overwrite=all"]),
    ],
)
def test_label_is_recognized_in_both_directions(tunnel, released_cli, target, mode):
    released_cli("sql", "CREATE TABLE t (n INT, s STRING) PARTITIONED BY (p STRING)")
    path = tunnel.write_file("a.csv", "n,s,p\n1,x,a\n2,,a\n")
    for label, first_cli, second_cli in [("a", released_cli, tunnel), ("b", tunnel, released_cli)]:
        command = ["upload", path, target, *mode, "--label", label]
        original = first_cli.run_json(*command)
        repeated = second_cli.run_json(*command)
        assert (original["duplicate"], repeated["duplicate"]) == (False, True)
        assert repeated["version"] == original["version"]


def test_open_sessions_and_tokens_continue(tunnel, released_cli):
    released_cli("upload", tunnel.write_numbers("a.csv", [1]), "t", "--create")
    token = released_cli("token", "create", "etl", "--grant", "write:*.*").strip()
    upload = released_cli.create_session("t", "--overwrite", "--label", "job")
    download = released_cli.create_session("t", "--download")
    released_cli("upload", "-", "t", "--session", upload, "--block-id", 0, stdin="2\n")

    remote_cli = tunnel.start_server().with_env(TUNNEL_TOKEN=token)
    remote_cli("upload", "-", "t", "--session", upload, "--block-id", 0, stdin="2\n")
    remote_cli("upload", "-", "t", "--session", upload, "--block-id", 1, stdin="3\n")
    remote_cli("session", "commit", upload, "--blocks", "0-1")
    assert remote_cli.download_column("t") == [2, 3]
    assert remote_cli.download_column("t", "--session", download) == [1]


@pytest.mark.parametrize("options", [[], TEXT_OPTIONS], ids=["default", "text options"])
def test_shards_from_both_binaries_share_one_input(tunnel, released_cli, options):
    released_cli("sql", "CREATE TABLE t (n BIGINT, s STRING)")
    session = released_cli.create_session("t")
    path = tunnel.write_file("a.csv", CSV_TEXT)
    for shard, cli in [("0/2", released_cli), ("1/2", tunnel)]:
        cli("upload", path, "t", "--session", session, "--shard", shard, *options)
    tunnel("session", "commit", session, "--all")
    assert tunnel.download_column("t") == list(range(ROW_COUNT))


def test_parquet_shards_from_both_binaries_share_one_input(tunnel, released_cli):
    released_cli("upload", tunnel.write_file("a.csv", CSV_TEXT), "t", "--create")
    released_cli("download", "t", "a.parquet")
    session = released_cli.create_session("t", "--overwrite")
    for shard, cli in [("0/2", released_cli), ("0/2", tunnel), ("1/2", tunnel)]:
        cli("upload", "a.parquet", "t", "--session", session, "--shard", shard)
    tunnel("session", "commit", session, "--all")
    assert tunnel.download_column("t") == list(range(ROW_COUNT))


def kill_at_stall(remote_cli, command, proxy, is_ready=lambda: True):
    process = remote_cli.with_env(TUNNEL_ENDPOINT=proxy.url).start(*command)
    wait_until(lambda: proxy.stalled.is_set() and is_ready())
    process.kill()
    assert process.wait() == -signal.SIGKILL


@pytest.mark.parametrize("resume_method", ["same command", "resume"])
@pytest.mark.parametrize("options", [[], TEXT_OPTIONS], ids=["default", "text options"])
def test_interrupted_upload_resumes(tunnel, released_cli, options, resume_method):
    released_remote = released_cli.start_server()
    released_remote("sql", "CREATE TABLE t (n BIGINT, s STRING)")
    path = tunnel.write_file("a.csv", CSV_TEXT.replace("\n7,", "\nseven,"))
    command = ["upload", path, "t", "-bs", 1, "-dbr", "true", *options]
    proxy = TcpProxy(released_remote.url, stall_after_bytes=len(CSV_TEXT) / 3)
    kill_at_stall(released_remote, command, proxy)
    kill_running_process(released_remote.server)

    result = tunnel.start_server().run_json(*(["resume"] if resume_method == "resume" else command))
    assert result["resumed_blocks"] > 0 and result["bad_records"] == 1
    assert tunnel.download_column("t") == [n for n in range(ROW_COUNT) if n != 7]


def test_interrupted_upload_of_a_large_row_group_resumes(tunnel, released_cli):
    released_remote = released_cli.start_server()
    released_remote("sql", "CREATE TABLE t (n BIGINT, x DOUBLE)")
    rows = duckdb.sql(
        "SELECT i AS n, hash(i)::DOUBLE AS x FROM range(3000000) t(i)"
    ).to_arrow_table()
    pq.write_table(rows, tunnel.directory / "a.parquet", row_group_size=len(rows))
    proxy = TcpProxy(released_remote.url, stall_after_bytes=15e6)
    kill_at_stall(released_remote, ["upload", "a.parquet", "t"], proxy)
    kill_running_process(released_remote.server)

    assert tunnel.start_server().run_json("resume")["resumed_blocks"] > 0
    assert tunnel.download_arrow("t").equals(rows)


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_interrupted_download_resumes(tunnel, released_cli, name):
    csv_text = random_tables.generate_csv(range(4 * ROW_COUNT))
    released_remote = released_cli.start_server()
    released_remote("upload", tunnel.write_file("a.csv", csv_text), "t", "--create", "-bs", 2)
    stored_bytes = released_remote.run_json("describe", "t")["bytes"]
    partial_file = tunnel.directory / f"{name}.tunnel-partial"

    def is_partly_written():
        return partial_file.exists() and partial_file.stat().st_size > stored_bytes / 2

    command = ["download", "t", name]
    late_file = sorted(Path(released_remote.get_location("t")).glob("*.parquet"))[-2].read_bytes()
    markers = [late_file[offset : offset + 32] for offset in (50_000, 60_000, 70_000)]
    stalling_proxy = MarkerProxy(released_remote.url, markers)
    kill_at_stall(released_remote, command, stalling_proxy, is_partly_written)
    proxy = TcpProxy(tunnel.start_server().url)
    tunnel.with_env(TUNNEL_ENDPOINT=proxy.url)(*command)
    assert proxy.byte_counts["down"] < stored_bytes * 0.9
    tunnel("upload", name, "copy", "--create")
    assert tunnel("download", "copy", "-") == csv_text


def test_interrupted_delete_resumes(tunnel, mock_bucket):
    cli = tunnel.with_env(TUNNEL_HISTORY=str(tunnel.directory / "history"))
    keys = [f"d/{n:06}" for n in range(20_000)]
    mock_bucket.fill(keys)
    key_file = cli.write_file("keys", "".join(f"{key}\n" for key in keys))
    command = ["delete-objects", "s3://b/d/", "--keys-from", key_file, "--yes"]
    kill_after_checkpoint(cli.with_binary(RELEASED_BINARY), mock_bucket, command, keys[9500])
    assert cli.run_json(*command)["deleted"] == len(keys)
    assert not mock_bucket.keys and mock_bucket.delete_counts[keys[0]] == 1


def test_interrupted_tree_copy_resumes(s3_migration):
    files = s3_migration.source.fill({f"ann/{n}": b"%d" % n for n in range(20)})
    written_keys = []
    released = threading.Event()

    def intercept(request):
        if request.command == "PUT":
            written_keys.append(request.key)
            if len(written_keys) == 11:
                released.wait()

    s3_migration.add_proxy(intercept)
    released_cli = s3_migration.tunnel.with_binary(RELEASED_BINARY)
    process = released_cli.start(*s3_migration.command, "--workers", 1)
    wait_until(lambda: len(written_keys) == 11)
    kill_running_process(process)
    s3_migration.tunnel("resume")
    released.set()
    assert Counter(written_keys) == Counter([*files, written_keys[10]])
    assert s3_migration.destination.read_all() == files


def test_tree_migration_with_locked_owner_continues(migration):
    files = migration.source.fill({"ann/1": b"1", "bob/2": b"2"})
    released_cli = migration.tunnel.with_binary(RELEASED_BINARY)
    failing_hooks = migration.build_hook_args(switch='[ "$TUNNEL_OWNER" != ann ]')
    released_cli.assert_fails(*migration.command, *failing_hooks, "--json", exit_code=3)
    assert json.loads(released_cli.stdout)["owners"]["locked"] == 1

    assert migration.get_owner_states() == {"ann": "locked", "bob": "switched"}
    assert migration(*migration.build_hook_args())["files"] == 0
    assert migration.get_owner_states() == {"ann": "switched", "bob": "switched"}
    assert migration.get_hook_calls("bob") == ["lock", "switch", "unlock"]
    assert migration.destination.read_all() == files
