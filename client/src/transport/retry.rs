//! The retry timeout of one call, which the client and the server spend together.
//!
//! A deadline cannot distinguish an outage from a large commit, so a call has none. It tells the server for
//! how long to retry store requests that fail, and that time counts against the client's own retries.

use std::error::Error as _;
use std::time::Duration;

use tokio::time::Instant;
use tunnel_runtime::Backoff;
use tunnel_types::{Error, ErrorKind, Result};

/// A healthy store also fails single requests, so a server always retries for this long.
pub(crate) const MIN_STORE_RETRY_TIMEOUT: Duration = Duration::from_secs(1);
/// A server does not retry a store request for longer than this.
const MAX_STORE_RETRY_TIMEOUT: Duration = Duration::from_secs(30);

/// The retry state of one call.
pub(crate) struct CallRetry {
    retry_timeout: Duration,
    /// Supplies only the delays between attempts.
    backoff: Backoff,
    attempt_start: Instant,
    /// When the failures began. `None` if there was none since the last progress.
    outage_start: Option<Instant>,
}

impl CallRetry {
    pub(super) fn new(retry_timeout: Duration) -> Self {
        Self {
            retry_timeout,
            backoff: Backoff::new(Duration::MAX),
            attempt_start: Instant::now(),
            outage_start: None,
        }
    }

    /// Returns for how long the server may retry failed store requests in the next attempt.
    pub(super) fn get_store_retry_timeout(&self) -> Duration {
        self.get_remaining_time()
            .clamp(MIN_STORE_RETRY_TIMEOUT, MAX_STORE_RETRY_TIMEOUT)
    }

    /// Restarts the timeout and the delay. Call it when the call has made progress.
    pub(crate) fn reset(&mut self) {
        self.backoff.reset();
        self.outage_start = None;
    }

    /// Sleeps until the next attempt is due.
    ///
    /// # Errors
    ///
    /// Returns `error` if it is not retryable or the retry timeout has elapsed.
    pub(crate) async fn wait(&mut self, error: Error) -> Result<()> {
        // The server's share is only an estimate, so it never prevents the first retry.
        if self.get_remaining_time().is_zero() {
            return Err(error);
        }
        if self.outage_start.is_none() {
            self.outage_start = Some(Instant::now() - self.estimate_store_retry_time(&error));
        }
        self.backoff.wait(error).await?;
        self.attempt_start = Instant::now();
        Ok(())
    }

    fn get_remaining_time(&self) -> Duration {
        let elapsed = self.outage_start.map(|start| start.elapsed());
        self.retry_timeout
            .saturating_sub(elapsed.unwrap_or_default())
    }

    /// Returns an upper bound of the time that the server retried before it replied with `error`.
    fn estimate_store_retry_time(&self, error: &Error) -> Duration {
        // A connection failure has a source, whereas a server sends only a kind and a message.
        if error.kind() != ErrorKind::Unavailable || error.source().is_some() {
            return Duration::ZERO;
        }
        self.attempt_start
            .elapsed()
            .min(self.get_store_retry_timeout())
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;
    use tunnel_types::error;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn store_outage_ends_a_call_at_about_the_retry_timeout() {
        for seconds in [0, 5, 60] {
            let retry_timeout = Duration::from_secs(seconds);
            let start = Instant::now();
            let mut retry = CallRetry::new(retry_timeout);
            loop {
                sleep(retry.get_store_retry_timeout()).await;
                if retry.wait(error!(Unavailable, "outage")).await.is_err() {
                    break;
                }
            }
            let expected = retry_timeout..=retry_timeout + Duration::from_secs(2);
            assert!(expected.contains(&start.elapsed()), "{seconds}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn duration_of_a_healthy_call_does_not_count_after_a_connection_failure() {
        let mut retry = CallRetry::new(Duration::from_secs(5));
        sleep(Duration::from_secs(600)).await;
        let error = error!(Unavailable, "reset").with_source(std::fmt::Error);
        for _ in 0..5 {
            retry.wait(error.clone()).await.unwrap();
        }
    }
}
