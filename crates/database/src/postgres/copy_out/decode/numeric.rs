//! Decodes `numeric`, which is a sequence of groups of four decimal digits.

use std::fmt::{LowerExp, Write};
use std::str::FromStr;

use arrow_buffer::ArrowNativeType;
use tunnel_types::Type;

use super::fixed_width::create_primitive_decoder;
use super::wire::{Failure, STRING_HINT, ValueDecoder, take_bytes};

const POSITIVE: u16 = 0x0000;
const NEGATIVE: u16 = 0x4000;
const NAN: u16 = 0xc000;
const INFINITY: u16 = 0xd000;
const NEGATIVE_INFINITY: u16 = 0xf000;

const GROUP_BASE: u16 = 10_000;
const GROUP_DIGITS: i32 = 4;
/// A message shows a number in scientific notation if it would need more zeros than this.
const MAX_PADDING_ZEROS: i32 = 40;

const POWERS_OF_TEN: [u128; 39] = {
    let mut powers = [1; 39];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

/// The number `groups` × 10^`exponent`, unless `sign` denotes a special value.
struct Numeric<'a> {
    sign: u16,
    /// Big-endian, the most significant first. The last is not 0.
    groups: &'a [[u8; 2]],
    exponent: i32,
}

impl<'a> Numeric<'a> {
    #[inline]
    fn parse(mut value: &'a [u8]) -> Result<Self, Failure> {
        let group_count = u16::from_be_bytes(take_bytes(&mut value)?);
        let weight = i16::from_be_bytes(take_bytes(&mut value)?);
        let sign = u16::from_be_bytes(take_bytes(&mut value)?);
        let _display_scale: [u8; 2] = take_bytes(&mut value)?;
        if value.len() != 2 * usize::from(group_count) {
            return Err(Failure::Malformed);
        }
        let (mut groups, _) = value.as_chunks();
        while let [leading_groups @ .., [0, 0]] = groups {
            groups = leading_groups;
        }
        Ok(Self {
            sign,
            groups,
            exponent: GROUP_DIGITS * (i32::from(weight) + 1 - groups.len() as i32),
        })
    }

    /// Returns the number × 10^`scale`, if that is an integer of at most `precision` digits.
    #[inline]
    fn to_unscaled(&self, precision: u8, scale: u8) -> Option<i128> {
        if self.sign != POSITIVE && self.sign != NEGATIVE {
            return None;
        }
        let Some((&last_group, leading_groups)) = self.groups.split_last() else {
            return Some(0);
        };
        let last_group = u16::from_be_bytes(last_group);
        let leading_value = combine_groups(leading_groups)?;
        let shift = self.exponent + i32::from(scale);
        // The last group is divided first, as its zeros could overflow a number that fits.
        let drop_zeros = |divisor: u16| {
            let value = leading_value.checked_mul((GROUP_BASE / divisor).into())?;
            let value = value.checked_add((last_group / divisor).into())?;
            last_group.is_multiple_of(divisor).then_some(value)
        };
        let magnitude = match shift {
            ..=-4 => return None,
            -3 => drop_zeros(1000)?,
            -2 => drop_zeros(100)?,
            -1 => drop_zeros(10)?,
            0.. => drop_zeros(1)?.checked_mul(*POWERS_OF_TEN.get(shift as usize)?)?,
        };
        if magnitude >= POWERS_OF_TEN[usize::from(precision)] {
            return None;
        }
        let magnitude = magnitude as i128;
        Some(if self.sign == NEGATIVE {
            -magnitude
        } else {
            magnitude
        })
    }

    fn get_special_name(&self) -> Option<&'static str> {
        match self.sign {
            NAN => Some("NaN"),
            INFINITY => Some("Infinity"),
            NEGATIVE_INFINITY => Some("-Infinity"),
            _ => None,
        }
    }

    /// Replaces `text` by the significant digits, or by `0`. Returns the exponent of the first.
    fn write_digits(&self, text: &mut String) -> i32 {
        text.clear();
        for &group in self.groups {
            let width = if text.is_empty() { 0 } else { 4 };
            // Writing to a string cannot fail.
            let _ = write!(text, "{:0width$}", u16::from_be_bytes(group));
        }
        let exponent = self.exponent + text.len() as i32 - 1;
        text.truncate(text.trim_end_matches('0').len());
        if text.is_empty() {
            text.push('0');
            return 0;
        }
        exponent
    }

    /// Replaces `text` by the number, in the notation of `{:e}`.
    fn write_scientific(&self, text: &mut String) {
        let exponent = self.write_digits(text);
        if text.len() > 1 {
            text.insert(1, '.');
        }
        if self.sign == NEGATIVE {
            text.insert(0, '-');
        }
        let _ = write!(text, "e{exponent}");
    }

    fn format_text(&self) -> String {
        if let Some(name) = self.get_special_name() {
            return name.into();
        }
        let mut digits = String::new();
        let integer_length = self.write_digits(&mut digits) + 1;
        let digit_count = digits.len() as i32;
        if !(-MAX_PADDING_ZEROS..=digit_count + MAX_PADDING_ZEROS).contains(&integer_length) {
            self.write_scientific(&mut digits);
            return digits;
        }
        let sign = if self.sign == NEGATIVE { "-" } else { "" };
        let repeat_zero = |count: i32| "0".repeat(count as usize);
        if integer_length <= 0 {
            format!("{sign}0.{}{digits}", repeat_zero(-integer_length))
        } else if integer_length >= digit_count {
            format!(
                "{sign}{digits}{}",
                repeat_zero(integer_length - digit_count)
            )
        } else {
            let (integer, fraction) = digits.split_at(integer_length as usize);
            format!("{sign}{integer}.{fraction}")
        }
    }

    #[cold]
    fn reject(&self, data_type: &Type) -> Failure {
        let reason = format!("cannot be represented exactly as {data_type}; {STRING_HINT}");
        Failure::reject(self.format_text(), reason)
    }
}

#[inline]
fn combine_groups(groups: &[[u8; 2]]) -> Option<u128> {
    // Four groups cannot overflow 64 bits.
    let (first_groups, other_groups) = groups.split_at(groups.len().min(4));
    let first_value = first_groups.iter().fold(0, |value: u64, &group| {
        value * u64::from(GROUP_BASE) + u64::from(u16::from_be_bytes(group))
    });
    other_groups
        .iter()
        .try_fold(u128::from(first_value), |value, &group| {
            let value = value.checked_mul(GROUP_BASE.into())?;
            value.checked_add(u16::from_be_bytes(group).into())
        })
}

/// Creates a decoder to the type nearest to `target_type`. `declared_type` is the type of a new
/// table's column.
pub(super) fn create_numeric_decoder(
    declared_type: &Type,
    target_type: &Type,
    capacity: usize,
) -> Box<dyn ValueDecoder> {
    match (target_type, declared_type) {
        (Type::Float, _) => create_float_decoder::<f32>(Type::Float, capacity),
        (Type::Double, _) => create_float_decoder::<f64>(Type::Double, capacity),
        (&Type::Decimal { precision, scale }, _)
        | (Type::Text(_), &Type::Decimal { precision, scale }) => {
            create_decimal_decoder(precision, scale, capacity)
        }
        _ => create_decimal_decoder(38, 0, capacity),
    }
}

fn create_decimal_decoder(precision: u8, scale: u8, capacity: usize) -> Box<dyn ValueDecoder> {
    let data_type = Type::Decimal { precision, scale };
    create_primitive_decoder(data_type.clone(), capacity, move |value| {
        let number = Numeric::parse(value)?;
        let unscaled = number.to_unscaled(precision, scale);
        unscaled.ok_or_else(|| number.reject(&data_type))
    })
}

/// A number is accepted if it is the shortest text of the nearest float, as 0.1 is.
fn create_float_decoder<N: ArrowNativeType + FromStr + LowerExp>(
    data_type: Type,
    capacity: usize,
) -> Box<dyn ValueDecoder> {
    let mut text = String::new();
    let mut float_text = String::new();
    create_primitive_decoder(data_type.clone(), capacity, move |value| {
        let number = Numeric::parse(value)?;
        if let Some(name) = number.get_special_name() {
            return name.parse().map_err(|_| Failure::Malformed);
        }
        number.write_scientific(&mut text);
        let float: N = text.parse().map_err(|_| Failure::Malformed)?;
        float_text.clear();
        let _ = write!(float_text, "{float:e}");
        if float_text != text {
            return Err(number.reject(&data_type));
        }
        Ok(float)
    })
}
