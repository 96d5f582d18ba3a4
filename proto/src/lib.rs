//! Tunnel's gRPC protocol: the generated `tunnel.v1` code, the wire limits, and conversions between
//! the protocol's messages and statuses and the types of [`tunnel_types`].

mod convert;
pub mod limits;
mod status;
pub mod v1;

pub use convert::{decode_schema_mode, decode_target, decode_write_mode};
pub use status::{InvalidChunkError, KIND_METADATA_KEY, error_to_status, status_to_error};

/// The request metadata that limits, in milliseconds, how long the server retries a failing store.
pub const STORE_RETRY_METADATA_KEY: &str = "tunnel-store-retry-ms";
