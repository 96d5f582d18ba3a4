"""Text in bzip2, xz and zip, and binary formats that must never be read as text."""

import bz2
import gzip
import io
import lzma
import pickle
import sqlite3
import tarfile
import zipfile
import zlib

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

TEXT = ("id,name\n" + "".join(f"{n},name {n}\n" for n in range(5000))).encode()
ROWS = [(n, f"name {n}") for n in range(5000)]
TABLE = pa.table({"id": [1, 2], "name": ["pen", "ink"]})


def encode_zip(files, method=zipfile.ZIP_DEFLATED):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return output.getvalue()


def encode_table(write_table):
    output = io.BytesIO()
    write_table(TABLE, output)
    return output.getvalue()


def encode_tar():
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        entry = tarfile.TarInfo("a.csv")
        entry.size = len(TEXT)
        archive.addfile(entry, io.BytesIO(TEXT))
    return output.getvalue()


def encode_sqlite():
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE t (n)")
    return database.serialize()


COMPRESSORS = {
    "bz2": bz2.compress,
    "xz": lambda text: lzma.compress(text, preset=0),
    "zip": lambda text: encode_zip({"a.csv": text}),
}


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_compressed_text_loads_from_file_and_stream(tunnel, extension):
    content = COMPRESSORS[extension](TEXT)
    tunnel("upload", "-", "t", "--create", stdin=content)
    tunnel("upload", "-", "t", "--format", "csv", stdin=content)
    for name in (f"a.csv.{extension}", f"a.{extension}", "no-extension"):
        tunnel("upload", tunnel.write_file(name, content), "t")
    assert tunnel.download_rows("t") == ROWS * 5


def test_archive_loads_from_s3(s3_cli, minio, bucket):
    minio.put_object(Bucket=bucket, Key="in/a.zip", Body=COMPRESSORS["zip"](TEXT))
    s3_cli("upload", f"s3://{bucket}/in/a.zip", "t", "--create")
    assert s3_cli.download_rows("t") == ROWS


@pytest.mark.parametrize("extension", ["bz2", "xz"])
def test_every_concatenated_stream_is_read(tunnel, extension):
    compress = COMPRESSORS[extension]
    path = tunnel.write_file(f"a.csv.{extension}", compress(TEXT[:999]) + compress(TEXT[999:]))
    tunnel("upload", path, "t", "--create")
    assert tunnel.download_rows("t") == ROWS


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_truncated_archive_is_rejected(tunnel, extension):
    tunnel("sql", "CREATE TABLE t (id BIGINT, name STRING)")
    content = COMPRESSORS[extension](TEXT)
    for length in (0, 3, len(content) // 2, len(content) - 4):
        path = tunnel.write_file(f"a.csv.{extension}", content[:length])
        tunnel.assert_fails("upload", path, "t", expected_message="truncated or corrupt")
    assert tunnel.download_rows("t") == []


def test_zip_checksum_is_verified(tunnel):
    content = encode_zip({"a.csv": TEXT}, zipfile.ZIP_STORED).replace(b"name 4999", b"name 4998")
    path = tunnel.write_file("a.zip", content)
    tunnel.assert_fails("upload", path, "t", "--create", expected_message="checksum")


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_expansion_past_the_limit_is_rejected(tunnel, extension):
    compress = COMPRESSORS[extension]
    zeros = bytes(1 << 20)
    content = compress(zeros * 130) if extension == "zip" else compress(zeros) * 130
    path = tunnel.write_file(f"a.parquet.{extension}", content)
    tunnel.assert_fails("upload", path, "t", "--create", expected_message="200 times its size")


def test_zip_entry_name_gives_the_format_and_metadata_is_skipped(tunnel):
    metadata = {"in/": b"", "__MACOSX/in/._a": b"\0", "in/.DS_Store": b"\0"}
    for name, content in [
        ("in/a.jsonl", b'{"id":1,"name":"pen"}\n{"id":2,"name":"ink"}'),
        ("in/a.parquet", encode_table(pq.write_table)),
    ]:
        path = tunnel.write_file("a.zip", encode_zip(metadata | {name: content}))
        tunnel("upload", path, "t", "--create")
    assert tunnel.download_rows("t") == [(1, "pen"), (2, "ink")] * 2


@pytest.mark.parametrize(
    ("name", "encode", "expected_message"),
    [
        ("a.orc", lambda: encode_table(pa.orc.write_table), "an ORC file"),
        ("a.csv", lambda: encode_table(pa.orc.write_table), "an ORC file"),
        ("a.csv.deflate", lambda: zlib.compress(TEXT), "compressed with zlib"),
        ("a.tar.gz", lambda: gzip.compress(encode_tar()), "a tar archive"),
        ("a.db", encode_sqlite, "a SQLite database"),
        ("a.pkl", lambda: pickle.dumps(ROWS, 5), "a Python pickle"),
        ("a.zip", lambda: encode_zip({"a.csv": TEXT, "b.csv": TEXT}), "of 2 files"),
        ("a.zip", lambda: encode_zip({}), "no data file"),
        ("a.zip", lambda: encode_zip({"a.csv": TEXT}, zipfile.ZIP_LZMA), "other than Deflate"),
        ("a.zip", lambda: encode_zip({"a.gz": gzip.compress(TEXT)}), "inside an archive"),
        ("a.ods", lambda: encode_zip({"mimetype": "", "content.xml": ""}), "OpenDocument"),
    ],
)
def test_unsupported_binary_format_is_named(tunnel, name, encode, expected_message):
    path = tunnel.write_file(name, encode())
    tunnel("sql", "CREATE TABLE t (line STRING)")
    for options in (["t"], ["t", "--format", "text", "--charset", "latin1"], ["u", "--create"]):
        tunnel.assert_fails("upload", path, *options, expected_message=expected_message)
        assert "--charset" not in tunnel.stderr
    assert tunnel.download_rows("t") == []


def test_supported_binary_format_under_a_text_name_is_named(tunnel):
    path = tunnel.write_file("a.csv", encode_table(pq.write_table))
    tunnel.assert_fails("upload", path, "t", "--create", expected_message="--format to parquet")
    tunnel("upload", path, "t", "--create", "--format", "parquet")
    assert tunnel.download_arrow("t") == TABLE


@pytest.mark.parametrize("first_name", ["ORCID", "PARENT", "BZh1", "ARROW1"])
def test_text_that_starts_like_a_signature_loads(tunnel, first_name):
    tunnel("upload", "-", "t", "--create", stdin=f"{first_name},n\na,1\n")
    assert tunnel.download_rows("t") == [("a", 1)]
