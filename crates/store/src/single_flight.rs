//! Lets concurrent callers share one store operation, and its failure.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use tokio::sync::Mutex;
use tunnel_types::Result;

use crate::retry::LockHolder;

/// Runs one operation at a time. All callers that arrive during a run share the next one.
///
/// A caller only gets the success of a run that started after the call, so a read observes every
/// earlier write. It also gets the transient failure of the run that it waited for, so in an outage
/// all callers fail together. If the running caller is cancelled, the next one takes over.
pub struct SingleFlight<T> {
    started_count: AtomicU64,
    /// The number of the last run that finished.
    finished_number: AtomicU64,
    last_result: Mutex<Option<Result<T>>>,
    holder: LockHolder,
}

impl<T> Default for SingleFlight<T> {
    fn default() -> Self {
        Self {
            started_count: AtomicU64::new(0),
            finished_number: AtomicU64::new(0),
            last_result: Mutex::new(None),
            holder: LockHolder::default(),
        }
    }
}

impl<T: Clone> SingleFlight<T> {
    /// Awaits `operation`, or drops it and returns the result of another caller's.
    ///
    /// # Errors
    ///
    /// Returns the error of the operation that ran, or of [`LockHolder::acquire_lock`].
    pub async fn run(&self, operation: impl Future<Output = Result<T>>) -> Result<T> {
        let finished_before_call = self.finished_number.load(SeqCst);
        let started_before_call = self.started_count.load(SeqCst);
        let mut last_result = self.holder.acquire_lock(self.last_result.lock()).await?;
        let finished_number = self.finished_number.load(SeqCst);
        match &*last_result {
            Some(result) if finished_number > started_before_call => return result.clone(),
            Some(Err(error)) if finished_number > finished_before_call && error.is_retryable() => {
                return Err(error.clone());
            }
            _ => {}
        }
        let number = self.started_count.fetch_add(1, SeqCst) + 1;
        let result = operation.await;
        *last_result = Some(result.clone());
        self.finished_number.store(number, SeqCst);
        result
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::join_all;
    use tokio::task::yield_now;
    use tunnel_types::{Error, ErrorKind};

    use super::*;

    /// Returns the results of four concurrent callers. The result of a run is its number.
    async fn run_callers(error_kind: Option<ErrorKind>) -> Vec<String> {
        let flight = SingleFlight::default();
        let run_count = AtomicU64::new(0);
        let run_operation = || async {
            let number = run_count.fetch_add(1, SeqCst).to_string();
            yield_now().await;
            match error_kind {
                Some(kind) => Err(Error::new(kind, number)),
                None => Ok(number),
            }
        };
        let results = join_all((0..4).map(|_| flight.run(run_operation()))).await;
        results
            .into_iter()
            .map(|result| result.unwrap_or_else(|error| error.to_string()))
            .collect()
    }

    #[tokio::test]
    async fn only_a_transient_failure_is_shared_with_later_callers() {
        assert_eq!(run_callers(None).await, ["0", "1", "1", "1"]);
        assert_eq!(
            run_callers(Some(ErrorKind::Damaged)).await,
            ["0", "1", "1", "1"]
        );
        assert_eq!(run_callers(Some(ErrorKind::Unavailable)).await, ["0"; 4]);
    }

    #[tokio::test]
    async fn failed_or_cancelled_run_does_not_affect_the_next_call() {
        let flight = SingleFlight::default();
        let error = Error::new(ErrorKind::Unavailable, "outage");
        assert!(flight.run(async { Err(error) }).await.is_err());
        assert!(flight.run(std::future::pending()).now_or_never().is_none());
        assert_eq!(flight.run(async { Ok(1) }).await, Ok(1));
    }
}
