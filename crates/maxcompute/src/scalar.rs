//! Converts single values exactly between their wire and stored forms, for both formats.
//!
//! Each error is `BadData`, and starts with the value.

use tunnel_types::calendar::MICROS_RANGE;
use tunnel_types::text::number::parse_normalized;
use tunnel_types::text::{self, TextFormat, digits};
use tunnel_types::{Error, Result, TextLength, TimestampKind, Type, Value, error, quote_text};

use crate::schema::to_wire_length;

const MICROS_PER_MILLI: i64 = 1000;
const NANOS_PER_MICRO: i64 = 1000;
const MICROS_PER_SECOND: i64 = 1_000_000;
pub(crate) const NANOS_PER_SECOND: i64 = 1_000_000_000;

fn format_micros(micros: i64) -> String {
    let data_type = Type::Timestamp(TimestampKind::Ntz);
    text::format_value(&Value::Int(micros), &data_type)
}

#[cold]
fn build_time_range_error(count: i64, unit: &str) -> Error {
    error!(
        BadData,
        "{count} {unit} since 1970 is outside the years 1 to 9999 in UTC"
    )
}

/// Converts a DATETIME from the wire's milliseconds to microseconds.
#[inline]
pub(crate) fn decode_datetime(millis: i64) -> Result<i64> {
    millis
        .checked_mul(MICROS_PER_MILLI)
        .filter(|micros| MICROS_RANGE.contains(micros))
        .ok_or_else(|| build_time_range_error(millis, "milliseconds"))
}

/// Converts a DATETIME from microseconds to the wire's milliseconds.
#[inline]
pub(crate) fn encode_datetime(micros: i64) -> Result<i64> {
    if micros % MICROS_PER_MILLI != 0 {
        return Err(error!(
            BadData,
            "{} has microseconds, but MaxCompute's DATETIME holds milliseconds; omit the column, \
             or store such values in a TIMESTAMP_NTZ column",
            format_micros(micros)
        ));
    }
    Ok(micros / MICROS_PER_MILLI)
}

/// Converts a timestamp from seconds and the nanoseconds after them to microseconds.
#[inline]
pub(crate) fn decode_timestamp(seconds: i64, nanos: i64) -> Result<i64> {
    if !(0..NANOS_PER_SECOND).contains(&nanos) {
        return Err(error!(
            BadData,
            "{nanos} is not a timestamp's nanosecond; expected 0 to 999999999"
        ));
    }
    let micros = seconds
        .checked_mul(MICROS_PER_SECOND)
        .filter(|micros| MICROS_RANGE.contains(micros))
        .ok_or_else(|| build_time_range_error(seconds, "seconds"))?;
    if nanos % NANOS_PER_MICRO != 0 {
        return Err(error!(
            BadData,
            "{}.{nanos:09} UTC has nanoseconds, but Delta Lake stores microseconds; round the value first",
            format_micros(micros)
        ));
    }
    Ok(micros + nanos / NANOS_PER_MICRO)
}

/// Converts a timestamp from microseconds to seconds and the nanoseconds after them.
#[inline]
pub(crate) fn encode_timestamp(micros: i64) -> (i64, i32) {
    let nanos = micros.rem_euclid(MICROS_PER_SECOND) * NANOS_PER_MICRO;
    (micros.div_euclid(MICROS_PER_SECOND), nanos as i32)
}

/// Converts a timestamp from microseconds to the Arrow format's nanoseconds.
#[inline]
pub(crate) fn encode_timestamp_nanos(micros: i64) -> Result<i64> {
    micros.checked_mul(NANOS_PER_MICRO).ok_or_else(|| {
        error!(
            BadData,
            "{} is outside the years 1677 to 2262 that the Arrow format holds; read records instead",
            format_micros(micros)
        )
    })
}

/// Parses a DECIMAL, which may have an exponent, into its unscaled value.
pub(crate) fn parse_decimal(bytes: &[u8], data_type: &Type) -> Result<i128> {
    let text = String::from_utf8_lossy(bytes);
    // The general parser would also accept thousands separators.
    let parsed = match parse_normalized(&text) {
        Some(_) => text::parse_value(&text, data_type, &TextFormat::for_exact_values()),
        None => Err(format!("is not {data_type}")),
    };
    match parsed {
        Ok(value) => Ok(value.as_integer().unwrap_or(0)),
        Err(reason) => Err(error!(BadData, "{} {reason}", quote_text(&text))),
    }
}

/// The fast path of [`parse_decimal`], for at most 19 digits with no exponent and no more than
/// `scale` after the point. The caller checks the precision.
#[inline]
pub(crate) fn parse_short_decimal(bytes: &[u8], scale: u8) -> Option<i128> {
    let unsigned = bytes.strip_prefix(b"-").unwrap_or(bytes);
    if !(1..digits::POWERS_OF_TEN.len()).contains(&unsigned.len()) {
        return None;
    }
    let mut magnitude = 0_u64;
    let mut fraction_digit_count = 0;
    for (index, &byte) in unsigned.iter().enumerate() {
        match byte {
            b'0'..=b'9' => magnitude = magnitude * 10 + u64::from(byte - b'0'),
            b'.' if fraction_digit_count == 0 && index > 0 => {
                fraction_digit_count = unsigned.len() - index - 1;
            }
            _ => return None,
        }
    }
    let exponent = usize::from(scale).checked_sub(fraction_digit_count)?;
    let factor = *digits::POWERS_OF_TEN.get(exponent)?;
    // Both factors are at most 10^19, so the product is less than 2^127.
    let unscaled = i128::from(magnitude) * i128::from(factor);
    let is_negative = unsigned.len() < bytes.len();
    Some(if is_negative { -unscaled } else { unscaled })
}

/// Formats a DECIMAL as MaxCompute does, without trailing zeros in the fraction.
pub(crate) fn format_decimal(slot: &mut digits::Slot, unscaled: i128, scale: u8) -> &[u8] {
    let length = digits::write_decimal(slot, unscaled, scale, b'.');
    let text = &slot[..length];
    if scale == 0 {
        return text;
    }
    let text = trim_end(text, b'0');
    text.strip_suffix(b".").unwrap_or(text)
}

fn trim_end(bytes: &[u8], padding: u8) -> &[u8] {
    let last_index = bytes.iter().rposition(|&byte| byte != padding);
    &bytes[..last_index.map_or(0, |index| index + 1)]
}

/// Returns the number of characters to which the wire pads values of `length`, if it pads them.
#[inline]
pub(crate) fn get_padded_length(length: TextLength) -> Option<usize> {
    match to_wire_length(length) {
        TextLength::Char(char_count) => Some(char_count as usize),
        TextLength::Unbounded | TextLength::Varchar(_) => None,
    }
}

/// Validates a text value, and returns it without the padding of a CHAR.
#[inline]
pub(crate) fn decode_text(bytes: &[u8], length: TextLength) -> Result<&[u8]> {
    if length == TextLength::Unbounded && bytes.is_ascii() {
        Ok(bytes)
    } else {
        decode_any_text(bytes, length)
    }
}

fn decode_any_text(bytes: &[u8], length: TextLength) -> Result<&[u8]> {
    let bytes = match get_padded_length(length) {
        Some(_) => trim_end(bytes, b' '),
        None => bytes,
    };
    let Ok(text) = simdutf8::basic::from_utf8(bytes) else {
        return Err(error!(
            BadData,
            "{} is not UTF-8; use a BINARY column for such values",
            quote_text(&String::from_utf8_lossy(&bytes[..bytes.len().min(256)]))
        ));
    };
    let is_too_long = |max_chars| text.len() > max_chars && text.chars().count() > max_chars;
    if length.max_chars().is_some_and(is_too_long) {
        return Err(error!(
            BadData,
            "{} is longer than {} allows",
            quote_text(text),
            Type::Text(length)
        ));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_are_parsed_exactly() {
        let data_type = Type::decimal(6, 2).unwrap();
        for (text, expected) in [
            ("-12.5", Some(-1250)),
            ("7", Some(700)),
            ("1.", Some(100)),
            ("1.2300", Some(123)),
            ("1.5E+3", Some(150_000)),
            ("0E-18", Some(0)),
            ("1E-2", Some(1)),
            ("1E-3", None),
            ("1E+4", None),
            ("1,000", None),
            ("1.2.3", None),
            ("NaN", None),
            (".", None),
            ("-", None),
            ("", None),
        ] {
            let bytes = text.as_bytes();
            assert_eq!(parse_decimal(bytes, &data_type).ok(), expected, "{text}");
            let short = parse_short_decimal(bytes, 2);
            assert!(short.is_none() || short == expected, "{text}");
        }
    }

    #[test]
    fn decimals_are_formatted_without_trailing_zeros() {
        let mut slot = [0; digits::SLOT_BYTES];
        for (unscaled, scale, expected) in [
            (1000, 0, "1000"),
            (1000, 2, "10"),
            (-1050, 3, "-1.05"),
            (0, 18, "0"),
        ] {
            let text = format_decimal(&mut slot, unscaled, scale);
            assert_eq!(text, expected.as_bytes());
        }
    }

    #[test]
    fn times_that_would_change_are_rejected() {
        assert_eq!(encode_timestamp(-1), (-1, 999_999_000));
        assert_eq!(decode_timestamp(-1, 999_999_000), Ok(-1));
        assert!(decode_timestamp(0, 1).is_err());
        assert!(decode_timestamp(0, NANOS_PER_SECOND).is_err());
        assert!(decode_timestamp(i64::MAX, 0).is_err());
        assert!(decode_datetime(i64::MIN).is_err());
        assert!(encode_datetime(-1).is_err());
        assert!(encode_timestamp_nanos(*MICROS_RANGE.end()).is_err());
    }
}
