"""TLS connections, and the error message of each failure."""

import datetime as dt
import os
import subprocess
import sys

import pytest
import trustme
import wire
from harness import ROOT, wait_for_success, wait_until

ADMIN_TOKEN = "admin-token-0123456789"


@pytest.fixture
def certificate_authority(tunnel):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tunnel.directory / "ca.pem")
    return authority


def issue_certificate(tunnel, certificate_authority, prefix, name="127.0.0.1", **dates):
    certificate = certificate_authority.issue_cert(name, **dates)
    certificate.private_key_pem.write_to_path(tunnel.directory / f"{prefix}.key")
    certificate.cert_chain_pems[0].write_to_path(tunnel.directory / f"{prefix}.pem")


def start_tls_server(tunnel, *args):
    client = tunnel.with_env(TUNNEL_TOKEN=ADMIN_TOKEN, TUNNEL_CA_CERT="ca.pem")
    return client.start_server("--tls-cert", "server.pem", "--tls-key", "server.key", *args)


def test_each_tls_failure_has_distinct_message(tunnel, certificate_authority):
    issue_certificate(tunnel, certificate_authority, "server")
    remote_cli = start_tls_server(tunnel)
    command = ["sql", "SHOW TABLES"]
    assert remote_cli.url.startswith("https://")
    remote_cli(*command)
    remote_cli.with_env(TUNNEL_CA_CERT=None, SSL_CERT_FILE="ca.pem")(*command)
    remote_cli.with_env(TUNNEL_CA_CERT=None).assert_fails(
        *command, expected_message=["unknown issuer", "--ca-cert"]
    )
    plain = remote_cli.url.replace("https", "http")
    remote_cli.assert_fails(
        *command, "--endpoint", plain, expected_message="plain text was sent to a TLS port"
    )
    no_tls = tunnel.start_server().url.replace("http", "https")
    remote_cli.assert_fails(*command, "--endpoint", no_tls, expected_message="does not speak TLS")
    issue_certificate(tunnel, certificate_authority, "server", "example.org")
    start_tls_server(tunnel).assert_fails(*command, expected_message="wrong name")
    issue_certificate(tunnel, certificate_authority, "server", not_after=dt.datetime(2001, 1, 1))
    start_tls_server(tunnel).assert_fails(*command, expected_message="has expired")


def test_server_can_require_client_certificates(tunnel, certificate_authority):
    for issuer, prefix in [
        (certificate_authority, "server"),
        (certificate_authority, "good"),
        (trustme.CA(), "bad"),
    ]:
        issue_certificate(tunnel, issuer, prefix)
    remote_cli = start_tls_server(tunnel, "--tls-client-ca", "ca.pem")
    command = ["sql", "SHOW TABLES"]
    remote_cli(*command, "--client-cert", "good.pem", "--client-key", "good.key")
    remote_cli.assert_fails(*command, expected_message="requires a client certificate")
    remote_cli.assert_fails(
        *command, "--client-cert", "bad.pem", "--client-key", "bad.key", expected_message="refused"
    )


def test_certificates_reload_without_interrupting_streams(tunnel, certificate_authority):
    issue_certificate(tunnel, certificate_authority, "server")
    remote_cli = start_tls_server(tunnel)
    new_authority = trustme.CA()
    remote_cli("sql", "CREATE TABLE t (n INT)")
    writer = remote_cli.start("upload", "-", "t")
    writer.stdin.write(b"1\n" * 2_000_000)
    session = wait_until(lambda: remote_cli.run_json("session", "list"))[0]["session"]
    wait_until(lambda: remote_cli.run_json("session", "show", session)["blocks"])

    issue_certificate(tunnel, new_authority, "server")
    new_authority.cert_pem.write_to_path(tunnel.directory / "next.pem")
    new_authority_cli = remote_cli.with_env(TUNNEL_CA_CERT="next.pem")
    wait_until(lambda: new_authority_cli.try_run("describe", "t") == 0)
    remote_cli.assert_fails("describe", "t", expected_message="unknown issuer")
    wait_for_success([writer])
    [block] = new_authority_cli.run_json("session", "show", session)["blocks"]
    assert (block["attempt"], block["rows"]) == (1, 2_000_000)


def test_manual_python_client_uploads_and_downloads(tunnel, certificate_authority):
    issue_certificate(tunnel, certificate_authority, "server")
    remote_cli = start_tls_server(tunnel)
    script = ROOT / "docs" / "client.py"
    env = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": wire.STUB_DIRECTORY,
        "TUNNEL_TOKEN": ADMIN_TOKEN,
    }
    command = [sys.executable, script, remote_cli.url.split("//")[1], tunnel.directory / "ca.pem"]
    assert subprocess.check_output(command, env=env, text=True) == "1 Rex\n2 None\n"
    assert remote_cli.download_rows("pets") == [(1, "Rex"), (2, None)]
