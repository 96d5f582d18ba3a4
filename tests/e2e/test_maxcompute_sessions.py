"""MaxCompute's upload and download sessions, through stock PyODPS."""

import multiprocessing
import os
import random
import threading
import time
from datetime import date, datetime
from decimal import Decimal

import pandas as pd
import pytest
import requests
from harness import sort_rows_by, wait_until
from maxcompute import connect
from maxcompute_records import InterruptedBodyError, encode_records, interrupt_body, put_body
from odps import errors
from odps.tunnel import TableTunnel
from urllib3.exceptions import ProtocolError

SAMPLE_TABLE = "tunnel_sample_test"
SAMPLE_PARTITION = "pt=20220228,dt=shanghai"
BLOCK_ROW_COUNT = 250


def write_rows(session, block_id, rows):
    with session.open_record_writer(block_id) as writer:
        for row in rows:
            writer.write(session.new_record(row))


def read_rows(odps, table, **options):
    return [tuple(record.values) for record in odps.read_table(table, **options)]


def list_sample_rows(block_id):
    return [(f"{block_id}-{index:03}", f"名字 {index}") for index in range(BLOCK_ROW_COUNT)]


@pytest.fixture
def set_local_time_zone():
    """A function that sets the time zone of this process until the test ends."""
    with pytest.MonkeyPatch.context() as patch:

        def set_time_zone(name):
            patch.setenv("TZ", name)
            time.tzset()

        yield set_time_zone
    time.tzset()


def write_sample_block(environment, url, key, upload_id, block_id):
    os.environ.update(environment)
    session = TableTunnel(connect(url, key)).create_upload_session(
        SAMPLE_TABLE, SAMPLE_PARTITION, upload_id=upload_id
    )
    write_rows(session, block_id, list_sample_rows(block_id))


@pytest.mark.parametrize("deployment", ["plain", "tls", "two replicas"])
def test_four_processes_upload_and_four_ranges_download(start_maxcompute, deployment):
    first = start_maxcompute(tls=deployment == "tls")
    second = start_maxcompute(key=first.key) if deployment == "two replicas" else first
    table = first.odps.create_table(
        SAMPLE_TABLE, ("id string, name string", "pt string, dt string")
    )
    table.create_partition(SAMPLE_PARTITION)
    upload_id = TableTunnel(first.odps).create_upload_session(table, SAMPLE_PARTITION).id
    # Forking this process is unsafe, since earlier tests leave gRPC's and Arrow's threads in it.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["odps.tunnel", "pandas", "pytest"])
    workers = [
        context.Process(
            target=write_sample_block,
            args=(dict(os.environ), server.url, server.key, upload_id, block_id),
        )
        for block_id, server in enumerate([first, second] * 2)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 4
    if second is not first:
        first.cli.server.kill()

    tunnel = TableTunnel(second.odps)
    upload = tunnel.create_upload_session(SAMPLE_TABLE, SAMPLE_PARTITION, upload_id=upload_id)
    upload.commit([0, 1, 2, 3])
    download = tunnel.create_download_session(SAMPLE_TABLE, partition_spec=SAMPLE_PARTITION)
    expected = [row for block_id in range(4) for row in list_sample_rows(block_id)]
    assert download.count == len(expected)
    if second is not first:
        third = start_maxcompute(key=first.key)
        download = TableTunnel(third.odps).create_download_session(
            SAMPLE_TABLE, partition_spec=SAMPLE_PARTITION, download_id=download.id
        )
    actual = []
    for start, count in [(0, 1), (1, 400), (401, 99), (500, 500)]:
        with download.open_record_reader(start, count, append_partitions=False) as reader:
            actual += [tuple(record.values) for record in reader]
    assert actual == expected
    assert second.cli.download_rows(f"{SAMPLE_TABLE}/{SAMPLE_PARTITION}") == expected
    stored = sort_rows_by(second.cli.read_with_deltalake(SAMPLE_TABLE), "id")
    assert [tuple(row.values()) for row in stored] == [
        (*row, "20220228", "shanghai") for row in expected
    ]


def test_failed_write_stores_nothing_and_keeps_the_earlier_block(maxcompute):
    table = maxcompute.odps.create_table("t", "n bigint, s string")
    session = TableTunnel(maxcompute.odps).create_upload_session(table)
    write_rows(session, 0, [(1, "replaced")])
    write_rows(session, 0, [(2, "kept")])
    body = encode_records(session, [(3, "rejected")] * 50_000)
    footer_start = body.rindex(b"\xf0\xff\xff\x7f")
    for block_id in [0, 1]:
        block = {"uploadid": session.id, "blockid": block_id}
        for bad_body, message in [
            (body.replace(b"rejected", b"Rejected", 1), "CRC"),
            (body[:footer_start], "footer"),
        ]:
            with pytest.raises(errors.InvalidArgument, match=message):
                put_body(maxcompute, "t", bad_body, **block)
        with pytest.raises(InterruptedBodyError):
            put_body(maxcompute, "t", interrupt_body(body), **block)
    assert session.get_block_list() == [0]

    session.commit([0])
    version = maxcompute.cli.run_json("describe", "t")["version"]
    session.commit([0])
    assert maxcompute.cli.run_json("describe", "t")["version"] == version
    assert session.status == session.Status.Closed
    with pytest.raises(errors.ODPSError, match="was committed"):
        write_rows(session, 2, [(4, "late")])
    assert read_rows(maxcompute.odps, "t") == [(2, "kept")]


def test_writer_that_closes_last_wins(maxcompute):
    table = maxcompute.odps.create_table("t", "s string")
    session = TableTunnel(maxcompute.odps).create_upload_session(table)
    may_close = threading.Event()

    def generate_body():
        body = encode_records(session, [("opened first",)])
        yield body[:1]
        may_close.wait()
        yield body[1:]

    block = {"uploadid": session.id, "blockid": 0}
    writer = threading.Thread(
        target=put_body, args=(maxcompute, "t", generate_body()), kwargs=block, daemon=True
    )
    writer.start()
    wait_until(lambda: list(maxcompute.cli.directory.rglob("*.claim")))
    write_rows(session, 0, [("opened second",)])
    may_close.set()
    writer.join()
    session.commit([0])
    assert read_rows(maxcompute.odps, "t") == [("opened first",)]


def test_partitions_are_created_overwritten_and_required(maxcompute):
    odps = maxcompute.odps
    table = odps.create_table("t", ("n bigint", "day string"))
    tunnel = TableTunnel(odps)
    for create in [tunnel.create_upload_session, tunnel.create_download_session]:
        with pytest.raises(errors.NoSuchPartition):
            create(table, partition_spec="day=a")
        with pytest.raises(errors.InvalidArgument, match="does not name one partition"):
            create(table)
        with pytest.raises(errors.NoSuchTable):
            create("absent")
    session = tunnel.create_upload_session(table, "day=a", create_partition=True)
    assert table.exist_partition("day=a")
    odps.write_table("t", [[1]], partition="day=a")
    odps.write_table("t", [[2]], partition="day=b", create_partition=True)
    with pytest.raises(errors.InvalidArgument, match="the session is for"):
        tunnel.create_upload_session(table, "day=b", upload_id=session.id)

    odps.write_table("t", [[3]], partition="day=a", overwrite=True)
    assert sorted(maxcompute.cli.download_rows("t")) == [(2, "b"), (3, "a")]
    tunnel.create_upload_session(table, "day=a", overwrite=True).commit([])
    assert read_rows(odps, "t", partition="day=a") == []
    assert read_rows(odps, "t", partition="day=b") == [(2, "b")]


def test_frames_round_trip_and_columns_are_selected(maxcompute):
    odps = maxcompute.odps
    table = odps.create_table("t", "n bigint, s string, x double")
    frame = pd.DataFrame({"n": range(30_000), "s": "text", "x": 0.5})
    odps.write_table("t", frame)
    download = TableTunnel(odps).create_download_session(table)
    pd.testing.assert_frame_equal(table.to_pandas(), frame, check_dtype=False)
    odps.write_table("t", [[-1, None, None]])

    assert read_rows(odps, "t", start=29_999, columns=["x", "n"]) == [(0.5, 29_999), (None, -1)]
    with download.open_arrow_reader(29_999, 5, columns=["x", "n"]) as reader:
        assert reader.read().to_pylist() == [{"x": 0.5, "n": 29_999}]
    with pytest.raises(errors.InvalidArgument, match="rowrange"):
        list(download.open_record_reader(-1, 1))


def test_downloads_that_are_never_closed_do_not_reach_the_session_limit(start_maxcompute):
    server = start_maxcompute(config="[limits]\nopen_sessions = 1")
    table = server.odps.create_table("t", "content binary")
    tunnel = TableTunnel(server.odps)
    generator = random.Random(0)
    rows = [[generator.randbytes(1 << 20)] for _ in range(18)]
    # The first session is too small for a lease, and the third is beyond the limit.
    for new_rows, has_lease in [(rows[:1], False), (rows[1:], True), ([], False)]:
        upload = tunnel.create_upload_session(table)
        write_rows(upload, 0, new_rows)
        upload.commit([0])
        download = tunnel.create_download_session(table)
        assert download.id.startswith("ff") != has_lease
        with download.open_record_reader(0, 1) as reader:
            assert [record.values for record in reader] == rows[:1]


@pytest.mark.parametrize("use_legacy", [True, False])
def test_head_returns_the_first_rows(maxcompute, set_local_time_zone, use_legacy):
    set_local_time_zone("UTC")
    columns = (
        "s string, b boolean, d decimal(9,2), day date, time datetime, "
        "tags array<string>, counts map<string,bigint>"
    )
    table = maxcompute.odps.create_table("t", (columns, "p string"))
    assert list(table.head(5, use_legacy=use_legacy)) == []
    times = [date(2025, 1, 31), datetime(2025, 1, 31, 1, 2, 3)]
    rows = [
        ['a,"é"\n\\', True, Decimal("1.50"), *times, ['x,"]', None], {"k:": 1}],
        ["", None, None, None, None, None, None],
        [None] * 7,
    ]
    maxcompute.odps.write_table("t", rows, partition="p=1", create_partition=True)
    head = table.head(2, use_legacy=use_legacy)
    assert [record.values for record in head] == [[*row, "1"] for row in rows[:2]]
    head = table.head(5, partition="p=1", columns=["b"], use_legacy=use_legacy)
    assert [record.values for record in head] == [[True], [None], [None]]


def test_head_shows_the_times_that_a_download_does(start_maxcompute, set_local_time_zone):
    server = start_maxcompute(config='maxcompute_time_zone = "Europe/Berlin"')
    set_local_time_zone("CET-1CEST,M3.5.0,M10.5.0/3")
    table = server.odps.create_table(
        "t", "time datetime, times array<datetime>, instant timestamp, wall timestamp_ntz"
    )
    rows = [
        (value, [value, None], pd.Timestamp(value), pd.Timestamp(value))
        for value in [datetime(2025, 1, 31, 0, 2, 3), datetime(2025, 7, 31, 0, 2, 3)]
    ]
    server.odps.write_table(table, [list(row) for row in rows])
    assert read_rows(server.odps, "t") == rows
    assert [tuple(record.values) for record in table.head(2)] == rows
    preview = table.head(2, columns=["times"], use_legacy=False)
    assert [record["times"] for record in preview] == [row[1] for row in rows]


def test_head_rejects_values_that_its_csv_would_change(maxcompute):
    table = maxcompute.odps.create_table("t", "time datetime, s string, b binary, a array<string>")
    row = [datetime(2025, 1, 31, microsecond=1000), "\\N", b"\xff", ["\\"]]
    maxcompute.odps.write_table(table, [row])
    for name in table.table_schema.names:
        with pytest.raises(errors.InvalidArgument, match=f"column {name}: .*use_legacy=False"):
            table.head(1, columns=[name])


def test_download_that_fails_is_never_a_short_result(maxcompute):
    maxcompute.cli("sql", "CREATE TABLE t (time DATETIME)")
    for text in ["2025-01-31 00:00:00", "2025-01-31 00:00:00.000001"]:
        maxcompute.cli("upload", "-", "t", "--format", "csv", stdin=f"time\n{text}\n")
    download = TableTunnel(maxcompute.odps).create_download_session("t")
    with pytest.raises(errors.InvalidArgument, match="time"):
        list(download.open_record_reader(1, 1))
    broken_framing = (requests.RequestException, errors.ODPSError, ProtocolError)
    with pytest.raises(broken_framing), download.open_record_reader(0, 2) as reader:
        list(reader)


def test_select_reads_the_version_at_which_it_ran(maxcompute):
    odps = maxcompute.odps
    odps.create_table("t", ("n bigint", "p string"))
    for number in [1, 2]:
        odps.write_table("t", [[number]], partition=f"p={number}", create_partition=True)
    instances = [odps.execute_sql(f"SELECT * FROM t {where}") for where in ["", "WHERE p='2'"]]
    odps.write_table("t", [[3]], partition="p=2")
    with instances[0].open_reader(tunnel=True) as reader:
        assert [record.values for record in reader] == [[1, "1"], [2, "2"]]
    with instances[1].open_reader(tunnel=True, arrow=True) as reader:
        assert reader.read_all().to_pylist() == [{"n": 2, "p": "2"}]


def test_session_id_gives_no_access_through_another_table(maxcompute):
    for name in ["own", "other"]:
        maxcompute.odps.create_table(name, "n bigint")
    tunnel = TableTunnel(maxcompute.odps)
    upload = tunnel.create_upload_session("other")
    download = tunnel.create_download_session("other")
    key = maxcompute.create_key("loader", "admin:default.own")
    tunnel = TableTunnel(maxcompute.connect(key))
    for name in ["own", "other"]:
        with pytest.raises(errors.NoPermission):
            tunnel.create_upload_session(name, upload_id=upload.id)
        with pytest.raises(errors.NoPermission):
            tunnel.create_download_session(name, download_id=download.id)
