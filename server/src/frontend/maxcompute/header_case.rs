//! Writes response headers in the case that the Java SDK's lookups require: standard names
//! in title case, as the listener does by default, and MaxCompute's own in lower case.

use std::convert::Infallible;
use std::future::ready;

use http::{Extensions, Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tunnel_types::{Error, ErrorKind, Result};

const LOWER_CASE_HEADERS: [&str; 8] = [
    "odps-tunnel-latest-schema-version",
    "odps-tunnel-routed-server",
    "odps-tunnel-slot-num",
    "x-odps-creation-time",
    "x-odps-end-time",
    "x-odps-owner",
    "x-odps-request-id",
    "x-odps-start-time",
];

/// Returns the extensions with which hyper writes [`LOWER_CASE_HEADERS`] in lower case.
///
/// hyper creates its record of header case only when it parses a message, for proxies to forward. So
/// this has it parse a request in memory.
pub(super) async fn build_header_case_extensions() -> Result<Extensions> {
    let header_lines = LOWER_CASE_HEADERS.map(|name| format!("{name}: 0\r\n"));
    let head = format!("GET / HTTP/1.1\r\n{}\r\n", header_lines.concat());
    let extensions = Mutex::new(Extensions::new());
    let service = service_fn(|request: Request<Incoming>| {
        *extensions.lock() = request.into_parts().0.extensions;
        ready(Ok::<_, Infallible>(Response::new(String::new())))
    });
    let stream = tokio::io::join(head.as_bytes(), tokio::io::sink());
    let connection = http1::Builder::new()
        .preserve_header_case(true)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service);
    connection.await.map_err(|cause| {
        Error::from_source(ErrorKind::Internal, "cannot record header names", cause)
    })?;
    Ok(extensions.into_inner())
}
