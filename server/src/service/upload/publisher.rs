//! Adds a decided session's files to the table's log, exactly once.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tunnel_runtime::MemoryPool;
use tunnel_table::ddl::write_drop_fence;
use tunnel_table::merge::{MergeCounts, Merger, PreparedMerge};
use tunnel_table::{
    Add, Catalog, CommitLock, CommitResult, FileCopier, FileSchema, GroupMember, Log, NewTable,
    Operation, Table, Transaction, run_concurrently,
};
use tunnel_types::{ErrorKind, Result, bail, error};

use super::group_append::GroupAppend;
use super::logged_commit::find_logged_version;
use super::read_state::has_target_changed;
use super::records::{CommitSummary, Outcome};
use super::repository::SessionRepository;
use super::session_txns::{RejectionReason, add_rejection};
use super::staged_commit::StagedCommit;
use super::txn_expiry::may_have_expired;
use super::write_preparer::{Preparation, WritePreparer};
use crate::auth::Caller;

/// How long another caller waits before it rejects an overwrite whose target changed. The request
/// that decided the overwrite may still be running, and only that one may rebase it.
const REJECTION_DELAY: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The first attempt to join a group commit is planned from a snapshot that may be stale.
const MAX_GROUP_ATTEMPTS: u32 = 2;

/// Publishes commits. Any number of replicas may publish one session concurrently or repeatedly.
pub(crate) struct Publisher {
    pub(crate) catalog: Arc<Catalog>,
    /// Bounds the memory for copying staged files after a table move, for rewrites and for merges.
    pub(crate) memory_pool: Arc<MemoryPool>,
}

impl Publisher {
    /// Returns the session's outcome, or `None` if the commit's `newer_rows_policy` defers it. Then,
    /// and after an error, the outcome is undetermined, and a later call resumes publishing.
    ///
    /// Until `rebase_deadline`, an overwrite also replaces the rows of concurrent commits. Without
    /// one, or after it, the overwrite is late and fails if its target has changed.
    pub(super) async fn publish_commit(
        &self,
        repository: &SessionRepository,
        commit: &StagedCommit<'_>,
        rebase_deadline: Option<Instant>,
    ) -> Result<Option<Outcome>> {
        match commit.session.get_new_table() {
            Some(new_table) => self
                .publish_to_new_table(commit, &new_table)
                .await
                .map(Some),
            None => {
                // A late commit must first verify that its files still exist.
                if commit.can_share_entry()
                    && !is_late(rebase_deadline)
                    && let Some(outcome) = self.publish_in_group(repository, commit).await?
                {
                    return Ok(Some(outcome));
                }
                let mut preparer = WritePreparer::new(commit, &self.memory_pool);
                let result = self
                    .publish_to_existing_table(repository, commit, rebase_deadline, &mut preparer)
                    .await;
                preparer.finish().await;
                result
            }
        }
    }

    /// Writes the table's first log entry, and only then registers its name.
    async fn publish_to_new_table(
        &self,
        commit: &StagedCommit<'_>,
        new_table: &NewTable,
    ) -> Result<Outcome> {
        let record = &commit.session.record;
        let table_name = &record.target.table;
        if let Some(expected_version) = commit.if_version {
            let error = error!(
                Conflict,
                "{table_name} did not exist when the session was created, but `if_version` requires version {expected_version}; nothing was committed"
            );
            let duplicate = self.find_duplicate_in_other_table(commit).await?;
            return Ok(duplicate.unwrap_or(Outcome::Failed(error)));
        }
        let mut transaction = Transaction::create_table(
            &self.catalog,
            new_table,
            table_name,
            &record.schema,
            commit.to_operation(),
            commit.user,
        )?;
        let properties = record.list_new_table_properties();
        if !properties.is_empty() {
            transaction.set_properties(&properties)?;
        }
        commit.add_channel_txns(&mut transaction)?;
        let mut merge_counts = None;
        if let Some(request) = commit.to_merge_request() {
            let log = self.catalog.get_log(&new_table.location)?;
            let schema = FileSchema {
                schema: record.schema.clone(),
                physical_schema: record.physical_schema.clone(),
            };
            let merger = Merger::new(request, &self.memory_pool);
            // Boxed to keep the future of the common case small.
            let merge = match Box::pin(merger.prepare_first_commit(&log, schema)).await {
                Ok(merge) => merge,
                // The table is empty, so every replica fails in the same way.
                Err(error) if error.kind() == ErrorKind::BadData => {
                    return Ok(Outcome::Failed(commit.build_required_column_error()));
                }
                Err(error) => return Err(error),
            };
            merge_counts = Some(merge.counts());
            commit.add_txns(&mut transaction, Some(&merge));
            merge.add_to_transaction(&mut transaction)?;
        } else {
            commit.add_txns(&mut transaction, None);
            transaction.write_files(
                &record.schema,
                &record.physical_schema,
                commit.clone_files(),
            )?;
        }
        // The location belongs to this session alone, so after a conflict entry 0 has these rows
        // too.
        let _ = transaction.commit().await?;
        if self.catalog.register_table(table_name, new_table).await? {
            return Ok(complete_commit(commit, 0, merge_counts));
        }

        write_drop_fence(&self.catalog, &new_table.location, commit.user).await?;
        let error = error!(
            AlreadyExists,
            "{table_name} was created by another writer during the upload; nothing was committed. Upload again to append"
        );
        let duplicate = self.find_duplicate_in_other_table(commit).await?;
        Ok(duplicate.unwrap_or(Outcome::Failed(error)))
    }

    /// Returns the outcome if the table that won the name has these rows under the session's label.
    async fn find_duplicate_in_other_table(
        &self,
        commit: &StagedCommit<'_>,
    ) -> Result<Option<Outcome>> {
        let table = self
            .catalog
            .find_table(&commit.session.record.target.table)
            .await?;
        let outcome = table.and_then(|table| commit.find_outcome_in_snapshot(&table.snapshot));
        Ok(outcome.filter(|outcome| matches!(outcome, Outcome::Committed(_))))
    }

    /// Appends the files in an entry that concurrent commits may share. Returns `None` if the state of
    /// the table requires anything else, which [`Self::publish_to_existing_table`] then does.
    async fn publish_in_group(
        &self,
        repository: &SessionRepository,
        commit: &StagedCommit<'_>,
    ) -> Result<Option<Outcome>> {
        let record = &commit.session.record;
        let mut base_version = record.base_version.unwrap_or(0);
        for _ in 0..MAX_GROUP_ATTEMPTS {
            let member = GroupMember::new(&self.catalog, &record.location)?;
            let table = member.load_cached_table().await?;
            let outcome = find_outcome(repository, commit, &table, &mut base_version).await?;
            // A stale snapshot must not decide an outcome.
            if outcome.is_some() {
                break;
            }
            let Some(append) = GroupAppend::plan(commit, &table, base_version) else {
                break;
            };
            let Table { log, snapshot } = table;
            drop(snapshot);
            tokio::join!(member.prepare(), log.commit_pause().refresh_request());
            let result = member.commit(move |entry| Ok(append.add_to_entry(entry)));
            if let Some(version) = result.await? {
                return Ok(Some(complete_commit(commit, version, None)));
            }
        }
        Ok(None)
    }

    async fn publish_to_existing_table(
        &self,
        repository: &SessionRepository,
        commit: &StagedCommit<'_>,
        rebase_deadline: Option<Instant>,
        preparer: &mut WritePreparer<'_>,
    ) -> Result<Option<Outcome>> {
        let record = &commit.session.record;
        let mut lock = CommitLock::new(&self.catalog, &record.location)?;
        let mut files_location = record.location.clone();
        let mut copy_error = None;
        let mut rejection_time = None;
        // The session was not committed at or before this version.
        let mut base_version = record.base_version.unwrap_or(0);
        loop {
            let table = lock.load_table().await?;
            if let Some(outcome) =
                find_outcome(repository, commit, &table, &mut base_version).await?
            {
                return Ok(Some(outcome));
            }
            // A failed copy matters only now. Until this check, another replica might have
            // published the files, and a vacuum deleted the originals.
            if let Some(error) = copy_error.take() {
                return Err(error);
            }
            let is_late = is_late(rebase_deadline);
            let Some(plan) = commit.plan_write(&table.snapshot) else {
                write_rejection(&mut lock, table, commit, RejectionReason::SchemaChanged).await?;
                continue;
            };
            let mut rejection_reason = find_rejection_reason(commit, &table, is_late).await?;
            if rebase_deadline.is_none()
                && matches!(
                    rejection_reason,
                    Some(RejectionReason::TargetChanged { .. })
                )
                && Instant::now()
                    < *rejection_time.get_or_insert_with(|| Instant::now() + REJECTION_DELAY)
            {
                lock.release();
                sleep(POLL_INTERVAL).await;
                continue;
            }
            if is_late
                && rejection_reason.is_none()
                && *table.log.location() == record.location
                && !has_all_files(&table.log, commit).await?
            {
                rejection_reason = Some(RejectionReason::FileMissing);
            }
            if let Some(reason) = rejection_reason {
                write_rejection(&mut lock, table, commit, reason).await?;
                continue;
            }
            if *table.log.location() != files_location {
                lock.release();
                copy_error = self.copy_staged_files(commit, &table.log).await.err();
                files_location = table.log.location().clone();
                continue;
            }
            let write = match preparer.prepare_write(plan, &mut lock, &table).await? {
                Preparation::Ready(write) => write,
                Preparation::Reload => continue,
                Preparation::Deferred => return Ok(None),
                Preparation::Rejected(reason) => {
                    write_rejection(&mut lock, table, commit, reason).await?;
                    continue;
                }
            };
            let merge_counts = write.as_merge().map(PreparedMerge::counts);
            let mut transaction =
                Transaction::begin(&mut lock, table, commit.to_operation(), commit.user);
            commit.add_txns(&mut transaction, write.as_merge());
            commit.add_channel_txns(&mut transaction)?;
            write.add_to_transaction(&mut transaction)?;
            match transaction.commit().await? {
                CommitResult::Committed { version } => {
                    return Ok(Some(complete_commit(commit, version, merge_counts)));
                }
                CommitResult::Duplicate { .. } | CommitResult::Conflict => {}
            }
        }
    }

    /// Copies the files of a session that began before a move to the table's new location.
    async fn copy_staged_files(&self, commit: &StagedCommit<'_>, destination: &Log) -> Result<()> {
        let source = &*self.catalog.get_log(&commit.session.record.location)?;
        let copier = &FileCopier::new(source, destination, &self.memory_pool, None);
        let copy_file = |file: Arc<Add>| async move {
            if !copier.copy_data_file(&file, true).await? {
                let url = source.store().get_url(&source.resolve_file_key(&file)?);
                bail!(
                    Damaged,
                    "the staged file {url} is missing; restore it from a backup"
                );
            }
            Ok(())
        };
        let copies = commit
            .list_all_files()
            .iter()
            .map(|&file| copy_file(Arc::new(file.clone())))
            .collect();
        run_concurrently(copies).await?;
        if let Some(load) = commit.load {
            load.copy_staged_segments(commit.session.id, source, destination)
                .await?;
        }
        Ok(())
    }
}

fn is_late(rebase_deadline: Option<Instant>) -> bool {
    rebase_deadline.is_none_or(|deadline| deadline < Instant::now())
}

/// Returns the outcome, if `table` or the session's records determine it.
///
/// The session was not committed at or before `base_version`. This raises that version if the
/// session's `txn` could have expired since.
async fn find_outcome(
    repository: &SessionRepository,
    commit: &StagedCommit<'_>,
    table: &Table,
    base_version: &mut u64,
) -> Result<Option<Outcome>> {
    if let Some(outcome) = commit.find_outcome_in_snapshot(&table.snapshot) {
        return Ok(Some(outcome));
    }
    // A `txn` expires only after its outcome is stored, so one of the two is always found.
    if may_have_expired(&table.snapshot, *base_version) {
        if let Some(outcome) = repository.read_current_outcome(commit.session.id).await? {
            return Ok(Some(outcome));
        }
        // A backup of the home store may lack the outcome, while the table has the rows.
        if let Some(version) = find_logged_version(table, commit.session.id).await? {
            return Ok(Some(Outcome::Committed(commit.to_summary(version))));
        }
        *base_version = table.snapshot.version();
    }
    Ok(None)
}

/// Returns whether each staged file of `commit` exists under `log` with its recorded size.
async fn has_all_files(log: &Log, commit: &StagedCommit<'_>) -> Result<bool> {
    if let Some(load) = commit.load
        && !load.has_staged_segments(commit.session.id, log).await?
    {
        return Ok(false);
    }
    let mut checks = Vec::new();
    for file in commit.list_all_files() {
        checks.push(log.has_intact_file(file));
    }
    Ok(!run_concurrently(checks).await?.contains(&false))
}

/// Returns why `commit`, whose rows fit the schema of `table`, must not be applied to it.
async fn find_rejection_reason(
    commit: &StagedCommit<'_>,
    table: &Table,
    is_late: bool,
) -> Result<Option<RejectionReason>> {
    let record = &commit.session.record;
    if !is_late {
        return Ok(None);
    }
    let has_changed = has_target_changed(table, record, &commit.files, &commit.read_state).await?;
    Ok(has_changed.then_some(RejectionReason::TargetChanged {
        read_version: commit.read_state.version,
    }))
}

/// Tries to write the log entry that fails the session. A restore can revert the cause, and another
/// replica may be publishing the session, so the log must record the failure before it is reported.
async fn write_rejection(
    lock: &mut CommitLock<'_>,
    table: Table,
    commit: &StagedCommit<'_>,
    reason: RejectionReason,
) -> Result<()> {
    let operation = Operation::RejectWrite {
        writer_id: commit.session.id.to_string(),
    };
    let mut transaction = Transaction::begin(lock, table, operation, commit.user);
    add_rejection(&mut transaction, commit.session.id, reason);
    // Whatever the result, the next snapshot determines the outcome.
    let _ = transaction.commit().await?;
    Ok(())
}

/// Logs the audit event of a commit that created `version`, and returns its outcome.
fn complete_commit(
    commit: &StagedCommit<'_>,
    version: u64,
    merge_counts: Option<MergeCounts>,
) -> Outcome {
    let session = commit.session;
    Caller::superuser(commit.user).log_audit_event(
        "commit",
        &session.record.target,
        format_args!(
            "session {} version {version} rows {} mode {:?}",
            session.id, commit.row_count, session.record.mode
        ),
    );
    Outcome::Committed(CommitSummary {
        merge_counts,
        ..commit.to_summary(version)
    })
}
