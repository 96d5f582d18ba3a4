//! Bit packing, variable-length integers and bounds-checked reads.

#[cfg(target_arch = "x86_64")]
mod avx2;

use tunnel_types::{Error, Result};

use super::error::build_malformed_chunk_error;
use crate::zigzag::{decode_zigzag, encode_zigzag};

/// Returns the first `N` bytes, padded with zeros if there are fewer.
#[inline(always)]
pub(super) fn read_padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    #[cold]
    fn pad_with_zeros<const N: usize>(bytes: &[u8]) -> [u8; N] {
        let mut padded = [0; N];
        padded[..bytes.len()].copy_from_slice(bytes);
        padded
    }
    bytes
        .first_chunk()
        .copied()
        .unwrap_or_else(|| pad_with_zeros(bytes))
}

/// Decodes a big-endian two's complement integer of at most 16 bytes.
#[inline]
pub(crate) fn decode_big_endian(bytes: &[u8]) -> i128 {
    i128::from_be_bytes(read_padded(bytes)) >> (128 - 8 * bytes.len().clamp(1, 16))
}

/// Returns the number of bits needed to represent `max_value`.
#[inline]
pub(super) fn get_bit_width(max_value: u64) -> usize {
    (u64::BITS - max_value.leading_zeros()) as usize
}

/// Calls `$function::<WIDTH>` for a bit width of 1 to 32, so that every shift is a constant.
macro_rules! dispatch_bit_width {
    ($bit_width:expr, $function:ident $arguments:tt) => {
        dispatch_bit_width!(
            $bit_width, $function $arguments,
            1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
        )
    };
    ($bit_width:expr, $function:ident $arguments:tt, $($width:literal)*) => {
        match $bit_width {
            $($width => $function::<$width> $arguments,)*
            _ => {}
        }
    };
}

/// Appends `bit_width` bytes for each group of eight values. The last group is padded with zeros.
pub(super) fn pack_u32(values: &[u32], bit_width: usize, output: &mut Vec<u8>) {
    fn pack_groups<const WIDTH: usize>(groups: &[[u32; 8]], output: &mut [u8]) {
        for (group_index, group) in groups.iter().enumerate() {
            let mut words = [0_u64; 5];
            for (value_index, &value) in group.iter().enumerate() {
                let word_index = value_index * WIDTH / 64;
                let shift = value_index * WIDTH % 64;
                words[word_index] |= u64::from(value) << shift;
                if shift + WIDTH > 64 {
                    words[word_index + 1] |= u64::from(value) >> (64 - shift);
                }
            }
            let window = &mut output[group_index * WIDTH..][..WIDTH.next_multiple_of(8)];
            for (bytes, word) in window.as_chunks_mut().0.iter_mut().zip(words) {
                *bytes = word.to_le_bytes();
            }
        }
    }
    let (full_groups, remainder) = values.as_chunks();
    let start = output.len();
    let end = start + values.len().div_ceil(8) * bit_width;
    // Groups are written as whole words, which can extend past `end`.
    output.resize(end + 8, 0);
    dispatch_bit_width!(bit_width, pack_groups(full_groups, &mut output[start..]));
    if !remainder.is_empty() {
        let mut last_group = [0; 8];
        last_group[..remainder.len()].copy_from_slice(remainder);
        dispatch_bit_width!(
            bit_width,
            pack_groups(&[last_group], &mut output[end - bit_width..])
        );
    }
    output.truncate(end);
}

/// Fills `output`, whose length is a multiple of 8, from `packed`. Missing bytes are read as zeros.
pub(super) fn unpack_u32(packed: &[u8], bit_width: usize, output: &mut [u32]) {
    fn unpack<const WIDTH: usize>(packed: &[u8], output: &mut [u32]) {
        unpack_groups::<WIDTH, _>(packed, output, |value| value);
    }
    if bit_width == 0 {
        return output.fill(0);
    }
    #[cfg(target_arch = "x86_64")]
    let value_count = avx2::unpack_u32(packed, bit_width, output);
    #[cfg(not(target_arch = "x86_64"))]
    let value_count = 0;
    let packed = &packed[value_count / 8 * bit_width..];
    let output = &mut output[value_count..];
    dispatch_bit_width!(bit_width, unpack(packed, output));
}

/// Like [`unpack_u32`], for a `bit_width` of 1 to 32, but adds `increment` to each value, and
/// writes the wrapping prefix sums from `initial_sum`.
pub(super) fn unpack_prefix_sums(
    packed: &[u8],
    bit_width: usize,
    initial_sum: i64,
    increment: i64,
    output: &mut [i64],
) {
    fn unpack<const WIDTH: usize>(packed: &[u8], mut sum: i64, increment: i64, output: &mut [i64]) {
        unpack_groups::<WIDTH, _>(packed, output, |value| {
            sum = sum.wrapping_add(increment.wrapping_add(value.into()));
            sum
        });
    }
    #[cfg(target_arch = "x86_64")]
    let value_count = avx2::unpack_prefix_sums(packed, bit_width, initial_sum, increment, output);
    #[cfg(not(target_arch = "x86_64"))]
    let value_count = 0;
    // The dispatch is an unpredictable branch, since each miniblock has its own width.
    if value_count == output.len() {
        return;
    }
    let packed = &packed[value_count / 8 * bit_width..];
    let (sums, output) = output.split_at_mut(value_count);
    let sum = sums.last().copied().unwrap_or(initial_sum);
    dispatch_bit_width!(bit_width, unpack(packed, sum, increment, output));
}

#[inline(always)]
fn unpack_groups<const WIDTH: usize, T>(
    packed: &[u8],
    output: &mut [T],
    mut convert: impl FnMut(u32) -> T,
) {
    for (group_index, group) in output.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let remaining = packed.get(group_index * WIDTH..).unwrap_or_default();
        let padded_tail;
        let window: &[u8; 40] = match remaining.first_chunk() {
            Some(window) => window,
            None => {
                padded_tail = read_padded(remaining);
                &padded_tail
            }
        };
        for (value_index, value) in group.iter_mut().enumerate() {
            let bit_offset = value_index * WIDTH;
            let word = u64::from_le_bytes(read_padded(&window[bit_offset / 8..]));
            *value = convert((word >> (bit_offset % 8) & ((1 << WIDTH) - 1)) as u32);
        }
    }
}

/// Like [`pack_u32`], for a `bit_width` of up to 64. The number of values must be a multiple of 8.
pub(super) fn pack_u64(values: impl Iterator<Item = u64>, bit_width: usize, output: &mut Vec<u8>) {
    let mut buffer = 0_u128;
    let mut buffered_bit_count = 0;
    for value in values {
        buffer |= u128::from(value) << buffered_bit_count;
        buffered_bit_count += bit_width;
        if buffered_bit_count >= 64 {
            output.extend_from_slice(&(buffer as u64).to_le_bytes());
            buffer >>= 64;
            buffered_bit_count -= 64;
        }
    }
    output.extend_from_slice(&buffer.to_le_bytes()[..buffered_bit_count / 8]);
}

/// Returns the packed value at `index`, for a `bit_width` of up to 64.
#[inline(always)]
pub(super) fn unpack_u64(packed: &[u8], bit_width: usize, index: usize) -> u64 {
    let bit_offset = index * bit_width;
    let remaining = packed.get(bit_offset / 8..).unwrap_or_default();
    let word = u128::from_le_bytes(read_padded(remaining));
    (word >> (bit_offset % 8) & ((1 << bit_width) - 1)) as u64
}

pub(super) fn write_varint(value: u64, output: &mut Vec<u8>) {
    prost::encoding::encode_varint(value, output);
}

pub(super) fn write_zigzag(value: i64, output: &mut Vec<u8>) {
    write_varint(encode_zigzag(value), output);
}

#[inline]
pub(super) fn read_varint(input: &mut &[u8]) -> Result<u64> {
    prost::encoding::decode_varint(input)
        .map_err(|cause| build_malformed_chunk_error("a varint is truncated").with_source(cause))
}

pub(super) fn read_zigzag(input: &mut &[u8]) -> Result<i64> {
    read_varint(input).map(decode_zigzag)
}

/// Consumes the next `length` bytes of `input`.
#[inline]
pub(super) fn read_bytes<'a>(input: &mut &'a [u8], length: usize) -> Result<&'a [u8]> {
    #[cold]
    #[inline(never)]
    fn build_truncated_page_error(length: usize, remaining_bytes: usize) -> Error {
        build_malformed_chunk_error(format_args!(
            "a page is truncated: expected {length} more bytes, found {remaining_bytes}"
        ))
    }
    input
        .split_off(..length)
        .ok_or_else(|| build_truncated_page_error(length, input.len()))
}

/// Consumes a 4-byte little-endian length and that many bytes.
#[inline]
pub(super) fn read_length_prefixed<'a>(input: &mut &'a [u8]) -> Result<&'a [u8]> {
    let length = u32::from_le_bytes(read_padded(read_bytes(input, 4)?));
    read_bytes(input, length as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unpacking_inverts_packing_at_every_width_and_length() {
        let mut rng = fastrand::Rng::with_seed(0);
        for bit_width in 1..=32 {
            let max_value = u32::MAX >> (32 - bit_width);
            for group_count in 0..40 {
                // The maximum is frequent, so that sums overflow if they can.
                let values: Vec<_> = (0..8 * group_count)
                    .map(|_| [max_value, rng.u32(..=max_value)][rng.usize(..2)])
                    .collect();
                let mut packed = Vec::new();
                pack_u32(&values, bit_width, &mut packed);
                let mut unpacked = vec![0; values.len()];
                unpack_u32(&packed, bit_width, &mut unpacked);
                assert_eq!(unpacked, values);

                let mut sum = rng.i64(..);
                let increment = rng.i64(..);
                let mut sums = vec![0; values.len()];
                unpack_prefix_sums(&packed, bit_width, sum, increment, &mut sums);
                for (&value, actual_sum) in values.iter().zip(sums) {
                    sum = sum.wrapping_add(increment).wrapping_add(value.into());
                    assert_eq!(actual_sum, sum);
                }
            }
        }
    }
}
