//! Decides which blocks an input is split into, and which of them this run sends.
//!
//! Block boundaries depend only on the input and the block size, so shards and resumed runs agree
//! on them without coordination.

use std::collections::HashMap;

use tunnel_formats::Compression;
use tunnel_formats::input::Source;
use tunnel_proto::v1::Block;
use tunnel_types::{BlockId, Shard};

use super::options::UploadOptions;
use super::worker::WorkerAssignment;

const MIB: u64 = 1 << 20;
const TARGET_BLOCK_COUNT: u64 = 16;
const MIN_BLOCK_BYTES: u64 = 8 * MIB;
/// Rows with dynamic partitions are spread over many files, so their blocks start larger.
const MIN_PARTITIONED_BLOCK_BYTES: u64 = 64 * MIB;
const MAX_BLOCK_BYTES: u64 = 128 * MIB;
/// The block size for an input of unknown size.
const STREAM_BLOCK_BYTES: u64 = 64 * MIB;
const ASSUMED_COMPRESSION_RATIO: u64 = 4;

pub(super) struct BlockPlan {
    pub(super) first_block_id: BlockId,
    /// A block ends with the task that brings its input to this size.
    pub(super) block_bytes: u64,
    shard: Option<Shard>,
    /// The receipts of the blocks that an earlier run completed, by block id.
    resumed_blocks: HashMap<u32, Block>,
}

impl BlockPlan {
    /// `completed_blocks` are blocks that the session already has from the same input and options.
    pub(super) fn new<'a>(
        sources: &[Box<dyn Source>],
        options: &UploadOptions,
        has_dynamic_partitions: bool,
        completed_blocks: impl Iterator<Item = &'a Block>,
    ) -> Self {
        let input_bytes = estimate_input_bytes(sources);
        let (first_block_id, can_resume) = match options.assignment() {
            Some(WorkerAssignment::Block { id, .. }) => (id, false),
            Some(WorkerAssignment::Shard(_)) | None => (BlockId(0), input_bytes.is_some()),
        };
        Self {
            first_block_id,
            block_bytes: choose_block_bytes(input_bytes, options, has_dynamic_partitions),
            shard: options.shard(),
            resumed_blocks: completed_blocks
                .filter(|_| can_resume)
                .map(|block| (block.block, block.clone()))
                .collect(),
        }
    }

    /// Reports whether the block belongs to this run, and not to another shard.
    pub(super) fn is_assigned(&self, block_id: BlockId) -> bool {
        self.shard
            .is_none_or(|shard| block_id.0 % shard.count() == shard.index())
    }

    /// Returns the block's receipt if an earlier run completed it.
    pub(super) fn get_resumed_block(&self, block_id: BlockId) -> Option<&Block> {
        self.resumed_blocks.get(&block_id.0)
    }
}

/// Returns the input's approximate uncompressed size, or `None` if it includes a stream.
fn estimate_input_bytes(sources: &[Box<dyn Source>]) -> Option<u64> {
    let sizes =
        sources.iter().map(
            |source| match source.path().and_then(Compression::from_file_name) {
                Some(_) => Some(source.size_bytes()? * ASSUMED_COMPRESSION_RATIO),
                None => source.size_bytes(),
            },
        );
    sizes.sum()
}

/// Chooses enough blocks that a resumed upload repeats little, and few enough that files are large.
fn choose_block_bytes(
    input_bytes: Option<u64>,
    options: &UploadOptions,
    has_dynamic_partitions: bool,
) -> u64 {
    let min_bytes = if has_dynamic_partitions {
        MIN_PARTITIONED_BLOCK_BYTES
    } else {
        MIN_BLOCK_BYTES
    };
    let default_bytes = input_bytes.map_or(STREAM_BLOCK_BYTES, |input_bytes| {
        (input_bytes / TARGET_BLOCK_COUNT).clamp(min_bytes, MAX_BLOCK_BYTES)
    });
    match (options.assignment(), options.block_bytes) {
        (Some(WorkerAssignment::Block { .. }), _) => u64::MAX,
        (_, Some(block_bytes)) => block_bytes,
        (Some(WorkerAssignment::Shard(shard)), None) => {
            // Aim for at least two blocks for each shard.
            let max_bytes = input_bytes.unwrap_or(u64::MAX) / u64::from(2 * shard.count());
            default_bytes.min(max_bytes).max(1)
        }
        (None, None) => default_bytes,
    }
}

#[cfg(test)]
mod tests {
    use tunnel_types::SessionId;

    use super::super::worker::WorkerOptions;
    use super::*;

    #[test]
    fn default_block_size_scales_with_the_input() {
        let options = UploadOptions::default();
        for (input_mib, has_dynamic_partitions, expected_mib) in [
            (Some(1), false, 8),
            (Some(1), true, 64),
            (Some(320), false, 20),
            (Some(100_000), false, 128),
            (None, false, 64),
        ] {
            let input_bytes = input_mib.map(|mib| mib * MIB);
            assert_eq!(
                choose_block_bytes(input_bytes, &options, has_dynamic_partitions),
                expected_mib * MIB
            );
        }
    }

    #[test]
    fn assignment_limits_the_block_size() {
        let choose_for = |assignment, block_bytes| {
            let options = UploadOptions {
                worker: Some(WorkerOptions {
                    session: SessionId(1),
                    assignment,
                }),
                block_bytes,
                ..UploadOptions::default()
            };
            choose_block_bytes(Some(800), &options, false)
        };
        let shard = WorkerAssignment::Shard(Shard::new(0, 4).unwrap());
        assert_eq!(choose_for(shard, None), 100);
        assert_eq!(choose_for(shard, Some(500)), 500);
        let block = WorkerAssignment::Block {
            id: BlockId(3),
            replace: false,
        };
        assert_eq!(choose_for(block, Some(500)), u64::MAX);
    }
}
