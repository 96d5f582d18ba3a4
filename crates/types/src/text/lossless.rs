//! Decides whether a numeric type preserves what a text says. Inference chooses types by these rules,
//! and later uploads to an inferred column are held to them.

use std::io::{Cursor, Write};

use super::DecimalSeparator;

/// A DOUBLE preserves any number of this many significant digits.
pub const DOUBLE_SAFE_DIGITS: usize = 15;
/// The number of significant digits that identifies any DOUBLE, as printed by `%.17g`.
const DOUBLE_MAX_DIGITS: u32 = 17;

/// Returns the part of `text` that marks it as an identifier or a list rather than a number, as in
/// `007`, `+4930123`, `555 123 456` and `192.168.100.200`. `normalized` is the result of
/// [`normalize_number`](super::number::normalize_number).
pub fn find_identifier_syntax(
    text: &str,
    normalized: &str,
    separator: DecimalSeparator,
) -> Option<&'static str> {
    let unsigned = text.strip_prefix(['-', '\u{2212}']).unwrap_or(text);
    let is_grouped_integer = normalized.trim_start_matches('-').len() < unsigned.len()
        && !normalized.contains('.')
        && !matches!(separator, DecimalSeparator::Explicit(_));
    match unsigned.as_bytes() {
        [b'+', ..] => Some("a plus sign"),
        [b'0', b'0'..=b'9', ..] => Some("a leading zero"),
        bytes if bytes.contains(&b' ') => Some("a space between its digits"),
        _ if is_grouped_integer => Some("separators between its digits"),
        _ => None,
    }
}

/// Returns whether the number `text` has only digits around an E, as the code `12E3` does.
pub fn is_bare_exponent(text: &str) -> bool {
    text.contains(['e', 'E']) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// Returns whether `double`, which was parsed from `number`, preserves its digits: `number` is what
/// `double` is formatted as, or is `double` printed with 17 significant digits.
pub fn is_preserved_by_double(number: &[u8], double: f64) -> bool {
    if !double.is_finite() {
        return true;
    }
    let Some(digits) = parse_significant_digits(number) else {
        return false;
    };
    if digits < 10_u64.pow(DOUBLE_SAFE_DIGITS as u32) && double.is_normal() {
        return true;
    }
    let has_same_digits = |text: &[u8]| parse_significant_digits(text) == Some(digits);
    if has_same_digits(zmij::Buffer::new().format_finite(double).as_bytes()) {
        return true;
    }
    let mut printed = Cursor::new([0; 32]);
    write!(printed, "{double:.16e}").is_ok() && has_same_digits(printed.get_ref())
}

/// Returns the digits of the mantissa without the zeros at either end, or `None` if there are more
/// than [`DOUBLE_MAX_DIGITS`].
fn parse_significant_digits(number: &[u8]) -> Option<u64> {
    let mantissa = number.split(|byte| matches!(byte, b'e' | b'E')).next()?;
    let end = mantissa
        .iter()
        .rposition(|byte| matches!(byte, b'1'..=b'9'))
        .map_or(0, |offset| offset + 1);
    let mut digits = mantissa[..end].iter().filter(|byte| byte.is_ascii_digit());
    digits.try_fold(0, |value: u64, digit| {
        (value < 10_u64.pow(DOUBLE_MAX_DIGITS - 1)).then(|| value * 10 + u64::from(digit - b'0'))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::number::normalize_number;

    #[test]
    fn double_preserves_its_shortest_and_its_17_digit_text() {
        for (text, expected) in [
            ("0", true),
            ("-9.99", true),
            ("2.500000000000000000000", true),
            ("0.30000000000000004", true),
            ("0.10000000000000001", true),
            ("5e-324", true),
            ("0.10000000000000002", true),
            ("0.10000000000000004", false),
            ("9007199254740993", false),
            ("0.123456789012345678", false),
            ("1.23e-323", false),
        ] {
            let is_preserved = is_preserved_by_double(text.as_bytes(), text.parse().unwrap());
            assert_eq!(is_preserved, expected, "{text}");
        }
    }

    #[test]
    fn identifiers_are_distinguished_from_numbers() {
        let is_identifier = |text| {
            let normalized = normalize_number(text, DecimalSeparator::Point).unwrap();
            find_identifier_syntax(text, &normalized, DecimalSeparator::Point).is_some()
        };
        for text in ["007", "-01.5", "+49", "1 200", "1,234,567"] {
            assert!(is_identifier(text), "{text}");
        }
        for text in ["0", "-0.5", "\u{2212}7", "1,234.5", "1e+05"] {
            assert!(!is_identifier(text), "{text}");
        }
    }
}
