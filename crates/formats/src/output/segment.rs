//! Segments: consecutive rows, encoded in the output format and ready to be appended to a file.

use arrow_array::RecordBatch;
use arrow_ipc::writer::{EncodedData, IpcWriteOptions, write_message};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tunnel_codec::wire::{deserialize_statistics, serialize_statistics};
use tunnel_codec::{Chunk, CompressionCodec, RowGroup};
use tunnel_types::{PartitionValues, Result};

use super::error::to_internal_error;
use super::workbook::estimate_compressed_size;

/// Consecutive rows of one partition, encoded in the output format.
pub struct EncodedSegment {
    pub(super) row_count: usize,
    /// The values of the fetched partition columns. Empty unless files are split by partition.
    pub(super) partition_values: PartitionValues,
    pub(super) body: SegmentBody,
    pub(super) crc: u32,
}

impl EncodedSegment {
    /// Returns the number of rows in the segment.
    pub fn row_count(&self) -> usize {
        self.row_count
    }
}

pub(super) enum SegmentBody {
    Text(Bytes),
    RowGroup(RowGroup),
    IpcMessage {
        bytes: Bytes,
        metadata_bytes: usize,
    },
    /// Rows for a workbook, which is one compressed stream and so is encoded in order.
    SheetRows(RecordBatch),
}

/// What is needed to rebuild a [`SegmentBody`] from its bytes. Stored in resume records.
#[derive(Serialize, Deserialize)]
pub(super) enum SegmentMetadata {
    Text,
    #[serde(rename = "Group")]
    RowGroup(Vec<ChunkMetadata>),
    /// The length of the message's metadata.
    #[serde(rename = "Message")]
    IpcMessage(usize),
}

/// A column chunk's codec id, size in bytes and serialized statistics, stored as a JSON array.
#[derive(Serialize, Deserialize)]
pub(super) struct ChunkMetadata(i32, usize, Vec<u8>);

impl ChunkMetadata {
    fn from_chunk(chunk: &Chunk) -> Self {
        let statistics = chunk.statistics.as_ref().map(serialize_statistics);
        Self(
            chunk.codec.id(),
            chunk.data.len(),
            statistics.unwrap_or_default(),
        )
    }

    /// Rebuilds the chunk from the start of `bytes`, and advances `bytes` past it.
    fn take_chunk(self, bytes: &mut Bytes) -> Option<Chunk> {
        let Self(codec_id, size_bytes, statistics) = self;
        let codec = CompressionCodec::from_id(codec_id)?;
        let data = (size_bytes <= bytes.len()).then(|| bytes.split_to(size_bytes))?;
        Some(Chunk {
            statistics: Some(deserialize_statistics(&statistics)?),
            ..Chunk::new(codec, data)
        })
    }
}

/// Serializes an Arrow IPC message. Returns its bytes and the length of its metadata.
pub(super) fn serialize_ipc_message(message: EncodedData) -> Result<(Bytes, usize)> {
    let mut bytes = Vec::new();
    let (metadata_bytes, _) = write_message(&mut bytes, message, &IpcWriteOptions::default())
        .map_err(to_internal_error)?;
    Ok((bytes.into(), metadata_bytes))
}

impl SegmentBody {
    /// The inverse of [`Self::to_metadata`]. Returns `None` if `metadata` does not match `bytes`.
    pub(super) fn from_metadata(
        metadata: SegmentMetadata,
        row_count: usize,
        mut bytes: Bytes,
    ) -> Option<Self> {
        Some(match metadata {
            SegmentMetadata::Text => Self::Text(bytes),
            SegmentMetadata::IpcMessage(metadata_bytes) => Self::IpcMessage {
                bytes,
                metadata_bytes,
            },
            SegmentMetadata::RowGroup(chunks) => {
                let chunks = chunks.into_iter().map(|chunk| chunk.take_chunk(&mut bytes));
                Self::RowGroup(RowGroup {
                    row_count,
                    partition_values: Vec::new(),
                    chunks: chunks.collect::<Option<_>>()?,
                })
            }
        })
    }

    /// Returns `None` for a segment that cannot be rebuilt from its file.
    pub(super) fn to_metadata(&self) -> Option<SegmentMetadata> {
        Some(match self {
            Self::SheetRows(_) => return None,
            Self::Text(_) => SegmentMetadata::Text,
            Self::RowGroup(row_group) => {
                let chunks = row_group.chunks.iter().map(ChunkMetadata::from_chunk);
                SegmentMetadata::RowGroup(chunks.collect())
            }
            Self::IpcMessage { metadata_bytes, .. } => SegmentMetadata::IpcMessage(*metadata_bytes),
        })
    }

    /// Returns the size in the file, or an upper bound if the segment is not yet encoded.
    pub(super) fn size_bytes(&self) -> u64 {
        match self {
            Self::SheetRows(batch) => estimate_compressed_size(batch),
            Self::Text(bytes) | Self::IpcMessage { bytes, .. } => bytes.len() as u64,
            Self::RowGroup(row_group) => row_group
                .chunks
                .iter()
                .map(|chunk| chunk.data.len() as u64)
                .sum(),
        }
    }

    /// Returns an upper bound on what the segment adds to its file's footer.
    pub(super) fn estimate_footer_bytes(&self) -> u64 {
        match self {
            Self::Text(_) | Self::SheetRows(_) => 0,
            Self::RowGroup(row_group) => 64 + 400 * row_group.chunks.len() as u64,
            Self::IpcMessage { .. } => 24,
        }
    }

    pub(super) fn compute_crc(&self) -> u32 {
        match self {
            Self::SheetRows(_) => 0,
            Self::Text(bytes) | Self::IpcMessage { bytes, .. } => crc32fast::hash(bytes),
            Self::RowGroup(row_group) => {
                let mut hasher = crc32fast::Hasher::new();
                for chunk in &row_group.chunks {
                    hasher.update(&chunk.crc.to_le_bytes());
                }
                hasher.finalize()
            }
        }
    }
}
