//! The steps that every call of every front end shares: tracing, metrics and error mapping.

use std::net::SocketAddr;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tonic::{Request, Response, Status};
use tracing::{Instrument, field};
use tunnel_proto::error_to_status;
use tunnel_store::{RetryScope, inherit_retry_timeout};
use tunnel_types::{Error, ErrorKind, Result, error};

use crate::auth::Caller;
use crate::metrics::Metrics;

pub(super) type RpcResult<T> = Result<Response<T>, Status>;
pub(super) type ResponseStream<T> = BoxStream<'static, Result<T, Status>>;

/// Runs the handlers of calls.
#[derive(Clone)]
pub(crate) struct CallDispatcher {
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) background_tasks: TaskTracker,
}

impl CallDispatcher {
    /// Calls `handler` with `service`, the authenticated caller and the request's message, and then
    /// logs and measures the call. The handler runs as a background task, so a client that
    /// disconnects cannot cancel it between two writes.
    pub(super) async fn dispatch<S, M, T, F>(
        &self,
        method: &'static str,
        service: &Arc<S>,
        request: Request<M>,
        handler: impl FnOnce(Arc<S>, Caller, M) -> F,
    ) -> RpcResult<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let started_at = Instant::now();
        let (_, mut extensions, message) = request.into_parts();
        // A span at the error level is enabled whatever the log level is.
        let span = tracing::error_span!(
            "call",
            method,
            peer = extensions.get::<SocketAddr>().map(field::display),
            user = field::Empty,
            session = field::Empty
        );
        let caller = extensions.remove::<Result<Caller>>().unwrap_or_else(|| {
            Err(error!(
                Internal,
                "{method} bypassed the authentication layer"
            ))
        });
        let call = async {
            let caller = caller?;
            tracing::Span::current().record("user", &caller.name);
            let handling = inherit_retry_timeout(handler(service.clone(), caller, message));
            let task = self.background_tasks.spawn(handling.in_current_span());
            task.await
                .map_err(|cause| Error::from_source(ErrorKind::Internal, "a task failed", cause))?
        };
        let result = call.instrument(span.clone()).await;
        span.in_scope(|| {
            self.metrics
                .record_call(method, &result, started_at.elapsed())
        });
        result.map(Response::new).map_err(error_to_status)
    }
}

/// Converts the items of a service's stream to wire messages, and its error to a gRPC status.
pub(super) fn into_response_stream<T: Into<M> + 'static, M: 'static>(
    items: impl Stream<Item = Result<T>> + Send + 'static,
) -> ResponseStream<M> {
    let mut messages = items.map_ok(T::into).map_err(error_to_status).boxed();
    match RetryScope::current() {
        // The stream is polled after its call has returned, outside the call's scope.
        Some(scope) => stream::poll_fn(move |context| {
            scope.clone().run_sync(|| messages.poll_next_unpin(context))
        })
        .boxed(),
        None => messages,
    }
}
