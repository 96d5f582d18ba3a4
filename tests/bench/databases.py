"""Benchmarks of PostgreSQL as a source and as a sink, beside its bare `COPY` and other clients.

Usage: databases.py [FILE.parquet... | KIND...] [read] [write] [memory].
PEER_PYTHON names an interpreter with connectorx, adbc-driver-postgresql, pgpq, psycopg, pyarrow and
deltalake. Set TMPDIR to a memory file system. The server shares this machine's cores.

Each client's CPU time includes reading or writing the Delta table. Tunnel's also includes its startup
and its embedded server, whereas a peer's excludes Python's startup and imports.
"""

import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
from inputs import (
    RUNS,
    compute_digest,
    create_workspace,
    load_tables,
    measure_command,
    remove_path,
    select_from_argv,
)

# isort: split
# This is the module in tests/e2e, which `inputs` puts first in the search path.
from databases import start_postgres

PEER_PYTHON = os.environ.get("PEER_PYTHON", sys.executable)
PEER_SCRIPT = Path(__file__).with_name("database_peers.py")
MEMORY_SCALE = 10


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_process(run_process):
    """Returns the duration and the CPU time of the process that `run_process` waits for."""
    cpu_start = get_child_cpu_seconds()
    start = time.perf_counter()
    run_process()
    return time.perf_counter() - start, get_child_cpu_seconds() - cpu_start


def measure_psql(url, command):
    arguments = ["psql", "-Xq", url, "-c", command]
    return measure_process(lambda: subprocess.run(arguments, check=True))


def measure_peer(peer, *args):
    """Returns None if the peer fails, for example on a column type."""
    command = [PEER_PYTHON, PEER_SCRIPT, peer, *args]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        print(f"{peer} failed: {result.stderr.strip().splitlines()[-1:]}", flush=True)
        return None
    return tuple(map(float, result.stdout.split()))


def compare_clients(name, clients, reset):
    """Prints the median duration and CPU time of each client. The last one runs last."""
    samples = {client: [] for client in clients}
    for _ in range(RUNS):
        for client, measure in clients.items():
            reset()
            if sample := measure():
                samples[client].append(sample)
    for client, client_samples in samples.items():
        if client_samples:
            seconds, cpu_seconds = map(statistics.median, zip(*client_samples, strict=True))
            print(f"{name}, {client}: {seconds:.2f} s, {cpu_seconds:.2f} s of CPU", flush=True)


def assert_same_rows(tunnel, table):
    expected, actual = (tunnel.read_with_deltalake(name) for name in ("original", table))
    assert compute_digest(duckdb.from_arrow(actual)) == compute_digest(duckdb.from_arrow(expected))


def benchmark_read(name, tunnel, database):
    url = database.get_url()
    directory = tunnel.directory / "peer"
    clients = {"bare COPY": lambda: measure_psql(url, r"\copy source TO /dev/null (FORMAT binary)")}
    for peer in ["ConnectorX", "partitioned ConnectorX", "ADBC"]:
        clients[peer] = lambda peer=peer: measure_peer(peer, url, "source", directory)
    command = ["upload", url, "loaded", "--table", "source", "--create", "--overwrite"]
    clients["Tunnel"] = lambda: measure_process(lambda: tunnel(*command))
    compare_clients(f"{name} from PostgreSQL", clients, lambda: remove_path(directory))
    assert_same_rows(tunnel, "loaded")


def benchmark_write(name, tunnel, database):
    url = database.get_url()
    location = tunnel.get_location("original")
    copy_path = tunnel.directory / "rows.bin"
    measure_psql(url, rf"\copy source TO '{copy_path}' (FORMAT binary)")
    database("CREATE TABLE sink (LIKE source)")
    copy_command = rf"\copy sink FROM '{copy_path}' (FORMAT binary)"
    clients = {"bare COPY": lambda: measure_psql(url, copy_command)}
    for peer in ["ADBC ingest", "pgpq"]:
        clients[peer] = lambda peer=peer: measure_peer(peer, url, "sink", location)
    command = ["download", "original", url, "--table", "sink"]
    clients["Tunnel"] = lambda: measure_process(lambda: tunnel(*command))
    compare_clients(
        f"{name} to PostgreSQL", clients, lambda: database("TRUNCATE sink", "CHECKPOINT")
    )
    assert database("SELECT count(*) FROM sink") == database("SELECT count(*) FROM source")
    database("DROP TABLE sink")
    copy_path.unlink()


def benchmark_memory(name, tunnel, database):
    """Reads the table ten times over in one query, which needs no space in the database."""
    query = " UNION ALL ".join(["SELECT * FROM source"] * MEMORY_SCALE)
    for label, selection in [("table", "source"), ("query", query)]:
        command = ["upload", database.get_url(), label + "_rows", f"--{label}", selection]
        seconds, peak_mib = measure_command(tunnel, *command, "--create")
        row_count = tunnel.run_json("describe", label + "_rows")["rows"]
        print(f"{name}, {label} of {row_count} rows: {seconds:.1f} s, {peak_mib} MiB", flush=True)


PARTS = {"read": benchmark_read, "write": benchmark_write, "memory": benchmark_memory}


def main():
    for name, table in load_tables():
        with create_workspace() as tunnel, start_postgres() as database:
            pq.write_table(table, tunnel.directory / "original.parquet")
            del table
            tunnel("upload", "original.parquet", "original", "--create")
            tunnel("download", "original", database.get_url(), "--table", "source", "--create")
            database("VACUUM (FREEZE, ANALYZE) source", "CHECKPOINT")
            for part in select_from_argv(PARTS):
                PARTS[part](name, tunnel, database)


if __name__ == "__main__":
    main()
