//! `tunnel serve`.

use std::io::IsTerminal;
use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use tracing_subscriber::EnvFilter;
use tunnel_client::Settings;
use tunnel_server::{Config, Server, TlsConfig};
use tunnel_types::{Result, bail};

use crate::context::Context;
use crate::exit::CommandResult;
use crate::signals::install_signal_handlers;

/// TUNNEL_TOKEN in the environment is the admin token, TUNNEL_SIGNING_KEY is the secret from which access
/// keys are derived, and TUNNEL_LOG sets the log level.
#[derive(Args)]
pub(crate) struct Serve {
    /// HOST:PORT. Defaults to 127.0.0.1:7470. A non-loopback address requires TLS and a token
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Also serves uploads and downloads over HTTP at this HOST:PORT, with the same TLS settings and tokens
    #[arg(long, value_name = "ADDR")]
    http_listen: Option<String>,
    /// Also serves MaxCompute's clients, such as PyODPS, at this HOST:PORT, with the same TLS settings
    #[arg(long, value_name = "ADDR")]
    maxcompute_listen: Option<String>,
    /// The server's certificate chain, in PEM. It is reloaded when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Requires client certificates signed by this CA
    #[arg(long, value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,
    /// Serves Prometheus metrics at this address
    #[arg(long, value_name = "ADDR")]
    metrics_listen: Option<String>,
    /// Allows plain text from a proxy that terminates TLS. A token is still required
    #[arg(long, conflicts_with = "insecure")]
    behind_tls_proxy: bool,
    /// Allows a non-loopback address without TLS or a token
    #[arg(long)]
    insecure: bool,
}

impl Serve {
    pub(super) async fn run(self, context: &Context) -> CommandResult {
        let console = &context.console;
        let mut config = context.build_settings()?.resolve_server_config()?;
        self.override_config(&mut config)?;
        config.admin_token = read_admin_token()?;
        initialize_logging(console.is_json());

        let shutdown = install_signal_handlers(console)?;
        let server = Server::open(config).await?;
        let listener = tunnel_http::listen(&server).await?;
        let url = listener.url();
        let http_url = listener.http_url();
        let maxcompute_url = listener.maxcompute_url();
        let metrics_url = listener.metrics_url();
        console.print_summary(
            &json!({"listening": url, "http": http_url, "maxcompute": maxcompute_url, "metrics": metrics_url}),
            &format!("listening on {url}"),
        );
        for (prefix, url) in [
            ("http listening on", http_url),
            ("maxcompute listening on", maxcompute_url),
            ("metrics on", metrics_url),
        ] {
            if let Some(url) = url
                && !console.is_json()
            {
                console.print_summary(&Value::Null, &format!("{prefix} {url}"));
            }
        }
        Ok(listener.serve(shutdown.cancelled()).await?)
    }

    /// Applies the options, which take precedence over the configuration file.
    fn override_config(self, config: &mut Config) -> Result<()> {
        if let Some(address) = self.listen {
            config.listen = address;
        }
        if let Some(address) = self.http_listen {
            config.http_listen = Some(address);
        }
        if let Some(address) = self.maxcompute_listen {
            config.maxcompute_listen = Some(address);
        }
        if let Some(address) = self.metrics_listen {
            config.metrics_listen = Some(address);
        }
        config.behind_tls_proxy |= self.behind_tls_proxy;
        config.insecure |= self.insecure;
        if let Some((cert, key)) = self.tls_cert.zip(self.tls_key) {
            config.tls = Some(TlsConfig {
                cert,
                key,
                client_ca: config.tls.take().and_then(|tls| tls.client_ca),
            });
        }
        if let Some(client_ca) = self.tls_client_ca {
            let Some(tls) = &mut config.tls else {
                bail!(
                    Invalid,
                    "client certificates require TLS; add `tls_cert` and `tls_key`"
                );
            };
            tls.client_ca = Some(client_ca);
        }
        Ok(())
    }
}

/// Rejects an empty token, which would otherwise start the server without authentication.
fn read_admin_token() -> Result<Option<String>> {
    let token = Settings::default().resolve_token();
    if token.is_none() && std::env::var_os("TUNNEL_TOKEN").is_some() {
        bail!(
            Invalid,
            "TUNNEL_TOKEN is set but empty, as when a secret is missing; set it to the admin token, or unset it"
        );
    }
    Ok(token)
}

/// Logs to standard error, as JSON unless that is a terminal.
fn initialize_logging(force_json: bool) {
    let level = std::env::var("TUNNEL_LOG")
        .ok()
        .filter(|level| ["error", "warn", "info", "debug"].contains(&level.as_str()))
        .unwrap_or_else(|| "info".into());
    // Third-party crates are disabled, since their events can contain headers and keys.
    let filter = EnvFilter::new(format!(
        "off,audit=info,tunnel_server={level},tunnel_table={level}"
    ));
    let subscriber = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr);
    if force_json || !std::io::stderr().is_terminal() {
        subscriber
            .json()
            .flatten_event(true)
            .with_span_list(false)
            .init();
    } else {
        subscriber.init();
    }
}
