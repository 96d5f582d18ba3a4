"""Every type round-trips through each Python library, or is rejected with its column name."""

import datetime as dt
import random
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import random_tables
from python_package import connect, sdk

NOON = dt.datetime(2025, 1, 31, 12, 0, 0, 123456)
NOON_NANOS = 1738324800123456000


@pytest.fixture
def client(tunnel):
    return connect(tunnel)


def get_value_reprs(table):
    """Returns values in a form that distinguishes -0.0 from 0.0, and ignores tzinfo classes."""
    return [
        [repr(value) for value in column.cast(strip_time_zone(column.type)).to_pylist()]
        for column in table.columns
    ]


def strip_time_zone(arrow_type):
    return pa.timestamp("us") if pa.types.is_timestamp(arrow_type) else arrow_type


@pytest.mark.parametrize("library", ["to_arrow", "to_polars", "to_pandas"])
def test_every_type_round_trips(tunnel, client, library):
    columns, table = random_tables.generate_table(random.Random(7), random_tables.ALL_TYPES, 500)
    client.sql(f"CREATE TABLE a ({columns}); CREATE TABLE b ({columns})")
    client.upload(table, "a")
    frame = getattr(client.read("a"), library)()
    client.upload(frame[:123], "b")
    client.upload(frame[123:], "b")
    assert get_value_reprs(tunnel.download_arrow("b")) == get_value_reprs(table)
    assert client.read("b").to_arrow().equals(table)
    client.upload(frame, "c", create=True)
    assert client.read("c").to_arrow().equals(table)


@pytest.mark.parametrize("seed", range(4))
def test_nested_types_round_trip_as_slices_and_records(client, seed):
    rng = random.Random(seed)
    columns, table = random_tables.generate_table(
        rng, random_tables.ALL_TYPES + [random_tables.choose_type(rng, 3) for _ in range(30)], 200
    )
    client.sql(f"CREATE TABLE a ({columns}); CREATE TABLE b ({columns})")
    client.upload(table.to_batches(37), "a")
    session = client.create_upload_session("b")
    with session.open_record_writer(0) as writer:
        for record in client.read("a").records():
            writer.write(record)
    session.commit([0])
    assert client.read("b").to_arrow().equals(table)
    client.upload(client.read("b").to_polars()[11:], "a", overwrite=True)
    assert client.read("a").to_arrow().equals(table[11:])


WIDENED = {
    "u8": (pa.array([255, None], pa.uint8()), "SMALLINT"),
    "u16": (pa.array([65535, None], pa.uint16()), "INT"),
    "u32": (pa.array([2**32 - 1, None], pa.uint32()), "BIGINT"),
    "u64": (pa.array([2**64 - 1, None], pa.uint64()), "DECIMAL(20,0)"),
    "half": (pa.array([1.5, None], pa.float16()), "FLOAT"),
    "category": (pa.array(["北区", None]).dictionary_encode(), "STRING"),
    "large": (pa.array(["x", "北区" * 9, None], pa.large_string())[1:], "STRING"),
    "large_bytes": (pa.array([b"x", b"\xff", None], pa.large_binary())[1:], "BINARY"),
    "view": (pa.array(["longer than twelve bytes", None], pa.string_view()), "STRING"),
    "nanos": (pa.array([NOON, None], pa.timestamp("ns")), "DATETIME"),
    "zoned": (pa.array([NOON_NANOS, None], pa.timestamp("ns", "Asia/Shanghai")), "TIMESTAMP"),
    "nothing": (pa.nulls(2), "STRING"),
    "nothings": (pa.array([[None], []], pa.list_(pa.null())), "ARRAY<STRING>"),
    "large_list": (pa.array([[1, None], None], pa.large_list(pa.uint8())), "ARRAY<SMALLINT>"),
    "pair": (pa.array([[1.0, 2.0], None], pa.list_(pa.float64(), 2)), "ARRAY<DOUBLE>"),
}


@pytest.mark.parametrize(
    "convert", [pa.table, pl.DataFrame, lambda table: table.to_pandas(types_mapper=pd.ArrowDtype)]
)
def test_types_missing_from_delta_are_widened(tunnel, client, convert):
    table = pa.table({name: array for name, (array, _) in WIDENED.items()})
    client.upload(convert(table), "t", create=True)
    assert tunnel.get_column_types("t") == {
        name: column_type for name, (_, column_type) in WIDENED.items()
    }
    assert client.read("t").to_arrow().to_pylist() == table.to_pylist()


def test_library_specific_types_are_accepted(client):
    numpy_backed = {
        "n": np.array([2**64 - 1, 0], "uint64"),
        "kind": pd.Categorical(["a", None]),
        "at": pd.Series([NOON, None], dtype="datetime64[ns]"),
    }
    client.upload(pd.DataFrame(numpy_backed), "t", create=True)
    for kind in (pl.Categorical, pl.Enum(["b", "a"])):
        schema = {"n": pl.UInt64, "kind": kind, "at": pl.Datetime("ns")}
        client.upload(
            pl.DataFrame([[2**64 - 1, 0], ["a", None], [NOON, None]], schema, orient="col"), "t"
        )
    values = f"({2**64 - 1}::UBIGINT, 'a'::ENUM('a'), '{NOON}'::TIMESTAMP_NS), (0, NULL, NULL)"
    client.upload(duckdb.sql(f'FROM (VALUES {values}) t(n, kind, "at")'), "t")
    assert client.sql("SELECT * FROM t") == [(2**64 - 1, "a", NOON), (0, None, None)] * 4


@pytest.mark.parametrize(
    "arrow_type", [pa.string_view(), pa.binary_view(), pa.large_string(), pa.large_binary()]
)
def test_sliced_views_and_large_arrays_keep_every_length(client, arrow_type):
    values = [None if n % 7 == 3 else ("é" + "abcdefghij" * 4)[:n] for n in range(30)] * 2
    table = pa.table({"s": pa.array(values, arrow_type)})[5:]
    client.upload(table.to_batches(11), "t", create=True)
    assert client.read("t").to_arrow().to_pylist() == table.to_pylist()


def test_stream_has_views_only_where_they_are_requested(client):
    words = [None, "", "twelve bytes", "thirteen byte", "é" * 200] * 400
    unique_words = [word and f"{word}{row}" for row, word in enumerate(words)]
    columns = {"repeated": words, "unique": unique_words, "nulls": [None] * len(words)}
    table = pa.table({name: pa.array(values, pa.string()) for name, values in columns.items()})
    table = table.append_column("bytes", table["unique"].cast(pa.binary()))
    table = table.append_column("plain", table["repeated"])
    table = table.append_column("day", pa.array(["the only partition"] * len(words)))
    client.upload(table, "t", create=True, partition_by=["day"])
    view_types = [pa.string_view()] * 3 + [pa.binary_view(), pa.large_string(), pa.string_view()]
    requested_schema = pa.schema(zip(table.column_names, view_types, strict=True))

    stream = pa.RecordBatchReader.from_stream(client.read("t"), requested_schema)
    rows = stream.read_all()
    rows.validate(full=True)
    assert rows.schema == requested_schema.set(4, pa.field("plain", pa.string()))
    assert rows.to_pydict() == table.to_pydict()
    assert client.read("t").to_polars().to_dict(as_series=False) == table.to_pydict()
    assert pa.table(client.read("t")).equals(table)


def test_list_of_key_value_structs_casts_to_map(client):
    client.sql("CREATE TABLE t (m MAP<STRING,INT>)")
    client.upload(pa.table({"m": [[{"key": "a", "value": 1}], None, []]}), "t")
    assert client.sql("SELECT m FROM t") == [([("a", 1)],), (None,), ([],)]
    with pytest.raises(sdk.BadDataError, match="column m.*NULL key"):
        client.upload(pa.table({"m": [[{"key": "a", "value": 1}, None]]}), "t")


def test_pandas_index_is_kept_unless_it_is_row_number(client):
    frame = pd.DataFrame({"n": [1, 2, 3]})
    client.upload(frame[frame.n != 2], "counted", create=True)
    client.upload(frame.rename_axis("id"), "named", create=True)
    client.upload(frame.set_axis(list("abc")), "words", create=True)
    assert client.sql("SELECT * FROM counted") == [(1,), (3,)]
    assert client.sql("SELECT id, n FROM named") == [(0, 1), (1, 2), (2, 3)]
    assert client.sql("SELECT `index` FROM words") == [("a",), ("b",), ("c",)]


def test_lossy_cast_is_rejected_with_column_name(tunnel, client):
    lossy_cases = [
        ("BIGINT", pa.array([2**63], pa.uint64())),
        ("BIGINT", pa.array([1.5])),
        ("BIGINT", pa.array([1], pa.duration("s"))),
        ("TINYINT", pa.array([128])),
        ("DOUBLE", pa.array([2**53 + 1])),
        ("FLOAT", pa.array([0.1])),
        ("DECIMAL(5,2)", pa.array([Decimal("0.125")])),
        ("DATETIME", pa.array([NOON_NANOS + 1], pa.timestamp("ns"))),
        ("DATE", pa.array([NOON])),
        ("VARCHAR(2)", pa.array(["abc"], pa.large_string())),
        ("STRING", pa.array([b"\xff"])),
        ("ARRAY<INT>", pa.array([[2**31]])),
    ]
    for index, (column_type, array) in enumerate(lossy_cases):
        client.sql(f"CREATE TABLE t{index} (amount {column_type})")
        table = pa.table({"amount": array})
        for data in (table, pl.DataFrame(table), table.to_pandas()):
            with pytest.raises(sdk.BadDataError, match="column amount"):
                client.upload(data, f"t{index}")
        assert client.describe(f"t{index}").version == 0
    assert tunnel.run_json("session", "list") == []


def test_unsupported_column_is_rejected_with_column_name(client):
    for data in [
        pa.table({"amount": pa.array([1], pa.duration("s"))}),
        pa.table({"amount": pa.array([NOON_NANOS + 1], pa.timestamp("ns"))}),
        pa.table({"amount": pa.array([10**40], pa.decimal256(50, 0))}),
        pd.DataFrame({"amount": [1, "one"]}),
        pd.DataFrame({"amount": [2**70]}),
        pd.DataFrame({"amount": [1j]}),
        pd.DataFrame({"amount": [NOON.date(), 5]}),
        pd.DataFrame({"amount": [0.5, True]}),
        pd.DataFrame({"amount": [NOON, NOON.replace(tzinfo=dt.UTC)]}, dtype=object),
        pd.DataFrame({"amount": [[NOON.date(), NOON]]}),
        pd.DataFrame({"amount": [{"at": pd.Timestamp(NOON_NANOS + 1)}]}),
        pd.DataFrame({"amount": [NOON.date(), NOON]}, dtype=object),
        pd.DataFrame({"amount": [pd.Timestamp(NOON_NANOS + 1)]}, dtype=object),
        pd.DataFrame({"amount": pd.period_range("2025-01", periods=1, freq="M")}),
        pl.DataFrame({"amount": pl.Series([2**100], dtype=pl.Int128)}),
        pl.DataFrame({"amount": pl.Series([object()], dtype=pl.Object)}),
    ]:
        with pytest.raises((sdk.BadDataError, sdk.UnsupportedError), match="column .?amount"):
            client.upload(data, "t", create=True)
    assert client.sql("SHOW TABLES") == []


def test_rejected_record_names_column_and_leaves_block_unchanged(client):
    client.sql(
        "CREATE TABLE t (n INT, x DOUBLE, price DECIMAL(5,2), seen DATETIME, day DATE, s STRING)"
    )
    session = client.create_upload_session("t")
    with session.open_record_writer(0) as writer:
        writer.write(
            [np.int64(1), np.float32(0.5), Decimal("1E+1"), pd.Timestamp(NOON), NOON.date(), "a"]
        )
        for name, value in [
            ("n", 2**31),
            ("n", 2**70),
            ("n", 1.5),
            ("n", True),
            ("x", 2**53 + 1),
            ("x", Decimal("0.1")),
            ("price", Decimal("0.125")),
            ("seen", pd.Timestamp(NOON_NANOS + 1)),
            ("seen", 1738324800),
            ("day", NOON),
            ("s", "\ud800"),
            ("s", object()),
        ]:
            with pytest.raises(sdk.BadDataError, match=f"column {name}"):
                writer.write({name: value})
        for record, expected_message in [
            ((1,), "has 1 values, but needs 6"),
            ({"m": 1}, '"m"'),
            ("abcdef", "not a tuple"),
        ]:
            with pytest.raises(sdk.BadDataError, match=expected_message):
                writer.write(record)
        writer.write({"N": 2})
    session.commit([writer.receipt])
    assert client.sql("SELECT * FROM t") == [(1, 0.5, 10, NOON, NOON.date(), "a"), (2, *[None] * 5)]
