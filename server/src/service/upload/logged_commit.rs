//! What a table's log shows of a session, whatever the session's records say.
//!
//! The records can be older than the log: a backup of a live store copies them at another time than
//! the table, and a table on a named store is not restored with the home store.

use std::collections::HashSet;

use tunnel_table::{Catalog, Snapshot, Table, get_file_name, read_version_summaries};
use tunnel_types::{Result, SessionId, bail};

use super::damaged_sessions::{find_committed_version, ignore_damage};
use super::records::CommitSummary;
use super::session::UploadSession;
use super::session_txns::format_session_txn_id;
use super::txn_expiry::may_have_expired;

/// Returns the table that a commit of `session` would be in, unless it is dropped or not created.
pub(super) async fn find_session_table(
    catalog: &Catalog,
    session: &UploadSession,
) -> Result<Option<Table>> {
    let record = &session.record;
    if record.new_table_id.is_some() {
        return catalog.find_table(&record.target.table).await;
    }
    let table = catalog.resolve_location(&record.location).await?;
    Ok(table.snapshot.fence().is_none().then_some(table))
}

/// Returns the names of the files of session `id` that `snapshot` has, live or as tombstones.
pub(super) fn collect_logged_file_names(snapshot: &Snapshot, id: SessionId) -> HashSet<&str> {
    let name_prefix = id.to_string();
    let file_names = snapshot.logged_paths().map(get_file_name);
    file_names
        .filter(|name| name.starts_with(&name_prefix))
        .collect()
}

/// Fails with `Closed` if the log has a file of `session` whose name starts with `file_prefix`.
pub(super) async fn verify_files_are_not_logged(
    catalog: &Catalog,
    session: &UploadSession,
    file_prefix: &str,
) -> Result<()> {
    let Some(table) = find_session_table(catalog, session).await? else {
        return Ok(());
    };
    let snapshot = &table.snapshot;
    // A commit's files and its `txn` are in one entry, so the usual case needs no scan of the files.
    let txn_version = snapshot.get_txn_version(&format_session_txn_id(session.id));
    let base_version = session.record.base_version.unwrap_or(0);
    if txn_version.is_none() && !may_have_expired(snapshot, base_version) {
        return Ok(());
    }
    let mut file_names = snapshot.logged_paths().map(get_file_name);
    if file_names.any(|name| name.starts_with(file_prefix)) {
        bail!(
            Closed,
            "session {} was already committed, although its records predate that commit; check the \
             table's history before uploading these rows again",
            session.id
        );
    }
    Ok(())
}

/// Returns the version that committed session `id`, if `table` has its `txn` or one of its files.
/// If the log no longer has the entry, it returns the current version.
pub(super) async fn find_logged_version(table: &Table, id: SessionId) -> Result<Option<u64>> {
    let snapshot = &table.snapshot;
    if let Some(txn_version) = snapshot.get_txn_version(&format_session_txn_id(id)) {
        return Ok(txn_version.try_into().ok());
    }
    if collect_logged_file_names(snapshot, id).is_empty() {
        return Ok(None);
    }
    let version = find_committed_version(table, id, true).await?;
    Ok(Some(version.unwrap_or(snapshot.version())))
}

/// Returns the commit of session `id` that `table` has. The log records no block count, so it is 0,
/// and the size counts only live files.
pub(super) async fn find_logged_commit(
    table: &Table,
    id: SessionId,
) -> Result<Option<CommitSummary>> {
    let Some(version) = find_logged_version(table, id).await? else {
        return Ok(None);
    };
    let writer_id = id.to_string();
    let summaries = ignore_damage(read_version_summaries(&table.log, version).await)?;
    let mut summaries = summaries.into_iter().flatten();
    let summary = summaries.find(|summary| summary.writer_id == writer_id);
    let files = table.snapshot.files().values();
    let live_files = files.filter(|file| get_file_name(&file.path).starts_with(&writer_id));
    let size_bytes = live_files.clone().map(|file| file.size).sum();
    let row_count = match summary {
        Some(summary) => summary.added_row_count,
        None => live_files.filter_map(|file| file.parse_row_count()).sum(),
    };
    Ok(Some(CommitSummary {
        version,
        row_count,
        block_count: 0,
        size_bytes,
        is_duplicate: false,
        merge_counts: None,
    }))
}
