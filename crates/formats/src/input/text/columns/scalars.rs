//! Parses columns of booleans, numbers, dates and timestamps.

use std::cell::Cell;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray};
use arrow_buffer::BooleanBuffer;
use tunnel_types::text::digits::POWERS_OF_TEN;
use tunnel_types::{Result, TimestampKind, Value, arrays};

use super::column_parser::{ColumnInput, ColumnParser};
use crate::input::text::fast_doubles::parse_preserved_double;
use crate::input::text::fast_parsers::{self, Window};

pub(super) fn parse_booleans(parser: &mut ColumnParser) -> ArrayRef {
    let accepts_short_form = !parser.field_parser.is_inferring_type();
    let values = parser.parse_each_field(
        #[inline(always)]
        |window, length| {
            fast_parsers::parse_boolean(window, length).or_else(|| {
                fast_parsers::parse_short_boolean(window, length).filter(|_| accepts_short_form)
            })
        },
        |value| value == Value::Bool(true),
    );
    let values = BooleanBuffer::collect_bool(values.len(), |row| values[row]);
    Arc::new(BooleanArray::new(values, parser.take_nulls()))
}

pub(super) fn parse_integers(parser: &mut ColumnParser) -> Result<ArrayRef> {
    let data_type = &parser.input.column.data_type;
    let range = data_type.integer_range().unwrap_or(0..=0);
    let min = *range.start() as i64;
    let max = *range.end() as i64;
    let values = parser.parse_numbers(
        #[inline(always)]
        |sign_mask, unscaled, scale| {
            let value = (unscaled as i64 ^ sign_mask) - sign_mask;
            (value, (scale == 0) & (min <= value) & (value <= max))
        },
        #[inline(always)]
        |window, length| {
            fast_parsers::parse_integer(window, length).filter(|value| (min..=max).contains(value))
        },
        convert_to_i64,
    );
    arrays::from_ints(data_type, values, parser.take_nulls())
}

pub(super) fn parse_decimals(parser: &mut ColumnParser, column_scale: usize) -> Result<ArrayRef> {
    let data_type = &parser.input.column.data_type;
    let decimal_point = parser.input.syntax.decimal_point();
    let max_unscaled = data_type
        .integer_range()
        .map_or(0, |range| *range.end() as u128);
    // For each scale of the input: the multiplier to the column's scale, and the largest unscaled
    // input for which the product fits both the column and an i64.
    let rescaling_table: [_; 16] =
        std::array::from_fn(
            |scale| match POWERS_OF_TEN.get(column_scale.wrapping_sub(scale)) {
                Some(&multiplier) => (
                    multiplier,
                    max_unscaled.min(i64::MAX as u128) as u64 / multiplier,
                ),
                None => (0, 0),
            },
        );
    let values = parser.parse_numbers(
        #[inline(always)]
        |sign_mask, unscaled, scale| {
            let (multiplier, max_input) = rescaling_table[scale & 15];
            let value =
                (unscaled.wrapping_mul(multiplier) as i64 ^ sign_mask).wrapping_sub(sign_mask);
            (i128::from(value), unscaled <= max_input)
        },
        #[inline(always)]
        |window, length| {
            fast_parsers::parse_decimal(window, length, decimal_point, column_scale, max_unscaled)
        },
        |value| value.as_integer().unwrap_or(0),
    );
    arrays::from_native_values(data_type, values, parser.take_nulls())
}

pub(super) fn parse_doubles(parser: &mut ColumnParser) -> Result<ArrayRef> {
    let decimal_point = parser.input.syntax.decimal_point();
    let is_lossless = parser.field_parser.requires_lossless_numbers();
    let can_use_fast_float = can_use_fast_float(parser);
    let parse_with_fast_float = |window: &Window, length: usize| {
        let bytes = window.get(..length).filter(|_| can_use_fast_float)?;
        fast_float2::parse(bytes)
            .ok()
            .filter(|value: &f64| value.is_normal())
    };
    let values = parser.parse_numbers(
        #[inline(always)]
        |sign_mask, unscaled, scale| {
            let value = fast_parsers::convert_to_double(sign_mask < 0, unscaled, scale);
            (value, (unscaled as i64) < POWERS_OF_TEN[15] as i64)
        },
        #[inline(always)]
        |window, length| {
            if is_lossless {
                return parse_preserved_double(window, length, decimal_point);
            }
            fast_parsers::parse_double(window, length, decimal_point)
                .or_else(|| parse_with_fast_float(window, length))
        },
        convert_to_f64,
    );
    arrays::from_floats(&parser.input.column.data_type, values, parser.take_nulls())
}

pub(super) fn parse_floats(parser: &mut ColumnParser) -> Result<ArrayRef> {
    let can_use_fast_float = can_use_fast_float(parser);
    let values = parser.parse_each_field(
        |window, length| {
            let bytes = window.get(..length).filter(|_| can_use_fast_float)?;
            fast_float2::parse(bytes)
                .ok()
                .filter(|value: &f32| value.is_normal())
        },
        |value| convert_to_f64(value) as f32,
    );
    arrays::from_native_values(&parser.input.column.data_type, values, parser.take_nulls())
}

/// `fast_float2` supports only a point, and accepts leading zeros and any number of digits.
fn can_use_fast_float(parser: &ColumnParser) -> bool {
    parser.input.syntax.decimal_point() == b'.' && !parser.field_parser.requires_lossless_numbers()
}

pub(super) fn parse_dates(parser: &mut ColumnParser) -> Result<ArrayRef> {
    let ColumnInput {
        text,
        syntax,
        column,
        ..
    } = parser.input;
    let is_iso_format = syntax.value_format.date_patterns.is_empty();
    let values = parser.parse_in_chunks(
        #[inline(always)]
        move |spans, days| {
            if is_iso_format {
                fast_parsers::parse_date_chunk(text, spans, days)
            } else {
                u64::MAX
            }
        },
        #[inline(always)]
        |window, length| {
            fast_parsers::parse_date(window, length)
                .filter(|_| is_iso_format)
                .map(|days| days as i32)
        },
        |value| convert_to_i64(value) as i32,
    );
    arrays::from_native_values(&column.data_type, values, parser.take_nulls())
}

pub(super) fn parse_timestamps(parser: &mut ColumnParser, kind: TimestampKind) -> Result<ArrayRef> {
    let ColumnInput {
        syntax,
        context,
        column,
        ..
    } = parser.input;
    let is_instant = match kind {
        TimestampKind::Instant => true,
        TimestampKind::DateTime | TimestampKind::Ntz => false,
    };
    let is_iso_format = syntax.value_format.date_patterns.is_empty();
    let format = &syntax.value_format;
    let has_time_zone = format.time_zone.is_some();
    let is_inferring_type = parser.field_parser.is_inferring_type();
    // The general parser must see a value that could change an inferred type, or that needs
    // conversion from the user's time zone.
    let accepts_utc = is_iso_format && (is_instant || !is_inferring_type);
    let accepts_local = is_iso_format && !(is_instant && (is_inferring_type || has_time_zone));
    let epoch_unit = format.epoch_unit.filter(|_| !is_inferring_type);
    let has_local_value = Cell::new(false);
    let truncated_count = Cell::new(0);
    let values = parser.parse_each_field(
        #[inline(always)]
        |window, length| {
            let timestamp = match fast_parsers::parse_timestamp(window, length) {
                Some(timestamp) => timestamp,
                None => fast_parsers::parse_epoch_timestamp(window, length, epoch_unit?)?,
            };
            let is_accepted = if timestamp.is_utc {
                accepts_utc
            } else {
                accepts_local
            };
            if !is_accepted {
                return None;
            }
            if timestamp.is_truncated {
                if !format.truncate_to_microseconds {
                    return None;
                }
                truncated_count.update(|count| count + 1);
            }
            has_local_value.set(has_local_value.get() | !timestamp.is_utc);
            Some(timestamp.micros)
        },
        convert_to_i64,
    );
    parser.field_parser.truncated_count += truncated_count.get();
    if is_instant && has_local_value.get() {
        context.notices.emit_missing_time_zone(column);
    }
    arrays::from_native_values(&column.data_type, values, parser.take_nulls())
}

/// Returns 0 for NULL.
fn convert_to_i64(value: Value) -> i64 {
    value.as_integer().unwrap_or(0) as i64
}

/// Returns 0 for NULL.
fn convert_to_f64(value: Value) -> f64 {
    if let Value::Float(number) = value {
        number
    } else {
        0.0
    }
}
