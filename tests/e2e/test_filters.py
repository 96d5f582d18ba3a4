"""`where` in each interface, and the lazy Polars scan."""

import datetime as dt
import json
import math
from concurrent import futures
from decimal import Decimal

import grpc
import polars as pl
import pyarrow as pa
import pytest
import wire
from polars.testing import assert_frame_equal
from pyarrow import flight
from python_package import connect

from tunnel import ConflictError, InvalidError

ROW_COUNT = 1000
EVEN_ROWS_FROM_900 = "parity = 'even' AND n > 899.5"


@pytest.fixture
def cli(tunnel):
    """The command line, with the table `t` of a number and its parity."""
    lines = (f"{n},{'odd' if n % 2 else 'even'}\n" for n in range(ROW_COUNT))
    tunnel("upload", "-", "t", "--create", stdin="n,parity\n" + "".join(lines))
    return tunnel


def test_row_options_count_only_matching_rows(cli):
    def download(*args):
        return cli.download_column("t", "--where", EVEN_ROWS_FROM_900, "--columns", "n", *args)

    expected = list(range(900, ROW_COUNT, 2))
    assert download() == expected
    assert download("--limit", 3) == expected[:3]
    assert download("--start", 10, "--count", 5, "--limit", 2) == expected[10:12]
    assert download("--limit", 0) == []
    assert download("--version", 0, "--shard", "1/2", "--limit", 2) == expected[25:27]


def test_unsupported_predicate_is_a_usage_error(cli):
    command = ["download", "t", "-", "--where", "lower(parity) = 'odd'"]
    cli.assert_fails(*command, expected_message="a predicate cannot contain", exit_code=2)


def test_session_keeps_its_predicate(cli):
    session = cli.create_session("t", "--download", "--where", "n < 4")
    for shard, expected in [("0/2", [0, 1]), ("1/2", [2, 3])]:
        assert cli.download_column("t", "--session", session, "--shard", shard) == expected
    command = ["download", "t", "-", "--session", session]
    cli(*command, "--where", "n < 4")
    cli.assert_fails(*command, "--where", "n < 5", expected_message="value of --where", exit_code=2)
    cli.assert_fails(
        *command, "--since-version", 0, expected_message="value of --since-version", exit_code=2
    )
    cli.assert_fails(
        "session", "create", "t", "--where", "n < 4", expected_message="--download", exit_code=2
    )


def test_manifest_records_predicate_and_rejects_shards_of_another(cli):
    command = ["download", "t", "out/", "--version", 0, "--where"]
    result = cli.run_json(*command, "n < 4", "--shard", "0/2")
    [manifest_path] = (cli.directory / "out").glob("*manifest.json")
    manifest = json.loads(manifest_path.read_text())
    assert manifest["where"] == "n < 4"
    assert manifest["table_id"] == result["table_id"] == cli.open_delta_table("t").metadata().id
    cli.assert_fails(*command, "n < 8", "--shard", "1/2", expected_message="already holds")
    cli(*command, "n < 4", "--shard", "1/2")


def test_invalid_predicate_writes_nothing(cli):
    for predicate, exit_code, message in [
        ("", 2, "the predicate is empty"),
        ('parity = "odd"', 2, "write a string in single quotes"),
        ("abs(n) = 1", 2, 'the function "abs"'),
        ("(" * 5000, 1, "nested more than 64 deep"),
    ]:
        cli.assert_fails(
            "download",
            "t",
            "out.csv",
            "--where",
            predicate,
            expected_message=message,
            exit_code=exit_code,
        )
    assert not list(cli.directory.glob("out.csv*"))
    assert cli.run_json("session", "list", "--download") == []


def test_select_resolves_escapes_alike_for_partitions_and_other_columns(tunnel):
    client = connect(tunnel)
    texts = ["a\\b", "a\\\\b", "a' OR n > 0 --"]
    rows = pa.table({"n": range(3), "s": texts, "p": texts})
    client.upload(rows, "t", create=True, partition_by=["p"])
    for literal, expected_number in [
        (r"'a\b'", 0),
        (r"'a\\b'", 0),
        (r"'a\\\\b'", 1),
        (r"'a\' OR n > 0 --'", 2),
    ]:
        for condition in ["p =", "s =", "n >= 0 AND p ="]:
            query = f"SELECT n FROM t WHERE {condition} {literal}"
            assert client.sql(query) == [(expected_number,)], query


def test_client_fails_if_the_server_ignores_an_option(cli):
    download = wire.connect(cli.start_server()).CreateDownload(
        wire.pb.CreateDownloadRequest(target=wire.pb.Target(table="t"))
    )

    class ReleasedServer(wire.services.TunnelServicer):
        def CreateDownload(self, request, context):  # noqa: N802
            return download

        def CloseDownload(self, request, context):  # noqa: N802
            return wire.pb.Done()

    server = grpc.server(futures.ThreadPoolExecutor(1))
    wire.services.add_TunnelServicer_to_server(ReleasedServer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        client = cli.with_env(TUNNEL_ENDPOINT=f"http://127.0.0.1:{port}", TUNNEL_STORE=None)
        for flag, value in [
            ("--where", "n = 1"),
            ("--since-version", 0),
            ("--as-of", "2025-01-31"),
        ]:
            client.assert_fails(
                "download", "t", "-", flag, value, expected_message=f"ignored {flag}"
            )
    finally:
        server.stop(None)


def test_python_reads_downloads_and_sessions(cli):
    client = connect(cli)
    reader = client.read("t", where=EVEN_ROWS_FROM_900, columns=["n"], limit=2)
    assert list(reader.records()) == [(900,), (902,)]
    result = client.download("t", cli.directory / "out.parquet", where=EVEN_ROWS_FROM_900)
    assert (result.rows, result.table_id) == (50, reader.table_id)
    long_list = ",".join(map(str, range(990, 100_000)))
    with client.create_download_session("t", where=f"n IN ({long_list})") as session:
        assert session.count == 10
    assert client.sql("SELECT n FROM t WHERE n > 997.5") == [(998,), (999,)]
    with pytest.raises(InvalidError, match="no time zone"):
        client.read("t", as_of=dt.datetime(2025, 1, 31))
    with pytest.raises(TypeError, match="wher"):
        client.read("t", wher="n = 1")


def test_flight_filters_endpoints_and_tickets(cli):
    with flight.connect(cli.start_server().url.replace("http:", "grpc:")) as client:
        command = {"table": "t", "where": "n >= 996", "start": 1, "count": 2}
        info = client.get_flight_info(flight.FlightDescriptor.for_command(json.dumps(command)))
        [endpoint] = info.endpoints
        for ticket in [endpoint.ticket, flight.Ticket(json.dumps(command))]:
            assert client.do_get(ticket).read_all()["n"].to_pylist() == [997, 998]
        metadata = json.loads(info.app_metadata)
        assert metadata["table_id"] == cli.open_delta_table("t").metadata().id
        ticket = flight.Ticket(json.dumps({"session": metadata["session"], "where": "n = 1"}))
        with pytest.raises(pa.ArrowInvalid, match="determines"):
            client.do_get(ticket).read_all()


def build_edge_frame():
    times = [dt.datetime(2025, 1, 31, microsecond=n) for n in range(4)] + [None]
    return pl.DataFrame(
        {
            "id": range(5),
            "n": pl.Series([-1, 0, 2, 7, None], dtype=pl.Int32),
            "f": pl.Series([0.1, -0.0, math.nan, math.inf, None], dtype=pl.Float32),
            "x": [0.1, -0.0, math.nan, 1e300, None],
            "a`b": ["it's", "50%", "a\\_b", "é\n", None],
            "flag": [True, False, None, True, False],
            "price": pl.Series(["1.23", "1", "0", "-5", None]).cast(pl.Decimal(9, 2)),
            "day": [dt.date(2025, 1, n) for n in range(1, 5)] + [None],
            "time": times,
            "instant": pl.Series(times).dt.replace_time_zone("UTC"),
            "point": [{"k": 1}, {"k": None}, None, {"k": 2}, {"k": 3}],
        }
    )


def test_polars_filters_equal_those_without_pushdown(tunnel):
    from tunnel._polars import translate_predicate

    client = connect(tunnel)
    frame = build_edge_frame()
    client.upload(frame, "edges", create=True)
    scan = client.scan_polars("edges")
    assert_frame_equal(scan.collect(), frame)

    text = pl.col("a`b")
    time = dt.datetime(2025, 1, 31, microsecond=1)
    pushed_filters = [
        pl.col("n") > 1.5,
        pl.lit(0, pl.Int32) < pl.col("n"),
        pl.col("n").is_between(0, 7, closed="left"),
        pl.col("n").is_in([0, None]),
        pl.col("n").eq_missing(2),
        pl.col("f") == 0.1,
        pl.col("f") > 0.1,
        pl.col("x") >= 0.0,
        pl.col("x") != 1e300,
        text == "it's",
        text.is_in(["it's", "') OR ('a' = 'a"]),
        text.str.starts_with("a\\_"),
        text.str.ends_with("%"),
        text.str.contains("\n", literal=True),
        pl.col("flag") | pl.col("n").is_null(),
        pl.col("price") < Decimal("1.234"),
        pl.col("day") >= dt.date(2025, 1, 2),
        pl.col("time") > time,
        pl.col("instant") <= time.replace(tzinfo=dt.UTC),
        pl.col("point").struct.field("k").is_not_null(),
    ]
    other_filters = [
        pl.col("x") == math.nan,
        pl.col("x") < math.inf,
        pl.col("x").is_in([0.0, math.nan]),
        pl.col("n").is_in([0, None], nulls_equal=True),
        pl.col("n") < pl.col("x"),
        (pl.col("n") % 2 == 0) & (pl.col("id") > 1),
        text.str.contains("^a|s$"),
    ]
    pushed_predicates = []

    def record_predicates(*args):
        pushed_predicates.extend(predicates := translate_predicate(*args))
        return predicates

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tunnel._polars.translate_predicate", record_predicates)
        for index, condition in enumerate(pushed_filters + other_filters):
            for expression in [condition, ~condition]:
                pushed_predicates.clear()
                actual = scan.filter(expression).select("id").collect()
                assert_frame_equal(actual, frame.filter(expression).select("id"))
                if index < len(pushed_filters):
                    # The server alone selects exactly these rows.
                    reader = client.read("edges", where=" AND ".join(pushed_predicates))
                    assert reader.to_polars()["id"].to_list() == actual["id"].to_list(), expression


def test_polars_scan_applies_limits_in_order_and_pins_its_table(cli):
    client = connect(cli)
    scan = client.scan_polars("t", where="parity = 'odd' -- a comment")
    client.upload(pl.DataFrame({"n": [1001], "parity": ["odd"]}), "t")
    is_large = pl.col("n") > 4
    assert scan.head(4).filter(is_large).collect()["n"].to_list() == [5, 7]
    assert scan.filter(is_large).head(3).collect()["n"].to_list() == [5, 7, 9]
    assert scan.select(pl.len()).collect().item() == ROW_COUNT // 2
    assert scan.filter(pl.col("n") < 0).collect().schema == scan.collect_schema()
    past_limits = pl.col("parity").str.starts_with("o" * 2000)
    assert scan.filter(~past_limits).collect().height == ROW_COUNT // 2

    client.sql("DROP TABLE t; CREATE TABLE t (n BIGINT, parity STRING)")
    with pytest.raises((ConflictError, pl.exceptions.ComputeError), match="created again"):
        scan.collect()


def test_polars_scan_of_changes_in_one_partition(tunnel):
    client = connect(tunnel)
    client.upload(
        pl.DataFrame({"n": [1, 2], "p": ["a", "b"]}), "t", create=True, partition_by=["p"]
    )
    client.upload(pl.DataFrame({"n": [3, 4]}), "t/p=a", overwrite=True)
    scan = client.scan_polars("t", partition={"p": "a"}, since_version=0, changes=True)
    is_selected = (pl.col("_change_type") == "insert") & (pl.col("n") < 4)
    assert scan.filter(is_selected).collect().rows() == [(3, "insert", 1)]
