"""Access keys and signatures, through stock PyODPS."""

import email.utils
import json
import time

import pytest
import requests
from harness import ROOT, extract_code_blocks, wait_until
from maxcompute import ADMIN_TOKEN, SIGNING_KEY, connect, start_listener
from odps import errors


def is_rejected(odps, message):
    try:
        odps.exist_table("t")
    except errors.Unauthorized as error:
        return message in str(error)
    return False


@pytest.mark.parametrize("region_name", [None, "cn-shanghai"], ids=["v2", "v4"])
def test_only_the_right_key_writes(maxcompute, region_name):
    maxcompute.cli("sql", "CREATE TABLE t (n BIGINT); CREATE TABLE other (n BIGINT)")
    key = maxcompute.create_key("loader", "append:default.t")
    revoked_key = maxcompute.create_key("gone", "write:*.*")
    maxcompute.cli("token", "revoke", "gone")
    other_table_key = maxcompute.create_key("elsewhere", "admin:default.other")

    def write_row(key):
        connect(f"{maxcompute.url}/api", key, region_name=region_name).write_table("t", [[1]])

    for bad_key, exception, message in [
        ((key[0], other_table_key[1]), errors.SignatureNotMatch, "check the access key"),
        (("unknown", key[1]), errors.Unauthorized, "does not recognize"),
        (revoked_key, errors.Unauthorized, "was revoked"),
        (other_table_key, errors.NoPermission, "lacks the permission"),
    ]:
        with pytest.raises(exception, match=message):
            write_row(bad_key)
    assert maxcompute.cli.download_rows("t") == []
    write_row(key)
    assert maxcompute.cli.download_rows("t") == [(1,)]
    assert maxcompute.cli.run_json("history", "t")[0]["user"] == "loader"
    events = [json.loads(line) for line in maxcompute.cli.log.read_text().splitlines()]
    assert any(e.get("action") == "deny" and e["user"] == "elsewhere" for e in events)


def test_signature_covers_the_request_and_its_date(maxcompute):
    request = maxcompute.odps.rest.get(f"{maxcompute.url}/projects/default/tables").request
    for url, headers in [
        (request.url.replace("/default/", "/other/"), {}),
        (f"{request.url}&name=a", {}),
        (request.url, {"x-odps-added": "1"}),
        (request.url, {"Date": email.utils.formatdate(time.time() + 100, usegmt=True)}),
    ]:
        response = requests.get(url, headers={**request.headers, **headers})
        assert response.status_code == 403 and "SignatureNotMatch" in response.text
    for skew_seconds in [-3600, 3600]:
        date = email.utils.formatdate(time.time() + skew_seconds, usegmt=True)
        with pytest.raises(errors.RequestTimeTooSkewed, match="15 minutes"):
            maxcompute.odps.rest.get(f"{maxcompute.url}/projects/default", headers={"Date": date})


def test_secret_is_neither_stored_nor_listed_and_key_expires(maxcompute, tmp_path):
    access_id, secret = maxcompute.create_key("brief", "read:*.*", options=["--expires=1s"])
    listing = maxcompute.cli("token", "list")
    assert access_id in listing and secret not in listing
    files = [path for path in (tmp_path / "store").rglob("*") if path.is_file()]
    for path in [*files, maxcompute.cli.log]:
        content = path.read_bytes()
        assert secret.encode() not in content and SIGNING_KEY.encode() not in content
    odps = maxcompute.connect((access_id, secret))
    wait_until(lambda: is_rejected(odps, "has expired"))


def test_keys_need_the_same_signing_key_everywhere(tunnel):
    create = ["token", "create", "loader", "--grant=read:*.*", "--access-key"]
    tunnel.assert_fails(*create, expected_message="TUNNEL_SIGNING_KEY", exit_code=2)
    signing_cli = tunnel.with_env(TUNNEL_SIGNING_KEY=SIGNING_KEY)
    key = tuple(line.split("=")[1] for line in signing_cli(*create).splitlines())
    assert not connect(start_listener(signing_cli).maxcompute_url, key).exist_table("t")
    other_url = start_listener(tunnel.with_env(TUNNEL_SIGNING_KEY="another")).maxcompute_url
    assert is_rejected(connect(other_url, key), "another TUNNEL_SIGNING_KEY")
    tunnel.with_env(TUNNEL_TOKEN=ADMIN_TOKEN).assert_fails(
        *["serve", "--listen=127.0.0.1:0", "--maxcompute-listen=127.0.0.1:0"],
        expected_message="needs TUNNEL_SIGNING_KEY",
        exit_code=2,
    )


def test_server_without_tokens_accepts_any_key_but_no_web_page(tunnel):
    url = start_listener(tunnel).maxcompute_url
    connect(url, ("any", "key")).create_table("t", "n bigint")
    assert tunnel.run_json("history", "t")[0]["user"] == "anonymous"
    response = requests.get(f"{url}/projects/default/tables", headers={"Origin": "null"})
    assert response.status_code == 403


def test_documented_example_runs(maxcompute):
    [script] = extract_code_blocks(ROOT / "docs/maxcompute.md", "python")
    access_id, access_key = maxcompute.create_key("loader", "write:shop.*")
    script = script.replace(
        '"http://127.0.0.1:7472"', f'"{maxcompute.url}", overwrite_global=False'
    )
    exec(script, {"access_id": access_id, "access_key": access_key})
    assert maxcompute.cli.download_rows("shop.sales") == [(1, "tea", "20250131")]


def test_tls_port_rejects_plain_text(start_maxcompute):
    server = start_maxcompute(tls=True)
    assert not server.odps.exist_table("t")
    with pytest.raises(errors.InvalidArgument, match="plain text was sent to a TLS port"):
        connect(server.url.replace("https", "http"), server.key).exist_table("t")
