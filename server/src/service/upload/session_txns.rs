//! The `txn`s with which a table's log records that a session is committed or rejected.

use tunnel_table::{Snapshot, Transaction};
use tunnel_types::SessionId;

/// The version of the `txn` of a session that can never be committed.
pub(super) const REJECTED_TXN_VERSION: i64 = -1;

/// Why a log entry rejects a session.
#[derive(Clone, Copy)]
pub(super) enum RejectionReason {
    /// The rows no longer match the table's schema or its constraints.
    SchemaChanged,
    /// A file that needs rewriting for the commit's schema cannot be read or converted.
    RewriteFailed,
    /// An abandoned upsert might revert a change that was made after its session began.
    NewerRows,
    /// An upsert could not read a file, and would fail again.
    MergeFailed,
    /// A partial update would insert a row that is NULL in a NOT NULL column.
    RequiredColumnMissing,
    /// An overwrite is late, and its target changed after this version.
    TargetChanged { read_version: u64 },
    /// A late publish found that a staged file is missing or truncated.
    FileMissing,
    /// A record of the session is damaged, and a user discarded it.
    Discarded,
}

/// The version of a session's conflict `txn` for [`RejectionReason::FileMissing`].
const FILE_MISSING_TXN_VERSION: i64 = -1;
/// The version of a session's conflict `txn` for [`RejectionReason::Discarded`].
const DISCARDED_TXN_VERSION: i64 = -2;
/// The version of a session's conflict `txn` for [`RejectionReason::RewriteFailed`].
const REWRITE_FAILED_TXN_VERSION: i64 = -3;
/// The version of a session's conflict `txn` for [`RejectionReason::MergeFailed`].
const MERGE_FAILED_TXN_VERSION: i64 = -4;
/// The version of a session's conflict `txn` for [`RejectionReason::RequiredColumnMissing`].
const REQUIRED_COLUMN_MISSING_TXN_VERSION: i64 = -5;
/// The version of a session's conflict `txn` for [`RejectionReason::NewerRows`].
const NEWER_ROWS_TXN_VERSION: i64 = -6;
const SESSION_TXN_PREFIX: &str = "tunnel/session/";

/// Returns the id of a session's `txn`, whose version is that of the log entry that holds it.
pub(super) fn format_session_txn_id(id: SessionId) -> String {
    format!("{SESSION_TXN_PREFIX}{id}")
}

/// Returns the session of an id that [`format_session_txn_id`] made.
pub(super) fn parse_session_txn_id(app_id: &str) -> Option<SessionId> {
    app_id.strip_prefix(SESSION_TXN_PREFIX)?.parse().ok()
}

/// Adds the `txn`s that reject session `id` to `transaction`.
pub(super) fn add_rejection(
    transaction: &mut Transaction<'_>,
    id: SessionId,
    reason: RejectionReason,
) {
    transaction.add_idempotent_txn(format_session_txn_id(id), REJECTED_TXN_VERSION);
    let conflict_txn_version = match reason {
        RejectionReason::SchemaChanged => return,
        RejectionReason::TargetChanged { read_version } => read_version as i64,
        RejectionReason::FileMissing => FILE_MISSING_TXN_VERSION,
        RejectionReason::RewriteFailed => REWRITE_FAILED_TXN_VERSION,
        RejectionReason::NewerRows => NEWER_ROWS_TXN_VERSION,
        RejectionReason::MergeFailed => MERGE_FAILED_TXN_VERSION,
        RejectionReason::RequiredColumnMissing => REQUIRED_COLUMN_MISSING_TXN_VERSION,
        RejectionReason::Discarded => DISCARDED_TXN_VERSION,
    };
    transaction.add_txn(format_conflict_txn_id(id), conflict_txn_version);
}

/// Returns the reason that [`add_rejection`] stored for session `id`, which `snapshot` must reject.
pub(super) fn get_rejection_reason(snapshot: &Snapshot, id: SessionId) -> RejectionReason {
    match snapshot.get_txn_version(&format_conflict_txn_id(id)) {
        None => RejectionReason::SchemaChanged,
        Some(FILE_MISSING_TXN_VERSION) => RejectionReason::FileMissing,
        Some(REWRITE_FAILED_TXN_VERSION) => RejectionReason::RewriteFailed,
        Some(NEWER_ROWS_TXN_VERSION) => RejectionReason::NewerRows,
        Some(MERGE_FAILED_TXN_VERSION) => RejectionReason::MergeFailed,
        Some(REQUIRED_COLUMN_MISSING_TXN_VERSION) => RejectionReason::RequiredColumnMissing,
        Some(DISCARDED_TXN_VERSION) => RejectionReason::Discarded,
        Some(read_version) => RejectionReason::TargetChanged {
            read_version: read_version as u64,
        },
    }
}

/// Returns the id of the `txn` that holds the read version of [`RejectionReason::TargetChanged`].
fn format_conflict_txn_id(id: SessionId) -> String {
    format!("tunnel/session-conflict/{id}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn txn_ids_keep_their_stored_form() {
        assert_eq!(
            format_session_txn_id(SessionId(0xab)),
            "tunnel/session/000000000000000000000000000000ab"
        );
        assert_eq!(
            format_conflict_txn_id(SessionId(0xab)),
            "tunnel/session-conflict/000000000000000000000000000000ab"
        );
    }
}
