"""Corruption on the wire or at rest is reported as an error, and never returned as data."""

import random
import zlib
from pathlib import Path

import pyarrow as pa
import pytest
import wire
from harness import wait_until
from wire import pb


def build_zstd_batch(data, rows=1):
    frame = pa.compress(data, "zstd", asbytes=True)
    return pb.Batch(rows=rows, crc32=zlib.crc32(frame), zstd_columns=frame)


def download_row_group(stub, table):
    """Returns the batch message and chunk data of the first row group of `table`."""
    session = stub.CreateDownload(pb.CreateDownloadRequest(target=pb.Target(table=table))).session
    responses = list(stub.ReadRange(pb.ReadRangeRequest(session=session, form=pb.FORM_PARQUET)))
    return responses[0].batch, responses[1].chunk_data


def test_invalid_stream_is_rejected_with_cause_and_leaves_no_files(remote_cli, list_data_files):
    remote_cli("sql", "CREATE TABLE t (n INT)")
    remote_cli("upload", "-", "words", "--create", stdin="s\none\ntwo\n")
    remote_cli(
        "upload", remote_cli.write_numbers("a.csv", [1, 2]), "ints", "--create", "--types", "n=INT"
    )
    stub = wire.connect(remote_cli)
    session = remote_cli.create_session("t")
    valid_batch = wire.build_int_batch([1, 2])
    (string_batch, string_data) = download_row_group(stub, "words")
    (int_batch, data) = download_row_group(stub, "ints")
    strings = pb.Columns(columns=[pb.Values(strings=["a"])]).SerializeToString()
    wrong_count_batch = pb.Batch(rows=1, crc32=int_batch.crc32, row_group=int_batch.row_group)

    def build_messages(*batches, **overrides):
        return wire.build_block_messages(session, 0, batches, **overrides)

    for messages, expected_kind, expected_message in [
        (build_messages(wire.build_int_batch([1], crc32=7)), "checksum", "CRC 00000007"),
        (build_messages(valid_batch, crc32=7), "checksum", "the trailer"),
        (build_messages(valid_batch, rows=3), "checksum", "counts 3 rows"),
        (build_messages(wire.build_int_batch([1, 2], rows=3)), "bad-data", "states 3 rows"),
        (build_messages(valid_batch)[:-1], "checksum", "without a trailer"),
        (build_messages(valid_batch)[1:], "invalid", "header"),
        (build_messages(wire.build_int_batch([2**31])), "bad-data", "outside the range of INT"),
        (build_messages(build_zstd_batch(strings)), "bad-data", "wrong type"),
        (
            build_messages(build_zstd_batch(bytes(65 << 20))),
            "limit",
            "expands past the limit of 64 MiB",
        ),
        (build_messages(string_batch, data=string_data), "bad-data", "another type"),
        (build_messages(wrong_count_batch, data=data), "bad-data", "its chunk has 2"),
        (build_messages(int_batch, data=data[:-1] + bytes([data[-1] ^ 1])), "checksum", "chunk 0"),
        (build_messages(int_batch, data=data[:-1]), "checksum", "less chunk data"),
    ]:
        actual_kind, message = wire.capture_error(lambda m=messages: stub.WriteBlock(iter(m)))
        assert actual_kind == expected_kind and expected_message in message, message
        remote_cli.assert_fails("session", "commit", session, "--blocks", 0)
    assert list_data_files(remote_cli, "t") == []
    stub.WriteBlock(iter(build_messages(int_batch, data=data)))
    remote_cli("session", "commit", session, "--blocks", 0)
    assert remote_cli.download_column("t") == [1, 2]


@pytest.mark.parametrize("encoding", ["auto", "none"])
@pytest.mark.corrupts_store
def test_bit_flip_anywhere_in_data_file_is_error(tunnel, list_data_files, encoding):
    tunnel("upload", "-", "t", "--create", stdin="n,s\n1,one\n2,\n3,three\n")
    remote_cli = tunnel.start_server()
    [name] = list_data_files(tunnel, "t")
    path = Path(name)
    rng = random.Random(1)
    original = path.read_bytes()
    for offset in [
        0,
        4,
        len(original) - 5,
        len(original) - 1,
        *rng.sample(range(len(original)), 60),
    ]:
        path.write_bytes(
            original[:offset]
            + bytes([original[offset] ^ 1 << rng.randrange(8)])
            + original[offset + 1 :]
        )
        remote_cli.assert_fails(
            "download", "t", "out.csv", "--compress", encoding, expected_message=[name, "damaged"]
        )
        assert not list(tunnel.directory.glob("out.csv*"))
    path.write_bytes(original[:-1])
    remote_cli.assert_fails("download", "t", "-", expected_message="shorter")
    path.unlink()
    remote_cli.assert_fails("download", "t", "-", expected_message=[name, "missing"])


@pytest.mark.corrupts_store
def test_modified_partition_value_in_log_is_error(tunnel):
    tunnel("upload", "-", "t", "--create", "--partition-by", "p", stdin="n,p\n1,b\n")
    [entry] = Path(tunnel.get_location("t")).glob("_delta_log/*.json")
    entry.write_text(entry.read_text().replace('{"p":"b"}', '{"p":"c"}'))
    tunnel.assert_fails("download", "t", "-", expected_message="checksum")


def test_bad_value_reports_location_and_commits_nothing(remote_cli, list_data_files):
    remote_cli("sql", "CREATE TABLE t (n INT, memo STRING)")
    rows = [f'{n},"two\nlines"\n' for n in range(200_000)]
    rows[190_000] = "12x,bad\n"
    path = remote_cli.write_file("a.csv", "n,memo\n" + "".join(rows))
    remote_cli.assert_fails(
        "upload",
        path,
        "t",
        "-bs",
        1,
        expected_message='a.csv, line 380002, column n: "12x" is not INT',
    )
    assert (
        remote_cli.run_json("describe", "t")["version"] == 0
        and remote_cli.run_json("session", "list") == []
    )
    wait_until(lambda: list_data_files(remote_cli, "t") == [])


def test_missing_staged_file_fails_commit(tunnel, list_data_files):
    tunnel("sql", "CREATE TABLE t (n INT)")
    session = tunnel.create_session("t")
    tunnel("upload", "-", "t", "--session", session, "--block-id", 4, stdin="1\n")
    Path(*list_data_files(tunnel, "t")).unlink()
    tunnel.assert_fails(
        "session",
        "commit",
        session,
        "--blocks",
        4,
        expected_message=["block 4", "missing or truncated"],
    )
