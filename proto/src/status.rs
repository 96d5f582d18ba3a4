//! Converts between errors and gRPC statuses.

use std::error::Error as StdError;
use std::{fmt, iter};

use tonic::metadata::MetadataValue;
use tonic::{Code, Status};
use tunnel_types::{Error, ErrorKind, error};

/// The trailing metadata entry that has the name of an error's kind, if a Tunnel server sent it.
pub const KIND_METADATA_KEY: &str = "tunnel-kind";
const RETRY_METADATA_KEY: &str = "tunnel-retry";
const CAUSE_METADATA_KEY: &str = "tunnel-cause";
const INVALID_CHUNK_CAUSE: &str = "invalid-chunk";

/// The message is sent percent-encoded in a header, and clients limit headers to 8 KiB.
const MAX_STATUS_MESSAGE_BYTES: usize = 2000;

/// The source of an error with which the server rejects a Parquet column chunk. Unlike other sources,
/// it reaches the client, which can then send the same rows in another encoding.
#[derive(Debug)]
pub struct InvalidChunkError;

impl InvalidChunkError {
    /// Returns whether the source of `error` has this type.
    pub fn is_source_of(error: &Error) -> bool {
        error.source().is_some_and(|source| source.is::<Self>())
    }
}

impl fmt::Display for InvalidChunkError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Parquet column chunk failed verification")
    }
}

impl StdError for InvalidChunkError {}

/// Converts `error` to a status that has the `tunnel-kind` and `tunnel-retry` metadata, and
/// `tunnel-cause` if its source is an [`InvalidChunkError`].
pub fn error_to_status(error: Error) -> Status {
    let message = error.message();
    let message = &message[..message.floor_char_boundary(MAX_STATUS_MESSAGE_BYTES)];
    let kind = MetadataValue::from_static(error.kind().name());
    let retry = MetadataValue::from_static(if error.is_retryable() {
        "true"
    } else {
        "false"
    });
    let mut status = Status::new(get_status_code(error.kind()), message);
    status.metadata_mut().insert(KIND_METADATA_KEY, kind);
    status.metadata_mut().insert(RETRY_METADATA_KEY, retry);
    if InvalidChunkError::is_source_of(&error) {
        let cause = MetadataValue::from_static(INVALID_CHUNK_CAUSE);
        status.metadata_mut().insert(CAUSE_METADATA_KEY, cause);
    }
    status
}

/// Converts `status` to an error.
///
/// The inverse of [`error_to_status`] if the status has a known `tunnel-kind`. Any other status came
/// from the transport or a proxy, and is classified by its source chain and its code.
pub fn status_to_error(status: Status) -> Error {
    if let Some(name) = status.metadata().get(KIND_METADATA_KEY)
        && let Some(kind) = name.to_str().ok().and_then(ErrorKind::from_name)
    {
        let error = Error::new(kind, status.message());
        return match status.metadata().get(CAUSE_METADATA_KEY) {
            Some(cause) if cause == INVALID_CHUNK_CAUSE => error.with_source(InvalidChunkError),
            Some(_) | None => error,
        };
    }
    let mut root_message = status.message().to_owned();
    for cause in iter::successors(status.source(), |&cause| cause.source()) {
        if let Some(wrapped) = cause.downcast_ref::<Error>() {
            return wrapped.clone();
        }
        root_message = cause.to_string();
    }
    let error = match status.code() {
        // tonic reports an oversized message with this code.
        Code::OutOfRange => error!(Limit, "{root_message}; send smaller batches"),
        Code::Unimplemented => error!(
            Unsupported,
            "the server does not implement this call; check the endpoint and the server's version"
        ),
        Code::Unauthenticated => Error::new(ErrorKind::Unauthenticated, root_message),
        Code::PermissionDenied => Error::new(ErrorKind::Denied, root_message),
        _ => error!(Unavailable, "the connection failed: {root_message}"),
    };
    error.with_source(status)
}

fn get_status_code(kind: ErrorKind) -> Code {
    match kind {
        ErrorKind::Invalid | ErrorKind::BadData => Code::InvalidArgument,
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::AlreadyExists => Code::AlreadyExists,
        ErrorKind::Conflict | ErrorKind::Incomplete | ErrorKind::Closed | ErrorKind::Storage => {
            Code::FailedPrecondition
        }
        ErrorKind::Checksum | ErrorKind::Damaged => Code::DataLoss,
        ErrorKind::Limit => Code::ResourceExhausted,
        ErrorKind::Unsupported => Code::Unimplemented,
        ErrorKind::Unauthenticated | ErrorKind::Tls => Code::Unauthenticated,
        ErrorKind::Denied => Code::PermissionDenied,
        ErrorKind::Unavailable => Code::Unavailable,
        ErrorKind::OutcomeUnknown => Code::Unknown,
        ErrorKind::Interrupted | ErrorKind::PipeClosed => Code::Cancelled,
        ErrorKind::Internal => Code::Internal,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_round_trips() {
        for kind in ErrorKind::ALL {
            let error = Error::new(kind, "message");
            let status = error_to_status(error.clone());
            let retry = status.metadata().get("tunnel-retry").unwrap();
            assert_eq!(*retry, error.is_retryable().to_string());
            assert_eq!(status_to_error(status), error);
        }
    }

    #[test]
    fn only_an_invalid_chunk_source_round_trips() {
        let error = error!(BadData, "message");
        let chunk_error = error.clone().with_source(InvalidChunkError);
        let decoded = status_to_error(error_to_status(chunk_error.with_context("block 0")));
        assert!(InvalidChunkError::is_source_of(&decoded));
        let decoded = status_to_error(error_to_status(error.with_source("other")));
        assert!(decoded.source().is_none());
    }

    #[test]
    fn long_message_is_truncated_at_a_character_boundary() {
        let status = error_to_status(Error::new(ErrorKind::Invalid, "北".repeat(1000)));
        assert_eq!(status.message(), "北".repeat(666));
    }

    #[test]
    fn status_without_a_kind_is_classified_by_its_code() {
        for (code, expected) in [
            (Code::OutOfRange, ErrorKind::Limit),
            (Code::Unimplemented, ErrorKind::Unsupported),
            (Code::Unauthenticated, ErrorKind::Unauthenticated),
            (Code::PermissionDenied, ErrorKind::Denied),
            (Code::Internal, ErrorKind::Unavailable),
        ] {
            let error = status_to_error(Status::new(code, "message"));
            assert_eq!(error.kind(), expected);
            assert!(error.source().unwrap().is::<Status>());
        }
    }

    #[test]
    fn error_wrapped_by_the_transport_is_returned_unchanged() {
        let original = error!(Tls, "invalid certificate");
        let status = Status::from_error(original.clone().into());
        assert_eq!(status_to_error(status), original);
    }
}
