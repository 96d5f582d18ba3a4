"""The manual's examples move a table of hard values from real systems into Tunnel, and back."""

import datetime as dt
import json
import multiprocessing
import os
import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import skip_unavailable_suite
from databases import PASSWORD
from harness import BINARY, ROOT, sort_rows_by

# Each column's type in Arrow, Tunnel, PostgreSQL and MySQL.
COLUMNS = {
    "id": (pa.int64(), "BIGINT", "bigint", "BIGINT"),
    "note": (pa.string(), "STRING", "text", "TEXT"),
    "payload": (pa.binary(), "BINARY", "bytea", "BLOB"),
    "tags": (pa.list_(pa.string()), "ARRAY<STRING>", "text[]", "JSON"),
    "price": (pa.decimal128(12, 2), "DECIMAL(12,2)", "numeric(12,2)", "DECIMAL(12,2)"),
    "ratio": (pa.float64(), "DOUBLE", "float8", "DOUBLE"),
    "paid": (pa.bool_(), "BOOLEAN", "boolean", "BOOLEAN"),
    "day": (pa.date32(), "DATE", "date", "DATE"),
    "placed": (pa.timestamp("us", "UTC"), "TIMESTAMP", "timestamptz", "TIMESTAMP(6) NULL"),
}
SCHEMA = pa.schema({name: types[0] for name, types in COLUMNS.items()})
FRAGMENTS = ["a", "n", "é", "北", "😀", " ", ",", "\t", '"', "'", "\\", "NULL", "{", ")", "=", "#"]
FRAGMENTS += ["\\\\host\\share", "C:\\dir\\", "\\.", '="7"']
DELIMITER_FRAGMENTS = ["\n", "\r", "\r\n", "\x01", "\x02", "\\N"]
INFINITIES = [float("inf"), float("-inf")]


def format_columns(system):
    type_index = ["arrow", "tunnel", "postgres", "mysql"].index(system)
    return ", ".join(f"{name} {types[type_index]}" for name, types in COLUMNS.items())


def generate_rows(fragments, special_floats=INFINITIES, min_tag_count=0):
    rng = random.Random(1)

    def generate_text():
        return "".join(rng.choices(fragments, k=rng.randrange(5)))

    def generate_tags():
        tag_count = rng.choice([0, rng.randrange(min_tag_count, 4)])
        return [rng.choice([None, generate_text(), generate_text()]) for _ in range(tag_count)]

    start = dt.datetime(1990, 1, 1, tzinfo=dt.UTC)
    generators = {
        "note": generate_text,
        "payload": lambda: rng.choice([rng.randbytes(rng.randrange(40)), b"\\N", b"\xe4\t\xc3\\"]),
        "tags": generate_tags,
        "price": lambda: Decimal(rng.randrange(-(10**12) + 1, 10**12)).scaleb(-2),
        "ratio": lambda: rng.choice([rng.random(), -1e300, 0.1 + 0.2, *special_floats]),
        "paid": lambda: rng.random() < 0.5,
        "day": lambda: start.date() + dt.timedelta(days=rng.randrange(-30_000, 30_000)),
        "placed": lambda: start + dt.timedelta(microseconds=rng.randrange(10**15)),
    }
    return [
        {"id": row_id}
        | {
            name: None if rng.random() < 0.1 else generate()
            for name, generate in generators.items()
        }
        for row_id in range(500)
    ]


def list_examples(section):
    """Returns the language and the text of each code block in a section of the manual's page."""
    page = (ROOT / "docs/other-systems.md").read_text()
    text = page.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.S | re.M)


def run_shell_script(tunnel, script):
    env = tunnel.env | {"PATH": f"{BINARY.parent}:{tunnel.env['PATH']}"}
    command = ["bash", "-eo", "pipefail", "-c", script]
    result = subprocess.run(command, env=env, cwd=tunnel.directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def assert_same_rows(table, expected_rows):
    for actual, expected in zip(sort_rows_by(table, "id"), expected_rows, strict=True):
        assert actual == expected


def create_database_tables(database, rows):
    """Creates `orders` with `rows`, and an empty `orders_copy`."""
    for name in ["orders", "orders_copy"]:
        database(f"DROP TABLE IF EXISTS {name}")
        database(f"CREATE TABLE {name} ({format_columns(database.kind)})")
    with database.connection.cursor() as cursor:
        statement = f"INSERT INTO orders VALUES ({', '.join(['%s'] * len(COLUMNS))})"
        cursor.executemany(statement, [list(row.values()) for row in rows])


def assert_copy_is_equal(database):
    copied_rows = database("SELECT * FROM orders_copy ORDER BY id")
    assert copied_rows == database("SELECT * FROM orders ORDER BY id")
    database("DROP TABLE orders, orders_copy")


def connect_psql(tunnel, database):
    login = {"PGUSER": "app", "PGPASSWORD": PASSWORD, "PGDATABASE": "d"}
    settings = {"PGCLIENTENCODING": "UTF8", "PGTZ": "Asia/Kolkata"}
    return tunnel.with_env(PGHOST="127.0.0.1", PGPORT=str(database.port), **login, **settings)


@pytest.mark.parametrize("example_index", [0, 1], ids=["text", "csv"])
@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_postgres_round_trip(tunnel, database, example_index):
    rows = generate_rows([*FRAGMENTS, *DELIMITER_FRAGMENTS, "\b", "\f", "\v"])
    create_database_tables(database, rows)
    tunnel("sql", f"CREATE TABLE orders ({format_columns('tunnel')})")
    _, script = list_examples("PostgreSQL")[example_index]
    run_shell_script(connect_psql(tunnel, database), script)
    assert_same_rows(tunnel.download_arrow("orders"), rows)
    assert_copy_is_equal(database)


@pytest.mark.parametrize("example_index", [0, 1], ids=["text", "csv"])
@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_postgres_nested_values_round_trip(tunnel, database, example_index):
    database(
        "DROP TYPE IF EXISTS item",
        "CREATE TYPE item AS (n int, s text)",
        "CREATE TABLE orders (id int, grid int[][], items item[], blobs bytea[], counts jsonb)",
        "CREATE TABLE orders_copy (LIKE orders)",
        r"""INSERT INTO orders VALUES (1, '{{1,NULL},{3,4}}',
            ARRAY[(1, 'a "b" \'), (NULL, ''), NULL]::item[], ARRAY['\x00ff'::bytea], '{"k\"": 1}')""",
    )
    tunnel(
        "sql",
        "CREATE TABLE orders (id INT, grid ARRAY<ARRAY<INT>>, items ARRAY<STRUCT<n:INT,s:STRING>>,"
        " blobs ARRAY<BINARY>, counts MAP<STRING,INT>)",
    )
    _, script = list_examples("PostgreSQL")[example_index]
    run_shell_script(connect_psql(tunnel, database), script)
    items = [{"n": 1, "s": 'a "b" \\'}, {"n": None, "s": ""}, None]
    assert tunnel.download_rows("orders") == [(1, [[1, None], [3, 4]], items, ["00ff"], {'k"': 1})]
    assert_copy_is_equal(database)


@pytest.mark.parametrize("is_enclosed", [False, True], ids=["defaults", "enclosed"])
@pytest.mark.parametrize("database", ["mysql"], indirect=True)
def test_mysql_round_trip(tunnel, database, is_enclosed):
    rows = generate_rows([*FRAGMENTS, *DELIMITER_FRAGMENTS, "\0", "\x1a"], special_floats=[])
    database("SET time_zone = '+00:00'")
    json_rows = [
        row | {"tags": None if row["tags"] is None else json.dumps(row["tags"])} for row in rows
    ]
    create_database_tables(database, json_rows)
    tunnel("sql", f"CREATE TABLE orders ({format_columns('tunnel')})")
    for language, text in list_examples("MySQL"):
        text = text.replace("/var/lib/mysql-files/", f"{database.directory}/{is_enclosed}-")
        if is_enclosed:
            text = text.replace("mysql\n", "mysql --field-delimiter , --quote '\"'\n")
            clause = "FIELDS TERMINATED BY ',' ENCLOSED BY '\"'"
            text = re.sub(r"export.txt'|SET binary", rf"\g<0> {clause}", text)
        if language == "sh":
            run_shell_script(tunnel, text)
        else:
            database(*text.split(";\n")[:-1])
    assert_same_rows(tunnel.download_arrow("orders"), rows)
    assert_copy_is_equal(database)


def execute_in_spark(directory, language, text):
    """Runs SQL or Python in this process's Spark session, which the first call starts."""
    os.chdir(directory)
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable, "TZ": "UTC"}
    from pyspark.sql import SparkSession

    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    builder = SparkSession.builder.master("local[1]").config(map=settings)
    spark = builder.enableHiveSupport().getOrCreate()
    if language == "sql":
        spark.sql(text)
    else:
        exec(text, {"spark": spark})


@pytest.fixture(scope="module")
def run_in_spark(tmp_path_factory):
    """A function that runs code in Spark. A process can start only one JVM, so this has its own."""
    if not shutil.which("java"):
        skip_unavailable_suite("the Spark suite, which needs Java 17 or later,")
    directory = tmp_path_factory.mktemp("spark")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield lambda *code: executor.submit(execute_in_spark, directory, *code).result()


def assert_spark_round_trip(tunnel, run_in_spark, examples, rows):
    directory = tunnel.directory
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), directory / "orders.parquet")
    for name in ["orders", "orders_copy"]:
        run_in_spark("sql", f"DROP TABLE IF EXISTS {name}")
    run_in_spark(
        "sql", f"CREATE TABLE orders AS SELECT * FROM parquet.`{directory}/orders.parquet`"
    )
    tunnel("sql", f"CREATE TABLE orders ({format_columns('tunnel')})")
    for language, text in examples:
        text = text.replace("/warehouse/", f"{directory}/")
        if language == "sh":
            run_shell_script(tunnel, text)
        else:
            run_in_spark(language, text)
    assert_same_rows(tunnel.download_arrow("orders"), rows)
    run_in_spark("python", f"spark.table('orders_copy').write.parquet('{directory}/copy')")
    copy = pq.read_table(directory / "copy", coerce_int96_timestamp_unit="us")
    assert_same_rows(copy.cast(SCHEMA), rows)


def test_spark_round_trip(tunnel, run_in_spark):
    rows = generate_rows([*FRAGMENTS, *DELIMITER_FRAGMENTS, "\0"])
    assert_spark_round_trip(tunnel, run_in_spark, list_examples("Spark"), rows)


def test_hive_round_trip(tunnel, run_in_spark):
    rows = generate_rows([*FRAGMENTS, "\0"], min_tag_count=2)
    assert_spark_round_trip(tunnel, run_in_spark, list_examples("Hive"), rows)


def test_hive_round_trip_with_escapes(tunnel, run_in_spark):
    rows = generate_rows([*FRAGMENTS, *DELIMITER_FRAGMENTS], min_tag_count=2)
    row_format = r"""ROW FORMAT SERDE 'org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe'
        WITH SERDEPROPERTIES ('escape.delim' = '\\', 'serialization.escape.crlf' = 'true') STORED"""
    examples = [
        (language, text.replace("STORED", row_format).replace("hive\n", "hive --escape '\\'\n"))
        for language, text in list_examples("Hive")
    ]
    assert_spark_round_trip(tunnel, run_in_spark, examples, rows)


def test_excel_round_trip(tunnel):
    rows = generate_rows([*FRAGMENTS, *DELIMITER_FRAGMENTS, "+", "-", "@"])
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), tunnel.directory / "orders.parquet")
    tunnel("upload", "orders.parquet", "orders", "--create")
    tunnel("sql", f"CREATE TABLE orders_copy ({format_columns('tunnel')})")
    [(_, script)] = list_examples("Excel")
    run_shell_script(tunnel, script)
    assert_same_rows(tunnel.download_arrow("orders_copy"), rows)
