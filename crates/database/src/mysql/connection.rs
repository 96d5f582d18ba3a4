//! Opens connections, quotes text for SQL, and classifies the driver's errors.

use std::thread;

use futures::{FutureExt, TryFutureExt};
use mysql_async::prelude::Queryable;
use mysql_async::{BinaryProtocol, Conn, DriverError, OptsBuilder, QueryResult};
use tunnel_types::limits::MAX_RECORD_BYTES;
use tunnel_types::{Error, ErrorKind, Result, error};

use crate::address::{DatabaseAddress, KEEPALIVE_IDLE_TIME};
use crate::tls::build_mysql_options;

pub(super) const BINARY_CHARACTER_SET: u16 = 63;
/// The driver does not export the type of this error.
const OVERSIZED_PACKET_MESSAGE: &str = "larger than max_allowed_packet";

/// Closes a connection when dropped. The driver would first read the rest of a pending result.
pub(super) struct ConnectionGuard(Option<Conn>);

impl ConnectionGuard {
    pub(super) fn new(connection: Conn) -> Self {
        Self(Some(connection))
    }

    pub(super) fn get_mut(&mut self) -> &mut Conn {
        self.0.as_mut().expect("only `drop` takes the connection")
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        let Some(mut connection) = self.0.take() else {
            return;
        };
        if QueryResult::<BinaryProtocol>::new(&mut connection).is_empty() {
            // One poll sends COM_QUIT, without which the server logs an aborted connection.
            connection.disconnect().now_or_never();
        } else {
            // On a thread with no runtime, the driver only closes the socket.
            thread::Builder::new().spawn(|| drop(connection)).ok();
        }
    }
}

pub(super) async fn run_command(connection: &mut Conn, sql: &str) -> Result<()> {
    connection.query_drop(sql).await.map_err(convert_error)
}

pub(super) async fn connect(address: &DatabaseAddress) -> Result<Conn> {
    let options = OptsBuilder::default()
        .ip_or_hostname(&address.host)
        .tcp_port(address.port)
        .prefer_socket(false)
        .tcp_keepalive(Some(KEEPALIVE_IDLE_TIME))
        .max_allowed_packet(Some(MAX_RECORD_BYTES))
        .user(Some(&address.user))
        .pass(address.password.as_ref())
        .db_name(Some(&address.database).filter(|name| !name.is_empty()))
        .ssl_opts(build_mysql_options(address));
    let connection = Conn::new(options).map_err(convert_error);
    address.await_connection(connection).await
}

pub(super) fn quote_identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn classify_error_code(code: u16) -> ErrorKind {
    match code {
        1044 | 1045 => ErrorKind::Unauthenticated,
        // Too many connections, shutdown, lock timeout, deadlock, killed or idle connections, and a
        // table that was truncated or rebuilt after the snapshot.
        1040 | 1053 | 1203 | 1205 | 1213 | 1226 | 1317 | 1412 | 1927 | 4031 => {
            ErrorKind::Unavailable
        }
        _ => ErrorKind::Invalid,
    }
}

pub(super) fn convert_error(cause: mysql_async::Error) -> Error {
    let error = match &cause {
        mysql_async::Error::Server(server_error) => Error::new(
            classify_error_code(server_error.code),
            &server_error.message,
        ),
        mysql_async::Error::Io(io_error)
            if io_error.to_string().contains(OVERSIZED_PACKET_MESSAGE) =>
        {
            error!(
                Limit,
                "a row exceeds the maximum of {MAX_RECORD_BYTES} bytes; leave it out with a query"
            )
        }
        mysql_async::Error::Io(io_error) => error!(Unavailable, "{io_error}"),
        mysql_async::Error::Driver(DriverError::ConnectionClosed) => {
            error!(Unavailable, "the connection was closed")
        }
        _ => error!(Invalid, "{cause}"),
    };
    error.with_source(cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identifiers_escape_backticks() {
        assert_eq!(quote_identifier("a`; b"), "`a``; b`");
    }

    #[test]
    fn only_transient_errors_are_retryable() {
        assert_eq!(classify_error_code(1045), ErrorKind::Unauthenticated);
        assert_eq!(classify_error_code(1213), ErrorKind::Unavailable);
        assert_eq!(classify_error_code(1064), ErrorKind::Invalid);
        assert!(convert_error(DriverError::ConnectionClosed.into()).is_retryable());
    }
}
