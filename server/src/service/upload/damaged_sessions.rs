//! Finds the sessions that have a damaged record, and discards one on request.
//!
//! Such a session is never published or expired, and a vacuum keeps its files. Once it is discarded,
//! a vacuum deletes those that the table's log does not have.

use std::collections::BTreeMap;

use tunnel_table::{
    Catalog, CommitLock, Operation, Table, Transaction, collect_concurrently, read_history,
};
use tunnel_types::{Error, ErrorKind, Result, SessionId, TableName};

use super::records::{Decision, Outcome};
use super::repository::SessionRepository;
use super::session::UploadSession;
use super::session_txns::{RejectionReason, add_rejection, format_session_txn_id};
use super::staged_commit::select_manifests;

/// A session that has a damaged record.
pub(crate) struct DamagedSession {
    pub(crate) id: SessionId,
    /// `None` if the damaged record is the one that names the table.
    pub(crate) table: Option<TableName>,
    /// It names the record, and says what to do.
    pub(crate) error: Error,
}

/// Returns the damaged sessions among those of `table` or of an unknown table. Without `table`,
/// returns those of all tables, including archived ones. It writes nothing.
pub(crate) async fn find_damaged_sessions(
    repository: &SessionRepository,
    table: Option<&TableName>,
) -> Result<Vec<DamagedSession>> {
    let mut audits = Vec::new();
    for id in repository.list_all_sessions().await?.into_keys() {
        audits.push(audit_session(repository, id, table));
    }
    let mut sessions = collect_concurrently(audits).await?;
    if table.is_none() {
        let damaged_objects = repository.archive().find_damaged_objects().await?;
        sessions.extend(
            damaged_objects
                .into_iter()
                .map(|(id, error)| DamagedSession {
                    id,
                    table: None,
                    error,
                }),
        );
    }
    Ok(sessions)
}

/// Reads every record of a session that is not archived, unless its table differs from `table`.
pub(super) async fn audit_session(
    repository: &SessionRepository,
    id: SessionId,
    table: Option<&TableName>,
) -> Result<Option<DamagedSession>> {
    let mut session_table = None;
    let result = match repository.find_session(id).await {
        Ok(Some(session)) if table.is_none_or(|name| *name == session.record.target.table) => {
            session_table = Some(session.record.target.table);
            verify_records(repository, id).await
        }
        result => result.map(drop),
    };
    match result {
        Err(error) if error.kind() == ErrorKind::Damaged => {
            // A record also seems to be missing while the session is being archived.
            let has_records = repository.has_session_record(id).await?;
            Ok(has_records.then_some(DamagedSession {
                id,
                table: session_table,
                error,
            }))
        }
        result => result.map(|()| None),
    }
}

async fn verify_records(repository: &SessionRepository, id: SessionId) -> Result<()> {
    let (decision, outcome) =
        tokio::try_join!(repository.read_decision(id), repository.read_outcome(id))?;
    let listing = repository.list_records(id, "").await?;
    if outcome.is_none()
        && let Some(attempts) = decision.as_ref().and_then(Decision::selected_attempts)
    {
        select_manifests(id, attempts, &listing)?;
    }
    for &shard_index in &listing.shard_indexes {
        repository.read_shard(id, shard_index).await?;
    }
    Ok(())
}

/// Ends a damaged session, and deletes its records but no data file. `session` is `None` if its
/// parameters are unreadable. Returns the version that had committed it, if one had.
pub(super) async fn discard_session(
    catalog: &Catalog,
    repository: &SessionRepository,
    id: SessionId,
    session: Option<&UploadSession>,
    user: &str,
) -> Result<Option<u64>> {
    let committed_version = end_session(catalog, repository, id, session, user).await?;
    let summary = repository.summarize_session(id).await?;
    repository
        .delete_sessions(&[id].into(), &BTreeMap::from([(id, summary)]))
        .await?;
    repository.archive().remove_damaged_lines(id).await?;
    Ok(committed_version)
}

/// Keeps the session from being published. Returns the version that had committed it, if one had.
async fn end_session(
    catalog: &Catalog,
    repository: &SessionRepository,
    id: SessionId,
    session: Option<&UploadSession>,
    user: &str,
) -> Result<Option<u64>> {
    let decision = ignore_damage(repository.create_decision(id, Decision::Abort).await)?;
    let outcome = ignore_damage(repository.read_outcome(id).await)?;
    let has_records = repository.has_session_record(id).await?;
    match (decision, &outcome) {
        (_, Some(Some(Outcome::Committed(summary)))) => return Ok(Some(summary.version)),
        (_, Some(Some(Outcome::Aborted | Outcome::Expired | Outcome::Failed(_)))) => {
            return Ok(None);
        }
        (Some(Decision::Abort | Decision::Expire), _) if has_records => return Ok(None),
        (Some(_) | None, Some(None) | None) => {}
    }

    // Only the log shows the outcome now. If one was stored, the session's `txn` may have expired.
    let had_outcome = outcome.is_none() || !has_records;
    let names = match session {
        Some(session) if session.record.new_table_id.is_none() && !had_outcome => {
            return reject_session(catalog, repository, session, user).await;
        }
        Some(session) => vec![session.record.target.table.clone()],
        None => catalog.list_all_names().await?,
    };
    for name in names {
        if let Some(table) = ignore_damage(catalog.find_table(&name).await)?.flatten()
            && let Some(version) = find_committed_version(&table, id, had_outcome).await?
        {
            return Ok(Some(version));
        }
    }
    Ok(None)
}

/// Rejects a pending commit in its table's log, since a replica that read the records before they
/// were damaged may still be publishing it. Returns the version that committed it, if that one won.
async fn reject_session(
    catalog: &Catalog,
    repository: &SessionRepository,
    session: &UploadSession,
    user: &str,
) -> Result<Option<u64>> {
    let mut lock = CommitLock::new(catalog, &session.record.location)?;
    loop {
        let table = lock.load_table().await?;
        let txn_id = format_session_txn_id(session.id);
        if let Some(txn_version) = table.snapshot.get_txn_version(&txn_id) {
            return Ok(txn_version.try_into().ok());
        }
        if let Some(outcome) = repository.read_current_outcome(session.id).await? {
            return Ok(outcome.as_published().map(|summary| summary.version));
        }
        if table.snapshot.fence().is_some() {
            return Ok(None);
        }
        let operation = Operation::RejectWrite {
            writer_id: session.id.to_string(),
        };
        let mut transaction = Transaction::begin(&mut lock, table, operation, user);
        add_rejection(&mut transaction, session.id, RejectionReason::Discarded);
        // Whatever the result, the next snapshot determines the outcome.
        let _ = transaction.commit().await?;
    }
}

/// Returns the version that committed session `id`. The history also shows one whose `txn` expired.
pub(super) async fn find_committed_version(
    table: &Table,
    id: SessionId,
    searches_history: bool,
) -> Result<Option<u64>> {
    if let Some(txn_version) = table.snapshot.get_txn_version(&format_session_txn_id(id)) {
        return Ok(txn_version.try_into().ok());
    }
    if !searches_history {
        return Ok(None);
    }
    let writer_id = id.to_string();
    let history = ignore_damage(read_history(&table.log).await)?.unwrap_or_default();
    let entry = history.iter().find(|entry| entry.writer_id == writer_id);
    Ok(entry.map(|entry| entry.version))
}

/// Converts a `Damaged` error to `None`.
pub(super) fn ignore_damage<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Damaged => Ok(None),
        result => result.map(Some),
    }
}
