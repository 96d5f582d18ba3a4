//! Serializes a batch as a `Columns` message.

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch};
use arrow_buffer::{ArrowNativeType, NullBuffer};
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint};
use tunnel_runtime::simd::{SHORT_COPY_BYTES, copy_prefix};
use tunnel_types::text::digits::{self, SLOT_BYTES};
use tunnel_types::{Type, arrays};

use super::fields::{
    BINARIES, BOOLS, CHILDREN, COLUMNS, DOUBLES, FLOATS, INTS, MAX_SHORT_ENTRY_BYTES, NULLS,
    STRINGS, get_entry_field, get_entry_key,
};
use super::varint::pack_varints;
use crate::layout::Layout;
use crate::zigzag::encode_zigzag;

/// The maximum size of the key and the length that precede a payload.
const MAX_FIELD_HEADER_BYTES: usize = 6;

/// Serializes `batch`, which has the schema of `layout`.
pub(crate) fn encode_columns(layout: &Layout, batch: &RecordBatch) -> Vec<u8> {
    let columns = layout.columns().iter().zip(batch.columns());
    let values_messages: Vec<_> = columns
        .map(|(column, array)| encode_values(array, &column.data_type))
        .collect();
    let field_sizes = values_messages
        .iter()
        .map(|payload| MAX_FIELD_HEADER_BYTES + payload.len());
    let mut message = Vec::with_capacity(field_sizes.sum());
    for values_message in values_messages {
        write_field(COLUMNS, &values_message, &mut message);
    }
    message
}

fn write_field(field_number: u32, payload: &[u8], message: &mut Vec<u8>) {
    encode_key(field_number, WireType::LengthDelimited, message);
    encode_varint(payload.len() as u64, message);
    message.extend_from_slice(payload);
}

/// Writes a packed repeated field, which is omitted if it has no entries.
fn write_packed_field(field_number: u32, packed: &[u8], message: &mut Vec<u8>) {
    if !packed.is_empty() {
        write_field(field_number, packed, message);
    }
}

/// Serializes one array as a `Values` message.
fn encode_values(array: &dyn Array, data_type: &Type) -> Vec<u8> {
    let mut message = Vec::new();
    if let Some(nulls) = array.nulls() {
        let null_flags: Vec<_> = nulls.iter().map(|is_valid| u8::from(!is_valid)).collect();
        write_field(NULLS, &null_flags, &mut message);
    }
    let (field_number, _) = get_entry_field(data_type);
    match field_number {
        BOOLS => {
            let flags: Vec<_> = array.as_boolean().values().iter().map(u8::from).collect();
            write_packed_field(field_number, &flags, &mut message);
        }
        FLOATS => {
            let floats = arrays::get_native_values::<f32>(array);
            let packed: Vec<_> = floats.iter().map(|float| float.to_le_bytes()).collect();
            write_packed_field(field_number, packed.as_flattened(), &mut message);
        }
        DOUBLES => {
            let doubles = arrays::get_native_values::<f64>(array);
            let packed: Vec<_> = doubles.iter().map(|double| double.to_le_bytes()).collect();
            write_packed_field(field_number, packed.as_flattened(), &mut message);
        }
        INTS => {
            let packed = match array.data_type().primitive_width() {
                Some(1) => pack_integers::<i8>(array),
                Some(2) => pack_integers::<i16>(array),
                Some(4) => pack_integers::<i32>(array),
                _ => pack_integers::<i64>(array),
            };
            write_packed_field(field_number, &packed, &mut message);
        }
        STRINGS | BINARIES => match *data_type {
            Type::Decimal { scale, .. } => write_decimals(array, scale, &mut message),
            _ => write_byte_arrays(field_number, array, &mut message),
        },
        _ => {
            let (offsets, children) = arrays::get_children(array);
            let child_rows = offsets.map_or(0..array.len(), |offsets| {
                offsets[0] as usize..offsets[array.len()] as usize
            });
            for (child, child_type) in children.iter().zip(data_type.children()) {
                let child = child.slice(child_rows.start, child_rows.len());
                write_field(CHILDREN, &encode_values(&child, child_type), &mut message);
            }
            let bounds = offsets.unwrap_or_default().windows(2);
            let packed = pack_varints(bounds.map(|bounds| (bounds[1] - bounds[0]) as u64));
            write_packed_field(field_number, &packed, &mut message);
        }
    }
    message
}

#[inline(always)]
fn is_valid(nulls: Option<&NullBuffer>, row: usize) -> bool {
    nulls.is_none_or(|nulls| nulls.is_valid(row))
}

/// Returns the zigzag varints of an integer array, with 0 for each NULL.
fn pack_integers<N: ArrowNativeType + Into<i64>>(array: &dyn Array) -> Vec<u8> {
    let nulls = array.nulls();
    let integers = arrays::get_native_values::<N>(array);
    pack_varints(
        integers
            .iter()
            .enumerate()
            .map(|(row, &integer)| encode_zigzag(integer.into() * i64::from(is_valid(nulls, row)))),
    )
}

/// Appends an entry of `strings` for each decimal, which is empty for a NULL.
fn write_decimals(array: &dyn Array, scale: u8, message: &mut Vec<u8>) {
    let nulls = array.nulls();
    let decimals = arrays::get_native_values::<i128>(array);
    let mut end = message.len();
    for (row, &unscaled) in decimals.iter().enumerate() {
        if message.len() < end + 2 + SLOT_BYTES {
            message.resize(2 * (end + 2 + SLOT_BYTES), 0);
        }
        let length = match message[end + 2..].first_chunk_mut() {
            Some(slot) if is_valid(nulls, row) => {
                digits::write_decimal(slot, unscaled, scale, b'.')
            }
            _ => 0,
        };
        message[end] = get_entry_key(STRINGS);
        message[end + 1] = length as u8;
        end += 2 + length;
    }
    message.truncate(end);
}

/// Appends an entry for each value of a text or binary array, which is empty for a NULL.
fn write_byte_arrays(field_number: u32, array: &dyn Array, message: &mut Vec<u8>) {
    let (offsets, data) =
        arrays::get_offsets_and_bytes(array).expect("a column of `layout` has no dictionary");
    let nulls = array.nulls();
    let key = get_entry_key(field_number);
    let data_bytes = (offsets[array.len()] - offsets[0]) as usize;
    // Only a long entry has a length of several bytes.
    let header_bytes = 2 * array.len() + data_bytes / MAX_SHORT_ENTRY_BYTES;
    let mut end = message.len();
    message.resize(end + header_bytes + data_bytes + SHORT_COPY_BYTES, 0);
    let output = &mut message[..];
    for (row, bounds) in offsets.windows(2).enumerate() {
        let length = (bounds[1] - bounds[0]) as usize * usize::from(is_valid(nulls, row));
        output[end] = key;
        if length <= MAX_SHORT_ENTRY_BYTES {
            output[end + 1] = length as u8;
            end += 2;
        } else {
            encode_varint(length as u64, &mut &mut output[end + 1..]);
            end += 1 + encoded_len_varint(length as u64);
        }
        copy_prefix(&data[bounds[0] as usize..], length, &mut output[end..]);
        end += length;
    }
    message.truncate(end);
}
