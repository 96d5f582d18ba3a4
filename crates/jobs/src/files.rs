//! The files of a history directory: their paths, locks and atomic writes.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tunnel_store::sync_directory;
use tunnel_types::{Error, Result};

use crate::identity::JobKey;
use crate::record::JobRecord;

pub(crate) const STATE_FILE: &str = "state.json";
pub(crate) const LOG_FILE: &str = "log";
const RECORD_FILE: &str = "job.json";
const LOCK_FILE: &str = "lock";
const PENDING_DIRECTORY: &str = "pending";
const SHARED_STATE_DIRECTORY: &str = "kept";
/// Job directories contain rejected records, so only the owner may read them.
const DIRECTORY_MODE: u32 = 0o700;

/// The root directory of a history. A missing or unreadable record is treated as absent.
#[derive(Clone)]
pub(crate) struct HistoryFiles {
    pub(crate) root: PathBuf,
}

impl HistoryFiles {
    pub(crate) fn get_job_directory(&self, id: &str) -> PathBuf {
        self.root.join(id)
    }

    pub(crate) fn get_job_file_path(&self, id: &str, name: &str) -> PathBuf {
        self.get_job_directory(id).join(name)
    }

    pub(crate) fn get_shared_state_directory(&self, key: &JobKey) -> PathBuf {
        self.root.join(SHARED_STATE_DIRECTORY).join(key.as_str())
    }

    fn get_pending_path(&self, key: &JobKey) -> PathBuf {
        self.root.join(PENDING_DIRECTORY).join(key.as_str())
    }

    fn convert_error(&self, cause: io::Error) -> Error {
        Error::io(self.root.display(), cause)
    }

    pub(crate) fn create_root(&self) -> Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(DIRECTORY_MODE)
            .create(self.root.join(PENDING_DIRECTORY))
            .map_err(|cause| self.convert_error(cause))
    }

    /// Creates a job's directory durably, and returns its lock.
    pub(crate) fn create_job_directory(&self, id: &str) -> Result<File> {
        DirBuilder::new()
            .mode(DIRECTORY_MODE)
            .create(self.get_job_directory(id))
            .and_then(|()| sync_directory(&self.root))
            .map_err(|cause| self.convert_error(cause))?;
        self.try_lock_job(id)?
            .ok_or_else(|| self.convert_error(io::ErrorKind::WouldBlock.into()))
    }

    /// Locks a job until the returned file is closed. Returns `None` if it is already locked.
    pub(crate) fn try_lock_job(&self, id: &str) -> Result<Option<File>> {
        let file = File::create(self.get_job_file_path(id, LOCK_FILE))
            .map_err(|cause| self.convert_error(cause))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(self.convert_error(cause)),
        }
    }

    pub(crate) fn read_record(&self, id: &str) -> Option<JobRecord> {
        let record: JobRecord = read_json(&self.get_job_file_path(id, RECORD_FILE))?;
        (record.id == id).then_some(record)
    }

    pub(crate) fn write_record(&self, record: &JobRecord) -> Result<()> {
        write_json(&self.get_job_file_path(&record.id, RECORD_FILE), record)
    }

    pub(crate) fn list_records(&self) -> impl Iterator<Item = JobRecord> {
        list_entries(&self.root).filter_map(|entry| self.read_record(entry.file_name().to_str()?))
    }

    pub(crate) fn read_state<T: DeserializeOwned>(&self, id: &str) -> Option<T> {
        read_json(&self.get_job_file_path(id, STATE_FILE))
    }

    /// Returns the id of the job that a run with `key` resumes.
    pub(crate) fn read_pending_id(&self, key: &JobKey) -> Option<String> {
        read_json(&self.get_pending_path(key))
    }

    /// Makes `record` the job that a run with its key resumes.
    pub(crate) fn write_pending_id(&self, record: &JobRecord) -> Result<()> {
        write_json(&self.get_pending_path(&record.key), &record.id)
    }

    /// Ignores failure, since an entry that names an ended or deleted job is never resumed.
    pub(crate) fn remove_pending_id(&self, key: &JobKey) {
        let _ = fs::remove_file(self.get_pending_path(key));
    }

    pub(crate) fn list_pending_records(&self) -> impl Iterator<Item = JobRecord> {
        list_entries(&self.root.join(PENDING_DIRECTORY))
            .filter_map(|entry| self.read_record(&read_json::<String>(&entry.path())?))
    }
}

fn list_entries(directory: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// Replaces a small JSON file atomically and durably.
pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let temporary_path = path.with_extension(format!("{}.tmp", std::process::id()));
    let replace_file = || {
        let contents = serde_json::to_vec(value)?;
        let mut file = File::create(&temporary_path)?;
        file.write_all(&contents)?;
        file.sync_all()?;
        fs::rename(&temporary_path, path)?;
        sync_directory(path.parent().unwrap_or(Path::new(".")))
    };
    replace_file().map_err(|cause| {
        let _ = fs::remove_file(&temporary_path);
        Error::io(path.display(), cause)
    })
}
