//! What the server provides to the handler of one HTTP request.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::uri::Authority;
use http::{Extensions, HeaderMap};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;
use tonic::service::Routes;
use tracing::{Instrument, field};
use tunnel_types::{Result, TableName, bail};

use crate::auth::{Authenticator, Caller, Permission};
use crate::frontend::admission::Admission;
use crate::frontend::auth_layer::parse_bearer_token;
use crate::frontend::dispatch::CallDispatcher;
use crate::stream_limiter::StreamLimiter;

/// What all HTTP requests of a replica share.
pub(crate) struct HttpContext {
    /// The gRPC services, which authenticate each call.
    pub(crate) routes: Routes,
    pub(crate) authenticator: Arc<Authenticator>,
    pub(crate) dispatcher: CallDispatcher,
    /// Separate from the limiter of the streams that a request opens, which it would otherwise starve.
    pub(crate) request_limiter: StreamLimiter,
    /// Whether a server with no token answers under any host name.
    pub(crate) allows_any_host: bool,
}

/// One HTTP request's access to the server.
#[derive(Clone)]
pub struct HttpCall {
    pub(super) context: Arc<HttpContext>,
    pub(super) admission: Arc<Admission>,
    pub(super) peer: SocketAddr,
    /// Whether the client sent plain text to a TLS port.
    pub(super) lacks_tls: bool,
}

/// An authenticated request. It counts against `limits.streams` until it is dropped.
pub struct HttpCaller {
    caller: Caller,
    _request_slot: OwnedSemaphorePermit,
    /// The gRPC services.
    pub routes: Routes,
    /// The headers that identify the caller in a call to `routes`.
    pub headers: HeaderMap,
    /// The extensions that give such a call the client's address.
    pub extensions: Extensions,
}

impl HttpCall {
    /// Runs `work` as a task that a shutdown waits for, and then logs and measures it as `method`.
    pub fn spawn_handler(
        &self,
        method: &'static str,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let started_at = Instant::now();
        let span = tracing::error_span!("call", method, peer = %self.peer, user = field::Empty);
        let dispatcher = &self.context.dispatcher;
        let metrics = dispatcher.metrics.clone();
        let task = async move {
            let result = work.await;
            metrics.record_call(method, &result, started_at.elapsed());
        };
        dispatcher.background_tasks.spawn(task.instrument(span));
    }

    /// Identifies the caller by the bearer token in `headers`.
    ///
    /// # Errors
    ///
    /// - `Tls` if the request is plain text on a TLS port.
    /// - `Unauthenticated` if the token is missing or invalid.
    /// - `Denied` if the server has no token, and the request may come from a web page.
    /// - `Unavailable` if the server is at its limit of concurrent requests.
    pub async fn authenticate(&self, headers: &HeaderMap) -> Result<HttpCaller> {
        self.require_tls()?;
        let context = &self.context;
        let secret = parse_bearer_token(headers);
        if secret.is_none() && context.authenticator.requires_token().await? {
            bail!(
                Unauthenticated,
                "this server needs a token; send the header Authorization: Bearer TOKEN"
            );
        }
        let caller = context.authenticator.authenticate(secret).await?;
        let request_slot = self.admit_caller(&caller, headers)?;

        let authorization = headers.get(AUTHORIZATION).cloned();
        let mut extensions = Extensions::new();
        extensions.insert(self.peer);
        Ok(HttpCaller {
            caller,
            _request_slot: request_slot,
            routes: context.routes.clone(),
            headers: HeaderMap::from_iter(authorization.map(|value| (AUTHORIZATION, value))),
            extensions,
        })
    }

    /// Fails with `Tls` if the request is plain text on a TLS port.
    pub(crate) fn require_tls(&self) -> Result<()> {
        if self.lacks_tls {
            bail!(
                Tls,
                "plain text was sent to a TLS port; use an https:// URL"
            );
        }
        Ok(())
    }

    /// Admits the request of an authenticated `caller`, and returns its slot among `limits.streams`.
    pub(crate) fn admit_caller(
        &self,
        caller: &Caller,
        headers: &HeaderMap,
    ) -> Result<OwnedSemaphorePermit> {
        if caller.name == Caller::ANONYMOUS_NAME {
            reject_browser_request(headers, self.context.allows_any_host)?;
        }
        tracing::Span::current().record("user", &caller.name);
        self.admission.remove_entry();
        self.context.request_limiter.acquire_slot()
    }

    /// Logs and counts the bad records of a committed upload, since log shippers ignore the body of
    /// a successful response. The reasons are omitted because they quote a user's data.
    pub fn report_discarded_records(&self, table: &TableName, record_count: u64) {
        tracing::warn!(%table, records = record_count, "bad records discarded");
        let metrics = &self.context.dispatcher.metrics;
        metrics.discarded_records.inc_by(record_count);
    }

    /// Closes the connection at once, even if a write to it is blocked.
    pub fn abort_connection(&self) {
        self.admission.eviction_signal.cancel();
    }
}

impl HttpCaller {
    /// Checks the permission that every upload needs, so that no body is received without it.
    ///
    /// # Errors
    ///
    /// `Denied` if the caller may not append to `table`.
    pub fn require_append_permission(&self, table: &TableName) -> Result<()> {
        self.caller.require_permission(Permission::Append, table)
    }
}

/// Without a token, only the network protects the tables, and a browser on this machine would let
/// any web page cross it: directly, or under a host name that resolves to loopback.
fn reject_browser_request(headers: &HeaderMap, allows_any_host: bool) -> Result<()> {
    if headers.contains_key(ORIGIN) {
        bail!(
            Denied,
            "a server with no token rejects requests that have an Origin header, since any web page could send them; start it with TUNNEL_TOKEN"
        );
    }
    let host = headers.get(HOST);
    if !allows_any_host && host.is_some_and(|host| !is_literal_host(host.as_bytes())) {
        bail!(
            Denied,
            "a server with no token accepts only localhost or an IP address as the Host; use one of those, or start it with TUNNEL_TOKEN"
        );
    }
    Ok(())
}

/// Returns whether a `Host` header names its host without DNS.
fn is_literal_host(header_value: &[u8]) -> bool {
    Authority::try_from(header_value).is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_localhost_and_addresses_are_literal_hosts() {
        for host in ["localhost", "LOCALHOST:80", "127.0.0.1:7471", "[::1]:7471"] {
            assert!(is_literal_host(host.as_bytes()), "{host}");
        }
        for host in [
            "",
            "example.org",
            "localhost.example.org:80",
            "127.0.0.1.example.org",
        ] {
            assert!(!is_literal_host(host.as_bytes()), "{host}");
        }
    }
}
