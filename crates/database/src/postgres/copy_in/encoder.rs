//! Encodes Arrow batches as the tuples of a binary `COPY`.

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type,
    Int64Type, TimestampMicrosecondType, UInt32Type,
};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, ListArray, RecordBatch, StringArray};
use arrow_select::take::take;
use bytes::{BufMut, Bytes};
use memchr::memchr;
use tunnel_codec::estimate_batch_size;
use tunnel_types::postgres::{EPOCH_DAYS, EPOCH_MICROS};
use tunnel_types::text::format_value;
use tunnel_types::{Error, Type, Value, error, format_name, quote_text};

use super::column_mapping::{MappedColumn, match_fields, split_dimensions};
use super::numeric::write_small_decimal;
use super::scalar::{write_scalar, write_text};
use super::target_type::{TargetColumn, TargetType, TypeKind};
use super::temporal::MAX_FRACTION_DIGITS;

const NULL_LENGTH: [u8; 4] = (-1_i32).to_be_bytes();
/// What is reserved for each field besides its size in Arrow. The buffer grows if that is too little.
const FIELD_OVERHEAD_BYTES: usize = 6;
/// Text up to this size is copied with a fixed length, which needs no call to `memcpy`.
const SHORT_TEXT_BYTES: usize = 64;
const MAX_ENTRIES_PER_ROW: usize = 8;

/// Appends the length and the bytes of the value at an index, or returns why it cannot be stored.
type FieldWriter<'a> = Box<dyn Fn(&mut Vec<u8>, usize) -> Result<(), String> + 'a>;

/// Encodes batches for one [`TableWriter`](super::TableWriter). It does no I/O.
pub struct CopyEncoder {
    columns: Vec<MappedColumn>,
}

/// The tuples of one batch.
pub struct EncodedRows {
    /// The tuples in the binary `COPY` format.
    pub bytes: Bytes,
    /// Their number.
    pub row_count: usize,
}

/// A value that its column cannot store exactly.
#[derive(Debug)]
pub struct RejectedValue {
    row_index: usize,
    description: String,
}

impl RejectedValue {
    /// Returns the `BadData` error, given the index of the batch's first row in the download.
    pub fn into_error(self, first_row: u64) -> Error {
        let row_index = first_row + self.row_index as u64;
        error!(
            BadData,
            "row index {row_index}, {}; change the column's type, or omit the row with `where`",
            self.description
        )
    }
}

impl CopyEncoder {
    pub(super) fn new(columns: Vec<MappedColumn>) -> Self {
        Self { columns }
    }

    /// Encodes `batch`, which has the Arrow types of the writer's columns, or dictionaries of them.
    ///
    /// # Errors
    ///
    /// Returns the first value that would be rounded or truncated, or that is malformed.
    pub fn encode_batch(&self, batch: &RecordBatch) -> Result<EncodedRows, RejectedValue> {
        let arrays = self.columns.iter().map(|column| {
            let array = batch.column(column.source_index);
            match (&column.source.data_type, &column.target.data_type.kind) {
                (Type::Text(_), TypeKind::Text { .. }) => array.clone(),
                _ => expand_dictionary(array),
            }
        });
        let arrays: Vec<_> = arrays.collect();
        let writers = self.columns.iter().zip(&arrays).map(|(column, array)| {
            build_writer(array, &column.source.data_type, &column.target.data_type)
        });
        let writers: Vec<_> = writers.collect();
        let row_count = batch.num_rows();
        let field_count = (writers.len() as u16).to_be_bytes();
        let overhead_bytes = row_count * writers.len() * FIELD_OVERHEAD_BYTES + SHORT_TEXT_BYTES;
        let mut output = Vec::with_capacity(estimate_batch_size(batch) + overhead_bytes);
        for row_index in 0..row_count {
            output.extend_from_slice(&field_count);
            for (write_field, column) in writers.iter().zip(&self.columns) {
                write_field(&mut output, row_index)
                    .map_err(|reason| reject_value(batch, row_index, column, &reason))?;
            }
        }
        Ok(EncodedRows {
            bytes: output.into(),
            row_count,
        })
    }
}

/// Returns the values of a dictionary array's rows, and any other array unchanged.
fn expand_dictionary(array: &ArrayRef) -> ArrayRef {
    match array.as_dictionary_opt::<UInt32Type>() {
        Some(dictionary) => take(dictionary.values(), dictionary.keys(), None)
            .expect("the keys are valid, and a slice is too small to overflow its offsets"),
        None => array.clone(),
    }
}

#[cold]
fn reject_value(
    batch: &RecordBatch,
    row_index: usize,
    column: &MappedColumn,
    reason: &str,
) -> RejectedValue {
    let source = &column.source.data_type;
    let array = expand_dictionary(&batch.column(column.source_index).slice(row_index, 1));
    let value = Value::from_array(&array, 0, source);
    // What follows a semicolon recommends an option of uploads.
    let reason = reason.split(';').next().unwrap_or(reason);
    let part = if source.is_nested() { "a part of " } else { "" };
    let description = format!(
        "column {} of type {}: {part}{} {reason}",
        quote_text(&column.target.name),
        format_name(&column.target.data_type.name),
        quote_text(&format_value(&value, source))
    );
    RejectedValue {
        row_index,
        description,
    }
}

/// The pairs of types that `create` makes are read from the typed array, and others as a [`Value`].
fn build_writer<'a>(
    array: &'a dyn Array,
    source: &'a Type,
    target: &'a TargetType,
) -> FieldWriter<'a> {
    let write_any = move |output: &mut Vec<u8>, index| {
        write_scalar(
            output,
            Value::from_array(array, index, source),
            source,
            &target.kind,
        )
    };
    match (source, &target.kind) {
        (Type::Boolean, TypeKind::Boolean) => {
            let values = array.as_boolean().values();
            build_framed_writer(array, move |output, index| {
                output.push(values.value(index).into());
                Ok(())
            })
        }
        (Type::TinyInt, TypeKind::SmallInt) => {
            build_fixed_writer::<Int8Type, _>(array, |value| i16::from(value).to_be_bytes())
        }
        (Type::SmallInt, TypeKind::SmallInt) => {
            build_fixed_writer::<Int16Type, _>(array, i16::to_be_bytes)
        }
        (Type::Int, TypeKind::Int) => build_fixed_writer::<Int32Type, _>(array, i32::to_be_bytes),
        (Type::BigInt, TypeKind::BigInt) => {
            build_fixed_writer::<Int64Type, _>(array, i64::to_be_bytes)
        }
        (Type::Float, TypeKind::Float) => {
            build_fixed_writer::<Float32Type, _>(array, f32::to_be_bytes)
        }
        (Type::Double, TypeKind::Double) => {
            build_fixed_writer::<Float64Type, _>(array, f64::to_be_bytes)
        }
        // The clamp prevents an overflow, and the server rejects its result as out of range.
        (Type::Date, TypeKind::Date) => build_fixed_writer::<Date32Type, _>(array, |days| {
            (days.max(i32::MIN + EPOCH_DAYS + 1) - EPOCH_DAYS).to_be_bytes()
        }),
        (
            Type::Timestamp(_),
            TypeKind::Timestamp {
                fraction_digits: MAX_FRACTION_DIGITS,
                ..
            },
        ) => build_fixed_writer::<TimestampMicrosecondType, _>(array, |micros| {
            (micros.max(i64::MIN + EPOCH_MICROS + 1) - EPOCH_MICROS).to_be_bytes()
        }),
        (Type::Decimal { scale, .. }, TypeKind::Numeric(modifier))
            if modifier.is_none_or(|modifier| modifier.preserves_scale(*scale)) =>
        {
            let values = array.as_primitive::<Decimal128Type>().values();
            build_framed_writer(array, move |output, index| {
                write_small_decimal(output, values[index], *scale)
                    .map_or_else(|| write_any(output, index), Ok)
            })
        }
        (Type::Text(_), TypeKind::Text { max_chars }) => build_text_writer(array, *max_chars),
        (Type::Array(source_element), TypeKind::Array(element_type)) => {
            build_array_writer(array.as_list(), source_element, element_type)
        }
        (Type::Struct(source_fields), TypeKind::Composite(fields)) => {
            build_composite_writer(array, source_fields, fields)
        }
        _ => build_framed_writer(array, write_any),
    }
}

fn build_fixed_writer<'a, T: ArrowPrimitiveType, const N: usize>(
    array: &'a dyn Array,
    to_bytes: impl Fn(T::Native) -> [u8; N] + 'a,
) -> FieldWriter<'a> {
    let array = array.as_primitive::<T>();
    Box::new(move |output, index| {
        if array.is_null(index) {
            output.extend_from_slice(&NULL_LENGTH);
        } else {
            output.extend_from_slice(&(N as u32).to_be_bytes());
            output.extend_from_slice(&to_bytes(array.value(index)));
        }
        Ok(())
    })
}

/// `array` holds strings, or is a dictionary array of them.
fn build_text_writer(array: &dyn Array, max_chars: Option<usize>) -> FieldWriter<'_> {
    let Some(dictionary) = array.as_dictionary_opt::<UInt32Type>() else {
        return build_entry_writer(array, array.as_string(), max_chars, |index| index);
    };
    let keys: &[u32] = dictionary.keys().values();
    let entries = dictionary.values().as_string();
    build_entry_writer(array, entries, max_chars, move |index| keys[index] as usize)
}

/// Writes the string of `entries` that `get_entry_index` selects for each row of `array`.
///
/// Validates all entries at once, and each row only if that finds one that may be invalid.
fn build_entry_writer<'a>(
    array: &'a dyn Array,
    entries: &'a StringArray,
    max_chars: Option<usize>,
    get_entry_index: impl Fn(usize) -> usize + 'a,
) -> FieldWriter<'a> {
    let offsets = entries.value_offsets();
    let data = entries.value_data();
    let range = offsets[0] as usize..offsets[entries.len()] as usize;
    let may_be_too_long = |max_chars| entries.offsets().lengths().any(|length| length > max_chars);
    // A dictionary that is far larger than the rows costs more to validate than they do.
    if entries.len() > MAX_ENTRIES_PER_ROW * array.len()
        || memchr(0, &data[range]).is_some()
        || max_chars.is_some_and(may_be_too_long)
    {
        return build_framed_writer(array, move |output, index| {
            write_text(output, entries.value(get_entry_index(index)), max_chars)
        });
    }
    let nulls = array.nulls();
    Box::new(move |output, index| {
        if nulls.is_some_and(|nulls| nulls.is_null(index)) {
            output.extend_from_slice(&NULL_LENGTH);
            return Ok(());
        }
        let entry_index = get_entry_index(index);
        let start = offsets[entry_index] as usize;
        let length = offsets[entry_index + 1] as usize - start;
        output.extend_from_slice(&(length as u32).to_be_bytes());
        match data[start..].first_chunk::<SHORT_TEXT_BYTES>() {
            Some(chunk) if length <= SHORT_TEXT_BYTES => {
                output.extend_from_slice(chunk);
                output.truncate(output.len() - SHORT_TEXT_BYTES + length);
            }
            _ => output.extend_from_slice(&data[start..start + length]),
        }
        Ok(())
    })
}

/// Prefixes what `write_value` appends with its length. It is not called for NULL.
fn build_framed_writer<'a>(
    array: &'a dyn Array,
    write_value: impl Fn(&mut Vec<u8>, usize) -> Result<(), String> + 'a,
) -> FieldWriter<'a> {
    let nulls = array.nulls();
    Box::new(move |output, index| {
        output.extend_from_slice(&NULL_LENGTH);
        if nulls.is_some_and(|nulls| nulls.is_null(index)) {
            return Ok(());
        }
        let start = output.len();
        write_value(output, index)?;
        let length = i32::try_from(output.len() - start).map_err(|_| "is too long")?;
        output[start - NULL_LENGTH.len()..start].copy_from_slice(&length.to_be_bytes());
        Ok(())
    })
}

fn build_array_writer<'a>(
    list: &'a ListArray,
    source_element: &'a Type,
    element_type: &'a TargetType,
) -> FieldWriter<'a> {
    const LOWER_BOUND: i32 = 1;
    let (leaf_type, dimension_count) = split_dimensions(source_element, element_type);
    let mut inner_lists: Vec<&ListArray> = Vec::new();
    let mut elements = list.values();
    for _ in 1..dimension_count {
        let inner_list = elements.as_list();
        inner_lists.push(inner_list);
        elements = inner_list.values();
    }
    let may_have_nulls = elements.null_count() > 0;
    let write_element = build_writer(elements, leaf_type, element_type);
    build_framed_writer(list, move |output, index| {
        let offsets = list.offsets();
        let mut range = offsets[index] as usize..offsets[index + 1] as usize;
        output.put_u32(if range.is_empty() {
            0
        } else {
            dimension_count as u32
        });
        output.put_u32(may_have_nulls.into());
        output.put_u32(element_type.oid);
        if range.is_empty() {
            return Ok(());
        }
        output.put_u32(range.len() as u32);
        output.put_i32(LOWER_BOUND);
        for inner_list in &inner_lists {
            let length = inner_list.value_length(range.start);
            let is_regular =
                |index| inner_list.is_valid(index) && inner_list.value_length(index) == length;
            if length == 0 || !range.clone().all(is_regular) {
                return Err("is an inner array that is NULL, empty or of another length".into());
            }
            output.put_i32(length);
            output.put_i32(LOWER_BOUND);
            let offsets = inner_list.offsets();
            range = offsets[range.start] as usize..offsets[range.end] as usize;
        }
        range.try_for_each(|element_index| write_element(output, element_index))
    })
}

fn build_composite_writer<'a>(
    array: &'a dyn Array,
    source_fields: &'a [(String, Type)],
    fields: &'a [TargetColumn],
) -> FieldWriter<'a> {
    let children = array.as_struct().columns();
    let source_indexes = match_fields(source_fields, fields).unwrap_or_default();
    let mut writers = Vec::new();
    for (field, source_index) in fields.iter().zip(source_indexes) {
        let writer = source_index
            .map(|index| build_writer(&children[index], &source_fields[index].1, &field.data_type));
        writers.push((field.data_type.oid, writer));
    }
    build_framed_writer(array, move |output, index| {
        output.put_u32(writers.len() as u32);
        for (oid, writer) in &writers {
            output.put_u32(*oid);
            match writer {
                Some(write_field) => write_field(output, index)?,
                None => output.extend_from_slice(&NULL_LENGTH),
            }
        }
        Ok(())
    })
}
