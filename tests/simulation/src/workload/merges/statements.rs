//! The operations that have no session: deletes, compactions, restores and vacuums.

use std::time::Duration;

use futures::TryStreamExt;
use tunnel_client::Client;
use tunnel_types::{ErrorKind, Result};

use super::state::{KEY_COUNT, MergeWorkload};
use crate::merge_history::DeleteRecord;
use crate::workload::maintenance::{restore_earlier_version, run_vacuum};

pub(super) async fn delete_rows(workload: &MergeWorkload<'_>) -> Result<()> {
    let rng = workload.rng();
    let (column, first_value, value_count) = rng.choose(&[
        ("id", rng.generate_below(KEY_COUNT) as i64, 3),
        ("p", rng.generate_below(2) as i64, 1),
        ("a", workload.allocate_number() - 30, 20),
    ]);
    let last_value = first_value + value_count - 1;
    let statement = format!("DELETE FROM k WHERE {column} BETWEEN {first_value} AND {last_value}");
    workload.cluster.context.wait_for_contention_point().await;
    workload.log_step(&statement);
    let requested_at_millis = workload.now_millis();
    let request = async |client: Client| {
        let results: Vec<_> = client.run_sql(&statement, "").await?.try_collect().await?;
        Ok(results[0].row_count() as usize)
    };
    let result = workload.cluster.call_once(request).await;
    let deleted_row_count = workload.check_result("delete by a predicate", result, &[])?;
    let end_millis = deleted_row_count.map_or(i64::MAX, |_| workload.now_millis());
    workload.history.borrow_mut().deletes.push(DeleteRecord {
        column,
        values: first_value..=last_value,
        period_millis: requested_at_millis..=end_millis,
        deleted_row_count,
    });
    Ok(())
}

pub(super) async fn optimize_table(workload: &MergeWorkload<'_>) -> Result<()> {
    let is_purge = workload.rng().sample_one_in(2);
    workload.cluster.context.wait_for_contention_point().await;
    let request = async |client: Client| client.optimize_table(&workload.table, is_purge).await;
    let result = workload.cluster.call_once(request).await;
    workload.check_result("optimize", result, &[])?;
    Ok(())
}

pub(super) async fn restore_table(workload: &MergeWorkload<'_>) -> Result<()> {
    let distance = workload.rng().generate_below(4);
    workload.cluster.context.wait_for_contention_point().await;
    let request =
        async |client: Client| restore_earlier_version(&client, &workload.table, distance).await;
    let result = workload.cluster.call_once(request).await;
    workload.check_result("restore among upserts", result, &[ErrorKind::NotFound])?;
    Ok(())
}

pub(super) async fn vacuum_table(workload: &MergeWorkload<'_>) -> Result<()> {
    let rng = workload.rng();
    let retention = rng.choose(&[Duration::ZERO, Duration::ZERO, Duration::from_hours(24)]);
    let cleans_up_log = rng.sample_one_in(2);
    workload.cluster.context.wait_for_contention_point().await;
    // The other clients of this contention point are then in the middle of their commits.
    rng.sleep_millis(0..100).await;
    let requested_at_millis = workload.now_millis();
    let result = run_vacuum(
        workload,
        &workload.table,
        retention,
        cleans_up_log.then_some(Duration::ZERO),
    )
    .await;
    let event_name = if cleans_up_log {
        "vacuum with a log cleanup among upserts"
    } else {
        "vacuum among upserts"
    };
    let response = workload.check_result(event_name, result, &[])?;
    if retention.is_zero() {
        let end_millis = response.map_or(i64::MAX, |()| workload.now_millis());
        let mut history = workload.history.borrow_mut();
        history
            .vacuum_periods_millis
            .push(requested_at_millis..=end_millis);
    }
    Ok(())
}
