//! Binds the server's addresses, accepts connections, and drains them at shutdown.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{OptionFuture, join5};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tunnel_proto::v1::tunnel_server::SERVICE_NAME;
use tunnel_table::{Catalog, StoreRegistry};
use tunnel_types::{ErrorKind, Result, bail};

use super::connection::ConnectionHandler;
use super::http::call::HttpContext;
use super::http::connection::HttpConnectionHandler;
use super::http::handler::HttpHandler;
use super::http::metrics::serve_metrics;
use super::readiness::{READINESS_SERVICE_NAME, report_readiness};
use super::routes::add_health_and_reflection;
use super::socket::{ServerSocket, resolve_address};
use super::tls::ReloadingTlsAcceptor;
use crate::auth::Authenticator;
use crate::config::Config;
use crate::metrics::Metrics;
use crate::service::sweeper::PeriodicSweeper;

/// The name under which gRPC health checking reports on the server as a whole.
const OVERALL_HEALTH_NAME: &str = "";

/// What a listener runs while it serves.
pub(crate) struct ListenerOptions {
    pub(crate) routes: Routes,
    pub(crate) http_handler: Option<Arc<dyn HttpHandler>>,
    /// Present if `maxcompute_listen` is set.
    pub(crate) maxcompute_handler: Option<Arc<dyn HttpHandler>>,
    pub(crate) http_context: Arc<HttpContext>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) sweeper: Arc<PeriodicSweeper>,
    pub(crate) background_tasks: TaskTracker,
    /// Cancelled at shutdown, to end the calls that would never end by themselves.
    pub(crate) shutdown_signal: CancellationToken,
}

/// A server whose addresses are bound. It accepts connections once [`Listener::serve`] is called.
pub struct Listener {
    socket: ServerSocket,
    http_socket: Option<ServerSocket>,
    maxcompute_socket: Option<ServerSocket>,
    metrics_socket: Option<ServerSocket>,
    tls_acceptor: Option<Arc<ReloadingTlsAcceptor>>,
    idle_timeout: Duration,
    drain_timeout: Duration,
    options: ListenerOptions,
}

impl Listener {
    pub(crate) async fn bind(
        config: &Config,
        authenticator: &Authenticator,
        options: ListenerOptions,
    ) -> Result<Self> {
        let stores = options.catalog.stores();
        let tls_acceptor = config
            .tls
            .clone()
            .map(ReloadingTlsAcceptor::load)
            .transpose()?;
        let requires_token = authenticator.requires_token().await?;
        let socket = bind_exposed_socket(config, &config.listen, requires_token).await?;
        let http_socket = match &config.http_listen {
            Some(_) if options.http_handler.is_none() => bail!(
                Invalid,
                "`http_listen` is set, but there is no HTTP handler; call tunnel_http::listen instead"
            ),
            Some(address) => Some(bind_exposed_socket(config, address, requires_token).await?),
            None => None,
        };
        let maxcompute_socket = match &config.maxcompute_listen {
            Some(_) if requires_token && config.signing_key.is_none() => bail!(
                Invalid,
                "`maxcompute_listen` needs TUNNEL_SIGNING_KEY, from which access keys are derived; set it to a long random secret, the same on every replica"
            ),
            Some(address) => Some(bind_exposed_socket(config, address, requires_token).await?),
            None => None,
        };
        let metrics_socket = match &config.metrics_listen {
            Some(address) => Some(ServerSocket::bind(resolve_address(address).await?).await?),
            None => None,
        };
        verify_stores(stores).await?;
        Ok(Self {
            socket,
            http_socket,
            maxcompute_socket,
            metrics_socket,
            tls_acceptor: tls_acceptor.map(Arc::new),
            idle_timeout: config.limits.idle_timeout(),
            drain_timeout: config.limits.drain_timeout(),
            options,
        })
    }

    /// Returns the endpoint for clients, with the bound port.
    pub fn url(&self) -> String {
        self.format_url(&self.socket)
    }

    /// Returns the base URL of the HTTP interface, if it is served.
    pub fn http_url(&self) -> Option<String> {
        Some(self.format_url(self.http_socket.as_ref()?))
    }

    /// Returns the endpoint for MaxCompute's clients, if they are served.
    pub fn maxcompute_url(&self) -> Option<String> {
        Some(self.format_url(self.maxcompute_socket.as_ref()?))
    }

    fn format_url(&self, socket: &ServerSocket) -> String {
        let scheme = if self.tls_acceptor.is_some() {
            "https"
        } else {
            "http"
        };
        format!("{scheme}://{}", socket.local_address)
    }

    /// Returns the URL of the Prometheus metrics, if they are served.
    pub fn metrics_url(&self) -> Option<String> {
        let socket = self.metrics_socket.as_ref()?;
        Some(format!("http://{}/metrics", socket.local_address))
    }

    /// Serves until `shutdown` completes. Open streams then get `limits.drain_seconds` to end, and
    /// commits in progress get as long as they need.
    ///
    /// # Errors
    ///
    /// `Internal` if the reflection service cannot be built.
    pub async fn serve(self, shutdown: impl Future<Output = ()>) -> Result<()> {
        let Self {
            socket,
            http_socket,
            maxcompute_socket,
            metrics_socket,
            tls_acceptor,
            idle_timeout,
            drain_timeout,
            options,
        } = self;
        let (routes, health_reporter) = add_health_and_reflection(options.routes)?;
        for name in [SERVICE_NAME, READINESS_SERVICE_NAME] {
            health_reporter
                .set_service_status(name, ServingStatus::Serving)
                .await;
        }
        let handler = ConnectionHandler::new(routes, tls_acceptor.clone());
        let wrap_handler = |http_handler| HttpConnectionHandler {
            handler: http_handler,
            context: options.http_context.clone(),
            tls_acceptor: tls_acceptor.clone(),
            unauthenticated: handler.unauthenticated.clone(),
            drain_signal: handler.drain_signal.clone(),
            idle_timeout,
        };
        let http = http_socket.zip(options.http_handler.map(wrap_handler));
        let maxcompute = maxcompute_socket.zip(options.maxcompute_handler.map(wrap_handler));

        let mut connections = JoinSet::new();
        let accept_loop = async {
            loop {
                tokio::select! {
                    stream = socket.accept() => {
                        connections.spawn(handler.clone().serve_connection(stream));
                    }
                    Some((stream, handler)) = accept_http(http.as_ref()) => {
                        connections.spawn(handler.serve_connection(stream));
                    }
                    Some((stream, handler)) = accept_http(maxcompute.as_ref()) => {
                        connections.spawn(handler.serve_connection(stream));
                    }
                }
                while connections.try_join_next().is_some() {}
            }
        };
        let reload_loop = OptionFuture::from(
            tls_acceptor
                .as_deref()
                .map(ReloadingTlsAcceptor::watch_files),
        );
        let metrics_loop =
            OptionFuture::from(metrics_socket.map(|socket| serve_metrics(socket, options.metrics)));
        let readiness_loop = report_readiness(&options.catalog, &health_reporter);
        let sweep_loop = options.sweeper.run();
        tokio::select! {
            () = shutdown => {}
            _ = join5(accept_loop, reload_loop, metrics_loop, readiness_loop, sweep_loop) => {}
        }

        tracing::info!("draining");
        drop(socket);
        drop(http);
        drop(maxcompute);
        for name in [OVERALL_HEALTH_NAME, SERVICE_NAME, READINESS_SERVICE_NAME] {
            health_reporter
                .set_service_status(name, ServingStatus::NotServing)
                .await;
        }
        handler.start_draining();
        options.shutdown_signal.cancel();
        let _ = timeout(drain_timeout, async {
            while connections.join_next().await.is_some() {}
        })
        .await;
        connections.shutdown().await;
        options.background_tasks.close();
        options.background_tasks.wait().await;
        Ok(())
    }
}

/// Returns the next connection of an optional HTTP listener, and a handler for it.
async fn accept_http(
    listener: Option<&(ServerSocket, HttpConnectionHandler)>,
) -> Option<(TcpStream, HttpConnectionHandler)> {
    let (socket, handler) = listener?;
    Some((socket.accept().await, handler.clone()))
}

/// Binds an address that gives access to tables, if [`Config::check_exposure`] allows it.
async fn bind_exposed_socket(
    config: &Config,
    address: &str,
    requires_token: bool,
) -> Result<ServerSocket> {
    let address = resolve_address(address).await?;
    config.check_exposure(address, requires_token)?;
    let socket = ServerSocket::bind(address).await?;
    if !requires_token && !address.ip().is_loopback() {
        tracing::warn!(
            "there is no token, so anyone who can reach {} has every permission; set TUNNEL_TOKEN",
            socket.local_address
        );
    }
    Ok(socket)
}

/// Checks that every store can hold tables. A store that rejects writes, such as a backup, need only
/// be readable: it is verified again before its first commit.
async fn verify_stores(stores: &StoreRegistry) -> Result<()> {
    let mut write_errors = Vec::new();
    for (_, store) in stores.iter() {
        match store.verify_conditional_writes().await {
            Err(error) if error.kind() == ErrorKind::Storage => write_errors.push(error),
            result => result?,
        }
    }
    stores.ensure_format_record().await?;
    for error in write_errors {
        stores.probe_stores().await.map_err(|_| error.clone())?;
        tracing::warn!(%error, "a store rejects writes, so its tables are read-only");
    }
    Ok(())
}
