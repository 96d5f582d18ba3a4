//! S3 objects. Each becomes visible when its upload completes, and cannot be reopened.

use async_trait::async_trait;
use bytes::Bytes;
use tunnel_store::s3::{Bucket, MultipartWriter, S3Config, S3Store, split_url};
use tunnel_store::{ObjectWriter, Store};
use tunnel_types::{Error, ErrorKind, Result, error};

use crate::output::error::build_conflict_error;
use crate::output::sink::{Sink, SinkProperties, SinkWriter};

pub(super) struct S3Sink {
    bucket: Bucket,
    /// The object's key, or the directory's prefix.
    key: String,
}

impl S3Sink {
    pub(super) async fn connect(url: &str) -> Result<Self> {
        let (bucket_name, key) = split_url(url)?;
        Ok(Self {
            bucket: Bucket::connect(bucket_name, &S3Config::default()).await,
            key: key.into(),
        })
    }

    fn resolve_key(&self, name: &str) -> String {
        if name.is_empty() {
            return self.key.clone();
        }
        let key = format!("{}/{name}", self.key.trim_end_matches('/'));
        key.trim_start_matches('/').into()
    }
}

impl Sink for S3Sink {
    fn properties(&self) -> SinkProperties {
        SinkProperties {
            is_directory: self.key.is_empty() || self.key.ends_with('/'),
            is_stream: false,
            supports_append: false,
            // Each open object buffers one part in memory.
            max_open_files: 16,
        }
    }

    fn open_file(&self, name: &str, _offset: u64) -> Result<Box<dyn SinkWriter>> {
        let upload = MultipartWriter::new(self.bucket.clone(), &self.resolve_key(name));
        Ok(Box::new(S3Writer(Some(Box::new(upload)))))
    }

    fn open_new_file(&self, name: &str) -> Result<Box<dyn SinkWriter>> {
        let upload = MultipartWriter::new(self.bucket.clone(), &self.resolve_key(name));
        Ok(Box::new(S3Writer(Some(Box::new(
            upload.without_replacement(),
        )))))
    }

    fn open_directory(&self) -> Result<Box<dyn Store>> {
        Ok(Box::new(S3Store::new(self.bucket.clone(), &self.key)))
    }
}

/// Holds `None` once the upload is finished.
struct S3Writer(Option<Box<MultipartWriter>>);

fn build_finished_error() -> Error {
    error!(Internal, "an S3 object was used after its upload finished")
}

#[async_trait]
impl SinkWriter for S3Writer {
    async fn write(&mut self, buffers: Vec<Bytes>) -> Result<()> {
        let upload = self.0.as_mut().ok_or_else(build_finished_error)?;
        upload.write(buffers).await
    }

    async fn finish(&mut self) -> Result<()> {
        let upload = self.0.take().ok_or_else(build_finished_error)?;
        upload.finish().await.map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => build_conflict_error().with_source(error),
            _ => error,
        })
    }
}
