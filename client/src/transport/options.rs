//! Options for connecting to a remote server.

use std::path::PathBuf;
use std::time::Duration;

/// Options for [`Client::new`](crate::Client::new).
#[derive(Clone)]
pub struct ConnectOptions {
    /// The replicas of one server, each as `http://HOST:PORT` or `https://HOST:PORT`.
    pub endpoints: Vec<String>,
    /// A bearer token. It is sent only over TLS or to loopback.
    pub token: Option<String>,
    /// A PEM file of CA certificates to trust instead of the system's.
    pub ca_cert: Option<PathBuf>,
    /// The PEM files of a client certificate and of its private key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// How long to retry transient errors while a call makes no progress, including the time
    /// for which the server retries its store. It does not limit a slow call. Defaults to 60 seconds.
    pub retry_timeout: Duration,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            endpoints: Vec::new(),
            token: None,
            ca_cert: None,
            identity: None,
            retry_timeout: Duration::from_secs(60),
        }
    }
}
