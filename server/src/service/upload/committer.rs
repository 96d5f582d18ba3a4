//! Commits a session: validates the request, stores the decision, and reports the outcome.
//!
//! A request that fails validation stores nothing, so the session stays open for a retry.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tunnel_runtime::MemoryPool;
use tunnel_table::{Catalog, check_not_detached, run_concurrently};
use tunnel_types::{Error, Result, bail, error, format_partition};

use super::attempt_comparator::AttemptComparator;
use super::channel_commit::ChannelCommit;
use super::finalizer::{Requester, SessionFinalizer};
use super::load_commit::{LoadCommit, LoadPlanner};
use super::read_state::load_read_state;
use super::records::{CommitSummary, Decision, SelectedAttempts};
use super::repository::SessionRepository;
use super::selection::{
    BlockProblem, BlockProblems, CommitRequest, SelectedAttempt, check_row_count,
    collect_requested_blocks, format_id_ranges, resolve_all_blocks, select_attempt,
};
use super::session::{AttemptRule, BlockInfo, UploadSession};
use super::staged_files::check_partition_count;
use super::upsert::check_same_update_columns;
use crate::auth::Caller;

/// How long the request that decided an overwrite may apply it after concurrent commits. Beyond
/// this, its caller may have stopped waiting and written newer rows.
const REBASE_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn build_partition_not_found_error(partition: impl Display) -> Error {
    error!(
        NotFound,
        "there is no partition {partition}; add it with ALTER TABLE, or set `auto_create_partition=true`"
    )
}

/// Commits sessions. A repeated commit returns the result of the first.
pub(crate) struct Committer {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) repository: Arc<SessionRepository>,
    pub(crate) finalizer: Arc<SessionFinalizer>,
    pub(crate) comparator: AttemptComparator,
    /// Bounds the memory for merging lists of loaded files.
    pub(crate) memory_pool: Arc<MemoryPool>,
    pub(crate) max_partition_count: usize,
}

impl Committer {
    pub(super) async fn commit_session(
        &self,
        caller: &Caller,
        session: &UploadSession,
        request: &CommitRequest,
        rule: AttemptRule,
    ) -> Result<CommitSummary> {
        request.validate()?;
        let (decision, rebase_deadline) =
            self.decide_commit(caller, session, request, rule).await?;
        let outcome = self
            .finalizer
            .finalize_session(Requester::Committer { rebase_deadline }, session, &decision)
            .await?;
        let summary = outcome.into_commit_result(session.id)?;
        let Some(attempts) = decision.selected_attempts() else {
            bail!(
                Closed,
                "session {} was already committed as version {}, but its records predate that commit, so this request cannot be compared with it; check the table's history",
                session.id,
                summary.version
            );
        };
        // The stored decision may come from another request, which selected other rows.
        self.check_receipts(session, attempts, &request.receipts)
            .await?;
        check_request_matches_decision(request, attempts, &summary)?;
        check_channel_matches_decision(request, &decision)?;
        check_load_matches_decision(request, &decision)?;
        Ok(summary)
    }

    /// Returns the session's decision, after storing one for `request` if there is none. If it is
    /// this request's own, also returns the deadline for rebasing it.
    async fn decide_commit(
        &self,
        caller: &Caller,
        session: &UploadSession,
        request: &CommitRequest,
        rule: AttemptRule,
    ) -> Result<(Decision, Option<Instant>)> {
        if let Some(decision) = self.repository.resolve_decision(session).await? {
            return Ok((decision, None));
        }
        match self.build_decision(caller, session, request, rule).await {
            Ok(decision) => {
                let rebase_deadline = Instant::now() + REBASE_TIMEOUT;
                let stored_decision = self
                    .repository
                    .create_decision(session.id, decision.clone())
                    .await?;
                let is_own = stored_decision == decision;
                Ok((stored_decision, is_own.then_some(rebase_deadline)))
            }
            // A concurrent commit may have deleted the files that this one inspected.
            Err(error) => {
                let decision = self.repository.resolve_decision(session).await?;
                Ok((decision.ok_or(error)?, None))
            }
        }
    }

    /// Validates `request`, and returns the decision to commit it.
    async fn build_decision(
        &self,
        caller: &Caller,
        session: &UploadSession,
        request: &CommitRequest,
        rule: AttemptRule,
    ) -> Result<Decision> {
        let record = &session.record;
        check_not_detached(&self.catalog, &record.target.table, &record.location).await?;
        let mut listing = self.repository.list_session(session).await?;
        let implied_block_ids = if rule == AttemptRule::LastSealed {
            if listing.has_unsealed_block() {
                caller.require_session_owner(&record.user, &record.target.table)?;
            }
            listing.retain_last_sealed_attempts();
            listing.blocks.keys().copied().collect()
        } else if request.includes_all_blocks {
            let shards = self
                .repository
                .read_shards(session.id, &listing.shard_indexes)
                .await?;
            resolve_all_blocks(request, &listing, &shards)?
        } else {
            Vec::new()
        };
        let requested_blocks = collect_requested_blocks(request, implied_block_ids)?;

        let mut selected = Vec::new();
        let mut problems = BlockProblems::default();
        for (&block_id, &receipt) in &requested_blocks {
            let block_attempts = listing.get_block_attempts(block_id);
            match select_attempt(block_attempts, receipt) {
                Err(problem) => problems.insert(problem, block_id),
                Ok(attempt) => {
                    let conflict = self
                        .comparator
                        .find_conflicting_attempt(
                            session,
                            block_attempts,
                            attempt.number,
                            attempt.manifest,
                        )
                        .await?;
                    match conflict {
                        Some(_) => problems.insert(BlockProblem::ConflictingAttempts, block_id),
                        None => selected.push(attempt),
                    }
                }
            }
        }
        for &block_id in listing.blocks.keys() {
            if !request.discard_unlisted && !requested_blocks.contains_key(&block_id) {
                problems.insert(BlockProblem::Unlisted, block_id);
            }
        }
        problems.check_empty()?;

        check_row_count(
            request,
            &session.record.target,
            session.record.mode,
            &selected,
        )?;
        check_same_update_columns(selected.iter().map(|attempt| attempt.manifest))?;
        self.check_partitions(session, &selected).await?;
        let files: Vec<_> = selected
            .iter()
            .flat_map(|attempt| &attempt.manifest.files)
            .collect();
        let ((), read_state) = tokio::try_join!(
            self.check_staged_files(session, &selected),
            load_read_state(
                &self.catalog,
                &session.record,
                &files,
                request.if_version.as_ref()
            )
        )?;
        Ok(Decision::Commit {
            user: caller.name.clone(),
            attempts: selected
                .iter()
                .map(|attempt| (attempt.block_id, attempt.number))
                .collect(),
            read_state,
            if_version: request.if_version_number(),
            channel: self.load_channel_commit(session, request).await?,
            load: self.plan_load_commit(session, request).await?,
        })
    }

    async fn load_channel_commit(
        &self,
        session: &UploadSession,
        request: &CommitRequest,
    ) -> Result<Option<ChannelCommit>> {
        let Some(channel_offset) = &request.channel_offset else {
            return Ok(None);
        };
        let record = &session.record;
        if record.label.is_some() {
            bail!(
                Invalid,
                "`channel` cannot be combined with a session's `label`, since each detects a repeated upload; use one"
            );
        }
        let location = record.new_table_id.is_none().then_some(&record.location);
        let commit = ChannelCommit::load(&self.catalog, location, channel_offset).await?;
        Ok(Some(commit))
    }

    async fn plan_load_commit(
        &self,
        session: &UploadSession,
        request: &CommitRequest,
    ) -> Result<Option<Box<LoadCommit>>> {
        let Some(update) = &request.load_update else {
            return Ok(None);
        };
        let record = &session.record;
        if record.mode.is_overwrite() {
            bail!(
                Invalid,
                "a load record cannot be combined with `overwrite`, which would remove the rows that it has recorded; append or upsert instead"
            );
        }
        // A duplicate would succeed without its record, and the next run would load the rows again.
        if record.label.is_some() || request.channel_offset.is_some() {
            bail!(
                Invalid,
                "a load record cannot be combined with `label` or `channel`, since each detects a repeated upload; use one"
            );
        }
        let planner = LoadPlanner {
            catalog: &self.catalog,
            memory_pool: &self.memory_pool,
            session_id: session.id,
            table_name: &record.target.table,
            location: &record.location,
            creates_table: record.new_table_id.is_some(),
        };
        let read_page = |checksum| self.repository.read_page(session.id, checksum);
        // Boxed to keep the future of the common case small.
        let commit = Box::pin(planner.plan_commit(update, read_page)).await?;
        Ok(Some(commit.into()))
    }

    /// Checks the number of partitions, and that they exist if the session requires it.
    async fn check_partitions(
        &self,
        session: &UploadSession,
        selected: &[SelectedAttempt<'_>],
    ) -> Result<()> {
        let record = &session.record;
        let partitions = selected
            .iter()
            .flat_map(|attempt| &attempt.manifest.files)
            .map(|file| file.parse_partition(&record.schema, &record.physical_schema))
            .collect::<Result<BTreeSet<_>>>()?;
        check_partition_count(partitions.len(), self.max_partition_count)?;

        if record.existing_partitions_only
            && record.new_table_id.is_none()
            && !record.schema.partition_columns.is_empty()
        {
            let table = self.catalog.resolve_location(&record.location).await?;
            let existing_partitions = table.snapshot.list_partitions()?;
            if let Some(new_partition) = partitions.difference(&existing_partitions).next() {
                let name = format_partition(&record.schema, new_partition);
                return Err(build_partition_not_found_error(format_args!(
                    "{}/{name}",
                    record.target.table
                )));
            }
        }
        Ok(())
    }

    /// Checks each file's size, since another engine's vacuum treats staged files as abandoned.
    async fn check_staged_files(
        &self,
        session: &UploadSession,
        selected: &[SelectedAttempt<'_>],
    ) -> Result<()> {
        let log = &*self.catalog.get_log(&session.record.location)?;
        let mut checks = Vec::new();
        for attempt in selected {
            for file in attempt.manifest.list_all_files() {
                checks.push(async move {
                    let is_intact = log.has_intact_file(file).await?;
                    Ok((!is_intact).then_some(attempt.block_id))
                });
            }
        }
        let mut problems = BlockProblems::default();
        for block_id in run_concurrently(checks).await?.into_iter().flatten() {
            problems.insert(BlockProblem::MissingFile, block_id);
        }
        problems.check_empty()
    }

    /// Fails if a receipt describes rows that differ from the attempt that the session committed.
    async fn check_receipts(
        &self,
        session: &UploadSession,
        committed_attempts: &SelectedAttempts,
        receipts: &[BlockInfo],
    ) -> Result<()> {
        let id = session.id;
        for receipt in receipts {
            let block_id = receipt.block_id;
            if let Some(&number) = committed_attempts.get(&block_id)
                && number != receipt.attempt_number
            {
                let manifest = match &session.archived {
                    Some(end) => end.manifests.get(&block_id).cloned(),
                    None => self.repository.read_manifest(id, block_id, number).await?,
                };
                if manifest.is_none_or(|manifest| !receipt.matches_manifest(&manifest)) {
                    bail!(
                        Closed,
                        "session {id} was already committed with rows in block {block_id} that differ from this receipt; create a new session for these rows"
                    );
                }
            }
        }
        Ok(())
    }
}

/// Fails if `request` moves a channel, and `decision` does not move it to the same offset.
fn check_channel_matches_decision(request: &CommitRequest, decision: &Decision) -> Result<()> {
    if let Some(requested) = &request.channel_offset
        && let Decision::Commit { channel, .. } = decision
        && !channel
            .as_ref()
            .is_some_and(|channel| channel.matches_request(requested))
    {
        bail!(
            Closed,
            "session {} was already committed, but not with this `channel` and `offset`",
            request.session_id
        );
    }
    Ok(())
}

/// Fails if `request` changes a load record, and `decision` does not make the same change.
fn check_load_matches_decision(request: &CommitRequest, decision: &Decision) -> Result<()> {
    let load = decision.get_load_commit();
    if let Some(update) = &request.load_update
        && !load.is_some_and(|load| load.matches_request(update))
    {
        bail!(
            Closed,
            "session {} was already committed, but not with this change of the load record {}",
            request.session_id,
            update.name
        );
    }
    Ok(())
}

/// Fails if `request` names other blocks, or expects another row count or version, than were
/// committed.
fn check_request_matches_decision(
    request: &CommitRequest,
    committed_attempts: &SelectedAttempts,
    summary: &CommitSummary,
) -> Result<()> {
    let receipt_block_ids = request.receipts.iter().map(|receipt| &receipt.block_id);
    let requested_block_ids: BTreeSet<_> = receipt_block_ids.chain(&request.block_ids).collect();
    let blocks_match = request.includes_all_blocks
        || requested_block_ids
            .into_iter()
            .eq(committed_attempts.keys());
    let row_count_matches = request
        .expected_row_count
        .is_none_or(|expected| expected == summary.row_count);
    if !blocks_match || !row_count_matches {
        bail!(
            Closed,
            "session {} was already committed with {} and {} rows, which does not match this commit request",
            request.session_id,
            format_id_ranges("block", committed_attempts.keys().map(|id| id.0)),
            summary.row_count
        );
    }
    if let Some(expected_version) = request.if_version_number()
        && !summary.is_duplicate
        && summary.version.checked_sub(1) != Some(expected_version)
    {
        bail!(
            Closed,
            "session {} was already committed as version {}, which does not follow version {expected_version} of `if_version`",
            request.session_id,
            summary.version
        );
    }
    Ok(())
}
