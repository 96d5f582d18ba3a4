"""The server's time and peak memory on expanding inputs and under stalled readers, in 2 GB of
address space.

Usage: server_limits.py [SCALE]. SCALE multiplies every size, and is 1 by default.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "e2e"))
import test_server_limits as workloads  # noqa: E402
import wire  # noqa: E402
from harness import CommandLine, get_peak_rss_mib  # noqa: E402
from wire import pb  # noqa: E402

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1
FORMS = {"plain": pb.FORM_PLAIN, "zstd": pb.FORM_ZSTD, "Parquet": pb.FORM_PARQUET}


def scale_count(count):
    return max(2, int(count * SCALE))


@contextlib.contextmanager
def measure_server(tunnel, name):
    """Yields a client of a new server, and then prints the elapsed time and the server's peak RSS."""
    remote_cli = workloads.start_limited_server(tunnel)
    start = time.perf_counter()
    yield remote_cli
    seconds = time.perf_counter() - start
    peak_mib = get_peak_rss_mib(remote_cli.server.pid)
    print(f"{name}: {seconds:.2f} s, server {peak_mib} MiB", flush=True)
    remote_cli.server.kill()


def benchmark_dictionary(tunnel):
    row_count = scale_count(120_000)
    path = workloads.write_repeated_strings(tunnel.directory / "a.parquet", row_count)
    tunnel("upload", path, "t", "--create")
    for name, form in FORMS.items():
        with measure_server(tunnel, f"{row_count} repeated strings, {name}") as remote_cli:
            stub = wire.connect(remote_cli)
            session = workloads.create_download(stub).session
            stream = stub.ReadRange(pb.ReadRangeRequest(session=session, start=1, form=form))
            assert sum(message.batch.rows for message in stream) == row_count - 1
    with measure_server(tunnel, f"{row_count} repeated strings, Flight") as remote_cli:
        stream = workloads.open_flight_stream(remote_cli, table="t")
        assert sum(chunk.data.num_rows for chunk in stream) == row_count


def benchmark_sql(tunnel):
    columns = ", ".join(f"c{index} INT" for index in range(2000))
    tunnel("sql", f"CREATE TABLE wide ({columns})")
    for statement, count in (("DESC wide;", 20_000), ("DESC wide;", 10_000), (";", 2 << 20)):
        with measure_server(tunnel, f"{statement!r} {count} times") as remote_cli:
            stub = wire.connect(remote_cli)
            request = pb.SqlRequest(statements=statement * count)
            print(*wire.capture_error(lambda stub=stub, request=request: stub.Sql(request)))


def benchmark_earlier_versions(tunnel):
    file_count = scale_count(100_000)
    workloads.create_table_of_many_files(tunnel, file_count, version_count=11)
    with measure_server(tunnel, f"100 sessions of 10 versions of {file_count} files") as remote_cli:
        stub = wire.connect(remote_cli)
        for index in range(100):
            workloads.create_download(stub, version=1 + index // 10)


def measure_one_row_download(remote_cli):
    durations = []
    for _ in range(9):
        start = time.perf_counter()
        remote_cli.download_rows("t", "--limit", 1)
        durations.append(time.perf_counter() - start)
    return f"median {statistics.median(durations):.3f} s, slowest {max(durations):.3f} s"


def benchmark_stalled_readers(tunnel):
    workloads.upload_random_bytes(tunnel, scale_count(200_000))
    reader_count = scale_count(200)
    for name in ("Parquet", "plain"):
        with measure_server(tunnel, f"{reader_count} stalled readers, {name}") as remote_cli:
            print(f"one row, unloaded: {measure_one_row_download(remote_cli)}")
            session = workloads.create_download(wire.connect(remote_cli)).session
            streams = [
                workloads.open_stalled_stream(remote_cli, session, FORMS[name])
                for _ in range(reader_count)
            ]
            print(f"one row, as the readers start: {measure_one_row_download(remote_cli)}")
            time.sleep(10 * SCALE)
            print(f"one row, with stalled readers: {measure_one_row_download(remote_cli)}")
            for stream in streams:
                stream.cancel()


if __name__ == "__main__":
    for benchmark in (
        benchmark_dictionary,
        benchmark_sql,
        benchmark_earlier_versions,
        benchmark_stalled_readers,
    ):
        with tempfile.TemporaryDirectory() as scratch:
            tunnel = CommandLine(Path(scratch), {"TUNNEL_STORE": f"{scratch}/store"}, [])
            try:
                benchmark(tunnel)
            finally:
                tunnel.kill_processes()
