//! Identifies one version of a file by its metadata.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tunnel_runtime::to_unix_millis;

/// How far a file server's clock may be behind the local one.
const MAX_CLOCK_SKEW_SECONDS: i64 = 3600;
/// Longer than a clock tick of a file system whose timestamps are whole seconds.
const COARSE_TIMESTAMP_DELAY: Duration = Duration::from_millis(2020);
/// Longer than a clock tick of any other file system.
const FINE_TIMESTAMP_DELAY: Duration = Duration::from_millis(20);

/// A file's size, and a hash of its inode, mtime and ctime. No program can set the ctime. Copy
/// manifests store fingerprints, so neither the hash nor the serialized form may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(u64, u64)", into = "(u64, u64)")]
pub(crate) struct FileFingerprint {
    size_bytes: u64,
    metadata_hash: u64,
}

impl FileFingerprint {
    pub(crate) fn from_metadata(metadata: &Metadata) -> Self {
        let fields = [
            metadata.ino() as i64,
            metadata.mtime(),
            metadata.mtime_nsec(),
            metadata.ctime(),
            metadata.ctime_nsec(),
        ];
        let field_bytes = fields.map(i64::to_le_bytes);
        Self {
            size_bytes: metadata.len(),
            metadata_hash: xxhash_rust::xxh3::xxh3_64(field_bytes.as_flattened()),
        }
    }

    /// A fingerprint for an object of which only the size is known.
    pub(crate) fn from_size(size_bytes: u64) -> Self {
        Self::from((size_bytes, 0))
    }

    pub(crate) fn size_bytes(self) -> u64 {
        self.size_bytes
    }
}

impl From<(u64, u64)> for FileFingerprint {
    fn from((size_bytes, metadata_hash): (u64, u64)) -> Self {
        Self {
            size_bytes,
            metadata_hash,
        }
    }
}

impl From<FileFingerprint> for (u64, u64) {
    fn from(fingerprint: FileFingerprint) -> Self {
        (fingerprint.size_bytes, fingerprint.metadata_hash)
    }
}

/// Returns how long to wait between taking a file's fingerprint and reading the file.
///
/// Two writes within one tick of the file system's clock produce the same fingerprint. After the
/// delay that tick has ended, so any write that the read misses produces a new fingerprint.
pub(crate) fn get_read_delay(metadata: &Metadata) -> Duration {
    let age_seconds = to_unix_millis(SystemTime::now()) / 1000 - metadata.ctime();
    if age_seconds > MAX_CLOCK_SKEW_SECONDS {
        Duration::ZERO
    } else if metadata.ctime_nsec() == 0 {
        COARSE_TIMESTAMP_DELAY
    } else {
        FINE_TIMESTAMP_DELAY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_fingerprint_is_stable() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(3).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::new(5, 7000))
            .unwrap();
        let metadata = file.metadata().unwrap();
        let hashed_bytes = [
            metadata.ino().to_le_bytes(),
            5_i64.to_le_bytes(),
            7000_i64.to_le_bytes(),
            metadata.ctime().to_le_bytes(),
            metadata.ctime_nsec().to_le_bytes(),
        ];
        let hash = xxhash_rust::xxh3::xxh3_64(hashed_bytes.as_flattened());
        let json = serde_json::to_string(&FileFingerprint::from_metadata(&metadata));
        assert_eq!(json.unwrap(), format!("[3,{hash}]"));
        assert!(get_read_delay(&metadata) >= FINE_TIMESTAMP_DELAY);
    }
}
