//! Appends to one table while another engine cleans up its log, and an operator restores backups.
//!
//! Both delete the log entries from which the main model takes its order, so this workload has its
//! own: a cold reader must see each row that was acknowledged and not rolled back, exactly once.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::pin::pin;

use futures::TryStreamExt;
use futures::future::{Either, select, try_join_all};
use tunnel_client::arrow_array::cast::AsArray;
use tunnel_client::arrow_array::types::Int64Type;
use tunnel_client::{Blocks, Client, CommitOptions, SessionOptions};
use tunnel_types::{Result, Target, Value, bail};

use super::state::Workload;
use crate::cluster::Cluster;
use crate::store::Objects;

const ROUND_COUNT: usize = 3;
const WRITER_COUNT: usize = 6;
const UPLOADS_PER_WRITER: usize = 3;
/// Rows below this number are their own labels, and may be uploaded repeatedly.
const LABELED_ROW_COUNT: u64 = 12;

/// What a cold reader must see, and what it may see.
#[derive(Clone, Default)]
struct ExpectedRows {
    acknowledged: BTreeSet<i64>,
    sent: BTreeSet<i64>,
    acknowledged_version: u64,
}

/// Runs rounds of appends on `cluster`, which must be empty, and checks the table after each.
pub(crate) async fn run_recovery_workload(cluster: &Cluster) -> Result<()> {
    let workload = &Workload::new(cluster);
    let rng = workload.rng();
    let table: &Target = &"r".parse()?;
    cluster.disable_faults();
    let create_table = async |client: Client| client.execute("CREATE TABLE r (n BIGINT)").await;
    cluster.call_once(create_table).await?;
    let expected = &RefCell::new(ExpectedRows::default());
    let mut backup = (cluster.snapshot_stores(), ExpectedRows::default());
    for _ in 0..ROUND_COUNT {
        cluster.enable_faults();
        let writers = (0..WRITER_COUNT).map(|_| run_writer(workload, table, expected));
        let cleaner = pin!(clean_up_log_repeatedly(workload));
        let Either::Left((result, _)) = select(try_join_all(writers), cleaner).await;
        result?;
        cluster.disable_faults();
        // Every stalled or delayed store call completes within this time.
        rng.sleep_millis(100_000..100_001).await;
        let expected_rows = expected.borrow().clone();
        check_cold_read(cluster, table, &expected_rows).await?;

        // Some replicas cache the version that the rollback is about to remove.
        for _ in 0..rng.generate_below(5) {
            let describe_table = async |client: Client| client.describe_table(table).await;
            cluster.call_once(describe_table).await?;
        }
        if rng.sample_one_in(2) {
            backup = (cluster.snapshot_stores(), expected_rows);
        } else {
            workload.count_event("fault: the store is rolled back");
            let (stores, backup_rows) = backup.clone();
            cluster.restore_stores(stores);
            expected.replace(backup_rows);
        }
    }
    Ok(())
}

async fn run_writer(
    workload: &Workload<'_>,
    table: &Target,
    expected: &RefCell<ExpectedRows>,
) -> Result<()> {
    let rng = workload.rng();
    for _ in 0..UPLOADS_PER_WRITER {
        let labeled_number = rng
            .sample_one_in(4)
            .then(|| rng.generate_below(LABELED_ROW_COUNT) as i64);
        let number = labeled_number.unwrap_or_else(|| workload.allocate_number());
        let options = SessionOptions {
            label: labeled_number.map(|number| number.to_string()),
            ..SessionOptions::default()
        };
        expected.borrow_mut().sent.insert(number);
        let request = async |client: Client| {
            let session = client.create_upload(table, &options).await?;
            let mut writer = session.block(0);
            writer.write_record([Value::Int(number)]).await?;
            let blocks = Blocks::Receipts(vec![writer.finish().await?]);
            session.commit(blocks, &CommitOptions::default()).await
        };
        let result = workload.cluster.call_once(request).await;
        if let Some(committed) = workload.check_result("append during recovery", result, &[])? {
            let mut expected = expected.borrow_mut();
            expected.acknowledged.insert(number);
            expected.acknowledged_version = expected.acknowledged_version.max(committed.version);
        }
    }
    Ok(())
}

/// Deletes the log files before the last checkpoint, as an engine with no log retention does.
async fn clean_up_log_repeatedly(workload: &Workload<'_>) -> Infallible {
    let objects = &workload.cluster.store_objects[0];
    // A cleanup script may delete only the entries.
    let keeps_checkpoints = workload.rng().sample_one_in(3);
    loop {
        let max_delay_millis = workload.rng().choose(&[20, 2_000]);
        workload.rng().sleep_millis(1..max_delay_millis).await;
        let mut keys = list_obsolete_log_keys(&objects.lock());
        keys.retain(|key| !keeps_checkpoints || key.ends_with(".json"));
        if !keys.is_empty() {
            workload.count_event("fault: another engine cleans up the log");
        }
        for key in keys {
            objects.lock().remove(&key);
            workload.rng().sleep_millis(0..2).await;
        }
    }
}

/// Returns the keys of the entries and checkpoints before the last checkpoint, oldest first.
fn list_obsolete_log_keys(objects: &Objects) -> Vec<String> {
    let log_keys = objects.keys().filter(|key| key.contains("/_delta_log/0"));
    let checkpoint_prefix = log_keys
        .clone()
        .filter_map(|key| key.strip_suffix(".checkpoint.parquet"))
        .next_back()
        .unwrap_or_default();
    log_keys
        .filter(|key| key.as_str() < checkpoint_prefix)
        .cloned()
        .collect()
}

async fn check_cold_read(cluster: &Cluster, table: &Target, expected: &ExpectedRows) -> Result<()> {
    let client = cluster.start_cold_client().await?;
    let session = client.create_download(table, None).await?;
    let mut batches = session.read(0.., &["n".into()])?;
    let mut rows = Vec::new();
    while let Some(batch) = batches.try_next().await? {
        rows.extend(batch.column(0).as_primitive::<Int64Type>().values());
    }
    let distinct_rows: BTreeSet<i64> = rows.iter().copied().collect();
    if distinct_rows.len() != rows.len()
        || !distinct_rows.is_superset(&expected.acknowledged)
        || !distinct_rows.is_subset(&expected.sent)
        || session.version() < expected.acknowledged_version
    {
        bail!(
            Damaged,
            "a cold reader sees {rows:?} at version {}, but {:?} were acknowledged, up to version {}",
            session.version(),
            expected.acknowledged,
            expected.acknowledged_version
        );
    }
    Ok(())
}
