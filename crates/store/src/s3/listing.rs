//! The options and pages of a listing, and the decoding of list responses.

use aws_sdk_s3::operation::list_object_versions::ListObjectVersionsOutput;
use aws_sdk_s3::operation::list_objects_v2::ListObjectsV2Output;
use tunnel_types::{Result, bail, error};

use super::object::{S3Object, convert_timestamp};

/// Selects the objects to list.
#[derive(Clone, Copy, Debug, Default)]
pub struct ListOptions<'a> {
    /// Lists only keys that start with this.
    pub prefix: &'a str,
    /// Lists only keys that sort after this.
    pub start_after: &'a str,
    /// Lists every version and delete marker instead of the current objects.
    pub include_versions: bool,
    /// The maximum page size. Defaults to the store's.
    pub max_keys: Option<i32>,
}

/// The position at which a listing continues.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PageToken {
    /// The continuation token, or the key marker in a listing of versions.
    pub(super) marker: String,
    /// Empty except in a listing of versions.
    pub(super) version_id_marker: String,
}

/// One page of a listing.
#[derive(Debug)]
pub struct ListPage {
    /// The objects, in byte order of their keys. A page other than the last may be empty.
    pub objects: Vec<S3Object>,
    /// The token for the next page, or `None` on the last page.
    pub next_token: Option<PageToken>,
}

impl ListPage {
    pub(super) fn from_objects(response: ListObjectsV2Output) -> Result<Self> {
        let is_url_encoded = response.encoding_type.is_some();
        let mut objects = Vec::new();
        for object in response.contents.into_iter().flatten() {
            objects.push(S3Object {
                key: decode_key(object.key, is_url_encoded)?,
                version_id: None,
                size_bytes: object.size.unwrap_or(0) as u64,
                modified_millis: convert_timestamp(object.last_modified),
                etag: object.e_tag.unwrap_or_default(),
            });
        }
        let next_token = PageToken {
            marker: response.next_continuation_token.unwrap_or_default(),
            version_id_marker: String::new(),
        };
        Ok(Self {
            objects,
            next_token: (response.is_truncated == Some(true)).then_some(next_token),
        })
    }

    pub(super) fn from_versions(response: ListObjectVersionsOutput) -> Result<Self> {
        let is_url_encoded = response.encoding_type.is_some();
        let mut objects = Vec::new();
        for version in response.versions.into_iter().flatten() {
            objects.push(S3Object {
                key: decode_key(version.key, is_url_encoded)?,
                version_id: version.version_id,
                size_bytes: version.size.unwrap_or(0) as u64,
                ..S3Object::default()
            });
        }
        for delete_marker in response.delete_markers.into_iter().flatten() {
            objects.push(S3Object {
                key: decode_key(delete_marker.key, is_url_encoded)?,
                version_id: delete_marker.version_id,
                ..S3Object::default()
            });
        }
        objects.sort_by(|left, right| left.key.cmp(&right.key));
        let next_token = PageToken {
            marker: decode_key(response.next_key_marker, is_url_encoded)?,
            version_id_marker: response.next_version_id_marker.unwrap_or_default(),
        };
        Ok(Self {
            objects,
            next_token: (response.is_truncated == Some(true)).then_some(next_token),
        })
    }

    /// Checks that the page is sorted and that the listing advances past `request_token`.
    pub(super) fn validate(&self, request_token: Option<&PageToken>) -> Result<()> {
        if let Some(next_token) = &self.next_token
            && (next_token.marker.is_empty() || Some(next_token) == request_token)
        {
            bail!(Storage, "the store repeats a page of its listing");
        }
        if !self.objects.is_sorted_by_key(|object| &object.key) {
            bail!(
                Unsupported,
                "the store lists keys out of order, as directory buckets do; use a general-purpose bucket"
            );
        }
        Ok(())
    }
}

/// Decodes a listed key. Requests ask for URL encoding, since XML cannot represent every key, but
/// not every store applies it.
fn decode_key(key: Option<String>, is_url_encoded: bool) -> Result<String> {
    let key = key.unwrap_or_default();
    if !is_url_encoded || !key.contains(['%', '+']) {
        return Ok(key);
    }
    percent_encoding::percent_decode_str(&key.replace('+', " "))
        .decode_utf8()
        .map(Into::into)
        .map_err(|cause| error!(Storage, "S3 listed a key that is not UTF-8").with_source(cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_decoded_only_if_the_store_encoded_them() -> Result<()> {
        assert_eq!(decode_key(Some("a+b%2B".into()), true)?, "a b+");
        assert_eq!(decode_key(Some("a+b%2B".into()), false)?, "a+b%2B");
        assert!(decode_key(Some("%ff".into()), true).is_err());
        Ok(())
    }

    #[test]
    fn page_that_does_not_advance_is_rejected() {
        let token = PageToken {
            marker: "a".into(),
            version_id_marker: String::new(),
        };
        let page = ListPage {
            objects: Vec::new(),
            next_token: Some(token.clone()),
        };
        assert!(page.validate(None).is_ok());
        assert!(page.validate(Some(&token)).is_err());
    }
}
