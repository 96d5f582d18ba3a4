//! Converts the scalar arrays in a column, and reports a failure with its record and column.

use std::sync::Arc;

use arrow_array::builder::StringBuilder;
use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, ArrowPrimitiveType, ListArray, MapArray, PrimitiveArray, StructArray, types,
};
use arrow_buffer::{ArrowNativeType, OffsetBuffer};
use arrow_schema::{DataType, Field, FieldRef, Fields};
use tunnel_types::cast::CastError;
use tunnel_types::{Column, Error, TimestampKind, Type, arrays, error, format_name};

use crate::scalar::{encode_datetime, get_padded_length};

pub(crate) type CastResult<T> = Result<T, CastError>;

/// Prefixes `error` with the name of `column`.
pub(crate) fn add_column_context(error: Error, column: &Column) -> Error {
    error.with_context(format_args!("column {}", format_name(&column.name)))
}

/// Prefixes `error` with the number of the record at the zero-based `index` in the body.
pub(crate) fn add_record_context(error: Error, index: u64) -> Error {
    error.with_context(format_args!("record {}", index + 1))
}

/// Converts the failure of a batch that starts at the zero-based `first_row` in the body.
pub(crate) fn locate_failure(failure: CastError, first_row: u64) -> Error {
    match failure.row {
        Some(row) => add_record_context(failure.error, first_row + row as u64),
        None => failure.error,
    }
}

/// Returns `array` with each of its scalar arrays replaced by the result of `convert_leaf`.
pub(crate) fn convert_column(
    array: &ArrayRef,
    column: &Column,
    convert_leaf: &dyn Fn(&ArrayRef, &Type) -> CastResult<ArrayRef>,
) -> CastResult<ArrayRef> {
    convert_leaves(array, &column.data_type, convert_leaf).map_err(|failure| CastError {
        row: failure.row,
        error: add_column_context(failure.error, column),
    })
}

fn convert_leaves(
    array: &ArrayRef,
    data_type: &Type,
    convert_leaf: &dyn Fn(&ArrayRef, &Type) -> CastResult<ArrayRef>,
) -> CastResult<ArrayRef> {
    if !data_type.is_nested() {
        return convert_leaf(array, data_type);
    }
    let (offsets, children) = arrays::get_children(array);
    // The children of a sliced list also hold the elements of rows outside the slice.
    let child_rows = offsets.map_or(0..array.len(), |offsets| {
        offsets[0] as usize..offsets[array.len()] as usize
    });
    let offsets = offsets.map(|offsets| {
        let rebased = offsets.iter().map(|offset| offset - offsets[0]);
        OffsetBuffer::new(rebased.collect())
    });
    let find_parent_row = |child_row: usize| match &offsets {
        Some(offsets) => offsets.partition_point(|&offset| offset as usize <= child_row) - 1,
        None => child_row,
    };
    let convert_child = |(child, child_type): (&ArrayRef, &Type)| {
        let child = child.slice(child_rows.start, child_rows.len());
        convert_leaves(&child, child_type, convert_leaf).map_err(|failure| CastError {
            row: failure.row.map(find_parent_row),
            error: failure.error,
        })
    };
    let children = children.iter().zip(data_type.children()).map(convert_child);
    let children = children.collect::<CastResult<_>>()?;
    replace_children(array, offsets, children)
}

/// Returns a nested array with the NULLs and the field names of `array`, and other `children`.
fn replace_children(
    array: &ArrayRef,
    offsets: Option<OffsetBuffer<i32>>,
    mut children: Vec<ArrayRef>,
) -> CastResult<ArrayRef> {
    let retype_field = |field: &FieldRef, child: &dyn Array| {
        Field::clone(field).with_data_type(child.data_type().clone())
    };
    let build_struct = |fields: &Fields, children: Vec<ArrayRef>, nulls| {
        let pairs = fields.iter().zip(&children);
        let fields = pairs.map(|(field, child)| retype_field(field, child));
        let fields = fields.collect();
        StructArray::try_new(fields, children, nulls)
    };
    let nulls = array.nulls().cloned();
    Ok(match (array.data_type(), offsets) {
        (DataType::List(field), Some(offsets)) => {
            let elements = children.remove(0);
            let field = retype_field(field, &elements).into();
            Arc::new(ListArray::try_new(field, offsets, elements, nulls)?)
        }
        (DataType::Map(field, _), Some(offsets)) => {
            let entries = build_struct(array.as_map().entries().fields(), children, None)?;
            let field = retype_field(field, &entries).into();
            Arc::new(MapArray::try_new(field, offsets, entries, nulls, false)?)
        }
        _ => Arc::new(build_struct(array.as_struct().fields(), children, nulls)?),
    })
}

/// Converts each non-NULL value of a fixed-width array whose native type is also that of `T`.
pub(crate) fn convert_values<T: ArrowPrimitiveType>(
    array: &dyn Array,
    convert_value: impl Fn(T::Native) -> tunnel_types::Result<T::Native>,
) -> CastResult<PrimitiveArray<T>> {
    let mut values = arrays::get_native_values::<T::Native>(array).to_vec();
    let nulls = array.nulls();
    for (row, value) in values.iter_mut().enumerate() {
        *value = if nulls.is_some_and(|nulls| nulls.is_null(row)) {
            T::Native::usize_as(0)
        } else {
            convert_value(*value).map_err(|error| CastError {
                row: Some(row),
                error,
            })?
        };
    }
    Ok(PrimitiveArray::new(values.into(), nulls.cloned()))
}

/// Applies the conversions of stored values that both formats need: DATETIME to milliseconds, and
/// the padding of CHAR.
pub(crate) fn encode_common_leaf(array: &ArrayRef, data_type: &Type) -> CastResult<ArrayRef> {
    match data_type {
        Type::Timestamp(TimestampKind::DateTime) => {
            let millis = convert_values::<types::TimestampMillisecondType>(array, encode_datetime)?;
            Ok(Arc::new(millis))
        }
        Type::Text(length) if let Some(char_count) = get_padded_length(*length) => {
            pad_strings(array, char_count)
        }
        _ => Ok(array.clone()),
    }
}

fn pad_strings(array: &dyn Array, char_count: usize) -> CastResult<ArrayRef> {
    let strings = array.as_string::<i32>();
    let max_bytes = strings.value_data().len() + strings.len() * char_count;
    if i32::try_from(max_bytes).is_err() {
        let error = error!(
            Limit,
            "padding {} values to CHAR({char_count}) exceeds 2 GiB; read fewer rows at a time",
            strings.len()
        );
        return Err(error.into());
    }
    let mut builder = StringBuilder::with_capacity(strings.len(), strings.len() * char_count);
    let mut padded = String::new();
    for text in strings {
        padded.clear();
        if let Some(text) = text {
            let space_count = char_count.saturating_sub(text.chars().count());
            padded.push_str(text);
            padded.extend(std::iter::repeat_n(' ', space_count));
        }
        builder.append_option(text.map(|_| &padded));
    }
    Ok(Arc::new(builder.finish()))
}
