"""Limits, health, metrics, logs and draining."""

import json
import signal
import threading
import urllib.request

import grpc
import pytest
import random_tables
import wire
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from harness import wait_for_success, wait_until
from proxies import S3Proxy
from wire import pb

GIB = 1 << 30


def stall_before_trailer(messages, release):
    yield from messages[:-1]
    release.wait()
    yield messages[-1]


def make_block_lister(client, session):
    return lambda: client.run_json("session", "show", session)["blocks"]


def test_each_limit_is_enforced_under_memory_cap(tunnel):
    tunnel.prefix = ["prlimit", f"--data={2 * GIB}"]
    remote_cli = tunnel.start_server(
        config="[limits]\nopen_sessions = 3\npartitions = 5\nstreams = 2"
    )
    tunnel.prefix = remote_cli.prefix = []
    remote_cli("sql", "CREATE TABLE t (n INT); CREATE TABLE p (n INT) PARTITIONED BY (k STRING)")
    stub = wire.connect(remote_cli)
    session = remote_cli.create_session("t")

    def capture_write_error(batch, block_id=0):
        return wire.capture_error(
            lambda: stub.WriteBlock(iter(wire.build_block_messages(session, block_id, [batch])))
        )

    oversized_group = pb.RowGroup(chunks=[pb.Chunk(size=100 * GIB)])
    for (kind, message), expected_message in [
        (capture_write_error(pb.Batch(rows=1, columns=bytes(17 << 20))), "16777216"),
        (capture_write_error(wire.build_int_batch([1], rows=2**40)), "at most 1048576 rows"),
        (capture_write_error(pb.Batch(rows=1, row_group=oversized_group)), "256 MiB"),
        (capture_write_error(wire.build_int_batch([1]), 1_000_000), "maximum of 999999"),
    ]:
        assert kind == "limit" and expected_message in message, message

    columns = ",".join(f"c{i} INT" for i in range(10_001))
    remote_cli.assert_fails(
        "sql", "-", stdin=f"CREATE TABLE w ({columns})", expected_message="at most 10000 columns"
    )
    remote_cli.assert_fails(
        "sql", f"CREATE TABLE d (a {'ARRAY<' * 21}INT{'>' * 21})", expected_message="20 deep"
    )
    rows = "".join(f"{n},{n}\n" for n in range(6))
    remote_cli.assert_fails("upload", "-", "p", stdin=rows, expected_message="at most 5 partitions")
    remote_cli.assert_fails(
        "upload", "-", "p", stdin=f"1,{'x' * 251}\n", expected_message="250 bytes"
    )
    remote_cli.assert_fails(
        "upload", "-", "t", stdin='"' + "x" * (129 << 20), expected_message="longer than 128 MiB"
    )

    release = threading.Event()
    stalled_streams = [
        stall_before_trailer(
            wire.build_block_messages(session, n, [wire.build_int_batch([n])]), release
        )
        for n in (7, 8)
    ]
    stalled_streams = [stub.WriteBlock.future(messages) for messages in stalled_streams]
    wait_until(
        lambda: {7, 8} <= {block["block"] for block in make_block_lister(remote_cli, session)()}
    )
    assert "limit of 2 streams" in capture_write_error(wire.build_int_batch([1]))[1]
    release.set()
    assert all(call.result().sealed for call in stalled_streams)

    (
        remote_cli.create_session("t"),
        remote_cli.create_session("t"),
        remote_cli.create_session("t", "--download"),
    )
    remote_cli.assert_fails("session", "create", "t", expected_message="limit of 3 open sessions")
    remote_cli("session", "abort", session)
    remote_cli.create_session("t")


def test_idle_stream_times_out(tunnel):
    remote_cli = tunnel.start_server(config="[limits]\nidle_seconds = 1")
    remote_cli("sql", "CREATE TABLE t (n INT)")
    release = threading.Event()
    messages = stall_before_trailer(
        wire.build_block_messages(remote_cli.create_session("t"), 0, [wire.build_int_batch([1])]),
        release,
    )
    kind, message = wire.capture_error(lambda: wire.connect(remote_cli).WriteBlock(messages))
    release.set()
    assert kind == "unavailable" and "idle" in message


def test_stalled_writers_holding_memory_pool_do_not_block_others(backend_cli):
    remote_cli = backend_cli.start_server(config="[limits]\nmemory_mib = 2")
    remote_cli("sql", "CREATE TABLE t (n BIGINT, s STRING); CREATE TABLE idle (n INT)")
    session = remote_cli.create_session("idle")
    release = threading.Event()
    group = pb.RowGroup(chunks=[pb.Chunk(size=1 << 20)])
    announced = pb.Batch(rows=1, crc32=wire.combine_crcs([0]), row_group=group)
    stalled_calls = [
        wire.connect(remote_cli).WriteBlock.future(
            stall_before_trailer(wire.build_block_messages(session, n, [batch]), release)
        )
        for n, batch in enumerate([wire.build_int_batch(range(100_000)), announced])
    ]
    wait_until(lambda: len(make_block_lister(remote_cli, session)()) == 2)
    path = remote_cli.write_file("a.csv", random_tables.generate_csv(range(150_000)))
    wait_for_success(
        [remote_cli.start("upload", path, "t", "--compress", f) for f in ("auto", "zstd", "none")]
    )
    assert remote_cli.run_json("describe", "t")["rows"] == 450_000
    # If the announcement arrived after those uploads, no stream has waited for its memory yet.
    while not stalled_calls[1].done():
        remote_cli("upload", path, "t", "--overwrite")
    release.set()
    assert (
        stalled_calls[0].result().rows == 100_000
        and "idle" in stalled_calls[1].exception().details()
    )


def test_health_reflection_metrics_and_logs(tunnel):
    remote_cli = tunnel.start_server("--metrics-listen", "127.0.0.1:0")
    channel = wire.open_channel(remote_cli)
    metrics = remote_cli.server.stdout.readline().split()[-1].decode()
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    assert "tunnel.v1.Tunnel" in ProtoReflectionDescriptorDatabase(channel).get_services()
    session = remote_cli.run_json("upload", "-", "t", "--create", stdin="n\n1\n2\n")["session"]
    text = (
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(metrics).read().decode()
    )
    assert "\ntunnel_rows_written_total 2\n" in text
    assert 'tunnel_call_seconds_count{method="Commit",outcome="ok"} 1\n' in text
    lines = [json.loads(line) for line in remote_cli.log.read_text().splitlines()]
    commit = {"name": "call", "method": "Commit", "user": "anonymous", "session": session}
    assert any(commit.items() <= line.get("span", {}).items() for line in lines)


def test_config_file_is_loaded_and_errors_report_line(tunnel):
    storeless_cli = tunnel.with_env(TUNNEL_STORE=None)
    remote_cli = storeless_cli.start_server(config='store = "from-file"\n[stores]\ncold = "cold"')
    remote_cli("sql", "CREATE TABLE t (n INT) STORE cold")
    assert remote_cli.get_location("t").startswith(str(tunnel.directory / "cold"))
    invalid_config = tunnel.write_file("wrong.toml", 'store = "x"\n[limits]\nmemory = 1')
    storeless_cli.assert_fails(
        "serve", "--config", invalid_config, exit_code=2, expected_message=["line 3", "memory_mib"]
    )


def test_sigterm_drains_open_streams_and_rejects_new_ones(tunnel):
    remote_cli = tunnel.start_server()
    release = threading.Event()
    remote_cli("sql", "CREATE TABLE t (n INT)")
    session = remote_cli.create_session("t")
    messages = stall_before_trailer(
        wire.build_block_messages(session, 0, [wire.build_int_batch([1])]), release
    )
    write_call = wire.connect(remote_cli).WriteBlock.future(messages)
    wait_until(make_block_lister(remote_cli, session))
    remote_cli.server.send_signal(signal.SIGTERM)
    wait_until(lambda: "draining" in remote_cli.log.read_text())
    with pytest.raises(grpc.RpcError):
        wire.connect(remote_cli).ListUploads(pb.ListUploadsRequest())
    release.set()
    assert write_call.result().sealed and remote_cli.server.wait() == 0
    tunnel("session", "commit", session, "--blocks", 0)
    assert tunnel.download_column("t") == [1]


def test_sigterm_completes_commit_in_progress(s3_cli):
    reached = threading.Event()
    release = threading.Event()

    def intercept(request):
        if request.command == "PUT" and request.path.split("?")[0].endswith(f"{1:020}.json"):
            reached.set()
            release.wait()

    proxied_cli = s3_cli.with_env(
        AWS_ENDPOINT_URL=S3Proxy(s3_cli.env["AWS_ENDPOINT_URL"], intercept).url
    )
    remote_cli = proxied_cli.start_server(config="[limits]\ndrain_seconds = 0")
    remote_cli("sql", "CREATE TABLE t (n INT)")
    client = remote_cli.start(
        "upload", remote_cli.write_numbers("a.csv", [1]), "t", "--retry-for", "0s"
    )
    assert reached.wait(60)
    remote_cli.server.send_signal(signal.SIGTERM)
    assert client.wait() == 5 and b"outcome is unknown" in client.stderr.read()
    release.set()
    assert remote_cli.server.wait() == 0 and s3_cli.read_with_deltalake("t").num_rows == 1
    assert (
        "already committed" in (s3_cli("upload", s3_cli.directory / "a.csv", "t"), s3_cli.stderr)[1]
    )
    assert s3_cli.download_column("t") == [1]
