//! Divides decoded rows into the tasks that are encoded in parallel.

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use tunnel_codec::{self as codec, BatchCoalescer, RowGroup};
use tunnel_types::limits::MIB;
use tunnel_types::{PartitionValues, Result};

const MAX_TEXT_SEGMENT_ROWS: usize = 8192;

/// The input of one segment, or of several if the result is too large.
pub(super) enum EncodeTask {
    /// A row group whose chunks are written without being decoded.
    Passthrough(RowGroup, PartitionValues),
    Batches(Vec<RecordBatch>, PartitionValues),
}

pub(super) type Tasks = Box<dyn Iterator<Item = Result<EncodeTask>> + Send>;

/// Splits batches into slices that are small enough to format in parallel.
pub(super) fn plan_text_tasks(
    batches: Vec<RecordBatch>,
    partition_values: PartitionValues,
) -> Tasks {
    let slices = batches
        .into_iter()
        .flat_map(|batch| codec::split_batch(batch, MAX_TEXT_SEGMENT_ROWS, MIB));
    Box::new(
        slices.map(move |slice| Ok(EncodeTask::Batches(vec![slice], partition_values.clone()))),
    )
}

/// Expands dictionaries, and coalesces the batches into tasks of about one row group.
pub(super) fn plan_columnar_tasks(
    batches: Vec<RecordBatch>,
    partition_values: PartitionValues,
    schema: SchemaRef,
) -> Tasks {
    let mut coalescer = BatchCoalescer::for_single_partition();
    let expanded_batches = batches
        .into_iter()
        .flat_map(move |batch| codec::expand_dictionaries(batch, schema.clone()));
    // The final `None` flushes the coalescer.
    let groups = expanded_batches
        .map(Some)
        .chain([None])
        .flat_map(move |batch| match batch {
            Some(Ok(batch)) => coalescer.push(batch).into_iter().map(Ok).collect(),
            Some(Err(error)) => vec![Err(error)],
            None => match coalescer.take_buffered() {
                remainder if remainder.is_empty() => Vec::new(),
                remainder => vec![Ok(remainder)],
            },
        });
    Box::new(groups.map(move |batches| Ok(EncodeTask::Batches(batches?, partition_values.clone()))))
}
