//! Formats numbers, dates and timestamps into a fixed-size buffer, eight digits at a time.
//!
//! *Packed digits* are eight decimal digits in a `u64`, one in each byte, with the most significant
//! digit in the lowest byte.
//!
//! A *group* is a number below 10^8. The functions that compute a value's groups are branchless, so
//! that a loop over a column is vectorized. The `write_*_with_digits` functions take the packed
//! digits of those groups.
//!
//! Each public `write_*` function returns the length of its text. The rest of the slot is unspecified.

use crate::calendar::{self, MICROS_PER_DAY};

/// The size of a [`Slot`].
pub const SLOT_BYTES: usize = 48;
/// The output buffer for one value.
pub type Slot = [u8; SLOT_BYTES];

/// Eight ASCII zeros. A bitwise OR with it converts packed digits to text.
const ASCII_ZEROS: u64 = 0x3030_3030_3030_3030;
const TEN_POW_8: u64 = 100_000_000;
/// Limits what replaces a group that is out of range, so that packing its digits cannot overflow.
const GROUP_MASK: u32 = 0x7ff_ffff;
/// Replaces the integer part of a double that needs the general algorithm.
const TOO_MANY_DIGITS: u32 = 99_999_999;

/// Every power of ten that fits in a `u64`, indexed by its exponent.
pub const POWERS_OF_TEN: [u64; 20] = {
    let mut powers = [1; 20];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

/// Returns the packed digits of a group.
#[inline(always)]
pub fn pack_digits(number: u64) -> u64 {
    // Each division is a multiplication and a shift, both of which have SIMD instructions.
    let quotient = (u64::from(number as u32) * 109_951_163) >> 40;
    let quads = quotient | (number - 10_000 * quotient) << 32;
    let quotients = (quads.wrapping_mul(10_486) >> 20) & 0x7f_0000_007f;
    let pairs = quotients | quads.wrapping_sub(100 * quotients) << 16;
    let quotients = (pairs.wrapping_mul(103) >> 10) & 0x000f_000f_000f_000f;
    quotients | pairs.wrapping_sub(10 * quotients) << 8
}

/// Computes [`pack_digits`] of each group, as little-endian bytes.
///
/// Each of its loops is vectorized with lanes of 16 bits, which is twice as fast as one loop.
#[inline(always)]
pub fn pack_digit_groups<const COUNT: usize>(groups: &[u32; COUNT], digits: &mut [[u8; 8]; COUNT]) {
    let mut quads = [[0; 2]; COUNT];
    for (quads, &group) in quads.iter_mut().zip(groups) {
        *quads = [(group / 10_000) as u16, (group % 10_000) as u16];
    }
    let mut pairs = [[[0; 2]; 2]; COUNT];
    for (pairs, &quad) in pairs
        .as_flattened_mut()
        .iter_mut()
        .zip(quads.as_flattened())
    {
        *pairs = [quad / 100, quad % 100];
    }
    let (digit_pairs, _) = digits.as_flattened_mut().as_chunks_mut::<2>();
    for (digits, &pair) in digit_pairs
        .iter_mut()
        .zip(pairs.as_flattened().as_flattened())
    {
        let tens = ((u32::from(pair) * 6554) >> 16) as u16;
        *digits = (tens | pair.wrapping_sub(10 * tens) << 8).to_le_bytes();
    }
}

/// Stores all eight packed digits at `position`.
#[inline(always)]
fn store_digits(slot: &mut Slot, position: usize, digits: u64) {
    slot[position..position + 8].copy_from_slice(&(digits | ASCII_ZEROS).to_le_bytes());
}

/// Stores packed digits at `position` without leading zeros, and returns the end position.
#[inline(always)]
fn store_significant_digits(slot: &mut Slot, position: usize, digits: u64) -> usize {
    let leading_zero_bits = (digits | 1 << 56).trailing_zeros() & 56;
    store_digits(slot, position, digits >> leading_zero_bits);
    position + 8 - leading_zero_bits as usize / 8
}

#[inline(always)]
fn write_signed(slot: &mut Slot, is_negative: bool, magnitude: u64) -> usize {
    slot[0] = b'-';
    let mut position = usize::from(is_negative);
    if magnitude < TEN_POW_8 {
        return store_significant_digits(slot, position, pack_digits(magnitude));
    }
    if magnitude < TEN_POW_8 * TEN_POW_8 {
        position = store_significant_digits(slot, position, pack_digits(magnitude / TEN_POW_8));
    } else {
        let high_digits = pack_digits(magnitude / (TEN_POW_8 * TEN_POW_8));
        position = store_significant_digits(slot, position, high_digits);
        store_digits(
            slot,
            position,
            pack_digits(magnitude / TEN_POW_8 % TEN_POW_8),
        );
        position += 8;
    }
    store_digits(slot, position, pack_digits(magnitude % TEN_POW_8));
    position + 8
}

/// Writes `true` or `false`.
#[inline(always)]
pub fn write_boolean(slot: &mut Slot, value: bool) -> usize {
    slot[..5].copy_from_slice(if value { b"true " } else { b"false" });
    5 - usize::from(value)
}

/// Writes an integer.
#[inline(always)]
pub fn write_int(slot: &mut Slot, value: i64) -> usize {
    write_signed(slot, value < 0, value.unsigned_abs())
}

/// Returns `value` if it is in `0..10^8`, and an unspecified group otherwise.
#[inline(always)]
pub fn compute_int_group(value: i64) -> u32 {
    value as u32 & GROUP_MASK
}

/// Writes any integer, given the digits of [`compute_int_group`].
#[inline(always)]
pub fn write_int_with_digits(slot: &mut Slot, value: i64, digits: u64) -> usize {
    if (value as u64) < TEN_POW_8 {
        store_significant_digits(slot, 0, digits)
    } else {
        write_int(slot, value)
    }
}

/// Writes a decimal with exactly `scale` digits after the separator `point`.
pub fn write_decimal(slot: &mut Slot, unscaled: i128, scale: u8, point: u8) -> usize {
    let scale = usize::from(scale);
    match u64::try_from(unscaled.unsigned_abs()) {
        Ok(magnitude) if scale <= 8 => {
            let point_position = write_signed(slot, unscaled < 0, magnitude / POWERS_OF_TEN[scale]);
            slot[point_position] = point;
            let fraction = magnitude % POWERS_OF_TEN[scale] * POWERS_OF_TEN[8 - scale];
            store_digits(slot, point_position + 1, pack_digits(fraction));
            point_position + scale + usize::from(scale > 0)
        }
        _ => write_wide_decimal(slot, unscaled, scale, point),
    }
}

/// Writes any decimal, given the digits of [`compute_int_group`] for the magnitude of `unscaled`.
#[inline(always)]
pub fn write_decimal_with_digits(
    slot: &mut Slot,
    unscaled: i128,
    digits: u64,
    scale: u8,
    point: u8,
) -> usize {
    if unscaled.unsigned_abs() >= TEN_POW_8.into() || !(1..8).contains(&scale) {
        return write_decimal(slot, unscaled, scale, point);
    }
    let sign_length = usize::from(unscaled < 0);
    let scale = usize::from(scale);
    slot[0] = b'-';
    let point_position = store_significant_digits(slot, sign_length, digits << (8 * scale));
    slot[point_position] = point;
    store_digits(slot, point_position + 1, digits >> (64 - 8 * scale));
    point_position + 1 + scale
}

/// Writes a decimal whose magnitude exceeds 64 bits or whose scale exceeds 8.
fn write_wide_decimal(slot: &mut Slot, unscaled: i128, scale: usize, point: u8) -> usize {
    let mut buffer = itoa::Buffer::new();
    let text = buffer.format(unscaled.unsigned_abs()).as_bytes();
    let end = usize::from(unscaled < 0) + text.len().max(scale + 1);
    slot.fill(b'0');
    slot[end - text.len()..end].copy_from_slice(text);
    if unscaled < 0 {
        slot[0] = b'-';
    }
    slot.copy_within(end - scale..end, end - scale + 1);
    slot[end - scale] = point;
    end + usize::from(scale > 0)
}

/// Returns the groups before and after the point of `value`.
///
/// A decimal of at most 15 digits that parses back to `value` is its shortest representation. If
/// there is none with 7 integer and 8 fraction digits, the result selects the general algorithm.
#[inline(always)]
pub fn compute_double_groups(value: f64) -> [u32; 2] {
    // Adding 2^52 rounds to an integer, and leaves that integer in the low bits of the mantissa.
    const ROUNDING_BIAS: f64 = (1_u64 << 52) as f64;
    let magnitude = value.abs();
    let scaled = magnitude * 1e8 + ROUNDING_BIAS - ROUNDING_BIAS;
    let integer_part = magnitude.floor();
    let to_group = |integer: f64| (integer + ROUNDING_BIAS).to_bits() as u32 & GROUP_MASK;
    let is_exact = (magnitude < 1e7) & (scaled / 1e8 == magnitude);
    [
        to_group(if is_exact {
            integer_part
        } else {
            TOO_MANY_DIGITS.into()
        }),
        to_group(scaled - integer_part * 1e8),
    ]
}

/// Returns the packed digits of [`compute_double_groups`].
#[inline(always)]
pub fn compute_double_digits(value: f64) -> [u64; 2] {
    compute_double_groups(value).map(|group| pack_digits(group.into()))
}

/// Writes the shortest text that parses back to `value`, given the result of
/// [`compute_double_digits`].
///
/// Returns `None` if `value` is so large or small that its positional form may not fit the slot.
#[inline(always)]
pub fn write_double_with_digits(
    slot: &mut Slot,
    value: f64,
    [integer_digits, fraction_digits]: [u64; 2],
    point: u8,
) -> Option<usize> {
    if integer_digits == pack_digits(TOO_MANY_DIGITS.into()) {
        return copy_positional_text(slot, zmij::Buffer::new().format(value), point);
    }
    slot[0] = b'-';
    let sign_length = usize::from(value.is_sign_negative());
    let point_position = store_significant_digits(slot, sign_length, integer_digits);
    slot[point_position] = point;
    store_digits(slot, point_position + 1, fraction_digits);
    let trailing_zero_count = (fraction_digits | 1).leading_zeros() as usize / 8;
    Some(point_position + 9 - trailing_zero_count)
}

/// Writes the shortest text that parses back to `value`.
///
/// Returns `None` if `value` is so large or small that its positional form may not fit the slot.
#[inline(always)]
pub fn write_float(slot: &mut Slot, value: f32, point: u8) -> Option<usize> {
    copy_positional_text(slot, zmij::Buffer::new().format(value), point)
}

/// Copies a formatted float with `point` as its separator, unless it has an exponent.
fn copy_positional_text(slot: &mut Slot, text: &str, point: u8) -> Option<usize> {
    let text = text.as_bytes();
    if text.iter().rev().take(5).any(|&byte| byte == b'e') {
        return None;
    }
    slot[..text.len()].copy_from_slice(text);
    if point != b'.' {
        for byte in slot.iter_mut().filter(|byte| **byte == b'.') {
            *byte = point;
        }
    }
    Some(text.len())
}

/// Returns the group `yyyyMMdd` of a date in the years 1 to 9999.
#[inline(always)]
pub fn compute_date_group(days: i32) -> u32 {
    let (year, month, day) = calendar::civil_from_days_in_range(days);
    (year * 10_000 + month * 100 + day) & GROUP_MASK
}

/// Returns the packed digits of [`compute_date_group`].
#[inline(always)]
pub fn compute_date_digits(days: i32) -> u64 {
    pack_digits(compute_date_group(days).into())
}

/// Writes any date as `2025-01-31`, given the result of [`compute_date_digits`].
#[inline(always)]
pub fn write_date_with_digits(slot: &mut Slot, days: i64, mut digits: u64) -> usize {
    store_digits(slot, 0, digits);
    let mut year_length = 4;
    if !calendar::DAY_RANGE.contains(&days) {
        let (year, month, day) = calendar::civil_from_days(days);
        year_length = write_int(slot, year);
        digits = pack_digits((month * 100 + day).into());
    }
    let text = (digits | ASCII_ZEROS).to_le_bytes();
    slot[year_length..year_length + 6]
        .copy_from_slice(&[b'-', text[4], text[5], b'-', text[6], text[7]]);
    year_length + 6
}

/// Packs a timestamp's day, second of the day and microsecond into 24, 20 and 20 bits.
///
/// It is separate from [`compute_timestamp_groups`] because 64-bit division is not vectorized.
#[inline(always)]
pub fn pack_timestamp(micros: i64) -> i64 {
    let micros_of_day = micros.rem_euclid(MICROS_PER_DAY) as u64;
    micros.div_euclid(MICROS_PER_DAY) << 40
        | ((micros_of_day / 1_000_000) << 20 | (micros_of_day % 1_000_000)) as i64
}

/// Returns the groups of the date, the time and the fraction of a
/// [packed timestamp](pack_timestamp).
#[inline(always)]
pub fn compute_timestamp_groups(packed_timestamp: i64) -> [u32; 3] {
    let seconds = (packed_timestamp >> 20) as u32 & 0x1_ffff;
    let micros = packed_timestamp as u32 & 0xf_ffff;
    [
        compute_date_group((packed_timestamp >> 32) as i32 >> 8),
        // Converts the second of the day to the number HHmmss.
        seconds + seconds / 60 * 40 + seconds / 3600 * 4000,
        micros,
    ]
}

/// Writes a timestamp as [`write_datetime`] does, given the digits of [`compute_timestamp_groups`].
#[inline(always)]
pub fn write_datetime_with_digits(
    slot: &mut Slot,
    micros: i64,
    [date_digits, time_digits, fraction_digits]: [u64; 3],
) -> usize {
    // The day number is read only if it is out of range, so the division is usually skipped.
    let days = if calendar::MICROS_RANGE.contains(&micros) {
        0
    } else {
        micros.div_euclid(MICROS_PER_DAY)
    };
    let date_length = write_date_with_digits(slot, days, date_digits);
    let time = (time_digits | ASCII_ZEROS) >> 16;
    let colons = u64::from_le_bytes(*b"\0\0:\0\0:\0\0");
    let time = time & 0xffff | (time & 0xffff_0000) << 8 | (time & 0xffff_0000_0000) << 16 | colons;
    slot[date_length] = b' ';
    slot[date_length + 1..date_length + 9].copy_from_slice(&time.to_le_bytes());
    slot[date_length + 9] = b'.';
    store_digits(slot, date_length + 10, fraction_digits >> 16);
    date_length
        + 9
        + 4 * usize::from(fraction_digits != 0)
        + 3 * usize::from(fraction_digits >> 40 != 0)
}

/// Writes a timestamp as `2025-01-31 17:45:00`, with three or six fraction digits if it needs them.
pub fn write_datetime(slot: &mut Slot, micros: i64) -> usize {
    let groups = compute_timestamp_groups(pack_timestamp(micros));
    write_datetime_with_digits(slot, micros, groups.map(|group| pack_digits(group.into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_methods_pack_every_four_digits_at_both_positions() {
        for quad in 0..10_000 {
            let groups = [quad, quad * 10_000, quad * 10_000 + 9999, quad * 10_001];
            let mut digits = [[0; 8]; 4];
            pack_digit_groups(&groups, &mut digits);
            for (group, digits) in groups.into_iter().zip(digits) {
                assert_eq!(
                    digits.map(|digit| b'0' + digit),
                    format!("{group:08}").as_bytes()
                );
                assert_eq!(pack_digits(group.into()).to_le_bytes(), digits);
            }
        }
    }
}
