"""`--exec` commits a command's output only if it succeeds, and leaves no process or password."""

import os
import signal

import pyarrow as pa
import pytest
from harness import wait_until

# More than a small upload's 1 MiB, so that a session has rows when the command fails.
MANY_ROWS = "seq 300000"
SECRET = "hunter2-Zq7"


@pytest.fixture
def table(tunnel):
    tunnel("upload", "-", "t", "--create", stdin="n\n0\n")


def start_command_with_child(tunnel, setup="true", then="wait"):
    """Starts an upload whose command has a child that never exits on its own.

    Every process of the command inherits the upload's standard error, so `communicate` returns
    only once all of them have exited.
    """
    command = f"{setup}; sleep 600 > /dev/null & touch started; {then}"
    upload = tunnel.start("upload", "--exec", command, "t")
    wait_until((tunnel.directory / "started").exists)
    return upload


def read_history(tunnel):
    [directory] = tunnel.directory.rglob("history")
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_output_is_read_like_standard_input(tunnel):
    result = tunnel.run_json(
        "upload", "--exec", f"echo n; {MANY_ROWS} | gzip | zcat", "t", "--create"
    )
    assert result["rows"] == 300000 and tunnel.get_column_types("t") == {"n": "BIGINT"}
    tunnel("upload", "t", "--exec", "echo warning >&2; gzip", "--overwrite", stdin="n\n7\n")
    assert "warning" in tunnel.stderr and tunnel.download_column("t") == [7]
    options = ["--format", "jsonl", "--key", "n"]
    result = tunnel.run_json("upsert", "--exec", """printf '{"n":%s}\\n' 7 8""", "t", *options)
    assert (result["inserted"], result["updated"]) == (1, 1)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("echo 1; exit 3", "exited with code 3"),
        (f"{MANY_ROWS}; exit 3", "exited with code 3"),
        ("exit 3", "exited with code 3"),
        ("printf '1\\n\"2'; exit 3", "exited with code 3"),
        ("echo 1; exec >&-; sleep 0.1; exit 3", "exited with code 3"),
        ("echo 1; sleep 600 & exit 3", "exited with code 3"),
        ("echo 1; sh -c 'exit 3' & wait $!; echo 2", "exited with code 3"),
        ("cat <(echo 1; ls missing || false)", "failed in a subshell"),
        ("(echo 1; exit 3) | cat", "exited with code 3"),
        ("for code in 0 3 0; do echo 1; (exit $code); done", "exited with code 3"),
        ("cat <(echo 1; sh -c 'exit 3')", "failed in a subshell"),
        ("for name in a $(ls missing); do echo 1; done", "failed in a subshell"),
        ("echo 1; kill -KILL $$", "killed by signal 9"),
        ("yes 1 | head -n 2", "SIGPIPE"),
        ("no-such-program", "no-such-program: command not found"),
    ],
)
def test_failing_command_commits_nothing(tunnel, table, command, expected_message):
    for options in [[], ["--overwrite", "--allow-empty", "--discard-bad-records"]]:
        arguments = ["upload", "--exec", command, "t", *options]
        tunnel.assert_fails(*arguments, expected_message=expected_message)
    assert tunnel.download_column("t") == [0]


def test_failure_that_the_command_allows_is_ignored(tunnel, table):
    command = "cat <(false || true); x=$(false) || echo 1; set +e; echo 2$(false)"
    tunnel("upload", "--exec", command, "t")
    assert tunnel.download_column("t") == [0, 1, 2]


def test_idioms_that_discard_a_status_succeed(tunnel, table):
    command = (
        "[ -f header ] && cat header; cat <([ -f header ] && cat header); "
        "sleep 600 & echo 1; kill -KILL $!; wait"
    )
    tunnel("upload", "--exec", command, "t")
    assert tunnel.download_column("t") == [0, 1]


def test_failure_after_complete_binary_output_creates_no_table(tunnel):
    rows = pa.table({"n": range(200_000)})
    with pa.ipc.new_stream(tunnel.directory / "rows.arrows", rows.schema) as writer:
        writer.write_table(rows)
    for command in ["cat rows.arrows", "gzip -1 < rows.arrows"]:
        arguments = ["upload", "t", "--create", "--format", "arrows", "--exec"]
        tunnel.assert_fails(*arguments, f"{command}; exit 3", expected_message="code 3")
    tunnel.assert_fails("describe", "t", expected_message="no table")
    assert tunnel.run_json(*arguments, "cat rows.arrows")["rows"] == 200_000


def test_empty_output_overwrites_only_if_allowed(tunnel, table):
    assert tunnel.run_json("upload", "--exec", "true", "t")["rows"] == 0
    assert tunnel.try_run("upload", "--exec", "true", "t", "--overwrite") != 0
    assert "--allow-empty" in tunnel.stderr and tunnel.download_column("t") == [0]


def test_invalid_arguments_run_nothing(tunnel, table):
    for arguments, expected_message in [
        (["--exec", " ", "t"], "--exec is empty"),
        (["--exec", "touch ran", "a.csv", "t"], "cannot be combined with a path"),
        (["--exec", "touch ran", "t", "--table", "a"], "--table and --query require"),
        (["--exec", "touch ran", "t", "--new-files"], "--new-files applies only to files"),
        (["t"], "required arguments"),
    ]:
        tunnel.assert_fails("upload", *arguments, expected_message=expected_message, exit_code=2)
    assert not (tunnel.directory / "ran").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("setup", ["trap 'exit 0' TERM", "trap '' TERM"])
def test_signal_terminates_the_command_and_commits_nothing(tunnel, table, signal_number, setup):
    upload = start_command_with_child(tunnel, f"{setup}; echo 1")
    upload.send_signal(signal_number)
    upload.communicate(timeout=60)
    assert upload.returncode == (130 if signal_number == signal.SIGINT else -signal.SIGKILL)
    assert tunnel.download_column("t") == [0]


def test_end_of_the_upload_terminates_the_command(tunnel, table):
    upload = start_command_with_child(tunnel, then="echo 1; yes text")
    _, stderr = upload.communicate(timeout=60)
    assert upload.returncode == 1 and b'"text"' in stderr and b"SIGPIPE" not in stderr
    upload = start_command_with_child(tunnel, then="echo 1")
    upload.communicate(timeout=60)
    assert upload.returncode == 0 and tunnel.download_column("t") == [0, 1]


def test_history_has_no_command_and_resume_runs_none(tunnel, table):
    tunnel("upload", "--exec", f"PASSWORD={SECRET} echo 1", "t")
    tunnel.assert_fails("upload", f"--exec=echo {SECRET} >&2; false", "t")
    upload = start_command_with_child(tunnel, f"PASSWORD={SECRET}")
    upload.kill()
    upload.communicate(timeout=60)
    tunnel.assert_fails("resume", expected_message="cannot be resumed")
    tunnel.assert_fails("resume", expected_message="no job is unfinished")
    query = f"SELECT n FROM dblink('password={SECRET}', 'TABLE t') AS t(n int)"
    # The URL is rejected, so nothing is contacted.
    url = "postgres://app@127.0.0.1/d?unknown=1"
    tunnel.assert_fails("upload", url, "t", "--query", query, exit_code=2)
    history = read_history(tunnel)
    assert b"--query=..." in history
    assert b"--exec=..." in history and SECRET.encode() not in history


def test_misplaced_database_url_is_printed_and_stored_without_its_password(tunnel, table):
    url = f"postgres://app:{SECRET}@127.0.0.1:9/d"
    for arguments in [
        ["upload", "a.csv", url],
        ["upload", url, "a.csv", "t", "--table", "a"],
        ["upload", url, "t"],
        ["download", url, "t"],
        ["download", "t", url],
        ["download", "t", "a.csv", url],
    ]:
        assert tunnel.try_run(*arguments, "--json") == 2, arguments
        assert SECRET not in tunnel.stderr + os.fsdecode(tunnel.stdout), arguments
    assert SECRET.encode() not in read_history(tunnel)
