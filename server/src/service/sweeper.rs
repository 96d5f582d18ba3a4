//! The periodic task that cleans up after clients that never returned.

use std::sync::Arc;
use std::time::Duration;

use tunnel_table::Catalog;
use tunnel_types::Result;

use super::session_quota::SessionQuota;

const MIN_INTERVAL_MILLIS: i64 = 500;
const MAX_INTERVAL_MILLIS: i64 = 600_000;

/// Expires unused sessions, and aborts abandoned multipart uploads in every store.
pub(crate) struct PeriodicSweeper {
    pub(crate) quota: Arc<SessionQuota>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) session_timeout_millis: i64,
}

impl PeriodicSweeper {
    /// Sweeps until the future is dropped.
    pub(crate) async fn run(&self) {
        let interval_millis =
            (self.session_timeout_millis / 2).clamp(MIN_INTERVAL_MILLIS, MAX_INTERVAL_MILLIS);
        loop {
            if let Err(error) = self.sweep_once().await {
                tracing::warn!(%error, "a sweep failed");
            }
            tokio::time::sleep(Duration::from_millis(interval_millis as u64)).await;
        }
    }

    /// Runs every step even if one fails, and returns the first error.
    async fn sweep_once(&self) -> Result<()> {
        let mut result = self.quota.sweep_and_recount().await;
        for (_, store) in self.catalog.stores().iter() {
            let cutoff_millis =
                self.catalog.environment().now_millis() - self.session_timeout_millis;
            result = result.and(store.abort_incomplete_uploads(cutoff_millis).await);
        }
        result
    }
}
