//! One replica: constructs the services and connects them to the front ends.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tunnel_runtime::MemoryPool;
use tunnel_store::{Store, open_store};
use tunnel_table::{Catalog, Environment, StoreRegistry, SystemEnvironment};
use tunnel_types::Result;

use crate::auth::{Authenticator, SigningKey, TokenRepository};
use crate::config::{Config, Limits, MaintenanceConfig};
use crate::frontend::auth_layer::AuthPolicy;
use crate::frontend::dispatch::CallDispatcher;
use crate::frontend::http::call::HttpContext;
use crate::frontend::http::handler::HttpHandler;
use crate::frontend::listener::{Listener, ListenerOptions};
use crate::frontend::maxcompute::context::MaxComputeContext;
use crate::frontend::maxcompute::router::MaxComputeRouter;
use crate::frontend::routes::{Routes, build_routes};
use crate::metrics::{Metrics, SampledMetrics};
use crate::service::ddl::DdlService;
use crate::service::download::lease::LeaseManager;
use crate::service::download::{DownloadService, RangeReader};
use crate::service::maintenance::background::BackgroundMaintenance;
use crate::service::maintenance::{MaintenanceService, SessionTxnExpiry};
use crate::service::migration::MigrationService;
use crate::service::registry::Services;
use crate::service::session_quota::SessionQuota;
use crate::service::small_upload::SmallUploadService;
use crate::service::stream::{Appender, StreamService, WriteResources};
use crate::service::sweeper::PeriodicSweeper;
use crate::service::token::TokenService;
use crate::service::upload::missing_commits::MissingCommitDetector;
use crate::service::upload::sweeper::UploadSweeper;
use crate::service::upload::{
    AttemptComparator, BlockReceiver, BlockWriter, Committer, Publisher, SessionFinalizer,
    SessionRepository, UploadService,
};
use crate::stream_limiter::StreamLimiter;

/// One replica. Clones share its caches and limits.
#[derive(Clone)]
pub struct Server {
    config: Arc<Config>,
    catalog: Arc<Catalog>,
    pub(crate) authenticator: Arc<Authenticator>,
    metrics: Arc<Metrics>,
    pub(crate) services: Services,
    /// Work that must end before the process exits.
    background_tasks: TaskTracker,
}

impl Server {
    /// Opens the stores that `config` names. Nothing is written until a call needs it.
    ///
    /// # Errors
    ///
    /// `Invalid` for a malformed store location, and otherwise as [`Self::with_stores`].
    pub async fn open(config: Config) -> Result<Self> {
        let mut additional_stores = BTreeMap::new();
        for (name, location) in &config.stores {
            additional_stores.insert(name.clone(), open_store(location).await?);
        }
        let home_store = open_store(&config.store).await?;
        Self::with_stores(
            config,
            home_store,
            additional_stores,
            Arc::new(SystemEnvironment),
        )
        .await
    }

    /// Creates a replica with the given stores, instead of those that `config` names, and with
    /// `environment` as its clock and source of randomness.
    ///
    /// # Errors
    ///
    /// `Invalid` for an invalid store name, `Unsupported` if the home store has a newer format
    /// version, and the store's error if its format record cannot be read.
    pub async fn with_stores(
        config: Config,
        home_store: Arc<dyn Store>,
        additional_stores: BTreeMap<String, Arc<dyn Store>>,
        environment: Arc<dyn Environment>,
    ) -> Result<Self> {
        let background_tasks = TaskTracker::new();
        let token_repository = Arc::new(TokenRepository::new(home_store.clone()));
        let signing_key = SigningKey(config.signing_key.clone());
        let authenticator = Authenticator::new(
            token_repository.clone(),
            environment.clone(),
            config.admin_token.as_deref(),
            signing_key.clone(),
        );
        let txn_expiry = Arc::new(SessionTxnExpiry {
            home_store: home_store.clone(),
        });
        let stores = StoreRegistry::open(home_store, additional_stores).await?;
        let catalog =
            Catalog::new(stores, environment, background_tasks.clone()).with_txn_expiry(txn_expiry);
        let builder = ServiceBuilder::new(&config, Arc::new(catalog), Arc::new(authenticator));
        Ok(Self {
            services: builder.build_services(token_repository, signing_key, &config.maintenance),
            catalog: builder.catalog,
            authenticator: builder.authenticator,
            metrics: builder.metrics,
            config: Arc::new(config),
            background_tasks,
        })
    }

    /// Returns the gRPC services for a client in this process. Such a client has the stores' own
    /// credentials, so it gets every permission without a token.
    pub fn in_process(&self) -> Routes {
        self.build_routes(AuthPolicy::TrustLocalCallers)
    }

    /// Checks that the configuration is safe to serve, and binds its addresses. From then on, the
    /// replica accesses no table outside its stores, even for a client in this process.
    ///
    /// # Errors
    ///
    /// `Invalid` if an address does not resolve or [`Config::check_exposure`] rejects it, `Tls` for
    /// unusable certificates, `Storage` if an address cannot be bound, and a store's error if it is
    /// unreachable or does not support conditional writes.
    pub async fn listen(&self) -> Result<Listener> {
        self.bind_listener(None).await
    }

    /// Like [`Self::listen`], and `handler` answers the requests at [`Config::http_listen`].
    ///
    /// # Errors
    ///
    /// Those of [`Self::listen`].
    pub async fn listen_with_http(&self, handler: Arc<dyn HttpHandler>) -> Result<Listener> {
        self.bind_listener(Some(handler)).await
    }

    /// Returns the configuration.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Creates a pool for a front end in another crate. The metrics include its reservations.
    pub fn create_memory_pool(&self, capacity_mib: u32) -> Arc<MemoryPool> {
        let pool = Arc::new(MemoryPool::new(capacity_mib));
        self.metrics.frontend_memory_pools.lock().push(pool.clone());
        pool
    }

    async fn bind_listener(&self, http_handler: Option<Arc<dyn HttpHandler>>) -> Result<Listener> {
        self.catalog.stores().deny_external_locations();
        let routes = self.build_routes(AuthPolicy::Authenticate(self.authenticator.clone()));
        let http_context = HttpContext {
            routes: routes.clone().prepare(),
            authenticator: self.authenticator.clone(),
            dispatcher: self.build_dispatcher(),
            request_limiter: StreamLimiter::new(self.config.limits.streams as usize),
            allows_any_host: self.config.insecure,
        };
        let options = ListenerOptions {
            routes,
            http_handler,
            maxcompute_handler: self.build_maxcompute_handler().await?,
            http_context: Arc::new(http_context),
            catalog: self.catalog.clone(),
            metrics: self.metrics.clone(),
            sweeper: self.services.sweeper.clone(),
            shutdown_signal: self.services.streams.shutdown_signal.clone(),
            background_tasks: self.background_tasks.clone(),
        };
        Listener::bind(&self.config, &self.authenticator, options).await
    }

    async fn build_maxcompute_handler(&self) -> Result<Option<Arc<dyn HttpHandler>>> {
        let config = &self.config;
        if config.maxcompute_listen.is_none() {
            return Ok(None);
        }
        let context = MaxComputeContext {
            services: self.services.clone(),
            catalog: self.catalog.clone(),
            authenticator: self.authenticator.clone(),
            limits: config.limits.clone(),
            memory_pool: self.create_memory_pool(config.limits.http_memory_mib / 2),
            uses_tls: config.tls.is_some() || config.behind_tls_proxy,
            time_zone: config.maxcompute_time_zone.clone(),
        };
        Ok(Some(Arc::new(MaxComputeRouter::new(context).await?)))
    }

    /// Waits for the commits, clean-ups and checkpoints that are in progress.
    pub async fn wait_for_background_tasks(&self) {
        self.background_tasks.close();
        self.background_tasks.wait().await;
    }

    fn build_dispatcher(&self) -> CallDispatcher {
        CallDispatcher {
            metrics: self.metrics.clone(),
            background_tasks: self.background_tasks.clone(),
        }
    }

    fn build_routes(&self, auth_policy: AuthPolicy) -> Routes {
        build_routes(
            &self.services,
            self.build_dispatcher(),
            auth_policy,
            self.config.limits.idle_timeout(),
        )
    }
}

/// Creates the resources that services share, and gives each service the ones that it uses.
struct ServiceBuilder<'a> {
    limits: &'a Limits,
    allows_local_reads: bool,
    catalog: Arc<Catalog>,
    authenticator: Arc<Authenticator>,
    write_memory_pool: Arc<MemoryPool>,
    /// Separate from the write pool, so that a download that feeds an upload never waits for it.
    read_memory_pool: Arc<MemoryPool>,
    /// Holds the rows that wait for the appender.
    buffer_memory_pool: Arc<MemoryPool>,
    stream_limiter: Arc<StreamLimiter>,
    write_stream_limiter: Arc<StreamLimiter>,
    metrics: Arc<Metrics>,
}

impl<'a> ServiceBuilder<'a> {
    fn new(config: &'a Config, catalog: Arc<Catalog>, authenticator: Arc<Authenticator>) -> Self {
        let limits = &config.limits;
        let write_memory_pool = Arc::new(limits.create_memory_pool());
        let read_memory_pool = Arc::new(limits.create_memory_pool());
        let stream_limiter = Arc::new(StreamLimiter::new(limits.streams as usize));
        let buffer_memory_pool = Arc::new(MemoryPool::new(limits.memory_mib / 2));
        let write_stream_limiter = Arc::new(StreamLimiter::for_write_streams(
            limits.write_streams as usize,
        ));
        let sample_metrics = {
            let memory_pools =
                [&write_memory_pool, &read_memory_pool, &buffer_memory_pool].map(Arc::clone);
            let limiters = [&stream_limiter, &write_stream_limiter].map(Arc::clone);
            let catalog = catalog.clone();
            move || SampledMetrics {
                reserved_bytes: memory_pools.iter().map(|pool| pool.reserved_bytes()).sum(),
                open_stream_count: limiters
                    .iter()
                    .map(|limiter| limiter.open_stream_count())
                    .sum(),
                commit_conflict_count: catalog.commit_conflict_count(),
            }
        };
        Self {
            limits,
            allows_local_reads: config.local_reads,
            catalog,
            authenticator,
            write_memory_pool,
            read_memory_pool,
            buffer_memory_pool,
            stream_limiter,
            write_stream_limiter,
            metrics: Arc::new(Metrics::new(sample_metrics)),
        }
    }

    fn build_services(
        &self,
        token_repository: Arc<TokenRepository>,
        signing_key: SigningKey,
        maintenance_config: &MaintenanceConfig,
    ) -> Services {
        let session_timeout_millis = self.limits.session_timeout_millis();
        let leases = Arc::new(LeaseManager {
            catalog: self.catalog.clone(),
            session_timeout_millis,
        });
        let upload_sweeper = Arc::new(self.build_upload_sweeper());
        let quota = Arc::new(SessionQuota::new(
            upload_sweeper.clone(),
            leases.clone(),
            self.limits,
        ));
        let maintenance =
            Arc::new(self.build_maintenance_service(leases.clone(), upload_sweeper.clone()));
        let background_maintenance = Arc::new(BackgroundMaintenance::new(
            maintenance.clone(),
            maintenance_config.clone(),
            self.metrics.clone(),
        ));
        let downloads = Arc::new(self.build_download_service(leases.clone(), quota.clone()));
        let appender = Arc::new(self.build_appender(background_maintenance.clone()));
        Services {
            small_uploads: Arc::new(SmallUploadService {
                catalog: self.catalog.clone(),
                appender: appender.clone(),
            }),
            streams: Arc::new(self.build_stream_service(appender)),
            uploads: Arc::new(self.build_upload_service(
                upload_sweeper,
                quota.clone(),
                background_maintenance.clone(),
            )),
            ddl: Arc::new(DdlService::new(
                self.catalog.clone(),
                downloads.clone(),
                leases.clone(),
                self.write_memory_pool.clone(),
            )),
            downloads,
            maintenance,
            migration: Arc::new(MigrationService {
                catalog: self.catalog.clone(),
                authenticator: self.authenticator.clone(),
                stream_limiter: self.stream_limiter.clone(),
                limits: self.limits.clone(),
            }),
            tokens: Arc::new(TokenService {
                repository: token_repository,
                signing_key,
                catalog: self.catalog.clone(),
            }),
            sweeper: Arc::new(PeriodicSweeper {
                quota,
                catalog: self.catalog.clone(),
                session_timeout_millis,
            }),
        }
    }

    fn build_appender(&self, maintenance: Arc<BackgroundMaintenance>) -> Appender {
        let resources = WriteResources {
            catalog: self.catalog.clone(),
            buffer_pool: self.buffer_memory_pool.clone(),
            write_pool: self.write_memory_pool.clone(),
            maintenance,
            metrics: self.metrics.clone(),
            max_partition_count: self.limits.partitions as usize,
        };
        Appender::new(resources, self.limits.commit_interval())
    }

    fn build_stream_service(&self, appender: Arc<Appender>) -> StreamService {
        StreamService {
            catalog: self.catalog.clone(),
            authenticator: self.authenticator.clone(),
            appender,
            limiter: self.write_stream_limiter.clone(),
            idle_timeout: self.limits.idle_timeout(),
            shutdown_signal: CancellationToken::new(),
        }
    }

    fn build_upload_sweeper(&self) -> UploadSweeper {
        let repository = Arc::new(SessionRepository {
            home_store: self.catalog.stores().home().clone(),
            environment: self.catalog.environment().clone(),
            session_timeout_millis: self.limits.session_timeout_millis(),
        });
        let finalizer = Arc::new(SessionFinalizer {
            catalog: self.catalog.clone(),
            repository: repository.clone(),
            publisher: Publisher {
                catalog: self.catalog.clone(),
                memory_pool: self.write_memory_pool.clone(),
            },
        });
        UploadSweeper::new(repository, finalizer)
    }

    fn build_upload_service(
        &self,
        sweeper: Arc<UploadSweeper>,
        quota: Arc<SessionQuota>,
        maintenance: Arc<BackgroundMaintenance>,
    ) -> UploadService {
        let repository = sweeper.repository.clone();
        let finalizer = sweeper.finalizer.clone();
        let comparator = AttemptComparator {
            catalog: self.catalog.clone(),
        };
        let max_partition_count = self.limits.partitions as usize;
        let receiver = BlockReceiver {
            authenticator: self.authenticator.clone(),
            repository: repository.clone(),
            memory_pool: self.write_memory_pool.clone(),
            metrics: self.metrics.clone(),
            idle_timeout: self.limits.idle_timeout(),
        };
        let block_writer = BlockWriter {
            catalog: self.catalog.clone(),
            repository: repository.clone(),
            finalizer: finalizer.clone(),
            comparator: comparator.clone(),
            receiver,
            stream_limiter: self.stream_limiter.clone(),
            max_partition_count,
        };
        let committer = Committer {
            catalog: self.catalog.clone(),
            repository: repository.clone(),
            finalizer: finalizer.clone(),
            comparator,
            memory_pool: self.write_memory_pool.clone(),
            max_partition_count,
        };
        UploadService {
            catalog: self.catalog.clone(),
            repository,
            finalizer,
            sweeper,
            quota,
            block_writer,
            committer,
            on_commit: Box::new(move |name, moves_channel| {
                maintenance.record_session_commit(name, moves_channel);
            }),
        }
    }

    fn build_download_service(
        &self,
        leases: Arc<LeaseManager>,
        quota: Arc<SessionQuota>,
    ) -> DownloadService {
        let range_reader = RangeReader {
            authenticator: self.authenticator.clone(),
            leases: leases.clone(),
            memory_pool: self.read_memory_pool.clone(),
            short_range_pool: MemoryPool::new(self.limits.memory_mib / 4),
            background_tasks: self.catalog.background_tasks().clone(),
            stream_limiter: self.stream_limiter.clone(),
            metrics: self.metrics.clone(),
            idle_timeout: self.limits.idle_timeout(),
            allows_local_reads: self.allows_local_reads,
        };
        DownloadService::new(self.catalog.clone(), leases, quota, range_reader)
    }

    fn build_maintenance_service(
        &self,
        leases: Arc<LeaseManager>,
        upload_sweeper: Arc<UploadSweeper>,
    ) -> MaintenanceService {
        let missing_commits = MissingCommitDetector {
            catalog: self.catalog.clone(),
            repository: upload_sweeper.repository.clone(),
        };
        MaintenanceService {
            catalog: self.catalog.clone(),
            authenticator: self.authenticator.clone(),
            leases,
            upload_sweeper,
            missing_commits: Arc::new(missing_commits),
            stream_limiter: self.stream_limiter.clone(),
            read_memory_pool: self.read_memory_pool.clone(),
            write_memory_pool: self.write_memory_pool.clone(),
        }
    }
}
