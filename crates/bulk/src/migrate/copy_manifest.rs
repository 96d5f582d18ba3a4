//! Tracks which of an owner's files the destination has, in which version, and who wrote them.
//!
//! A key is claimed before it is written, so the migration knows every object that it may have
//! created. Records are not synced: losing one only costs a comparison or a copy. To bound memory,
//! entries are keyed by a hash of the path, and the paths themselves are read back from the log.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tunnel_types::Result;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::destination::ObjectVersion;
use super::record_log::RecordLog;
use super::source::FileFingerprint;

/// How an object came to be at the destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Origin {
    /// The migration started to write or delete it, so its content is unknown.
    Claimed,
    Written,
    /// Written by a run without hooks that finished, after which the user may have deleted the
    /// source file on purpose.
    #[serde(rename = "Delivered")]
    Completed,
    /// It already existed, with the same content as the source file.
    Matched,
    /// It already existed, and has not been found to match.
    #[serde(rename = "Foreign")]
    External,
}

/// An object's version, and the CRC-32 of its content at that version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ObjectStamp(pub(super) ObjectVersion, pub(super) u32);

#[derive(Serialize, Deserialize)]
enum Record<P> {
    /// Claims have no stamp, and neither do the records of earlier releases.
    #[serde(rename = "Holds")]
    Present(
        P,
        Origin,
        FileFingerprint,
        #[serde(default, skip_serializing_if = "Option::is_none")] Option<ObjectStamp>,
    ),
    #[serde(rename = "Gone")]
    Removed(P),
    /// Changes every earlier `Written` entry to `Completed`.
    #[serde(rename = "Delivered")]
    Completed(),
    /// Replaces the mount points of the file systems that hold the owner's files.
    MountPoints(BTreeSet<String>),
}

/// What is known about one file and its copy.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) fingerprint: FileFingerprint,
    pub(super) origin: Origin,
    /// The version that was last written or listed.
    pub(super) version: ObjectVersion,
    /// The CRC-32 that the object should have.
    pub(super) crc: Option<u32>,
    /// Whether the object is known to have had `crc` at `version`.
    is_verified: bool,
    exists_at_destination: bool,
    /// The last pass that found the file at the source, or 0.
    last_pass_number: u32,
}

impl Entry {
    fn new(origin: Origin, fingerprint: FileFingerprint, stamp: Option<ObjectStamp>) -> Self {
        Self {
            fingerprint,
            origin,
            version: stamp
                .map(|ObjectStamp(version, _)| version)
                .unwrap_or_default(),
            crc: stamp.map(|ObjectStamp(_, crc)| crc),
            is_verified: stamp.is_some(),
            exists_at_destination: false,
            last_pass_number: 0,
        }
    }
}

/// What must be done to bring a file's copy up to date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CopyAction {
    Create,
    Replace,
    /// An external object of this size and version has the key.
    Compare {
        object_bytes: u64,
        version: ObjectVersion,
    },
}

pub(super) struct CopyManifest {
    log: RecordLog,
    /// Random, so that users who choose file names cannot construct a hash collision.
    hash_seed: u64,
    entries: Mutex<BTreeMap<u128, Entry>>,
    mount_points: Mutex<BTreeSet<String>>,
}

impl CopyManifest {
    /// Replays the log. No object is considered to exist until it is passed to
    /// [`Self::observe_destination_object`].
    pub(super) fn open(path: PathBuf, is_writable: bool) -> Result<Self> {
        let manifest = Self {
            log: RecordLog::open(path, is_writable)?,
            hash_seed: fastrand::u64(..),
            entries: Mutex::default(),
            mount_points: Mutex::default(),
        };
        manifest
            .log
            .replay(|record| manifest.apply_record(record))?;
        Ok(manifest)
    }

    fn apply_record(&self, record: Record<String>) {
        let mut entries = self.entries.lock();
        match record {
            Record::Present(path, origin, fingerprint, stamp) => {
                entries.insert(
                    self.hash_path(&path),
                    Entry::new(origin, fingerprint, stamp),
                );
            }
            Record::MountPoints(mount_points) => *self.mount_points.lock() = mount_points,
            Record::Removed(path) => {
                entries.remove(&self.hash_path(&path));
            }
            Record::Completed() => {
                for entry in entries.values_mut() {
                    if entry.origin == Origin::Written {
                        entry.origin = Origin::Completed;
                    }
                }
            }
        }
    }

    fn hash_path(&self, path: &str) -> u128 {
        xxh3_128_with_seed(path.as_bytes(), self.hash_seed)
    }

    fn find_paths(&self, predicate: impl Fn(&Entry) -> bool) -> Result<BTreeSet<String>> {
        let entries = self.entries.lock();
        let mut paths = BTreeSet::new();
        if entries.values().any(&predicate) {
            self.log.replay(|record: Record<String>| {
                if let Record::Present(path, ..) = record
                    && entries.get(&self.hash_path(&path)).is_some_and(&predicate)
                {
                    paths.insert(path);
                }
            })?;
        }
        Ok(paths)
    }

    /// Returns the files of at least `min_bytes` whose writes were interrupted.
    pub(super) fn find_interrupted_writes(&self, min_bytes: u64) -> Result<BTreeSet<String>> {
        self.find_paths(|entry| {
            entry.origin == Origin::Claimed && entry.fingerprint.size_bytes() >= min_bytes
        })
    }

    /// Returns the objects with one of `origins` whose source files the pass did not find.
    pub(super) fn find_orphans(
        &self,
        pass_number: u32,
        origins: &[Origin],
    ) -> Result<BTreeSet<String>> {
        self.find_paths(|entry| {
            entry.exists_at_destination
                && entry.last_pass_number != pass_number
                && origins.contains(&entry.origin)
        })
    }

    /// Returns whether the destination has an object whose origin satisfies `predicate`.
    pub(super) fn has_object(&self, predicate: impl Fn(Origin) -> bool) -> bool {
        let is_match = |entry: &Entry| entry.exists_at_destination && predicate(entry.origin);
        self.entries.lock().values().any(is_match)
    }

    /// Returns the copies that another writer may have replaced, at the same size. Those without a
    /// recorded CRC are included only with `includes_unstamped`.
    pub(super) fn find_unverified_copies(
        &self,
        includes_unstamped: bool,
    ) -> Result<BTreeSet<String>> {
        self.find_paths(|entry| {
            !entry.is_verified
                && !matches!(entry.origin, Origin::Claimed | Origin::External)
                && (includes_unstamped || entry.crc.is_some())
        })
    }

    pub(super) fn get_entry(&self, path: &str) -> Option<Entry> {
        self.entries.lock().get(&self.hash_path(path)).copied()
    }

    /// Notes that another writer replaced a copy.
    pub(super) fn mark_external(&self, path: &str) {
        if let Some(entry) = self.entries.lock().get_mut(&self.hash_path(path)) {
            entry.origin = Origin::External;
        }
    }

    /// Considers no object to exist until it is passed to [`Self::observe_destination_object`].
    pub(super) fn begin_listing(&self) {
        for entry in self.entries.lock().values_mut() {
            entry.exists_at_destination = false;
        }
    }

    /// Notes an object in the destination's listing, and returns whether it is newly found to be
    /// external. An object whose size differs from its record was replaced by another writer, and
    /// one whose version differs may have been.
    pub(super) fn observe_destination_object(
        &self,
        path: &str,
        size_bytes: u64,
        version: ObjectVersion,
    ) -> bool {
        let external_entry = Entry::new(
            Origin::External,
            FileFingerprint::from_size(size_bytes),
            None,
        );
        let mut was_external = false;
        let mut entries = self.entries.lock();
        let entry = entries
            .entry(self.hash_path(path))
            .and_modify(|entry| was_external = entry.origin == Origin::External)
            .or_insert(external_entry);
        if entry.origin != Origin::Claimed && entry.fingerprint.size_bytes() != size_bytes {
            *entry = external_entry;
        }
        entry.is_verified &= entry.version == version;
        entry.version = version;
        entry.exists_at_destination = true;
        entry.origin == Origin::External && !was_external
    }

    /// Removes the entries that were not in the destination's listing.
    pub(super) fn remove_unlisted_entries(&self) -> Result<()> {
        self.find_paths(|entry| !entry.exists_at_destination)?
            .iter()
            .try_for_each(|path| self.remove_entry(path))
    }

    /// Notes that a pass found a source file. Returns `None` if its copy is up to date.
    pub(super) fn observe_source_file(
        &self,
        path: &str,
        fingerprint: FileFingerprint,
        pass_number: u32,
    ) -> Option<CopyAction> {
        let mut entries = self.entries.lock();
        let entry = entries.get_mut(&self.hash_path(path));
        let Some(entry) = entry.filter(|entry| entry.exists_at_destination) else {
            return Some(CopyAction::Create);
        };
        entry.last_pass_number = pass_number;
        match entry.origin {
            Origin::External => Some(CopyAction::Compare {
                object_bytes: entry.fingerprint.size_bytes(),
                version: entry.version,
            }),
            Origin::Claimed => Some(CopyAction::Replace),
            Origin::Written | Origin::Completed | Origin::Matched => {
                (entry.fingerprint != fingerprint).then_some(CopyAction::Replace)
            }
        }
    }

    pub(super) fn record_entry(
        &self,
        path: &str,
        origin: Origin,
        fingerprint: FileFingerprint,
        stamp: Option<ObjectStamp>,
        pass_number: u32,
    ) -> Result<()> {
        self.log
            .append(&Record::Present(path, origin, fingerprint, stamp))?;
        let path_hash = self.hash_path(path);
        let mut entries = self.entries.lock();
        // A claim alone creates no object.
        let exists_at_destination = origin != Origin::Claimed
            || entries
                .get(&path_hash)
                .is_some_and(|entry| entry.exists_at_destination);
        let entry = Entry {
            exists_at_destination,
            last_pass_number: pass_number,
            ..Entry::new(origin, fingerprint, stamp)
        };
        entries.insert(path_hash, entry);
        Ok(())
    }

    pub(super) fn remove_entry(&self, path: &str) -> Result<()> {
        self.entries.lock().remove(&self.hash_path(path));
        self.log.append(&Record::Removed(path))
    }

    pub(super) fn get_mount_points(&self) -> BTreeSet<String> {
        self.mount_points.lock().clone()
    }

    /// Applies `update` to the mount points, and records them if they changed.
    pub(super) fn update_mount_points(
        &self,
        update: impl FnOnce(&mut BTreeSet<String>),
    ) -> Result<()> {
        let mut mount_points = self.mount_points.lock();
        let previous_mount_points = mount_points.clone();
        update(&mut mount_points);
        if *mount_points == previous_mount_points {
            return Ok(());
        }
        self.log
            .append(&Record::<&str>::MountPoints(mount_points.clone()))
    }

    /// Durably marks the end of a run without hooks. No later run without hooks deletes the
    /// objects that it wrote.
    pub(super) fn mark_completed(&self) -> Result<()> {
        let is_written = |entry: &Entry| entry.origin == Origin::Written;
        let has_written_entry = self.entries.lock().values().any(is_written);
        if has_written_entry {
            self.log.append(&Record::<&str>::Completed())?;
            self.log.sync()?;
        }
        Ok(())
    }

    /// Deletes the log, which a switched owner no longer needs. A failure only wastes disk space.
    pub(super) fn delete_log(&self) {
        let _ = std::fs::remove_file(self.log.path());
    }
}

#[cfg(test)]
mod tests {
    use tempfile::NamedTempFile;

    use super::CopyAction::{Compare, Create, Replace};
    use super::Origin::*;
    use super::*;

    const STORED_LOG: &str = r#"
{"Holds":["completed","Written",[5,1]]}
{"Holds":["removed","Written",[5,1]]}
{"Gone":"removed"}
{"Delivered":[]}
{"Holds":["written","Written",[5,1]]}
{"Holds":["matched","Matched",[5,1]]}
{"Holds":["claimed","Claimed",[5,1]]}"#;

    fn open_manifest(log: &str) -> (CopyManifest, NamedTempFile) {
        let file = NamedTempFile::new().unwrap();
        std::fs::write(file.path(), log).unwrap();
        (CopyManifest::open(file.path().into(), true).unwrap(), file)
    }

    fn make_fingerprint(hash: u64) -> FileFingerprint {
        FileFingerprint::from((5, hash))
    }

    /// Lists an object, and returns its origin.
    fn observe_object(manifest: &CopyManifest, path: &str, size_bytes: u64) -> Origin {
        manifest.observe_destination_object(path, size_bytes, ObjectVersion::default());
        manifest.get_entry(path).unwrap().origin
    }

    #[test]
    fn stored_format_is_stable() {
        let (manifest, file) = open_manifest("");
        let record_entry = |path, origin| {
            let result = manifest.record_entry(path, origin, make_fingerprint(1), None, 1);
            result.unwrap();
        };
        record_entry("completed", Written);
        record_entry("removed", Written);
        manifest.remove_entry("removed").unwrap();
        manifest.mark_completed().unwrap();
        record_entry("written", Written);
        record_entry("matched", Matched);
        record_entry("claimed", Claimed);
        assert_eq!(std::fs::read_to_string(file.path()).unwrap(), STORED_LOG);
        assert_eq!(
            serde_json::to_string(&[Completed, External]).unwrap(),
            r#"["Delivered","Foreign"]"#
        );
    }

    #[test]
    fn replay_restores_each_origin() {
        let (manifest, _file) = open_manifest(STORED_LOG);
        let origins = ["completed", "removed", "written", "matched", "claimed"]
            .map(|path| observe_object(&manifest, path, 5));
        assert_eq!(origins, [Completed, External, Written, Matched, Claimed]);
        let interrupted_writes = manifest.find_interrupted_writes(5).unwrap();
        assert_eq!(Vec::from_iter(interrupted_writes), ["claimed"]);
        assert!(manifest.find_interrupted_writes(6).unwrap().is_empty());
    }

    #[test]
    fn action_depends_on_origin_and_fingerprint() {
        let (manifest, _file) = open_manifest(STORED_LOG);
        observe_object(&manifest, "written", 5);
        observe_object(&manifest, "claimed", 2);
        observe_object(&manifest, "matched", 9);
        let get_action = |path, hash| manifest.observe_source_file(path, make_fingerprint(hash), 1);
        assert_eq!(get_action("written", 1), None);
        assert_eq!(get_action("written", 2), Some(Replace));
        assert_eq!(get_action("claimed", 1), Some(Replace));
        assert_eq!(
            get_action("matched", 1),
            Some(Compare {
                object_bytes: 9,
                version: ObjectVersion::default()
            })
        );
        assert_eq!(get_action("completed", 1), Some(Create));
    }

    #[test]
    fn orphans_are_listed_objects_that_the_pass_did_not_find() {
        let (manifest, _file) = open_manifest(STORED_LOG);
        for path in ["completed", "written", "matched", "external"] {
            observe_object(&manifest, path, 5);
        }
        manifest.observe_source_file("written", make_fingerprint(1), 1);
        let find_orphans = |pass_number| {
            let orphans = manifest.find_orphans(pass_number, &[Claimed, Written, Completed]);
            Vec::from_iter(orphans.unwrap())
        };
        assert_eq!(find_orphans(1), ["completed"]);
        assert_eq!(find_orphans(2), ["completed", "written"]);
    }

    #[test]
    fn object_that_reappears_after_deletion_is_external() {
        let (manifest, file) = open_manifest(STORED_LOG);
        manifest.remove_unlisted_entries().unwrap();
        let manifest = CopyManifest::open(file.path().into(), false).unwrap();
        assert_eq!(observe_object(&manifest, "written", 5), External);
    }

    #[test]
    fn copy_is_unverified_if_its_version_changed_or_was_never_recorded() {
        let log = r#"
{"Holds":["same","Written",[5,1],[0,7]]}
{"Holds":["changed","Written",[5,1],[3,7]]}
{"Holds":["unstamped","Written",[5,1]]}
{"Holds":["claimed","Claimed",[5,1]]}"#;
        let (manifest, _file) = open_manifest(log);
        for path in ["same", "changed", "unstamped", "claimed", "external"] {
            observe_object(&manifest, path, 5);
        }
        let find_copies = |includes_unstamped| {
            Vec::from_iter(manifest.find_unverified_copies(includes_unstamped).unwrap())
        };
        assert_eq!(find_copies(false), ["changed"]);
        assert_eq!(find_copies(true), ["changed", "unstamped"]);
    }

    #[test]
    fn mount_points_are_recorded_only_when_they_change() {
        let (manifest, file) = open_manifest("");
        for _ in 0..2 {
            let result = manifest.update_mount_points(|paths| paths.extend(["/srv".into()]));
            result.unwrap();
        }
        let log = std::fs::read_to_string(file.path()).unwrap();
        assert_eq!(log, "\n{\"MountPoints\":[\"/srv\"]}");
        assert_eq!(
            Vec::from_iter(open_manifest(&log).0.get_mount_points()),
            ["/srv"]
        );
    }
}
