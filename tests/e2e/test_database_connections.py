"""A database that does not respond fails a command, instead of blocking it forever."""

import socket

import pytest


@pytest.fixture
def silent_address():
    """The kernel accepts connections to this address, and nothing reads them."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"app@127.0.0.1:{listener.getsockname()[1]}/d"


@pytest.mark.parametrize("scheme", ["postgres", "mysql"])
def test_upload_from_a_silent_server_times_out(tunnel, silent_address, scheme):
    url = f"{scheme}://{silent_address}?connect_timeout=1"
    arguments = ["upload", url, "t", "--table", "t", "--create"]
    client = tunnel.with_env(PGCONNECT_TIMEOUT="0")
    client.assert_fails(*arguments, expected_message="timed out", exit_code=4)


def test_download_uses_the_timeout_of_libpq(tunnel, silent_address):
    tunnel("upload", "-", "t", "--create", stdin="n\n1\n")
    arguments = ["download", "t", f"postgres://{silent_address}", "--table", "t"]
    for value, expected_message, exit_code in [("1", "timed out", 4), ("1s", "PGCONNECT", 2)]:
        client = tunnel.with_env(PGCONNECT_TIMEOUT=value)
        client.assert_fails(*arguments, expected_message=expected_message, exit_code=exit_code)
