//! The files in a table's load record, indexed to find a listed file under another path.
//!
//! A file is recorded under its canonical path or its URL. A URL is the same on every machine. A
//! path is not, so a local file also matches a record that has the same path below its directory.

use std::collections::HashMap;

use tunnel_formats::input::{FileFingerprint, ListedFile};
use tunnel_types::{Result, bail, quote_text};

/// The name of the load record that lists a table's loaded files.
pub(super) const RECORD_NAME: &str = "files";

#[derive(Clone, Copy)]
pub(super) struct RecordedFile<'a> {
    pub(super) location: &'a str,
    pub(super) fingerprint: FileFingerprint,
}

impl RecordedFile<'_> {
    pub(super) fn has_same_content(&self, file: &ListedFile) -> bool {
        let actual = file.get_fingerprint();
        actual.size_bytes == self.fingerprint.size_bytes
            && actual.content_hash.is_some()
            && actual.content_hash == self.fingerprint.content_hash
    }
}

/// The recorded and the listed path of one directory.
pub(super) type DirectoryPair<'a> = (&'a str, &'a str);

pub(super) struct RecordedFiles<'a> {
    /// The text of each fingerprint, by location.
    entries: &'a HashMap<String, String>,
    /// By a depth and the suffix of that depth, for the indexed files only.
    by_relative_path: HashMap<(usize, &'a str), Vec<RecordedFile<'a>>>,
    /// For the indexed files only.
    by_inode_hash: HashMap<u64, Vec<RecordedFile<'a>>>,
}

impl<'a> RecordedFiles<'a> {
    pub(super) fn new(entries: &'a HashMap<String, String>) -> Self {
        Self {
            entries,
            by_relative_path: HashMap::new(),
            by_inode_hash: HashMap::new(),
        }
    }

    pub(super) fn find_by_location(&self, location: &str) -> Result<Option<RecordedFile<'a>>> {
        let entry = self.entries.get_key_value(location);
        entry
            .map(|(location, text)| parse_entry(location, text))
            .transpose()
    }

    pub(super) fn list_files(&self) -> impl Iterator<Item = Result<RecordedFile<'a>>> + use<'a> {
        let entries = self.entries.iter();
        entries.map(|(location, text)| parse_entry(location, text))
    }

    /// Returns whether an indexed file has the relative path of a recorded one.
    pub(super) fn has_relative_path_match(&self) -> bool {
        let mut matches = self.by_relative_path.values();
        matches.any(|files| !files.is_empty())
    }

    /// Prepares the lookups under other paths for `files`, in one pass over the record.
    pub(super) fn index_for(&mut self, files: impl Iterator<Item = &'a ListedFile>) -> Result<()> {
        let mut depths = Vec::new();
        for file in files {
            let fingerprint = file.get_fingerprint();
            // An object has no inode, and matches only by its URL.
            if let Some(inode_hash) = fingerprint.inode_hash {
                let key = build_path_key(file.location(), fingerprint.depth);
                self.by_relative_path.entry(key).or_default();
                self.by_inode_hash.entry(inode_hash).or_default();
                depths.push(fingerprint.depth);
            }
        }
        depths.sort_unstable();
        depths.dedup();
        if depths.is_empty() {
            return Ok(());
        }
        for recorded in self.list_files() {
            let recorded = recorded?;
            let Some(inode_hash) = recorded.fingerprint.inode_hash else {
                continue;
            };
            if let Some(matches) = self.by_inode_hash.get_mut(&inode_hash) {
                matches.push(recorded);
            }
            for &depth in &depths {
                if let Some(matches) = self
                    .by_relative_path
                    .get_mut(&build_path_key(recorded.location, depth))
                {
                    matches.push(recorded);
                }
            }
        }
        for matches in self.by_relative_path.values_mut() {
            matches.sort_unstable_by_key(|recorded| recorded.location);
        }
        Ok(())
    }

    /// Returns the records that would be `file` if its directory had another mount point.
    pub(super) fn list_by_relative_path(
        &self,
        file: &'a ListedFile,
    ) -> impl Iterator<Item = (RecordedFile<'a>, DirectoryPair<'a>)> {
        let fingerprint = file.get_fingerprint();
        let key = build_path_key(file.location(), fingerprint.depth);
        let matches = fingerprint
            .inode_hash
            .and_then(|_| self.by_relative_path.get(&key));
        matches.into_iter().flatten().filter_map(move |&recorded| {
            let depth = fingerprint.depth.max(recorded.fingerprint.depth);
            Some((
                recorded,
                match_relative_paths(recorded.location, file.location(), depth)?,
            ))
        })
    }

    /// Returns the record of `file` from before it was renamed within its file system.
    pub(super) fn find_renamed(&self, file: &ListedFile) -> Option<RecordedFile<'a>> {
        let matches = self
            .by_inode_hash
            .get(&file.get_fingerprint().inode_hash?)?;
        matches
            .iter()
            .copied()
            .find(|recorded| recorded.has_same_content(file))
    }
}

fn parse_entry<'a>(location: &'a str, text: &str) -> Result<RecordedFile<'a>> {
    let Some(fingerprint) = FileFingerprint::parse(text) else {
        bail!(
            Unsupported,
            "the load record {RECORD_NAME} describes {} as {}, which this version cannot read; upgrade Tunnel, or forget that file to load it again",
            quote_text(location),
            quote_text(text)
        );
    };
    Ok(RecordedFile {
        location,
        fingerprint,
    })
}

fn build_path_key(location: &str, depth: usize) -> (usize, &str) {
    (depth, split_location(location, depth).1)
}

/// Splits `location` before its file name and the `depth` directories above it.
fn split_location(location: &str, depth: usize) -> (&str, &str) {
    let slash = location.rmatch_indices('/').nth(depth);
    location.split_at(slash.map_or(0, |(offset, _)| offset))
}

/// Returns the directories that remain, if both paths end in the same file name and `depth`
/// directories. Directories that set different partition values, or are named after different
/// dates, are never one directory.
fn match_relative_paths<'a>(
    recorded: &'a str,
    listed: &'a str,
    depth: usize,
) -> Option<DirectoryPair<'a>> {
    let (recorded_root, recorded_suffix) = split_location(recorded, depth);
    let (listed_root, listed_suffix) = split_location(listed, depth);
    let has_same_partitions = std::iter::zip(recorded_root.rsplit('/'), listed_root.rsplit('/'))
        .take_while(|(left, right)| left.contains('=') && right.contains('='))
        .all(|(left, right)| left == right);
    let dates = find_trailing_date(recorded_root).zip(find_trailing_date(listed_root));
    let has_other_date = dates.is_some_and(|(left, right)| left != right);
    (recorded_suffix == listed_suffix && has_same_partitions && !has_other_date)
        .then_some((recorded_root, listed_root))
}

/// Returns the digits of the date, with any time, in which `directory` ends, as `/2025/03/01` and
/// `/export_20250301T09` do.
fn find_trailing_date(directory: &str) -> Option<String> {
    let is_date_part = |character: char| character.is_ascii_digit() || "/-_.:T".contains(character);
    let suffix = &directory[directory.trim_end_matches(is_date_part).len()..];
    let numbers = suffix.split(|character: char| !character.is_ascii_digit());
    let digits: String = numbers
        .skip_while(|number| number.len() < 4 || !number.starts_with("20"))
        .collect();
    let is_month = ("01"..="12").contains(&digits.get(4..6)?);
    let is_day = ("01"..="31").contains(&digits.get(6..8)?);
    (is_month && is_day).then_some(digits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_match_below_their_directories() {
        assert_eq!(
            match_relative_paths("/mnt/in/a/x.csv", "/data/a/x.csv", 1),
            Some(("/mnt/in", "/data"))
        );
        assert_eq!(match_relative_paths("/in/a/x.csv", "/in/b/x.csv", 1), None);
        assert_eq!(match_relative_paths("/x.csv", "/in/a/x.csv", 5), None);
    }

    #[test]
    fn different_dates_never_match() {
        for (recorded, listed, is_match) in [
            ("/in/2025-03-01/x", "/in/2025-03-02/x", false),
            ("/v2/2025/03/01/x", "/v2/2025/03/02/x", false),
            ("/in/day_20250301T09/x", "/in/day_20250301T10/x", false),
            ("/nfs1/2025-03-01/x", "/nfs2/2025-03-01/x", true),
            ("/in/2025-03-01/x", "/mnt/x", true),
            ("/mnt/1/x", "/mnt/2/x", true),
            ("/job-20991401/x", "/job-20991402/x", true),
        ] {
            let directories = match_relative_paths(recorded, listed, 0);
            assert_eq!(directories.is_some(), is_match, "{recorded} {listed}");
        }
    }

    #[test]
    fn different_partitions_never_match() {
        assert!(match_relative_paths("/a/d=1/h=1/x.csv", "/b/d=1/h=1/x.csv", 0).is_some());
        assert!(match_relative_paths("/a/d=1/h=1/x.csv", "/a/d=2/h=1/x.csv", 0).is_none());
    }
}
