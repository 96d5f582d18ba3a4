"""Time and peak memory on extreme table shapes, with TLS, on MinIO, and under many writers.

Usage: scale.py [shapes] [growth] [tls] [minio] [writers]. Set TMPDIR to a memory file system.
"""

import contextlib
import os
import re
import shutil
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import duckdb
import pyarrow.csv
import trustme
from deltalake import write_deltalake
from inputs import ORDERS, measure_command

sys.path.insert(0, str(Path(__file__).parents[1] / "e2e"))
import servers  # noqa: E402
import wire  # noqa: E402
from harness import CommandLine, get_peak_rss_mib, wait_for_success  # noqa: E402

COLUMNS = (
    "id BIGINT, day DATE, shop INT, price DECIMAL(12,2), ratio DOUBLE, kind STRING, note STRING"
)


def generate_csv(path, rows, select=ORDERS):
    duckdb.execute("SET enable_progress_bar = false")
    duckdb.execute(f"COPY (SELECT {select} FROM range({rows}) t(i)) TO '{path}'")
    return path


def benchmark_round_trip(tunnel, name, path, *options):
    remote_cli = tunnel.start_server()
    table = re.sub(r"\W", "_", name)
    up = measure_command(remote_cli, "upload", path, table, "--create", *options)
    down = measure_command(remote_cli, "download", table, "/dev/null", "--format", "csv")
    print(
        f"{name}: upload {up[0]:.2f} s {up[1]} MiB, download {down[0]:.2f} s {down[1]} MiB, "
        f"server {get_peak_rss_mib(remote_cli.server.pid)} MiB, {remote_cli.run_json('describe', table)['rows']} rows",
        flush=True,
    )
    remote_cli.server.kill()
    shutil.rmtree(tunnel.directory / "store")


def benchmark_shapes(tunnel):
    directory = tunnel.directory
    for scale in (1, 10):
        header, *lines = (
            generate_csv(directory / "a.csv", 100_000 * scale).read_text().splitlines(True)
        )
        for n in range(10_000):
            tunnel.write_file(
                f"many/{n}.csv", header + "".join(lines[n * 10 * scale : (n + 1) * 10 * scale])
            )
        benchmark_round_trip(tunnel, f"files 10000 x{scale}", "many")
        path = generate_csv(directory / "a.csv", 500_000 * scale)
        benchmark_round_trip(tunnel, f"partitions 2000 x{scale}", path, "--partition-by", "shop")
        wide = ", ".join(f"(i * {7919 + c}) % 9973 AS c{c}" for c in range(2000))
        benchmark_round_trip(
            tunnel, f"columns 2000 x{scale}", generate_csv(directory / "a.csv", 3000 * scale, wide)
        )
        field = f'1,"{os.urandom(32 << 20).hex()}"\n'
        benchmark_round_trip(
            tunnel, f"field 64 MiB x{scale}", tunnel.write_file("a.csv", "k,s\n" + field * scale)
        )


def benchmark_growth(tunnel):
    for rows in (5_000_000, 50_000_000):
        path = generate_csv(tunnel.directory / "a.csv", rows)
        benchmark_round_trip(tunnel, f"plain {path.stat().st_size // 10**6} MB", path)


def benchmark_tls(tunnel):
    certificate_authority = trustme.CA()
    path = generate_csv(tunnel.directory / "a.csv", 8_000_000)
    certificate_authority.cert_pem.write_to_path(tunnel.directory / "ca.pem")
    certificate_authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tunnel.directory / "s.pem"
    )
    # A download would otherwise bypass the socket.
    config = "local_reads = false"
    secure = tunnel.with_env(TUNNEL_CA_CERT="ca.pem").start_server(
        "--tls-cert", "s.pem", "--tls-key", "s.pem", config=config
    )
    clients = {"plain": tunnel.start_server(config=config), "tls": secure}
    tunnel("sql", f"CREATE TABLE t ({COLUMNS})")
    for job in (
        ["upload", path, "t", "--overwrite"],
        ["download", "t", "o.csv"],
        ["download", "t", "o.parquet"],
    ):
        times = {name: [] for name in clients}
        for name in list(clients) * 7:
            times[name].append(measure_command(clients[name], *job)[0])
            for output in tunnel.directory.glob("o.*"):
                output.unlink()
        plain, secured = (statistics.median(times[name]) for name in clients)
        print(
            f"{job[0]} {Path(job[2]).suffix}: plain {plain:.2f} s, TLS {secured:.2f} s, cost {1 - plain / secured:.0%}"
        )


@contextlib.contextmanager
def use_minio_store(tunnel):
    with servers.start_minio(tunnel.directory / "minio") as s3:
        s3.create_bucket(Bucket="bench")
        yield tunnel.with_env(
            TUNNEL_STORE="s3://bench/store", AWS_ENDPOINT_URL=s3.meta.endpoint_url
        )
    shutil.rmtree(tunnel.directory / "minio")


def benchmark_minio(tunnel):
    path = generate_csv(tunnel.directory / "a.csv", 8_000_000)
    tunnel_times = []
    peer_times = []
    with use_minio_store(tunnel) as s3_cli:
        remote_cli = s3_cli.start_server()
        remote_cli("sql", f"CREATE TABLE t ({COLUMNS})")
        for run in range(3):
            tunnel_times.append(measure_command(remote_cli, "upload", path, "t")[0])
            start = time.perf_counter()
            rows = pyarrow.csv.read_csv(path)
            write_deltalake(
                f"s3://bench/peer{run}", rows, storage_options=s3_cli.get_storage_options()
            )
            peer_times.append(time.perf_counter() - start)
    print(
        f"CSV to MinIO: tunnel {statistics.median(tunnel_times):.2f} s, deltalake {statistics.median(peer_times):.2f} s"
    )


def run_concurrent_writers(name, remote_cli, path, encoding):
    """170 writers at once, beside 30 that stall in the middle of a row group or after a batch."""
    remote_cli(
        "sql", f"CREATE TABLE t_{encoding} ({COLUMNS}); CREATE TABLE idle_{encoding} (n INT)"
    )
    session = remote_cli.create_session(f"t_{encoding}")
    idle = remote_cli.create_session(f"idle_{encoding}")
    release = threading.Event()
    group = wire.pb.RowGroup(chunks=[wire.pb.Chunk(size=8 << 20)])
    batches = [
        wire.build_int_batch(range(200_000)),
        wire.pb.Batch(rows=1, crc32=wire.combine_crcs([0]), row_group=group),
    ]

    def stall(block):
        yield from wire.build_block_messages(
            idle, block, [batches[block % 2]], data=bytes(block % 2 * (4 << 20))
        )[:-1]
        release.wait()

    stalled = [wire.connect(remote_cli).WriteBlock.future(stall(block)) for block in range(30)]
    start = time.perf_counter()
    session_args = ["--session", session, "--compress", encoding, "--block-id"]
    processes = [
        remote_cli.start("upload", path, f"t_{encoding}", *session_args, block)
        for block in range(170)
    ]
    wait_for_success(processes)
    rows = remote_cli.run_json("session", "commit", session, "--blocks", "0-169")["rows"]
    print(
        f"{len(stalled) + len(processes)} writers, {name}, {encoding}: {rows} rows in "
        f"{time.perf_counter() - start:.0f} s, server {get_peak_rss_mib(remote_cli.server.pid)} MiB",
        flush=True,
    )
    release.set()
    remote_cli.server.kill()


def benchmark_writers(tunnel):
    path = generate_csv(tunnel.directory / "a.csv", 300_000)
    for encoding in ("auto", "none"):
        run_concurrent_writers("disk", tunnel.start_server(), path, encoding)
    shutil.rmtree(tunnel.directory / "store")
    with use_minio_store(tunnel) as s3_cli:
        run_concurrent_writers("MinIO", s3_cli.start_server(), path, "auto")


if __name__ == "__main__":
    for benchmark in (
        benchmark_shapes,
        benchmark_growth,
        benchmark_tls,
        benchmark_minio,
        benchmark_writers,
    ):
        if benchmark.__name__.removeprefix("benchmark_") in sys.argv[1:] or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                tunnel = CommandLine(Path(scratch), {"TUNNEL_STORE": f"{scratch}/store"}, [])
                try:
                    benchmark(tunnel)
                finally:
                    for process in tunnel.processes:
                        process.kill()
