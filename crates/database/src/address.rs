//! Database URLs. No error message includes the URL, because it may contain a password.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tunnel_types::{Error, ErrorKind, Result, bail, error};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// libpq's default for the URL parameter `connect_timeout`.
const CONNECT_TIMEOUT_VARIABLE: &str = "PGCONNECT_TIMEOUT";
/// The time without traffic after which TCP probes the server. The server's kernel answers the
/// probes, so they do not limit a slow query.
pub(crate) const KEEPALIVE_IDLE_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Engine {
    Postgres,
    MySql,
}

impl Engine {
    fn from_scheme(scheme: &str) -> Option<Self> {
        match scheme.to_ascii_lowercase().as_str() {
            "postgres" | "postgresql" => Some(Self::Postgres),
            "mysql" | "mariadb" => Some(Self::MySql),
            _ => None,
        }
    }

    fn default_port(self) -> u16 {
        match self {
            Self::Postgres => 5432,
            Self::MySql => 3306,
        }
    }
}

/// A parsed database URL. It does not implement `Debug`, so the password cannot be logged.
pub struct DatabaseAddress {
    pub(crate) engine: Engine,
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) user: String,
    pub(crate) password: Option<String>,
    pub(crate) database: String,
    pub(crate) uses_tls: bool,
    /// A PEM file of CA certificates that replace the default roots.
    pub(crate) ca_file: Option<PathBuf>,
    /// Whether the certificate must name `host`, besides being issued by a trusted CA.
    pub(crate) verifies_host_name: bool,
    /// The limit for opening a connection, including TLS and authentication. `None` is no limit.
    pub(crate) connect_timeout: Option<Duration>,
}

/// `SCHEME://USER_INFO@LOCATION`.
struct UrlParts<'a> {
    scheme: &'a str,
    user_info: &'a str,
    location: &'a str,
}

impl<'a> UrlParts<'a> {
    /// Splits at the last `@`, so a password may contain any character, including `@` and `/`.
    /// Returns `None` for a URL with a `password=` parameter, which could not be redacted reliably.
    fn split(url: &'a str) -> Option<Self> {
        if url.to_lowercase().contains("password=") {
            return None;
        }
        let (scheme, remainder) = url.split_once("://")?;
        let (user_info, location) = remainder.rsplit_once('@').unwrap_or(("", remainder));
        Some(Self {
            scheme,
            user_info,
            location,
        })
    }

    fn user(&self) -> &'a str {
        self.user_info
            .split_once(':')
            .map_or(self.user_info, |(user, _)| user)
    }

    fn password(&self) -> Option<&'a str> {
        self.user_info.split_once(':').map(|(_, password)| password)
    }
}

/// The parameters of a URL's query string.
#[derive(Default)]
struct UrlParameters {
    connect_timeout: Option<String>,
    uses_tls: Option<bool>,
    is_verify_ca: bool,
    ca_file: Option<PathBuf>,
}

impl UrlParameters {
    fn parse(query_string: &str) -> Result<Self> {
        let mut parameters = Self::default();
        for pair in query_string.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=').unwrap_or((pair, "")) {
                ("sslmode" | "ssl-mode", mode) => {
                    let mode = mode.to_lowercase().replace('_', "-");
                    parameters.uses_tls = Some(!mode.starts_with("disable"));
                    parameters.is_verify_ca = mode == "verify-ca";
                }
                ("sslrootcert" | "ssl-ca", path) => {
                    parameters.ca_file = Some(decode_component(path).into());
                }
                ("connect_timeout", seconds) => parameters.connect_timeout = Some(seconds.into()),
                _ => bail!(
                    Invalid,
                    "a database URL accepts only the parameters sslmode (verify-full, verify-ca or disable), sslrootcert and connect_timeout"
                ),
            }
        }
        Ok(parameters)
    }

    /// As in libpq, the URL overrides the environment, and zero or less means no limit.
    fn resolve_connect_timeout(&self, engine: Engine) -> Result<Option<Duration>> {
        let variable = std::env::var(CONNECT_TIMEOUT_VARIABLE).ok();
        let (name, text) = match (&self.connect_timeout, &variable, engine) {
            (Some(text), ..) => ("the URL parameter connect_timeout", text),
            (None, Some(text), Engine::Postgres) if !text.is_empty() => {
                (CONNECT_TIMEOUT_VARIABLE, text)
            }
            _ => return Ok(Some(DEFAULT_CONNECT_TIMEOUT)),
        };
        let Ok(seconds) = text.trim().parse::<i32>() else {
            bail!(
                Invalid,
                "{name} is not a whole number of seconds; set it to one, or to 0 for no limit"
            );
        };
        Ok((seconds > 0).then(|| Duration::from_secs(seconds as u64)))
    }
}

/// Returns whether `text` is meant as a database URL rather than as a path.
///
/// That includes forms that [`DatabaseAddress::parse`] rejects, such as `jdbc:mysql://`, since the
/// password in a path would reach messages and the job history.
pub fn is_database_url(text: &str) -> bool {
    let Some((scheme, remainder)) = text.split_once("://") else {
        return false;
    };
    let scheme = scheme.to_ascii_lowercase();
    let names_engine = ["postgres", "mysql", "mariadb"]
        .iter()
        .any(|name| scheme.contains(name));
    let has_login = scheme != "s3" && remainder.contains('@');
    !scheme.contains('/') && (names_engine || has_login)
}

/// Returns `url` without its password, for storage or display. Returns an empty string if the
/// password cannot be located.
pub fn redact_password(url: &str) -> String {
    let Some(parts) = UrlParts::split(url) else {
        return String::new();
    };
    match parts.user() {
        "" => format!("{}://{}", parts.scheme, parts.location),
        user => format!("{}://{user}@{}", parts.scheme, parts.location),
    }
}

fn decode_component(component: &str) -> String {
    percent_decode_str(component)
        .decode_utf8_lossy()
        .into_owned()
}

fn is_loopback_host(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn build_malformed_url_error() -> Error {
    error!(
        Invalid,
        "expected postgres://USER:PASSWORD@HOST:PORT/DATABASE, or the same form with mysql://"
    )
}

impl DatabaseAddress {
    /// Parses `postgres://USER:PASSWORD@HOST:PORT/DATABASE` or the same form with `mysql://`.
    ///
    /// `default_password` applies if the URL has no password. Unless `sslmode` is set, TLS is
    /// enabled for every host except a loopback host without `sslrootcert`.
    ///
    /// # Errors
    ///
    /// `Invalid` if the URL is malformed, lacks a user or a host, or has an unknown parameter, or if
    /// `connect_timeout` or `PGCONNECT_TIMEOUT` is not an integer.
    pub fn parse(url: &str, default_password: Option<String>) -> Result<Self> {
        let parts = UrlParts::split(url).ok_or_else(build_malformed_url_error)?;
        let engine = Engine::from_scheme(parts.scheme).ok_or_else(build_malformed_url_error)?;
        let location = parts.location;
        let (location, query_string) = location.split_once('?').unwrap_or((location, ""));
        let (server, database) = location.split_once('/').unwrap_or((location, ""));
        // The colons of a bracketed IPv6 address do not introduce a port.
        let (host, port) = match server.rsplit_once(':').filter(|_| !server.ends_with(']')) {
            Some((host, port)) => (host, port.parse().map_err(|_| build_malformed_url_error())?),
            None => (server, engine.default_port()),
        };
        let host = host.trim_matches(['[', ']']);
        if host.is_empty() || parts.user().is_empty() {
            return Err(build_malformed_url_error());
        }
        let parameters = UrlParameters::parse(query_string)?;
        let uses_tls_by_default = !is_loopback_host(host) || parameters.ca_file.is_some();
        Ok(Self {
            engine,
            host: host.to_owned(),
            port,
            user: decode_component(parts.user()),
            password: parts.password().map(decode_component).or(default_password),
            database: decode_component(database),
            connect_timeout: parameters.resolve_connect_timeout(engine)?,
            uses_tls: parameters.uses_tls.unwrap_or(uses_tls_by_default),
            // A public CA issues certificates to anyone, so under one only the name proves anything.
            verifies_host_name: !parameters.is_verify_ca || parameters.ca_file.is_none(),
            ca_file: parameters.ca_file,
        })
    }

    /// Awaits a driver's `connection` for at most the connect timeout.
    pub(crate) async fn await_connection<T>(
        &self,
        connection: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let timeout = self.connect_timeout.unwrap_or(Duration::MAX);
        match tokio::time::timeout(timeout, connection).await {
            Ok(result) => result.map_err(|error| self.add_connection_hint(error)),
            Err(_elapsed) => bail!(
                Unavailable,
                "connection timed out after {}s; check the host and the port, or raise connect_timeout=SECONDS in the URL",
                timeout.as_secs()
            ),
        }
    }

    /// Appends the likely fix to an error from opening a connection.
    fn add_connection_hint(&self, error: Error) -> Error {
        let hint = if error.kind() == ErrorKind::Unauthenticated {
            "; set the password in the URL or in TUNNEL_DB_PASSWORD"
        } else if error.message().contains("not valid for name") {
            "; to verify only the issuer, set sslmode=verify-ca and sslrootcert=FILE in the URL"
        } else if self.uses_tls {
            "; TLS is enabled and verified: set sslrootcert=FILE or sslmode=disable in the URL to change that"
        } else {
            ""
        };
        // The drivers report a rejected certificate as a broken connection, but it is not retryable.
        let kind = if error.message().contains("certificate") {
            ErrorKind::Tls
        } else {
            error.kind()
        };
        let message = format!("{error}{hint}");
        error.with_kind(kind).with_message(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_url(url: &str) -> DatabaseAddress {
        DatabaseAddress::parse(url, None).unwrap()
    }

    #[test]
    fn parses_every_component() {
        let address = parse_url("postgresql://a%20b:p@s/s%3A@db.example:6000/my%20db");
        assert_eq!(address.engine, Engine::Postgres);
        assert_eq!(address.user, "a b");
        assert_eq!(address.password.as_deref(), Some("p@s/s:"));
        assert_eq!(address.host, "db.example");
        assert_eq!(address.port, 6000);
        assert_eq!(address.database, "my db");
    }

    #[test]
    fn database_urls_are_recognized_by_scheme() {
        for (text, expected) in [
            ("postgresql://", true),
            ("MySQL://u@h/d", true),
            ("s3://bucket/postgres://", false),
            ("jdbc:mysql://h/d?password=p", true),
            ("oracle://u:p@h", true),
            ("s3://bucket/a@b", false),
            ("postgres", false),
        ] {
            assert_eq!(is_database_url(text), expected, "{text}");
        }
    }

    #[test]
    fn port_defaults_by_engine() {
        assert_eq!(parse_url("postgres://u@h/d").port, 5432);
        assert_eq!(parse_url("mariadb://u@h").port, 3306);
        assert_eq!(parse_url("mysql://u@[::1]/d").port, 3306);
        let address = parse_url("mysql://u@[::1]:7/d");
        assert_eq!(address.host, "::1");
        assert_eq!(address.port, 7);
    }

    #[test]
    fn url_password_overrides_default_password() {
        for (url, expected) in [("mysql://u:a@h", "a"), ("mysql://u@h", "b")] {
            let address = DatabaseAddress::parse(url, Some("b".into())).unwrap();
            assert_eq!(address.password.as_deref(), Some(expected));
        }
    }

    #[test]
    fn tls_is_enabled_by_default_except_on_loopback() {
        for (location, expected) in [
            ("db.example/d", true),
            ("db.example/d?sslmode=disable", false),
            ("db.example/d?ssl-mode=DISABLED", false),
            ("localhost/d", false),
            ("127.0.0.2/d", false),
            ("[::1]/d", false),
            ("localhost/d?sslmode=prefer", true),
            ("localhost/d?sslrootcert=ca.pem", true),
        ] {
            let address = parse_url(&format!("postgres://u@{location}"));
            assert_eq!(address.uses_tls, expected, "{location}");
        }
    }

    #[test]
    fn host_name_is_verified_except_in_verify_ca_mode_with_a_ca_file() {
        for (query_string, expected) in [
            ("sslmode=verify-ca&sslrootcert=f", false),
            ("ssl-mode=VERIFY_CA&ssl-ca=f", false),
            ("sslmode=verify-ca", true),
            ("sslmode=verify-full&sslrootcert=f", true),
            ("sslmode=require&sslrootcert=f", true),
            ("sslrootcert=f", true),
        ] {
            let address = parse_url(&format!("mysql://u@h/d?{query_string}"));
            assert_eq!(address.verifies_host_name, expected, "{query_string}");
        }
    }

    #[test]
    fn connect_timeout_is_unlimited_only_on_request() {
        for (query_string, expected_seconds) in [
            ("", Some(20)),
            ("connect_timeout=3", Some(3)),
            ("connect_timeout=0", None),
            ("connect_timeout=-1", None),
        ] {
            let address = parse_url(&format!("mysql://u@h/d?{query_string}"));
            let expected = expected_seconds.map(Duration::from_secs);
            assert_eq!(address.connect_timeout, expected, "{query_string}");
        }
    }

    #[test]
    fn malformed_urls_are_rejected_without_echoing_the_password() {
        for url in [
            "u:hunter2@h/d",
            "oracle://u:hunter2@h/d",
            "postgres://:hunter2@h/d",
            "postgres://u:hunter2@/d",
            "postgres://u:hunter2",
            "postgres://u:hunter2@h:99999/d",
            "postgres://u@h/d?PASSWORD=hunter2",
            "postgres://u@h/d?hunter2",
            "postgres://u@h/d?connect_timeout=hunter2",
        ] {
            let error = DatabaseAddress::parse(url, None).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Invalid, "{url}");
            assert!(!format!("{error:?}").contains("hunter2"), "{url}");
        }
    }

    #[test]
    fn redaction_removes_the_password() {
        for (url, expected) in [
            ("mysql://u:p@s/s@h:1/d", "mysql://u@h:1/d"),
            ("mysql://u@h/d?ssl-ca=f", "mysql://u@h/d?ssl-ca=f"),
            ("mysql://:hunter2@h/d", "mysql://h/d"),
            ("mysql://u@h/d?password=hunter2", ""),
            ("host=h user=u hunter2", ""),
        ] {
            assert_eq!(redact_password(url), expected);
        }
    }

    #[test]
    fn rejected_certificate_is_not_retryable() {
        let address = parse_url("postgres://u@db.example/d");
        let error = address.add_connection_hint(error!(Unavailable, "invalid peer certificate"));
        assert_eq!(error.kind(), ErrorKind::Tls);
        assert!(error.message().contains("sslrootcert"));
        let error = address.add_connection_hint(error!(Unauthenticated, "access denied"));
        assert!(error.message().contains("TUNNEL_DB_PASSWORD"));
    }
}
