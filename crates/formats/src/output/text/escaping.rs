//! Searches, copies and escapes text in blocks of 32 bytes.
//!
//! Call these functions from within `run_vectorized`, where a block is one vector.

use std::sync::LazyLock;

use tunnel_types::text::json;
use wide::u8x16;

/// The size of a block. The output of a copy needs this many bytes of padding.
pub(super) const BLOCK_BYTES: usize = 32;
/// The length of `\u0000`.
pub(super) const MAX_JSON_ESCAPE_BYTES: usize = 6;

type Block = [u8; BLOCK_BYTES];

/// For each ASCII character, its text within a JSON string, and the length of that text.
pub(super) struct JsonEscapes([([u8; MAX_JSON_ESCAPE_BYTES], u8); 128]);

pub(super) static JSON_ESCAPES: LazyLock<JsonEscapes> = LazyLock::new(|| {
    JsonEscapes(std::array::from_fn(|code| {
        let mut string = Vec::new();
        json::write_string(&mut string, &char::from(code as u8).to_string());
        let content = &string[1..string.len() - 1];
        let mut padded = [0; MAX_JSON_ESCAPE_BYTES];
        padded[..content.len()].copy_from_slice(content);
        (padded, content.len() as u8)
    }))
});

/// Returns the index of the first byte for which `is_match` holds, or else the length of `bytes`.
#[inline(always)]
pub(super) fn find_byte(bytes: &[u8], is_match: impl Fn(u8) -> bool) -> usize {
    let (blocks, remainder) = bytes.as_chunks();
    for (index, block) in blocks.iter().enumerate() {
        match compute_mask(block, &is_match) {
            0 => {}
            mask => return BLOCK_BYTES * index + mask.trailing_zeros() as usize,
        }
    }
    let position = compute_mask(&pad_block(remainder), &is_match).trailing_zeros() as usize;
    BLOCK_BYTES * blocks.len() + position.min(remainder.len())
}

/// Writes the first `length` bytes of `source` between two `quote`s, with `escape` before each
/// `quote` and each `escape`. Returns the length of the result.
#[inline(always)]
pub(super) fn write_quoted_field(
    source: &[u8],
    length: usize,
    [quote, escape]: [u8; 2],
    output: &mut [u8],
) -> usize {
    write_enclosed(
        source,
        length,
        quote,
        output,
        #[inline(always)]
        |byte| (byte == quote) | (byte == escape),
        #[inline(always)]
        |byte, output| {
            output[..2].copy_from_slice(&[escape, byte]);
            2
        },
    )
}

/// Writes the first `length` bytes of `source`, which are UTF-8, as a JSON string. Returns the
/// length of the result.
#[inline(always)]
pub(super) fn write_json_string(
    source: &[u8],
    length: usize,
    escapes: &JsonEscapes,
    output: &mut [u8],
) -> usize {
    write_enclosed(
        source,
        length,
        b'"',
        output,
        #[inline(always)]
        |byte| (byte == b'"') | (byte == b'\\') | (byte < b' '),
        #[inline(always)]
        |byte, output| {
            let (text, text_length) = &escapes.0[usize::from(byte)];
            output[..MAX_JSON_ESCAPE_BYTES].copy_from_slice(text);
            usize::from(*text_length)
        },
    )
}

/// Copies whole blocks, and resumes after the first byte of a block that needs an escape. So it is
/// fastest if `source` extends past `length`.
#[inline(always)]
fn write_enclosed(
    source: &[u8],
    length: usize,
    quote: u8,
    output: &mut [u8],
    needs_escape: impl Fn(u8) -> bool,
    write_escape: impl Fn(u8, &mut [u8]) -> usize,
) -> usize {
    output[0] = quote;
    let mut read_bytes = 0;
    let mut written_bytes = 1;
    loop {
        let unread = &source[read_bytes..];
        let block = match unread.first_chunk() {
            Some(block) => *block,
            None => pad_block(unread),
        };
        output[written_bytes..written_bytes + BLOCK_BYTES].copy_from_slice(&block);
        let mask = compute_mask(&block, &needs_escape);
        let remaining_bytes = length - read_bytes;
        // A predicted branch keeps the next block's address independent of this block's content.
        if mask == 0 && remaining_bytes > BLOCK_BYTES {
            read_bytes += BLOCK_BYTES;
            written_bytes += BLOCK_BYTES;
            continue;
        }
        let run_bytes = mask.trailing_zeros() as usize;
        if run_bytes >= remaining_bytes {
            output[written_bytes + remaining_bytes] = quote;
            return written_bytes + remaining_bytes + 1;
        }
        written_bytes += run_bytes;
        written_bytes += write_escape(unread[run_bytes], &mut output[written_bytes..]);
        read_bytes += run_bytes + 1;
    }
}

/// Returns a mask of the positions in `block` for which `is_match` holds.
#[inline(always)]
fn compute_mask(block: &Block, is_match: &impl Fn(u8) -> bool) -> u32 {
    // This loop is vectorized at the processor's width, but `wide` selects one at compile time.
    let mut flags = [[0; 16]; 2];
    for (flag, &byte) in flags.as_flattened_mut().iter_mut().zip(block) {
        *flag = u8::from(is_match(byte)).wrapping_neg();
    }
    let [low_flags, high_flags] = flags;
    u8x16::from_array(low_flags).to_bitmask() | u8x16::from_array(high_flags).to_bitmask() << 16
}

#[cold]
fn pad_block(bytes: &[u8]) -> Block {
    let mut block = [0; BLOCK_BYTES];
    block[..bytes.len()].copy_from_slice(bytes);
    block
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Returns text whose density of special characters depends on `rng`.
    fn generate_text(rng: &mut Rng) -> String {
        let special_threshold = rng.u8(..) >> rng.u32(..8);
        let length = rng.usize(..100);
        let generate_character = |_| match rng.u8(..) {
            roll if roll >= special_threshold => ['a', 'é', '数'][rng.usize(..3)],
            roll if roll % 2 == 0 => ['"', '\\'][rng.usize(..2)],
            _ => char::from(rng.u8(..128)),
        };
        (0..length).map(generate_character).collect()
    }

    #[test]
    fn strings_match_their_reference_encodings() {
        let mut rng = Rng::with_seed(0);
        for _ in 0..3000 {
            let text = generate_text(&mut rng);
            let following_text = if rng.bool() {
                generate_text(&mut rng)
            } else {
                String::new()
            };
            let source = [text.as_bytes(), following_text.as_bytes()].concat();
            let mut output = vec![0; MAX_JSON_ESCAPE_BYTES * text.len() + 2 + BLOCK_BYTES];

            let length = write_json_string(&source, text.len(), &JSON_ESCAPES, &mut output);
            assert_eq!(output[..length], serde_json::to_vec(&text).unwrap());

            let length = write_quoted_field(&source, text.len(), *b"\"\"", &mut output);
            let expected = format!("\"{}\"", text.replace('"', "\"\""));
            assert_eq!(&output[..length], expected.as_bytes());

            let length = write_quoted_field(&source, text.len(), *b"\"\\", &mut output);
            let expected = format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
            assert_eq!(&output[..length], expected.as_bytes());
        }
    }

    #[test]
    fn search_finds_the_first_match_and_ignores_the_padding() {
        for length in 0..100 {
            for position in 0..=length {
                let mut bytes = vec![0; length];
                bytes[..position].fill(1);
                assert_eq!(find_byte(&bytes, |byte| byte == 0), position);
            }
            assert_eq!(find_byte(&vec![1; length], |byte| byte == 2), length);
        }
    }
}
