"""An in-memory bucket that accepts every legal S3 key, with injectable errors and stalls."""

import bisect
import contextlib
import itertools
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote_plus, unquote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from harness import wait_until


class MockBucket(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fill([])
        # Injected error codes: permanent by key, queued by key, and queued for whole batch requests.
        self.permanent_errors = {}
        self.transient_errors = {}
        self.batch_errors = []
        # A batch with one of these keys blocks until `released` is set, and deletes nothing.
        self.blocking_keys = set()
        self.released = threading.Event()
        self.delay_seconds = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignores connection errors, since tests kill clients."""

    def fill(self, keys):
        self.keys = set(keys)
        self.sorted_keys = sorted(keys)
        self.delete_counts = Counter()

    def list_page(self, prefix, start_after, max_keys):
        start = max(
            bisect.bisect_left(self.sorted_keys, prefix),
            bisect.bisect_right(self.sorted_keys, start_after),
        )
        matching_keys = itertools.takewhile(
            lambda key: key.startswith(prefix), self.sorted_keys[start:]
        )
        return list(itertools.islice((key for key in matching_keys if key in self.keys), max_keys))

    def delete(self, key):
        """Deletes `key`, or returns its injected error code."""
        with self.lock:
            self.delete_counts[key] += 1
            code = (
                self.transient_errors[key].pop()
                if self.transient_errors.get(key)
                else self.permanent_errors.get(key)
            )
            if not code:
                self.keys.discard(key)
            return code


def format_error(code, key=""):
    return f"<Error><Key>{escape(key)}</Key><Code>{code}</Code><Message>no</Message></Error>"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def send_reply(self, status, body=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body.encode()))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        query = dict(parse_qsl(self.path.partition("?")[2], keep_blank_values=True))
        if "versioning" in query:
            return self.send_reply(200, "<VersioningConfiguration/>")
        token = bytes.fromhex(query.get("continuation-token", "")).decode()
        max_keys = min(1000, int(query.get("max-keys", 1000)))
        matches = self.server.list_page(
            query.get("prefix", ""), token or query.get("start-after", ""), max_keys + 1
        )
        keys = matches[:max_keys]
        is_truncated = len(matches) > max_keys
        body = f"<EncodingType>url</EncodingType><IsTruncated>{str(is_truncated).lower()}</IsTruncated>"
        if is_truncated:
            body += f"<NextContinuationToken>{keys[-1].encode().hex()}</NextContinuationToken>"
        body += "".join(
            f"<Contents><Key>{quote_plus(key, '/')}</Key><Size>3</Size></Contents>" for key in keys
        )
        self.send_reply(200, f"<ListBucketResult>{body}</ListBucketResult>")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            keys = [element.text for element in ElementTree.fromstring(body).iterfind(".//{*}Key")]
        except ElementTree.ParseError:
            keys = []
        if not 0 < len(keys) <= 1000:
            return self.send_reply(400, format_error("MalformedXML"))
        if self.server.blocking_keys.intersection(keys):
            self.server.released.wait()
            return self.send_reply(500, format_error("InternalError"))
        time.sleep(self.server.delay_seconds)
        with self.server.lock:
            batch_error = self.server.batch_errors and self.server.batch_errors.pop()
        if batch_error:
            return self.send_reply(batch_error[0], format_error(batch_error[1]))
        errors = [format_error(code, key) for key in keys if (code := self.server.delete(key))]
        self.send_reply(200, f"<DeleteResult>{''.join(errors)}</DeleteResult>")

    def do_DELETE(self):
        code = self.server.delete(unquote(self.path.partition("?")[0].removeprefix("/b/")))
        self.send_reply(*((403, format_error(code)) if code else (204,)))


def kill_after_checkpoint(tunnel, mock_bucket, command, blocking_key):
    """Kills a job after it saves progress, while one batch is blocked and later ones are complete."""

    def has_checkpoint():
        # A temporary file has the next state before it is durable, and a kill would lose it.
        files = (tunnel.directory / "history").rglob("state.json")
        with contextlib.suppress(FileNotFoundError):
            return any(re.search(rb'"keys": ?[1-9]', path.read_bytes()) for path in files)

    # The delay is longer than the job's checkpoint interval.
    mock_bucket.blocking_keys = {blocking_key}
    mock_bucket.delay_seconds = 1.2
    initial_key_count = len(mock_bucket.keys)
    process = tunnel.start(*command)
    wait_until(
        lambda: (
            process.poll() is not None
            or has_checkpoint()
            and len(mock_bucket.keys) < initial_key_count * 0.4
        )
    )
    assert process.poll() is None, process.stderr.read()
    process.kill()
    process.wait()
    mock_bucket.blocking_keys = set()
    mock_bucket.delay_seconds = 0
