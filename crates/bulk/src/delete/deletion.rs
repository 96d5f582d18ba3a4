//! Runs a deletion: applies the safeguards, counts finished batches, and saves the journal.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tunnel_runtime::progress::{ProgressEvent, ProgressUnit};
use tunnel_store::s3::{Bucket, MAX_DELETE_BATCH_KEYS, S3Config};
use tunnel_types::{Result, bail};

use super::batch::KeyBatch;
use super::failed_keys::FailedKeysFile;
use super::guard::{TableGuard, verify_sample_exists};
use super::keys::stream_key_batches;
use super::options::DeleteOptions;
use super::scope::DeleteScope;
use super::summary::{DeleteError, DeleteSummary};
use super::worker::BatchWorker;

/// Batches that are being deleted, or are waiting for an earlier batch to be counted.
const MAX_BATCHES_IN_FLIGHT: usize = 96;
const MAX_CONCURRENT_VALIDATIONS: usize = 4;
/// The number of keys that are validated before the first is deleted.
const LOOKAHEAD_KEY_COUNT: usize = 5 * MAX_DELETE_BATCH_KEYS;
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SAMPLE_KEYS: usize = 10;
/// A prefix that has objects in this many listings is presumed to be in use.
const MAX_LISTING_COUNT: usize = 10;

/// Deletes objects under `url`, which is `s3://BUCKET/PREFIX/`. A dry run only counts them.
///
/// Keys that cannot be deleted are not an error: they are counted in the summary.
///
/// # Errors
///
/// `Invalid` for invalid options, `Conflict` if a key belongs to a table or a store or if the input
/// changed since the previous run or if objects keep appearing under the prefix, `NotFound` if no
/// sampled key exists, `BadData` for a malformed key file, `Storage` if the store rejects every key,
/// `Interrupted` on cancellation, and any error of the store or the database.
pub async fn delete_objects(
    url: &str,
    options: &DeleteOptions,
) -> Result<DeleteSummary, DeleteError> {
    let mut deletion = Deletion::new(url, options)
        .await
        .map_err(|error| DeleteError {
            error,
            summary: Box::default(),
        })?;
    let mut result = options
        .job
        .run_until_cancelled(Box::pin(deletion.run()))
        .await;
    let has_progress = deletion.summary.processed_count() > 0 && deletion.can_save_progress();
    if result.is_ok() || has_progress {
        result = result.and(deletion.save_state());
    }
    match result {
        Ok(()) => Ok(deletion.summary),
        Err(error) => Err(DeleteError {
            error,
            summary: deletion.summary.into(),
        }),
    }
}

struct Deletion<'a> {
    bucket: Bucket,
    worker: Arc<BatchWorker>,
    scope: DeleteScope,
    options: &'a DeleteOptions,
    summary: DeleteSummary,
    failed_file: FailedKeysFile,
    /// Whether the summary counts keys after its position. It must not be saved in that state,
    /// because a resumed job would count those keys again.
    is_ahead_of_position: bool,
}

impl<'a> Deletion<'a> {
    async fn new(url: &str, options: &'a DeleteOptions) -> Result<Self> {
        let scope = DeleteScope::parse(url, options.allow_whole_bucket)?;
        options.validate()?;
        let journal = options.job.journal.as_ref();
        let mut summary: DeleteSummary = journal
            .and_then(|journal| journal.load_state())
            .unwrap_or_default();
        if options.key_source.is_listing() {
            // Objects that failed in an earlier run are listed and attempted again.
            summary.failed_count = 0;
            summary.failed_file_bytes = 0;
        }
        let failed_file = FailedKeysFile::new(
            options.get_failed_file_path(),
            summary.failed_file_bytes,
            options.render_message.clone(),
        );
        let bucket = Bucket::connect(&scope.bucket_name, &S3Config::default()).await;
        Ok(Self {
            worker: BatchWorker::new(&bucket, options),
            bucket,
            scope,
            options,
            summary,
            failed_file,
            is_ahead_of_position: false,
        })
    }

    async fn run(&mut self) -> Result<()> {
        let options = self.options;
        let progress = &options.job.progress;
        let journal = options.job.journal.as_ref();
        let is_resumed = journal.is_some_and(|journal| journal.has_state());
        self.summary.is_versioned = self.bucket.is_versioned().await == Some(true);
        if self.summary.is_versioned && !options.all_versions {
            progress.send_notice(
                "the bucket has versioning, so this only adds delete markers and frees no storage; `all_versions` deletes permanently",
            );
        }

        let guard = TableGuard::new(self.bucket.clone(), &self.scope.prefix);
        let mut batches = self.stream_validated_batches(&guard);
        let first_batches = read_lookahead(&mut batches).await?;
        if !is_resumed && !options.allow_absent && !options.key_source.is_listing() {
            verify_sample_exists(&self.bucket, &first_batches, options.all_versions).await?;
        }
        self.save_state()?;
        progress.send(ProgressEvent::Started(
            ProgressUnit::Objects,
            options.expected_key_count,
        ));
        progress.send(ProgressEvent::Advanced(self.summary.processed_count()));

        let all_batches = stream::iter(first_batches).map(Ok).chain(batches);
        let deleted_count = self.delete_batches(all_batches.boxed()).await?;
        if options.confirmed && options.key_source.is_listing() && deleted_count > 0 {
            self.delete_remaining_objects(&guard).await?;
        }
        if self.summary.key_count == 0 && self.scope.prefix.contains(['*', '?']) {
            progress.send_notice("the prefix is not a pattern: * and ? are matched literally");
        }
        Ok(())
    }

    /// Lists the prefix again until a listing has nothing to delete. One listing misses objects that
    /// are written behind it, and MinIO omits `a/b` while `a` exists.
    async fn delete_remaining_objects(&mut self, guard: &TableGuard) -> Result<()> {
        for _ in 1..MAX_LISTING_COUNT {
            // The objects that failed are listed and attempted again.
            self.summary.failed_count = 0;
            self.failed_file.clear()?;
            let batches = self.stream_validated_batches(guard);
            if self.delete_batches(batches).await? == 0 {
                return Ok(());
            }
        }
        bail!(
            Conflict,
            "{} still had objects in listing {MAX_LISTING_COUNT}; stop any program that writes there, and run again",
            self.scope.to_url()
        )
    }

    fn stream_validated_batches<'g>(
        &self,
        guard: &'g TableGuard,
    ) -> BoxStream<'g, Result<KeyBatch>> {
        let allow_tables = self.options.allow_tables;
        let start = self.summary.position.clone();
        stream_key_batches(&self.bucket, &self.scope, self.options, start)
            .map_ok(move |batch| async move {
                if !allow_tables {
                    guard.validate_batch(&batch).await?;
                }
                Ok(batch)
            })
            .try_buffered(MAX_CONCURRENT_VALIDATIONS)
            .boxed()
    }

    /// Returns the number of keys that were deleted.
    async fn delete_batches(&mut self, batches: BoxStream<'_, Result<KeyBatch>>) -> Result<u64> {
        let initial_key_count = self.summary.key_count;
        let worker = self.worker.clone();
        let mut finished_batches = batches
            .map_ok(|batch| worker.clone().spawn_deletion(batch))
            .try_buffered(MAX_BATCHES_IN_FLIGHT)
            .boxed();
        let mut saved_at = Instant::now();
        while let Some(batch) = finished_batches.try_next().await? {
            self.record_batch(batch)?;
            if saved_at.elapsed() > SAVE_INTERVAL && self.can_save_progress() {
                self.save_state()?;
                saved_at = Instant::now();
            }
        }
        Ok(self.summary.key_count - initial_key_count)
    }

    /// A run in which every key was denied saves no position, so the next attempts those keys again.
    fn can_save_progress(&self) -> bool {
        !self.is_ahead_of_position && !self.worker.has_only_denials()
    }

    fn record_batch(&mut self, batch: KeyBatch) -> Result<()> {
        self.failed_file.append_failures(&batch.failures)?;
        let summary = &mut self.summary;
        summary.key_count += batch.objects.len() as u64;
        summary.failed_count += batch.failures.len() as u64;
        if batch.has_sizes {
            let batch_bytes: u64 = batch.objects.iter().map(|object| object.size_bytes).sum();
            *summary.size_bytes.get_or_insert(0) += batch_bytes;
        }
        let missing_sample_count = MAX_SAMPLE_KEYS - summary.sample_keys.len();
        for object in batch.objects.iter().take(missing_sample_count) {
            summary.sample_keys.push(object.key.clone());
        }

        let progress = &self.options.job.progress;
        progress.send(ProgressEvent::Advanced(batch.key_count() as u64));
        if let Some(fraction) = batch.progress_fraction
            && fraction > 0.0
            && self.options.expected_key_count.is_none()
        {
            let estimated_total = summary.processed_count() as f64 / fraction.min(1.0);
            progress.send(ProgressEvent::Estimated(estimated_total as u64));
        }

        self.is_ahead_of_position =
            batch.position.is_none() && !self.options.key_source.is_listing();
        if let Some(position) = batch.position {
            summary.position = position;
        }
        Ok(())
    }

    /// Syncs the failed file first, so the journal never refers to records that are not durable.
    fn save_state(&mut self) -> Result<()> {
        self.summary.failed_file_bytes = self.failed_file.sync()?;
        self.summary.failed_file = self.failed_file.get_path_if_written();
        match &self.options.job.journal {
            Some(journal) => journal.save_state(&self.summary),
            None => Ok(()),
        }
    }
}

async fn read_lookahead(batches: &mut BoxStream<'_, Result<KeyBatch>>) -> Result<Vec<KeyBatch>> {
    let mut first_batches = Vec::new();
    let mut key_count = 0;
    while key_count < LOOKAHEAD_KEY_COUNT
        && let Some(batch) = batches.try_next().await?
    {
        key_count += batch.key_count();
        first_batches.push(batch);
    }
    Ok(first_batches)
}
