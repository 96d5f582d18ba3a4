//! Divides a table's rows into ranges for parallel workers.

use std::ops::Range;
use std::str::FromStr;

use crate::{Error, Result, bail, quote_text};

const MAX_SHARD_COUNT: u32 = 100_000;

/// One of several parallel workers. Its text form is `K/N`, where `K` is the zero-based index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    index: u32,
    count: u32,
}

impl Shard {
    /// Creates shard `index` of `count`.
    ///
    /// # Errors
    ///
    /// Returns `Invalid` if `index` is not less than `count`, or if `count` exceeds 100,000.
    pub fn new(index: u32, count: u32) -> Result<Self> {
        if index >= count || count > MAX_SHARD_COUNT {
            bail!(
                Invalid,
                "there is no shard {index}/{count}; in K/N, K must be from 0 to N-1, and N at most {MAX_SHARD_COUNT}"
            );
        }
        Ok(Self { index, count })
    }

    /// Returns the zero-based index.
    pub fn index(self) -> u32 {
        self.index
    }

    /// Returns the total number of shards.
    pub fn count(self) -> u32 {
        self.count
    }

    /// Returns this shard's range when `row_count` rows are divided evenly among all shards.
    pub fn of(self, row_count: u64) -> Range<u64> {
        let get_start_row = |index: u32| {
            (u128::from(row_count) * u128::from(index) / u128::from(self.count)) as u64
        };
        get_start_row(self.index)..get_start_row(self.index + 1)
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some((index, count)) = text.split_once('/')
            && let Ok(index) = index.parse()
            && let Ok(count) = count.parse()
        {
            return Self::new(index, count);
        }
        bail!(
            Invalid,
            "{} is not a shard; expected K/N, such as 0/4",
            quote_text(text)
        )
    }
}

/// The rows of a download at which a range is cheapest to start or end.
#[derive(Clone, Copy, Debug)]
pub struct RowSplits<'a> {
    /// The row indexes, in ascending order.
    pub splits: &'a [u64],
    /// The number of rows in the download.
    pub row_count: u64,
    /// The total size of the download's data files.
    pub size_bytes: u64,
}

impl RowSplits<'_> {
    /// Divides `rows` at the splits into non-empty ranges.
    ///
    /// Each range but the last has at least `target_bytes` of stored data, as estimated from the
    /// average row size.
    pub fn split_range(&self, rows: Range<u64>, target_bytes: u64) -> Vec<Range<u64>> {
        let min_row_count = (u128::from(target_bytes) * u128::from(self.row_count)
            / u128::from(self.size_bytes.max(1))) as u64;
        let mut ranges = Vec::new();
        let mut start = rows.start;
        for &split in self.splits {
            if split < rows.end && split > start.saturating_add(min_row_count) {
                ranges.push(start..split);
                start = split;
            }
        }
        if start < rows.end {
            ranges.push(start..rows.end);
        }
        ranges
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_cover_all_rows_without_overlap() {
        let ranges = [0, 1, 2].map(|index| Shard::new(index, 3).unwrap().of(10));
        assert_eq!(ranges, [0..3, 3..6, 6..10]);
        assert_eq!(Shard::new(2, 3).unwrap().of(u64::MAX).end, u64::MAX);
    }

    #[test]
    fn invalid_shards_are_rejected() {
        for text in ["3/3", "0/0", "0/100001", "1", "a/2"] {
            assert!(text.parse::<Shard>().is_err(), "{text}");
        }
    }

    #[test]
    fn split_range_merges_ranges_below_the_target_size() {
        let splits = RowSplits {
            splits: &[10, 20, 30, 40],
            row_count: 50,
            size_bytes: 500,
        };
        assert_eq!(splits.split_range(5..25, 0), [5..10, 10..20, 20..25]);
        assert_eq!(splits.split_range(0..50, 150), [0..20, 20..40, 40..50]);
        assert!(splits.split_range(7..7, 0).is_empty());
    }
}
