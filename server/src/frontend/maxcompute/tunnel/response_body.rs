//! Streams a range of a download session as a response, encoding it on the CPU pool.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_select::concat::concat_batches;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tunnel_codec::{BatchEncoding, Layout, estimate_batch_size};
use tunnel_maxcompute::BodyEncoder;
use tunnel_runtime::cpu;
use tunnel_table::{FetchedSlice, SliceIterator, SliceOutput};
use tunnel_types::{Column, Result};

use super::csv::CsvEncoder;
use crate::auth::Caller;
use crate::frontend::maxcompute::response::{ApiResponse, set_header};
use crate::service::download::{
    DownloadInfo, DownloadService, RangeEncoder, ReadRangeRequest, split_into_messages,
};

/// Encodes the rows of one response. Its state spans batches, so it cannot be a [`RangeEncoder`].
pub(super) enum RowEncoder {
    Wire(Box<BodyEncoder>),
    Csv(CsvEncoder),
}

impl RowEncoder {
    fn get_content_type(&self) -> &'static str {
        match self {
            Self::Wire(_) => "application/octet-stream",
            Self::Csv(_) => "text/csv; charset=utf-8",
        }
    }

    fn encode_batch(&mut self, batch: &RecordBatch) -> Result<Bytes> {
        match self {
            Self::Wire(encoder) => encoder.encode_batch(batch),
            Self::Csv(encoder) => encoder.encode_batch(batch),
        }
    }

    fn finish(self) -> Result<Bytes> {
        match self {
            Self::Wire(encoder) => encoder.finish(),
            Self::Csv(encoder) => Ok(encoder.finish()),
        }
    }
}

/// Some rows and columns of a download session.
pub(super) struct RowSelection<'a> {
    pub(super) download: &'a DownloadInfo,
    pub(super) columns: &'a [Column],
    pub(super) start_row: u64,
    /// `None` selects all remaining rows.
    pub(super) row_count: Option<u64>,
}

/// Returns an error in the first batch. A later one fails the body, which breaks the HTTP framing.
pub(super) async fn stream_rows(
    downloads: &DownloadService,
    caller: &Caller,
    selection: RowSelection<'_>,
    encoder: RowEncoder,
) -> Result<ApiResponse> {
    let request = ReadRangeRequest {
        session_id: selection.download.id,
        start_row: selection.start_row,
        row_count: selection.row_count,
        columns: Vec::from_iter(selection.columns.iter().map(|column| column.name.clone())),
        encoding: BatchEncoding::default(),
        skips_compression: false,
        filter: selection.download.filter.clone(),
    };
    let content_type = encoder.get_content_type();
    let batches = downloads.read_range_with_encoder(caller.clone(), request, BatchSplitter);
    let initial_state = Some((batches.await?.boxed(), encoder));
    let mut chunks = stream::try_unfold(initial_state, |state| async {
        let Some((mut batches, mut encoder)) = state else {
            return Ok(None);
        };
        let Some(batch) = batches.try_next().await? else {
            return Ok(Some((cpu::spawn(move || encoder.finish()).await?, None)));
        };
        let encoding = cpu::spawn(move || Ok((encoder.encode_batch(&batch)?, encoder)));
        let (chunk, encoder) = encoding.await?;
        Result::<_>::Ok(Some((chunk, Some((batches, encoder)))))
    })
    .boxed();
    let first_chunk = chunks.try_next().await?;
    let frames = stream::iter(first_chunk.map(Ok))
        .chain(chunks)
        .inspect_err(|error| tracing::warn!(%error, "a download failed after its response began"))
        .map_ok(Frame::data);
    let mut response = ApiResponse::new(StreamBody::new(frames).boxed_unsync());
    set_header(&mut response, "content-type", content_type);
    Ok(response)
}

/// Yields a range as small batches.
#[derive(Clone)]
struct BatchSplitter;

impl RangeEncoder for BatchSplitter {
    type Batch = RecordBatch;
    type Message = RecordBatch;

    fn get_slice_output(&self) -> SliceOutput {
        SliceOutput::Batches
    }

    fn encode_slice(
        &self,
        slice: FetchedSlice,
        layout: Arc<Layout>,
    ) -> Result<SliceIterator<Vec<RecordBatch>>> {
        let batches = slice.into_batches()?;
        Ok(Box::new(batches.map(move |batch| {
            Ok(split_into_messages(batch?, &layout))
        })))
    }

    fn get_size_bytes(batch: &RecordBatch) -> usize {
        estimate_batch_size(batch)
    }

    fn frame_batch(&mut self, batch: RecordBatch) -> Vec<RecordBatch> {
        vec![batch]
    }

    fn detach_message(batch: RecordBatch) -> RecordBatch {
        // The concatenation of a single batch would share its buffers.
        concat_batches(batch.schema_ref(), [&batch, &batch.slice(0, 0)]).unwrap_or(batch)
    }
}
