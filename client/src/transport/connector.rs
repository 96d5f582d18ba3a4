//! Opens one HTTP/2 connection.

use std::time::Duration;

use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::io::InspectReader;
use tonic::body::Body;
use tunnel_types::{Result, error};

use super::endpoint::Endpoint;
use super::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Connects to `endpoint`, and returns once the server has responded. Also returns the local port.
pub(super) async fn open_connection(
    endpoint: &Endpoint,
    tls_connector: Option<&TlsConnector>,
) -> Result<(SendRequest<Body>, Option<u16>)> {
    let connect = async {
        let socket = TcpStream::connect((endpoint.host.as_str(), endpoint.port()))
            .await
            .map_err(|cause| {
                error!(
                    Unavailable,
                    "{cause}; check that the server is running there"
                )
                .with_source(cause)
            })?;
        let _ = socket.set_nodelay(true);
        let local_port = socket.local_addr().ok().map(|address| address.port());
        let sender = match tls_connector.filter(|_| endpoint.uses_tls) {
            Some(connector) => {
                start_http2(tls::start_tls(connector, &endpoint.host, socket).await?).await?
            }
            None => start_http2(socket).await?,
        };
        Ok((sender, local_port))
    };
    tokio::time::timeout(CONNECT_TIMEOUT, connect)
        .await
        .unwrap_or_else(|_| {
            Err(error!(
                Unavailable,
                "no response within {} s",
                CONNECT_TIMEOUT.as_secs()
            ))
        })
        .map_err(|error| error.with_context(format_args!("cannot connect to {endpoint}")))
}

async fn start_http2(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<SendRequest<Body>> {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .initial_stream_window_size(16 << 20)
        .initial_connection_window_size(32 << 20)
        .max_frame_size(256 << 10)
        .keep_alive_interval(Duration::from_secs(20))
        .keep_alive_timeout(Duration::from_secs(30));
    let (first_read_sender, first_read) = tokio::sync::oneshot::channel();
    let mut first_read_sender = Some(first_read_sender);
    let socket = InspectReader::new(socket, move |_| {
        if let Some(sender) = first_read_sender.take() {
            let _ = sender.send(());
        }
    });
    let (sender, connection) = builder
        .handshake(TokioIo::new(socket))
        .await
        .map_err(|cause| error!(Unavailable, "{cause}").with_source(cause))?;
    tokio::spawn(connection);
    // The kernel of a hung server still accepts connections, so wait for the server's first bytes.
    let _ = first_read.await;
    Ok(sender)
}
