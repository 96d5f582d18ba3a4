//! Vacuums, moves, restores, sweeps and integrity checks.

use std::time::Duration;

use tunnel_client::{CheckOptions, Client, Job, VacuumOptions};
use tunnel_types::{ErrorKind, Result, Target, bail};

use super::state::{TABLE_NAMES, Workload};
use crate::cluster::{Cluster, SESSION_TIMEOUT_MILLIS, STORE_NAMES};

pub(super) async fn vacuum_random_table(workload: &Workload<'_>) -> Result<()> {
    let retention = Duration::from_secs(workload.rng().choose(&[0, 0, 0, 100]));
    let table: Target = workload.rng().choose(&TABLE_NAMES).parse()?;
    let request = async |client: Client| client.vacuum_tables(Some(&table), retention, true).await;
    let result = workload.cluster.call_once(request).await;
    let vacuumed_locations = workload.check_result("vacuum", result, &[ErrorKind::NotFound])?;
    // A vacuum that failed may have deleted files too.
    let mut history = workload.history.borrow_mut();
    let location_prefix = if history.has_rename_request {
        "default/".into()
    } else {
        format!("default/{}-", table.table.table())
    };
    let watermark = find_max_stored_version(workload.cluster, &location_prefix);
    history
        .vacuum_watermarks
        .insert(table.to_string(), watermark);
    for location in vacuumed_locations.into_iter().flatten() {
        workload.count_event(if location.moved {
            "vacuum deletes in a previous location"
        } else if location.cancelled {
            "vacuum deletes a cancelled copy"
        } else {
            "vacuum deletes files"
        });
    }
    Ok(())
}

/// Returns the highest version in the log of any table whose location starts with `location_prefix`.
fn find_max_stored_version(cluster: &Cluster, location_prefix: &str) -> u64 {
    let parse_version = |key: &String| {
        let (_, file_name) = key
            .strip_prefix(location_prefix)?
            .split_once("/_delta_log/")?;
        file_name.strip_suffix(".json")?.parse().ok()
    };
    cluster
        .store_objects
        .iter()
        .filter_map(|objects| objects.lock().keys().filter_map(parse_version).max())
        .max()
        .unwrap_or(0)
}

pub(super) async fn move_table(workload: &Workload<'_>, table: &Target) -> Result<()> {
    let store_name = workload.rng().choose(&STORE_NAMES);
    let bytes_per_second = workload.rng().choose(&[None, None, Some(2_000)]);
    let request = async |client: Client| {
        client
            .move_table(table, store_name, bytes_per_second, &Job::default())
            .await
    };
    let result = workload.cluster.call_with_retry(request).await;
    let allowed_kinds = [ErrorKind::NotFound, ErrorKind::Conflict, ErrorKind::Closed];
    if let Some(status) = workload.check_result("move", result, &allowed_kinds)?
        && status.from_store != status.to_store
    {
        workload.count_event("move that switches stores");
    }
    Ok(())
}

/// Races a move against its cancellation.
pub(super) async fn move_and_cancel(workload: &Workload<'_>, table: &Target) -> Result<()> {
    let cancel_after_delay = async {
        workload.rng().sleep_millis(0..400).await;
        cancel_move(workload, table).await
    };
    futures::try_join!(move_table(workload, table), cancel_after_delay)?;
    Ok(())
}

async fn cancel_move(workload: &Workload<'_>, table: &Target) -> Result<()> {
    let request = async |client: Client| client.cancel_move(table).await;
    let result = workload.cluster.call_once(request).await;
    let allowed_kinds = [ErrorKind::NotFound, ErrorKind::Closed];
    workload.check_result("cancel a move", result, &allowed_kinds)?;
    Ok(())
}

/// Restores the version that is `distance` before the latest, or else the first version.
pub(super) async fn restore_earlier_version(
    client: &Client,
    table: &Target,
    distance: u64,
) -> Result<()> {
    let latest_version = client.describe_table(table).await?.version;
    let source_version = latest_version.saturating_sub(distance);
    client.restore_table(table, source_version).await?;
    Ok(())
}

/// Lists the open uploads, which makes the server sweep its sessions.
pub(super) async fn sweep_sessions(workload: &Workload<'_>) -> Result<()> {
    let request = async |client: Client| client.list_open_uploads().await;
    let result = workload.cluster.call_once(request).await;
    workload.check_result("sweep", result, &[])?;
    Ok(())
}

/// Lets every session and lease expire, so that [`erase_old_versions`] retains only the current version.
pub(super) async fn expire_sessions(workload: &Workload<'_>) -> Result<()> {
    let expiry_millis = 2 * SESSION_TIMEOUT_MILLIS..3 * SESSION_TIMEOUT_MILLIS;
    workload.rng().sleep_millis(expiry_millis).await;
    // Resolving a pending upsert may write files, which only a later vacuum deletes.
    sweep_sessions(workload).await?;
    workload.rng().sleep_millis(100_000..100_001).await;
    Ok(())
}

/// Deletes every file and log entry that the current version does not need.
pub(super) async fn erase_old_versions(workload: &Workload<'_>, table: &Target) -> Result<()> {
    // An unfinished move keeps its copy and the whole log.
    cancel_move(workload, table).await?;
    run_vacuum(workload, table, Duration::ZERO, Some(Duration::ZERO)).await
}

pub(super) async fn run_vacuum(
    workload: &Workload<'_>,
    table: &Target,
    retention: Duration,
    log_retention: Option<Duration>,
) -> Result<()> {
    let options = VacuumOptions {
        retention: Some(retention),
        log_retention,
        delete: true,
    };
    let request = async |client: Client| client.vacuum_with_options(Some(table), &options).await;
    workload.cluster.call_once(request).await?;
    Ok(())
}

/// Vacuums every table with no retention, and then checks all of the remaining data.
pub(super) async fn vacuum_and_check_all_tables(workload: &Workload<'_>) -> Result<()> {
    let vacuum_request =
        async |client: Client| client.vacuum_tables(None, Duration::ZERO, true).await;
    let vacuumed_tables = workload.cluster.call_once(vacuum_request).await?;
    if let Some(table) = vacuumed_tables.iter().find(|table| !table.error.is_empty()) {
        bail!(Damaged, "the final vacuum failed: {}", table.error);
    }
    check_all_tables(workload.cluster).await
}

pub(super) async fn check_all_tables(cluster: &Cluster) -> Result<()> {
    let options = CheckOptions {
        version: None,
        read_data: true,
    };
    let check_request = async |client: Client| client.check(None, options, &Job::default()).await;
    let checked_tables = cluster.call_once(check_request).await?;
    if let Some(problem) = checked_tables
        .iter()
        .flat_map(|table| &table.problems)
        .next()
    {
        bail!(Damaged, "the final check failed: {}", problem.message);
    }
    Ok(())
}
