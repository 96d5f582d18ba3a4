//! Connections, and the classification of their errors.

use std::error::Error as _;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use futures::TryFutureExt;
use tokio_postgres::config::SslMode;
use tokio_postgres::{Client, Config};
use tokio_util::task::AbortOnDropHandle;
use tunnel_types::{Error, ErrorKind, Result, error};

use crate::address::{DatabaseAddress, KEEPALIVE_IDLE_TIME};
use crate::tls::build_postgres_connector;

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE_PROBE_COUNT: u32 = 6;

/// Makes the server notice a closed connection during a statement that sends nothing. The setting
/// exists since version 14, and not on every operating system.
pub(crate) const ENABLE_CONNECTION_CHECK: &str = "SELECT set_config(name, '1000', true) \
    FROM pg_catalog.pg_settings \
    WHERE name = 'client_connection_check_interval' AND version() LIKE '%linux%'";

/// A client whose socket closes when it is dropped, which aborts its transaction. The driver alone
/// would first read the rest of every result.
pub(crate) struct Session {
    client: Client,
    _connection_task: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

impl Deref for Session {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for Session {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

pub(crate) async fn run_command(client: &Client, sql: &str) -> Result<()> {
    client.batch_execute(sql).await.map_err(convert_error)
}

pub(crate) async fn connect(address: &DatabaseAddress) -> Result<Session> {
    let ssl_mode = if address.uses_tls {
        SslMode::Require
    } else {
        SslMode::Disable
    };
    let mut config = Config::new();
    // `tcp_user_timeout` is not set: Linux also applies it to a live server that stops reading, as
    // one does while a COPY waits for a lock.
    config
        .host(&address.host)
        .port(address.port)
        .user(&address.user)
        .password(address.password.as_deref().unwrap_or_default())
        .dbname(&address.database)
        .application_name("tunnel")
        .keepalives_idle(KEEPALIVE_IDLE_TIME)
        .keepalives_interval(KEEPALIVE_INTERVAL)
        .keepalives_retries(KEEPALIVE_PROBE_COUNT)
        .ssl_mode(ssl_mode);
    if let Some(timeout) = address.connect_timeout {
        // This limits only the TCP handshake with one IP address, and leaves time to try another.
        config.connect_timeout(timeout / 2);
    }
    let connection = config.connect(build_postgres_connector(address)?);
    let (client, connection) = address
        .await_connection(connection.map_err(convert_error))
        .await?;
    Ok(Session {
        client,
        _connection_task: AbortOnDropHandle::new(tokio::spawn(connection)),
    })
}

fn classify_sqlstate(sqlstate: &str) -> ErrorKind {
    // Connection exception, transaction rollback, insufficient resources, and shutdown.
    const TRANSIENT_CLASSES: [&str; 4] = ["08", "40", "53", "57P"];
    const INVALID_AUTHORIZATION_CLASS: &str = "28";
    let has_class = |class: &str| sqlstate.starts_with(class);
    if TRANSIENT_CLASSES.into_iter().any(has_class) {
        ErrorKind::Unavailable
    } else if has_class(INVALID_AUTHORIZATION_CLASS) {
        ErrorKind::Unauthenticated
    } else {
        ErrorKind::Invalid
    }
}

pub(crate) fn convert_error(cause: tokio_postgres::Error) -> Error {
    let error = if let Some(server_error) = cause.as_db_error() {
        let kind = classify_sqlstate(server_error.code().code());
        Error::new(kind, server_error.message())
    } else if let Some(source) = cause.source() {
        error!(Unavailable, "{cause}: {source}")
    } else {
        error!(Unavailable, "{cause}")
    };
    error.with_source(cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_transient_errors_are_retryable() {
        for (sqlstate, expected) in [
            ("08006", ErrorKind::Unavailable),
            ("40P01", ErrorKind::Unavailable),
            ("53300", ErrorKind::Unavailable),
            ("57P01", ErrorKind::Unavailable),
            ("57014", ErrorKind::Invalid),
            ("28P01", ErrorKind::Unauthenticated),
            ("42P01", ErrorKind::Invalid),
        ] {
            assert_eq!(classify_sqlstate(sqlstate), expected, "{sqlstate}");
        }
    }
}
