"""Damaged and archived session records, conditional commits, and the size of commit requests."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import wire
from wire import pb

CREATE_TABLE = "CREATE TABLE t (n BIGINT)"
SEAL = "blocks/000000/000001.seal"
SHARD = "shards/000000.json"
COMMIT_DECISION = '{"commit":{"user":"local","attempts":{"0":1}}}'


def get_records(client, name="uploads"):
    return client.directory / "store" / "_tunnel" / name


def get_output(client):
    return client.stdout.decode() + client.stderr


def upload(client, rows, *options):
    return client.run_json("upload", "-", "t", "--header=false", *options, stdin=rows)


def stage_block(client, rows, *options):
    session = client.create_session("t", *options)
    client("upload", "-", "t", "--session", session, "--block-id", 0, stdin=rows)
    return session


def commit(client, session, *options):
    return client.run_json("session", "commit", session, "--blocks", 0, *options)


def set_age(directory, seconds):
    modified_at = time.time() - seconds
    for path in directory.rglob("*"):
        os.utime(path, (modified_at, modified_at))


def archive_sessions(client):
    set_age(get_records(client), 60)
    client("session", "list")


def list_staged_files(client, session):
    return list((client.directory / "store").rglob(f"{session}-*.parquet"))


def append_row(stub, number, **options):
    """Uploads one row to table t in a new session, and returns the session and its result."""
    target = pb.Target(project="default", table="t")
    session = stub.CreateUpload(pb.CreateUploadRequest(target=target)).session
    messages = wire.build_block_messages(session, 0, [wire.build_int_batch([number])])
    receipt = stub.WriteBlock(iter(messages))
    return session, stub.Commit(pb.CommitRequest(session=session, receipts=[receipt], **options))


@pytest.mark.parametrize(
    ("state", "record"),
    [
        *(("open", record) for record in ["session.json", SEAL, SHARD, "decision.json"]),
        *(("pending", record) for record in ["session.json", SEAL]),
        *(("published", record) for record in ["session.json", SEAL, "decision.json"]),
        *(("committed", record) for record in ["session.json", SEAL, "outcome.json"]),
    ],
)
def test_damaged_record_affects_only_its_session(tunnel, state, record):
    tunnel("sql", CREATE_TABLE)
    session = stage_block(tunnel, "1\n")
    records = get_records(tunnel) / session
    is_committed = state in ("published", "committed")
    if is_committed:
        commit(tunnel, session)
    if state == "published":
        (records / "outcome.json").unlink()
    if state == "pending":
        (records / "decision.json").write_text(COMMIT_DECISION)
    (records / record).parent.mkdir(exist_ok=True)
    (records / record).write_bytes(b"")

    other_session = stage_block(tunnel, "2\n")
    assert other_session in tunnel("session", "list")
    commit(tunnel, other_session)
    set_age(get_records(tunnel), 60)
    tunnel("vacuum", "--retain", "0s", "--yes")
    assert list_staged_files(tunnel, session)
    for target in [[], ["t"]]:
        assert tunnel.try_run("check", *target) == 1
        output = get_output(tunnel)
        assert record in output and f"tunnel session abort {session}" in output

    if is_committed:
        tunnel.assert_fails("session", "abort", session, expected_message="committed as version 1")
    else:
        tunnel("session", "abort", session)
    assert not records.exists()
    tunnel("vacuum", "--retain", "0s", "--yes")
    assert bool(list_staged_files(tunnel, session)) == is_committed
    assert tunnel.download_column("t") == ([1, 2] if is_committed else [2])


def test_damaged_record_does_not_exhaust_quota(tunnel):
    tunnel("sql", CREATE_TABLE)
    session = tunnel.create_session("t")
    (get_records(tunnel) / session / "session.json").write_text("{")
    server = tunnel.start_server(config="[limits]\nopen_sessions = 2\n")
    for number in range(5):
        upload(server, f"{number}\n")
    assert server.try_run("check") == 1 and session in get_output(server)
    server("session", "abort", session)


def test_archived_session_answers_repeated_requests_for_a_week(tunnel):
    tunnel("sql", CREATE_TABLE)
    session = stage_block(tunnel, "1\n")
    result = commit(tunnel, session)
    status = tunnel.run_json("session", "show", session)
    aborted_session = stage_block(tunnel, "2\n")
    tunnel("session", "abort", aborted_session)
    files = list_staged_files(tunnel, session)
    archive_sessions(tunnel)
    assert len(list(get_records(tunnel, "ended-uploads").iterdir())) == 1

    assert commit(tunnel, session) == result
    assert tunnel.run_json("session", "show", session)["blocks"] == status["blocks"]
    assert tunnel.run_json("session", "show", aborted_session)["state"] == "aborted"
    resend = ["upload", "-", "t", "--session", session, "--block-id", 0]
    tunnel(*resend, stdin="1\n")
    tunnel(*resend, "--compress", "zstd", stdin="1\n")
    tunnel.assert_fails(*resend, stdin="3\n", expected_message="other rows")
    tunnel.assert_fails("session", "abort", session, expected_message="committed as version 1")
    assert not get_records(tunnel).exists()
    assert list_staged_files(tunnel, session) == files and tunnel.download_column("t") == [1]

    set_age(get_records(tunnel, "ended-uploads"), 8 * 86_400)
    tunnel("session", "list")
    tunnel.assert_fails("session", "show", session, expected_message="there is no session")


@pytest.mark.corrupts_store
def test_archived_session_reveals_lost_log_entry(tunnel):
    tunnel("sql", CREATE_TABLE)
    commit(tunnel, stage_block(tunnel, "1\n"))
    archive_sessions(tunnel)
    assert not get_records(tunnel).exists()
    os.unlink(f"{tunnel.get_location('t')}/_delta_log/{1:020}.json")
    assert tunnel.try_run("check") == 1 and "lost version 1" in get_output(tunnel)


def test_damaged_archive_line_affects_only_its_session(tunnel):
    tunnel("sql", CREATE_TABLE)
    sessions = [stage_block(tunnel, f"{number}\n") for number in range(2)]
    results = [commit(tunnel, session) for session in sessions]
    archive_sessions(tunnel)
    [archive] = get_records(tunnel, "ended-uploads").iterdir()
    archive.write_bytes(archive.read_bytes()[:-20])

    assert commit(tunnel, sessions[0]) == results[0]
    tunnel("vacuum", "--retain", "0s", "--yes")
    assert tunnel.try_run("check") == 1 and sessions[1] in get_output(tunnel)
    tunnel.assert_fails("session", "abort", sessions[1], expected_message="committed as version 2")
    assert commit(tunnel, sessions[0]) == results[0]


def test_session_whose_txn_expired_is_not_published_again(tunnel):
    tunnel("sql", CREATE_TABLE)
    sessions = [
        stage_block(tunnel, "0\n", *options) for options in [[], ["--overwrite"], ["--label=a"], []]
    ]
    # The first session's rows are overwritten, and the last session's commit is conditional.
    results = [commit(tunnel, session) for session in sessions[:-1]]
    results.append(commit(tunnel, sessions[-1], "--if-version", 3))
    # A future modification time keeps the session from being archived.
    set_age(get_records(tunnel), -3600)
    stub = wire.connect(tunnel.start_server())
    # Concurrent commits would share versions.
    for number in range(1, 230):
        append_row(stub, number)
    for session, result in zip(sessions, results, strict=True):
        (get_records(tunnel) / session / "outcome.json").unlink()
        repeated_result = commit(tunnel, session)
        assert [repeated_result[key] for key in ("version", "rows", "duplicate")] == [
            result["version"],
            1,
            False,
        ]
    assert tunnel.run_json("describe", "t")["version"] == 233
    assert tunnel.download_column("t").count(0) == 3


@pytest.mark.parametrize("creates_table", [False, True])
@pytest.mark.parametrize("action", ["abort", "expire"])
def test_records_that_predate_a_commit_do_not_delete_its_files(tunnel, action, creates_table):
    if creates_table:
        target = pb.Target(project="default", table="t")
        tunnel("sql", "CREATE TABLE template (n BIGINT)")
        stub = wire.connect(tunnel.start_server())
        schema = stub.Describe(pb.TableRequest(target=pb.Target(table="template"))).schema
        session = stub.CreateUpload(pb.CreateUploadRequest(target=target, create=schema)).session
        stub.WriteBlock(iter(wire.build_block_messages(session, 0, [wire.build_int_batch([1])])))
    else:
        tunnel("sql", CREATE_TABLE)
        session = stage_block(tunnel, "1\n")
    records = get_records(tunnel) / session
    backup = shutil.copytree(records, tunnel.directory / "backup")
    message = f"committed as version {commit(tunnel, session)['version']}"
    shutil.rmtree(records)
    shutil.copytree(backup, records)

    if action == "abort":
        tunnel.assert_fails("session", "abort", session, expected_message=message)
    else:
        record = json.loads((records / "session.json").read_text())
        (records / "session.json").write_text(json.dumps(record | {"created_at": 0}))
        set_age(records, 2 * 86_400)
        tunnel("vacuum", "--retain", "0s", "--yes")
    assert tunnel.run_json("session", "show", session)["state"] == "committed"
    tunnel.assert_fails("session", "commit", session, "--blocks", 1, expected_message=message)
    assert tunnel.download_column("t") == [1]


def test_block_of_records_that_predate_a_commit_does_not_replace_its_file(tunnel):
    tunnel("sql", CREATE_TABLE)
    session = tunnel.create_session("t")
    records = get_records(tunnel) / session
    backup = shutil.copytree(records, tunnel.directory / "backup")
    upload_block = ["upload", "-", "t", "--session", session, "--block-id", 0]
    tunnel(*upload_block, stdin="1\n")
    commit(tunnel, session)
    shutil.rmtree(records)
    shutil.copytree(backup, records)

    tunnel.assert_fails(*upload_block, stdin="2\n", expected_message="was already committed")
    assert tunnel.download_column("t") == [1]


def test_conditional_commit_takes_effect_only_as_next_version(tunnel):
    tunnel("sql", CREATE_TABLE)
    replicas = [tunnel.start_server(), tunnel.start_server()]
    stubs = [wire.connect(replica) for replica in replicas]

    def try_append(number):
        try:
            return append_row(stubs[number % 2], number, if_version=0)[1].version
        except grpc.RpcError as error:
            return dict(error.trailing_metadata())["tunnel-kind"]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(try_append, range(8)))
    assert results.count(1) == 1 and results.count("conflict") == 7

    for if_version in [0, 2]:
        session = stage_block(tunnel, "9\n")
        message = f"is at version 1, but `if_version` requires version {if_version}"
        request = pb.CommitRequest(session=session, blocks=[0], if_version=if_version)
        for stub in stubs:
            kind, details = wire.capture_error(lambda s=stub, r=request: s.Commit(r))
            assert kind == "conflict" and message in details
        assert not list_staged_files(tunnel, session)

    sessions = [stage_block(tunnel, "9\n", "--label", "nine") for _ in range(2)]
    requests = [pb.CommitRequest(session=session, blocks=[0], if_version=1) for session in sessions]
    result = stubs[0].Commit(requests[0])
    assert result.version == 2 and stubs[1].Commit(requests[0]) == result
    assert stubs[1].Commit(requests[1]).duplicate


@pytest.mark.parametrize("partitioning", ["", " PARTITIONED BY (p STRING)"])
def test_label_conflicts_after_empty_overwrite(tunnel, partitioning):
    tunnel("sql", CREATE_TABLE + partitioning)
    rows = "1,a\n" if partitioning else "1\n"
    upload(tunnel, rows, "--label", "first")
    upload(tunnel, "", "--overwrite=all", "--allow-empty")
    command = ["upload", "-", "t", "--header=false", "--label", "first"]
    tunnel.assert_fails(
        *command, stdin=rows, expected_message=["version 1", "version 2", "emptied"]
    )
    tunnel("restore", "t", "--version", 1)
    assert upload(tunnel, rows, "--label", "first")["duplicate"]


def test_block_lists_are_limited(tunnel):
    tunnel("sql", CREATE_TABLE)
    session = tunnel.create_session("t")
    stub = wire.connect(tunnel.start_server())
    blocks = [0] * 8_000_000
    commit_request = pb.CommitRequest(session=session, blocks=blocks)
    shard_request = pb.FinishShardRequest(session=session, shards=1, blocks=blocks)
    assert wire.capture_error(lambda: stub.Commit(commit_request))[0] == "limit"
    assert wire.capture_error(lambda: stub.FinishShard(shard_request))[0] == "limit"


def test_abort_deletes_a_damaged_download_lease(tunnel):
    tunnel("upload", "-", "t", "--create", stdin="n\n1\n")
    session = tunnel.create_session("t", "--download")
    lease = get_records(tunnel, "downloads") / f"{session}.json"
    lease.write_text("junk\n")
    tunnel.assert_fails("session", "show", session, expected_message=lease.name)
    tunnel("session", "abort", session)
    assert not lease.exists()
