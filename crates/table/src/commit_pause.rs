//! A request that commits to a table pause, so that a slower change can catch up with them.
//!
//! Safety never depends on a pause, and it expires without help: a replica honours one request for
//! its duration by its own monotonic clock, and a commit waits for at most one request. Under
//! consecutive requests, commits proceed in bursts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout_at};
use tunnel_store::Store;
use tunnel_types::Result;

use crate::environment::Environment;
use crate::records::read_record;

/// The key of the request, relative to the table's prefix.
const REQUEST_KEY: &str = "_tunnel_hold";
/// The duration of a request that states none, and the minimum.
const PAUSE_DURATION: Duration = Duration::from_millis(400);
const MAX_PAUSE_DURATION: Duration = Duration::from_secs(60);
/// How long a replica uses the last request that it read.
const CACHE_TTL: Duration = Duration::from_millis(20);
/// [`CommitPause::sample_request`] reads the request in one of this many calls.
const SAMPLE_INTERVAL_CALLS: u32 = 8;
/// An older request was left by a process that crashed, and is ignored. Allows for clock skew, and is
/// extended for a request of more than [`PAUSE_DURATION`].
const MAX_REQUEST_AGE_MILLIS: i64 = 10_000;

#[derive(Serialize, Deserialize)]
struct PauseRequest {
    id: String,
    #[serde(rename = "written_at")]
    written_at_millis: i64,
    #[serde(default)]
    duration_millis: u64,
}

impl PauseRequest {
    fn get_duration(&self) -> Duration {
        Duration::from_millis(self.duration_millis).clamp(PAUSE_DURATION, MAX_PAUSE_DURATION)
    }
}

struct ObservedRequest {
    id: String,
    /// When this replica stops honouring the request.
    deadline: Instant,
}

#[derive(Default)]
struct RequestCache {
    read_at: Option<Instant>,
    request: Option<ObservedRequest>,
}

/// Writes and observes the pause requests of one table.
pub struct CommitPause {
    store: Arc<dyn Store>,
    key: String,
    environment: Arc<dyn Environment>,
    cache: Mutex<RequestCache>,
    /// Whether `cache` has a request, which may have expired.
    has_observed_request: AtomicBool,
    /// The calls of [`Self::sample_request`] since the last read.
    skipped_read_count: AtomicU32,
}

impl CommitPause {
    pub(crate) fn new(
        store: Arc<dyn Store>,
        table_prefix: &str,
        environment: Arc<dyn Environment>,
    ) -> Self {
        Self {
            store,
            key: format!("{table_prefix}/{REQUEST_KEY}"),
            environment,
            cache: Mutex::default(),
            has_observed_request: AtomicBool::new(false),
            skipped_read_count: AtomicU32::new(0),
        }
    }

    /// Writes one request after another, until the future is dropped.
    ///
    /// # Errors
    ///
    /// Returns only if the store fails, with its error.
    pub async fn request_repeatedly(&self) -> Result<()> {
        loop {
            self.request_for(PAUSE_DURATION).await?;
            sleep(PAUSE_DURATION).await;
        }
    }

    /// Requests a pause of `duration`, within limits, and returns the earliest time that it ends.
    pub(crate) async fn request_for(&self, duration: Duration) -> Result<Instant> {
        let request = PauseRequest {
            id: self.environment.generate_nonce(),
            written_at_millis: self.environment.now_millis(),
            duration_millis: duration.as_millis() as u64,
        };
        let deadline = Instant::now() + request.get_duration();
        let body = serde_json::json!(request).to_string();
        self.store.put(&self.key, body.into()).await?;
        Ok(deadline)
    }

    /// Deletes the request. A failure is ignored, since the request expires anyway.
    pub async fn delete_request(&self) {
        let _ = self.store.delete(vec![self.key.clone()]).await;
    }

    /// Reads the request, so that the next group commit honours it.
    pub async fn refresh_request(&self) {
        self.get_deadline().await;
    }

    /// Like [`Self::refresh_request`], but only in one of several calls.
    pub(crate) async fn sample_request(&self) {
        if self.skipped_read_count.fetch_add(1, Relaxed) + 1 >= SAMPLE_INTERVAL_CALLS {
            self.refresh_request().await;
        }
    }

    /// Returns whether the last read found a request. Does no I/O.
    pub(crate) fn has_observed_request(&self) -> bool {
        self.has_observed_request.load(Relaxed)
    }

    /// Returns when the active pause expires, or `None` if there is none.
    pub(crate) async fn get_deadline(&self) -> Option<Instant> {
        let mut cache = self.cache.lock().await;
        if cache.read_at.is_none_or(|time| time.elapsed() >= CACHE_TTL) {
            let request = self.read_request().await;
            let previous = cache.request.take();
            cache.request = request.map(|request| match previous {
                Some(previous) if previous.id == request.id => previous,
                _ => ObservedRequest {
                    deadline: Instant::now() + request.get_duration(),
                    id: request.id,
                },
            });
            cache.read_at = Some(Instant::now());
            self.has_observed_request
                .store(cache.request.is_some(), Relaxed);
            self.skipped_read_count.store(0, Relaxed);
        }
        let deadline = cache.request.as_ref()?.deadline;
        (Instant::now() < deadline).then_some(deadline)
    }

    /// Waits until the request that expires at `deadline` has expired, or is replaced or deleted.
    pub(crate) async fn wait_for_end(&self, deadline: Instant) {
        let poll_request = async {
            while self.get_deadline().await == Some(deadline) {
                sleep(CACHE_TTL).await;
            }
        };
        let _ = timeout_at(deadline, poll_request).await;
    }

    /// Treats an unreadable or stale request as absent.
    async fn read_request(&self) -> Option<PauseRequest> {
        let request: PauseRequest = read_record(&*self.store, &self.key).await.ok()??;
        let extension_millis = (request.get_duration() - PAUSE_DURATION).as_millis() as i64;
        let stale_at_millis = request.written_at_millis + extension_millis + MAX_REQUEST_AGE_MILLIS;
        (self.environment.now_millis() < stale_at_millis).then_some(request)
    }
}

#[cfg(test)]
mod tests {
    use tunnel_store::DiskStore;

    use super::*;
    use crate::test_fixtures::{NOW_MILLIS, TestEnvironment};

    #[tokio::test]
    async fn stale_request_is_ignored() {
        let directory = tempfile::tempdir().unwrap();
        let store = Arc::new(DiskStore::new(directory.path()).unwrap());
        let pause = CommitPause::new(store.clone(), "table", Arc::new(TestEnvironment::default()));
        for (age_millis, is_honoured) in [(9_999, true), (10_000, false)] {
            let body = format!(r#"{{"id":"a","written_at":{}}}"#, NOW_MILLIS - age_millis);
            store.put("table/_tunnel_hold", body.into()).await.unwrap();
            assert_eq!(pause.read_request().await.is_some(), is_honoured);
        }
    }
}
