//! The messages of a batch stream.

use bytes::Bytes;
use tunnel_proto::limits::TARGET_MESSAGE_BYTES;
use tunnel_types::limits::{MAX_BATCH_ROWS, MAX_ROW_GROUP_BYTES, MIB};
use tunnel_types::{PartitionValues, Result, bail};

use super::checksum::{Trailer, compute_row_group_crc};
use crate::chunk::{ChunkStatistics, CompressionCodec};
use crate::encoded_batch::PlainBatch;

/// Smaller chunks are copied into shared messages. Larger ones are sent and received without a copy.
pub(super) const MIN_ZERO_COPY_CHUNK_BYTES: usize = TARGET_MESSAGE_BYTES / 16;

/// One message of an upload or download stream. A received message is not yet validated.
#[derive(Clone, Debug)]
pub enum StreamMessage {
    /// A complete plain batch.
    PlainBatch {
        /// The batch.
        batch: PlainBatch,
        /// The CRC-32 of the batch's data.
        crc: u32,
    },
    /// The start of a row group.
    RowGroupHeader(RowGroupHeader),
    /// The next bytes of the current row group's chunks. An empty message is a heartbeat, and is
    /// valid between batches too.
    ChunkData(Bytes),
    /// The end of the stream.
    Trailer(Trailer),
}

/// Describes a row group whose chunk data follows.
#[derive(Clone, Debug)]
pub struct RowGroupHeader {
    /// The number of rows.
    pub row_count: usize,
    /// The CRC-32 of the chunks' CRCs and the partition values.
    pub crc: u32,
    /// The value of each partition column.
    pub partition_values: PartitionValues,
    /// The chunks, in the order in which their data follows.
    pub chunks: Vec<ChunkHeader>,
    /// If set, the chunks' data does not follow, and the receiver reads it from there.
    pub locations: Option<ChunkLocations>,
}

/// Where the chunks of a row group are in the sender's file system.
#[derive(Clone, Debug)]
pub struct ChunkLocations {
    /// The absolute path of a Parquet file.
    pub path: String,
    /// The offset in that file of each chunk.
    pub offsets: Vec<u64>,
}

impl RowGroupHeader {
    /// Creates the header of a row group whose chunk data follows, and computes its CRC.
    pub fn new(
        row_count: usize,
        partition_values: PartitionValues,
        chunks: Vec<ChunkHeader>,
    ) -> Self {
        Self {
            row_count,
            crc: compute_row_group_crc(chunks.iter().map(|chunk| chunk.crc), &partition_values),
            partition_values,
            chunks,
            locations: None,
        }
    }

    /// Returns the total declared size of the chunks, which a receiver must be able to buffer.
    ///
    /// # Errors
    ///
    /// `Limit` if the size or the row count exceeds the maximum for a batch.
    pub fn validate_size(&self) -> Result<usize> {
        let chunk_sizes = self.chunks.iter().map(|chunk| chunk.size_bytes);
        let size_bytes = chunk_sizes.fold(0, u64::saturating_add);
        validate_batch_size(self.row_count, size_bytes)?;
        Ok(size_bytes as usize)
    }
}

/// Describes one chunk of a row group.
#[derive(Clone, Debug)]
pub struct ChunkHeader {
    /// The compression of the chunk's pages.
    pub codec: CompressionCodec,
    /// The size of the chunk's data.
    pub size_bytes: u64,
    /// The CRC-32 of the chunk's data.
    pub crc: u32,
    /// The chunk's statistics, if the sender has them.
    pub statistics: Option<ChunkStatistics>,
}

pub(super) fn validate_batch_size(row_count: usize, size_bytes: u64) -> Result<()> {
    if size_bytes > MAX_ROW_GROUP_BYTES as u64 || row_count > MAX_BATCH_ROWS {
        bail!(
            Limit,
            "a batch may hold at most {MAX_BATCH_ROWS} rows and {} MiB, but this one has {row_count} rows and {size_bytes} bytes; send smaller batches",
            MAX_ROW_GROUP_BYTES / MIB
        );
    }
    Ok(())
}
