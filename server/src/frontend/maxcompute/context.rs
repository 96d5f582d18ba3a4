//! What all requests of the MaxCompute listener share.

use std::sync::Arc;

use tunnel_runtime::MemoryPool;
use tunnel_table::Catalog;
use tunnel_types::text::TimeZone;

use crate::auth::Authenticator;
use crate::config::Limits;
use crate::service::registry::Services;

pub(crate) struct MaxComputeContext {
    pub(crate) services: Services,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) authenticator: Arc<Authenticator>,
    pub(crate) limits: Limits,
    /// Bounds the memory in which bodies are decoded and encoded.
    pub(crate) memory_pool: Arc<MemoryPool>,
    /// Whether clients connect with TLS, to this replica or to its proxy.
    pub(crate) uses_tls: bool,
    /// See [`Config::maxcompute_time_zone`](crate::Config::maxcompute_time_zone).
    pub(crate) time_zone: Option<TimeZone>,
}
