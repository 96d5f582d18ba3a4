//! The type of one Parquet leaf column.

use parquet::basic::{ConvertedType, LogicalType, Type as PhysicalType};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::schema::types::ColumnDescPtr;
use tunnel_types::{Type, Value};

use super::bits::decode_big_endian;
use super::column_chunk::CompressionCodec;

/// The type of one Parquet leaf column.
#[derive(Clone, Debug)]
pub struct LeafType {
    /// The scalar type of the values.
    pub data_type: Type,
    /// The column's description in the Parquet schema.
    pub descriptor: ColumnDescPtr,
    /// Whether pages that are encoded for it may be compressed.
    pub(crate) allows_compression: bool,
}

impl LeafType {
    /// Decodes the `min` or `max` of a [`ChunkStatistics`](crate::ChunkStatistics). Returns `None`
    /// if `bytes` is not a bound of this type.
    pub fn decode_bound(&self, bytes: &[u8]) -> Option<Value<'static>> {
        let integer = match self.physical_type() {
            PhysicalType::BOOLEAN => return Some(Value::Bool(*bytes.first()? != 0)),
            PhysicalType::FLOAT => return Some(f32::from_le_bytes(bytes.try_into().ok()?).into()),
            PhysicalType::DOUBLE => return Some(f64::from_le_bytes(bytes.try_into().ok()?).into()),
            PhysicalType::BYTE_ARRAY => {
                return Some(String::from_utf8(bytes.to_vec()).ok()?.into());
            }
            PhysicalType::INT32 => i32::from_le_bytes(bytes.try_into().ok()?).into(),
            PhysicalType::INT64 => i64::from_le_bytes(bytes.try_into().ok()?).into(),
            PhysicalType::INT96 | PhysicalType::FIXED_LEN_BYTE_ARRAY => decode_big_endian(bytes),
        };
        Some(match self.data_type {
            Type::Decimal { scale, .. } => Value::Decimal(integer, scale),
            _ => Value::Int(integer as i64),
        })
    }

    /// Returns the codec of a chunk in any Parquet file, if that chunk can be used for this leaf
    /// without re-encoding: its type and levels are equivalent, and its codec is supported.
    pub fn get_passthrough_codec(&self, column: &ColumnChunkMetaData) -> Option<CompressionCodec> {
        let expected = &self.descriptor;
        let actual = column.column_descr();
        let has_same_logical_type = match self.data_type {
            Type::Int | Type::BigInt => {
                matches!(
                    actual.logical_type_ref(),
                    None | Some(LogicalType::Integer(_))
                ) && matches!(
                    actual.converted_type(),
                    ConvertedType::NONE | ConvertedType::INT_32 | ConvertedType::INT_64
                )
            }
            Type::Decimal { scale, .. } => {
                actual.converted_type() == ConvertedType::DECIMAL
                    && actual.type_scale() == i32::from(scale)
            }
            Type::Timestamp(_) => actual.logical_type_ref() == expected.logical_type_ref(),
            _ => actual.converted_type() == expected.converted_type(),
        };
        let has_same_physical_type = actual.physical_type() == self.physical_type()
            && (self.physical_type() != PhysicalType::FIXED_LEN_BYTE_ARRAY
                || actual.type_length() == expected.type_length());
        let has_same_levels = actual.path().parts().len() == expected.path().parts().len()
            && actual.max_def_level() == expected.max_def_level()
            && actual.max_rep_level() == expected.max_rep_level();
        let codec = CompressionCodec::from_parquet(column.compression_codec())?;
        (has_same_logical_type && has_same_physical_type && has_same_levels).then_some(codec)
    }

    pub(crate) fn physical_type(&self) -> PhysicalType {
        self.descriptor.physical_type()
    }

    pub(crate) fn is_nested(&self) -> bool {
        self.descriptor.path().parts().len() > 1
    }

    /// Returns whether the leaf is inside an array or a map.
    pub(crate) fn is_repeated(&self) -> bool {
        self.descriptor.max_rep_level() > 0
    }

    /// Returns the size of one value in bytes, or `None` for variable-length values.
    pub(crate) fn byte_width(&self) -> Option<usize> {
        match self.physical_type() {
            PhysicalType::BYTE_ARRAY => None,
            PhysicalType::FIXED_LEN_BYTE_ARRAY => Some(self.descriptor.type_length() as usize),
            PhysicalType::INT96 => Some(12),
            PhysicalType::INT64 | PhysicalType::DOUBLE => Some(8),
            PhysicalType::INT32 | PhysicalType::FLOAT => Some(4),
            PhysicalType::BOOLEAN => Some(1),
        }
    }

    pub(crate) fn is_byte_array(&self) -> bool {
        matches!(
            self.physical_type(),
            PhysicalType::BYTE_ARRAY | PhysicalType::FIXED_LEN_BYTE_ARRAY
        )
    }
}
