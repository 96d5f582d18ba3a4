"""Assembles the Python package from its sources and the native module that cargo built."""

import atexit
import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import BINARY, ROOT

NATIVE_MODULE = BINARY.with_name(
    f"libtunnel_python.{'dylib' if sys.platform == 'darwin' else 'so'}"
)
assert NATIVE_MODULE.exists(), f"there is no {NATIVE_MODULE}; run cargo build --release"

PACKAGE_DIRECTORY = Path(tempfile.mkdtemp(prefix="tunnel-package-"))
atexit.register(shutil.rmtree, PACKAGE_DIRECTORY)
shutil.copytree(
    ROOT / "client/python/tunnel",
    PACKAGE_DIRECTORY / "tunnel",
    ignore=shutil.ignore_patterns("*.so"),
)
(PACKAGE_DIRECTORY / "tunnel/_native.abi3.so").symlink_to(NATIVE_MODULE.resolve())
sys.path.insert(0, str(PACKAGE_DIRECTORY))

# The package reads these, and no test may reach the caller's own server or store.
for name in [name for name in os.environ if name.startswith("TUNNEL_") and name != "TUNNEL_BINARY"]:
    del os.environ[name]

sdk = importlib.import_module("tunnel")


def connect(tunnel, **settings):
    """Returns an SDK client of the server or store that `tunnel` uses."""
    location = (
        {"endpoint": tunnel.url}
        if hasattr(tunnel, "url")
        else {"store": tunnel.env["TUNNEL_STORE"]}
    )
    return sdk.Client(**location, **settings)


def start_script(tunnel, code, *args, **options):
    """Starts a script in the working directory and environment of `tunnel`."""
    script = tunnel.write_file(f"script_{len(tunnel.processes)}.py", code)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    env = tunnel.env | {"PYTHONPATH": str(PACKAGE_DIRECTORY)}
    command = [sys.executable, script, *map(str, args)]
    process = subprocess.Popen(
        command, env=env, cwd=tunnel.directory, text=True, **(pipes | options)
    )
    process.settings = env
    tunnel.processes.append(process)
    return process


def run_script(tunnel, code, *args):
    process = start_script(tunnel, code, *args)
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    return stdout


def extract_python_examples(page):
    """Returns each Python block of a manual page, paired with its documented output."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.S)
