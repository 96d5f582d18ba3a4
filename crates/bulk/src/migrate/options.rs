//! Options of a tree migration, and their validation.

use std::path::{Path, PathBuf};

use tunnel_jobs::{Job, MessageRenderer};
use tunnel_types::{Error, Result, bail, format_name};

use super::hooks::Hooks;
use super::layout::{DEFAULT_KEY_LAYOUT, KeyLayout};
use super::paths::{MigrationPaths, resolve_path};
use super::report::EntryStatus;
use super::source::SourceEntry;

/// The maximum of [`MigrationOptions::worker_count`].
pub const MAX_WORKER_COUNT: usize = 1024;
/// The maximum of [`MigrationOptions::owner_depth`].
pub const MAX_OWNER_DEPTH: usize = 32;
/// The maximum of [`MigrationOptions::owner_concurrency`].
pub const MAX_OWNER_CONCURRENCY: usize = 128;

/// Options of [`migrate_tree`](super::migrate_tree).
#[derive(Clone)]
pub struct MigrationOptions {
    /// The journal that all runs with the same source and destination share.
    pub journal_directory: PathBuf,
    /// Without hooks, files are copied and no owner is switched.
    pub hooks: Option<Hooks>,
    /// The depth of the owners' directories, from 1. An owner's name is its relative path.
    pub owner_depth: usize,
    /// The owners to migrate. By default, all.
    pub owners: Option<Vec<String>>,
    /// A template for destination keys, such as [`DEFAULT_KEY_LAYOUT`].
    pub key_layout: String,
    /// Replaces objects with different content that this migration did not write.
    pub overwrite: bool,
    /// Switches owners that contain symbolic links, which are never copied.
    pub skip_links: bool,
    /// Treats files as deleted even if their owner has none left, or their file system is unmounted.
    pub allow_empty: bool,
    /// The number of files that are copied concurrently.
    pub worker_count: usize,
    /// The number of owners in progress, and therefore the maximum that are locked at once.
    pub owner_concurrency: usize,
    /// A bandwidth limit.
    pub max_bytes_per_second: Option<u64>,
    /// Writes nothing and runs no hook.
    pub dry_run: bool,
    /// Converts the reasons of reported entries to the caller's parameter syntax.
    pub render_message: Option<MessageRenderer>,
    /// Progress, cancellation, and the job journal that receives the report file.
    pub job: Job,
}

impl MigrationOptions {
    /// Validates the options without writing anything.
    ///
    /// # Errors
    ///
    /// `Invalid` if a number is out of range, a hook or the owner list is empty, the key layout is
    /// malformed, or the journal is inside the source.
    pub fn validate(&self, paths: &MigrationPaths) -> Result<()> {
        validate_range("owner_depth", self.owner_depth, MAX_OWNER_DEPTH)?;
        validate_range("workers", self.worker_count, MAX_WORKER_COUNT)?;
        validate_range(
            "owners_at_once",
            self.owner_concurrency,
            MAX_OWNER_CONCURRENCY,
        )?;
        if let Some(hooks) = &self.hooks {
            hooks.validate()?;
        }
        if self.owners.as_ref().is_some_and(Vec::is_empty) {
            bail!(Invalid, "the list of owners is empty; name at least one");
        }
        if resolve_path(&self.journal_directory)?.starts_with(&paths.source) {
            bail!(
                Invalid,
                "the history directory is inside the source, which is never modified; choose another `history_dir`"
            );
        }
        KeyLayout::parse(&self.key_layout, self.owner_depth).map(drop)
    }

    /// Returns the hooks unless this is a dry run.
    pub(super) fn get_active_hooks(&self) -> Option<&Hooks> {
        self.hooks.as_ref().filter(|_| !self.dry_run)
    }

    /// Whether files above the owner depth are copied.
    pub(super) fn includes_root_files(&self) -> bool {
        self.hooks.is_none() && self.owners.is_none() && self.key_layout == DEFAULT_KEY_LAYOUT
    }

    /// Returns the status and reason to report for an entry that is not copied.
    pub(super) fn classify_uncopied_entry(
        &self,
        entry: SourceEntry,
    ) -> Option<(EntryStatus, String)> {
        Some(match entry {
            SourceEntry::OwnerDirectory => return None,
            SourceEntry::Failed(reason) => (EntryStatus::Failed, reason),
            SourceEntry::Skipped(reason) => (EntryStatus::Skipped, reason.into()),
            SourceEntry::File(_) => (EntryStatus::Skipped, "it is above the owner depth".into()),
            // The application may serve the link's target, and could not after the switch.
            SourceEntry::Symlink if self.hooks.is_some() && !self.skip_links => (
                EntryStatus::Failed,
                "it is a symbolic link; replace it, or pass `skip_links`".into(),
            ),
            SourceEntry::Symlink => (EntryStatus::Skipped, "it is a symbolic link".into()),
        })
    }
}

fn validate_range(parameter: &str, value: usize, max: usize) -> Result<()> {
    if !(1..=max).contains(&value) {
        bail!(
            Invalid,
            "`{parameter}` must be from 1 to {max}, but is {value}"
        );
    }
    Ok(())
}

/// Combines owner names with those in a file, one per line, for [`MigrationOptions::owners`].
///
/// # Errors
///
/// `Storage` if the file cannot be read. `Invalid` if there is a file but no name, which would
/// otherwise select every owner.
pub fn collect_owners(names: &[String], owners_file: Option<&Path>) -> Result<Option<Vec<String>>> {
    let mut owners: Vec<_> = names
        .iter()
        .map(|name| name.trim_end_matches('/').to_owned())
        .collect();
    if let Some(path) = owners_file {
        let text = std::fs::read_to_string(path).map_err(|cause| {
            Error::io(path.display(), cause).with_context("cannot read `owners_from`")
        })?;
        let lines = text.lines().filter(|line| !line.is_empty());
        owners.extend(lines.map(String::from));
        if owners.is_empty() {
            bail!(
                Invalid,
                "{} names no owner; write one name per line",
                format_name(path.display())
            );
        }
    }
    Ok((!owners.is_empty()).then_some(owners))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tunnel_types::ErrorKind;

    use super::*;

    fn make_options() -> MigrationOptions {
        MigrationOptions {
            journal_directory: "/nonexistent/journal".into(),
            hooks: Some(Hooks {
                lock: ":".into(),
                switch: ":".into(),
                unlock: ":".into(),
                timeout: Duration::from_secs(1),
            }),
            owner_depth: 1,
            owners: None,
            key_layout: DEFAULT_KEY_LAYOUT.into(),
            overwrite: false,
            skip_links: false,
            allow_empty: false,
            worker_count: MAX_WORKER_COUNT,
            owner_concurrency: 1,
            max_bytes_per_second: None,
            dry_run: false,
            render_message: None,
            job: Job::default(),
        }
    }

    #[test]
    fn invalid_options_are_rejected() {
        let paths = MigrationPaths::resolve(Path::new("/nonexistent/from"), "s3://b").unwrap();
        assert_eq!(make_options().validate(&paths), Ok(()));
        let assert_rejected = |expected_text, modify: fn(&mut MigrationOptions)| {
            let mut options = make_options();
            modify(&mut options);
            let error = options.validate(&paths).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid);
            assert!(error.message().contains(expected_text), "{error}");
        };
        assert_rejected("`workers`", |options| options.worker_count += 1);
        assert_rejected("`owner_depth`", |options| options.owner_depth = 0);
        assert_rejected("`owners_at_once`", |options| options.owner_concurrency = 0);
        assert_rejected("list of owners", |options| options.owners = Some(vec![]));
        assert_rejected("{path}", |options| options.key_layout = "{owner}".into());
        assert_rejected("`history_dir`", |options| {
            options.journal_directory = "/nonexistent/from/journal".into();
        });
        assert_rejected("a hook is empty", |options| {
            options.hooks.as_mut().unwrap().switch = " ".into();
        });
        assert_rejected("`hook_timeout`", |options| {
            options.hooks.as_mut().unwrap().timeout = Duration::ZERO;
        });
    }

    #[test]
    fn symbolic_link_blocks_a_switch_unless_skipped() {
        let classify_link = |options: &MigrationOptions| {
            let (status, _) = options
                .classify_uncopied_entry(SourceEntry::Symlink)
                .unwrap();
            status
        };
        let mut options = make_options();
        assert_eq!(classify_link(&options), EntryStatus::Failed);
        options.skip_links = true;
        assert_eq!(classify_link(&options), EntryStatus::Skipped);
        options.skip_links = false;
        options.hooks = None;
        assert_eq!(classify_link(&options), EntryStatus::Skipped);
    }

    #[test]
    fn empty_owners_file_does_not_select_every_owner() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(collect_owners(&[], None), Ok(None));
        let error = collect_owners(&[], Some(file.path())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        std::fs::write(file.path(), "bob\r\n\ncy\n").unwrap();
        let owners = collect_owners(&["ann/".into()], Some(file.path()));
        assert_eq!(owners.unwrap().unwrap(), ["ann", "bob", "cy"]);
    }
}
