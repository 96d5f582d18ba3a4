"""A text upload compresses enough chunks with zstd to be close to Polars' size, and stays readable."""

import random

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def generate_measures(rng):
    def generate_value():
        return None if rng.random() < 0.02 else rng.randrange(3_000_000) / 100

    return {f"m{index}": [generate_value() for _ in range(100_000)] for index in range(3)}


def generate_urls(rng):
    def generate_url():
        section = rng.choice(["shop", 'api/"v2"', "static/img", "搜索"])
        return f"/{section}/item/{rng.randrange(50_000)}" if rng.random() < 0.98 else None

    return {"url": [generate_url() for _ in range(100_000)]}


@pytest.mark.parametrize("generate_columns", [generate_measures, generate_urls])
def test_csv_is_stored_within_a_tenth_of_the_size_from_polars(
    tunnel, list_data_files, generate_columns
):
    frame = pl.DataFrame(generate_columns(random.Random(0))).with_row_index("n")
    frame = frame.cast({"n": pl.Int64})
    frame.write_csv(tunnel.directory / "in.csv")
    frame.write_parquet(tunnel.directory / "polars.parquet")
    tunnel("upload", "in.csv", "t", "--create")

    max_bytes = 1.1 * (tunnel.directory / "polars.parquet").stat().st_size
    assert tunnel.run_json("describe", "t")["bytes"] < max_bytes
    files = list_data_files(tunnel, "t")
    row_group = pq.read_metadata(files[0]).row_group(0)
    assert "ZSTD" in [row_group.column(index).compression for index in range(frame.width)]
    for table in [
        tunnel.download_arrow("t"),
        tunnel.read_with_deltalake("t"),
        pl.read_parquet(files),
        pq.read_table(files),
        pa.table(duckdb.sql(f"FROM read_parquet({files})")),
    ]:
        assert pl.DataFrame(table).sort("n").equals(frame)
