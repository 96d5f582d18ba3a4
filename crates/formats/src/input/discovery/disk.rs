//! Finds the input files that a local path or glob names.

use std::borrow::Cow;
use std::ffi::OsString;
use std::fs::{DirEntry, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use rayon::prelude::*;
use tunnel_runtime::cpu;
use tunnel_types::partition::parse_directory_name;
use tunnel_types::{Error, Result};

use super::manifest::{is_downloaded_file, is_manifest, is_unfinished_marker};
use super::matches::{DeltaTableLocation, PathMatches};
use super::pattern::{expand_pattern, list_sorted_names};
use super::rules::{
    DELTA_LOG_DIRECTORY, WILDCARDS, build_delta_table_error, is_hidden, is_skipped_data_file,
    may_be_delta_file,
};
use super::state::DiscoveryState;
use crate::input::file::{InputFile, classify_path_error, read_metadata};
use crate::input::file_source::FileSource;

/// The metadata of a directory's entries is read in batches of this size.
const METADATA_BATCH_ENTRIES: usize = 4096;
/// A smaller batch is read faster than the CPU pool starts.
const MIN_PARALLEL_ENTRIES: usize = 256;

/// Returns the Delta table whose root is `path`, or else the files that `path` names.
pub(super) fn match_path(path: &Path, state: &mut DiscoveryState) -> Result<PathMatches> {
    if !path.is_dir() || !path.join(DELTA_LOG_DIRECTORY).is_dir() {
        return find_files(path, state).map(PathMatches::Files);
    }
    let directory = path
        .canonicalize()
        .map_err(|cause| classify_path_error(path, cause))?;
    Ok(PathMatches::DeltaTable(DeltaTableLocation::Directory(
        directory,
    )))
}

/// Returns the files at or below `path`, in name order. `path` is a glob only if it does not exist.
fn find_files(path: &Path, state: &mut DiscoveryState) -> Result<Vec<FileSource>> {
    let path_text = path.to_string_lossy();
    match path_text.find(WILDCARDS) {
        Some(wildcard_offset) if !path.exists() => expand_glob(&path_text, wildcard_offset, state),
        _ => {
            if state.has_one_path
                && path.is_file()
                && let Ok(canonical_path) = path.canonicalize()
            {
                state.manifests.set_only_file(canonical_path);
            }
            let mut walker = DirectoryWalker::new(path, state);
            walker.visit_path(path)?;
            Ok(walker.sources)
        }
    }
}

fn expand_glob(
    pattern: &str,
    wildcard_offset: usize,
    state: &mut DiscoveryState,
) -> Result<Vec<FileSource>> {
    let (root, _) = pattern[..wildcard_offset]
        .rsplit_once('/')
        .unwrap_or_default();
    if state.is_landing_directory && !root.is_empty() {
        read_metadata(Path::new(root))?;
    }
    let mut walker = DirectoryWalker::new(Path::new(root), state);
    for path in expand_pattern(pattern)? {
        // A hidden name is included only if the pattern contains it literally.
        let mut names = path.strip_prefix(root).unwrap_or(&path).iter();
        let is_skipped = names.any(|name| {
            let name = name.to_string_lossy();
            let is_directory = || path.is_dir() || !path.ends_with(&*name);
            is_hidden(&name, is_directory) && !pattern.contains(&*name)
        });
        if !is_skipped {
            walker.visit_path(&path)?;
        } else if names.next().is_none() {
            walker.record_skipped_path(&path);
        }
    }
    Ok(walker.sources)
}

struct DirectoryWalker<'a> {
    /// Only directories below this path provide partition values.
    root: &'a Path,
    root_name_count: usize,
    /// The device and inode of each directory being visited, to detect symbolic link cycles.
    ancestors: Vec<(u64, u64)>,
    sources: Vec<FileSource>,
    state: &'a mut DiscoveryState,
}

impl<'a> DirectoryWalker<'a> {
    fn new(root: &'a Path, state: &'a mut DiscoveryState) -> Self {
        Self {
            root,
            root_name_count: count_names(root),
            ancestors: Vec::new(),
            sources: Vec::new(),
            state,
        }
    }

    fn visit_path(&mut self, path: &Path) -> Result<()> {
        self.visit_entry(path, path.symlink_metadata())
    }

    /// `metadata` is that of `path` itself, if it is a symbolic link.
    fn visit_entry(&mut self, path: &Path, metadata: io::Result<Metadata>) -> Result<()> {
        let mut metadata = match metadata {
            Err(cause) if self.is_removed_entry(path, &cause) => return Ok(()),
            result => result.map_err(|cause| classify_path_error(path, cause))?,
        };
        let is_symlink = metadata.is_symlink();
        if is_symlink {
            metadata = read_metadata(path)?;
        }
        if !metadata.is_dir() {
            return self.add_file(path, metadata, is_symlink);
        }
        if path.join(DELTA_LOG_DIRECTORY).exists() {
            return Err(build_delta_table_error(&path.to_string_lossy()));
        }
        let directory_id = (metadata.dev(), metadata.ino());
        if !self.ancestors.contains(&directory_id) {
            self.ancestors.push(directory_id);
            self.visit_directory(path)?;
            self.ancestors.pop();
        }
        Ok(())
    }

    /// Returns whether `cause` shows that `path` left a landing directory after it was listed.
    fn is_removed_entry(&self, path: &Path, cause: &io::Error) -> bool {
        self.state.is_landing_directory
            && cause.kind() == io::ErrorKind::NotFound
            && path != self.root
    }

    fn add_file(&mut self, path: &Path, metadata: Metadata, is_symlink: bool) -> Result<()> {
        // A file that is open as `/dev/fd/N` may have been unlinked, and then has no canonical path.
        let canonical_path = match (metadata.is_file(), is_symlink) {
            (false, _) => None,
            (true, true) => path.canonicalize().ok(),
            (true, false) => self.canonicalize_parent(path),
        };
        if let Some(canonical_path) = &canonical_path {
            self.validate_ancestors(&get_file_name(path), canonical_path)?;
        }
        let relative_path = path.strip_prefix(self.root).unwrap_or(path);
        let file = InputFile::from_metadata(path, metadata);
        self.sources.push(FileSource {
            depth: count_names(path).checked_sub(self.root_name_count + 1),
            canonical_path,
            ..FileSource::new(file, &relative_path.to_string_lossy())
        });
        Ok(())
    }

    /// Returns `path` with a canonical parent, which is resolved once for consecutive files.
    fn canonicalize_parent(&mut self, path: &Path) -> Option<PathBuf> {
        let parent = path.parent()?;
        let last_directory = &mut self.state.last_directory;
        last_directory.take_if(|(directory, _)| directory.as_os_str() != parent.as_os_str());
        if last_directory.is_none() {
            let canonical_parent = Path::new(".").join(parent).canonicalize().ok()?;
            *last_directory = Some((parent.into(), canonical_parent));
        }
        let (_, canonical_parent) = last_directory.as_ref()?;
        Some(canonical_parent.join(path.file_name()?))
    }

    fn visit_directory(&mut self, directory: &Path) -> Result<()> {
        let entries = match list_sorted_entries(directory) {
            Err(cause) if self.is_removed_entry(directory, &cause) => return Ok(()),
            result => result.map_err(|cause| classify_path_error(directory, cause))?,
        };
        if entries
            .iter()
            .map(|(name, _)| name.to_string_lossy())
            .any(|name| is_manifest(&name) || is_unfinished_marker(&name))
        {
            let canonical_path = directory
                .canonicalize()
                .map_err(|cause| classify_path_error(directory, cause))?;
            self.validate_manifests(&canonical_path)?;
        }
        self.sources.reserve(entries.len());
        for batch in entries.chunks(METADATA_BATCH_ENTRIES) {
            for ((name, _), metadata) in batch.iter().zip(read_entry_metadata(batch)) {
                let path = directory.join(name);
                if is_hidden(&name.to_string_lossy(), || path.is_dir()) {
                    self.record_skipped_path(&path);
                } else {
                    self.visit_entry(&path, metadata)?;
                }
            }
        }
        Ok(())
    }

    fn record_skipped_path(&mut self, path: &Path) {
        if is_skipped_data_file(&get_file_name(path)) && path.is_file() {
            let name = path.to_string_lossy().into_owned();
            self.state.skipped_files.insert(name);
        }
    }

    /// Fails if the file `name` is part of a Delta table or of an incomplete download.
    fn validate_ancestors(&mut self, name: &str, canonical_path: &Path) -> Result<()> {
        let directories = canonical_path.ancestors().skip(1);
        if may_be_delta_file(name) {
            for directory in directories.clone() {
                if !self.state.checked_for_delta_log.insert(directory.into()) {
                    break;
                }
                if directory.join(DELTA_LOG_DIRECTORY).exists() {
                    return Err(build_delta_table_error(&directory.to_string_lossy()));
                }
            }
        }
        if is_downloaded_file(name) {
            for directory in directories {
                self.validate_manifests(directory)?;
                if parse_directory_name(&get_file_name(directory)).is_none() {
                    break;
                }
            }
        }
        Ok(())
    }

    /// `directory` must be canonical. If it may not be listed, it is taken to have no manifest.
    fn validate_manifests(&mut self, directory: &Path) -> Result<()> {
        if !self.state.checked_for_manifests.insert(directory.into()) {
            return Ok(());
        }
        let names = match list_sorted_names(directory) {
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => return Ok(()),
            result => result.map_err(|cause| classify_path_error(directory, cause))?,
        };
        let names: Vec<_> = names.iter().map(|name| name.to_string_lossy()).collect();
        self.state
            .manifests
            .validate_markers(&format!("{}/", directory.display()), &names)?;
        for name in names {
            if is_manifest(&name) {
                let path = directory.join(&*name);
                let content =
                    std::fs::read(&path).map_err(|cause| Error::io(path.display(), cause))?;
                let get_size_bytes = |file: &str| Some(directory.join(file).metadata().ok()?.len());
                self.state.manifests.add_manifest(
                    &path.to_string_lossy(),
                    &content,
                    get_size_bytes,
                )?;
            }
        }
        Ok(())
    }
}

fn list_sorted_entries(directory: &Path) -> io::Result<Vec<(OsString, DirEntry)>> {
    let entries = directory.read_dir()?;
    let entries = entries.map(|entry| entry.map(|entry| (entry.file_name(), entry)));
    let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
    entries.sort_unstable_by(|(left, _), (right, _)| left.cmp(right));
    Ok(entries)
}

/// Unlike a lookup by path, this does not resolve the directory again for each entry.
fn read_entry_metadata(entries: &[(OsString, DirEntry)]) -> Vec<io::Result<Metadata>> {
    if entries.len() < MIN_PARALLEL_ENTRIES {
        return entries.iter().map(|(_, entry)| entry.metadata()).collect();
    }
    cpu::collect(entries.par_iter().map(|(_, entry)| entry.metadata()))
}

/// Counts the components of `path` other than `.` and the root.
fn count_names(path: &Path) -> usize {
    let is_name =
        |component: &Component| matches!(component, Component::Normal(_) | Component::ParentDir);
    path.components().filter(is_name).count()
}

fn get_file_name(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}
