"""Bad records, and resuming interrupted transfers."""

import gzip
import json
import random
import signal
from pathlib import Path

import pyarrow as pa
import pyarrow.csv as pa_csv
import pyarrow.parquet as pq
import pytest
import random_tables
from proxies import MarkerProxy, TcpProxy, stop_at_stall

ROW_COUNT = 600_000
TEXT = random_tables.generate_csv(range(ROW_COUNT))


def test_bad_records_file_can_be_corrected_and_uploaded(tunnel):
    tunnel("sql", "CREATE TABLE t (n INT, s STRING)")
    bad_records = ['x,"北\r\n区"\r\n', "3\r\n"]
    path = tunnel.write_file(
        "a.csv", f"n,s\r\n1,a\r\n{bad_records[0]}2,b\r\n{bad_records[1]}".encode("gbk")
    )
    upload = ["upload", path, "t", "-c", "gbk", "-dbr", "true"]
    tunnel.assert_fails(*upload, "-mbr", 1, expected_message="more than 1 bad records")
    result = tunnel.run_json(*upload)
    assert (result["rows"], result["bad_records"]) == (2, 2)
    bad_file_content = (tunnel.directory / result["bad_file"]).read_bytes()
    assert bad_file_content == ("n,s\r\n" + "".join(bad_records)).encode("gbk")
    report = tunnel("show", "bad")
    assert 'line 3, column n: "x" is not INT' in report and "line 6: it has 1 field" in report
    corrected = bad_file_content.replace(b"x,", b"4,").replace(b"3\r", b"3,c\r")
    tunnel("upload", tunnel.write_file("b.csv", corrected), "t", "-c", "gbk")
    assert tunnel.download_rows("t") == [(1, "a"), (2, "b"), (4, "北\r\n区"), (3, "c")]


def test_bad_rows_of_typed_file_are_saved_as_json(tunnel):
    tunnel("sql", "CREATE TABLE t (a TINYINT, b TINYINT)")
    pq.write_table(pa.table({"a": [1, 2, 300], "b": [1, 400, 3]}), tunnel.directory / "a.parquet")
    tunnel.assert_fails("upload", "a.parquet", "t", expected_message='row 2, column b: "400"')
    tunnel("upload", "a.parquet", "t", "-dbr", "true", "--bad-file", "bad.jsonl")
    assert (tunnel.directory / "bad.jsonl").read_text() == '{"a":2,"b":400}\n{"a":300,"b":3}\n'
    assert tunnel.download_rows("t") == [(1, 1)] and "row 3, column a" in tunnel("show", "bad")


def stop_near_completion(remote_cli, command, total_bytes, stop_signal=signal.SIGKILL):
    """Stops a command once it has sent 90% of its bytes."""
    return stop_at_stall(
        remote_cli,
        command,
        TcpProxy(remote_cli.url, stall_after_bytes=total_bytes * 0.9),
        stop_signal,
    )


def measure_transfer_bytes(remote_cli, direction, *command):
    proxy = TcpProxy(remote_cli.url)
    remote_cli.with_env(TUNNEL_ENDPOINT=proxy.url)(*command)
    return proxy.byte_counts[direction]


@pytest.mark.parametrize(
    ("name", "stop_signal", "resume_method"),
    [
        ("a.csv", signal.SIGKILL, "same"),
        ("a.csv.gz", signal.SIGINT, "resume"),
        ("a.csv", signal.SIGKILL, "shard"),
    ],
)
def test_resumed_upload_resends_little(tunnel, name, stop_signal, resume_method):
    remote_cli = tunnel.start_server()
    text = (TEXT + "bad,row\n").replace("\n7,", "\nseven,").encode()
    tunnel.write_file(name, gzip.compress(text, 1) if name.endswith("gz") else text)
    remote_cli("sql", "CREATE TABLE t (n INT, s STRING); CREATE TABLE trial (n INT, s STRING)")
    options = ["-bs", 1, "-dbr", "true"]
    total_bytes = measure_transfer_bytes(remote_cli, "up", "upload", name, "trial", *options)
    session = remote_cli.create_session("t") if resume_method == "shard" else None
    command = [
        "upload",
        name,
        "t",
        *options,
        *(["--session", session, "--shard", "0/1"] if session else []),
    ]

    client, proxy = stop_near_completion(remote_cli, command, total_bytes, stop_signal)
    assert remote_cli.download_rows("t") == []
    result = client.run_json(*(["resume"] if resume_method == "resume" else command))
    if session:
        remote_cli("session", "commit", session, "--all")
    assert proxy.byte_counts["up"] < total_bytes / 4 and result["bad_records"] == 2
    assert remote_cli.download_column("t") == [n for n in range(ROW_COUNT) if n != 7]
    remote_cli.assert_fails("resume", expected_message="no job is unfinished")


def test_resumed_upsert_keeps_the_input_order_and_its_deletes(tunnel):
    remote_cli = tunnel.start_server()
    remote_cli("sql", "CREATE TABLE t (id INT PRIMARY KEY, n INT, s STRING)")
    remote_cli("upload", "-", "t", stdin="id,n,s\n-1,0,deleted\n0,0,updated\n")
    generator = random.Random(1)
    # Only the first block has the marker, and the last has only some of the keys.
    records = [{"id": -1, "gone": True}] + [
        {"id": generator.randrange(5000), "n": n, "s": generator.randbytes(500).hex()}
        for n in range(40_000)
    ]
    path = tunnel.write_file("a.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    command = ["upsert", path, "t", "--delete-where", "gone", "--label", "batch"]
    client, _ = stop_near_completion(remote_cli, [*command, "-bs", 1], 16 << 20)
    assert remote_cli.download_column("t") == [-1, 0]

    result = client.run_json("resume")
    expected = {record["id"]: tuple(record.values()) for record in records[1:]}
    assert result["resumed_blocks"] > 0
    assert (result["inserted"], result["updated"], result["deleted"]) == (len(expected) - 1, 1, 1)
    assert sorted(remote_cli.download_rows("t")) == sorted(expected.values())
    assert client.run_json(*command, "-bs", 7)["duplicate"]


def test_resumed_upload_keeps_the_order_of_day_and_month(tunnel):
    remote_cli = tunnel.start_server()
    remote_cli("sql", "CREATE TABLE t (day DATE, note STRING)")
    generator = random.Random(1)
    filler = "".join(f"2024-03-01,{generator.randbytes(500).hex()}\n" for _ in range(40_000))
    path = tunnel.write_file("a.csv", f"day,note\n25/03/2024,a\n{filler}03/26/2024,z\n")
    command = ["upload", path, "t", "-bs", 1]
    client, _ = stop_near_completion(remote_cli, command, 8 << 20)
    client.assert_fails("resume", expected_message=["25/03/2024", "03/26/2024"])
    assert remote_cli.download_rows("t") == []


def test_upload_is_not_resumed_after_input_changes(tunnel):
    remote_cli = tunnel.start_server()
    command = ["upload", tunnel.write_file("a.csv", TEXT), "t", "--create", "-bs", 1]
    client, _ = stop_near_completion(remote_cli, command, len(TEXT) / 4)
    assert client.run_json("show", "history")[-1]["state"] == "unfinished"
    tunnel.write_file("a.csv", TEXT.replace("\n5,", "\n6,"))
    client.assert_fails("resume", expected_message="the input changed")
    assert client.run_json("session", "list") == [] and "input changed" in client("show", "log")
    assert client.run_json(*command)["rows"] == ROW_COUNT
    assert (client.run_json("purge")["purged"], client.run_json("purge", 0)["purged"]) == (0, 2)


def test_repeated_upload_starts_again_after_input_changes(tunnel):
    remote_cli = tunnel.start_server()
    command = ["upload", tunnel.write_file("a.csv", TEXT), "t", "--create", "-bs", 1]
    client, _ = stop_near_completion(remote_cli, command, len(TEXT) / 4)
    tunnel.write_file("a.csv", "n,s\n7,new\n")
    assert client.run_json(*command)["resumed_blocks"] == 0 and "starts again" in client.stderr
    assert client.download_rows("t") == [(7, "new")] and client.run_json("session", "list") == []


def interrupt_download(remote_cli, *arguments):
    """Creates `t`, and kills a download of it that has written rows. Returns the command."""
    remote_cli("upload", remote_cli.write_file("a.csv", TEXT), "t/p=old", "--create", "-bs", 1)
    command = ["download", "t", *arguments]
    proxy = TcpProxy(
        remote_cli.url, stall_after_bytes=remote_cli.run_json("describe", "t")["bytes"] * 0.9
    )

    def has_written_segment():
        return any(path.stat().st_size for path in remote_cli.directory.rglob("marks"))

    stop_at_stall(remote_cli, command, proxy, is_ready=has_written_segment)
    return command


@pytest.mark.parametrize(
    ("name", "change"), [("e.csv.gz", "overwrite"), ("out/", "overwrite"), ("e.csv", "recreate")]
)
def test_repeated_download_starts_again_after_table_changes(tunnel, name, change):
    remote_cli = tunnel.start_server()
    command = interrupt_download(remote_cli, name)
    if change == "recreate":
        remote_cli("sql", "DROP TABLE t")
    options = ["--create"] if change == "recreate" else ["--overwrite=all"]
    remote_cli("upload", "-", "t", *options, stdin="n,s,p\n7,new,new\n")
    assert remote_cli.run_json(*command)["rows"] == 1 and "starts again" in remote_cli.stderr
    assert not list(tunnel.directory.rglob("*.tunnel-partial"))
    remote_cli("upload", name, "back", "--create")
    assert remote_cli.download_rows("back") == [(7, "new", "new")]


def test_restarted_download_deletes_no_finished_download(tunnel):
    remote_cli = tunnel.start_server()
    command = interrupt_download(remote_cli, "out/")
    remote_cli("upload", "-", "t", "--overwrite=all", stdin="n,s,p\n7,new,new\n")
    remote_cli("download", "t", "out/finished/")
    remote_cli.assert_fails(*command, expected_message="already holds")
    remote_cli("upload", "out/finished", "back", "--create")
    assert remote_cli.download_rows("back") == [(7, "new", "new")]


@pytest.mark.parametrize("pin", [[], ["--version", 0]], ids=["unchanged table", "explicit version"])
def test_repeated_download_resumes_current_or_explicit_version(tunnel, pin):
    remote_cli = tunnel.start_server()
    command = interrupt_download(remote_cli, "e.csv", *pin)
    if pin:
        remote_cli("upload", "-", "t", "--overwrite=all", stdin="n,s,p\n7,new,new\n")
    result = remote_cli.run_json(*command)
    assert (result["version"], result["rows"]) == (0, ROW_COUNT) and result["resumed_rows"] > 0


def test_filtered_download_resumes_with_its_predicate(tunnel):
    remote_cli = tunnel.start_server()
    command = interrupt_download(remote_cli, "e.csv", "--where", "n NOT IN (3, 5)")
    result = remote_cli.run_json(*command)
    assert result["rows"] == ROW_COUNT - 2 and result["resumed_rows"] > 0
    lines = (tunnel.directory / "e.csv").read_text()
    assert lines == remote_cli("download", "t", "-", "--where", "n NOT IN (3, 5)")


def test_download_without_a_predicate_does_not_resume_a_filtered_one(tunnel):
    remote_cli = tunnel.start_server()
    interrupt_download(remote_cli, "e.csv", "--where", "n <> 3")
    result = remote_cli.run_json("download", "t", "e.csv")
    assert (result["rows"], result["resumed_rows"]) == (ROW_COUNT, 0)


@pytest.mark.parametrize("resumes", [True, False], ids=["resume", "same command"])
def test_interrupted_incremental_download_has_the_rows_of_its_version(tunnel, resumes):
    remote_cli = tunnel.start_server()
    remote_cli("upload", "-", "t/p=old", "--create", stdin="n,s\n-1,before\n")
    options = ["--since-version", 0, "--changes"]
    command = interrupt_download(remote_cli, "e.csv", *options)
    remote_cli("upload", "-", "t", "--overwrite=all", stdin="n,s,p\n7,new,new\n")
    # Another server rebuilds the plan from the lease.
    remote_cli = tunnel.start_server()
    if resumes:
        remote_cli("vacuum", "t", "--retain", "0s", "--yes")
        result = remote_cli.run_json("resume")
        assert (result["version"], result["rows"]) == (1, ROW_COUNT) and result["resumed_rows"] > 0
    else:
        result = remote_cli.run_json(*command)
        assert (result["version"], result["rows"]) == (2, 2 * ROW_COUNT + 2)
    numbers = pa_csv.read_csv(tunnel.directory / "e.csv")["n"].to_pylist()
    rows = list(range(ROW_COUNT))
    assert numbers == (rows if resumes else [*rows, -1, *rows, 7])


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.parquet", "out.arrow", "out/"])
def test_resumed_download_keeps_its_version(tunnel, name):
    remote_cli = tunnel.start_server()
    path = tunnel.write_file("a.csv", random_tables.generate_csv(range(2 * ROW_COUNT)))
    remote_cli("upload", path, "t", "--create", "-bs", 2.5)
    size = ["--max-file-size", "9MB"] if name == "out/" else []
    total_bytes = measure_transfer_bytes(
        remote_cli, "down", "download", "t", "trial-" + name, *size
    )
    output_bytes = sum(
        p.stat().st_size for p in tunnel.directory.glob("trial-*/*" if size else "trial-*")
    )

    def list_partial_files():
        return list(tunnel.directory.rglob("*.tunnel-partial"))

    def is_mostly_written():
        return sum(p.stat().st_size for p in list_partial_files()) > 0.85 * output_bytes

    command = ["download", "t", name, *size]
    # Ranges are read in parallel, so the stored bytes identify the range near the end.
    late_file = sorted(Path(remote_cli.get_location("t")).glob("*.parquet"))[-2].read_bytes()
    proxy = MarkerProxy(
        remote_cli.url, [late_file[offset : offset + 32] for offset in (50_000, 60_000, 70_000)]
    )
    client, proxy = stop_at_stall(remote_cli, command, proxy, is_ready=is_mostly_written)
    assert not [
        p
        for p in tunnel.directory.glob(name + "*" if size else name)
        if p not in list_partial_files()
    ]
    remote_cli("upload", "-", "t", "--overwrite", stdin="0,new\n")
    with max(list_partial_files()).open("ab") as partial_file:
        partial_file.write(b"half a row")
    assert client.run_json("resume")["version"] == 0
    assert proxy.byte_counts["down"] < total_bytes / 4 and not list_partial_files()
    remote_cli("upload", name, "back", "--create")
    assert remote_cli("download", "back", "-") == path.read_text()
