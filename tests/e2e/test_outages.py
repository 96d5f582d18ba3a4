"""A store that is unavailable or full."""

import errno
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import skip_unavailable_suite
from harness import CommandLine, wait_for_success, wait_until
from proxies import S3Proxy, build_s3_error

VACUUM = ["vacuum", "--retain", "0s", "--yes"]
CLIENT_COUNT = 6
# One second of retries has at most 8 attempts, and a commit sends two requests at a time.
MAX_FAILED_REQUEST_COUNT = CLIENT_COUNT * 20


def is_table_request(request):
    """Excludes the listing of tokens, whose failure would end a call before it loads the table."""
    return "tokens" not in request.path


class Outage:
    """A server with table t, whose S3 requests fail if `is_affected` accepts them."""

    def __init__(self, s3_cli):
        self.is_affected = lambda request: False
        self.failed_paths = []
        proxy = S3Proxy(s3_cli.env["AWS_ENDPOINT_URL"], self.intercept)
        self.client = s3_cli.with_env(AWS_ENDPOINT_URL=proxy.url).start_server()
        self.client("upload", self.client.write_numbers("a.csv", [0]), "t", "--create")
        # Caches the table's location and snapshot.
        self.client("describe", "t")

    def intercept(self, request):
        if not self.is_affected(request):
            return None
        if "_delta_log" in request.path:
            self.failed_paths.append(request.path)
        return build_s3_error(503, "ServiceUnavailable")

    def assert_all_fail(self, commands):
        client = self.client.with_env(TUNNEL_RETRY_FOR="1s")
        processes = [client.start(*command) for command in commands]
        wait_until(lambda: all(process.poll() is not None for process in processes))
        assert all(process.returncode != 0 for process in processes)
        assert 0 < len(self.failed_paths) <= MAX_FAILED_REQUEST_COUNT

    def end(self):
        self.is_affected = lambda request: False


@pytest.fixture
def outage(s3_cli):
    return Outage(s3_cli)


def test_reads_of_one_table_do_not_fail_one_after_another(outage):
    outage.is_affected = is_table_request
    outage.assert_all_fail([["describe", "t"]] * CLIENT_COUNT)
    outage.end()
    assert outage.client.download_column("t") == [0]


def test_commits_to_one_table_do_not_fail_one_after_another(outage):
    client = outage.client
    sessions = [client.create_session("t") for _ in range(CLIENT_COUNT)]
    for number, session in enumerate(sessions, 1):
        path = client.write_numbers("a.csv", [number])
        client("upload", path, "t", "--session", session, "--block-id", 0)
    commands = [["session", "commit", session, "--blocks", "0"] for session in sessions]
    outage.is_affected = lambda request: request.command == "PUT" and "_delta_log" in request.path
    outage.assert_all_fail(commands)
    assert client.download_column("t") == [0]
    outage.end()
    wait_for_success([client.start(*command) for command in commands])
    assert sorted(client.download_column("t")) == list(range(CLIENT_COUNT + 1))


def test_call_does_not_wait_for_the_longer_retries_of_another(outage):
    outage.is_affected = is_table_request
    retrying_process = outage.client.with_env(TUNNEL_RETRY_FOR="10m").start("describe", "t")
    wait_until(lambda: outage.failed_paths)
    client = outage.client.with_env(TUNNEL_RETRY_FOR="0s")
    assert client.try_run("describe", "t") != 0 and "503" in client.stderr
    # The other call's 30 seconds of retries have at least 20 attempts.
    assert len(outage.failed_paths) < 20
    outage.end()
    wait_for_success([retrying_process])


class SmallDisk:
    """A server whose store is a tmpfs of 8 MiB, in its own mount namespace."""

    def __init__(self, tunnel):
        store = tunnel.directory / "small-store"
        store.mkdir()
        script = 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"'
        prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(store)]
        if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode != 0:
            skip_unavailable_suite("the suite of full disks, which needs user namespaces,")
        settings = {"TUNNEL_STORE": str(store)}
        server = CommandLine(tunnel.directory, settings, tunnel.processes, prefix).start_server()
        self.client = tunnel.with_env(TUNNEL_ENDPOINT=server.url)
        self.root = Path(f"/proc/{server.server.pid}/root{store}")

    def fill(self):
        with (self.root / "filler").open("ab", buffering=0) as filler:
            with pytest.raises(OSError) as failure:
                while True:
                    filler.write(bytes(4096))
        assert failure.value.errno == errno.ENOSPC

    def count_data_files(self):
        return len(list(self.root.glob("default/*/*.parquet")))

    def count_reserve_files(self):
        return len(list(self.root.glob("_tunnel/reserve/*")))

    def create_table(self, table, *versions):
        self.client("sql", f"CREATE TABLE {table} (n BIGINT)")
        for numbers in versions:
            self.client("upload", self.client.write_numbers("a.csv", numbers), table, "--overwrite")


@pytest.fixture
def small_disk(tunnel):
    return SmallDisk(tunnel)


def generate_incompressible_numbers():
    return [n * n * 0x9E3779B97F4A7C15 % (1 << 62) for n in range(100_000)]


def test_vacuum_frees_a_full_disk(small_disk):
    client = small_disk.client
    small_disk.create_table("a", [1])
    small_disk.create_table("t", generate_incompressible_numbers(), [2])
    reserve_file_count = small_disk.count_reserve_files()
    small_disk.fill()
    client.assert_fails("upload", client.write_numbers("a.csv", [3]), "t", expected_message="space")
    assert small_disk.count_reserve_files() == reserve_file_count

    assert client.run_json(*VACUUM)["files"] == 1
    assert small_disk.count_reserve_files() == reserve_file_count
    client.assert_fails("download", "t", "-", "--version", 1, expected_message="vacuum")
    client("upload", "a.csv", "t")
    assert client.download_column("t") == [2, 3]
    client("check", "--read-data")


def test_table_is_dropped_and_vacuumed_on_a_full_disk(small_disk):
    client = small_disk.client
    small_disk.create_table("t", generate_incompressible_numbers())
    small_disk.fill()
    client("sql", "DROP TABLE t")
    small_disk.fill()
    assert client.run_json(*VACUUM)["files"] == 1 and small_disk.count_data_files() == 0
    small_disk.create_table("t", [1])


def test_vacuum_of_a_full_disk_keeps_a_leased_version(small_disk):
    client = small_disk.client
    small_disk.create_table("t", [1], [2], [3])
    session = client.create_session("t", "--download", "--version", 1)
    small_disk.fill()
    assert client.run_json(*VACUUM)["files"] == 1
    assert client.download_column("t", "--session", session) == [1]


def test_vacuum_of_a_full_disk_handles_more_tables_than_the_reserve_fits(small_disk):
    # Each watermark takes one page, and the last file of the reserve has 16.
    table_count = 20
    for index in range(table_count):
        small_disk.create_table(f"t{index}", [1], [2])
    for path in sorted(small_disk.root.glob("_tunnel/reserve/*"))[1:]:
        path.unlink()
    small_disk.fill()
    assert small_disk.client.run_json(*VACUUM)["files"] == table_count


@pytest.mark.parametrize("command", [VACUUM, ["sql", "DROP TABLE t"]], ids=["vacuum", "drop"])
def test_nothing_is_deleted_if_the_reserve_frees_no_space(fault_injector, command):
    scenario = fault_injector.prepare("vacuum")
    initial_files = fault_injector.list_files()
    assert fault_injector.traced.with_env(FAULT="full", FAULT_STEP="1").try_run(*command) != 0
    deleted_files = initial_files - fault_injector.list_files()
    assert {path.parent.name for path in deleted_files} == {"reserve"}
    assert fault_injector.read_rows() == scenario.before
