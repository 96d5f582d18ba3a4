"""Runs `tunnel stream` on a followed file, into a table of numbered rows."""

import json

import pytest
from harness import wait_until

FOLLOW = ["stream", "t", "--channel", "c", "--follow", "app.csv"]


@pytest.fixture(name="cli")
def create_table(tunnel):
    tunnel("sql", "CREATE TABLE t (n BIGINT, s STRING)")
    return tunnel


@pytest.fixture(name="log")
def get_log_path(cli):
    return cli.directory / "app.csv"


def format_rows(*bounds):
    return "".join(f"{n},row {n}\n" for n in range(*bounds))


def append_text(path, text):
    with path.open("ab") as file:
        file.write(text.encode() if isinstance(text, str) else text)


def start_following(cli, *options):
    return cli.start(*FOLLOW, "--interval", "10ms", "--json", *options)


def wait_for_rows(cli, process, row_count):
    def has_rows():
        assert process.poll() is None, process.stderr.read().decode()
        return cli.run_json("describe", "t")["rows"] >= row_count

    wait_until(has_rows)


def stop_stream(process):
    """Sends SIGTERM while standard input is still open. Returns the result and the notices."""
    process.terminate()
    assert process.wait(60) == 0, process.stderr.read().decode()
    return json.loads(process.stdout.read()), process.stderr.read().decode()


def follow_until(cli, row_count, *options):
    process = start_following(cli, *options)
    wait_for_rows(cli, process, row_count)
    return stop_stream(process)


def assert_numbers(cli, *bounds):
    assert cli.download_column("t") == list(range(*bounds))
