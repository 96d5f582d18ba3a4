//! The write stage of a block's pipeline: writes verified batches to files, in arrival order.

use std::sync::Arc;

use arrow_array::RecordBatch;
use futures::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tunnel_codec::{
    BatchCoalescer, Layout, RowGroup, encode_verified_row_groups, estimate_batch_size,
    expand_dictionaries,
};
use tunnel_runtime::{MemoryPool, MemoryReservation, cpu};
use tunnel_table::upsert::ChangeSplitter;
use tunnel_types::Result;

use super::constraints::ConstraintChecker;
use super::digest::Digests;
use super::records::SessionRecord;
use super::staged_files::StagedFiles;
use crate::stream_limiter::POLL_INTERVAL;

/// A batch whose values are valid for the session's columns.
pub(crate) struct VerifiedBatch {
    pub(crate) data: BatchData,
    pub(crate) digests: Digests,
}

#[derive(Clone)]
pub(crate) enum BatchData {
    /// Stored as received.
    Encoded(RowGroup),
    /// Coalesced with adjacent batches, and then encoded.
    Decoded(RecordBatch),
    /// Like `Decoded`, once its dictionary arrays are expanded.
    DecodedWithDictionaries(RecordBatch),
}

pub(super) enum StagingCommand {
    /// Write a batch, once the CPU pool has verified it.
    Write {
        verification: BoxFuture<'static, Result<VerifiedBatch>>,
        reservation: MemoryReservation,
    },
    /// Release all reservations, because a stream is waiting for memory.
    ReleaseMemory,
}

/// Executes `commands` until their sender is dropped, and returns the digests of all rows.
pub(super) async fn stage_batches(
    mut commands: mpsc::Receiver<StagingCommand>,
    record: &SessionRecord,
    batch_layout: &Layout,
    files: &mut StagedFiles<'_>,
    memory_pool: &MemoryPool,
) -> Result<Digests> {
    let mut buffer = RowGroupBuffer::new(record, files)?;
    let mut digests = Digests::default();
    loop {
        let command = match timeout(POLL_INTERVAL, commands.recv()).await {
            Ok(Some(command)) => command,
            Ok(None) => break,
            Err(_) if memory_pool.is_contended() => StagingCommand::ReleaseMemory,
            Err(_) => continue,
        };
        match command {
            StagingCommand::ReleaseMemory => {
                buffer.flush(files).await?;
                files.release_memory().await?;
            }
            StagingCommand::Write {
                verification,
                reservation,
            } => {
                let batch = verification.await?;
                digests.append(&batch.digests);
                buffer
                    .write_batch(batch.data, reservation, batch_layout, memory_pool, files)
                    .await?;
            }
        }
    }
    buffer.flush(files).await?;
    Ok(digests)
}

/// Splits the batches of an upsert whose equal keys can belong in different files.
struct UpsertSplitter {
    changes: ChangeSplitter,
    /// They are checked here, since they do not apply to deletes.
    constraints: ConstraintChecker,
}

impl UpsertSplitter {
    /// Returns `None` unless the server splits the session's rows.
    fn new(record: &SessionRecord) -> Result<Option<Self>> {
        let Some(spec) = record
            .upsert
            .as_ref()
            .filter(|_| record.is_split_by_server())
        else {
            return Ok(None);
        };
        Ok(Some(Self {
            changes: ChangeSplitter::new(spec, &record.schema, &record.target)?,
            constraints: record.build_constraint_checker()?,
        }))
    }
}

/// Encodes and verifies `batches`, of which any may have no rows.
fn encode_rows(layout: &Layout, mut batches: Vec<RecordBatch>) -> Result<Vec<RowGroup>> {
    batches.retain(|batch| batch.num_rows() > 0);
    encode_verified_row_groups(layout, batches)
}

/// Accumulates decoded batches, with their reservations, until they fill a row group.
pub(crate) struct RowGroupBuffer {
    splitter: Option<Arc<UpsertSplitter>>,
    coalescer: BatchCoalescer,
    reservations: Vec<MemoryReservation>,
}

impl RowGroupBuffer {
    pub(crate) fn new(record: &SessionRecord, files: &StagedFiles<'_>) -> Result<Self> {
        Ok(Self {
            splitter: UpsertSplitter::new(record)?.map(Arc::new),
            coalescer: BatchCoalescer::new(files.layout()),
            reservations: Vec::new(),
        })
    }

    /// Writes or buffers a verified batch of `batch_layout`. It never waits for `memory_pool`.
    pub(crate) async fn write_batch(
        &mut self,
        data: BatchData,
        reservation: MemoryReservation,
        batch_layout: &Layout,
        memory_pool: &MemoryPool,
        files: &mut StagedFiles<'_>,
    ) -> Result<()> {
        match data {
            BatchData::Decoded(batch) => self.push(batch, Some(reservation), files).await,
            BatchData::DecodedWithDictionaries(batch) => {
                let slices = expand_dictionaries(batch, batch_layout.arrow_schema().clone());
                self.push_slices(slices, memory_pool, files).await
            }
            BatchData::Encoded(row_group) => {
                self.flush(files).await?;
                files
                    .write_row_groups(vec![row_group], Vec::new(), vec![reservation])
                    .await
            }
        }
    }

    async fn push(
        &mut self,
        batch: RecordBatch,
        reservation: Option<MemoryReservation>,
        files: &mut StagedFiles<'_>,
    ) -> Result<()> {
        self.reservations.extend(reservation);
        for batches in self.coalescer.push(batch) {
            self.write_batches(batches, files).await?;
        }
        Ok(())
    }

    /// Pushes each of `slices`, which are computed on the CPU pool. A slice for which there is no
    /// memory is written at once, since waiting while holding a reservation could deadlock.
    async fn push_slices(
        &mut self,
        mut slices: impl Iterator<Item = Result<RecordBatch>> + Send + 'static,
        memory_pool: &MemoryPool,
        files: &mut StagedFiles<'_>,
    ) -> Result<()> {
        loop {
            let next_slice;
            (next_slice, slices) =
                cpu::spawn(move || Ok((slices.next().transpose()?, slices))).await?;
            let Some(slice) = next_slice else {
                return Ok(());
            };
            let reservation = memory_pool.try_reserve(estimate_batch_size(&slice));
            let is_reserved = reservation.is_some();
            self.push(slice, reservation, files).await?;
            if !is_reserved {
                self.flush(files).await?;
            }
        }
    }

    pub(crate) async fn flush(&mut self, files: &mut StagedFiles<'_>) -> Result<()> {
        if self.coalescer.buffered_bytes() > 0 {
            let batches = self.coalescer.take_buffered();
            self.write_batches(batches, files).await?;
        }
        self.reservations.clear();
        Ok(())
    }

    async fn write_batches(
        &mut self,
        batches: Vec<RecordBatch>,
        files: &mut StagedFiles<'_>,
    ) -> Result<()> {
        let layout = Arc::clone(files.layout());
        let delete_layout = Arc::clone(files.delete_layout());
        let splitter = self.splitter.clone();
        let (row_groups, delete_row_groups) = cpu::spawn(move || {
            let Some(splitter) = splitter else {
                return Ok((encode_rows(&layout, batches)?, Vec::new()));
            };
            let check_rows = |rows: &RecordBatch| splitter.constraints.check_batch(rows);
            let changes = splitter.changes.split_batches(batches, check_rows)?;
            Ok((
                encode_rows(&layout, vec![changes.rows])?,
                encode_rows(&delete_layout, vec![changes.deletes])?,
            ))
        })
        .await?;
        let reservations = std::mem::take(&mut self.reservations);
        files
            .write_row_groups(row_groups, delete_row_groups, reservations)
            .await
    }
}
