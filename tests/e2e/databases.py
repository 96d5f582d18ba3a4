"""PostgreSQL and MySQL on loopback, each with a database `d` and an account that may write."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pymysql
import trustme
from servers import find_free_port, run_server

PASSWORD = "s3cret-Zq7"
# Neither server runs as root.
SERVER_ACCOUNT = {"user": "nobody"} if os.geteuid() == 0 else {}


class Database:
    def __init__(self, kind, port, directory, connection):
        self.kind = kind
        self.port = port
        self.connection = connection
        self.directory = directory
        self.ca_cert = directory / "ca.pem"

    def get_url(self, password=PASSWORD):
        login = f"app:{password}" if password else "app"
        return f"{self.kind}://{login}@127.0.0.1:{self.port}/d"

    def __call__(self, *statements):
        """Executes the statements, and returns the rows of the last one."""
        with self.connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []

    def build_series_sql(self, count):
        """Returns a table expression of `count` rows whose column `n` counts from 0."""
        if self.kind == "postgres":
            return f"generate_series(0, {count - 1}) AS s(n)"
        digits = " UNION ALL ".join(f"SELECT {digit} AS n" for digit in range(10))
        positions = range(len(str(count - 1)))
        total = " + ".join(f"d{position}.n * {10**position}" for position in positions)
        tables = ", ".join(f"({digits}) d{position}" for position in positions)
        return f"(SELECT {total} AS n FROM {tables} WHERE {total} < {count}) s"


@contextlib.contextmanager
def create_server_directory():
    """Yields a directory that the server's account owns, with a certificate for 127.0.0.1."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        certificate_authority = trustme.CA()
        certificate = certificate_authority.issue_cert("127.0.0.1")
        certificate_authority.cert_pem.write_to_path(directory / "ca.pem")
        certificate.cert_chain_pems[0].write_to_path(directory / "server.pem")
        certificate.private_key_pem.write_to_path(directory / "server.key")
        (directory / "server.key").chmod(0o600)
        (directory / "password").write_text(PASSWORD)
        if SERVER_ACCOUNT:
            for path in [directory, *directory.iterdir()]:
                shutil.chown(path, **SERVER_ACCOUNT)
        yield directory, {"cwd": directory, "env": {"PATH": os.environ["PATH"]}, **SERVER_ACCOUNT}


def can_connect(connect):
    try:
        connect().close()
    except (psycopg.OperationalError, pymysql.OperationalError):
        return False
    return True


def run_setup_command(command, options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr


@contextlib.contextmanager
def start_postgres():
    port = find_free_port()

    def connect(name="postgres"):
        login = {"user": "app", "password": PASSWORD, "sslmode": "disable"}
        return psycopg.connect(host="127.0.0.1", port=port, dbname=name, autocommit=True, **login)

    with create_server_directory() as (directory, options):
        initdb = "initdb data -U app --pwfile password -A scram-sha-256 -E UTF8 --no-sync"
        run_setup_command(initdb.split(), options)
        command = ["postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        command += ["--ssl=on", f"--ssl-cert-file={directory}/server.pem"]
        command += [f"--ssl-key-file={directory}/server.key"]
        with run_server(
            command, lambda: can_connect(connect), stop_signal=signal.SIGQUIT, **options
        ):
            with connect() as admin_connection:
                admin_connection.execute("CREATE DATABASE d")
            with connect("d") as connection:
                yield Database("postgres", port, directory, connection)


@contextlib.contextmanager
def start_pgbouncer(postgres):
    """Yields a pooler in transaction mode, all of whose clients share one session of `postgres`."""
    port = find_free_port()

    def connect():
        login = {"user": "app", "password": PASSWORD, "sslmode": "disable"}
        options = {"autocommit": True, "prepare_threshold": None, "application_name": "app"}
        return psycopg.connect(host="127.0.0.1", port=port, dbname="d", **login, **options)

    settings = {
        "listen_addr": "127.0.0.1",
        "listen_port": port,
        "unix_socket_dir": "",
        "auth_type": "scram-sha-256",
        "auth_file": "users.txt",
        "pool_mode": "transaction",
        "default_pool_size": 1,
    }
    lines = ["[databases]", f"d = host=127.0.0.1 port={postgres.port}", "[pgbouncer]"]
    lines += [f"{name} = {value}" for name, value in (settings | SERVER_ACCOUNT).items()]
    with create_server_directory() as (directory, _):
        (directory / "users.txt").write_text(f'"app" "{PASSWORD}"\n')
        (directory / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        command = ["pgbouncer", "pgbouncer.ini"]
        with run_server(command, lambda: can_connect(connect), cwd=directory), connect() as client:
            yield Database("postgres", port, directory, client)


@contextlib.contextmanager
def start_mysql(generates_certificate=False):
    """With `generates_certificate`, the server has its default certificate, which names no host."""
    port = find_free_port()

    def connect():
        return pymysql.connect(unix_socket=f"{directory}/socket", user="root", autocommit=True)

    with create_server_directory() as (directory, options):
        mysqld = ["mysqld", "--no-defaults", f"--datadir={directory}/data", "--skip-log-bin"]
        mysqld += ["--performance-schema=OFF", "--innodb-flush-log-at-trx-commit=0"]
        if not generates_certificate:
            mysqld += [f"--ssl-cert={directory}/server.pem", f"--ssl-key={directory}/server.key"]
        run_setup_command([*mysqld, "--initialize-insecure"], options)
        mysqld += ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={directory}/socket"]
        mysqld += ["--mysqlx=OFF", f"--secure-file-priv={directory}"]
        with run_server(mysqld, lambda: can_connect(connect), **options), connect() as connection:
            ca_directory = directory / "data" if generates_certificate else directory
            database = Database("mysql", port, ca_directory, connection)
            database("CREATE DATABASE d", "USE d")
            database(f"CREATE USER app IDENTIFIED BY '{PASSWORD}'", "GRANT ALL ON d.* TO app")
            yield database


SERVERS = {"postgres": ("initdb", start_postgres), "mysql": ("mysqld", start_mysql)}
