"""The MaxCompute front end's rows per second of server CPU time, and its peak memory.

Usage: maxcompute.py [records] [arrow] [download] [client] [block]. SCALE multiplies every size.

Bodies are encoded in advance, so the client is not the limit. The server's CPU time covers all of
its work, including Parquet encoding. `client` runs stock PyODPS, and `block` uploads one of 5 GB.
"""

import contextlib
import io
import os
import random
import time
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
from inputs import SCALE, create_workspace, get_peak_rss_mib, select_from_argv
from odps.models import Record, TableSchema
from odps.tunnel import CompressOption, TableTunnel
from odps.tunnel.checksum import Checksum
from odps.tunnel.io.stream import get_compress_stream
from odps.tunnel.io.types import odps_schema_to_arrow_schema
from odps.tunnel.io.writer import BaseRecordWriter

# isort: split
# This is the module in tests/e2e, which `inputs` puts first on the search path.
from maxcompute import MaxComputeServer

COLUMNS = {
    "id": "bigint",
    "customer": "string",
    "quantity": "int",
    "price": "decimal(12,2)",
    "weight": "double",
    "created": "datetime",
}
SCHEMA = TableSchema.from_lists(list(COLUMNS), list(COLUMNS.values()))
# A body repeats one segment, which is longer than a row group so that it does not compress better.
SEGMENT_ROW_COUNT = 125_000
SEGMENT_COUNT = max(1, round(40 * SCALE))
RECORD_END_TAG = b"\x80\xc0\xff\x7f"
FOOTER_COUNT_TAG = b"\xf0\xff\xff\x7f"
FOOTER_CRC_TAG = b"\xf8\xff\xff\x7f"


def generate_rows():
    rng = random.Random(1)
    return [
        [
            index,
            f"customer-{rng.randrange(10**6)}",
            rng.randrange(100),
            Decimal(rng.randrange(10**7)).scaleb(-2),
            rng.random(),
            datetime(2024, 1, 1) + timedelta(seconds=index),
        ]
        for index in range(SEGMENT_ROW_COUNT)
    ]


def encode_varint(value):
    groups = [value >> shift & 0x7F for shift in range(0, max(1, value.bit_length()), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def compute_crc(data, repeat_count=1):
    checksum = Checksum()
    for _ in range(repeat_count):
        checksum.update(data)
    return checksum.getvalue() & 0xFFFF_FFFF


def encode_record_segment():
    """Returns the bytes of the records, and their concatenated CRCs."""
    output = io.BytesIO()
    writer = BaseRecordWriter(SCHEMA, output)
    crcs = bytearray()
    for row in generate_rows():
        offset = output.tell()
        writer.write(Record(schema=SCHEMA, values=row))
        writer.flush()
        output.seek(offset)
        varint = output.read().rpartition(RECORD_END_TAG)[2]
        crc = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(varint))
        crcs += (crc & 0xFFFF_FFFF).to_bytes(4, "little")
    return output.getvalue(), bytes(crcs)


def build_record_body(segment, crcs, segment_count):
    count = encode_varint(2 * segment_count * SEGMENT_ROW_COUNT)
    crc = encode_varint(compute_crc(crcs, segment_count))
    return [segment] * segment_count + [FOOTER_COUNT_TAG + count + FOOTER_CRC_TAG + crc]


def build_arrow_body():
    """Returns a body in which each chunk is one batch."""
    columns = list(zip(*generate_rows(), strict=True))
    message = pa.record_batch(columns, odps_schema_to_arrow_schema(SCHEMA)).serialize().to_pybytes()
    chunk = message + compute_crc(message).to_bytes(4)
    final_crc = compute_crc(message, SEGMENT_COUNT).to_bytes(4)
    return [len(message).to_bytes(4), *[chunk] * SEGMENT_COUNT, final_crc]


def compress_body(body, option):
    output = io.BytesIO()
    stream = get_compress_stream(output, option)
    for part in body:
        stream.write(part)
    stream.flush()
    return [output.getvalue()]


def start_server(tunnel):
    server = MaxComputeServer(tunnel)
    columns = ", ".join(f"{name} {type_name}" for name, type_name in COLUMNS.items())
    server.odps.create_table("t", columns, if_not_exists=True)
    return server


def get_cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def measure_server(server, name, row_count):
    pid = server.cli.server.pid
    start_cpu_seconds = get_cpu_seconds(pid)
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    cpu_seconds = max(get_cpu_seconds(pid) - start_cpu_seconds, 0.01)
    print(
        f"{name}: {row_count / cpu_seconds / 1e6:.2f} M rows per server core-second, "
        f"{row_count / seconds / 1e6:.2f} M rows/s in {seconds:.1f} s, "
        f"server {get_peak_rss_mib(pid)} MiB",
        flush=True,
    )


def upload_body(server, name, body, segment_count=SEGMENT_COUNT, parameters=(), encoding=None):
    table = server.odps.get_table("t")
    tunnel = TableTunnel(server.odps)
    session = tunnel.create_upload_session(table, overwrite=True)
    row_count = segment_count * SEGMENT_ROW_COUNT
    with measure_server(server, f"{name}, {sum(map(len, body)) / 1e6:.0f} MB", row_count):
        tunnel.tunnel_rest.put(
            table.table_resource(),
            data=iter(body),
            params={"uploadid": session.id, "blockid": 0, **dict(parameters)},
            headers={"Content-Encoding": encoding} if encoding else {},
        )
        session.commit([0])
    assert server.cli.run_json("describe", "t")["rows"] == row_count


def benchmark_records(tunnel):
    server = start_server(tunnel)
    body = build_record_body(*encode_record_segment(), SEGMENT_COUNT)
    upload_body(server, "upload records", body)
    for compression in ("lz4", "snappy", "zstd", "zlib"):
        option = CompressOption(compression)
        name = f"upload records, {compression}"
        encoding = option.algorithm.get_encoding()
        upload_body(server, name, compress_body(body, option), encoding=encoding)


def benchmark_arrow(tunnel):
    upload_body(start_server(tunnel), "upload Arrow", build_arrow_body(), parameters={"arrow": ""})


def benchmark_download(tunnel):
    body = build_record_body(*encode_record_segment(), SEGMENT_COUNT)
    upload_body(start_server(tunnel), "upload records", body)
    # A new server, so that its peak memory is that of the downloads.
    server = start_server(tunnel)
    table = server.odps.get_table("t")
    table_tunnel = TableTunnel(server.odps)
    session = table_tunnel.create_download_session(table)
    parameters = {"data": "", "downloadid": session.id, "rowrange": f"(0,{session.count})"}
    for name, flags in (("records", {}), ("Arrow", {"arrow": ""})):
        with measure_server(server, f"download {name}", session.count):
            response = table_tunnel.tunnel_rest.get(
                table.table_resource(), stream=True, params=parameters | flags
            )
            assert sum(map(len, response.iter_content(1 << 20))) > session.count


def benchmark_client(tunnel):
    server = start_server(tunnel)
    rows = generate_rows() * max(1, SEGMENT_COUNT // 10)
    with measure_server(server, "PyODPS write_table", len(rows)):
        server.odps.write_table("t", rows)
    with measure_server(server, "PyODPS read_table", len(rows)):
        assert sum(1 for _ in server.odps.read_table("t")) == len(rows)


def benchmark_large_block(tunnel):
    segment, crcs = encode_record_segment()
    segment_count = int(5e9 * SCALE / len(segment)) + 1
    body = build_record_body(segment, crcs, segment_count)
    upload_body(start_server(tunnel), "one block of records", body, segment_count)


if __name__ == "__main__":
    os.environ["NO_PROXY"] = "127.0.0.1"
    benchmarks = {
        "records": benchmark_records,
        "arrow": benchmark_arrow,
        "download": benchmark_download,
        "client": benchmark_client,
        "block": benchmark_large_block,
    }
    for name in select_from_argv(benchmarks):
        with create_workspace() as tunnel:
            benchmarks[name](tunnel)
