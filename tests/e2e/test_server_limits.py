"""Downloads and SQL within the server's limits, and on stores that cannot be written."""

import json
import random
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import wire
from proxies import S3Proxy, build_s3_error
from pyarrow import flight
from wire import pb

ADMIN_TOKEN = "admin-token-of-the-tests"
MEMORY_LIMIT = ["prlimit", f"--as={2_000_000 << 10}"]
REPEATED_ROW_COUNT = 120_000
REPEATED_TEXT = "x" * 20_000
PARTITIONED_CSV = "n,p\n1,a\n2,a\n3,b\n4,c\n"
PARTITIONED_ROWS = [(1, "a"), (2, "a"), (3, "b"), (4, "c")]


def write_repeated_strings(path, row_count=REPEATED_ROW_COUNT):
    keys = pa.repeat(pa.scalar(0, pa.int32()), row_count)
    table = pa.table({"s": pa.DictionaryArray.from_arrays(keys, [REPEATED_TEXT])})
    pq.write_table(table, path, store_schema=False, write_statistics=False)
    return path


def add_external_files(client, table, paths, version):
    """Commits files as another engine would. `paths` maps each relative path to its `add` fields."""
    defaults = {"partitionValues": {}, "modificationTime": 0, "dataChange": True}
    actions = ({"add": {"path": path} | defaults | fields} for path, fields in paths.items())
    lines = (json.dumps(action) + "\n" for action in actions)
    entry = Path(client.get_location(table)) / f"_delta_log/{version:020}.json"
    entry.write_text("".join(lines))


def start_limited_server(tunnel, **options):
    tunnel.prefix = MEMORY_LIMIT
    remote_cli = tunnel.start_server(**options)
    tunnel.prefix = remote_cli.prefix = ()
    return remote_cli


def create_download(stub, table="t", **fields):
    return stub.CreateDownload(pb.CreateDownloadRequest(target=pb.Target(table=table), **fields))


def open_flight_stream(remote_cli, **fields):
    client = flight.connect(remote_cli.url.replace("http:", "grpc:"))
    return client.do_get(flight.Ticket(json.dumps(fields)))


def upload_partitioned_table(client):
    path = client.write_file("a.csv", PARTITIONED_CSV)
    client("upload", path, "t", "--create", "--partition-by", "p")


def list_leases(tunnel):
    return list((tunnel.directory / "store/_tunnel/downloads").glob("*.json"))


def count_data_files(tunnel):
    return len(list(Path(tunnel.get_location("t")).glob("p=*/*.parquet")))


def make_unwritable(tunnel, fault_library, fault):
    return tunnel.with_env(
        LD_PRELOAD=str(fault_library),
        FAULT_DIRECTORY=tunnel.env["TUNNEL_STORE"],
        FAULT_TRACE=str(tunnel.directory / "trace"),
        FAULT_STEP="1",
        FAULT=fault,
    )


@pytest.mark.corrupts_store  # It does not, but `check` would expand every row in a debug build.
@pytest.mark.parametrize("writer", ["tunnel", "other engine"])
def test_expanding_dictionary_is_streamed_in_every_encoding(tunnel, writer):
    tunnel("sql", "CREATE TABLE t (s STRING)")
    if writer == "tunnel":
        tunnel("upload", write_repeated_strings(tunnel.directory / "a.parquet"), "t")
    else:
        path = write_repeated_strings(Path(tunnel.get_location("t")) / "a.parquet")
        add_external_files(tunnel, "t", {path.name: {"size": path.stat().st_size}}, version=1)
    remote_cli = start_limited_server(tunnel)
    stub = wire.connect(remote_cli)
    session = create_download(stub).session
    for form in (pb.FORM_PLAIN, pb.FORM_ZSTD, pb.FORM_PARQUET):
        for start in (0, 1):
            stream = stub.ReadRange(pb.ReadRangeRequest(session=session, start=start, form=form))
            assert next(stream).batch.rows > 0
            stream.cancel()
    stream = open_flight_stream(remote_cli, table="t")
    assert stream.read_chunk().data["s"][0].as_py() == REPEATED_TEXT
    stream.cancel()
    options = ["--compress", "none", "--start", REPEATED_ROW_COUNT - 500]
    assert remote_cli.download_column("t", *options) == [REPEATED_TEXT] * 500
    assert remote_cli.run_json("sql", "SELECT s FROM t LIMIT 2")["rows"] == [[REPEATED_TEXT]] * 2


def test_sql_request_and_its_results_are_limited(tunnel):
    remote_cli = start_limited_server(tunnel)
    columns = ", ".join(f"c{index} INT" for index in range(2000))
    remote_cli("sql", f"CREATE TABLE wide ({columns})")
    stub = wire.connect(remote_cli)
    for statements, expected_message in (
        ("DESC wide;" * 20_000, "limit of 10000 statements"),
        ("DESC wide;" * 10_000, "limit of 16 MiB"),
        ("SELECT * FROM wide;" * 10_000, "limit of 16 MiB"),
        (";" * (3 << 20), "limit is 2 MiB"),
    ):
        request = pb.SqlRequest(statements=statements)
        kind, message = wire.capture_error(lambda request=request: stub.Sql(request))
        assert kind == "limit" and expected_message in message
    assert len(remote_cli.run_json("sql", "DESC wide")["rows"]) == 2000


def test_sql_typo_names_the_token_and_its_position(tunnel):
    for statement, expected_message in (
        ("SELECT a, FROM t", ["line 1, column 11", '"FROM"']),
        ("SELEC 1", ["line 1, column 1", '"SELEC"']),
    ):
        assert tunnel.try_run("sql", statement) != 0
        assert all(fragment in tunnel.stderr for fragment in expected_message), tunnel.stderr


def test_select_leaves_no_session_and_is_readable_on_another_replica(tunnel):
    upload_partitioned_table(tunnel)
    remote_cli = tunnel.start_server(config="[limits]\nopen_sessions = 2")
    statements = "SELECT * FROM t;" * 20 + "SELECT n FROM t WHERE p = 'a'"
    results = list(wire.connect(remote_cli).Sql(pb.SqlRequest(statements=statements)))
    assert len(results) == 21 and not list_leases(tunnel)
    tunnel("sql", "DROP TABLE t; CREATE TABLE t (n INT)")
    stub = wire.connect(tunnel.start_server())
    for result, expected_row_count in ((results[0], 4), (results[-1], 2)):
        messages = list(stub.ReadRange(pb.ReadRangeRequest(session=result.download.session)))
        assert messages[-1].trailer.rows == expected_row_count
    assert not list_leases(tunnel)


@pytest.mark.parametrize("options", [[], ["--download"]], ids=["upload", "download"])
def test_each_token_has_a_share_of_the_open_sessions(tunnel, options):
    config = "[limits]\nopen_sessions_per_token = 2"
    admin = tunnel.with_env(TUNNEL_TOKEN=ADMIN_TOKEN).start_server(config=config)
    admin("sql", "CREATE TABLE t (n INT)")
    grants = ["--grant", "read:*.*", "write:*.*"]
    alice, bob = (
        admin.with_env(TUNNEL_TOKEN=admin("token", "create", name, *grants).strip())
        for name in ("alice", "bob")
    )
    sessions = [alice.create_session("t", *options) for _ in range(2)]
    alice.assert_fails(
        "session", "create", "t", *options, expected_message="alice is at its limit of 2"
    )
    for client in (bob, admin, admin, admin):
        client.create_session("t", *options)
    alice("session", "abort", sessions[0])
    alice.create_session("t", *options)


def test_downloads_are_listed_and_audited(tunnel):
    upload_partitioned_table(tunnel)
    remote_cli = tunnel.start_server()
    stub = wire.connect(remote_cli)
    download = create_download(stub)
    (listed,) = stub.ListDownloads(pb.ListDownloadsRequest()).downloads
    assert (listed.session, listed.version) == (download.session, download.version)
    assert (listed.user, listed.target.table) == ("anonymous", "t")
    events = [line for line in remote_cli.log.read_text().splitlines() if "audit" in line]
    assert any("download" in event and download.session in event for event in events)
    stub.CloseDownload(pb.SessionRequest(session=download.session))
    assert not stub.ListDownloads(pb.ListDownloadsRequest()).downloads


def create_table_of_many_files(tunnel, file_count, version_count):
    """Commits `file_count` files that do not exist, and then one more in each later version."""
    tunnel("sql", "CREATE TABLE t (n INT)")
    stats = json.dumps({"numRecords": 1, "minValues": {"n": 0}, "padding": "x" * 500})
    fields = {"size": 1, "stats": stats, "tags": {"tunnel.footer": "1:00000000"}}
    add_external_files(tunnel, "t", {f"{n}.parquet": fields for n in range(file_count)}, version=1)
    for version in range(2, version_count + 1):
        add_external_files(tunnel, "t", {f"v{version}.parquet": fields}, version)


@pytest.mark.corrupts_store
def test_sessions_of_an_earlier_version_share_one_plan(tunnel):
    create_table_of_many_files(tunnel, file_count=10_000, version_count=2)
    stub = wire.connect(start_limited_server(tunnel))
    for _ in range(250):
        assert create_download(stub, version=1).rows == 10_000


def assert_downloads_work(reader):
    assert sorted(reader.download_rows("t")) == PARTITIONED_ROWS
    assert reader.download_column("t/p=a", "--start", 1, "--count", 1) == [2]
    assert sorted(reader.download_column("t/p=(b,c)")) == [3, 4]
    assert reader.run_json("sql", "SELECT n FROM t WHERE p = 'b'")["rows"] == [[3]]
    for target, expected_numbers in (("t", [1, 2, 3, 4]), ("t/p=a", [1, 2])):
        session = reader.create_session(target, "--download")
        shards = [
            reader.download_column(target, "--session", session, "--shard", f"{index}/2")
            for index in range(2)
        ]
        assert sorted(shards[0] + shards[1]) == expected_numbers
    assert open_flight_stream(reader.start_server(), table="t").read_all().num_rows == 4


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_unwritable_disk_can_be_downloaded(tunnel, fault_library, fault):
    upload_partitioned_table(tunnel)
    assert_downloads_work(make_unwritable(tunnel, fault_library, fault))


def test_bucket_can_be_downloaded_with_read_only_credentials(s3_cli):
    upload_partitioned_table(s3_cli)
    denial = build_s3_error(403, "AccessDenied")
    proxy = S3Proxy(
        s3_cli.env["AWS_ENDPOINT_URL"],
        lambda request: None if request.command in ("GET", "HEAD") else denial,
    )
    assert_downloads_work(s3_cli.with_env(AWS_ENDPOINT_URL=proxy.url))


def test_download_without_a_lease_fails_after_a_vacuum(tunnel, fault_library):
    upload_partitioned_table(tunnel)
    reader = make_unwritable(tunnel, fault_library, "read-only")
    session = reader.create_session("t", "--download")
    tunnel("upload", tunnel.write_file("b.csv", "n,p\n9,a\n"), "t", "--overwrite=all")
    assert sorted(reader.download_rows("t", "--session", session)) == PARTITIONED_ROWS
    tunnel("vacuum", "t", "--retain", "0s", "--yes")
    reader.assert_fails(
        "download", "t", "out.csv", "--session", session, expected_message="a vacuum deleted"
    )
    assert not (tunnel.directory / "out.csv").exists()


def test_damaged_lease_breaks_no_other_download_and_keeps_its_files(tunnel):
    upload_partitioned_table(tunnel)
    session = tunnel.create_session("t", "--download")
    (lease,) = list_leases(tunnel)
    lease.write_bytes(b"")
    tunnel("upload", tunnel.write_file("b.csv", "n,p\n9,a\n"), "t", "--overwrite=all")
    tunnel("vacuum", "t", "--retain", "0s", "--yes")
    assert count_data_files(tunnel) == 4
    assert tunnel.download_rows("t") == [(9, "a")]
    stub = wire.connect(tunnel.start_server())
    assert not stub.ListDownloads(pb.ListDownloadsRequest()).downloads
    stub.CloseDownload(pb.SessionRequest(session=session))
    tunnel("vacuum", "t", "--retain", "0s", "--yes")
    assert count_data_files(tunnel) == 1


def upload_random_bytes(client, row_count):
    values = [random.randbytes(1000) for _ in range(row_count)]
    path = client.directory / "random.arrows"
    table = pa.table({"b": values})
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)
    client("upload", path, "t", "--create")


def open_stalled_stream(remote_cli, session, form):
    """Returns a stream with a small flow-control window, which stalls until it is iterated."""
    options = [
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.http2.bdp_probe", 0),
    ]
    channel = wire.grpc.insecure_channel(remote_cli.url.split("//")[1], options=options)
    stream = wire.services.TunnelStub(channel).ReadRange(
        pb.ReadRangeRequest(session=session, form=form)
    )
    stream.initial_metadata()
    return stream


def summarize_stream(stream):
    return [zlib.crc32(message.SerializeToString()) for message in stream]


@pytest.mark.parametrize("form", [pb.FORM_PARQUET, pb.FORM_PLAIN])
def test_stalled_readers_yield_their_memory_and_later_resume(tunnel, form):
    upload_random_bytes(tunnel, 12_000)
    remote_cli = start_limited_server(tunnel, config="[limits]\nmemory_mib = 8")
    stub = wire.connect(remote_cli)
    request = pb.ReadRangeRequest(session=create_download(stub).session, form=form)
    expected_messages = summarize_stream(stub.ReadRange(request))
    streams = [open_stalled_stream(remote_cli, request.session, form) for _ in range(4)]
    assert len(remote_cli.download_rows("t", "--limit", 1)) == 1
    assert summarize_stream(stub.ReadRange(request)) == expected_messages
    for stream in streams:
        assert summarize_stream(stream) == expected_messages
