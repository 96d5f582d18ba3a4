"""The `tunnel` command. It undoes the interpreter's changes to the process, and runs the Rust code."""

import contextlib
import os
import signal
import sys
from pathlib import Path

from ._native import run_command

_STDERR_DESCRIPTOR = 2


def _restore_signals() -> None:
    # Python leaves an ignored SIGINT alone. It ignores SIGPIPE, as a Rust executable does.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)


def _open_closed_streams() -> None:
    """Like a Rust executable, keeps a data file from getting the descriptor of a standard stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR_DESCRIPTOR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _restore_locale() -> None:
    """In the C locale Python sets LC_CTYPE, which would change the output of `--exec` commands."""
    # Only Linux keeps the original environment.
    with contextlib.suppress(OSError):
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
        os.environ.pop("LC_CTYPE", None)
        for name, _, value in (entry.partition(b"=") for entry in entries):
            if name == b"LC_CTYPE":
                os.environb[name] = value


def main() -> None:
    """Runs the command in `sys.argv`, and exits the process."""
    _restore_signals()
    _open_closed_streams()
    _restore_locale()
    run_command(sys.argv[1:])


if __name__ == "__main__":
    main()
