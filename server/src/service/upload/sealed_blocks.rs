//! The operations of clients that keep no receipts: a session consists of its sealed blocks, each with
//! the rows that were sealed last.
//!
//! Each takes a session that [`UploadService::load_session`] returned for the same caller.

use futures::Stream;
use tunnel_table::{Table, ddl};
use tunnel_types::{Result, Target};

use super::block_receiver::BlockMessage;
use super::records::{CommitSummary, Outcome};
use super::selection::CommitRequest;
use super::service::{UploadInfo, UploadService};
use super::session::{AttemptRule, BlockInfo, UploadSession};
use crate::auth::{Caller, Permission};

impl UploadService {
    /// Adds the partition of `target` to `table` unless it exists, as a commit of rows to it would.
    pub(crate) async fn declare_partition(
        &self,
        caller: &Caller,
        table: &Table,
        target: &Target,
    ) -> Result<()> {
        let name = &target.table;
        let permission = match table.snapshot.get_primary_key()? {
            Some(_) => Permission::Write,
            None => Permission::Append,
        };
        caller.require_permission(permission, name)?;
        let targets = std::slice::from_ref(target);
        let added = ddl::add_partitions(&self.catalog, name, targets, true, &caller.name).await?;
        if let Some(partition) = added.names.first() {
            caller.log_audit_event("add partition", name, partition);
        }
        Ok(())
    }

    /// Returns the outcome that [`Self::get_upload`] would, without reading any block's records.
    pub(crate) async fn resolve_outcome(&self, session: &UploadSession) -> Result<Option<Outcome>> {
        let result = self.finalizer.resolve_outcome(session).await;
        self.check_error(session, result).await
    }

    /// Like [`Self::get_upload`], but an open session lists what [`Self::commit_sealed_blocks`] takes.
    pub(crate) async fn describe_sealed_blocks(
        &self,
        session: UploadSession,
    ) -> Result<UploadInfo> {
        self.describe_session(session, AttemptRule::LastSealed)
            .await
    }

    /// Writes a block that follows every block so far. Of the blocks with one `request_hash`,
    /// [`Self::commit_sealed_blocks`] takes only the first.
    pub(crate) async fn append_block(
        &self,
        caller: &Caller,
        session: &UploadSession,
        request_hash: Option<u64>,
        source: String,
        messages: impl Stream<Item = Result<BlockMessage>> + Unpin,
    ) -> Result<BlockInfo> {
        let result = self
            .block_writer
            .append_block(caller, session, request_hash, source, messages)
            .await;
        self.check_error(session, result).await
    }

    /// Commits every sealed block, even if there is none. Only the session's owner, or a caller with
    /// the `write` permission, may thereby discard a block that is not sealed.
    pub(crate) async fn commit_sealed_blocks(
        &self,
        caller: &Caller,
        session: &UploadSession,
    ) -> Result<CommitSummary> {
        let request = CommitRequest {
            includes_all_blocks: true,
            allow_empty: true,
            ..CommitRequest::new(session.id)
        };
        let result = self
            .committer
            .commit_session(caller, session, &request, AttemptRule::LastSealed)
            .await;
        if result.is_ok() {
            (self.on_commit)(&session.record.target.table, false);
        }
        self.check_error(session, result).await
    }
}
