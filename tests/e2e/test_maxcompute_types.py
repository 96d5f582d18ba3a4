"""Every type, in both of MaxCompute's formats and with each compression, through stock PyODPS."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from odps import options
from odps.errors import ODPSError
from odps.tunnel import CompressOption, TableTunnel
from odps.tunnel.io.types import odps_schema_to_arrow_schema

pytestmark = pytest.mark.filterwarnings("ignore:Representing struct values as dicts")

COMPRESSIONS = ["raw", "zlib", "zstd", "snappy", "lz4", "arrow_lz4"]
MILLISECOND_TIME = datetime(2024, 2, 29, 23, 59, 59, 123000)
MICROSECOND_TIME = pd.Timestamp("2024-02-29 23:59:59.123456")
LARGEST_DECIMAL = Decimal("9" * 20 + "." + "9" * 18)

# Each type, with two values.
VALUES = {
    "boolean": [True, False],
    "tinyint": [-128, 127],
    "smallint": [-32768, 32767],
    "int": [-(2**31), 2**31 - 1],
    "bigint": [-(2**63) + 1, 2**63 - 1],
    "float": [1.5, float("-inf")],
    "double": [5e-324, 0.1],
    "decimal": [LARGEST_DECIMAL, Decimal("-1E-18")],
    "decimal(9,2)": [Decimal("1.5E+3"), Decimal("-0.25")],
    "decimal(38,0)": [Decimal(5), Decimal(-(10**19))],
    "string": ["", "北京\0\n" * 10_000],
    "varchar(3)": ["é ", "abc"],
    "char(3)": ["é  ", "abc"],
    "binary": [b"\xff\x00", b""],
    "date": [date(1, 1, 1), date(9999, 12, 31)],
    "datetime": [MILLISECOND_TIME, datetime(1969, 12, 31, 23, 59, 59)],
    "timestamp": [MICROSECOND_TIME, pd.Timestamp("1960-01-01")],
    "timestamp_ntz": [MICROSECOND_TIME, pd.Timestamp("2262-01-01")],
    "array<array<decimal(5,1)>>": [[[Decimal("1.5"), None], None, []], []],
    "map<string,array<datetime>>": [{"a": [MILLISECOND_TIME, None], "b": None}, {}],
    "struct<id:int,tags:map<bigint,char(2)>,created:timestamp>": [
        {"id": 1, "tags": {7: "a "}, "created": MICROSECOND_TIME},
        {"id": None, "tags": None, "created": None},
    ],
}
COLUMNS = ", ".join(f"c{index} {type_name}" for index, type_name in enumerate(VALUES))
ROWS = [*map(list, zip(*VALUES.values(), strict=True)), [None] * len(VALUES)]


@pytest.fixture(autouse=True)
def set_client_options():
    # `monkeypatch` cannot restore these.
    previous_values = (options.local_timezone, options.struct_as_dict)
    options.local_timezone = False
    options.struct_as_dict = True
    yield
    options.local_timezone, options.struct_as_dict = previous_values


def build_compress_keywords(compression):
    return {"compress_option": CompressOption(compression)}


def upload_block(table, data, compression="raw"):
    """Replaces the rows of `table` with `data`, which is an Arrow table or a list of rows."""
    session = TableTunnel(table.odps).create_upload_session(
        table, overwrite=True, **build_compress_keywords(compression)
    )
    if isinstance(data, pa.Table):
        with session.open_arrow_writer(0, compress=True) as writer:
            writer.write(data)
    else:
        with session.open_record_writer(0, compress=True) as writer:
            for row in data:
                writer.write(session.new_record(row))
    session.commit([0])


def create_download(table, compression):
    return TableTunnel(table.odps).create_download_session(
        table, **build_compress_keywords(compression)
    )


def download_records(table, compression="raw"):
    session = create_download(table, compression)
    with session.open_record_reader(0, session.count, compress=True) as reader:
        return [list(record.values) for record in reader]


def download_arrow(table, compression="raw"):
    session = create_download(table, compression)
    with session.open_arrow_reader(0, session.count, compress=True) as reader:
        return reader.read()


def build_arrow_table(table, rows):
    schema = odps_schema_to_arrow_schema(table.table_schema)
    columns = zip(zip(*rows, strict=True), schema.types, strict=True)
    return pa.table([pa.array(values, arrow_type) for values, arrow_type in columns], schema)


def create_table(server, columns):
    server.odps.delete_table("t", if_exists=True)
    server.odps.create_table("t", columns)
    return server.odps.get_table("t")


def test_every_type_round_trips_in_each_format_and_compression(maxcompute):
    table = create_table(maxcompute, COLUMNS)
    arrow_table = build_arrow_table(table, ROWS)
    for compression in COMPRESSIONS:
        for data in (ROWS, arrow_table):
            upload_block(table, data, compression)
            assert download_records(table, compression) == ROWS, compression
            assert download_arrow(table, compression).equals(arrow_table), compression


def test_stored_values_are_those_that_were_written(maxcompute):
    options.local_timezone = "Asia/Shanghai"
    table = create_table(maxcompute, "a datetime, b timestamp, c char(3), d decimal(38,0)")
    instant = pd.Timestamp("2024-01-01 08:00:00", tz="Asia/Shanghai")
    rows = [[instant.to_pydatetime(), instant, "a ", Decimal(5)]]
    midnight = datetime(2024, 1, 1)
    expected = {"a": midnight, "b": midnight.replace(tzinfo=UTC), "c": "a", "d": Decimal(5)}
    names = list(expected)
    for data in (rows, pa.Table.from_pylist([dict(zip(names, rows[0], strict=True))])):
        upload_block(table, data)
        maxcompute.cli("download", "t", "-", "--format", "parquet")
        assert pq.read_table(pa.BufferReader(maxcompute.cli.stdout)).to_pylist() == [expected]


def test_json_column_round_trips_documents(maxcompute):
    table = create_table(maxcompute, "document json")
    rows = [[{"a": [1, None, "北京"]}], [None]]
    upload_block(table, rows)
    assert download_records(table) == rows


def test_value_that_the_column_cannot_hold_is_rejected(maxcompute):
    nanosecond_time = pd.Timestamp("2024-01-01 00:00:00.000000001")
    duplicate_keys = pa.array([[], [(1, 1), (1, 2)]], pa.map_(pa.int64(), pa.int64()))
    for column_type, data, reason in [
        ("timestamp", [[None], [nanosecond_time]], "has nanoseconds"),
        ("timestamp", pa.table({"c": pd.Series([None, nanosecond_time])}), "has nanoseconds"),
        ("decimal(5,2)", [[None], [Decimal("1.234")]], "1.234"),
        ("varchar(2)", pa.table({"c": ["ab", "abc"]}), "is longer than"),
        ("map<bigint,bigint>", pa.table({"c": duplicate_keys}), "same key twice"),
    ]:
        table = create_table(maxcompute, f"c {column_type}")
        with pytest.raises(ODPSError, match=f"record 2: column c: .*{reason}"):
            upload_block(table, data)
        assert download_records(table) == []


def test_value_that_the_wire_cannot_hold_is_rejected(maxcompute):
    table = create_table(maxcompute, "a datetime, b timestamp")
    path = maxcompute.cli.directory / "times.csv"
    path.write_text("a,b\n2024-01-01 00:00:00.000001,\n")
    maxcompute.cli("upload", path, "t")
    for download in (download_records, download_arrow):
        with pytest.raises(ODPSError, match="column a: .*has microseconds"):
            download(table)
    path.write_text("a,b\n,9999-01-01 00:00:00\n")
    maxcompute.cli("upload", path, "t", "--overwrite")
    with pytest.raises(ODPSError, match="column b: .*read records instead"):
        download_arrow(table)
