//! Scheduled loads into one table, which commit a cursor, a list of files or a channel's offset with
//! their row. They race with each other, and with restores, removals of records, truncations, vacuums,
//! log cleanups and moves.

mod reader;
mod runs;
mod state;

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::try_join_all;
use tunnel_client::Client;
use tunnel_types::{ErrorKind, Result, bail};

use self::state::{CHANNEL_NAME, LoadWorkload, RECORD_NAMES, SHARED_FILE_NAME};
use super::archive::read_all_versions;
use super::maintenance::{
    check_all_tables, erase_old_versions, expire_sessions, move_table, restore_earlier_version,
    run_vacuum, sweep_sessions,
};
use crate::cluster::Cluster;
use crate::history::TableVersion;
use crate::load_history::{LoadHistory, Progress, RunId};
use crate::store::Objects;

const CLIENT_COUNT: usize = 3;
const OPERATIONS_PER_CLIENT: usize = 6;

/// Runs concurrent clients on `cluster`, which must be empty. Returns what they observed, and every
/// version that the table has had.
pub(crate) async fn run_load_workload(
    cluster: &Cluster,
) -> Result<(LoadHistory, Vec<TableVersion<RunId>>)> {
    let workload = &LoadWorkload::new(cluster)?;
    let table = &workload.table;
    cluster.disable_faults();
    let key_clause = workload.rng().choose(&["", "", " PRIMARY KEY"]);
    let statement = format!("CREATE TABLE l (n BIGINT NOT NULL{key_clause})");
    let request = async |client: Client| client.execute(&statement).await;
    cluster.call_once(request).await?;
    let initial_stores = cluster.snapshot_stores();

    cluster.enable_faults();
    try_join_all((0..CLIENT_COUNT).map(|_| run_client(workload))).await?;
    cluster.disable_faults();
    expire_sessions(workload).await?;
    erase_old_versions(workload, table).await?;
    check_all_tables(cluster).await?;

    let mut history = workload.history.take();
    let client = cluster.start_cold_client().await?;
    let (_, rows) = reader::read_rows(&client, table).await?;
    let progress = reader::read_progress(&client, table).await?;
    check_remaining_segments(&cluster.snapshot_stores(), &progress)?;
    history.final_state = (progress, rows.into_iter().collect());
    let read_version = async |client: &Client| {
        let progress = reader::read_progress(client, table).await?;
        history.progress_by_version.push(progress);
        reader::read_rows(client, table).await
    };
    let versions = read_all_versions(cluster, initial_stores, read_version).await?;
    Ok((history, versions))
}

async fn run_client(workload: &LoadWorkload<'_>) -> Result<()> {
    let rng = workload.rng();
    for _ in 0..OPERATIONS_PER_CLIENT {
        let max_delay_millis = rng.choose(&[10, 100, 2_000]);
        rng.sleep_millis(0..max_delay_millis).await;
        match rng.generate_below(40) {
            0..16 => runs::run_load(workload).await?,
            16..24 => runs::run_channel_batch(workload).await?,
            24..29 => vacuum_table(workload).await?,
            29..31 => move_table(workload, &workload.table).await?,
            31..32 => sweep_sessions(workload).await?,
            _ => revert_progress(workload).await?,
        }
    }
    Ok(())
}

async fn vacuum_table(workload: &LoadWorkload<'_>) -> Result<()> {
    let rng = workload.rng();
    let log_retention = rng.sample_one_in(3).then_some(Duration::ZERO);
    workload.cluster.context.wait_for_contention_point().await;
    let result = run_vacuum(workload, &workload.table, Duration::ZERO, log_retention).await;
    workload.check_result("vacuum among loads", result, &[])?;
    Ok(())
}

/// Runs a statement that removes rows, a record or the channel, or brings them back.
async fn revert_progress(workload: &LoadWorkload<'_>) -> Result<()> {
    let rng = workload.rng();
    let table = &workload.table;
    let operation_index = rng.generate_below(8);
    let record_name = rng.choose(&RECORD_NAMES);
    let distance = rng.generate_below(4);
    workload.cluster.context.wait_for_contention_point().await;
    let request = async |client: Client| match operation_index {
        0 => {
            client.execute("TRUNCATE TABLE l").await?;
            Ok("truncate among loads")
        }
        1 => {
            client.drop_channel(table, CHANNEL_NAME).await?;
            Ok("drop a channel among loads")
        }
        2 => {
            client.forget_load_record(table, record_name).await?;
            Ok("forget a load record")
        }
        _ => {
            restore_earlier_version(&client, table, distance).await?;
            Ok("restore among loads")
        }
    };
    let result = workload.cluster.call_once(request).await;
    let event_name = *result.as_ref().unwrap_or(&"revert a load");
    workload.check_result(event_name, result, &[ErrorKind::NotFound])?;
    Ok(())
}

/// Checks that the final vacuum left no segment that the current records do not need. The check of the
/// table shows that it left those that they do.
fn check_remaining_segments(stores: &[Objects], progress: &Progress) -> Result<()> {
    let contents = progress.records.values();
    let mut file_names: BTreeSet<_> = contents.flat_map(|content| content.files.keys()).collect();
    for (key, object) in stores.iter().flatten() {
        if !key.contains("/_tunnel_loaded_files/") {
            continue;
        }
        let files: Vec<(String, String)> = serde_json::from_slice(&object.body).unwrap_or_default();
        // Any name but the shared one is in exactly one live segment.
        let mut names = files.iter().map(|(name, _)| name);
        if !names.all(|name| name == SHARED_FILE_NAME || file_names.remove(name)) {
            bail!(Damaged, "the final vacuum left the segment {key}");
        }
    }
    Ok(())
}
