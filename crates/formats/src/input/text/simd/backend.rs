//! The interface of a SIMD backend, and its portable implementation.

use wide::u8x16;

use crate::input::text::span::Span;

/// The number of fields that are parsed together: one for each bit of a `u64` mask.
pub(crate) const CHUNK_FIELDS: usize = 64;

/// A chunk of simple decimal numbers: at most 16 bytes of digits, with an optional minus sign and
/// an optional decimal point.
pub(crate) struct ParsedDecimals {
    /// -1 for a negative number, and otherwise 0.
    pub(crate) sign_masks: [i64; CHUNK_FIELDS],
    /// The digits as an integer, without the point.
    pub(crate) unscaled: [u64; CHUNK_FIELDS],
    /// The number of digits after the point, which is less than 16.
    pub(crate) scales: [u64; CHUNK_FIELDS],
}

impl ParsedDecimals {
    pub(crate) const ZEROS: Self = Self {
        sign_masks: [0; CHUNK_FIELDS],
        unscaled: [0; CHUNK_FIELDS],
        scales: [0; CHUNK_FIELDS],
    };
}

pub(crate) trait SimdBackend: Copy {
    /// Returns a mask of the positions in `block` that hold either of `needles`.
    fn find_either_byte(self, block: &[u8; 64], needles: [u8; 2]) -> u64;

    /// Replaces each bit with the XOR of itself and all lower bits.
    #[inline(always)]
    fn compute_prefix_xor(self, bits: u64) -> u64 {
        [1, 2, 4, 8, 16, 32]
            .into_iter()
            .fold(bits, |bits, shift| bits ^ bits << shift)
    }

    /// Parses the fields that are simple decimals. Returns a mask of the other fields, whose output
    /// is zero. `text` must have 16 bytes from the start of each span.
    fn parse_decimals(
        self,
        _text: &[u8],
        _spans: &[Span; CHUNK_FIELDS],
        _decimal_point: u8,
        _output: &mut ParsedDecimals,
    ) -> u64 {
        u64::MAX
    }
}

/// The backend for any CPU, with 128-bit vectors.
#[derive(Clone, Copy)]
pub(crate) struct Portable;

impl SimdBackend for Portable {
    #[inline(always)]
    fn find_either_byte(self, block: &[u8; 64], [first, second]: [u8; 2]) -> u64 {
        let mut mask = 0;
        for (index, bytes) in block.as_chunks::<16>().0.iter().enumerate() {
            let bytes = u8x16::from_array(*bytes);
            let matches = bytes.simd_eq(u8x16::splat(first)) | bytes.simd_eq(u8x16::splat(second));
            mask |= u64::from(matches.to_bitmask()) << (16 * index);
        }
        mask
    }
}
