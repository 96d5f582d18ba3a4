//! The text form of scalar values.

use super::{TextFormat, digits, number, time};
use crate::{Type, Value};

const TRUE_LITERALS: [&str; 6] = ["true", "t", "yes", "y", "on", "1"];
const FALSE_LITERALS: [&str; 6] = ["false", "f", "no", "n", "off", "0"];

/// Parses `text` as `data_type`, which must not be nested.
pub(super) fn parse_scalar<'a>(
    text: &'a str,
    data_type: &Type,
    format: &TextFormat,
) -> Result<Value<'a>, String> {
    match data_type {
        Type::Text(length) => match length.max_chars() {
            // The byte length is an upper bound that avoids counting most values.
            Some(max_chars) if text.len() > max_chars && text.chars().count() > max_chars => {
                Err(format!("is longer than {data_type} allows"))
            }
            _ => Ok(Value::Text(text.into())),
        },
        Type::Boolean => parse_boolean(text.trim())
            .map(Value::Bool)
            .ok_or_else(|| "is not BOOLEAN; expected true or false".into()),
        Type::Binary => {
            let encoding = format.binary_encoding.unwrap_or_default();
            encoding.parse_binary(text).map(Value::from)
        }
        Type::Date | Type::Timestamp(_) => time::parse_temporal(text.trim(), data_type, format),
        _ => number::parse_number(text.trim(), data_type, format.decimal_separator, format),
    }
}

fn parse_boolean(text: &str) -> Option<bool> {
    let is_match = |literal: &&str| literal.eq_ignore_ascii_case(text);
    if TRUE_LITERALS.iter().any(is_match) {
        Some(true)
    } else if FALSE_LITERALS.iter().any(is_match) {
        Some(false)
    } else {
        None
    }
}

/// Appends the text of a scalar value. NULL and nested values append nothing.
pub(super) fn write_scalar(
    output: &mut Vec<u8>,
    value: &Value,
    data_type: &Type,
    format: &TextFormat,
) {
    let mut slot = [0; digits::SLOT_BYTES];
    let length = match *value {
        Value::Null | Value::List(_) | Value::Map(_) => return,
        Value::Bool(boolean) => digits::write_boolean(&mut slot, boolean),
        Value::Int(integer) if matches!(data_type, Type::Date | Type::Timestamp(_)) => {
            return time::write_temporal(output, integer, data_type, format);
        }
        Value::Int(integer) => digits::write_int(&mut slot, integer),
        Value::Decimal(unscaled, scale) => {
            digits::write_decimal(&mut slot, unscaled, scale, format.decimal_point())
        }
        Value::Float(float) => return number::write_float(output, float, data_type, format),
        Value::Text(ref text) => return output.extend_from_slice(text.as_bytes()),
        Value::Binary(ref bytes) => {
            return format
                .binary_encoding
                .unwrap_or_default()
                .encode(output, bytes);
        }
    };
    output.extend_from_slice(&slot[..length]);
}
