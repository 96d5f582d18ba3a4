"""Data stored by every released version remains fully readable."""

import shutil

import pytest
from harness import ROOT

SAMPLES = sorted(path for path in (ROOT / "tests/formats").iterdir() if path.is_dir())


def build_expected_row(n):
    return (n, n + 0.5, ["a", None], "Porto" if n in (1, 10) else "Lyon/Rhône", None)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_sample_store_is_fully_readable(tunnel, sample):
    # Copied with new modification times, so that the open session has not expired.
    shutil.copytree(sample / "home", tunnel.directory / "store", copy_function=shutil.copy)
    shutil.copytree(sample / "cold", tunnel.directory / "cold", copy_function=shutil.copy)
    local = tunnel.with_env(
        TUNNEL_CONFIG=str(tunnel.write_file("stores.toml", '[stores]\ncold = "cold"\n'))
    )
    remote_cli = tunnel.start_server("--add-store", "cold=cold")
    reader = remote_cli.with_env(TUNNEL_TOKEN=(sample / "token").read_text())

    assert reader.download_rows("sales") == [build_expected_row(n) for n in range(1, 10)]
    assert reader.download_rows("sales", "--version", 10) == [
        build_expected_row(n)[:-1] for n in range(1, 10)
    ]
    assert reader.run_json("describe", "sales")["store"] == "cold"
    assert reader("sql", "SHOW TABLES").split() == ["sales"]
    assert len(reader.run_json("history", "sales")) == 12
    reader.assert_fails("download", "sales", "-", "--version", 1, expected_message="vacuum deleted")
    remote_cli.assert_fails("describe", "sales", expected_message="needs a token")

    labeled_row = '{"id":1,"price":1.50,"tags":["a",null],"city":"Porto","note":null}\n'
    options = ["--format", "jsonl", "--overwrite=all", "--label", "first"]
    assert local.run_json("upload", "-", "sales", *options, stdin=labeled_row)["duplicate"]
    local("session", "commit", (sample / "session").read_text().strip(), "--blocks", 0)
    local("vacuum", "--retain", "0s", "--yes")
    assert reader.download_rows("sales") == [build_expected_row(n) for n in range(1, 11)]
    assert local.read_with_deltalake("sales").num_rows == 10


def test_current_format_has_sample(tunnel):
    tunnel("sql", "CREATE TABLE t (n INT)")
    written = (tunnel.directory / "store/_tunnel/format.json").read_text()
    assert written == (SAMPLES[-1] / "home/_tunnel/format.json").read_text()
