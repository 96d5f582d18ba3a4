//! An S3 prefix as a destination.

use std::sync::Arc;

use tunnel_runtime::run_blocking;
use tunnel_store::ObjectWriter;
use tunnel_store::s3::{
    Bucket, DEFAULT_CONTENT_TYPE, DirectPutClient, ListOptions, MultipartWriter, PART_BYTES,
    WriteReceipt,
};
use tunnel_types::{Result, bail};

use super::object_version::ObjectVersion;
use crate::MAX_KEY_BYTES;
use crate::migrate::names::RECORDS_DIRECTORY;
use crate::migrate::source::SourceFileReader;

pub(super) struct BucketDestination {
    bucket: Bucket,
    put_client: DirectPutClient,
    root_prefix: String,
}

impl BucketDestination {
    pub(super) fn new(bucket: Bucket, root_prefix: &str) -> Self {
        Self {
            put_client: DirectPutClient::new(bucket.clone()),
            bucket,
            root_prefix: root_prefix.into(),
        }
    }

    fn to_bucket_key(&self, key: &str) -> String {
        format!("{}{key}", self.root_prefix)
    }

    pub(super) async fn list_objects(
        &self,
        prefix: &str,
        max_depth: Option<usize>,
        visit: impl Fn(&str, u64, ObjectVersion) + Send + Sync + 'static,
    ) -> Result<()> {
        let prefix = self.to_bucket_key(prefix);
        let prefix_length = prefix.len();
        let options = ListOptions {
            prefix: &prefix,
            ..ListOptions::default()
        };
        let visit = Arc::new(visit);
        let mut page_token = None;
        loop {
            let page = self.bucket.list_page(options, page_token.as_ref()).await?;
            let visit = visit.clone();
            run_blocking(move || {
                for object in &page.objects {
                    let path = object.key.get(prefix_length..).unwrap_or_default();
                    let is_directory_marker = object.key.ends_with('/');
                    if !is_directory_marker && is_within_depth(path, max_depth) {
                        visit(
                            path,
                            object.size_bytes,
                            ObjectVersion::from_listed_object(object),
                        );
                    }
                }
                Ok(())
            })
            .await?;
            page_token = page.next_token;
            if page_token.is_none() {
                return Ok(());
            }
        }
    }

    pub(super) async fn upload_file(
        &self,
        key: &str,
        reader: &mut SourceFileReader<'_>,
    ) -> Result<WriteReceipt> {
        let bucket_key = self.to_bucket_key(key);
        if bucket_key.len() > MAX_KEY_BYTES {
            bail!(
                BadData,
                "its key would be {} bytes long, and S3 allows {MAX_KEY_BYTES}; shorten its path",
                bucket_key.len()
            );
        }
        let content_type = guess_content_type(key).unwrap_or(DEFAULT_CONTENT_TYPE);
        if reader.size_bytes() <= PART_BYTES as u64 {
            let body = reader.read_chunk().await?.unwrap_or_default();
            return self
                .put_client
                .put_object(&bucket_key, body, content_type)
                .await;
        }
        let mut writer =
            MultipartWriter::new(self.bucket.clone(), &bucket_key).with_content_type(content_type);
        while let Some(chunk) = reader.read_chunk().await? {
            writer.write(vec![chunk]).await?;
        }
        Box::pin(writer.complete()).await
    }

    /// Aborts incomplete multipart uploads of any age. The caller may lack permission to do so.
    pub(super) async fn abort_uploads(&self, key: &str) {
        let bucket_key = self.to_bucket_key(key);
        let _ = self
            .bucket
            .abort_incomplete_uploads(&bucket_key, i64::MAX)
            .await;
    }
}

/// Returns the media type for the extension of `key`, as a web server would choose it.
pub(super) fn guess_content_type(key: &str) -> Option<&'static str> {
    let content_type = mime_guess::from_path(key).first_raw();
    content_type.filter(|content_type| *content_type != DEFAULT_CONTENT_TYPE)
}

fn is_within_depth(path: &str, max_depth: Option<usize>) -> bool {
    max_depth.is_none_or(|max_depth| {
        let is_record = matches!(path.split_once('/'), Some((RECORDS_DIRECTORY, _)));
        path.split('/').count() <= max_depth && !is_record
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn depth_limit_excludes_owners_and_switch_records() {
        assert!(is_within_depth("a/notes", Some(2)));
        assert!(!is_within_depth("a/ann/photo", Some(2)));
        assert!(!is_within_depth(".tunnel-migrate/shape", Some(2)));
        assert!(is_within_depth(".tunnel-migrate/shape", None));
    }

    #[test]
    fn content_type_follows_the_extension_in_any_case() {
        assert_eq!(guess_content_type("ann/a.b.JPG"), Some("image/jpeg"));
        for key in ["ann.com/photo", "ann/.html", "ann/a.bin", "ann/a.unknown"] {
            assert_eq!(guess_content_type(key), None, "{key}");
        }
    }
}
