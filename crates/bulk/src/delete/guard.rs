//! Safeguards that stop a job before it deletes anything harmful: keys of a Delta table or a
//! Tunnel store, and input whose keys match no object.

use std::collections::{BTreeSet, HashSet};

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tunnel_store::s3::{Bucket, ListOptions};
use tunnel_types::{Error, Result, bail, error, quote_text};

use super::batch::KeyBatch;

const DELTA_LOG_PREFIX: &str = "_delta_log/";
const STORE_METADATA_PREFIX: &str = "_tunnel/";
const MAX_SAMPLE_KEYS: usize = 100;
const MAX_CONCURRENT_REQUESTS: usize = 16;
const MAX_CACHED_PREFIXES: usize = 100_000;

/// The root prefix of something that deleting objects would corrupt.
#[derive(Debug, PartialEq, Eq)]
enum ProtectedRoot<'a> {
    DeltaTable(&'a str),
    TunnelStore(&'a str),
}

/// Returns the prefixes of `key` that end at a `/`, starting with the empty prefix.
fn list_ancestor_prefixes(key: &str) -> impl Iterator<Item = &str> {
    let prefixes = key.match_indices('/').map(|(index, _)| &key[..=index]);
    std::iter::once("").chain(prefixes)
}

/// Returns the table or store whose metadata `key` is part of.
fn find_protected_root(key: &str) -> Option<ProtectedRoot<'_>> {
    list_ancestor_prefixes(key).find_map(|root| {
        let relative_key = &key[root.len()..];
        if relative_key.starts_with(DELTA_LOG_PREFIX) {
            Some(ProtectedRoot::DeltaTable(root))
        } else if relative_key.starts_with(STORE_METADATA_PREFIX) {
            Some(ProtectedRoot::TunnelStore(root))
        } else {
            None
        }
    })
}

/// Rejects batches that contain keys of a Delta table or a Tunnel store.
pub(super) struct TableGuard {
    bucket: Bucket,
    scope_prefix_length: usize,
    /// Prefixes that are known not to be the root of a table.
    verified_prefixes: Mutex<HashSet<String>>,
}

impl TableGuard {
    pub(super) fn new(bucket: Bucket, scope_prefix: &str) -> Self {
        Self {
            bucket,
            scope_prefix_length: scope_prefix.len(),
            verified_prefixes: Mutex::default(),
        }
    }

    /// Keys arrive in arbitrary order, so a table's log may come long after its data files. Every
    /// ancestor prefix of a Parquet file is therefore checked for a log before the file is deleted.
    pub(super) async fn validate_batch(&self, batch: &KeyBatch) -> Result<()> {
        let mut candidate_roots = BTreeSet::new();
        for object in &batch.objects {
            if let Some(root) = find_protected_root(&object.key) {
                return Err(self.build_rejection(root));
            }
            if object.key.ends_with(".parquet") {
                candidate_roots.extend(list_ancestor_prefixes(&object.key));
            }
        }
        let unverified_roots: Vec<String> = {
            let verified_prefixes = self.verified_prefixes.lock();
            candidate_roots
                .into_iter()
                .filter(|root| !verified_prefixes.contains(*root))
                .map(String::from)
                .collect()
        };
        let verified_roots: Vec<String> = stream::iter(unverified_roots)
            .map(|root| async move { self.verify_no_delta_log(&root).await.map(|()| root) })
            .buffer_unordered(MAX_CONCURRENT_REQUESTS)
            .try_collect()
            .await?;
        let mut verified_prefixes = self.verified_prefixes.lock();
        if verified_prefixes.len() > MAX_CACHED_PREFIXES {
            verified_prefixes.clear();
        }
        verified_prefixes.extend(verified_roots);
        Ok(())
    }

    async fn verify_no_delta_log(&self, root: &str) -> Result<()> {
        let options = ListOptions {
            prefix: &format!("{root}{DELTA_LOG_PREFIX}"),
            ..ListOptions::default()
        };
        match self.bucket.find_first_object(options).await {
            Ok(None) => Ok(()),
            Ok(Some(_)) => Err(self.build_rejection(ProtectedRoot::DeltaTable(root))),
            // The caller may have no permission to list above the job's prefix.
            Err(_) if root.len() < self.scope_prefix_length => Ok(()),
            Err(error) => {
                Err(error
                    .with_context("cannot check for Delta tables (`including_tables` skips this)"))
            }
        }
    }

    fn build_rejection(&self, root: ProtectedRoot) -> Error {
        let (prefix, description) = match root {
            ProtectedRoot::DeltaTable(prefix) => (prefix, "a Delta table"),
            ProtectedRoot::TunnelStore(prefix) => (prefix, "a Tunnel store"),
        };
        error!(
            Conflict,
            "{} is {description}, and deleting its objects would destroy it; use `tunnel vacuum` or DROP TABLE, or pass `including_tables`",
            self.bucket.get_url(prefix)
        )
    }
}

/// Returns up to [`MAX_SAMPLE_KEYS`] evenly spaced keys, starting with the first.
///
/// Fails if the batches have keys, but only invalid ones.
fn select_sample_keys(batches: &[KeyBatch]) -> Result<Vec<String>> {
    let key_count: usize = batches.iter().map(|batch| batch.objects.len()).sum();
    let first_failure = batches.iter().find_map(|batch| batch.failures.first());
    if key_count == 0
        && let Some((object, error)) = first_failure
    {
        bail!(
            NotFound,
            "none of the first keys can be deleted; for {}, {error}",
            quote_text(&object.key)
        );
    }
    let step = key_count.div_ceil(MAX_SAMPLE_KEYS).max(1);
    let objects = batches.iter().flat_map(|batch| &batch.objects);
    Ok(objects
        .step_by(step)
        .map(|object| object.key.clone())
        .collect())
}

/// Fails unless at least one key in a sample of `batches` exists. S3 reports a nonexistent key as
/// deleted, so a job with wrong keys would otherwise appear to succeed.
pub(super) async fn verify_sample_exists(
    bucket: &Bucket,
    batches: &[KeyBatch],
    include_versions: bool,
) -> Result<()> {
    let sample_keys = select_sample_keys(batches)?;
    let sample_count = sample_keys.len();
    let Some(example_key) = sample_keys.first().cloned() else {
        return Ok(());
    };
    let check_key_exists = |key: String| async move {
        let options = ListOptions {
            prefix: &key,
            include_versions,
            ..ListOptions::default()
        };
        let first_object = bucket.find_first_object(options).await;
        first_object.map(|object| object.is_some_and(|object| object.key == key))
    };
    let mut results = stream::iter(sample_keys)
        .map(check_key_exists)
        .buffer_unordered(MAX_CONCURRENT_REQUESTS);
    let mut last_error = None;
    while let Some(result) = results.next().await {
        match result {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            Err(error) if error.is_retryable() => return Err(error),
            Err(error) => last_error = Some(error),
        }
    }
    match last_error {
        Some(error) => {
            Err(error
                .with_context("cannot check that the keys exist (`even_if_absent` skips this)"))
        }
        None => bail!(
            NotFound,
            "none of {sample_count} sampled keys, such as {}, exists in {}; keys are relative to the bucket, \
             so check `key_prefix`, or pass `even_if_absent` if they were already deleted",
            quote_text(&example_key),
            bucket.get_url("")
        ),
    }
}

#[cfg(test)]
mod tests {
    use tunnel_store::s3::S3Object;
    use tunnel_types::ErrorKind;

    use super::ProtectedRoot::{DeltaTable, TunnelStore};
    use super::*;

    fn make_batch(keys: std::ops::Range<usize>) -> KeyBatch {
        let make_object = |number: usize| S3Object {
            key: number.to_string(),
            ..S3Object::default()
        };
        KeyBatch {
            objects: keys.map(make_object).collect(),
            ..KeyBatch::default()
        }
    }

    #[test]
    fn metadata_keys_are_protected_at_any_depth() {
        for (key, expected) in [
            ("_delta_log/0.json", Some(DeltaTable(""))),
            ("d/t/_delta_log/", Some(DeltaTable("d/t/"))),
            ("d/_tunnel/x/_delta_log/0.json", Some(TunnelStore("d/"))),
            ("d/_delta_log", None),
            ("d/my_delta_log/0.json", None),
            ("d/_tunnel_horizon/0.json", None),
        ] {
            assert_eq!(find_protected_root(key), expected, "{key}");
        }
    }

    #[test]
    fn ancestor_prefixes_include_the_bucket_root() {
        let prefixes: Vec<_> = list_ancestor_prefixes("d/t//A=é/7.parquet").collect();
        assert_eq!(prefixes, ["", "d/", "d/t/", "d/t//", "d/t//A=é/"]);
    }

    #[test]
    fn sample_spans_all_batches() {
        let sample = select_sample_keys(&[make_batch(0..1000), make_batch(1000..5000)]).unwrap();
        assert_eq!(sample.len(), MAX_SAMPLE_KEYS);
        assert_eq!(sample[0], "0");
        assert_eq!(sample[99], "4950");
        assert_eq!(select_sample_keys(&[make_batch(0..2)]).unwrap(), ["0", "1"]);
    }

    #[test]
    fn input_with_only_invalid_keys_is_rejected() {
        let mut batches = [KeyBatch::default()];
        assert_eq!(select_sample_keys(&batches), Ok(Vec::new()));
        let failure = (S3Object::default(), error!(Invalid, "outside"));
        batches[0].failures.push(failure);
        let error = select_sample_keys(&batches).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
    }
}
