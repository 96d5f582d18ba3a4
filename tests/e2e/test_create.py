"""`--create` never changes a value."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ROWS_EXCEEDING_SAMPLE = "n,code,day\n" + "4,31,2025-02-03\n" * 1_100_000


@pytest.mark.parametrize(
    ("values", "expected_type"),
    [
        (["1", "-9223372036854775808"], "BIGINT"),
        (["1", "9223372036854775808"], "DECIMAL(38,0)"),
        (["1.50", "-0.25"], "DECIMAL(18,2)"),
        (["9.5", "12.25"], "DOUBLE"),
        (["0.30000000000000004"], "DOUBLE"),
        (["123456789012.50"], "DECIMAL(38,2)"),
        (["1234567890123456.789"], "DECIMAL(38,3)"),
        (["1" * 40], "STRING"),
        (["4410", "0072", "0009"], "STRING"),
        (["+4930123", "1"], "STRING"),
        (["192.168.100.200"], "STRING"),
        (["12_03_9"], "STRING"),
        (["3.11.2", "3.11.2020"], "STRING"),
        (["04/05/2025"], "STRING"),
        (["NaN"], "STRING"),
        (["1e5", "9007199254740993"], "STRING"),
        (["12E3", "7E10", "41"], "STRING"),
        (["1.2345678901234567891e5"], "STRING"),
        (["13/01/2025", "01/14/2025"], "STRING"),
        (["true", "false"], "BOOLEAN"),
        (["2025-06-30"], "DATE"),
        (["2025-02-30"], "STRING"),
        (["2025-06-30 10:00:00.000001"], "DATETIME"),
        (["2025-06-30 10:00:00.0000001"], "STRING"),
        (["2025-06-30 10:00:00Z"], "TIMESTAMP"),
        (["2025-06-30 10:00:00Z", "2025-06-30 10:00:00"], "STRING"),
    ],
)
def test_inferred_type_round_trips_text(tunnel, values, expected_type):
    text = "k;v\n" + "".join(f"{k};{value}\n" for k, value in enumerate(values))
    tunnel("upload", "-", "t", "--create", stdin=text)
    assert (
        f"v {expected_type}" in tunnel.stderr and tunnel("download", "t", "-", "-fd", ";") == text
    )


def test_floats_infer_double_and_quoted_codes_infer_string(tunnel):
    tunnel("upload", "-", "t", "--create", stdin='x,branch,qty\n1e-7,4410,0\n0.5,"0009","3"\n')
    assert tunnel.get_column_types("t") == {"x": "DOUBLE", "branch": "STRING", "qty": "BIGINT"}
    assert tunnel.download_rows("t") == [(1e-7, "4410", 0), (0.5, "0009", 3)]


@pytest.mark.parametrize(
    ("late_row", "types"),
    [
        ("4.6,031,2025-02-03 17:45:00", ["DOUBLE", "STRING", "DATETIME"]),
        ("4.6,31,2025-02-03", ["DOUBLE", "BIGINT", "DATE"]),
        ("4,031,2025-02-03", ["BIGINT", "STRING", "DATE"]),
        ("4,31,2025-02-03 17:45:00", ["BIGINT", "BIGINT", "DATETIME"]),
    ],
)
def test_value_after_sample_widens_column_or_reports_line(tunnel, late_row, types):
    text = f"{ROWS_EXCEEDING_SAMPLE}{late_row}\n"
    tunnel.assert_fails(
        "upload", "-", "t", "--create", stdin=text, expected_message=["line 1100002", "--types"]
    )
    tunnel("upload", tunnel.write_file("a.csv", text), "t", "--create", "-dbr", "true")
    assert list(tunnel.get_column_types("t").values()) == types
    assert tunnel("download", "t", "-", "--start", 1_100_000, "-h", "false") == f"{late_row}\n"


def test_later_files_widen_types_and_add_columns(tunnel):
    tunnel.write_file("in/a.csv", "n,s\n1,\n")
    tunnel.write_file("in/b.jsonl", '{"n":2.5,"extra":true}')
    pq.write_table(pa.table({"n": pa.array([1], "int8")}), tunnel.directory / "a.parquet")
    pq.write_table(pa.table({"n": pa.array([2**32 - 1], "uint32")}), tunnel.directory / "b.parquet")
    tunnel("upload", "in", "t", "--create")
    tunnel("upload", "a.parquet", "b.parquet", "u", "--create")
    assert tunnel.download_rows("t") == [(1, None, None), (2.5, None, True)]
    assert (tunnel.get_column_types("u"), tunnel.download_column("u")) == (
        {"n": "BIGINT"},
        [1, 2**32 - 1],
    )


def test_column_names_are_normalized_and_nearly_numeric_columns_warn(tunnel):
    text = " Cost (USD),a,A,,x=y\n" + "1,2,3,4,5\n" * 9 + "n/a,2,3,4,5\n"
    tunnel("upload", "-", "t", "--create", stdin=text)
    assert '" Cost (USD)" is Cost_USD' in tunnel.stderr
    assert 'column Cost_USD is STRING: it is nearly numeric, but holds "n/a"' in tunnel.stderr
    assert list(tunnel.get_column_types("t")) == ["Cost_USD", "a", "A_2", "column_4", "x_y"]
    assert tunnel.run_json("upload", "-", "t", stdin=text)["first_line"] == "header"


def test_first_line_resembling_data_requires_explicit_option(tunnel):
    tunnel.assert_fails(
        "upload", "-", "t", "--create", stdin="1,a\n2,b\n", expected_message="looks like data"
    )
    types = ["--types", "k=DECIMAL(3,1),s=VARCHAR(2)"]
    tunnel("upload", "-", "t", "--create", "--names", "k,s", *types, stdin="1,a\n2,b\n")
    assert tunnel.get_column_types("t") == {"k": "DECIMAL(3,1)", "s": "VARCHAR(2)"}
    tunnel("upload", "-", "u", "--create", "-h", "false", stdin="1,a\n")
    tunnel("upload", "-", "u", stdin="2,\n")
    assert tunnel.download_rows("u") == [(1, "a"), (2, None)]


def test_header_is_not_skipped_as_title(tunnel):
    tunnel("upload", "-", "t", "--create", stdin="name,city\nann,lyon,,\nbob,12,,\n")
    assert tunnel.download_rows("t") == [("ann", "lyon"), ("bob", "12")]
    ambiguous_text = "name,\nann,lyon\nbob,12\ncy,oslo\n"
    tunnel.assert_fails(
        "upload",
        "-",
        "u",
        "--create",
        stdin=ambiguous_text,
        expected_message=["--skip-lines", "--header"],
    )
    assert (
        tunnel.run_json("upload", "-", "u", "--create", "-h", "true", stdin=ambiguous_text)["rows"]
        == 3
    )
    tunnel("upload", "-", "v", "--create", stdin="name,\nann,5\nbob,12\n")
    assert tunnel.get_column_types("v") == {"name": "STRING", "column_2": "BIGINT"}


@pytest.mark.parametrize("suffix", ["", "/p.csv"])
def test_directories_below_common_parent_provide_column_values(tunnel, suffix):
    for day in (1, 2):
        tunnel.write_file(f"run=7/day={day}/p.csv", "s\nx\n")
    tunnel("upload", f"run=7/day=1{suffix}", f"run=7/day=2{suffix}", "t", "--create")
    assert tunnel.download_rows("t") == [("x", 1), ("x", 2)]


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("a.jsonl", '{"a":nan}\n', "line 1: it is not one JSON object"),
        ("a.json", '{\n  "a": 1,\n}\n', "line 1: it is not one JSON object"),
        ("a.csv", '{"a":"x"}\n{"a":"y"}\n', "--format jsonl"),
    ],
)
def test_json_without_columns_is_rejected_with_cause(tunnel, name, text, expected_message):
    tunnel.assert_fails(
        "upload", tunnel.write_file(name, text), "t", "--create", expected_message=expected_message
    )
