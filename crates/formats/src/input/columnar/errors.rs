//! Classifies the failures of the Arrow, Avro and Parquet readers.

use tunnel_types::{Error, ErrorKind, error};

/// Reports a decoding failure as `BadData`, and returns any other error unchanged. `Internal`
/// counts as a decoding failure, because those readers panic on some corrupt files.
pub(super) fn classify_decode_error(file_name: &str, cause: Error) -> Error {
    if !matches!(cause.kind(), ErrorKind::BadData | ErrorKind::Internal) {
        return cause;
    }
    error!(
        BadData,
        "{file_name} is truncated, corrupt or in another format ({cause}); get a complete copy, \
         or set `format`"
    )
    .with_source(cause)
}
