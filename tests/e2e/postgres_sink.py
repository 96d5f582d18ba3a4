"""A PostgreSQL schema that a test downloads to."""

import contextlib
import json
import uuid

import psycopg
from databases import PASSWORD
from harness import wait_until


class Sink:
    """Downloads to a schema of its own, which is the search path of `database`."""

    def __init__(self, tunnel, database):
        self.tunnel = tunnel
        self.database = database
        self.schema = f"s{uuid.uuid4().hex}"
        self.url = database.get_url()

    def build_arguments(self, *options, source="t", table="t", url=None):
        return ["download", source, url or self.url, "--table", f"{self.schema}.{table}", *options]

    def download(self, *options, **names):
        return self.tunnel.run_json(*self.build_arguments(*options, **names))

    def assert_fails(self, *options, expected_message, exit_code=1, **names):
        arguments = self.build_arguments(*options, **names)
        self.tunnel.assert_fails(*arguments, expected_message=expected_message, exit_code=exit_code)
        assert PASSWORD not in self.tunnel.stderr

    def upload_rows(self, columns, rows, table="t"):
        self.tunnel("sql", f"CREATE TABLE {table} ({columns})")
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        self.tunnel("upload", "-", table, "--format", "jsonl", stdin=lines)

    def upload_numbers(self, numbers):
        self.tunnel("upload", self.tunnel.write_numbers("n.csv", numbers), "t", "--create")

    def read_numbers(self, table="t"):
        return [n for (n,) in self.database(f"SELECT n FROM {table} ORDER BY n")]

    def connect(self):
        return psycopg.connect(self.url, options=f"-c search_path={self.schema}")

    def wait_for_blocked(self, connection):
        """Returns the ids of the backends that wait for a lock of `connection`."""
        sql = "SELECT pid FROM pg_stat_activity WHERE {} = ANY(pg_blocking_pids(pid))"
        sql = sql.format(connection.info.backend_pid)
        return [pid for (pid,) in wait_until(lambda: self.database(sql))]


@contextlib.contextmanager
def open_sink(tunnel, database):
    sink = Sink(tunnel, database)
    database(f"CREATE SCHEMA {sink.schema}", f"SET search_path = {sink.schema}")
    yield sink
    database("RESET search_path")
