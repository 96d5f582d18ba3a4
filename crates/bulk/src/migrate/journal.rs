//! The local state of one migration, shared by all its runs.
//!
//! ```text
//! lock      locked while a run is in progress
//! owners    a log of each owner's steps
//! files/    a copy manifest for each owner
//! hooks/    the lock and output files of running hooks
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tunnel_store::sync_directory;
use tunnel_types::{Error, Result, error};

use super::names::hash_to_file_name;
use super::record_log::RecordLog;

const LOCK_FILE: &str = "lock";
const OWNERS_FILE: &str = "owners";
const MANIFESTS_DIRECTORY: &str = "files";
const HOOKS_DIRECTORY: &str = "hooks";
const LOCK_ATTEMPT_COUNT: usize = 10;
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// An owner's step in the migration. The three steps in which it may be locked are recorded
/// durably before their hooks run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OwnerStep {
    /// Not started, or interrupted before it was locked.
    #[default]
    Pending,
    /// Being copied while it still accepts writes.
    Copying,
    /// The source is still authoritative, so it is safe to unlock.
    Locking,
    /// Either side may be authoritative, so it is not safe to unlock.
    Switching,
    /// The destination is authoritative.
    Unlocking,
    /// The final step of a migration with hooks.
    Switched,
    /// The final step of a migration without hooks.
    Copied,
    /// Failed and not locked. The source is still authoritative.
    Failed,
}

impl OwnerStep {
    /// Whether the owner's writes may be blocked.
    pub fn is_locked(self) -> bool {
        match self {
            Self::Locking | Self::Switching | Self::Unlocking => true,
            Self::Pending | Self::Copying | Self::Switched | Self::Copied | Self::Failed => false,
        }
    }

    /// Whether the switch hook may have run, after which the owner must never be copied.
    pub(super) fn has_started_switch(self) -> bool {
        match self {
            Self::Switching | Self::Unlocking | Self::Switched => true,
            Self::Pending | Self::Copying | Self::Locking | Self::Copied | Self::Failed => false,
        }
    }
}

/// An owner's latest record in the journal.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OwnerStatus {
    /// The step that the owner has reached.
    pub step: OwnerStep,
    /// The error that stopped the owner at this step.
    pub reason: Option<Box<str>>,
    /// The time from the start of the lock hook to the end of the unlock hook.
    pub locked_seconds: Option<f64>,
}

impl From<OwnerStep> for OwnerStatus {
    fn from(step: OwnerStep) -> Self {
        Self {
            step,
            ..Self::default()
        }
    }
}

pub(super) struct MigrationJournal {
    directory: PathBuf,
    log: RecordLog,
    owners: Mutex<BTreeMap<String, OwnerStatus>>,
    /// Present if the journal is writable.
    lock_file: Option<File>,
}

impl MigrationJournal {
    /// Fails with `Conflict` if `is_writable` and another process has it open for writing.
    pub(super) fn open(directory: &Path, is_writable: bool) -> Result<Self> {
        let lock_file = is_writable
            .then(|| create_and_lock(directory))
            .transpose()?;
        let log = RecordLog::open(directory.join(OWNERS_FILE), is_writable)?;
        let has_active_run = !is_writable
            && File::open(directory.join(LOCK_FILE))
                .is_ok_and(|file| file.try_lock_shared().is_err());
        let mut owners = BTreeMap::new();
        log.replay(|(owner, mut status): (String, OwnerStatus)| {
            if status.step == OwnerStep::Copying && !has_active_run {
                status.step = OwnerStep::Pending;
            }
            owners.insert(owner, status);
        })?;
        Ok(Self {
            directory: directory.into(),
            log,
            owners: Mutex::new(owners),
            lock_file,
        })
    }

    pub(super) fn is_writable(&self) -> bool {
        self.lock_file.is_some()
    }

    pub(super) fn get_hooks_directory(&self) -> PathBuf {
        self.directory.join(HOOKS_DIRECTORY)
    }

    /// An owner has a separate copy manifest for each key layout.
    pub(super) fn get_manifest_path(&self, owner: &str, layout_signature: &str) -> PathBuf {
        let file_name = hash_to_file_name(&format!("{owner}\0{layout_signature}"));
        self.directory.join(MANIFESTS_DIRECTORY).join(file_name)
    }

    pub(super) fn get_status(&self, owner: &str) -> OwnerStatus {
        self.owners.lock().get(owner).cloned().unwrap_or_default()
    }

    pub(super) fn get_step(&self, owner: &str) -> OwnerStep {
        self.get_status(owner).step
    }

    pub(super) fn find_owners(&self, predicate: impl Fn(OwnerStep) -> bool) -> Vec<String> {
        let owners = self.owners.lock();
        owners
            .iter()
            .filter(|(_, status)| predicate(status.step))
            .map(|(owner, _)| owner.clone())
            .collect()
    }

    /// Sets the owner's step for this run only, without appending it to the log.
    pub(super) fn set_step_in_memory(&self, owner: &str, step: OwnerStep) {
        self.owners.lock().insert(owner.into(), step.into());
    }

    /// Updates the status in memory even if appending it to the log fails.
    pub(super) fn record_status(&self, owner: &str, status: OwnerStatus) -> Result<()> {
        let result = self.log.append(&(owner, &status));
        self.owners.lock().insert(owner.into(), status);
        result
    }

    pub(super) fn sync(&self) -> Result<()> {
        self.log.sync()
    }
}

fn create_and_lock(directory: &Path) -> Result<File> {
    let lock_file = create_files(directory)
        .and_then(|()| try_lock_directory(directory))
        .map_err(|cause| Error::io(directory.display(), cause))?;
    lock_file.ok_or_else(|| {
        error!(
            Conflict,
            "this migration is running in another process; wait for it, or monitor it with `status`"
        )
    })
}

fn create_files(directory: &Path) -> io::Result<()> {
    for subdirectory in [MANIFESTS_DIRECTORY, HOOKS_DIRECTORY] {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory.join(subdirectory))?;
    }
    File::options()
        .create(true)
        .append(true)
        .open(directory.join(OWNERS_FILE))?;
    // The two parent directories may also have been created just now.
    directory
        .canonicalize()?
        .ancestors()
        .take(3)
        .try_for_each(sync_directory)
}

/// Retries briefly, because a status query holds the lock for a moment.
fn try_lock_directory(directory: &Path) -> io::Result<Option<File>> {
    let file = File::create(directory.join(LOCK_FILE))?;
    for _ in 0..LOCK_ATTEMPT_COUNT {
        match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_RETRY_INTERVAL),
            Err(TryLockError::Error(cause)) => return Err(cause),
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use tunnel_types::ErrorKind;

    use super::OwnerStep::*;
    use super::*;

    #[test]
    fn stored_format_is_stable() {
        let steps = [
            Pending, Copying, Locking, Switching, Unlocking, Switched, Copied, Failed,
        ];
        assert_eq!(
            serde_json::to_string(&steps).unwrap(),
            r#"["pending","copying","locking","switching","unlocking","switched","copied","failed"]"#
        );
        let directory = tempfile::tempdir().unwrap();
        let journal = MigrationJournal::open(directory.path(), true).unwrap();
        journal.record_status("ann", Locking.into()).unwrap();
        assert_eq!(
            fs::read_to_string(directory.path().join("owners")).unwrap(),
            "\n[\"ann\",{\"step\":\"locking\",\"reason\":null,\"locked_seconds\":null}]"
        );
        assert_eq!(
            journal.get_manifest_path("ann", "layout"),
            directory
                .path()
                .join("files")
                .join(hash_to_file_name("ann\0layout"))
        );
    }

    #[test]
    fn replay_keeps_the_last_complete_record_of_each_owner() {
        let directory = tempfile::tempdir().unwrap();
        let log = r#"
["ann",{"step":"locking","reason":null,"locked_seconds":null}]
["ann",{"step":"switched","reason":null,"locked_seconds":0.5}]
["bob",{"step":"switching","reason":"hook failed","locked_seconds":null}]
["bob",{"step":"unlocking","rea"#;
        fs::write(directory.path().join("owners"), log).unwrap();
        let journal = MigrationJournal::open(directory.path(), true).unwrap();
        assert_eq!(journal.get_status("ann").locked_seconds, Some(0.5));
        assert_eq!(journal.get_step("bob"), Switching);
        assert_eq!(journal.get_status("bob").reason, Some("hook failed".into()));
        assert_eq!(journal.get_step("cy"), Pending);
        assert_eq!(journal.find_owners(OwnerStep::is_locked), ["bob"]);
    }

    #[test]
    fn owner_is_copying_only_while_a_run_holds_the_lock() {
        let directory = tempfile::tempdir().unwrap();
        let open_journal = |is_writable| MigrationJournal::open(directory.path(), is_writable);
        let journal = open_journal(true).unwrap();
        journal.record_status("ann", Copying.into()).unwrap();
        assert_eq!(open_journal(false).unwrap().get_step("ann"), Copying);
        assert_eq!(
            open_journal(true).err().unwrap().kind(),
            ErrorKind::Conflict
        );
        // A child process of a concurrent test may briefly share the descriptor, so unlock explicitly.
        journal.lock_file.as_ref().unwrap().unlock().unwrap();
        assert_eq!(open_journal(false).unwrap().get_step("ann"), Pending);
    }
}
