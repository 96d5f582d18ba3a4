//! Confirms that a newly created log entry is part of the history that a cold reader loads.
//!
//! Create-if-absent does not prove it: log cleanup frees the names of entries that a checkpoint
//! covers, and a restored backup or an unmounted directory lacks the entries before the new one.

use tunnel_types::{Result, bail};

use crate::delta::anchor::Anchor;
use crate::delta::entry::format_entry_key;
use crate::delta::log::Log;
use crate::delta::snapshot::Snapshot;
use crate::delta::txn_expiry::TXN_RETENTION_VERSIONS;

/// What a later snapshot can show of an entry that the members of a group commit share.
pub(crate) struct SharedEntryEvidence {
    /// The ids of `txn`s that have the entry's version, and that no later entry changes. Another
    /// replica may have written any of them in its own entry of that version.
    pub(crate) idempotent_app_ids: Vec<String>,
    /// Whether each operation has such a `txn`.
    pub(crate) covers_all_operations: bool,
    /// The key of a file that no other entry adds.
    pub(crate) unique_file_key: Option<String>,
}

impl SharedEntryEvidence {
    /// Returns whether every operation was committed in `version`, if `latest` determines that.
    fn is_committed(&self, latest: &Snapshot, version: u64) -> Option<bool> {
        if let Some(key) = &self.unique_file_key
            && (latest.files().contains_key(key) || latest.tombstones().contains_key(key))
        {
            return Some(true);
        }
        let mut is_proven = self.covers_all_operations;
        for app_id in &self.idempotent_app_ids {
            match latest.get_txn_version(app_id) {
                Some(txn_version) if txn_version == version as i64 => {}
                None if latest.version() >= version + TXN_RETENTION_VERSIONS => is_proven = false,
                Some(_) | None => return Some(false),
            }
        }
        is_proven.then_some(true)
    }
}

/// An entry that create-if-absent has accepted.
pub(crate) struct CreatedEntry<'a> {
    pub(crate) log: &'a Log,
    pub(crate) version: u64,
    /// The anchor of the snapshot that the entry follows. `None` for the first entry.
    pub(crate) base_anchor: Option<&'a Anchor>,
    /// The application id and version of a `txn` that only this change writes.
    pub(crate) idempotent_txn: Option<&'a (String, i64)>,
    /// Set instead of `idempotent_txn` for a group commit.
    pub(crate) shared_evidence: Option<&'a SharedEntryEvidence>,
    pub(crate) is_fence: bool,
}

impl CreatedEntry<'_> {
    /// Returns true if the entry is committed, and false if another entry had its version before a
    /// cleanup. After an error, either may be the case. It also returns false if the idempotent
    /// `txn` may have expired, which requires that its writer has recorded the result.
    pub(crate) async fn confirm(&self) -> Result<bool> {
        let (is_base_intact, pointer_version) = tokio::try_join!(
            self.log.files().is_anchor_intact(self.base_anchor),
            self.log.files().read_last_checkpoint_version()
        )?;
        if is_base_intact && pointer_version.is_none_or(|version| version < self.version) {
            return Ok(true);
        }

        self.log.cache().clear();
        let listing = self.log.list_versions(0).await?;
        let checkpoint_version = listing.get_last_checkpoint_version();
        if checkpoint_version.is_none_or(|version| version < self.version) {
            // A cleanup may delete the previous entry once its version has a checkpoint.
            if is_base_intact || checkpoint_version.map(|version| version + 1) == Some(self.version)
            {
                return Ok(true);
            }
            bail!(
                OutcomeUnknown,
                "the log at {} lost or replaced the entry before version {} during the commit, as when a backup is restored or a directory is unmounted; if that left a gap, delete {}",
                self.log.url(),
                self.version,
                self.log.resolve_url(&format_entry_key(self.version))
            );
        }

        let is_committed = match self.idempotent_txn {
            Some((app_id, txn_version)) => {
                let latest = self.log.load_latest_snapshot().await?;
                let latest_txn_version = latest.get_txn_version(app_id);
                // The entry must stay if its `txn` may have expired.
                if latest_txn_version.is_none()
                    && latest.version() >= self.version + TXN_RETENTION_VERSIONS
                {
                    return Ok(false);
                }
                latest_txn_version == Some(*txn_version)
            }
            None if let Some(is_committed) = self.evaluate_shared_evidence().await? => is_committed,
            // No engine writes a checkpoint at or after a committed fence, unless an undrop follows it.
            None if self.is_fence && !self.is_undropped_later().await? => false,
            // No cleanup has reached this version, so the checkpoint is that of a later commit.
            None if is_base_intact && listing.has_complete_history_before(self.version) => true,
            // Each member can look for its own `txn` when it retries.
            None if self.shared_evidence.is_some() => bail!(
                Unavailable,
                "the log at {} was cleaned up during the commit of version {}, which may have taken effect",
                self.log.url(),
                self.version
            ),
            None => bail!(
                OutcomeUnknown,
                "the log at {} was cleaned up during the commit of version {}",
                self.log.url(),
                self.version
            ),
        };
        if !is_committed {
            // Readers start from the checkpoint, so an orphaned entry only shows in the history.
            let key = self.log.resolve_key(&format_entry_key(self.version));
            if let Err(error) = self.log.store().delete(vec![key]).await {
                tracing::warn!(table = self.log.url(), %error, "could not delete a superseded log entry");
            }
        }
        Ok(is_committed)
    }

    async fn evaluate_shared_evidence(&self) -> Result<Option<bool>> {
        let Some(evidence) = self.shared_evidence else {
            return Ok(None);
        };
        let latest = self.log.load_latest_snapshot().await?;
        Ok(evidence.is_committed(&latest, self.version))
    }

    async fn is_undropped_later(&self) -> Result<bool> {
        let latest = self.log.load_latest_snapshot().await?;
        Ok(latest.get_undrop_version() > Some(self.version))
    }
}
