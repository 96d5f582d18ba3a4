//! Run-time selection of vector instructions, and a fixed-size copy that compiles to them.

/// Runs `work` compiled for AVX2 and BMI if the processor supports them.
///
/// Only code that is inlined into `work` uses those instructions, so mark the closure and its loops
/// `#[inline(always)]`.
#[inline(always)]
pub fn run_vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,popcnt,pclmulqdq")]
        fn run_with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("lzcnt")
            && is_x86_feature_detected!("popcnt")
            && is_x86_feature_detected!("pclmulqdq")
        {
            // SAFETY: the condition above detected every feature that `run_with_avx2` enables.
            return unsafe { run_with_avx2(work) };
        }
    }
    work()
}

/// The size of the fixed copy in [`copy_prefix`]. Pad both buffers by this much to enable it.
pub const SHORT_COPY_BYTES: usize = 48;

/// Copies the first `length` bytes of `source` to the start of `destination`.
///
/// A short value is copied as one block of [`SHORT_COPY_BYTES`], which avoids a `memcpy` call and
/// overwrites `destination` beyond `length`.
///
/// # Panics
///
/// Panics if either slice is shorter than `length`.
#[inline(always)]
pub fn copy_prefix(source: &[u8], length: usize, destination: &mut [u8]) {
    // If this were inlined, the compiler would merge both branches into one `memcpy` call.
    #[inline(never)]
    fn copy_exact(source: &[u8], destination: &mut [u8]) {
        destination[..source.len()].copy_from_slice(source);
    }
    match (
        source.first_chunk::<SHORT_COPY_BYTES>(),
        destination.first_chunk_mut(),
    ) {
        (Some(source_block), Some(destination_block)) if length <= SHORT_COPY_BYTES => {
            *destination_block = *source_block;
        }
        _ => copy_exact(&source[..length], destination),
    }
}
