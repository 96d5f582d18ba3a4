"""The Python package's `tunnel` command behaves like the executable."""

import os
import signal
import sys
import tomllib

import pytest
from harness import ROOT, wait_until
from python_package import PACKAGE_DIRECTORY


@pytest.fixture
def commands(tunnel):
    """The executable, and the console script as an installer writes it."""
    project = tomllib.loads((ROOT / "client/python/pyproject.toml").read_text())["project"]
    module, function = project["scripts"]["tunnel"].split(":")
    code = f"import sys\nfrom {module} import {function}\nsys.exit({function}())\n"
    script = tunnel.write_file("bin/script.py", code)
    launcher = tunnel.write_file(
        "bin/launcher", f'#!/bin/sh\nexec "{sys.executable}" "{script}" "$@"\n'
    )
    launcher.chmod(0o755)
    tunnel("upload", "-", "t", "--create", stdin="s\ntext\n")
    return [tunnel, tunnel.with_env(PYTHONPATH=str(PACKAGE_DIRECTORY)).with_binary(launcher)]


def run_in_shell(command, script):
    """Returns the output, standard error and exit code of `script`, in which `$0` is `command`."""
    process = command.with_binary("bash").start("-c", script, command.binary)
    return (*process.communicate(timeout=120), process.returncode)


def test_streams_and_exit_codes_are_equal(commands):
    for script, expected_code in [
        ('"$0" --help', 0),
        ('"$0" --unknown', 2),
        ('"$0" describe missing --json', 1),
        ('"$0" download t -', 0),
        ('"$0" download t - <&- >&- 2>&-', 0),
        (r"""name=$'\xff.csv'; "$0" download t "$name" --quiet && cat "$name" """, 0),
        ('ulimit -c 0 -f 0; exec "$0" download t out.csv', -signal.SIGXFSZ),
    ]:
        expected, actual = (run_in_shell(command, script) for command in commands)
        assert actual == expected and actual[2] == expected_code, script


def test_closed_pipe_exits_with_141(commands):
    reader, writer = os.pipe()
    os.close(reader)
    for command in commands:
        assert command.start("download", "t", "-", stdout=writer).wait(timeout=120) == 141
    os.close(writer)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_interrupts_an_upload(commands, signal_number):
    command = commands[1]
    upload = command.start("upload", "--exec", "touch started; sleep 600", "t")
    wait_until((command.directory / "started").exists)
    upload.send_signal(signal_number)
    _, stderr = upload.communicate(timeout=60)
    assert upload.returncode == 130 and b"Traceback" not in stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps the original environment")
def test_exec_inherits_the_original_locale(commands):
    for locale in [None, "C"]:
        command = commands[1].with_env(LC_CTYPE=locale)
        command("upload", "--exec", "echo ${LC_CTYPE-None}", "t", "--overwrite")
        assert command.download_column("t") == [str(locale)]
