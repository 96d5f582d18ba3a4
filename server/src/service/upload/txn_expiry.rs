//! When a session's `txn` may leave a table's checkpoints, and what its absence then proves.
//!
//! A `txn` expires only after the session's outcome is stored, and only once it is
//! [`TXN_RETENTION_VERSIONS`] versions old.

use tunnel_store::Store;
use tunnel_table::{Snapshot, TXN_RETENTION_VERSIONS, collect_concurrently};
use tunnel_types::Result;

use super::repository::is_outcome_final;
use super::session_txns::parse_session_txn_id;

const FORMAT_KEY: &str = "_tunnel/format.json";

/// Returns those of `app_ids` that are the `txn`s of sessions that no replica can publish again.
pub(crate) async fn select_expirable_txns(
    home_store: &dyn Store,
    app_ids: Vec<String>,
) -> Result<Vec<String>> {
    let mut checks = Vec::new();
    for app_id in app_ids {
        if let Some(id) = parse_session_txn_id(&app_id) {
            checks
                .push(async move { Ok(is_outcome_final(home_store, id).await?.then_some(app_id)) });
        }
    }
    let expirable_ids = collect_concurrently(checks).await?;
    // An unmounted home store lacks every session record too.
    if !expirable_ids.is_empty() && home_store.get_size(FORMAT_KEY).await?.is_none() {
        return Ok(Vec::new());
    }
    Ok(expirable_ids)
}

/// Returns whether `snapshot` may have lost the `txn` of a commit at or after `min_version`.
pub(super) fn may_have_expired(snapshot: &Snapshot, min_version: u64) -> bool {
    snapshot.version() >= min_version.saturating_add(TXN_RETENTION_VERSIONS)
}
