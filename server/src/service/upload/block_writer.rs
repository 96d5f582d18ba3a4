//! Writes one attempt at a block: claims an attempt number, stages the stream, and seals it.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tunnel_runtime::cpu;
use tunnel_table::Catalog;
use tunnel_types::limits::MAX_BLOCKS;
use tunnel_types::{BlockId, Result, SessionId, bail, error};

use super::attempt_comparator::AttemptComparator;
use super::block_receiver::{BlockMessage, BlockReceiver};
use super::finalizer::{Requester, SessionFinalizer};
use super::logged_commit::verify_files_are_not_logged;
use super::records::AttemptManifest;
use super::repository::{FIRST_ATTEMPT_NUMBER, SessionRepository};
use super::session::{BlockInfo, UploadSession};
use super::staged_files::StagedFiles;
use super::staging::stage_batches;
use super::upsert::resolve_block_update_columns;
use crate::auth::Caller;
use crate::stream_limiter::StreamLimiter;

const MAX_SOURCE_BYTES: usize = 256;
const MIN_QUEUED_BATCHES: usize = 4;
/// An archived session has no claims, so a resent block gets a random attempt number with this bit.
const UNCLAIMED_ATTEMPT_BIT: u32 = 1 << 31;
/// A session that was open this recently cannot have been archived yet. If clocks differ so much that
/// it was, the block gets a receipt, which a commit then rejects.
const ARCHIVE_CHECK_DELAY: Duration = Duration::from_secs(1);

/// The parameters of a block's stream.
pub(crate) struct BlockHeader {
    pub(crate) session_id: SessionId,
    pub(crate) block_id: BlockId,
    /// Whether this attempt supersedes earlier attempts that have different rows.
    pub(crate) is_replacement: bool,
    /// The client's description of the input, which the block list returns.
    pub(crate) source: String,
}

impl BlockHeader {
    fn validate(&self) -> Result<()> {
        if self.block_id.0 >= MAX_BLOCKS {
            bail!(
                Limit,
                "block id {} exceeds the maximum of {}",
                self.block_id,
                MAX_BLOCKS - 1
            );
        }
        if self.source.len() > MAX_SOURCE_BYTES {
            bail!(
                Limit,
                "BlockHeader.source is {} bytes; the maximum is {MAX_SOURCE_BYTES}",
                self.source.len()
            );
        }
        Ok(())
    }
}

/// Identifies the attempt that is being written.
#[derive(Clone, Copy)]
struct ClaimedAttempt<'a> {
    session: &'a UploadSession,
    block_id: BlockId,
    number: u32,
    /// When the session was last known to be open, or `None` if it was already committed.
    open_at: Option<Instant>,
    /// See [`AttemptManifest::request_hash`].
    request_hash: Option<u64>,
}

/// Writes blocks. A repeated write with the same rows is a retry, even after the session's commit.
pub(crate) struct BlockWriter {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) repository: Arc<SessionRepository>,
    pub(crate) finalizer: Arc<SessionFinalizer>,
    pub(crate) comparator: AttemptComparator,
    pub(crate) receiver: BlockReceiver,
    pub(crate) stream_limiter: Arc<StreamLimiter>,
    pub(crate) max_partition_count: usize,
}

impl BlockWriter {
    /// Returns the block's receipt once its rows are durable.
    pub(super) async fn write_block(
        &self,
        caller: &Caller,
        session: &UploadSession,
        header: BlockHeader,
        messages: impl Stream<Item = Result<BlockMessage>> + Unpin,
    ) -> Result<BlockInfo> {
        header.validate()?;
        let block_id = header.block_id;
        let _slot = self.stream_limiter.acquire_slot()?;
        // Fails before any rows are read if the session ended without this block.
        let started_at = Instant::now();
        let was_open = self
            .find_committed_attempt(session, block_id)
            .await?
            .is_none();
        let number = match session.archived {
            Some(_) => self.repository.environment.generate_random() as u32 | UNCLAIMED_ATTEMPT_BIT,
            None => self.repository.claim_attempt(session.id, block_id).await?,
        };
        let attempt = ClaimedAttempt {
            session,
            block_id,
            number,
            open_at: was_open.then_some(started_at),
            request_hash: None,
        };
        self.write_attempt(caller, attempt, header, messages).await
    }

    /// Writes a new block, whose id follows those of all blocks that were started before it.
    pub(super) async fn append_block(
        &self,
        caller: &Caller,
        session: &UploadSession,
        request_hash: Option<u64>,
        source: String,
        messages: impl Stream<Item = Result<BlockMessage>> + Unpin,
    ) -> Result<BlockInfo> {
        let _slot = self.stream_limiter.acquire_slot()?;
        let started_at = Instant::now();
        if let Some(decision) = self.repository.resolve_decision(session).await? {
            let outcome = self
                .finalizer
                .finalize_session(Requester::Other, session, &decision)
                .await?;
            return Err(outcome.to_closed_error(session.id));
        }
        let header = BlockHeader {
            session_id: session.id,
            block_id: self.repository.claim_next_block(session.id).await?,
            is_replacement: false,
            source,
        };
        let attempt = ClaimedAttempt {
            session,
            block_id: header.block_id,
            number: FIRST_ATTEMPT_NUMBER,
            open_at: Some(started_at),
            request_hash,
        };
        self.write_attempt(caller, attempt, header, messages).await
    }

    async fn write_attempt(
        &self,
        caller: &Caller,
        attempt: ClaimedAttempt<'_>,
        header: BlockHeader,
        messages: impl Stream<Item = Result<BlockMessage>> + Unpin,
    ) -> Result<BlockInfo> {
        let ClaimedAttempt {
            session,
            block_id,
            number,
            open_at,
            ..
        } = attempt;
        let mut files = StagedFiles::new(
            session,
            self.catalog.get_log(&session.record.location)?,
            session.format_file_prefix(block_id, number),
            self.max_partition_count,
        )?;

        let staging_result: Result<_> = async {
            let mut manifest = self
                .stage_stream(caller, attempt, header, messages, &mut files)
                .await?;
            let committed_receipt = self
                .check_against_other_attempts(attempt, &mut manifest)
                .await?;
            Ok((manifest, committed_receipt))
        }
        .await;
        let result = match staging_result {
            Err(error) => Err(error),
            Ok((_, Some(committed_receipt))) => Ok(committed_receipt),
            Ok((manifest, None)) => {
                // A write that reports failure may still have succeeded, so from here on a store
                // error leaves the files in the store.
                let mut manifest = self
                    .repository
                    .create_manifest(session.id, block_id, number, manifest)
                    .await?;
                let decision = self.repository.resolve_decision(session).await?;
                if decision.is_some()
                    || open_at.is_none_or(|open_at| open_at.elapsed() > ARCHIVE_CHECK_DELAY)
                {
                    self.repository
                        .verify_not_archived_since_load(session)
                        .await?;
                }
                if decision
                    .is_none_or(|decision| decision.get_selected_attempt(block_id) == Some(number))
                {
                    return Ok(BlockInfo::new(block_id, number, Some(&manifest)));
                }
                // The session was decided concurrently, without this attempt.
                self.check_against_other_attempts(attempt, &mut manifest)
                    .await
                    .and_then(|receipt| {
                        receipt.ok_or_else(|| {
                            error!(
                                Internal,
                                "the decision record of session {} disappeared", session.id
                            )
                        })
                    })
            }
        };
        files.discard().await;
        result.map_err(|error| error.with_context(format_args!("block {block_id}")))
    }

    /// Writes the stream to durable files, and returns their manifest without storing it.
    async fn stage_stream(
        &self,
        caller: &Caller,
        attempt: ClaimedAttempt<'_>,
        header: BlockHeader,
        messages: impl Stream<Item = Result<BlockMessage>> + Unpin,
        files: &mut StagedFiles<'_>,
    ) -> Result<AttemptManifest> {
        let session = attempt.session;
        let file_prefix = session.format_file_prefix(attempt.block_id, attempt.number);
        let layout = session.build_batch_layout()?;
        let (command_sender, command_receiver) =
            mpsc::channel(cpu::get_thread_count().max(MIN_QUEUED_BATCHES));
        let staging = async {
            // After archiving or a restored backup, a claim can repeat the number, and so the file
            // names, of committed rows.
            let (archive_check, log_check) = tokio::join!(
                self.repository.verify_not_archived_since_load(session),
                verify_files_are_not_logged(&self.catalog, session, &file_prefix)
            );
            archive_check.and(log_check)?;
            let memory_pool = &self.receiver.memory_pool;
            stage_batches(
                command_receiver,
                &session.record,
                &layout,
                files,
                memory_pool,
            )
            .await
        };
        let (received, digests) = tokio::try_join!(
            self.receiver
                .receive_batches(caller, session, &layout, messages, command_sender),
            staging
        )?;
        let update_columns =
            resolve_block_update_columns(&session.record, received.update_columns)?;
        let changes = files.finish().await?;
        let manifest = AttemptManifest {
            row_count: received.trailer.row_count,
            crc: received.trailer.crc,
            digest: session.record.needs_digest().then_some(digests.rows),
            order_digest: digests.order,
            is_replacement: header.is_replacement,
            is_rejected: false,
            source: header.source,
            files: changes.files,
            delete_files: changes.delete_files,
            segments: changes.segments,
            predecessor_count: None,
            request_hash: attempt.request_hash,
            update_columns,
            is_erased: false,
        };
        self.receiver.authenticator.revalidate_token(caller).await?;
        Ok(manifest)
    }

    /// Returns `None` if the session is open, or the attempt number that it committed for
    /// `block_id`. Fails with `Closed` if it ended in any other way.
    async fn find_committed_attempt(
        &self,
        session: &UploadSession,
        block_id: BlockId,
    ) -> Result<Option<u32>> {
        let Some(decision) = self.repository.resolve_decision(session).await? else {
            return Ok(None);
        };
        let outcome = self
            .finalizer
            .finalize_session(Requester::Other, session, &decision)
            .await?;
        match decision.get_selected_attempt(block_id) {
            Some(number) if outcome.as_published().is_some() => Ok(Some(number)),
            Some(_) | None => Err(outcome.to_closed_error(session.id)),
        }
    }

    /// Fails if the rows of `manifest` conflict with another attempt's. Returns the receipt of the
    /// committed attempt if they repeat its rows, or `None` if the session is open, in which case it
    /// sets [`AttemptManifest::predecessor_count`].
    async fn check_against_other_attempts(
        &self,
        attempt: ClaimedAttempt<'_>,
        manifest: &mut AttemptManifest,
    ) -> Result<Option<BlockInfo>> {
        let ClaimedAttempt {
            session,
            block_id,
            number,
            ..
        } = attempt;
        let (committed_number, listing) = tokio::try_join!(
            self.find_committed_attempt(session, block_id),
            self.repository.list_block(session, block_id)
        )?;
        let block_attempts = listing.get_block_attempts(block_id);

        if let Some(committed_number) = committed_number {
            if let Some(committed) = block_attempts
                .iter()
                .find(|other| other.number == committed_number)
                && let Some(committed_manifest) = &committed.manifest
                && self
                    .comparator
                    .repeats_committed_rows(session, manifest, committed_manifest)
                    .await?
            {
                return Ok(Some(committed.to_info()));
            }
            bail!(
                Closed,
                "session {} was committed with other rows in this block; create a new session for these rows",
                session.id
            );
        }

        let conflict = self
            .comparator
            .find_conflicting_attempt(session, block_attempts, number, manifest)
            .await?;
        let Some(conflicting_manifest) = conflict else {
            let sealed_attempts = block_attempts
                .iter()
                .filter(|other| other.manifest.is_some());
            manifest.predecessor_count = NonZeroUsize::new(sealed_attempts.count());
            return Ok(None);
        };
        // Without a rejection record, this attempt would stay the block's latest and fail the
        // commit.
        let rejection = AttemptManifest {
            is_rejected: true,
            files: Vec::new(),
            delete_files: Vec::new(),
            segments: Vec::new(),
            ..manifest.clone()
        };
        self.repository
            .create_manifest(session.id, block_id, number, rejection)
            .await?;
        bail!(
            Conflict,
            "already written with other rows ({} rows in the existing attempt, {} in this one); give each writer its own block id, or set `replace` with `block_id` to replace it. Conflicting shards need a new session",
            conflicting_manifest.row_count,
            manifest.row_count
        )
    }
}
