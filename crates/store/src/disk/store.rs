//! The [`Store`] implementation for a local directory.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use tunnel_runtime::{read_exact_at, run_blocking, to_unix_millis};
use tunnel_types::{Error, Result};

use super::path::{DEFAULT_FILE_MODE, DiskPath, PRIVATE_FILE_MODE, ignore_not_found};
use super::reserve::{refill_reserve, write_with_reserve};
use super::writer::{DiskWriter, PartialFile};
use crate::key::validate_key;
use crate::traits::{ObjectMeta, ObjectWriter, ReserveShare, Store};

/// A store whose objects are the files under one directory.
pub struct DiskStore {
    root: Arc<Path>,
}

impl DiskStore {
    /// Returns the store at `root`. The first write creates the directory.
    ///
    /// # Errors
    ///
    /// Returns `Storage` if `root` cannot be made absolute.
    pub fn new(root: impl AsRef<Path>) -> Result<Self> {
        let root = root.as_ref();
        let absolute_root =
            std::path::absolute(root).map_err(|cause| Error::io(root.display(), cause))?;
        let normalized_root: PathBuf = absolute_root.components().collect();
        Ok(Self {
            root: normalized_root.into(),
        })
    }

    fn resolve_key(&self, key: &str) -> Result<DiskPath> {
        Ok(DiskPath {
            root: self.root.clone(),
            path: self.root.join(validate_key(key)?),
        })
    }

    /// Runs `operation` with the path of `key` on the blocking thread pool.
    async fn run_operation<T: Send + 'static>(
        &self,
        key: &str,
        operation: impl FnOnce(&DiskPath) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let location = self.resolve_key(key)?;
        run_blocking(move || operation(&location).map_err(|cause| location.convert_error(cause)))
            .await
    }

    async fn list_files(
        &self,
        prefix: &str,
        is_selected: impl Fn(&str) -> bool + Send + 'static,
    ) -> Result<Vec<ObjectMeta>> {
        let directory = match prefix {
            "" => DiskPath {
                root: self.root.clone(),
                path: self.root.to_path_buf(),
            },
            _ => self.resolve_key(prefix)?,
        };
        run_blocking(move || {
            let mut objects = Vec::new();
            walk_directory(&directory, "", &is_selected, &mut objects)
                .map_err(|cause| Error::io(directory.path.display(), cause))?;
            objects.sort_unstable_by(|left, right| left.key.cmp(&right.key));
            Ok(objects)
        })
        .await
    }
}

#[async_trait]
impl Store for DiskStore {
    fn get_url(&self, key: &str) -> String {
        self.root.join(key).display().to_string()
    }

    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        self.run_operation(key, read_file).await
    }

    async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.run_operation(key, move |location| {
            read_file_range(&File::open(&location.path)?, range)
        })
        .await
    }

    async fn get_size(&self, key: &str) -> Result<Option<u64>> {
        self.run_operation(key, |location| {
            let Some(metadata) = ignore_not_found(fs::metadata(&location.path))? else {
                return Ok(None);
            };
            location.ensure_durable(&metadata)?;
            Ok(Some(metadata.len()))
        })
        .await
    }

    async fn put_if_absent(&self, key: &str, body: Bytes) -> Result<bool> {
        self.run_operation(key, move |location| {
            create_if_absent(location, &body, DEFAULT_FILE_MODE)
        })
        .await
    }

    async fn put_private_if_absent(&self, key: &str, body: Bytes) -> Result<bool> {
        self.run_operation(key, move |location| {
            create_if_absent(location, &body, PRIVATE_FILE_MODE)
        })
        .await
    }

    async fn put_if_absent_with_reserve(
        &self,
        key: &str,
        body: Bytes,
        share: ReserveShare,
    ) -> Result<bool> {
        self.run_operation(key, move |location| {
            write_with_reserve(&location.root, share, || {
                create_if_absent(location, &body, DEFAULT_FILE_MODE)
            })
        })
        .await
    }

    async fn refill_reserve(&self) {
        let root = self.root.clone();
        let refill =
            move || refill_reserve(&root).map_err(|cause| Error::io(root.display(), cause));
        let _ = run_blocking(refill).await;
    }

    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        self.run_operation(key, move |location| {
            location.write_atomically(&body, DEFAULT_FILE_MODE, |temporary_path| {
                fs::rename(temporary_path, &location.path)
            })
        })
        .await
    }

    fn open_writer(&self, key: &str) -> Box<dyn ObjectWriter> {
        let file = self.resolve_key(key).map(PartialFile::new);
        Box::new(DiskWriter::new(file))
    }

    fn open_atomic_writer(&self, key: &str) -> Box<dyn ObjectWriter> {
        let file = self.resolve_key(key).map(PartialFile::with_temporary_name);
        Box::new(DiskWriter::new(file))
    }

    async fn list(&self, prefix: &str, start_after: &str) -> Result<Vec<ObjectMeta>> {
        let start_after = start_after.to_owned();
        self.list_files(prefix, move |key| *key > *start_after)
            .await
    }

    async fn list_before(&self, prefix: &str, end_key: &str) -> Result<Vec<ObjectMeta>> {
        let end_key = end_key.to_owned();
        self.list_files(prefix, move |key| *key < *end_key).await
    }

    async fn delete(&self, keys: Vec<String>) -> Result<()> {
        let locations = keys
            .iter()
            .map(|key| self.resolve_key(key))
            .collect::<Result<Vec<_>>>()?;
        run_blocking(move || delete_files(&locations)).await
    }
}

/// Removes all files, and then syncs each affected directory once.
fn delete_files(locations: &[DiskPath]) -> Result<()> {
    let mut directories = BTreeMap::new();
    for location in locations {
        let directory = location
            .remove_file()
            .map_err(|cause| location.convert_error(cause))?;
        directories.insert(directory, location);
    }
    directories
        .into_iter()
        .try_for_each(|(directory, location)| {
            location
                .sync_removals(directory)
                .map_err(|cause| Error::io(directory.display(), cause))
        })
}

fn create_if_absent(location: &DiskPath, body: &[u8], mode: u32) -> io::Result<bool> {
    location.write_atomically(body, mode, |temporary_path| {
        link_if_absent(temporary_path, &location.path, body)
    })
}

fn read_file(location: &DiskPath) -> io::Result<Option<Bytes>> {
    let Some(file) = ignore_not_found(File::open(&location.path))? else {
        return Ok(None);
    };
    let metadata = file.metadata()?;
    location.ensure_durable(&metadata)?;
    let mut contents = Vec::with_capacity(metadata.len() as usize + 1);
    // `take` bypasses `File::read_to_end`, which would query the size again.
    file.take(u64::MAX).read_to_end(&mut contents)?;
    Ok(Some(contents.into()))
}

/// Reads exactly `range` of `file`. A range past its end fails before any memory is allocated.
fn read_file_range(file: &File, range: Range<u64>) -> io::Result<Bytes> {
    let size_bytes = file.metadata()?.len();
    if size_bytes < range.end {
        let reason = format!("it has {size_bytes} of at least {} bytes", range.end);
        return Err(io::Error::new(ErrorKind::UnexpectedEof, reason));
    }
    read_exact_at(
        file,
        range.start,
        range.end.saturating_sub(range.start) as usize,
    )
}

/// Hard-links `source` to `destination` unless that exists, and returns whether `destination` now
/// contains `body`.
fn link_if_absent(source: &Path, destination: &Path, body: &[u8]) -> io::Result<bool> {
    let Err(cause) = fs::hard_link(source, destination) else {
        return Ok(true);
    };
    match cause.kind() {
        ErrorKind::AlreadyExists => {
            let existing_body = ignore_not_found(fs::read(destination))?;
            Ok(existing_body.as_deref() == Some(body))
        }
        ErrorKind::Unsupported | ErrorKind::PermissionDenied => Err(io::Error::other(format!(
            "a store needs a file system with hard links ({cause})"
        ))),
        _ => Err(cause),
    }
}

/// Appends to `objects` each file under `directory` whose key `is_selected` accepts.
fn walk_directory(
    directory: &DiskPath,
    key_prefix: &str,
    is_selected: &impl Fn(&str) -> bool,
    objects: &mut Vec<ObjectMeta>,
) -> io::Result<()> {
    let Some(entries) = ignore_not_found(fs::read_dir(&directory.path))? else {
        return Ok(());
    };
    // One sync covers every file of the directory, so only the last candidate is needed.
    let mut unsynced_file = None;
    for entry in entries {
        let entry = entry?;
        let key = format!("{key_prefix}{}", entry.file_name().to_string_lossy());
        if entry.file_type()?.is_dir() {
            let subdirectory = directory.with_path(entry.path());
            walk_directory(&subdirectory, &format!("{key}/"), is_selected, objects)?;
        } else if is_selected(&key)
            && let Some(metadata) = ignore_not_found(entry.metadata())?
        {
            objects.push(ObjectMeta {
                key,
                size_bytes: metadata.len(),
                modified_millis: to_unix_millis(metadata.modified()?),
            });
            if metadata.nlink() > 1 {
                unsynced_file = Some((entry.path(), metadata));
            }
        }
    }
    match unsynced_file {
        Some((path, metadata)) => directory.with_path(path).ensure_durable(&metadata),
        None => Ok(()),
    }
}
