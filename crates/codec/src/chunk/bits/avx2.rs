//! Unpacks groups of eight bit-packed values with AVX2.
//!
//! Each function fills a prefix of its output, and returns the length of that prefix. It is empty if
//! the processor lacks AVX2 or the values are too wide, and it omits the groups that start within
//! [`WINDOW_BYTES`] of the end of the input.

use std::arch::x86_64::*;
use std::mem::transmute;

/// A value of this width fits in four bytes at any bit offset.
const MAX_BIT_WIDTH: usize = 25;
/// The bytes that unpacking one group may read.
const WINDOW_BYTES: usize = 32;

/// For each bit width, the positions of a group's values.
static GROUP_LAYOUTS: [GroupLayout; MAX_BIT_WIDTH + 1] = {
    let mut layouts = [GroupLayout::new(0); MAX_BIT_WIDTH + 1];
    let mut bit_width = 1;
    while bit_width <= MAX_BIT_WIDTH {
        layouts[bit_width] = GroupLayout::new(bit_width);
        bit_width += 1;
    }
    layouts
};

/// Shuffles stay within a 128-bit lane, so values 4 to 7 are loaded from their own first byte.
#[derive(Clone, Copy)]
struct GroupLayout {
    /// The indexes of the four bytes that hold each value, within its lane.
    byte_indexes: __m256i,
    /// The bit offset of each value within those bytes.
    shifts: __m256i,
}

impl GroupLayout {
    const fn new(bit_width: usize) -> Self {
        let mut byte_indexes = [0_u32; 8];
        let mut shifts = [0_u32; 8];
        let mut index = 0;
        while index < 8 {
            let lane_start = index / 4 * (bit_width / 2);
            let first_byte = index * bit_width / 8 - lane_start;
            byte_indexes[index] = first_byte as u32 * 0x0101_0101 + 0x0302_0100;
            shifts[index] = (index * bit_width % 8) as u32;
            index += 1;
        }
        // SAFETY: any 32 bytes are a valid vector.
        unsafe {
            Self {
                byte_indexes: transmute::<[u32; 8], __m256i>(byte_indexes),
                shifts: transmute::<[u32; 8], __m256i>(shifts),
            }
        }
    }
}

fn is_supported(bit_width: usize) -> bool {
    bit_width <= MAX_BIT_WIDTH && is_x86_feature_detected!("avx2")
}

/// Unpacks a prefix of `output`.
pub(super) fn unpack_u32(packed: &[u8], bit_width: usize, output: &mut [u32]) -> usize {
    #[target_feature(enable = "avx2")]
    fn unpack(packed: &[u8], bit_width: usize, output: &mut [u32]) -> usize {
        unpack_groups(packed, bit_width, output, |values| {
            // SAFETY: any 32 bytes are eight valid integers.
            unsafe { transmute::<__m256i, [u32; 8]>(values) }
        })
    }
    if !is_supported(bit_width) {
        return 0;
    }
    // SAFETY: `is_supported` detected AVX2.
    unsafe { unpack(packed, bit_width, output) }
}

/// Like [`unpack_u32`], but adds `increment` to each value, and writes the wrapping prefix sums from
/// `initial_sum`.
pub(super) fn unpack_prefix_sums(
    packed: &[u8],
    bit_width: usize,
    initial_sum: i64,
    increment: i64,
    output: &mut [i64],
) -> usize {
    #[target_feature(enable = "avx2")]
    fn unpack(
        packed: &[u8],
        bit_width: usize,
        initial_sum: i64,
        increment: i64,
        output: &mut [i64],
    ) -> usize {
        let [first, second, third, fourth] = [1, 2, 3, 4].map(|n| increment.wrapping_mul(n));
        let increments = _mm256_setr_epi64x(first, second, third, fourth);
        let mut previous_sum = _mm256_set1_epi64x(initial_sum);
        unpack_groups(packed, bit_width, output, |values| {
            // The sums within each half of a group fit in 32 bits.
            let sums = _mm256_add_epi32(values, _mm256_slli_si256::<4>(values));
            let sums = _mm256_add_epi32(sums, _mm256_slli_si256::<8>(sums));
            let mut complete_sums = |half: __m128i| {
                let relative_sums = _mm256_add_epi64(_mm256_cvtepu32_epi64(half), increments);
                let sums = _mm256_add_epi64(relative_sums, previous_sum);
                let total = _mm256_permute4x64_epi64::<0xff>(relative_sums);
                previous_sum = _mm256_add_epi64(previous_sum, total);
                sums
            };
            let low_sums = complete_sums(_mm256_castsi256_si128(sums));
            let high_sums = complete_sums(_mm256_extracti128_si256::<1>(sums));
            // SAFETY: any 64 bytes are eight valid integers.
            unsafe { transmute::<[__m256i; 2], [i64; 8]>([low_sums, high_sums]) }
        })
    }
    if !is_supported(bit_width) {
        return 0;
    }
    // SAFETY: `is_supported` detected AVX2.
    unsafe { unpack(packed, bit_width, initial_sum, increment, output) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn unpack_groups<T>(
    mut packed: &[u8],
    bit_width: usize,
    output: &mut [T],
    mut convert: impl FnMut(__m256i) -> [T; 8],
) -> usize {
    let layout = GROUP_LAYOUTS[bit_width];
    let mask = _mm256_set1_epi32((1 << bit_width) - 1);
    let mut value_count = 0;
    for group in output.as_chunks_mut().0 {
        let Some(window) = packed.first_chunk::<WINDOW_BYTES>() else {
            break;
        };
        let low_bytes = window[..16].as_ptr();
        let high_bytes = window[bit_width / 2..][..16].as_ptr();
        // SAFETY: each slice has the 16 bytes that are loaded.
        let bytes = unsafe { _mm256_loadu2_m128i(high_bytes.cast(), low_bytes.cast()) };
        let words = _mm256_shuffle_epi8(bytes, layout.byte_indexes);
        *group = convert(_mm256_and_si256(
            _mm256_srlv_epi32(words, layout.shifts),
            mask,
        ));
        packed = &packed[bit_width..];
        value_count += 8;
    }
    value_count
}
