//! The commit of a session that only appends files, as a member of a group commit.

use tunnel_table::labels::{LabelState, get_label_state};
use tunnel_table::{Add, DefinitionState, OperationRecord, SharedEntry, Table};

use super::session_txns::format_session_txn_id;
use super::staged_commit::StagedCommit;
use super::txn_expiry::may_have_expired;

struct SessionLabel {
    name: String,
    /// The state in the snapshot that was checked.
    state: LabelState,
    /// `None` if the commit leaves the label free.
    hash: Option<i64>,
}

/// An append that one snapshot allows, with the state of that snapshot on which this depends.
///
/// It never decides a failure or a duplicate. If that state has changed, it adds nothing.
pub(super) struct GroupAppend {
    definition: DefinitionState,
    session_txn_id: String,
    /// The session was not committed at or before this version.
    base_version: u64,
    label: Option<SessionLabel>,
    record: OperationRecord,
    files: Vec<Add>,
}

impl GroupAppend {
    /// Returns the append of `commit`, unless `table` requires more than adding its files. The commit
    /// must satisfy [`StagedCommit::can_share_entry`], and `table` must not determine its outcome.
    pub(super) fn plan(
        commit: &StagedCommit<'_>,
        table: &Table,
        base_version: u64,
    ) -> Option<Self> {
        let record = &commit.session.record;
        let snapshot = &table.snapshot;
        let is_plain_append = *table.log.location() == record.location
            && commit.plan_write(snapshot)?.needs_no_conversion();
        is_plain_append.then(|| Self {
            definition: DefinitionState::new(table),
            session_txn_id: format_session_txn_id(commit.session.id),
            base_version,
            label: record.label.as_ref().map(|name| SessionLabel {
                name: name.clone(),
                state: get_label_state(snapshot, name),
                hash: commit.get_append_label_hash(),
            }),
            record: OperationRecord {
                operation: commit.to_operation(),
                user: commit.user.into(),
                row_count: commit.row_count,
                file_count: commit.files.len() as u64,
            },
            files: commit.clone_files(),
        })
    }

    /// Adds the session to `entry` and returns its version, unless the table or an earlier member has
    /// changed what the plan depends on.
    pub(super) fn add_to_entry(&self, entry: &mut SharedEntry<'_>) -> Option<u64> {
        let has_same_label =
            |label: &SessionLabel| entry.get_label_state(&label.name) == label.state;
        let is_unchanged = self.definition.is_current(entry)
            && entry.get_txn_version(&self.session_txn_id).is_none()
            && !may_have_expired(entry.snapshot(), self.base_version)
            && self.label.as_ref().is_none_or(has_same_label);
        if !is_unchanged {
            return None;
        }
        entry.add_idempotent_txn(self.session_txn_id.clone());
        if let Some(label) = &self.label
            && let Some(hash) = label.hash
        {
            entry.take_label(&label.name, hash);
        }
        entry.add_files(self.files.iter().cloned());
        entry.record_operation(self.record.clone());
        Some(entry.version())
    }
}
