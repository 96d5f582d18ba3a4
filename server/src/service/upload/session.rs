//! An upload session and its attempts, as loaded from the store.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeBounds;
use std::sync::Arc;

use tunnel_codec::Layout;
use tunnel_store::ObjectMeta;
use tunnel_table::NewTable;
use tunnel_types::{BlockId, Result, SessionId};

use super::keys::{DECISION_FILE, OUTCOME_FILE, SESSION_FILE};
use super::records::{AttemptManifest, EndedSession, SelectedAttempts, SessionRecord};

/// An upload session's id and its immutable parameters.
#[derive(Debug)]
pub(crate) struct UploadSession {
    pub(crate) id: SessionId,
    pub(crate) record: SessionRecord,
    /// Set if the session was loaded from the archive, in which case it has no individual records.
    pub(super) archived: Option<Box<EndedSession>>,
}

impl UploadSession {
    /// Returns the parameters of a write that has no stored records.
    pub(crate) fn new_unstored(id: SessionId, record: SessionRecord) -> Self {
        Self {
            id,
            record,
            archived: None,
        }
    }

    /// Builds the layout of the batches that clients send.
    pub(crate) fn build_batch_layout(&self) -> Result<Arc<Layout>> {
        self.record.build_batch_layout()
    }

    /// Builds the layout of the staged row groups, which omit the columns that the target fixes.
    pub(super) fn build_file_layout(&self) -> Result<Arc<Layout>> {
        let target = &self.record.target;
        let schema = &*self.record.get_written_schema();
        Layout::new(target.get_batch_columns(schema), &schema.partition_columns)
    }

    /// Returns the table that the commit creates, if it creates one.
    pub(super) fn get_new_table(&self) -> Option<NewTable> {
        Some(NewTable {
            id: self.record.new_table_id.clone()?,
            location: self.record.location.clone(),
        })
    }

    /// Returns the name prefix of an attempt's data files. Names sort by session, then by block.
    pub(super) fn format_file_prefix(&self, block_id: BlockId, attempt_number: u32) -> String {
        format!("{}-{:06}-{attempt_number}-", self.id, block_id.0)
    }
}

/// One attempt to write a block.
pub(super) struct Attempt {
    pub(super) block_id: BlockId,
    /// Starts at 1 for each block.
    pub(super) number: u32,
    /// `None` while the attempt is being written, or if it was interrupted.
    pub(super) manifest: Option<AttemptManifest>,
}

impl Attempt {
    pub(super) fn is_selected(&self, selected_attempts: &SelectedAttempts) -> bool {
        selected_attempts.get(&self.block_id) == Some(&self.number)
    }

    pub(super) fn to_info(&self) -> BlockInfo {
        BlockInfo::new(self.block_id, self.number, self.manifest.as_ref())
    }
}

/// The description of an attempt for clients. For a sealed attempt, it is the block's receipt.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct BlockInfo {
    pub(crate) block_id: BlockId,
    pub(crate) attempt_number: u32,
    /// If false, the fields below are zero or empty.
    pub(crate) is_sealed: bool,
    pub(crate) row_count: u64,
    pub(crate) crc: u32,
    /// The total size of the staged files.
    pub(crate) size_bytes: u64,
    pub(crate) source: String,
}

impl BlockInfo {
    pub(super) fn new(
        block_id: BlockId,
        attempt_number: u32,
        manifest: Option<&AttemptManifest>,
    ) -> Self {
        let empty_manifest = AttemptManifest::default();
        let contents = manifest.unwrap_or(&empty_manifest);
        Self {
            block_id,
            attempt_number,
            is_sealed: manifest.is_some(),
            row_count: contents.row_count,
            crc: contents.crc,
            size_bytes: contents.list_all_files().map(|file| file.size).sum(),
            source: contents.source.clone(),
        }
    }

    /// Whether this receipt has the row count and CRC of `manifest`.
    pub(super) fn matches_manifest(&self, manifest: &AttemptManifest) -> bool {
        self.row_count == manifest.row_count && self.crc == manifest.crc
    }
}

/// Which attempt represents a block in a block list, and in a commit of all blocks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AttemptRule {
    /// The one that started last, which a commit requires to be sealed.
    LastStarted,
    /// The one that was sealed last. See [`SessionListing::retain_last_sealed_attempts`].
    LastSealed,
}

/// The records under a session's prefix, or under that of one of its blocks.
#[derive(Default)]
pub(super) struct SessionListing {
    /// Each block's attempts in ascending order, without the rejected ones.
    pub(super) blocks: BTreeMap<BlockId, Vec<Attempt>>,
    /// The highest attempt number that is claimed, including rejected attempts.
    pub(super) max_attempt_number: u32,
    /// The indexes of the shards that have finished.
    pub(super) shard_indexes: Vec<u32>,
    /// The latest modification time of any record, in milliseconds since the Unix epoch.
    pub(super) last_write_at: i64,
    /// Whether the session record was listed.
    pub(super) has_session_record: bool,
}

impl SessionListing {
    /// Returns the listing of an archived session's selected attempts at the blocks in `block_range`.
    pub(super) fn from_archive(end: &EndedSession, block_range: impl RangeBounds<BlockId>) -> Self {
        let blocks = end
            .manifests
            .range(block_range)
            .filter_map(|(&block_id, manifest)| {
                let attempt = Attempt {
                    block_id,
                    number: end.decision.get_selected_attempt(block_id)?,
                    manifest: Some(manifest.clone()),
                };
                Some((block_id, vec![attempt]))
            });
        Self {
            blocks: blocks.collect(),
            last_write_at: end.last_write_at,
            ..Self::default()
        }
    }

    /// Keeps only each block's attempt that was sealed last. It drops the blocks that have none, and
    /// those that repeat the request of an earlier block.
    pub(super) fn retain_last_sealed_attempts(&mut self) {
        let mut request_hashes = BTreeSet::new();
        self.blocks.retain(|_, attempts| {
            let sealed_attempts = attempts.iter().filter_map(|attempt| {
                let manifest = attempt.manifest.as_ref()?;
                Some((
                    manifest.predecessor_count,
                    attempt.number,
                    manifest.request_hash,
                ))
            });
            let Some((_, number, request_hash)) = sealed_attempts.max() else {
                return false;
            };
            attempts.retain(|attempt| attempt.number == number);
            request_hash.is_none_or(|hash| request_hashes.insert(hash))
        });
    }

    /// Returns whether some block has no sealed attempt.
    pub(super) fn has_unsealed_block(&self) -> bool {
        let mut blocks = self.blocks.values();
        blocks.any(|attempts| attempts.iter().all(|attempt| attempt.manifest.is_none()))
    }

    /// Iterates over all attempts, by block and then by number.
    pub(super) fn attempts(&self) -> impl Iterator<Item = &Attempt> {
        self.blocks.values().flatten()
    }

    pub(super) fn get_block_attempts(&self, block_id: BlockId) -> &[Attempt] {
        self.blocks.get(&block_id).map_or(&[], Vec::as_slice)
    }
}

/// What a listing of all sessions shows about one of them, without reading any record.
#[derive(Default)]
pub(super) struct SessionSummary {
    pub(super) has_session_record: bool,
    pub(super) has_decision: bool,
    pub(super) has_outcome: bool,
    pub(super) last_write_at: i64,
    /// The keys of its records, relative to its prefix.
    pub(super) relative_keys: Vec<String>,
}

impl SessionSummary {
    /// A session without its session record is one whose deletion was interrupted.
    pub(super) fn has_ended(&self) -> bool {
        self.has_outcome || !self.has_session_record
    }

    pub(super) fn add_record(&mut self, relative_key: &str, object: &ObjectMeta) {
        self.has_session_record |= relative_key == SESSION_FILE;
        self.has_decision |= relative_key == DECISION_FILE;
        self.has_outcome |= relative_key == OUTCOME_FILE;
        self.last_write_at = self.last_write_at.max(object.modified_millis);
        self.relative_keys.push(relative_key.into());
    }
}
