//! Blocking, durable file operations on a path inside a disk store.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tunnel_types::{Error, error};

/// How many times to recreate a parent directory or a temporary file that concurrent deletes keep
/// removing.
const MAX_CREATE_ATTEMPTS: usize = 100;
const TEMPORARY_EXTENSION: &str = ".tmp";

/// The permissions of a new file, before the umask applies.
pub(super) const DEFAULT_FILE_MODE: u32 = 0o666;
/// The permissions of a new file that only its owner may access.
pub(super) const PRIVATE_FILE_MODE: u32 = 0o600;

/// Makes the entries of `directory` durable.
///
/// # Errors
///
/// Fails if the directory cannot be opened or synced.
pub fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

/// Returns whether `key` is the temporary file of a write to a disk store, which a killed process
/// leaves behind. Deleting it is safe: a writer that is still running starts again.
pub fn is_temporary_file(key: &str) -> bool {
    let file_name = key.rsplit('/').next().unwrap_or(key);
    let nonce = file_name
        .strip_prefix('.')
        .and_then(|name| name.strip_suffix(TEMPORARY_EXTENSION));
    nonce.is_some_and(|nonce| {
        nonce.len() == uuid::fmt::Simple::LENGTH && uuid::Uuid::try_parse(nonce).is_ok()
    })
}

/// Converts a `NotFound` error to `None`.
pub(super) fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// An absolute path, with the root of the store that contains it.
pub(super) struct DiskPath {
    pub(super) root: Arc<Path>,
    pub(super) path: PathBuf,
}

impl DiskPath {
    /// Returns another path in the same store.
    pub(super) fn with_path(&self, path: PathBuf) -> Self {
        Self {
            root: self.root.clone(),
            path,
        }
    }

    /// Classifies an I/O error on this path.
    pub(super) fn convert_error(&self, cause: io::Error) -> Error {
        let path = self.path.display();
        match cause.kind() {
            ErrorKind::NotFound => error!(NotFound, "{path} does not exist").with_source(cause),
            ErrorKind::UnexpectedEof => {
                error!(Damaged, "{path} is shorter than expected: {cause}").with_source(cause)
            }
            _ => Error::io(path, cause),
        }
    }

    /// Creates or truncates the file, and creates any missing parent directories.
    pub(super) fn create_file(&self, mode: u32) -> io::Result<File> {
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(mode);
        // A concurrent delete may remove an empty directory just after it was created.
        for _ in 0..MAX_CREATE_ATTEMPTS {
            match ignore_not_found(options.open(&self.path))? {
                Some(file) => return Ok(file),
                None => self.create_parent_directories()?,
            }
        }
        options.open(&self.path)
    }

    /// Creates the parent directories. If that creates the root, syncs the directories above it,
    /// which [`Self::sync_parent_directories`] does not reach.
    fn create_parent_directories(&self) -> io::Result<()> {
        let missing_count = self
            .root
            .ancestors()
            .take_while(|directory| !directory.exists())
            .count();
        let parent = self.path.parent().unwrap_or(&self.root);
        ignore_not_found(fs::create_dir_all(parent))?;
        self.root
            .ancestors()
            .skip(1)
            .take(missing_count)
            .try_for_each(sync_directory)
    }

    /// Syncs every directory up to the root, since another process may have created one of them
    /// and not synced it yet.
    pub(super) fn sync_parent_directories(&self) -> io::Result<()> {
        self.path
            .ancestors()
            .skip(1)
            .take_while(|directory| directory.starts_with(&self.root))
            .try_for_each(sync_directory)
    }

    /// Writes `body` durably to a temporary file, which `publish` links or renames to this path.
    pub(super) fn write_atomically<T>(
        &self,
        body: &[u8],
        mode: u32,
        publish: impl Fn(&Path) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut attempt_count = 0;
        loop {
            let nonce = uuid::Uuid::new_v4().simple();
            let temporary_name = format!(".{nonce}{TEMPORARY_EXTENSION}");
            let temporary = self.with_path(self.path.with_file_name(temporary_name));
            let mut file = temporary.create_file(mode)?;
            let result = file
                .write_all(body)
                .and_then(|()| file.sync_all())
                .and_then(|()| publish(&temporary.path));
            if result.is_ok() {
                self.sync_parent_directories()?;
            }
            let _ = fs::remove_file(&temporary.path);
            attempt_count += 1;
            // A vacuum cannot distinguish the temporary file from one that a killed process left.
            let is_deleted = matches!(&result, Err(cause) if cause.kind() == ErrorKind::NotFound);
            if !is_deleted || attempt_count == MAX_CREATE_ATTEMPTS {
                return result;
            }
        }
    }

    /// Writes a file whose content need not survive a crash.
    pub(super) fn write_unsynced(&self, body: &[u8]) -> io::Result<()> {
        self.create_file(DEFAULT_FILE_MODE)?.write_all(body)
    }

    /// Syncs the parent directories if the link count shows that the writer may not have done so.
    pub(super) fn ensure_durable(&self, metadata: &Metadata) -> io::Result<()> {
        if metadata.nlink() == 1 {
            return Ok(());
        }
        match ignore_not_found(self.sync_parent_directories()) {
            // A read-only file system does not support fsync.
            Err(cause) if cause.kind() == ErrorKind::InvalidInput => Ok(()),
            result => result.map(drop),
        }
    }

    /// Removes the file, and then each parent directory below the root that is left empty. Returns
    /// the nearest directory that remains.
    pub(super) fn remove_file(&self) -> io::Result<&Path> {
        ignore_not_found(fs::remove_file(&self.path))?;
        let is_remaining = |directory: &&Path| {
            *directory == &*self.root || ignore_not_found(fs::remove_dir(directory)).is_err()
        };
        let mut parents = self.path.ancestors().skip(1);
        Ok(parents.find(is_remaining).unwrap_or(&self.root))
    }

    /// Makes removals from `directory` durable. If a concurrent delete has removed it too, syncs
    /// its nearest remaining parent.
    pub(super) fn sync_removals(&self, directory: &Path) -> io::Result<()> {
        for directory in directory.ancestors() {
            if !directory.starts_with(&self.root)
                || ignore_not_found(sync_directory(directory))?.is_some()
            {
                break;
            }
        }
        Ok(())
    }
}
