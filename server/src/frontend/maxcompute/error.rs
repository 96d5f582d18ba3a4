//! Maps errors to MaxCompute's codes and to HTTP statuses.
//!
//! Clients retry 308 and 429 without limit, and 408 and 5xx for minutes. So only a failure that
//! may be transient has a 5xx status, and the other three are never sent.

use http::StatusCode;
use tunnel_types::{Error, ErrorKind};

pub(super) type ApiResult<T> = Result<T, ApiError>;

/// An error with the code by which a client chooses its exception.
#[derive(Debug)]
pub(super) struct ApiError {
    pub(super) code: &'static str,
    pub(super) error: Error,
    /// The name and the value of a header for the response.
    pub(super) header: Option<(&'static str, String)>,
}

impl ApiError {
    /// Gives `error` a more specific code than its kind has.
    pub(super) fn new(code: &'static str, error: Error) -> Self {
        Self {
            code,
            error,
            header: None,
        }
    }

    pub(super) fn with_header(mut self, name: &'static str, value: String) -> Self {
        self.header = Some((name, value));
        self
    }

    /// Returns a function for `map_err` that gives `code` to the errors of `kind`.
    pub(super) fn map_kind(kind: ErrorKind, code: &'static str) -> impl Fn(Error) -> Self {
        move |error| {
            if error.kind() == kind {
                Self::new(code, error)
            } else {
                error.into()
            }
        }
    }

    pub(super) fn get_status(&self) -> StatusCode {
        match self.code {
            // The Java SDK recognizes this error by its status.
            "SchemaModified" => StatusCode::PRECONDITION_FAILED,
            _ => classify_kind(self.error.kind()).0,
        }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self::new(classify_kind(error.kind()).1, error)
    }
}

/// Returns the status and the default code of `kind`.
fn classify_kind(kind: ErrorKind) -> (StatusCode, &'static str) {
    match kind {
        ErrorKind::Invalid
        | ErrorKind::BadData
        | ErrorKind::Checksum
        | ErrorKind::Limit
        | ErrorKind::Unsupported
        | ErrorKind::Tls => (StatusCode::BAD_REQUEST, "InvalidArgument"),
        // Java's HTTP client discards the body of a 401 if it streamed the request.
        ErrorKind::Unauthenticated => (StatusCode::FORBIDDEN, "Unauthorized"),
        ErrorKind::Denied => (StatusCode::FORBIDDEN, "NoPermission"),
        ErrorKind::NotFound => (StatusCode::NOT_FOUND, "NoSuchObject"),
        ErrorKind::AlreadyExists => (StatusCode::CONFLICT, "ObjectAlreadyExists"),
        ErrorKind::Conflict | ErrorKind::Incomplete | ErrorKind::Closed => {
            (StatusCode::CONFLICT, "StatusConflict")
        }
        // A full disk or a corrupt file outlasts a client's retries.
        ErrorKind::Damaged | ErrorKind::Storage => (StatusCode::FAILED_DEPENDENCY, "StorageError"),
        ErrorKind::Unavailable
        | ErrorKind::OutcomeUnknown
        | ErrorKind::Interrupted
        | ErrorKind::PipeClosed => (StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable"),
        ErrorKind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "InternalServerError"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_status_is_retried_without_limit() {
        for kind in ErrorKind::ALL {
            let status = classify_kind(kind).0.as_u16();
            assert!(status >= 400 && ![408, 429].contains(&status), "{kind:?}");
        }
    }
}
