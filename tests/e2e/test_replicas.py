"""Any replica can serve any call, and any replica can fail."""

import random_tables
from harness import wait_for_success, wait_until
from proxies import TcpProxy

ROWS_PER_BLOCK = 40_000


def test_session_spans_three_replicas(backend_cli):
    first, second, third = (backend_cli.start_server() for _ in range(3))
    first("sql", "CREATE TABLE t (n INT)")
    assert second.download_rows("t") == []
    session = first.create_session("t")
    second("upload", "-", "t", "--session", session, "--block-id", 0, stdin="1\n")
    third("session", "commit", session, "--blocks", 0)
    assert second.download_column("t", "--session", first.create_session("t", "--download")) == [1]


def test_killing_replica_during_upload_and_download_loses_no_row(backend_cli):
    replicas = [backend_cli.start_server() for _ in range(3)]
    replicas[0]("sql", "CREATE TABLE t (n BIGINT, s STRING)")

    def kill_replica_during(commands):
        """Starts every command on one replica, and kills that replica once all are in progress."""
        proxies = [TcpProxy(replicas[0].url, stall_after_bytes=300_000) for _ in commands]
        others = [TcpProxy(replica.url) for replica in replicas[1:]]
        for other in others:
            other.is_rejecting = True
        endpoints = [",".join(endpoint.url for endpoint in [proxy, *others]) for proxy in proxies]
        processes = [
            backend_cli.with_env(TUNNEL_ENDPOINT=urls).start(*command)
            for urls, command in zip(endpoints, commands, strict=True)
        ]
        wait_until(lambda: all(proxy.stalled.is_set() for proxy in proxies))
        replicas[0].server.kill()
        for proxy in proxies + others:
            proxy.is_rejecting = False
            proxy.released.set()
        wait_for_success(processes)
        replicas[0] = backend_cli.start_server()

    session = replicas[1].create_session("t")
    files = [
        backend_cli.write_file(
            f"{b}.csv",
            random_tables.generate_csv(range(b * ROWS_PER_BLOCK, (b + 1) * ROWS_PER_BLOCK)),
        )
        for b in range(8)
    ]
    kill_replica_during(
        [["upload", files[b], "t", "--session", session, "--block-id", b] for b in range(8)]
    )
    replicas[2]("session", "commit", session, "--blocks", "0-7")
    assert backend_cli.download_column("t") == list(range(8 * ROWS_PER_BLOCK))

    session = replicas[1].create_session("t", "--download")
    options = ["--session", session, "--compress", "none"]
    kill_replica_during(
        [["download", "t", f"out{k}.csv", "--shard", f"{k}/2", *options] for k in range(2)]
    )
    halves = [(backend_cli.directory / f"out{k}.csv").read_text() for k in range(2)]
    assert halves == [
        random_tables.generate_csv(range(k * 4 * ROWS_PER_BLOCK, (k + 1) * 4 * ROWS_PER_BLOCK))
        for k in range(2)
    ]


def test_download_survives_repeated_disconnects(tunnel):
    text = random_tables.generate_csv(range(400_000))
    tunnel("upload", tunnel.write_file("a.csv", text), "t", "--create", "-bs", 2)
    proxy = TcpProxy(tunnel.start_server().url, disconnect_after_bytes=3_000_000)
    assert tunnel.with_env(TUNNEL_ENDPOINT=proxy.url)("download", "t", "-") == text
    assert proxy.disconnect_count >= 3
