//! The position that a channel stores with its offset. Its JSON is a stored format, and has only
//! hashes of the input, since the log must hold no row value.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use tunnel_formats::input::{TextChunk, TextPosition};
use tunnel_types::{Error, ErrorKind, Result};
use xxhash_rust::xxh3::xxh3_64;

/// The number of bytes at the start of a file that a [`Fingerprint`] covers.
pub(super) const HEAD_BYTES: usize = 4096;
/// The number of bytes before an offset that a [`Fingerprint`] covers.
pub(super) const TAIL_BYTES: usize = 1024;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum StoredPosition {
    File(FilePosition),
    Stdin(StdinPosition),
}

impl StoredPosition {
    /// Returns `None` for a position that another program stored.
    pub(super) fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    pub(super) fn encode(&self) -> Result<String> {
        serde_json::to_string(self).map_err(|cause| {
            Error::from_source(ErrorKind::Internal, "cannot encode a position", cause)
        })
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct StdinPosition {
    pub(super) end: TextPosition,
    /// Distinguishes a replay of the input from another input.
    pub(super) first_record_hash: u64,
    /// Covers every record before `end`.
    pub(super) records_hash: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct FilePosition {
    /// The file's name when it was opened, for messages.
    pub(super) name: String,
    pub(super) identity: FileIdentity,
    /// The file's modification time before the read. No copy of those bytes is older.
    pub(super) modified_nanos: u64,
    pub(super) line: u64,
    pub(super) fingerprint: Fingerprint,
    /// The number of bytes at the file's start that complete the last record of the previous file.
    #[serde(default)]
    pub(super) continuation_bytes: u64,
    /// As in [`TextDecoder::requires_header`](tunnel_formats::input::TextDecoder::requires_header).
    #[serde(default)]
    pub(super) requires_header: bool,
}

impl FilePosition {
    /// Returns the position after `chunk`, in a file that starts with `head`.
    pub(super) fn advance_past(&self, chunk: &TextChunk, head: &[u8]) -> Self {
        let end = chunk.end();
        Self {
            line: end.line,
            fingerprint: Fingerprint::new(end.offset, head, chunk.bytes()),
            ..self.clone()
        }
    }
}

/// Identifies a file under any name. The device number is omitted, since a reboot may change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FileIdentity {
    pub(super) inode: u64,
    /// Distinguishes a file from a later one that reuses its inode. Some file systems lack it.
    pub(super) created_nanos: Option<u64>,
}

impl FileIdentity {
    pub(super) fn from_metadata(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            created_nanos: metadata.created().ok().map(to_unix_nanos),
        }
    }
}

pub(super) fn get_modified_nanos(metadata: &Metadata) -> u64 {
    metadata.modified().map_or(0, to_unix_nanos)
}

fn to_unix_nanos(time: SystemTime) -> u64 {
    let elapsed = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    u64::try_from(elapsed.as_nanos()).unwrap_or(u64::MAX)
}

/// Identifies the content of a file up to an offset, by the bytes at both ends of that range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    pub(super) offset: u64,
    pub(super) head_hash: u64,
    pub(super) tail_length: u16,
    pub(super) tail_hash: u64,
}

impl Fingerprint {
    /// `head` starts the file, and `preceding_bytes` end at `offset`. Later bytes are left out, so
    /// that correcting an uncommitted record does not change the result.
    pub(super) fn new(offset: u64, head: &[u8], preceding_bytes: &[u8]) -> Self {
        let tail = &preceding_bytes[preceding_bytes.len().saturating_sub(TAIL_BYTES)..];
        Self {
            offset,
            head_hash: xxh3_64(&head[..head.len().min(get_head_length(offset))]),
            tail_length: tail.len() as u16,
            tail_hash: xxh3_64(tail),
        }
    }
}

pub(super) fn get_head_length(offset: u64) -> usize {
    offset.min(HEAD_BYTES as u64) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_format_is_stable() {
        for text in [
            r#"{"stdin":{"end":{"offset":4,"line":3},"first_record_hash":1,"records_hash":2}}"#,
            r#"{"file":{"name":"a.log","identity":{"inode":7,"created_nanos":null},"modified_nanos":9,"line":3,"fingerprint":{"offset":4,"head_hash":1,"tail_length":2,"tail_hash":5},"continuation_bytes":0,"requires_header":false}}"#,
        ] {
            assert_eq!(StoredPosition::parse(text).unwrap().encode().unwrap(), text);
        }
        assert_eq!(StoredPosition::parse("partition 3"), None);
    }
}
