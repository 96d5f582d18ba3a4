"""Deletes from a database through a kill and a resume, and against a bucket that throttles.

Usage: deletes.py SLOW_S3_DIRECTORY postgres|mysql|throttle... [--keys N]
"""

import argparse
import contextlib
import importlib
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

sys.path.insert(0, str(Path(__file__).parents[1] / "e2e"))
databases = importlib.import_module("databases")
harness = importlib.import_module("harness")

DELETE = ["delete-objects", "s3://bucket/media/", "--yes"]
JOIN = "SELECT f.id, f.path FROM files f JOIN owners o ON o.id = f.owner WHERE o.gone = 1"
# One owner in this many keeps their files.
RETAINED_OWNER_INTERVAL = 11
KEYS_PER_SECOND_LIMIT = 3500
MAX_RSS_MIB = 256


def build_key(number: int) -> str:
    return f"media/{number}.jpg"


@contextlib.contextmanager
def create_client(bucket: Any) -> Iterator[Any]:
    env = {"AWS_ENDPOINT_URL": bucket.url, "TUNNEL_DB_PASSWORD": databases.PASSWORD}
    processes: list[Any] = []
    bucket.handle_error = lambda *_: None
    with tempfile.TemporaryDirectory() as directory:
        try:
            yield harness.CommandLine(Path(directory), env, processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()
            bucket.shutdown()


def wait_and_measure_rss(process: Any, until: Callable[[], bool] = lambda: False) -> int:
    """Waits for the process, or kills it once `until` is true. Returns its peak RSS in MiB."""
    peak = 0
    while process.poll() is None and not until():
        peak = max(peak, harness.get_peak_rss_mib(process.pid))
        time.sleep(0.02)
    process.kill()
    if process.wait() > 0:
        raise SystemExit(process.stderr.read().decode())
    return peak


def benchmark_database(slow_s3: Any, kind: str, key_count: int) -> bool:
    row_count = key_count * RETAINED_OWNER_INTERVAL // (RETAINED_OWNER_INTERVAL - 1)
    with databases.SERVERS[kind][1]() as database:
        owners = RETAINED_OWNER_INTERVAL * 1000
        database(
            "CREATE TABLE owners (id INT PRIMARY KEY, gone INT)",
            "CREATE TABLE files (id BIGINT PRIMARY KEY, owner INT, path VARCHAR(99))",
            f"INSERT INTO owners SELECT n, SIGN(n % {RETAINED_OWNER_INTERVAL}) FROM {database.build_series_sql(owners)}",
        )
        for base in range(0, row_count, 100_000):
            database(
                f"INSERT INTO files SELECT n + {base}, (n + {base}) % {owners}, CONCAT('media/', "
                f"n + {base}, '.jpg') FROM {database.build_series_sql(min(100_000, row_count - base))} ORDER BY n"
            )
        database("ANALYZE" if kind == "postgres" else "ANALYZE TABLE files, owners")

        bucket = slow_s3.Bucket([build_key(n) for n in range(row_count)])
        remove = bucket.remove
        # The arrival time of each batch, and its size.
        batches: list[tuple[float, int]] = []

        def timed_remove(batch: list[str]) -> None:
            remove(batch)
            batches.append((time.perf_counter(), len(batch)))

        bucket.remove = timed_remove
        source = ["--from-db", database.get_url(None), "--query", JOIN, "--cursor", "id"]
        with create_client(bucket) as tunnel:
            start = time.perf_counter()
            job = tunnel.start(*DELETE, *source, "--key", "path")
            peak = wait_and_measure_rss(
                job, lambda: sum(size for _, size in batches) > key_count // 2
            )
            peak = max(peak, wait_and_measure_rss(tunnel.start("resume")))
            seconds = time.perf_counter() - start

    def compute_rate(part: list[tuple[float, int]]) -> float:
        return sum(size for _, size in part[1:]) / (part[-1][0] - part[0][0])

    tenth = max(2, len(batches) // 10)
    first = compute_rate(batches[:tenth])
    last = compute_rate(batches[-tenth:])
    is_exact: bool = bucket.keys == sorted(
        build_key(n) for n in range(0, row_count, RETAINED_OWNER_INTERVAL)
    )
    print(
        f"{kind}: {key_count:,} keys in {seconds:.1f} s; first tenth {first:,.0f} keys/s, last "
        f"{last:,.0f}; peak {peak} MiB; {sum(size for _, size in batches) - key_count:,} sent twice; "
        f"{'exactly the selected keys' if is_exact else 'THE WRONG KEYS'} are gone"
    )
    return is_exact and peak < MAX_RSS_MIB and last > 0.9 * first


def benchmark_throttling(slow_s3: Any, key_count: int, by_key: bool) -> bool:
    """The mock is a token bucket of one second's capacity. It rejects whole requests or single keys."""
    bucket = slow_s3.Bucket([build_key(n) for n in range(key_count)])
    lock = threading.Lock()
    token_count = 0.0
    refill_time = time.perf_counter()

    def delete(request: Any) -> None:
        nonlocal token_count, refill_time
        body = request.rfile.read(int(request.headers["Content-Length"]))
        batch = [element.text for element in ElementTree.fromstring(body).iterfind(".//{*}Key")]
        with lock:
            now = time.perf_counter()
            token_count = min(
                KEYS_PER_SECOND_LIMIT, token_count + (now - refill_time) * KEYS_PER_SECOND_LIMIT
            )
            refill_time = now
            accepted_count = (
                min(len(batch), int(token_count)) if by_key or token_count >= len(batch) else 0
            )
            token_count -= accepted_count
        if not accepted_count:
            request.reply("throttled", "<Error><Code>SlowDown</Code></Error>", 503)
            return
        bucket.remove(batch[:accepted_count])
        errors = (
            f"<Error><Key>{k}</Key><Code>SlowDown</Code></Error>" for k in batch[accepted_count:]
        )
        request.reply("delete-batch", f"<DeleteResult>{''.join(errors)}</DeleteResult>")

    bucket.RequestHandlerClass = type("Throttling", (slow_s3.Handler,), {"do_POST": delete})
    with create_client(bucket) as tunnel:
        start = refill_time = time.perf_counter()
        wait_and_measure_rss(tunnel.start(*DELETE))
        keys_per_second = key_count / (time.perf_counter() - start)
    print(
        f"throttled by {'key' if by_key else 'request'}: {keys_per_second:,.0f} keys/s, {keys_per_second / KEYS_PER_SECOND_LIMIT:.0%} of "
        f"the limit; {len(bucket.keys)} keys left; requests {dict(bucket.requests)}"
    )
    return keys_per_second >= 0.85 * KEYS_PER_SECOND_LIMIT and not bucket.keys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="where slow_s3.py is")
    parser.add_argument("parts", nargs="+", choices=["postgres", "mysql", "throttle"])
    parser.add_argument("--keys", type=int, help="by default 5,000,000, or 300,000 if throttled")
    args = parser.parse_args()
    sys.path.insert(0, args.directory)
    slow_s3 = importlib.import_module("slow_s3")
    targets_met = []
    for part in args.parts:
        if part == "throttle":
            targets_met += [
                benchmark_throttling(slow_s3, args.keys or 300_000, by_key)
                for by_key in (False, True)
            ]
        else:
            targets_met.append(benchmark_database(slow_s3, part, args.keys or 5_000_000))
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
