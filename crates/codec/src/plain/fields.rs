//! The field numbers of the `Columns` and `Values` messages.

use prost::encoding::WireType;
use tunnel_types::Type;

/// The only field of `Columns`.
pub(super) const COLUMNS: u32 = 1;

// The fields of `Values`.
pub(super) const NULLS: u32 = 1;
pub(super) const BOOLS: u32 = 2;
pub(super) const INTS: u32 = 3;
pub(super) const FLOATS: u32 = 4;
pub(super) const DOUBLES: u32 = 5;
pub(super) const STRINGS: u32 = 6;
pub(super) const BINARIES: u32 = 7;
pub(super) const LENGTHS: u32 = 8;
pub(super) const CHILDREN: u32 = 9;

/// The length of a string or binary entry up to this size takes one byte.
pub(super) const MAX_SHORT_ENTRY_BYTES: usize = 127;

/// Returns the byte that starts each entry of [`STRINGS`] or [`BINARIES`].
pub(super) fn get_entry_key(field_number: u32) -> u8 {
    (field_number << 3) as u8 | WireType::LengthDelimited as u8
}

/// Returns the number and the name of the field of `Values` that holds entries of `data_type`.
pub(super) fn get_entry_field(data_type: &Type) -> (u32, &'static str) {
    match data_type {
        Type::Boolean => (BOOLS, "bools"),
        Type::TinyInt
        | Type::SmallInt
        | Type::Int
        | Type::BigInt
        | Type::Date
        | Type::Timestamp(_) => (INTS, "ints"),
        Type::Float => (FLOATS, "floats"),
        Type::Double => (DOUBLES, "doubles"),
        Type::Text(_) | Type::Decimal { .. } => (STRINGS, "strings"),
        Type::Binary => (BINARIES, "binaries"),
        Type::Array(_) | Type::Map(..) => (LENGTHS, "lengths"),
        Type::Struct(_) => (CHILDREN, "children"),
    }
}
