//! Checks what the Arrow type of a cast array does not enforce.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_buffer::ArrowNativeType;

use super::error::{CastError, OUT_OF_RANGE_ADVICE};
use crate::maps::{DUPLICATE_KEY_REASON, find_duplicate_key_rows};
use crate::text::{self, TextFormat};
use crate::{Column, Type, arrays, error, partition};

type Result<T> = std::result::Result<T, CastError>;

/// Checks that no map in `array` has a duplicate key.
///
/// Call it only on new rows: stored rows must stay readable even if they have duplicates.
///
/// # Errors
///
/// Returns `BadData` with the first row that has a duplicate key.
pub fn validate_map_keys(array: &ArrayRef, column: &Column) -> Result<()> {
    match find_duplicate_key_rows(array).first() {
        Some(&row) => {
            Err(CastError::from_row(array, row, DUPLICATE_KEY_REASON).with_column(column))
        }
        None => Ok(()),
    }
}

pub(super) fn validate_constraints(
    array: &ArrayRef,
    column: &Column,
    is_partition: bool,
) -> Result<()> {
    if !column.nullable && array.null_count() > 0 {
        return Err(CastError {
            row: (0..array.len()).find(|&row| array.is_null(row)),
            error: error!(BadData, "the value is NULL, but the column is NOT NULL"),
        });
    }
    if is_partition && let Some(strings) = array.as_string_opt::<i32>() {
        for (row, text) in strings.iter().enumerate() {
            if let Some(Err(reason)) = text.map(partition::validate_text) {
                return Err(CastError::from_row(strings, row, &reason));
            }
        }
    }
    Ok(())
}

/// Checks the bounds that the Arrow type does not enforce: text length, precision and year range.
pub(super) fn validate_bounds(array: &ArrayRef, data_type: &Type) -> Result<()> {
    let invalid_row = match data_type {
        Type::Date => find_out_of_range_row::<i32>(array, data_type),
        Type::Timestamp(_) => find_out_of_range_row::<i64>(array, data_type),
        Type::Decimal { .. } => find_out_of_range_row::<i128>(array, data_type),
        Type::Text(length) if length.max_chars().is_some() => {
            return validate_text_lengths(array, data_type);
        }
        _ => None,
    };
    match invalid_row {
        Some(row) => {
            let reason = data_type.describe_out_of_range() + OUT_OF_RANGE_ADVICE;
            Err(CastError::from_row(array, row, &reason))
        }
        None => Ok(()),
    }
}

fn find_out_of_range_row<N: ArrowNativeType + Into<i128>>(
    array: &dyn Array,
    data_type: &Type,
) -> Option<usize> {
    let range = data_type.integer_range()?;
    let values = arrays::get_native_values::<N>(array);
    let min = *range.start();
    let range_width = range.end().abs_diff(min);
    let is_out_of_range = |&value: &N| value.into().wrapping_sub(min) as u128 > range_width;
    // The first pass has no branch per value, so it is limited only by memory bandwidth.
    let has_out_of_range_value = values
        .iter()
        .fold(false, |result, value| result | is_out_of_range(value));
    if !has_out_of_range_value {
        return None;
    }
    (0..values.len()).find(|&row| is_out_of_range(&values[row]) && array.is_valid(row))
}

fn validate_text_lengths(array: &ArrayRef, data_type: &Type) -> Result<()> {
    let format = TextFormat::default();
    for (row, text) in array.as_string::<i32>().iter().enumerate() {
        if let Some(Err(reason)) = text.map(|text| text::parse_value(text, data_type, &format)) {
            return Err(CastError::from_row(array, row, &reason));
        }
    }
    Ok(())
}
