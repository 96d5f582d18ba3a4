//! Fast paths that copy the content of a quoted field, a window at a time.
//!
//! Each takes the text from the field's opening quote, and the field's length, which is at least 2.
//! It returns the length of the content, or `None` if the general parser must decode the field. The
//! text and the output must both be [`WINDOW_BYTES`] longer than the field.

use crate::input::text::fast_parsers::{WINDOW_BYTES, Window};
use crate::input::text::json::decode_escape;
use crate::input::text::simd::{Portable, SimdBackend};

/// Copies a delimited field in which the only escape is a doubled quote.
#[inline(always)]
pub(super) fn copy_doubled_quotes(tail: &[u8], length: usize, output: &mut [u8]) -> Option<usize> {
    let quote = tail[0];
    let end = length - 1;
    let mut offset = 1;
    let mut output_offset = 0;
    loop {
        let run_bytes = copy_window(&tail[offset..], quote, &mut output[output_offset..])?;
        let run_end = offset + run_bytes;
        if run_end >= end {
            return (tail[end] == quote).then_some(output_offset + end - offset);
        }
        // Whether a window has a quote is unpredictable, so no branch depends on that alone.
        let has_quote = run_bytes < WINDOW_BYTES;
        if has_quote & ((tail[run_end + 1] != quote) | (run_end + 1 == end)) {
            return None;
        }
        offset = run_end + 2 * usize::from(has_quote);
        output_offset += run_bytes + usize::from(has_quote);
    }
}

/// Copies a JSON string, whose syntax has been validated.
#[inline(always)]
pub(super) fn copy_json_string(tail: &[u8], length: usize, output: &mut [u8]) -> Option<usize> {
    let end = length - 1;
    let mut offset = 1;
    let mut output_offset = 0;
    loop {
        let run_bytes = copy_window(&tail[offset..], b'\\', &mut output[output_offset..])?;
        if offset + run_bytes >= end {
            return Some(output_offset + end - offset);
        }
        offset += run_bytes;
        output_offset += run_bytes;
        while tail[offset] == b'\\' {
            let (character, escape_bytes) = decode_escape(&tail[offset..end])?;
            offset += escape_bytes;
            output_offset += character.encode_utf8(&mut output[output_offset..]).len();
        }
    }
}

/// Copies the first window of `text`, and returns the number of its bytes before any `needle`.
#[inline(always)]
fn copy_window(text: &[u8], needle: u8, output: &mut [u8]) -> Option<usize> {
    let window: &Window = text.first_chunk()?;
    *output.first_chunk_mut()? = *window;
    Some(
        Portable
            .find_either_byte(window, [needle; 2])
            .trailing_zeros() as usize,
    )
}
