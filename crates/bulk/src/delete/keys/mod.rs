//! Key sources. Each runs in its own task and reads a bounded number of batches ahead.

mod database;
mod decode;
mod download;
mod file;
mod formats;
mod inventory;
mod listing;
mod record_sink;

use futures::stream::{BoxStream, StreamExt};
use tokio::sync::mpsc;
use tunnel_runtime::spawn_stream;
use tunnel_store::s3::{Bucket, MAX_DELETE_BATCH_KEYS};
use tunnel_types::Result;

use super::batch::{KeyBatch, KeyBatcher};
use super::options::{DeleteOptions, KeySource};
use super::scope::DeleteScope;
use super::summary::SourcePosition;

const READ_AHEAD_BATCHES: usize = 32;

/// Under a rate limit, a batch holds a quarter of a second's keys, which keeps the rate even.
fn choose_batch_size(max_keys_per_second: Option<u64>) -> usize {
    max_keys_per_second.map_or(MAX_DELETE_BATCH_KEYS, |rate| {
        (rate as usize / 4).clamp(1, MAX_DELETE_BATCH_KEYS)
    })
}

/// Returns the batches of keys after `start`.
pub(super) fn stream_key_batches(
    bucket: &Bucket,
    scope: &DeleteScope,
    options: &DeleteOptions,
    start: SourcePosition,
) -> BoxStream<'static, Result<KeyBatch>> {
    let (sender, receiver) = mpsc::channel(READ_AHEAD_BATCHES);
    let batch_size = choose_batch_size(options.max_keys_per_second);
    let batcher = KeyBatcher::new(
        scope.clone(),
        options.key_prefix.clone(),
        batch_size,
        sender,
    );
    let bucket = bucket.clone();
    let key_source = options.key_source.clone();
    let include_versions = options.all_versions;
    let producer = async move {
        match key_source {
            KeySource::Listing => listing::read_keys(batcher, bucket, include_versions).await,
            KeySource::Database(query) => database::read_keys(batcher, query, start).await,
            KeySource::File(key_file) => {
                file::read_keys(batcher, bucket, key_file, include_versions, start).await
            }
        }
    };
    spawn_stream(receiver, producer).boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batch_size_follows_the_rate_limit() {
        let rates = [None, Some(1), Some(100), Some(1_000_000)];
        assert_eq!(rates.map(choose_batch_size), [1000, 1, 25, 1000]);
    }
}
