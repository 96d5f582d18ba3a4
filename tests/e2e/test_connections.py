"""Connections that are silent or idle take nothing from the others, and readiness follows the store."""

import contextlib
import socket
import struct
import threading

import wire
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import wait_until
from proxies import S3Proxy, build_s3_error
from wire import pb

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HEADERS_FRAME = 1
SETTINGS_FRAME = 4
ACK_FLAG = 1
END_HEADERS_FLAG = 4
INITIAL_WINDOW_SETTING = 4
MIB = 1 << 20


def open_socket(client):
    host, port = client.url.split("//")[1].split(":")
    return socket.create_connection((host, int(port)), timeout=60)


def encode_frame(frame_type, flags, stream_id, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", frame_type, flags, stream_id) + payload


def receive_exactly(connection, length):
    data = b""
    while len(data) < length:
        chunk = connection.recv(length - len(data))
        assert chunk, "the server closed the connection"
        data += chunk
    return data


def receive_window_size(connection):
    """Acknowledges the server's next SETTINGS frame, and returns its stream window in bytes."""
    while True:
        header = receive_exactly(connection, 9)
        length = int.from_bytes(header[:3])
        payload = receive_exactly(connection, length)
        if header[3] == SETTINGS_FRAME and not header[4] & ACK_FLAG:
            connection.sendall(encode_frame(SETTINGS_FRAME, ACK_FLAG, 0))
            return dict(struct.iter_unpack(">HI", payload))[INITIAL_WINDOW_SETTING]


def encode_upload_headers():
    fields = {
        b":method": b"POST",
        b":scheme": b"http",
        b":authority": b"localhost",
        b":path": b"/tunnel.v1.Tunnel/WriteBlock",
        b"content-type": b"application/grpc",
    }
    # HPACK literals, with no indexing and no Huffman coding.
    literals = (b"\0%c%s%c%s" % (len(key), key, len(value), value) for key, value in fields.items())
    return encode_frame(HEADERS_FRAME, END_HEADERS_FLAG, 1, b"".join(literals))


def test_connection_without_preface_is_closed(tunnel):
    with open_socket(tunnel.start_server()) as connection:
        connection.settimeout(30)
        received = b""
        while data := connection.recv(4096):
            received += data
    assert received[3] == SETTINGS_FRAME


def test_silent_connections_cannot_exhaust_descriptors(tunnel):
    tunnel.prefix = ["prlimit", "--nofile=128"]
    server = tunnel.start_server()
    tunnel.prefix = server.prefix = []
    server("sql", "CREATE TABLE t (n INT)")
    stub = wire.connect(server)
    describe = pb.TableRequest(target=pb.Target(table="t"))
    stub.Describe(describe)
    with contextlib.ExitStack() as connections:
        for _ in range(300):
            connection = connections.enter_context(open_socket(server))
            connection.sendall(PREFACE + encode_frame(SETTINGS_FRAME, 0, 0))
            receive_window_size(connection)
        server("upload", "-", "t", "--retry-for", "0s", stdin="1\n")
        assert stub.Describe(describe).rows == 1


def test_idle_connections_leave_an_upload_its_window(tunnel):
    server = tunnel.start_server()
    with contextlib.ExitStack() as connections:
        for _ in range(21):
            connection = connections.enter_context(open_socket(server))
            connection.sendall(PREFACE + encode_frame(SETTINGS_FRAME, 0, 0))
            assert receive_window_size(connection) < MIB
        connection.sendall(encode_upload_headers())
        assert receive_window_size(connection) == 24 * MIB


def test_readiness_follows_the_store(s3_cli):
    outage = threading.Event()
    proxy = S3Proxy(
        s3_cli.env["AWS_ENDPOINT_URL"],
        lambda request: build_s3_error(503, "ServiceUnavailable") if outage.is_set() else None,
    )
    server = s3_cli.with_env(AWS_ENDPOINT_URL=proxy.url).start_server()
    stub = health_pb2_grpc.HealthStub(wire.open_channel(server))

    def is_serving(service):
        response = stub.Check(health_pb2.HealthCheckRequest(service=service))
        return response.status == response.SERVING

    assert is_serving("readiness")
    outage.set()
    wait_until(lambda: not is_serving("readiness"))
    assert is_serving("")
    outage.clear()
    wait_until(lambda: is_serving("readiness"))
