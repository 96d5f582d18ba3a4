//! Leases, which keep vacuum from deleting the files of a table version.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio_util::task::TaskTracker;
use tunnel_store::Store;
use tunnel_table::records::read_record;
use tunnel_table::retention::{build_version_vacuumed_error, is_snapshot_retained};
use tunnel_table::{Catalog, Fence, Location, Log, Snapshot, Table, run_concurrently};
use tunnel_types::{ErrorKind, Result, SessionId, TableName, Target};

use super::plan::DownloadPlan;
use super::request::PlanOptions;

const LEASES_PREFIX: &str = "_tunnel/downloads";

/// The only stored record of a download session. A renewal overwrites it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub(crate) target: Target,
    pub(crate) location: Location,
    pub(crate) version: u64,
    /// Milliseconds since the Unix epoch.
    pub(crate) renewed_at: i64,
    /// The caller that created the session. Empty in the leases of earlier releases.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) user: String,
    /// The fingerprint of the session's plan. `None` in those leases, and for a restore.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) fingerprint: Option<u64>,
    #[serde(default, skip_serializing_if = "PlanOptions::is_default")]
    pub(crate) options: PlanOptions,
}

impl Lease {
    /// Returns whether the record has a predicate or the values of a partition.
    pub(crate) fn has_row_values(&self) -> bool {
        self.options.predicate.is_some() || !self.target.partition.is_empty()
    }
}

/// The unexpired leases of a store.
#[derive(Default)]
pub(crate) struct LeaseScan {
    pub(crate) leases: Vec<(SessionId, Lease)>,
    /// The records that cannot be parsed. Each may pin any version of any table.
    pub(crate) damaged_urls: Vec<String>,
}

/// A newly acquired lease, and the snapshot that it protects.
pub(crate) struct PinnedVersion {
    pub(crate) id: SessionId,
    pub(crate) lease: Lease,
    pub(crate) snapshot: Arc<Snapshot>,
}

/// Acquires, renews and releases leases in the home store. It checks no permissions.
pub(crate) struct LeaseManager {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) session_timeout_millis: i64,
}

impl LeaseManager {
    /// Pins `version` of the target's table, or its latest version.
    ///
    /// The lease is written before the retention watermark is read, and vacuum does the reverse, so
    /// one of the two always sees the other.
    pub(crate) async fn acquire_lease(
        &self,
        target: Target,
        version: Option<u64>,
        user: &str,
    ) -> Result<PinnedVersion> {
        loop {
            let Table {
                log,
                snapshot: latest,
            } = self.catalog.load_table(&target.table).await?;
            let pinned_version = version.unwrap_or(latest.version());
            let id = self.catalog.environment().generate_session_id();
            let snapshot = log.load_snapshot(latest, pinned_version).await?;
            let lease = Lease {
                target: target.clone().resolve(snapshot.schema())?,
                location: log.location().clone(),
                version: pinned_version,
                renewed_at: self.now_millis(),
                user: user.into(),
                fingerprint: None,
                options: PlanOptions::default(),
            };
            self.write_lease(id, &lease).await?;
            if is_snapshot_retained(&log, &snapshot).await? {
                return Ok(PinnedVersion {
                    id,
                    lease,
                    snapshot,
                });
            }
            self.release_lease(id).await?;
            if version.is_some() && !has_moved(&log).await? {
                return Err(build_version_vacuumed_error(&target.table, pinned_version));
            }
        }
    }

    /// Pins `version` of the log at `location`, which `name` need not resolve to. The caller must then
    /// read the retention watermark.
    pub(crate) async fn pin_version(
        &self,
        name: &TableName,
        location: &Location,
        version: u64,
        user: &str,
    ) -> Result<SessionId> {
        let id = self.catalog.environment().generate_session_id();
        let lease = Lease {
            target: name.clone().into(),
            location: location.clone(),
            version,
            renewed_at: self.now_millis(),
            user: user.into(),
            fingerprint: None,
            options: PlanOptions::default(),
        };
        self.write_lease(id, &lease).await?;
        Ok(id)
    }

    /// Releases the lease under which a commit was tried, unless `result` shows that the commit may
    /// still take effect and need its files. An orphaned lease only delays a vacuum.
    pub(crate) async fn release_after_commit<T: Sync>(&self, id: SessionId, result: &Result<T>) {
        let may_still_commit = result.as_ref().is_err_and(|error| {
            error.is_retryable()
                || matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Storage)
        });
        if !may_still_commit {
            let _ = self.release_lease(id).await;
        }
    }

    pub(crate) async fn release_lease(&self, id: SessionId) -> Result<()> {
        self.home_store().delete(vec![format_lease_key(id)]).await
    }

    /// Returns the stored lease, even if it has expired.
    pub(super) async fn read_lease(&self, id: SessionId) -> Result<Option<Lease>> {
        read_record(self.home_store(), &format_lease_key(id)).await
    }

    pub(super) fn is_expired(&self, lease: &Lease) -> bool {
        lease.renewed_at + self.session_timeout_millis <= self.now_millis()
    }

    /// Returns a lease on the version of `plan`, which is not yet stored.
    pub(super) fn build_lease(&self, plan: &DownloadPlan, user: &str) -> Lease {
        Lease {
            target: plan.target().clone(),
            location: plan.log.location().clone(),
            version: plan.version,
            renewed_at: self.now_millis(),
            user: user.into(),
            fingerprint: Some(plan.fingerprint),
            options: plan.options.clone(),
        }
    }

    /// Stores `lease` under a new id. Returns `None` if the store is full or read-only.
    pub(super) async fn try_create_lease(&self, lease: &Lease) -> Result<Option<SessionId>> {
        let id = self.catalog.environment().generate_session_id();
        let is_written = tolerate_unwritable_store(self.write_lease(id, lease).await)?;
        Ok(is_written.then_some(id))
    }

    /// Rewrites `lease` with the current time if an eighth of the session timeout has passed. A full
    /// or read-only store does not fail the download.
    pub(super) async fn renew_lease_if_due(&self, id: SessionId, lease: &mut Lease) -> Result<()> {
        if self.now_millis() - lease.renewed_at > self.session_timeout_millis / 8 {
            lease.renewed_at = self.now_millis();
            tolerate_unwritable_store(self.write_lease(id, lease).await)?;
        }
        Ok(())
    }

    /// Deletes the expired leases if the store is writable, and returns the ids of the others.
    pub(crate) async fn sweep_leases(&self) -> Result<Vec<SessionId>> {
        // The margin covers a renewal in progress, and clock skew.
        let cutoff_millis = self.now_millis() - self.session_timeout_millis * 9 / 8;
        let mut active_ids = Vec::new();
        let mut expired_keys = Vec::new();
        for object in self.home_store().list(LEASES_PREFIX, "").await? {
            let Some(Ok(id)) = object.key.strip_suffix(".json").map(str::parse) else {
                continue;
            };
            if object.modified_millis > cutoff_millis {
                active_ids.push(id);
            } else {
                expired_keys.push(format_lease_key(id));
            }
        }
        tolerate_unwritable_store(self.home_store().delete(expired_keys).await)?;
        Ok(active_ids)
    }

    /// Deletes the expired leases, and reads the others.
    pub(crate) async fn scan_leases(&self) -> Result<LeaseScan> {
        self.read_leases(self.sweep_leases().await?).await
    }

    /// Reads the leases with `ids`, except those that have been released.
    pub(crate) async fn read_leases(&self, ids: Vec<SessionId>) -> Result<LeaseScan> {
        let read_lease = |&id: &SessionId| async move {
            match self.read_lease(id).await {
                Err(error) if error.kind() != ErrorKind::Damaged => Err(error),
                result => Ok((id, result)),
            }
        };
        let reads = ids.iter().map(read_lease).collect();
        let mut scan = LeaseScan::default();
        for (id, result) in run_concurrently(reads).await? {
            match result {
                Ok(lease) => scan.leases.extend(lease.map(|lease| (id, lease))),
                Err(_) => {
                    let url = self.home_store().get_url(&format_lease_key(id));
                    scan.damaged_urls.push(url);
                }
            }
        }
        Ok(scan)
    }

    async fn write_lease(&self, id: SessionId, lease: &Lease) -> Result<()> {
        let body = serde_json::json!(lease).to_string();
        self.home_store()
            .put(&format_lease_key(id), body.into())
            .await
    }

    fn home_store(&self) -> &dyn Store {
        &**self.catalog.stores().home()
    }

    fn now_millis(&self) -> i64 {
        self.catalog.environment().now_millis()
    }
}

/// The lease under which one range is read: its session's, or else one that ends with the stream.
pub(super) struct StreamLease {
    leases: Arc<LeaseManager>,
    /// `None` if the store is full or read-only, and after a release.
    stored_lease: Option<(SessionId, Lease)>,
    /// Set for a temporary lease, to release it if the stream is cancelled.
    background_tasks: Option<TaskTracker>,
}

impl StreamLease {
    pub(super) fn from_session(leases: Arc<LeaseManager>, id: SessionId, lease: Lease) -> Self {
        Self {
            leases,
            stored_lease: Some((id, lease)),
            background_tasks: None,
        }
    }

    /// Protects nothing, for a read that is repeated under a lease if it fails.
    pub(super) fn without_record(leases: Arc<LeaseManager>) -> Self {
        Self {
            leases,
            stored_lease: None,
            background_tasks: None,
        }
    }

    /// Stores a temporary lease if the store is writable. The watermark is not read: if a vacuum has
    /// already passed the version, the read fails at the first missing file.
    pub(super) async fn acquire(
        leases: Arc<LeaseManager>,
        lease: Lease,
        background_tasks: &TaskTracker,
    ) -> Result<Self> {
        let id = leases.try_create_lease(&lease).await?;
        Ok(Self {
            leases,
            stored_lease: id.map(|id| (id, lease)),
            background_tasks: Some(background_tasks.clone()),
        })
    }

    pub(super) async fn renew_if_due(&mut self) -> Result<()> {
        match &mut self.stored_lease {
            Some((id, lease)) => self.leases.renew_lease_if_due(*id, lease).await,
            None => Ok(()),
        }
    }

    /// Releases a temporary lease. One that cannot be deleted only delays a vacuum.
    pub(super) async fn release_if_temporary(&mut self) {
        if self.background_tasks.is_some()
            && let Some((id, _)) = self.stored_lease
            && self.leases.release_lease(id).await.is_ok()
        {
            self.stored_lease = None;
        }
    }
}

impl Drop for StreamLease {
    fn drop(&mut self) {
        if let Some(background_tasks) = &self.background_tasks
            && let Some((id, _)) = self.stored_lease
        {
            let leases = self.leases.clone();
            background_tasks.spawn(async move { leases.release_lease(id).await });
        }
    }
}

/// Whether the table has left `log`. A version may still be retained at its new location.
pub(super) async fn has_moved(log: &Log) -> Result<bool> {
    let latest = log.load_latest_snapshot().await?;
    Ok(matches!(latest.fence(), Some(Fence::Moved(_))))
}

/// Returns whether a write succeeded. The error of a full or read-only store is only logged.
fn tolerate_unwritable_store(result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if error.kind() == ErrorKind::Storage => {
            tracing::info!(%error, "cannot update the download leases; continuing without");
            Ok(false)
        }
        result => result.map(|()| true),
    }
}

fn format_lease_key(id: SessionId) -> String {
    format!("{LEASES_PREFIX}/{id}.json")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lease_keeps_its_stored_form() {
        let json = r#"{"target":{"table":{"project":"default","table":"sales"},"partition":[]},"location":{"store":"home","folder":"default/sales-1"},"version":3,"renewed_at":7}"#;
        let lease: Lease = serde_json::from_str(json).unwrap();
        assert_eq!(serde_json::json!(lease).to_string(), json);
        assert_eq!(
            format_lease_key(SessionId(0xab)),
            "_tunnel/downloads/000000000000000000000000000000ab.json"
        );
    }
}
