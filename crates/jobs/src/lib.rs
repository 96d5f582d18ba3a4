//! The identity, history and journals of long-running jobs, shared by the command line and the SDKs.
//!
//! An interface derives a [`JobIdentity`] from the parameters that define a job, and starts a
//! [`JobRun`], which opens the [`Journal`] of the unfinished job with that identity or creates a new
//! one. It passes the run's [`Job`] context to the operation, and then records the outcome.
//!
//! The layout of a [`History`] directory:
//!
//! ```text
//! ID/job.json    the job's record: its arguments and state
//! ID/state.json  the state from which the job resumes
//! ID/log         its notices and summary
//! ID/lock        locked while it runs
//! pending/KEY    the id of the unfinished job that a run with this key resumes
//! kept/KEY/      state that successive jobs share, and that outlives each of them
//! ```

mod data_directory;
mod files;
mod history;
mod identity;
mod job;
mod journal;
mod record;
mod run;

pub use data_directory::get_data_directory;
pub use history::History;
pub use identity::{JobEnvironment, JobIdentity, JobKey};
pub use job::Job;
pub use journal::Journal;
pub use record::{JobRecord, JobState};
pub use run::{JobRun, JobStart, MessageRenderer, RunOptions, format_timestamp};
