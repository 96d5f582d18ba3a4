"""A concurrent workload: writers that commit numbered rows, and readers that verify each snapshot."""

import itertools
import threading
import time

import wire
from wire import pb

ROWS_PER_COMMIT = 10


class LiveWorkload:
    """Sends calls to the replicas round-robin with no retry, so that every failure is recorded."""

    def __init__(self, replicas, table, writers=8, readers=4, pause_seconds=0):
        self.pause_seconds = pause_seconds
        self.stubs = [wire.connect(replica) for replica in replicas]
        self.target = pb.Target(table=table)
        self.acknowledged_rows = []
        self.commits = []
        self.failures = []
        self.read_count = 0
        self.commit_numbers = itertools.count()
        self.stopped = threading.Event()
        operations = [self.commit_rows] * writers + [self.verify_snapshot] * readers
        self.threads = [
            threading.Thread(target=self.run_until_stopped, args=[operation])
            for operation in operations
        ]

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.stopped.set()
        for thread in self.threads:
            thread.join()

    def run_until_stopped(self, operation):
        stubs = itertools.cycle(self.stubs)
        try:
            while not self.stopped.is_set():
                operation(stubs)
        except Exception as failure:
            self.failures.append(failure)

    def commit_rows(self, stubs):
        first_row = next(self.commit_numbers) * ROWS_PER_COMMIT
        rows = list(range(first_row, first_row + ROWS_PER_COMMIT))
        open_time = time.monotonic()
        session = next(stubs).CreateUpload(pb.CreateUploadRequest(target=self.target)).session
        receipt = next(stubs).WriteBlock(
            iter(wire.build_block_messages(session, 0, [wire.build_int_batch(rows)]))
        )
        commit_time = time.monotonic()
        commit = next(stubs).Commit(pb.CommitRequest(session=session, receipts=[receipt]))
        self.commits.append((open_time, commit_time, time.monotonic(), commit.version))
        self.acknowledged_rows += rows
        self.stopped.wait(self.pause_seconds)

    def verify_snapshot(self, stubs):
        expected_rows = set(self.acknowledged_rows)
        download = next(stubs).CreateDownload(pb.CreateDownloadRequest(target=self.target))
        responses = list(next(stubs).ReadRange(pb.ReadRangeRequest(session=download.session)))
        batches = [pb.Columns.FromString(response.batch.columns) for response in responses[:-1]]
        rows = [n for batch in batches for n in batch.columns[0].ints]
        assert len(rows) == len(set(rows)) == download.rows and len(rows) % ROWS_PER_COMMIT == 0
        assert expected_rows <= set(rows)
        next(stubs).CloseDownload(pb.SessionRequest(session=download.session))
        self.read_count += 1
        self.stopped.wait(0.1)
