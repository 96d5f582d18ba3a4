//! Parsers for the common representations of numbers, booleans and times, which process eight bytes
//! at a time in a `u64`.
//!
//! Each parser takes a fixed-size window at the start of a field, and the field's length. It
//! returns `None` for anything uncommon, which the general parser then accepts or rejects.

use tunnel_types::calendar::{self, MICROS_PER_DAY, MICROS_RANGE};
use tunnel_types::text::EpochUnit;
use tunnel_types::text::digits::POWERS_OF_TEN;

use super::simd::{CHUNK_FIELDS, Portable, SimdBackend};
use super::span::Span;

/// A segment is padded with at least this many bytes, so that every field has a complete window.
pub(crate) const WINDOW_BYTES: usize = 64;
pub(crate) type Window = [u8; WINDOW_BYTES];

/// XOR with this constant turns eight ASCII digits into their values.
const ASCII_ZEROS: u64 = 0x3030_3030_3030_3030;

/// A number without an exponent.
#[derive(Clone, Copy)]
pub(crate) struct FixedPoint {
    pub(crate) is_negative: bool,
    /// The digits as an integer, without the point.
    pub(crate) unscaled: u128,
    pub(crate) digit_count: usize,
    /// The number of digits after the point.
    pub(crate) scale: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Timestamp {
    /// Microseconds since the Unix epoch.
    pub(crate) micros: i64,
    /// Whether the text is known to be in UTC.
    pub(crate) is_utc: bool,
    /// Whether the text is finer than `micros`, which is rounded down.
    pub(crate) is_truncated: bool,
}

#[inline(always)]
fn load_word(window: &Window, offset: usize) -> u64 {
    window[offset.min(WINDOW_BYTES - 8)..]
        .first_chunk()
        .map_or(0, |bytes| u64::from_le_bytes(*bytes))
}

/// Sets the top bit of the first byte that is greater than 9, and possibly of later bytes.
#[inline(always)]
fn mark_non_digits(values: u64) -> u64 {
    (values | values.wrapping_add(0x7676_7676_7676_7676)) & 0x8080_8080_8080_8080
}

/// Combines eight digit values, with the most significant in the lowest byte.
#[inline(always)]
fn combine_eight_digits(values: u64) -> u64 {
    let two_digit_values = (values.wrapping_mul(2561) >> 8) & 0x00ff_00ff_00ff_00ff;
    let four_digit_values =
        (two_digit_values.wrapping_mul(6_553_601) >> 16) & 0x0000_ffff_0000_ffff;
    four_digit_values.wrapping_mul(42_949_672_960_001) >> 32
}

/// Parses 1 to 19 digits.
#[inline(always)]
fn parse_digits(window: &Window, offset: usize, digit_count: usize) -> Option<u64> {
    let parse_word = |offset: usize, digit_count: usize| {
        let values = (load_word(window, offset) ^ ASCII_ZEROS) << (64 - 8 * digit_count);
        (mark_non_digits(values) == 0).then(|| combine_eight_digits(values))
    };
    match digit_count {
        1..=8 => parse_word(offset, digit_count),
        9..=16 => Some(
            parse_word(offset, digit_count - 8)? * POWERS_OF_TEN[8]
                + parse_word(offset + digit_count - 8, 8)?,
        ),
        17..=19 => Some(
            parse_word(offset, digit_count - 16)? * POWERS_OF_TEN[16]
                + parse_word(offset + digit_count - 16, 8)? * POWERS_OF_TEN[8]
                + parse_word(offset + digit_count - 8, 8)?,
        ),
        _ => None,
    }
}

/// Parses an integer that has no leading zero.
#[inline(always)]
pub(super) fn parse_integer(window: &Window, length: usize) -> Option<i64> {
    let sign_bytes = usize::from(window[0] == b'-');
    let digit_count = length.wrapping_sub(sign_bytes);
    let magnitude = i64::try_from(parse_digits(window, sign_bytes, digit_count)?)
        .ok()
        .filter(|_| (window[sign_bytes] != b'0') | (digit_count == 1))?;
    Some(if sign_bytes == 1 {
        -magnitude
    } else {
        magnitude
    })
}

/// Parses a number that has no leading zero, and an optional fraction.
#[inline(always)]
pub(crate) fn parse_fixed_point(
    window: &Window,
    length: usize,
    decimal_point: u8,
) -> Option<FixedPoint> {
    let sign_bytes = usize::from(window[0] == b'-');
    let is_negative = sign_bytes == 1;
    let unsigned_length = length.wrapping_sub(sign_bytes);
    // A number of up to eight bytes fits in one word, from which the point is shifted out.
    if (1..=8).contains(&unsigned_length) {
        let values = (load_word(window, sign_bytes) ^ ASCII_ZEROS) << (64 - 8 * unsigned_length);
        let point_bit = mark_non_digits(values) >> 7;
        let point_count = usize::from(point_bit != 0);
        let point_mask = point_bit.wrapping_mul(0xff);
        let integer_mask = point_bit.wrapping_sub(point_count as u64);
        let scale = point_bit.leading_zeros() as usize / 8 % 8;
        let integer_digit_count = unsigned_length - scale - point_count;
        let is_well_formed = (point_bit & point_bit.wrapping_sub(1) == 0)
            & (values & point_mask == point_bit.wrapping_mul((decimal_point ^ b'0').into()))
            & (scale >= point_count);
        let unscaled = combine_eight_digits(
            (values & integer_mask) << 8 | values & !(integer_mask | point_mask),
        );
        let is_valid = is_well_formed
            & (integer_digit_count > 0)
            & ((window[sign_bytes] != b'0') | (integer_digit_count == 1));
        return is_valid.then_some(FixedPoint {
            is_negative,
            unscaled: unscaled.into(),
            digit_count: integer_digit_count + scale,
            scale,
        });
    }
    let count_leading_digits = |offset: usize| {
        mark_non_digits(load_word(window, offset) ^ ASCII_ZEROS).trailing_zeros() as usize / 8
    };
    let mut leading_digit_count = count_leading_digits(sign_bytes);
    if leading_digit_count == 8 {
        leading_digit_count += count_leading_digits(sign_bytes + 8);
    }
    let integer_digit_count = leading_digit_count.min(unsigned_length);
    let remaining_bytes = unsigned_length.saturating_sub(leading_digit_count);
    let integer = parse_digits(window, sign_bytes, integer_digit_count)
        .filter(|_| (window[sign_bytes] != b'0') | (integer_digit_count == 1))?;
    if remaining_bytes == 0 {
        return Some(FixedPoint {
            is_negative,
            unscaled: integer.into(),
            digit_count: integer_digit_count,
            scale: 0,
        });
    }
    let point_offset = sign_bytes + integer_digit_count;
    let scale = remaining_bytes - 1;
    let fraction = parse_digits(window, point_offset + 1, scale)
        .filter(|_| window[point_offset] == decimal_point)?;
    Some(FixedPoint {
        is_negative,
        unscaled: u128::from(integer) * u128::from(POWERS_OF_TEN[scale]) + u128::from(fraction),
        digit_count: integer_digit_count + scale,
        scale,
    })
}

/// Parses the unscaled value of a DECIMAL with `scale`, if its magnitude is at most `max_unscaled`.
#[inline(always)]
pub(super) fn parse_decimal(
    window: &Window,
    length: usize,
    decimal_point: u8,
    scale: usize,
    max_unscaled: u128,
) -> Option<i128> {
    let number = parse_fixed_point(window, length, decimal_point)?;
    let multiplier = *POWERS_OF_TEN.get(scale.wrapping_sub(number.scale))?;
    let magnitude = match u64::try_from(number.unscaled) {
        Ok(unscaled) => u128::from(unscaled) * u128::from(multiplier),
        Err(_) => number.unscaled.checked_mul(multiplier.into())?,
    };
    (magnitude <= max_unscaled).then(|| {
        if number.is_negative {
            -(magnitude as i128)
        } else {
            magnitude as i128
        }
    })
}

/// Converts a number of at most 15 digits. Both `unscaled` and the power of ten are then exact
/// doubles, so one division gives the correctly rounded result.
#[inline(always)]
pub(super) fn convert_to_double(is_negative: bool, unscaled: u64, scale: usize) -> f64 {
    const DIVISORS: [f64; 16] = [
        1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
    ];
    // AVX2 cannot convert 64-bit integers, but can OR one into the mantissa of 2^52.
    const BIAS: f64 = (1_u64 << 52) as f64;
    let magnitude = (f64::from_bits(unscaled | BIAS.to_bits()) - BIAS) / DIVISORS[scale & 15];
    f64::from_bits(magnitude.to_bits() | u64::from(is_negative) << 63)
}

/// Parses a number of at most 15 digits.
#[inline(always)]
pub(super) fn parse_double(window: &Window, length: usize, decimal_point: u8) -> Option<f64> {
    let number = parse_fixed_point(window, length, decimal_point)?;
    (number.digit_count <= 15)
        .then(|| convert_to_double(number.is_negative, number.unscaled as u64, number.scale))
}

/// Parses `true` or `false`, in any case.
#[inline(always)]
pub(crate) fn parse_boolean(window: &Window, length: usize) -> Option<bool> {
    let field_mask = u64::MAX >> (64 - 8 * length.clamp(1, 8));
    let lowercase = (load_word(window, 0) | 0x2020_2020_2020_2020) & field_mask;
    let is_true = lowercase == u64::from_le_bytes(*b"true\0\0\0\0");
    (is_true | (lowercase == u64::from_le_bytes(*b"false\0\0\0"))).then_some(is_true)
}

/// Parses `t`, `f`, `1` or `0`, which databases write and inference does not take as booleans.
#[inline(always)]
pub(super) fn parse_short_boolean(window: &Window, length: usize) -> Option<bool> {
    let is_true = (window[0] == b't') | (window[0] == b'1');
    let is_false = (window[0] == b'f') | (window[0] == b'0');
    ((length == 1) & (is_true | is_false)).then_some(is_true)
}

/// Parses `HH:mm:ss` into its three numbers, without checking their ranges.
#[inline(always)]
fn parse_time_components(window: &Window, offset: usize) -> Option<[u32; 3]> {
    let values = load_word(window, offset) ^ u64::from_le_bytes(*b"00:00:00");
    let pairs = values.wrapping_mul(10).wrapping_add(values >> 8);
    (mark_non_digits(values) | (values & 0x0000_ff00_00ff_0000) == 0)
        .then_some([pairs as u8, (pairs >> 24) as u8, (pairs >> 48) as u8].map(u32::from))
}

/// Converts the words `yyyy`, `-MM-` and `dd..` to days since the Unix epoch, without branches.
/// Also returns whether they are a valid date.
#[inline(always)]
fn convert_date_words([year, month, day]: [u32; 3]) -> (i32, bool) {
    let year = year ^ ASCII_ZEROS as u32;
    let month = month ^ u32::from_le_bytes(*b"-00-");
    let month_and_day = month >> 8 & 0xffff | (day ^ ASCII_ZEROS as u32) << 16;
    let mark_non_digits = |values: u32| (values | values.wrapping_add(0x7676_7676)) & 0x8080_8080;
    let combine_pairs =
        |values: u32| values.wrapping_mul(10).wrapping_add(values >> 8) & 0x00ff_00ff;
    let (days, is_calendar_date) = calendar::days_from_civil_branchless(
        (combine_pairs(year).wrapping_mul(100 << 16 | 1) >> 16) as u16,
        combine_pairs(month_and_day) as u8,
        (combine_pairs(month_and_day) >> 16) as u8,
    );
    let invalid_bits = mark_non_digits(year) | mark_non_digits(month_and_day) | month & 0xff00_00ff;
    (days, is_calendar_date & (invalid_bits == 0))
}

#[inline(always)]
fn load_date_words(bytes: &[u8; 12]) -> [u32; 3] {
    std::array::from_fn(|index| u32::from_le_bytes(bytes.as_chunks().0[index]))
}

#[inline(always)]
fn parse_date_prefix(window: &Window) -> Option<i64> {
    let (days, is_valid) = convert_date_words(load_date_words(window.first_chunk()?));
    is_valid.then_some(days.into())
}

/// Parses `yyyy-MM-dd` as days since the Unix epoch.
#[inline(always)]
pub(crate) fn parse_date(window: &Window, length: usize) -> Option<i64> {
    if length == 10 {
        parse_date_prefix(window)
    } else {
        None
    }
}

/// Parses the fields that are `yyyy-MM-dd` into `days`. Returns a mask of the other fields.
#[inline(always)]
pub(super) fn parse_date_chunk(
    text: &[u8],
    spans: &[Span; CHUNK_FIELDS],
    days: &mut [i32; CHUNK_FIELDS],
) -> u64 {
    // The loads have a loop of their own, so that the arithmetic loop is vectorized.
    let mut words = [[0; CHUNK_FIELDS]; 3];
    let mut is_unparsed = [0; CHUNK_FIELDS];
    for (index, &(start, _)) in spans.iter().enumerate() {
        let bytes = text[start as usize..start as usize + 12].first_chunk();
        [words[0][index], words[1][index], words[2][index]] = bytes.map_or([0; 3], load_date_words);
    }
    for (index, &(start, end)) in spans.iter().enumerate() {
        let (day, is_valid) =
            convert_date_words([words[0][index], words[1][index], words[2][index]]);
        days[index] = day;
        is_unparsed[index] = u8::from(!is_valid | (end.wrapping_sub(start) != 10));
    }
    Portable.find_either_byte(&is_unparsed, [1; 2])
}

/// Parses `yyyy-MM-dd HH:mm:ss`, with a space or `T`, up to nine fraction digits and an optional `Z`,
/// `+00` or `+00:00`.
#[inline(always)]
pub(crate) fn parse_timestamp(window: &Window, length: usize) -> Option<Timestamp> {
    let last_word = load_word(window, length.wrapping_sub(8));
    let ends_with = |suffix: &[u8; 8], byte_count: usize| {
        let is_match = last_word >> (64 - 8 * byte_count) == u64::from_le_bytes(*suffix);
        usize::from(is_match) * byte_count
    };
    let offset_bytes = ends_with(b"Z\0\0\0\0\0\0\0", 1)
        + ends_with(b"+00\0\0\0\0\0", 3)
        + ends_with(b"+00:00\0\0", 6);
    let is_utc = offset_bytes > 0;
    let mut is_truncated = false;
    let fraction_micros = match length.wrapping_sub(offset_bytes) {
        19 => 0,
        end @ 21..=26 if window[19] == b'.' => {
            parse_digits(window, 20, end - 20)? * POWERS_OF_TEN[26 - end]
        }
        end @ 27..=29 if window[19] == b'.' => {
            is_truncated = parse_digits(window, 26, end - 26)? != 0;
            parse_digits(window, 20, 6)?
        }
        _ => return None,
    };
    let [hour, minute, second] =
        parse_time_components(window, 11).filter(|_| matches!(window[10], b' ' | b'T'))?;
    let seconds =
        (hour < 24 && minute < 60 && second < 60).then_some(hour * 3600 + minute * 60 + second)?;
    let micros = parse_date_prefix(window)? * MICROS_PER_DAY
        + i64::from(seconds) * 1_000_000
        + fraction_micros as i64;
    Some(Timestamp {
        micros,
        is_utc,
        is_truncated,
    })
}

/// Parses an integer that counts `unit` since the Unix epoch.
#[inline(always)]
pub(super) fn parse_epoch_timestamp(
    window: &Window,
    length: usize,
    unit: EpochUnit,
) -> Option<Timestamp> {
    let count = parse_integer(window, length)?;
    let (micros, is_truncated) = match unit {
        EpochUnit::Nanoseconds => (count.div_euclid(1000), count % 1000 != 0),
        _ => (count.checked_mul(unit.nanos_per_unit() / 1000)?, false),
    };
    MICROS_RANGE.contains(&micros).then_some(Timestamp {
        micros,
        is_utc: true,
        is_truncated,
    })
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use tunnel_types::text::{self, TextFormat};
    use tunnel_types::{TimestampKind, Type, Value};

    use super::*;

    /// Each 9 stands for a random digit.
    const TEMPLATES: [&str; 15] = [
        "9",
        "-99999999",
        "9999999999999999999",
        "9.99",
        "-9999.999",
        "999999999.999999",
        "9.99999999999999999",
        "9999-19-29",
        "2099-09-19 19:59:59.999999Z",
        "2099-09-19T19:59:59",
        "2099-09-19 19:59:59.999999090",
        "2099-09-19 19:59:59.9+00",
        "2099-09-19 19:59:59+00:00",
        "true",
        "FALSE",
    ];

    /// Returns an instance of a template, which may be truncated or have one random byte.
    fn generate_field(rng: &mut Rng) -> Vec<u8> {
        let template = rng.choice(TEMPLATES).unwrap().bytes();
        let mut field: Vec<_> = template
            .map(|byte| {
                if byte == b'9' {
                    rng.u8(b'0'..=b'9')
                } else {
                    byte
                }
            })
            .collect();
        let offset = rng.usize(..field.len());
        match rng.u8(..4) {
            0 => field[offset] = rng.u8(..128),
            1 => field.truncate(offset),
            _ => {}
        }
        field
    }

    #[test]
    fn general_parser_agrees_with_every_fast_parser_result() {
        let mut rng = Rng::with_seed(0);
        let mut accepted_counts = [0; 6];
        for _ in 0..200_000 {
            let field = generate_field(&mut rng);
            let length = field.len();
            let mut window: Window = std::array::from_fn(|_| rng.choice(*b"0123.,-\xff").unwrap());
            window[..length].copy_from_slice(&field);
            let decimal = parse_decimal(&window, length, b'.', 17, 10_u128.pow(24) - 1);
            let timestamp = parse_timestamp(&window, length).filter(|time| !time.is_truncated);
            let results = [
                (Type::BigInt, parse_integer(&window, length).map(Value::Int)),
                (
                    Type::Double,
                    parse_double(&window, length, b'.').map(Value::Float),
                ),
                (
                    Type::decimal(24, 17).unwrap(),
                    decimal.map(|unscaled| Value::Decimal(unscaled, 17)),
                ),
                (
                    Type::Boolean,
                    parse_boolean(&window, length).map(Value::Bool),
                ),
                (Type::Date, parse_date(&window, length).map(Value::Int)),
                (
                    Type::Timestamp(TimestampKind::Instant),
                    timestamp.map(|timestamp| Value::Int(timestamp.micros)),
                ),
            ];
            let text = str::from_utf8(&field).unwrap();
            for ((data_type, value), accepted_count) in
                results.into_iter().zip(&mut accepted_counts)
            {
                if let Some(value) = value {
                    let expected = text::parse_value(text, &data_type, &TextFormat::default());
                    assert_eq!(expected, Ok(value), "{text:?} as {data_type}");
                    *accepted_count += 1;
                }
            }
        }
        assert!(
            accepted_counts.iter().all(|&count| count > 1000),
            "{accepted_counts:?}"
        );
    }
}
