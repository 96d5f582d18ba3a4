"""Small inputs that declare huge decoded sizes are rejected, on the wire and in files."""

import struct
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import wire
from wire import pb

MILLION = 1 << 20


def encode_varint(number):
    return (
        bytes([number])
        if number < 128
        else bytes([number & 127 | 128]) + encode_varint(number >> 7)
    )


def build_plain_row(values):
    columns = pb.Columns(columns=[values]).SerializeToString()
    return pb.Batch(rows=1, crc32=zlib.crc32(columns), columns=columns)


def build_row_group(rows, chunks):
    descriptors = [pb.Chunk(size=len(chunk), crc32=zlib.crc32(chunk)) for chunk in chunks]
    crc = wire.combine_crcs(chunk.crc32 for chunk in descriptors)
    return pb.Batch(rows=rows, crc32=crc, row_group=pb.RowGroup(chunks=descriptors)), b"".join(
        chunks
    )


def create_block_writer(tunnel, column_type):
    server = tunnel.start_server()
    server("sql", f"CREATE TABLE t (c {column_type})")
    stub = wire.connect(server)
    session = server.create_session("t")
    return lambda batch, data=b"": stub.WriteBlock(
        iter(wire.build_block_messages(session, 0, [batch], data))
    )


def encode_parquet(array, **options):
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.table({"c": array}), buffer, write_statistics=False, **options)
    return buffer.getvalue().to_pybytes()


def test_plain_row_value_limit_is_enforced(tunnel):
    write = create_block_writer(tunnel, "ARRAY<BOOLEAN>")

    def build_row(length):
        return build_plain_row(
            pb.Values(lengths=[length], children=[pb.Values(bools=[True] * length)])
        )

    kind, message = wire.capture_error(lambda: write(build_row(MILLION + 1)))
    assert kind == "limit" and "row 0 of a plain batch has more than 1048576 values" in message
    assert write(build_row(MILLION)).rows == 1


def test_empty_list_counts_once_per_leaf(tunnel):
    fields = ",".join(f"f{n}:INT" for n in range(200))
    write = create_block_writer(tunnel, f"ARRAY<ARRAY<STRUCT<{fields}>>>")
    lists = pb.Values(lengths=[0] * 10_000, children=[pb.Values(children=[pb.Values()] * 200)])
    batch = build_plain_row(pb.Values(lengths=[10_000], children=[lists]))
    assert wire.capture_error(lambda: write(batch))[0] == "limit"


def test_nested_dictionaries_share_one_expansion_limit(tunnel):
    write = create_block_writer(tunnel, "STRUCT<a:BINARY,b:BINARY,c:BINARY>")
    leaf = pa.DictionaryArray.from_arrays([0] * 1500, [bytes(1 << 16)])
    file = encode_parquet(pa.StructArray.from_arrays([leaf] * 3, "abc"), compression="none")
    group = pq.read_metadata(pa.BufferReader(file)).row_group(0)
    chunks = [
        file[chunk.dictionary_page_offset :][: chunk.total_compressed_size]
        for chunk in map(group.column, range(3))
    ]
    kind, message = wire.capture_error(lambda: write(*build_row_group(1500, chunks)))
    assert kind == "limit" and "nested columns expand past 256 MiB" in message


def test_boolean_dictionary_is_rejected(tunnel):
    write = create_block_writer(tunnel, "BOOLEAN")
    eight_entries = b"\x15\x04\x15\x02\x15\x02\x4c\x15\x10\x15\x00\x00\x00\xff"
    assert (
        "a BOOLEAN has a dictionary"
        in wire.capture_error(lambda: write(*build_row_group(1, [eight_entries])))[1]
    )


def build_arrow_file():
    buffer = pa.BufferOutputStream()
    batch = pa.record_batch({"c": pa.array(range(37), pa.int64())})
    with pa.ipc.new_file(buffer, batch.schema) as writer:
        writer.write(batch)
    return buffer.getvalue().to_pybytes()


def build_oversized_arrow_footer():
    return "a.arrow", build_arrow_file()[:-10] + struct.pack("<i", 2**31 - 1) + b"ARROW1"


def build_oversized_arrow_batch():
    start, _, end = build_arrow_file().rpartition(struct.pack("<q", 37 * 8))
    return "a.arrow", start + struct.pack("<q", 1 << 40) + end


def patch_file(file, offset, patch):
    """Overwrites bytes at `offset` with `patch`, which keeps all other offsets valid."""
    return "a.parquet", file[:offset] + patch + file[offset + len(patch) :]


def build_oversized_page():
    file = encode_parquet(list(range(99)), use_dictionary=False)
    header = (
        b"\x15\x00\x15" + encode_varint(2 * (2**31 - 1)) + b"\x15\x10\x2c\x15\x02\x15\x00\x00\x00"
    )
    return patch_file(file, 4, header)


def build_oversized_dictionary():
    file = encode_parquet(list(range(99)), compression="none")
    # The header grows by three bytes, so the body shrinks by three.
    size = encode_varint(2 * (99 * 8 - 3))
    header = b"\x15\x04\x15" + size + b"\x15" + size + b"\x4c\x15" + encode_varint(2 * (2**31 - 1))
    return patch_file(file, 4, header + b"\x15\x00\x12\x00\x00")


def build_oversized_length_count():
    options = {"use_dictionary": False, "column_encoding": "DELTA_LENGTH_BYTE_ARRAY"}
    file = encode_parquet(["word"] * 99, compression="none", **options)
    return patch_file(
        file, file.index(b"\x80\x01\x04" + encode_varint(99)) + 3, encode_varint(1 << 40)
    )


@pytest.mark.parametrize(
    ("build_file", "reason"),
    [
        (build_oversized_arrow_footer, "shorter than its footer"),
        (build_oversized_arrow_batch, "a batch lies past its end"),
        (build_oversized_page, "a page of 8 bytes claims to expand to 2147483647"),
        (build_oversized_dictionary, "claims 2147483647 values"),
        (build_oversized_length_count, "more lengths than values"),
    ],
)
def test_file_with_oversized_declared_size_is_reported_as_corrupt(tunnel, build_file, reason):
    name, content = build_file()
    tunnel.assert_fails(
        "upload",
        tunnel.write_file(name, content),
        "t",
        "--create",
        expected_message=[name, "corrupt", reason],
    )
