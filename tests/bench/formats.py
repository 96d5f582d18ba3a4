"""The command line beside DuckDB and Polars, on each kind of table in each format.

Usage: formats.py [KIND... | FILE.parquet...] [JOB...]. The peers only turn one file into another.
"""

import re
from pathlib import Path

import duckdb
import polars as pl
import pyarrow.parquet as pq
from inputs import (
    compute_digest,
    create_workspace,
    load_tables,
    measure_seconds,
    print_comparison,
    remove_path,
    save_table,
    select_from_argv,
)

FILES = {
    "csv": ("a.csv", ""),
    "parquet": ("a.parquet", ""),
    # pyarrow's row groups of a million rows, with a timestamp in Spark's default type.
    "int96": ("int96.parquet", ""),
    "jsonl": ("a.jsonl", ""),
    "gzip": ("a.csv.gz", ""),
    "bars": ("bars.csv", "DELIMITER '||'"),
    "create": ("a.csv", ""),
    "partitions": ("a.csv", ""),
    "files": ("many", ""),
}
DOWNLOADS = {"to-csv": "out.csv", "to-parquet": "out.parquet", "to-jsonl": "out.jsonl"}
NESTED = ["parquet", "int96", "jsonl", "to-parquet", "to-jsonl"]


def get_size_mb(path):
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file()) / 1e6


def write_input(table, job, directory):
    name, options = FILES[job]
    path = directory / name
    if job == "files":
        path.mkdir()
        for n, part in enumerate(pl.DataFrame(table).iter_slices(max(200, len(table) // 2000))):
            part.write_csv(path / f"{n:05}.csv")
    elif job == "int96":
        pq.write_table(table, path, use_deprecated_int96_timestamps=True)
    elif not path.exists():
        save_table(table, path, options)
    return path


def build_peer_uploads(table, job, path, output_path):
    """Returns each peer's conversion of the input to Parquet. Peers get the schema if Tunnel does."""
    relation = duckdb.from_arrow(table)
    types = dict(zip(relation.columns, map(str, relation.types), strict=True))
    schema = pl.DataFrame(table.slice(0, 0)).schema
    source = f"{path}/*.csv" if job == "files" else path
    rows = {
        "parquet": f"'{path}'",
        "int96": f"'{path}'",
        "create": f"'{path}'",
        "jsonl": f"read_ndjson('{path}', columns={types})",
        "bars": f"read_csv('{path}', delim='||', header=true, columns={types})",
    }.get(job, f"read_csv('{source}', header=true, auto_detect=false, columns={types})")
    # Polars reads no JSON number as a decimal.
    floats = {name: pl.Float64 if ty.is_decimal() else ty for name, ty in schema.items()}
    scan = {
        "parquet": lambda: pl.scan_parquet(path),
        "int96": lambda: pl.scan_parquet(path),
        "create": lambda: pl.scan_csv(path, try_parse_dates=True, infer_schema_length=10_000),
        "jsonl": lambda: pl.scan_ndjson(path, schema=floats).cast(dict(schema)),
    }.get(job, lambda: pl.scan_csv(source, schema=schema))
    is_partitioned = job == "partitions"
    options = "FORMAT parquet" + ", PARTITION_BY part" * is_partitioned
    peers = {"DuckDB": lambda: duckdb.execute(f"COPY (FROM {rows}) TO '{output_path}' ({options})")}
    if job != "bars":
        peers["Polars"] = lambda: scan().sink_parquet(
            pl.PartitionBy(output_path, key="part") if is_partitioned else output_path
        )
    return peers


def benchmark_upload(remote_cli, kind, table, job):
    directory = remote_cli.directory
    name = f"{re.sub('[^a-z]', '_', kind.lower())}_{job}"
    if job == "partitions":
        table = (
            duckdb.from_arrow(table)
            .project("*, (hash(row_number() OVER ()) % 100)::INT AS part")
            .to_arrow_table()
        )
        remove_path(directory / "a.csv")
    elif job == "int96":
        time = "make_timestamp(1750000000000000 + 1000 * row_number() OVER ()) AS time"
        table = duckdb.from_arrow(table).project(f"*, {time}").to_arrow_table()
    path = write_input(table, job, directory)
    output_path = directory / "out"
    empty = save_table(table.slice(0, 0), directory / "empty.parquet")
    options = {"create": ["--create"], "bars": ["-fd", "||"]}

    def prepare():
        remote_cli("sql", f"DROP TABLE IF EXISTS {name}")
        remote_cli("vacuum", "--retain", "0s", "--yes")
        if job != "create":
            remote_cli(
                "upload",
                empty,
                name,
                "--create",
                *["--partition-by", "part"] * (job == "partitions"),
            )

    tunnel_seconds = measure_seconds(
        lambda: remote_cli("upload", path, name, *options.get(job, [])), prepare
    )
    stored = remote_cli.run_json("describe", name)
    if job == "create":
        assert stored["rows"] == len(table)
    else:
        assert compute_digest(
            duckdb.from_arrow(remote_cli.read_with_deltalake(name).cast(table.schema))
        ) == compute_digest(duckdb.from_arrow(table))
    times = {}
    sizes = {}
    for peer, operation in build_peer_uploads(table, job, path, output_path).items():
        times[peer] = measure_seconds(operation, lambda: remove_path(output_path))
        sizes[peer] = get_size_mb(output_path)
    stored_mb = stored["bytes"] / 1e6
    size_note = f"({stored_mb:.1f} MB, {stored_mb / min(sizes.values()):.2f} of the smallest)"
    print_comparison(f"{kind}, {job}", tunnel_seconds, times, size_note)
    remote_cli("sql", f"DROP TABLE {name}")
    for temporary_path in (
        [output_path, path]
        if job in ("partitions", "files", "int96", "jsonl", "gzip", "bars")
        else [output_path]
    ):
        remove_path(temporary_path)


def benchmark_download(remote_cli, kind, table, job):
    source = write_input(table, "parquet", remote_cli.directory)
    output_path = remote_cli.directory / DOWNLOADS[job]
    text = write_input(table, "jsonl" if kind == "nested" else "csv", remote_cli.directory)
    remote_cli("sql", "DROP TABLE IF EXISTS t")
    remote_cli(
        "upload",
        save_table(table.slice(0, 0), remote_cli.directory / "empty.parquet"),
        "t",
        "--create",
    )
    remote_cli("upload", text, "t")
    tunnel_seconds = measure_seconds(
        lambda: remote_cli("download", "t", output_path), lambda: remove_path(output_path)
    )
    polars_format = output_path.suffix[1:].replace("jsonl", "ndjson")
    scan = getattr(pl, f"scan_{polars_format}")
    assert scan(output_path).select(pl.len()).collect().item() == len(table)
    peers = {
        "DuckDB": lambda: duckdb.execute(f"COPY (FROM '{source}') TO '{output_path}'"),
        "Polars": lambda: getattr(pl.scan_parquet(source), f"sink_{polars_format}")(output_path),
    }
    print_comparison(
        f"{kind}, {job}",
        tunnel_seconds,
        {
            peer: measure_seconds(operation, lambda: remove_path(output_path))
            for peer, operation in peers.items()
        },
    )
    remove_path(Path(output_path))


if __name__ == "__main__":
    for kind, table in load_tables():
        with create_workspace() as tunnel:
            remote_cli = tunnel.start_server()
            for job in select_from_argv([*FILES, *DOWNLOADS]):
                if kind != "nested" or job in NESTED:
                    (benchmark_download if job in DOWNLOADS else benchmark_upload)(
                        remote_cli, kind, table, job
                    )
