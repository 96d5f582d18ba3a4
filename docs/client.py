"""Uploads and downloads with grpcio alone: client.py HOST:PORT CA_FILE, and TUNNEL_TOKEN."""

import os
import struct
import sys
import zlib
from pathlib import Path

import grpc
import tunnel_pb2 as pb
from tunnel_pb2_grpc import TunnelStub

tls = grpc.ssl_channel_credentials(Path(sys.argv[2]).read_bytes())
token = grpc.access_token_call_credentials(os.environ["TUNNEL_TOKEN"])
stub = TunnelStub(grpc.secure_channel(sys.argv[1], grpc.composite_channel_credentials(tls, token)))
list(stub.Sql(pb.SqlRequest(statements="CREATE TABLE IF NOT EXISTS pets (id INT, name STRING)")))
pets = pb.Target(table="pets")

# A block is a header, batches, and a trailer with their total and checksum.
session = stub.CreateUpload(pb.CreateUploadRequest(target=pets)).session
ids, names = pb.Values(ints=[1, 2]), pb.Values(strings=["Rex", ""], nulls=[False, True])
data = pb.Columns(columns=[ids, names]).SerializeToString()
batch = pb.Batch(rows=2, crc32=zlib.crc32(data), columns=data)
trailer = pb.Trailer(rows=2, crc32=zlib.crc32(struct.pack("<I", batch.crc32)))
parts = {"header": pb.BlockHeader(session=session, block=0), "batch": batch, "trailer": trailer}
receipt = stub.WriteBlock(pb.WriteBlockRequest(**{name: part}) for name, part in parts.items())
stub.Commit(pb.CommitRequest(session=session, receipts=[receipt]))

# A range is batches and a trailer. Without the trailer, it is incomplete.
download = stub.CreateDownload(pb.CreateDownloadRequest(target=pets))
*messages, last = stub.ReadRange(pb.ReadRangeRequest(session=download.session))
crcs = [zlib.crc32(message.batch.columns) for message in messages]
if last.trailer != pb.Trailer(
    rows=download.rows, crc32=zlib.crc32(struct.pack(f"<{len(crcs)}I", *crcs))
):
    sys.exit("the range is damaged or incomplete")
for message in messages:
    ids, names = pb.Columns.FromString(message.batch.columns).columns
    for row in range(message.batch.rows):
        print(ids.ints[row], None if names.nulls and names.nulls[row] else names.strings[row])
stub.CloseDownload(pb.SessionRequest(session=download.session))
