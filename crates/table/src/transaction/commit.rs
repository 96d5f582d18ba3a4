//! Writes a transaction's log entry, and confirms it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tunnel_store::ReserveShare;
use tunnel_types::{Error, ErrorKind, Result, error};

use super::tracking::{assign_in_commit_timestamp, assign_row_ids};
use super::{CommitResult, LockState, Transaction};
use crate::catalog::Catalog;
use crate::confirmation::{CreatedEntry, SharedEntryEvidence};
use crate::delta::actions::Action;
use crate::delta::anchor::Anchor;
use crate::delta::checkpointer::write_checkpoint_if_due;
use crate::delta::entry::{encode_entry, format_entry_key};
use crate::delta::files::Entry;
use crate::delta::log::Log;
use crate::delta::paths::decode_path;
use crate::load_records::changes::mark_overwritten_loads;
use crate::operation::Operation;
use crate::operation_record::record_operations;
use crate::writer_guard::has_file_id;

/// After more conflicts than this, each retry of a change is delayed by a random interval.
const MAX_IMMEDIATE_RETRIES: u32 = 2;
const MAX_RETRY_JITTER_MILLIS: u128 = 10;

impl Transaction<'_> {
    /// Tries once to create the log entry.
    ///
    /// Under a [`CommitLock`](crate::CommitLock), success schedules a checkpoint if one is due, and repeated conflicts
    /// return after a random delay.
    ///
    /// # Errors
    ///
    /// Returns the store's error, or `OutcomeUnknown` if the entry was created but cannot be
    /// confirmed. Under a [`CommitLock`](crate::CommitLock), a `Storage` error after which the entry may exist also
    /// becomes `OutcomeUnknown`.
    pub async fn commit(mut self) -> Result<CommitResult> {
        if let Some(txn_version) = self.find_duplicate_txn_version() {
            return Ok(CommitResult::Duplicate { txn_version });
        }
        let version = self.commit_version();
        let log = self.log.clone();
        let lock_state = self.lock_state.take();
        let start_time = Instant::now();
        let result = self.write_entry().await;
        let Some(lock_state) = lock_state else {
            return result;
        };
        match result {
            Ok(CommitResult::Committed { .. }) => {
                let conflict_count = *lock_state.conflict_count;
                log.commit_queue()
                    .record_commit(version, start_time.elapsed(), conflict_count);
                schedule_checkpoint(lock_state.catalog, log);
            }
            Ok(CommitResult::Conflict) => back_off_after_conflict(lock_state).await,
            // A disk can fail after it has linked the entry, so the commit may have taken effect.
            Err(cause)
                if cause.kind() == ErrorKind::Storage
                    && !matches!(log.read_entry(version).await, Ok(None)) =>
            {
                return Err(build_outcome_unknown_error(cause));
            }
            Err(ref error) => log.commit_queue().report_failure(error),
            Ok(CommitResult::Duplicate { .. }) => {}
        }
        result
    }

    fn find_duplicate_txn_version(&self) -> Option<i64> {
        let (app_id, _) = self.idempotent_txn.as_ref()?;
        self.read_snapshot.as_ref()?.get_txn_version(app_id)
    }

    fn update_load_records(&mut self) {
        let Some(snapshot) = self.read_snapshot.clone() else {
            return;
        };
        let is_partitioned = !snapshot.schema().partition_columns.is_empty();
        let actions = &self.file_actions;
        let adds_rows = actions.iter().any(|action| action.add.is_some());
        let removed_file_count = actions.iter().flat_map(|action| &action.remove).count();
        let replaces_every_partition = adds_rows
            && removed_file_count == snapshot.files().len()
            && matches!(&self.operation, Operation::Write { mode, .. } if mode.is_overwrite());
        if self.operation.replaces_all_rows(is_partitioned) || replaces_every_partition {
            mark_overwritten_loads(self, &snapshot, adds_rows);
        }
    }

    /// Returns the actions that follow `commitInfo`, and completes that one.
    async fn build_actions(&mut self) -> Result<Vec<Action>> {
        let version = self.commit_version();
        self.update_load_records();
        record_operations(&mut self.commit_info, &self.operation_records);
        let snapshot = self.read_snapshot.as_deref();
        let definition = &self.definition;
        let protocol = self.protocol.take().or_else(|| {
            let is_changed = snapshot.is_none_or(|old| *old.protocol() != definition.protocol);
            is_changed.then(|| definition.protocol.clone())
        });
        let metadata =
            assign_in_commit_timestamp(&self.log, definition, snapshot, &mut self.commit_info)
                .await?;
        let metadata = metadata.or_else(|| {
            let is_changed = snapshot.is_none_or(|old| *old.metadata() != definition.metadata);
            is_changed.then(|| definition.metadata.clone())
        });
        let mut actions = Vec::new();
        actions.extend(protocol.map(Action::from));
        actions.extend(metadata.map(Action::from));
        actions.extend(self.txns.drain(..).map(Action::from));
        actions.append(&mut self.file_actions);
        assign_row_ids(definition, snapshot, version, &mut actions)?;
        Ok(actions)
    }

    fn take_shared_evidence(&mut self) -> Option<SharedEntryEvidence> {
        let idempotent_app_ids = self.shared_app_ids.take()?;
        let stored_files = self.read_snapshot.as_ref()?.files();
        let added_files = self.file_actions.iter().flat_map(|action| &action.add);
        let unique_file_key = added_files
            .map(|file| decode_path(&file.path))
            .find(|key| has_file_id(key) && !stored_files.contains_key(&**key));
        Some(SharedEntryEvidence {
            covers_all_operations: idempotent_app_ids.len() == self.operation_records.len(),
            idempotent_app_ids,
            unique_file_key: unique_file_key.map(String::from),
        })
    }

    async fn write_entry(mut self) -> Result<CommitResult> {
        let version = self.commit_version();
        let shared_evidence = self.take_shared_evidence();
        let mut actions = self.build_actions().await?;
        // Dropping the snapshot lets the log update its cached one in place.
        let base_anchor = self
            .read_snapshot
            .and_then(|snapshot| snapshot.anchor().cloned());
        // A first entry has no base to verify, and a cleanup may have deleted the actual one.
        if version == 0
            && self
                .log
                .files()
                .read_last_checkpoint_version()
                .await?
                .is_some()
        {
            return Ok(CommitResult::Conflict);
        }
        // If a cleanup has passed the snapshot, only an idempotent `txn` could show afterwards that
        // the entry is not part of the history.
        if self.idempotent_txn.is_none()
            && shared_evidence.is_none()
            && !self
                .log
                .files()
                .is_anchor_intact(base_anchor.as_ref())
                .await?
        {
            return Ok(CommitResult::Conflict);
        }
        let entry = encode_entry(&self.commit_info, &actions)?;
        let key = self.log.resolve_key(&format_entry_key(version));
        let anchor = Anchor::from_entry(key.clone(), &entry);
        let store = self.log.store();
        let is_created = if matches!(self.operation, Operation::DropTable) {
            store
                .put_if_absent_with_reserve(&key, entry.into(), ReserveShare::Half)
                .await?
        } else {
            store.put_if_absent(&key, entry.into()).await?
        };
        if !is_created {
            return Ok(CommitResult::Conflict);
        }
        let created_entry = CreatedEntry {
            log: &self.log,
            version,
            base_anchor: base_anchor.as_ref(),
            idempotent_txn: self.idempotent_txn.as_ref(),
            shared_evidence: shared_evidence.as_ref(),
            is_fence: self.commit_info.fence.is_some(),
        };
        match created_entry.confirm().await {
            Ok(true) => {}
            Ok(false) => return Ok(CommitResult::Conflict),
            Err(cause) if cause.is_retryable() => return Err(cause),
            Err(cause) => return Err(build_outcome_unknown_error(cause)),
        }
        actions.push(self.commit_info.into());
        let entry = Entry {
            version,
            actions,
            anchor,
        };
        self.log.cache().advance(base_anchor.as_ref(), entry)?;
        Ok(CommitResult::Committed { version })
    }
}

fn build_outcome_unknown_error(cause: Error) -> Error {
    error!(
        OutcomeUnknown,
        "{cause}. The change may have been committed; check the table's history"
    )
    .with_source(cause)
}

fn schedule_checkpoint(catalog: &Catalog, log: Arc<Log>) {
    let txn_expiry = catalog.txn_expiry().cloned();
    catalog.background_tasks().spawn(async move {
        if let Err(error) = write_checkpoint_if_due(&log, txn_expiry.as_deref()).await {
            tracing::warn!(table = log.url(), %error, "could not write a checkpoint");
        }
    });
}

async fn back_off_after_conflict(lock_state: LockState<'_>) {
    lock_state.catalog.record_commit_conflict();
    *lock_state.conflict_count += 1;
    if *lock_state.conflict_count > MAX_IMMEDIATE_RETRIES {
        let jitter_millis =
            lock_state.catalog.environment().generate_random() % MAX_RETRY_JITTER_MILLIS;
        sleep(Duration::from_millis(jitter_millis as u64)).await;
    }
}
