"""Dialect detection and text options, on variants of real-world files."""

import datetime as dt

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

CLEAN_CSV = (
    "item no,name,price,sold,day\n1,Tea,2.50,true,2025-03-14\n2,Café,1234.75,false,2025-12-25\n"
)
EXPECTED_ROWS = [(1, "Tea", 2.5, True, "2025-03-14"), (2, "Café", 1234.75, False, "2025-12-25")]
SEMICOLONS = CLEAN_CSV.replace(",", ";")
EQUIVALENT_VARIANTS = {
    "bom": b"\xef\xbb\xbf" + CLEAN_CSV.encode(),
    "utf-16": CLEAN_CSV.encode("utf-16"),
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "no last line end": CLEAN_CSV[:-1],
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "bars": CLEAN_CSV.replace(",", "|"),
    "spaces after commas": CLEAN_CSV.replace(",", ", "),
    "separator hint": "sep=;\n" + SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "empty rows": "\n" + CLEAN_CSV.replace("\n", "\n\n"),
    "title": "Sales report,,,,\n,,,,\n" + CLEAN_CSV,
    "notes": "# Exported: today\n# Source: shop\n" + CLEAN_CSV,
    "trailing separator": CLEAN_CSV.replace("\n", ",\n"),
    "all quoted": '"' + CLEAN_CSV.replace(",", '","').replace("\n", '"\n"')[:-1],
    "spaces around numbers": CLEAN_CSV.replace("2.50", " 2.50 "),
    "capitals": CLEAN_CSV.replace("true", "TRUE").replace("false", "False"),
    "dates": CLEAN_CSV.replace("2025-03-14", "14.03.2025").replace("2025-12-25", "25 Dec 2025"),
}
CREATE_TABLE = (
    "CREATE TABLE t (item_no INT, name STRING, price DECIMAL(9,2), sold BOOLEAN, day DATE)"
)


@pytest.mark.parametrize("variant", EQUIVALENT_VARIANTS)
def test_variant_loads_same_rows_as_clean_file(tunnel, variant):
    path = tunnel.write_file("a.csv", EQUIVALENT_VARIANTS[variant])
    tunnel("sql", CREATE_TABLE)
    assert tunnel.run_json("upload", path, "t")["first_line"] == "header"
    tunnel("upload", path, "created", "--create")
    assert tunnel.download_rows("t") == tunnel.download_rows("created") == EXPECTED_ROWS


def test_header_matching_ignores_case_order_and_spacing(tunnel):
    tunnel("sql", CREATE_TABLE)
    tunnel("upload", "-", "t", stdin="DAY, Sold ,Price,name,ItemNo\n2025/3/14,yes,2.5,Tea,1\n")
    assert (
        tunnel.run_json("upload", "-", "t", stdin=CLEAN_CSV.split("\n", 2)[2])["first_line"]
        == "data"
    )
    assert tunnel.download_rows("t") == EXPECTED_ROWS
    renamed_header = CLEAN_CSV.replace(CLEAN_CSV.split("\n")[0], "a,b,c,d,e")
    tunnel("upload", "-", "t", "-h", "true", "--overwrite", stdin=renamed_header)
    assert tunnel.download_rows("t") == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("text", "expected_message", "options"),
    [
        (
            CLEAN_CSV.replace("2025-03-14", "04/05/2025"),
            "--date-format-pattern",
            ["-dfp", "dd/MM/yyyy"],
        ),
        (CLEAN_CSV.replace("2.50", '"1,234"'), "--decimal-separator", ["--decimal-separator", "."]),
        (CLEAN_CSV.encode("cp1252"), "line 3: its bytes are not UTF-8", ["-c", "windows-1252"]),
        (CLEAN_CSV.encode("utf-16-le"), "--charset", ["-c", "utf-16le"]),
        (CLEAN_CSV.replace("name", "title"), "--header", ["-h", "true", "-ss", "false"]),
        (CLEAN_CSV.replace("Tea", "Tea,green"), "line 2: it has 6 fields", ["-dbr", "true"]),
        (CLEAN_CSV.replace("Tea", '"T\\"ea"'), "--escape", ["--escape", "\\"]),
        (CLEAN_CSV.replace("Tea", '"Tea'), "line 2: a quote is opened", ["--quote", "none"]),
        (CLEAN_CSV + CLEAN_CSV, "line 4: it repeats the header", ["-dbr", "true"]),
        ("a,b,c,d,e\n" + CLEAN_CSV, "--skip-lines", ["--skip-lines", "1"]),
    ],
)
def test_ambiguous_file_error_names_resolving_option(tunnel, text, expected_message, options):
    tunnel("sql", CREATE_TABLE)
    tunnel.assert_fails(
        "upload", tunnel.write_file("a.csv", text), "t", expected_message=expected_message
    )
    assert (
        tunnel.download_rows("t") == []
        and tunnel.run_json("upload", "a.csv", "t", *options)["rows"] >= 1
    )


def test_invalid_bytes_for_charset_report_line(tunnel):
    path = tunnel.write_file("a.csv", "s\n北区\n".encode("gbk") + b"\x81\n")
    tunnel.assert_fails(
        "upload", path, "t", "--create", "-c", "gbk", expected_message=["line 3", "--charset"]
    )


@pytest.mark.parametrize("block_size", ["0.000001", "0.6", "64"])
def test_multiline_and_unbalanced_quotes_parse_at_any_block_size(tunnel, block_size):
    memos = ["top\n7,decoy\n8,decoy", 'pipe 3" wide', 'q"\n9,z', "plain", 'rod 5" long'] * 30_000

    def quote_field(memo):
        return '"' + memo.replace('"', '""') + '"' if "\n" in memo else memo

    text = "k,memo\n" + "".join(f"{k},{quote_field(memo)}\n" for k, memo in enumerate(memos))
    tunnel("upload", tunnel.write_file("a.csv", text), "t", "--create", "-bs", block_size)
    assert tunnel.download_rows("t") == list(enumerate(memos))


@pytest.mark.parametrize("late_row", ["black;white", "a|b", "a\tb"])
def test_late_line_does_not_change_single_column_dialect(tunnel, late_row):
    tunnel(
        "upload", tunnel.write_file("a.csv", f"colour\nred\nteal\n{late_row}\n"), "t", "--create"
    )
    tunnel("upload", "a.csv", "t")
    assert tunnel.download_column("t") == ["red", "teal", late_row] * 2


def test_maxcompute_command_lines_work_unchanged(tunnel):
    tunnel("sql", "CREATE TABLE t (k INT, s STRING, at DATETIME) PARTITIONED BY (p STRING)")
    tunnel.write_file("log.txt", 'k||s||at\r\n1||"a"||2025.01.31 10:00\r\n2||NULL||NULL\r\n')
    upload = ["u", "log.txt", 't/p="b1"', "-fd", "||", "-rd", "\\r\\n", "-h", "true", "-ni", "NULL"]
    upload += ["-dfp", "yyyy.MM.dd HH:mm", "-t", 2, "-bs", 100, "-cp", "false", "-qn", "q", "-time"]
    tunnel.assert_fails(*upload, expected_message=["starts with a quote", "--csv-format"])
    assert tunnel.run_json(*upload, "-cf", "false", "-s", "only")["committed"] is False
    tunnel(*upload, "-cf", "false", "-s", "true", "-sd", "sessions", "-acp", "true", "-ss", "true")
    assert "no effect" in tunnel.stderr and "took" in tunnel.stderr
    tunnel("d", "t/p=b1", "out.txt", "-fd", "\\u0001", "-cf", "false", "-ni", "\\N", "-cn", "s,k")
    assert (tunnel.directory / "out.txt").read_text() == '"a"\x011\n\\N\x012\n'
    assert len(tunnel.run_json("show", "history", "-sd", "sessions")) == 1


def test_non_strict_schema_pads_short_rows_and_truncates_long_rows(tunnel):
    tunnel("sql", "CREATE TABLE t (a INT, b STRING)")
    tunnel("upload", "-", "t", "-ss", "false", "-ni", "-", stdin="1,x\n2\n3,y,extra\n")
    assert tunnel.download_rows("t") == [(1, "x"), (2, None), (3, "y")]


def test_local_times_in_dst_gap_or_overlap(tunnel):
    tunnel(
        "sql",
        "CREATE TABLE l (at DATETIME); CREATE TABLE i (at TIMESTAMP); CREATE TABLE d (at DATE)",
    )
    spring = [f"2025-03-30 0{hour}:30:00" for hour in (1, 2, 3)]
    berlin = ["-tz", "Europe/Berlin"]
    path = tunnel.write_file("a.csv", "\n".join(["at", *spring]))
    tunnel("upload", path, "l", *berlin)
    assert tunnel.download_column("l") == spring
    tunnel.assert_fails("upload", path, "i", *berlin, expected_message=["line 3", "gap"])
    tunnel("upload", path, "i", *berlin, "-dbr", "true")
    autumn = "at\n2025-10-26 02:15:00+02\n2025-10-26 02:15:00+01\n2025-10-26 02:15:00\n"
    tunnel("upload", "-", "i", *berlin, "--repeated-hour", "earlier", stdin=autumn)
    assert [at[11:] for at in tunnel.download_column("i")] == [
        f"{time}:00Z" for time in ("00:30", "01:30", "00:15", "01:15", "00:15")
    ]
    tunnel("upload", "-", "d", "-tz", "America/Sao_Paulo", stdin="2017-10-15\n")
    assert tunnel.download_column("d") == ["2017-10-15"]
    tunnel.with_env(TZ="Asia/Tokyo")("upload", path, "i", "--overwrite")
    assert tunnel.download_column("i") == [f"{at}Z" for at in spring]
    tunnel("upload", path, "i")
    assert "taken as UTC" in tunnel.stderr


def test_extreme_dates_round_trip_from_text_and_int96(tunnel):
    tunnel(
        "upload", "-", "t", "--create", stdin="until\n9999-12-31T12:00:00Z\n1500-06-01T00:00:00Z\n"
    )
    extreme_dates = pa.table({"until": [dt.datetime(9999, 12, 31, 12), dt.datetime(1500, 6, 1)]})
    pq.write_table(
        extreme_dates, tunnel.directory / "a.parquet", use_deprecated_int96_timestamps=True
    )
    tunnel("upload", "a.parquet", "t")
    seconds = [
        micros // 10**6 for micros in tunnel.download_arrow("t")["until"].cast("int64").to_pylist()
    ]
    assert seconds == [253402257600, -14818723200] * 2


def test_decimal_comma_is_detected_only_from_fractional_column(tunnel):
    tunnel("sql", "CREATE TABLE t (item STRING, qty INT, price DECIMAL(18,3))")
    text = "item\tqty\tprice\n1,2\t5\t1,250\n"
    tunnel.assert_fails("upload", "-", "t", stdin=text, expected_message="--decimal-separator")
    tunnel("upload", "-", "u", "--create", stdin=text)
    assert tunnel.download_rows("u") == [("1,2", 5, "1,250")]
    tunnel("upload", "-", "t", stdin=text + "3\t6\t2,5\n")
    assert "taken as decimal marks" in tunnel.stderr
    assert tunnel.download_rows("t") == [("1,2", 5, 1.25), ("3", 6, 2.5)]


@pytest.mark.parametrize("repeated_header", ["\ufeffname,café", "NAME,Café", "NAME,CAFÉ"])
def test_repeated_header_is_detected_despite_case_or_bom(tunnel, repeated_header):
    path = tunnel.write_file("a.csv", f"name,café\nann,x\n{repeated_header}\nbob,y\n")
    tunnel.assert_fails(
        "upload", path, "t", "--create", expected_message="line 3: it repeats the header"
    )


def test_blank_lines_in_single_column_are_counted(tunnel):
    tunnel("upload", "-", "t", "--create", stdin="s\na\n\n\nb\n")
    assert "2 rows have no value" in tunnel.stderr
    tunnel("upload", "-", "t", stdin="s\na\n\nb\n")
    assert "1 row has no value" in tunnel.stderr


@pytest.mark.parametrize("terminator", ["\n", "\r\n", ";\n"])
def test_final_newline_is_not_data_with_custom_record_delimiter(tunnel, terminator):
    tunnel("sql", "CREATE TABLE t (a STRING, b STRING)")
    tunnel("upload", tunnel.write_file("a.csv", f"p,x;q,y{terminator}"), "t", "-rd", ";")
    assert tunnel.download_rows("t") == [("p", "x"), ("q", "y")]


def test_header_may_omit_column(tunnel):
    tunnel("sql", "CREATE TABLE t (a INT, b STRING) PARTITIONED BY (p STRING)")
    for options in ([], ["-h", "true"]):
        tunnel.assert_fails(
            "upload", "-", "t", *options, stdin="a,b\n1,x\n", expected_message="t/p=VALUE"
        )
    tunnel("upload", "-", "t", "-ss", "false", stdin="p,a\nx,1\n")
    assert tunnel.download_rows("t") == [(1, None, "x")]


def test_maxcompute_long_options_accept_single_dash(tunnel):
    tunnel("sql", "CREATE TABLE t (k INT, s STRING)")
    path = tunnel.write_file("a.csv", "1,北\nx,y\n".encode("gbk"))
    for overwrite in (["-overwrite"], ["-overwrite", "true"]):
        tunnel("upload", path, "t", "-charset", "gbk", *overwrite, "-discard-bad-records", "true")
    assert tunnel.download_rows("t") == [(1, "北")]


def test_inconsistent_leading_spaces_warn(tunnel):
    tunnel("upload", "-", "t", "--create", stdin='name, city\nann, lyon\nbob,"oslo"\n')
    assert "keeps its leading spaces" in tunnel.stderr


def test_downloaded_directory_with_missing_file_is_rejected(tunnel):
    tunnel("upload", "-", "t", "--create", "--partition-by", "p", stdin="n,p\n1,x\n2,y\n")
    tunnel("download", "t", "out/", "--format", "csv")
    next(tunnel.directory.glob("out/p=y/*")).unlink()
    tunnel.assert_fails("upload", "out", "t", expected_message=["_manifest.json", "p=y", "missing"])


def test_double_pipe_is_detected_unless_single_pipe_matches_schema(tunnel):
    tunnel("upload", tunnel.write_file("a.csv", "a||b||c\nx|y||||z\np||q||r\n"), "t", "--create")
    tunnel("upload", tunnel.write_file("b.csv", "u||v||w\n"), "t")
    tunnel("upload", tunnel.write_file("c.csv", "u||w\n"), "t")
    assert tunnel.download_rows("t") == [
        ("x|y", None, "z"),
        ("p", "q", "r"),
        ("u", "v", "w"),
        ("u", None, "w"),
    ]


def test_json_string_number_uses_given_decimal_separator(tunnel):
    tunnel("sql", "CREATE TABLE t (a DOUBLE, d DECIMAL(9,3), list ARRAY<DOUBLE>)")
    path = tunnel.write_file("a.jsonl", '{"a":"1.000","d":"1.000","list":["1.234","1,5",1.25]}\n')
    tunnel("upload", path, "t", "--decimal-separator", ",")
    assert tunnel.download_rows("t") == [(1000, 1000, [1234, 1.5, 1.25])]
