//! The destination of a migration: a bucket or a directory. When a write returns, the file is
//! durable and its content has been verified.

mod bucket;
mod directory;
mod object_version;
mod switch_records;

use std::collections::BTreeSet;
use std::sync::Arc;

use tunnel_store::s3::{Bucket, ChecksumStatus, PART_BYTES, S3Config, S3Store};
use tunnel_store::{DiskStore, Store};
use tunnel_types::{Result, bail};

use super::paths::DestinationLocation;
use super::source::SourceFileReader;
use bucket::{BucketDestination, guess_content_type};
use directory::DirectoryDestination;

pub(super) use directory::WriteOptions;
pub(super) use object_version::ObjectVersion;
pub(super) use switch_records::{SwitchRecords, SwitchStage};

enum Backend {
    Bucket(BucketDestination),
    Directory(DirectoryDestination),
}

/// Keys are relative to the destination's root.
pub(super) struct Destination {
    store: Arc<dyn Store>,
    backend: Backend,
}

impl Destination {
    /// Sends no request and creates nothing.
    pub(super) async fn open(location: &DestinationLocation) -> Result<Self> {
        Ok(match location {
            DestinationLocation::Bucket { name, prefix } => {
                let bucket = Bucket::connect(name, &S3Config::default()).await;
                Self {
                    store: Arc::new(S3Store::new(bucket.clone(), prefix)),
                    backend: Backend::Bucket(BucketDestination::new(bucket, prefix)),
                }
            }
            DestinationLocation::Directory(root) => Self {
                store: Arc::new(DiskStore::new(root)?),
                backend: Backend::Directory(DirectoryDestination::new(root)),
            },
        })
    }

    pub(super) fn open_switch_records(&self) -> SwitchRecords {
        SwitchRecords::new(self.store.clone())
    }

    pub(super) fn get_url(&self, key: &str) -> String {
        self.store.get_url(key)
    }

    /// Calls `visit` with the relative path, size and version of each object under `prefix`, on a
    /// thread that may block. With a `max_depth`, deeper objects and switch records are excluded.
    pub(super) async fn list_objects(
        &self,
        prefix: &str,
        max_depth: Option<usize>,
        visit: impl Fn(&str, u64, ObjectVersion) + Send + Sync + 'static,
    ) -> Result<()> {
        match &self.backend {
            Backend::Bucket(bucket) => bucket.list_objects(prefix, max_depth, visit).await,
            Backend::Directory(directory) => directory.list_files(prefix, max_depth, visit).await,
        }
    }

    /// Fails with `AlreadyExists` if something else has the name of the file or of a parent
    /// directory.
    pub(super) async fn write_file(
        &self,
        key: &str,
        reader: &mut SourceFileReader<'_>,
        options: WriteOptions,
    ) -> Result<ObjectVersion> {
        let bucket = match &self.backend {
            Backend::Bucket(bucket) => bucket,
            Backend::Directory(directory) => {
                return directory.write_file(key, reader, options).await;
            }
        };
        let receipt = bucket.upload_file(key, reader).await?;
        let is_verified = match receipt.checksum_status {
            ChecksumStatus::Verified => true,
            ChecksumStatus::Unverified => {
                self.has_content(key, reader.size_bytes(), reader.crc())
                    .await?
            }
        };
        if !is_verified {
            bail!(
                Damaged,
                "{} does not hold the bytes that were sent",
                self.get_url(key)
            );
        }
        Ok(ObjectVersion::from_etag(&receipt.etag))
    }

    /// Returns whether a write to `key` stores a media type other than the default.
    pub(super) fn has_content_type(&self, key: &str) -> bool {
        matches!(self.backend, Backend::Bucket(_)) && guess_content_type(key).is_some()
    }

    /// Reads an object, and returns whether it has this size and CRC-32.
    pub(super) async fn has_content(&self, key: &str, size_bytes: u64, crc: u32) -> Result<bool> {
        if self.store.get_size(key).await? != Some(size_bytes) {
            return Ok(false);
        }
        let mut hasher = crc32fast::Hasher::new();
        for start in (0..size_bytes).step_by(PART_BYTES) {
            let end = size_bytes.min(start + PART_BYTES as u64);
            hasher.update(&self.store.get_range(key, start..end).await?);
        }
        Ok(hasher.finalize() == crc)
    }

    /// Deletes the objects durably.
    pub(super) async fn delete_objects(&self, keys: Vec<String>) -> Result<()> {
        self.store.delete(keys.clone()).await?;
        match &self.backend {
            Backend::Bucket(_) => Ok(()),
            Backend::Directory(directory) => directory.sync_deletions(keys).await,
        }
    }

    /// Returns the minimum size of a file whose interrupted write leaves data behind.
    pub(super) fn get_partial_write_threshold(&self) -> u64 {
        match self.backend {
            Backend::Bucket(_) => PART_BYTES as u64 + 1,
            Backend::Directory(_) => 0,
        }
    }

    /// Removes the remains of interrupted writes to `paths` under `prefix`, ignoring errors.
    pub(super) async fn remove_partial_writes(&self, prefix: &str, paths: BTreeSet<String>) {
        for path in paths {
            let key = format!("{prefix}{path}");
            match &self.backend {
                Backend::Bucket(bucket) => bucket.abort_uploads(&key).await,
                Backend::Directory(directory) => directory.remove_temp_file(&key).await,
            }
        }
    }
}
