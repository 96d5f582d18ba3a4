//! Finds the values of a JSON object whose keys are known in advance.
//!
//! The functions here either agree with `ObjectMembers` or return `None`, in which case that
//! parses the line or reports its error.

use std::ops::Range;

use serde::de::IgnoredAny;
use wide::u8x16;

use super::escapes::decode_escape;

/// A key in its canonical JSON encoding, with quotes. Other encodings of the key do not match.
pub(super) struct EncodedKey {
    bytes: Vec<u8>,
    /// The first 16 of `bytes`, padded with zeros.
    prefix: u8x16,
}

impl EncodedKey {
    pub(super) fn new(key: &str) -> Self {
        let bytes: Vec<u8> = serde_json::Value::from(key).to_string().into();
        let prefix = std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0));
        Self {
            bytes,
            prefix: u8x16::from_array(prefix),
        }
    }

    #[inline(always)]
    fn is_prefix_of(&self, text: &[u8]) -> bool {
        match text.first_chunk() {
            Some(&bytes) if self.bytes.len() <= 16 => {
                let equal_mask = u8x16::from_array(bytes).simd_eq(self.prefix).to_bitmask();
                equal_mask.trailing_ones() as usize >= self.bytes.len()
            }
            _ => text.starts_with(&self.bytes),
        }
    }
}

/// Returns the offset of the first byte from `offset` that `predicate` selects, which may be in a
/// later record. Returns `None` on reaching the last 15 bytes of `text`.
#[inline(always)]
fn find_byte(text: &[u8], mut offset: usize, predicate: impl Fn(u8x16) -> u8x16) -> Option<usize> {
    loop {
        match predicate(u8x16::from_array(*text.get(offset..)?.first_chunk()?)).to_bitmask() {
            0 => offset += 16,
            mask => return Some(offset + mask.trailing_zeros() as usize),
        }
    }
}

/// Returns the end of the value at `start`, if it is a string, a number without an exponent, or a
/// literal.
#[inline(always)]
fn find_simple_value_end(text: &[u8], start: usize) -> Option<usize> {
    let is_at_most = |bytes: u8x16, max: u8| bytes.min(u8x16::splat(max)).simd_eq(bytes);
    let is_non_digit = |bytes: u8x16| !is_at_most(bytes - u8x16::splat(b'0'), 9);
    match text.get(start..)? {
        [b'"', ..] => {
            let is_equal = |bytes: u8x16, byte: u8| bytes.simd_eq(u8x16::splat(byte));
            let mut end = start + 1;
            loop {
                end = find_byte(text, end, |bytes| {
                    is_equal(bytes, b'"') | is_equal(bytes, b'\\') | is_at_most(bytes, 0x1f)
                })?;
                if text[end] != b'\\' {
                    return (text[end] == b'"').then_some(end + 1);
                }
                end = skip_escapes(text, end)?;
            }
        }
        [first @ (b'-' | b'0'..=b'9'), ..] => {
            // One 16-byte load covers both the integer and the fraction of most numbers.
            let sign_bytes = u32::from(*first == b'-');
            let bytes = u8x16::from_array(*text[start..].first_chunk()?);
            let non_digit_mask = is_non_digit(bytes).to_bitmask() & !sign_bytes;
            let find_digits_end = |non_digit_mask: u32, digits_start: usize| match non_digit_mask {
                0 => find_byte(text, digits_start, is_non_digit),
                _ => Some(start + non_digit_mask.trailing_zeros() as usize),
            };
            let digits_start = start + sign_bytes as usize;
            let mut end = find_digits_end(non_digit_mask, digits_start).filter(|&end| {
                (end > digits_start) & ((text[digits_start] != b'0') | (end == digits_start + 1))
            })?;
            if text[end] == b'.' {
                end = find_digits_end(non_digit_mask & non_digit_mask.wrapping_sub(1), end + 1)
                    .filter(|&fraction_end| fraction_end > end + 1)?;
            }
            (text[end] | 0x20 != b'e').then_some(end)
        }
        [b'n', b'u', b'l', b'l', ..] | [b't', b'r', b'u', b'e', ..] => Some(start + 4),
        [b'f', b'a', b'l', b's', b'e', ..] => Some(start + 5),
        _ => None,
    }
}

/// Returns the end of the consecutive escape sequences at `offset`.
#[inline(never)]
fn skip_escapes(text: &[u8], mut offset: usize) -> Option<usize> {
    while text.get(offset) == Some(&b'\\') {
        offset += decode_escape(&text[offset..])?.1;
    }
    Some(offset)
}

#[inline(never)]
fn find_general_value_end(text: &[u8], start: usize) -> Option<usize> {
    let non_finite_literals: [&[u8]; 3] = [b"NaN", b"Infinity", b"-Infinity"];
    let rest = text.get(start..)?;
    if let Some(literal) = non_finite_literals
        .iter()
        .find(|literal| rest.starts_with(literal))
    {
        return Some(start + literal.len());
    }
    let mut values = serde_json::Deserializer::from_slice(rest).into_iter::<IgnoredAny>();
    values.next()?.ok().map(|_| start + values.byte_offset())
}

/// Returns the end of the value that starts at `range.start`.
#[inline(always)]
pub(super) fn find_value_end(text: &[u8], range: Range<usize>) -> Option<usize> {
    find_simple_value_end(text, range.start)
        .or_else(|| find_general_value_end(&text[..range.end], range.start))
}

/// Calls `visit_value` with the index of each key and the range of its value. Returns `None` unless
/// the object in `object_range` has exactly `keys`, in order. That range must be valid UTF-8.
#[inline(always)]
pub(super) fn match_members<'a>(
    text: &[u8],
    object_range: Range<usize>,
    keys: impl Iterator<Item = &'a EncodedKey>,
    mut visit_value: impl FnMut(usize, Range<usize>),
) -> Option<()> {
    // Returns the offset after `punctuation` and one optional space.
    let skip_punctuation = |offset: usize, punctuation: u8| {
        let bytes = text
            .get(offset..)?
            .first_chunk::<2>()
            .filter(|bytes| bytes[0] == punctuation)?;
        // The hint forces a branch instead of a data dependency. The branch is predicted well, so
        // the next load can start before this one completes.
        if bytes[1] == b' ' {
            std::hint::cold_path();
            return Some(offset + 2);
        }
        Some(offset + 1)
    };
    let mut offset = object_range.start;
    for (key_index, key) in keys.enumerate() {
        let key_start = skip_punctuation(offset, if key_index == 0 { b'{' } else { b',' })?;
        let value_start = skip_punctuation(key_start + key.bytes.len(), b':')
            .filter(|_| key.is_prefix_of(&text[key_start..]))?;
        if text.get(value_start)?.is_ascii_whitespace() {
            return None;
        }
        offset = find_value_end(text, value_start..object_range.end)?;
        visit_value(key_index, value_start..offset);
    }
    let suffix = text
        .get(offset..object_range.end)
        .filter(|_| offset > object_range.start)?;
    matches!(suffix, b"}" | b"}\r" | b" }").then_some(())
}
