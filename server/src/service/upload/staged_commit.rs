//! What a decided session adds to its table.

use std::borrow::Cow;

use tunnel_table::labels::take_label;
use tunnel_table::load_records::write_load_record;
use tunnel_table::merge::{MergeRequest, PreparedMerge};
use tunnel_table::schema_change::WritePlan;
use tunnel_table::upsert::compute_options_hash;
use tunnel_table::{Add, Operation, Snapshot, Transaction};
use tunnel_types::{Result, SessionId, Target, WriteMode, error};
use xxhash_rust::xxh3::xxh3_64;

use super::channel_commit::ChannelCommit;
use super::load_commit::LoadCommit;
use super::order_digest::OrderDigest;
use super::records::{AttemptManifest, CommitSummary, ReadState, SelectedAttempts};
use super::repository::add_damage_hint;
use super::session::{SessionListing, UploadSession};
use super::session_txns::format_session_txn_id;
use super::upsert::{build_merge_spec, collect_changes};

/// Returns the manifests of `selected_attempts`. Fails with `Damaged` if `listing` lacks one.
pub(super) fn select_manifests<'a>(
    id: SessionId,
    selected_attempts: &SelectedAttempts,
    listing: &'a SessionListing,
) -> Result<Vec<&'a AttemptManifest>> {
    let manifests: Vec<_> = listing
        .attempts()
        .filter(|attempt| attempt.is_selected(selected_attempts))
        .filter_map(|attempt| attempt.manifest.as_ref())
        .collect();
    if manifests.len() != selected_attempts.len() {
        let error = error!(
            Damaged,
            "session {id} committed {} blocks, but only {} of their manifests (.seal records) exist",
            selected_attempts.len(),
            manifests.len()
        );
        return Err(add_damage_hint(id, error));
    }
    Ok(manifests)
}

/// Returns a non-negative hash of what a labelled upload wrote. Logs store it, so it must never
/// change.
pub(crate) fn compute_label_hash(
    target: &Target,
    mode: WriteMode,
    row_count: u64,
    digest: u64,
) -> i64 {
    let text = format!(
        "{target}\n{}\n{row_count}\n{digest}",
        mode.label_hash_code()
    );
    (xxh3_64(text.as_bytes()) >> 1) as i64
}

/// What to do with an upsert that might revert a change that was made after its session began.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NewerRowsPolicy {
    /// Its caller is waiting, so the upsert is the later write.
    Replace,
    /// Its caller may or may not be waiting, so it stays pending for a commit request to complete.
    Defer,
    /// Its caller has stopped waiting.
    Reject,
}

/// The files and totals of the attempts that a commit decision selected.
pub(super) struct StagedCommit<'a> {
    pub(super) session: &'a UploadSession,
    pub(super) user: &'a str,
    /// The files of rows, without an upsert's files of deletes.
    pub(super) files: Vec<&'a Add>,
    pub(super) row_count: u64,
    /// The default if the commit has no label or `if_version`, and does not overwrite.
    pub(super) read_state: ReadState,
    /// The commit takes effect only as the version that follows this one.
    pub(super) if_version: Option<u64>,
    /// The channel that the commit moves.
    pub(super) channel: Option<&'a ChannelCommit>,
    /// The load record that the commit replaces.
    pub(super) load: Option<&'a LoadCommit>,
    pub(super) newer_rows_policy: NewerRowsPolicy,
    pub(super) manifests: Vec<&'a AttemptManifest>,
    /// Meaningful only if the session has a label.
    pub(super) label_hash: i64,
    /// Replaces `label_hash` for an upsert in which a key repeats, since its row order then matters.
    pub(super) ordered_label_hash: i64,
}

impl<'a> StagedCommit<'a> {
    pub(super) fn new(
        session: &'a UploadSession,
        user: &'a str,
        selected_attempts: &SelectedAttempts,
        read_state: ReadState,
        if_version: Option<u64>,
        listing: &'a SessionListing,
    ) -> Result<Self> {
        let manifests = select_manifests(session.id, selected_attempts, listing)?;
        let row_count = manifests.iter().map(|manifest| manifest.row_count).sum();
        let digest = manifests
            .iter()
            .filter_map(|manifest| manifest.digest)
            .chain(session.record.upsert.as_ref().map(compute_options_hash))
            .fold(0, u64::wrapping_add);
        let mut order_digest = OrderDigest::default();
        for manifest in &manifests {
            order_digest.append(&manifest.order_digest);
        }
        let record = &session.record;
        let hash_label =
            |digest| compute_label_hash(&record.target, record.mode, row_count, digest);
        Ok(Self {
            session,
            user,
            files: manifests
                .iter()
                .flat_map(|manifest| &manifest.files)
                .collect(),
            row_count,
            read_state,
            if_version,
            channel: None,
            load: None,
            newer_rows_policy: NewerRowsPolicy::Replace,
            manifests,
            label_hash: hash_label(digest),
            ordered_label_hash: hash_label(digest.wrapping_add(order_digest.compute_hash())),
        })
    }

    pub(super) fn to_operation(&self) -> Operation {
        let record = &self.session.record;
        Operation::Write {
            mode: record.mode,
            writer_id: self.session.id.to_string(),
            target: record.target.clone(),
            label: self.get_label_to_take().and(record.label.clone()),
        }
    }

    /// Adds the `txn`s of the session, its label and its load record to `transaction`. `merge` is that
    /// of an upsert.
    pub(super) fn add_txns(
        &self,
        transaction: &mut Transaction<'_>,
        merge: Option<&PreparedMerge>,
    ) {
        let version = transaction.commit_version() as i64;
        transaction.add_idempotent_txn(format_session_txn_id(self.session.id), version);
        if let Some(load) = self.load {
            write_load_record(transaction, &load.record);
        }
        if let Some(label) = self.get_label_to_take() {
            let hash = match merge {
                Some(merge) if self.has_duplicate_keys(merge) => self.ordered_label_hash,
                _ => self.label_hash,
            };
            take_label(transaction, &label, hash);
        }
    }

    /// Adds the `txn`s of the commit's channel, if it has one, to `transaction`.
    pub(super) fn add_channel_txns(&self, transaction: &mut Transaction<'_>) -> Result<()> {
        self.channel
            .map_or(Ok(()), |channel| channel.add_txns(transaction))
    }

    /// Splitting a batch drops its superseded rows, so `merge` does not see every duplicate.
    fn has_duplicate_keys(&self, merge: &PreparedMerge) -> bool {
        let segments = self
            .manifests
            .iter()
            .flat_map(|manifest| &manifest.segments);
        let staged_row_count: u64 = segments
            .map(|segment| segment.rows.end - segment.rows.start)
            .sum();
        merge.has_duplicate_keys() || staged_row_count < self.row_count
    }

    /// Returns whether the commit only adds rows, and requires no particular version, so that it may
    /// share its log entry with others.
    pub(super) fn can_share_entry(&self) -> bool {
        let record = &self.session.record;
        record.mode == WriteMode::Append
            && record.upsert.is_none()
            && self.if_version.is_none()
            && self.channel.is_none()
            && self.load.is_none()
    }

    /// Returns the hash with which an append takes its label, if it takes one.
    pub(super) fn get_append_label_hash(&self) -> Option<i64> {
        self.get_label_to_take().map(|_| self.label_hash)
    }

    /// Plans the commit that follows `snapshot`. Returns `None` if the rows no longer match the
    /// table's columns, constraints or key.
    pub(super) fn plan_write(&self, snapshot: &Snapshot) -> Option<WritePlan> {
        let record = &self.session.record;
        let has_same_rules =
            record.covers_constraints(snapshot) && record.matches_primary_key(snapshot);
        let plan = record.as_write_schema().plan_commit(snapshot);
        plan.filter(|_| has_same_rules)
    }

    pub(super) fn clone_files(&self) -> Vec<Add> {
        self.files.iter().copied().cloned().collect()
    }

    /// Returns every staged file, including an upsert's files of deletes.
    pub(super) fn list_all_files(&self) -> Vec<&'a Add> {
        let manifests = self.manifests.iter();
        manifests
            .flat_map(|manifest| manifest.list_all_files())
            .collect()
    }

    /// Returns the merge that commits the session, if it is an upsert.
    pub(super) fn to_merge_request(&self) -> Option<MergeRequest> {
        let record = &self.session.record;
        let replaces_table = match record.mode {
            WriteMode::Append => false,
            WriteMode::Overwrite | WriteMode::OverwriteAll => record.target.partition.is_empty(),
            WriteMode::OverwriteDynamic => {
                record.schema.partition_columns.is_empty() && !self.files.is_empty()
            }
        };
        Some(MergeRequest {
            spec: build_merge_spec(record, &self.manifests)?,
            table_name: record.target.table.clone(),
            changes: collect_changes(&self.manifests),
            physical_schema: record.physical_schema.clone(),
            file_prefix: format!("{}-merge-", self.session.id),
            replaces_table,
        })
    }

    /// An upload of no rows leaves its label free, so that it can be repeated with the actual rows.
    /// An empty overwrite must still be idempotent, so it takes a label derived from its own.
    pub(super) fn get_label_to_take(&self) -> Option<Cow<'_, str>> {
        let record = &self.session.record;
        let label = record.label.as_deref()?;
        if self.row_count > 0 {
            return Some(label.into());
        }
        let is_overwrite = record.mode.is_overwrite();
        is_overwrite.then(|| format!("{label}\nempty").into())
    }

    /// Summarizes a commit that added these files in `version`. Only an upsert's own log entry has
    /// its counts, so they are left out.
    pub(super) fn to_summary(&self, version: u64) -> CommitSummary {
        CommitSummary {
            version,
            row_count: self.row_count,
            block_count: self.manifests.len() as u64,
            size_bytes: self.files.iter().map(|file| file.size).sum(),
            is_duplicate: false,
            merge_counts: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn label_hash_matches_the_sample_store_of_format_1() {
        let target = "default.sales".parse().unwrap();
        let hash = compute_label_hash(&target, WriteMode::OverwriteAll, 1, 6306337421746372018);
        assert_eq!(hash, 4959227483911553163);
    }

    #[test]
    fn label_hash_uses_a_fixed_code_for_each_mode() {
        let target = "default.sales".parse().unwrap();
        for (mode, text) in [
            (WriteMode::Append, "default.sales\n0\n5\n9"),
            (WriteMode::Overwrite, "default.sales\n1\n5\n9"),
            (WriteMode::OverwriteDynamic, "default.sales\n2\n5\n9"),
            (WriteMode::OverwriteAll, "default.sales\n3\n5\n9"),
        ] {
            assert_eq!(
                compute_label_hash(&target, mode, 5, 9),
                (xxh3_64(text.as_bytes()) >> 1) as i64
            );
        }
    }
}
