//! Deletes batches of objects as fast as the store allows, and checks the result for every key.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use futures::{StreamExt, stream};
use tunnel_runtime::RateLimiter;
use tunnel_types::{Error, ErrorKind, Result};

use super::bucket::Bucket;
use super::concurrency_limit::ConcurrencyLimit;
use super::delete_requests::{DeleteFailure, delete_batch, delete_object, is_xml_safe};
use super::error::is_throttling_error;
use super::object::S3Object;
use crate::retry::RequestBackoff;

/// The maximum number of keys in one `DeleteObjects` request.
pub const MAX_DELETE_BATCH_KEYS: usize = 1000;
/// For each batch, the concurrency of the keys that need a `DeleteObject` request of their own.
const MAX_CONCURRENT_SINGLE_DELETES: usize = 16;

/// Deletes objects in batches. Concurrent calls share a rate limit and an adaptive concurrency limit.
pub struct BatchDeleter {
    bucket: Bucket,
    rate_limiter: Option<RateLimiter>,
    concurrency_limit: ConcurrencyLimit,
    /// The number of attempts, by all callers, that were not throttled.
    success_count: AtomicU64,
    /// Set once the store has reported that it does not implement `DeleteObjects`.
    is_batching_unsupported: AtomicBool,
}

impl BatchDeleter {
    /// Creates a deleter, with an optional rate limit.
    pub fn new(bucket: Bucket, max_keys_per_second: Option<u64>) -> Self {
        Self {
            bucket,
            rate_limiter: max_keys_per_second.map(RateLimiter::new),
            concurrency_limit: ConcurrencyLimit::new(),
            success_count: AtomicU64::new(0),
            is_batching_unsupported: AtomicBool::new(false),
        }
    }

    /// Deletes up to [`MAX_DELETE_BATCH_KEYS`] objects. Returns those that the store rejected
    /// permanently or until the retry timeout, each with its error.
    ///
    /// # Errors
    ///
    /// Returns `Unavailable` or `Storage` if the request as a whole fails.
    pub async fn delete_objects(
        &self,
        mut objects: Vec<S3Object>,
    ) -> Result<Vec<(S3Object, Error)>> {
        let mut backoff = RequestBackoff::new();
        let mut rejections = Vec::new();
        let mut last_success_count = self.success_count.load(Relaxed);
        while !objects.is_empty() {
            let attempted_count = objects.len();
            let permit = self.concurrency_limit.acquire_permit().await?;
            if let Some(rate_limiter) = &self.rate_limiter {
                rate_limiter.acquire(attempted_count as u64).await;
            }
            let epoch = self.concurrency_limit.get_epoch().await;

            let mut transient_failures = Vec::new();
            let request_error = match self.attempt_delete(&objects).await {
                Ok(failures) => {
                    for DeleteFailure { index, error } in failures {
                        let object = std::mem::take(&mut objects[index]);
                        if error.is_retryable() {
                            transient_failures.push((object, error));
                        } else {
                            rejections.push((object, error));
                        }
                    }
                    objects = transient_failures
                        .iter()
                        .map(|(object, _)| object.clone())
                        .collect();
                    None
                }
                Err(error) => Some(error),
            };

            let has_request_failed = request_error.is_some();
            let mut has_progressed = objects.len() < attempted_count;
            if has_request_failed || is_majority_throttled(&transient_failures, attempted_count) {
                self.concurrency_limit.record_throttling(epoch).await;
                // While other batches succeed, throttling does not count towards the retry timeout.
                let success_count = self.success_count.load(Relaxed);
                if !has_progressed {
                    has_progressed = success_count > last_success_count;
                    last_success_count = success_count;
                }
            } else {
                self.success_count.fetch_add(1, Relaxed);
                self.concurrency_limit.record_success().await;
            }
            if has_progressed {
                backoff.reset();
            }

            // Hold the permit during the backoff, so that a lower limit lowers the request rate.
            let first_key_error = transient_failures.first().map(|(_, error)| error.clone());
            let backoff_result = match request_error.or(first_key_error) {
                Some(error) => backoff.wait(error).await,
                None => Ok(()),
            };
            self.concurrency_limit.release_permit(permit).await;
            if let Err(error) = backoff_result {
                if has_request_failed {
                    return Err(error.with_context(self.bucket.get_url("")));
                }
                rejections.extend(transient_failures);
                break;
            }
        }
        Ok(rejections)
    }

    /// Makes one attempt to delete each object, and returns the per-key failures.
    async fn attempt_delete(&self, objects: &[S3Object]) -> Result<Vec<DeleteFailure>> {
        let can_batch = !self.is_batching_unsupported.load(Relaxed);
        let (batch_indexes, mut single_indexes): (Vec<_>, Vec<_>) =
            (0..objects.len()).partition(|&index| can_batch && is_xml_safe(&objects[index].key));
        let mut failures = Vec::new();
        if !batch_indexes.is_empty() {
            let batch: Vec<_> = batch_indexes.iter().map(|&index| &objects[index]).collect();
            match delete_batch(&self.bucket, &batch).await {
                Ok(batch_failures) => {
                    failures.extend(batch_failures.into_iter().map(|failure| DeleteFailure {
                        index: batch_indexes[failure.index],
                        error: failure.error,
                    }));
                }
                // One key may have made the whole request invalid.
                Err(error) if error.kind() == ErrorKind::Invalid => {
                    single_indexes.extend(batch_indexes);
                }
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    self.is_batching_unsupported.store(true, Relaxed);
                    single_indexes.extend(batch_indexes);
                }
                Err(error) => return Err(error),
            }
        }
        let single_failures: Vec<_> = stream::iter(single_indexes)
            .map(|index| async move {
                let error = delete_object(&self.bucket, &objects[index]).await.err()?;
                Some(DeleteFailure { index, error })
            })
            .buffer_unordered(MAX_CONCURRENT_SINGLE_DELETES)
            .collect()
            .await;
        failures.extend(single_failures.into_iter().flatten());
        Ok(failures)
    }
}

/// Returns whether more than half of a batch was throttled. A store at its rate limit throttles a
/// few keys of each batch, and lowering the concurrency for those would leave it idle.
fn is_majority_throttled(failures: &[(S3Object, Error)], attempted_count: usize) -> bool {
    let throttled_count = failures
        .iter()
        .filter(|(_, error)| is_throttling_error(error))
        .count();
    2 * throttled_count > attempted_count
}
