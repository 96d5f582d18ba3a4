//! Connection settings, which select a remote or an embedded server and default to the environment.

use std::collections::BTreeMap;
use std::env::{self, VarError};
use std::path::PathBuf;
use std::time::Duration;

use tunnel_jobs::get_data_directory;
use tunnel_runtime::progress::Progress;
use tunnel_server::{Config, Server};
use tunnel_store::with_retry_timeout;
use tunnel_types::{Result, bail, units};

use crate::client::Client;
use crate::transport::{ConnectOptions, MIN_STORE_RETRY_TIMEOUT};

/// Selects a remote server, or a store to serve from this process.
///
/// Each field that is `None` is read from its environment variable, such as `TUNNEL_CA_CERT` for `ca_cert`.
#[derive(Clone, Default)]
pub struct Settings {
    /// A server's URL, or the URLs of its replicas separated by commas.
    pub endpoint: Option<String>,
    /// The home store of an embedded server. If set here, it takes precedence over `TUNNEL_ENDPOINT`.
    pub store: Option<String>,
    /// The embedded server's additional stores, by name.
    pub stores: BTreeMap<String, String>,
    /// The embedded server's TOML configuration file.
    pub config: Option<PathBuf>,
    /// The project of table names that have none.
    pub project: Option<String>,
    /// The bearer token for a remote server.
    pub token: Option<String>,
    /// A PEM file of CA certificates to trust instead of the system's.
    pub ca_cert: Option<PathBuf>,
    /// A PEM client certificate. Requires `client_key`.
    pub client_cert: Option<PathBuf>,
    /// The client certificate's private key.
    pub client_key: Option<PathBuf>,
    /// See [`ConnectOptions::retry_timeout`].
    pub retry_for: Option<Duration>,
    /// Receives a notice when the default store is used.
    pub progress: Progress,
}

/// A client, and its server if that is embedded in this process.
#[derive(Clone)]
pub struct Connection {
    /// The client.
    pub client: Client,
    /// The endpoint, or the embedded server's home store.
    pub location: String,
    /// The project of table names that have none. Empty means the default project.
    pub project: String,
    server: Option<Server>,
}

impl Settings {
    /// Returns the token without surrounding whitespace, or `None` if it is unset or blank.
    pub fn resolve_token(&self) -> Option<String> {
        let token = self
            .token
            .clone()
            .or_else(|| env::var("TUNNEL_TOKEN").ok())?;
        Some(token.trim().to_owned()).filter(|token| !token.is_empty())
    }

    /// Returns the configuration of a server in this process.
    ///
    /// # Errors
    ///
    /// Fails if the configuration file is unreadable or invalid, if a variable is not UTF-8, or if
    /// the default store is needed and there is no home directory.
    pub fn resolve_server_config(&self) -> Result<Config> {
        let mut config = match resolve_path(&self.config, "TUNNEL_CONFIG") {
            Some(path) => Config::from_file(&path)?,
            None => Config::default(),
        };
        config.stores.extend(self.stores.clone());
        if self.store.is_some() || config.store.is_empty() {
            config.store = self.resolve_store()?;
        }
        config.signing_key =
            resolve_text(&None, "TUNNEL_SIGNING_KEY")?.filter(|key| !key.is_empty());
        Ok(config)
    }

    /// Returns a client of the endpoint if there is one, and otherwise of a new embedded server.
    ///
    /// # Errors
    ///
    /// `Invalid` if both `store` and `endpoint` are set, the endpoint is empty, only one of
    /// `client_cert` and `client_key` is set, or a variable is malformed. Otherwise as for
    /// [`Client::new`], or the error from opening the store.
    pub async fn connect(self) -> Result<Connection> {
        if self.store.is_some() && self.endpoint.is_some() {
            bail!(
                Invalid,
                "`store` and `endpoint` are mutually exclusive; pass one. To create a table in a server's named store, use `in_store`"
            );
        }
        let endpoint =
            resolve_text(&self.endpoint, "TUNNEL_ENDPOINT")?.filter(|_| self.store.is_none());
        let mut server = None;
        let (client, location) = match endpoint {
            Some(endpoint) => (
                Client::new(&self.resolve_connect_options(&endpoint)?)?,
                endpoint,
            ),
            None => {
                let config = self.resolve_server_config()?;
                let store = config.store.clone();
                let retry_timeout = self.resolve_retry_timeout()?;
                let opening = with_retry_timeout(
                    retry_timeout.max(MIN_STORE_RETRY_TIMEOUT),
                    Box::pin(Server::open(config)),
                );
                let routes = server.insert(opening.await?).in_process();
                (Client::from_routes(routes, retry_timeout), store)
            }
        };
        Ok(Connection {
            client,
            location,
            project: resolve_text(&self.project, "TUNNEL_PROJECT")?.unwrap_or_default(),
            server,
        })
    }

    fn resolve_store(&self) -> Result<String> {
        if let Some(store) = resolve_text(&self.store, "TUNNEL_STORE")? {
            return Ok(store);
        }
        let store = get_data_directory("store")?.to_string_lossy().into_owned();
        self.progress.send_notice(format!(
            "using the store {store}; `store` or `endpoint` chooses another"
        ));
        Ok(store)
    }

    fn resolve_connect_options(&self, endpoints: &str) -> Result<ConnectOptions> {
        if endpoints.trim().is_empty() {
            bail!(
                Invalid,
                "the endpoint is empty; set `endpoint` to a URL, or unset TUNNEL_ENDPOINT to use an embedded server"
            );
        }
        let client_cert = resolve_path(&self.client_cert, "TUNNEL_CLIENT_CERT");
        let client_key = resolve_path(&self.client_key, "TUNNEL_CLIENT_KEY");
        if client_cert.is_some() != client_key.is_some() {
            bail!(
                Invalid,
                "`client_cert` and `client_key` require each other; pass both, or neither"
            );
        }
        Ok(ConnectOptions {
            endpoints: endpoints.split(',').map(Into::into).collect(),
            token: self.resolve_token(),
            ca_cert: resolve_path(&self.ca_cert, "TUNNEL_CA_CERT"),
            identity: client_cert.zip(client_key),
            retry_timeout: self.resolve_retry_timeout()?,
        })
    }

    fn resolve_retry_timeout(&self) -> Result<Duration> {
        if let Some(retry_timeout) = self.retry_for {
            return Ok(retry_timeout);
        }
        match resolve_text(&None, "TUNNEL_RETRY_FOR")? {
            Some(text) => {
                units::parse_duration(&text).map_err(|error| error.with_context("TUNNEL_RETRY_FOR"))
            }
            None => Ok(ConnectOptions::default().retry_timeout),
        }
    }
}

impl Connection {
    /// Reports whether the server runs in this process.
    pub fn is_embedded(&self) -> bool {
        self.server.is_some()
    }

    /// Waits for an embedded server's commits, cleanups and checkpoints. Call it before the process exits.
    pub async fn wait_for_background_tasks(&self) {
        if let Some(server) = &self.server {
            server.wait_for_background_tasks().await;
        }
    }
}

/// Returns `value`, or else the environment `variable`.
///
/// A variable that is not UTF-8 is rejected, since treating it as unset would send rows to another store.
fn resolve_text(value: &Option<String>, variable: &str) -> Result<Option<String>> {
    if value.is_some() {
        return Ok(value.clone());
    }
    match env::var(variable) {
        Ok(text) => Ok(Some(text)),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => bail!(Invalid, "{variable} is not UTF-8; set it again"),
    }
}

fn resolve_path(value: &Option<PathBuf>, variable: &str) -> Option<PathBuf> {
    value
        .clone()
        .or_else(|| env::var_os(variable).map(Into::into))
}
