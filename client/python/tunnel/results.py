"""The values that calls return. All of them can be pickled."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple


class Column(NamedTuple):
    """A column of a table."""

    name: str
    type: str
    """The SQL type, such as `DECIMAL(15,2)`."""
    nullable: bool
    comment: str


@dataclass(frozen=True)
class Description:
    """A table's schema and version, and the row, byte, file and partition counts of a target."""

    target: str
    location: str
    """A path or URL that a Delta Lake reader can open."""
    version: int
    rows: int
    bytes: int
    files: int
    partitions: int
    columns: list[Column]
    partition_columns: list[str]
    primary_key: list[str] = field(default_factory=list)
    """The effective key, or an empty list."""
    order_by: str | None = None
    """The column that orders every write to the table."""
    optimize_due: bool = False
    """Whether `optimize` would make reading the target notably faster."""
    lifecycle_days: int | None = None
    """The `LIFECYCLE` that a MaxCompute client set. It is only recorded, and never deletes data."""


class Flushed(NamedTuple):
    """The rows of a stream that are durable and visible."""

    offset: int
    version: int | None
    """A table version that has the rows, or `None` until the writer has committed an append."""
    rows: int
    """The number of rows that the writer has committed since it was opened."""


@dataclass(frozen=True)
class Channel:
    """The committed state of a stream's channel."""

    name: str
    offset: int
    """The offset after the last committed rows."""
    epoch: int
    """Identifies the one writer that may append. Each open and each restore raises it."""
    position: str
    """The text that was committed with the offset, or an empty string."""


@dataclass(frozen=True)
class Optimized:
    """The result of `optimize`."""

    version: int
    """The last version that was committed or, if there is none, read."""
    removed_files: int
    added_files: int
    purged_rows: int
    """The deleted rows that the removed files stored."""
    skipped_files: int
    """The files that stay as they are, because other writers kept replacing them."""


@dataclass(frozen=True)
class LoadRecord:
    """What a table stores about the input that `cursor` or `new_files` has loaded."""

    name: str
    version: int
    """The table version that wrote the record."""
    has_files: bool
    source: str | None
    """A cursor's database and table or query. Like the next two, `None` for a record of files."""
    column: str | None
    value: str | None


@dataclass(frozen=True)
class Cursor:
    """A source's high-water mark before and after an upload, in the database's text form."""

    name: str
    """The name of its load record."""
    column: str
    previous: str | None
    value: str | None
    missed_rows: int
    """For an append, the rows that have appeared below the mark since the last run. None is loaded."""


@dataclass(frozen=True)
class Uploaded:
    """The result of an upload or an upsert."""

    rows: int
    version: int | None
    """The table version that contains the rows, or `None` with `scan="only"` or if `up_to_date`."""
    bytes: int
    duplicate: bool
    """Whether these rows were already committed under the label, so that nothing was added."""
    created: bool
    session: str | None
    bad_records: int
    bad_file: Path | None
    """A directory with the same layout, if the input has `k=v` directories."""
    dropped_columns: list[str] = field(default_factory=list, hash=False)
    """The input's columns that the table lacks, which `strict_schema=False` does not load."""
    skipped_files: list[str] = field(default_factory=list, hash=False)
    """The data files in a directory or glob whose names exclude them, such as `_a.csv`."""
    column_mapping: list[tuple[str, str]] = field(default_factory=list, hash=False)
    """If a header names no column, each of its names and the column at that position."""
    truncated_values: int = 0
    """The number of timestamps that `truncate_to_microseconds=True` changed."""
    schema_changes: list[str] = field(default_factory=list, hash=False)
    """What `evolve_schema=True` changed, such as `added note STRING`."""
    inserted: int | None = None
    """The number of keys that an upsert added. Like the next two, `None` for any other write."""
    updated: int | None = None
    deleted: int | None = None
    up_to_date: bool = False
    """Whether `cursor` or `new_files` found nothing to load, so that nothing was committed."""
    cursor: Cursor | None = None
    already_loaded_files: int = 0
    """With `new_files`, the number of listed files that earlier runs loaded."""
    changed_files: list[str] = field(default_factory=list, hash=False)
    """The loaded files whose content has changed since."""
    deferred_files: list[str] = field(default_factory=list, hash=False)
    """The files that are left to a later run, since they may still be written to."""


@dataclass(frozen=True)
class Streamed:
    """What one call of `stream` committed."""

    rows: int
    version: int | None
    """The version of the last commit, or `None` if there was none."""
    offset: int
    """The channel's offset, which grows with the committed bytes of input."""
    created: bool
    bad_records: int
    bad_file: Path | None
    dropped_columns: list[str] = field(default_factory=list, hash=False)
    """The input's columns that the table lacks, which `strict_schema=False` does not load."""


@dataclass(frozen=True)
class Downloaded:
    """The result of a download."""

    rows: int
    version: int
    bytes: int
    files: int
    table_id: str
    """With `version`, it is the next `since_version`: `f"{version}@{table_id}"`."""


class Receipt(NamedTuple):
    """The server's acknowledgement that one attempt at a block is durable."""

    block_id: int
    attempt: int
    rows: int
    crc32: int
    bytes: int


@dataclass(frozen=True)
class Committed:
    """The result of committing an upload session."""

    rows: int
    version: int
    bytes: int
    duplicate: bool
    """Whether these rows were already committed under the label, so that nothing was added."""
    inserted: int | None = None
    """The number of keys that an upsert added. Like the next two, `None` for any other write."""
    updated: int | None = None
    deleted: int | None = None


@dataclass(frozen=True)
class Progress:
    """The progress of a transfer, in `unit`."""

    done: int
    total: int | None
    """`None` if unknown, as for a stream."""
    unit: Literal["bytes", "rows"]
