"""A client on the server's machine reads stored row groups from their files."""

import random
import shutil
import sys
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import wire
from proxies import TcpProxy
from wire import pb

ROW_COUNT = 400_000
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def create_table(tunnel):
    """Returns the rows of a table that is too large to be sent with its session."""
    rng = random.Random(0)
    rows = pa.table({"id": range(ROW_COUNT), "x": [rng.random() for _ in range(ROW_COUNT)]})
    pq.write_table(rows, tunnel.directory / "rows.parquet", row_group_size=100_000)
    tunnel("upload", "rows.parquet", "t", "--create")
    return rows


def count_read_bytes(process):
    return int(Path(f"/proc/{process.pid}/io").read_text().split()[1])


def read_row_groups(client, **options):
    stub = wire.connect(client)
    download = stub.CreateDownload(pb.CreateDownloadRequest(target=pb.Target(table="t")))
    request = pb.ReadRangeRequest(session=download.session, form=pb.FORM_PARQUET, **options)
    return [part.batch.row_group for part in stub.ReadRange(request) if part.HasField("batch")]


@needs_proc
def test_server_reads_the_data_only_for_a_client_behind_a_proxy(tunnel):
    rows = create_table(tunnel)
    client = tunnel.start_server()
    stored_bytes = client.run_json("describe", "t")["bytes"]
    start_bytes = count_read_bytes(client.server)
    assert client.download_arrow("t").equals(rows)
    assert count_read_bytes(client.server) - start_bytes < stored_bytes / 2

    proxy = TcpProxy(client.url)
    assert client.with_env(TUNNEL_ENDPOINT=proxy.url).download_arrow("t").equals(rows)
    assert proxy.byte_counts["down"] > stored_bytes / 2


def test_locations_are_sent_only_for_whole_row_groups_and_on_request(tunnel):
    create_table(tunnel)
    client = tunnel.start_server()
    partial, *whole = read_row_groups(client, local_port=0, start=1)
    assert not partial.HasField("locations")
    assert len(whole) == 3
    for row_group in whole:
        data = Path(row_group.locations.path).read_bytes()
        for chunk, offset in zip(row_group.chunks, row_group.locations.offsets, strict=True):
            assert zlib.crc32(data[offset : offset + chunk.size]) == chunk.crc32

    restricted_client = tunnel.start_server(config="local_reads = false")
    for row_groups in (read_row_groups(client), read_row_groups(restricted_client, local_port=0)):
        assert [row_group.HasField("locations") for row_group in row_groups] == [False] * 4


def test_deleted_rows_and_added_columns_apply_to_local_reads(tunnel):
    rows = create_table(tunnel)
    tunnel("sql", "ALTER TABLE t SET TBLPROPERTIES ('delta.enableDeletionVectors' = 'true')")
    tunnel("sql", "DELETE FROM t WHERE id = 150000")
    rows = pa.concat_tables([rows.slice(0, 150_000), rows.slice(150_001)])
    assert tunnel.download_arrow("t").equals(rows)
    tunnel("sql", "ALTER TABLE t ADD COLUMNS (n INT)")
    assert tunnel.download_arrow("t").equals(
        rows.append_column("n", pa.nulls(len(rows), pa.int32()))
    )


@needs_proc
def test_server_sends_the_rows_if_its_paths_name_other_files_for_the_client(tunnel):
    rows = create_table(tunnel)
    server_client = tunnel.with_env(TUNNEL_STORE="/proc/self/cwd/store").start_server()
    client = server_client.with_env()
    client.directory = tunnel.directory / "client"
    client.directory.mkdir()
    assert client.download_arrow("t").equals(rows)

    shutil.copytree(tunnel.directory / "store", client.directory / "store")
    path = max(client.directory.rglob("*.parquet"), key=lambda path: path.stat().st_size)
    data = bytearray(path.read_bytes())
    data[len(data) * 5 // 8] ^= 1
    path.write_bytes(data)
    assert client.download_arrow("t").equals(rows)
