//! Lets the simulation call the operations that only the MaxCompute front end has.

use arrow_array::RecordBatch;
use futures::stream;
use tunnel_types::{Column, Result, SessionId, Target};

use crate::auth::Caller;
use crate::server::Server;
use crate::service::stream::{FlushSessionId, StreamInput};
use crate::service::upload::{BlockMessage, DeferredBatch};

/// Like a stream session's flush. Returns a version that has the rows.
///
/// # Errors
///
/// That of `build_batch` or of the flush.
pub async fn flush_batch(
    server: &Server,
    target: &Target,
    request_id: &str,
    build_batch: impl FnOnce(&[Column]) -> Result<RecordBatch>,
) -> Result<u64> {
    let caller = Caller::superuser(Caller::LOCAL_NAME);
    let streams = &server.services.streams;
    let table = streams.catalog.load_table(&target.table).await?;
    let id = FlushSessionId::new(&table.snapshot);
    let record = (streams.plan_flush(&caller, &table, target.clone(), id)).await?;
    let layout = record.build_batch_layout()?;
    let mut inputs = StreamInput::encode_batch(&layout, build_batch(layout.columns())?)?;
    inputs.push(StreamInput::build_flush_end());
    let inputs = stream::iter(inputs.into_iter().map(Ok));
    streams
        .commit_flush(caller, table, record, Some(request_id), inputs)
        .await
}

/// Like an upsert session's flush. `request_hash` must identify the rows of `batch`.
///
/// # Errors
///
/// That of the block's write.
pub async fn append_batch(
    server: &Server,
    session_id: SessionId,
    request_hash: u32,
    batch: RecordBatch,
) -> Result<()> {
    let caller = Caller::superuser(Caller::LOCAL_NAME);
    let uploads = &server.services.uploads;
    let session = uploads.load_session(&caller, session_id).await?;
    let batch = DeferredBatch::from_decoded(batch, request_hash, 0);
    let messages = stream::iter([Ok(BlockMessage::Deferred(batch)), Ok(BlockMessage::End)]);
    let request_hash = Some(request_hash.into());
    let writing = uploads.append_block(&caller, &session, request_hash, String::new(), messages);
    writing.await.map(drop)
}

/// Commits every complete block of a session, and returns the version that has them.
///
/// # Errors
///
/// That of the commit.
pub async fn commit_sealed_blocks(server: &Server, session_id: SessionId) -> Result<u64> {
    let caller = Caller::superuser(Caller::LOCAL_NAME);
    let uploads = &server.services.uploads;
    let session = uploads.load_session(&caller, session_id).await?;
    Ok(uploads
        .commit_sealed_blocks(&caller, &session)
        .await?
        .version)
}
