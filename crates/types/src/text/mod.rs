//! Parses and formats the text form of every value. Formatted text parses back to the same value.
//!
//! # Reasons
//!
//! A function that rejects a single value returns a `String` that is worded to follow the value,
//! such as `is not INT`. The caller adds the quoted value and its location.

mod accounting;
mod binary;
mod cursor;
mod date_time;
pub mod digits;
mod epoch;
mod format;
pub mod json;
mod json_items;
mod json_size;
pub mod lossless;
pub mod number;
mod pattern;
mod scalar;
pub mod time;
mod time_zone;

pub use self::accounting::AccountingNumber;
pub use self::binary::BinaryEncoding;
pub use self::epoch::EpochUnit;
pub use self::format::{DecimalSeparator, TextFormat};
pub use self::json_size::ItemCounter;
pub use self::pattern::DatePattern;
pub use self::time_zone::{RepeatedHour, TimeZone};
use crate::{Type, Value};

/// Parses `text` as a value of `data_type`. A nested value is written as JSON.
///
/// # Errors
///
/// Returns the [reason](self#reasons) if `text` is malformed or ambiguous, or if `data_type` cannot
/// represent the value.
#[inline]
pub fn parse_value<'a>(
    text: &'a str,
    data_type: &Type,
    format: &TextFormat,
) -> Result<Value<'a>, String> {
    if data_type.is_nested() {
        json::parse_value(text, data_type, format)
    } else {
        scalar::parse_scalar(text, data_type, format)
    }
}

/// Appends the text of `value` to `output`. NULL appends nothing.
#[inline]
pub fn write_value(output: &mut Vec<u8>, value: &Value, data_type: &Type, format: &TextFormat) {
    match value {
        Value::List(_) | Value::Map(_) => json::write_value(output, value, data_type, format),
        _ => scalar::write_scalar(output, value, data_type, format),
    }
}

/// Returns the text of `value` in the default format.
pub fn format_value(value: &Value, data_type: &Type) -> String {
    let mut output = Vec::new();
    write_value(&mut output, value, data_type, &TextFormat::default());
    String::from_utf8_lossy(&output).into_owned()
}
