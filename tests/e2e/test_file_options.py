"""The file options and what they report, through the command line and Python alike."""

import datetime as dt

import pytest
from python_package import connect, sdk

COLUMNS = "day DATE, seen DATETIME, sent TIMESTAMP, stamp TIMESTAMP, data BINARY"
CONTENT = (
    "# exported by a program\n"
    "17-NOV-61\t31/01/2025 17:45\t2025-10-26 02:30:00.0000019\t1738345500000\tAAEC\n"
    "(1 row)\n"
)
OPTIONS = {
    "dialect": "postgres",
    "comment": "#",
    "skip_footer": 1,
    "binary_encoding": "base64",
    "date_format_pattern": ["dd-MMM-yy", "dd/MM/yyyy HH:mm"],
    "year_pivot": 1999,
    "time_zone": "Europe/Berlin",
    "repeated_hour": "later",
    "epoch_unit": "ms",
    "truncate_to_microseconds": True,
}
EXPECTED_ROW = {
    "day": dt.date(1961, 11, 17),
    "seen": dt.datetime(2025, 1, 31, 17, 45),
    "sent": dt.datetime(2025, 10, 26, 1, 30, 0, 1, dt.UTC),
    "stamp": dt.datetime(2025, 1, 31, 17, 45, tzinfo=dt.UTC),
    "data": b"\x00\x01\x02",
}


@pytest.fixture
def client(tunnel):
    return connect(tunnel)


def convert_to_flags(options):
    for name, values in options.items():
        flag = "--" + name.replace("_", "-")
        for value in values if isinstance(values, list) else [values]:
            yield flag if value is True else f"{flag}={value}"


def test_options_have_the_same_effect_in_both_interfaces(tunnel, client):
    path = tunnel.write_file("a.txt", CONTENT)
    tunnel("sql", f"CREATE TABLE t ({COLUMNS})")
    # A scan reads the input twice, but each value counts once.
    result = tunnel.run_json("upload", path, "t", "--scan=true", *convert_to_flags(OPTIONS))
    assert result["truncated_values"] == 1
    assert client.upload(path, "t", **OPTIONS).truncated_values == 1
    assert tunnel.download_arrow("t").to_pylist() == [EXPECTED_ROW] * 2

    options = {"dialect": "excel", "binary_encoding": "base64"}
    tunnel("download", "t", "out.csv", *convert_to_flags(options))
    client.download("t", tunnel.directory / "python.csv", **options)
    content = (tunnel.directory / "out.csv").read_bytes()
    assert content.startswith("\ufeff".encode())
    assert content.endswith(b"AAEC\r\n")
    assert (tunnel.directory / "python.csv").read_bytes() == content


def test_python_names_a_sheet(tunnel, client):
    path = tunnel.directory / "a.xlsx"
    client.upload(tunnel.write_numbers("a.csv", [1, 2]), "t", create=True)
    client.download("t", path, sheet="Numbers")
    assert client.upload(path, "t", sheet="Numbers").rows == 2
    with pytest.raises(sdk.InvalidError, match="Numbers"):
        client.upload(path, "t", sheet="Other")
    with pytest.raises(sdk.InvalidError, match="31 characters"):
        client.download("t", path, sheet="a/b")


def test_result_shows_a_mapping_by_position(tunnel, client):
    path = tunnel.write_file("a.csv", "longitude,latitude\n4.8,45.7\n")
    tunnel("sql", "CREATE TABLE t (lat DOUBLE, lon DOUBLE)")
    mapping = [("longitude", "lat"), ("latitude", "lon")]
    assert '"longitude" as lat, "latitude" as lon' in tunnel("upload", path, "t", "--header")
    result = tunnel.run_json("upload", path, "t", "--header")
    assert result["column_mapping"] == [list(pair) for pair in mapping]
    assert client.upload(path, "t", header=True).column_mapping == mapping


def test_python_advice_is_a_valid_argument(tunnel, client):
    path = tunnel.write_file("a.csv", "n,s\n1,a\nNULL,b\nn/a,c\n")
    client.sql("CREATE TABLE t (n INT, s STRING)")
    with pytest.raises(sdk.BadDataError) as failure:
        client.upload(path, "t", null_indicators=["NULL"])
    assert 'null_indicators=["NULL", "n/a"]' in str(failure.value)


@pytest.mark.parametrize("name", ["out.avro", "out.csv.bz2", "out.csv.xz", "out.zip", "out.xls"])
def test_format_that_is_only_read_is_not_written(tunnel, name):
    tunnel("upload", tunnel.write_numbers("a.csv", [1]), "t", "--create")
    assert tunnel.try_run("download", "t", name) != 0
    assert "does not write" in tunnel.stderr
    assert not list(tunnel.directory.glob("out*"))
