//! Identifies one version of an object at the destination, without reading it.

use std::fs::Metadata;

use serde::{Deserialize, Serialize};
use tunnel_store::s3::S3Object;
use xxhash_rust::xxh3::xxh3_64;

use crate::migrate::source::FileFingerprint;

/// A hash that changes whenever an object's content does, and possibly at other times. Copy
/// manifests store it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ObjectVersion(u64);

impl ObjectVersion {
    /// Stores differ in whether they quote an ETag.
    pub(crate) fn from_etag(etag: &str) -> Self {
        Self(xxh3_64(etag.trim_matches('"').as_bytes()))
    }

    pub(super) fn from_listed_object(object: &S3Object) -> Self {
        if object.etag.is_empty() {
            return Self(object.modified_millis as u64);
        }
        Self::from_etag(&object.etag)
    }

    pub(super) fn from_metadata(metadata: &Metadata) -> Self {
        let (_, metadata_hash) = FileFingerprint::from_metadata(metadata).into();
        Self(metadata_hash)
    }
}
