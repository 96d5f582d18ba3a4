//! Sends calls to a remote or in-process server, and retries those that are safe to repeat.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use futures::FutureExt;
use http::{HeaderValue, Request, Uri};
use tonic::body::Body;
use tonic::service::Routes;
use tonic::{Response, Status, Streaming};
use tower::ServiceExt;
use tunnel_proto::v1::tunnel_client::TunnelClient;
use tunnel_proto::{STORE_RETRY_METADATA_KEY, status_to_error};
use tunnel_types::{Error, ErrorKind, Result, limits};

use super::options::ConnectOptions;
use super::pool::{ConnectionPool, Http2Connection, HttpService};
use super::retry::CallRetry;

/// The generated gRPC client.
pub(crate) type Stub = TunnelClient<HttpService>;

enum Backend {
    InProcess(HttpService),
    Remote(Arc<ConnectionPool>),
}

pub(crate) struct Transport {
    backend: Backend,
    retry_timeout: Duration,
    /// Set once a file that the server named could not be read.
    pub(crate) has_failed_local_read: AtomicBool,
}

/// A connection that is reserved for one call. If dropped without being released, it is closed.
pub(crate) struct PooledConnection {
    pub(crate) stub: Stub,
    /// `None` for a server in this process.
    lease: Option<(Arc<ConnectionPool>, Http2Connection)>,
}

impl PooledConnection {
    /// Returns the client's port if the server may be on this machine, or 0 if it is in this process.
    pub(crate) fn get_local_port(&self) -> Option<u16> {
        self.lease
            .as_ref()
            .map_or(Some(0), |(_, connection)| connection.local_port)
    }

    /// Ends the call, and passes its `result` through. A retryable error counts against the replica.
    pub(crate) fn release<T>(self, result: Result<T>) -> Result<T> {
        if let Some((pool, connection)) = self.lease {
            pool.release_connection(connection, result.as_ref().is_err_and(Error::is_retryable));
        }
        result
    }
}

impl Transport {
    pub(crate) fn new(options: &ConnectOptions) -> Result<Self> {
        Ok(Self {
            backend: Backend::Remote(ConnectionPool::new(options)?.into()),
            retry_timeout: options.retry_timeout,
            has_failed_local_read: AtomicBool::new(false),
        })
    }

    pub(crate) fn in_process(routes: Routes, retry_timeout: Duration) -> Self {
        let service = ServiceExt::<Request<Body>>::map_err(routes, |never| match never {});
        Self {
            backend: Backend::InProcess(HttpService::new(service)),
            retry_timeout,
            has_failed_local_read: AtomicBool::new(false),
        }
    }

    /// Adds `headers` and `extensions` to each call to a server in this process.
    pub(crate) fn with_metadata(
        mut self,
        headers: http::HeaderMap,
        extensions: http::Extensions,
    ) -> Self {
        if let Backend::InProcess(service) = self.backend {
            let metadata = Arc::new((headers, extensions));
            let service = service.map_request(move |mut request: Request<Body>| {
                let (headers, extensions) = &*metadata;
                request.headers_mut().extend(headers.clone());
                request.extensions_mut().extend(extensions.clone());
                request
            });
            self.backend = Backend::InProcess(HttpService::new(service));
        }
        self
    }

    /// Returns whether the server is on this machine.
    pub(crate) fn is_local(&self) -> bool {
        match &self.backend {
            Backend::InProcess(_) => true,
            Backend::Remote(pool) => pool.is_loopback(),
        }
    }

    pub(crate) fn start_call(&self) -> CallRetry {
        CallRetry::new(self.retry_timeout)
    }

    /// Reserves a connection to any replica for one attempt. An error is final, and means that
    /// nothing was sent.
    pub(crate) async fn acquire_connection(&self, retry: &CallRetry) -> Result<PooledConnection> {
        match &self.backend {
            Backend::InProcess(service) => Ok(PooledConnection {
                stub: build_stub(service.clone(), Uri::default(), retry),
                lease: None,
            }),
            Backend::Remote(pool) => {
                let connection = pool.acquire_connection().await?;
                Ok(PooledConnection {
                    stub: build_stub(
                        pool.build_service(&connection),
                        pool.get_origin(&connection),
                        retry,
                    ),
                    lease: Some((pool.clone(), connection)),
                })
            }
        }
    }

    /// Makes an idempotent call.
    pub(crate) async fn call_with_retry<Q: Clone, T, F>(
        &self,
        request: Q,
        send: impl Fn(Stub, Q) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut retry = self.start_call();
        loop {
            let connection = self.acquire_connection(&retry).boxed().await?;
            let response = send(connection.stub.clone(), request.clone()).await;
            match connection.release(response.map(Response::into_inner).map_err(status_to_error)) {
                Ok(reply) => return Ok(reply),
                Err(error) => retry.wait(error).await?,
            }
        }
    }

    /// Makes a call that must not be repeated. `hint` tells the user how to recover from a lost reply.
    pub(crate) async fn call_once<T, F>(
        &self,
        hint: &str,
        send: impl FnOnce(Stub) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let connection = self.acquire_connection(&self.start_call()).await?;
        let response = send(connection.stub.clone()).await;
        connection
            .release(response.map(Response::into_inner).map_err(status_to_error))
            .map_err(|error| mark_outcome_unknown(error, hint))
    }

    /// Makes an idempotent streaming call, and returns the folded replies of the attempt that completed.
    ///
    /// `fold_reply` reports whether the reply shows new progress, which resets the retry timeout.
    pub(crate) async fn fold_stream_with_retry<Q: Clone, T, S: Default, F>(
        &self,
        request: Q,
        send: impl Fn(Stub, Q) -> F,
        mut fold_reply: impl FnMut(&mut S, T) -> bool,
    ) -> Result<S>
    where
        F: Future<Output = Result<Response<Streaming<T>>, Status>>,
    {
        let mut retry = self.start_call();
        loop {
            let connection = self.acquire_connection(&retry).await?;
            let response = send(connection.stub.clone(), request.clone());
            let attempt = async {
                let mut state = S::default();
                let mut replies = response.await?.into_inner();
                while let Some(reply) = replies.message().await? {
                    if fold_reply(&mut state, reply) {
                        retry.reset();
                    }
                }
                Ok(state)
            };
            let result = attempt.await.map_err(status_to_error);
            match connection.release(result) {
                Ok(state) => return Ok(state),
                Err(error) => retry.wait(error).await?,
            }
        }
    }
}

fn build_stub(service: HttpService, origin: Uri, retry: &CallRetry) -> Stub {
    let store_retry_millis = HeaderValue::from(retry.get_store_retry_timeout().as_millis() as u64);
    let service = service.map_request(move |mut request: Request<Body>| {
        request
            .headers_mut()
            .insert(STORE_RETRY_METADATA_KEY, store_retry_millis.clone());
        request
    });
    TunnelClient::with_origin(HttpService::new(service), origin)
        .max_decoding_message_size(limits::MAX_ROW_GROUP_BYTES)
}

/// Converts a transient error of a mutating call to `OutcomeUnknown`, since the server may have applied it.
pub(crate) fn mark_outcome_unknown(error: Error, hint: &str) -> Error {
    if !error.is_retryable() {
        return error;
    }
    let message = format!("{error}. The outcome is unknown; {hint}");
    error
        .with_kind(ErrorKind::OutcomeUnknown)
        .with_message(message)
}

#[cfg(test)]
mod tests {
    use tunnel_types::error;

    use super::*;

    #[test]
    fn only_a_transient_error_has_an_unknown_outcome() {
        let transient = mark_outcome_unknown(error!(Unavailable, "connection reset"), "check it");
        assert_eq!(transient.kind(), ErrorKind::OutcomeUnknown);
        assert_eq!(
            transient.message(),
            "connection reset. The outcome is unknown; check it"
        );

        let permanent = error!(Conflict, "the label is in use");
        assert_eq!(
            mark_outcome_unknown(permanent.clone(), "check it"),
            permanent
        );
    }
}
