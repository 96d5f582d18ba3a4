"""The Python package's transfers, errors and progress reporting."""

import os
import pickle
import pty
import sqlite3
import subprocess
import sys
import threading

import duckdb
import polars as pl
import pyarrow as pa
import pytest
from harness import ROOT
from python_package import (
    PACKAGE_DIRECTORY,
    connect,
    extract_python_examples,
    run_script,
    sdk,
    start_script,
)


def build_number_table(*bounds):
    return pa.table({"n": pa.array(range(*bounds), pa.int64())})


@pytest.fixture
def client(tunnel):
    sdk_client = connect(tunnel)
    sdk_client.sql("CREATE TABLE t (n BIGINT)")
    return sdk_client


def test_manual_examples_run(tunnel):
    (tunnel.directory / "tests").symlink_to(ROOT / "tests")
    examples = extract_python_examples("python.md")
    assert len(examples) == (ROOT / "docs/python.md").read_text().count("```python") > 0
    for code, expected_output in examples:
        assert run_script(tunnel, code) == expected_output


def test_type_stubs_match_native_module(tmp_path):
    command = [
        sys.executable,
        "-m",
        "mypy.stubtest",
        "--mypy-config-file",
        "mypy.ini",
        "tunnel._native",
    ]
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nignore_errors = True\n[mypy-pandas.*,polars.*,pyarrow.*]\nfollow_imports = skip\n"
    )
    env = os.environ | {"PYTHONPATH": str(PACKAGE_DIRECTORY), "MYPYPATH": str(PACKAGE_DIRECTORY)}
    result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_files_and_polars_do_not_require_pyarrow(tunnel):
    code = """
import sys
sys.modules["pyarrow"] = None
import polars, tunnel
tunnel.upload("a.csv", "t", create=True)
tunnel.upload(polars.DataFrame({"n": [3]}), "t")
print(tunnel.read("t").to_polars()["n"].to_list(), tunnel.download("t", "b.parquet").rows)
"""
    tunnel.write_numbers("a.csv", [1, 2])
    assert run_script(tunnel, code) == "[1, 2, 3] 3\n"


def test_upload_to_s3_is_readable_by_deltalake(s3_cli):
    code = """
import pyarrow, tunnel
tunnel.upload(pyarrow.table({"n": [1, 2]}), "t", create=True)
print(tunnel.sql("SELECT n FROM t"))
"""
    assert run_script(s3_cli, code) == "[(1,), (2,)]\n"
    assert s3_cli.read_with_deltalake("t")["n"].to_pylist() == [1, 2]


def test_file_transfers_accept_command_line_options(tunnel):
    client = connect(tunnel.start_server())
    bad_file = tunnel.directory / "bad.txt"
    client.sql("CREATE TABLE t (n INT, day DATE, s STRING)")
    paths = [
        tunnel.write_file("a.txt", "1||31/01/2025||-\nx||01/02/2025||b\n"),
        tunnel.write_file("b.txt", '2||01/02/2025||"q\n'),
    ]
    text_options = {
        "field_delimiter": "||",
        "null_indicators": ["-"],
        "date_format_pattern": "dd/MM/yyyy",
        "quote": "",
    }
    with pytest.raises(sdk.BadDataError, match="a.txt, line 2, column n"):
        client.upload(paths, "t", **text_options)
    assert client.upload(paths[1], "t", scan="only", **text_options).version is None
    result = client.upload(
        paths, "t", discard_bad_records=True, bad_file=bad_file, compress="zstd", **text_options
    )
    assert (result.rows, result.version, result.bad_records, result.bad_file) == (2, 1, 1, bad_file)
    assert bad_file.read_text() == "x||01/02/2025||b\n"
    output_path = tunnel.directory / "out.csv"
    assert client.download("t", output_path, columns=["day", "n"], header=False, start=1).rows == 1
    assert output_path.read_text() == "2025-02-01,2\n"


def test_invalid_call_is_rejected_without_side_effects(tunnel, client):
    for source, options, error, expected_message in [
        (build_number_table(1), {"overwirte": True}, TypeError, "overwirte"),
        (build_number_table(1), {"overwrite": "false"}, sdk.InvalidError, "overwrite"),
        (build_number_table(1), {"label": ""}, sdk.InvalidError, "label"),
        (build_number_table(1), {"create": True, "partition_by": "n"}, TypeError, "partition_by"),
        (build_number_table(1), {"partition_by": ["n"]}, sdk.InvalidError, "create"),
        (build_number_table(1), {"partition": "n=1"}, TypeError, "dict"),
        (build_number_table(1), {"discard_bad_records": True}, sdk.InvalidError, "bad_file"),
        (build_number_table(1), {"expect_rows": 2}, sdk.BadDataError, "expect_rows is 2"),
        ([], {"overwrite": True}, sdk.TunnelError, "allow_empty"),
        ({"n": [1]}, {}, TypeError, "dict is not a table"),
        ([(1,)], {}, TypeError, "open_record_writer"),
        ([build_number_table(1), None], {}, TypeError, "NoneType"),
        (build_number_table(1)["n"], {}, sdk.InvalidError, "one column"),
        (pa.table({"m": [1]}), {}, sdk.BadDataError, '"m"'),
        (tunnel.directory / "absent.csv", {}, sdk.TunnelError, "absent.csv"),
    ]:
        with pytest.raises(error, match=expected_message):
            client.upload(source, "t", **options)
    assert client.describe("t").version == 0 and tunnel.run_json("session", "list") == []


def test_invalid_options_are_rejected_before_reader_is_consumed(client):
    reader = build_number_table(3).to_reader(max_chunksize=1)
    with pytest.raises(sdk.InvalidError, match="bad_file"):
        client.upload(reader, "t", discard_bad_records=True)
    assert client.upload(reader, "t").rows == 3


def test_errors_are_typed_and_picklable(tunnel, client):
    with pytest.raises(sdk.NotFoundError) as absent:
        client.read("absent")
    with pytest.raises(sdk.UnavailableError) as unreachable:
        sdk.Client("http://127.0.0.1:9", retry_for=0).describe("t")
    copies = pickle.loads(pickle.dumps([absent.value, unreachable.value]))
    assert [(type(error), error.kind, error.retryable, str(error)) for error in copies] == [
        (sdk.NotFoundError, "not-found", False, str(absent.value)),
        (sdk.UnavailableError, "unavailable", True, str(unreachable.value)),
    ]
    for settings in [
        {"endpoint": ""},
        {"endpoint": "http://127.0.0.1:9", "store": tunnel.directory},
    ]:
        with pytest.raises(sdk.InvalidError):
            sdk.Client(**settings)


@pytest.mark.parametrize("as_reader", [False, True])
def test_source_exception_propagates_and_commits_nothing(tunnel, client, as_reader):
    def generate_batches():
        yield from build_number_table(300_000).to_batches(50_000)
        raise ZeroDivisionError("mine")

    source = (
        pa.RecordBatchReader.from_batches(build_number_table(0).schema, generate_batches())
        if as_reader
        else generate_batches()
    )
    with pytest.raises(ZeroDivisionError, match="mine"):
        client.upload(source, "t", block_size="1MB")
    assert client.describe("t").version == 0 and tunnel.run_json("session", "list") == []


def test_failing_c_stream_commits_nothing(client):
    query = (
        "SELECT CASE WHEN i < 2500000 THEN i ELSE error('broke') END AS n FROM range(2500001) t(i)"
    )
    with pytest.raises((sdk.BadDataError, duckdb.Error), match="broke"):
        client.upload(duckdb.sql(query), "t")
    assert client.describe("t").version == 0


def test_failed_upload_stops_reading_infinite_source(client):
    def generate_forever():
        while True:
            yield pa.table({"n": ["one"]})

    with pytest.raises(sdk.BadDataError, match="row 1, column n"):
        client.upload(generate_forever(), "t")


def test_generator_runs_on_calling_thread_and_columns_match_by_name(client):
    cursor = sqlite3.connect(":memory:")

    def generate_tables():
        yield pa.table({"a": [1], "b": [2]})
        yield pl.DataFrame({"b": [4.0], "a": cursor.execute("SELECT 3").fetchone()})

    client.sql("CREATE TABLE pairs (a INT, b INT)")
    client.upload(generate_tables(), "pairs")
    assert client.sql("SELECT * FROM pairs") == [(1, 2), (3, 4)]
    assert client.upload(iter(()), "pairs").rows == 0


def test_lazy_frame_is_streamed(client):
    lazy = pl.LazyFrame({"n": range(100)})
    assert client.upload(lazy.filter(pl.col("n") < 0), "new", create=True).rows == 0
    client.upload(lazy.filter(pl.col("n") > 97), "new")
    assert client.sql("SELECT n FROM new") == [(98,), (99,)]


def test_embedded_server_writes_more_partitions_than_open_file_limit(tunnel):
    code = """
import resource, pyarrow, tunnel
resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
rows = pyarrow.table({"n": range(300), "k": range(300)})
tunnel.upload(rows, "t", create=True, partition_by=["k"])
print(tunnel.describe("t").partitions)
"""
    assert run_script(tunnel, code) == "300\n"


def test_partition_values_are_not_parsed(client):
    unusual_value = "a,b/c='d' (\\N)"
    client.sql("CREATE TABLE p (n INT) PARTITIONED BY (k STRING)")
    for n, value in enumerate([unusual_value, "\\N", None]):
        client.upload(build_number_table(n, n + 1), "p", partition={"k": value})
    client.upload(build_number_table(7, 8), "p", partition={"k": unusual_value}, overwrite=True)
    assert sorted(client.sql("SELECT n, k FROM p")) == [(1, "\\N"), (2, None), (7, unusual_value)]
    assert list(client.read("p", partition={"k": None}).records()) == [(2,)]
    with pytest.raises(sdk.InvalidError):
        client.read("p", partition={"k=1,k": "x"})


def test_reader_exports_to_any_library_and_is_consumed_once(client):
    client.upload(build_number_table(300_000), "t")
    reader = client.read("t")
    assert duckdb.sql("SELECT count(*), max(n) FROM reader").fetchall() == [(300_000, 299_999)]
    with pytest.raises(sdk.ClosedError):
        reader.to_arrow()
    partly_read = client.read("t")
    assert next(partly_read.records()) == (0,)
    for read_remainder in [
        partly_read.to_arrow,
        lambda: list(partly_read),
        lambda: client.upload(partly_read, "t"),
    ]:
        with pytest.raises(sdk.ClosedError):
            read_remainder()
    assert pl.DataFrame(client.read("t", limit=5))["n"].to_list() == list(range(5))
    assert client.upload(client.read("t"), "copy", create=True).rows == 300_000
    assert client.read("t", version=0).to_arrow().equals(build_number_table(0))


@pytest.mark.corrupts_store
def test_corrupt_file_fails_every_read_method(tunnel, client, list_data_files):
    client.upload(build_number_table(1000), "t")
    with open(list_data_files(tunnel, "t")[0], "r+b") as file:
        file.seek(20)
        byte = file.read(1)[0]
        file.seek(20)
        file.write(bytes([byte ^ 1]))
    for read in (sdk.Reader.to_arrow, list):
        reader = client.read("t")
        with pytest.raises(sdk.DamagedError):
            read(reader)
        with pytest.raises(sdk.ClosedError):
            read(reader)
    for read in (pa.table, pl.DataFrame):
        with pytest.raises(Exception, match="damaged"):
            read(client.read("t"))


def test_threads_share_client_without_blocking_each_other(tunnel, client):
    os.mkfifo(pipe := tunnel.directory / "rows.csv")
    blocked_upload = threading.Thread(target=client.upload, args=(pipe, "t"))
    blocked_upload.start()
    with pipe.open("w") as rows:
        client.upload(build_number_table(1), "t")
        rows.write("1\n")
    blocked_upload.join()
    assert sorted(client.sql("SELECT n FROM t")) == [(0,), (1,)]


def test_progress_goes_to_callback_and_notices_to_logger(tunnel, client, caplog):
    events = []
    path = tunnel.write_numbers("a.csv", range(1000))
    client.upload(path, "new", create=True, progress=events.append)
    assert events[-1] == sdk.Progress(path.stat().st_size, path.stat().st_size, "bytes")
    client.read("new", progress=events.append).to_arrow()
    assert events[-1] == sdk.Progress(1000, 1000, "rows")
    assert "the schema of default.new is (n BIGINT)" in caplog.text


def test_progress_is_displayed_on_terminal_and_notebook_only(tunnel, client):
    code = """
import io, sys, time, pyarrow, tunnel
def generate_slowly():
    for _ in range(4):
        yield pyarrow.table({"n": [1]})
        time.sleep(0.2)
class OutStream(io.StringIO):
    __module__ = "ipykernel.iostream"
if sys.argv[1] == "notebook":
    sys.stderr = OutStream()
tunnel.upload(generate_slowly(), "t")
if sys.argv[1] == "notebook":
    print(sys.stderr.getvalue())
"""
    controller_fd, terminal_fd = pty.openpty()
    terminal = start_script(tunnel, code, "terminal", stderr=terminal_fd)
    notebook = start_script(tunnel, code, "notebook")
    logged = start_script(tunnel, code, "log")
    assert terminal.wait(60) == 0 and b"MB/s" in os.read(controller_fd, 4096)
    assert "MB/s" in notebook.communicate(timeout=60)[0]
    assert logged.communicate(timeout=60) == ("", "") and logged.returncode == 0
    os.close(controller_fd)
    os.close(terminal_fd)


def test_upload_result_names_dropped_columns_and_skipped_files(tunnel):
    tunnel("sql", "CREATE TABLE t (n BIGINT)")
    client = connect(tunnel)
    result = client.upload(pa.table({"n": [1], "note": ["x"]}), "t", strict_schema=False)
    assert (result.dropped_columns, result.skipped_files) == (["note"], [])
    tunnel.write_numbers("in/a.csv", [2])
    skipped_file = tunnel.write_numbers("in/_b.csv", [3])
    result = client.upload(skipped_file.parent, "t")
    assert (result.dropped_columns, result.skipped_files) == ([], [str(skipped_file)])


def test_reader_version_makes_read_modify_write_safe(tunnel):
    client = connect(tunnel)
    client.upload(pa.table({"n": [1]}), "counter", create=True)
    version = client.read("counter").version
    client.upload(pa.table({"n": [2]}), "counter", overwrite=True, if_version=version)
    with pytest.raises(sdk.ConflictError, match="if_version"):
        client.upload(pa.table({"n": [3]}), "counter", overwrite=True, if_version=version)
    session = client.create_upload_session("counter")
    with session.open_record_writer(0) as writer:
        writer.write((4,))
    with pytest.raises(sdk.ConflictError):
        session.commit([0], if_version=version)
    assert list(client.read("counter").records()) == [(2,)]


def test_wrong_type_error_names_the_expected_type(tunnel):
    client = connect(tunnel)
    client.sql("CREATE TABLE t (a BIGINT)")
    with pytest.raises(TypeError, match="columns must be a list of str, not this str"):
        client.read("t", columns="a")
    for name in ("limit", "version"):
        with pytest.raises(TypeError, match=f"{name} must be an int from 0 to .*, not -1"):
            client.read("t", **{name: -1})
    assert tunnel.run_json("session", "list", "--download") == []
