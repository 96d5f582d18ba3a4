"""How the time and space of vacuum and of commits grow with ten times the tables or commits.

Usage: growth.py [tables] [commits]. SCALE multiplies both counts. Set TMPDIR to a memory file system.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "e2e"))
import wire  # noqa: E402
from commit_workload import overwrite_table  # noqa: E402
from harness import CommandLine  # noqa: E402

SCALE = float(os.environ.get("SCALE", 1))


def measure_seconds(client, *args):
    start = time.perf_counter()
    client(*args)
    return time.perf_counter() - start


def measure_vacuum(tunnel, table_count):
    client = tunnel.start_server()
    stub = wire.connect(client)
    tables = [f"t{index}" for index in range(table_count)]
    for start in range(0, table_count, 100):
        statements = (f"CREATE TABLE {table} (n INT)" for table in tables[start : start + 100])
        client("sql", "; ".join(statements))
    for table in tables * 2:
        overwrite_table(stub, table, 1)
    return {
        "dry run, s": measure_seconds(tunnel, "vacuum", "--retain", "0s"),
        "vacuum, s": measure_seconds(tunnel, "vacuum", "--retain", "0s", "--yes"),
    }


def measure_overwrites(tunnel, commit_count):
    client = tunnel.start_server()
    stub = wire.connect(client)
    client("sql", "CREATE TABLE t (n INT)")
    start = time.perf_counter()
    for number in range(commit_count):
        overwrite_table(stub, "t", number)
    commit_seconds = time.perf_counter() - start
    log_directory = Path(client.get_location("t")) / "_delta_log"
    # A graceful shutdown completes the last checkpoint.
    client.server.terminate()
    client.server.wait()

    def sum_megabytes(pattern):
        return sum(path.stat().st_size for path in log_directory.glob(pattern)) / 1e6

    return {
        "commits, s": commit_seconds,
        "checkpoints, MB": sum_megabytes("*.parquet"),
        "entries, MB": sum_megabytes("*.json"),
        "cold describe, s": measure_seconds(tunnel, "describe", "t"),
    }


def run_in_new_store(measure, count):
    with tempfile.TemporaryDirectory() as scratch:
        tunnel = CommandLine(Path(scratch), {"TUNNEL_STORE": f"{scratch}/store"}, [])
        try:
            return measure(tunnel, count)
        finally:
            tunnel.kill_processes()


def print_growth(unit, measure, base_count):
    count = max(1, round(base_count * SCALE))
    small = run_in_new_store(measure, count)
    large = run_in_new_store(measure, 10 * count)
    for name in small:
        print(
            f"{name}: {small[name]:.2f} for {count} {unit}, {large[name]:.2f} for {10 * count}, "
            f"{large[name] / small[name]:.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    for unit, measure, base_count in (
        ("tables", measure_vacuum, 100),
        ("commits", measure_overwrites, 1000),
    ):
        if unit in sys.argv[1:] or len(sys.argv) == 1:
            print_growth(unit, measure, base_count)
