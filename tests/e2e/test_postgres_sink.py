"""`download` writes to the right PostgreSQL table and columns, in one transaction."""

import contextlib
import json
import signal
import socket

import pytest
from databases import PASSWORD
from harness import wait_for_success, wait_until
from postgres_sink import open_sink
from proxies import TcpProxy

pytestmark = pytest.mark.parametrize("database", ["postgres"], indirect=True)


@pytest.fixture
def sink(tunnel, database):
    with open_sink(tunnel, database) as sink:
        yield sink


class CommitProxy(TcpProxy):
    """Closes the connection that sends COMMIT, before the server gets it or before it responds."""

    def __init__(self, port, delivers_commit, on_disconnect=lambda: None):
        self.delivers_commit = delivers_commit
        self.on_disconnect = on_disconnect
        self.committing_socket = None
        super().__init__(f"postgres://127.0.0.1:{port}")

    def forward_bytes(self, source, sink, direction):
        previous_data = b""
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if direction == "up" and b"COMMIT\0" in previous_data[-6:] + data:
                    self.committing_socket = sink
                previous_data = data
                if self.committing_socket is (source if self.delivers_commit else sink):
                    self.disconnect_count += 1
                    self.on_disconnect()
                    break
                sink.sendall(data)
        for connection in (source, sink):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def get_proxy_url(proxy, login=f"app:{PASSWORD}"):
    return proxy.url.replace("http://", f"postgres://{login}@") + "/d"


def test_columns_are_matched_by_name(sink):
    sink.upload_rows("id INT, Order_Date DATE, twice INT, extra BOOLEAN", [{"id": 7, "twice": 0}])
    sink.assert_fails(expected_message="--create")
    sink.database(
        """CREATE TABLE t (note text DEFAULT 'x', "order date" date, """
        "twice int GENERATED ALWAYS AS (id * 2) STORED, id int GENERATED ALWAYS AS IDENTITY)"
    )
    sink.assert_fails(expected_message=['"extra"', "--columns"], exit_code=2)
    sink.database("ALTER TABLE t ADD extra date")
    sink.assert_fails(expected_message="BOOLEAN cannot fill", exit_code=2)
    sink.tunnel(*sink.build_arguments("--columns", "id,Order_Date,twice"))
    assert "generates" in sink.tunnel.stderr
    assert sink.database("TABLE t") == [("x", None, 14, 7, None)]


def test_options_select_the_rows(sink):
    sink.upload_numbers(range(40_000))
    result = sink.download("--create", "--where", "n >= 3")
    assert sink.read_numbers() == list(range(3, 40_000))
    sink.upload_numbers([-1, -2])
    position = f"{result['version']}@{result['table_id']}"
    assert sink.download("--create", "--since-version", position)["rows"] == 2
    assert sink.read_numbers()[:3] == [-2, -1, 3]
    assert sink.download("--overwrite", "--where", "n < -2")["rows"] == 0
    assert sink.read_numbers() == []


def test_partition_and_change_columns_are_written(sink):
    rows = [{"n": 1, "city": "Lyon"}, {"n": 2, "city": None}]
    sink.tunnel("sql", "CREATE TABLE t (n INT) PARTITIONED BY (city STRING)")
    sink.tunnel("upload", "-", "t", "--format", "jsonl", stdin="\n".join(map(json.dumps, rows)))
    sink.download("--create", "--since-version", 0, "--changes")
    assert sink.database("TABLE t ORDER BY n") == [(1, "Lyon", "insert", 1), (2, None, "insert", 1)]
    sink.download("--create", source="t/city=Lyon", table="lyon")
    assert sink.database("TABLE lyon") == [(1,)]
    sink.database("CREATE TABLE cities (city text, n int)")
    for options in [[], ["--columns", "n"]]:
        sink.download(*options, source="t/city=Lyon", table="cities")
    assert sink.database("TABLE cities ORDER BY city") == [("Lyon", 1), (None, 1)]


def test_table_name_never_means_another_table(sink):
    sink.upload_numbers([1])
    long_name = "a" * 63
    sink.database('CREATE TABLE "Orders" (n int)', f"CREATE TABLE {long_name} AS SELECT 9 AS n")
    sink.download("--create", table="Orders")
    assert sink.read_numbers('"Orders"') == [1]
    options = ["--create", "--overwrite"]
    sink.assert_fails(*options, table=f"{long_name}_2", expected_message="63", exit_code=2)
    assert sink.read_numbers(long_name) == [9]


def test_overwrite_is_atomic_for_readers_and_keeps_the_table(sink):
    sink.upload_numbers([1, 2, 3])
    sink.database(
        "CREATE TABLE parent (n int PRIMARY KEY); INSERT INTO parent VALUES (1), (2), (3), (9)",
        "CREATE TABLE t (n int UNIQUE REFERENCES parent); INSERT INTO t VALUES (1), (9)",
        "CREATE VIEW v AS TABLE t; GRANT SELECT ON t TO PUBLIC",
    )
    describe = "SELECT oid, relacl::text, relhasindex FROM pg_class WHERE oid = 't'::regclass"
    description = sink.database(describe)
    with sink.connect() as old_reader, sink.connect() as blocker:
        old_reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        # The download then waits in the check of its foreign key, with all rows written.
        blocker.execute("SELECT FROM parent WHERE n = 3 FOR UPDATE")
        processes = [sink.tunnel.start(*sink.build_arguments("--overwrite")) for _ in range(2)]
        sink.wait_for_blocked(blocker)
        assert sink.read_numbers("v") == [1, 9]
        blocker.rollback()
        wait_for_success(processes)
        assert old_reader.execute("SELECT n FROM t ORDER BY n").fetchall() == [(1,), (9,)]
    assert sink.read_numbers("v") == [1, 2, 3]
    assert sink.database(describe) == description


def test_overwrite_never_changes_another_table(sink):
    sink.upload_numbers([1, 2])
    database = sink.database
    database(
        "CREATE TABLE t (n int PRIMARY KEY) PARTITION BY RANGE (n)",
        "CREATE TABLE part PARTITION OF t DEFAULT; INSERT INTO t VALUES (1), (9)",
        "CREATE TABLE child (n int CONSTRAINT k REFERENCES part ON DELETE CASCADE)",
        "INSERT INTO child VALUES (1)",
    )
    sink.assert_fails("--overwrite", expected_message=["child", "foreign key"], exit_code=2)
    database("ALTER TABLE child DROP CONSTRAINT k, ADD FOREIGN KEY (n) REFERENCES t DEFERRABLE")
    sink.assert_fails("--overwrite", "--where", "n = 2", expected_message="foreign key")
    assert sink.read_numbers() == [1, 9]
    sink.download("--overwrite")
    assert sink.read_numbers() == [1, 2]
    assert sink.read_numbers("child") == [1]

    database("CREATE TABLE base (n int); CREATE TABLE derived () INHERITS (base)")
    sink.assert_fails("--overwrite", table="base", expected_message="derived", exit_code=2)


def test_trigger_that_skips_rows_fails_the_download(sink):
    sink.upload_numbers([1])
    sink.database(
        "CREATE TABLE t AS SELECT 9 AS n",
        "CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'",
        "CREATE TRIGGER skip BEFORE INSERT OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION skip()",
    )
    sink.assert_fails(expected_message="stored 0 of 1 rows")
    sink.assert_fails("--overwrite", expected_message="could not delete", exit_code=2)


def create_writer_role(sink):
    """Returns the login of a role that may only insert into `t`."""
    role = sink.schema
    sink.database(
        f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'",
        f"GRANT USAGE ON SCHEMA {sink.schema} TO {role}; GRANT INSERT ON t TO {role}",
    )
    return f"{role}:{PASSWORD}"


def test_row_security_applies(sink):
    sink.upload_numbers([1, 2])
    sink.database("CREATE TABLE t (n int); ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    sink.database("CREATE POLICY p ON t USING (n = 1)")
    url = f"postgres://{create_writer_role(sink)}@127.0.0.1:{sink.database.port}/d"
    sink.assert_fails(url=url, expected_message="row-level security")
    sink.download("--where", "n = 1", url=url)
    sink.database(f"GRANT ALL ON t TO {sink.schema}")
    sink.assert_fails("--overwrite", url=url, expected_message="hides")
    assert sink.read_numbers() == [1]


def test_pooled_session_is_left_unchanged(sink, pgbouncer):
    sink.upload_rows("n INT, wait STRING", [{"n": 1, "wait": "1 day"}])
    sink.database("CREATE TABLE staged (n int PRIMARY KEY, wait interval)")
    describe_session = (
        "SELECT pg_backend_pid(), current_setting('extra_float_digits'), "
        "(SELECT count(*) FROM pg_prepared_statements), "
        "(SELECT count(*) FROM pg_class WHERE relnamespace = pg_my_temp_schema())"
    )
    expected_session = pgbouncer(describe_session)
    url = pgbouncer.get_url()
    for table in ["t", "t", "staged"]:
        sink.download("--create", table=table, url=url)
    assert pgbouncer(describe_session) == expected_session
    sink.assert_fails(table="staged", url=url, expected_message=["duplicate key", "(n)=(1)"])
    sink.download("--overwrite", table="staged", url=url)
    assert sink.read_numbers() == [1, 1]
    assert sink.read_numbers("staged") == [1]


@pytest.mark.parametrize("failure", ["terminate", "interrupt", "kill"])
def test_stopped_download_commits_nothing(sink, failure):
    sink.upload_numbers([1, 2])
    sink.database("CREATE TABLE parent (n int PRIMARY KEY); INSERT INTO parent VALUES (1), (2)")
    sink.database("CREATE TABLE t (n int REFERENCES parent); INSERT INTO t VALUES (1)")
    with sink.connect() as blocker:
        blocker.execute("SELECT FROM parent WHERE n = 2 FOR UPDATE")
        process = sink.tunnel.start(*sink.build_arguments("--overwrite"))
        [backend_pid] = sink.wait_for_blocked(blocker)
        if failure == "terminate":
            sink.database(f"SELECT pg_terminate_backend({backend_pid})")
        else:
            process.send_signal(signal.SIGINT if failure == "interrupt" else signal.SIGKILL)
        process.communicate(timeout=60)
        # The backend ends, and stops blocking writers, although its statement is still waiting.
        select_backend = f"SELECT 1 FROM pg_stat_activity WHERE pid = {backend_pid}"
        wait_until(lambda: not sink.database(select_backend))
    assert process.returncode == {"terminate": 4, "interrupt": 130, "kill": -9}[failure]
    assert sink.read_numbers() == [1]


def test_connection_lost_during_copy_creates_nothing(sink):
    sink.upload_numbers(range(40_000))
    proxy = TcpProxy(f"postgres://127.0.0.1:{sink.database.port}", disconnect_after_bytes=200_000)
    url = get_proxy_url(proxy)
    sink.assert_fails("--create", url=url, expected_message="nothing was written", exit_code=4)
    assert sink.database("SELECT to_regclass('t')") == [(None,)]


def test_outcome_of_a_lost_commit_is_requested(sink):
    sink.upload_numbers([1])
    sink.database("CREATE TABLE t (n int)")
    port = sink.database.port
    proxy = CommitProxy(port, delivers_commit=False)
    sink.assert_fails(url=get_proxy_url(proxy), expected_message="nothing was written", exit_code=4)
    assert sink.read_numbers() == []

    proxy = CommitProxy(port, delivers_commit=True)
    assert sink.download(url=get_proxy_url(proxy))["rows"] == 1
    assert proxy.disconnect_count == 1
    assert sink.read_numbers() == [1]

    login = create_writer_role(sink)
    proxy = CommitProxy(port, True, lambda: sink.database(f"ALTER ROLE {sink.schema} NOLOGIN"))
    url = get_proxy_url(proxy, login)
    sink.assert_fails(url=url, expected_message="outcome is unknown", exit_code=5)


def test_options_must_suit_the_destination(sink):
    sink.upload_numbers([1])
    for arguments, expected_message in [
        ([sink.url], "--table"),
        (["out.csv", "--table", "t"], "--table"),
        (["out.csv", "--create"], "--create"),
        ([sink.url, "--table", "t", "--time-zone", "UTC"], "--time-zone"),
    ]:
        sink.tunnel.assert_fails(
            "download", "t", *arguments, expected_message=expected_message, exit_code=2
        )
    client = sink.tunnel.with_env(TUNNEL_DB_PASSWORD=PASSWORD)
    client(*sink.build_arguments("--create", url=sink.database.get_url(password=None)))
    assert sink.read_numbers() == [1]
