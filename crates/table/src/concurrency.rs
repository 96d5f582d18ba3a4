//! Bounded concurrency for small store requests.

use futures::{StreamExt, TryStreamExt, stream};
use tunnel_types::Result;

/// The maximum number of small requests that one operation has in flight.
pub const MAX_CONCURRENT_REQUESTS: usize = 32;

/// Runs up to [`MAX_CONCURRENT_REQUESTS`] of `requests` at a time, and returns their results in order.
///
/// # Errors
///
/// Returns the first error in request order, and cancels the remaining requests.
pub async fn run_concurrently<T, F: Future<Output = Result<T>>>(
    requests: Vec<F>,
) -> Result<Vec<T>> {
    stream::iter(requests)
        .buffered(MAX_CONCURRENT_REQUESTS)
        .try_collect()
        .await
}

/// Like [`run_concurrently`], but returns only the results that are `Some`.
///
/// # Errors
///
/// Those of [`run_concurrently`].
pub async fn collect_concurrently<T>(
    requests: Vec<impl Future<Output = Result<Option<T>>>>,
) -> Result<Vec<T>> {
    let results = run_concurrently(requests).await?;
    Ok(results.into_iter().flatten().collect())
}
