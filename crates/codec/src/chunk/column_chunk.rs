//! An encoded column chunk and its metadata.

use bytes::Bytes;
use parquet::basic::CompressionCodec as ParquetCodec;

/// The compression of a chunk's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CompressionCodec {
    /// No compression.
    Uncompressed,
    /// Snappy's raw format.
    Snappy,
    /// Zstandard.
    Zstd,
}

impl CompressionCodec {
    const ALL: [Self; 3] = [Self::Uncompressed, Self::Snappy, Self::Zstd];

    /// Returns the stable number that identifies this codec on the wire and in stored records.
    pub fn id(self) -> i32 {
        match self {
            Self::Uncompressed => 0,
            Self::Snappy => 1,
            Self::Zstd => 2,
        }
    }

    /// Returns the codec with this [`id`](Self::id), if there is one.
    pub fn from_id(id: i32) -> Option<Self> {
        Self::ALL.into_iter().find(|codec| codec.id() == id)
    }

    pub(crate) fn to_parquet(self) -> ParquetCodec {
        match self {
            Self::Uncompressed => ParquetCodec::UNCOMPRESSED,
            Self::Snappy => ParquetCodec::SNAPPY,
            Self::Zstd => ParquetCodec::ZSTD,
        }
    }

    pub(crate) fn from_parquet(parquet_codec: ParquetCodec) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|codec| codec.to_parquet() == parquet_codec)
    }
}

/// The statistics of a chunk, as in a Parquet footer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ChunkStatistics {
    /// The number of levels that have no value.
    pub null_count: u64,
    /// A lower bound of the values, which [`LeafType::decode_bound`](crate::LeafType::decode_bound)
    /// decodes.
    pub min: Option<Bytes>,
    /// An upper bound of the values, in the same encoding as `min`.
    pub max: Option<Bytes>,
    /// Whether `min` or `max` was truncated, so that it need not be one of the values.
    pub is_truncated: bool,
}

/// The encoded pages of one leaf column of one row group.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// The compression of the pages.
    pub codec: CompressionCodec,
    /// The CRC-32 of `data`.
    pub crc: u32,
    /// The pages with their headers, exactly as a Parquet file stores them.
    pub data: Bytes,
    /// The statistics, which verification computes.
    pub statistics: Option<ChunkStatistics>,
}

impl Chunk {
    /// Creates a chunk without statistics, and computes its CRC.
    pub fn new(codec: CompressionCodec, data: Bytes) -> Self {
        Self {
            codec,
            crc: crc32fast::hash(&data),
            data,
            statistics: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codec_ids_are_stable() {
        assert_eq!(CompressionCodec::ALL.map(CompressionCodec::id), [0, 1, 2]);
        assert_eq!(CompressionCodec::from_id(1), Some(CompressionCodec::Snappy));
        assert_eq!(CompressionCodec::from_id(3), None);
    }
}
