"""Fault-injecting proxies on loopback."""

import contextlib
import http.client
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import wait_until


def build_s3_error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()


class S3Proxy(ThreadingHTTPServer):
    """An S3 proxy that calls `intercept(request)` for each request.

    It returns None to forward it, "drop response", "truncate response", or a (status, body) response.
    """

    request_queue_size = 256

    def __init__(self, upstream, intercept):
        super().__init__(("127.0.0.1", 0), S3Request)
        self.upstream = upstream.split("//")[1]
        self.intercept = intercept
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        pass


class S3Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def forward_request(self):
        content_length = int(self.headers.get("content-length", 0))
        self.body = self.rfile.read(content_length)
        if len(self.body) < content_length:
            # The client was killed. The upstream server would wait for the rest of the body.
            self.close_connection = True
            return
        action = self.server.intercept(self)
        if isinstance(action, tuple):
            status, body = action
            headers = [("content-length", str(len(body)))]
        else:
            with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
                upstream.request(self.command, self.path, self.body, dict(self.headers))
                reply = upstream.getresponse()
                status = reply.status
                headers = reply.getheaders()
                body = reply.read()
            headers = [header for header in headers if header[0].lower() != "transfer-encoding"]
            if not reply.getheader("content-length"):
                headers.append(("content-length", str(len(body))))
        self.close_connection = action in ("drop response", "truncate response")
        if action == "drop response":
            return
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if action == "truncate response" else body)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward_request


class TcpProxy:
    """Counts the bytes to a server (`up`) and from it (`down`).

    It stalls once either count exceeds `stall_after_bytes`, and closes every connection that has
    forwarded `disconnect_after_bytes` in one direction.
    """

    def __init__(self, url, stall_after_bytes=None, disconnect_after_bytes=None):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.server = ("127.0.0.1", int(url.rsplit(":", 1)[1]))
        self.byte_counts = {"up": 0, "down": 0}
        self.stall_after_bytes = stall_after_bytes
        self.disconnect_after_bytes = disconnect_after_bytes
        self.disconnect_count = 0
        self.is_rejecting = False
        self.stalled = threading.Event()
        self.released = threading.Event()
        threading.Thread(target=self.accept_connections, daemon=True).start()

    def accept_connections(self):
        while True:
            self.start_forwarding(self.listener.accept()[0])

    def start_forwarding(self, client_socket):
        """Only the two threads reference the sockets, so both are closed when the threads exit.

        A shutdown alone leaves a peer blocked in a write if the receive buffer is full.
        """
        try:
            if self.is_rejecting:
                raise ConnectionRefusedError
            server_socket = socket.create_connection(self.server)
            # With the client's own port, the server would not see a proxy, and allow local reads.
            while server_socket.getsockname()[1] == client_socket.getpeername()[1]:
                server_socket = socket.create_connection(self.server)
        except OSError:
            client_socket.close()
            return
        for route in [(client_socket, server_socket, "up"), (server_socket, client_socket, "down")]:
            route[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.forward_bytes, args=route, daemon=True).start()

    def forward_bytes(self, source, sink, direction):
        forwarded_bytes = 0
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                forwarded_bytes += len(data)
                self.byte_counts[direction] += len(data)
                if self.stall_after_bytes and self.byte_counts[direction] > self.stall_after_bytes:
                    self.stalled.set()
                    self.released.wait()
                if self.disconnect_after_bytes and forwarded_bytes > self.disconnect_after_bytes:
                    self.disconnect_count += 1
                    break
                sink.sendall(data)
        for connection in (source, sink):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class MarkerProxy(TcpProxy):
    """Stalls only the connection on which the server sends one of the `markers`."""

    def __init__(self, url, markers):
        super().__init__(url)
        self.markers = markers

    def forward_bytes(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if direction == "down" and any(marker in data for marker in self.markers):
                    self.stalled.set()
                    self.released.wait()
                sink.sendall(data)


class DisconnectProxy(TcpProxy):
    """Closes one connection at an exact byte offset in one direction."""

    schedule = None

    def schedule_disconnect(self, direction, offset):
        self.byte_counts = {"up": 0, "down": 0}
        self.schedule = None if offset is None else (direction, offset)

    def forward_bytes(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                start_offset = self.byte_counts[direction]
                schedule = self.schedule
                self.byte_counts[direction] += len(data)
                if schedule and schedule[0] == direction and schedule[1] < start_offset + len(data):
                    self.schedule = None
                    self.disconnect_count = self.disconnect_count + 1
                    sink.sendall(data[: schedule[1] - start_offset])
                    break
                sink.sendall(data)
        for connection in (source, sink):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def stop_at_stall(remote_cli, command, proxy, stop_signal=signal.SIGKILL, is_ready=lambda: True):
    """Stops a command when its proxy stalls, and returns a client with a new proxy."""
    process = remote_cli.with_env(TUNNEL_ENDPOINT=proxy.url).start(*command)
    wait_until(lambda: proxy.stalled.is_set() and is_ready())
    process.send_signal(stop_signal)
    assert process.wait() == (130 if stop_signal == signal.SIGINT else -stop_signal)
    new_proxy = TcpProxy(remote_cli.url)
    return remote_cli.with_env(TUNNEL_ENDPOINT=new_proxy.url), new_proxy
