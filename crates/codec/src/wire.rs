//! Converts stream messages to and from `tunnel.v1`. Payloads are moved, never copied.
//!
//! No other module of this crate uses the generated types.

use prost::Message;
use tunnel_proto::v1;
use tunnel_proto::v1::batch::Body;
use tunnel_proto::v1::read_range_response::Part as ResponsePart;
use tunnel_proto::v1::write_block_request::Part as RequestPart;
use tunnel_types::{Error, Result, bail, error};

use crate::chunk::{ChunkStatistics, CompressionCodec};
use crate::encoded_batch::{BatchEncoding, PlainBatch};
use crate::stream::{ChunkHeader, ChunkLocations, RowGroupHeader, StreamMessage, Trailer};

/// Converts the number of a [`v1::Form`].
///
/// # Errors
///
/// `Invalid` if `form` is not a value of that enum.
pub fn parse_batch_encoding(form: i32) -> Result<BatchEncoding> {
    match v1::Form::try_from(form) {
        Ok(form) => Ok(form.into()),
        Err(cause) => Err(error!(
            Invalid,
            "unknown form {form}; expected FORM_PLAIN, FORM_ZSTD or FORM_PARQUET"
        )
        .with_source(cause)),
    }
}

/// Serializes `statistics` as a [`v1::ChunkStatistics`] message, which is also their stored format.
pub fn serialize_statistics(statistics: &ChunkStatistics) -> Vec<u8> {
    v1::ChunkStatistics::from(statistics.clone()).encode_to_vec()
}

/// Parses the output of [`serialize_statistics`]. Returns `None` if `bytes` is malformed.
pub fn deserialize_statistics(bytes: &[u8]) -> Option<ChunkStatistics> {
    v1::ChunkStatistics::decode(bytes).ok().map(Into::into)
}

impl From<BatchEncoding> for v1::Form {
    fn from(encoding: BatchEncoding) -> Self {
        match encoding {
            BatchEncoding::Plain => Self::Plain,
            BatchEncoding::Zstd => Self::Zstd,
            BatchEncoding::Parquet => Self::Parquet,
        }
    }
}

impl From<v1::Form> for BatchEncoding {
    fn from(form: v1::Form) -> Self {
        match form {
            v1::Form::Plain => Self::Plain,
            v1::Form::Zstd => Self::Zstd,
            v1::Form::Parquet => Self::Parquet,
        }
    }
}

impl From<ChunkStatistics> for v1::ChunkStatistics {
    fn from(statistics: ChunkStatistics) -> Self {
        Self {
            null_count: statistics.null_count,
            min: statistics.min,
            max: statistics.max,
            truncated: statistics.is_truncated,
        }
    }
}

impl From<v1::ChunkStatistics> for ChunkStatistics {
    fn from(statistics: v1::ChunkStatistics) -> Self {
        Self {
            null_count: statistics.null_count,
            min: statistics.min,
            max: statistics.max,
            is_truncated: statistics.truncated,
        }
    }
}

impl From<ChunkHeader> for v1::Chunk {
    fn from(header: ChunkHeader) -> Self {
        Self {
            codec: header.codec.id(),
            size: header.size_bytes,
            crc32: header.crc,
            statistics: header.statistics.map(Into::into),
        }
    }
}

impl TryFrom<v1::Chunk> for ChunkHeader {
    type Error = Error;

    fn try_from(chunk: v1::Chunk) -> Result<Self> {
        let codec = CompressionCodec::from_id(chunk.codec)
            .ok_or_else(|| error!(BadData, "a chunk has the unknown codec {}", chunk.codec))?;
        Ok(Self {
            codec,
            size_bytes: chunk.size,
            crc: chunk.crc32,
            statistics: chunk.statistics.map(Into::into),
        })
    }
}

impl From<StreamMessage> for ResponsePart {
    fn from(message: StreamMessage) -> Self {
        match message {
            StreamMessage::PlainBatch { batch, crc } => {
                let body = if batch.is_compressed {
                    Body::ZstdColumns(batch.data)
                } else {
                    Body::Columns(batch.data)
                };
                Self::Batch(v1::Batch {
                    rows: batch.row_count as u64,
                    crc32: crc,
                    body: Some(body),
                })
            }
            StreamMessage::RowGroupHeader(header) => {
                let partition_values = header.partition_values.into_iter();
                let row_group = v1::RowGroup {
                    partition: partition_values.map(|text| v1::Cell { text }).collect(),
                    chunks: header.chunks.into_iter().map(Into::into).collect(),
                    locations: header.locations.map(|ChunkLocations { path, offsets }| {
                        v1::ChunkLocations { path, offsets }
                    }),
                };
                Self::Batch(v1::Batch {
                    rows: header.row_count as u64,
                    crc32: header.crc,
                    body: Some(Body::RowGroup(row_group)),
                })
            }
            StreamMessage::ChunkData(data) => Self::ChunkData(data),
            StreamMessage::Trailer(trailer) => Self::Trailer(v1::Trailer {
                rows: trailer.row_count,
                crc32: trailer.crc,
            }),
        }
    }
}

impl TryFrom<ResponsePart> for StreamMessage {
    type Error = Error;

    fn try_from(part: ResponsePart) -> Result<Self> {
        match part {
            ResponsePart::Batch(batch) => convert_batch(batch),
            ResponsePart::ChunkData(data) => Ok(Self::ChunkData(data)),
            ResponsePart::Trailer(trailer) => Ok(Self::Trailer(Trailer {
                row_count: trailer.rows,
                crc: trailer.crc32,
            })),
        }
    }
}

impl TryFrom<v1::Batch> for StreamMessage {
    type Error = Error;

    fn try_from(batch: v1::Batch) -> Result<Self> {
        convert_batch(batch)
    }
}

/// `WriteStream` has no trailer, so one becomes a keepalive.
impl From<StreamMessage> for v1::WriteStreamRequest {
    fn from(message: StreamMessage) -> Self {
        let mut request = Self::default();
        match ResponsePart::from(message) {
            ResponsePart::Batch(batch) => request.batch = Some(batch),
            ResponsePart::ChunkData(data) => request.chunk_data = data,
            ResponsePart::Trailer(_) => {}
        }
        request
    }
}

fn convert_batch(batch: v1::Batch) -> Result<StreamMessage> {
    // The decoder rejects a saturated count, since it exceeds the limit.
    let row_count = usize::try_from(batch.rows).unwrap_or(usize::MAX);
    let crc = batch.crc32;
    let build_plain_message = |data, is_compressed| StreamMessage::PlainBatch {
        batch: PlainBatch {
            row_count,
            data,
            is_compressed,
        },
        crc,
    };
    match batch.body {
        Some(Body::Columns(data)) => Ok(build_plain_message(data, false)),
        Some(Body::ZstdColumns(data)) => Ok(build_plain_message(data, true)),
        Some(Body::RowGroup(row_group)) => {
            let cells = row_group.partition.into_iter();
            let chunks = row_group.chunks.into_iter().map(ChunkHeader::try_from);
            Ok(StreamMessage::RowGroupHeader(RowGroupHeader {
                row_count,
                crc,
                partition_values: cells.map(|cell| cell.text).collect(),
                chunks: chunks.collect::<Result<_>>()?,
                locations: row_group
                    .locations
                    .map(|v1::ChunkLocations { path, offsets }| ChunkLocations { path, offsets }),
            }))
        }
        None => bail!(
            BadData,
            "a batch has no columns; set Batch.columns, Batch.zstd_columns or Batch.row_group"
        ),
    }
}

impl From<StreamMessage> for v1::ReadRangeResponse {
    fn from(message: StreamMessage) -> Self {
        Self {
            part: Some(message.into()),
        }
    }
}

impl From<StreamMessage> for v1::WriteBlockRequest {
    fn from(message: StreamMessage) -> Self {
        let part = match ResponsePart::from(message) {
            ResponsePart::Batch(batch) => RequestPart::Batch(batch),
            ResponsePart::ChunkData(data) => RequestPart::ChunkData(data),
            ResponsePart::Trailer(trailer) => RequestPart::Trailer(trailer),
        };
        Self { part: Some(part) }
    }
}

impl TryFrom<v1::WriteBlockRequest> for StreamMessage {
    type Error = Error;

    fn try_from(request: v1::WriteBlockRequest) -> Result<Self> {
        let part = match request.part {
            Some(RequestPart::Batch(batch)) => ResponsePart::Batch(batch),
            Some(RequestPart::ChunkData(data)) => ResponsePart::ChunkData(data),
            Some(RequestPart::Trailer(trailer)) => ResponsePart::Trailer(trailer),
            Some(RequestPart::Header(_)) | None => bail!(
                Invalid,
                "after the header, each message of a block must be a batch, chunk data or the trailer"
            ),
        };
        part.try_into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codec_ids_match_the_protocol() {
        assert_eq!(
            CompressionCodec::Uncompressed.id(),
            v1::Codec::Uncompressed as i32
        );
        assert_eq!(CompressionCodec::Snappy.id(), v1::Codec::Snappy as i32);
        assert_eq!(CompressionCodec::Zstd.id(), v1::Codec::Zstd as i32);
    }

    #[test]
    fn serialized_statistics_are_stable() {
        let statistics = ChunkStatistics {
            null_count: 3,
            min: Some("a".into()),
            max: Some("z".into()),
            is_truncated: true,
        };
        let bytes = b"\x08\x03\x12\x01a\x1a\x01z\x20\x01";
        assert_eq!(serialize_statistics(&statistics), bytes);
        assert_eq!(deserialize_statistics(bytes), Some(statistics));
    }
}
