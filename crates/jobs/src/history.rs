//! This machine's record of jobs: finding, opening and purging them.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use tunnel_runtime::to_unix_millis;
use tunnel_types::{Error, Result, bail, error, format_name, quote_text};

use crate::data_directory::get_data_directory;
use crate::files::{HistoryFiles, LOG_FILE};
use crate::identity::{JobIdentity, JobKey};
use crate::journal::Journal;
use crate::record::{JobRecord, JobState};

/// A directory of job records and journals. Several processes may use it concurrently.
pub struct History {
    files: HistoryFiles,
}

impl History {
    /// Returns the history in `directory`. The first job creates the directory.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self {
            files: HistoryFiles {
                root: directory.into(),
            },
        }
    }

    /// Returns the history in `directory`, or by default in the user's data directory.
    ///
    /// # Errors
    ///
    /// Returns `Invalid` if `directory` is `None` and the user has no home directory.
    pub fn locate(directory: Option<&Path>) -> Result<Self> {
        match directory {
            Some(directory) => Ok(Self::new(directory)),
            None => get_data_directory("history").map(Self::new),
        }
    }

    /// Opens the journal of the unfinished job with this identity's key. Creates a new job if there
    /// is none, if another process is running it, or if `restart` is set, which abandons it.
    ///
    /// # Errors
    ///
    /// Returns `Storage` if the history cannot be written.
    pub fn open_journal(&self, identity: JobIdentity, restart: bool) -> Result<Journal> {
        self.files.create_root()?;
        let pending_id = self.files.read_pending_id(&identity.key);
        let Some(record) = pending_id.and_then(|id| self.files.read_record(&id)) else {
            return self.create_job(identity, true);
        };
        let Some(lock) = self.files.try_lock_job(&record.id)? else {
            return self.create_job(identity, false);
        };
        // Read the state again under the lock, since the job may have ended in the meantime.
        let current_record = self.files.read_record(&record.id);
        let journal = Journal::new(self.files.clone(), record, true, lock);
        match current_record.map(|record| record.state) {
            Some(JobState::Running | JobState::Unfinished) if restart => {
                journal.record_end(JobState::Failed, "abandoned, and restarted as a new job")?;
            }
            Some(JobState::Running | JobState::Unfinished) => return Ok(journal),
            Some(JobState::Done | JobState::Failed) | None => {}
        }
        drop(journal);
        self.create_job(identity, true)
    }

    /// Like [`Self::open_journal`], but first makes `record` the pending job of its key.
    pub(crate) fn reopen_journal(&self, record: JobRecord) -> Result<Journal> {
        // The write is usually redundant, and would fail on a full disk.
        if self.files.read_pending_id(&record.key).as_ref() != Some(&record.id) {
            self.files.write_pending_id(&record)?;
        }
        let identity = JobIdentity {
            key: record.key,
            arguments: record.arguments,
        };
        self.open_journal(identity, false)
    }

    fn create_job(&self, identity: JobIdentity, is_pending: bool) -> Result<Journal> {
        let started_at_millis = to_unix_millis(SystemTime::now());
        let id = format!("{started_at_millis:011x}{:05x}", fastrand::u32(..1 << 20));
        let lock = self.files.create_job_directory(&id)?;
        let record = JobRecord {
            id,
            key: identity.key,
            arguments: identity.arguments,
            working_directory: std::env::current_dir().unwrap_or_default(),
            started_at_millis,
            state: JobState::Running,
            summary: String::new(),
        };
        let mut result = self.files.write_record(&record);
        if is_pending {
            result = result.and_then(|()| self.files.write_pending_id(&record));
        }
        if let Err(error) = result {
            // A job with no record would never be purged.
            let _ = std::fs::remove_dir_all(self.files.get_job_directory(&record.id));
            return Err(error);
        }
        Ok(Journal::new(self.files.clone(), record, is_pending, lock))
    }

    /// Lists every job, oldest first. A job whose process died is reported as unfinished.
    pub fn list_jobs(&self) -> Vec<JobRecord> {
        let mut records: Vec<_> = self.files.list_records().collect();
        for record in &mut records {
            if record.state == JobState::Running
                && matches!(self.files.try_lock_job(&record.id), Ok(Some(_)))
            {
                record.state = JobState::Unfinished;
            }
        }
        records.sort_by(|left, right| left.id.cmp(&right.id));
        records
    }

    /// Returns the job with `id`, or without an id the latest job that satisfies `predicate`.
    ///
    /// # Errors
    ///
    /// Returns `NotFound` if there is no such job.
    pub fn find_job(
        &self,
        id: Option<&str>,
        predicate: impl Fn(&JobRecord) -> bool,
    ) -> Result<JobRecord> {
        let is_match = |record: &JobRecord| match id {
            Some(id) => record.id == id,
            None => predicate(record),
        };
        self.list_jobs().into_iter().rfind(is_match).ok_or_else(|| {
            let description = id.map_or("such job".into(), |id| format!("job {}", quote_text(id)));
            error!(
                NotFound,
                "there is no {description} in {}; `tunnel show history` lists the jobs",
                format_name(self.files.root.display())
            )
        })
    }

    /// Returns the unfinished job with `id`, or without an id the latest unfinished job.
    ///
    /// # Errors
    ///
    /// Returns `NotFound` if there is no such job, and `Conflict` if it is running or has ended.
    pub fn find_resumable_job(&self, id: Option<&str>) -> Result<JobRecord> {
        let record = match self.find_job(id, |record| record.state == JobState::Unfinished) {
            Err(_) if id.is_none() => bail!(
                NotFound,
                "no job is unfinished; `tunnel show history` lists all jobs"
            ),
            result => result?,
        };
        match record.state {
            JobState::Unfinished => Ok(record),
            JobState::Running | JobState::Done | JobState::Failed => bail!(
                Conflict,
                "job {} is {}, so there is nothing to resume",
                record.id,
                record.state.name()
            ),
        }
    }

    /// Returns the path of a file in a job's directory.
    pub fn get_file_path(&self, job: &JobRecord, name: &str) -> PathBuf {
        self.files.get_job_file_path(&job.id, name)
    }

    /// Returns the path of a job's log, which exists once a notice or outcome has been recorded.
    pub fn get_log_path(&self, job: &JobRecord) -> PathBuf {
        self.get_file_path(job, LOG_FILE)
    }

    /// Returns the directory for state that all jobs with `key` share. It is never purged.
    pub fn get_shared_state_directory(&self, key: &JobKey) -> PathBuf {
        self.files.get_shared_state_directory(key)
    }

    /// Returns the state that a job [saved](Journal::save_state).
    pub fn load_state<T: DeserializeOwned>(&self, job: &JobRecord) -> Option<T> {
        self.files.read_state(&job.id)
    }

    /// Deletes the jobs that started at or before `before_millis` and are not running, and returns
    /// their number.
    ///
    /// # Errors
    ///
    /// Returns `Storage` if a job's directory cannot be removed.
    pub fn purge_jobs(&self, before_millis: i64) -> Result<usize> {
        let mut records = self.list_jobs();
        records.retain(|record| {
            record.started_at_millis <= before_millis && record.state != JobState::Running
        });
        for record in &records {
            let directory = self.files.get_job_directory(&record.id);
            std::fs::remove_dir_all(&directory)
                .map_err(|cause| Error::io(directory.display(), cause))?;
            if self.files.read_pending_id(&record.key).as_ref() == Some(&record.id) {
                self.files.remove_pending_id(&record.key);
            }
        }
        Ok(records.len())
    }
}
