//! The Tunnel server: upload and download sessions on Delta Lake tables.
//!
//! A request passes through three layers. `frontend` translates gRPC, Arrow Flight and MaxCompute
//! messages to domain types, `auth` identifies the caller, and a `service` checks permissions and
//! does the work.
//!
//! A replica holds only caches. All durable state is in stores, and every record that decides an
//! outcome is written with create-if-absent, so replicas need no other coordination.

mod auth;
mod config;
mod frontend;
mod metrics;
mod server;
mod service;
#[doc(hidden)]
pub mod simulation;
mod stream_limiter;
#[cfg(test)]
mod tests;

pub use config::{Config, Limits, MaintenanceConfig, TlsConfig};
pub use frontend::http::call::{HttpCall, HttpCaller};
pub use frontend::http::handler::{HttpBody, HttpHandler};
pub use frontend::listener::Listener;
pub use server::Server;
pub use tunnel_table::Environment;

/// The parser of the messages of a `WriteStream` call.
pub mod framing {
    pub use crate::frontend::message_reader::read_messages;
}

/// The parsers of the requests of MaxCompute's clients.
#[doc(hidden)]
pub mod maxcompute {
    pub use crate::frontend::maxcompute::fuzzing::parse_request;
}

/// The parser of the statements that the `Sql` call accepts.
pub mod sql {
    pub use crate::service::ddl::parser::parse_statements;
    pub use crate::service::ddl::statement::{Projection, Query, Statement, WhereClause};
}
