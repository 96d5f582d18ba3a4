//! The operations on upload sessions, and their permission checks.

use std::sync::Arc;

use bytes::Bytes;
use futures::Stream;
use tunnel_proto::limits::MAX_FILE_PAGE_BYTES;
use tunnel_table::Catalog;
use tunnel_table::load_records::FilePage;
use tunnel_types::{
    BlockId, Error, ErrorKind, Result, SchemaMode, SessionId, Shard, TableName, bail,
};

use super::block_receiver::BlockMessage;
use super::block_writer::{BlockHeader, BlockWriter};
use super::committer::Committer;
use super::damaged_sessions::{audit_session, discard_session};
use super::finalizer::{Requester, SessionFinalizer};
use super::records::{CommitSummary, Decision, Outcome, ShardRecord};
use super::repository::SessionRepository;
use super::selection::{CommitRequest, check_block_count};
use super::session::{Attempt, AttemptRule, BlockInfo, UploadSession};
use super::session_plan::{
    CreateUploadRequest, find_writable_table, get_required_permission, plan_session,
};
use super::sweeper::UploadSweeper;
use crate::auth::{Caller, Permission};
use crate::service::session_quota::SessionQuota;

const MAX_FINGERPRINT_BYTES: usize = 1024;

pub(crate) struct FinishShardRequest {
    pub(crate) session_id: SessionId,
    pub(crate) shard: Shard,
    pub(crate) block_ids: Vec<BlockId>,
    /// Identifies the common input and how it was split. It must be equal in all shards.
    pub(crate) input_fingerprint: String,
}

/// The status of an upload session.
pub(crate) struct UploadInfo {
    pub(crate) session: UploadSession,
    /// Milliseconds since the Unix epoch.
    pub(crate) expires_at: i64,
    /// `None` while the session is open.
    pub(crate) outcome: Option<Outcome>,
    /// Each block's latest attempt, or after a commit the attempts that it selected.
    pub(crate) blocks: Vec<BlockInfo>,
}

/// Receives the table of each commit, and whether it moved a channel, as a Spark stream's commits do.
type CommitListener = Box<dyn Fn(&TableName, bool) + Send + Sync>;

/// Serves upload sessions. Every operation requires the permission that creating the session does: a
/// session id is not a credential.
pub(crate) struct UploadService {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) repository: Arc<SessionRepository>,
    pub(crate) finalizer: Arc<SessionFinalizer>,
    pub(crate) sweeper: Arc<UploadSweeper>,
    pub(crate) quota: Arc<SessionQuota>,
    pub(crate) block_writer: BlockWriter,
    pub(crate) committer: Committer,
    pub(crate) on_commit: CommitListener,
}

impl UploadService {
    /// Opens a session. It changes no table until it is committed.
    pub(crate) async fn create_upload(
        &self,
        caller: &Caller,
        request: CreateUploadRequest,
    ) -> Result<UploadInfo> {
        let table = find_writable_table(&self.catalog, caller, &request).await?;
        let record = plan_session(&self.catalog, caller, request, table.as_ref()).await?;
        drop(table);
        let created_at = record.created_at;
        self.quota.admit_upload(caller).await?;
        let session = self.repository.create_session(record).await?;
        tracing::info!(session = %session.id, table = session.record.target.to_string(), "upload created");
        self.sweeper.schedule_archiving(session.id);
        Ok(self.describe_open_session(session, created_at))
    }

    /// Returns a session that the caller may write to, whether or not it is still open.
    pub(crate) async fn load_session(
        &self,
        caller: &Caller,
        id: SessionId,
    ) -> Result<UploadSession> {
        let session = self.repository.load_session(id).await?;
        caller.require_permission(
            get_session_permission(&session),
            &session.record.target.table,
        )?;
        tracing::Span::current().record("session", id.to_string());
        Ok(session)
    }

    /// Returns a session's status and blocks, after finalizing it if it is decided or has timed
    /// out.
    pub(crate) async fn get_upload(&self, caller: &Caller, id: SessionId) -> Result<UploadInfo> {
        let session = self.load_session(caller, id).await?;
        self.describe_session(session, AttemptRule::LastStarted)
            .await
    }

    pub(super) async fn describe_session(
        &self,
        session: UploadSession,
        rule: AttemptRule,
    ) -> Result<UploadInfo> {
        let id = session.id;
        let result = self.finalizer.resolve_outcome(&session).await;
        // A commit that a damaged record keeps pending is reported as that damage.
        if result.as_ref().is_err_and(|error| !error.is_retryable())
            && let Some(damaged) = audit_session(&self.repository, id, None).await?
        {
            return Err(damaged.error);
        }
        let outcome = self.check_error(&session, result).await?;
        let mut listing = self.repository.list_session(&session).await?;
        if rule == AttemptRule::LastSealed && outcome.is_none() {
            listing.retain_last_sealed_attempts();
        }
        let mut decision = None;
        if outcome.is_some() {
            decision = self.repository.resolve_decision(&session).await?;
            self.repository
                .verify_not_archived_since_load(&session)
                .await?;
        }
        let selected_attempts = decision.as_ref().and_then(Decision::selected_attempts);
        let blocks = match (&outcome, selected_attempts) {
            (None, _) => listing
                .blocks
                .values()
                .filter_map(|attempts| attempts.last())
                .map(Attempt::to_info)
                .collect(),
            (Some(_), Some(selected)) => listing
                .attempts()
                .filter(|attempt| attempt.is_selected(selected))
                .map(Attempt::to_info)
                .collect(),
            (Some(_), None) => Vec::new(),
        };
        let expires_at = self.repository.compute_expiry_time(listing.last_write_at);
        Ok(UploadInfo {
            session,
            expires_at,
            outcome,
            blocks,
        })
    }

    /// Returns the open sessions that the caller may write to, without their blocks.
    pub(crate) async fn list_uploads(&self, caller: &Caller) -> Result<Vec<UploadInfo>> {
        let unfinished_sessions = self.sweeper.sweep_sessions().await?;
        let uploads = unfinished_sessions
            .into_iter()
            .filter(|unfinished| {
                let session = &unfinished.session;
                caller.has_permission(
                    get_session_permission(session),
                    &session.record.target.table,
                )
            })
            .map(|unfinished| {
                self.describe_open_session(unfinished.session, unfinished.last_write_at)
            });
        Ok(uploads.collect())
    }

    /// Writes one attempt at a block, and returns its receipt once the rows are durable.
    pub(crate) async fn write_block(
        &self,
        caller: &Caller,
        header: BlockHeader,
        messages: impl Stream<Item = Result<BlockMessage>> + Unpin,
    ) -> Result<BlockInfo> {
        let session = self.load_session(caller, header.session_id).await?;
        let result = self
            .block_writer
            .write_block(caller, &session, header, messages)
            .await;
        self.check_error(&session, result).await
    }

    /// Records that a shard has written all its blocks. An identical request is a retry, even after
    /// the session's commit.
    pub(crate) async fn finish_shard(
        &self,
        caller: &Caller,
        request: FinishShardRequest,
    ) -> Result<()> {
        let session = self.load_session(caller, request.session_id).await?;
        check_block_count(request.block_ids.len())?;
        if request.input_fingerprint.len() > MAX_FINGERPRINT_BYTES {
            bail!(
                Limit,
                "FinishShardRequest.input is {} bytes; the maximum is {MAX_FINGERPRINT_BYTES}",
                request.input_fingerprint.len()
            );
        }
        let record = ShardRecord {
            shard_index: request.shard.index(),
            shard_count: request.shard.count(),
            block_ids: request.block_ids,
            input_fingerprint: request.input_fingerprint,
        };
        let result = self.record_shard(&session, record).await;
        self.check_error(&session, result).await
    }

    async fn record_shard(&self, session: &UploadSession, record: ShardRecord) -> Result<()> {
        let shard_index = record.shard_index;
        if let Some(outcome) = self.finalizer.resolve_outcome(session).await? {
            let is_retry = matches!(outcome, Outcome::Committed(_))
                && match &session.archived {
                    Some(end) => end.shards.contains(&record),
                    None => {
                        self.repository.read_shard(session.id, shard_index).await? == Some(record)
                    }
                };
            return if is_retry {
                Ok(())
            } else {
                Err(outcome.to_closed_error(session.id))
            };
        }
        if !self.repository.create_shard(session.id, &record).await? {
            bail!(
                Conflict,
                "shard {shard_index} of this session already finished with a different input or shard count; start a new session"
            );
        }
        Ok(())
    }

    /// Stores a page of loaded files for the session's commit, and returns its checksum. If the session
    /// is already decided it stores nothing, so that a repeated commit reports the outcome.
    pub(crate) async fn stage_loaded_files(
        &self,
        caller: &Caller,
        id: SessionId,
        json: Bytes,
        crc: u32,
    ) -> Result<u64> {
        let session = self.load_session(caller, id).await?;
        if json.len() > MAX_FILE_PAGE_BYTES {
            bail!(
                Limit,
                "`files` is {} bytes, but must be at most {MAX_FILE_PAGE_BYTES} bytes; stage several pages",
                json.len()
            );
        }
        if crc32fast::hash(&json) != crc {
            bail!(
                Checksum,
                "`files` does not match its `crc32`; send the page again"
            );
        }
        let page = FilePage::parse(json).await?;
        if self.repository.resolve_decision(&session).await?.is_none() {
            self.repository.create_page(id, &page).await?;
        }
        Ok(page.checksum())
    }

    /// Adds the selected blocks to the table atomically.
    pub(crate) async fn commit_upload(
        &self,
        caller: &Caller,
        request: CommitRequest,
    ) -> Result<CommitSummary> {
        let session = self.load_session(caller, request.session_id).await?;
        if request.discard_unlisted {
            caller.require_session_owner(&session.record.user, &session.record.target.table)?;
        }
        let result = self
            .committer
            .commit_session(caller, &session, &request, AttemptRule::LastStarted)
            .await;
        if result.is_ok() {
            let moves_channel = request.channel_offset.is_some();
            (self.on_commit)(&session.record.target.table, moves_channel);
        }
        self.check_error(&session, result).await
    }

    /// Ends a session and deletes its staged files. Fails with `Closed` if it was committed.
    ///
    /// If a record of the session is damaged, it deletes all of them instead, even of a committed
    /// session. If the session's table is unknown, that requires the permission `admin:*.*`.
    pub(crate) async fn abort_upload(&self, caller: &Caller, id: SessionId) -> Result<()> {
        let committed_version = match self.load_session(caller, id).await {
            Ok(session) => self.abort_session(caller, &session).await?,
            Err(error) if error.kind() == ErrorKind::Damaged => {
                caller.require_global_admin()?;
                return self.discard_session(caller, id, None).await;
            }
            Err(error) => return Err(error),
        };
        match committed_version {
            Some(version) => bail!(
                Closed,
                "session {id} was committed as version {version}, so it cannot be aborted"
            ),
            None => Ok(()),
        }
    }

    /// Returns the version that had committed the session, if one had.
    async fn abort_session(&self, caller: &Caller, session: &UploadSession) -> Result<Option<u64>> {
        caller.require_session_owner(&session.record.user, &session.record.target.table)?;
        let id = session.id;
        let outcome = match &session.archived {
            Some(end) => {
                // A check names an intact session for a damaged line that shows no id.
                if caller.is_global_admin() {
                    self.repository.archive().remove_damaged_lines(id).await?;
                }
                end.outcome.clone()
            }
            None => {
                let result = match self.repository.create_decision(id, Decision::Abort).await {
                    Ok(decision) => {
                        self.finalizer
                            .finalize_session(Requester::Aborter, session, &decision)
                            .await
                    }
                    Err(error) => Err(error),
                };
                if !result.as_ref().is_err_and(Error::is_retryable)
                    && audit_session(&self.repository, id, None).await?.is_some()
                {
                    self.discard_session(caller, id, Some(session)).await?;
                    return Ok(None);
                }
                self.check_error(session, result).await?
            }
        };
        match outcome {
            Outcome::Committed(summary) => Ok(Some(summary.version)),
            Outcome::Aborted | Outcome::Expired | Outcome::Failed(_) => Ok(None),
        }
    }

    async fn discard_session(
        &self,
        caller: &Caller,
        id: SessionId,
        session: Option<&UploadSession>,
    ) -> Result<()> {
        let committed_version =
            discard_session(&self.catalog, &self.repository, id, session, &caller.name).await?;
        caller.log_audit_event("discard", id, "the session had a damaged record");
        match committed_version {
            Some(version) => bail!(
                Closed,
                "session {id} was committed as version {version}, so it cannot be aborted; its damaged records were discarded"
            ),
            None => Ok(()),
        }
    }

    /// Replaces an error that the concurrent archiving of `session` may have caused with a
    /// retryable one.
    pub(super) async fn check_error<T>(
        &self,
        session: &UploadSession,
        result: Result<T>,
    ) -> Result<T> {
        if result.as_ref().is_err_and(|error| !error.is_retryable()) {
            self.repository
                .verify_not_archived_since_load(session)
                .await?;
        }
        result
    }

    fn describe_open_session(&self, session: UploadSession, last_write_at: i64) -> UploadInfo {
        UploadInfo {
            session,
            expires_at: self.repository.compute_expiry_time(last_write_at),
            outcome: None,
            blocks: Vec::new(),
        }
    }
}

fn get_session_permission(session: &UploadSession) -> Permission {
    let record = &session.record;
    let sets_schema = record.new_table_id.is_some() || record.schema_mode != SchemaMode::Keep;
    get_required_permission(record.mode, sets_schema || record.upsert.is_some())
}
