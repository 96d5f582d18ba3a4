//! Streams and small uploads into one table, which race with each other and with background
//! compaction, restores, vacuums, log cleanups, moves and added columns.
//!
//! There are few channels, so that writers often fence each other.

mod maxcompute;
mod reader;
mod state;
mod statements;
mod upload;
mod writer;

use std::sync::Arc;

use futures::future::try_join_all;
use tunnel_client::Client;
use tunnel_types::Result;

use self::state::StreamWorkload;
use super::archive::read_all_versions;
use super::maintenance::{check_all_tables, erase_old_versions, expire_sessions, move_table};
use crate::cluster::Cluster;
use crate::history::TableVersion;
use crate::stream_history::{EventRow, StreamHistory};

const CLIENT_COUNT: usize = 4;
const OPERATIONS_PER_CLIENT: usize = 4;

/// Runs concurrent clients on `cluster`, which must be empty. Returns what they observed, and every
/// version that the table has had.
pub(crate) async fn run_stream_workload(
    cluster: &Arc<Cluster>,
) -> Result<(StreamHistory, Vec<TableVersion<EventRow>>)> {
    let workload = &StreamWorkload::new(cluster)?;
    let table = &workload.table;
    cluster.disable_faults();
    statements::create_table(workload).await?;
    let initial_stores = cluster.snapshot_stores();

    cluster.enable_faults();
    try_join_all((0..CLIENT_COUNT).map(|_| run_client(workload))).await?;
    cluster.disable_faults();
    expire_sessions(workload).await?;
    erase_old_versions(workload, table).await?;
    check_all_tables(cluster).await?;
    let client = cluster.start_cold_client().await?;
    let final_download = reader::read_latest_version(&client, table).await?;

    let mut history = workload.history.take();
    history.downloads.push(final_download);
    let read_version = async |client: &Client| {
        let channels = reader::read_channels(client, table).await?;
        history.channels_by_version.push(channels);
        reader::read_latest_version(client, table).await
    };
    let versions = read_all_versions(cluster, initial_stores, read_version).await?;
    Ok((history, versions))
}

async fn run_client(workload: &StreamWorkload<'_>) -> Result<()> {
    let rng = workload.rng();
    for _ in 0..OPERATIONS_PER_CLIENT {
        let max_delay_millis = rng.choose(&[10, 100, 2_000]);
        rng.sleep_millis(0..max_delay_millis).await;
        match rng.generate_below(48) {
            0..15 => writer::run_stream(workload).await?,
            15..23 => upload::run_uploads(workload).await?,
            23..29 => statements::vacuum_table(workload).await?,
            29..34 => statements::restore_table(workload).await?,
            34..36 => statements::drop_channel(workload).await?,
            36..37 => statements::add_column(workload).await?,
            37..38 => move_table(workload, &workload.table).await?,
            38..43 => maxcompute::run_flush(workload).await?,
            43..46 => maxcompute::run_appended_blocks(workload).await?,
            _ => reader::run_download(workload).await?,
        }
    }
    Ok(())
}
