//! Shares plans among download sessions, within a bound on their memory.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tunnel_runtime::MemoryPool;
use tunnel_table::retention::{is_snapshot_retained, read_watermark};
use tunnel_table::{Catalog, FilterResources, Location, ScanPlan, Snapshot, Table, plan_changes};
use tunnel_types::limits::MIB;
use tunnel_types::{PartitionValues, Result, Schema, Target, bail};

use super::keyed_lock::KeyedLock;
use super::plan::{DownloadPlan, PlanDraft, attribute_to_vacuum};
use super::request::PlanOptions;

/// Unused plans are evicted beyond this total size. The newest plan is kept whatever its size.
const MAX_CACHED_BYTES: usize = 128 * MIB;
const MAX_CACHED_PLANS: usize = 256;
/// The part of [`MAX_CACHED_BYTES`] that the row bitmaps of all plans may occupy, in use or not.
const MAX_BITMAP_BYTES: usize = MAX_CACHED_BYTES / 2;
/// The memory for the values that all plans retain from evaluating their predicates.
const MAX_VALUE_BYTES: usize = 32 * MIB;

struct CacheEntry {
    plan: Arc<DownloadPlan>,
    /// The target as it was last requested, which may be unresolved.
    requested_target: Target,
    /// The table's latest snapshot when the plan was last compared with the log.
    validated_at: Weak<Snapshot>,
}

pub(super) struct PlanCache {
    /// From the least to the most recently used.
    entries: Mutex<Vec<CacheEntry>>,
    snapshot_locks: KeyedLock<Location>,
    /// By fingerprint, so that concurrent requests evaluate a predicate once.
    filter_locks: KeyedLock<u64>,
    read_pool: Arc<MemoryPool>,
    bitmap_pool: MemoryPool,
    value_pool: MemoryPool,
}

impl PlanCache {
    /// Predicates are evaluated with memory from `read_pool`.
    pub(super) fn new(read_pool: Arc<MemoryPool>) -> Self {
        Self {
            entries: Mutex::default(),
            snapshot_locks: KeyedLock::new(),
            filter_locks: KeyedLock::new(),
            read_pool,
            bitmap_pool: MemoryPool::new((MAX_BITMAP_BYTES / MIB) as u32),
            value_pool: MemoryPool::new((MAX_VALUE_BYTES / MIB) as u32),
        }
    }

    /// Returns the cached plan that has `fingerprint`. `target` must be resolved.
    fn find_plan(
        &self,
        location: &Location,
        version: u64,
        target: &Target,
        fingerprint: u64,
    ) -> Option<Arc<DownloadPlan>> {
        self.use_entry(location, version, |entry| {
            entry.plan.fingerprint == fingerprint && entry.plan.target() == target
        })
    }

    /// Returns the plan of an existing session, from the cache or else from the log. Returns `None` if
    /// there is no log at `location`, or if its plan no longer has `fingerprint`.
    pub(super) async fn restore_plan(
        &self,
        catalog: &Catalog,
        location: &Location,
        version: u64,
        target: &Target,
        options: &PlanOptions,
        fingerprint: Option<u64>,
    ) -> Result<Option<Arc<DownloadPlan>>> {
        if let Some(fingerprint) = fingerprint
            && let Some(plan) = self.find_plan(location, version, target, fingerprint)
        {
            return Ok(Some(plan));
        }
        let Some(table) = open_location(catalog, location).await? else {
            return Ok(None);
        };
        let plan = self.load_plan(&table, version, target, options).await?;
        let is_unchanged = fingerprint.is_none_or(|expected| expected == plan.fingerprint);
        Ok(is_unchanged.then_some(plan))
    }

    /// Returns the plan of `version` of `target`, as the log of `table` now defines it.
    ///
    /// # Errors
    ///
    /// `NotFound` if the version does not exist, `Unavailable` if the plans of other earlier versions
    /// are in use and fill the cache, and the errors of resolving the target, of reading the log and
    /// of applying the predicate.
    pub(super) async fn load_plan(
        &self,
        table: &Table,
        version: u64,
        target: &Target,
        options: &PlanOptions,
    ) -> Result<Arc<DownloadPlan>> {
        let Table {
            log,
            snapshot: latest,
        } = table;
        let validated_at = Arc::downgrade(latest);
        let find_validated_plan = || {
            self.use_entry(log.location(), version, |entry| {
                entry.validated_at.ptr_eq(&validated_at)
                    && (entry.requested_target == *target || entry.plan.target() == target)
                    && entry.plan.options == *options
            })
        };
        if let Some(plan) = find_validated_plan() {
            return Ok(plan);
        }
        // Planning changes may load the snapshot at which their range starts.
        let oldest_version = (options.change_range).map_or(version, |range| range.since_version);
        let mut _lock = self.lock_earlier_versions(table, oldest_version).await;
        if let Some(plan) = find_validated_plan() {
            return Ok(plan);
        }
        let draft = {
            let snapshot = log.load_snapshot(latest.clone(), version).await?;
            let target = target.clone().resolve(snapshot.schema())?;
            let scan_plan = match options.change_range {
                // Boxed to keep the future of the common case small.
                Some(range) => Box::pin(plan_changes(log, &snapshot, target, range)).await?,
                None => ScanPlan::new(log.clone(), &snapshot, target)?,
            };
            PlanDraft::new(log.clone(), latest, &snapshot, scan_plan, options.clone())
        };
        if options.predicate.is_some() {
            // The evaluation may take long, and no longer needs the snapshot.
            _lock = None;
            _lock = Some(self.filter_locks.lock_key(draft.fingerprint).await);
        }
        let plan = match self.find_plan(log.location(), version, draft.target(), draft.fingerprint)
        {
            Some(plan) => plan,
            None => {
                self.evict_unused_bitmaps();
                self.release_unused_values();
                let resources = FilterResources {
                    read_pool: &self.read_pool,
                    bitmap_pool: &self.bitmap_pool,
                    value_pool: &self.value_pool,
                };
                match draft.complete_plan(latest, resources).await {
                    Ok(plan) => Arc::new(plan),
                    Err(error) => {
                        return Err(attribute_to_vacuum(
                            error,
                            log,
                            &target.table,
                            version,
                            options.change_range,
                        )
                        .await);
                    }
                }
            }
        };
        self.insert_entry(CacheEntry {
            plan: plan.clone(),
            requested_target: target.clone(),
            validated_at,
        })?;
        Ok(plan)
    }

    /// Like [`is_snapshot_retained`], but loads the snapshot only if it is below the watermark.
    pub(super) async fn is_version_retained(&self, table: &Table, version: u64) -> Result<bool> {
        if version >= read_watermark(&table.log).await? {
            return Ok(true);
        }
        let _lock = self.lock_earlier_versions(table, version).await;
        let snapshot = table
            .log
            .load_snapshot(table.snapshot.clone(), version)
            .await?;
        is_snapshot_retained(&table.log, &snapshot).await
    }

    /// Returns the schema and the partitions of `version`.
    pub(super) async fn list_partitions(
        &self,
        table: &Table,
        version: u64,
    ) -> Result<(Schema, Vec<PartitionValues>)> {
        let _lock = self.lock_earlier_versions(table, version).await;
        let snapshot = table
            .log
            .load_snapshot(table.snapshot.clone(), version)
            .await?;
        let partitions = Vec::from_iter(snapshot.list_partitions()?);
        Ok((snapshot.schema().clone(), partitions))
    }

    /// Limits a table to one earlier snapshot in memory, each being as large as the latest. The
    /// latest version needs no lock.
    async fn lock_earlier_versions(
        &self,
        table: &Table,
        version: u64,
    ) -> Option<OwnedMutexGuard<()>> {
        if version >= table.snapshot.version() {
            return None;
        }
        let location = table.log.location().clone();
        Some(self.snapshot_locks.lock_key(location).await)
    }

    /// Evicts filtered plans that are not in use, until half of the bitmap pool is free.
    fn evict_unused_bitmaps(&self) {
        self.entries.lock().retain(|entry| {
            self.bitmap_pool.reserved_bytes() <= MAX_BITMAP_BYTES / 2
                || entry.plan.options.predicate.is_none()
                || Arc::strong_count(&entry.plan) > 1
        });
    }

    /// Releases the values of plans that are not in use, until half of the value pool is free. A plan
    /// in use keeps them, because a stream must encode a slice the same way each time.
    fn release_unused_values(&self) {
        for entry in self.entries.lock().iter() {
            if self.value_pool.reserved_bytes() <= MAX_VALUE_BYTES / 2 {
                break;
            }
            if Arc::strong_count(&entry.plan) == 1 {
                entry.plan.scan_plan.release_values();
            }
        }
    }

    /// Returns the plan of a matching entry, and marks it as the most recently used.
    fn use_entry(
        &self,
        location: &Location,
        version: u64,
        predicate: impl Fn(&CacheEntry) -> bool,
    ) -> Option<Arc<DownloadPlan>> {
        let mut entries = self.entries.lock();
        let index = entries.iter().rposition(|entry| {
            entry.plan.version == version
                && entry.plan.log.location() == location
                && predicate(entry)
        })?;
        entries[index..].rotate_left(1);
        entries.last().map(|entry| entry.plan.clone())
    }

    fn insert_entry(&self, new_entry: CacheEntry) -> Result<()> {
        let mut entries = self.entries.lock();
        if let Some(entry) = entries
            .iter_mut()
            .find(|entry| Arc::ptr_eq(&entry.plan, &new_entry.plan))
        {
            *entry = new_entry;
            return Ok(());
        }
        let mut plan_count = entries.len() + 1;
        let mut total_bytes = new_entry.plan.size_bytes;
        total_bytes += entries
            .iter()
            .map(|entry| entry.plan.size_bytes)
            .sum::<usize>();
        entries.retain(|entry| {
            let is_full = total_bytes > MAX_CACHED_BYTES || plan_count > MAX_CACHED_PLANS;
            let is_evicted = is_full && Arc::strong_count(&entry.plan) == 1;
            if is_evicted {
                total_bytes -= entry.plan.size_bytes;
                plan_count -= 1;
            }
            !is_evicted
        });
        let unshared_bytes: usize = entries.iter().map(|entry| entry.plan.unshared_bytes).sum();
        let new_bytes = new_entry.plan.unshared_bytes;
        // A small plan is always admitted: the stream limit bounds how many are in use.
        if unshared_bytes > 0
            && new_bytes > MAX_CACHED_BYTES / MAX_CACHED_PLANS
            && unshared_bytes + new_bytes > MAX_CACHED_BYTES
        {
            bail!(
                Unavailable,
                "the server is at its limit of {} MiB for the file lists of earlier versions that are being read; retry when those downloads have ended",
                MAX_CACHED_BYTES / MIB
            );
        }
        entries.push(new_entry);
        Ok(())
    }
}

/// Loads the log at `location`, even if a fence has ended it. Returns `None` if there is no log.
pub(super) async fn open_location(catalog: &Catalog, location: &Location) -> Result<Option<Table>> {
    let log = catalog.get_log(location)?;
    let latest = log.find_latest_snapshot().await?;
    Ok(latest.map(|snapshot| Table { log, snapshot }))
}
