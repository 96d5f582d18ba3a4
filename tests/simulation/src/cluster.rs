//! Three replicas with skewed clocks. A replica that crashes is replaced by one with empty caches.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tunnel_client::Client;
use tunnel_server::{Config, Environment, Server};
use tunnel_store::Store;
use tunnel_types::{Error, ErrorKind, Result, SessionId, error};

use crate::context::SimulationContext;
use crate::store::{FaultyStore, Objects};

/// The home store, and one additional store.
pub(crate) const STORE_NAMES: [&str; 2] = ["home", "cold"];
pub(crate) const SESSION_TIMEOUT_MILLIS: u64 = 1_200_000;
/// The maximum difference between a replica's clock and the stores' clock.
pub(crate) const MAX_CLOCK_SKEW_MILLIS: i64 = 60_000;
const REPLICA_COUNT: usize = 3;

/// Returns whether an injected fault can cause `error`, so that it says nothing about the request.
pub(crate) fn is_transient_error(error: &Error) -> bool {
    error.is_retryable() || matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Storage)
}

struct SkewedEnvironment {
    context: Arc<SimulationContext>,
    skew_millis: i64,
}

impl Environment for SkewedEnvironment {
    fn now_millis(&self) -> i64 {
        self.context.clock.now_millis() + self.skew_millis
    }

    fn generate_random(&self) -> u128 {
        self.context.rng.generate_u128()
    }

    fn generate_session_id(&self) -> SessionId {
        // As in a version 7 UUID, the top 48 bits are the timestamp.
        SessionId((self.now_millis() as u128) << 80 | self.generate_random() >> 48)
    }
}

#[derive(Clone)]
pub(crate) struct Replica {
    pub(crate) server: Server,
    pub(crate) routes: Routes,
    /// Cancelled when the replica crashes.
    pub(crate) crash_token: CancellationToken,
}

pub(crate) struct Cluster {
    pub(crate) context: Arc<SimulationContext>,
    /// The content of each store, in the order of [`STORE_NAMES`].
    pub(crate) store_objects: [Arc<Mutex<Objects>>; 2],
    /// The first content of every key that was ever written, in either store.
    pub(crate) first_writes: Arc<Mutex<Objects>>,
    /// Shared with every [`FaultyStore`].
    writes_per_fault: Arc<AtomicU64>,
    /// The value of `writes_per_fault` while faults are enabled.
    enabled_writes_per_fault: u64,
    /// For each store, the time until which its disk is full.
    full_until_millis: [Arc<AtomicI64>; 2],
    replicas: Mutex<[Option<Replica>; REPLICA_COUNT]>,
    next_replica_id: AtomicU64,
}

impl Cluster {
    pub(crate) fn new(context: Arc<SimulationContext>) -> Self {
        let writes_per_fault = context.rng.choose(&[0, 5, 10, 20, 50]);
        Self {
            writes_per_fault: Arc::new(writes_per_fault.into()),
            enabled_writes_per_fault: writes_per_fault,
            full_until_millis: Default::default(),
            context,
            store_objects: Default::default(),
            first_writes: Arc::default(),
            replicas: Mutex::default(),
            next_replica_id: AtomicU64::new(0),
        }
    }

    /// Makes every write to every store fail for `duration_millis`.
    pub(crate) fn fill_disks(&self, duration_millis: i64) {
        let end_millis = self.context.clock.now_millis() + duration_millis;
        for full_until_millis in &self.full_until_millis {
            full_until_millis.fetch_max(end_millis, Ordering::Relaxed);
        }
    }

    pub(crate) fn enable_faults(&self) {
        self.writes_per_fault
            .store(self.enabled_writes_per_fault, Ordering::Relaxed);
    }

    pub(crate) fn disable_faults(&self) {
        self.writes_per_fault.store(0, Ordering::Relaxed);
    }

    pub(crate) fn has_faults(&self) -> bool {
        self.writes_per_fault.load(Ordering::Relaxed) != 0
    }

    pub(crate) fn snapshot_stores(&self) -> [Objects; 2] {
        let stores = self.store_objects.each_ref();
        stores.map(|objects| objects.lock().clone())
    }

    /// Replaces the content of the stores, and leaves the replicas running.
    pub(crate) fn restore_stores(&self, backup: [Objects; 2]) {
        for (objects, backup_objects) in self.store_objects.iter().zip(backup) {
            *objects.lock() = backup_objects;
        }
    }

    /// Returns a client of a new replica, which has empty caches.
    pub(crate) async fn start_cold_client(&self) -> Result<Client> {
        Ok(Client::in_process(self.start_replica().await?.routes))
    }

    async fn start_replica(&self) -> Result<Replica> {
        let crash_token = CancellationToken::new();
        let replica_id = self.next_replica_id.fetch_add(1, Ordering::Relaxed);
        let connect_store = |store_index: usize| -> Arc<dyn Store> {
            Arc::new(FaultyStore {
                name: STORE_NAMES[store_index],
                objects: self.store_objects[store_index].clone(),
                first_writes: self.first_writes.clone(),
                context: self.context.clone(),
                writes_per_fault: self.writes_per_fault.clone(),
                full_until_millis: self.full_until_millis[store_index].clone(),
                replica_id,
                crash_token: crash_token.clone(),
            })
        };
        let rng = &self.context.rng;
        let large_skew_millis =
            rng.generate_below(2 * MAX_CLOCK_SKEW_MILLIS as u64) as i64 - MAX_CLOCK_SKEW_MILLIS;
        let environment = Arc::new(SkewedEnvironment {
            context: self.context.clone(),
            skew_millis: rng.choose(&[0, large_skew_millis / 100, large_skew_millis]),
        });
        let mut config = Config::default();
        config.limits.session_seconds = (SESSION_TIMEOUT_MILLIS / 1000) as u32;
        // A few files and seconds suffice for a background compaction.
        config.maintenance.min_file_count = 3;
        config.maintenance.interval = Duration::from_secs(2);
        let home_store = connect_store(0);
        let additional_stores = [(STORE_NAMES[1].into(), connect_store(1))].into();
        let server =
            Server::with_stores(config, home_store, additional_stores, environment).await?;
        Ok(Replica {
            routes: server.in_process(),
            server,
            crash_token,
        })
    }

    /// Returns a random replica, which is restarted first if it has crashed.
    pub(crate) async fn select_replica(&self) -> Result<Replica> {
        let index = self.context.rng.generate_below(REPLICA_COUNT as u64) as usize;
        let existing_replica = self.replicas.lock()[index].clone();
        let replica = match existing_replica {
            Some(replica) if !replica.crash_token.is_cancelled() => replica,
            Some(_) | None => self.start_replica().await?,
        };
        self.replicas.lock()[index] = Some(replica.clone());
        Ok(replica)
    }

    /// Runs `request` on a random replica.
    pub(crate) async fn call_once<T>(
        &self,
        request: impl AsyncFnOnce(Client) -> Result<T>,
    ) -> Result<T> {
        self.call_replica(async |replica| request(Client::in_process(replica.routes)).await)
            .await
    }

    async fn call_replica<T>(&self, request: impl AsyncFnOnce(Replica) -> Result<T>) -> Result<T> {
        let replica = self.select_replica().await?;
        let crash_token = replica.crash_token.clone();
        let result = crash_token.run_until_cancelled(request(replica)).await;
        result.unwrap_or_else(|| Err(error!(Unavailable, "the replica crashed")))
    }

    /// Like [`Self::call_once`], but usually retries a transient error on another random replica.
    pub(crate) async fn call_with_retry<T>(
        &self,
        request: impl AsyncFn(Client) -> Result<T>,
    ) -> Result<T> {
        self.call_replica_with_retry(async |replica| {
            request(Client::in_process(replica.routes)).await
        })
        .await
    }

    /// Like [`Self::call_with_retry`], for an operation that has no gRPC call.
    pub(crate) async fn call_replica_with_retry<T>(
        &self,
        request: impl AsyncFn(Replica) -> Result<T>,
    ) -> Result<T> {
        let max_attempts = self.context.rng.choose(&[1, 8, 8, 8]);
        for _ in 0..max_attempts {
            match self.call_replica(&request).await {
                Err(error) if is_transient_error(&error) => {}
                result => return result,
            }
        }
        Err(error!(
            Unavailable,
            "no replica responded in {max_attempts} attempts"
        ))
    }
}
