//! The `DeleteObject` and `DeleteObjects` requests. Neither function retries.

use aws_sdk_s3::config::interceptors::BeforeTransmitInterceptorContextMut;
use aws_sdk_s3::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_s3::error::{BoxError, BuildError};
use aws_sdk_s3::types::{Delete, ObjectIdentifier};
use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use tunnel_types::{Error, ErrorKind, Result, error};

use super::bucket::Bucket;
use super::error::{await_response, classify_error, ignore_not_found};
use super::object::S3Object;
use super::payload::{CRC32_HEADER, ChecksumKind};

/// For its timeout, a batch counts as a transfer of this many bytes for each key.
const TIMEOUT_BYTES_PER_KEY: usize = 4 << 10;

/// An object that was not deleted.
pub(super) struct DeleteFailure {
    /// The index of the object in its batch.
    pub(super) index: usize,
    pub(super) error: Error,
}

/// Returns whether `key` can be sent in a batch. XML cannot represent most control characters, and
/// a parser might trim whitespace.
pub(super) fn is_xml_safe(key: &str) -> bool {
    let is_forbidden =
        |character: char| character.is_control() || matches!(character, '\u{fffe}' | '\u{ffff}');
    !key.contains(is_forbidden) && key.trim() == key
}

/// Deletes one object, whose key may contain any character.
pub(super) async fn delete_object(bucket: &Bucket, object: &S3Object) -> Result<()> {
    let request = bucket
        .client()
        .delete_object()
        .bucket(bucket.name())
        .key(&object.key)
        .set_version_id(object.version_id.clone());
    ignore_not_found(await_response(0, request.send()).await).map(drop)
}

/// Deletes up to 1,000 objects whose keys satisfy [`is_xml_safe`], and returns the per-key failures.
pub(super) async fn delete_batch(
    bucket: &Bucket,
    objects: &[&S3Object],
) -> Result<Vec<DeleteFailure>> {
    let body = build_request_body(objects).map_err(|cause| {
        Error::from_source(
            ErrorKind::Internal,
            "cannot build a DeleteObjects request",
            cause,
        )
    })?;
    let request = bucket
        .client()
        .delete_objects()
        .bucket(bucket.name())
        .delete(body)
        .customize()
        .interceptor(ContentMd5Interceptor(bucket.checksum_kind()));
    let response = await_response(objects.len() * TIMEOUT_BYTES_PER_KEY, request.send()).await?;
    response
        .errors()
        .iter()
        .filter(|key_error| !matches!(key_error.code(), Some("NoSuchKey" | "NoSuchVersion")))
        .map(|key_error| convert_key_error(key_error, objects))
        .collect()
}

fn build_request_body(objects: &[&S3Object]) -> Result<Delete, BuildError> {
    let identifiers = objects
        .iter()
        .map(|object| {
            ObjectIdentifier::builder()
                .key(&object.key)
                .set_version_id(object.version_id.clone())
                .build()
        })
        .collect::<Result<_, _>>()?;
    Delete::builder()
        .set_objects(Some(identifiers))
        .quiet(true)
        .build()
}

fn convert_key_error(
    key_error: &aws_sdk_s3::types::Error,
    objects: &[&S3Object],
) -> Result<DeleteFailure> {
    let index = objects
        .iter()
        .position(|object| {
            key_error.key() == Some(&object.key)
                && (object.version_id.is_none() || object.version_id == key_error.version_id)
        })
        .ok_or_else(|| error!(Invalid, "S3 rejected a key that was not in the request"))?;
    let code = key_error.code().unwrap_or("");
    let message = format!("{code}: {}", key_error.message().unwrap_or(""));
    Ok(DeleteFailure {
        index,
        error: Error::new(classify_error(code, None), message),
    })
}

/// Adds `Content-MD5`, which older stores require on `DeleteObjects` and the SDK does not send. For
/// [`ChecksumKind::Md5`] it replaces the CRC, which the SDK adds to this request regardless.
#[derive(Debug)]
struct ContentMd5Interceptor(ChecksumKind);

impl Intercept for ContentMd5Interceptor {
    fn name(&self) -> &'static str {
        "ContentMd5Interceptor"
    }

    fn modify_before_signing(
        &self,
        context: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let request = context.request_mut();
        let digest = Md5::digest(request.body().bytes().unwrap_or_default());
        let headers = request.headers_mut();
        headers.insert("content-md5", BASE64_STANDARD.encode(digest));
        if self.0 == ChecksumKind::Md5 {
            headers.remove(CRC32_HEADER);
            headers.remove("x-amz-sdk-checksum-algorithm");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_xml_could_alter_are_not_batched() {
        assert!(is_xml_safe("a b/<北>&"));
        for key in [" a", "a ", "a\rb", "a\u{ffff}"] {
            assert!(!is_xml_safe(key), "{key:?}");
        }
    }
}
