//! The lifecycle of one run of a job: opening its journal, logging its notices, recording its outcome.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use tokio_util::sync::CancellationToken;
use tunnel_runtime::progress::{Progress, ProgressEvent};
use tunnel_runtime::to_unix_millis;
use tunnel_types::{Error, ErrorKind, Result, TimestampKind, Type, Value, bail, text};

use crate::history::History;
use crate::identity::JobIdentity;
use crate::job::Job;
use crate::journal::Journal;
use crate::record::{JobRecord, JobState};

/// Rewrites the parameter names in a message in the syntax of the interface that runs the job.
pub type MessageRenderer = Arc<dyn Fn(&str) -> String + Send + Sync>;

/// Selects the job that a run belongs to.
#[derive(Clone, Debug)]
pub enum JobStart {
    /// Resumes the unfinished job with this identity, or starts a new job if there is none.
    Identity(JobIdentity),
    /// Abandons any unfinished job with this identity, and starts a new job.
    Restart(JobIdentity),
    /// Resumes this job, or fails.
    Resume(JobRecord),
}

/// The options of [`JobRun::start`].
#[derive(Clone, Default)]
pub struct RunOptions {
    /// The history directory. Defaults to one in the user's data directory.
    pub history_directory: Option<PathBuf>,
    /// Whether the operation can resume. If not, it is still recorded, and always as a new job.
    pub resumable: bool,
    /// Fail if the history cannot be written, instead of running without a journal.
    pub requires_journal: bool,
    /// Receives the operation's events. Notices arrive unrendered.
    pub progress: Progress,
    /// Applied to each notice and error message before it is stored in the history.
    pub render_message: Option<MessageRenderer>,
}

/// One run of a job. If it is dropped with no recorded outcome, as in a crash, the job is unfinished.
pub struct JobRun {
    journal: Option<Arc<Journal>>,
    must_resume: bool,
    options: RunOptions,
}

impl JobRun {
    /// Opens the job's journal. If that fails and none is required, sends a notice and continues
    /// without one.
    ///
    /// # Errors
    ///
    /// Returns `Conflict` if the job of [`JobStart::Resume`] is running in another process. If a
    /// journal is required, returns the errors of [`History::locate`] and [`History::open_journal`].
    pub fn start(start: JobStart, options: RunOptions) -> Result<Self> {
        let must_resume = matches!(start, JobStart::Resume(_));
        let history = History::locate(options.history_directory.as_deref());
        let journal_result = history.and_then(|history| match start {
            JobStart::Identity(identity) => history.open_journal(identity, !options.resumable),
            JobStart::Restart(identity) => history.open_journal(identity, true),
            JobStart::Resume(record) => history.reopen_journal(record),
        });
        let journal = match journal_result {
            Ok(journal) if must_resume && journal.has_concurrent_run() => bail!(
                Conflict,
                "that job is running in another process; wait for it to end"
            ),
            Ok(journal) => Some(Arc::new(journal)),
            Err(error) if must_resume || options.requires_journal => {
                return Err(
                    error.with_context("cannot record the job's history (see `history_dir`)")
                );
            }
            Err(error) => {
                options.progress.send_notice(format!(
                    "this job cannot be resumed if it stops, since it has no history directory ({error})"
                ));
                None
            }
        };
        Ok(Self {
            journal,
            must_resume,
            options,
        })
    }

    /// Returns the job's id, or `None` if the run has no journal.
    pub fn id(&self) -> Option<&str> {
        self.journal.as_deref().map(Journal::id)
    }

    /// Returns the context for the operation. Its notices are also appended to the job's log.
    pub fn create_context(&self, cancellation: CancellationToken) -> Job {
        let journal = self.journal.clone();
        let options = self.options.clone();
        let progress = Progress::new(move |event| {
            if let ProgressEvent::Notice(message) = event
                && let Some(journal) = &journal
            {
                let timestamp = format_timestamp(to_unix_millis(SystemTime::now()));
                journal.append_log(&format!("{timestamp} {}", options.render(message)));
            }
            options.progress.send(event);
        });
        Job {
            progress,
            cancellation,
            journal: self.journal.clone(),
            must_resume: self.must_resume,
        }
    }

    /// Records the operation's summary or error, and returns the job's new state. A summary is stored
    /// verbatim. A failure to write the history is reported as a notice.
    pub fn record_outcome(&self, outcome: Result<&str, &Error>) -> JobState {
        let state = match outcome {
            Ok(_) => JobState::Done,
            Err(error) if self.can_resume_after(error) => JobState::Unfinished,
            Err(_) => JobState::Failed,
        };
        let summary = match outcome {
            Ok(summary) => summary.to_owned(),
            Err(error) => self.options.render(error.message()),
        };
        if let Some(journal) = &self.journal
            && let Err(error) = journal.record_end(state, &summary)
        {
            let notice = format!("cannot record the job's outcome: {error}");
            self.options.progress.send_notice(notice);
        }
        state
    }

    fn can_resume_after(&self, error: &Error) -> bool {
        // An invalid option given to an explicit resume must not discard the job.
        let is_invalid_resume = self.must_resume && error.kind() == ErrorKind::Invalid;
        self.options.resumable
            && self.journal.as_deref().is_some_and(Journal::has_state)
            && (Job::can_resume_after(error) || is_invalid_resume)
    }
}

impl RunOptions {
    fn render(&self, message: &str) -> String {
        match &self.render_message {
            Some(render_message) => render_message(message),
            None => message.into(),
        }
    }
}

/// Formats milliseconds since the Unix epoch as RFC 3339 in UTC, truncated to seconds.
pub fn format_timestamp(unix_millis: i64) -> String {
    let unix_micros = unix_millis.div_euclid(1000).saturating_mul(1_000_000);
    let data_type = Type::Timestamp(TimestampKind::Instant);
    text::format_value(&Value::Int(unix_micros), &data_type).replace(' ', "T")
}
