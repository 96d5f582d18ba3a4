//! Decides which chunks of a row group get a slower compressor.
//!
//! An upgrade about doubles the time to compress a chunk and to decompress it, so a row group gets
//! only as many as it takes to be close to the size that it would have with all of them.

use std::cmp::Reverse;

/// By how much a row group may exceed its smallest size.
const MAX_EXCESS_PERCENT: usize = 8;

/// The estimated sizes of one chunk.
#[derive(Clone, Copy)]
pub(super) struct ChunkSizes {
    /// The size without an upgrade.
    pub(super) stored_bytes: usize,
    /// What an upgrade saves, which is 0 if there is none.
    pub(super) saved_bytes: usize,
    /// The size before compression, to which the time of an upgrade is proportional.
    pub(super) uncompressed_bytes: usize,
}

/// Returns the indexes of the chunks to upgrade, of which the first saves most for its time.
pub(super) fn select_upgrades(chunks: &[ChunkSizes]) -> Vec<usize> {
    let mut total_bytes: usize = chunks.iter().map(|chunk| chunk.stored_bytes).sum();
    let max_saved_bytes: usize = chunks.iter().map(|chunk| chunk.saved_bytes).sum();
    let budget_bytes = (total_bytes - max_saved_bytes) * (100 + MAX_EXCESS_PERCENT) / 100;
    let mut indexes: Vec<_> = (0..chunks.len())
        .filter(|&index| chunks[index].saved_bytes > 0)
        .collect();
    indexes.sort_by_key(|&index| {
        Reverse(1000 * chunks[index].saved_bytes / chunks[index].uncompressed_bytes)
    });
    indexes.retain(|&index| {
        let is_over_budget = total_bytes > budget_bytes;
        total_bytes -= chunks[index].saved_bytes;
        is_over_budget
    });
    indexes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_effective_upgrades_are_selected_until_the_budget_is_met() {
        let select = |other_bytes: usize| {
            let sizes = [(other_bytes, 0), (700, 100), (700, 300), (700, 200)];
            select_upgrades(&sizes.map(|(stored_bytes, saved_bytes)| ChunkSizes {
                stored_bytes,
                saved_bytes,
                uncompressed_bytes: 1000,
            }))
        };
        assert_eq!(select(0), [2, 3]);
        assert_eq!(select(3000), [2]);
        assert!(select(10_000).is_empty());
    }
}
