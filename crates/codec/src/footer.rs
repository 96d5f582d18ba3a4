//! The metadata of chunks in a Parquet footer: their statistics, CRCs and byte ranges.

use std::ops::Range;

use bytes::Bytes;
use parquet::basic::Type as PhysicalType;
use parquet::data_type::ByteArray;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::statistics::{Statistics, ValueStatistics};
use tunnel_types::Value;

use crate::chunk::{ChunkStatistics, LeafType};

/// The footer key whose value has each chunk's CRC as 8 hexadecimal digits, in file order.
pub(crate) const CHUNK_CRCS_KEY: &str = "tunnel.crc32";

pub(crate) fn format_chunk_crc(crc: u32) -> String {
    format!("{crc:08x}")
}

/// Returns the CRC of every chunk in file order, if a [`FileBuilder`](crate::FileBuilder) wrote the
/// file.
pub fn read_chunk_crcs(metadata: &ParquetMetaData) -> Option<Vec<u32>> {
    let file_metadata = metadata.file_metadata();
    let entries = file_metadata.key_value_metadata()?;
    let entry = entries.iter().find(|entry| entry.key == CHUNK_CRCS_KEY)?;
    let parse_crc = |digits: &[u8]| u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    let digit_groups = entry.value.as_ref()?.as_bytes().chunks(8);
    let crcs: Vec<_> = digit_groups.map(parse_crc).collect::<Option<_>>()?;
    let chunk_count = metadata.num_row_groups() * file_metadata.schema_descr().num_columns();
    (crcs.len() == chunk_count).then_some(crcs)
}

/// Returns the byte range of a chunk in its file. It does not panic on negative or overflowing
/// values in the footer, so the range may lie outside the file.
pub fn get_chunk_byte_range(column: &ColumnChunkMetaData) -> Range<u64> {
    let start = column
        .dictionary_page_offset()
        .filter(|&offset| offset > 0)
        .unwrap_or(column.data_page_offset()) as u64;
    start..start.saturating_add(column.compressed_size() as u64)
}

/// Returns the statistics of a chunk in a file that a [`FileBuilder`](crate::FileBuilder) wrote.
pub fn read_chunk_statistics(column: &ColumnChunkMetaData) -> Option<ChunkStatistics> {
    let statistics = column.statistics()?;
    Some(ChunkStatistics {
        null_count: statistics.null_count_opt()?,
        min: statistics.min_bytes_opt().map(Bytes::copy_from_slice),
        max: statistics.max_bytes_opt().map(Bytes::copy_from_slice),
        is_truncated: statistics.min_bytes_opt().is_some() && !statistics.min_is_exact(),
    })
}

pub(crate) fn to_parquet_statistics(
    leaf_type: &LeafType,
    statistics: &ChunkStatistics,
) -> Statistics {
    let decode_integer = |bound: &Bytes| leaf_type.decode_bound(bound)?.as_integer();
    let decode_float = |bound: &Bytes| match leaf_type.decode_bound(bound)? {
        Value::Float(float) => Some(float),
        _ => None,
    };
    match leaf_type.physical_type() {
        PhysicalType::BOOLEAN => Statistics::Boolean(to_value_statistics(statistics, |bound| {
            Some(*bound.first()? != 0)
        })),
        PhysicalType::INT32 => Statistics::Int32(to_value_statistics(statistics, |bound| {
            Some(decode_integer(bound)? as i32)
        })),
        PhysicalType::INT64 => Statistics::Int64(to_value_statistics(statistics, |bound| {
            Some(decode_integer(bound)? as i64)
        })),
        PhysicalType::FLOAT => Statistics::Float(to_value_statistics(statistics, |bound| {
            Some(decode_float(bound)? as f32)
        })),
        PhysicalType::DOUBLE => Statistics::Double(to_value_statistics(statistics, decode_float)),
        PhysicalType::BYTE_ARRAY => {
            Statistics::ByteArray(to_value_statistics(statistics, |bound| {
                Some(bound.clone().into())
            }))
        }
        // No layout has an INT96 leaf.
        PhysicalType::FIXED_LEN_BYTE_ARRAY | PhysicalType::INT96 => {
            Statistics::FixedLenByteArray(to_value_statistics(statistics, |bound| {
                Some(ByteArray::from(bound.clone()).into())
            }))
        }
    }
}

fn to_value_statistics<T>(
    statistics: &ChunkStatistics,
    decode_bound: impl Fn(&Bytes) -> Option<T>,
) -> ValueStatistics<T> {
    let min = statistics.min.as_ref().and_then(&decode_bound);
    let max = statistics.max.as_ref().and_then(&decode_bound);
    let is_exact = min.is_some() && !statistics.is_truncated;
    ValueStatistics::new(min, max, None, Some(statistics.null_count), false)
        .with_min_is_exact(is_exact)
        .with_max_is_exact(is_exact)
}
