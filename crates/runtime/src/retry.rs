//! The retry policy: exponential backoff with jitter, bounded by a timeout.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tunnel_types::{Error, Result};

const INITIAL_BACKOFF: Duration = Duration::from_millis(25);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

/// The retry state of one operation.
pub struct Backoff {
    retry_timeout: Duration,
    delay: Duration,
    first_failure_time: Option<Instant>,
}

impl Backoff {
    /// Creates a policy that retries until `retry_timeout` has elapsed since the first failure.
    pub fn new(retry_timeout: Duration) -> Self {
        Self {
            retry_timeout,
            delay: INITIAL_BACKOFF,
            first_failure_time: None,
        }
    }

    /// Restarts the timeout and the delay. Call it when the operation has made progress.
    pub fn reset(&mut self) {
        *self = Self::new(self.retry_timeout);
    }

    /// Sleeps until the next attempt is due.
    ///
    /// # Errors
    ///
    /// Returns `error` if it is not retryable or the retry timeout has elapsed.
    pub async fn wait(&mut self, error: Error) -> Result<()> {
        if !error.is_retryable() {
            return Err(error);
        }
        let first_failure_time = self.first_failure_time.get_or_insert_with(Instant::now);
        if first_failure_time.elapsed() >= self.retry_timeout {
            return Err(error);
        }
        let jitter = 0.5 + fastrand::f64() / 2.0;
        sleep(self.delay.mul_f64(jitter)).await;
        self.delay = (self.delay * 2).min(MAX_BACKOFF);
        Ok(())
    }

    /// Calls `attempt` until it succeeds.
    ///
    /// # Errors
    ///
    /// Returns the first error that is not retryable, or the last one when the timeout elapses.
    pub async fn retry<T, F: Future<Output = Result<T>>>(
        mut self,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T> {
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => self.wait(error).await?,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tunnel_types::ErrorKind;

    use super::*;

    const RETRY_TIMEOUT: Duration = Duration::from_secs(30);

    /// Returns the virtual time spent retrying an operation that always fails with `kind`.
    async fn measure_retry_duration(kind: ErrorKind) -> Duration {
        let start_time = Instant::now();
        let result = Backoff::new(RETRY_TIMEOUT)
            .retry(async || Err::<(), _>(Error::new(kind, "failure")))
            .await;
        assert_eq!(result.unwrap_err().kind(), kind);
        start_time.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn transient_error_is_retried_until_timeout() {
        let duration = measure_retry_duration(ErrorKind::Unavailable).await;
        assert!((RETRY_TIMEOUT..=RETRY_TIMEOUT + MAX_BACKOFF).contains(&duration));
    }

    #[tokio::test(start_paused = true)]
    async fn permanent_error_is_not_retried() {
        let duration = measure_retry_duration(ErrorKind::Invalid).await;
        assert_eq!(duration, Duration::ZERO);
    }
}
