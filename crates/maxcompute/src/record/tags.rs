//! The protobuf tags of the record format.

use prost::encoding::WireType;
use tunnel_types::{TimestampKind, Type};

/// Ends a record. Its value is the record's CRC.
pub(super) const RECORD_END: u64 = build_tag(33_553_408, WireType::Varint);
/// Starts the footer. Its value is the record count.
pub(super) const FOOTER_COUNT: u64 = build_tag(33_554_430, WireType::Varint);
/// Ends the footer. Its value is the CRC of the records' CRCs.
pub(super) const FOOTER_CRC: u64 = build_tag(33_554_431, WireType::Varint);

const fn build_tag(field_number: u64, wire_type: WireType) -> u64 {
    field_number << 3 | wire_type as u64
}

/// Returns the field number in `tag`.
#[inline]
pub(super) fn get_field_number(tag: u64) -> u32 {
    (tag >> 3) as u32
}

/// Returns the tag of the column at the zero-based `index`.
pub(super) fn build_column_tag(index: usize, data_type: &Type) -> u64 {
    let wire_type = match data_type {
        Type::Boolean
        | Type::TinyInt
        | Type::SmallInt
        | Type::Int
        | Type::BigInt
        | Type::Date
        | Type::Timestamp(TimestampKind::DateTime) => WireType::Varint,
        Type::Float => WireType::ThirtyTwoBit,
        Type::Double => WireType::SixtyFourBit,
        Type::Decimal { .. }
        | Type::Text(_)
        | Type::Binary
        | Type::Timestamp(TimestampKind::Ntz | TimestampKind::Instant)
        | Type::Array(_)
        | Type::Map(..)
        | Type::Struct(_) => WireType::LengthDelimited,
    };
    build_tag(index as u64 + 1, wire_type)
}
