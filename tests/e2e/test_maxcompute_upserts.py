"""MaxCompute's upsert sessions, through stock PyODPS."""

import pytest
from maxcompute_records import encode_records, put_body
from odps import errors
from odps.tunnel import TableTunnel

UPSERT = ord("U")
DELETE = ord("D")


def create_keyed_table(server, schema="id bigint not null, a string, b string"):
    return server.odps.create_table("t", schema, transactional=True, primary_key="id")


def write_rows(table, rows, partition=None):
    with table.open_writer(partition) as writer:
        writer.write(rows)


def flush_changes(server, session, changes, retry_id=None):
    """Each change is a row, its operation, and the ids of the columns that it updates."""
    rows = [(*row, None, None, operation, None, ids) for row, operation, ids in changes]
    body = encode_records(session, rows)
    put_body(server, "t/upserts", body, retry_id=retry_id, upsertid=session.id)


def test_last_change_of_each_key_wins_at_the_commit(maxcompute):
    table = create_keyed_table(maxcompute, ("id bigint not null, s string not null", "p string"))
    for partition in ["p=a", "p=b"]:
        table.create_partition(partition)
        write_rows(table, [[1, "old"], [2, "old"], [3, "old"]], partition)
    session = TableTunnel(maxcompute.odps).create_upsert_session(table, "p=a")
    stream = session.open_upsert_stream(compress=True)
    for number in range(12):
        stream.upsert(session.new_record([1, f"flush {number}"]))
        stream.flush()
    for key in [2, 3]:
        record = session.new_record()
        record["id"] = key
        stream.delete(record)
    stream.flush()
    stream.upsert(session.new_record([3, "revived"]))
    stream.close()
    assert maxcompute.cli.download_column("t/p=a") == [1, 2, 3]

    session.commit()
    session.commit()
    rows = [record.values for record in maxcompute.odps.read_table("t", partition="p=a")]
    assert sorted(rows) == [[1, "flush 11", "a"], [3, "revived", "a"]]
    assert maxcompute.cli.read_with_deltalake("t", "p = 'b'").num_rows == 3


def test_delayed_retry_does_not_revert_a_later_flush(start_maxcompute):
    first = start_maxcompute()
    second = start_maxcompute(key=first.key)
    session = TableTunnel(first.odps).create_upsert_session(create_keyed_table(first))
    for server, text in [(first, "old"), (second, "new"), (second, "old")]:
        flush_changes(server, session, [((1, text, None), UPSERT, [])], retry_id=text)
    session.commit()
    assert second.cli.download_rows("t") == [(1, "new", None)]


def test_partial_update_keeps_the_other_columns(maxcompute):
    table = create_keyed_table(maxcompute)
    write_rows(table, [[1, "a", "b"]])
    session = TableTunnel(maxcompute.odps).create_upsert_session(table)
    flush_changes(maxcompute, session, [((1, "ignored", "new"), UPSERT, [0, 2])])
    flush_changes(maxcompute, session, [((2, "ignored", "added"), UPSERT, [2])])
    write_rows(table, [[1, "concurrent", "b"]])
    session.commit()
    assert sorted(maxcompute.cli.download_rows("t")) == [
        (1, "concurrent", "new"),
        (2, None, "added"),
    ]


def test_partial_update_of_a_new_key_names_the_required_column(maxcompute):
    table = create_keyed_table(maxcompute, "id bigint not null, a string not null, b string")
    session = TableTunnel(maxcompute.odps).create_upsert_session(table)
    flush_changes(maxcompute, session, [((1, "ignored", "new"), UPSERT, [2])])
    with pytest.raises(errors.InvalidArgument, match="NOT NULL columns a;"):
        session.commit()
    assert maxcompute.cli.download_rows("t") == []


def test_invalid_mixed_and_aborted_changes_add_no_row(maxcompute):
    tunnel = TableTunnel(maxcompute.odps)
    with pytest.raises(errors.InvalidArgument, match="primary key"):
        tunnel.create_upsert_session(maxcompute.odps.create_table("plain", "id bigint"))
    session = tunnel.create_upsert_session(create_keyed_table(maxcompute))
    row = (1, "a", "b")
    for changes, message in [
        ([(row, 0, [])], "__operation is 0"),
        ([(row, UPSERT, [3])], "column id 3"),
        ([((None, "a", "b"), UPSERT, [])], "NULL"),
        ([(row, DELETE, []), (row, UPSERT, [1])], "separate session"),
    ]:
        with pytest.raises(errors.InvalidArgument, match=message):
            flush_changes(maxcompute, session, changes)
    for column_id in [1, 2]:
        flush_changes(maxcompute, session, [(row, UPSERT, [column_id])])
    with pytest.raises(errors.InvalidArgument, match="separate session"):
        session.commit()

    session.abort()
    session.reload()
    assert session.status == session.Status.Aborted
    with pytest.raises(errors.ODPSError, match="was aborted"):
        flush_changes(maxcompute, session, [(row, UPSERT, [])])
    with pytest.raises(errors.ODPSError, match="was aborted"):
        session.commit()
    assert maxcompute.cli.download_rows("t") == []
