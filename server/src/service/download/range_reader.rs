//! Streams a range of a download session's rows, within the read memory pool.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt, TryStreamExt, future, stream};
use tokio::task::JoinError;
use tokio::time::Instant;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tracing::Instrument;
use tunnel_codec::{BatchEncoding, Layout};
use tunnel_runtime::{MemoryPool, MemoryReservation, cpu};
use tunnel_table::{RowGroupSlice, SliceIterator, SliceOutput, run_concurrently};
use tunnel_types::limits::MIB;
use tunnel_types::{Error, ErrorKind, Result, SessionId, bail};

use super::lease::{LeaseManager, StreamLease};
use super::message_queue::{MessageSender, create_queue};
use super::plan::{DownloadPlan, attribute_to_vacuum};
use super::range_encoder::RangeEncoder;
use super::request::RowFilter;
use super::session::DownloadSession;
use crate::auth::{Authenticator, Caller};
use crate::metrics::Metrics;
use crate::stream_limiter::StreamLimiter;

const MAX_CONCURRENT_READ_BATCHES: usize = 2;
/// The estimated memory of the slices that are read together, unless there is only one.
const MAX_READ_BATCH_BYTES: usize = 32 * MIB;
/// A range of at most this many rows may use [`RangeReader::short_range_pool`].
const MAX_SHORT_RANGE_ROWS: u64 = 1000;

pub(crate) struct ReadRangeRequest {
    pub(crate) session_id: SessionId,
    pub(crate) start_row: u64,
    /// `None`, or a count past the end, selects all remaining rows.
    pub(crate) row_count: Option<u64>,
    /// Empty selects every column that the target does not fix.
    pub(crate) columns: Vec<String>,
    /// Selects the encoder of Tunnel's own protocol. A front end with another encoder ignores it.
    pub(crate) encoding: BatchEncoding,
    /// Whether chunks that must be encoded again are left uncompressed.
    pub(crate) skips_compression: bool,
    /// The session's filter, which the id of a session with no lease cannot hold. With it, any
    /// replica can rebuild that session. It has no effect on which rows are read.
    pub(crate) filter: RowFilter,
}

/// What protects a range of a session that has no lease from a vacuum.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RangeProtection {
    /// A lease that ends with the stream.
    TemporaryLease,
    /// Nothing, so a vacuum can fail the read.
    None,
}

/// A validated [`ReadRangeRequest`], and its progress.
struct RangeScan<E: RangeEncoder> {
    caller: Caller,
    plan: Arc<DownloadPlan>,
    layout: Arc<Layout>,
    lease: StreamLease,
    sender: MessageSender<E::Message>,
    is_short: bool,
    /// The rows from the start of the slice that is being sent.
    remaining_rows: Range<u64>,
    /// The encoder's state at the start of that slice.
    encoder: E,
    /// The number of that slice's messages that were sent.
    sent_message_count: usize,
}

/// A slice whose first step has been encoded.
struct StartedSlice<B> {
    row_count: u64,
    first_step: Step<B>,
}

/// The batches of one encoding step, and the steps after it.
struct Step<B> {
    batches: Vec<B>,
    remaining_steps: Option<SliceIterator<Vec<B>>>,
}

impl<B> Step<B> {
    fn encode_next(mut steps: SliceIterator<Vec<B>>) -> Result<Self> {
        let batches = steps.next().transpose()?;
        let has_more = batches.is_some() && steps.size_hint().1 != Some(0);
        Ok(Self {
            batches: batches.unwrap_or_default(),
            remaining_steps: has_more.then_some(steps),
        })
    }
}

/// Runs the task behind each range stream.
pub(crate) struct RangeReader {
    pub(crate) authenticator: Arc<Authenticator>,
    pub(crate) leases: Arc<LeaseManager>,
    pub(crate) memory_pool: Arc<MemoryPool>,
    /// Lets a preview of a few rows bypass the bulk reads that wait for `memory_pool`.
    pub(crate) short_range_pool: MemoryPool,
    pub(crate) stream_limiter: Arc<StreamLimiter>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) background_tasks: TaskTracker,
    pub(crate) idle_timeout: Duration,
    pub(crate) allows_local_reads: bool,
}

impl RangeReader {
    /// Validates `request` and starts reading. Dropping the stream cancels the read.
    pub(super) async fn open_stream<E: RangeEncoder>(
        self: Arc<Self>,
        caller: Caller,
        session: DownloadSession,
        request: ReadRangeRequest,
        encoder: E,
        protection: RangeProtection,
    ) -> Result<impl Stream<Item = Result<E::Message>> + use<E>> {
        let DownloadSession { id, plan, lease } = session;
        let total_row_count = plan.row_offsets.row_count();
        let rows = resolve_row_range(request.start_row, request.row_count, total_row_count)?;
        let mut layout = plan.scan_plan.project(&request.columns)?;
        if request.skips_compression {
            layout = layout.without_compression();
        }
        let slot = self.stream_limiter.acquire_slot()?;
        let lease = match lease {
            Some(lease) => StreamLease::from_session(self.leases.clone(), id, lease),
            None if protection == RangeProtection::None => {
                StreamLease::without_record(self.leases.clone())
            }
            None => {
                let lease = self.leases.build_lease(&plan, &caller.name);
                StreamLease::acquire(self.leases.clone(), lease, &self.background_tasks).await?
            }
        };
        let (sender, messages) = create_queue(self.idle_timeout);
        let scan = RangeScan {
            caller,
            plan,
            layout,
            lease,
            sender,
            is_short: rows.end - rows.start <= MAX_SHORT_RANGE_ROWS,
            remaining_rows: rows,
            encoder,
            sent_message_count: 0,
        };
        let producer = async move {
            let _slot = slot;
            let started_at = Instant::now();
            let result = self.send_range(scan).await;
            self.metrics
                .record_call("ReadRange.stream", &result, started_at.elapsed());
            result
        };
        let task = AbortOnDropHandle::new(tokio::spawn(producer.in_current_span()));
        let trailer = stream::once(task).filter_map(|result| {
            future::ready(result.map_err(read_task_error).flatten().transpose())
        });
        Ok(messages.map(Ok).chain(trailer))
    }

    /// Sends the rows, and returns the trailer.
    async fn send_range<E: RangeEncoder>(
        &self,
        mut scan: RangeScan<E>,
    ) -> Result<Option<E::Message>> {
        let result = self.send_rows(&mut scan).await;
        scan.lease.release_if_temporary().await;
        if let Err(error) = result {
            let plan = &scan.plan;
            return Err(attribute_to_vacuum(
                error,
                &plan.log,
                &plan.target().table,
                plan.version,
                plan.options.change_range,
            )
            .await);
        }
        Ok(scan.encoder.build_trailer())
    }

    async fn send_rows<E: RangeEncoder>(&self, scan: &mut RangeScan<E>) -> Result<()> {
        loop {
            let is_complete = self.send_until_stalled(scan).await?;
            // The stream holds no reservation here, however long its client takes.
            scan.sender.wait_for_client(E::detach_message).await?;
            if is_complete {
                return Ok(());
            }
        }
    }

    /// Sends the remaining rows. Returns false if it instead released its memory to other streams,
    /// because the client stalled.
    async fn send_until_stalled<E: RangeEncoder>(&self, scan: &mut RangeScan<E>) -> Result<bool> {
        let output = scan.encoder.get_slice_output();
        let is_short = scan.is_short;
        let layout = scan.layout.clone();
        let encoder = scan.encoder.clone();
        // Read batches reserve memory in order, so a stream never waits for the memory of one batch
        // while it holds that of a later one.
        let mut read_batches = scan
            .plan
            .scan_plan
            .plan_read_batches(&scan.plan.row_offsets, scan.remaining_rows.clone())
            .map_ok(|slices| stream::iter(group_by_memory(slices, &layout, output)).map(Ok))
            .try_flatten()
            .and_then(|batch: ReadBatch| async move {
                let reservation = self.reserve_memory(batch.size_bytes, is_short).await?;
                Ok((batch.slices, reservation))
            })
            .map_ok(|(slices, reservation)| spawn_read(slices, &layout, &encoder, reservation))
            .try_buffered(MAX_CONCURRENT_READ_BATCHES)
            .boxed();
        while let Some((slices, reservation)) = read_batches.try_next().await? {
            self.authenticator.revalidate_token(&scan.caller).await?;
            for slice in slices {
                if !self.send_slice(scan, slice, &reservation).await? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Sends the unsent messages of the next slice. Returns false if the client stalled.
    async fn send_slice<E: RangeEncoder>(
        &self,
        scan: &mut RangeScan<E>,
        slice: StartedSlice<E::Batch>,
        reservation: &MemoryReservation,
    ) -> Result<bool> {
        let is_contended =
            || self.memory_pool.is_contended() || self.short_range_pool.is_contended();
        let mut encoder = scan.encoder.clone();
        let mut message_count = 0;
        let mut size_bytes = 0;
        let mut step = slice.first_step;
        loop {
            scan.lease.renew_if_due().await?;
            // The next step is encoded while this one is sent.
            let next_step = step.remaining_steps.map(|steps| {
                let reservation = reservation.clone();
                cpu::spawn(move || {
                    let _reservation = reservation;
                    Step::encode_next(steps)
                })
            });
            for batch in step.batches {
                size_bytes += E::get_size_bytes(&batch);
                for message in encoder.frame_batch(batch) {
                    message_count += 1;
                    if message_count <= scan.sent_message_count {
                        continue;
                    }
                    if !scan
                        .sender
                        .send_unless_stalled(message, is_contended)
                        .await?
                    {
                        return Ok(false);
                    }
                    scan.sent_message_count = message_count;
                }
            }
            match next_step {
                Some(next_step) => step = next_step.await?,
                None => break,
            }
        }
        self.metrics.rows_read.inc_by(slice.row_count);
        self.metrics.bytes_read.inc_by(size_bytes as u64);
        scan.remaining_rows.start += slice.row_count;
        scan.encoder = encoder;
        scan.sent_message_count = 0;
        Ok(true)
    }

    async fn reserve_memory(&self, size_bytes: usize, is_short: bool) -> Result<MemoryReservation> {
        let shared = Box::pin(self.memory_pool.reserve(size_bytes));
        if !is_short {
            return shared.await;
        }
        let dedicated = Box::pin(self.short_range_pool.reserve(size_bytes));
        future::select(shared, dedicated).await.factor_first().0
    }
}

fn resolve_row_range(
    start_row: u64,
    row_count: Option<u64>,
    total_row_count: u64,
) -> Result<Range<u64>> {
    if start_row > total_row_count {
        bail!(
            Invalid,
            "row {start_row} is past the end of the session's {total_row_count} rows; row indexes are zero-based"
        );
    }
    let end_row = start_row.saturating_add(row_count.unwrap_or(u64::MAX));
    Ok(start_row..end_row.min(total_row_count))
}

/// Consecutive slices that are read concurrently, under one reservation.
struct ReadBatch {
    slices: Vec<RowGroupSlice>,
    size_bytes: usize,
}

/// Regroups slices by their decoded size, which can be far more than their stored size.
fn group_by_memory(
    slices: Vec<RowGroupSlice>,
    layout: &Arc<Layout>,
    output: SliceOutput,
) -> Vec<ReadBatch> {
    let mut batches = Vec::<ReadBatch>::new();
    for slice in slices {
        let size_bytes = slice.estimate_memory_bytes(layout.clone(), output);
        match batches.last_mut() {
            Some(batch) if batch.size_bytes.saturating_add(size_bytes) <= MAX_READ_BATCH_BYTES => {
                batch.slices.push(slice);
                batch.size_bytes += size_bytes;
            }
            _ => batches.push(ReadBatch {
                slices: vec![slice],
                size_bytes,
            }),
        }
    }
    batches
}

/// Fetches and starts to encode `slices` concurrently, on a task that progresses even while the
/// future is not polled.
fn spawn_read<E: RangeEncoder>(
    slices: Vec<RowGroupSlice>,
    layout: &Arc<Layout>,
    encoder: &E,
    reservation: MemoryReservation,
) -> impl Future<Output = Result<(Vec<StartedSlice<E::Batch>>, MemoryReservation)>> + use<E> {
    let start_slice = |slice: RowGroupSlice| {
        let layout = layout.clone();
        let encoder = encoder.clone();
        let reservation = reservation.clone();
        async move {
            let row_count = slice.row_count() as u64;
            if let Some(batch) = encoder.locate_slice(&slice, &layout) {
                let first_step = Step {
                    batches: vec![batch],
                    remaining_steps: None,
                };
                return Ok(StartedSlice {
                    row_count,
                    first_step,
                });
            }
            let fetched_slice = slice.fetch_chunks(layout.clone()).await?;
            let first_step = cpu::spawn(move || {
                let _reservation = reservation;
                Step::encode_next(encoder.encode_slice(fetched_slice, layout)?)
            });
            Ok(StartedSlice {
                row_count,
                first_step: first_step.await?,
            })
        }
    };
    let reads = slices.into_iter().map(start_slice).collect();
    let task = AbortOnDropHandle::new(tokio::spawn(run_concurrently(reads)));
    async move { Ok((task.await.map_err(read_task_error)??, reservation)) }
}

fn read_task_error(cause: JoinError) -> Error {
    Error::from_source(ErrorKind::Internal, "a read task failed", cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn row_range_is_clamped_but_must_start_within_the_session() {
        assert_eq!(resolve_row_range(2, Some(3), 10).unwrap(), 2..5);
        assert_eq!(resolve_row_range(2, None, 10).unwrap(), 2..10);
        assert_eq!(resolve_row_range(2, Some(u64::MAX), 10).unwrap(), 2..10);
        assert_eq!(resolve_row_range(10, Some(1), 10).unwrap(), 10..10);
        assert_eq!(
            resolve_row_range(11, None, 10).unwrap_err().kind(),
            ErrorKind::Invalid
        );
    }
}
