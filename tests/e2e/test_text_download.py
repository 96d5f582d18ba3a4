"""Text downloads of row groups that have many pages, which end at different rows in each column."""

import datetime
import json
import random

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

ROW_COUNT = 90_000
WORDS = [
    "plain",
    "a,b",
    'say "hi"',
    "line\nbreak",
    "tab\t",
    "C:\\new",
    "数据",
    "данные",
    "😀",
    "\x01",
]


@pytest.fixture(scope="module")
def table():
    rng = random.Random(0)
    rows = range(ROW_COUNT)

    def generate_text(word_count):
        words = rng.choices(WORDS, k=rng.randrange(word_count))
        return None if rng.random() < 0.1 else " ".join([*words, f"{rng.getrandbits(40):x}"])

    return pa.table(
        {
            "id": rows,
            "region": ["north" if row < 80_000 else "south" for row in rows],
            "title": [generate_text(4) for _ in rows],
            "body": [generate_text(30) for _ in rows],
            "amount": [rng.randrange(-(10**9), 10**9) / 1000 for _ in rows],
            "rare": [row if rng.random() < 0.03 else None for row in rows],
            "day": [datetime.date.fromordinal(rng.randrange(400_000, 900_000)) for _ in rows],
        }
    )


def read_csv(path, schema):
    return pyarrow.csv.read_csv(
        path,
        parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True),
        convert_options=pyarrow.csv.ConvertOptions(column_types=schema, strings_can_be_null=True),
    )


def test_csv_and_json_lines_have_every_row_in_order(tunnel, table):
    source = tunnel.directory / "source.parquet"
    pq.write_table(table, source, use_dictionary=["region"], data_page_size=100_000)
    tunnel("upload", source, "t", "--create")

    tunnel("download", "t", "rows.csv")
    assert read_csv(tunnel.directory / "rows.csv", table.schema).equals(table)

    tunnel("download", "t", "rows.jsonl")
    lines = (tunnel.directory / "rows.jsonl").read_bytes().splitlines()
    expected_rows = [row | {"day": row["day"].isoformat()} for row in table.to_pylist()]
    assert [json.loads(line) for line in lines] == expected_rows


def test_partitions_keep_their_rows(tunnel, table):
    source = tunnel.directory / "source.parquet"
    pq.write_table(table, source)
    tunnel("upload", source, "t", "--create", "--partition-by", "region")

    tunnel("download", "t", "rows.csv")
    rows = read_csv(tunnel.directory / "rows.csv", table.schema)
    assert rows.select(table.column_names).sort_by("id").equals(table)

    tunnel("download", "t", "export/", "--columns", "id,body")
    for region, expected in [("north", table.slice(0, 80_000)), ("south", table.slice(80_000))]:
        [path] = (tunnel.directory / "export" / f"region={region}").iterdir()
        assert read_csv(path, table.schema).equals(expected.select(["id", "body"]))
