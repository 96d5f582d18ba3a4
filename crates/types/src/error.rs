//! The error type of every crate: a stable kind, a message and an optional source.

use std::error::Error as StdError;
use std::fmt::{self, Display};
use std::io;
use std::sync::Arc;

use arrow_schema::ArrowError;
use parquet::errors::ParquetError;
use serde::{Deserialize, Serialize};

use crate::message::format_name;

/// A result whose error type defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error that can be the source of an [`Error`].
pub type BoxError = Box<dyn StdError + Send + Sync>;

macro_rules! define_error_kinds {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// The category of an [`Error`]. The names are stable: they are stored and sent to clients.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum ErrorKind {
            $($(#[$doc])* #[serde(rename = $name)] $variant,)*
        }

        impl ErrorKind {
            /// Every kind.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// Returns the stable name, as sent in the `tunnel-kind` metadata.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// Returns the kind whose [name](Self::name) is `name`.
            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.into_iter().find(|kind| kind.name() == name)
            }
        }
    };
}

define_error_kinds! {
    /// The request or one of its options is invalid.
    Invalid = "invalid",
    /// A record, value or batch is malformed or does not match the table's schema.
    BadData = "bad-data",
    /// The table, session, file or other object does not exist.
    NotFound = "not-found",
    /// The object to create already exists.
    AlreadyExists = "already-exists",
    /// The operation conflicts with another writer's rows, label or schema.
    Conflict = "conflict",
    /// The session's blocks differ from those that the commit lists. The session stays open.
    Incomplete = "incomplete",
    /// The session was committed or aborted, or has expired.
    Closed = "closed",
    /// A stream's checksum, row count or trailer is wrong. A retry may succeed.
    Checksum = "checksum",
    /// Stored data is corrupt.
    Damaged = "damaged",
    /// A documented limit was exceeded.
    Limit = "limit",
    /// The operation, type or table feature is not supported.
    Unsupported = "unsupported",
    /// The credentials are missing or invalid.
    Unauthenticated = "unauthenticated",
    /// The caller lacks a required permission.
    Denied = "denied",
    /// A TLS connection could not be established.
    Tls = "tls",
    /// The network, a server or a store failed transiently. A retry may succeed.
    Unavailable = "unavailable",
    /// A file or store failed permanently, for example with a full disk or a missing permission.
    Storage = "storage",
    /// A commit was sent but no response arrived. Committing the session again returns the outcome.
    OutcomeUnknown = "outcome-unknown",
    /// The caller cancelled the operation.
    Interrupted = "interrupted",
    /// The reader of the output closed the pipe, as `head` does.
    PipeClosed = "pipe-closed",
    /// An invariant was violated, which indicates a bug in Tunnel.
    Internal = "internal",
}

/// An error with a [kind](Self::kind), a [message](Self::message) and an optional source.
///
/// The message is self-contained, because serialization keeps only the kind and the message.
/// Equality also ignores the source.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    #[serde(skip)]
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

/// Creates an [`Error`] from an [`ErrorKind`] variant and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns early with an [`Error`]. Takes the same arguments as [`error!`].
#[macro_export]
macro_rules! bail {
    ($($arguments:tt)+) => { return Err($crate::error!($($arguments)+).into()) };
}

impl Error {
    /// Creates an error with no source.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            source: None,
        }
    }

    /// Creates an error whose source is `cause` and whose message is `"{context}: {cause}"`.
    pub fn from_source(kind: ErrorKind, context: impl Display, cause: impl Into<BoxError>) -> Self {
        let cause = cause.into();
        let message = if cause.is::<Self>() {
            format!("{context}: {cause}")
        } else {
            format!("{context}: {}", format_name(&cause))
        };
        Self::new(kind, message).with_source(cause)
    }

    /// Creates a [`Storage`](ErrorKind::Storage) error for a failed read or write of `path`.
    ///
    /// If `cause` only wraps an [`Error`], returns that error unchanged.
    pub fn io(path: impl Display, cause: io::Error) -> Self {
        cause
            .downcast::<Self>()
            .unwrap_or_else(|cause| Self::from_source(ErrorKind::Storage, format_name(path), cause))
    }

    /// Returns the kind.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Returns the message, which is also the `Display` output.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Returns whether the same call may succeed later.
    pub fn is_retryable(&self) -> bool {
        matches!(self.kind, ErrorKind::Unavailable | ErrorKind::Checksum)
    }

    /// Prefixes the message with `"{context}: "`.
    pub fn with_context(self, context: impl Display) -> Self {
        let message = format!("{context}: {}", self.message);
        self.with_message(message)
    }

    /// Replaces the kind.
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Replaces the message.
    pub fn with_message(self, message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            ..self
        }
    }

    /// Sets the source, and leaves the message unchanged.
    pub fn with_source(self, cause: impl Into<BoxError>) -> Self {
        Self {
            source: Some(cause.into().into()),
            ..self
        }
    }

    /// Classifies an Arrow or Parquet error by its source chain.
    fn from_library_error(cause: impl StdError + Send + Sync + 'static) -> Self {
        let mut kind = ErrorKind::BadData;
        let mut next: Option<&(dyn StdError + 'static)> = Some(&cause);
        while let Some(current) = next {
            if let Some(wrapped) = current.downcast_ref::<Self>() {
                return wrapped.clone();
            }
            next = match current.downcast_ref::<io::Error>() {
                Some(io_error) => {
                    kind = classify_io_error(io_error);
                    // `io::Error::source` skips the error that it wraps.
                    io_error.get_ref().map(|inner| inner as _)
                }
                None => current.source(),
            };
        }
        Self::new(kind, format_name(&cause)).with_source(cause)
    }
}

/// Distinguishes failed I/O from malformed input, which decoders also report as an `io::Error`.
pub fn classify_io_error(error: &io::Error) -> ErrorKind {
    if error.raw_os_error().is_some() {
        return ErrorKind::Storage;
    }
    match error.kind() {
        // The zstd and Snappy decoders report corrupt input as `Other`.
        io::ErrorKind::InvalidData
        | io::ErrorKind::InvalidInput
        | io::ErrorKind::UnexpectedEof
        | io::ErrorKind::Other => ErrorKind::BadData,
        _ => ErrorKind::Storage,
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// Returns a wrapped [`Error`] unchanged. Otherwise an I/O failure is
/// [`Storage`](ErrorKind::Storage), and anything else is [`BadData`](ErrorKind::BadData).
impl From<ArrowError> for Error {
    fn from(cause: ArrowError) -> Self {
        Self::from_library_error(cause)
    }
}

/// Classifies the error in the same way as an [`ArrowError`].
impl From<ParquetError> for Error {
    fn from(cause: ParquetError) -> Self {
        Self::from_library_error(cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert_through_both_libraries(build_cause: impl Fn() -> io::Error) -> [Error; 3] {
        [
            ArrowError::from(build_cause()).into(),
            ParquetError::from(build_cause()).into(),
            ParquetError::from(ArrowError::from(build_cause())).into(),
        ]
    }

    #[test]
    fn serializes_only_kind_and_message() {
        let error = Error::from_source(ErrorKind::BadData, "row 1", io::Error::other("cause"));
        let json = serde_json::to_string(&error).unwrap();
        assert_eq!(json, r#"{"kind":"bad-data","message":"row 1: cause"}"#);
        assert_eq!(serde_json::from_str::<Error>(&json).unwrap(), error);
    }

    #[test]
    fn kind_names_are_stable_and_round_trip() {
        assert_eq!(
            ErrorKind::ALL.map(ErrorKind::name).join(" "),
            "invalid bad-data not-found already-exists conflict incomplete closed checksum damaged \
             limit unsupported unauthenticated denied tls unavailable storage outcome-unknown \
             interrupted pipe-closed internal"
        );
        for kind in ErrorKind::ALL {
            assert_eq!(ErrorKind::from_name(kind.name()), Some(kind));
            assert_eq!(serde_json::to_value(kind).unwrap(), kind.name());
        }
        assert_eq!(ErrorKind::from_name("unknown"), None);
    }

    #[test]
    fn source_survives_context_kind_and_clone() {
        let error = Error::io("a.csv", io::ErrorKind::StorageFull.into());
        assert_eq!(error.kind(), ErrorKind::Storage);
        let error = error.with_context("block 3").with_kind(ErrorKind::Limit);
        let copy = error.clone();
        let source = copy.source().unwrap().downcast_ref::<io::Error>().unwrap();
        assert_eq!(source.kind(), io::ErrorKind::StorageFull);
        assert_eq!(error.to_string(), format!("block 3: a.csv: {source}"));
    }

    #[test]
    fn with_source_keeps_the_message() {
        let error = error!(Invalid, "outer").with_source(error!(Limit, "inner"));
        assert_eq!(error.to_string(), "outer");
        assert_eq!(error.source().unwrap().to_string(), "inner");
    }

    #[test]
    fn wrapped_error_is_returned_unchanged() {
        let original = error!(Unavailable, "connection reset");
        let wrap = || io::Error::other(original.clone());
        assert_eq!(Error::io("a.csv", wrap()), original);
        for error in convert_through_both_libraries(wrap) {
            assert_eq!(error, original);
        }
        let arrow_error = ArrowError::ExternalError(original.clone().into());
        assert_eq!(Error::from(arrow_error), original);
        let parquet_error = ParquetError::External(original.clone().into());
        assert_eq!(Error::from(parquet_error), original);
    }

    #[test]
    fn io_failure_is_a_storage_error() {
        const EIO: i32 = 5;
        const EINVAL: i32 = 22;
        let errors = [
            convert_through_both_libraries(|| io::Error::from_raw_os_error(EIO)),
            convert_through_both_libraries(|| io::Error::from_raw_os_error(EINVAL)),
            convert_through_both_libraries(|| io::ErrorKind::StorageFull.into()),
        ];
        for error in errors.as_flattened() {
            assert_eq!(error.kind(), ErrorKind::Storage, "{error}");
            assert!(error.source().is_some());
        }
    }

    #[test]
    fn decoder_failure_is_bad_data() {
        for io_kind in [
            io::ErrorKind::InvalidData,
            io::ErrorKind::InvalidInput,
            io::ErrorKind::UnexpectedEof,
            io::ErrorKind::Other,
        ] {
            for error in convert_through_both_libraries(|| io::Error::new(io_kind, "bad frame")) {
                assert_eq!(error.kind(), ErrorKind::BadData, "{io_kind}");
            }
        }
        let arrow_error = Error::from(ArrowError::ParseError("x".into()));
        assert_eq!(arrow_error, error!(BadData, "Parser error: x"));
        let parquet_error = Error::from(ParquetError::General("x".into()));
        assert_eq!(parquet_error.kind(), ErrorKind::BadData);
    }
}
