//! Detects acknowledged commits that a log no longer has, as when its newest entry was deleted.
//!
//! A log cannot show that it was truncated. Session outcomes can, for as long as they are retained.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tunnel_store::ObjectMeta;
use tunnel_table::load_records::is_segment_key;
use tunnel_table::{
    Catalog, Location, Snapshot, Table, collect_concurrently, get_file_name, read_version_summaries,
};
use tunnel_types::{Error, Result, SessionId, error};

use super::damaged_sessions::ignore_damage;
use super::records::CommitSummary;
use super::repository::SessionRepository;
use super::session_txns::format_session_txn_id;
use super::txn_expiry::may_have_expired;

/// Returns the session that staged a file named `SESSION-BLOCK-ATTEMPT-PART.parquet`, or a segment of
/// a load record, whose name has the same form.
pub(crate) fn parse_session_id(file_key: &str) -> Option<SessionId> {
    match get_file_name(file_key).split('-').collect::<Vec<_>>()[..] {
        [session, _block, _attempt, _part] => session.parse().ok(),
        _ => None,
    }
}

/// Returns whether a file is named `ORDER-INDEX-UUID-PART.parquet`, and so has the rows of streams or
/// small uploads as they arrived. No outcome records its commit.
pub(crate) fn is_round_file(file_key: &str) -> bool {
    match get_file_name(file_key).split('-').collect::<Vec<_>>()[..] {
        [order, _index, ref uuid @ .., _part] => {
            uuid.len() == 5 && order.parse::<SessionId>().is_ok()
        }
        _ => false,
    }
}

/// Compares session outcomes with a table's log.
pub(crate) struct MissingCommitDetector {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) repository: Arc<SessionRepository>,
}

impl MissingCommitDetector {
    /// Returns an error for each missing commit that has files in `listing`, the objects at
    /// `location`.
    pub(crate) async fn find_missing_commits(
        &self,
        location: &Location,
        listing: &[ObjectMeta],
    ) -> Result<Vec<Error>> {
        let snapshot = self.catalog.resolve_location(location).await?.snapshot;
        let mut candidate_ids: BTreeSet<_> = listing
            .iter()
            .filter(|object| !is_segment_key(&object.key))
            .filter_map(|object| parse_session_id(&object.key))
            .filter(|&id| !has_session_txn(&snapshot, id))
            .collect();
        for id in snapshot
            .files()
            .values()
            .filter_map(|file| parse_session_id(&file.path))
        {
            candidate_ids.remove(&id);
        }
        let commits = self.read_published_commits(candidate_ids).await?;
        if commits.is_empty() {
            return Ok(Vec::new());
        }

        // An outcome is written after its log entry, so a snapshot loaded now must have the entry.
        let table = self.catalog.resolve_location(location).await?;
        let mut checks = Vec::new();
        for (id, summary) in commits {
            let table = &table;
            checks.push(async move {
                let is_missing = is_commit_missing(table, id, summary.version).await?;
                Ok(is_missing.then_some((id, summary)))
            });
        }
        let missing_commits = collect_concurrently(checks).await?;
        let errors = missing_commits.into_iter().map(|(id, summary)| {
            error!(
                Damaged,
                "the log at {} has lost version {}, in which session {id} committed {} rows; restore that entry from a backup, \
                 or move that session's files ({id}-*.parquet) out of the table's directory and upload them",
                table.log.url(),
                summary.version,
                summary.row_count
            )
        });
        Ok(errors.collect())
    }

    /// Skips a session whose outcome is damaged: a vacuum keeps its files, and a check reports it.
    async fn read_published_commits(
        &self,
        mut ids: BTreeSet<SessionId>,
    ) -> Result<BTreeMap<SessionId, CommitSummary>> {
        let mut reads = Vec::new();
        for &id in &ids {
            reads.push(async move {
                let outcome = ignore_damage(self.repository.read_outcome(id).await)?;
                Ok(outcome.flatten().map(|outcome| (id, outcome)))
            });
        }
        let recent_outcomes = collect_concurrently(reads).await?;
        // The archive is read last, since a session is added to it before its records are deleted.
        for (id, outcome) in &recent_outcomes {
            if outcome.as_published().is_some() {
                ids.remove(id);
            }
        }
        let archived_outcomes = self.repository.archive().read_outcomes(&ids).await?;
        let outcomes = recent_outcomes.into_iter().chain(archived_outcomes);
        Ok(outcomes
            .filter_map(|(id, outcome)| Some((id, *outcome.as_published()?)))
            .collect())
    }
}

/// Returns whether the log of `table` lacks the commit of session `id`, which created `version`.
async fn is_commit_missing(table: &Table, id: SessionId, version: u64) -> Result<bool> {
    if has_session_txn(&table.snapshot, id) {
        return Ok(false);
    }
    if !may_have_expired(&table.snapshot, version) {
        return Ok(true);
    }
    // An entry that a log cleanup has deleted proves nothing.
    let summaries = ignore_damage(read_version_summaries(&table.log, version).await)?;
    let summaries = summaries.unwrap_or_default();
    let writer_id = id.to_string();
    let has_session = summaries
        .iter()
        .any(|summary| summary.writer_id == writer_id);
    Ok(!summaries.is_empty() && !has_session)
}

fn has_session_txn(snapshot: &Snapshot, id: SessionId) -> bool {
    snapshot
        .get_txn_version(&format_session_txn_id(id))
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn session_id_is_parsed_only_from_staged_file_names() {
        let id = SessionId(0xab);
        assert_eq!(
            parse_session_id(&format!("day=2025-01-31/{id}-000000-1-00000001.parquet")),
            Some(id)
        );
        assert_eq!(parse_session_id(&format!("{id}.parquet")), None);
        assert_eq!(parse_session_id("part-00000-c000-snappy.parquet"), None);
    }
}
