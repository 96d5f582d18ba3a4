//! A Snappy encoder for pages of PLAIN doubles, which takes a third of the general encoder's time.
//!
//! Doubles that were parsed from decimal text repeat their low bytes, so the encoder looks for one
//! match per value, and only at the start of the value.

use super::bits;

const HASH_BITS: u32 = 12;
const HASH_MULTIPLIER: u32 = 0x9e37_79b1;
const MIN_MATCH_BYTES: usize = 4;
/// The largest offset of a copy element with a 2-byte offset.
const MAX_OFFSET: usize = 0xffff;
/// A smaller offset fits in a copy element with a 1-byte offset.
const SHORT_OFFSET_LIMIT: usize = 2048;

/// Compresses a page that ends with doubles, and returns the number of bytes written. `output` must
/// be longer than Snappy's worst case, because elements are written as whole words.
pub(super) fn compress(page: &[u8], output: &mut [u8]) -> usize {
    let mut preamble = Vec::new();
    bits::write_varint(page.len() as u64, &mut preamble);
    output[..preamble.len()].copy_from_slice(&preamble);
    let read_word = |position: usize| u64::from_le_bytes(bits::read_padded(&page[position..]));
    let mut positions_by_hash = [0_u32; 1 << HASH_BITS];
    let mut output_position = preamble.len();
    // The bytes of `page` before this position have been encoded.
    let mut literal_start = 0;
    for position in (page.len() % 8 + 8..page.len()).step_by(8) {
        let value = read_word(position);
        let hash = (value as u32).wrapping_mul(HASH_MULTIPLIER) >> (32 - HASH_BITS);
        let slot = &mut positions_by_hash[hash as usize];
        let candidate = (std::mem::replace(slot, position as u32) as usize).max(1);
        let match_bytes = (value ^ read_word(candidate)).trailing_zeros() as usize / 8;
        let offset = position - candidate;
        if match_bytes < MIN_MATCH_BYTES || offset > MAX_OFFSET {
            continue;
        }
        // The preceding byte holds a sign and an exponent, so it usually matches too.
        let backward_bytes =
            usize::from((page[position - 1] == page[candidate - 1]) & (literal_start < position));
        let literal_end = position - backward_bytes;
        let literal_bytes = literal_end - literal_start;
        if literal_bytes > 8 {
            output_position =
                write_literal(&page[literal_start..literal_end], output, output_position);
        } else {
            output[output_position] = (literal_bytes as u8).wrapping_sub(1) << 2;
            output[output_position + 1..output_position + 9]
                .copy_from_slice(&read_word(literal_start).to_le_bytes());
            output_position += literal_bytes + usize::from(literal_bytes > 0);
        }
        let copy_bytes = match_bytes + backward_bytes;
        let short_copy = 1 | (copy_bytes - 4) << 2 | offset >> 8 << 5 | (offset & 0xff) << 8;
        let long_copy = 2 | (copy_bytes - 1) << 2 | offset << 8;
        let copy =
            std::hint::select_unpredictable(offset < SHORT_OFFSET_LIMIT, short_copy, long_copy);
        output[output_position..output_position + 4].copy_from_slice(&(copy as u32).to_le_bytes());
        output_position += 2 + usize::from(offset >= SHORT_OFFSET_LIMIT);
        literal_start = position + match_bytes;
    }
    write_literal(&page[literal_start..], output, output_position)
}

/// Writes a literal element of any length at `position`, and returns the position after it.
#[cold]
fn write_literal(literal: &[u8], output: &mut [u8], position: usize) -> usize {
    let Some(encoded_length) = (literal.len() as u32).checked_sub(1) else {
        return position;
    };
    // A length below 60 is in the tag. Tags 60 to 63 mean that 1 to 4 length bytes follow.
    let length_bytes = match encoded_length {
        ..60 => 0,
        _ => bits::get_bit_width(encoded_length.into()).div_ceil(8),
    };
    let tag = match length_bytes {
        0 => encoded_length,
        _ => 59 + length_bytes as u32,
    };
    output[position] = (tag << 2) as u8;
    output[position + 1..position + 5].copy_from_slice(&encoded_length.to_le_bytes());
    let data_start = position + 1 + length_bytes;
    output[data_start..][..literal.len()].copy_from_slice(literal);
    data_start + literal.len()
}
