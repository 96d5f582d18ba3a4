//! Errors that several parts of the output share.

use arrow_schema::ArrowError;
use tunnel_types::{Error, ErrorKind, error};

/// Output rows are already validated, so an Arrow error here is a bug and never bad data.
pub(super) fn to_internal_error(cause: ArrowError) -> Error {
    Error::from_source(ErrorKind::Internal, "cannot encode the output", cause)
}

pub(super) fn build_conflict_error() -> Error {
    error!(
        Conflict,
        "another download is writing the output directory; once it has ended, run one of the two again, or choose another directory"
    )
}
