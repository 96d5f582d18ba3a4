//! Resolves table names to logs, follows the fences of moved tables, and caches both.

mod listing;
mod lookup;
pub(crate) mod records;
mod registration;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio_util::task::TaskTracker;
use tunnel_types::{Error, ErrorKind, Result, TableName, error};

use self::records::{CatalogRecord, RecordSequence, SequenceHead};
pub use self::registration::NewTable;
use crate::delta::actions::Fence;
use crate::delta::location::Location;
use crate::delta::log::Log;
use crate::delta::snapshot::Snapshot;
use crate::delta::txn_expiry::TxnExpiry;
use crate::environment::Environment;
use crate::stores::{HOME_STORE, StoreRegistry};

/// Above this many cached logs, those not in use are evicted.
const MAX_CACHED_LOGS: usize = 1024;

/// A log, and its latest snapshot at the time of loading.
#[derive(Clone)]
pub struct Table {
    /// The table's log.
    pub log: Arc<Log>,
    /// A snapshot of `log`.
    pub snapshot: Arc<Snapshot>,
}

/// The state of a name once its records agree with the fences in the logs.
pub(crate) struct ReconciledName {
    pub(crate) live_table: Option<Table>,
    pub(crate) head: SequenceHead,
}

/// Returns the `NotFound` error for a table that does not exist.
pub fn build_table_not_found_error(name: &TableName) -> Error {
    error!(
        NotFound,
        "there is no table {name}; SHOW TABLES lists the tables, and CREATE TABLE or `create` creates one"
    )
}

/// One replica's view of all tables.
pub struct Catalog {
    stores: StoreRegistry,
    environment: Arc<dyn Environment>,
    background_tasks: TaskTracker,
    txn_expiry: Option<Arc<dyn TxnExpiry>>,
    /// Each name's location, and the number of the record that has it. An item is valid until the
    /// log at its location has a fence, another record follows, or a restored backup lacks the record.
    locations: Mutex<HashMap<TableName, (Location, u64)>>,
    logs: Mutex<HashMap<Location, Arc<Log>>>,
    commit_conflict_count: AtomicU64,
}

impl Catalog {
    /// Creates a catalog with empty caches. Checkpoints are written on `background_tasks`.
    pub fn new(
        stores: StoreRegistry,
        environment: Arc<dyn Environment>,
        background_tasks: TaskTracker,
    ) -> Self {
        Self {
            stores,
            environment,
            background_tasks,
            txn_expiry: None,
            locations: Mutex::default(),
            logs: Mutex::default(),
            commit_conflict_count: AtomicU64::new(0),
        }
    }

    /// Makes checkpoints omit the `txn`s that `txn_expiry` selects.
    pub fn with_txn_expiry(self, txn_expiry: Arc<dyn TxnExpiry>) -> Self {
        Self {
            txn_expiry: Some(txn_expiry),
            ..self
        }
    }

    pub(crate) fn txn_expiry(&self) -> Option<&Arc<dyn TxnExpiry>> {
        self.txn_expiry.as_ref()
    }

    /// The replica's stores.
    pub fn stores(&self) -> &StoreRegistry {
        &self.stores
    }

    /// The replica's clock and source of randomness.
    pub fn environment(&self) -> &Arc<dyn Environment> {
        &self.environment
    }

    /// How often a commit under a [`CommitLock`](crate::CommitLock) has lost the race for a log entry.
    pub fn commit_conflict_count(&self) -> u64 {
        self.commit_conflict_count.load(Relaxed)
    }

    pub(crate) fn record_commit_conflict(&self) {
        self.commit_conflict_count.fetch_add(1, Relaxed);
    }

    /// The tasks that the replica completes before it exits.
    pub fn background_tasks(&self) -> &TaskTracker {
        &self.background_tasks
    }

    /// Returns the replica's shared log for `location`. Does no I/O.
    ///
    /// # Errors
    ///
    /// Returns an error of [`StoreRegistry::resolve_store`].
    pub fn get_log(&self, location: &Location) -> Result<Arc<Log>> {
        let store = self.stores.resolve_store(location)?;
        let mut logs = self.logs.lock();
        if logs.len() > MAX_CACHED_LOGS {
            logs.retain(|_, log| Arc::strong_count(log) > 1);
        }
        let log = logs.entry(location.clone()).or_insert_with(|| {
            Arc::new(Log::new(location.clone(), store, self.environment.clone()))
        });
        Ok(log.clone())
    }

    /// Returns a log for `location` that shares no cached state, for reading only.
    ///
    /// # Errors
    ///
    /// Returns an error of [`StoreRegistry::resolve_store`].
    pub fn open_uncached_log(&self, location: Location) -> Result<Arc<Log>> {
        let store = self.stores.resolve_store(&location)?;
        Ok(Arc::new(Log::new(
            location,
            store,
            self.environment.clone(),
        )))
    }

    /// Loads the table that was at `location`, following its moves. It may have been dropped.
    ///
    /// Any fence of an attached table counts as a drop, since it names another deployment's store.
    ///
    /// # Errors
    ///
    /// Returns an error of [`Self::get_log`] or [`Log::load_latest_snapshot`].
    pub async fn resolve_location(&self, location: &Location) -> Result<Table> {
        let mut log = self.get_log(location)?;
        loop {
            let snapshot = log.load_latest_snapshot().await?;
            match snapshot.fence() {
                Some(Fence::Moved(destination)) if !location.is_attached() => {
                    log = self.get_log(destination)?;
                }
                Some(Fence::Moved(_) | Fence::Dropped) | None => {
                    return Ok(Table { log, snapshot });
                }
            }
        }
    }

    /// Loads the table called `name`.
    ///
    /// # Errors
    ///
    /// Returns `NotFound` if there is no such table, or an error of [`Self::find_table`].
    pub async fn load_table(&self, name: &TableName) -> Result<Table> {
        self.find_table(name)
            .await?
            .ok_or_else(|| build_table_not_found_error(name))
    }

    /// Loads the table called `name`, or returns `None` if there is none.
    ///
    /// # Errors
    ///
    /// Returns `Damaged` for a corrupt catalog record, or an error of [`Self::resolve_location`].
    pub async fn find_table(&self, name: &TableName) -> Result<Option<Table>> {
        if let Some((location, record_number)) = self.get_cached_location(name) {
            let (table, is_last_record) = tokio::join!(
                self.resolve_location(&location),
                self.is_last_record(name, &location, record_number)
            );
            match table {
                Ok(table) => {
                    if table.snapshot.fence().is_none()
                        && *table.log.location() == location
                        && is_last_record?
                    {
                        return Ok(Some(table));
                    }
                }
                // An error falls back to the records: the table may have moved out of a store that
                // is now closed. That must not repeat the retries on a store that is unavailable.
                Err(error) => {
                    if error.is_retryable()
                        && (location.store == HOME_STORE
                            || self.read_recorded_location(name).await? == Some(location))
                    {
                        return Err(error);
                    }
                }
            }
        }
        match self.reconcile_name(name).await {
            // A read-only store cannot record a fence, which does not prevent following it.
            Err(error) if error.kind() == ErrorKind::Storage => {
                let Some(location) = self.read_recorded_location(name).await? else {
                    return Ok(None);
                };
                let table = self.resolve_location(&location).await?;
                Ok(table.snapshot.fence().is_none().then_some(table))
            }
            result => Ok(result?.live_table),
        }
    }

    /// Returns the location in the last record of `name`, unless that is of a dropped table. Uses no
    /// cache, follows no fence and writes nothing.
    ///
    /// # Errors
    ///
    /// Returns `Damaged` for a corrupt catalog record, or the store's error.
    pub async fn read_recorded_location(&self, name: &TableName) -> Result<Option<Location>> {
        let head = self.open_sequence(name).read_head().await?;
        Ok(head.live_record.map(|record| record.location))
    }

    /// Returns the location that `name` last resolved to, and the number of its record.
    fn get_cached_location(&self, name: &TableName) -> Option<(Location, u64)> {
        self.locations.lock().get(name).cloned()
    }

    /// Returns whether record `number`, which had `location`, is still the last of `name`.
    async fn is_last_record(
        &self,
        name: &TableName,
        location: &Location,
        number: u64,
    ) -> Result<bool> {
        let sequence = self.open_sequence(name);
        // A log in the home store is rolled back together with the records, so only another log
        // needs this request.
        let has_location = async {
            if location.store == HOME_STORE {
                return Ok(true);
            }
            let record = sequence.read_record(number).await?;
            Ok(record.is_some_and(|record| record.location == *location))
        };
        let (has_location, next_record) =
            tokio::try_join!(has_location, sequence.read_record(number + 1))?;
        Ok(has_location && next_record.is_none())
    }

    pub(crate) fn open_sequence(&self, name: &TableName) -> RecordSequence<'_> {
        RecordSequence::new(&**self.stores.home(), Some(name))
    }

    /// Like [`Self::reconcile_name`], but aborts an undecided claim, so that a record may follow.
    pub(crate) async fn reconcile_name_for_write(
        &self,
        name: &TableName,
    ) -> Result<ReconciledName> {
        loop {
            let reconciled = self.reconcile_name(name).await?;
            match &reconciled.head.undecided_claim {
                Some(claim) => self.open_sequence(name).abort_claim(claim).await?,
                None => return Ok(reconciled),
            }
        }
    }

    /// Appends records for `name` until the last agrees with the fences in the logs.
    pub(crate) async fn reconcile_name(&self, name: &TableName) -> Result<ReconciledName> {
        let head = self.open_sequence(name).read_head().await?;
        self.reconcile_head(name, head).await
    }

    async fn reconcile_head(
        &self,
        name: &TableName,
        mut head: SequenceHead,
    ) -> Result<ReconciledName> {
        let sequence = self.open_sequence(name);
        while let Some(record) = &head.live_record {
            let table = self.resolve_location(&record.location).await?;
            let location = table.log.location().clone();
            let is_dropped = table.snapshot.fence().is_some();
            if !is_dropped && location == record.location {
                let cached_location = (location, head.next_number - 1);
                self.locations.lock().insert(name.clone(), cached_location);
                return Ok(ReconciledName {
                    live_table: Some(table),
                    head,
                });
            }
            let next_record = CatalogRecord {
                is_dropped,
                ..CatalogRecord::new_live(&record.table_id, &location)
            };
            sequence
                .record_fence(head.next_number, &next_record)
                .await?;
            head = sequence.read_head().await?;
        }
        self.locations.lock().remove(name);
        Ok(ReconciledName {
            live_table: None,
            head,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_fixtures::TableFixture;
    use crate::{FileCopier, Operation, Transaction, ddl, format_entry_key};

    async fn read_catalog_record(catalog: &Catalog, number: u64) -> String {
        let key = format!("_tunnel/catalog/shop/orders/{number:010}.json");
        let body = catalog.stores().home().get(&key).await.unwrap().unwrap();
        String::from_utf8(body.into()).unwrap()
    }

    #[tokio::test]
    async fn stored_format_is_stable() {
        let fixture = TableFixture::new().await;
        let expected = r#"{"id":"00000000-0000-4000-8000-000000000000","location":{"store":"home","folder":"shop/orders-00000000000040008000000000000000"},"dropped":false}"#;
        assert_eq!(read_catalog_record(&fixture.catalog, 0).await, expected);
    }

    #[tokio::test]
    async fn drop_fence_invalidates_the_cache_of_another_replica() {
        let fixture = TableFixture::new().await;
        let location = fixture.load_table().await.log.location().clone();
        ddl::write_drop_fence(&fixture.open_replica().await, &location, "bob")
            .await
            .unwrap();
        assert!(
            fixture
                .catalog
                .find_table(&fixture.name)
                .await
                .unwrap()
                .is_none()
        );
        assert!(
            read_catalog_record(&fixture.catalog, 1)
                .await
                .ends_with(r#""dropped":true}"#)
        );
        assert_eq!(
            fixture.catalog.list_live_names(|_| true).await,
            Ok(Vec::new())
        );
        assert_eq!(
            fixture.catalog.list_all_names().await,
            Ok(vec![fixture.name.clone()])
        );
    }

    #[tokio::test]
    async fn move_fence_redirects_the_name() {
        let fixture = TableFixture::new().await;
        let catalog = &fixture.catalog;
        let table = fixture.load_table().await;
        let source = table.log.location().clone();
        let destination = catalog
            .allocate_table(&fixture.name, "")
            .await
            .unwrap()
            .location;
        let destination_log = catalog.get_log(&destination).unwrap();
        let memory_pool = tunnel_runtime::MemoryPool::new(1);
        let copier = FileCopier::new(&table.log, &destination_log, &memory_pool, None);
        assert_eq!(copier.copy_log_file(&format_entry_key(0)).await, Ok(true));
        let operation = Operation::MoveTable {
            destination: destination.clone(),
        };
        let _ = Transaction::begin_without_lock(table, operation, "alice")
            .commit()
            .await
            .unwrap();

        assert_eq!(fixture.load_table().await.log.location(), &destination);
        assert_eq!(
            catalog.list_locations(&fixture.name).await,
            Ok(vec![source, destination])
        );
    }
}
