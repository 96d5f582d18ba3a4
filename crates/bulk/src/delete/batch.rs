//! Validates individual keys and groups them into batches.

use tokio::sync::mpsc;
use tunnel_store::s3::S3Object;
use tunnel_types::{Error, Result, bail, error};

use super::scope::DeleteScope;
use super::summary::SourcePosition;
use crate::MAX_KEY_BYTES;

#[derive(Default)]
pub(super) struct KeyBatch {
    pub(super) objects: Vec<S3Object>,
    /// Keys that failed validation or that the store rejected.
    pub(super) failures: Vec<(S3Object, Error)>,
    pub(super) has_sizes: bool,
    /// The position that is reached once this batch and all earlier ones are processed.
    pub(super) position: Option<SourcePosition>,
    /// The approximate fraction of the key source that precedes `position`.
    pub(super) progress_fraction: Option<f64>,
}

impl KeyBatch {
    pub(super) fn key_count(&self) -> usize {
        self.objects.len() + self.failures.len()
    }
}

/// Collects keys from a key source and sends them on in batches.
pub(super) struct KeyBatcher {
    scope: DeleteScope,
    key_prefix: String,
    max_key_count: usize,
    batch: KeyBatch,
    sender: mpsc::Sender<KeyBatch>,
}

impl KeyBatcher {
    pub(super) fn new(
        scope: DeleteScope,
        key_prefix: String,
        max_key_count: usize,
        sender: mpsc::Sender<KeyBatch>,
    ) -> Self {
        Self {
            scope,
            key_prefix,
            max_key_count,
            batch: KeyBatch::default(),
            sender,
        }
    }

    pub(super) fn scope(&self) -> &DeleteScope {
        &self.scope
    }

    /// Adds a key from the user's input, byte for byte, after `key_prefix`. An invalid key becomes
    /// a failure. An empty key is ignored, since it would otherwise denote the prefix itself.
    pub(super) fn push_key(
        &mut self,
        key: &[u8],
        version_id: Option<String>,
        size_bytes: Option<u64>,
    ) {
        if key.is_empty() {
            return;
        }
        let (key, validation) = match String::from_utf8([self.key_prefix.as_bytes(), key].concat())
        {
            Ok(key) => {
                let validation = self.validate_key(&key);
                (key, validation)
            }
            // The marker keeps a job that reads the failed file from deleting another object.
            Err(cause) => (
                format!("(not UTF-8) {}", cause.as_bytes().escape_ascii()),
                Err(error!(Invalid, "the key is not UTF-8, which S3 requires")),
            ),
        };
        let object = S3Object {
            key,
            version_id,
            size_bytes: size_bytes.unwrap_or(0),
            ..S3Object::default()
        };
        self.batch.has_sizes = size_bytes.is_some();
        match validation {
            Ok(()) => self.batch.objects.push(object),
            Err(error) => self.batch.failures.push((object, error)),
        }
    }

    fn validate_key(&self, key: &str) -> Result<()> {
        if key.len() > MAX_KEY_BYTES {
            bail!(
                Invalid,
                "the key is {} bytes long; the maximum is {MAX_KEY_BYTES}",
                key.len()
            );
        }
        if !self.scope.contains_key(key) {
            bail!(
                Invalid,
                "the key is outside {}; keys are relative to the bucket, so check `key_prefix`",
                self.scope.to_url()
            );
        }
        Ok(())
    }

    /// Adds an object from a listing of the scope.
    pub(super) fn push_listed_object(&mut self, object: S3Object) {
        self.batch.has_sizes = true;
        self.batch.objects.push(object);
    }

    pub(super) fn is_full(&self) -> bool {
        self.batch.key_count() >= self.max_key_count
    }

    /// Sends the current batch, even if it is empty.
    pub(super) async fn flush(&mut self) -> Result<()> {
        self.sender
            .send(std::mem::take(&mut self.batch))
            .await
            .map_err(|_| error!(Interrupted, "the job has ended"))
    }

    /// Sends the current batch, which must end exactly at `position`.
    pub(super) async fn flush_at(
        &mut self,
        position: SourcePosition,
        progress_fraction: Option<f64>,
    ) -> Result<()> {
        self.batch.position = Some(position);
        self.batch.progress_fraction = progress_fraction;
        self.flush().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_batcher(key_prefix: &str) -> KeyBatcher {
        let scope = DeleteScope::parse("s3://b/d", false).unwrap();
        KeyBatcher::new(scope, key_prefix.into(), 2, mpsc::channel(1).0)
    }

    #[test]
    fn keys_are_prefixed_but_not_normalized() {
        let mut batcher = make_batcher("d/");
        batcher.push_key(b" a/../b ", None, None);
        assert_eq!(batcher.batch.objects[0].key, "d/ a/../b ");
    }

    #[test]
    fn empty_key_does_not_denote_the_prefix() {
        let mut batcher = make_batcher("d/");
        batcher.push_key(b"", None, None);
        assert_eq!(batcher.batch.key_count(), 0);
    }

    #[test]
    fn invalid_keys_become_failures_and_fill_the_batch() {
        let mut batcher = make_batcher("");
        let longest_key = format!("d/{}", "x".repeat(MAX_KEY_BYTES - 2));
        batcher.push_key(b"d2/a", None, None);
        assert!(!batcher.is_full());
        batcher.push_key(b"d/\xff", None, None);
        assert!(batcher.is_full());
        batcher.push_key(format!("{longest_key}x").as_bytes(), None, None);
        batcher.push_key(longest_key.as_bytes(), None, None);

        let KeyBatch {
            objects, failures, ..
        } = &batcher.batch;
        assert_eq!(objects.len(), 1);
        assert!(failures[0].1.message().contains("outside s3://b/d/"));
        assert_eq!(failures[1].0.key, r"(not UTF-8) d/\xff");
        assert!(failures[2].1.message().contains("1025 bytes"));
    }
}
