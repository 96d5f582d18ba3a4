"""Starts servers with a MaxCompute listener, and connects stock PyODPS to them, and only to them."""

import pytest
import trustme
from odps import ODPS, options

ADMIN_TOKEN = "admin-token-0123456789"
SIGNING_KEY = "signing-key-0123456789-0123456789"
PROJECT = "default"


class MaxComputeServer:
    """One replica. Several that are started from one `tunnel` share its store and access keys.

    `cli` is the command line with the admin token, `url` is the MaxCompute endpoint, and `odps` is
    a client that has every permission.
    """

    def __init__(self, tunnel, *args, config="", tls=False, key=None):
        tunnel = tunnel.with_env(TUNNEL_TOKEN=ADMIN_TOKEN, TUNNEL_SIGNING_KEY=SIGNING_KEY)
        if tls:
            tunnel = tunnel.with_env(TUNNEL_CA_CERT=str(issue_certificates(tunnel.directory)))
            args = (*args, "--tls-cert", "server.pem", "--tls-key", "server.key")
        self.cli = start_listener(tunnel, *args, config=config)
        self.url = self.cli.maxcompute_url
        self.key = key or self.create_key(f"owner-{self.cli.server.pid}", "admin:*.*")
        self.odps = self.connect()

    def create_key(self, name, *grants, options=()):
        """Returns the access id and the secret of a new access key."""
        grant_options = [f"--grant={grant}" for grant in grants]
        key = self.cli.run_json("token", "create", name, "--access-key", *grant_options, *options)
        return key["access_id"], key["access_key"]

    def connect(self, key=None, **keywords):
        return connect(self.url, key or self.key, **keywords)


def start_listener(tunnel, *args, config=""):
    """Returns the command line as a client of a new server, with `maxcompute_url` set."""
    cli = tunnel.start_server("--maxcompute-listen", "127.0.0.1:0", *args, config=config)
    lines = (line.decode() for line in cli.server.stdout)
    line = next(line for line in lines if line.startswith("maxcompute listening on "))
    cli.maxcompute_url = line.split()[-1]
    return cli


def connect(url, key, project=PROJECT, **keywords):
    """Returns a PyODPS client. A worker process can call this with `server.url` and `server.key`."""
    return ODPS(*key, project, endpoint=url, overwrite_global=False, **keywords)


def issue_certificates(directory):
    """Writes `server.pem` and `server.key` once, and returns the path of their CA's certificate."""
    ca_path = directory / "ca.pem"
    if not ca_path.exists():
        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_pem.write_to_path(directory / "server.key")
        certificate.cert_chain_pems[0].write_to_path(directory / "server.pem")
        authority.cert_pem.write_to_path(ca_path)
    return ca_path


@pytest.fixture
def start_maxcompute(tunnel, monkeypatch):
    """A function that starts a `MaxComputeServer`, by default on the store of `tunnel`."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    options.retry_times = 0

    def start_server(*args, cli=tunnel, tls=False, **keywords):
        if tls:
            monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(issue_certificates(cli.directory)))
        return MaxComputeServer(cli, *args, tls=tls, **keywords)

    return start_server


@pytest.fixture
def maxcompute(start_maxcompute):
    """A `MaxComputeServer` on a disk store."""
    return start_maxcompute()
