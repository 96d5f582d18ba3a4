//! A bitmap that rejects most absent keys before they reach a hash table.

use arrow_array::{ArrayRef, UInt32Array};
use arrow_select::take::take_arrays;
use foldhash::quality::RandomState;
use tunnel_types::Result;

use super::key_hash::{convert_single_integer_key, hash_keys};

/// At most one in this many absent integer keys passes the filter, on average.
const BITS_PER_KEY: usize = 32;
const MIN_INDEX_BITS: u32 = 12;
const MAX_INDEX_BITS: u32 = 31;
/// A column of a composite key is selective if its values repeat at most this often on average...
const MAX_KEYS_PER_VALUE: u64 = 8;
/// ...and their range is at least this many times their number.
const MIN_RANGE_PER_VALUE: u64 = 4;

/// A Bloom filter with three bits of one word for each hashed key.
///
/// A single integer key is not hashed: its distance from the lowest key selects one bit. Nearby
/// keys then share cache lines, and the filter is exact for a dense range.
pub(super) struct KeyFilter {
    words: Vec<u64>,
    /// The base-2 logarithm of the number of bits.
    index_bits: u32,
    hasher: RandomState,
    is_hashed: bool,
    /// Subtracted from each integer key or hash.
    min_code: u64,
    /// The highest result of that subtraction for a key of the filter.
    max_offset: u64,
    /// The index and the filter of a composite key's most selective integer column. It is applied
    /// first, so that most absent keys are never hashed.
    column_filter: Option<(usize, Box<Self>)>,
}

impl KeyFilter {
    /// Builds the filter of the rows of the columns `keys`.
    pub(super) fn new(keys: &[ArrayRef]) -> Result<Self> {
        let bit_count = (keys[0].len() * BITS_PER_KEY).next_power_of_two();
        let index_bits = bit_count.ilog2().clamp(MIN_INDEX_BITS, MAX_INDEX_BITS);
        let mut filter = Self {
            words: vec![0; 1 << (index_bits - u64::BITS.ilog2())],
            index_bits,
            hasher: RandomState::default(),
            is_hashed: true,
            min_code: 0,
            max_offset: u64::MAX,
            column_filter: build_column_filter(keys)?,
        };
        match convert_single_integer_key(keys) {
            Some(integers) => {
                let values = integers.values();
                let min = values.iter().copied().min().unwrap_or(0);
                let max = values.iter().copied().max().unwrap_or(0);
                filter.is_hashed = false;
                filter.min_code = min.cast_unsigned();
                filter.max_offset = max.abs_diff(min);
                filter.insert_codes(values.iter().map(|value| value.cast_unsigned()));
            }
            None => filter.insert_codes(hash_keys(&filter.hasher, keys)?),
        }
        Ok(filter)
    }

    /// Returns the indexes of the rows of `keys` that may be in the filter, in ascending order.
    pub(super) fn select_candidates(&self, keys: &[ArrayRef]) -> Result<Vec<u32>> {
        if let Some((column_index, column_filter)) = &self.column_filter {
            let column = std::slice::from_ref(&keys[*column_index]);
            let rows = UInt32Array::from(column_filter.select_candidates(column)?);
            let hashes = hash_keys(&self.hasher, &take_arrays(keys, &rows, None)?)?;
            let indexes = self.select_codes(hashes).into_iter();
            return Ok(indexes.map(|index| rows.value(index as usize)).collect());
        }
        Ok(match convert_single_integer_key(keys) {
            Some(integers) => {
                self.select_codes(integers.values().iter().map(|value| value.cast_unsigned()))
            }
            None => self.select_codes(hash_keys(&self.hasher, keys)?),
        })
    }

    fn insert_codes(&mut self, codes: impl IntoIterator<Item = u64>) {
        for code in codes {
            let (word_index, mask) = self.locate_bits(code.wrapping_sub(self.min_code));
            self.words[word_index] |= mask;
        }
    }

    fn select_codes(&self, codes: impl IntoIterator<Item = u64>) -> Vec<u32> {
        let mut rows = Vec::new();
        for (row, code) in codes.into_iter().enumerate() {
            let offset = code.wrapping_sub(self.min_code);
            let (word_index, mask) = self.locate_bits(offset);
            if offset <= self.max_offset && self.words[word_index] & mask == mask {
                rows.push(row as u32);
            }
        }
        rows
    }

    /// The high bits are folded in, so that keys with a stride of a power of two do not collide.
    #[inline]
    fn locate_bits(&self, offset: u64) -> (usize, u64) {
        let folded = offset ^ (offset >> self.index_bits) ^ (offset >> (2 * self.index_bits));
        let word_index = (folded / u64::from(u64::BITS)) as usize & (self.words.len() - 1);
        let select_bit = |bits: u64| 1 << (bits % u64::from(u64::BITS));
        let mut mask = select_bit(folded);
        if self.is_hashed {
            mask |= select_bit(offset >> 58) | select_bit(offset >> 52);
        }
        (word_index, mask)
    }
}

/// Returns the filter of the selective integer column that has the most distinct values.
fn build_column_filter(keys: &[ArrayRef]) -> Result<Option<(usize, Box<KeyFilter>)>> {
    if keys.len() == 1 {
        return Ok(None);
    }
    let mut best_filter = None;
    let mut min_value_count = keys[0].len() as u64 / MAX_KEYS_PER_VALUE;
    for (column_index, column) in keys.chunks(1).enumerate() {
        if convert_single_integer_key(column).is_none() {
            continue;
        }
        let filter = KeyFilter::new(column)?;
        let value_count: u64 = filter
            .words
            .iter()
            .map(|word| u64::from(word.count_ones()))
            .sum();
        if value_count > min_value_count && filter.max_offset / MIN_RANGE_PER_VALUE >= value_count {
            min_value_count = value_count;
            best_filter = Some((column_index, Box::new(filter)));
        }
    }
    Ok(best_filter)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::Int64Array;

    use super::*;

    fn select_candidates(keys: &[i64], probes: impl IntoIterator<Item = i64>) -> Vec<u32> {
        let filter = KeyFilter::new(&[Arc::new(Int64Array::from(keys.to_vec()))]).unwrap();
        let probes: ArrayRef = Arc::new(Int64Array::from_iter_values(probes));
        filter.select_candidates(&[probes]).unwrap()
    }

    #[test]
    fn filter_is_exact_for_a_dense_range() {
        assert_eq!(select_candidates(&[3, -2], -5..10_000), [3, 8]);
    }

    #[test]
    fn composite_key_is_filtered_by_its_selective_column_first() {
        let build_keys = |numbers: &[i64]| -> Vec<ArrayRef> {
            let lines = numbers.iter().map(|number| number % 4);
            let orders = numbers.iter().map(|number| number / 4);
            vec![
                Arc::new(Int64Array::from_iter_values(lines)),
                Arc::new(Int64Array::from_iter_values(orders)),
            ]
        };
        let numbers = Vec::from_iter((5..4000).step_by(101));
        let filter = KeyFilter::new(&build_keys(&numbers)).unwrap();
        assert!(matches!(filter.column_filter, Some((1, _))));

        let probed_keys = build_keys(&Vec::from_iter(0..4000));
        let candidates = filter.select_candidates(&probed_keys).unwrap();
        assert!(candidates.is_sorted() && candidates.len() < 2 * numbers.len());
        assert!(
            numbers
                .iter()
                .all(|&number| candidates.contains(&(number as u32)))
        );
    }

    #[test]
    fn extreme_keys_pass() {
        let keys = [i64::MAX, 0, i64::MIN];
        assert_eq!(select_candidates(&keys, keys), [0, 1, 2]);
    }
}
