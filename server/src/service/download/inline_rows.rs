//! Reads a small download whole, so that its first response has its rows and it needs no lease.

use std::pin::pin;
use std::sync::Arc;

use futures::TryStreamExt;
use tunnel_codec::BatchEncoding;
use tunnel_codec::stream::StreamMessage;
use tunnel_types::limits::MIB;
use tunnel_types::{Result, SessionId};

use super::plan::DownloadPlan;
use super::range_encoder::WireEncoder;
use super::range_reader::{RangeProtection, RangeReader, ReadRangeRequest};
use super::request::RowFilter;
use super::session::DownloadSession;
use crate::auth::Caller;

const MAX_FILE_COUNT: usize = 16;
const MAX_STORED_BYTES: u64 = 256 << 10;
/// Rows that are encoded again can be much larger than their files.
const MAX_RESPONSE_BYTES: usize = MIB / 2;
/// The approximate size of a chunk's metadata in a response.
const CHUNK_HEADER_BYTES: usize = 128;

/// Returns whether the rows of `plan` are likely to fit in a response.
pub(super) fn is_small_plan(plan: &DownloadPlan) -> bool {
    let scan_plan = &plan.scan_plan;
    scan_plan.files().len() <= MAX_FILE_COUNT && scan_plan.size_bytes() <= MAX_STORED_BYTES
}

/// Returns the stream of every row and column of `plan`, or `None` if it is too large or a file cannot
/// be read. A vacuum may have deleted that file, or the caller may not need its damaged part.
///
/// # Errors
///
/// Only a retryable error, which a leased read would repeat.
pub(super) async fn read_inline_rows(
    range_reader: &Arc<RangeReader>,
    caller: &Caller,
    id: SessionId,
    plan: &Arc<DownloadPlan>,
) -> Result<Option<Vec<StreamMessage>>> {
    let columns = &plan.scan_plan.schema().columns;
    let request = ReadRangeRequest {
        session_id: id,
        start_row: 0,
        row_count: None,
        columns: columns.iter().map(|column| column.name.clone()).collect(),
        encoding: BatchEncoding::Parquet,
        skips_compression: false,
        filter: RowFilter::default(),
    };
    let session = DownloadSession {
        id,
        plan: plan.clone(),
        lease: None,
    };
    let encoder = WireEncoder::new(request.encoding, false);
    let collect_messages = async {
        let opening = range_reader.clone().open_stream(
            caller.clone(),
            session,
            request,
            encoder,
            RangeProtection::None,
        );
        let mut stream = pin!(opening.await?);
        let mut messages = Vec::new();
        let mut size_bytes = 0;
        while let Some(message) = stream.try_next().await? {
            size_bytes += estimate_message_bytes(&message);
            if size_bytes > MAX_RESPONSE_BYTES {
                return Ok(None);
            }
            messages.push(message);
        }
        Ok(Some(messages))
    };
    let result: Result<_> = collect_messages.await;
    match result {
        Err(error) if !error.is_retryable() => Ok(None),
        result => result,
    }
}

fn estimate_message_bytes(message: &StreamMessage) -> usize {
    match message {
        StreamMessage::PlainBatch { batch, .. } => batch.data.len(),
        StreamMessage::RowGroupHeader(header) => (header.chunks.len() + 1) * CHUNK_HEADER_BYTES,
        StreamMessage::ChunkData(data) => data.len(),
        StreamMessage::Trailer(_) => 0,
    }
}
