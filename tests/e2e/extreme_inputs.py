"""Small or repetitive input files that expand to gigabytes if they are decoded at once."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
from harness import CommandLine

ADDRESS_SPACE_BYTES = 2_000_000_000
HAS_PRLIMIT = shutil.which("prlimit") is not None


def limit_address_space(tunnel):
    """Returns `tunnel` with each process limited as by `ulimit -v`."""
    prefix = ("prlimit", f"--as={ADDRESS_SPACE_BYTES}")
    return CommandLine(tunnel.directory, tunnel.settings, tunnel.processes, prefix, tunnel.binary)


def write_json_lines(tunnel, records):
    return tunnel.write_file("a.jsonl", "".join(json.dumps(record) + "\n" for record in records))


def write_distinct_keys(tunnel, key_count):
    return write_json_lines(tunnel, ({f"k{n}": 1} for n in range(key_count)))


def write_wide_header(tunnel, field_count):
    return tunnel.write_file("a.csv", b"a," * field_count + b"a\n1\n")


def write_long_array(tunnel, length):
    return tunnel.write_file("a.jsonl", b'{"c":[' + b"1," * (length - 1) + b"1]}\n")


def build_repeated_string(row_count, length):
    keys = pa.repeat(pa.scalar(0, pa.int32()), row_count)
    return pa.DictionaryArray.from_arrays(keys, ["x" * length])


def write_parquet(tunnel, array):
    path = tunnel.directory / "a.parquet"
    options = {"compression": "zstd", "write_statistics": False, "store_schema": False}
    pq.write_table(pa.table({"c": array}), path, **options)
    return path


def write_arrow(tunnel, array):
    path = tunnel.directory / "a.arrow"
    table = pa.table({"c": array})
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
    return path
