"""Sources and destinations of tree migrations, and hooks that record their calls."""

import os
from pathlib import Path
from urllib.parse import unquote

from proxies import S3Proxy

PARTIAL_EXIT_CODE = 3
RECORDS_PREFIX = ".tunnel-migrate/"
PART_BYTES = 8 << 20


class DirectoryTree:
    def __init__(self, root):
        self.root = Path(root)
        self.url = str(root)

    def list_keys(self):
        paths = (Path(parent, name) for parent, _, names in os.walk(self.root) for name in names)
        regular_files = (path for path in paths if path.is_file() and not path.is_symlink())
        return [str(path.relative_to(self.root)) for path in regular_files]

    def get(self, key):
        return (self.root / key).read_bytes()

    def put(self, key, body):
        (self.root / key).parent.mkdir(parents=True, exist_ok=True)
        (self.root / key).write_bytes(body)

    def delete(self, key):
        (self.root / key).unlink()

    def fill(self, files):
        for key, body in files.items():
            self.put(key, body)
        return files

    def read_all(self, prefix=""):
        keys = (key for key in self.list_keys() if not key.startswith(RECORDS_PREFIX))
        return {key: self.get(key) for key in keys if key.startswith(prefix)}


class S3Tree(DirectoryTree):
    def __init__(self, client, bucket):
        self.client = client
        self.bucket = bucket
        self.url = f"s3://{bucket}/to/"

    def list_keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return [entry["Key"][3:] for page in pages for entry in page.get("Contents", [])]

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=f"to/{key}")["Body"].read()

    def put(self, key, body):
        self.client.put_object(Bucket=self.bucket, Key=f"to/{key}", Body=body)

    def delete(self, key):
        self.client.delete_object(Bucket=self.bucket, Key=f"to/{key}")


class TreeMigration:
    """A `migrate tree` command with its source and destination."""

    def __init__(self, tunnel, minio=None, bucket=None):
        self.directory = tunnel.directory
        self.history = tunnel.directory / "history"
        self.source = DirectoryTree(self.directory / "from")
        self.source.root.mkdir()
        self.tunnel = tunnel.with_env(TUNNEL_HISTORY=str(self.history))
        self.destination = S3Tree(minio, bucket) if minio else DirectoryTree(self.directory / "to")
        if minio:
            self.tunnel = self.tunnel.with_env(AWS_ENDPOINT_URL=minio.meta.endpoint_url)
        self.command = ["migrate", "tree", self.source.url, self.destination.url]

    def __call__(self, *args):
        return self.tunnel.run_json(*self.command, *args)

    def start(self, *args):
        return self.tunnel.start(*self.command, *args)

    def assert_fails(self, *args, expected_message=(), exit_code=PARTIAL_EXIT_CODE):
        self.tunnel.assert_fails(
            *self.command, *args, expected_message=expected_message, exit_code=exit_code
        )

    def get_owner_states(self, *args):
        return {entry["owner"]: entry["state"] for entry in self("--status", *args)["details"]}

    def add_proxy(self, intercept):
        """Routes S3 requests through `intercept(request)`, with `request.key` set to the object key."""

        def intercept_with_key(request):
            request.key = unquote(request.path.partition("?")[0]).partition("/to/")[2]
            return intercept(request)

        proxy = S3Proxy(self.destination.client.meta.endpoint_url, intercept_with_key)
        self.tunnel = self.tunnel.with_env(AWS_ENDPOINT_URL=proxy.url)

    def build_hook_args(self, **commands):
        """Returns hooks that each record their call, and then run the given command."""
        template = 'printf "%s\\0" "{} $TUNNEL_OWNER" >> calls; {}'
        names = ["lock", "switch", "unlock"]
        return [f"--{name}={template.format(name, commands.get(name, ':'))}" for name in names]

    def get_hook_calls(self, owner):
        path = self.directory / "calls"
        calls = path.read_text().split("\0")[:-1] if path.exists() else []
        return [call.split(" ", 1)[0] for call in calls if call.split(" ", 1)[1] == owner]


def build_wait_command(file_name):
    """Returns a shell command that blocks until `file_name` exists."""
    return f"until [ -e {file_name} ]; do sleep 0.02; done"


def kill_running_process(process):
    assert process.poll() is None, process.stderr.read()
    process.kill()
    process.wait()


def is_sleeping(pid):
    """Returns whether every thread is sleeping. A signal makes one runnable until it is handled."""
    try:
        stats = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat")]
    except OSError:
        return False
    return all(stat.rpartition(") ")[2][0] == "S" for stat in stats)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
