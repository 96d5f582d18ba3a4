//! HTTP/1.1: the Prometheus endpoint, and the connections of an [`HttpHandler`](handler::HttpHandler).
//!
//! One handler is MaxCompute's front end. The other is in another crate, because it parses and formats
//! files with the SDK. This module has what they share with the other front ends: TLS, admission, authentication and metrics.

pub(crate) mod call;
pub(super) mod connection;
pub(crate) mod handler;
pub(super) mod metrics;
mod write_timeout;
