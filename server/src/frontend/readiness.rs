//! The health service `readiness`, which reports whether the replica can reach its stores.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;
use tunnel_table::Catalog;
use tunnel_types::error;

pub(super) const READINESS_SERVICE_NAME: &str = "readiness";
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// Probes the stores and reports the result, until the future is dropped.
pub(super) async fn report_readiness(catalog: &Catalog, reporter: &HealthReporter) {
    let mut was_ready = true;
    loop {
        sleep(PROBE_INTERVAL).await;
        let probe = timeout(PROBE_TIMEOUT, catalog.stores().probe_stores()).await;
        let result = probe.unwrap_or_else(|_| {
            Err(error!(
                Unavailable,
                "a store did not respond within {PROBE_TIMEOUT:?}"
            ))
        });
        match (&result, was_ready) {
            (Err(error), true) => tracing::warn!(%error, "not ready"),
            (Ok(()), false) => tracing::info!("ready again"),
            (Err(_), false) | (Ok(()), true) => continue,
        }
        was_ready = result.is_ok();
        let status = if was_ready {
            ServingStatus::Serving
        } else {
            ServingStatus::NotServing
        };
        reporter
            .set_service_status(READINESS_SERVICE_NAME, status)
            .await;
    }
}
