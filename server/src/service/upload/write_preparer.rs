//! Writes the files that a commit needs besides its staged ones: those of a rewrite or a merge.

use std::collections::HashSet;

use tunnel_runtime::MemoryPool;
use tunnel_table::merge::{Merger, PreparedMerge};
use tunnel_table::schema_change::{PreparedWrite, WritePlan};
use tunnel_table::{CommitLock, Rewriter, Table, Transaction, may_have_removed_rows_since};
use tunnel_types::{Error, ErrorKind, Result};

use super::read_state::list_overwritten_files;
use super::session_txns::RejectionReason;
use super::staged_commit::{NewerRowsPolicy, StagedCommit};

/// A commit whose files are all durable.
pub(crate) enum ReadyWrite {
    Plain(PreparedWrite),
    Merge(PreparedMerge),
}

impl ReadyWrite {
    pub(super) fn as_merge(&self) -> Option<&PreparedMerge> {
        match self {
            Self::Plain(_) => None,
            Self::Merge(merge) => Some(merge),
        }
    }

    pub(crate) fn add_to_transaction(self, transaction: &mut Transaction<'_>) -> Result<()> {
        match self {
            Self::Plain(write) => write.add_to_transaction(transaction),
            Self::Merge(merge) => merge.add_to_transaction(transaction),
        }
    }
}

/// The result of preparing a commit for one snapshot.
pub(super) enum Preparation {
    Ready(Box<ReadyWrite>),
    /// The table must be loaded and the commit planned again.
    Reload,
    /// Only a commit request may complete the upsert for now.
    Deferred,
    /// Repeating the preparation would fail again, so the commit must not stay pending.
    Rejected(RejectionReason),
}

/// Prepares one commit, and keeps its work across the retries.
pub(super) struct WritePreparer<'a> {
    commit: &'a StagedCommit<'a>,
    rewriter: Rewriter<'a>,
    /// Set if the session is an upsert.
    merger: Option<Merger<'a>>,
}

impl<'a> WritePreparer<'a> {
    pub(super) fn new(commit: &'a StagedCommit<'a>, memory_pool: &'a MemoryPool) -> Self {
        let request = commit.to_merge_request();
        Self {
            commit,
            rewriter: Rewriter::new(&commit.session.record.target.table, memory_pool),
            merger: request.map(|request| Merger::new(request, memory_pool)),
        }
    }

    /// `table` is what `lock` loaded for `plan`.
    pub(super) async fn prepare_write(
        &mut self,
        plan: WritePlan,
        lock: &mut CommitLock<'_>,
        table: &Table,
    ) -> Result<Preparation> {
        let commit = self.commit;
        let select_overwritten_files =
            || list_overwritten_files(&table.snapshot, &commit.session.record, &commit.files);
        let staged_files = match &self.merger {
            Some(merger) => merger.list_joining_files(),
            None => commit.clone_files(),
        };
        let rewriter = &mut self.rewriter;
        let rewrite = plan.prepare_files(
            rewriter,
            lock,
            table,
            staged_files,
            select_overwritten_files,
        );
        let write = match rewrite.await {
            Ok(Some(write)) => write,
            Ok(None) => return Ok(Preparation::Reload),
            Err(error) if is_caused_by_file_content(&error) => {
                tracing::warn!(session = %commit.session.id, %error, "could not rewrite a file");
                return Ok(Preparation::Rejected(RejectionReason::RewriteFailed));
            }
            Err(error) => return Err(error),
        };
        let Some(merger) = &mut self.merger else {
            return Ok(Preparation::Ready(ReadyWrite::Plain(write).into()));
        };
        let merge = merger.prepare_commit(lock, table, write, select_overwritten_files()?);
        // Boxed to keep the future of the common case small.
        match Box::pin(merge).await {
            Ok(Some(merge)) => apply_newer_rows_policy(commit, merge, table).await,
            Ok(None) => Ok(Preparation::Reload),
            Err(error) if error.kind() == ErrorKind::BadData => Ok(Preparation::Rejected(
                RejectionReason::RequiredColumnMissing,
            )),
            Err(error)
                if is_caused_by_file_content(&error) || error.kind() == ErrorKind::NotFound =>
            {
                tracing::warn!(session = %commit.session.id, %error, "could not merge the rows");
                Ok(Preparation::Rejected(RejectionReason::MergeFailed))
            }
            Err(error) => Err(error),
        }
    }

    /// Deletes unused files and ends any commit pause, as a best effort.
    pub(super) async fn finish(self) {
        self.rewriter.finish().await;
        if let Some(merger) = self.merger {
            merger.finish().await;
        }
    }
}

/// Returns `merge` as ready, unless its caller may be gone and it might revert a newer change.
async fn apply_newer_rows_policy(
    commit: &StagedCommit<'_>,
    merge: PreparedMerge,
    table: &Table,
) -> Result<Preparation> {
    let policy = commit.newer_rows_policy;
    let base_version = commit.session.record.base_version.unwrap_or(0);
    Ok(match policy {
        NewerRowsPolicy::Defer if may_revert_changes(&merge, table, base_version).await? => {
            Preparation::Deferred
        }
        NewerRowsPolicy::Reject if may_revert_changes(&merge, table, base_version).await? => {
            Preparation::Rejected(RejectionReason::NewerRows)
        }
        _ => Preparation::Ready(ReadyWrite::Merge(merge).into()),
    })
}

/// Returns whether `merge` removes a row from a file that was added after `base_version`, or inserts
/// a key that may have been deleted since then.
///
/// An ordering column does not prevent either: the later of equal values wins, and `DELETE FROM`
/// keeps no ordering value.
async fn may_revert_changes(
    merge: &PreparedMerge,
    table: &Table,
    base_version: u64,
) -> Result<bool> {
    let snapshot = &table.snapshot;
    let base = match table
        .log
        .load_snapshot(snapshot.clone(), base_version)
        .await
    {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(true),
        result => result?,
    };
    let base_paths: HashSet<_> = base.files().values().map(|file| &file.path).collect();
    let mut changed_files = merge.list_changed_files().into_iter();
    if changed_files.any(|file| !base_paths.contains(&file.path)) {
        return Ok(true);
    }
    Ok(merge.counts().inserted > 0 && may_have_removed_rows_since(table, base_version).await?)
}

fn is_caused_by_file_content(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::Damaged | ErrorKind::BadData | ErrorKind::Unsupported | ErrorKind::Limit
    )
}
