//! The files of one job, locked by the process that runs it.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tunnel_types::Result;

use crate::files::{HistoryFiles, LOG_FILE, STATE_FILE, write_json};
use crate::record::{JobRecord, JobState};

/// Exclusive access to a job's saved state and log. Dropping it releases the job's lock.
pub struct Journal {
    files: HistoryFiles,
    record: JobRecord,
    /// Whether a run with the same key resumes this job. False if another process was running the
    /// pending job when this one started.
    is_pending: bool,
    _lock: File,
}

impl Journal {
    pub(crate) fn new(
        files: HistoryFiles,
        record: JobRecord,
        is_pending: bool,
        lock: File,
    ) -> Self {
        Self {
            files,
            record,
            is_pending,
            _lock: lock,
        }
    }

    /// Returns the job's id.
    pub fn id(&self) -> &str {
        &self.record.id
    }

    /// Returns whether another process was running a job with the same key when this one started.
    pub(crate) fn has_concurrent_run(&self) -> bool {
        !self.is_pending
    }

    /// Returns the path of a file in the job's directory.
    pub fn get_file_path(&self, name: &str) -> PathBuf {
        self.files.get_job_file_path(self.id(), name)
    }

    /// Returns the last [saved](Self::save_state) state, or `None` if there is none or it is not a `T`.
    pub fn load_state<T: DeserializeOwned>(&self) -> Option<T> {
        self.files.read_state(self.id())
    }

    /// Returns whether this or an earlier run of the job has saved a state.
    pub fn has_state(&self) -> bool {
        self.get_file_path(STATE_FILE).exists()
    }

    /// Replaces the saved state atomically and durably.
    ///
    /// # Errors
    ///
    /// Returns `Storage` if the state cannot be serialized or written.
    pub fn save_state(&self, state: &impl Serialize) -> Result<()> {
        write_json(&self.get_file_path(STATE_FILE), state)
    }

    /// Marks as failed each other unfinished job whose saved state satisfies `is_superseded`, because
    /// this job does its work. Skips jobs that are running or cannot be updated.
    pub fn supersede_jobs<T: DeserializeOwned>(&self, is_superseded: impl Fn(T) -> bool) {
        for record in self.files.list_pending_records() {
            if record.id != self.id()
                && self
                    .files
                    .read_state(&record.id)
                    .is_some_and(&is_superseded)
                && let Ok(Some(lock)) = self.files.try_lock_job(&record.id)
            {
                let journal = Self::new(self.files.clone(), record, true, lock);
                let summary = format!("abandoned, since job {} superseded it", self.id());
                let _ = journal.record_end(JobState::Failed, &summary);
            }
        }
    }

    /// Appends a line to the job's log. Failure is ignored.
    pub(crate) fn append_log(&self, line: &str) {
        let _ = File::options()
            .create(true)
            .append(true)
            .open(self.get_file_path(LOG_FILE))
            .and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()));
    }

    /// Records how this run ended. Only an unfinished job stays pending.
    pub(crate) fn record_end(&self, state: JobState, summary: &str) -> Result<()> {
        self.append_log(summary);
        self.files.write_record(&JobRecord {
            state,
            summary: summary.into(),
            ..self.record.clone()
        })?;
        match state {
            JobState::Done | JobState::Failed if self.is_pending => {
                self.files.remove_pending_id(&self.record.key);
            }
            JobState::Done | JobState::Failed | JobState::Running | JobState::Unfinished => {}
        }
        Ok(())
    }
}
