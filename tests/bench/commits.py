"""Time and space of session records as commits accumulate, and the memory of large commit requests.

Usage: commits.py [COMMIT_COUNT]. Set TMPDIR to a memory file system.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "e2e"))
import wire  # noqa: E402
from harness import CommandLine, get_peak_rss_mib  # noqa: E402
from test_server_limits import start_limited_server  # noqa: E402
from wire import pb  # noqa: E402

TARGET = pb.Target(project="default", table="t")
WRITER_COUNT = 4
# An ended session keeps its individual records for ten seconds.
ARCHIVE_DELAY_SECONDS = 11


def append_row(stub, number):
    session = stub.CreateUpload(pb.CreateUploadRequest(target=TARGET)).session
    messages = wire.build_block_messages(session, 0, [wire.build_int_batch([number])])
    receipt = stub.WriteBlock(iter(messages))
    stub.Commit(pb.CommitRequest(session=session, receipts=[receipt]))


def describe_records(directory):
    stats = [
        path.stat()
        for name in ("uploads", "ended-uploads")
        for path in (directory / "store" / "_tunnel" / name).rglob("*")
    ]
    return f"{sum(stat.st_blocks for stat in stats) * 512 / 1e6:.1f} MB in {len(stats)} inodes"


def benchmark_commits(tunnel, commit_count):
    server = tunnel.start_server()
    stub = wire.connect(server)
    start = time.perf_counter()
    with ThreadPoolExecutor(WRITER_COUNT) as pool:
        list(pool.map(lambda number: append_row(stub, number), range(commit_count)))
    seconds = time.perf_counter() - start
    server.server.terminate()
    server.server.wait()
    records_after_commits = describe_records(tunnel.directory)
    time.sleep(ARCHIVE_DELAY_SECONDS)
    tunnel("session", "list")
    print(
        f"{commit_count} commits: {seconds:.1f} s, {seconds / commit_count * 1000:.2f} ms each; "
        f"records {records_after_commits}, after a sweep {describe_records(tunnel.directory)}",
        flush=True,
    )


def benchmark_large_requests(tunnel):
    session = tunnel.create_session("t")
    for name, fields in [
        ("8,000,000 ids", {"blocks": [0] * 8_000_000}),
        ("1,000,000 distinct ids", {"blocks": range(1_000_000)}),
        ("1,000,000 receipts", {"receipts": [pb.Block(block=n) for n in range(1_000_000)]}),
        ("4,000,000 empty receipts", {"receipts": [pb.Block()] * 4_000_000}),
    ]:
        server = start_limited_server(tunnel)
        stub = wire.connect(server)
        request = pb.CommitRequest(session=session, **fields)
        start = time.perf_counter()
        kind, _ = wire.capture_error(lambda stub=stub, request=request: stub.Commit(request))
        print(
            f"commit of {name} ({request.ByteSize() / 1e6:.0f} MB): {kind} after "
            f"{time.perf_counter() - start:.2f} s, server {get_peak_rss_mib(server.server.pid)} MiB",
            flush=True,
        )


def run_in_new_store(benchmark, *args):
    with tempfile.TemporaryDirectory() as directory:
        tunnel = CommandLine(Path(directory), {"TUNNEL_STORE": f"{directory}/store"}, [])
        try:
            tunnel("sql", "CREATE TABLE t (n BIGINT)")
            benchmark(tunnel, *args)
        finally:
            tunnel.kill_processes()


if __name__ == "__main__":
    max_commit_count = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
    run_in_new_store(benchmark_commits, max_commit_count // 10)
    run_in_new_store(benchmark_commits, max_commit_count)
    run_in_new_store(benchmark_large_requests)
