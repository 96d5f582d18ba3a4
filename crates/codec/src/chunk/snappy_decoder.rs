//! Decompresses Snappy's raw format, faster than the `snap` crate on the short elements of pages.
//!
//! The position of an element depends on the tag of the previous one, so a decoder that parses one
//! tag at a time waits for that chain, and mispredicts each element's type. This one parses every
//! byte of a window as if it were a tag, with vector instructions. Following the real elements then
//! takes one load each, and a literal and a copy are the same fixed-size move.

use std::hint::select_unpredictable;

use tunnel_runtime::simd::run_vectorized;

use super::bits;

// The element types, which are the low two bits of a tag.
const LITERAL: u8 = 0;
const COPY_1: u8 = 1;
const COPY_2: u8 = 2;
const COPY_4: u8 = 3;

const WORD_BYTES: usize = size_of::<u64>();
/// The content's length is a 32-bit varint.
const MAX_HEADER_BYTES: usize = 5;
/// The maximum length of a copy.
const MAX_COPY_BYTES: usize = 64;
/// A longer literal has its length after its tag.
const MAX_SHORT_LITERAL_BYTES: u8 = 60;
/// The number of input positions that are parsed together. The end of each move fits in a `u8`.
const WINDOW_BYTES: usize = 192;
/// Moves become wider after a window in which this many elements were too long for them.
const MIN_LONG_ELEMENT_COUNT: usize = 3;
/// The number of windows after which the narrowest moves are tried again.
const WINDOWS_PER_TRIAL: usize = 256;
/// A window, and the input that an element at its last position can read.
type PaddedWindow = [u8; WINDOW_BYTES + MAX_COPY_BYTES];

/// Decompresses `input` into `output`. Returns `None` if `input` is malformed, or if its content
/// does not have exactly the length of `output`.
pub fn decompress_snappy(input: &[u8], output: &mut [u8]) -> Option<()> {
    let elements = strip_snappy_header(input, output.len())?;
    (decompress_snappy_elements(elements, output)? == elements.len()).then_some(())
}

/// Returns the elements of `input`, or `None` unless it declares a content of `content_bytes`.
pub(super) fn strip_snappy_header(input: &[u8], content_bytes: usize) -> Option<&[u8]> {
    let mut elements = input;
    let length = bits::read_varint(&mut elements).ok()?;
    (input.len() - elements.len() <= MAX_HEADER_BYTES && length == content_bytes as u64)
        .then_some(elements)
}

/// Fills `output` from the leading `elements`, and returns their size. Returns `None` if one is
/// malformed, or reaches outside `output`.
pub(super) fn decompress_snappy_elements(elements: &[u8], output: &mut [u8]) -> Option<usize> {
    let mut decoder = Decoder {
        input: elements,
        output,
        written_bytes: 0,
    };
    run_vectorized(
        #[inline(always)]
        || decoder.decode_windows(),
    )?;
    while decoder.written_bytes < decoder.output.len() {
        let element = decode_element(decoder.input, decoder.output, decoder.written_bytes)?;
        decoder.input = &decoder.input[element.encoded_bytes..];
        decoder.written_bytes += element.length;
    }
    Some(elements.len() - decoder.input.len())
}

/// For each position of a window, the element that would start there.
struct ParsedWindow {
    /// The position of the next element.
    ends: [u8; WINDOW_BYTES],
    /// 0 if one move cannot decode the element.
    lengths: [u8; WINDOW_BYTES],
    /// Little-endian, and 0 for a literal.
    offsets: [[u8; 2]; WINDOW_BYTES],
}

impl ParsedWindow {
    /// Parses `window` for moves of `move_bytes`. The loop has no branch, so that it is vectorized.
    #[inline(always)]
    fn parse_tags(&mut self, window: &PaddedWindow, move_bytes: u8) {
        for position in 0..WINDOW_BYTES {
            let tag = window[position];
            let element_type = tag & 3;
            let is_literal = element_type == LITERAL;
            let is_copy_1 = element_type == COPY_1;
            let length = select_unpredictable(is_copy_1, (tag >> 2 & 7) + 4, (tag >> 2) + 1);
            let offset_low = select_unpredictable(is_literal, 0, window[position + 1]);
            let offset_high = select_unpredictable(is_literal, 0, window[position + 2]);
            let offset_high = select_unpredictable(is_copy_1, tag >> 5, offset_high);
            // This includes the invalid offset 0.
            let reads_own_output = !is_literal & (offset_high == 0) & (offset_low < length);
            let has_length_bytes = is_literal & (length > MAX_SHORT_LITERAL_BYTES);
            let is_irregular = (element_type == COPY_4)
                | (length > move_bytes)
                | reads_own_output
                | has_length_bytes;
            let operand_bytes = select_unpredictable(is_literal, length, element_type);
            self.ends[position] = (position as u8 + 1).wrapping_add(operand_bytes);
            self.lengths[position] = select_unpredictable(is_irregular, 0, length);
            self.offsets[position] = [offset_low, offset_high];
        }
    }
}

struct Decoder<'a> {
    /// The remaining elements.
    input: &'a [u8],
    output: &'a mut [u8],
    written_bytes: usize,
}

impl Decoder<'_> {
    /// Decodes elements until the output is full, or the rest of the input is shorter than a padded window.
    #[inline(always)]
    fn decode_windows(&mut self) -> Option<()> {
        let mut parsed = ParsedWindow {
            ends: [0; _],
            lengths: [0; _],
            offsets: [[0; 2]; _],
        };
        // A wider move is slower, above all if it reads bytes that were just written.
        let mut widening_count = 0;
        let mut window_count = 0_usize;
        while self.written_bytes < self.output.len()
            && let Some(window) = self.input.first_chunk()
        {
            let long_element_count = match widening_count {
                0 => self.decode_window::<WORD_BYTES>(window, &mut parsed)?,
                1 => self.decode_window::<32>(window, &mut parsed)?,
                _ => self.decode_window::<MAX_COPY_BYTES>(window, &mut parsed)?,
            };
            widening_count += usize::from(long_element_count >= MIN_LONG_ELEMENT_COUNT);
            window_count += 1;
            if window_count.is_multiple_of(WINDOWS_PER_TRIAL) {
                widening_count = 0;
            }
        }
        Some(())
    }

    /// Decodes the elements that start in `window`, which is the start of the remaining input.
    /// Returns how many of them are longer than `MOVE_BYTES`.
    #[inline(always)]
    fn decode_window<const MOVE_BYTES: usize>(
        &mut self,
        window: &PaddedWindow,
        parsed: &mut ParsedWindow,
    ) -> Option<usize> {
        parsed.parse_tags(window, MOVE_BYTES as u8);
        let output = &mut *self.output;
        let mut written_bytes = self.written_bytes;
        let mut position = 0;
        let mut long_element_count = 0;
        while position < WINDOW_BYTES {
            let length = usize::from(parsed.lengths[position]);
            let offset = usize::from(u16::from_le_bytes(parsed.offsets[position]));
            let literal = &window[position + 1..];
            if length == 0
                || move_block::<MOVE_BYTES>(literal, offset, length, output, written_bytes)
                    .is_none()
            {
                if written_bytes == output.len() {
                    break;
                }
                let element = decode_element(&self.input[position..], output, written_bytes)?;
                position += element.encoded_bytes;
                written_bytes += element.length;
                long_element_count += usize::from(element.length > MOVE_BYTES);
                continue;
            }
            position = usize::from(parsed.ends[position]);
            written_bytes += length;
        }
        self.input = &self.input[position..];
        self.written_bytes = written_bytes;
        Some(long_element_count)
    }
}

/// Writes `MOVE_BYTES` to `output` at `start`, of which the first `length` are from `offset` bytes
/// earlier, or from `literal` if `offset` is 0. Returns `None` instead if that is out of bounds.
#[inline(always)]
fn move_block<const MOVE_BYTES: usize>(
    literal: &[u8],
    offset: usize,
    length: usize,
    output: &mut [u8],
    start: usize,
) -> Option<()> {
    // In this form, the compiler needs only the two comparisons in the condition.
    if offset > start || start > output.len().checked_sub(MOVE_BYTES)? {
        return None;
    }
    let copy = output[start - offset..].first_chunk::<MOVE_BYTES>()?;
    let source = select_unpredictable(offset == 0, literal.first_chunk()?, copy);
    if MOVE_BYTES == WORD_BYTES {
        let word = read_word_prefix(source.first_chunk()?, length)?;
        *output[start..].first_chunk_mut()? = word.to_le_bytes();
    } else {
        let block = *source;
        *output[start..].first_chunk_mut()? = block;
    }
    Some(())
}

/// Returns a little-endian word that starts with the first `length` bytes of `source`.
///
/// Each of a series of ascending integers copies most of the previous one. Reading a whole word would
/// include the literal that was just written, and a load that spans two pending stores stalls.
#[inline(always)]
fn read_word_prefix(source: &[u8; WORD_BYTES], length: usize) -> Option<u64> {
    let high_start = length.saturating_sub(4).min(4);
    let low = u32::from_le_bytes(*source.first_chunk()?);
    let high = u32::from_le_bytes(*source[high_start..].first_chunk()?);
    Some(u64::from(low) | u64::from(high) << (8 * high_start))
}

/// The sizes of a decoded element in the input and in the output.
struct ElementSize {
    encoded_bytes: usize,
    length: usize,
}

/// Decodes the first element of `input`, of any type and length, to `output` at `start`.
#[inline(never)]
fn decode_element(input: &[u8], output: &mut [u8], start: usize) -> Option<ElementSize> {
    let (&tag, operands) = input.split_first()?;
    let read_operand = |byte_count: usize| {
        let bytes = operands.get(..byte_count)?.iter();
        Some(bytes.rfold(0, |value, &byte| value << 8 | usize::from(byte)))
    };
    let tag_length = usize::from(tag >> 2) + 1;
    let (operand_bytes, length, offset) = match tag & 3 {
        LITERAL => {
            let operand_bytes = tag_length.saturating_sub(MAX_SHORT_LITERAL_BYTES.into());
            let length = match operand_bytes {
                0 => tag_length,
                _ => read_operand(operand_bytes)?.checked_add(1)?,
            };
            let literal = operands[operand_bytes..].get(..length)?;
            output[start..].get_mut(..length)?.copy_from_slice(literal);
            return Some(ElementSize {
                encoded_bytes: 1 + operand_bytes + length,
                length,
            });
        }
        COPY_1 => {
            let offset = usize::from(tag >> 5) << 8 | read_operand(1)?;
            (1, usize::from(tag >> 2 & 7) + 4, offset)
        }
        COPY_2 => (2, tag_length, read_operand(2)?),
        _ => (4, tag_length, read_operand(4)?),
    };
    if offset == 0 || length > output.len() - start {
        return None;
    }
    repeat_prefix(&mut output[start.checked_sub(offset)?..], offset, length);
    Some(ElementSize {
        encoded_bytes: 1 + operand_bytes,
        length,
    })
}

/// Fills `length` bytes after the first `period` bytes of `buffer` by repeating those. It may also
/// overwrite the next 7 bytes.
#[inline(always)]
fn repeat_prefix(buffer: &mut [u8], period: usize, length: usize) {
    /// The largest multiple of each period that fits in a word.
    const STRIDES: [usize; WORD_BYTES + 1] = [0, 8, 8, 6, 8, 5, 6, 7, 8];
    let end = period + length;
    let mut position = period;
    if buffer.len() < end + WORD_BYTES {
        for position in period..end {
            buffer[position] = buffer[position - period];
        }
    } else if let Some(&stride) = STRIDES.get(period) {
        let mut pattern_bits = 8 * period;
        let mut word =
            u64::from_le_bytes(bits::read_padded(buffer)) & u64::MAX >> (64 - pattern_bits);
        while pattern_bits < 64 {
            word |= word << pattern_bits;
            pattern_bits *= 2;
        }
        while position < end {
            buffer[position..][..WORD_BYTES].copy_from_slice(&word.to_le_bytes());
            position += stride;
        }
    } else {
        while position < end {
            let source = position - period;
            buffer.copy_within(source..source + WORD_BYTES, position);
            position += WORD_BYTES;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns content whose literals and repetitions have random lengths of up to `max_length`.
    fn generate_content(rng: &mut fastrand::Rng, max_length: usize) -> Vec<u8> {
        let mut content = vec![0];
        let content_bytes = rng.usize(..6000);
        while content.len() < content_bytes {
            let max_offset = content.len().min(1 << rng.u32(..13));
            let offset = rng.usize(1..=max_offset);
            let is_literal = rng.bool();
            for _ in 0..rng.usize(..=max_length) {
                let repeated_byte = content[content.len() - offset];
                content.push(if is_literal {
                    rng.u8(..)
                } else {
                    repeated_byte
                });
            }
        }
        content
    }

    fn decompress_to_vec(input: &[u8], length: usize) -> Option<Vec<u8>> {
        let mut output = vec![0xaa; length];
        decompress_snappy(input, &mut output).map(|()| output)
    }

    #[test]
    fn valid_and_corrupt_input_is_decoded_as_by_the_library() {
        let mut rng = fastrand::Rng::with_seed(0);
        for iteration in 0..300 {
            let content = generate_content(&mut rng, [7, 20, 70, 400][iteration % 4]);
            let length = content.len();
            let mut input = snap::raw::Encoder::new().compress_vec(&content).unwrap();
            assert_eq!(decompress_to_vec(&input, length), Some(content));
            assert_eq!(decompress_to_vec(&input, length + 1), None);
            assert_eq!(decompress_to_vec(&input[..input.len() - 1], length), None);
            for _ in 0..3 {
                let index = rng.usize(2..input.len());
                input[index] ^= 1 << rng.u32(..8);
                let mut expected = vec![0; length];
                let result = snap::raw::Decoder::new().decompress(&input, &mut expected);
                let expected = (result.ok() == Some(length)).then_some(expected);
                assert_eq!(decompress_to_vec(&input, length), expected);
            }
        }
    }

    #[test]
    fn copy_may_have_a_four_byte_offset_but_must_start_within_the_output() {
        let build_input = |offset| [5, 1 << 2, b'a', b'b', 2 << 2 | COPY_4, offset, 0, 0, 0];
        assert_eq!(decompress_to_vec(&build_input(2), 5).unwrap(), b"ababa");
        assert_eq!(decompress_to_vec(&build_input(3), 5), None);
        assert_eq!(decompress_to_vec(&build_input(0), 5), None);
    }
}
