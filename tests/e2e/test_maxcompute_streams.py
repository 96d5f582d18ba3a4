"""MaxCompute's stream upload, through stock PyODPS."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from maxcompute_records import InterruptedBodyError, encode_records, interrupt_body, put_body
from odps import errors
from odps.tunnel import TableTunnel


def flush_rows(session, rows, **options):
    with session.open_record_writer(**options) as writer:
        for row in rows:
            writer.write(session.new_record(row))


def test_each_flush_is_visible_at_once(maxcompute):
    table = maxcompute.odps.create_table("t", ("n bigint, tags array<string>", "p string"))
    tunnel = TableTunnel(maxcompute.odps)
    with pytest.raises(errors.NoSuchPartition):
        tunnel.create_stream_upload_session(table, "p=a")
    session = tunnel.create_stream_upload_session(table, "p=a", create_partition=True)
    flush_rows(session, [(1, ["x"])])
    assert maxcompute.cli.download_rows("t") == [(1, ["x"], "a")]
    session.reload(force=True)
    flush_rows(session, [(1, ["x"]), (2, None)], compress=True)
    session.abort()
    assert maxcompute.cli.download_column("t") == [1, 1, 2]
    assert maxcompute.cli.read_with_deltalake("t").num_rows == 3


def test_retried_flush_adds_nothing_on_any_replica(start_maxcompute):
    first = start_maxcompute()
    second = start_maxcompute(key=first.key)
    table = first.odps.create_table("t", "n bigint")
    session = TableTunnel(first.odps).create_stream_upload_session(table)

    def flush_number(server, number):
        body = encode_records(session, [(number,)])
        put_body(server, "t/streams", body, retry_id=f"flush-{number}", uploadid=session.id)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(flush_number, [first, second], [1, 1]))
    flush_number(first, 2)
    first.cli.server.kill()
    for number in [1, 2, 3]:
        flush_number(second, number)
    assert sorted(second.cli.download_column("t")) == [1, 2, 3]


def test_failed_flush_adds_no_row_and_can_be_retried(start_maxcompute):
    # The rows exceed the pool, so the flush has written files by the time it fails.
    server = start_maxcompute(config="[limits]\nmemory_mib = 16")
    table = server.odps.create_table("t", "s string")
    session = TableTunnel(server.odps).create_stream_upload_session(table)
    body = encode_records(session, [("x" * 100_000,)] * 120 + [("last",)])
    flush = {"retry_id": "flush", "uploadid": session.id}
    for bad_body in [body.replace(b"last", b"lost"), body[:-1]]:
        with pytest.raises(errors.InvalidArgument):
            put_body(server, "t/streams", bad_body, **flush)
    with pytest.raises(InterruptedBodyError):
        put_body(server, "t/streams", interrupt_body(body), **flush)
    assert server.cli.run_json("describe", "t")["rows"] == 0
    put_body(server, "t/streams", body, **flush)
    assert server.cli.run_json("describe", "t")["rows"] == 121


def test_session_keeps_its_columns_and_its_table(maxcompute):
    odps = maxcompute.odps
    table = odps.create_table("t", "a string, b string")
    tunnel = TableTunnel(odps)
    session = tunnel.create_stream_upload_session(table)
    strict_session = tunnel.create_stream_upload_session(table, allow_schema_mismatch=False)
    table.add_columns("c string")
    flush_rows(session, [("a", "b")])
    with pytest.raises(errors.ODPSError, match="SchemaModified") as failure:
        flush_rows(strict_session, [("a", "b")])
    latest_version = failure.value.response_headers["odps-tunnel-latest-schema-version"]
    assert tunnel.create_stream_upload_session(table).schema_version == latest_version
    assert maxcompute.cli.download_rows("t") == [("a", "b", None)]

    maxcompute.cli("sql", "ALTER TABLE t DROP COLUMN a")
    with pytest.raises(errors.ODPSError, match="changed"):
        flush_rows(session, [("a", "b")])
    table.drop()
    odps.create_table("t", "a string, b string")
    with pytest.raises(errors.StreamSessionNotFound):
        flush_rows(session, [("a", "b")])
    assert maxcompute.cli.download_rows("t") == []


def test_flush_to_a_keyed_table_upserts(maxcompute):
    maxcompute.cli("sql", "CREATE TABLE t (id BIGINT PRIMARY KEY, s STRING)")
    session = TableTunnel(maxcompute.odps).create_stream_upload_session("t")
    for text in ["old", "new", "old"]:
        body = encode_records(session, [(1, text)])
        put_body(maxcompute, "t/streams", body, retry_id=text, uploadid=session.id)
    assert maxcompute.cli.download_rows("t") == [(1, "new")]
