//! A listening TCP socket.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tunnel_types::{Error, Result, error, quote_text};

const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Returns the first address that `HOST:PORT` resolves to.
pub(super) async fn resolve_address(address: &str) -> Result<SocketAddr> {
    let invalid_address_error = || {
        error!(
            Invalid,
            "{} is not an address to listen on; expected HOST:PORT",
            quote_text(address)
        )
    };
    match tokio::net::lookup_host(address).await {
        Ok(mut addresses) => addresses.next().ok_or_else(invalid_address_error),
        Err(cause) => Err(invalid_address_error().with_source(cause)),
    }
}

pub(super) struct ServerSocket {
    listener: TcpListener,
    /// The bound address, which has the assigned port if port 0 was requested.
    pub(super) local_address: SocketAddr,
}

impl ServerSocket {
    pub(super) async fn bind(address: SocketAddr) -> Result<Self> {
        let bind_error = |cause| Error::io(format_args!("cannot listen on {address}"), cause);
        let listener = TcpListener::bind(address).await.map_err(bind_error)?;
        let local_address = listener.local_addr().map_err(bind_error)?;
        Ok(Self {
            listener,
            local_address,
        })
    }

    /// Waits for a connection. Errors, such as running out of file descriptors, are retried.
    pub(super) async fn accept(&self) -> TcpStream {
        loop {
            match self.listener.accept().await {
                Ok((connection, _)) => return connection,
                Err(error) => {
                    tracing::warn!(%error, "could not accept a connection");
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    }
}
