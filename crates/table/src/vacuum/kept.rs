//! What a vacuum had to keep although it may hold deleted values.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use tunnel_types::format_name;

/// How many sessions or files a message names.
const MAX_NAMED_COUNT: usize = 10;

/// Why a vacuum kept objects that may hold deleted values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeptReason {
    /// Live data files have rows that only a deletion vector deletes.
    DeletedRows,
    /// Live data files have a column that the schema lacks.
    DroppedColumns,
    /// Partitions that have no rows are still declared, with their values.
    EmptyPartitions,
    /// Live load records have cursor values or the names of files.
    LoadRecords,
    /// Files were in use within the retention.
    Retention,
    /// Log entries are within the log's retention.
    LogRetention,
    /// A reader holds an earlier version, or its lease has a predicate.
    Lease,
    /// An upload session may still commit.
    OpenUpload,
    /// A writer without a session may still commit.
    RunningWriter,
    /// A move is copying the table.
    RunningMove,
    /// Neither the log nor a writer of Tunnel accounts for the files.
    UntrackedFiles,
    /// The table's protocol forbids a partial cleanup of its log.
    ProtectedLog,
    /// A record that cannot be parsed may concern the table.
    DamagedRecord,
    /// The store has no space for what must be written first.
    DiskFull,
    /// The table is attached, and the request did not name it.
    AttachedTable,
    /// An earlier location of the table is in a store that this replica lacks.
    UnknownStore,
    /// The bucket has the parts of multipart uploads that were neither completed nor aborted.
    MultipartUploads,
    /// The bucket keeps deleted objects as noncurrent versions.
    ObjectVersions,
}

impl KeptReason {
    /// The stable identifier of this reason.
    pub fn name(self) -> &'static str {
        match self {
            Self::DeletedRows => "deleted_rows",
            Self::DroppedColumns => "dropped_columns",
            Self::EmptyPartitions => "empty_partitions",
            Self::LoadRecords => "load_records",
            Self::Retention => "retention",
            Self::LogRetention => "log_retention",
            Self::Lease => "lease",
            Self::OpenUpload => "open_upload",
            Self::RunningWriter => "running_writer",
            Self::RunningMove => "running_move",
            Self::UntrackedFiles => "untracked_files",
            Self::ProtectedLog => "protected_log",
            Self::DamagedRecord => "damaged_record",
            Self::DiskFull => "disk_full",
            Self::AttachedTable => "attached_table",
            Self::UnknownStore => "unknown_store",
            Self::MultipartUploads => "multipart_uploads",
            Self::ObjectVersions => "object_versions",
        }
    }

    /// Returns the cause and the remedy.
    fn get_explanation(self) -> (&'static str, &'static str) {
        match self {
            Self::DeletedRows => (
                "live files still contain rows that deletion vectors delete",
                "rewrite them with `purge`, and vacuum again",
            ),
            Self::DroppedColumns => (
                "live files still contain a dropped column",
                "rewrite them with `purge`, and vacuum again",
            ),
            Self::EmptyPartitions => (
                "the log declares partitions that have no rows",
                "drop those that must be erased with ALTER TABLE ... DROP PARTITION, and vacuum again",
            ),
            Self::LoadRecords => (
                "load records have cursor values or the names of loaded files",
                "if those must be erased, forget the record or the file, and vacuum again. The next run loads that input again, so truncate the table before an append",
            ),
            Self::Retention => (
                "files were in use within the retention",
                "vacuum again later, or with a shorter `retain`",
            ),
            Self::LogRetention => (
                "the log's entries of earlier versions are retained",
                "vacuum again later, or with a shorter `retain` and `retain_log`",
            ),
            Self::Lease => (
                "a download or a restore holds a lease",
                "vacuum again once it has ended or expired",
            ),
            Self::OpenUpload => (
                "an upload session is open",
                "commit or abort it, and vacuum again",
            ),
            Self::RunningWriter => (
                "a running merge, delete or rewrite may still commit these files",
                "vacuum again a minute after it has ended",
            ),
            Self::RunningMove => (
                "a move is in progress, which needs the log and has its own copy of the table",
                "finish or cancel it, and vacuum again",
            ),
            Self::UntrackedFiles => (
                "no version of the table has these files",
                "delete them yourself if no other engine needs them",
            ),
            Self::ProtectedLog => (
                "the table has the feature checkpointProtection",
                "clean up its log with the engine that added the feature",
            ),
            Self::DamagedRecord => (
                "a damaged record may concern this table",
                "run `tunnel check`, and follow its advice",
            ),
            Self::DiskFull => (
                "the store has no space for a log entry or a checkpoint",
                "free some space, and vacuum again",
            ),
            Self::AttachedTable => ("the table is attached", "vacuum it by its name"),
            Self::UnknownStore => (
                "an earlier copy of the table is in a store that is not configured",
                "add that store and vacuum again, or delete the copy yourself",
            ),
            Self::MultipartUploads => (
                "the bucket has the parts of incomplete multipart uploads",
                "abort them in the bucket unless their writers are running, and vacuum again",
            ),
            Self::ObjectVersions => (
                "the bucket is versioned, so deleted objects remain as noncurrent versions",
                "expire those with a lifecycle rule",
            ),
        }
    }
}

/// The objects that a vacuum kept for one reason.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeptObjects {
    /// The number of files. It is 0 if they were not counted.
    pub file_count: u64,
    /// Their total size.
    pub size_bytes: u64,
    /// The sessions, versions or files that are the cause.
    names: BTreeSet<String>,
}

impl KeptObjects {
    /// Counts one more file.
    pub fn add_file(&mut self, size_bytes: u64) -> &mut Self {
        self.file_count += 1;
        self.size_bytes += size_bytes;
        self
    }

    /// Adds a session, a version or a file for the message to name.
    pub fn add_name(&mut self, name: impl Display) -> &mut Self {
        self.names.insert(format_name(name));
        self
    }

    /// Describes what was kept for `reason`, and how to erase it.
    pub fn format_message(&self, reason: KeptReason) -> String {
        let (cause, remedy) = reason.get_explanation();
        match format_names(&self.names) {
            Some(names) => format!("{cause} ({names}); {remedy}"),
            None => format!("{cause}; {remedy}"),
        }
    }
}

/// Lists the first few of `names`, and counts the others. Returns `None` if there are none.
pub(super) fn format_names(names: &BTreeSet<String>) -> Option<String> {
    let mut items: Vec<_> = names.iter().take(MAX_NAMED_COUNT).cloned().collect();
    if names.len() > items.len() {
        items.push(format!("and {} more", names.len() - items.len()));
    }
    (!items.is_empty()).then(|| items.join(", "))
}

/// Everything that a vacuum kept at one location although it may hold deleted values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeptReport(BTreeMap<KeptReason, KeptObjects>);

impl KeptReport {
    /// Records that something was kept for `reason`, and returns the item for adding details.
    pub fn add_reason(&mut self, reason: KeptReason) -> &mut KeptObjects {
        self.0.entry(reason).or_default()
    }

    /// Returns whether nothing was kept.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Iterates over the items, in the order of their reasons.
    pub fn iter(&self) -> impl Iterator<Item = (KeptReason, &KeptObjects)> {
        self.0.iter().map(|(&reason, objects)| (reason, objects))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn message_names_a_bounded_number_of_causes() {
        let mut objects = KeptObjects::default();
        for name in ('a'..='l').chain(['a']) {
            objects.add_name(name);
        }
        assert_eq!(
            objects.format_message(KeptReason::OpenUpload),
            "an upload session is open (a, b, c, d, e, f, g, h, i, j, and 2 more); commit or abort it, and vacuum again"
        );
    }
}
