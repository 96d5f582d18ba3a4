//! The options of every command.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use tunnel_types::units::parse_duration;

#[derive(Args, Clone)]
#[command(next_help_heading = "Connection")]
pub(crate) struct GlobalOptions {
    /// [-te] The server's URL, or a comma-separated list of replicas. Without it, an embedded server runs in this process
    #[arg(
        long,
        global = true,
        env = "TUNNEL_ENDPOINT",
        hide_env_values = true,
        value_name = "URL"
    )]
    pub(crate) endpoint: Option<String>,
    /// The home store's directory or s3:// URL, if this process is the server. Defaults to your data directory
    #[arg(
        long,
        global = true,
        env = "TUNNEL_STORE",
        hide_env_values = true,
        value_name = "DIR|URL"
    )]
    pub(crate) store: Option<String>,
    /// An additional store for tables, if this process is the server. May be repeated
    #[arg(long, global = true, value_name = "NAME=DIR|URL")]
    pub(crate) add_store: Vec<String>,
    /// A TOML configuration file, if this process is the server
    #[arg(
        long,
        global = true,
        env = "TUNNEL_CONFIG",
        hide_env_values = true,
        value_name = "FILE"
    )]
    pub(crate) config: Option<PathBuf>,
    /// The project of unqualified table names
    #[arg(
        long,
        global = true,
        env = "TUNNEL_PROJECT",
        hide_env_values = true,
        default_value = "default",
        value_name = "NAME"
    )]
    pub(crate) project: String,
    /// The CA certificate that verifies the server. Defaults to the system's trust store
    #[arg(
        long,
        global = true,
        env = "TUNNEL_CA_CERT",
        hide_env_values = true,
        value_name = "FILE"
    )]
    pub(crate) ca_cert: Option<PathBuf>,
    // The SDK checks this pair only when it connects to an endpoint, which not every command does.
    /// The client certificate, for a server that requires mutual TLS
    #[arg(
        long,
        global = true,
        env = "TUNNEL_CLIENT_CERT",
        hide_env_values = true,
        value_name = "FILE",
        requires = "client_key"
    )]
    pub(crate) client_cert: Option<PathBuf>,
    /// The client certificate's private key
    #[arg(
        long,
        global = true,
        env = "TUNNEL_CLIENT_KEY",
        hide_env_values = true,
        value_name = "FILE",
        requires = "client_cert"
    )]
    pub(crate) client_key: Option<PathBuf>,
    /// How long to retry while the server or its store is unreachable
    #[arg(long, global = true, env = "TUNNEL_RETRY_FOR", hide_env_values = true, default_value = "60s", value_name = "TIME", value_parser = parse_duration)]
    pub(crate) retry_for: Duration,
    /// [-sd] The directory of this machine's job history. Defaults to one in your data directory
    #[arg(
        long,
        global = true,
        env = "TUNNEL_HISTORY",
        hide_env_values = true,
        value_name = "DIR"
    )]
    pub(crate) history_dir: Option<PathBuf>,
    /// Prints the result as JSON
    #[arg(long, global = true, help_heading = "Output")]
    pub(crate) json: bool,
    /// Suppresses progress and notices
    #[arg(long, short, global = true, help_heading = "Output")]
    pub(crate) quiet: bool,
}
