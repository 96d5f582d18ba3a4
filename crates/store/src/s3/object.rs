//! The metadata of an S3 object.

use aws_sdk_s3::primitives::DateTime;

/// An object, or one version of an object.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct S3Object {
    /// The full key in the bucket.
    pub key: String,
    /// Set in a listing of versions.
    pub version_id: Option<String>,
    /// The size of the object.
    pub size_bytes: u64,
    /// The modification time, in milliseconds since the Unix epoch.
    pub modified_millis: i64,
    /// The entity tag, which changes with the content.
    pub etag: String,
}

/// Converts a response timestamp to milliseconds since the Unix epoch, or to 0 if it is missing.
pub(super) fn convert_timestamp(timestamp: Option<DateTime>) -> i64 {
    timestamp
        .and_then(|timestamp| timestamp.to_millis().ok())
        .unwrap_or(0)
}
