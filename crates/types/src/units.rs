//! Parses sizes and durations that have a unit suffix.

use std::time::Duration;

use crate::{Result, error, quote_text};

const KIB: f64 = 1024.0;

/// The number of bytes in each unit.
const SIZE_UNITS: [(&str, f64); 11] = [
    ("", 1.0),
    ("B", 1.0),
    ("KB", 1e3),
    ("MB", 1e6),
    ("GB", 1e9),
    ("K", KIB),
    ("M", KIB * KIB),
    ("G", KIB * KIB * KIB),
    ("KiB", KIB),
    ("MiB", KIB * KIB),
    ("GiB", KIB * KIB * KIB),
];

/// The number of seconds in each unit.
const DURATION_UNITS: [(&str, f64); 6] = [
    ("ms", 1e-3),
    ("s", 1.0),
    ("m", 60.0),
    ("h", 3600.0),
    ("d", 86_400.0),
    ("w", 604_800.0),
];

/// Parses a size in bytes, such as `500MB` or `1GiB`.
///
/// # Errors
///
/// Returns `Invalid` if `text` is malformed, or if the size is not from 1 to 10^18 bytes.
pub fn parse_size(text: &str) -> Result<u64> {
    parse_quantity(text, &SIZE_UNITS)
        .map(|size_bytes| size_bytes as u64)
        .filter(|&size_bytes| size_bytes > 0)
        .ok_or_else(|| {
            error!(
                Invalid,
                "expected a size such as 500MB or 1GiB, found {}",
                quote_text(text)
            )
        })
}

/// Parses a duration, such as `30s` or `90d`.
///
/// # Errors
///
/// Returns `Invalid` if `text` is malformed, has no unit, or is not from 0 to 10^18 seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    parse_quantity(text, &DURATION_UNITS)
        .map(Duration::from_secs_f64)
        .ok_or_else(|| {
            error!(
                Invalid,
                "expected a duration such as 30s, 12h or 90d, found {}",
                quote_text(text)
            )
        })
}

/// Parses a number followed by one of `units`, and multiplies it by that unit's factor.
fn parse_quantity(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let text = text.trim();
    let suffix_start = text.find(char::is_alphabetic).unwrap_or(text.len());
    let (number, suffix) = text.split_at(suffix_start);
    let (_, factor) = units
        .iter()
        .find(|(unit, _)| unit.eq_ignore_ascii_case(suffix))?;
    let quantity = number.trim().parse::<f64>().ok()? * factor;
    (0.0..1e18).contains(&quantity).then_some(quantity)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_decimal_and_binary_sizes() {
        assert_eq!(parse_size("7"), Ok(7));
        assert_eq!(parse_size(" 1.5 kb "), Ok(1500));
        assert_eq!(parse_size("2M"), Ok(2 << 20));
        assert_eq!(parse_size("1GiB"), Ok(1 << 30));
        for text in ["", "0", "0.5", "-1", "1TB", "MB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn duration_requires_a_unit() {
        assert_eq!(parse_duration("0s"), Ok(Duration::ZERO));
        assert_eq!(parse_duration("250ms"), Ok(Duration::from_millis(250)));
        assert_eq!(parse_duration("1.5d"), Ok(Duration::from_hours(36)));
        for text in ["30", "-1s", "1y"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
