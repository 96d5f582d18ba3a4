"""`tunnel stream --follow`, when the file is rotated, replaced or truncated."""

import gzip
import os
import random
import shutil
import signal
import threading

import pytest
from harness import suspend_process, wait_until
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


def compress_file(path):
    """Replaces `path` with an archive that has its modification time, as logrotate does."""
    archive = path.with_name(f"{path.name}.gz")
    archive.write_bytes(gzip.compress(path.read_bytes()))
    shutil.copystat(path, archive)
    path.unlink()


def wait_for_clock_tick(path):
    """Waits until a file that is written next has a later modification time than `path`."""
    probe = path.with_name("clock")

    def has_ticked():
        probe.touch()
        return probe.stat().st_mtime_ns > path.stat().st_mtime_ns

    wait_until(has_ticked)


def copy_and_truncate(path):
    shutil.copy(path, path.with_name(f"{path.name}.1"))
    path.write_text("")


def test_rotated_file_is_finished_before_its_successor(cli, log):
    process = start_following(cli)
    append_text(log, "n,s\n" + format_rows(2))
    wait_for_rows(cli, process, 2)
    rotated = log.rename(log.with_name("app.csv.1"))
    log.touch()
    append_text(rotated, format_rows(2, 3))
    wait_for_rows(cli, process, 3)
    append_text(rotated, "3,no line end")
    append_text(log, "s,n\nanother header,4\n")
    wait_for_rows(cli, process, 5)

    append_text(rotated, "\n99,late\n")
    append_text(log, "x,5\n")
    assert "still writes to the rotated file" in stop_stream(process)[1]
    rotated.unlink()
    append_text(log, "x,6\n")
    follow_until(cli, 7)
    assert_numbers(cli, 7)


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
@pytest.mark.parametrize("method", ["rename", "copytruncate"])
@pytest.mark.parametrize("extension", ["", ".gz"])
def test_no_row_is_lost_over_two_rotations(cli, log, extension, method, is_running):
    def rotate():
        for index in [2, 1]:
            if (older := log.with_name(f"app.csv.{index}{extension}")).exists():
                older.rename(log.with_name(f"app.csv.{index + 1}{extension}"))
        if method == "rename":
            log.rename(log.with_name("app.csv.1"))
        else:
            shutil.copy(log, log.with_name("app.csv.1"))
        wait_for_clock_tick(log.with_name("app.csv.1"))
        log.write_text("n,s\n")
        if extension:
            compress_file(log.with_name("app.csv.1"))

    append_text(log, "n,s\n-1,before the first run\n")
    rotate()
    append_text(log, format_rows(3))
    process = start_following(cli)
    wait_for_rows(cli, process, 3)
    if is_running:
        suspend_process(process)
    else:
        stop_stream(process)

    for start in [3, 6]:
        append_text(log, format_rows(start, start + 3))
        rotate()
    append_text(log, format_rows(9, 30))
    if is_running:
        process.send_signal(signal.SIGCONT)
    else:
        process = start_following(cli)
    wait_for_rows(cli, process, 30)
    stop_stream(process)
    assert_numbers(cli, 30)


def test_restart_fails_by_name_until_the_rotated_file_is_restored(cli, log):
    append_text(log, format_rows(2))
    follow_until(cli, 2)
    append_text(log, format_rows(2, 4))
    backup = log.rename(cli.write_file("backup/app.csv", ""))
    wait_for_clock_tick(backup)
    next_rotated = cli.write_file("app.csv.1", format_rows(4, 6))
    log.write_text(format_rows(6, 9))
    cli.assert_fails(*FOLLOW, expected_message=['"app.csv"', "no longer", "channel drop"])

    wait_for_clock_tick(next_rotated)
    restored = shutil.copy(backup, log.with_name("app.csv.2"))
    cli.assert_fails(*FOLLOW, expected_message=["app.csv.2 was modified after app.csv.1"])
    shutil.copystat(backup, restored)
    follow_until(cli, 9)
    assert_numbers(cli, 9)


@pytest.mark.parametrize("backup_name", [None, "app.csv.bak"])
def test_file_that_an_editor_replaces_is_not_loaded_again(cli, log, backup_name):
    append_text(log, format_rows(3) + "3,incompl")
    process = start_following(cli)
    wait_for_rows(cli, process, 3)
    if backup_name:
        log.rename(log.with_name(backup_name))
    cli.write_file("edited", format_rows(5)).replace(log)
    wait_for_rows(cli, process, 5)
    stop_stream(process)
    assert cli.download_rows("t") == [(n, f"row {n}") for n in range(5)]


def test_archive_is_found_although_its_modification_time_precedes_the_last_write(cli, log):
    append_text(log, format_rows(2))
    follow_until(cli, 2)
    append_text(log, format_rows(2, 4))
    copy_and_truncate(log)
    compress_file(log.with_name("app.csv.1"))
    os.utime(log.with_name("app.csv.1.gz"), (1, 1))
    append_text(log, format_rows(4, 6))
    follow_until(cli, 6)
    assert_numbers(cli, 6)


def test_record_that_copytruncate_splits_is_joined(cli, log):
    process = start_following(cli, "--format", "jsonl")
    log.touch()
    wait_for_clock_tick(log)
    append_text(log, '{"n":0}\n{"n":1,"s":"a')
    wait_for_rows(cli, process, 1)
    copy_and_truncate(log)
    append_text(log, '[b"}\n{"n":2}\n')
    wait_for_rows(cli, process, 3)
    stop_stream(process)
    append_text(log, '{"n":3}\n')
    follow_until(cli, 4, "--format", "jsonl")
    assert cli.download_rows("t") == [(0, None), (1, "a[b"), (2, None), (3, None)]


def test_file_without_a_header_is_rejected_after_a_reordering_header(cli, log):
    append_text(log, "s,n\n10,0\n")
    follow_until(cli, 1)
    copy_and_truncate(log)
    append_text(log, "11,1\n")
    for _ in range(2):
        cli.assert_fails(*FOLLOW, expected_message=["has no header", "--names"])
    follow_until(cli, 2, "--names", "s,n")
    assert cli.download_rows("t") == [(0, "10"), (1, "11")]


def test_each_target_of_a_symbolic_link_is_read(cli, log):
    for index in range(3):
        target = cli.write_file(f"app-{20250101 + index}.csv", format_rows(index, index + 1))
        log.unlink(missing_ok=True)
        log.symlink_to(target)
        if index == 0:
            follow_until(cli, 1)
    follow_until(cli, 3)
    assert_numbers(cli, 3)


def test_truncated_file_is_read_from_its_start(cli, log):
    process = start_following(cli)
    # Without O_APPEND, the writer leaves a hole at the start of the truncated file.
    with log.open("wb", buffering=0) as writer:
        writer.write(format_rows(2).encode())
        wait_for_rows(cli, process, 2)
        log.write_text("")
        writer.write(format_rows(2, 4).encode())
    wait_for_rows(cli, process, 4)
    assert "was truncated" in stop_stream(process)[1]

    log.write_text(format_rows(4, 1000))
    assert "was truncated" in follow_until(cli, 1000)[1]
    log.write_text(log.read_text().replace("999,row", "999,edited row"))
    cli.assert_fails(*FOLLOW, expected_message="was changed before byte")
    assert_numbers(cli, 1000)


def test_kills_and_rotations_lose_and_repeat_nothing(cli, log):
    client = cli.start_server()
    generator = random.Random(1)
    round_count = 8
    append_text(log, "n,s\n")
    for round_index in range(round_count):
        start = 100 * round_index
        process = start_following(client, "--discard-bad-records")
        append_text(log, format_rows(start, start + 50))
        wait_for_rows(client, process, start + 50)
        append_text(log, f"bad {round_index},\n" + format_rows(start + 50, start + 100))
        if generator.random() < 0.4:
            log.rename(log.with_name(f"app.csv-{20250101 + round_index}"))
            append_text(log, "n,s\n")
        threading.Event().wait(generator.random() * 0.08)
        process.kill()
        process.wait()
    append_text(log, format_rows(100 * round_count, 100 * round_count + 1))
    follow_until(client, 100 * round_count + 1, "--discard-bad-records")
    assert_numbers(client, 100 * round_count + 1)
    expected_lines = ["n,s", *(f"bad {index}," for index in range(round_count))]
    assert client.run_json("show", "bad")["lines"] == expected_lines
