//! Schedules decoding and encoding on the CPU pool, in order and with bounded memory.

use std::future::ready;
use std::pin::Pin;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use futures::stream::{self, BoxStream, Peekable};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use tunnel_codec::{
    EncodedBatch, Layout, PartAssembler, RowGroupPart, decode_batch, estimate_batch_size,
    split_batch,
};
use tunnel_runtime::cpu;
use tunnel_types::limits::{MIB, TARGET_ROW_GROUP_BYTES, TARGET_ROW_GROUP_ROWS};
use tunnel_types::{PartitionValues, Result};

use super::encoder::SegmentEncoder;
use super::segment::EncodedSegment;
use super::task::{EncodeTask, Tasks, plan_text_tasks};

/// A batch below both of these limits is merged with adjacent small batches.
const SMALL_BATCH_ROWS: usize = TARGET_ROW_GROUP_ROWS / 4;
const SMALL_BATCH_BYTES: usize = 2 * MIB;
/// Replaces [`SMALL_BATCH_ROWS`] for the rows that a predicate leaves of each row group. The server
/// has just encoded those, and merging them would do so again.
const SMALL_FILTERED_BATCH_ROWS: usize = 4096;
/// The minimum size charged for a merged batch, which bounds the number of batches in a group.
const MIN_BATCH_COST_BYTES: usize = 4096;
const DECODE_CONCURRENCY: usize = 2;
/// What decodes to more than this is decoded alone.
const MAX_CONCURRENT_DECODED_BYTES: usize = 2 * TARGET_ROW_GROUP_BYTES;
/// The decoded size of a part of a row group, for each thread that can decode its pages.
const PART_BYTES_PER_THREAD: usize = 2 * MIB;
const COLUMNAR_ENCODE_CONCURRENCY: usize = 3;
/// The limits of a slice in [`map_batch_slices`], with which its input and output stay in cache.
const MAX_SLICE_ROWS: usize = 16_384;
const MAX_SLICE_BYTES: usize = MIB;

type ResultStream<T> = BoxStream<'static, Result<T>>;

/// What one job of the CPU pool decodes.
enum DecodeInput {
    Batches(Vec<EncodedBatch>),
    Part(RowGroupPart, PartitionValues),
}

enum DecodeOutput {
    Tasks(Tasks),
    /// The arrays of a part, with their column indexes.
    Arrays(Vec<(usize, ArrayRef)>, PartitionValues),
}

/// Encodes fetched batches on the CPU pool, and yields the segments in row order.
/// `is_filtered` says whether a predicate selected the rows.
pub fn encode_segments(
    encoder: &Arc<SegmentEncoder>,
    batches: BoxStream<'static, Result<EncodedBatch>>,
    is_filtered: bool,
) -> BoxStream<'static, Result<EncodedSegment>> {
    let encode_task = {
        let encoder = encoder.clone();
        move |task| Ok(stream::iter(encoder.encode_task(task)?.into_iter().map(Ok)))
    };
    let encode_concurrency = if encoder.options().format.is_text() {
        2 * cpu::get_thread_count() + 2
    } else {
        COLUMNAR_ENCODE_CONCURRENCY
    };
    let small_row_count = if is_filtered {
        SMALL_FILTERED_BATCH_ROWS
    } else {
        SMALL_BATCH_ROWS
    };
    let groups = group_small_batches(batches, small_row_count);
    let tasks = decode_groups(encoder, groups);
    map_in_order(tasks, encode_concurrency, has_oversized_row, encode_task)
        .try_flatten()
        .boxed()
}

/// Decodes groups of batches on the CPU pool, and yields their tasks in row order.
fn decode_groups(
    encoder: &Arc<SegmentEncoder>,
    groups: ResultStream<Vec<EncodedBatch>>,
) -> ResultStream<EncodeTask> {
    let split = {
        let encoder = encoder.clone();
        move |group| ready(split_group(&encoder, group).map(|inputs| stream::iter(inputs).map(Ok)))
    };
    let decode = {
        let encoder = encoder.clone();
        move |input| match input {
            DecodeInput::Batches(group) => encoder.plan_tasks(&group).map(DecodeOutput::Tasks),
            DecodeInput::Part(part, partition_values) => Ok(DecodeOutput::Arrays(
                encoder.decode_part(&part)?,
                partition_values,
            )),
        }
    };
    let mut assembler = PartAssembler::new(encoder.get_output_column_count());
    let assemble = move |output| {
        ready(match output {
            DecodeOutput::Tasks(tasks) => Ok(tasks),
            DecodeOutput::Arrays(arrays, partition_values) => assembler
                .push(arrays)
                .map(|batches| plan_text_tasks(batches, partition_values)),
        })
    };
    let inputs = groups.and_then(split).try_flatten().boxed();
    map_in_order(inputs, DECODE_CONCURRENCY, is_oversized_input, decode)
        .and_then(assemble)
        .map_ok(stream::iter)
        .try_flatten()
        .boxed()
}

fn split_group(encoder: &SegmentEncoder, group: Vec<EncodedBatch>) -> Result<Vec<DecodeInput>> {
    let target_bytes = TARGET_ROW_GROUP_BYTES.min(PART_BYTES_PER_THREAD * cpu::get_thread_count());
    if let [EncodedBatch::RowGroup(row_group)] = &group[..]
        && let Some((parts, partition_values)) = encoder.split_row_group(row_group, target_bytes)?
    {
        let to_input = |part| DecodeInput::Part(part, partition_values.clone());
        return Ok(parts.into_iter().map(to_input).collect());
    }
    Ok(vec![DecodeInput::Batches(group)])
}

fn is_oversized_input(input: &DecodeInput) -> bool {
    match input {
        DecodeInput::Batches(group) => is_oversized_batch(&group[0]),
        DecodeInput::Part(part, _) => part.estimate_decoded_size() > MAX_CONCURRENT_DECODED_BYTES,
    }
}

/// Decodes fetched batches and maps small slices of them on the CPU pool, and yields the results in
/// row order. Each slice has the columns of `layout`, which may be dictionary arrays.
pub fn map_batch_slices<T: Send + 'static>(
    layout: Arc<Layout>,
    batches: BoxStream<'static, Result<EncodedBatch>>,
    transform: impl Fn(RecordBatch) -> Result<T> + Clone + Send + 'static,
) -> BoxStream<'static, Result<T>> {
    let decode = move |encoded_batch: EncodedBatch| {
        let batch = decode_batch(&layout, &encoded_batch)?;
        let slices = split_batch(batch, MAX_SLICE_ROWS, MAX_SLICE_BYTES);
        Ok(stream::iter(slices.map(Ok)))
    };
    let slices = map_in_order(batches, DECODE_CONCURRENCY, is_oversized_batch, decode)
        .try_flatten()
        .boxed();
    let concurrency = 2 * cpu::get_thread_count() + 2;
    map_in_order(slices, concurrency, is_oversized_row, transform)
}

fn is_oversized_batch(batch: &EncodedBatch) -> bool {
    batch
        .estimate_decoded_size()
        .is_ok_and(|size_bytes| size_bytes > MAX_CONCURRENT_DECODED_BYTES)
}

fn is_oversized_row(batch: &RecordBatch) -> bool {
    batch.num_rows() == 1 && estimate_batch_size(batch) > TARGET_ROW_GROUP_BYTES / 4
}

fn has_oversized_row(task: &EncodeTask) -> bool {
    match task {
        EncodeTask::Passthrough(..) => false,
        EncodeTask::Batches(batches, _) => batches.iter().any(is_oversized_row),
    }
}

/// Maps up to `concurrency` items at once on the CPU pool, and keeps their order.
///
/// After an oversized item, no further item is read until that one's result has been yielded.
fn map_in_order<T: Send + 'static, U: Send + 'static>(
    items: ResultStream<T>,
    concurrency: usize,
    is_oversized: fn(&T) -> bool,
    transform: impl Fn(T) -> Result<U> + Clone + Send + 'static,
) -> ResultStream<U> {
    let admission = Arc::new(tokio::sync::Mutex::new(()));
    let start_next = move |mut items: ResultStream<T>| {
        let admission = admission.clone();
        let transform = transform.clone();
        async move {
            let guard = admission.lock_owned().await;
            let Some(item) = items.try_next().await? else {
                return Ok(None);
            };
            let guard = is_oversized(&item).then_some(guard);
            let task = cpu::spawn(move || transform(item));
            Ok(Some((task.map_ok(|output| (output, guard)), items)))
        }
    };
    stream::try_unfold(items, start_next)
        .try_buffered(concurrency)
        .map_ok(|(output, _guard)| output)
        .boxed()
}

/// Yields each large batch alone, and consecutive small batches together.
fn group_small_batches(
    batches: ResultStream<EncodedBatch>,
    small_row_count: usize,
) -> ResultStream<Vec<EncodedBatch>> {
    let is_small = move |batch: &EncodedBatch| {
        batch.row_count() < small_row_count && batch.size_bytes() < SMALL_BATCH_BYTES
    };
    let read_group = move |mut batches: Peekable<ResultStream<EncodedBatch>>| async move {
        let Some(first_batch) = batches.try_next().await? else {
            return Ok(None);
        };
        let mut row_count = first_batch.row_count();
        let mut decoded_bytes = first_batch.estimate_decoded_size()?;
        let mut group = vec![first_batch];
        while is_small(&group[0])
            && row_count < TARGET_ROW_GROUP_ROWS - SMALL_BATCH_ROWS
            && decoded_bytes < TARGET_ROW_GROUP_BYTES / 2
            && let Some(Ok(batch)) = Pin::new(&mut batches)
                .next_if(|next| next.as_ref().is_ok_and(is_small))
                .await
        {
            row_count += batch.row_count();
            decoded_bytes += batch.estimate_decoded_size()?.max(MIN_BATCH_COST_BYTES);
            group.push(batch);
        }
        Ok(Some((group, batches)))
    };
    stream::try_unfold(batches.peekable(), read_group).boxed()
}
