"""Authentication and authorization of every RPC."""

import json
import time

import load_records
import pyarrow as pa
import pytest
import requests
import wire
from deltalake import write_deltalake
from harness import wait_until
from odps.errors import NoPermission, ODPSError
from wire import pb

ADMIN_TOKEN = "admin-token-0123456789"


def build_auth_metadata(token):
    return [("authorization", f"Bearer {token}")] if token else []


def create_token(client, name, *grants, expires="1h"):
    return client("token", "create", name, "--grant", *grants, "--expires", expires).strip()


@pytest.fixture
def admin(tunnel):
    remote_cli = tunnel.with_env(TUNNEL_TOKEN=ADMIN_TOKEN).start_server(
        "--add-store", f"cold={tunnel.directory}/cold"
    )
    remote_cli("sql", "CREATE TABLE t (n INT); CREATE TABLE other (n INT)")
    return remote_cli


def test_every_rpc_rejects_invalid_tokens_and_accepts_valid_token(admin):
    stub = wire.connect(admin)
    target = pb.Target(table="t")
    admin("upload", admin.write_numbers("a.csv", (n * n % 999_983 for n in range(50_000))), "t")
    move_request = pb.MoveTableRequest(target=target, store="cold", bytes_per_second=1)
    stub.MoveTable(move_request, metadata=build_auth_metadata(ADMIN_TOKEN)).initial_metadata()
    upload = admin.create_session("t")
    session_to_abort = admin.create_session("t")
    download = admin.create_session("t", "--download")
    foreign_table = admin.directory / "cold/foreign"
    write_deltalake(foreign_table, pa.table({"n": [1]}))
    admin("stream", "t", "--channel", "obsolete", stdin="n\n1\n")
    prepare_request = pb.PrepareSmallUploadRequest(target=target)
    prepared = stub.PrepareSmallUpload(prepare_request, metadata=build_auth_metadata(ADMIN_TOKEN))
    _, *parts = wire.build_block_messages(upload, 0, [wire.build_int_batch([2])])
    admin_metadata = build_auth_metadata(ADMIN_TOKEN)
    load_records.commit_load(stub, "obsolete", files={"a.csv": "1"}, metadata=admin_metadata)
    record_request = pb.LoadRecordRequest(target=target, name="obsolete")
    revision = stub.GetLoadRecord(record_request, metadata=admin_metadata).revision
    requests = {
        "PrepareSmallUpload": prepare_request,
        "CommitSmallUpload": pb.CommitSmallUploadRequest(
            ticket=prepared.ticket, target=target, parts=parts
        ),
        "ResolveSmallUpload": pb.ResolveSmallUploadRequest(ticket=prepared.ticket, target=target),
        "CreateUpload": pb.CreateUploadRequest(target=target),
        "GetUpload": pb.SessionRequest(session=upload),
        "ListUploads": pb.ListUploadsRequest(),
        "WriteBlock": wire.build_block_messages(upload, 0, [wire.build_int_batch([1])]),
        "FinishShard": pb.FinishShardRequest(session=upload, shards=1, blocks=[0]),
        "StageLoadedFiles": load_records.build_stage_request(upload, b"[]"),
        "Commit": pb.CommitRequest(session=upload, all=True),
        "Abort": pb.SessionRequest(session=session_to_abort),
        "WriteStream": [pb.WriteStreamRequest(header=pb.StreamHeader(target=target))],
        "CreateDownload": pb.CreateDownloadRequest(target=target),
        "GetDownload": pb.SessionRequest(session=download),
        "ListDownloads": pb.ListDownloadsRequest(),
        "ReadRange": pb.ReadRangeRequest(session=download),
        "CloseDownload": pb.SessionRequest(session=download),
        "Sql": pb.SqlRequest(statements="DESC t"),
        "Attach": pb.AttachRequest(target=pb.Target(table="other2"), location=str(foreign_table)),
        "Describe": pb.TableRequest(target=target),
        "History": pb.HistoryRequest(target=target),
        "GetLoadRecord": record_request,
        "ListLoadRecords": pb.TableRequest(target=target),
        "ReadLoadedFiles": pb.ReadLoadedFilesRequest(
            target=target, name="obsolete", revision=revision
        ),
        "ForgetLoadRecord": record_request,
        "Restore": pb.RestoreRequest(target=target, version=0),
        "ListChannels": pb.TableRequest(target=target),
        "DropChannel": pb.DropChannelRequest(target=target, channel="obsolete"),
        "Optimize": pb.OptimizeRequest(target=target),
        "Vacuum": pb.VacuumRequest(target=target),
        "Check": pb.CheckRequest(target=target),
        "GetMove": pb.TableRequest(target=target),
        "CancelMove": pb.TableRequest(target=target),
        "MoveTable": pb.MoveTableRequest(target=target, store="home"),
        "CreateToken": pb.CreateTokenRequest(name="new", grants=["read:*.*"]),
        "ListTokens": pb.ListTokensRequest(),
        "RevokeToken": pb.RevokeTokenRequest(name="new"),
    }
    assert set(requests) == set(pb.DESCRIPTOR.services_by_name["Tunnel"].methods_by_name)
    expired_token = create_token(admin, "old", "admin:*.*", expires="1s")
    revoked_token = create_token(admin, "gone", "admin:*.*")
    other_table_token = create_token(admin, "elsewhere", "admin:default.other")
    valid_token = create_token(admin, "fit", "admin:*.*")
    admin("token", "revoke", "gone")
    time.sleep(1)

    for method, request in requests.items():

        def call(token, method=method, request=request):
            messages = iter(request) if isinstance(request, list) else request
            reply = getattr(stub, method)(messages, metadata=build_auth_metadata(token))
            return list(reply) if hasattr(reply, "__next__") else reply

        invalid_tokens = [
            (None, "needs a token"),
            ("tnl_0", "not recognize"),
            (expired_token, "expired"),
            (revoked_token, "revoked"),
        ]
        for token, expected_message in invalid_tokens:
            kind, message = wire.capture_error(lambda token=token: call(token))
            assert kind == "unauthenticated" and expected_message in message, (method, message)
        if method == "ListUploads":
            assert not call(other_table_token).uploads and call(valid_token).uploads
        elif method == "ListDownloads":
            assert not call(other_table_token).downloads and call(valid_token).downloads
        else:
            assert wire.capture_error(lambda: call(other_table_token))[0] == "denied", method
            call(valid_token)


def test_permissions_are_hierarchical_and_filter_listings(admin):
    reader, writer, owner = (
        admin.with_env(
            TUNNEL_TOKEN=create_token(
                admin, f"may-{permission}", f"{permission}:default.t", f"{permission}:new.*"
            )
        )
        for permission in ("read", "write", "admin")
    )
    reader.assert_fails(
        "upload", "-", "t", stdin="1\n", expected_message="lacks the permission append:default.t"
    )
    for change in ["CREATE TABLE new.x (n INT)", "ALTER TABLE t ADD COLUMNS (m INT)"]:
        reader.assert_fails("sql", change, expected_message="lacks the permission")
    writer("upload", "-", "t", "--overwrite", stdin="1\n")
    writer("sql", "CREATE TABLE new.x (n INT)")
    assert reader.download_column("t") == [1] and reader("sql", "SHOW TABLES") == "t\n"
    reader.assert_fails(
        "sql", "SELECT sum(n) FROM other", expected_message="`tunnel describe` locates"
    )
    writer.assert_fails("sql", "DROP TABLE t", expected_message="admin:default.t")
    owner.assert_fails(
        "token", "create", "more", "--grant", "admin:*.*", expected_message="admin:*.*"
    )
    owner("sql", "DROP TABLE t")


def test_every_upsert_needs_the_write_permission(admin):
    admin("sql", "CREATE TABLE keyed (n INT PRIMARY KEY)")
    appender, writer = (
        admin.with_env(TUNNEL_TOKEN=create_token(admin, f"may-{name}", f"{name}:default.*"))
        for name in ("append", "write")
    )
    session = writer.create_session("keyed")
    for arguments in [
        ["upsert", "-", "t", "--key", "n"],
        ["upload", "-", "keyed"],
        ["upload", "-", "keyed", "--session", session, "--block-id", 0],
    ]:
        appender.assert_fails(*arguments, stdin="1\n", expected_message="write:default.")
        writer(*arguments, stdin="1\n")


def test_each_statement_needs_its_permission(admin):
    clients = {
        name: admin.with_env(TUNNEL_TOKEN=create_token(admin, f"may-{name}", f"{name}:default.*"))
        for name in ("append", "write", "admin")
    }
    for statement, permission in [
        ("DELETE FROM t WHERE n = 1", "write"),
        ("TRUNCATE TABLE t", "write"),
        ("ALTER TABLE t ADD COLUMNS (m INT)", "write"),
        ("ALTER TABLE t ALTER COLUMN m TYPE BIGINT", "write"),
        ("ALTER TABLE t RENAME COLUMN m TO k", "write"),
        ("ALTER TABLE t DROP COLUMN k", "admin"),
        ("ALTER TABLE t SET TBLPROPERTIES ('a' = 'b')", "admin"),
        ("ALTER TABLE t UNSET TBLPROPERTIES ('a')", "admin"),
        ("ALTER TABLE t RENAME TO u", "admin"),
        ("DROP TABLE u", "admin"),
        ("UNDROP TABLE u", "admin"),
    ]:
        weaker_client = clients["append" if permission == "write" else "write"]
        weaker_client.assert_fails("sql", statement, expected_message=f"permission {permission}:")
        clients[permission]("sql", statement)

    owner = clients["admin"]
    admin("sql", "CREATE TABLE secret.t (n INT)")
    for statement, name in [
        ("ALTER TABLE u RENAME TO secret.u", "secret.u"),
        ("ALTER TABLE secret.t RENAME TO default.t", "secret.t"),
        ("SHOW TBLPROPERTIES secret.t", "secret.t"),
        ("SELECT count(*) FROM secret.t", "secret.t"),
    ]:
        owner.assert_fails("sql", statement, expected_message=["lacks the permission", name])
    assert owner("sql", "SHOW PROJECTS") == "default\n"
    owner.assert_fails("attach", "t", "store/lake", expected_message="admin:*.*")


def test_append_permission_adds_rows_and_removes_none(admin):
    appender = admin.with_env(TUNNEL_TOKEN=create_token(admin, "etl", "append:*.*"))
    appender("upload", "-", "t", stdin="1\n")
    overwrite = admin.create_session("t", "--overwrite")
    admin("upload", "-", "t", "--session", overwrite, "--block-id", 0, stdin="2\n")
    for command in [
        ["upload", "-", "t", "--overwrite"],
        ["upload", "-", "t", "--evolve-schema", "--names", "n"],
        ["upload", "-", "t", "--overwrite", "--overwrite-schema", "--names", "n"],
        ["upload", "-", "new", "--create", "--header=false"],
        ["upload", "-", "t", "--session", overwrite, "--block-id", 1],
        ["session", "commit", overwrite, "--blocks", 0],
        ["session", "abort", overwrite],
        ["sql", "ALTER TABLE t ADD COLUMNS (m INT)"],
    ]:
        appender.assert_fails(*command, stdin="3\n", expected_message="lacks the permission write")
    assert appender.download_column("t") == [1]


def test_append_permission_updates_a_load_record_but_does_not_remove_it(admin):
    stub = wire.connect(admin)
    tokens = {
        name: create_token(admin, f"may-{name}", f"{name}:default.t")
        for name in ("read", "append", "write")
    }
    reader, appender, writer = (admin.with_env(TUNNEL_TOKEN=token) for token in tokens.values())
    metadata = build_auth_metadata(tokens["append"])
    load_records.commit_load(stub, "r", [1], files={"a": "1", "b": "1"}, metadata=metadata)
    assert "b" in reader("loads", "list", "t", "r").split()
    reader.assert_fails("loads", "forget", "t", "r", "--file", "b", expected_message="append:")
    appender("loads", "forget", "t", "r", "--file", "b")
    command = ["upload", admin.write_numbers("a.csv", [2]), "t", "--new-files"]
    assert [appender.run_json(*command)["rows"] for _ in range(2)] == [1, 0]
    appender.assert_fails("loads", "forget", "t", "r", expected_message="write:default.t")
    writer("loads", "forget", "t", "r")


def test_ending_another_tokens_session_needs_write_permission(admin):
    reader, appender, writer = (
        admin.with_env(TUNNEL_TOKEN=create_token(admin, f"may-{name}", f"{name}:*.*"))
        for name in ("read", "append", "write")
    )
    upload = admin.create_session("t")
    download = admin.create_session("t", "--download")
    for block_id in range(2):
        appender("upload", "-", "t", "--session", upload, "--block-id", block_id, stdin="1\n")
    reader("download", "t", "-", "--session", download)
    message = ["belongs to admin", "lacks the permission write"]
    reader.assert_fails("session", "abort", download, expected_message=message)
    for command in [["abort", upload], ["commit", upload, "--blocks", 0, "--discard-unnamed"]]:
        appender.assert_fails("session", *command, expected_message=message)

    reader("session", "abort", reader.create_session("t", "--download"))
    appender("session", "abort", appender.create_session("t"))
    writer("session", "abort", download)
    writer("session", "abort", upload)


def test_denials_and_downloads_are_audited_with_their_table(admin):
    reader = admin.with_env(TUNNEL_TOKEN=create_token(admin, "analyst", "read:default.t"))
    reader("download", "t", "-")
    for options in [[], ["--since-version", "0", "--changes"], ["--as-of", "2001-01-01"]]:
        reader.assert_fails(
            "download", "other", "-", *options, expected_message="lacks the permission"
        )
    lines = [json.loads(line) for line in admin.log.read_text().splitlines()]
    audit = [(e["user"], e["action"], e["subject"]) for e in lines if e["target"] == "audit"]
    assert ("analyst", "download", "default.t") in audit
    assert ("analyst", "deny", "default.other") in audit


def test_token_records_are_readable_only_by_their_owner(tunnel):
    create_token(tunnel, "etl", "read:*.*")
    tunnel("token", "revoke", "etl")
    records = list((tunnel.directory / "store/_tunnel/tokens").rglob("*.json"))
    assert [path.stat().st_mode & 0o077 for path in records] == [0, 0]


def test_server_behind_tls_proxy_requires_token(tunnel):
    command = ["serve", "--listen", "127.0.0.1:0", "--behind-tls-proxy"]
    tunnel.assert_fails(*command, exit_code=2, expected_message="needs a token")
    client = tunnel.with_env(TUNNEL_TOKEN=ADMIN_TOKEN).start_server("--behind-tls-proxy")
    client("sql", "SHOW TABLES")
    anonymous = client.with_env(TUNNEL_TOKEN=None)
    anonymous.assert_fails("sql", "SHOW TABLES", expected_message="needs a token")


def test_revocation_reaches_other_replica_and_open_streams(admin):
    replica = admin.start_server()
    token = create_token(admin, "etl", "write:*.*")
    session = admin.create_session("t")
    worker = replica.with_env(TUNNEL_TOKEN=token)
    worker("describe", "t")

    def revoke_mid_stream():
        messages = wire.build_block_messages(
            session, 0, [wire.build_int_batch([1]), wire.build_int_batch([2])]
        )
        yield from messages[:2]
        admin("token", "revoke", "etl")
        wait_until(lambda: worker.try_run("describe", "t") == 1)
        yield from messages[2:]

    write = wire.connect(replica).WriteBlock
    assert (
        "revoked"
        in wire.capture_error(
            lambda: write(revoke_mid_stream(), metadata=build_auth_metadata(token))
        )[1]
    )


def test_store_requires_token_after_last_token_is_revoked(tunnel):
    create_token(tunnel, "only", "read:*.*")
    tunnel("token", "revoke", "only")
    tunnel.start_server().assert_fails("sql", "SHOW TABLES", expected_message="needs a token")


def test_secrets_are_not_stored_and_changes_are_audited(admin):
    token = create_token(admin, "etl", "admin:default.t")
    worker = admin.with_env(TUNNEL_TOKEN=token)
    output = worker("upload", worker.write_numbers("a.csv", [1]), "t", "--json") + worker(
        "show", "log"
    )
    worker("sql", "DROP TABLE t")
    admin.with_env(TUNNEL_TOKEN=token + "x").assert_fails("describe", "t", "--json")
    output += admin("token", "list", "--json") + admin("upload", "--help") + admin.stderr
    stored_bytes = b"".join(
        path.read_bytes() for path in admin.directory.rglob("*") if path.is_file()
    )
    for secret in (token, ADMIN_TOKEN, "testsecret"):
        assert secret not in output and secret.encode() not in stored_bytes
    lines = [json.loads(line) for line in admin.log.read_text().splitlines()]
    audit = [(e["user"], e["action"], e["subject"]) for e in lines if e["target"] == "audit"]
    assert audit[-3:] == [
        ("admin", "grant", "etl"),
        ("etl", "commit", "default.t"),
        ("etl", "drop table", "default.t"),
    ]


def test_names_cannot_escape_store(tunnel):
    remote_cli = tunnel.with_env(
        TUNNEL_STORE=str(tunnel.directory / "a" / "b" / "store")
    ).start_server()
    stub = wire.connect(remote_cli)
    traversal_names = ["..", "../../x", "/tmp/x", "a/b", "_tunnel", "a\0"]
    schema = pb.Schema(columns=[pb.Column(name="n", type="INT")])
    for name in traversal_names:
        for invalid_target in (pb.Target(table=name), pb.Target(project=name, table="t")):
            request = pb.CreateUploadRequest(target=invalid_target, create=schema)
            assert wire.capture_error(lambda rng=request: stub.CreateUpload(rng))[0] == "invalid"
        for call in (
            lambda n=name: stub.GetUpload(pb.SessionRequest(session=n)),
            lambda n=name: stub.CreateToken(pb.CreateTokenRequest(name=n, grants=["read:*.*"])),
        ):
            assert wire.capture_error(call)[0] == "invalid"
    rows = "n,../../k\n" + "".join(f"1,{name}\n" for name in traversal_names)
    remote_cli("upload", "-", "t", "--create", "--partition-by", "../../k", stdin=rows)
    remote_cli("download", "t", "out/")
    for root, files in [
        (remote_cli.get_location("t"), "*.parquet"),
        (tunnel.directory / "out", "part-*"),
    ]:
        paths = list(tunnel.directory.rglob(files))
        assert len(paths) == len(traversal_names) and all(
            str(p.parent.parent) == str(root) for p in paths
        )


def test_every_maxcompute_route_checks_the_key_and_its_permission(maxcompute):
    maxcompute.cli("sql", "CREATE TABLE t (n INT) PARTITIONED BY (p STRING)")
    instance = maxcompute.odps.run_sql("SELECT * FROM t").id
    # The permission that each route needs on `t`, or `None` if any valid key will do.
    routes = {
        None: [
            "GET ",
            "GET /tunnel?service",
            "GET /tables",
            f"GET /instances/{instance}",
            "POST /instances",
            "GET /resources",
        ],
        "read": [
            "GET /tables/t",
            "GET /tables/t?extended",
            "GET /tables/t?partitions",
            "GET /tables/t?partition=p=1",
            "GET /tables/t?data&linenum=1",
            "GET /schemas/default/tables/t/preview?limit=1",
            "POST /tables/t?downloads",
            "GET /tables/t?downloadid=1",
            "GET /tables/t?data&downloadid=1&rowrange=(0,1)",
            f"POST /instances/{instance}?downloads",
            f"GET /instances/{instance}?downloadid=1",
            f"GET /instances/{instance}?data&downloadid=1&rowrange=(0,1)",
        ],
        "append": [
            "POST /tables/t?uploads",
            "PUT /tables/t?uploadid=1&blockid=0",
            *(f"{method} /tables/t?uploadid=1" for method in ["GET", "POST"]),
            "POST /tables/t/streams",
            *(f"{method} /tables/t/streams?uploadid=1" for method in ["GET", "PUT", "POST"]),
        ],
        "write": [
            "POST /tables/t?uploads&overwrite=true&partition=p=1&create_partition=true",
            "POST /tables/t/upserts",
            *(f"{m} /tables/t/upserts?upsertid=1" for m in ["GET", "PUT", "POST", "DELETE"]),
        ],
    }
    grants = ["admin:default.other", "read:default.t", "append:default.t", "write:default.t"]
    keys = [maxcompute.create_key(f"level{index}", grant) for index, grant in enumerate(grants)]
    clients = [maxcompute.connect(key) for key in keys]
    revoked_key = maxcompute.create_key("gone", "admin:*.*")
    maxcompute.cli("token", "revoke", "gone")
    invalid_keys = [revoked_key, ("unknown", "secret"), (maxcompute.key[0], "wrong")]
    invalid_clients = [maxcompute.connect(key) for key in invalid_keys]

    def get_status(client, method, url):
        """Returns the status, or the error code if that is 403."""
        try:
            return client.rest.request(url, method).status_code
        except ODPSError as error:
            return error.code if error.status_code == 403 else error.status_code

    for level, level_routes in enumerate(routes.values()):
        for route in level_routes:
            method, path = route.split(" ")
            url = f"{maxcompute.url}/projects/default{path}"
            response = requests.request(method, url)
            assert response.status_code == 403 and "Unauthorized" in response.text, route
            codes = [
                get_status(client, method, url) for client in invalid_clients + clients[:level]
            ]
            expected = ["Unauthorized"] * 2 + ["SignatureNotMatch"] + ["NoPermission"] * level
            assert codes == expected, route
            assert get_status(clients[level], method, url) in {200, 201, 400, 404}, route

    assert not list(clients[0].list_tables())
    for client, sql in [
        (clients[0], "SELECT * FROM t"),
        (clients[2], "ALTER TABLE t SET COMMENT 'c'"),
        (clients[2], "ALTER TABLE t CHANGE COLUMN n COMMENT 'c'"),
        (clients[2], "ALTER TABLE t ADD COLUMNS IF NOT EXISTS (n INT)"),
        (clients[3], "ALTER TABLE t SET LIFECYCLE 1"),
        (clients[3], "DROP TABLE t"),
    ]:
        with pytest.raises(NoPermission):
            client.execute_sql(sql)
