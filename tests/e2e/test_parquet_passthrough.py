"""Row groups that pass through, and those that must be decoded, give the same rows and errors."""

import datetime as dt
import re
import urllib.request

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ROW_COUNT = 40_000


def write_parquet(tunnel, table, **options):
    path = tunnel.directory / "a.parquet"
    pq.write_table(table, path, **options)
    return path


@pytest.mark.parametrize(
    ("type_name", "values"),
    [
        ("VARCHAR(3)", pa.array(["abc", "abcd"])),
        ("STRING", pa.array([b"abc", b"ab\xff"]).view(pa.string())),
        ("DATE", pa.array([0, 2**30], pa.date32())),
    ],
)
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_value_that_the_server_rejects_is_reported(tunnel, type_name, values, use_dictionary):
    tunnel("sql", f"CREATE TABLE t (c {type_name})")
    column = values.take([int(row == 1234) for row in range(ROW_COUNT)])
    path = write_parquet(tunnel, pa.table({"c": column}), use_dictionary=use_dictionary)
    # The Parquet reader does not know the row of text that is not UTF-8.
    expected_message = "a.parquet" if type_name == "STRING" else "a.parquet, row 1235"
    tunnel.assert_fails("upload", path, "t", expected_message=expected_message)
    assert tunnel.download_rows("t") == []
    assert tunnel.run_json("session", "list") == []


def test_only_a_rejected_chunk_starts_a_second_session(tunnel):
    client = tunnel.start_server("--metrics-listen", "127.0.0.1:0")
    metrics_url = client.server.stdout.readline().split()[-1].decode()
    client("sql", "CREATE TABLE t (n BIGINT, c VARCHAR(3))")
    client.open_delta_table("t").alter.add_constraint({"positive": "n > 0"})

    def count_sessions():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        pattern = r'tunnel_call_seconds_count\{method="CreateUpload",outcome="ok"\} (\d+)'
        return sum(map(int, re.findall(pattern, opener.open(metrics_url).read().decode())))

    for number, text, options, expected_message, expected_session_count in [
        (1, "abc", ["--expect-rows", 5], "--expect-rows", 1),
        (0, "abc", [], "constraint positive", 1),
        (1, "abcd", [], "a.parquet, row 1", 2),
    ]:
        path = write_parquet(client, pa.table({"n": [number] * ROW_COUNT, "c": [text] * ROW_COUNT}))
        initial_count = count_sessions()
        client.assert_fails("upload", path, "t", *options, expected_message=expected_message)
        assert count_sessions() - initial_count == expected_session_count, expected_message
    assert client.download_rows("t") == []


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"])
def test_statistics_are_the_same_for_each_encoding(tunnel, encoding):
    texts = [
        None if n % 9 == 0 else f"{n * 7919 % 1000:03}" + "é" * (n % 90) for n in range(ROW_COUNT)
    ]
    texts[12_345] = "0"
    texts[23_456] = "z"
    days = [dt.date(2020, 1, 1) + dt.timedelta(n * 7919 % 366) for n in range(ROW_COUNT)]
    table = pa.table({"s": texts, "x": [n - 100.5 for n in range(ROW_COUNT)], "d": days})
    options = {
        "use_dictionary": False,
        "column_encoding": {"s": encoding},
        "data_page_size": 1 << 16,
    }
    tunnel("upload", write_parquet(tunnel, table, **options), "t", "--create")
    assert tunnel.download_arrow("t").to_pydict() == table.to_pydict()
    (action,) = pa.table(tunnel.open_delta_table("t").get_add_actions(flatten=True)).to_pylist()
    assert (action["min.s"], action["max.s"], action["null_count.s"]) == (
        "0",
        "z",
        texts.count(None),
    )
    assert (action["min.x"], action["max.x"]) == (-100.5, ROW_COUNT - 101.5)
    assert (action["min.d"], action["max.d"]) == (min(days), max(days))


@pytest.mark.parametrize("page_row_count", [70_000, 400_000])
@pytest.mark.parametrize("page_version", ["1.0", "2.0"])
def test_tasks_that_share_pages_read_their_own_rows(tunnel, page_row_count, page_version):
    numbers = pa.array(range(400_000))
    lists = pa.ListArray.from_arrays(pa.array(range(400_001), pa.int32()), numbers)
    table = pa.table({"n": numbers, "s": numbers.cast(pa.string()), "items": lists})
    path = write_parquet(
        tunnel,
        table,
        # A row group in this codec is decoded, here by four tasks.
        compression="lz4",
        use_dictionary=["s"],
        data_page_size=1 << 30,
        data_page_version=page_version,
        max_rows_per_page=page_row_count,
    )
    tunnel("upload", path, "t", "--create")
    assert tunnel.download_arrow("t").cast(table.schema).equals(table)


def build_mixed_table(row_count):
    """Returns a table of which some columns can be stored as they are, and some cannot."""
    numbers = pa.array(range(row_count))
    offsets = pa.array(range(row_count + 1), pa.int32())
    keys = pa.repeat("key", row_count)
    return pa.table(
        {
            "time": numbers.cast(pa.timestamp("ms", "UTC")),
            "n": numbers,
            "tags": pa.MapArray.from_arrays(offsets, keys, numbers),
            "a": pa.array(f"first text of row {n:040}" for n in range(row_count)),
            "unsigned": numbers.cast(pa.uint32()),
            "b": pa.array(f"second text of row {n:040}" for n in range(row_count)),
        }
    )


@pytest.mark.parametrize("row_count", [ROW_COUNT, 1_050_000], ids=["whole", "sliced"])
@pytest.mark.parametrize("is_int96", [False, True])
def test_only_columns_that_differ_are_converted(tunnel, list_data_files, row_count, is_int96):
    columns = (
        "b STRING, unsigned BIGINT, n BIGINT, time TIMESTAMP, a STRING, tags MAP<STRING, BIGINT>"
    )
    tunnel("sql", f"CREATE TABLE t ({columns})")
    table = build_mixed_table(row_count)
    options = {"use_deprecated_int96_timestamps": is_int96, "row_group_size": row_count}
    tunnel("upload", write_parquet(tunnel, table, use_dictionary=False, **options), "t")
    for stored in [tunnel.download_arrow("t"), tunnel.read_with_deltalake("t")]:
        assert stored.select(table.column_names).cast(table.schema).sort_by("n").equals(table)
    # Tunnel's own encoder writes integers as deltas.
    row_group = pq.read_metadata(list_data_files(tunnel, "t")[0]).row_group(0)
    has_deltas = ["DELTA_BINARY_PACKED" in row_group.column(i).encodings for i in range(1, 4)]
    assert has_deltas == [True, False, True]


def test_value_that_cannot_be_converted_is_reported_with_its_row(tunnel):
    tunnel("sql", "CREATE TABLE t (n SMALLINT, a STRING)")
    table = build_mixed_table(2 * ROW_COUNT).select(["n", "a"])
    numbers = pa.array(70_000 if row == 70_000 else 1 for row in range(len(table)))
    path = write_parquet(tunnel, table.set_column(0, "n", numbers), row_group_size=ROW_COUNT)
    tunnel.assert_fails("upload", path, "t", expected_message="row 70001, column n")
    assert tunnel.download_rows("t") == []
