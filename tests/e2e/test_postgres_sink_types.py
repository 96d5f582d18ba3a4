"""`download` writes every value to PostgreSQL exactly or not at all."""

import decimal
import random
import uuid

import pytest
from postgres_sink import open_sink

pytestmark = pytest.mark.parametrize("database", ["postgres"], indirect=True)

# Each type, with literals of its edge cases.
TYPE_SAMPLES = {
    "boolean": ["t", "f"],
    "smallint": ["-32768", "32767"],
    "integer": ["-2147483648", "2147483647"],
    "bigint": ["-9223372036854775808", "9223372036854775807"],
    "real": ["NaN", "-Infinity", "1e-45", "-0", "0.1"],
    "double precision": ["Infinity", "5e-324", "1.7976931348623157e308"],
    "numeric(12,2)": ["-9999999999.99", "0", "0.01", "10000"],
    "numeric(38,37)": ["9." + "9" * 37, "1e-37"],
    "numeric(60,10)": ["1e49", "-1e-10"],
    "money": ["-92233720368547758.08", "0.01"],
    "oid": ["4294967295"],
    "text": ["", 'a\t"b"\n\\N 汉字😀'],
    "varchar(3)": ["汉字 "],
    "char(4)": ["ab"],
    '"char"': ["a", "", "\\377"],
    "name": ["a name"],
    "bytea": ["", "\\x00ff"],
    "date": ["0001-01-01", "9999-12-31"],
    "timestamp": ["0001-01-01 00:00", "1999-12-31 23:59:59.999999"],
    "timestamptz(3)": ["2025-01-31 17:45:00.123+05:30"],
    "time": ["00:00", "24:00", "17:45:00.000001"],
    "timetz": ["17:45:00.25-03:30"],
    "interval": ["-1 year 2 mons -3 days 04:05:06.000007", "0"],
    "interval(1)": ["1.5 seconds"],
    "uuid": ["00112233-4455-6677-8899-aabbccddeeff"],
    "json": ['{"b": 1,  "b": 2}', "null"],
    "jsonb": ['{"a": [1.50, "\\u00e9"]}', '"text"'],
    "xml": ["<a>b</a>"],
    "inet": ["10.0.0.1/8", "::1"],
    "macaddr": ["08:00:2b:01:02:03"],
    "bit(3)": ["101"],
    "varbit": ["", "1"],
    "point": ["(0.1,-2)"],
    "tsvector": ["a:1 b:2"],
    "int4range": ["empty", "[1,5)"],
    "tstzrange": ["[2025-01-31 00:00:00.5+00,)"],
    "mood": ["so so"],
    "price": ["1.25"],
    "integer[]": ["{}", "{1,NULL}"],
    "integer[][]": ["{{1,2},{3,NULL}}", "{}"],
    "varchar(4)[]": ['{"a,b","NULL",NULL,""}'],
    "mood[]": ['{"so so",good}'],
    "price[]": ["{1.25}"],
    "interval[]": ['{"1 day",NULL}'],
    "pair": ['(1,"a ""b""")', "(,)"],
    "pair[]": ['{"(1,a)",NULL}'],
    "visit": ['(10.0.0.1,0.1,"2025-01-31 17:45+00","\\\\x00","(1,a)","{""1 day""}")'],
    "visit[]": ['{"(::1,,,,,)",NULL}'],
}
CREATE_TYPES = """
    CREATE TYPE mood AS ENUM ('good', 'so so');
    CREATE DOMAIN price AS numeric(5,2) CHECK (VALUE > 0);
    CREATE TYPE pair AS (n integer, s varchar(5));
    CREATE TYPE visit AS (host inet, x float8, at timestamptz, b bytea, p pair, waits interval(0)[])
"""


@pytest.fixture
def sink(tunnel, database):
    with open_sink(tunnel, database) as sink:
        yield sink


def assert_round_trip(sink, samples, *upload_options):
    database = sink.database
    names = [f"c{index}" for index in range(len(samples))]
    definitions = ", ".join(f"{name} {kind}" for name, kind in zip(names, samples, strict=True))
    database(f"CREATE TABLE original ({definitions})", "CREATE TABLE t (LIKE original)")
    row_count = max(map(len, samples.values())) + 1
    for index in range(row_count):
        row = [values[index] if index < len(values) else None for values in samples.values()]
        placeholders = ", ".join(["%s"] * len(row))
        database.connection.execute(f"INSERT INTO original VALUES ({placeholders})", row)
    table = f"{sink.schema}.original"
    sink.tunnel("upload", sink.url, "t", "--table", table, "--create", *upload_options)
    assert sink.download()["rows"] == row_count
    # Some types have no equality, and text also tells -0 from 0.
    for name, kind in zip(names, samples, strict=True):
        select = f"SELECT {name}::text FROM"
        assert database(f"{select} original EXCEPT ALL {select} t") == [], kind
    select = "SELECT r::text FROM {} r".format
    assert database(f"{select('t')} EXCEPT ALL {select('original')}") == []


def test_every_type_round_trips(sink):
    sink.database(CREATE_TYPES)
    assert_round_trip(sink, TYPE_SAMPLES)


def test_values_that_only_a_string_holds_round_trip(sink):
    samples = {
        "numeric": ["NaN", "-Infinity", "1.500", "1e200", "-1e-200", "0.000"],
        "date": ["infinity", "4714-11-24 BC", "5874897-12-31", "2025-01-31"],
        "timestamp": ["-infinity", "0001-02-29 12:00:00.5 BC", "294276-12-31 23:59:59.999999"],
        "timestamptz": ["infinity", "0044-03-15 12:00+00 BC", "10000-01-01 00:00+00"],
        "numeric(3,1)[]": ["[0:1]={1.5,2}", "{{1},{2}}"],
    }
    types = ",".join(f"c{index}=STRING" for index in range(len(samples)))
    assert_round_trip(sink, samples, "--types", types)


def test_create_keeps_types_and_values(sink):
    columns = (
        'id BIGINT NOT NULL, `Tiny"` TINYINT, f FLOAT, v VARCHAR(3), c CHAR(3), d DATETIME, '
        "ts TIMESTAMP, a ARRAY<DECIMAL(3,1)>, aa ARRAY<ARRAY<INT>>, m MAP<STRING,INT>, "
        "s STRUCT<x:DOUBLE>"
    )
    row = {"id": 1, 'Tiny"': -128, "f": 0.1, "v": "abc", "c": "a", "d": "2025-01-31 17:45:00"}
    row |= {"a": [1.5, None], "aa": [[1], []], "m": {"k": None}, "s": {"x": 0.25}}
    sink.upload_rows(columns, [row])
    table = '"A; b"'
    sink.download("--create", table=table)
    assert sink.database(
        "SELECT string_agg(format_type(atttypid, atttypmod), '|' ORDER BY attnum), "
        f"count(*) FILTER (WHERE attnotnull) FROM pg_attribute WHERE attrelid = '{table}'::regclass "
        "AND attnum > 0"
    ) == [
        (
            "bigint|smallint|real|character varying(3)|character varying(3)|"
            "timestamp without time zone|timestamp with time zone|numeric(3,1)[]|jsonb|jsonb|jsonb",
            1,
        )
    ]
    expected_row = row | {"d": "2025-01-31T17:45:00", "ts": None}
    assert sink.database(f"SELECT to_jsonb(r) FROM {table} r") == [(expected_row,)]


def test_decimals_of_every_scale_are_exact(sink):
    generator = random.Random(1)
    scales = [0, 1, 2, 3, 4, 5, 18, 37]

    def generate_decimal(scale):
        unscaled = generator.randrange(10 ** generator.randint(1, 38))
        return format(decimal.Decimal(f"{generator.choice('+-')}{unscaled}e-{scale}"), "f")

    rows = [{f"d{scale}": generate_decimal(scale) for scale in scales} for _ in range(300)]
    sink.upload_rows(", ".join(f"d{scale} DECIMAL(38,{scale})" for scale in scales), rows)
    sink.download("--create")
    expected_rows = [tuple(map(decimal.Decimal, row.values())) for row in rows]
    assert sorted(sink.database("TABLE t")) == sorted(expected_rows)


def test_values_convert_to_the_types_of_the_table(sink):
    cases = [
        ("BIGINT", 32767, "smallint", "32767"),
        ("INT", 1200, "numeric(2,-2)", "1200"),
        ("DECIMAL(5,3)", 1.25, "numeric(3,2)", "1.25"),
        ("DECIMAL(5,3)", 0.1, "real", "0.1"),
        ("DOUBLE", 0.1, "numeric", "0.1"),
        ("DOUBLE", 2.0**62, "bigint", str(2**62)),
        ("STRING", "-7", "integer", "-7"),
        ("STRING", "2025-01-31 17:45:00.250000000", "timestamp(2)", "2025-01-31 17:45:00.25"),
        ("STRING", "P1DT2S", "interval(0)", "1 day 00:00:02"),
        ("STRING", "[2025-01-31 00:00,2025-01-31]", "daterange", "[2025-01-31,2025-02-01)"),
        ("STRING", "{5:45 PM,17:45:00Z,17:45+00:00}", "time[]", "{17:45:00,17:45:00,17:45:00}"),
        ("STRING", "{0.10,NULL}", "real[]", "{0.1,NULL}"),
        ("DATE", "2025-01-31", "timestamp", "2025-01-31 00:00:00"),
        ("BINARY", "00" * 15 + "01", "uuid", str(uuid.UUID(int=1))),
        ("ARRAY<INT>", [1, 2], "text", "[1,2]"),
    ]
    columns = ", ".join(f"c{index} {case[0]}" for index, case in enumerate(cases))
    sink.upload_rows(columns, [{f"c{index}": case[1] for index, case in enumerate(cases)}])
    definitions = ", ".join(f"c{index} {case[2]}" for index, case in enumerate(cases))
    sink.database(f"CREATE TABLE t ({definitions})")
    sink.download()
    texts = ", ".join(f"c{index}::text" for index in range(len(cases)))
    assert sink.database(f"SELECT {texts} FROM t") == [tuple(case[3] for case in cases)]


def test_value_that_would_change_fails_the_download(sink):
    cases = [
        ("BIGINT", 32768, "smallint", "out of range"),
        ("BIGINT", 2**53 + 1, "float8", "rounded"),
        ("DOUBLE", 0.1, "real", "rounded"),
        ("DOUBLE", 1.5, "integer", "rounded"),
        ("DECIMAL(5,3)", 1.005, "price", "rounded"),
        ("DECIMAL(5,3)", 1.005, "money", "rounded"),
        ("DECIMAL(5,2)", -1, "price", "check constraint"),
        ("DATETIME", "2025-01-31 17:45:00.5", "timestamp(0)", "rounded"),
        ("DATETIME", "2025-01-31 17:45:00", "date", "time of day"),
        ("STRING", "a\0b", "text", "NUL"),
        ("STRING", "abc ", "varchar(3)", "too long"),
        ("STRING", "2025-01-31 17:45:00.123456789", "timestamp", "microsecond"),
        ("STRING", "PT0.000000001S", "interval", "rounded"),
        ("STRING", "1 day 02:00", "interval day", "truncated"),
        ("STRING", "[2025-01-31 17:45,)", "daterange", "truncated"),
        ("STRING", "{2025-01-31T00:00:01}", "date[]", "truncated"),
        ("STRING", "[2025-01-31 17:45:00.5+05,)", "tsrange", "truncated"),
        ("STRING", "{2025-01-31 17:45 EST}", "timestamp[]", "truncated"),
        ("STRING", "{0.123456789}", "real[]", "rounded"),
        ("STRING", "{1.005}", "money[]", "rounded"),
        ("STRING", "1010", "bit(3)", "truncated"),
        ("STRING", "{1.005}", "price[]", "rounded"),
        ("STRING", '(1,"abcde ")', "pair", "truncated"),
        ("STRING", "bad", "mood", "invalid input value"),
        ("ARRAY<ARRAY<INT>>", [[1], [2, 3]], "integer[]", "another length"),
        ("ARRAY<STRUCT<waits:ARRAY<STRING>>>", [{"waits": ["1.5 s"]}], "visit[]", "rounded"),
    ]
    columns = ", ".join(f"c{index} {case[0]}" for index, case in enumerate(cases))
    row = {f"c{index}": case[1] for index, case in enumerate(cases)}
    sink.upload_rows(columns, [dict.fromkeys(row), row])
    definitions = ", ".join(f"c{index} {case[2]}" for index, case in enumerate(cases))
    sink.database(CREATE_TYPES, f"CREATE TABLE t ({definitions})", "INSERT INTO t DEFAULT VALUES")
    for index, case in enumerate(cases):
        name = f"c{index}"
        sink.assert_fails("--overwrite", "--columns", name, expected_message=[name, case[3]])
    sink.assert_fails("--columns", "c0", expected_message=["row index 1", "32768"])
    assert sink.database("SELECT count(*), count(c0) FROM t") == [(1, 0)]


def test_repeated_values_are_written_and_validated_by_row(sink):
    """Such columns are stored with a dictionary, which may have entries of unselected rows."""
    samples = [("a", "1", True), (None, None, None), ("", "22", False), ("é" * 70, "1", True)]
    rows = [(n, *samples[n % 4]) for n in range(2000)] + [(2000, "a\0", "1", True)]
    records = [dict(zip("nsib", row, strict=True)) for row in rows]
    sink.upload_rows("n INT, s STRING, i STRING, b BOOLEAN", records)
    sink.database("CREATE TABLE t (n int, s varchar(70), i int, b boolean)")
    sink.assert_fails(expected_message=["row index 2000", "NUL"])
    sink.download("--limit", 2000)
    select = "SELECT n, s, i::text, b FROM t ORDER BY n"
    assert sink.database(select) == rows[:2000]
    sink.upload_rows("n INT, s STRING, i STRING, b BOOLEAN", records[:2000], table="valid")
    sink.download("--overwrite", source="valid")
    assert sink.database(select) == rows[:2000]
