//! How a snapshot of its table determines the outcome of a decided session.

use tunnel_table::Snapshot;
use tunnel_table::labels::{LabelState, find_drop_version, get_label_state};
use tunnel_table::merge::list_missing_required_columns;
use tunnel_types::{Error, error, format_name, format_partition, quote_text};

use super::records::{CommitSummary, Outcome};
use super::session_txns::{
    REJECTED_TXN_VERSION, RejectionReason, format_session_txn_id, get_rejection_reason,
};
use super::staged_commit::StagedCommit;
use super::upsert::build_merge_spec;

impl StagedCommit<'_> {
    /// Returns the outcome if `snapshot` already determines it.
    ///
    /// Only the contents of the log can fail a decided session, never a store error, so that every
    /// replica reaches the same outcome.
    pub(super) fn find_outcome_in_snapshot(&self, snapshot: &Snapshot) -> Option<Outcome> {
        let record = &self.session.record;
        let table_name = &record.target.table;
        match snapshot.get_txn_version(&format_session_txn_id(self.session.id)) {
            Some(REJECTED_TXN_VERSION) => {
                let reason = get_rejection_reason(snapshot, self.session.id);
                return Some(Outcome::Failed(self.build_rejection_error(reason)));
            }
            Some(version) => return Some(Outcome::Committed(self.to_summary(version as u64))),
            None => {}
        }
        // Another replica may have seen the fence and deleted the files, so an undrop changes nothing.
        let is_undropped = snapshot.get_undrop_version() > Some(record.base_version.unwrap_or(0));
        if snapshot.fence().is_some() || is_undropped {
            return Some(Outcome::Failed(error!(
                Conflict,
                "the table {table_name} was dropped during the upload; nothing was committed"
            )));
        }
        if let Some(label) = &record.label
            && let Some(outcome) = self.find_label_outcome(snapshot, label)
        {
            return Some(outcome);
        }
        if self.row_count == 0
            && let Some(label) = self.get_label_to_take()
            && let Some(outcome) = self.find_label_outcome(snapshot, &label)
        {
            return Some(outcome);
        }
        match self
            .channel
            .map(|channel| channel.check_duplicate(snapshot))
        {
            Some(Ok(true)) => {
                return Some(Outcome::Committed(CommitSummary {
                    is_duplicate: true,
                    ..self.to_summary(snapshot.version())
                }));
            }
            Some(Err(error)) => return Some(Outcome::Failed(error)),
            Some(Ok(false)) | None => {}
        }
        if let Some(load) = self.load
            && let Some(error) = load.find_conflict(table_name, snapshot)
        {
            return Some(Outcome::Failed(error));
        }
        if let Some(error) = self.find_version_conflict(snapshot) {
            return Some(Outcome::Failed(error));
        }
        snapshot
            .check_writable(record.get_change_kind())
            .and_then(|()| snapshot.check_insertable())
            .err()
            .map(Outcome::Failed)
    }

    fn build_rejection_error(&self, reason: RejectionReason) -> Error {
        let record = &self.session.record;
        let table_name = &record.target.table;
        match reason {
            RejectionReason::FileMissing => error!(
                Damaged,
                "a staged file of the pending commit to {table_name} is missing or truncated, as when a backup is restored; nothing was committed. Upload again"
            ),
            RejectionReason::Discarded => error!(
                Closed,
                "session {} was discarded because a record of it is damaged; nothing was committed. Upload again",
                self.session.id
            ),
            RejectionReason::RewriteFailed => error!(
                Damaged,
                "the upload widens a column of {table_name}, but a data file could not be rewritten with the new type; nothing was committed. Run `tunnel check --read-data` on the table"
            ),
            RejectionReason::NewerRows => error!(
                Conflict,
                "the upsert into {table_name} did not complete when it was requested, and rows with its keys may have been written or deleted since; nothing was committed. Upsert again to replace the current rows"
            ),
            RejectionReason::MergeFailed => error!(
                Damaged,
                "the upsert could not read or rewrite a file of {table_name}; nothing was committed. Run `tunnel check --read-data` on the table"
            ),
            RejectionReason::RequiredColumnMissing => self.build_required_column_error(),
            RejectionReason::TargetChanged { read_version } => error!(
                Conflict,
                "the overwrite of {} was requested at version {read_version} but did not complete then, and the rows that it would replace have changed since; nothing was committed. Upload again to replace the current rows",
                record.target
            ),
            RejectionReason::SchemaChanged => error!(
                Conflict,
                "the columns or constraints of {table_name} changed during the upload; nothing was committed. Upload again"
            ),
        }
    }

    /// Returns the error for [`RejectionReason::RequiredColumnMissing`].
    pub(super) fn build_required_column_error(&self) -> Error {
        let record = &self.session.record;
        let spec = build_merge_spec(record, &self.manifests);
        let columns =
            spec.map_or_default(|spec| list_missing_required_columns(&spec, &record.schema));
        let names = Vec::from_iter(columns.iter().map(|column| column.name.as_str()));
        error!(
            BadData,
            "the input has a key that {} lacks, and its new row would be NULL in the NOT NULL columns {}; nothing was committed. Add them to `update_columns`, or remove the new keys",
            record.target.table,
            format_name(names.join(", "))
        )
    }

    /// Returns an error unless the table was at `if_version` when the commit was decided, and still
    /// is. Versions only grow, so no replica can publish the session after that error.
    fn find_version_conflict(&self, snapshot: &Snapshot) -> Option<Error> {
        let expected_version = self.if_version?;
        let actual_version = [self.read_state.version, snapshot.version()]
            .into_iter()
            .find(|&version| version != expected_version)?;
        Some(error!(
            Conflict,
            "{} is at version {actual_version}, but `if_version` requires version {expected_version}; nothing was committed. Read the table again, and upload in a new session",
            self.session.record.target.table
        ))
    }

    /// Returns the outcome if `label` has been taken at any time since the commit was decided.
    ///
    /// A restore that releases the label does not make the session publishable again, since another
    /// replica may have seen the label taken and deleted the session's files.
    fn find_label_outcome(&self, snapshot: &Snapshot, label: &str) -> Option<Outcome> {
        let table_name = &self.session.record.target.table;
        let quoted_label = quote_text(self.session.record.label.as_deref().unwrap_or(label));
        let order_clause = match self.session.record.upsert {
            Some(_) => "with other upsert options, with a repeated key and another row order, ",
            None => "",
        };
        let label_hashes = [self.label_hash, self.ordered_label_hash];
        let error = match get_label_state(snapshot, label) {
            LabelState::Unused => return None,
            LabelState::Released { version } if version <= self.read_state.version => return None,
            LabelState::Released { version } => error!(
                Conflict,
                "version {version} of {table_name} is a restore that released the label {quoted_label} during the commit; nothing was committed. Upload again"
            ),
            LabelState::Taken { hash, version } if !label_hashes.contains(&hash) => error!(
                Conflict,
                "{table_name} already has the label {quoted_label}, with other rows or another target or mode, {order_clause}or from before a rename or a type change; nothing was committed. If this repeats the upload of version {version}, a new label would load its rows twice. Use a new label for new rows"
            ),
            LabelState::Taken { version, .. } => match self.find_later_drop(snapshot, version) {
                Some((drop_version, partition)) => error!(
                    Conflict,
                    "version {version} of {table_name} committed the label {quoted_label}, but version {drop_version} {}; nothing was committed. Use a new label to load the rows again, or restore an earlier version",
                    match partition.as_str() {
                        "" => "emptied the table".into(),
                        _ => format!("dropped or emptied its partition {partition}"),
                    }
                ),
                None => {
                    return Some(Outcome::Committed(CommitSummary {
                        is_duplicate: true,
                        ..self.to_summary(version)
                    }));
                }
            },
        };
        Some(Outcome::Failed(error))
    }

    /// Returns the version of a drop or an empty overwrite, after `version`, of a partition of the
    /// staged files, and the partition's name, which is empty for an unpartitioned table.
    fn find_later_drop(&self, snapshot: &Snapshot, version: u64) -> Option<(u64, String)> {
        let schema = &self.session.record.schema;
        let drops = self.files.iter().filter_map(|file| {
            let partition = file
                .parse_partition(schema, &self.session.record.physical_schema)
                .ok()?;
            let drop_version = find_drop_version(snapshot, schema, &partition)?;
            (drop_version > version).then(|| (drop_version, format_partition(schema, &partition)))
        });
        drops.min()
    }
}
