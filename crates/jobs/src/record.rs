//! The stored record of a job. Its serialized names are part of the history format.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::identity::JobKey;

/// The lifecycle state of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    /// A process is running the job.
    Running,
    /// The job stopped, and can be resumed.
    Unfinished,
    /// The job succeeded.
    Done,
    /// The job failed or was abandoned, and cannot be resumed.
    Failed,
}

impl JobState {
    /// Returns the serialized name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Unfinished => "unfinished",
            Self::Done => "done",
            Self::Failed => "failed",
        }
    }
}

/// A job's entry in the history.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobRecord {
    /// Unique in its history. Ids sort by start time.
    pub id: String,
    /// Equal for jobs that resume each other.
    pub key: JobKey,
    /// The arguments that repeat the job. They contain no secrets.
    pub arguments: Vec<String>,
    /// The directory against which relative paths in `arguments` are resolved.
    #[serde(rename = "folder")]
    pub working_directory: PathBuf,
    /// The start time, in milliseconds since the Unix epoch.
    #[serde(rename = "started_at")]
    pub started_at_millis: i64,
    /// The current state.
    pub state: JobState,
    /// The result or error message. Empty until the job has stopped.
    pub summary: String,
}
