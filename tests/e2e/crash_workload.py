"""Writers and a reader that continue their work on a new server after a crash."""

import itertools
import threading
import zlib
from dataclasses import dataclass, field

import grpc
import wire
from wire import pb

# The rows of one commit: two blocks, each with both partitions.
ROWS_PER_COMMIT = 8
TABLE_DEFINITION = "(n BIGINT) PARTITIONED BY (p INT)"


@dataclass
class PendingUpload:
    rows: range
    session: str = ""
    receipts: list = field(default_factory=list)


def build_batch(rows):
    values = [pb.Values(ints=rows), pb.Values(ints=[n % 2 for n in rows])]
    columns = pb.Columns(columns=values).SerializeToString()
    return pb.Batch(rows=len(rows), crc32=zlib.crc32(columns), columns=columns)


class CrashWorkload:
    """Commits numbered rows to one table. A call interrupted by a crash is retried after restart."""

    def __init__(self, table, writers=2):
        self.target = pb.Target(table=table)
        self.first_row_numbers = itertools.count(0, ROWS_PER_COMMIT)
        self.uploads = [None] * writers
        self.acknowledged_rows = set()
        self.snapshot_count = 0
        self.failed_call_count = 0

    def allocate_rows(self):
        first_row = next(self.first_row_numbers)
        return range(first_row, first_row + ROWS_PER_COMMIT)

    def start(self, server):
        self.channel = wire.open_channel(server)
        self.stub = wire.services.TunnelStub(self.channel)
        self.stopped = threading.Event()
        operations = [lambda w=w: self.commit_rows(w) for w in range(len(self.uploads))] + [
            self.verify_snapshot
        ]
        self.threads = [
            threading.Thread(target=self.run_until_stopped, args=[operation])
            for operation in operations
        ]
        self.failures = []
        for thread in self.threads:
            thread.start()

    def stop(self, server_died):
        self.stopped.set()
        for thread in self.threads:
            thread.join()
        self.channel.close()
        for failure in self.failures:
            # An error from the server has a kind in its metadata; a broken connection has none.
            is_disconnect = isinstance(failure, grpc.RpcError) and not failure.trailing_metadata()
            if not (server_died and is_disconnect):
                raise failure
        self.failed_call_count += len(self.failures)

    def run_until_stopped(self, operation):
        try:
            operation()
            while not self.stopped.is_set():
                operation()
        except Exception as failure:
            self.failures.append(failure)

    def commit_rows(self, writer):
        upload = self.uploads[writer] = self.uploads[writer] or PendingUpload(self.allocate_rows())
        if not upload.session:
            upload.session = self.stub.CreateUpload(
                pb.CreateUploadRequest(target=self.target)
            ).session
        for block in range(len(upload.receipts), 2):
            rows = upload.rows[block * ROWS_PER_COMMIT // 2 :][: ROWS_PER_COMMIT // 2]
            messages = wire.build_block_messages(upload.session, block, [build_batch(rows)])
            upload.receipts.append(self.stub.WriteBlock(iter(messages)))
        self.stub.Commit(pb.CommitRequest(session=upload.session, receipts=upload.receipts))
        self.acknowledged_rows.update(upload.rows)
        self.uploads[writer] = None

    def verify_snapshot(self):
        expected_rows = self.acknowledged_rows.copy()
        session = self.stub.CreateDownload(pb.CreateDownloadRequest(target=self.target)).session
        responses = list(self.stub.ReadRange(pb.ReadRangeRequest(session=session)))
        batches = [pb.Columns.FromString(response.batch.columns) for response in responses[:-1]]
        rows = sorted(n for columns in batches for n in columns.columns[0].ints)
        complete_commits = [
            n
            for first_row in sorted({n - n % ROWS_PER_COMMIT for n in rows})
            for n in range(first_row, first_row + ROWS_PER_COMMIT)
        ]
        assert rows == complete_commits, "a row is duplicated, or a commit is partially visible"
        assert expected_rows <= set(rows), "an acknowledged row is lost"
        self.snapshot_count += 1
        self.stopped.wait(0.02)
