//! Frames batches as messages.

use bytes::BytesMut;
use tunnel_proto::limits::TARGET_MESSAGE_BYTES;

use super::checksum::{StreamChecksum, Trailer};
use super::message::{ChunkHeader, MIN_ZERO_COPY_CHUNK_BYTES, RowGroupHeader, StreamMessage};
use crate::chunk::Chunk;
use crate::encoded_batch::EncodedBatch;

/// A larger chunk is split into several messages.
const MAX_CHUNK_MESSAGE_BYTES: usize = 2 * TARGET_MESSAGE_BYTES;

/// Frames the batches of one stream as messages.
#[derive(Clone, Default)]
pub struct StreamEncoder {
    checksum: StreamChecksum,
}

impl StreamEncoder {
    /// Returns the messages of the next batch.
    pub fn encode(&mut self, batch: EncodedBatch) -> Vec<StreamMessage> {
        match batch {
            EncodedBatch::Plain(batch) => {
                let crc = crc32fast::hash(&batch.data);
                self.checksum.add_batch(batch.row_count as u64, crc);
                vec![StreamMessage::PlainBatch { batch, crc }]
            }
            EncodedBatch::RowGroup(row_group) => {
                let chunks = row_group.chunks.iter().map(build_chunk_header).collect();
                let header =
                    RowGroupHeader::new(row_group.row_count, row_group.partition_values, chunks);
                let mut messages = vec![self.encode_header(header)];
                append_chunk_data(row_group.chunks, &mut messages);
                messages
            }
        }
    }

    /// Returns the first message of the next row group, which is its only one if it has locations.
    pub fn encode_header(&mut self, header: RowGroupHeader) -> StreamMessage {
        self.checksum.add_batch(header.row_count as u64, header.crc);
        StreamMessage::RowGroupHeader(header)
    }

    /// Returns the trailer for the batches encoded so far.
    pub fn trailer(&self) -> Trailer {
        self.checksum.trailer()
    }
}

fn build_chunk_header(chunk: &Chunk) -> ChunkHeader {
    ChunkHeader {
        codec: chunk.codec,
        size_bytes: chunk.data.len() as u64,
        crc: chunk.crc,
        statistics: chunk.statistics.clone(),
    }
}

/// Appends the data of `chunks`. Consecutive small chunks share a message. Every other chunk has
/// messages of its own, which reference its bytes.
fn append_chunk_data(chunks: Vec<Chunk>, messages: &mut Vec<StreamMessage>) {
    let mut small_chunks = BytesMut::new();
    for Chunk { mut data, .. } in chunks {
        let is_small = data.len() < MIN_ZERO_COPY_CHUNK_BYTES;
        if !small_chunks.is_empty() && (!is_small || small_chunks.len() >= TARGET_MESSAGE_BYTES) {
            messages.push(StreamMessage::ChunkData(small_chunks.split().freeze()));
        }
        if is_small {
            small_chunks.extend_from_slice(&data);
            continue;
        }
        while !data.is_empty() {
            let message_bytes = data.len().min(MAX_CHUNK_MESSAGE_BYTES);
            messages.push(StreamMessage::ChunkData(data.split_to(message_bytes)));
        }
    }
    if !small_chunks.is_empty() {
        messages.push(StreamMessage::ChunkData(small_chunks.freeze()));
    }
}
