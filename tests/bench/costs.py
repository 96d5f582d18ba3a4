"""Benchmarks of small jobs, long logs, a real disk, network latency, and CPU use.

Usage: costs.py [small] [range] [disk] [link] [idle] [cores] [server]. `disk` writes under the current directory.
"""

import contextlib
import os
import queue
import socket
import threading
import time
from pathlib import Path

import pyarrow as pa
from inputs import (
    create_workspace,
    generate_table,
    measure_seconds,
    remove_path,
    save_table,
    select_from_argv,
)
from python_package import connect

# isort: split
import wire

# Makes a server send rows as it does to a client on another machine.
REMOTE_CONFIG = "local_reads = false"


def benchmark_small_uploads(tunnel):
    remote_cli = tunnel.start_server()
    path = tunnel.write_numbers("ten.csv", range(10))
    client = connect(remote_cli)
    small_table = pa.table({"n": range(10)})
    client.upload(small_table, "t", create=True)
    for commits in (1, 10_000):
        while client.describe("t").version < commits - 100:
            for _ in range(100):
                client.upload(small_table, "t")
        times = [
            measure_seconds(lambda cli=cli: cli("upload", path, "t"), runs=15)
            for cli in (remote_cli, tunnel)
        ]
        print(
            f"ten rows after {commits} commits: {times[0] * 1000:.0f} ms served, {times[1] * 1000:.0f} ms embedded"
        )


def benchmark_middle_range(tunnel):
    remote_cli = tunnel.start_server()
    part = generate_table("orders", 1 / 3)
    connect(remote_cli).upload((part for _ in range(10**8 // len(part))), "t", create=True)
    elapsed_seconds = measure_seconds(
        lambda: remote_cli("download", "t", "-", "--start", 50_123_456, "--count", 1000), runs=15
    )
    assert remote_cli.stdout.count(b"\n") == 1001
    print(
        f"1,000 rows from the middle of {remote_cli.run_json('describe', 't')['rows']}: {elapsed_seconds * 1000:.0f} ms"
    )


def time_round_trip(client, source, output_path):
    """Returns the seconds of a CSV upload and of its download."""
    client(
        "upload",
        save_table(generate_table("orders", 0), client.directory / "ten.parquet"),
        "t",
        "--create",
        "--overwrite",
    )
    upload_result = measure_seconds(lambda: client("upload", source, "t", "--overwrite"))
    return upload_result, measure_seconds(
        lambda: client("download", "t", output_path), lambda: remove_path(output_path)
    )


def print_round_trip(name, times, source):
    print(
        f"{name}, {source.stat().st_size / 1e6:.0f} MB of CSV: up {times[0]:.2f} s, down {times[1]:.2f} s",
        flush=True,
    )


def benchmark_disk(tunnel):
    source = save_table(generate_table("orders", 3), tunnel.directory / "a.csv")
    for name, config in [("in memory", ""), ("with no local reads", REMOTE_CONFIG)]:
        remote_cli = tunnel.start_server(config=config)
        times = time_round_trip(remote_cli, source, tunnel.directory / "out.csv")
        print_round_trip(name, times, source)
    with create_workspace(Path.cwd()) as on_disk:
        print_round_trip(
            "on disk",
            time_round_trip(on_disk.start_server(), source, on_disk.directory / "out.csv"),
            source,
        )


def start_delay_proxy(url, delay):
    """Returns the URL of a proxy that delays every byte for `delay` seconds in each direction."""
    listener = socket.create_server(("127.0.0.1", 0))

    def start(work, *args):
        threading.Thread(target=work, args=args, daemon=True).start()

    def receive(source, pending):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                pending.put((time.monotonic() + delay, data))
        pending.put(None)

    def send(sink, pending):
        with contextlib.suppress(OSError):
            for send_time, data in iter(pending.get, None):
                time.sleep(max(0, send_time - time.monotonic()))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept():
        while True:
            sockets = (
                listener.accept()[0],
                socket.create_connection(("127.0.0.1", int(url.rsplit(":", 1)[1]))),
            )
            for source, sink in (sockets, sockets[::-1]):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                pending = queue.SimpleQueue()
                start(receive, source, pending)
                start(send, sink, pending)

    start(accept)
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def benchmark_latency(tunnel):
    remote_cli = tunnel.start_server(config=REMOTE_CONFIG)
    source = save_table(generate_table("orders", 8), tunnel.directory / "a.csv")
    for name, url in [
        ("direct", remote_cli.url),
        ("a proxy", start_delay_proxy(remote_cli.url, 0)),
        ("50 ms of round trip", start_delay_proxy(remote_cli.url, 0.025)),
    ]:
        print_round_trip(
            name,
            time_round_trip(
                remote_cli.with_env(TUNNEL_ENDPOINT=url), source, tunnel.directory / "out.csv"
            ),
            source,
        )
        remote_cli("vacuum", "--retain", "0s", "--yes")


def benchmark_idle_clients(tunnel):
    remote_cli = tunnel.start_server()
    source = save_table(generate_table("orders", 0.5), tunnel.directory / "a.csv")
    distant_cli = remote_cli.with_env(TUNNEL_ENDPOINT=start_delay_proxy(remote_cli.url, 0.025))
    remote_cli("upload", source, "t", "--create")
    for client_count in (0, 20):
        stubs = [wire.connect(remote_cli) for _ in range(client_count)]
        for stub in stubs:
            stub.ListUploads(wire.pb.ListUploadsRequest())
        seconds = measure_seconds(lambda: distant_cli("upload", source, "t", "--overwrite"))
        print(
            f"{source.stat().st_size / 1e6:.0f} MB of CSV over 50 ms of round trip, "
            f"with {client_count} idle clients: {seconds:.2f} s"
        )


def benchmark_cores(tunnel):
    source = save_table(generate_table("orders", 2), tunnel.directory / "a.csv")
    all_cores = sorted(os.sched_getaffinity(0))
    for count in (1, 2):
        os.sched_setaffinity(0, all_cores[:count])
        print_round_trip(
            f"pinned to {count} of the cores",
            time_round_trip(tunnel.start_server(), source, tunnel.directory / "out.csv"),
            source,
        )
    os.sched_setaffinity(0, all_cores)


def benchmark_server_cpu(tunnel):
    remote_cli = tunnel.start_server(config=REMOTE_CONFIG)
    source = save_table(generate_table("orders", 2), tunnel.directory / "a.csv")
    remote_cli(
        "upload",
        save_table(generate_table("orders", 0), tunnel.directory / "ten.parquet"),
        "t",
        "--create",
    )

    def measure_server_cpu(*args):
        """Formats the server's core-seconds per GB of CSV, and the command's duration."""

        def get_cpu_seconds():
            fields = (
                Path(f"/proc/{remote_cli.server.pid}/stat").read_text().rpartition(") ")[2].split()
            )
            return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

        before = get_cpu_seconds()
        elapsed_seconds = measure_seconds(lambda: remote_cli(*args), runs=2)
        return f"{(get_cpu_seconds() - before) / 2 / (source.stat().st_size / 1e9):.2f} core-s/GB in {elapsed_seconds:.2f} s"

    for encoding in ["auto", "zstd", "none"]:
        upload_result = measure_server_cpu(
            "upload", source, "t", "--overwrite", "--compress", encoding
        )
        download_result = measure_server_cpu(
            "download", "t", "/dev/null", "--format", "csv", "--compress", encoding
        )
        print(
            f"--compress {encoding}, {source.stat().st_size / 1e6:.0f} MB of CSV: up {upload_result}, down {download_result}",
            flush=True,
        )


if __name__ == "__main__":
    benchmarks = {
        "small": benchmark_small_uploads,
        "range": benchmark_middle_range,
        "disk": benchmark_disk,
        "link": benchmark_latency,
        "idle": benchmark_idle_clients,
        "cores": benchmark_cores,
        "server": benchmark_server_cpu,
    }
    for name in select_from_argv(benchmarks):
        with create_workspace() as tunnel:
            benchmarks[name](tunnel)
