"""A gRPC client generated from the .proto, for sending messages that the SDK never would."""

import atexit
import shutil
import struct
import sys
import tempfile
import zlib

import grpc
from grpc_tools import protoc
from harness import ROOT

STUB_DIRECTORY = tempfile.mkdtemp()
atexit.register(shutil.rmtree, STUB_DIRECTORY)
OUTPUTS = [f"--python_out={STUB_DIRECTORY}", f"--grpc_python_out={STUB_DIRECTORY}"]
assert protoc.main(["protoc", f"-I{ROOT / 'proto'}", *OUTPUTS, "tunnel.proto"]) == 0
sys.path.append(STUB_DIRECTORY)
pb = __import__("tunnel_pb2")
services = __import__("tunnel_pb2_grpc")


def open_channel(client):
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    return grpc.insecure_channel(client.url.split("//")[1], options=options)


def connect(client):
    return services.TunnelStub(open_channel(client))


def build_int_batch(numbers, **overrides):
    columns = pb.Columns(columns=[pb.Values(ints=numbers)]).SerializeToString()
    fields = {"rows": len(numbers), "crc32": zlib.crc32(columns), "columns": columns}
    return pb.Batch(**(fields | overrides))


def combine_crcs(crcs):
    return zlib.crc32(b"".join(struct.pack("<I", crc) for crc in crcs))


def build_block_messages(session, block_id, batches, data=b"", **overrides):
    """Returns a block's request messages, with `overrides` applied to its trailer."""
    trailer = {
        "rows": sum(b.rows for b in batches),
        "crc32": combine_crcs(b.crc32 for b in batches),
    }
    return [
        pb.WriteBlockRequest(header=pb.BlockHeader(session=session, block=block_id)),
        *(pb.WriteBlockRequest(batch=batch) for batch in batches),
        *([pb.WriteBlockRequest(chunk_data=data)] if data else []),
        pb.WriteBlockRequest(trailer=pb.Trailer(**(trailer | overrides))),
    ]


def capture_error(call):
    """Returns the kind and message of the error that `call` must fail with."""
    try:
        reply = call()
        if hasattr(reply, "__next__"):
            list(reply)
    except grpc.RpcError as error:
        return dict(error.trailing_metadata()).get("tunnel-kind"), error.details()
    raise AssertionError("the call succeeded")
