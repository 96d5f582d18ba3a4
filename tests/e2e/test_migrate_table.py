"""Moving a table between stores while it is in use."""

import itertools
import shutil
import signal
import threading
from pathlib import Path

import pyarrow as pa
import pytest
import random_tables
import wire
from deltalake import DeltaTable, write_deltalake
from harness import wait_until
from live_workload import LiveWorkload
from proxies import S3Proxy
from wire import pb


def configure_stores(client, **stores):
    lines = "".join(f'{name} = "{location}"\n' for name, location in stores.items())
    config = f"[stores]\n{lines}"
    configured = client.with_env(TUNNEL_CONFIG=str(client.write_file("stores.toml", config)))
    configured.config = config
    return configured


@pytest.fixture
def disk_cli(tunnel):
    """An embedded server with a second store on disk, named `cold`."""
    return configure_stores(tunnel, cold=tunnel.directory / "cold")


@pytest.fixture
def mixed_cli(tunnel, minio, bucket):
    """An embedded server on disk, with a second store in MinIO, named `cold`."""
    client = tunnel.with_env(AWS_ENDPOINT_URL=minio.meta.endpoint_url)
    return configure_stores(client, cold=f"s3://{bucket}/cold")


def list_parquet_files(directory):
    return [path for path in Path(directory).rglob("*.parquet") if "_delta_log" not in path.parts]


def start_slow_migration(client):
    """Starts moving a table of four files, and returns once some of them are verified."""
    client("sql", "CREATE TABLE t (n BIGINT, s STRING)")
    for rows in [range(10), range(10, 2_000), range(2_000, 2_010), range(2_010, 60_000)]:
        client("upload", client.write_file("a.csv", random_tables.generate_csv(rows)), "t")
    mover = client.start("migrate", "table", "t", "--to", "cold", "--bandwidth", "30KB")

    def has_recorded_progress():
        return client.try_run("migrate", "table", "t", "--status", "--json") == 0 and (
            client.run_json("migrate", "table", "t", "--status")["files_copied"] > 1
        )

    wait_until(has_recorded_progress)
    return mover


def test_table_moves_to_s3_and_back_under_load(mixed_cli):
    replicas = [mixed_cli.start_server(config=mixed_cli.config) for _ in range(2)]
    replicas[0]("sql", "CREATE TABLE t (n BIGINT)")
    with LiveWorkload(replicas, "t") as workload:

        def wait_for_workload_progress():
            min_commit_count = len(workload.commits) + 30
            min_read_count = workload.read_count + 4
            wait_until(
                lambda: (
                    workload.failures
                    or len(workload.commits) > min_commit_count
                    and workload.read_count > min_read_count
                )
            )

        for replica, store in zip(replicas, ["cold", "home"], strict=True):
            wait_for_workload_progress()
            assert replica.run_json("migrate", "table", "t", "--to", store)["state"] == "switched"
            assert [other.run_json("describe", "t")["store"] for other in replicas] == [store] * 2
        wait_for_workload_progress()
        replicas[0]("vacuum", "--retain", "0s", "--yes")
        wait_for_workload_progress()
    assert workload.failures == []
    assert sorted(mixed_cli.download_column("t")) == sorted(workload.acknowledged_rows)
    assert sorted(mixed_cli.read_with_deltalake("t")["n"].to_pylist()) == sorted(
        workload.acknowledged_rows
    )


def test_history_labels_partitions_and_sessions_are_preserved(mixed_cli):
    mixed_cli("upload", "-", "t", "--create", "--partition-by", "p", stdin="n,p\n1,a/b\n2,北 %\n")
    for n in range(3, 15):
        mixed_cli("upload", "-", "t", "--label", f"day {n}", stdin=f"n,p\n{n},x\n")
    mixed_cli("upload", "-", "t/p=x", "--overwrite", stdin="n\n20\n")
    upload_session = mixed_cli.create_session("t")
    download_session = mixed_cli.create_session("t", "--download")
    mixed_cli("upload", "-", "t", "--session", upload_session, "--block-id", 0, stdin="n,p\n30,y\n")
    history = mixed_cli.run_json("history", "t")
    old_location = mixed_cli.get_location("t")

    moved = mixed_cli.run_json("migrate", "table", "t", "--to", "cold")
    assert moved["location"] == mixed_cli.get_location("t") and moved["files"] == 15
    assert mixed_cli.run_json("history", "t") == history
    assert mixed_cli.run_json("upload", "-", "t", "--label", "day 3", stdin="n,p\n3,x\n")[
        "duplicate"
    ]
    assert len(mixed_cli.download_column("t", "--version", 12)) == 14
    with pytest.raises(Exception, match="tunnelFence"):
        DeltaTable(old_location).to_pyarrow_table()
    with pytest.raises(Exception, match="tunnelFence"):
        write_deltalake(old_location, pa.table({"n": [0], "p": ["x"]}), mode="append")

    assert mixed_cli.run_json("vacuum", "--yes")["files"] == 0
    mixed_cli("vacuum", "--retain", "0s", "--yes")
    assert len(list_parquet_files(old_location)) == 4
    assert sorted(mixed_cli.download_column("t", "--session", download_session)) == [1, 2, 20]
    mixed_cli("upload", "-", "t", "--session", upload_session, "--block-id", 1, stdin="n,p\n31,y\n")
    mixed_cli("session", "commit", upload_session, "--blocks", "0-1")
    mixed_cli("session", "abort", download_session)
    mixed_cli("vacuum", "--retain", "0s", "--yes")
    assert list_parquet_files(old_location) == []
    assert sorted(mixed_cli.read_with_deltalake("t")["n"].to_pylist()) == [1, 2, 20, 30, 31]


def test_killing_mover_at_any_write_loses_nothing(s3_cli, minio, bucket):
    client = configure_stores(s3_cli, cold=f"s3://{bucket}/cold")
    state = {}

    def intercept(request):
        if request.command in ("GET", "HEAD") or "/probes/" in request.path:
            return None
        state["remaining_writes"] -= 1
        if state["remaining_writes"] != 0:
            return None
        wait_until(lambda: state.get("mover")).kill()
        return "drop response" if state["is_applied"] else (500, b"")

    proxied_cli = client.with_env(AWS_ENDPOINT_URL=S3Proxy(minio.meta.endpoint_url, intercept).url)
    for step, is_applied in (
        (n, is_applied) for n in itertools.count(1) for is_applied in (False, True)
    ):
        name = f"t{step}_{is_applied}"
        client("upload", "-", name, "--create", stdin="n\n0\n")
        state.update(remaining_writes=step, is_applied=is_applied, mover=None)
        state["mover"] = proxied_cli.start("migrate", "table", name, "--to", "cold")
        exit_code = state["mover"].wait()
        client("upload", "-", name, stdin="n\n1\n")
        client("migrate", "table", name, "--to", "cold")
        assert "/cold/" in client.get_location(name) and client.download_column(name) == [0, 1]
        if exit_code == 0:
            break
        assert exit_code == -signal.SIGKILL
    assert step > 5


def test_delayed_duplicate_create_does_not_modify_moved_table(s3_cli, minio, bucket):
    client = configure_stores(s3_cli, cold=f"s3://{bucket}/cold")
    entry_written, catalog_read, stalled, released = (threading.Event() for _ in range(4))

    def stall_registration(request):
        """Stalls the log read that follows the finding that the table's name is free."""
        if request.command == "PUT" and f"{0:020}.json" in request.path:
            entry_written.set()
        elif entry_written.is_set() and "catalog" in request.path:
            catalog_read.set()
        elif catalog_read.is_set() and "_delta_log" in request.path:
            stalled.set()
            released.wait()

    proxy = S3Proxy(minio.meta.endpoint_url, stall_registration)
    slow_replica = client.with_env(AWS_ENDPOINT_URL=proxy.url).start_server(config=client.config)
    stub = wire.connect(slow_replica)
    schema = pb.Schema(columns=[pb.Column(name="n", type="INT")])
    request = pb.CreateUploadRequest(target=pb.Target(table="t"), create=schema)
    session = stub.CreateUpload(request).session
    messages = wire.build_block_messages(session, 0, [wire.build_int_batch([1])])
    receipt = stub.WriteBlock(iter(messages))
    slow_commit = stub.Commit.future(pb.CommitRequest(session=session, receipts=[receipt]))
    assert stalled.wait(60)
    client("session", "commit", session, "--blocks", 0)
    client("migrate", "table", "t", "--to", "cold")
    released.set()
    assert slow_commit.result().version == 0
    assert client.download_column("t") == [1]


def test_resumed_move_skips_verified_files(disk_cli):
    mover = start_slow_migration(disk_cli)
    mover.send_signal(signal.SIGINT)
    assert mover.wait() == 130 and "same command" in mover.stderr.read().decode()
    status = disk_cli.run_json("migrate", "table", "t", "--status")
    assert status["state"] == "copying" and 0 < status["files_copied"] < status["files"] == 4
    assert disk_cli.run_json("describe", "t")["store"] == "home"
    disk_cli.assert_fails("migrate", "table", "t", "--to", "home", expected_message="--cancel")
    copied_files = [
        path for path in list_parquet_files(status["location"]) if path.name.count(".") == 1
    ]
    copied_files.pop().write_bytes(b"truncated")
    before = [path.stat().st_ino for path in copied_files]
    disk_cli("migrate", "table", "t", "--to", "cold")
    assert [path.stat().st_ino for path in copied_files] == before != []
    assert disk_cli.download_column("t") == list(range(60_000))
    assert "is in the store cold" in disk_cli("migrate", "table", "t", "--to", "cold")
    disk_cli.assert_fails("migrate", "table", "t", "--cancel", expected_message="already moved")


@pytest.mark.parametrize(
    "stop_command", [["migrate", "table", "t", "--cancel"], ["sql", "DROP TABLE t"]]
)
def test_cancel_or_drop_stops_mover_and_removes_copy(disk_cli, stop_command):
    mover = start_slow_migration(disk_cli)
    disk_cli(*stop_command)
    assert mover.wait() == 1 and b"the move of default.t" in mover.stderr.read()
    disk_cli("vacuum", "--yes")
    files = [path for path in (disk_cli.directory / "cold").rglob("*") if path.is_file()]
    assert [path for path in files if path.parent.name != "reserve"] == []
    assert disk_cli.run_json("migrate", "table", "t", "--status")["state"] == "cancelled"
    if "--cancel" in stop_command:
        assert disk_cli.read_with_deltalake("t").num_rows == 60_000
        disk_cli("migrate", "table", "t", "--to", "cold")
        assert disk_cli.read_with_deltalake("t").num_rows == 60_000


def test_corrupt_copy_is_retried(mixed_cli, minio):
    mixed_cli("upload", "-", "t", "--create", stdin="n\n1\n")
    write_deltalake(mixed_cli.get_location("t"), pa.table({"n": [2]}), mode="append")
    corrupted_paths = set()

    def intercept(request):
        if request.command == "PUT" and request.path.split("?")[0].endswith(".parquet"):
            if request.path not in corrupted_paths:
                corrupted_paths.add(request.path)
                _, name, key = request.path.split("?")[0].split("/", 2)
                body = request.body[:9] + bytes([request.body[9] ^ 1]) + request.body[10:]
                minio.put_object(Bucket=name, Key=key, Body=body)
                return 200, b""

    proxied_cli = mixed_cli.with_env(
        AWS_ENDPOINT_URL=S3Proxy(minio.meta.endpoint_url, intercept).url
    )
    proxied_cli("migrate", "table", "t", "--to", "cold")
    assert len(corrupted_paths) == 2 and sorted(mixed_cli.download_column("t")) == [1, 2]


@pytest.mark.corrupts_store
@pytest.mark.parametrize("corruption", ["flip", "remove"])
def test_corrupt_table_is_not_switched(disk_cli, corruption):
    disk_cli("upload", "-", "t", "--create", stdin="n\n1\n")
    [path] = list_parquet_files(disk_cli.get_location("t"))
    original = path.read_bytes()
    path.write_bytes(original[:9] + bytes([original[9] ^ 1]) + original[10:])
    if corruption == "remove":
        path.unlink()
    disk_cli.assert_fails(
        "migrate", "table", "t", "--to", "cold", expected_message=[str(path), "backup"]
    )
    assert disk_cli.run_json("describe", "t")["store"] == "home"
    path.write_bytes(original)
    disk_cli("migrate", "table", "t", "--to", "cold")
    assert disk_cli.download_column("t") == [1]


def test_source_store_can_be_removed_after_move(disk_cli, tunnel):
    disk_cli("upload", "-", "t", "--create", "--in-store", "cold", stdin="n\n1\n")
    disk_cli("upload", "-", "t", "--overwrite", stdin="n\n2\n")
    disk_cli("vacuum", "--retain", "0s", "--yes")
    disk_cli("migrate", "table", "t", "--to", "home")
    shutil.rmtree(disk_cli.directory / "cold")
    tunnel("upload", "-", "t", stdin="n\n3\n")
    tunnel("vacuum", "--yes")
    tunnel.assert_fails("restore", "t", "--version", 0, expected_message="vacuum deleted")
    assert tunnel.download_column("t") == [2, 3]
    assert tunnel.run_json("migrate", "table", "t", "--status")["state"] == "switched"


def test_invalid_move_reports_cause(disk_cli):
    disk_cli("sql", "CREATE TABLE t (n INT)")
    disk_cli.assert_fails(
        "migrate", "table", "t", "--to", "s3://b/p", expected_message=["no store named", "cold"]
    )
    disk_cli.assert_fails("migrate", "table", "u", "--to", "cold", expected_message="no table")
    disk_cli.assert_fails("migrate", "table", "t", "--status", expected_message="no move")
    disk_cli.assert_fails("migrate", "table", "t", expected_message="--to", exit_code=2)
