"""The server's side of streams, through a plain protobuf client."""

import queue
import re
import signal
import urllib.request
import zlib

import grpc
import pytest
import wire
from harness import wait_until
from wire import pb

# Rows are then committed only by a flush, so a test decides which appends share a round.
FLUSH_ONLY = "[limits]\ncommit_interval_millis = 3600000\n"


class Stream:
    """One WriteStream call."""

    def __init__(self, client, table="t", token=None, **header):
        self.table = table
        self.header = header
        self.requests = queue.SimpleQueue()
        self.send(header=pb.StreamHeader(target=pb.Target(table=table), **header))
        self.responses = wire.connect(client).WriteStream(
            iter(self.requests.get, None),
            metadata=[("authorization", f"Bearer {token}")] if token else [],
            timeout=120,
        )
        self.opened = next(self.responses).opened
        self.offset = self.opened.offset

    def send(self, **fields):
        self.requests.put(pb.WriteStreamRequest(**fields))

    def append(self, *columns, flush=False, **end):
        self.send(batch=build_batch(*columns), end=pb.AppendEnd(**end), flush=flush)

    def wait_for_offset(self, offset):
        """Returns the version of the acknowledgement that reaches `offset`."""
        while self.offset < offset:
            acknowledgement = next(self.responses).acknowledgement
            self.offset = acknowledgement.offset
        assert self.offset == offset
        return acknowledgement.version

    def commit(self, *columns):
        self.append(*columns, flush=True)
        return self.wait_for_offset(self.offset + len(columns[0]))

    def wait_for_error(self):
        """Returns the kind and the message of the error that ends the stream."""

        def read_acknowledgements():
            for response in self.responses:
                self.offset = response.acknowledgement.offset

        return wire.capture_error(read_acknowledgements)

    def resume(self, client):
        resume = pb.StreamResume(identity=self.opened.identity, offset=self.offset)
        return Stream(client, self.table, **(self.header | {"resume": resume}))


def build_batch(*columns):
    values = [
        pb.Values(ints=[n or 0 for n in column], nulls=[n is None for n in column])
        for column in columns
    ]
    data = pb.Columns(columns=values).SerializeToString()
    return pb.Batch(rows=len(columns[0]), crc32=zlib.crc32(data), columns=data)


def wait_for_received_rows(client, row_count):
    """Waits until the server has queued appends with `row_count` rows in all."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    expected_line = f"tunnel_rows_written_total {row_count}"
    wait_until(lambda: expected_line in opener.open(client.metrics_url).read().decode().split("\n"))


def start_server(tunnel, columns="(n BIGINT)", config=FLUSH_ONLY, *args):
    server = tunnel.start_server("--metrics-listen", "127.0.0.1:0", *args, config=config)
    server.metrics_url = re.search(r"http://\S+", server.server.stdout.readline().decode())[0]
    server("sql", f"CREATE TABLE IF NOT EXISTS t {columns}")
    return server


def test_channel_keeps_its_offset_and_position_and_fences_the_earlier_writer(remote_cli):
    remote_cli("sql", "CREATE TABLE t (n BIGINT)")
    first = Stream(remote_cli, channel="c")
    first.append([1, 2], offset=100, position="file-a")
    first.wait_for_offset(100)
    first.send(end=pb.AppendEnd(offset=150), flush=True)
    first.wait_for_offset(150)

    second = Stream(remote_cli, channel="c")
    assert (second.offset, second.opened.position) == (150, "file-a")
    second.commit([3, 4])
    first.append([9], flush=True)
    kind, message = first.wait_for_error()
    assert kind == "conflict" and "fenced" in message
    assert wire.capture_error(lambda: first.resume(remote_cli))[0] == "conflict"
    second.append([5])
    second.requests.put(None)
    assert list(second.responses)[-1].acknowledgement.offset == 153
    assert remote_cli.download_column("t") == [1, 2, 3, 4, 5]
    assert sorted(remote_cli.read_with_deltalake("t")["n"].to_pylist()) == [1, 2, 3, 4, 5]


def test_streams_share_a_file_for_each_partition_without_a_fenced_stream(tunnel, list_data_files):
    server = start_server(tunnel, "(n BIGINT) PARTITIONED BY (p INT)")
    streams = [Stream(server, channel=name) for name in ("a", "b", "fenced", "")]
    # The reference keeps this stream open, since the end of any stream flushes the others.
    _successor = Stream(server, channel="fenced")
    for index, stream in enumerate(streams):
        stream.append([index, index], [0, 1])
    wait_for_received_rows(server, 8)
    streams[0].send(flush=True)
    assert streams.pop(2).wait_for_error()[0] == "conflict"
    assert len({stream.wait_for_offset(2) for stream in streams}) == 1
    assert sorted(server.download_rows("t")) == [(n, p) for n in (0, 1, 3) for p in (0, 1)]
    assert len(list_data_files(server, "t")) == 2


@pytest.mark.parametrize("channel", ["c", ""])
def test_late_commit_of_a_lost_connection_is_not_repeated(tunnel, channel):
    replicas = [start_server(tunnel), start_server(tunnel)]
    old = Stream(replicas[0], channel=channel)
    old.commit([1])
    new = old.resume(replicas[1])
    assert new.offset == 1
    old.commit([2, 3])
    new.append([2, 3])
    new.append([4], flush=True)
    assert new.wait_for_error()[0] == "unavailable"
    resumed = new.resume(replicas[1])
    assert resumed.offset == 3
    resumed.commit([4])
    old.append([4], flush=True)
    old.wait_for_offset(4)
    assert replicas[0].download_column("t") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("fields", "expected_kind"),
    [
        ({"batch": build_batch([None])}, "bad-data"),
        ({"batch": build_batch([-1])}, "bad-data"),
        ({"batch": build_batch([1], [1])}, "bad-data"),
        ({"batch": wire.build_int_batch([7], crc32=1)}, "checksum"),
        ({"chunk_data": b"x"}, "checksum"),
        ({"batch": build_batch([7]), "end": pb.AppendEnd(offset=1)}, "invalid"),
        ({"end": pb.AppendEnd(offset=1 << 63)}, "limit"),
        ({"header": pb.StreamHeader()}, "invalid"),
        ({"batch": build_batch([7])}, "checksum"),
    ],
)
def test_bad_message_ends_only_its_stream_after_the_earlier_appends(tunnel, fields, expected_kind):
    server = start_server(tunnel, "(n BIGINT NOT NULL)")
    server.open_delta_table("t").alter.add_constraint({"positive": "n > 0"})
    good, bad = Stream(server), Stream(server, channel="c")
    good.append([1])
    bad.append([2])
    bad.send(**fields)
    bad.requests.put(None)
    assert bad.wait_for_error()[0] == expected_kind
    assert bad.offset == 1
    good.append([3], flush=True)
    good.wait_for_offset(2)
    assert sorted(server.download_column("t")) == [1, 2, 3]


def test_keyed_table_upserts_in_order(tunnel):
    server = start_server(tunnel, "(k BIGINT, v BIGINT, PRIMARY KEY (k)) PARTITIONED BY (p INT)")
    stream = Stream(server, channel="c")
    stream.commit([1, 2], [10, 20], [0, 0])
    stream.append([1, 3], [11, 30], [1, 0])
    stream.append([3, 1], [31, 12], [1, 0], flush=True)
    stream.wait_for_offset(6)
    deleter = Stream(server, upsert=pb.UpsertOptions(delete_where="v < 0"))
    deleter.commit([2], [-1], [0])
    assert sorted(server.download_rows("t")) == [(1, 12, 0), (3, 31, 1)]
    assert server.read_with_deltalake("t").num_rows == 2


def test_row_that_fails_a_merge_ends_only_its_stream(tunnel):
    server = start_server(tunnel, "(k BIGINT, v BIGINT, w BIGINT NOT NULL, PRIMARY KEY (k))")
    Stream(server).commit([1, 2], [0, 0], [0, 0])
    streams = [Stream(server, upsert=pb.UpsertOptions(update_columns=["v"])) for _ in range(3)]
    for stream, key in zip(streams, (1, 9, 2), strict=True):
        stream.append([key], [5])
    wait_for_received_rows(server, 5)
    streams[0].send(flush=True)
    assert streams.pop(1).wait_for_error()[0] == "bad-data"
    for stream in streams:
        stream.wait_for_offset(1)
    assert sorted(server.download_rows("t")) == [(1, 5, 0), (2, 5, 0)]


def test_only_an_incompatible_schema_change_ends_a_stream(tunnel):
    server = start_server(tunnel, "(n INT)")
    stream = Stream(server, channel="c")
    stream.commit([1])
    server("sql", "ALTER TABLE t ADD COLUMNS (m INT)")
    stream.commit([2])
    server("sql", "ALTER TABLE t ALTER COLUMN n TYPE BIGINT")
    stream.commit([3])

    server.open_delta_table("t").alter.add_constraint({"positive": "n > 0"})
    stream.append([4], flush=True)
    assert stream.wait_for_error()[0] == "unavailable"
    stream = stream.resume(server)
    assert [(column.name, column.type) for column in stream.opened.columns] == [("n", "INT")]
    stream.commit([4])
    stream.append([-1], flush=True)
    assert stream.wait_for_error()[0] == "bad-data"
    assert server.download_rows("t") == [(n, None) for n in (1, 2, 3, 4)]

    stream = Stream(server, channel="c")
    server("sql", "ALTER TABLE t DROP COLUMN m")
    stream.append([5], [5], flush=True)
    assert stream.wait_for_error()[0] == "conflict"
    assert wire.capture_error(lambda: stream.resume(server))[0] == "conflict"


@pytest.mark.parametrize(
    "statements",
    [
        "DROP TABLE t",
        "DROP TABLE t; UNDROP TABLE t",
        "DROP TABLE t; CREATE TABLE t (n BIGINT)",
        "ALTER TABLE t RENAME TO u; CREATE TABLE t (n BIGINT)",
    ],
)
def test_stream_ends_when_its_table_loses_its_name(tunnel, statements):
    server = start_server(tunnel)
    stream = Stream(server)
    stream.commit([1])
    tunnel("sql", statements)
    stream.append([2], flush=True)
    assert stream.wait_for_error()[0] == "not-found"
    assert wire.capture_error(lambda: stream.resume(server))[0] == "not-found"


def test_stream_follows_a_move(tunnel):
    server = start_server(
        tunnel, "(n BIGINT)", FLUSH_ONLY, "--add-store", f"cold={tunnel.directory}/cold"
    )
    stream = Stream(server, channel="c")
    stream.commit([1])
    stream.append([2])
    list(
        wire.connect(server).MoveTable(
            pb.MoveTableRequest(target=pb.Target(table="t"), store="cold")
        )
    )
    stream.append([3], flush=True)
    stream.wait_for_offset(3)
    stream.commit([4])
    assert "/cold/" in server.get_location("t")
    assert server.download_column("t") == [1, 2, 3, 4]


def test_appends_larger_than_the_memory_pool_are_atomic_and_ordered(tunnel):
    server = start_server(tunnel, config=FLUSH_ONLY + "memory_mib = 2\n")
    streams = [Stream(server, channel=name) for name in "ab"]
    for index, stream in enumerate(streams):
        numbers = range(index, 800_000, 2)
        stream.append(numbers[:1])
        for start in range(1, len(numbers) - 1, 40_000):
            stream.send(batch=wire.build_int_batch(numbers[start:-1][:40_000]))
    streams[0].send(end=pb.AppendEnd())
    streams[0].append([799_998], flush=True)
    streams[0].wait_for_offset(400_000)
    streams[1].requests.put(None)
    assert streams[1].wait_for_error()[0] in ("checksum", "unavailable")
    numbers = server.download_arrow("t")["n"].to_pylist()
    numbers.remove(1)
    assert numbers == list(range(0, 800_000, 2))


def test_shutdown_commits_complete_appends_and_the_stream_resumes(tunnel):
    server = start_server(tunnel)
    stream = Stream(server)
    stream.append([1])
    wait_for_received_rows(server, 1)
    server.server.send_signal(signal.SIGTERM)
    assert stream.wait_for_error()[0] == "unavailable"
    assert stream.offset == 1
    stream.requests.put(None)
    assert server.server.wait(60) == 0
    stream.resume(start_server(tunnel)).commit([2])
    assert tunnel.download_column("t") == [1, 2]


def test_limits_and_idle_timeout_are_retryable(tunnel):
    server = start_server(tunnel, config="[limits]\nwrite_streams = 0\n")
    kind, message = wire.capture_error(lambda: Stream(server))
    assert kind == "unavailable" and "limits.write_streams" in message
    server = start_server(tunnel, config="[limits]\nidle_seconds = 1\n")
    # The timeout also applies to the header, so it can expire before the stream is open.
    kind, message = wire.capture_error(lambda: Stream(server).responses)
    assert kind == "unavailable" and "idle" in message


def test_stream_needs_write_permission_for_a_keyed_table_and_ends_with_its_token(tunnel):
    server = start_server(tunnel.with_env(TUNNEL_TOKEN="admin-token-0123456789abcdef"))
    server("sql", "CREATE TABLE keyed (k BIGINT, PRIMARY KEY (k))")
    token = server("token", "create", "app", "--grant", "append:default.*").strip()
    with pytest.raises(grpc.RpcError, match="write:default.keyed"):
        Stream(server, "keyed", token)
    stream = Stream(server, token=token)
    stream.commit([1])
    server("token", "revoke", "app")
    assert stream.wait_for_error()[0] == "unauthenticated"
