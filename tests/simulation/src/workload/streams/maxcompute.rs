//! The writes of MaxCompute's clients, which keep no offsets or receipts, and repeat whole requests.

use futures::future::try_join_all;
use tunnel_client::SessionOptions;
use tunnel_server::simulation::{append_batch, commit_sealed_blocks, flush_batch};
use tunnel_types::{ErrorKind, Result};

use super::state::StreamWorkload;
use crate::cluster::Replica;
use crate::stream_history::{WriteId, WriteOrigin};

/// Sends a flush once, or twice at the same time, as a client does after a timeout.
pub(super) async fn run_flush(workload: &StreamWorkload<'_>) -> Result<()> {
    let write_id = workload.record_write(workload.generate_rows(), WriteOrigin::Flush);
    workload.cluster.context.wait_for_contention_point().await;
    workload.log_step(format_args!("flush write {write_id}"));
    let requested_at_millis = workload.now_millis();
    let flush = async |replica: Replica| {
        let build_batch = |columns: &_| workload.build_batch(write_id, columns);
        let request_id = write_id.to_string();
        flush_batch(&replica.server, &workload.table, &request_id, build_batch).await
    };
    let send_request = async |_| {
        let result = workload.cluster.call_replica_with_retry(&flush).await;
        record_result(workload, "flush", write_id, result, requested_at_millis)
    };
    let request_count = workload.rng().choose(&[1, 2]);
    try_join_all((0..request_count).map(send_request)).await?;
    Ok(())
}

/// Appends each row of a write to a session as a block, repeats some of them, and commits it.
pub(super) async fn run_appended_blocks(workload: &StreamWorkload<'_>) -> Result<()> {
    let origin = WriteOrigin::Upload { has_label: false };
    let write_id = workload.record_write(workload.generate_rows(), origin);
    workload.log_step(format_args!("append the blocks of write {write_id}"));
    let requested_at_millis = workload.now_millis();
    let result = upload_blocks(workload, write_id).await;
    let event_name = "commit of appended blocks";
    record_result(workload, event_name, write_id, result, requested_at_millis)
}

async fn upload_blocks(workload: &StreamWorkload<'_>, write_id: WriteId) -> Result<u64> {
    let cluster = workload.cluster;
    let options = SessionOptions::default();
    let session = (workload.client.create_upload(&workload.table, &options)).await?;
    let batch = workload.build_batch(write_id, session.columns())?;
    let append_row = async |row: usize| {
        let append = async |replica: Replica| {
            append_batch(
                &replica.server,
                session.id(),
                row as u32,
                batch.slice(row, 1),
            )
            .await
        };
        cluster.call_replica_with_retry(append).await
    };
    for row in 0..batch.num_rows() {
        let repeated_row = workload.rng().generate_below(row as u64 + 1) as usize;
        try_join_all([row, repeated_row].map(&append_row)).await?;
    }
    let commit = async |replica: Replica| commit_sealed_blocks(&replica.server, session.id()).await;
    cluster.call_replica_with_retry(commit).await
}

fn record_result(
    workload: &StreamWorkload<'_>,
    event_name: &'static str,
    write_id: WriteId,
    result: Result<u64>,
    requested_at_millis: i64,
) -> Result<()> {
    // A restore may remove a column that the write has.
    let allowed_kind = (workload.history.borrow().has_added_column).then_some(ErrorKind::Conflict);
    if let Some(version) = workload.check_result(event_name, result, allowed_kind.as_slice())? {
        workload.record_acknowledgement(write_id, version, requested_at_millis);
    }
    Ok(())
}
