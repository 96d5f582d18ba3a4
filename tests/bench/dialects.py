"""Uploads and downloads in each dialect, beside plain CSV.

Usage: dialects.py [KIND... | FILE.parquet...]. The default kinds are those that take under a minute.
"""

import sys

import duckdb
from inputs import (
    compute_digest,
    create_workspace,
    generate_table,
    load_tables,
    measure_seconds,
    print_comparison,
    remove_path,
    save_table,
)

DIALECTS = ["postgres", "postgres-csv", "mysql", "hive", "spark", "excel"]
DEFAULT_KINDS = ["orders", "mostly NULL", "non-Latin"]


def measure_dialect(remote_cli, table, options):
    """Returns the seconds to download table `t` with `options`, and to upload that file."""
    path = remote_cli.directory / "a.csv"
    empty = save_table(table.slice(0, 0), remote_cli.directory / "empty.parquet")

    def recreate_copy():
        remote_cli("sql", "DROP TABLE IF EXISTS copy")
        remote_cli("vacuum", "--retain", "0s", "--yes")
        remote_cli("upload", empty, "copy", "--create")

    download_seconds = measure_seconds(
        lambda: remote_cli("download", "t", path, *options), lambda: remove_path(path)
    )
    upload_seconds = measure_seconds(
        lambda: remote_cli("upload", path, "copy", *options), recreate_copy
    )
    stored = remote_cli.read_with_deltalake("copy").cast(table.schema)
    assert compute_digest(duckdb.from_arrow(stored)) == compute_digest(duckdb.from_arrow(table))
    return download_seconds, upload_seconds


def benchmark_table(kind, table):
    with create_workspace() as tunnel:
        remote_cli = tunnel.start_server()
        remote_cli("upload", save_table(table, tunnel.directory / "a.parquet"), "t", "--create")
        plain_times = measure_dialect(remote_cli, table, [])
        for dialect in DIALECTS:
            times = measure_dialect(remote_cli, table, ["--dialect", dialect])
            for job, seconds, plain_seconds in zip(
                ["download", "upload"], times, plain_times, strict=True
            ):
                print_comparison(f"{kind}, {dialect} {job}", seconds, {"CSV": plain_seconds})


if __name__ == "__main__":
    default_tables = ((kind, generate_table(kind)) for kind in DEFAULT_KINDS)
    for kind, table in load_tables() if sys.argv[1:] else default_tables:
        benchmark_table(kind, table)
