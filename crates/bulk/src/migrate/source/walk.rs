//! Walks a directory tree without following symbolic links.

use std::fs::{self, Metadata};
use std::io;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::migrate::names::RECORDS_DIRECTORY;

pub(crate) enum SourceEntry {
    File(Metadata),
    /// A directory at the owner depth, which the walk does not enter.
    OwnerDirectory,
    Symlink,
    /// An entry without data, and the reason to report.
    Skipped(&'static str),
    /// An entry that may have data but cannot be copied, and the reason to report.
    Failed(String),
}

impl SourceEntry {
    fn from_io_error(cause: &io::Error) -> Self {
        Self::Failed(format!("it cannot be read: {cause}"))
    }
}

/// Visits every entry below `root` with its relative path, until `visit` breaks.
///
/// With an `owner_depth`, `root` is the top of the tree, and directories at that depth are visited
/// instead of entered.
pub(crate) fn walk_directory(
    root: &Path,
    owner_depth: Option<usize>,
    visit: impl FnMut(String, SourceEntry) -> ControlFlow<()>,
) {
    let mut walker = Walker {
        root,
        owner_depth,
        visit,
        pending_directories: vec![PendingDirectory {
            prefix: String::new(),
            entry_depth: 1,
        }],
    };
    while let Some(directory) = walker.pending_directories.pop()
        && walker.visit_directory(&directory).is_continue()
    {}
}

struct PendingDirectory {
    /// The relative path with a trailing `/`, or empty for the root.
    prefix: String,
    /// The depth of the directory's entries, from 1.
    entry_depth: usize,
}

struct Walker<'a, F> {
    root: &'a Path,
    owner_depth: Option<usize>,
    visit: F,
    pending_directories: Vec<PendingDirectory>,
}

impl<F: FnMut(String, SourceEntry) -> ControlFlow<()>> Walker<'_, F> {
    fn visit_directory(&mut self, directory: &PendingDirectory) -> ControlFlow<()> {
        let path = directory.prefix.trim_end_matches('/');
        let is_root = directory.prefix.is_empty();
        let entries = match fs::read_dir(self.root.join(&directory.prefix)) {
            Ok(entries) => entries,
            // A missing root may be an unmounted disk, and must not look like an empty owner.
            Err(cause) if is_deleted(&cause) && !is_root => return ControlFlow::Continue(()),
            Err(cause) => return (self.visit)(path.into(), SourceEntry::from_io_error(&cause)),
        };
        let mut is_empty = true;
        for entry in entries {
            is_empty = false;
            match entry {
                Ok(entry) => self.visit_entry(directory, &entry)?,
                Err(cause) => return (self.visit)(path.into(), SourceEntry::from_io_error(&cause)),
            }
        }
        let is_top_of_tree = is_root && self.owner_depth.is_some();
        if is_empty && !is_top_of_tree {
            (self.visit)(
                path.into(),
                SourceEntry::Skipped("it is an empty directory"),
            )?;
        }
        ControlFlow::Continue(())
    }

    fn visit_entry(&mut self, parent: &PendingDirectory, entry: &fs::DirEntry) -> ControlFlow<()> {
        let file_name = entry.file_name();
        let Some(name) = file_name.to_str() else {
            let path = format!("{}{}", parent.prefix, file_name.as_bytes().escape_ascii());
            let reason = "its name is not UTF-8, which keys require; rename it";
            return (self.visit)(path, SourceEntry::Failed(reason.into()));
        };
        let path = [&parent.prefix, name].concat();
        let source_entry = match entry.metadata() {
            _ if self.owner_depth.is_some() && path == RECORDS_DIRECTORY => {
                SourceEntry::Skipped("it contains the records of an earlier migration")
            }
            Ok(metadata) if metadata.is_file() => SourceEntry::File(metadata),
            Ok(metadata) if metadata.is_symlink() => SourceEntry::Symlink,
            Ok(metadata) if !metadata.is_dir() => {
                SourceEntry::Skipped("it is a pipe, socket or device")
            }
            Ok(_) if self.owner_depth == Some(parent.entry_depth) => SourceEntry::OwnerDirectory,
            Ok(_) => {
                self.pending_directories.push(PendingDirectory {
                    prefix: path + "/",
                    entry_depth: parent.entry_depth + 1,
                });
                return ControlFlow::Continue(());
            }
            Err(cause) if is_deleted(&cause) => return ControlFlow::Continue(()),
            Err(cause) => SourceEntry::from_io_error(&cause),
        };
        (self.visit)(path, source_entry)
    }
}

/// Whether the entry was deleted or replaced after its parent was listed.
fn is_deleted(cause: &io::Error) -> bool {
    matches!(
        cause.kind(),
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_entries(root: &Path, owner_depth: Option<usize>) -> Vec<String> {
        let mut entries = Vec::new();
        walk_directory(root, owner_depth, |path, entry| {
            let kind = match entry {
                SourceEntry::File(_) => "file",
                SourceEntry::OwnerDirectory => "owner",
                SourceEntry::Symlink => "link",
                SourceEntry::Skipped(_) => "skipped",
                SourceEntry::Failed(_) => "failed",
            };
            entries.push(format!("{path}:{kind}"));
            ControlFlow::Continue(())
        });
        entries.sort();
        entries
    }

    #[test]
    fn walk_stops_at_owners_and_follows_no_link() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path();
        fs::create_dir_all(root.join("a/ann/empty")).unwrap();
        fs::create_dir_all(root.join(".tunnel-migrate/switched")).unwrap();
        fs::write(root.join("a/ann/photo"), "").unwrap();
        fs::write(root.join("a/notes"), "").unwrap();
        std::os::unix::fs::symlink("..", root.join("a/ann/up")).unwrap();
        assert_eq!(
            list_entries(root, Some(2)),
            [".tunnel-migrate:skipped", "a/ann:owner", "a/notes:file"]
        );
        assert_eq!(
            list_entries(&root.join("a/ann"), None),
            ["empty:skipped", "photo:file", "up:link"]
        );
    }

    #[test]
    fn missing_root_is_a_failure() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path();
        assert_eq!(list_entries(&root.join("absent"), None), [":failed"]);
        assert_eq!(list_entries(root, None), [":skipped"]);
        assert!(list_entries(root, Some(1)).is_empty());
    }
}
