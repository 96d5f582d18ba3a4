//! The tunnel calls, which move rows: upload, download, stream and upsert sessions, and previews.

mod api;
mod body_memory;
mod call;
mod csv;
mod download;
mod request_body;
mod response_body;
mod session;
mod stream;
mod upload;
mod upsert;

pub(super) use api::serve_tunnel_call;
pub(super) use call::TunnelCall;
