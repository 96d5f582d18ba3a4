//! The error for a chunk that cannot be decoded.

use std::fmt::Display;

use tunnel_types::{Error, error};

/// Builds a `BadData` error. A chunk does not record its type, so a valid chunk of the wrong type
/// cannot be distinguished from a malformed one.
#[cold]
pub(super) fn build_malformed_chunk_error(reason: impl Display) -> Error {
    error!(
        BadData,
        "the Parquet chunk is malformed, or of another type: {reason}"
    )
}
