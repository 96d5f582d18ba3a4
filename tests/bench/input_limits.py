"""Time and peak memory of inputs that expand, with 2 GB of address space.

Usage: input_limits.py. SCALE multiplies the size of each input.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa

sys.path.insert(0, str(Path(__file__).parents[1] / "e2e"))
import extreme_inputs as inputs  # noqa: E402
from harness import CommandLine, get_peak_rss_mib  # noqa: E402

SCALE = float(os.environ.get("SCALE", 1))


def scale(count):
    return max(1, int(count * SCALE))


def measure_command(name, client, *args):
    start = time.perf_counter()
    process = client.start(*args, "--quiet")
    peak_mib = 0
    while process.poll() is None:
        peak_mib = max(peak_mib, get_peak_rss_mib(process.pid))
        time.sleep(0.005)
    seconds = time.perf_counter() - start
    message = process.stderr.read().decode().strip()[-150:]
    outcome = f"exit code {process.returncode}: {message}" if process.returncode else "finished"
    server_mib = get_peak_rss_mib(client.server.pid)
    print(
        f"{name}: {seconds:.2f} s, {peak_mib} MiB, server {server_mib} MiB, {outcome}", flush=True
    )


def benchmark_input(tunnel, name, path, columns):
    """Uploads to a new table and to one with `columns`, and downloads the former if it exists."""
    client = tunnel.start_server()
    client("sql", f"DROP TABLE IF EXISTS a; DROP TABLE IF EXISTS b; CREATE TABLE b ({columns})")
    measure_command(f"{name}, new table", client, "upload", path, "a", "--create")
    measure_command(f"{name}, existing table", client, "upload", path, "b")
    if client.try_run("describe", "a") == 0:
        for file_format in ("csv", "arrows"):
            arguments = ["download", "a", "/dev/null", "--format", file_format]
            measure_command(f"{name}, download as {file_format}", client, *arguments)
    client.server.kill()


def benchmark_inputs(tunnel):
    path = inputs.write_distinct_keys(tunnel, scale(200_000))
    benchmark_input(tunnel, "distinct JSON keys", path, "k0 BIGINT")
    path = inputs.write_wide_header(tunnel, scale(30_000_000))
    benchmark_input(tunnel, "wide header", path, "a BIGINT, b BIGINT")
    path = inputs.write_long_array(tunnel, scale(50_000_000))
    benchmark_input(tunnel, "long JSON array", path, "c ARRAY<BIGINT>")
    strings = inputs.build_repeated_string(scale(20_000), 200_000)
    lists = pa.ListArray.from_arrays([0, len(strings)], strings)
    for name, write_file in [("Parquet", inputs.write_parquet), ("Arrow", inputs.write_arrow)]:
        benchmark_input(tunnel, f"{name} dictionary", write_file(tunnel, strings), "c STRING")
        path = write_file(tunnel, lists)
        benchmark_input(tunnel, f"{name} dictionary in one list", path, "c ARRAY<STRING>")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        tunnel = CommandLine(Path(directory), {"TUNNEL_STORE": f"{directory}/store"}, [])
        try:
            benchmark_inputs(inputs.limit_address_space(tunnel))
        finally:
            tunnel.kill_processes()
