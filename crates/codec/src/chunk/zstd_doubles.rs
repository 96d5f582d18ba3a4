//! A zstd encoder for pages of PLAIN doubles, which takes about half the time of zstd's level 1.
//!
//! Doubles that were parsed from decimal text repeat their low bytes. This module looks for one
//! match for each value, with no branch, and the library does the entropy coding of those matches.

use std::hint::select_unpredictable;
use std::ptr::NonNull;

use tunnel_runtime::simd::run_vectorized;
use zstd::zstd_safe::zstd_sys::{self, ZSTD_CCtx, ZSTD_Sequence, ZSTD_cParameter};

const HASH_BITS: u32 = 14;
const HASH_MULTIPLIER: u64 = 0x9e37_79b1_85eb_ca87;
const MIN_MATCH_BYTES: u32 = 4;
/// A page may not exceed the window, so that the index of a word fits in 16 bits.
const WINDOW_LOG: u32 = 19;
/// The first block also has up to 7 bytes before its words.
const BLOCK_VALUES: usize = zstd_sys::ZSTD_BLOCKSIZE_MAX as usize / 8 - 1;

const ENABLE: i32 = 1;
const DISABLE: i32 = 2;
const PARAMETERS: [(ZSTD_cParameter, i32); 6] = [
    (ZSTD_cParameter::ZSTD_c_compressionLevel, 1),
    (ZSTD_cParameter::ZSTD_c_windowLog, WINDOW_LOG as i32),
    (ZSTD_cParameter::ZSTD_c_minMatch, MIN_MATCH_BYTES as i32),
    // `ZSTD_c_literalCompressionMode`. The literals are high bits of mantissas, so almost random.
    (ZSTD_cParameter::ZSTD_c_experimentalParam5, DISABLE),
    // `ZSTD_c_blockDelimiters`.
    (ZSTD_cParameter::ZSTD_c_experimentalParam11, ENABLE),
    // `ZSTD_c_repcodeResolution`.
    (ZSTD_cParameter::ZSTD_c_experimentalParam19, DISABLE),
];

/// With a literal length, this ends a block.
const EMPTY_SEQUENCE: ZSTD_Sequence = ZSTD_Sequence {
    offset: 0,
    litLength: 0,
    matchLength: 0,
    rep: 0,
};

/// A zstd context, with buffers that are reused for each page.
pub(super) struct DoublesEncoder {
    /// `zstd_safe` does not wrap `ZSTD_compressSequencesAndLiterals`.
    context: NonNull<ZSTD_CCtx>,
    sequences: Vec<ZSTD_Sequence>,
    literals: Vec<u8>,
}

impl DoublesEncoder {
    /// Returns `None` if zstd cannot allocate a context, or rejects a parameter.
    pub(super) fn new() -> Option<Self> {
        let encoder = Self {
            // SAFETY: the function has no precondition.
            context: NonNull::new(unsafe { zstd_sys::ZSTD_createCCtx() })?,
            sequences: Vec::new(),
            literals: Vec::new(),
        };
        let context = encoder.context.as_ptr();
        for (parameter, value) in PARAMETERS {
            // SAFETY: the context is valid, and zstd validates the value.
            convert_result(unsafe { zstd_sys::ZSTD_CCtx_setParameter(context, parameter, value) })?;
        }
        Some(encoder)
    }

    /// Compresses a page that ends with doubles to one frame, and returns its size. Returns `None`
    /// if the page is too small or too large, or has a block that does not compress.
    pub(super) fn compress(&mut self, page: &[u8], output: &mut [u8]) -> Option<usize> {
        if !(16..=1 << WINDOW_LOG).contains(&page.len()) {
            return None;
        }
        // Literals are written as whole words, and zstd reads up to a word beyond them.
        if self.literals.len() < page.len() + 8 {
            self.literals.resize(page.len() + 8, 0);
            let max_sequence_count = page.len() / 8 + page.len().div_ceil(8 * BLOCK_VALUES);
            self.sequences.resize(max_sequence_count, EMPTY_SEQUENCE);
        }
        let (sequence_count, literal_bytes) = run_vectorized(
            #[inline(always)]
            || find_sequences(page, &mut self.sequences, &mut self.literals),
        );
        let sequences = &self.sequences[..sequence_count];
        let context = self.context.as_ptr();
        // SAFETY: the context is valid, and each pointer has the length that follows it. The
        // sequences cover the page exactly, in blocks within zstd's limit, and their literal lengths
        // add up to `literal_bytes`.
        convert_result(unsafe {
            // This discards a frame that failed.
            let directive = zstd_sys::ZSTD_ResetDirective::ZSTD_reset_session_only;
            zstd_sys::ZSTD_CCtx_reset(context, directive);
            zstd_sys::ZSTD_compressSequencesAndLiterals(
                context,
                output.as_mut_ptr().cast(),
                output.len(),
                sequences.as_ptr(),
                sequences.len(),
                self.literals.as_ptr().cast(),
                literal_bytes,
                self.literals.len(),
                page.len(),
            )
        })
    }
}

impl Drop for DoublesEncoder {
    fn drop(&mut self) {
        // SAFETY: the context is valid, and is not used again.
        unsafe { zstd_sys::ZSTD_freeCCtx(self.context.as_ptr()) };
    }
}

/// Returns `None` if `result` is an error code of zstd.
fn convert_result(result: usize) -> Option<usize> {
    // SAFETY: the function has no precondition.
    (unsafe { zstd_sys::ZSTD_isError(result) } == 0).then_some(result)
}

/// Splits `page` into matches and literals, and returns the number of sequences and of literals.
#[inline(always)]
fn find_sequences(
    page: &[u8],
    sequences: &mut [ZSTD_Sequence],
    literals: &mut [u8],
) -> (usize, usize) {
    let words = page.as_rchunks::<8>().1;
    let read_word = |index: usize| u64::from_le_bytes(words[index]);
    // Each slot has the index of the word before a candidate.
    let mut indexes_by_hash = [0_u16; 1 << HASH_BITS];
    let mut sequence_count = 0;
    // The first two words are literals, so that a candidate always precedes its match.
    let mut literal_bytes = page.len() % 8 + 16;
    literals[..literal_bytes].copy_from_slice(&page[..literal_bytes]);
    // The number of literals since the last sequence.
    let mut pending_bytes = literal_bytes as u32;
    for block_start in (0..words.len()).step_by(BLOCK_VALUES) {
        for index in block_start.max(2)..words.len().min(block_start + BLOCK_VALUES) {
            let value = read_word(index);
            let low_bytes = value << (64 - 8 * MIN_MATCH_BYTES);
            let hash = low_bytes.wrapping_mul(HASH_MULTIPLIER) >> (64 - HASH_BITS);
            let slot = &mut indexes_by_hash[hash as usize];
            let candidate = usize::from(std::mem::replace(slot, (index - 1) as u16)) + 1;
            let forward_bytes = (value ^ read_word(candidate)).trailing_zeros() / 8;
            // The preceding bytes hold a sign and an exponent, so they usually match too.
            let backward_bits = (read_word(index - 1) ^ read_word(candidate - 1)).leading_zeros();
            let backward_bytes = pending_bytes.min(backward_bits / 8);
            sequences[sequence_count] = ZSTD_Sequence {
                offset: 8 * (index - candidate) as u32,
                litLength: pending_bytes - backward_bytes,
                matchLength: backward_bytes + forward_bytes,
                rep: 0,
            };
            let is_match = forward_bytes >= MIN_MATCH_BYTES;
            sequence_count += usize::from(is_match);
            literal_bytes -= select_unpredictable(is_match, backward_bytes, 0) as usize;
            let matched_bytes = select_unpredictable(is_match, forward_bytes, 0);
            let unmatched = value.wrapping_shr(8 * matched_bytes);
            literals[literal_bytes..literal_bytes + 8].copy_from_slice(&unmatched.to_le_bytes());
            literal_bytes += 8 - matched_bytes as usize;
            pending_bytes = select_unpredictable(is_match, 0, pending_bytes) + 8 - matched_bytes;
        }
        sequences[sequence_count] = ZSTD_Sequence {
            litLength: std::mem::take(&mut pending_bytes),
            ..EMPTY_SEQUENCE
        };
        sequence_count += 1;
    }
    (sequence_count, literal_bytes)
}
