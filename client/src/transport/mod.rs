//! Calls to a server: endpoints, TLS, connection pooling and retries.

mod calls;
mod connector;
mod endpoint;
mod options;
mod pool;
mod retry;
mod tls;

pub(crate) use calls::{PooledConnection, Stub, Transport, mark_outcome_unknown};
pub use options::ConnectOptions;
pub(crate) use retry::CallRetry;
#[cfg(feature = "embedded")]
pub(crate) use retry::MIN_STORE_RETRY_TIMEOUT;
