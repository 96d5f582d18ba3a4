//! Downloads key files from S3, for readers that run on a blocking thread.

use std::fs::File;
use std::io::{Seek, Write};

use tokio::runtime::Handle;
use tunnel_store::s3::{Bucket, S3Config, split_url};
use tunnel_types::{Error, Result, error};

const RANGE_REQUEST_BYTES: u64 = 16 << 20;

/// An open input file, and a fingerprint of its content.
pub(super) struct InputFile {
    pub(super) file: File,
    pub(super) fingerprint: String,
}

pub(super) struct Downloader {
    runtime: Handle,
    /// The job's bucket, whose client is reused for input in the same bucket.
    bucket: Bucket,
    bucket_name: String,
}

impl Downloader {
    /// Must be called within a Tokio runtime.
    pub(super) fn new(bucket: Bucket, bucket_name: &str) -> Self {
        Self {
            runtime: Handle::current(),
            bucket,
            bucket_name: bucket_name.into(),
        }
    }

    /// Blocks until the object is copied to a temporary file. Its fingerprint is the ETag.
    pub(super) fn download_object(&self, url: &str) -> Result<InputFile> {
        self.runtime.block_on(self.copy_to_temp_file(url))
    }

    async fn copy_to_temp_file(&self, url: &str) -> Result<InputFile> {
        let (bucket_name, key) = split_url(url)?;
        let bucket = if bucket_name == self.bucket_name {
            self.bucket.clone()
        } else {
            Bucket::connect(bucket_name, &S3Config::default()).await
        };
        let object = bucket
            .head_object(key)
            .await?
            .ok_or_else(|| error!(NotFound, "there is no object {url}"))?;
        let convert_error = |cause| Error::io(std::env::temp_dir().display(), cause);
        let mut file = tempfile::tempfile().map_err(convert_error)?;
        for start in (0..object.size_bytes).step_by(RANGE_REQUEST_BYTES as usize) {
            let range = start..object.size_bytes.min(start + RANGE_REQUEST_BYTES);
            let bytes = bucket
                .get_object(key, Some(range), Some(&object.etag))
                .await?;
            file.write_all(&bytes).map_err(convert_error)?;
        }
        file.rewind().map_err(convert_error)?;
        Ok(InputFile {
            file,
            fingerprint: object.etag,
        })
    }
}
