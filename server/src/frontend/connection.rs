//! Serves one client connection: the TLS handshake, and then HTTP/2.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::service::Routes;
use tower::{ServiceExt, service_fn};
use tunnel_proto::error_to_status;
use tunnel_types::error;

use super::admission::{Admission, UnauthenticatedConnections};
use super::flow_control::{ReceiveWindow, WindowPool};
use super::http2::{HANDSHAKE_TIMEOUT, serve_http2};
use super::tls::ReloadingTlsAcceptor;

/// The first byte that a TLS client sends.
const TLS_HANDSHAKE_RECORD_TYPE: u8 = 0x16;
/// Bounds on the input that is discarded after a failed handshake.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_DISCARDED_BYTES: u64 = 1 << 20;

/// rustls reads 4 KiB at a time, which would be a system call each.
const TLS_READ_BUFFER_BYTES: usize = 32 << 10;

/// What all connections of a listener share.
#[derive(Clone)]
pub(super) struct ConnectionHandler {
    routes: Routes,
    tls_acceptor: Option<Arc<ReloadingTlsAcceptor>>,
    window_pool: WindowPool,
    pub(super) unauthenticated: UnauthenticatedConnections,
    pub(super) drain_signal: CancellationToken,
}

impl ConnectionHandler {
    pub(super) fn new(routes: Routes, tls_acceptor: Option<Arc<ReloadingTlsAcceptor>>) -> Self {
        Self {
            routes: routes.prepare(),
            tls_acceptor,
            window_pool: WindowPool::new(),
            unauthenticated: UnauthenticatedConnections::new(),
            drain_signal: CancellationToken::new(),
        }
    }

    /// Makes every connection reject new calls, and close once its open calls end.
    pub(super) fn start_draining(&self) {
        self.drain_signal.cancel();
    }

    /// Serves `stream` until it closes or is evicted.
    pub(super) async fn serve_connection(self, stream: TcpStream) {
        let admission = self.unauthenticated.admit_connection();
        let serving = self.serve_admitted(stream, admission.clone());
        admission.eviction_signal.run_until_cancelled(serving).await;
    }

    async fn serve_admitted(&self, stream: TcpStream, admission: Arc<Admission>) {
        let _ = stream.set_nodelay(true);
        let Ok(peer) = stream.peer_addr() else { return };
        let insert_extensions = move |mut request: http::Request<Body>| {
            request.extensions_mut().insert(peer);
            request.extensions_mut().insert(admission.clone());
            request
        };
        let service = self.routes.clone().map_request(insert_extensions);
        let window = ReceiveWindow::new(self.window_pool.clone());
        let Some(tls_acceptor) = &self.tls_acceptor else {
            return serve_http2(stream, service, window, &self.drain_signal).await;
        };
        let Some(is_tls) = peek_tls_handshake(&stream).await else {
            return;
        };
        if !is_tls {
            self.reject_plain_text(stream, window).await;
        } else if let Some(tls_stream) = accept_tls(tls_acceptor.get_current(), stream, peer).await
        {
            serve_http2(tls_stream, service, window, &self.drain_signal).await;
        }
    }

    /// Answers each call with an error that tells the client to use TLS.
    async fn reject_plain_text(&self, stream: TcpStream, window: ReceiveWindow) {
        let service = service_fn(|_| async {
            let error = error!(
                Tls,
                "plain text was sent to a TLS port; use an https:// endpoint"
            );
            Ok::<_, Infallible>(error_to_status(error).into_http())
        });
        let serving = serve_http2(stream, service, window, &self.drain_signal);
        let _ = timeout(HANDSHAKE_TIMEOUT, serving).await;
    }
}

/// Returns whether the client starts a TLS handshake, or `None` if it sends nothing in time.
pub(super) async fn peek_tls_handshake(stream: &TcpStream) -> Option<bool> {
    let mut first_byte = [0];
    let result = timeout(HANDSHAKE_TIMEOUT, stream.peek(&mut first_byte)).await;
    matches!(result, Ok(Ok(1))).then_some(first_byte == [TLS_HANDSHAKE_RECORD_TYPE])
}

/// Returns `None` if the handshake fails or times out.
pub(super) async fn accept_tls<S: AsyncRead + AsyncWrite + Unpin>(
    acceptor: TlsAcceptor,
    stream: S,
    peer: SocketAddr,
) -> Option<TlsStream<BufReader<S>>> {
    let stream = BufReader::with_capacity(TLS_READ_BUFFER_BYTES, stream);
    let handshake = acceptor.accept(stream).into_fallible();
    match timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()? {
        Ok(tls_stream) => Some(tls_stream),
        Err((error, stream)) => {
            tracing::info!(%error, %peer, "a TLS handshake failed");
            // Closing with unread input would reset the connection before the client reads the
            // alert.
            let mut input = stream.take(MAX_DISCARDED_BYTES);
            let _ = timeout(
                DISCARD_TIMEOUT,
                tokio::io::copy(&mut input, &mut tokio::io::sink()),
            )
            .await;
            None
        }
    }
}
