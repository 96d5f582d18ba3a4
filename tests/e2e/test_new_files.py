"""`--new-files` loads each file once, and `--source-column` stores each row's file name."""

import contextlib
import gzip
import json
import os
import random
import shutil
import subprocess
import time

import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
from harness import wait_for_success
from proxies import MarkerProxy

# The server sends it when a session opens: after the new files are determined, and before any is parsed.
MARKER_COLUMN = "marker_column"


def load(cli, *args):
    """`args` are paths, which default to `in`, and options of the form `--name=value`."""
    options = [argument for argument in args if str(argument).startswith("--")]
    paths = [argument for argument in args if argument not in options] or ["in"]
    return cli.run_json("upload", *paths, "t", "--new-files", "--create", *options)


def read_numbers(cli):
    return sorted(cli.download_column("t"))


def write_marked_number(cli, name, number):
    return cli.write_file(name, f"{MARKER_COLUMN}\n{number}\n")


@contextlib.contextmanager
def pause_load_before_parsing(cli):
    """Runs the block while a load is paused, and then fills the yielded dict with its result."""
    cli("sql", f"CREATE TABLE t ({MARKER_COLUMN} BIGINT)")
    proxy = MarkerProxy(cli.url, [MARKER_COLUMN.encode()])
    client = cli.with_env(TUNNEL_ENDPOINT=proxy.url)
    process = client.start("upload", "in", "t", "--new-files", "--json")
    assert proxy.stalled.wait(60)
    result = {}
    yield result
    proxy.released.set()
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr.decode()
    result.update(json.loads(stdout))


def test_each_file_is_loaded_once_whatever_its_name_or_time(tunnel):
    (tunnel.directory / "in").mkdir()
    assert load(tunnel)["up_to_date"]
    assert load(tunnel, "in/*.csv")["up_to_date"]
    for path in ["missing", "missing/*.csv"]:
        tunnel.assert_fails("upload", path, "t", "--new-files", expected_message="no file")
    tunnel.assert_fails("upload", "in", "t", "--new-files", expected_message="there is no table")

    tunnel.write_numbers("in/m.csv", [1])
    assert load(tunnel)["rows"] == 1
    os.utime(tunnel.write_numbers("in/a.csv", [2]), (1, 1))
    tunnel.write_numbers("in/same content.csv", [1])
    tunnel.write_numbers("in/sub/m.csv", [1])
    tunnel.write_numbers(os.fsdecode(b"in/\xff\n.csv"), [3])
    tunnel.write_numbers(os.fsdecode(b"in/\xfe\n.csv"), [4])
    tunnel.write_numbers("in/header.csv", [])
    (tunnel.directory / "in/latest.csv").symlink_to("a.csv")
    assert load(tunnel, "in/?[!a-z].csv")["rows"] == 2
    result = load(tunnel)
    assert (result["rows"], result["already_loaded_files"]) == (3, 3)

    version = result["version"]
    for paths in [["in"], ["./in/*.csv"], ["in/sub"], ["in/a.csv", tunnel.directory / "in"]]:
        assert load(tunnel, *paths)["up_to_date"]
    assert tunnel.run_json("describe", "t")["version"] == version
    assert read_numbers(tunnel) == [1, 1, 1, 2, 3, 4]


def test_touched_renamed_or_copied_file_is_not_new(tunnel):
    landing = tunnel.directory / "in"
    tunnel.write_numbers("in/a.csv", [1])
    tunnel.write_numbers("in/day/b.csv", [2])
    load(tunnel)
    os.utime(landing / "a.csv", (1, 1))
    (landing / "day/b.csv").rename(landing / "c.csv")
    tunnel.write_numbers("in/day/d.csv", [3])
    assert load(tunnel)["rows"] == 1

    other_machine = tunnel.with_env(HOME=str(tunnel.directory / "other home"))
    shutil.copytree(landing, tunnel.directory / "mnt/drop", copy_function=shutil.copy)
    tunnel.write_numbers("mnt/drop/e.csv", [4])
    assert load(other_machine, "mnt/drop")["rows"] == 1
    assert "loaded under another path (3 in all)" in other_machine.stderr
    tunnel.write_numbers("in/e.csv", [4])
    assert load(tunnel)["up_to_date"]
    assert read_numbers(tunnel) == [1, 2, 3, 4]


def test_changed_file_is_reported_until_it_is_reloaded(tunnel):
    path = tunnel.write_numbers("in/a.csv", [1])
    load(tunnel)
    # Neither the size nor the modification time shows this change.
    status = path.stat()
    tunnel.write_numbers("in/a.csv", [2])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    tunnel.write_numbers("in/b.csv", [3])
    expected_message = ['"in/a.csv" changed', "--changed-files"]
    tunnel.assert_fails("upload", "in", "t", "--new-files", expected_message=expected_message)
    assert read_numbers(tunnel) == [1]

    for expected_row_count in [1, 0]:
        result = load(tunnel, "in", "--changed-files=skip")
        assert (result["rows"], result["changed_files"]) == (expected_row_count, ["in/a.csv"])
    assert load(tunnel, "in", "--changed-files=reload")["changed_files"] == ["in/a.csv"]
    assert load(tunnel)["up_to_date"]
    assert read_numbers(tunnel) == [1, 2, 3]


@pytest.mark.parametrize("evidence", ["appended", "sibling", "original is absent"])
def test_change_is_reported_under_another_mount_point(tunnel, evidence):
    tunnel.write_numbers("in/a.csv", [1])
    tunnel.write_numbers("in/b.csv", [2])
    load(tunnel)
    tunnel.write_numbers("mnt/a.csv", [1, 3] if evidence == "appended" else [3])
    if evidence == "sibling":
        tunnel.write_numbers("mnt/b.csv", [2])
    if evidence == "original is absent":
        shutil.rmtree(tunnel.directory / "in")
    tunnel.assert_fails("upload", "mnt", "t", "--new-files", expected_message='"mnt/a.csv" changed')
    assert load(tunnel, "mnt", "--changed-files=reload")["changed_files"] == ["mnt/a.csv"]
    assert load(tunnel, "mnt")["up_to_date"]


def test_directories_may_use_the_same_names(tunnel):
    for number, name in enumerate("abc"):
        tunnel.write_numbers(f"{name}/data.csv", [number])
    assert load(tunnel, "a", "b")["rows"] == 2
    assert load(tunnel, "c")["rows"] == 1
    assert load(tunnel, "c", "b", "a")["up_to_date"]
    assert read_numbers(tunnel) == [0, 1, 2]


def test_distinct_directories_may_have_equal_files(tunnel):
    for day, numbers in enumerate([[1, 2], [3, 3], [4, 5]]):
        for directory, number in zip(["north", "south"], numbers, strict=True):
            tunnel.write_numbers(f"{directory}/{day}.csv", [number])
            assert load(tunnel, directory)["rows"] == 1
            # Only the record shows that the directories differ.
            if day > 0:
                shutil.rmtree(tunnel.directory / directory)
    assert read_numbers(tunnel) == [1, 2, 3, 3, 4, 5]


@pytest.mark.parametrize("evidence", ["incomplete directory", "preserved time"])
def test_possible_copy_is_neither_skipped_nor_loaded_silently(tunnel, evidence):
    original = tunnel.write_numbers("in/2025-03-01/a.csv", [1])
    os.utime(original, (1, 1))
    tunnel.write_numbers("in/2025-03-01/b.csv", [2])
    load(tunnel, "in/2025-03-01")
    directory = "in/2025-03-02" if evidence == "preserved time" else "other"
    copy = tunnel.write_numbers(f"{directory}/a.csv", [1])
    if evidence == "preserved time":
        shutil.copystat(original, copy)
    expected_message = [f'"{directory}/a.csv" has the content of', "--changed-files"]
    tunnel.assert_fails("upload", directory, "t", "--new-files", expected_message=expected_message)
    result = load(tunnel, directory, "--changed-files=skip")
    assert (result["rows"], result["changed_files"]) == (0, [f"{directory}/a.csv"])
    assert load(tunnel, directory, "--changed-files=reload")["rows"] == 1
    assert load(tunnel, directory, "in")["up_to_date"]


@pytest.mark.parametrize("is_partitioned", [False, True])
def test_append_after_an_overwrite_repeats_no_row(tunnel, is_partitioned):
    overwrite = ["upload", "in", "t", "--overwrite=dynamic" if is_partitioned else "--overwrite"]
    prefix = "in/p=" if is_partitioned else "in/"
    tunnel.write_numbers(f"{prefix}1/a.csv", [1])
    load(tunnel)
    # A run with no new file shows that the overwrite had none.
    tunnel(*overwrite)
    assert load(tunnel)["up_to_date"]
    tunnel.write_numbers(f"{prefix}2/b.csv", [2])
    assert load(tunnel)["rows"] == 1

    version = tunnel.run_json(*overwrite)["version"]
    tunnel.write_numbers(f"{prefix}3/c.csv", [3])
    expected_message = ["overwrote", "--if-version"]
    tunnel.assert_fails("upload", "in", "t", "--new-files", expected_message=expected_message)
    load(tunnel, f"--if-version={version}")
    assert read_numbers(tunnel) == [1, 2, 3]


def test_run_that_an_overwrite_overtakes_commits_nothing(tunnel):
    cli = tunnel.start_server()
    write_marked_number(cli, "in/a.csv", 1)
    load(cli)
    write_marked_number(cli, "in/b.csv", 2)
    proxy = MarkerProxy(cli.url, [MARKER_COLUMN.encode()])
    process = cli.with_env(TUNNEL_ENDPOINT=proxy.url).start("upload", "in", "t", "--new-files")
    assert proxy.stalled.wait(60)
    cli("upload", "in", "t", "--overwrite")
    proxy.released.set()
    _, stderr = process.communicate(timeout=120)
    assert process.returncode == 1 and b"overwrote" in stderr
    assert read_numbers(cli) == [1, 2]


def test_large_directory_is_listed_in_name_order(tunnel):
    for number in range(300):
        tunnel.write_numbers(f"in/{number:03}.csv", [number])
    load(tunnel)
    assert tunnel.download_column("t") == list(range(300))
    assert load(tunnel)["already_loaded_files"] == 300


def test_daily_directories_may_have_equal_or_growing_files(tunnel):
    for day, numbers in [("2025-03-01", [1]), ("2025-03-02", [1]), ("2025-03-03", [1, 2])]:
        tunnel.write_numbers(f"in/{day}/stock.csv", numbers)
        assert load(tunnel, f"in/{day}")["rows"] == len(numbers)
    shutil.copytree(tunnel.directory / "in", tunnel.directory / "mnt")
    assert load(tunnel, "mnt/2025-03-02")["up_to_date"]
    assert load(tunnel)["up_to_date"]


def test_incomplete_files_are_left_for_a_later_run(tunnel):
    os.utime(tunnel.write_numbers("in/old.csv", [1]), (1, 1))
    tunnel.write_numbers("in/recent.csv", [2])
    assert load(tunnel, "in", "--min-age=1d")["deferred_files"] == ["in/recent.csv"]

    temporary_path = tunnel.write_numbers("in/a.csv.part", [3])
    tunnel.write_file("in/empty.csv", "")
    with tunnel.write_file("in/open.csv", "n\n4").open("a") as writer:
        result = load(tunnel)
        writer.write("0\n")
    assert result["deferred_files"] == ["in/a.csv.part", "in/empty.csv", "in/open.csv"]
    temporary_path.rename(temporary_path.with_suffix(""))
    tunnel.write_numbers("in/empty.csv", [5])
    assert load(tunnel)["deferred_files"] == []
    assert read_numbers(tunnel) == [1, 2, 3, 5, 40]


def test_file_that_changes_during_a_run_is_left_for_the_next(tunnel):
    cli = tunnel.start_server()
    write_marked_number(cli, "in/a.csv", 1)
    write_marked_number(cli, "in/b.csv", 2)
    with pause_load_before_parsing(cli) as result:
        write_marked_number(cli, "in/b.csv", 20)
    assert (result["rows"], result["deferred_files"]) == (1, ["in/b.csv"])
    load(cli)
    assert read_numbers(cli) == [1, 20]


def test_run_that_loses_a_race_loads_only_the_remaining_files(tunnel):
    cli = tunnel.start_server()
    write_marked_number(cli, "in/a.csv", 1)
    write_marked_number(cli, "in/b.csv", 2)
    with pause_load_before_parsing(cli) as result:
        load(cli, "in/a.csv")
    assert (result["rows"], result["already_loaded_files"]) == (1, 1)
    assert read_numbers(cli) == [1, 2]


def test_killed_and_concurrent_runs_load_each_row_once(backend_cli):
    cli = backend_cli
    command = ["upload", "in", "t", "--new-files", "--create"]
    rng = random.Random(0)
    cli.write_numbers("in/0.csv", range(100))
    start = time.monotonic()
    wait_for_success([cli.start(*command) for _ in range(3)])
    run_seconds = time.monotonic() - start
    for index in range(1, 9):
        cli.write_numbers(f"in/{index}.csv", range(100 * index, 100 * index + 100))
        processes = [cli.start(*command) for _ in range(2)]
        with contextlib.suppress(subprocess.TimeoutExpired):
            processes[0].wait(rng.uniform(0, run_seconds))
        for process in processes:
            process.kill()
            process.communicate()
    cli(*command)
    assert read_numbers(cli) == list(range(900))


def test_only_committed_files_are_recorded(tunnel):
    tunnel("sql", "CREATE TABLE t (n BIGINT)")
    tunnel.write_numbers("in/a.csv", [1])
    version = load(tunnel)["version"]
    tunnel.write_numbers("in/b.csv", ["x"])
    tunnel.assert_fails("upload", "in", "t", "--new-files", expected_message="in/b.csv")
    tunnel.write_numbers("in/b.csv", [2])
    load(tunnel, "in", "--scan=only")
    assert load(tunnel)["rows"] == 1
    tunnel("restore", "t", "--version", version)
    assert load(tunnel)["rows"] == 1

    tunnel("sql", "TRUNCATE TABLE t")
    assert load(tunnel)["up_to_date"]
    assert 'kept the load record "files"' in tunnel.stderr
    tunnel("loads", "forget", "t", "files")
    load(tunnel)
    assert read_numbers(tunnel) == [1, 2]


def test_s3_objects_are_compared_by_content(tunnel, minio, bucket):
    cli = tunnel.with_env(AWS_ENDPOINT_URL=minio.meta.endpoint_url)
    arguments = [f"s3://{bucket}/in", "--source-column=file"]
    assert load(cli, *arguments)["up_to_date"]
    minio.put_object(Bucket=bucket, Key="in/day/a.csv", Body=b"n\n1\n")
    load(cli, *arguments)

    # A multipart upload gives the same content another ETag.
    key = {"Bucket": bucket, "Key": "in/day/a.csv"}
    upload = key | {"UploadId": minio.create_multipart_upload(**key)["UploadId"]}
    etag = minio.upload_part(**upload, PartNumber=1, Body=b"n\n1\n")["ETag"]
    parts = {"Parts": [{"PartNumber": 1, "ETag": etag}]}
    minio.complete_multipart_upload(**upload, MultipartUpload=parts)
    minio.put_object(Bucket=bucket, Key="in/a.csv", Body=b"n\n1\n")
    load(cli, *arguments)
    assert sorted(cli.download_rows("t")) == [(1, "a.csv"), (1, "day/a.csv")]

    minio.put_object(**key, Body=b"n\n2\n")
    cli.assert_fails("upload", arguments[0], "t", "--new-files", expected_message='a.csv" changed')


def test_unsuitable_inputs_and_options_are_rejected(tunnel):
    tunnel.write_numbers("in/a.csv", [1])
    load(tunnel)
    for arguments, expected_message in [
        (["-"], "regular files"),
        ([tunnel.get_location("t")], "Delta table"),
        (["in", "--overwrite"], "--overwrite"),
        (["in", "--expect-rows=1"], "no new file"),
        (["in", "--discard-bad-records", "--bad-file=in/a.csv"], "both an input and the bad file"),
    ]:
        assert tunnel.try_run("upload", arguments[0], "t", *arguments[1:], "--new-files") in (1, 2)
        assert expected_message in tunnel.stderr
    assert read_numbers(tunnel) == [1]


def test_source_column_in_every_format(tunnel):
    tunnel.write_numbers("in/a.csv", [1])
    tunnel("upload", "in", "seed", "--create")
    tunnel("download", "seed", "in/b.xlsx")
    tunnel.write_file("in/c.jsonl.gz", gzip.compress(b'{"n": 1}\n'))
    pq.write_table(pa.table({"n": [1]}), tunnel.directory / "in/d.parquet")
    feather.write_feather(pa.table({"n": [1]}), tunnel.directory / "in/e.arrow")
    long_name = f"{'x' * 200}/{'y' * 200}.csv"
    tunnel.write_numbers(f"in/{long_name}", [1])
    names = ["a.csv", "b.xlsx", "c.jsonl.gz", "d.parquet", "e.arrow", long_name]

    for _ in range(2):
        tunnel("upload", "in", "t", "--create", "--source-column", "file")
    assert tunnel.get_column_types("t") == {"n": "BIGINT", "file": "STRING"}
    assert sorted(tunnel.download_rows("t")) == sorted((1, name) for name in 2 * names)


def test_source_column_with_partitions_evolution_and_upsert(tunnel):
    tunnel.write_file("in/p=1/2024", "n,v\n1,a\n")
    tunnel("upload", "in", "t", "--create")
    arguments = ["t", "--source-column=file"]
    tunnel.assert_fails("upload", "in", *arguments, expected_message="--evolve-schema")
    tunnel("upsert", "in", *arguments, "--key=n", "--evolve-schema", "--new-files")
    tunnel.write_file("in/p=2/b.csv", "2,b\n")
    tunnel("upsert", "in", *arguments, "--key=n", "--new-files", "--header=false")
    rows = tunnel.download_rows("t", "--columns=n,p,file")
    assert sorted(rows) == [(1, 1, "p=1/2024"), (2, 2, "p=2/b.csv")]

    tunnel("upload", "in/p=1/2024", "u", "--create", "--source-column=f", "--partition-by=f")
    assert tunnel.download_rows("u") == [(1, "a", "2024")]


def test_source_column_never_replaces_or_truncates_a_value(tunnel):
    tunnel("sql", "CREATE TABLE t (n BIGINT, file VARCHAR(7))")
    tunnel.write_numbers("too long.csv", [1])
    tunnel.write_file("a.csv", "n,file\n1,x\n")
    tunnel.write_file("a.jsonl", '{"n": 1, "file": "x"}\n')
    for arguments, expected_message in [
        (["too long.csv", "t"], 'the file name "too long.csv"'),
        (["a.csv", "t"], "also --source-column"),
        (["a.csv", "u", "--create"], "also --source-column"),
        (["a.jsonl", "t"], "--source-column sets"),
    ]:
        arguments.append("--source-column=file")
        tunnel.assert_fails("upload", *arguments, expected_message=expected_message)
    for path, column, expected_message in [("-", "file", "is a stream"), ("a.csv", "n", "STRING")]:
        command = ["upload", path, "t", "--source-column", column]
        tunnel.assert_fails(*command, expected_message=expected_message, exit_code=2)
    assert tunnel.download_rows("t") == []


def test_header_without_the_source_column_suggests_the_option(tunnel):
    tunnel.write_file("in/a.csv", "n,v\n1,a\n")
    load(tunnel, "--source-column=file")
    tunnel.assert_fails("upload", "in", "t", expected_message='--source-column "file"')


def test_forget_resolves_a_relative_path_even_of_a_deleted_file(tunnel):
    for number, name in enumerate(["a.csv", "b.csv", "old/c.csv"]):
        tunnel.write_numbers(f"in/{name}", [number])
    (tunnel.directory / "link").symlink_to("in")
    load(tunnel)
    shutil.rmtree(tunnel.directory / "in/old")
    forget = ["loads", "forget", "t", "files"]
    tunnel.assert_fails(*forget, "--file=a.csv", expected_message='no file "a.csv"')
    tunnel(*forget, "--file=in/a.csv", "--file=link/old/c.csv")
    remaining_path = (tunnel.directory / "in/b.csv").resolve()
    assert tunnel.run_json("loads", "list", "t", "files") == [str(remaining_path)]
