"""Generated tables of several kinds, and the workspace and timer that the benchmarks share."""

import contextlib
import logging
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parents[1] / "e2e"))
from harness import CommandLine, get_peak_rss_mib, wait_for_success  # noqa: E402

RUNS = int(os.environ.get("RUNS", 3))
SCALE = float(os.environ.get("SCALE", 1))
SEED = int(os.environ.get("SEED", 0))
# The size as CSV of each table from `load_tables`, before `SCALE`.
TABLE_BYTES = 310e6
ORDERS = """i AS id, DATE '2025-01-01' + (hash(i) % 365)::INT AS day, (hash(i + 1) % 2000)::INT AS shop,
    ((hash(i + 2) % 1000000) / 100)::DECIMAL(12,2) AS price, (hash(i + 3) % 100000) / 1e4 AS ratio,
    ['new', 'used', 'refurbished'][(hash(i + 4) % 3)::INT + 1] AS kind, 'order ' || md5(i::TEXT)[:20] AS note"""


def repeat_column(count, column):
    return ", ".join(f"{column.replace('#', str(k))} AS c{k}" for k in range(count))


def build_text_sql(words, count):
    """Returns SQL for text of `count` random words, of which every seventh is a number."""
    choices = "[" + ", ".join(f"'{word}'" for word in words.split()) + "]"
    word = f"{choices}[(hash(i * 1000 + k) % {len(words.split())})::INT + 1]"
    return f"array_to_string([CASE WHEN k % 7 = 6 THEN (hash(i + k) % 9999)::TEXT ELSE {word} END FOR k IN range({count})], ' ')"


def build_multilingual_sql():
    """Returns SQL for 20 to 220 words in one of four scripts, with commas, quotes and newlines.

    Each script has 20,000 words of two stems, whose frequencies follow Zipf's law.
    """
    scripts = [
        "ka re mi to an el su no di pa ver on li ste ma cor",
        "ка ре ми то ан ел су но ди па вер он ли сте ма кор",
        "κα ρε μι το αν ελ συ νο δι πα βερ ον λι στε μα κορ",
        "数 据 通 道 上 传 下 载 表 格 の に を は デ 送",
    ]
    rng = random.Random(0)
    stems = [
        "".join(rng.choices(script.split(), k=rng.randint(1, 3)))
        for script in scripts
        for _ in range(150)
    ]
    rank = "floor(pow(20000, hash(i * 1000 + k) % 1000000 / 1e6))::INT"
    first_stem = "(hash(i) % 4)::INT * 150 + 1"
    word = f"{stems}[{first_stem} + {rank} % 150] || {stems}[{first_stem} + {rank} // 150]"
    separators = "[', ', '. ', ' \"', '\" ', chr(10)]"
    separator = f"coalesce({separators}[(hash(i * 1000 - k) % 30)::INT + 1], ' ')"
    return f"array_to_string([{word} || {separator} FOR k IN range(20 + (hash(i + 1) % 200)::INT)], '')"


ENGLISH = "the of and a to in is that it was for on are as with his they at be this from have or by one had not but, what all were when we there can an your which their said"
NON_LATIN = "数据 通道 上传 下载 表格 分区 提交 данные канал таблица раздел загрузка δεδομένα πίνακας データ 送信 受信 데이터 전송 بيانات جدول"
# The row count and select list of each kind.
KINDS = {
    "orders": (3_000_000, ORDERS),
    "measures": (
        1_000_000,
        repeat_column(12, "(hash(i * 32 + #) % 3000000) / 100") + ", hash(i) / 1e19 AS noise",
    ),
    "wide": (40_000, repeat_column(1000, "(hash(i * 1000 + #) % (10 + #))::INT")),
    "long text": (40_000, f"i AS id, {build_text_sql(ENGLISH, 700)} AS body"),
    "non-Latin": (1_000_000, f"i AS id, {build_text_sql(NON_LATIN, 14)} AS body"),
    "multilingual": (
        100_000,
        f"i AS id, 'user' || hash(i + 2) % 50000 AS author, {build_multilingual_sql()} AS body",
    ),
    "mostly NULL": (
        1_500_000,
        "i AS id, "
        + repeat_column(
            60, "CASE WHEN hash(i * 64 + #) % 20 = 0 THEN (hash(i + #) % 99999)::INT END"
        ),
    ),
    "nested": (
        1_000_000,
        """i AS id, [(hash(i + k) % 1000)::INT FOR k IN range((hash(i) % 8)::INT)] AS scores,
        {'city': 'c' || hash(i) % 500, 'zip': (hash(i + 1) % 99999)::INT} AS address""",
    ),
}


def generate_rows(kind, row_count):
    start = SEED * 10**7
    return pa.table(
        duckdb.sql(f"SELECT {KINDS[kind][1]} FROM range({start}, {start + row_count}) t(i)")
    )


def generate_table(kind, scale=1.0):
    return generate_rows(kind, max(10, int(KINDS[kind][0] * scale * SCALE)))


def generate_sized_table(kind):
    """Returns a table of about `TABLE_BYTES`, by the size of a sample of its rows."""
    sample_row_count = 1000
    with tempfile.TemporaryDirectory() as directory:
        sample = save_table(generate_rows(kind, sample_row_count), Path(directory, "sample.csv"))
        row_bytes = sample.stat().st_size / sample_row_count
    return generate_rows(kind, int(TABLE_BYTES * SCALE / row_bytes))


def save_table(table, path, options=""):
    duckdb.register("saved", table)
    duckdb.execute(f"COPY saved TO '{path}' {options and f'({options})'}")
    duckdb.unregister("saved")
    return path


def compute_digest(relation):
    """Returns the row count and an order-independent hash of a DuckDB relation."""
    return relation.aggregate(f"count(*), sum(hash({', '.join(relation.columns)}))").fetchall()


def remove_path(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def measure_seconds(operation, before=lambda: None, runs=None):
    """Returns the median duration of `operation`. `before` runs untimed before each run."""
    times = []
    for _ in range(runs or RUNS):
        before()
        start = time.perf_counter()
        result = operation()
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times)


def measure_command(client, *args):
    """Returns the command's duration in seconds and its peak RSS in MiB."""
    start = time.perf_counter()
    process = client.start(*args)
    peak_mib = 0
    while process.poll() is None:
        peak_mib = max(peak_mib, get_peak_rss_mib(process.pid))
        time.sleep(0.005)
    seconds = time.perf_counter() - start
    wait_for_success([process])
    return seconds, peak_mib


def print_comparison(name, tunnel_seconds, peers, note=""):
    peer_times = ", ".join(f"{peer} {peer_seconds:.3f}" for peer, peer_seconds in peers.items())
    print(
        f"{name}: {tunnel_seconds:.3f} s; {peer_times}; {min(peers.values()) / tunnel_seconds:.2f}x {note}",
        flush=True,
    )


@contextlib.contextmanager
def create_workspace(parent=None):
    """Yields the command line, with a store in a temporary directory."""
    logging.getLogger("tunnel").setLevel(logging.ERROR)
    duckdb.execute("SET enable_progress_bar = false")
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        tunnel = CommandLine(Path(directory), {"TUNNEL_STORE": f"{directory}/store"}, [])
        try:
            yield tunnel
        finally:
            tunnel.kill_processes()


def select_from_argv(choices):
    """Returns the choices named in the arguments, or all of them if none is."""
    return [name for name in choices if name in sys.argv[1:]] or list(choices)


def load_tables():
    """Yields the name and table of each Parquet file or kind in the arguments."""
    files = [name for name in sys.argv[1:] if name.endswith(".parquet")]
    yield from ((os.path.basename(name), pq.read_table(name)) for name in files)
    kinds = [] if files else select_from_argv(KINDS)
    yield from ((kind, generate_sized_table(kind)) for kind in kinds)
