//! The operations that write no rows: DDL, restores, vacuums and dropping a channel.

use std::time::Duration;

use tunnel_client::Client;
use tunnel_types::{ErrorKind, Result};

use super::state::{CHANNEL_NAMES, StreamWorkload};
use crate::stream_history::FenceKind;
use crate::workload::maintenance::{restore_earlier_version, run_vacuum};

pub(super) async fn create_table(workload: &StreamWorkload<'_>) -> Result<()> {
    let mut definitions = String::from("id BIGINT NOT NULL, w BIGINT");
    let mut partition_clause = "";
    if workload.history.borrow().is_partitioned {
        partition_clause = "PARTITIONED BY (p BIGINT)";
    } else {
        definitions += ", p BIGINT";
    }
    if workload.history.borrow().has_primary_key {
        definitions += ", PRIMARY KEY (id)";
    }
    let statement = format!("CREATE TABLE e ({definitions}) {partition_clause}");
    workload.log_step(&statement);
    let request = async |client: Client| client.execute(&statement).await;
    workload.cluster.call_once(request).await?;
    Ok(())
}

/// Changes the schema in a way that must end no stream.
pub(super) async fn add_column(workload: &StreamWorkload<'_>) -> Result<()> {
    let number = workload.allocate_number();
    let statement = format!("ALTER TABLE e ADD COLUMNS (c{number} INT)");
    workload.history.borrow_mut().has_added_column = true;
    workload.cluster.context.wait_for_contention_point().await;
    let request = async |client: Client| client.execute(&statement).await;
    let result = workload.cluster.call_once(request).await;
    workload.check_result("add a column among streams", result, &[])?;
    Ok(())
}

pub(super) async fn drop_channel(workload: &StreamWorkload<'_>) -> Result<()> {
    let channel = workload.rng().choose(&CHANNEL_NAMES);
    workload.cluster.context.wait_for_contention_point().await;
    let requested_at_millis = workload.now_millis();
    let request = async |client: Client| client.drop_channel(&workload.table, channel).await;
    let result = workload.cluster.call_once(request).await;
    let kind = FenceKind::DropChannel(channel);
    workload.record_fence_request(kind, requested_at_millis, result.is_ok());
    workload.check_result("drop a channel", result, &[ErrorKind::NotFound])?;
    Ok(())
}

/// Restores a recent version. If that precedes another restore, offsets move forward.
pub(super) async fn restore_table(workload: &StreamWorkload<'_>) -> Result<()> {
    let distance = workload.rng().generate_below(6);
    workload.cluster.context.wait_for_contention_point().await;
    let requested_at_millis = workload.now_millis();
    let request =
        async |client: Client| restore_earlier_version(&client, &workload.table, distance).await;
    let result = workload.cluster.call_once(request).await;
    workload.record_fence_request(FenceKind::Restore, requested_at_millis, result.is_ok());
    workload.check_result("restore among streams", result, &[ErrorKind::NotFound])?;
    Ok(())
}

pub(super) async fn vacuum_table(workload: &StreamWorkload<'_>) -> Result<()> {
    let rng = workload.rng();
    let log_retention = rng.sample_one_in(3).then_some(Duration::ZERO);
    workload.history.borrow_mut().has_log_cleanup |= log_retention.is_some();
    workload.cluster.context.wait_for_contention_point().await;
    // The other clients of this contention point are then writing their files.
    rng.sleep_millis(0..30).await;
    let result = run_vacuum(workload, &workload.table, Duration::ZERO, log_retention).await;
    workload.check_result("vacuum among streams", result, &[])?;
    Ok(())
}
