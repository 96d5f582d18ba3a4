//! Packed lists of varints. The lengths in a column are unpredictable, so a varint of up to eight
//! bytes is converted in a `u64`, without branches.

use prost::DecodeError;
use prost::encoding::{decode_varint, encode_varint};

/// The bit of each byte that is set if another byte follows.
const CONTINUATION_BITS: u64 = 0x8080_8080_8080_8080;
const MAX_VARINT_BYTES: usize = 10;

/// Returns the concatenated varints of `numbers`.
pub(super) fn pack_varints(numbers: impl ExactSizeIterator<Item = u64>) -> Vec<u8> {
    let mut packed = vec![0; numbers.len() * MAX_VARINT_BYTES];
    let mut end = 0;
    for number in numbers {
        let mut window = &mut packed[end..end + MAX_VARINT_BYTES];
        if number >> 56 != 0 {
            encode_varint(number, &mut window);
            end += MAX_VARINT_BYTES - window.len();
            continue;
        }
        let halves = (number & 0x0fff_ffff) | (number >> 28 << 32);
        let quarters = (halves & 0x0000_3fff_0000_3fff) | ((halves & 0x0fff_c000_0fff_c000) << 2);
        let bytes = (quarters & 0x007f_007f_007f_007f) | ((quarters & 0x3f80_3f80_3f80_3f80) << 1);
        let last_index = (bytes | 1).ilog2() / 8;
        let word = bytes | (CONTINUATION_BITS & ((1 << (8 * last_index)) - 1));
        window[..8].copy_from_slice(&word.to_le_bytes());
        end += last_index as usize + 1;
    }
    packed.truncate(end);
    packed
}

/// Appends the varints of `packed` to `numbers`, and stops early once that has `max_count`.
pub(super) fn unpack_varints(
    mut packed: &[u8],
    max_count: usize,
    numbers: &mut Vec<u64>,
) -> Result<(), DecodeError> {
    numbers.reserve(packed.len().min(max_count));
    while !packed.is_empty() && numbers.len() < max_count {
        let word = packed
            .first_chunk()
            .map_or(u64::MAX, |&bytes| u64::from_le_bytes(bytes));
        let stop_bits = !word & CONTINUATION_BITS;
        if stop_bits == 0 {
            // A copy, so that `packed` stays in registers.
            let mut remaining = packed;
            numbers.push(decode_varint(&mut remaining)?);
            packed = remaining;
            continue;
        }
        let bytes = word & (stop_bits ^ (stop_bits - 1));
        let quarters = (bytes & 0x007f_007f_007f_007f) | ((bytes & 0x7f00_7f00_7f00_7f00) >> 1);
        let halves = (quarters & 0x0000_3fff_0000_3fff) | ((quarters & 0x3fff_0000_3fff_0000) >> 2);
        numbers.push((halves & 0x0fff_ffff) | (halves >> 32 << 28));
        packed = &packed[stop_bits.trailing_zeros() as usize / 8 + 1..];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn varints_of_every_length_match_those_of_prost() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut numbers = vec![0, u64::MAX];
        for shift in 0..64 {
            numbers.extend([1 << shift, (1 << shift) - 1, rng.u64(..) >> shift]);
        }
        rng.shuffle(&mut numbers);
        let mut expected_bytes = Vec::new();
        for &number in &numbers {
            encode_varint(number, &mut expected_bytes);
        }
        assert_eq!(pack_varints(numbers.iter().copied()), expected_bytes);
        let mut unpacked = Vec::new();
        unpack_varints(&expected_bytes, 1000, &mut unpacked).unwrap();
        assert_eq!(unpacked, numbers);
    }

    #[test]
    fn unpacking_stops_at_the_maximum_count_or_a_truncated_varint() {
        let mut numbers = Vec::new();
        unpack_varints(&[1; 20], 3, &mut numbers).unwrap();
        assert_eq!(numbers, [1; 3]);
        assert!(unpack_varints(&[1, 0x80], 10, &mut numbers).is_err());
    }
}
