//! The context that every long-running operation receives.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tunnel_runtime::progress::Progress;
use tunnel_types::{Error, ErrorKind, Result, error};

use crate::journal::Journal;

/// The progress listener, cancellation token and journal of an operation. The default has no
/// listener and no journal.
#[derive(Clone, Default)]
pub struct Job {
    /// Receives progress events and notices.
    pub progress: Progress,
    /// Cancelling it stops the operation, which then fails with `Interrupted`.
    pub cancellation: CancellationToken,
    /// Where the operation saves its state. With an unfinished job's journal, it resumes that job.
    pub journal: Option<Arc<Journal>>,
    /// Never restart: continue the saved state even if its table has changed, and fail if that is
    /// impossible.
    pub must_resume: bool,
}

impl Job {
    /// Returns whether a job that failed with `error` can be resumed, and so keeps its partial work.
    pub fn can_resume_after(error: &Error) -> bool {
        error.is_retryable()
            || matches!(
                error.kind(),
                ErrorKind::Interrupted
                    | ErrorKind::OutcomeUnknown
                    | ErrorKind::Storage
                    | ErrorKind::Unauthenticated
                    | ErrorKind::Tls
            )
    }

    /// Runs `work` until it completes or the job is cancelled.
    ///
    /// # Errors
    ///
    /// Returns `Interrupted` if the job is cancelled first, and otherwise the error of `work`.
    pub async fn run_until_cancelled<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.cancellation
            .run_until_cancelled(work)
            .await
            .unwrap_or_else(|| Err(error!(Interrupted, "interrupted")))
    }
}
