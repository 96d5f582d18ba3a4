//! Decides where the log of one location starts after a vacuum, and cleans up what precedes that.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use tunnel_store::{ObjectMeta, is_temporary_file};
use tunnel_types::{Result, TableName};

use super::entries::{commit_log_start, may_hold_deleted_values};
use super::kept::{KeptReason, KeptReport};
use super::options::VacuumSummary;
use super::policy::{compute_watermark, is_expired};
use super::usage::{FileUsage, PinnedVersions, VacuumContext};
use crate::delta::actions::Remove;
use crate::delta::listing::LogListing;
use crate::delta::log::Log;
use crate::delta::log_cleanup::{ExpiredLogFiles, LogStart, write_start_checkpoint};
use crate::delta::snapshot::Snapshot;
use crate::delta::watermark::{raise_log_watermark, read_watermarks};
use crate::retention::{FileSet, MOVE_MANIFEST_DIRECTORY};

/// Bounds the effect of a tombstone whose time is wrong on the tombstones that follow it.
const MAX_CLOCK_SKEW_MILLIS: i64 = 3_600_000;

/// The cleanup of one log, once its log watermark is raised.
pub(super) struct LogCleanup {
    /// The oldest version that the retention keeps. In a dry run it may follow the latest.
    cutoff_version: u64,
    /// What killed writers left besides data files.
    orphaned_objects: Vec<ObjectMeta>,
}

impl LogCleanup {
    /// Raises the log watermark, after committing a new latest entry if the current one must go.
    /// Returns `None` if the log cannot be cleaned up now.
    ///
    /// `file_watermark` is that of this vacuum, which has already deleted `deleted_keys`.
    pub(super) async fn prepare<U: FileUsage>(
        log: &Log,
        name: &TableName,
        context: &VacuumContext<'_, U>,
        file_watermark: u64,
        deleted_keys: &HashSet<String>,
        summary: &mut VacuumSummary,
    ) -> Result<Option<Self>> {
        let Some(retention_millis) = summary.log_retention_millis else {
            return Ok(None);
        };
        let listing = log.list_versions(0).await?;
        let latest = log.load_latest_snapshot().await?;
        if latest.has_protected_checkpoints() {
            summary.kept.add_reason(KeptReason::ProtectedLog);
            return Ok(None);
        }
        if context.usage.is_being_moved(name, log.location()).await? {
            summary.kept.add_reason(KeptReason::RunningMove);
            return Ok(None);
        }
        let mut objects = log.list_objects().await?;
        objects.retain(|object| !deleted_keys.contains(&object.key));

        let now_millis = log.environment().now_millis();
        let latest_version = latest.version();
        let is_ended = latest.fence().is_some();
        let mut cutoff_version = compute_watermark(&listing, retention_millis, now_millis);
        // A commit since the listing does not hold back a retention of 0.
        if retention_millis == 0 || cutoff_version > latest_version {
            cutoff_version = latest_version;
        }
        // An undrop needs the version before the fence for as long as its files are retained.
        if is_ended && file_watermark < latest_version {
            cutoff_version = cutoff_version.min(latest_version - 1);
        }
        if cutoff_version < latest_version {
            summary.kept.add_reason(KeptReason::LogRetention);
        } else if !is_ended {
            let erased_millis = compute_erased_millis(&latest, &objects, now_millis)?;
            if erased_millis.is_some() || must_supersede(log, &listing, &latest).await? {
                drop(latest);
                let expected_version = (retention_millis > 0).then_some(latest_version);
                let version = if context.options.dry_run {
                    Some(latest_version + 1)
                } else {
                    commit_log_start(log, context, expected_version, erased_millis).await?
                };
                match version {
                    Some(version) if retention_millis == 0 => cutoff_version = version,
                    // The superseded version was current until now, so its retention only begins.
                    _ => _ = summary.kept.add_reason(KeptReason::LogRetention),
                }
            }
        }
        if !context.options.dry_run && read_watermarks(log).await?.log < cutoff_version {
            raise_log_watermark(log, cutoff_version).await?;
        }
        objects.retain(|object| {
            is_orphaned(&object.key)
                && is_expired(object.modified_millis, retention_millis, now_millis)
        });
        Ok(Some(Self {
            cutoff_version,
            orphaned_objects: objects,
        }))
    }

    /// Deletes the log's expired files. `pinned_versions` must be read after [`Self::prepare`].
    pub(super) async fn run<U: FileUsage>(
        &self,
        log: &Log,
        name: &TableName,
        context: &VacuumContext<'_, U>,
        pinned_versions: &PinnedVersions,
        summary: &mut VacuumSummary,
    ) -> Result<()> {
        let oldest_version = log.list_versions(0).await?.get_oldest_readable_version();
        let expired_versions = oldest_version..self.cutoff_version;
        let version = apply_pins(log, pinned_versions, expired_versions, &mut summary.kept);
        let (start, snapshot) = load_start(log, version).await?;
        let mut expired_files = ExpiredLogFiles::list(log, start).await?;
        if !context.options.dry_run {
            if expired_files.iter().next().is_some() {
                let checkpoint = write_start_checkpoint(log, start, snapshot).await?;
                // A move that starts later finds the checkpoint, and copies nothing before it.
                if context.usage.is_being_moved(name, log.location()).await? {
                    summary.kept.add_reason(KeptReason::RunningMove);
                    return Ok(());
                }
                // Includes the checkpoints that were written meanwhile.
                expired_files = ExpiredLogFiles::list(log, start).await?;
                expired_files.delete(log).await?;
                // The writer of an earlier checkpoint may have lowered it meanwhile.
                checkpoint.raise_pointer(log).await?;
            }
            if !self.orphaned_objects.is_empty() {
                let keys = self.orphaned_objects.iter();
                let keys = keys.map(|object| log.resolve_key(&object.key)).collect();
                log.store().delete(keys).await?;
            }
        }
        let deleted_files = expired_files.iter().chain(&self.orphaned_objects);
        summary.log_files.add_objects(deleted_files);
        for sidecar in &expired_files.pending_sidecars {
            let objects = summary.kept.add_reason(KeptReason::UntrackedFiles);
            objects.add_file(sidecar.size_bytes).add_name(&sidecar.key);
        }
        Ok(())
    }
}

/// Returns the first of `expired_versions` that a reader needs, or else their end, and reports those
/// readers.
pub(super) fn apply_pins(
    log: &Log,
    pinned_versions: &PinnedVersions,
    expired_versions: Range<u64>,
    kept: &mut KeptReport,
) -> u64 {
    let oldest_version = expired_versions.start;
    let cutoff_version = expired_versions.end;
    if cutoff_version <= oldest_version {
        return oldest_version;
    }
    if pinned_versions.is_incomplete {
        kept.add_reason(KeptReason::Lease)
            .add_name("a damaged one, which may be on any version");
        return oldest_version;
    }
    let mut start_version = cutoff_version;
    let readers = pinned_versions.by_location.get(log.location());
    for (&version, reader_id) in readers.into_iter().flatten() {
        if expired_versions.contains(&version) {
            kept.add_reason(KeptReason::Lease)
                .add_name(format_args!("session {reader_id} on version {version}"));
            start_version = start_version.min(version);
        }
    }
    if let Some(&version) = pinned_versions.range_starts.get(log.location())
        && version < cutoff_version
    {
        kept.add_reason(KeptReason::Lease)
            .add_name(format_args!("the changes since version {version}"));
        start_version = start_version.min(version.max(oldest_version));
    }
    start_version
}

/// Returns the latest possible start at or before `version`, and its snapshot.
async fn load_start(log: &Log, mut version: u64) -> Result<(LogStart, Arc<Snapshot>)> {
    let latest = log.load_latest_snapshot().await?;
    loop {
        // Only a dry run has a version after the latest.
        let loaded_version = version.min(latest.version());
        let snapshot = log.load_snapshot(latest.clone(), loaded_version).await?;
        let is_fence = snapshot.fence().is_some();
        // A fence that an undrop has followed cannot have a checkpoint.
        if !is_fence || loaded_version == latest.version() {
            return Ok((LogStart { version, is_fence }, snapshot));
        }
        version -= 1;
    }
}

/// Returns whether the entry or an existing checkpoint of `latest` may hold a deleted value.
async fn must_supersede(log: &Log, listing: &LogListing, latest: &Snapshot) -> Result<bool> {
    let version = latest.version();
    let is_partitioned = !latest.schema().partition_columns.is_empty();
    let has_earlier_entry = listing.entries.range(..version).next().is_some();
    // A checkpoint of an earlier release has the `txn`s of partitions that were dropped.
    if is_partitioned && has_earlier_entry && listing.checkpoints.contains_key(&version) {
        return Ok(true);
    }
    let actions = log.read_entry(version).await?.unwrap_or_default();
    Ok(may_hold_deleted_values(&actions, is_partitioned))
}

/// Returns the time up to which the files of all tombstones are gone from `objects`, if checkpoints
/// still have one of those tombstones and it has partition values.
fn compute_erased_millis(
    latest: &Snapshot,
    objects: &[ObjectMeta],
    now_millis: i64,
) -> Result<Option<i64>> {
    let live_files = FileSet::from_snapshot(latest)?;
    let removed_keys: HashSet<_> = objects
        .iter()
        .map(|object| object.key.as_str())
        .filter(|key| !live_files.contains_key(key))
        .collect();
    let has_stored_file = |key: &str, removal: &Remove| {
        let vector = removal.deletion_vector.as_ref();
        let vector_key = vector.and_then(|vector| vector.resolve_relative_key().ok()?);
        removed_keys.contains(key) || vector_key.is_some_and(|key| removed_keys.contains(&*key))
    };
    let is_checkpointed = latest.build_tombstone_filter(now_millis);
    let mut limit_millis = now_millis + MAX_CLOCK_SKEW_MILLIS;
    let mut erasable_times = Vec::new();
    for (key, removals) in latest.tombstones() {
        for removal in removals.iter().filter(|removal| is_checkpointed(removal)) {
            let removal_millis = removal.deletion_timestamp.unwrap_or(0);
            if has_stored_file(key, removal) {
                limit_millis = limit_millis.min(removal_millis - 1);
            } else if removal.has_partition_values() {
                erasable_times.push(removal_millis);
            }
        }
    }
    erasable_times.retain(|&millis| millis <= limit_millis);
    Ok(erasable_times.into_iter().max())
}

/// Returns whether `key` is a temporary file of the store, or a manifest of a move that has switched.
fn is_orphaned(key: &str) -> bool {
    match key.split_once('/') {
        Some((MOVE_MANIFEST_DIRECTORY, _)) => true,
        Some((directory, _)) => directory.starts_with('_') && is_temporary_file(key),
        None => false,
    }
}
