//! Reads and writes upload sessions' records in the home store.
//!
//! Every record except `renewed` is written once, with create-if-absent.
//!
//! The records of an ended session are deleted once the archive has it, which frees their keys. The
//! session record goes first. So a request may rely on a record that it created, or on the absence
//! of one, only if it finds the session record afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tunnel_store::{ReserveShare, Store};
use tunnel_table::load_records::FilePage;
use tunnel_table::records::{
    create_or_read_record, create_record, create_record_with_reserve, read_record,
};
use tunnel_table::{Environment, MAX_CONCURRENT_REQUESTS, collect_concurrently, run_concurrently};
use tunnel_types::limits::MAX_BLOCKS;
use tunnel_types::{BlockId, Error, ErrorKind, Result, SessionId, bail, error};

use super::archive::SessionArchive;
use super::keys::{
    CLAIM_EXTENSION, DECISION_FILE, MANIFEST_EXTENSION, OUTCOME_FILE, RENEWAL_FILE, SESSION_FILE,
    UPLOADS_PREFIX, format_attempt_key, format_block_prefix, format_key, format_page_key,
    format_shard_key,
};
use super::records::{AttemptManifest, Decision, Outcome, SessionRecord, ShardRecord};
use super::session::{Attempt, SessionListing, SessionSummary, UploadSession};

pub(super) const FIRST_ATTEMPT_NUMBER: u32 = 1;

/// Stores the records of upload sessions, and owns their expiry rule. It checks no permissions.
pub(crate) struct SessionRepository {
    pub(crate) home_store: Arc<dyn Store>,
    pub(crate) environment: Arc<dyn Environment>,
    pub(crate) session_timeout_millis: i64,
}

impl SessionRepository {
    pub(super) async fn create_session(&self, record: SessionRecord) -> Result<UploadSession> {
        let id = self.environment.generate_session_id();
        create_record(&*self.home_store, &format_key(id, SESSION_FILE), &record).await?;
        Ok(UploadSession {
            id,
            record,
            archived: None,
        })
    }

    pub(super) fn archive(&self) -> SessionArchive<'_> {
        SessionArchive {
            store: &*self.home_store,
        }
    }

    /// Returns the session unless it is archived.
    pub(super) async fn find_session(&self, id: SessionId) -> Result<Option<UploadSession>> {
        let record = self.read_record(id, &format_key(id, SESSION_FILE)).await?;
        Ok(record.map(|record| UploadSession {
            id,
            record,
            archived: None,
        }))
    }

    pub(super) async fn load_session(&self, id: SessionId) -> Result<UploadSession> {
        if let Some(session) = self.find_session(id).await? {
            return Ok(session);
        }
        self.archive().find_session(id).await?.ok_or_else(|| {
            error!(
                NotFound,
                "there is no upload session {id}; check the id and the server, or create a new session. A small upload has no session, and only its table's history lists its id"
            )
        })
    }

    pub(super) async fn has_session_record(&self, id: SessionId) -> Result<bool> {
        let key = format_key(id, SESSION_FILE);
        Ok(self.home_store.get_size(&key).await?.is_some())
    }

    /// Fails with `Unavailable` if the records of `session` may have been deleted since it was loaded.
    pub(super) async fn verify_not_archived_since_load(
        &self,
        session: &UploadSession,
    ) -> Result<()> {
        if session.archived.is_none() && !self.has_session_record(session.id).await? {
            return Err(build_archived_error(session.id));
        }
        Ok(())
    }

    async fn read_record<T: DeserializeOwned>(
        &self,
        id: SessionId,
        key: &str,
    ) -> Result<Option<T>> {
        let result = read_record(&*self.home_store, key).await;
        result.map_err(|error| add_damage_hint(id, error))
    }

    async fn create_or_read_record<T: Serialize + DeserializeOwned + Sync>(
        &self,
        id: SessionId,
        key: &str,
        record: T,
    ) -> Result<T> {
        let result = create_or_read_record(&*self.home_store, key, record).await;
        result.map_err(|error| add_damage_hint(id, error))
    }

    /// Like [`Self::create_or_read_record`], but it works on a full disk. Only a record that lets
    /// staged files be deleted may use it.
    async fn create_or_read_with_reserve<T: Serialize + DeserializeOwned + Sync>(
        &self,
        id: SessionId,
        key: &str,
        record: T,
    ) -> Result<T> {
        if create_record_with_reserve(&*self.home_store, key, &record, ReserveShare::Half).await? {
            return Ok(record);
        }
        let stored_record = self.read_record(id, key).await?;
        stored_record.ok_or_else(|| build_archived_error(id))
    }

    /// Postpones the session's expiry, by advancing its last write time.
    pub(super) async fn renew_session(&self, id: SessionId) -> Result<()> {
        let nonce = self.environment.generate_nonce();
        self.home_store
            .put(&format_key(id, RENEWAL_FILE), nonce.into())
            .await
    }

    /// Returns when a session expires if it gets no write after `last_write_at`.
    pub(super) fn compute_expiry_time(&self, last_write_at: i64) -> i64 {
        last_write_at + self.session_timeout_millis
    }

    pub(super) fn has_timed_out(&self, last_write_at: i64) -> bool {
        self.compute_expiry_time(last_write_at) < self.environment.now_millis()
    }

    pub(super) async fn read_decision(&self, id: SessionId) -> Result<Option<Decision>> {
        self.read_record(id, &format_key(id, DECISION_FILE)).await
    }

    /// Stores `decision` unless the session has one, and returns the stored decision.
    pub(super) async fn create_decision(
        &self,
        id: SessionId,
        decision: Decision,
    ) -> Result<Decision> {
        let key = format_key(id, DECISION_FILE);
        match decision {
            Decision::Commit { .. } => self.create_or_read_record(id, &key, decision).await,
            Decision::Abort | Decision::Expire => {
                self.create_or_read_with_reserve(id, &key, decision).await
            }
        }
    }

    /// Returns the session's decision. If there is none and the last write is older than the
    /// session timeout, stores [`Decision::Expire`] and returns the stored decision.
    pub(super) async fn resolve_decision(
        &self,
        session: &UploadSession,
    ) -> Result<Option<Decision>> {
        if let Some(end) = &session.archived {
            return Ok(Some(end.decision.clone()));
        }
        let decision = self.read_decision(session.id).await?;
        // The creation time is checked first, so that a recent session needs no listing.
        if decision.is_none()
            && self.has_timed_out(session.record.created_at)
            && self.has_timed_out(self.list_session(session).await?.last_write_at)
        {
            return self
                .create_decision(session.id, Decision::Expire)
                .await
                .map(Some);
        }
        Ok(decision)
    }

    pub(super) async fn read_outcome(&self, id: SessionId) -> Result<Option<Outcome>> {
        self.read_record(id, &format_key(id, OUTCOME_FILE)).await
    }

    /// Like [`Self::read_outcome`], but `None` proves that the session has never had an outcome.
    pub(super) async fn read_current_outcome(&self, id: SessionId) -> Result<Option<Outcome>> {
        let outcome = self.read_outcome(id).await?;
        if !self.has_session_record(id).await? {
            return Err(build_archived_error(id));
        }
        Ok(outcome)
    }

    /// Stores `outcome` unless the session has one, and returns the stored outcome.
    pub(super) async fn create_outcome(&self, id: SessionId, outcome: Outcome) -> Result<Outcome> {
        let key = format_key(id, OUTCOME_FILE);
        match outcome {
            Outcome::Committed(_) | Outcome::Failed(_) => {
                self.create_or_read_record(id, &key, outcome).await
            }
            Outcome::Aborted | Outcome::Expired => {
                self.create_or_read_with_reserve(id, &key, outcome).await
            }
        }
    }

    /// Reserves the block's next attempt number, and returns it.
    pub(super) async fn claim_attempt(&self, id: SessionId, block_id: BlockId) -> Result<u32> {
        // The nonce lets a retried store request tell its own claim from another writer's.
        let nonce = self.environment.generate_nonce();
        let mut attempt_number = FIRST_ATTEMPT_NUMBER;
        loop {
            let key = format_attempt_key(id, block_id, attempt_number, CLAIM_EXTENSION);
            if create_record(&*self.home_store, &key, &nonce).await? {
                return Ok(attempt_number);
            }
            let listing = self
                .list_records(id, &format_block_prefix(block_id))
                .await?;
            attempt_number = attempt_number.max(listing.max_attempt_number) + 1;
        }
    }

    /// Reserves the first attempt at the lowest block id that has none, and returns that id. The
    /// claimed ids must have no gaps, so that a search takes a logarithmic number of requests.
    pub(super) async fn claim_next_block(&self, id: SessionId) -> Result<BlockId> {
        let nonce = self.environment.generate_nonce();
        let format_claim_key =
            |index| format_attempt_key(id, BlockId(index), FIRST_ATTEMPT_NUMBER, CLAIM_EXTENSION);
        // Every id below it is claimed.
        let mut next_index = 0;
        let mut stride = 1;
        let mut is_stride_growing = true;
        while next_index < MAX_BLOCKS {
            let key = format_claim_key(next_index + stride - 1);
            let is_claimed = self.home_store.get_size(&key).await?.is_some();
            if is_claimed {
                next_index += stride;
            } else if stride == 1 && create_record(&*self.home_store, &key, &nonce).await? {
                return Ok(BlockId(next_index));
            }
            is_stride_growing &= is_claimed;
            stride = match is_stride_growing {
                true => 2 * stride,
                false => stride.div_ceil(2),
            };
        }
        bail!(
            Limit,
            "session {id} has the maximum of {MAX_BLOCKS} blocks; commit it, and create a new session"
        )
    }

    pub(super) async fn read_manifest(
        &self,
        id: SessionId,
        block_id: BlockId,
        attempt_number: u32,
    ) -> Result<Option<AttemptManifest>> {
        let key = format_attempt_key(id, block_id, attempt_number, MANIFEST_EXTENSION);
        self.read_record(id, &key).await
    }

    /// Stores `manifest` unless the attempt has one, and returns the stored manifest.
    pub(super) async fn create_manifest(
        &self,
        id: SessionId,
        block_id: BlockId,
        attempt_number: u32,
        manifest: AttemptManifest,
    ) -> Result<AttemptManifest> {
        let key = format_attempt_key(id, block_id, attempt_number, MANIFEST_EXTENSION);
        self.create_or_read_record(id, &key, manifest).await
    }

    pub(super) async fn read_shard(
        &self,
        id: SessionId,
        shard_index: u32,
    ) -> Result<Option<ShardRecord>> {
        self.read_record(id, &format_shard_key(id, shard_index))
            .await
    }

    /// Fails with `Limit` if the shards name more blocks than a session can have.
    pub(super) async fn read_shards(
        &self,
        id: SessionId,
        shard_indexes: &[u32],
    ) -> Result<Vec<ShardRecord>> {
        let mut shards = Vec::new();
        let mut block_count = 0;
        for indexes in shard_indexes.chunks(MAX_CONCURRENT_REQUESTS) {
            let reads = indexes.iter().map(|&index| self.read_shard(id, index));
            for shard in collect_concurrently(reads.collect()).await? {
                block_count += shard.block_ids.len();
                shards.push(shard);
            }
            if block_count > MAX_BLOCKS as usize {
                bail!(
                    Limit,
                    "the shards of session {id} name more than {MAX_BLOCKS} blocks; start a new session"
                );
            }
        }
        Ok(shards)
    }

    /// Stores `shard`. Returns false if its index already has a different record.
    pub(super) async fn create_shard(&self, id: SessionId, shard: &ShardRecord) -> Result<bool> {
        let key = format_shard_key(id, shard.shard_index);
        if create_record(&*self.home_store, &key, shard).await? {
            return Ok(true);
        }
        let stored = self.read_shard(id, shard.shard_index).await?;
        Ok(stored.is_some_and(|stored| {
            stored.block_ids == shard.block_ids && stored.has_same_input(shard)
        }))
    }

    /// Stores a page of loaded files. It can be repeated.
    pub(super) async fn create_page(&self, id: SessionId, page: &FilePage) -> Result<()> {
        let key = format_page_key(id, page.checksum());
        let json = page.json().clone();
        self.home_store.put_if_absent(&key, json).await.map(drop)
    }

    /// Fails with `Incomplete` if the page is missing or corrupt.
    pub(super) async fn read_page(&self, id: SessionId, checksum: u64) -> Result<FilePage> {
        let json = self.home_store.get(&format_page_key(id, checksum)).await?;
        let page = json.and_then(|json| FilePage::from_stored(json, checksum));
        page.ok_or_else(|| {
            error!(
                Incomplete,
                "session {id} has no intact page of loaded files with the id {checksum}; stage it and commit again, or upload in a new session"
            )
        })
    }

    /// Lists the session's records, and reads the manifests of all its blocks.
    pub(super) async fn list_session(&self, session: &UploadSession) -> Result<SessionListing> {
        if let Some(end) = &session.archived {
            return Ok(SessionListing::from_archive(end, ..));
        }
        let listing = self.list_records(session.id, "").await?;
        if !listing.has_session_record {
            return Err(build_archived_error(session.id));
        }
        Ok(listing)
    }

    /// Lists one block's records, and reads its manifests.
    pub(super) async fn list_block(
        &self,
        session: &UploadSession,
        block_id: BlockId,
    ) -> Result<SessionListing> {
        match &session.archived {
            Some(end) => Ok(SessionListing::from_archive(end, block_id..=block_id)),
            None => {
                self.list_records(session.id, &format_block_prefix(block_id))
                    .await
            }
        }
    }

    pub(super) async fn list_records(
        &self,
        id: SessionId,
        relative_prefix: &str,
    ) -> Result<SessionListing> {
        let prefix = format_key(id, relative_prefix);
        let mut listing = SessionListing::default();
        let mut is_sealed_by_attempt = BTreeMap::<(BlockId, u32), bool>::new();
        for object in self
            .home_store
            .list(prefix.trim_end_matches('/'), "")
            .await?
        {
            listing.last_write_at = listing.last_write_at.max(object.modified_millis);
            let relative_key = format!("{relative_prefix}{}", object.key);
            listing.has_session_record |= relative_key == SESSION_FILE;
            match relative_key.split(['/', '.']).collect::<Vec<_>>()[..] {
                [
                    "blocks",
                    block,
                    attempt,
                    extension @ (CLAIM_EXTENSION | MANIFEST_EXTENSION),
                ] => {
                    if let Ok(block_id) = block.parse().map(BlockId)
                        && let Ok(number) = attempt.parse()
                    {
                        let is_sealed = is_sealed_by_attempt.entry((block_id, number)).or_default();
                        *is_sealed |= extension == MANIFEST_EXTENSION;
                    }
                }
                ["shards", index, "json"] => {
                    listing.shard_indexes.extend(index.parse::<u32>().ok())
                }
                _ => {}
            }
        }

        let reads =
            is_sealed_by_attempt
                .into_iter()
                .map(|((block_id, number), is_sealed)| async move {
                    let manifest = if is_sealed {
                        self.read_manifest(id, block_id, number).await?
                    } else {
                        None
                    };
                    Ok(Attempt {
                        block_id,
                        number,
                        manifest,
                    })
                });
        let reads = reads.collect();
        for attempt in run_concurrently(reads).await? {
            listing.max_attempt_number = listing.max_attempt_number.max(attempt.number);
            if attempt
                .manifest
                .as_ref()
                .is_none_or(|manifest| !manifest.is_rejected)
            {
                listing
                    .blocks
                    .entry(attempt.block_id)
                    .or_default()
                    .push(attempt);
            }
        }
        Ok(listing)
    }

    /// Summarizes every session that is not archived from one listing.
    pub(super) async fn list_all_sessions(&self) -> Result<BTreeMap<SessionId, SessionSummary>> {
        let mut summaries = BTreeMap::<SessionId, SessionSummary>::new();
        for object in self.home_store.list(UPLOADS_PREFIX, "").await? {
            if let Some((id, relative_key)) = object.key.split_once('/')
                && let Ok(id) = id.parse()
            {
                summaries
                    .entry(id)
                    .or_default()
                    .add_record(relative_key, &object);
            }
        }
        Ok(summaries)
    }

    pub(super) async fn summarize_session(&self, id: SessionId) -> Result<SessionSummary> {
        let mut summary = SessionSummary::default();
        for object in self
            .home_store
            .list(&format!("{UPLOADS_PREFIX}/{id}"), "")
            .await?
        {
            summary.add_record(&object.key, &object);
        }
        Ok(summary)
    }

    /// Deletes the records that `summaries` lists for `ids`, which must have ended.
    pub(super) async fn delete_sessions(
        &self,
        ids: &BTreeSet<SessionId>,
        summaries: &BTreeMap<SessionId, SessionSummary>,
    ) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        // The session record is deleted first: without it, no replica can decide the session again.
        let session_keys = ids.iter().map(|&id| format_key(id, SESSION_FILE));
        self.home_store.delete(session_keys.collect()).await?;
        let mut keys = Vec::new();
        for (&id, summary) in ids.iter().filter_map(|id| summaries.get_key_value(id)) {
            let relative_keys = summary
                .relative_keys
                .iter()
                .filter(|key| *key != SESSION_FILE);
            keys.extend(relative_keys.map(|key| format_key(id, key)));
        }
        self.home_store.delete(keys).await
    }
}

/// Returns whether a session that was once in `home_store` has an outcome or is gone.
pub(super) async fn is_outcome_final(home_store: &dyn Store, id: SessionId) -> Result<bool> {
    let outcome_size = home_store.get_size(&format_key(id, OUTCOME_FILE)).await?;
    Ok(outcome_size.is_some()
        || home_store
            .get_size(&format_key(id, SESSION_FILE))
            .await?
            .is_none())
}

/// Returns the error for a request that the archiving of its session overtook. A retry succeeds.
fn build_archived_error(id: SessionId) -> Error {
    error!(
        Unavailable,
        "session {id} has ended, and was archived during the request; try again"
    )
}

/// Adds what to do to an error that reports a damaged record of session `id`.
pub(super) fn add_damage_hint(id: SessionId, error: Error) -> Error {
    if error.kind() != ErrorKind::Damaged {
        return error;
    }
    error!(
        Damaged,
        "{error}; restore the session's records from a backup, or discard them with `tunnel session abort {id}`"
    )
    .with_source(error)
}
