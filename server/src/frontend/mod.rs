//! Sockets, TLS, and the `tunnel.v1`, Arrow Flight and MaxCompute protocols.
//!
//! Front ends only translate between wire messages and domain types; every rule is in a service.
//! `routes` assembles the request path.

mod admission;
pub(crate) mod auth_layer;
mod connection;
pub(crate) mod dispatch;
mod flight;
mod flow_control;
mod grpc;
pub(crate) mod http;
mod http2;
pub(crate) mod listener;
pub(crate) mod maxcompute;
pub(crate) mod message_reader;
mod readiness;
mod request_limits;
mod request_stream;
pub(crate) mod routes;
mod socket;
mod tls;
