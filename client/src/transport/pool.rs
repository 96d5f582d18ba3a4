//! Connections to a server's replicas. Each serves one call at a time, so a slow stream never blocks another.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, Response, Uri};
use hyper::client::conn::http2::SendRequest;
use parking_lot::Mutex;
use tokio_rustls::TlsConnector;
use tonic::Status;
use tonic::body::Body;
use tower::util::BoxCloneSyncService;
use tunnel_runtime::Backoff;
use tunnel_types::{Error, Result, bail, error};

use super::connector::open_connection;
use super::endpoint::Endpoint;
use super::options::ConnectOptions;
use super::tls;

/// The retry timeout until a server has replied, since an endpoint is then more likely mistyped than restarting.
const INITIAL_RETRY_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) type HttpService = BoxCloneSyncService<Request<Body>, Response<Body>, Status>;

pub(super) struct Http2Connection {
    endpoint_index: usize,
    sender: SendRequest<Body>,
    /// The client's port, if the endpoint is a loopback address.
    pub(super) local_port: Option<u16>,
}

pub(super) struct ConnectionPool {
    endpoints: Vec<Endpoint>,
    authorization: Option<HeaderValue>,
    tls_connector: Option<TlsConnector>,
    retry_timeout: Duration,
    idle_connections: Mutex<Vec<Http2Connection>>,
    /// The round-robin counter for new connections.
    next_endpoint_index: AtomicUsize,
    has_received_reply: AtomicBool,
}

impl ConnectionPool {
    pub(super) fn new(options: &ConnectOptions) -> Result<Self> {
        let endpoints = options
            .endpoints
            .iter()
            .map(|text| Endpoint::parse(text, options.token.is_some()))
            .collect::<Result<Vec<_>>>()?;
        if endpoints.is_empty() {
            bail!(
                Invalid,
                "there is no endpoint; pass one, such as http://127.0.0.1:7470"
            );
        }
        let authorization = options
            .token
            .as_deref()
            .map(build_authorization_header)
            .transpose()?;
        let uses_tls = endpoints.iter().any(|endpoint| endpoint.uses_tls);
        let tls_connector = uses_tls
            .then(|| tls::build_connector(options))
            .transpose()?;
        Ok(Self {
            next_endpoint_index: fastrand::usize(..endpoints.len()).into(),
            endpoints,
            authorization,
            tls_connector,
            retry_timeout: options.retry_timeout,
            idle_connections: Mutex::default(),
            has_received_reply: AtomicBool::new(false),
        })
    }

    pub(super) fn is_loopback(&self) -> bool {
        self.endpoints.iter().all(|endpoint| endpoint.is_loopback)
    }

    /// Returns an idle or new connection to any replica. Transient errors are retried.
    pub(super) async fn acquire_connection(&self) -> Result<Http2Connection> {
        let retry_timeout = if self.has_received_reply.load(Relaxed) {
            self.retry_timeout
        } else {
            self.retry_timeout.min(INITIAL_RETRY_TIMEOUT)
        };
        Backoff::new(retry_timeout)
            .retry(|| self.try_acquire_connection())
            .await
    }

    /// Keeps the connection for reuse or, if its replica failed, drops all idle connections to that replica.
    pub(super) fn release_connection(&self, connection: Http2Connection, has_replica_failed: bool) {
        if has_replica_failed {
            let endpoint_index = connection.endpoint_index;
            self.endpoints[endpoint_index].record_failure();
            self.idle_connections
                .lock()
                .retain(|idle| idle.endpoint_index != endpoint_index);
        } else {
            self.has_received_reply.store(true, Relaxed);
            self.idle_connections.lock().push(connection);
        }
    }

    pub(super) fn get_origin(&self, connection: &Http2Connection) -> Uri {
        self.endpoints[connection.endpoint_index].uri.clone()
    }

    /// Returns a service that adds the token to each request and sends it over `connection`.
    pub(super) fn build_service(&self, connection: &Http2Connection) -> HttpService {
        let authorization = self.authorization.clone();
        let sender = connection.sender.clone();
        HttpService::new(tower::service_fn(move |mut request: Request<Body>| {
            if let Some(authorization) = &authorization {
                request
                    .headers_mut()
                    .insert(AUTHORIZATION, authorization.clone());
            }
            let response = sender.clone().send_request(request);
            async move {
                let response = response
                    .await
                    .map_err(|cause| Status::from_error(cause.into()))?;
                Ok(response.map(Body::new))
            }
        }))
    }

    async fn try_acquire_connection(&self) -> Result<Http2Connection> {
        let mut idle_connections = std::iter::from_fn(|| self.idle_connections.lock().pop());
        if let Some(connection) = idle_connections.find(|connection| !connection.sender.is_closed())
        {
            return Ok(connection);
        }
        let mut errors = Vec::new();
        for endpoint_index in self.rank_endpoints() {
            let endpoint = &self.endpoints[endpoint_index];
            match open_connection(endpoint, self.tls_connector.as_ref()).await {
                Ok((sender, local_port)) => {
                    return Ok(Http2Connection {
                        endpoint_index,
                        sender,
                        local_port: local_port.filter(|_| endpoint.is_loopback),
                    });
                }
                Err(error) => errors.push(error),
            }
            endpoint.record_failure();
        }
        // Prefer a permanent error, such as a rejected certificate, to a transient one.
        let error = errors.into_iter().min_by_key(Error::is_retryable);
        Err(error.unwrap_or_else(|| error!(Internal, "there is no endpoint")))
    }

    /// Returns the endpoints' indexes in round-robin order, with those that failed recently last.
    fn rank_endpoints(&self) -> Vec<usize> {
        let endpoint_count = self.endpoints.len();
        let first_index = self.next_endpoint_index.fetch_add(1, Relaxed);
        let mut indexes: Vec<_> = (0..endpoint_count)
            .map(|step| (first_index + step) % endpoint_count)
            .collect();
        indexes.sort_by_cached_key(|&index| self.endpoints[index].get_recent_failure());
        indexes
    }
}

fn build_authorization_header(token: &str) -> Result<HeaderValue> {
    let mut header =
        HeaderValue::try_from(format!("Bearer {}", token.trim())).map_err(|cause| {
            error!(
                Invalid,
                "the token contains a character that is invalid in an HTTP header; copy it again"
            )
            .with_source(cause)
        })?;
    header.set_sensitive(true);
    Ok(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failed_endpoint_is_ranked_last() {
        let options = ConnectOptions {
            endpoints: (1..=3)
                .map(|port| format!("http://127.0.0.1:{port}"))
                .collect(),
            ..ConnectOptions::default()
        };
        let pool = ConnectionPool::new(&options).unwrap();
        pool.endpoints[1].record_failure();
        for _ in 0..3 {
            assert_eq!(pool.rank_endpoints()[2], 1);
        }
    }
}
