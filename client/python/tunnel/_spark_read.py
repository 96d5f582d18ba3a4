"""Reads the row ranges of a download session in Spark tasks."""

import inspect
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql.datasource import DataSourceReader, InputPartition
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from .downloads import DownloadSession
from .errors import InvalidError

# Without the option `tasks`, a task reads at most this many stored bytes and this many rows.
_DEFAULT_TASK_BYTES = 64 << 20
_DEFAULT_TASK_ROWS = 2_000_000
# Rows are split further, to use every core, only into tasks of at least this share of those limits.
_MIN_TASK_FRACTION = 1 / 16
_MAX_TASK_COUNT = 100_000


def convert_to_arrow_schema(schema: StructType) -> pa.Schema:
    # Later releases of Spark 4 require the time zone that earlier ones assume.
    if "timezone" in inspect.signature(to_arrow_schema).parameters:
        return to_arrow_schema(schema, timezone="UTC")
    return to_arrow_schema(schema)


def get_spark_schema(session: DownloadSession, columns: Sequence[str]) -> StructType:
    with session.open_arrow_reader(0, 0, columns=columns) as reader:
        return from_arrow_schema(reader.schema, prefer_timestamp_ntz=True)


def validate_requested_schema(session: DownloadSession, schema: StructType) -> None:
    table_schema = get_spark_schema(session, schema.names)
    for requested_field, table_field in zip(schema, table_schema, strict=True):
        requested_type = requested_field.dataType.simpleString()
        table_type = table_field.dataType.simpleString()
        if requested_type != table_type:
            raise InvalidError(
                f"column {table_field.name} is {table_type}, not {requested_type}; "
                "omit the schema and cast after reading, or restart a streaming query"
            )


def _choose_task_count(session: DownloadSession, requested_count: int | None) -> int:
    task_load = max(session.bytes / _DEFAULT_TASK_BYTES, session.count / _DEFAULT_TASK_ROWS)
    # Spark does not tell a data source its parallelism, so the driver's cores stand for it.
    core_count = os.cpu_count() or 1
    default_count = min(
        math.ceil(task_load / core_count) * core_count, int(task_load / _MIN_TASK_FRACTION)
    )
    return max(1, min(requested_count or default_count, session.count, _MAX_TASK_COUNT))


def split_session(
    session: DownloadSession, requested_task_count: int | None
) -> list[InputPartition]:
    """Return one row range of `session` for each task."""
    task_count = _choose_task_count(session, requested_task_count)
    return [InputPartition((session, *row_range)) for row_range in session.split(task_count)]


def read_partition(partition: InputPartition, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Yield the rows of a partition from `split_session`."""
    session, start, count = partition.value
    with session.open_arrow_reader(start, count, columns=schema.names) as reader:
        for batch in reader:
            # The types already match, but Spark requires its own field names and nullability.
            yield batch.rename_columns(schema.names).cast(schema)


@dataclass
class RangeReader(DataSourceReader):
    """Reads one row range in each task.

    It must not implement `pushFilters`. Spark 4.3 keeps one reader for each `load()`, so the filters
    that were pushed last would apply to every scan of that frame, even to one that has no filter.
    """

    session: DownloadSession
    schema: pa.Schema
    requested_task_count: int | None

    def partitions(self) -> list[InputPartition]:
        return split_session(self.session, self.requested_task_count)

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        return read_partition(partition, self.schema)
