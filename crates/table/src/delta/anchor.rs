//! Identifies the log file that a snapshot ends with, so that a cache can detect its removal.

use std::ops::Range;

use tunnel_store::Store;
use tunnel_types::{ErrorKind, Result};

/// Bounds the cost of a verification, since an entry or a checkpoint can be large.
const MAX_SAMPLE_BYTES: usize = 4096;

/// A checksum of the distinctive part of an entry or a checkpoint.
///
/// Log cleanup and a restored backup both delete entries, and another writer may then reuse their
/// names. So a version number does not identify the state of a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Anchor {
    /// The file's store key.
    key: String,
    range: Range<u64>,
    crc: u32,
}

impl Anchor {
    /// Samples the start of an entry, which has its timestamp and its CRC or its files' names.
    pub(crate) fn from_entry(key: String, entry: &[u8]) -> Self {
        Self::new(key, entry, 0..entry.len().min(MAX_SAMPLE_BYTES))
    }

    /// Samples the end of a checkpoint's file, which has its footer.
    pub(super) fn from_checkpoint(key: String, file: &[u8]) -> Self {
        let start = file.len().saturating_sub(MAX_SAMPLE_BYTES);
        Self::new(key, file, start..file.len())
    }

    fn new(key: String, file: &[u8], range: Range<usize>) -> Self {
        Self {
            key,
            range: range.start as u64..range.end as u64,
            crc: crc32fast::hash(&file[range]),
        }
    }

    /// Returns whether `store` still has the file that was sampled.
    pub(crate) async fn is_intact(&self, store: &dyn Store) -> Result<bool> {
        match store.get_range(&self.key, self.range.clone()).await {
            Ok(sample) => Ok(crc32fast::hash(&sample) == self.crc),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Damaged) => {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use tunnel_store::DiskStore;

    use super::*;

    #[tokio::test]
    async fn missing_truncated_or_replaced_file_is_not_intact() {
        let directory = tempfile::tempdir().unwrap();
        let store = DiskStore::new(directory.path()).unwrap();
        let anchor = Anchor::from_entry("key".into(), b"first");
        assert_eq!(anchor.is_intact(&store).await, Ok(false));
        for (content, is_intact) in [("first", true), ("fir", false), ("other", false)] {
            store.put("key", content.into()).await.unwrap();
            assert_eq!(anchor.is_intact(&store).await, Ok(is_intact), "{content}");
        }
    }
}
