//! The SDK's entry point. Each submodule adds the calls of one job to [`Client`].

mod load_state;
mod maintenance;
mod sessions;
mod tables;
mod tokens;
mod transfers;

use std::sync::Arc;
use std::time::Duration;

use tunnel_types::Result;

use crate::transport::{ConnectOptions, Transport};

const IN_PROCESS_RETRY_TIMEOUT: Duration = Duration::from_secs(20);

/// A client of one server or of its replicas.
///
/// It connects on first use, and retries the calls that are safe to repeat. Clones share their
/// connections. The [crate documentation](crate#errors) lists the errors common to all calls.
#[derive(Clone)]
pub struct Client {
    transport: Arc<Transport>,
}

impl Client {
    /// Creates a client with no token, for one endpoint or several separated by commas.
    ///
    /// # Errors
    ///
    /// `Invalid` if an endpoint is malformed.
    pub fn connect(endpoints: &str) -> Result<Self> {
        Self::new(&ConnectOptions {
            endpoints: endpoints.split(',').map(Into::into).collect(),
            ..ConnectOptions::default()
        })
    }

    /// Creates a client with a token or certificates.
    ///
    /// # Errors
    ///
    /// `Invalid` if an endpoint or the token is malformed. `Tls` if a certificate or key is unusable,
    /// or if the token would be sent unencrypted to a host other than loopback.
    pub fn new(options: &ConnectOptions) -> Result<Self> {
        let transport = Arc::new(Transport::new(options)?);
        Ok(Self { transport })
    }

    /// Creates a client of a server in this process, from `tunnel_server::Server::in_process`.
    pub fn in_process(routes: tonic::service::Routes) -> Self {
        Self::from_routes(routes, IN_PROCESS_RETRY_TIMEOUT)
    }

    /// Like [`Self::in_process`], but adds `headers` and `extensions` to each call, for routes that
    /// authenticate their callers.
    pub fn in_process_with_metadata(
        routes: tonic::service::Routes,
        headers: http::HeaderMap,
        extensions: http::Extensions,
    ) -> Self {
        let transport = Transport::in_process(routes, IN_PROCESS_RETRY_TIMEOUT);
        let transport = Arc::new(transport.with_metadata(headers, extensions));
        Self { transport }
    }

    pub(crate) fn from_routes(routes: tonic::service::Routes, retry_timeout: Duration) -> Self {
        let transport = Arc::new(Transport::in_process(routes, retry_timeout));
        Self { transport }
    }
}
