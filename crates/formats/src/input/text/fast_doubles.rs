//! The fast parser for a DOUBLE column that must preserve the digits of its numbers.

use tunnel_types::text::digits::POWERS_OF_TEN;
use tunnel_types::text::lossless::{DOUBLE_SAFE_DIGITS, is_preserved_by_double};

use super::fast_parsers::{FixedPoint, Window, convert_to_double, parse_fixed_point};

const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;
/// The biased exponent of a double whose last bit has the value 1.
const INTEGER_EXPONENT: u64 = 1023 + FRACTION_BITS as u64;

/// Parses a number that has no leading zero or plus sign, and that [`is_preserved_by_double`].
#[inline(always)]
pub(super) fn parse_preserved_double(
    window: &Window,
    length: usize,
    decimal_point: u8,
) -> Option<f64> {
    let number = parse_fixed_point(window, length, decimal_point);
    if let Some(number) = number.filter(|number| number.digit_count <= DOUBLE_SAFE_DIGITS) {
        let unscaled = number.unscaled as u64;
        return Some(convert_to_double(
            number.is_negative,
            unscaled,
            number.scale,
        ));
    }
    let mut normalized;
    let mut text = window.get(..length)?;
    if decimal_point != b'.' {
        let scale = number
            .map(|number| number.scale)
            .filter(|&scale| scale > 0)?;
        normalized = *window;
        normalized[length - scale - 1] = b'.';
        text = &normalized[..length];
    }
    let value = fast_float2::parse(text)
        .ok()
        .filter(|value: &f64| value.is_normal())?;
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let is_preserved = number.is_some_and(|number| is_printed_double(number, value))
        || matches!(unsigned, [b'1'..=b'9', ..] | [b'0', b'.', ..])
            && is_preserved_by_double(text, value);
    is_preserved.then_some(value)
}

/// A sufficient condition for [`is_preserved_by_double`] that formats nothing: `number` is `value`
/// rounded to 17 digits, or to 16 digits where 15 do not identify it.
#[inline(always)]
fn is_printed_double(number: FixedPoint, value: f64) -> bool {
    // The magnitude of `value` is `mantissa` / 2^`shift`.
    let bits = value.abs().to_bits();
    let mantissa = bits & ((1 << FRACTION_BITS) - 1) | 1 << FRACTION_BITS;
    let shift = INTEGER_EXPONENT.wrapping_sub(bits >> FRACTION_BITS);
    if number.unscaled >= POWERS_OF_TEN[17].into()
        || number.scale == 0
        || !(1..=64).contains(&shift)
    {
        return false;
    }
    let unscaled = number.unscaled as u64;
    let exact = u128::from(mantissa) * u128::from(POWERS_OF_TEN[number.scale]);
    let is_nearest = exact.abs_diff(number.unscaled << shift) < 1 << (shift - 1);
    let has_shorter_text = (POWERS_OF_TEN[15]..POWERS_OF_TEN[16]).contains(&unscaled)
        && ((unscaled + 5) / 10) as f64 / POWERS_OF_TEN[number.scale - 1] as f64 == value.abs();
    is_nearest && !has_shorter_text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::text::fast_parsers::WINDOW_BYTES;

    fn parse_text(text: &str, decimal_point: u8) -> Option<f64> {
        let mut window = [b'7'; WINDOW_BYTES];
        window[..text.len()].copy_from_slice(text.as_bytes());
        parse_preserved_double(&window, text.len(), decimal_point)
    }

    #[test]
    fn accepts_exactly_the_numbers_that_double_preserves() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..50_000 {
            let scale = rng.usize(..20);
            let magnitude = 10_f64.powi(rng.i32(15..19) - scale as i32);
            let mut text = format!("{:.scale$}", (rng.f64() - 0.5) * magnitude);
            if rng.bool() {
                text.pop();
                text.push(rng.digit(10));
            }
            let value: f64 = text.parse().unwrap();
            let expected = is_preserved_by_double(text.as_bytes(), value).then_some(value);
            assert_eq!(parse_text(&text, b'.'), expected, "{text}");
            let with_comma = parse_text(&text.replace('.', ","), b',');
            assert!(with_comma.is_none() || with_comma == expected, "{text}");
        }
    }

    #[test]
    fn declines_identifiers() {
        for text in ["007", "-01.5", "+1.5", "0012345678901234.5"] {
            assert_eq!(parse_text(text, b'.'), None, "{text}");
        }
    }
}
