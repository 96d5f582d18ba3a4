//! The first half of a block's pipeline: reads the stream, reserves memory for each batch, and
//! starts its verification on the CPU pool.

use std::sync::Arc;
use std::time::Duration;

use arrow_array::RecordBatch;
use futures::{FutureExt, Stream, StreamExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use tunnel_codec::stream::{DecodeEvent, StreamChecksum, StreamDecoder, StreamMessage, Trailer};
use tunnel_codec::{EncodedBatch, Layout, estimate_batch_size};
use tunnel_runtime::{MemoryPool, MemoryReservation, cpu};
use tunnel_types::{Result, bail};

use super::batch_verifier::BatchVerifier;
use super::repository::SessionRepository;
use super::session::UploadSession;
use super::staging::{StagingCommand, VerifiedBatch};
use crate::auth::{Authenticator, Caller};
use crate::metrics::Metrics;
use crate::stream_limiter::{POLL_INTERVAL, STALL_TIMEOUT, extend_stall_deadline};

/// One message of a block's stream, from any front end.
pub(crate) enum BlockMessage {
    /// A message of Tunnel's own stream format, which ends with a trailer.
    Native(StreamMessage),
    /// A batch of another protocol.
    Deferred(DeferredBatch),
    /// A message of another protocol that has no rows. It resets the idle timeout.
    Heartbeat,
    /// Makes each row of the block a partial update of these columns.
    UpdateColumns(Vec<String>),
    /// The other protocol has established that the stream is complete.
    End,
}

/// A batch that is decoded only after memory has been reserved for it.
pub(crate) struct DeferredBatch {
    pub(crate) row_count: u64,
    /// Equal CRCs must imply equal rows.
    pub(crate) crc: u32,
    pub(crate) encoded_bytes: usize,
    pub(crate) estimated_decoded_bytes: usize,
    /// Returns the rows with exactly the session's batch columns. It runs on the CPU pool.
    pub(crate) decode: Box<dyn FnOnce() -> Result<RecordBatch> + Send>,
}

impl DeferredBatch {
    /// Wraps `rows`, which a front end has already decoded from `encoded_bytes` of input.
    pub(crate) fn from_decoded(rows: RecordBatch, crc: u32, encoded_bytes: usize) -> Self {
        Self {
            row_count: rows.num_rows() as u64,
            crc,
            encoded_bytes,
            estimated_decoded_bytes: estimate_batch_size(&rows),
            decode: Box::new(move || Ok(rows)),
        }
    }
}

/// What a complete stream has declared about its rows.
pub(super) struct ReceivedBlock {
    pub(super) trailer: Trailer,
    /// Empty unless the rows are partial updates.
    pub(super) update_columns: Vec<String>,
}

/// Receives block streams, and enforces their memory limit and timeouts.
pub(crate) struct BlockReceiver {
    pub(crate) authenticator: Arc<Authenticator>,
    pub(crate) repository: Arc<SessionRepository>,
    pub(crate) memory_pool: Arc<MemoryPool>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) idle_timeout: Duration,
}

impl BlockReceiver {
    /// Sends each batch of `messages` to `commands`, and verifies the trailer.
    pub(super) async fn receive_batches(
        &self,
        caller: &Caller,
        session: &UploadSession,
        layout: &Arc<Layout>,
        mut messages: impl Stream<Item = Result<BlockMessage>> + Unpin,
        commands: mpsc::Sender<StagingCommand>,
    ) -> Result<ReceivedBlock> {
        let mut pipeline = BatchPipeline {
            memory_pool: &self.memory_pool,
            metrics: &self.metrics,
            verifier: BatchVerifier::new(&session.record, layout.clone())?,
            commands,
            decoder: StreamDecoder::default(),
            deferred_checksum: StreamChecksum::default(),
            row_group_reservation: None,
            stall_deadline: Instant::now(),
        };
        let renewal_interval_millis = self.repository.session_timeout_millis / 4;
        let mut renewed_at = Instant::now();
        let mut update_columns = Vec::new();
        let trailer = loop {
            let message = self
                .receive_message(caller, &mut messages, pipeline.get_stall_deadline())
                .await?;
            if renewed_at.elapsed().as_millis() as i64 > renewal_interval_millis {
                self.repository.renew_session(session.id).await?;
                renewed_at = Instant::now();
            }
            match message {
                BlockMessage::Native(message) => {
                    if let Some(trailer) = pipeline.push_native(message).await? {
                        break trailer;
                    }
                }
                BlockMessage::Deferred(batch) => pipeline.push_deferred(batch).await?,
                BlockMessage::Heartbeat => {}
                BlockMessage::UpdateColumns(names) => update_columns = names,
                BlockMessage::End => break pipeline.deferred_checksum.trailer(),
            }
        };
        Ok(ReceivedBlock {
            trailer,
            update_columns,
        })
    }

    /// Waits for the next message. After `stall_deadline`, fails if other streams wait for memory.
    async fn receive_message(
        &self,
        caller: &Caller,
        messages: &mut (impl Stream<Item = Result<BlockMessage>> + Unpin),
        stall_deadline: Option<Instant>,
    ) -> Result<BlockMessage> {
        let started_at = Instant::now();
        loop {
            self.authenticator.revalidate_token(caller).await?;
            let is_stalled = stall_deadline.is_some_and(|deadline| deadline < Instant::now());
            if is_stalled && self.memory_pool.is_contended() {
                bail!(
                    Unavailable,
                    "the stream was idle or slow while other streams waited for its memory, and was terminated; send the block again"
                );
            }
            match timeout(POLL_INTERVAL, messages.next()).await {
                Ok(Some(message)) => return message,
                // A cancelled stream also ends this way.
                Ok(None) => bail!(
                    Checksum,
                    "the stream ended without a trailer, so it may be incomplete; send the block again"
                ),
                Err(_) if started_at.elapsed() > self.idle_timeout => bail!(
                    Unavailable,
                    "the stream was idle for {} s and was terminated; send the block again",
                    started_at.elapsed().as_secs()
                ),
                Err(_) => {}
            }
        }
    }
}

/// The state of one stream.
struct BatchPipeline<'a> {
    memory_pool: &'a MemoryPool,
    metrics: &'a Metrics,
    verifier: BatchVerifier,
    /// Send errors are ignored: the receiver is dropped only when staging fails, which reports why.
    commands: mpsc::Sender<StagingCommand>,
    decoder: StreamDecoder,
    deferred_checksum: StreamChecksum,
    /// The memory of the row group whose chunks are arriving.
    row_group_reservation: Option<MemoryReservation>,
    /// When the sender of that row group falls too far behind to keep its memory from others.
    stall_deadline: Instant,
}

impl BatchPipeline<'_> {
    fn get_stall_deadline(&self) -> Option<Instant> {
        self.decoder
            .has_partial_row_group()
            .then_some(self.stall_deadline)
    }

    /// Returns the trailer if `message` ends the stream.
    async fn push_native(&mut self, message: StreamMessage) -> Result<Option<Trailer>> {
        match &message {
            StreamMessage::ChunkData(data) => {
                self.stall_deadline = extend_stall_deadline(self.stall_deadline, data.len());
            }
            StreamMessage::RowGroupHeader(header) if !self.decoder.has_partial_row_group() => {
                self.row_group_reservation =
                    Some(self.reserve_memory(header.validate_size()?).await?);
                self.stall_deadline = Instant::now() + STALL_TIMEOUT;
            }
            StreamMessage::RowGroupHeader(_)
            | StreamMessage::PlainBatch { .. }
            | StreamMessage::Trailer(_) => {}
        }
        match self.decoder.push(message)? {
            DecodeEvent::Pending => {}
            DecodeEvent::Batch(batch) => self.push_encoded(batch).await?,
            DecodeEvent::End(trailer) => return Ok(Some(trailer)),
        }
        Ok(None)
    }

    async fn push_encoded(&mut self, batch: EncodedBatch) -> Result<()> {
        self.record_batch(batch.row_count() as u64, batch.size_bytes());
        let reservation = match self.row_group_reservation.take() {
            Some(reservation) => reservation,
            None => {
                self.reserve_memory(self.verifier.estimate_decoded_size(&batch).await?)
                    .await?
            }
        };
        self.start_verification(reservation, move |verifier| verifier.verify_batch(batch))
            .await;
        Ok(())
    }

    async fn push_deferred(&mut self, batch: DeferredBatch) -> Result<()> {
        self.deferred_checksum.add_batch(batch.row_count, batch.crc);
        self.record_batch(batch.row_count, batch.encoded_bytes);
        let reservation = self.reserve_memory(batch.estimated_decoded_bytes).await?;
        self.start_verification(reservation, move |verifier| {
            verifier.verify_decoded_batch((batch.decode)()?)
        })
        .await;
        Ok(())
    }

    fn record_batch(&self, row_count: u64, size_bytes: usize) {
        self.metrics.rows_written.inc_by(row_count);
        self.metrics.bytes_written.inc_by(size_bytes as u64);
    }

    async fn reserve_memory(&self, size_bytes: usize) -> Result<MemoryReservation> {
        if let Some(reservation) = self.memory_pool.try_reserve(size_bytes) {
            return Ok(reservation);
        }
        // A stream that waits must release what it holds, or two streams could deadlock.
        let _ = self.commands.send(StagingCommand::ReleaseMemory).await;
        self.memory_pool.reserve(size_bytes).await
    }

    async fn start_verification(
        &self,
        reservation: MemoryReservation,
        verify: impl FnOnce(&BatchVerifier) -> Result<VerifiedBatch> + Send + 'static,
    ) {
        let verifier = self.verifier.clone();
        let verification = cpu::spawn(move || verify(&verifier)).boxed();
        let _ = self
            .commands
            .send(StagingCommand::Write {
                verification,
                reservation,
            })
            .await;
    }
}
