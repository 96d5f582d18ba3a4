"""Download sessions, and readers of their row ranges."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from . import _native
from ._connection import Connection, SessionHandle
from ._progress import ProgressReporter
from .errors import ClosedError, TunnelError
from .options import Display
from .results import Column

if TYPE_CHECKING:
    import pandas
    import polars
    import pyarrow

# The number of rows that are converted to Python objects at a time.
_RECORD_SLICE_ROWS = 4096


class Reader:
    """Rows of one table version in a fixed order, fetched on demand. It can be consumed once.

    Iteration yields pyarrow batches. Any library that accepts an Arrow C stream accepts a reader.
    """

    def __init__(self, native: _native.Reader, progress: Display = None) -> None:
        self._native = native
        self._progress = progress
        self._has_started = False
        self.count = native.row_count
        """The number of rows."""
        self.version = native.version
        """The table version."""
        self.table_id = native.table_id
        """The table's id. `f"{version}@{table_id}"` is a later `since_version` or `if_version`."""

    def __repr__(self) -> str:
        return f"<Reader of {self.count} rows>"

    @property
    def schema(self) -> "pyarrow.Schema":
        """The schema of the batches."""
        import pyarrow

        return pyarrow.RecordBatchReader.from_stream(self._native.create_empty_stream()).schema

    def _ensure_not_started(self) -> None:
        if self._has_started:
            raise ClosedError(
                "the reader can be read only once, and iteration has already started; open another"
            )

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        self._ensure_not_started()
        return self._native.export_stream(requested_schema)

    def __iter__(self) -> Iterator["pyarrow.RecordBatch"]:
        import pyarrow

        self._ensure_not_started()
        self._has_started = True
        # The caller's loop may print, so a progress bar is drawn only on request.
        with ProgressReporter(self._progress or False) as report_progress:
            row_count = 0
            while (batches := self._native.read_batch()) is not None:
                row_count += len(batches)
                report_progress(row_count, self.count, "rows", [])
                yield from pyarrow.RecordBatchReader.from_stream(batches)

    def records(self) -> Iterator[tuple[Any, ...]]:
        """Yield each row as a tuple of Python values."""
        for batch in self:
            for start in range(0, batch.num_rows, _RECORD_SLICE_ROWS):
                columns = batch.slice(start, _RECORD_SLICE_ROWS).columns
                yield from zip(*(column.to_pylist() for column in columns), strict=True)

    def _read_all(self, native: _native.Reader) -> _native.Batches:
        self._ensure_not_started()
        with ProgressReporter(self._progress) as reporter:
            return native.read_all(reporter)

    def to_arrow(self) -> "pyarrow.Table":
        """Load all rows into a pyarrow table."""
        import pyarrow

        return pyarrow.table(self._read_all(self._native))

    def to_polars(self) -> "polars.DataFrame":
        """Load all rows into a Polars frame."""
        import polars

        # Polars stores text as views, and would otherwise build them on one thread.
        return polars.DataFrame(self._read_all(self._native.with_views()))

    def to_pandas(self) -> "pandas.DataFrame":
        """Load all rows into a pandas frame.

        Its columns are Arrow-backed, since NumPy would round a BIGINT column that has a NULL.
        """
        import pandas

        return self.to_arrow().to_pandas(types_mapper=pandas.ArrowDtype)

    def close(self) -> None:
        """Stop reading."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(TunnelError):
            self.close()


class RecordReader:
    """An iterator over a range's rows, as tuples."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._records = reader.records()
        self.count = reader.count
        """The number of rows."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, ...]:
        try:
            return next(self._records)
        except StopIteration:
            raise
        except BaseException:
            # A generator that has raised appears exhausted. A new one raises ClosedError instead.
            self._reader.__exit__()
            self._records = self._reader.records()
            raise

    def close(self) -> None:
        """Stop reading."""
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.__exit__()


def _attach_session(client: _native.Client, session_id: str) -> _native.DownloadSession:
    return client.attach_download(session_id)


class DownloadSession:
    """One pinned version of a table. It can be pickled, so that workers can read ranges of it.

    As a context manager it closes on exit, but only in the process that created it.
    """

    def __init__(
        self, connection: Connection, native: _native.DownloadSession, is_creator: bool
    ) -> None:
        info = native.get_info()
        self.id = info["id"]
        self.target = info["target"]
        self.version = info["version"]
        self.table_id = info["table_id"]
        self.count = info["row_count"]
        """The number of rows."""
        self.bytes = info["size_bytes"]
        """The stored size of the rows."""
        self.columns = [Column(*column) for column in info["columns"]]
        """A reader's default columns: all but the partition columns that the target fixes."""
        self._handle = SessionHandle(connection, self.id, _attach_session, native)
        self._creator_process_id = os.getpid() if is_creator else None

    def __repr__(self) -> str:
        return f"<DownloadSession {self.id} of {self.target!r}, version {self.version}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_creator_process_id": None}

    def split(self, parts: int) -> list[tuple[int, int]]:
        """Divide the rows evenly into `parts` ranges, and return the start and count of each."""
        return self._handle.native.split_rows(parts)

    def open_arrow_reader(
        self,
        start: int = 0,
        count: int | None = None,
        *,
        columns: Sequence[str] | None = None,
        progress: Display = False,
    ) -> Reader:
        """Read up to `count` rows, beginning at the zero-based index `start`."""
        options = {"start": start, "count": count, "columns": columns}
        reader = self._handle.native.open_reader(options, owns_session=False)
        return Reader(reader, progress)

    def open_record_reader(
        self, start: int = 0, count: int | None = None, *, columns: Sequence[str] | None = None
    ) -> RecordReader:
        """Like `open_arrow_reader`, but the reader yields tuples."""
        return RecordReader(self.open_arrow_reader(start, count, columns=columns))

    def close(self) -> None:
        """Release the version to vacuum. No process can read from the session afterwards."""
        self._handle.native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._creator_process_id == os.getpid():
            # An unreachable session expires.
            with contextlib.suppress(TunnelError):
                self.close()
