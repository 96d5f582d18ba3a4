//! The SIMD backend for x86-64 CPUs with AVX2 and carry-less multiplication.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::backend::{CHUNK_FIELDS, ParsedDecimals, SimdBackend};
use crate::input::text::span::Span;

const CACHE_LINE_BYTES: usize = 64;

/// A value of this type proves that the CPU supports AVX2 and PCLMULQDQ.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let is_supported =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("pclmulqdq");
        is_supported.then_some(Self(()))
    }
}

impl SimdBackend for Avx2 {
    #[inline(always)]
    fn find_either_byte(self, block: &[u8; 64], [first, second]: [u8; 2]) -> u64 {
        // SAFETY: `self` proves AVX2 support, both loads are of 32 bytes within `block`, and the
        // assembly block is empty.
        unsafe {
            let first = _mm256_set1_epi8(first as i8);
            let second = _mm256_set1_epi8(second as i8);
            let low = _mm256_loadu_si256(block.as_ptr().cast());
            let high = _mm256_loadu_si256(block[32..].as_ptr().cast());
            let low = _mm256_or_si256(
                _mm256_cmpeq_epi8(low, first),
                _mm256_cmpeq_epi8(low, second),
            );
            let high = _mm256_or_si256(
                _mm256_cmpeq_epi8(high, first),
                _mm256_cmpeq_epi8(high, second),
            );
            let mut mask = u64::from(_mm256_movemask_epi8(low) as u32)
                | u64::from(_mm256_movemask_epi8(high) as u32) << 32;
            // An optimization barrier. If the optimizer can see how the mask was computed, it may
            // turn the callers' shifts of the mask into slower operations on single bytes.
            std::arch::asm!("/* {} */", inout(reg) mask, options(pure, nomem, nostack, preserves_flags));
            mask
        }
    }

    #[inline(always)]
    fn compute_prefix_xor(self, bits: u64) -> u64 {
        // SAFETY: `self` proves PCLMULQDQ support.
        unsafe {
            let product =
                _mm_clmulepi64_si128::<0>(_mm_cvtsi64_si128(bits as i64), _mm_set1_epi8(-1));
            _mm_cvtsi128_si64(product) as u64
        }
    }

    #[inline(always)]
    fn parse_decimals(
        self,
        text: &[u8],
        spans: &[Span; CHUNK_FIELDS],
        decimal_point: u8,
        output: &mut ParsedDecimals,
    ) -> u64 {
        // SAFETY: `self` proves AVX2 support.
        unsafe { parse_decimals(text, spans, decimal_point, output) }
    }
}

/// Returns a vector whose two 128-bit lanes both hold `get_byte(0)` to `get_byte(15)`.
#[inline]
#[target_feature(enable = "avx2")]
fn build_lanes(get_byte: impl Fn(i8) -> i8) -> __m256i {
    let bytes: [i8; 32] = std::array::from_fn(|index| get_byte(index as i8 % 16));
    // SAFETY: any 32 bytes are a valid vector.
    unsafe { transmute(bytes) }
}

/// Parses four fields per iteration, without branches.
///
/// A vector of 64-bit words has one word for each of the four fields. A vector of bytes holds
/// fields 0 and 2 (`parity` 0) or fields 1 and 3 (`parity` 1), because shuffles and packs stay
/// within a 128-bit lane.
#[target_feature(enable = "avx2")]
fn parse_decimals(
    text: &[u8],
    spans: &[Span; CHUNK_FIELDS],
    decimal_point: u8,
    output: &mut ParsedDecimals,
) -> u64 {
    let splat_byte = |byte: u8| _mm256_set1_epi8(byte as i8);
    let splat_word = |word: i64| _mm256_set1_epi64x(word);
    let and = |left, right| _mm256_and_si256(left, right);
    let or = |left, right| _mm256_or_si256(left, right);
    let and_not = |left, right| _mm256_andnot_si256(right, left);
    let zero = splat_word(0);
    let mut unparsed_mask = 0;
    for (iteration, spans) in spans.as_chunks::<4>().0.iter().enumerate() {
        let load_field = |field_index: usize| {
            let start = spans[field_index].0 as usize;
            // The text of a wide table exceeds the cache, and the next columns are in the next line.
            _mm_prefetch::<_MM_HINT_T1>(
                text.as_ptr().wrapping_add(start + CACHE_LINE_BYTES).cast(),
            );
            // SAFETY: the slice has the 16 bytes that are loaded.
            unsafe { _mm_loadu_si128(text[start..start + 16].as_ptr().cast()) }
        };
        // The XOR turns each digit into its value.
        let fields = [0, 1].map(|parity| {
            let bytes = _mm256_set_m128i(load_field(parity + 2), load_field(parity));
            _mm256_xor_si256(bytes, splat_byte(b'0'))
        });
        let packed_spans = spans.map(|(start, end)| i64::from(start) | i64::from(end) << 32);
        let spans = _mm256_setr_epi64x(
            packed_spans[0],
            packed_spans[1],
            packed_spans[2],
            packed_spans[3],
        );
        let lengths = _mm256_sub_epi64(
            _mm256_srli_epi64::<32>(spans),
            and(spans, splat_word(u32::MAX.into())),
        );
        // Fills each lane with the low byte of its field's word.
        let broadcast =
            |words, parity: usize| _mm256_shuffle_epi8(words, splat_byte(8 * parity as u8));

        // Right-aligns each field, with zeros before it and instead of a minus sign and a point.
        // Also sums markers: 32 plus the scale for a point, and 128 for any other non-digit.
        let right_align = |parity: usize| {
            let minus = build_lanes(|index| if index == 0 { (b'-' ^ b'0') as i8 } else { 0 });
            let unsigned = and_not(fields[parity], _mm256_cmpeq_epi8(fields[parity], minus));
            let indexes =
                _mm256_add_epi8(broadcast(lengths, parity), build_lanes(|index| index - 16));
            let aligned = _mm256_shuffle_epi8(unsigned, indexes);
            let is_point = _mm256_cmpeq_epi8(aligned, splat_byte(decimal_point ^ b'0'));
            let digits = and_not(aligned, is_point);
            let non_digit_markers =
                and(_mm256_adds_epu8(digits, splat_byte(0x76)), splat_byte(128));
            let point_markers = and(is_point, build_lanes(|index| 47 - index));
            (
                digits,
                _mm256_sad_epu8(or(point_markers, non_digit_markers), zero),
            )
        };
        let (even_digits, even_markers) = right_align(0);
        let (odd_digits, odd_markers) = right_align(1);
        let markers = _mm256_add_epi64(
            _mm256_unpacklo_epi64(even_markers, odd_markers),
            _mm256_unpackhi_epi64(even_markers, odd_markers),
        );

        // The digits before the point shift right to close its gap. This many trailing digits do
        // not move: the scale, or all of them if there is no point.
        let unshifted_counts = _mm256_xor_si256(markers, splat_word(32));
        let combine_four_digits = |digits, parity: usize| {
            let is_shifted = _mm256_cmpgt_epi8(
                build_lanes(|index| 16 - index),
                broadcast(unshifted_counts, parity),
            );
            let contiguous = _mm256_shuffle_epi8(
                digits,
                _mm256_add_epi8(build_lanes(|index| index), is_shifted),
            );
            let two_digit_values = _mm256_maddubs_epi16(contiguous, _mm256_set1_epi16(0x010a));
            _mm256_madd_epi16(two_digit_values, _mm256_set1_epi32(0x0001_0064))
        };
        let eight_digit_values = _mm256_madd_epi16(
            _mm256_packus_epi32(
                combine_four_digits(even_digits, 0),
                combine_four_digits(odd_digits, 1),
            ),
            _mm256_set1_epi32(0x0001_2710),
        );
        let unscaled = _mm256_add_epi64(
            _mm256_mul_epu32(eight_digit_values, splat_word(100_000_000)),
            _mm256_srli_epi64::<32>(eight_digit_values),
        );

        let first_words = _mm256_unpacklo_epi64(fields[0], fields[1]);
        let sign_masks = _mm256_cmpeq_epi64(
            and(first_words, splat_word(0xff)),
            splat_word((b'-' ^ b'0').into()),
        );
        let first_digits = and(
            _mm256_srlv_epi64(first_words, and(sign_masks, splat_word(8))),
            splat_word(0xff),
        );
        let scales = and(markers, splat_word(15));
        let integer_digit_counts = _mm256_add_epi64(
            _mm256_add_epi64(_mm256_sub_epi64(lengths, scales), sign_masks),
            _mm256_cmpgt_epi64(markers, zero),
        );

        // A simple decimal has no leading zero, and at most one point, with a digit on each side.
        let has_leading_zero = and(
            _mm256_cmpeq_epi64(first_digits, zero),
            _mm256_cmpgt_epi64(integer_digit_counts, splat_word(1)),
        );
        let is_malformed = or(
            or(
                _mm256_cmpgt_epi64(markers, splat_word(47)),
                _mm256_cmpeq_epi64(markers, splat_word(32)),
            ),
            or(
                _mm256_cmpgt_epi64(splat_word(1), integer_digit_counts),
                _mm256_cmpgt_epi64(lengths, splat_word(16)),
            ),
        );
        let is_unparsed = or(has_leading_zero, is_malformed);
        unparsed_mask |=
            (_mm256_movemask_pd(_mm256_castsi256_pd(is_unparsed)) as u64) << (4 * iteration);
        // SAFETY: any vector is four valid 64-bit integers.
        unsafe {
            output.sign_masks.as_chunks_mut().0[iteration] =
                transmute::<__m256i, [i64; 4]>(and_not(sign_masks, is_unparsed));
            output.unscaled.as_chunks_mut().0[iteration] =
                transmute::<__m256i, [u64; 4]>(and_not(unscaled, is_unparsed));
            output.scales.as_chunks_mut().0[iteration] =
                transmute::<__m256i, [u64; 4]>(and_not(scales, is_unparsed));
        }
    }
    unparsed_mask
}
