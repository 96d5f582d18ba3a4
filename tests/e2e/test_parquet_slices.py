"""A row group that is too large to pass through whole is sent in slices, which any engine reads."""

import json
import os
import subprocess
import sys
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import skip_unavailable_suite
from proxies import TcpProxy, stop_at_stall

# Just over the row limit of a row group, which gives three slices.
ROW_COUNT = 1_050_007
WRITERS = {
    "duckdb": lambda table, path: duckdb.from_arrow(table).write_parquet(
        str(path), row_group_size=2 * ROW_COUNT
    ),
    "polars": lambda table, path: pl.DataFrame(table).write_parquet(path, row_group_size=ROW_COUNT),
    "pyarrow": lambda table, path: pq.write_table(table, path, row_group_size=ROW_COUNT),
    "pyarrow v2": lambda table, path: pq.write_table(
        table, path, row_group_size=ROW_COUNT, data_page_version="2.0", max_rows_per_page=33_333
    ),
}


@pytest.fixture(scope="module")
def table():
    return duckdb.sql(
        f"""SELECT i AS n, CASE WHEN i % 11 > 0 THEN 'text ' || i END AS note,
            'group' || i // 1000 AS label, CASE WHEN i % 5 > 0 THEN i % 3 = 0 END AS flag,
            range(i % 3) AS items, {{'x': i % 7}} AS point FROM range({ROW_COUNT}) t(i)"""
    ).to_arrow_table()


def write_row_group(tunnel, table, writer="pyarrow"):
    path = tunnel.directory / "a.parquet"
    WRITERS[writer](table, path)
    assert pq.read_metadata(path).num_row_groups == 1
    return path


def list_row_group_sizes(files):
    footers = [pq.read_metadata(file) for file in files]
    return sorted(f.row_group(i).num_rows for f in footers for i in range(f.num_row_groups))


@pytest.mark.parametrize("writer", WRITERS)
def test_slices_are_read_by_other_engines(tunnel, list_data_files, table, writer):
    path = write_row_group(tunnel, table, writer)
    tunnel("upload", path, "t", "--create")
    files = list_data_files(tunnel, "t")
    assert list_row_group_sizes(files) == [330_007, 360_000, 360_000]
    assert tunnel.download_arrow("t").cast(table.schema).equals(table)
    for stored in [
        tunnel.read_with_deltalake("t"),
        pq.read_table(files),
        duckdb.read_parquet(files).to_arrow_table(),
        pl.read_parquet(files).to_arrow(),
    ]:
        assert stored.cast(table.schema).sort_by("n").equals(table)

    old_polars_path = os.environ.get("OLD_POLARS") or skip_unavailable_suite(
        "the Polars 1.31 suite"
    )
    script = (
        "import polars as pl, sys;"
        "assert pl.read_parquet(sys.argv[2:]).sort('n').equals(pl.read_parquet(sys.argv[1]))"
    )
    command = [sys.executable, "-c", script, path, *files]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": old_polars_path}, check=True)


def test_slice_has_no_dictionary_entry_of_another_slice(tunnel, list_data_files):
    labels = pa.array(["first"] + ["middle"] * (ROW_COUNT - 2) + ["last"])
    path = tunnel.directory / "a.parquet"
    pq.write_table(pa.table({"c": labels}), path, row_group_size=ROW_COUNT, compression="none")
    tunnel("upload", path, "t", "--create")
    (file,) = list_data_files(tunnel, "t")
    stored = pq.ParquetFile(file, read_dictionary=["c"])
    dictionaries = [stored.read_row_group(i)["c"].chunk(0).dictionary for i in range(3)]
    expected = [["first", "middle"], ["middle"], ["middle", "last"]]
    assert [dictionary.to_pylist() for dictionary in dictionaries] == expected


@pytest.mark.parametrize("is_worker", [False, True])
def test_bad_value_in_a_later_slice_is_reported_with_its_row(tunnel, is_worker):
    tunnel("sql", "CREATE TABLE t (c VARCHAR(3))")
    column = pa.array(["abcd" if row == 900_000 else "abc" for row in range(ROW_COUNT)])
    path = write_row_group(tunnel, pa.table({"c": column}))
    options = ["--session", tunnel.create_session("t"), "--block-id", 0] if is_worker else []
    tunnel.assert_fails("upload", path, "t", *options, expected_message="a.parquet, row 900001")
    assert tunnel.download_rows("t") == []


def test_damaged_page_at_a_cut_fails_the_upload(tunnel, table):
    path = tunnel.directory / "a.parquet"
    options = {"max_rows_per_page": ROW_COUNT, "data_page_size": 1 << 30, "use_dictionary": False}
    pq.write_table(table.select(["n"]), path, ROW_COUNT, write_page_checksum=True, **options)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    tunnel("sql", "CREATE TABLE t (n BIGINT)")
    tunnel.assert_fails("upload", path, "t", expected_message="a.parquet")
    assert tunnel.download_rows("t") == []


@pytest.mark.parametrize("row_count", [10, 100_000, ROW_COUNT])
@pytest.mark.parametrize("name", ["n", "items"])
def test_footer_that_declares_too_few_rows_fails_the_upload(tunnel, table, name, row_count):
    def encode_row_count(count):
        """Returns a Thrift `i64` field that follows the previous field."""
        groups = [2 * count >> shift & 0x7F for shift in range(0, (2 * count).bit_length(), 7)]
        return bytes([0x16, *(group | 0x80 for group in groups[:-1]), groups[-1]])

    path = write_row_group(tunnel, table.select([name]).slice(0, row_count))
    # The row group's count is the last one in the footer.
    before, _, after = path.read_bytes().rpartition(encode_row_count(row_count))
    path.write_bytes(before + encode_row_count(row_count - 1) + after)
    assert pq.read_metadata(path).row_group(0).num_rows == row_count - 1
    tunnel.assert_fails("upload", path, "t", "--create", expected_message="has more than the")


def test_upsert_slices_its_key(tunnel, table):
    rows = table.select(["n", "label"])
    tunnel("sql", "CREATE TABLE t (n BIGINT PRIMARY KEY, label STRING)")
    tunnel("upload", "-", "t", stdin="n,label\n900000,old\n")
    tunnel("upsert", write_row_group(tunnel, rows), "t")
    assert tunnel.download_arrow("t").cast(rows.schema).sort_by("n").equals(rows)


@pytest.mark.parametrize("has_slices", [True, False])
def test_resumed_upload_splits_the_file_as_its_journal_says(tunnel, list_data_files, has_slices):
    remote_cli = tunnel.with_env(TUNNEL_HISTORY=str(tunnel.directory / "history")).start_server()
    rows = duckdb.sql(f"SELECT i AS n, hash(i)::DOUBLE AS x FROM range({ROW_COUNT}) t(i)")
    rows = rows.to_arrow_table()
    path = write_row_group(tunnel, rows)
    remote_cli("sql", "CREATE TABLE t (n BIGINT, x DOUBLE)")
    command = ["upload", path, "t", "-bs", 1]
    sent_bytes = path.stat().st_size * (0.8 if has_slices else 0.01)
    proxy = TcpProxy(remote_cli.url, stall_after_bytes=sent_bytes)
    client, _ = stop_at_stall(remote_cli, command, proxy)
    if not has_slices:
        # The journal of a release that did not slice. No block is complete yet.
        (state_path,) = Path(tunnel.directory, "history").rglob("state.json")
        state = json.loads(state_path.read_text())
        del state["allow_partial_passthrough"]
        state_path.write_text(json.dumps(state))
    client.run_json("resume")
    assert (max(list_row_group_sizes(list_data_files(client, "t"))) == 360_000) == has_slices
    assert client.download_arrow("t").equals(rows)
