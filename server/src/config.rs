//! The server's configuration, and its TOML file format.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Deserializer};
use tunnel_runtime::MemoryPool;
use tunnel_types::text::TimeZone;
use tunnel_types::{Error, Result, bail, error, format_name};

/// The minimum for the admin token and the signing key, unless only loopback is served.
const MIN_SECRET_LENGTH: usize = 16;

/// The settings of one replica.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The home store: a directory or an `s3://` URL.
    pub store: String,
    /// Additional stores for tables, by name.
    pub stores: BTreeMap<String, String>,
    /// The `HOST:PORT` on which to serve gRPC and Arrow Flight.
    pub listen: String,
    /// The `HOST:PORT` on which to serve uploads and downloads over HTTP, if any.
    pub http_listen: Option<String>,
    /// The `HOST:PORT` on which to serve MaxCompute's REST and tunnel protocols, if any.
    pub maxcompute_listen: Option<String>,
    /// The time zone in which MaxCompute's `head()` shows instants. `None` is UTC.
    #[serde(deserialize_with = "deserialize_time_zone")]
    pub maxcompute_time_zone: Option<TimeZone>,
    /// The `HOST:PORT` on which to serve Prometheus metrics, if any.
    pub metrics_listen: Option<String>,
    /// The TLS certificates. Without them, connections are plain text.
    pub tls: Option<TlsConfig>,
    /// Allows a non-loopback address without TLS, because a proxy terminates it. Tokens are still
    /// required.
    pub behind_tls_proxy: bool,
    /// Allows a non-loopback address without TLS or tokens.
    pub insecure: bool,
    /// Whether a client on this machine may read stored row groups from their files.
    pub local_reads: bool,
    /// A token that has every permission. It is never read from the file.
    #[serde(skip)]
    pub admin_token: Option<String>,
    /// The secret from which access keys are derived. It is never read from the file, or stored.
    #[serde(skip)]
    pub signing_key: Option<String>,
    /// Resource limits and timeouts.
    pub limits: Limits,
    /// The background maintenance of the tables that receive streams.
    pub maintenance: MaintenanceConfig,
}

/// The settings of background compaction and log cleanup.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MaintenanceConfig {
    /// Whether this replica does any.
    #[serde(rename = "enabled")]
    pub is_enabled: bool,
    /// The maximum interval between a commit and the next compaction of its table.
    #[serde(rename = "interval_seconds", deserialize_with = "deserialize_interval")]
    pub interval: Duration,
    /// The minimum number of files that are merged into one. A value below 2 counts as 2.
    #[serde(rename = "min_files")]
    pub min_file_count: usize,
}

fn deserialize_interval<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let seconds = NonZeroU32::deserialize(deserializer)?;
    Ok(Duration::from_secs(seconds.get().into()))
}

fn deserialize_time_zone<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<TimeZone>, D::Error> {
    let name = String::deserialize(deserializer)?;
    name.parse().map(Some).map_err(serde::de::Error::custom)
}

/// The paths of the server's PEM files, which are reloaded when they change.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsConfig {
    /// The certificate chain.
    pub cert: PathBuf,
    /// The unencrypted private key.
    pub key: PathBuf,
    /// If set, clients must present a certificate that this CA signed.
    pub client_ca: Option<PathBuf>,
}

/// Resource limits and timeouts.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The capacity of the write memory pool, and of the read pool. Streams wait while it is full.
    pub memory_mib: u32,
    /// The maximum number of concurrent streams on this replica.
    pub streams: u32,
    /// The maximum number of open `WriteStream` calls on this replica. They do not count as `streams`.
    pub write_streams: u32,
    /// How long a stream's rows wait for others before their commit begins, unless they are flushed.
    pub commit_interval_millis: u32,
    /// The maximum number of open upload sessions, and of open download sessions.
    pub open_sessions: u32,
    /// The maximum number of those that one stored token may hold, for uploads and for downloads.
    pub open_sessions_per_token: u32,
    /// The maximum number of partitions that one upload writes to.
    pub partitions: u32,
    /// The maximum size of an HTTP request's body, before it is decompressed.
    pub http_body_mib: u32,
    /// The total capacity of the pools in which HTTP bodies are parsed and formatted.
    pub http_memory_mib: u32,
    /// A stream that transfers nothing for this long is terminated.
    pub idle_seconds: u32,
    /// A session that is unused for this long expires.
    pub session_seconds: u32,
    /// How long open streams may continue after a shutdown signal.
    pub drain_seconds: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            store: String::new(),
            stores: BTreeMap::new(),
            listen: "127.0.0.1:7470".into(),
            http_listen: None,
            maxcompute_listen: None,
            maxcompute_time_zone: None,
            metrics_listen: None,
            tls: None,
            behind_tls_proxy: false,
            insecure: false,
            local_reads: true,
            admin_token: None,
            signing_key: None,
            limits: Limits::default(),
            maintenance: MaintenanceConfig::default(),
        }
    }
}

impl Default for MaintenanceConfig {
    fn default() -> Self {
        Self {
            is_enabled: true,
            interval: Duration::from_secs(10),
            min_file_count: 16,
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory_mib: 192,
            streams: 512,
            write_streams: 4096,
            commit_interval_millis: 500,
            open_sessions: 10_000,
            open_sessions_per_token: 1000,
            partitions: 20_000,
            http_body_mib: 16_384,
            http_memory_mib: 384,
            idle_seconds: 120,
            session_seconds: 86_400,
            drain_seconds: 30,
        }
    }
}

impl Limits {
    pub(crate) fn session_timeout_millis(&self) -> i64 {
        i64::from(self.session_seconds) * 1000
    }

    pub(crate) fn idle_timeout(&self) -> Duration {
        Duration::from_secs(self.idle_seconds.into())
    }

    pub(crate) fn commit_interval(&self) -> Duration {
        Duration::from_millis(self.commit_interval_millis.into())
    }

    pub(crate) fn drain_timeout(&self) -> Duration {
        Duration::from_secs(self.drain_seconds.into())
    }

    pub(crate) fn create_memory_pool(&self) -> MemoryPool {
        MemoryPool::new(self.memory_mib)
    }
}

impl Config {
    /// Creates the default configuration, with `store` as the home store.
    pub fn new(store: impl Into<String>) -> Self {
        Self {
            store: store.into(),
            ..Self::default()
        }
    }

    /// Reads a TOML configuration file.
    ///
    /// # Errors
    ///
    /// `Storage` if the file cannot be read. `Invalid` for a syntax error or an unknown key.
    pub fn from_file(path: &Path) -> Result<Self> {
        let text =
            std::fs::read_to_string(path).map_err(|cause| Error::io(path.display(), cause))?;
        // The parser's error is not kept as the source: it prints the line, which may hold a
        // secret.
        toml::from_str(&text).map_err(|cause| {
            let offset = cause.span().map_or(0, |span| span.start);
            let line_number = 1 + text[..offset].matches('\n').count();
            error!(
                Invalid,
                "{}, line {line_number}: {}",
                format_name(path.display()),
                format_name(cause.message())
            )
        })
    }

    /// Checks that serving on `address` does not expose the tables to the network unprotected.
    /// `requires_token` is whether calls must be authenticated.
    ///
    /// # Errors
    ///
    /// `Invalid` if `address` is not loopback or is behind a proxy, [`Self::insecure`] is unset, and TLS or
    /// authentication is missing or the admin token or the signing key is too short.
    pub fn check_exposure(&self, address: SocketAddr, requires_token: bool) -> Result<()> {
        // A proxy exposes even a loopback address.
        if self.insecure || address.ip().is_loopback() && !self.behind_tls_proxy {
            return Ok(());
        }
        let is_short = |secret: &Option<String>| {
            secret
                .as_ref()
                .is_some_and(|secret| secret.len() < MIN_SECRET_LENGTH)
        };
        let requirement = match (self.tls.is_some() || self.behind_tls_proxy, requires_token) {
            (true, true) if is_short(&self.admin_token) => {
                &format!("a TUNNEL_TOKEN of at least {MIN_SECRET_LENGTH} characters")
            }
            (true, true) if is_short(&self.signing_key) => {
                &format!("a TUNNEL_SIGNING_KEY of at least {MIN_SECRET_LENGTH} characters")
            }
            (true, true) => return Ok(()),
            (true, false) => "a token (set TUNNEL_TOKEN)",
            (false, true) => "TLS (`tls_cert` and `tls_key`)",
            (false, false) => "TLS (`tls_cert` and `tls_key`) and a token (set TUNNEL_TOKEN)",
        };
        if self.behind_tls_proxy {
            bail!(Invalid, "`behind_tls_proxy` needs {requirement}");
        }
        bail!(
            Invalid,
            "{address} is not a loopback address, so serving on it needs {requirement}; if a proxy terminates TLS, set `behind_tls_proxy`, or on a trusted network, `insecure`"
        )
    }
}

#[cfg(test)]
mod tests {
    use tunnel_types::ErrorKind;

    use super::*;

    fn load_config(text: &str) -> Result<Config> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), text).unwrap();
        Config::from_file(file.path())
    }

    #[test]
    fn omitted_keys_keep_their_defaults() {
        let config = load_config("store = \"data\"\n[limits]\nstreams = 3").unwrap();
        assert_eq!(config.store, "data");
        assert_eq!(config.listen, "127.0.0.1:7470");
        assert_eq!(config.limits.streams, 3);
        assert_eq!(config.limits.session_timeout_millis(), 86_400_000);
    }

    #[test]
    fn admin_token_key_is_rejected_without_printing_its_value() {
        let error = load_config("store = \"data\"\nadmin_token = \"hunter2\"")
            .err()
            .unwrap();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(error.message().contains("line 2"), "{error}");
        assert!(!format!("{error:?}").contains("hunter2"));
    }

    #[test]
    fn tls_proxy_waives_tls_but_not_the_token() {
        let config = Config {
            behind_tls_proxy: true,
            ..Config::default()
        };
        for address in ["0.0.0.0:1", "127.0.0.1:1"] {
            let address = address.parse().unwrap();
            assert!(config.check_exposure(address, true).is_ok());
            assert!(config.check_exposure(address, false).is_err());
        }
    }

    #[test]
    fn non_loopback_address_requires_tls_and_a_long_token() {
        // The check only inspects the address; nothing is bound.
        let is_allowed = |config: &Config, address: &str, requires_token| {
            config
                .check_exposure(address.parse().unwrap(), requires_token)
                .is_ok()
        };
        let mut config = Config::default();
        assert!(is_allowed(&config, "127.0.0.1:1", false));
        assert!(is_allowed(&config, "[::1]:1", false));
        assert!(!is_allowed(&config, "0.0.0.0:1", true));

        config.tls = Some(TlsConfig {
            cert: "cert.pem".into(),
            key: "key.pem".into(),
            client_ca: None,
        });
        assert!(!is_allowed(&config, "0.0.0.0:1", false));
        config.admin_token = Some("x".repeat(16));
        assert!(is_allowed(&config, "0.0.0.0:1", true));
        config.signing_key = Some("x".repeat(15));
        assert!(!is_allowed(&config, "0.0.0.0:1", true));
        config.signing_key = None;
        config.admin_token = Some("x".repeat(15));
        assert!(!is_allowed(&config, "0.0.0.0:1", true));

        config.insecure = true;
        assert!(is_allowed(&config, "0.0.0.0:1", false));
    }
}
