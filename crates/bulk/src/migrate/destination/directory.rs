//! A directory as a destination. Each file is written under a temporary name, synced, read back,
//! and then renamed.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Seek, Write};
use std::ops::ControlFlow;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tunnel_runtime::run_blocking;
use tunnel_store::sync_directory;
use tunnel_types::{Error, Result, bail, error, format_name};

use super::object_version::ObjectVersion;
use crate::migrate::names::hash_to_file_name;
use crate::migrate::source::{SourceEntry, SourceFileReader, walk_directory};

const READ_BACK_BUFFER_BYTES: u64 = 1 << 20;
/// Added to the mode of a created directory, so that files can be written into it.
const USER_ALL_PERMISSIONS: u32 = 0o700;

/// Options of a write that only a directory destination uses.
#[derive(Clone, Copy)]
pub(crate) struct WriteOptions {
    /// How many of the key's innermost directories correspond to source directories, whose
    /// permissions they receive.
    pub(crate) source_directory_count: usize,
    /// Whether the file must not exist yet.
    pub(crate) is_new: bool,
}

#[derive(Clone)]
pub(super) struct DirectoryDestination {
    root: Arc<Path>,
    /// Makes the existence check and the rename of a file atomic within this process.
    rename_lock: Arc<Mutex<()>>,
}

/// A file that is deleted on drop unless it has been renamed.
struct TempFile {
    file: File,
    path: PathBuf,
}

impl Drop for TempFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl DirectoryDestination {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            rename_lock: Arc::default(),
        }
    }

    pub(super) async fn list_files(
        &self,
        prefix: &str,
        max_depth: Option<usize>,
        visit: impl Fn(&str, u64, ObjectVersion) + Send + 'static,
    ) -> Result<()> {
        let directory = self.root.join(prefix.trim_end_matches('/'));
        run_blocking(move || {
            let Ok(canonical_path) = directory.canonicalize() else {
                return Ok(());
            };
            // A link could point into the source or at another owner's files.
            if canonical_path != directory {
                bail!(
                    Storage,
                    "{} is a symbolic link to {}; replace it with a directory",
                    format_name(directory.display()),
                    format_name(canonical_path.display())
                );
            }
            walk_directory(&directory, max_depth, |path, entry| {
                if let SourceEntry::File(metadata) = entry {
                    visit(
                        &path,
                        metadata.len(),
                        ObjectVersion::from_metadata(&metadata),
                    );
                }
                ControlFlow::Continue(())
            });
            Ok(())
        })
        .await
    }

    pub(super) async fn write_file(
        &self,
        key: &str,
        reader: &mut SourceFileReader<'_>,
        options: WriteOptions,
    ) -> Result<ObjectVersion> {
        let path: Arc<Path> = self.root.join(key).into();
        let destination = self.clone();
        let temp_path = self.get_temp_path(key);
        let source_path = reader.path().clone();
        let mut temp_file = run_io(&path, move |_| {
            let create_file = || destination.create_temp_file(&temp_path, &source_path, options);
            // A deletion for another owner may remove an empty directory just after its creation.
            create_file().or_else(|_| create_file())
        })
        .await?;
        while let Some(chunk) = reader.read_chunk().await? {
            temp_file = run_io(&path, move |_| {
                temp_file.file.write_all(&chunk)?;
                Ok(temp_file)
            })
            .await?;
        }
        let destination = self.clone();
        let source_path = reader.path().clone();
        let expected_crc = reader.crc();
        run_io(&path, move |path| {
            sync_and_verify(&temp_file.file, &source_path, expected_crc)?;
            destination.publish_file(temp_file, path, options.is_new)
        })
        .await
    }

    /// Syncs the remaining ancestor directories of deleted keys.
    pub(super) async fn sync_deletions(&self, keys: Vec<String>) -> Result<()> {
        let destination = self.clone();
        run_io(&self.root, move |root| {
            let paths: Vec<_> = keys.iter().map(|key| root.join(key)).collect();
            let directories: BTreeSet<_> = paths
                .iter()
                .flat_map(|path| destination.list_parents(path))
                .collect();
            for directory in directories.into_iter().chain([root]) {
                match sync_directory(directory) {
                    Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                    result => result?,
                }
            }
            Ok(())
        })
        .await
    }

    pub(super) async fn remove_temp_file(&self, key: &str) {
        let _ = tokio::fs::remove_file(self.get_temp_path(key)).await;
    }

    /// The name is deterministic, so that a later run can remove the file.
    fn get_temp_path(&self, key: &str) -> PathBuf {
        let file_name = format!(".tunnel-{}.tmp", hash_to_file_name(key));
        self.root.join(key).with_file_name(file_name)
    }

    /// Returns the directories strictly between the root and `path`, innermost first.
    fn list_parents<'a>(&self, path: &'a Path) -> Vec<&'a Path> {
        path.ancestors()
            .skip(1)
            .take_while(|directory| **directory != *self.root)
            .collect()
    }

    fn create_root(&self) -> io::Result<()> {
        let ancestors = self.root.ancestors();
        let missing_count = ancestors.take_while(|path| !path.exists()).count();
        if missing_count > 0 {
            fs::create_dir_all(&self.root)?;
        }
        let mut modified_parents = ancestors.skip(1).take(missing_count);
        modified_parents.try_for_each(sync_directory)
    }

    fn create_temp_file(
        &self,
        path: &Path,
        source_path: &Path,
        options: WriteOptions,
    ) -> io::Result<TempFile> {
        self.create_root()?;
        for (index, directory) in self.list_parents(path).into_iter().enumerate().rev() {
            if create_directory_if_absent(directory)?
                && index < options.source_directory_count
                && let Some(source_directory) = source_path.ancestors().nth(index + 1)
                && let Ok(metadata) = fs::metadata(source_directory)
            {
                copy_permissions(&File::open(directory)?, &metadata, USER_ALL_PERMISSIONS);
            }
        }
        let _ = fs::remove_file(path);
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)?;
        Ok(TempFile {
            file,
            path: path.into(),
        })
    }

    fn publish_file(
        &self,
        temp_file: TempFile,
        path: &Path,
        is_new: bool,
    ) -> io::Result<ObjectVersion> {
        {
            let _guard = self.rename_lock.lock();
            // On a case-insensitive file system, a new name may refer to another file.
            if is_new && path.symlink_metadata().is_ok() {
                return Err(io::ErrorKind::AlreadyExists.into());
            }
            fs::rename(&temp_file.path, path)?;
        }
        // The rename has changed the ctime.
        let version = ObjectVersion::from_metadata(&temp_file.file.metadata()?);
        self.list_parents(path)
            .into_iter()
            .chain([&*self.root])
            .try_for_each(sync_directory)?;
        Ok(version)
    }
}

/// Returns whether this call created the directory. A link to a directory is an error.
fn create_directory_if_absent(path: &Path) -> io::Result<bool> {
    let is_directory = || {
        path.symlink_metadata()
            .is_ok_and(|metadata| metadata.is_dir())
    };
    if is_directory() {
        return Ok(false);
    }
    match fs::create_dir(path) {
        Ok(()) => Ok(true),
        Err(_) if is_directory() => Ok(false),
        Err(cause) => Err(cause),
    }
}

/// Applies the source's mode to `file`, and its user and group if this process is allowed to.
fn copy_permissions(file: &File, source: &Metadata, additional_mode: u32) {
    let has_same_user = fchown(file, Some(source.uid()), Some(source.gid())).is_ok();
    // A setuid or setgid bit must not be transferred to another user.
    let mode_mask = if has_same_user { 0o7777 } else { 0o777 };
    let mode = (source.mode() & mode_mask) | additional_mode;
    let _ = file.set_permissions(Permissions::from_mode(mode));
}

fn sync_and_verify(file: &File, source_path: &Path, expected_crc: u32) -> io::Result<()> {
    // If the source file has been deleted, the next pass deletes the copy.
    if let Ok(metadata) = source_path.symlink_metadata() {
        copy_permissions(file, &metadata, 0);
        let _ = file.set_modified(metadata.modified()?);
    }
    file.sync_all()?;
    let actual_crc = read_back_crc(file)?;
    if actual_crc != expected_crc {
        return Err(io::Error::other(format!(
            "the disk does not hold the bytes that were written: their CRC-32 is {actual_crc:08x}, expected {expected_crc:08x}"
        )));
    }
    Ok(())
}

/// Computes the CRC-32 of a synced file. On Linux it evicts the page cache to read from the disk.
fn read_back_crc(mut file: &File) -> io::Result<u32> {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
    file.rewind()?;
    let mut hasher = crc32fast::Hasher::new();
    let mut buffer = Vec::new();
    while file.take(READ_BACK_BUFFER_BYTES).read_to_end(&mut buffer)? > 0 {
        hasher.update(&buffer);
        buffer.clear();
    }
    Ok(hasher.finalize())
}

/// Runs `operation` on a blocking thread, and attributes its error to `path`.
async fn run_io<T: Send + 'static>(
    path: &Arc<Path>,
    operation: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let path = path.clone();
    run_blocking(move || operation(&path).map_err(|cause| convert_io_error(&path, cause))).await
}

fn convert_io_error(path: &Path, cause: io::Error) -> Error {
    use io::ErrorKind::{AlreadyExists, IsADirectory, NotADirectory};
    match cause.kind() {
        AlreadyExists | NotADirectory | IsADirectory => error!(
            AlreadyExists,
            "another entry has the name {} or that of a parent directory; move that entry",
            format_name(path.display())
        )
        .with_source(cause),
        _ => Error::io(path.display(), cause),
    }
}

#[cfg(test)]
mod tests {
    use tunnel_types::ErrorKind;

    use super::*;
    use crate::migrate::scheduler::{Phase, Scheduler};
    use crate::migrate::source::FileFingerprint;

    async fn write_new_file(root: &Path, key: &str) -> Result<ObjectVersion> {
        let source_file = tempfile::NamedTempFile::new().unwrap();
        let source_path = source_file.path();
        fs::write(source_path, "content").unwrap();
        fs::set_permissions(source_path, Permissions::from_mode(0o640)).unwrap();
        let fingerprint = FileFingerprint::from_metadata(&source_path.metadata().unwrap());
        let scheduler = Scheduler::new(1, None);
        let queue = scheduler.get_queue(Phase::Live);
        let mut reader = SourceFileReader::new(source_path.into(), fingerprint, queue);
        let options = WriteOptions {
            source_directory_count: 0,
            is_new: true,
        };
        let destination = DirectoryDestination::new(root);
        destination.write_file(key, &mut reader, options).await
    }

    #[tokio::test]
    async fn new_file_keeps_its_mode_and_replaces_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().join("new/root");
        let version = write_new_file(&root, "ann/photo").await.unwrap();
        let path = root.join("ann/photo");
        assert_eq!(
            version,
            ObjectVersion::from_metadata(&path.metadata().unwrap())
        );
        assert_eq!(fs::read_to_string(&path).unwrap(), "content");
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o640);

        std::os::unix::fs::symlink("ann", root.join("link")).unwrap();
        for key in ["ann/photo", "ann/photo/child", "link/other"] {
            let error = write_new_file(&root, key).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::AlreadyExists, "{key}");
        }
        assert_eq!(fs::read_dir(root.join("ann")).unwrap().count(), 1);
    }

    #[test]
    fn temporary_file_name_is_stable() {
        let path = DirectoryDestination::new(Path::new("/to")).get_temp_path("ann/photo");
        let hash = hash_to_file_name("ann/photo");
        assert_eq!(path, Path::new(&format!("/to/ann/.tunnel-{hash}.tmp")));
    }
}
