//! Decides, for each listed file, whether it is loaded, new, changed, ambiguous or incomplete.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tunnel_formats::input::{FileFingerprint, ListedFile};
use tunnel_types::Result;

use super::copies::{DirectoryComparer, find_preserved_copies};
use super::incomplete::{DeferralReason, IncompleteFileDetector};
use super::recorded::{DirectoryPair, RecordedFile, RecordedFiles};
use crate::transfer::upload::changed_file_policy::ChangedFilePolicy;

/// The number of files that are read concurrently to hash them.
const MAX_HASHING_THREADS: usize = 8;

/// Files are indexes in the listing.
#[derive(Default)]
pub(super) struct LoadPlan {
    /// The files to load, in listing order, each with the location to record it under.
    pub(super) pending_files: Vec<(usize, String)>,
    /// The number of files that earlier runs loaded.
    pub(super) loaded_file_count: usize,
    /// Current fingerprints of loaded files, by location, with which later runs need not read them.
    pub(super) refreshed_entries: Vec<(String, FileFingerprint)>,
    /// The loaded files whose content shows that they have another path now, with the recorded one.
    pub(super) moved_files: Vec<(usize, String)>,
    /// The loaded files whose content has changed, with the recorded location.
    pub(super) changed_files: Vec<(usize, String)>,
    /// The files that may be either new or copies of loaded ones, with the recorded location.
    pub(super) ambiguous_files: Vec<(usize, String)>,
    pub(super) deferred_files: Vec<(usize, DeferralReason)>,
}

#[derive(Clone, Copy)]
pub(super) struct PlanOptions {
    pub(super) changed_files: ChangedFilePolicy,
    pub(super) min_age: Option<Duration>,
}

/// A listed file that is not classified yet.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    index: usize,
    file: &'a ListedFile,
    /// The record that has the file's own location.
    recorded: Option<RecordedFile<'a>>,
}

/// Compares `files` with the `entries` of the load record. It reads only the files whose metadata
/// matches no entry. Blocks the calling thread.
pub(super) fn plan_load(
    files: &[ListedFile],
    entries: &HashMap<String, String>,
    options: PlanOptions,
    cancellation: &CancellationToken,
) -> Result<LoadPlan> {
    let mut planner = Planner {
        options,
        cancellation,
        record: RecordedFiles::new(entries),
        detector: IncompleteFileDetector::new(options.min_age),
        claimed_locations: HashSet::new(),
        moved_directories: HashSet::new(),
        comparer: DirectoryComparer::new(entries),
        possible_originals: HashMap::new(),
        plan: LoadPlan::default(),
    };
    let mut candidates = planner.match_by_location(files)?;
    planner
        .record
        .index_for(candidates.iter().map(|candidate| candidate.file))?;
    if planner.record.has_relative_path_match() {
        let locations = files.iter().map(ListedFile::location);
        planner.claimed_locations.extend(locations);
    }
    candidates.retain(|&candidate| !planner.match_by_version(candidate));
    candidates.retain(|&candidate| {
        candidate.recorded.is_some() || !planner.defer_if_incomplete(candidate)
    });
    planner.hash_candidates(&mut candidates)?;
    candidates.retain(|&candidate| !planner.match_by_content(candidate));
    let unmatched_files = candidates.iter().map(|candidate| candidate.file);
    let copies = find_preserved_copies(unmatched_files, &planner.record)?;
    planner.possible_originals.extend(copies);
    for candidate in candidates {
        planner.add_unmatched(candidate)?;
    }
    Ok(planner.plan)
}

struct Planner<'a> {
    options: PlanOptions,
    cancellation: &'a CancellationToken,
    record: RecordedFiles<'a>,
    detector: IncompleteFileDetector,
    /// The locations that a listed file has or has matched. Each record stands for one file.
    claimed_locations: HashSet<&'a str>,
    /// The directories in which a file has matched under another mount point.
    moved_directories: HashSet<DirectoryPair<'a>>,
    comparer: DirectoryComparer<'a>,
    /// By the location of a listed file, that of the loaded file of which it may be a copy.
    possible_originals: HashMap<&'a str, &'a str>,
    plan: LoadPlan,
}

impl<'a> Planner<'a> {
    /// Returns the files whose location and metadata do not prove that they are loaded.
    fn match_by_location(&mut self, files: &'a [ListedFile]) -> Result<Vec<Candidate<'a>>> {
        let mut candidates = Vec::new();
        for (index, file) in files.iter().enumerate() {
            let recorded = self.record.find_by_location(file.location())?;
            if recorded.is_some_and(|recorded| file.has_version(&recorded.fingerprint)) {
                self.plan.loaded_file_count += 1;
            } else {
                candidates.push(Candidate {
                    index,
                    file,
                    recorded,
                });
            }
        }
        Ok(candidates)
    }

    /// Returns whether the file has the metadata of a record under another mount point.
    fn match_by_version(&mut self, candidate: Candidate<'a>) -> bool {
        let has_version =
            |recorded: &RecordedFile| candidate.file.has_version(&recorded.fingerprint);
        let matches = self.list_unclaimed_matches(candidate, has_version);
        let Some(&(recorded, directories)) = matches.first() else {
            return false;
        };
        self.claim_record(recorded, directories);
        self.plan.loaded_file_count += 1;
        true
    }

    /// Returns whether the file is a loaded one that was touched, copied or renamed.
    fn match_by_content(&mut self, candidate: Candidate<'a>) -> bool {
        let file = candidate.file;
        let has_same_content = |recorded: &RecordedFile| recorded.has_same_content(file);
        let same_file = candidate.recorded.filter(has_same_content);
        let same_file = same_file.or_else(|| self.claim_by_content(candidate));
        let Some(recorded) = same_file.or_else(|| self.record.find_renamed(file)) else {
            return false;
        };
        if recorded.location != file.location() {
            self.plan
                .moved_files
                .push((candidate.index, recorded.location.into()));
        }
        // Only a new name gets its own entry, so that the record does not grow with each mount point.
        let location = same_file.map_or(file.location(), |recorded| recorded.location);
        self.plan
            .refreshed_entries
            .push((location.into(), file.get_fingerprint()));
        self.plan.loaded_file_count += 1;
        true
    }

    /// Returns the record that has the file's content and relative path, if its directory may be the
    /// listed one under another mount point.
    fn claim_by_content(&mut self, candidate: Candidate<'a>) -> Option<RecordedFile<'a>> {
        let file = candidate.file;
        let has_same_content = |recorded: &RecordedFile| recorded.has_same_content(file);
        for (recorded, directories) in self.list_unclaimed_matches(candidate, has_same_content) {
            if !self.moved_directories.contains(&directories) {
                if self.comparer.are_distinct(directories) {
                    continue;
                }
                if Path::new(recorded.location).exists()
                    && self.comparer.lacks_loaded_files(directories)
                {
                    self.possible_originals
                        .insert(file.location(), recorded.location);
                    continue;
                }
            }
            self.claim_record(recorded, directories);
            return Some(recorded);
        }
        None
    }

    /// Returns the records that have the relative path of a file with no record of its own.
    fn list_unclaimed_matches(
        &self,
        candidate: Candidate<'a>,
        is_match: impl Fn(&RecordedFile) -> bool,
    ) -> Vec<(RecordedFile<'a>, DirectoryPair<'a>)> {
        if candidate.recorded.is_some() {
            return Vec::new();
        }
        let matches = self.record.list_by_relative_path(candidate.file);
        let matches = matches.filter(|(recorded, _)| {
            is_match(recorded) && !self.claimed_locations.contains(recorded.location)
        });
        matches.collect()
    }

    fn claim_record(&mut self, recorded: RecordedFile<'a>, directories: DirectoryPair<'a>) {
        self.claimed_locations.insert(recorded.location);
        self.moved_directories.insert(directories);
    }

    fn defer_if_incomplete(&mut self, candidate: Candidate) -> bool {
        let reason = self.detector.find_reason(candidate.file);
        self.plan
            .deferred_files
            .extend(reason.map(|reason| (candidate.index, reason)));
        reason.is_some()
    }

    fn needs_hash(&self, candidate: &Candidate) -> bool {
        let fingerprint = candidate.file.get_fingerprint();
        let may_be_unchanged = candidate
            .recorded
            .is_some_and(|recorded| recorded.fingerprint.size_bytes == fingerprint.size_bytes);
        let may_be_loaded =
            candidate.recorded.is_none() || self.options.changed_files == ChangedFilePolicy::Reload;
        // An object is hashed while it is loaded.
        may_be_unchanged || may_be_loaded && candidate.file.canonical_path().is_some()
    }

    /// Hashes the candidates that need it, and defers those that no longer are as they were listed.
    fn hash_candidates(&mut self, candidates: &mut Vec<Candidate<'a>>) -> Result<()> {
        let files = candidates
            .iter()
            .filter(|candidate| self.needs_hash(candidate));
        let files: Vec<_> = files.map(|candidate| candidate.file).collect();
        hash_files(&files, self.cancellation)?;
        let unstable = candidates.extract_if(.., |candidate| candidate.file.has_changed());
        let deferrals =
            unstable.map(|candidate| (candidate.index, DeferralReason::ChangedDuringRun));
        self.plan.deferred_files.extend(deferrals);
        Ok(())
    }

    /// Adds a file that matches no record: a new one, a possible copy, or one that has changed.
    fn add_unmatched(&mut self, candidate: Candidate<'a>) -> Result<()> {
        let Candidate { index, file, .. } = candidate;
        if candidate.recorded.is_none()
            && let Some(&location) = self.possible_originals.get(file.location())
        {
            if self.options.changed_files == ChangedFilePolicy::Reload {
                self.plan
                    .pending_files
                    .push((index, file.location().into()));
            }
            self.plan.ambiguous_files.push((index, location.into()));
            return Ok(());
        }
        let original = match candidate.recorded {
            Some(recorded) => Some(recorded),
            None => self.find_original(file)?,
        };
        let Some(RecordedFile { location, .. }) = original else {
            self.plan
                .pending_files
                .push((index, file.location().into()));
            return Ok(());
        };
        self.claimed_locations.insert(location);
        if self.options.changed_files == ChangedFilePolicy::Reload {
            if self.defer_if_incomplete(candidate) {
                return Ok(());
            }
            self.plan.pending_files.push((index, location.into()));
        }
        self.plan.changed_files.push((index, location.into()));
        Ok(())
    }

    /// Returns the record under another mount point of which `file` may be a later version.
    ///
    /// Two directories may also just use the same names. That is assumed if each has loaded a file of
    /// one name, or if one of the recorded files is on this machine too, no other file of the two
    /// directories matches, and `file` does not start with a recorded file's content.
    fn find_original(&mut self, file: &'a ListedFile) -> Result<Option<RecordedFile<'a>>> {
        let mut is_name_reused = false;
        let mut unclaimed = Vec::new();
        for (recorded, directories) in self.record.list_by_relative_path(file) {
            is_name_reused = is_name_reused || Path::new(recorded.location).exists();
            if self.claimed_locations.contains(recorded.location) {
                continue;
            }
            if self.moved_directories.contains(&directories) {
                return Ok(Some(recorded));
            }
            if !self.comparer.are_distinct(directories) {
                unclaimed.push(recorded);
            }
        }
        if !is_name_reused || unclaimed.is_empty() {
            return Ok(unclaimed.pop());
        }
        let size_bytes = file.get_fingerprint().size_bytes;
        unclaimed.retain(|recorded| recorded.fingerprint.size_bytes < size_bytes);
        unclaimed.sort_by_key(|recorded| recorded.fingerprint.size_bytes);
        let prefix_sizes: Vec<_> = unclaimed
            .iter()
            .map(|recorded| recorded.fingerprint.size_bytes)
            .collect();
        let hashes = file.hash_prefixes(&prefix_sizes, self.cancellation)?;
        let mut pairs = unclaimed.into_iter().zip(hashes);
        let original =
            pairs.find(|(recorded, hash)| recorded.fingerprint.content_hash == Some(*hash));
        Ok(original.map(|(recorded, _)| recorded))
    }
}

/// Ignores the failure to read a file that has changed since the listing.
fn hash_files(files: &[&ListedFile], cancellation: &CancellationToken) -> Result<()> {
    let next_index = AtomicUsize::new(0);
    let result = Mutex::new(Ok(()));
    let runtime = tokio::runtime::Handle::current();
    let hash_remaining_files = || {
        let _runtime_guard = runtime.enter();
        while let Some(file) = files.get(next_index.fetch_add(1, Relaxed)) {
            if let Err(error) = file.hash_content(cancellation)
                && !file.has_changed()
            {
                *result.lock() = Err(error);
                next_index.store(files.len(), Relaxed);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..files.len().min(MAX_HASHING_THREADS) {
            scope.spawn(hash_remaining_files);
        }
    });
    result.into_inner()
}
