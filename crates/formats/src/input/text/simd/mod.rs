//! SIMD implementations of two steps of reading text: searching for bytes and parsing numbers.
//!
//! All `unsafe` code of the text reader is in this module. Call a backend from within
//! `run_vectorized`, so that its methods are inlined.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod backend;

pub(super) use backend::{CHUNK_FIELDS, ParsedDecimals, Portable, SimdBackend};

/// Returns the backend that is faster than [`Portable`] on this CPU, if there is one.
#[cfg(target_arch = "x86_64")]
pub(super) fn detect_accelerated_backend() -> Option<avx2::Avx2> {
    avx2::Avx2::detect()
}

/// Other architectures search with [`Portable`], and parse numbers with the scalar fast parsers.
#[cfg(not(target_arch = "x86_64"))]
pub(super) fn detect_accelerated_backend() -> Option<Portable> {
    None
}
