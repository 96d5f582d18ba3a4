//! Request timeouts, and the classification of SDK errors, which determines what is retried.

use std::time::Duration;

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use tunnel_types::{Error, ErrorKind, Result, error};

const BASE_TIMEOUT_SECONDS: u64 = 20;
/// The slowest transfer rate that a request's timeout allows for.
pub(super) const MIN_BYTES_PER_SECOND: usize = 64 << 10;

/// The codes that the AWS SDKs treat as throttling, whatever the status.
const THROTTLING_CODES: [&str; 14] = [
    "BandwidthLimitExceeded",
    "EC2ThrottledException",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "TransactionInProgressException",
];
/// After one of these the SDK discards its cached credentials, so that a retry loads new ones.
const EXPIRED_TOKEN_CODES: [&str; 2] = ["ExpiredToken", "ExpiredTokenException"];

/// Returns whether the message of `error` has a throttling code.
pub(super) fn is_throttling_error(error: &Error) -> bool {
    let mut words = error.message().split([' ', ':']);
    words.any(|word| THROTTLING_CODES.contains(&word))
}

/// Classifies an S3 error code. `status` is `None` for a per-key error in a successful response.
pub(super) fn classify_error(code: &str, status: Option<u16>) -> ErrorKind {
    match (code, status) {
        ("NoSuchBucket", _) | (_, Some(507)) => ErrorKind::Storage,
        (_, Some(404)) => ErrorKind::NotFound,
        (_, Some(412)) => ErrorKind::AlreadyExists,
        (_, Some(416)) => ErrorKind::Damaged,
        ("NotImplemented", _) | (_, Some(501)) => ErrorKind::Unsupported,
        ("MalformedXML", _) => ErrorKind::Invalid,
        // A 409 reports a concurrent request. It does not imply that the key exists.
        (_, Some(408 | 409 | 429 | 500..)) => ErrorKind::Unavailable,
        (
            "InternalError"
            | "ServiceUnavailable"
            | "RequestTimeout"
            | "RequestTimeoutException"
            | "OperationAborted",
            _,
        ) => ErrorKind::Unavailable,
        _ if THROTTLING_CODES.contains(&code) || EXPIRED_TOKEN_CODES.contains(&code) => {
            ErrorKind::Unavailable
        }
        // The request body was corrupted in transit.
        ("BadDigest" | "IncompleteBody" | "XAmzContentChecksumMismatch", _) => {
            ErrorKind::Unavailable
        }
        _ => ErrorKind::Storage,
    }
}

/// Returns the message of the last error in a source chain.
pub(super) fn format_root_cause(error: &dyn std::error::Error) -> String {
    error
        .source()
        .map_or_else(|| error.to_string(), format_root_cause)
}

/// Returns the messages of a source chain on one line.
fn format_source_chain(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    let mut messages: Vec<_> = causes.map(ToString::to_string).collect();
    messages.dedup();
    Vec::from_iter(messages.join(": ").split_whitespace()).join(" ")
}

/// Converts a `NotFound` error to `None`.
pub(super) fn ignore_not_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn build_service_error(status: u16, metadata: &impl ProvideErrorMetadata) -> Error {
    let code = metadata.code().unwrap_or("");
    let detail = metadata.message().unwrap_or("").trim_end_matches('.');
    let hint = match status {
        _ if EXPIRED_TOKEN_CODES.contains(&code) => "; renew the AWS credentials",
        301 | 307 => "; set AWS_REGION to the bucket's region",
        401 | 403 => "; check the AWS credentials and the bucket policy",
        _ => "",
    };
    let message = format!("S3 returned {status} {code} {detail}");
    Error::new(
        classify_error(code, Some(status)),
        format!("{}{hint}", message.trim_end()),
    )
}

pub(super) fn convert_sdk_error<E>(cause: SdkError<E, HttpResponse>) -> Error
where
    E: std::error::Error + ProvideErrorMetadata + Send + Sync + 'static,
{
    let error = match &cause {
        SdkError::ServiceError(response) => {
            build_service_error(response.raw().status().as_u16(), response.err())
        }
        // The SDK has no variant for this. The pattern matches both capitalizations.
        SdkError::DispatchFailure(failure)
            if failure.is_other() && format!("{failure:?}").contains("redentials") =>
        {
            let provider_error = failure
                .as_connector_error()
                .and_then(std::error::Error::source);
            error!(
                Storage,
                "no AWS credentials could be loaded; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or configure a profile. The provider reported: {}",
                format_source_chain(provider_error.unwrap_or(&cause))
            )
        }
        SdkError::ConstructionFailure(_) => {
            Error::new(ErrorKind::Storage, format_root_cause(&cause))
        }
        _ => error!(
            Unavailable,
            "S3 cannot be reached: {}",
            format_root_cause(&cause)
        ),
    };
    error.with_source(cause)
}

/// Awaits one SDK request that transfers about `size_bytes`. The SDK has no response timeout.
pub(super) async fn await_response<T, E>(
    size_bytes: usize,
    request: impl Future<Output = Result<T, SdkError<E, HttpResponse>>>,
) -> Result<T>
where
    E: std::error::Error + ProvideErrorMetadata + Send + Sync + 'static,
{
    run_with_timeout(size_bytes, Box::pin(request))
        .await?
        .map_err(convert_sdk_error)
}

/// Awaits `transfer`, with a timeout that grows with `size_bytes`.
pub(super) async fn run_with_timeout<T>(
    size_bytes: usize,
    transfer: impl Future<Output = T>,
) -> Result<T> {
    let timeout_seconds = BASE_TIMEOUT_SECONDS + (size_bytes / MIN_BYTES_PER_SECOND) as u64;
    tokio::time::timeout(Duration::from_secs(timeout_seconds), transfer)
        .await
        .map_err(|_| error!(Unavailable, "S3 did not respond within {timeout_seconds} s"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_classified_by_code_and_status() {
        for (code, status, expected) in [
            ("NoSuchBucket", Some(404), ErrorKind::Storage),
            ("NoSuchKey", Some(404), ErrorKind::NotFound),
            ("PreconditionFailed", Some(412), ErrorKind::AlreadyExists),
            (
                "ConditionalRequestConflict",
                Some(409),
                ErrorKind::Unavailable,
            ),
            ("", Some(501), ErrorKind::Unsupported),
            ("", Some(503), ErrorKind::Unavailable),
            ("BadDigest", Some(400), ErrorKind::Unavailable),
            ("SlowDown", None, ErrorKind::Unavailable),
            ("ThrottlingException", Some(400), ErrorKind::Unavailable),
            ("RequestLimitExceeded", Some(403), ErrorKind::Unavailable),
            ("ExpiredToken", Some(400), ErrorKind::Unavailable),
            ("InvalidToken", Some(400), ErrorKind::Storage),
            ("AccessDenied", None, ErrorKind::Storage),
        ] {
            assert_eq!(classify_error(code, status), expected, "{code} {status:?}");
        }
    }

    #[test]
    fn throttling_is_recognized_in_key_errors_and_request_errors() {
        for message in ["SlowDown: wait", "S3 returned 400 ThrottlingException wait"] {
            assert!(is_throttling_error(&error!(Unavailable, "{message}")));
        }
        assert!(!is_throttling_error(&error!(
            Unavailable,
            "InternalError: retry"
        )));
    }

    #[test]
    fn source_chain_is_formatted_on_one_line() {
        let error = error!(Storage, "outer").with_source("first line\n  second line");
        assert_eq!(format_source_chain(&error), "outer: first line second line");
    }
}
