//! Lets checkpoints omit the `txn`s of upload sessions that have ended.

use std::sync::Arc;

use futures::future::BoxFuture;
use tunnel_store::Store;
use tunnel_table::TxnExpiry;
use tunnel_types::Result;

use crate::service::upload::txn_expiry::select_expirable_txns;

/// Expires a session's `txn` once the home store has its outcome.
pub(crate) struct SessionTxnExpiry {
    pub(crate) home_store: Arc<dyn Store>,
}

impl TxnExpiry for SessionTxnExpiry {
    fn get_app_id_prefix(&self) -> &str {
        "tunnel/session/"
    }

    fn select_expirable_txns(&self, app_ids: Vec<String>) -> BoxFuture<'_, Result<Vec<String>>> {
        Box::pin(select_expirable_txns(&*self.home_store, app_ids))
    }
}
