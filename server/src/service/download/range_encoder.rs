//! Converts the slices of a range to the messages of a protocol.

use std::sync::Arc;

use arrow_array::RecordBatch;
use bytes::Bytes;
use tunnel_codec::stream::{RowGroupHeader, StreamEncoder, StreamMessage};
use tunnel_codec::{BatchEncoding, EncodedBatch, Layout, encode_batches, split_batch};
use tunnel_table::{FetchedSlice, RowGroupSlice, SliceIterator, SliceOutput};
use tunnel_types::Result;
use tunnel_types::limits::{MAX_BATCH_ROWS, MIB};

/// The size of a message. The transport buffers a few for each stalled stream, outside any pool.
const MESSAGE_BYTES: usize = MIB / 4;
/// Stored chunks can be split anywhere, so smaller messages add no metadata.
const CHUNK_MESSAGE_BYTES: usize = MESSAGE_BYTES / 2;
/// A wide table has larger messages, because each repeats the metadata of every column.
const MIN_BYTES_PER_LEAF: usize = 4 << 10;
const MAX_MESSAGE_BYTES: usize = 2 * MIB;

/// The encoding of a range's stream. The same slice must always yield the same messages, because a
/// stream that stalls discards a slice, encodes it again and skips the messages that it has sent.
pub(crate) trait RangeEncoder: Clone + Send + Sync + 'static {
    /// Some encoded rows.
    type Batch: Send + 'static;
    /// An item of the stream.
    type Message: Send + 'static;

    /// Returns how [`Self::encode_slice`] consumes a slice.
    fn get_slice_output(&self) -> SliceOutput;

    /// Returns a batch that refers to the stored chunks of `slice`, if the client reads those itself.
    fn locate_slice(&self, _slice: &RowGroupSlice, _layout: &Arc<Layout>) -> Option<Self::Batch> {
        None
    }

    /// Encodes a slice in steps of bounded size. It runs on the CPU pool, as does each step.
    fn encode_slice(
        &self,
        slice: FetchedSlice,
        layout: Arc<Layout>,
    ) -> Result<SliceIterator<Vec<Self::Batch>>>;

    /// Returns the size of the data that a batch gives the client.
    fn get_size_bytes(batch: &Self::Batch) -> usize;

    /// Returns the messages of the stream's next batch.
    fn frame_batch(&mut self, batch: Self::Batch) -> Vec<Self::Message>;

    /// Returns the message that ends the stream, if the protocol has one.
    fn build_trailer(&self) -> Option<Self::Message> {
        None
    }

    /// Returns a message that shares no buffer with other messages.
    fn detach_message(message: Self::Message) -> Self::Message {
        message
    }
}

/// Splits a batch of `layout` into slices of the size of a message.
pub(crate) fn split_into_messages(batch: RecordBatch, layout: &Layout) -> Vec<RecordBatch> {
    let max_bytes = MIN_BYTES_PER_LEAF * layout.leaves().len();
    split_batch(
        batch,
        MAX_BATCH_ROWS,
        max_bytes.clamp(MESSAGE_BYTES, MAX_MESSAGE_BYTES),
    )
    .collect()
}

/// A batch of Tunnel's own stream.
pub(crate) enum WireBatch {
    Encoded(EncodedBatch),
    /// A row group whose chunks the client reads from their file.
    Located(RowGroupHeader),
}

/// Encodes a range as Tunnel's own checksummed stream.
#[derive(Clone)]
pub(crate) struct WireEncoder {
    encoding: BatchEncoding,
    /// Whether the client reads stored row groups from their files.
    sends_locations: bool,
    stream_encoder: StreamEncoder,
}

impl WireEncoder {
    pub(crate) fn new(encoding: BatchEncoding, is_client_local: bool) -> Self {
        Self {
            encoding,
            sends_locations: is_client_local && encoding == BatchEncoding::Parquet,
            stream_encoder: StreamEncoder::default(),
        }
    }
}

impl RangeEncoder for WireEncoder {
    type Batch = WireBatch;
    type Message = StreamMessage;

    fn get_slice_output(&self) -> SliceOutput {
        match self.encoding {
            BatchEncoding::Parquet => SliceOutput::RowGroups,
            BatchEncoding::Plain | BatchEncoding::Zstd => SliceOutput::Batches,
        }
    }

    fn locate_slice(&self, slice: &RowGroupSlice, layout: &Arc<Layout>) -> Option<WireBatch> {
        let header = self
            .sends_locations
            .then(|| slice.locate_chunks(layout.clone()))?;
        header.map(WireBatch::Located)
    }

    fn encode_slice(
        &self,
        slice: FetchedSlice,
        layout: Arc<Layout>,
    ) -> Result<SliceIterator<Vec<WireBatch>>> {
        let encoding = self.encoding;
        Ok(match self.get_slice_output() {
            SliceOutput::RowGroups => {
                let row_groups = slice.into_row_groups()?;
                Box::new(row_groups.map(|row_group| {
                    Ok(vec![WireBatch::Encoded(EncodedBatch::RowGroup(row_group?))])
                }))
            }
            SliceOutput::Batches => Box::new(slice.into_batches()?.map(move |batch| {
                let batches =
                    encode_batches(&layout, split_into_messages(batch?, &layout), encoding)?;
                Ok(batches.into_iter().map(WireBatch::Encoded).collect())
            })),
        })
    }

    fn get_size_bytes(batch: &WireBatch) -> usize {
        match batch {
            WireBatch::Encoded(batch) => batch.size_bytes(),
            WireBatch::Located(header) => {
                let chunks = header.chunks.iter();
                chunks.map(|chunk| chunk.size_bytes as usize).sum()
            }
        }
    }

    fn frame_batch(&mut self, batch: WireBatch) -> Vec<StreamMessage> {
        let batch = match batch {
            WireBatch::Encoded(batch) => batch,
            WireBatch::Located(header) => return vec![self.stream_encoder.encode_header(header)],
        };
        let mut messages = Vec::new();
        for message in self.stream_encoder.encode(batch) {
            match message {
                StreamMessage::ChunkData(data) => {
                    let parts = data.chunks(CHUNK_MESSAGE_BYTES);
                    messages
                        .extend(parts.map(|part| StreamMessage::ChunkData(data.slice_ref(part))));
                }
                other => messages.push(other),
            }
        }
        messages
    }

    fn build_trailer(&self) -> Option<StreamMessage> {
        Some(StreamMessage::Trailer(self.stream_encoder.trailer()))
    }

    fn detach_message(message: StreamMessage) -> StreamMessage {
        match message {
            StreamMessage::ChunkData(data) => {
                StreamMessage::ChunkData(Bytes::copy_from_slice(&data))
            }
            other => other,
        }
    }
}
