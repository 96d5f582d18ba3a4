//! Evidence of whether a file with a loaded file's content is a copy of that file.
//!
//! Equal content alone proves nothing: two days, or two stores, may deliver the same rows.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::path::Path;

use tunnel_formats::input::ListedFile;
use tunnel_types::Result;

use super::recorded::{DirectoryPair, RecordedFiles};

/// Compares a recorded directory with a listed one, once for each pair.
pub(super) struct DirectoryComparer<'a> {
    entries: &'a HashMap<String, String>,
    sorted_locations: OnceCell<Vec<&'a str>>,
    is_distinct_by_pair: HashMap<DirectoryPair<'a>, bool>,
    lacks_files_by_pair: HashMap<DirectoryPair<'a>, bool>,
}

impl<'a> DirectoryComparer<'a> {
    /// `entries` are those of the load record.
    pub(super) fn new(entries: &'a HashMap<String, String>) -> Self {
        Self {
            entries,
            sorted_locations: OnceCell::new(),
            is_distinct_by_pair: HashMap::new(),
            lacks_files_by_pair: HashMap::new(),
        }
    }

    /// Returns whether one relative path was loaded from each of the `directories`.
    pub(super) fn are_distinct(&mut self, directories: DirectoryPair<'a>) -> bool {
        if let Some(&is_distinct) = self.is_distinct_by_pair.get(&directories) {
            return is_distinct;
        }
        let (recorded, listed) = directories;
        let is_distinct = self
            .list_suffixes(listed)
            .any(|suffix| self.entries.contains_key(&format!("{recorded}{suffix}")));
        self.is_distinct_by_pair.insert(directories, is_distinct);
        is_distinct
    }

    /// Returns whether the listed directory lacks a loaded file that the recorded one has on this
    /// machine, and so is not a copy of it. Blocks the calling thread.
    pub(super) fn lacks_loaded_files(&mut self, directories: DirectoryPair<'a>) -> bool {
        if let Some(&lacks_files) = self.lacks_files_by_pair.get(&directories) {
            return lacks_files;
        }
        let (recorded, listed) = directories;
        let has_file = |root: &str, suffix: &str| Path::new(&format!("{root}{suffix}")).exists();
        let lacks_files = self
            .list_suffixes(recorded)
            .any(|suffix| has_file(recorded, suffix) && !has_file(listed, suffix));
        self.lacks_files_by_pair.insert(directories, lacks_files);
        lacks_files
    }

    /// Returns what follows `directory` in the location of each recorded file below it.
    fn list_suffixes(&self, directory: &str) -> impl Iterator<Item = &'a str> {
        let locations = self.sorted_locations.get_or_init(|| {
            let mut locations = Vec::from_iter(self.entries.keys().map(String::as_str));
            locations.sort_unstable();
            locations
        });
        let prefix = format!("{directory}/");
        let start_index = locations.partition_point(|location| *location < prefix.as_str());
        locations[start_index..]
            .iter()
            .take_while(move |location| location.starts_with(&prefix))
            .map(|location| &location[directory.len()..])
    }
}

/// Returns the original's location for each of the hashed `files` that looks like the result of
/// `cp -p`: it has the content and the modification time of a loaded file on this machine, and was
/// created after that time. Blocks the calling thread.
pub(super) fn find_preserved_copies<'a>(
    files: impl Iterator<Item = &'a ListedFile>,
    record: &RecordedFiles<'a>,
) -> Result<HashMap<&'a str, &'a str>> {
    let find_preserved_time = |file: &'a ListedFile| {
        let metadata = file.canonical_path()?.metadata().ok()?;
        let modified = metadata.modified().ok()?;
        let key = (file.get_fingerprint().content_hash?, modified);
        (metadata.created().ok()? > modified).then_some((file.location(), key))
    };
    let candidates: Vec<_> = files.filter_map(find_preserved_time).collect();
    if candidates.is_empty() {
        return Ok(HashMap::new());
    }
    let hashes: HashSet<_> = candidates.iter().map(|(_, (hash, _))| *hash).collect();
    let mut originals = HashMap::new();
    for recorded in record.list_files() {
        let recorded = recorded?;
        if let Some(hash) = recorded.fingerprint.content_hash
            && hashes.contains(&hash)
            && let Ok(metadata) = Path::new(recorded.location).metadata()
            && let Ok(modified) = metadata.modified()
        {
            originals.insert((hash, modified), recorded.location);
        }
    }
    let copies = candidates.into_iter();
    let copies = copies.filter_map(|(location, key)| Some((location, *originals.get(&key)?)));
    Ok(copies.collect())
}
