"""Load records: their commits, and what every other operation does to them."""

import pytest
import wire
from load_records import (
    TARGET,
    build_stage_request,
    commit_load,
    get_record,
    prepare_load,
    read_files,
)
from python_package import connect
from store_search import find_paths_with_text
from wire import pb

ERASE_COMMAND = ["vacuum", "t", "--retain", "0s", "--retain-log", "0s", "--yes"]


@pytest.fixture
def client(tunnel):
    remote_cli = tunnel.start_server("--add-store", f"cold={tunnel.directory}/cold")
    remote_cli("sql", "CREATE TABLE t (n BIGINT)")
    return remote_cli


@pytest.fixture
def stub(client):
    return wire.connect(client)


def list_segments(client):
    return sorted(client.directory.glob("*/default/*/_tunnel_loaded_files/*"))


def search_stores(client, text):
    directories = [client.directory / name for name in ("store", "cold")]
    return [path for directory in directories for path in find_paths_with_text(directory, text)]


def assert_commit_fails(stub, request, expected_kind, expected_message):
    kind, message = wire.capture_error(lambda: stub.Commit(request))
    assert kind == expected_kind and expected_message in message, (kind, message)


def test_only_one_of_two_concurrent_runs_commits(client, stub):
    winner = prepare_load(stub, "r", [1], value="1", files={"a": "1"})
    loser = prepare_load(stub, "r", [1], value="1", files={"a": "1"})
    other_source = prepare_load(stub, "s", [2], value="2")
    version = stub.Commit(winner).version
    assert_commit_fails(stub, loser, "conflict", "changed during the upload")
    stub.Commit(other_source)
    assert stub.Commit(winner).version == version == get_record(stub, "r").version
    winner.load_update.value = "other"
    assert_commit_fails(stub, winner, "closed", "not with this change")
    assert client.download_column("t") == [1, 2]
    assert client.read_with_deltalake("t").num_rows == 2


@pytest.mark.parametrize("rows", [[], [1]])
@pytest.mark.parametrize("has_key", [False, True])
def test_commit_that_creates_its_table_has_the_record(client, stub, rows, has_key):
    commit_load(stub, "r", value="old")
    outdated = prepare_load(stub, "r", [7], value="outdated")
    schema = stub.Describe(pb.TableRequest(target=TARGET)).schema
    client("sql", "DROP TABLE t")
    assert get_record(stub, "r").revision == 0
    upsert = pb.UpsertOptions(key=["n"]) if has_key else None
    request = pb.CreateUploadRequest(target=TARGET, create=schema, upsert=upsert)
    winner, loser = (
        prepare_load(
            stub, "r", rows, value="1", files={"a": "1"}, session=stub.CreateUpload(request).session
        )
        for _ in range(2)
    )
    assert stub.Commit(winner).version == 0
    assert_commit_fails(stub, loser, "already-exists", "created by another writer")
    assert_commit_fails(stub, outdated, "conflict", "dropped")
    assert len(list_segments(client)) == 1
    commit_load(stub, "r", value="2", files={"b": "1"})
    assert get_record(stub, "r").has_primary_key == has_key
    assert read_files(stub, "r") == {"a": "1", "b": "1"}
    assert client.download_column("t") == rows


def test_invalid_update_commits_nothing(client, stub):
    for options, expected_message in [(["--overwrite"], "`overwrite`"), (["--label=x"], "`label`")]:
        request = prepare_load(stub, "r", [1], session=client.create_session("t", *options))
        assert_commit_fails(stub, request, "invalid", expected_message)
    request = prepare_load(stub, "r", [1])
    for fields, expected_kind, expected_message in [
        ({"name": "a\nb"}, "invalid", "control character"),
        ({"name": "r", "value": "v" * 8193}, "limit", "8192 bytes"),
        ({"name": "r", "page_ids": [1]}, "incomplete", "no intact page"),
        ({"name": "r", "revision": 1}, "conflict", "changed"),
    ]:
        request.load_update.CopyFrom(pb.LoadUpdate(**fields))
        assert_commit_fails(stub, request, expected_kind, expected_message)
    for stage_request, expected_kind in [
        (build_stage_request(request.session, b'[["a"]]'), "invalid"),
        (build_stage_request(request.session, b"[]".ljust(2**20 + 1)), "limit"),
        (pb.StageLoadedFilesRequest(session=request.session, files=b"[]"), "checksum"),
    ]:
        kind, _ = wire.capture_error(lambda r=stage_request: stub.StageLoadedFiles(r))
        assert kind == expected_kind
    assert len(client.run_json("history", "t")) == 1


def test_restore_sets_records_back_and_forward_and_fails_a_running_load(client, stub):
    earlier_version = commit_load(stub, "r", [1], value="1", files={"a": "1"})
    commit_load(stub, "r", [2], value="2", files={"a": "2", "b": "2"})
    later_version = commit_load(stub, "s", [3], value="3")
    running = prepare_load(stub, "r", [4], value="4")
    client("vacuum", "t", "--yes")

    client("restore", "t", "--version", earlier_version)
    [record] = stub.ListLoadRecords(pb.TableRequest(target=TARGET)).records
    assert (record.name, record.value) == ("r", "1")
    assert read_files(stub, "r") == {"a": "1"}
    client("restore", "t", "--version", later_version)
    assert read_files(stub, "r") == {"a": "2", "b": "2"}
    assert get_record(stub, "s").value == "3"
    assert_commit_fails(stub, running, "conflict", "restored")
    assert client.download_column("t") == [1, 2, 3]


def test_removing_rows_keeps_the_record_and_marks_it(client, stub):
    for command, is_marked in [
        (["sql", "DELETE FROM t WHERE n = 1"], False),
        (["sql", "TRUNCATE TABLE t"], True),
        (["upload", client.write_numbers("a.csv", [5]), "t", "--overwrite"], True),
        (["sql", "DROP TABLE t; UNDROP TABLE t"], False),
    ]:
        version = commit_load(stub, "r", [1], value="1", files={"a": "1"})
        client(*command)
        record = get_record(stub, "r")
        assert (record.value, record.version) == ("1", version)
        assert record.overwritten_version == (version + 1 if is_marked else 0)
        assert record.has_overwrite_rows == ("--overwrite" in command)
        assert read_files(stub, "r") == {"a": "1"}


def test_record_survives_a_move_a_vacuum_and_a_log_cleanup(tunnel, client, stub):
    files = {f"{index}.csv": "1" for index in range(12)}
    for name in list(files)[:-1]:
        commit_load(stub, "r", files={name: "1"})
    running = prepare_load(stub, "r", [1], value="1", files={"11.csv": "1"})
    client("migrate", "table", "t", "--to", "cold")
    client(*ERASE_COMMAND)
    stub.Commit(running)
    client(*ERASE_COMMAND)
    assert len(client.run_json("history", "t")) == 1

    new_stub = wire.connect(tunnel.start_server("--add-store", f"cold={tunnel.directory}/cold"))
    assert read_files(new_stub, "r") == files
    assert len(list_segments(client)) == get_record(new_stub, "r").page_count <= 4


def test_vacuum_erases_what_a_record_no_longer_has(client, stub):
    commit_load(stub, "r", value="first-secret", files={"second-secret": "", "third-secret": ""})
    commit_load(stub, "r", value="fourth-secret")
    [kept] = client.run_json(*ERASE_COMMAND)["kept"]
    assert kept["reason"] == "load_records" and "(r)" in kept["message"]
    assert not search_stores(client, "first-secret")
    assert search_stores(client, "second-secret")
    client("loads", "forget", "t", "r", "--file", "second-secret")
    client(*ERASE_COMMAND)
    assert not search_stores(client, "second-secret")
    assert read_files(stub, "r") == {"third-secret": ""}
    assert get_record(stub, "r").value == "fourth-secret"
    client("loads", "forget", "t", "r")
    assert client.run_json(*ERASE_COMMAND)["kept"] == []
    assert not search_stores(client, "secret")

    commit_load(stub, "r", value="secret", files={"secret": ""})
    client("sql", "DROP TABLE t")
    client(*ERASE_COMMAND)
    assert not search_stores(client, "secret")


def test_check_reports_a_damaged_list_of_files(client, stub):
    commit_load(stub, "r", [1], files={"a": "1"})
    [segment] = list_segments(client)
    segment.write_text('[["b", "1"]]')
    for problem in ["does not match its checksum", "is missing"]:
        client.assert_fails("loads", "list", "t", "r", expected_message=problem)
        assert client.try_run("check", "t") == 1
        assert f"{segment.name} {problem}" in client.stdout.decode()
        assert client.download_column("t") == [1]
        segment.unlink(missing_ok=True)
    client("loads", "forget", "t", "r")


def test_many_files_take_little_space_in_the_log(client, stub):
    files = {f"landing/{index:06}.csv": f"{index:032x}" for index in range(100_000)}
    commit_load(stub, "r", [1], files=files)
    python_client = connect(client)
    assert python_client.list_loaded_files("t", "r") == list(files)
    python_client.forget_loaded_files("t", "r", [files.popitem()[0]])
    segments = list_segments(client)
    commit_load(stub, "r", [2], files={"new.csv": ""})
    assert read_files(stub, "r") == files | {"new.csv": ""}
    [new_segment] = set(list_segments(client)) - set(segments)
    entries = client.directory.glob("store/default/*/_delta_log/*.json")
    assert all(path.stat().st_size < 8192 for path in [new_segment, *entries])
