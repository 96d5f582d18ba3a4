"""`tunnel stream`, from standard input and from a followed file."""

import gzip
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import suspend_process, wait_until
from python_package import connect, sdk, start_script
from stream_command import (
    FOLLOW,
    append_text,
    assert_numbers,
    follow_until,
    format_rows,
    start_following,
    stop_stream,
    wait_for_rows,
)
from stream_command import create_table as create_table
from stream_command import get_log_path as get_log_path

DISCARD = ["--discard-bad-records", "--bad-file", "bad.csv"]


@pytest.mark.parametrize(
    ("options", "content"),
    [
        ([], 's,n\n"北\n京",1\nx,2'),
        (["--format", "tsv"], '1\t"北\n京"\r\n2\tx\r\n'),
        (["--dialect", "postgres"], "1\t北\\n京\n2\tx\n"),
        (["--charset", "gbk"], '1;"北\n京"\n2;x\n'.encode("gbk")),
        (["--format", "jsonl"], '{"n":1,"s":"北\\n京"}\n{"s":"x","n":2}\n'),
        (["--format", "jsonl"], '[{"n":1,"s":"北\\n京"},\n{"s":"x","n":2}]'),
    ],
)
def test_standard_input_is_read_in_each_text_format(cli, options, content):
    result = cli.run_json("stream", "t", *options, stdin=content)
    assert (result["rows"], result["bad_records"], result["channel"]) == (2, 0, None)
    assert cli.read_with_deltalake("t").to_pylist() == [{"n": 1, "s": "北\n京"}, {"n": 2, "s": "x"}]


def test_large_input_keeps_its_order(cli):
    assert cli.run_json("stream", "t", stdin=format_rows(300_000))["rows"] == 300_000
    assert cli.download_arrow("t")["n"].to_pylist() == list(range(300_000))


def test_rows_are_visible_while_input_stays_open(remote_cli):
    remote_cli("sql", "CREATE TABLE t (n BIGINT, s STRING)")
    process = remote_cli.start("stream", "t", "--json", bufsize=0)
    process.stdin.write(b'1,a\n2,"b\n')
    wait_for_rows(remote_cli, process, 1)
    assert remote_cli.read_with_deltalake("t").to_pylist() == [{"n": 1, "s": "a"}]

    process.stdin.write(b'c"\n3,incompl')
    result, notices = stop_stream(process)
    assert result["rows"] == 2 and "an incomplete record (9 bytes)" in notices
    assert remote_cli.download_rows("t") == [(1, "a"), (2, "b\nc")]


def test_sigterm_commits_before_the_interval_ends(cli, log):
    append_text(log, format_rows(2))
    process = cli.start(*FOLLOW, "--interval", "1h", "--json")
    wait_until(lambda: connect(cli).list_channels("t"))
    assert_numbers(cli, 0)
    append_text(log, format_rows(2, 4))
    result, _ = stop_stream(process)
    assert (result["rows"], result["offset"]) == (4, log.stat().st_size)
    assert_numbers(cli, 4)


def test_stream_stops_exactly_at_a_bad_record_and_continues_once_it_is_fixed(cli, log):
    content = "n,s\n" + format_rows(1000) + "x,bad\n" + format_rows(1001, 1500)
    append_text(log, content)
    message = ["line 1002, column n", "1000 rows were committed"]
    cli.assert_fails(*FOLLOW, expected_message=message, exit_code=3)
    cli.assert_fails(*FOLLOW, expected_message="line 1002, column n")
    assert_numbers(cli, 1000)

    cli.write_file("fixed", content.replace("x,bad", "1000,fixed")).replace(log)
    follow_until(cli, 1500)
    assert_numbers(cli, 1500)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_restart_continues_inside_a_quoted_field_and_a_character(cli, log, encoding):
    content = 's,n\na,1\n"b\n北",2\n'.encode(encoding)
    cut = content.index("北".encode(encoding)[-2:]) + 1
    append_text(log, content[:cut])
    follow_until(cli, 1)
    append_text(log, content[cut:])
    follow_until(cli, 2)
    assert cli.download_rows("t") == [(1, "a"), (2, "b\n北")]


def test_channel_skips_a_replay_of_standard_input_but_not_a_new_input(cli):
    def count_streamed_rows(text):
        return cli.run_json("stream", "t", "--channel", "c", stdin=text)["rows"]

    assert count_streamed_rows("n,s\n" + format_rows(2).strip()) == 2
    assert count_streamed_rows("n,s\n" + format_rows(60_000)) == 59_998
    assert count_streamed_rows("") == 0
    assert count_streamed_rows("n,s\n" + format_rows(60_000)) == 0
    for text in [format_rows(5), format_rows(1) + format_rows(2, 70_000)]:
        cli.assert_fails(
            "stream", "t", "--channel", "c", stdin="n,s\n" + text, expected_message="not repeat"
        )
    assert count_streamed_rows("n,s\n" + format_rows(60_000, 60_002)) == 2
    assert_numbers(cli, 60_002)
    cli.assert_fails(*FOLLOW, expected_message="belongs to standard input")


def test_second_stream_fences_the_first(cli, log):
    client = cli.start_server()
    append_text(log, format_rows(2))
    first = start_following(client)
    wait_for_rows(client, first, 2)
    version = client.run_json("describe", "t")["version"]
    second = start_following(client)
    wait_until(lambda: client.run_json("describe", "t")["version"] > version)
    append_text(log, format_rows(2, 4))
    assert first.wait(60) == 3
    wait_for_rows(client, second, 4)
    stop_stream(second)
    assert_numbers(client, 4)


def test_bad_records_are_appended_up_to_a_limit(cli):
    result = cli.run_json("stream", "t", "--discard-bad-records", stdin="n,s\n1,a\nx,b\n2,c\n")
    assert (result["rows"], result["bad_records"]) == (2, 1)
    assert cli.run_json("show", "bad")["lines"] == ["n,s", "x,b"]

    for text in ["n,s\nx,1\n", "s,n\n2,y\n", "n,s\nz,3\n"]:
        cli("stream", "t", *DISCARD, stdin=text)
    assert (cli.directory / "bad.csv").read_text() == "n,s\nx,1\nz,3\n"
    assert (cli.directory / "bad.2.csv").read_text() == "s,n\n2,y\n"
    assert len((cli.directory / "bad.csv.reasons").read_text().splitlines()) == 2

    limited = ["stream", "t", *DISCARD, "--max-bad-records", 1]
    text = "n,s\nu,\n3,a\nv,\n4,b\n"
    cli.assert_fails(*limited, stdin=text, expected_message="more than 1 bad", exit_code=3)
    assert (cli.directory / "bad.csv").read_text().endswith("z,3\nu,\n")
    assert_numbers(cli, 1, 4)


def test_uncommitted_bad_record_is_not_repeated_after_a_crash(cli, log):
    client = cli.start_server()
    bad_file = cli.directory / "bad.csv"
    append_text(log, "n,s\nx,first\n0,a\n")
    process = start_following(client, *DISCARD)
    wait_for_rows(client, process, 1)
    cli.assert_fails("stream", "t", *DISCARD, expected_message="another stream")
    suspend_process(client.server)
    append_text(log, "y,second\n1,b\n")
    wait_until(lambda: "second" in bad_file.read_text())
    for crashed in [process, client.server]:
        crashed.kill()
        crashed.wait()

    follow_until(cli, 2, *DISCARD)
    assert_numbers(cli, 2)
    assert bad_file.read_text() == "n,s\nx,first\ny,second\n"
    assert len((cli.directory / "bad.csv.reasons").read_text().splitlines()) == 2
    assert not (cli.directory / "bad.csv.undo").exists()


def test_table_is_created_from_the_first_complete_records(tunnel):
    process = tunnel.start("stream", "t", "--create", "--types", "x=DOUBLE", "--json", bufsize=0)
    process.stdin.write(b"n,x,day\n1,2,2025-01-31\n2,2.5,2025-0")
    wait_until(lambda: tunnel.try_run("describe", "t") == 0)
    process.stdin.write(b"2-01\n")
    result, _ = stop_stream(process)
    assert (result["created"], result["rows"]) == (True, 2)
    assert tunnel.get_column_types("t") == {"n": "BIGINT", "x": "DOUBLE", "day": "DATE"}
    assert not tunnel.run_json("stream", "t", "--create", stdin="3,4,2025-02-02")["created"]

    tunnel("stream", "u/p=1", "--create", "--format", "jsonl", stdin='{"a":{"b":1}}\n')
    assert tunnel.download_rows("u") == [({"b": 1}, 1)]


def test_keyed_table_is_upserted(tunnel):
    tunnel("sql", "CREATE TABLE t (n INT PRIMARY KEY, s STRING)")
    tunnel("stream", "t", stdin="1,a\n2,b\n1,c\n")
    assert sorted(tunnel.download_rows("t")) == [(1, "c"), (2, "b")]


def test_unusable_input_is_rejected(cli):
    cli.assert_fails("stream", "missing", stdin="1\n", expected_message="missing")
    cli.assert_fails("stream", "t", stdin=gzip.compress(b"1,a\n"), expected_message="compressed")
    cli.assert_fails("stream", "t", stdin='1,"a\n', expected_message="never closed")
    cli.assert_fails("stream", "t", "--follow", "no/app.csv", expected_message="no directory")
    for options, message in [
        (["--format", "parquet"], "only csv"),
        (["--follow", "."], "not a regular file"),
        (["--bad-file", "b"], "requires --discard-bad-records"),
        (["--follow", "bad.csv", *DISCARD], "another --bad-file"),
    ]:
        cli.assert_fails("stream", "t", *options, expected_message=message, exit_code=2)
    assert_numbers(cli, 0)


def test_python_follows_a_file_until_it_is_stopped(tunnel):
    client = connect(tunnel)
    log = tunnel.write_file("app.jsonl", '{"n":1}\n')
    stop = threading.Event()
    options = {"follow": log, "channel": "c", "interval": 0.01}
    with ThreadPoolExecutor() as executor:
        future = executor.submit(client.stream, "t", create=True, stop=stop, **options)
        try:
            wait_until(lambda: future.done() or tunnel.try_run("describe", "t") == 0)
            append_text(log, '{"n":2}\n')
        finally:
            stop.set()
        result = future.result()
    assert (result.rows, result.created) == (2, True)
    # If the interval ends before the first record is read, a position-only append adds 1.
    assert result.offset - log.stat().st_size in (0, 1)

    append_text(log, '{"n":3}\n{"n":"x"}\n')
    with pytest.raises(sdk.BadDataError, match="line 4.*1 row was committed"):
        client.stream("t", **options)
    assert_numbers(tunnel, 1, 4)


def test_python_commits_before_keyboard_interrupt_propagates(cli, log):
    append_text(log, format_rows(3))
    script = "import tunnel\ntunnel.stream('t', follow='app.csv', channel='c', interval=3600)"
    process = start_script(cli, script)
    wait_until(lambda: connect(cli).list_channels("t"))
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in str(process.communicate(timeout=60)[1])
    assert_numbers(cli, 3)


def test_second_signal_ends_a_stream_that_cannot_commit(cli, log):
    remote_cli = cli.start_server()
    append_text(log, format_rows(1))
    process = start_following(remote_cli, "--retry-for", "1h")
    wait_for_rows(remote_cli, process, 1)
    suspend_process(remote_cli.server)
    append_text(log, format_rows(1, 2))

    def signal_and_poll():
        process.terminate()
        return process.poll() is not None

    # The first repetitions are ignored as duplicates.
    wait_until(signal_and_poll)
    remote_cli.server.send_signal(signal.SIGCONT)
    assert process.returncode == 130 and b"second signal" in process.stderr.read()


@pytest.mark.parametrize(
    ("tail", "options", "expected_notice"),
    [
        ("2", [], "an incomplete record (1 byte)"),
        ("Total\n", ["--skip-footer", 1], "a footer or an incomplete record (6 bytes)"),
    ],
)
def test_uncommitted_tail_is_reported(cli, log, tail, options, expected_notice):
    append_text(log, format_rows(2) + tail)
    _, notices = follow_until(cli, 2, *options)
    assert f"app.csv ends with {expected_notice}" in notices
    assert_numbers(cli, 2)


def test_error_names_the_table_that_was_created_from_a_log_line(tunnel):
    options = ["--create", "--format", "text"]
    lines = "a b, c\nd e\n"
    expected_message = ["--names line", 'the table ("a_b", "c") was created']
    tunnel.assert_fails(
        "stream", "t", *options, stdin=lines, expected_message=expected_message, exit_code=3
    )
    tunnel("stream", "u", *options, "--names", "line", stdin=lines)
    assert tunnel.download_column("u") == lines.splitlines()


def test_json_lines_are_not_split_into_the_columns_of_an_existing_table(tunnel):
    tunnel("sql", "CREATE TABLE t (a STRING, b STRING)")
    line = '{"a": "x", "b": "y"}\n'
    for command in [("stream", "t"), ("upload", "-", "t")]:
        for content in [line, '{"a":"x"}\n']:
            tunnel.assert_fails(*command, stdin=content, expected_message="--format jsonl")
    tunnel("stream", "t", "--format", "jsonl", stdin=line)
    tunnel("stream", "t", "--header", "false", stdin=line)
    tunnel("stream", "t", stdin='{"a": 1}\t\n')
    expected_rows = [("x", "y"), ('{"a": "x"', ' "b": "y"}'), ('{"a": 1}', None)]
    assert tunnel.download_rows("t") == expected_rows
