//! Finds the deleted values that the latest version itself may hold, and that no vacuum can remove.

use futures::{StreamExt, stream};
use tunnel_types::{Result, format_partition};

use super::kept::{KeptReason, KeptReport};
use crate::concurrency::MAX_CONCURRENT_REQUESTS;
use crate::delta::log::Log;
use crate::delta::snapshot::{LOAD_RECORD_TXN_PREFIX, Snapshot};
use crate::dropped_columns::has_dropped_column;
use crate::load_records::state::LoadRecord;

/// Adds the unpurged files, the load records and the empty partitions of `latest` to `kept`.
pub(super) async fn report_live_values(
    log: &Log,
    latest: &Snapshot,
    kept: &mut KeptReport,
) -> Result<()> {
    if latest.fence().is_some() {
        return Ok(());
    }
    report_unpurged_files(log, latest, kept).await?;
    report_load_records(latest, kept)?;
    report_empty_partitions(latest, kept)
}

async fn report_unpurged_files(log: &Log, latest: &Snapshot, kept: &mut KeptReport) -> Result<()> {
    let mut files = Vec::new();
    for file in latest.files().values() {
        if file.get_deleted_row_count() > 0 {
            kept.add_reason(KeptReason::DeletedRows).add_file(file.size);
        } else {
            files.push(file);
        }
    }
    // The order of requests must not depend on that of a hash map.
    files.sort_unstable_by_key(|file| &file.path);
    let mut results = stream::iter(0..files.len())
        .map(|index| has_dropped_column(log, latest, files[index]))
        .buffered(MAX_CONCURRENT_REQUESTS)
        .enumerate();
    while let Some((index, result)) = results.next().await {
        match result {
            Ok(false) => {}
            Err(error) if error.is_retryable() => return Err(error),
            // An unreadable file may have one too.
            Ok(true) | Err(_) => {
                let objects = kept.add_reason(KeptReason::DroppedColumns);
                objects.add_file(files[index].size);
            }
        }
    }
    Ok(())
}

/// Only clients interpret a record, so any of them may have a value of a deleted row.
fn report_load_records(latest: &Snapshot, kept: &mut KeptReport) -> Result<()> {
    for txn in latest.select_txns(LOAD_RECORD_TXN_PREFIX) {
        let Some(record) = LoadRecord::from_txn(txn)? else {
            continue;
        };
        if record.value.is_empty() && record.segments.is_empty() {
            continue;
        }
        let objects = kept.add_reason(KeptReason::LoadRecords);
        objects.add_name(record.name.as_str());
        for segment in &record.segments {
            objects.add_file(segment.size_bytes as u64);
        }
    }
    Ok(())
}

/// A declaration has the partition's values, and outlasts its rows.
fn report_empty_partitions(latest: &Snapshot, kept: &mut KeptReport) -> Result<()> {
    let mut partitions = latest.list_declared_partitions();
    if partitions.is_empty() {
        return Ok(());
    }
    for file in latest.files().values() {
        partitions.remove(&latest.parse_partition(file)?);
    }
    for partition in &partitions {
        let objects = kept.add_reason(KeptReason::EmptyPartitions);
        objects.add_name(format_partition(latest.schema(), partition));
    }
    Ok(())
}
