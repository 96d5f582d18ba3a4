//! Parses and validates a `Columns` message.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use prost::DecodeError;
use prost::encoding::{WireType, decode_key, decode_varint};
use tunnel_runtime::simd::{SHORT_COPY_BYTES, copy_prefix};
use tunnel_types::limits::MAX_ROW_GROUP_VALUES;
use tunnel_types::text::digits::POWERS_OF_TEN;
use tunnel_types::text::{self, TextFormat};
use tunnel_types::{Column, Error, Result, Type, arrays, bail, error, quote_text};

use super::fields::{
    BINARIES, CHILDREN, COLUMNS, DOUBLES, FLOATS, MAX_SHORT_ENTRY_BYTES, NULLS, STRINGS,
    get_entry_field, get_entry_key,
};
use super::varint::unpack_varints;
use crate::column_error::{add_column_context, build_unexpected_null_error};
use crate::layout::Layout;
use crate::zigzag::decode_zigzag;

/// Any number of this many decimal digits fits in an `i64`.
const MAX_SHORT_DECIMAL_DIGITS: usize = 18;

/// Parses a message with `row_count` rows into a batch with the schema of `layout`.
pub(crate) fn decode_columns(
    layout: &Layout,
    row_count: usize,
    mut message: &[u8],
) -> Result<RecordBatch> {
    let mut arrays = Vec::new();
    let mut column_count = 0;
    let mut value_budget = MAX_ROW_GROUP_VALUES;
    while !message.is_empty() {
        let (field_number, payload) = read_field(&mut message)?;
        if field_number != COLUMNS {
            continue;
        }
        if let Some(column) = layout.columns().get(column_count) {
            let array = decode_column(payload, column, row_count, &mut value_budget)
                .map_err(|error| add_column_context(error, column))?;
            arrays.push(array);
        }
        column_count += 1;
    }
    if column_count != layout.columns().len() {
        bail!(
            BadData,
            "the batch has {column_count} columns, but the session has {}",
            layout.columns().len()
        );
    }
    Ok(RecordBatch::try_new(layout.arrow_schema().clone(), arrays)?)
}

fn decode_column(
    message: &[u8],
    column: &Column,
    row_count: usize,
    value_budget: &mut usize,
) -> Result<ArrayRef> {
    let array = decode_values(message, &column.data_type, row_count, value_budget)?;
    if !column.nullable && array.null_count() > 0 {
        return Err(build_unexpected_null_error());
    }
    Ok(array)
}

#[cold]
fn build_invalid_message_error() -> Error {
    error!(BadData, "the batch is not a serialized Columns message")
}

#[cold]
fn convert_decode_error(cause: DecodeError) -> Error {
    build_invalid_message_error().with_source(cause)
}

#[cold]
fn build_too_many_values_error() -> Error {
    error!(
        Limit,
        "a batch may hold at most {MAX_ROW_GROUP_VALUES} values; send smaller batches"
    )
}

/// Consumes a field, and returns its number and payload. An unpacked entry of a repeated field has
/// the same payload as a packed list of one entry.
fn read_field<'a>(message: &mut &'a [u8]) -> Result<(u32, &'a [u8])> {
    let (field_number, wire_type) = decode_key(message).map_err(convert_decode_error)?;
    let payload_bytes = match wire_type {
        WireType::LengthDelimited => decode_varint(message).map_err(convert_decode_error)? as usize,
        WireType::Varint => message.iter().take_while(|&&byte| byte >= 0x80).count() + 1,
        WireType::ThirtyTwoBit => 4,
        WireType::SixtyFourBit => 8,
        WireType::StartGroup | WireType::EndGroup => return Err(build_invalid_message_error()),
    };
    let payload = message
        .split_off(..payload_bytes)
        .ok_or_else(build_invalid_message_error)?;
    Ok((field_number, payload))
}

/// The fields of one `Values` message.
#[derive(Default)]
struct ValuesFields<'a> {
    /// Empty if the message has no `nulls` field.
    validity: Vec<bool>,
    /// The raw bits of booleans, integers, floats or list lengths.
    numbers: Vec<u64>,
    /// The offsets in `data` of strings or binary values, starting with 0.
    offsets: Vec<i32>,
    /// While a message is parsed, this has room for all of its entries.
    data: Vec<u8>,
    children: Vec<&'a [u8]>,
}

impl<'a> ValuesFields<'a> {
    /// Parses a message that must have `row_count` entries. Parsing stops at the first field that
    /// has too many, which bounds the memory used.
    fn parse(mut message: &'a [u8], data_type: &Type, row_count: usize) -> Result<Self> {
        let (entry_field, entry_field_name) = get_entry_field(data_type);
        let child_count = data_type.children().len();
        let mut fields = Self {
            offsets: vec![0],
            ..Self::default()
        };
        if matches!(entry_field, STRINGS | BINARIES) {
            fields.offsets.reserve(row_count.min(message.len() / 2));
            fields.data = vec![0; message.len() + SHORT_COPY_BYTES];
        }
        while !message.is_empty() {
            let (field_number, payload) = read_field(&mut message)?;
            match field_number {
                NULLS => {
                    let null_flags = payload.iter().take(row_count + 1);
                    fields.validity.extend(null_flags.map(|&flag| flag == 0));
                }
                CHILDREN if fields.children.len() < child_count => fields.children.push(payload),
                // Unknown fields are skipped, as protobuf requires.
                _ if field_number > CHILDREN => {}
                _ if field_number != entry_field || field_number == CHILDREN => bail!(
                    BadData,
                    "the values are of the wrong type; {data_type} belongs in Values.{entry_field_name}"
                ),
                STRINGS | BINARIES => {
                    let key = get_entry_key(field_number);
                    message = fields.append_byte_arrays(payload, message, key, row_count);
                }
                _ => fields.append_numbers(field_number, payload, row_count)?,
            }
            if fields.validity.len().max(fields.entry_count()) > row_count {
                bail!(
                    BadData,
                    "there are more entries than the {row_count} rows that the batch states"
                );
            }
        }
        fields.data.truncate(fields.get_data_size());
        let entry_count = if entry_field == CHILDREN {
            row_count
        } else {
            fields.entry_count()
        };
        if entry_count != row_count
            || !(fields.validity.is_empty() || fields.validity.len() == row_count)
            || fields.children.len() != child_count
        {
            bail!(
                BadData,
                "the batch states {row_count} rows, but Values.{entry_field_name} has {entry_count} entries, Values.nulls has {}, and there are {} of {child_count} children",
                fields.validity.len(),
                fields.children.len()
            );
        }
        Ok(fields)
    }

    fn get_data_size(&self) -> usize {
        self.offsets[self.offsets.len() - 1] as usize
    }

    /// Appends `entry`, and the short entries with the same `key` that start `remaining`. Returns
    /// the rest of `remaining`.
    fn append_byte_arrays(
        &mut self,
        entry: &[u8],
        mut remaining: &'a [u8],
        key: u8,
        row_count: usize,
    ) -> &'a [u8] {
        let mut end = self.get_data_size();
        let data = &mut self.data[..];
        data[end..][..entry.len()].copy_from_slice(entry);
        end += entry.len();
        self.offsets.push(end as i32);
        while let [next_key, length_byte, entry_and_rest @ ..] = remaining
            && *next_key == key
            && let length = usize::from(*length_byte)
            && length <= MAX_SHORT_ENTRY_BYTES
            && let Some(rest) = entry_and_rest.get(length..)
            && self.offsets.len() <= row_count
        {
            copy_prefix(entry_and_rest, length, &mut data[end..]);
            end += length;
            self.offsets.push(end as i32);
            remaining = rest;
        }
        remaining
    }

    fn append_numbers(
        &mut self,
        field_number: u32,
        payload: &[u8],
        row_count: usize,
    ) -> Result<()> {
        match field_number {
            FLOATS => {
                let floats = payload.as_chunks().0.iter();
                self.numbers
                    .extend(floats.map(|&bytes| u64::from(u32::from_le_bytes(bytes))));
            }
            DOUBLES => {
                let doubles = payload.as_chunks().0.iter();
                self.numbers
                    .extend(doubles.map(|&bytes| u64::from_le_bytes(bytes)));
            }
            _ => unpack_varints(payload, row_count + 1, &mut self.numbers)
                .map_err(convert_decode_error)?,
        }
        Ok(())
    }

    /// A type uses either `numbers` or `offsets`, never both.
    fn entry_count(&self) -> usize {
        self.numbers.len() + self.offsets.len() - 1
    }
}

/// Returns whether `row` is not NULL. An empty `validity` means that no row is NULL.
fn is_valid(validity: &[bool], row: usize) -> bool {
    validity.get(row) != Some(&false)
}

/// Parses a `Values` message, and deducts its entries and its children's from `value_budget`.
fn decode_values(
    message: &[u8],
    data_type: &Type,
    row_count: usize,
    value_budget: &mut usize,
) -> Result<ArrayRef> {
    *value_budget = value_budget
        .checked_sub(row_count)
        .ok_or_else(build_too_many_values_error)?;
    let fields = ValuesFields::parse(message, data_type, row_count)?;
    let has_nulls = fields.validity.contains(&false);
    let collect_validity = || BooleanBuffer::collect_bool(row_count, |row| fields.validity[row]);
    let nulls = has_nulls.then(|| NullBuffer::new(collect_validity()));
    match data_type {
        Type::Boolean => {
            let bitmap = fields.numbers.iter().map(|&number| number != 0).collect();
            Ok(Arc::new(BooleanArray::new(bitmap, nulls)))
        }
        Type::TinyInt
        | Type::SmallInt
        | Type::Int
        | Type::BigInt
        | Type::Date
        | Type::Timestamp(_) => {
            let integers = decode_integers(fields, data_type)?;
            arrays::from_ints(data_type, integers, nulls)
        }
        Type::Float => {
            let float_bits = fields.numbers.iter().map(|&bits| bits as u32).collect();
            arrays::from_native_values(data_type, float_bits, nulls)
        }
        Type::Double => arrays::from_native_values(data_type, fields.numbers, nulls),
        &Type::Decimal { precision, scale } => {
            let decimals = parse_decimals(&fields, data_type, precision.into(), scale.into())?;
            arrays::from_native_values(data_type, decimals, nulls)
        }
        Type::Text(_) | Type::Binary => {
            arrays::from_bytes(data_type, fields.offsets, fields.data, nulls)
        }
        Type::Array(_) | Type::Map(..) => {
            let offsets = compute_list_offsets(fields.numbers, *value_budget)?;
            let element_count = offsets[row_count] as usize;
            let children =
                decode_children(&fields.children, data_type, element_count, value_budget)?;
            arrays::from_children(data_type, offsets, children, nulls)
        }
        Type::Struct(_) => {
            let children = decode_children(&fields.children, data_type, row_count, value_budget)?;
            arrays::from_children(data_type, fields.offsets, children, nulls)
        }
    }
}

fn decode_integers(fields: ValuesFields, data_type: &Type) -> Result<Vec<i64>> {
    let integers: Vec<_> = fields.numbers.into_iter().map(decode_zigzag).collect();
    let range = data_type.integer_range().unwrap_or(0..=0);
    let range = *range.start() as i64..=*range.end() as i64;
    for (row, integer) in integers.iter().enumerate() {
        if !range.contains(integer) && is_valid(&fields.validity, row) {
            let reason = data_type.describe_out_of_range();
            bail!(BadData, "entry {row}: {integer} {reason}");
        }
    }
    Ok(integers)
}

/// Parses the text of each decimal into its unscaled value. The text of a NULL is ignored.
fn parse_decimals(
    fields: &ValuesFields,
    data_type: &Type,
    precision: usize,
    scale: usize,
) -> Result<Vec<i128>> {
    let mut decimals = vec![0; fields.entry_count()];
    let entries = fields.offsets.windows(2).zip(&mut decimals);
    for (row, (bounds, decimal)) in entries.enumerate() {
        if !is_valid(&fields.validity, row) {
            continue;
        }
        let text = &fields.data[bounds[0] as usize..bounds[1] as usize];
        if let Some(unscaled) = parse_short_decimal(text, precision, scale) {
            *decimal = unscaled.into();
            continue;
        }
        let text = String::from_utf8_lossy(text);
        match text::parse_value(&text, data_type, &TextFormat::for_exact_values()) {
            Ok(value) => *decimal = value.as_integer().unwrap_or(0),
            Err(reason) => bail!(BadData, "entry {row}: {} {reason}", quote_text(&text)),
        }
    }
    Ok(decimals)
}

/// Parses the usual text of a decimal: an optional minus sign, digits, and exactly `scale` more
/// after a point. Returns `None` for anything else, which the general parser accepts or rejects.
#[inline]
fn parse_short_decimal(text: &[u8], precision: usize, scale: usize) -> Option<i64> {
    let unsigned = &text[usize::from(text.first() == Some(&b'-'))..];
    let (integer_digits, fraction_digits) = match scale {
        0 => (unsigned, &[][..]),
        _ => {
            let (head, tail) = unsigned.split_at(unsigned.len().checked_sub(scale)?);
            (head.strip_suffix(b".")?, tail)
        }
    };
    let max_digit_count = precision.min(MAX_SHORT_DECIMAL_DIGITS);
    if integer_digits.is_empty() || integer_digits.len() + scale > max_digit_count {
        return None;
    }
    let parse_digits = |digits: &[u8]| {
        digits.iter().try_fold(0, |number: u64, byte| {
            let digit = byte.wrapping_sub(b'0');
            (digit < 10).then(|| 10 * number + u64::from(digit))
        })
    };
    let integer_part = parse_digits(integer_digits)? * POWERS_OF_TEN[scale];
    let magnitude = (integer_part + parse_digits(fraction_digits)?) as i64;
    let is_negative = unsigned.len() < text.len();
    Some(if is_negative { -magnitude } else { magnitude })
}

fn compute_list_offsets(lengths: Vec<u64>, max_element_count: usize) -> Result<Vec<i32>> {
    let mut offsets = Vec::with_capacity(lengths.len() + 1);
    offsets.push(0);
    let mut element_count = 0_u64;
    for length in lengths {
        element_count = element_count.saturating_add(length);
        if element_count > max_element_count as u64 {
            return Err(build_too_many_values_error());
        }
        offsets.push(element_count as i32);
    }
    Ok(offsets)
}

fn decode_children(
    messages: &[&[u8]],
    parent_type: &Type,
    row_count: usize,
    value_budget: &mut usize,
) -> Result<Vec<ArrayRef>> {
    messages
        .iter()
        .zip(parent_type.children())
        .map(|(message, child_type)| decode_values(message, child_type, row_count, value_budget))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn general_parser_agrees_with_every_short_decimal() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut accepted_count = 0;
        for _ in 0..20_000 {
            let precision = rng.u8(1..=38);
            let scale = rng.u8(0..=precision.min(4));
            let text: String = (0..rng.usize(..22))
                .map(|_| char::from(rng.choice(*b"00112345678999..-e ").unwrap()))
                .collect();
            let Some(actual) = parse_short_decimal(text.as_bytes(), precision.into(), scale.into())
            else {
                continue;
            };
            let data_type = Type::Decimal { precision, scale };
            let expected = text::parse_value(&text, &data_type, &TextFormat::for_exact_values());
            assert_eq!(
                expected.unwrap().as_integer(),
                Some(actual.into()),
                "{text}"
            );
            accepted_count += 1;
        }
        assert!(accepted_count > 100);
    }
}
