//! Builds the dictionary of a chunk, and stops early if there are too many distinct values.

use std::hash::{BuildHasher, Hasher};

use foldhash::fast::RandomState;
use tunnel_runtime::simd::run_vectorized;

use super::bits;
use super::leaf::{ByteArrays, Values};
use super::value_parts::ValueParts;

/// At this many entries, the number of repeats so far is used to estimate the cardinality.
const ESTIMATION_ENTRY_COUNT: usize = 4096;
const EMPTY_SLOT: u32 = u32::MAX;

/// Dictionary-encoded values.
pub(super) struct Dictionary<Entries = ValueParts> {
    /// The values, in order of first appearance. They must be distinct in a dictionary page.
    pub(super) entries: Entries,
    /// The index in `entries` of each value.
    pub(super) keys: Vec<u32>,
}

impl<Entries> Dictionary<Entries> {
    #[inline(always)]
    fn map_entries<T>(self, convert: impl FnOnce(Entries) -> T) -> Dictionary<T> {
        Dictionary {
            entries: convert(self.entries),
            keys: self.keys,
        }
    }
}

/// Builds the dictionary, unless it has, or is estimated to have, more than `max_entries` entries.
pub(super) fn build_dictionary(values: &ValueParts, max_entries: usize) -> Option<Dictionary> {
    let hash_state = RandomState::default();
    let value_count = values.len();
    run_vectorized(
        #[inline(always)]
        || match values {
            ValueParts::Words(words) if let Some(range) = find_dense_range(words) => {
                let dictionary = deduplicate_by_index(words.iter().copied(), range, max_entries)?;
                Some(dictionary.map_entries(ValueParts::Words))
            }
            ValueParts::Words(words) => {
                let dictionary = deduplicate_by_hash(
                    std::iter::once(words.iter().copied()),
                    value_count,
                    max_entries,
                    |word| hash_state.hash_one(word),
                    |left, right| left == right,
                )?;
                Some(dictionary.map_entries(ValueParts::Words))
            }
            ValueParts::Bytes(parts) => {
                type PrefixedValue<'a> = (u128, &'a [u8]);
                let dictionary = deduplicate_by_hash(
                    parts
                        .iter()
                        .map(|part| part.as_slice().iter_with_prefixes()),
                    value_count,
                    max_entries,
                    #[inline(always)]
                    |(prefix, value): PrefixedValue| {
                        let mut hasher = hash_state.build_hasher();
                        hasher.write_u128(prefix);
                        if value.len() > 16 {
                            hasher.write(&value[16..]);
                        }
                        hasher.finish()
                    },
                    #[inline(always)]
                    |(left_prefix, left): PrefixedValue, (right_prefix, right): PrefixedValue| {
                        left_prefix == right_prefix
                            && left.len() == right.len()
                            && (left.len() <= 16 || left == right)
                    },
                )?;
                Some(dictionary.map_entries(|entries| {
                    let mut arrays = ByteArrays::with_capacity(entries.len());
                    entries.iter().for_each(|(_, value)| arrays.push(value));
                    Values::Bytes(arrays).into()
                }))
            }
        },
    )
}

impl Dictionary {
    /// Returns the dictionary with only the entries that `keys` references.
    pub(super) fn from_referenced_entries(entries: &Values, keys: &[u32]) -> Self {
        let range = DenseRange {
            min: 0,
            length: entries.len(),
        };
        let words = keys.iter().map(|&key| i64::from(key));
        deduplicate_by_index(words, range, usize::MAX)
            .expect("the number of entries is unlimited")
            .map_entries(|old_keys| {
                let indexes: Vec<_> = old_keys.iter().map(|&key| key as u32).collect();
                entries.take(&indexes).into()
            })
    }

    /// Merges equal entries, which some readers of dictionary pages do not expect.
    pub(super) fn merge_equal_entries(mut self) -> Self {
        if let Some(merged) = build_dictionary(&self.entries, self.entries.len())
            && merged.entries.len() < self.entries.len()
        {
            for key in &mut self.keys {
                *key = merged.keys[*key as usize];
            }
            self.entries = merged.entries;
        }
        self
    }

    /// Returns the bits per key in a data page. There must be at least one entry.
    pub(super) fn get_key_bit_width(&self) -> usize {
        bits::get_bit_width(self.entries.len() as u64 - 1).max(1)
    }
}

/// The `length` consecutive integers from `min`.
#[derive(Clone, Copy)]
struct DenseRange {
    min: i64,
    length: usize,
}

/// Returns the range of `words`, if it is small enough for a directly indexed table.
#[inline(always)]
fn find_dense_range(words: &[i64]) -> Option<DenseRange> {
    #[inline(always)]
    fn find_small_range(words: &[i64]) -> Option<DenseRange> {
        let widen = |(min, max): (i64, i64), &word: &i64| (min.min(word), max.max(word));
        let (min, max) = words.iter().fold((i64::MAX, i64::MIN), widen);
        let difference = usize::try_from(max.checked_sub(min)?).ok()?;
        (difference < 1 << 16).then_some(DenseRange {
            min,
            length: difference + 1,
        })
    }
    // The first few words rule out most columns without a full scan.
    find_small_range(&words[..words.len().min(16)])?;
    find_small_range(words).filter(|range| range.length <= words.len())
}

#[inline(always)]
fn deduplicate_by_index(
    words: impl ExactSizeIterator<Item = i64>,
    range: DenseRange,
    max_entries: usize,
) -> Option<Dictionary<Vec<i64>>> {
    let mut slots = vec![EMPTY_SLOT; range.length];
    let mut entries = Vec::new();
    let mut keys = vec![0; words.len()];
    for (word, key) in words.zip(&mut keys) {
        let slot = &mut slots[(word - range.min) as usize];
        if *slot == EMPTY_SLOT {
            if entries.len() >= max_entries {
                return None;
            }
            *slot = entries.len() as u32;
            entries.push(word);
        }
        *key = *slot;
    }
    Some(Dictionary { entries, keys })
}

#[inline(always)]
fn deduplicate_by_hash<T: Copy>(
    parts: impl Iterator<Item = impl Iterator<Item = T>>,
    value_count: usize,
    max_entries: usize,
    hash: impl Fn(T) -> u64,
    is_equal: impl Fn(T, T) -> bool,
) -> Option<Dictionary<Vec<T>>> {
    let mut slots = vec![EMPTY_SLOT; (value_count * 8).next_power_of_two().min(4096)];
    let mut entries = Vec::<T>::new();
    let mut keys = vec![0; value_count];
    let mut value_index = 0;
    for values in parts {
        for value in values {
            let mut slot_index = hash(value) as usize;
            keys[value_index] = loop {
                slot_index &= slots.len() - 1;
                match entries.get(slots[slot_index] as usize) {
                    Some(&entry) if is_equal(entry, value) => break slots[slot_index],
                    Some(_) => slot_index += 1,
                    None => {
                        let repeat_count = value_index - entries.len();
                        if entries.len() >= max_entries
                            || entries.len() == ESTIMATION_ENTRY_COUNT
                                && max_entries < value_count
                                && repeat_count * 4 * max_entries < ESTIMATION_ENTRY_COUNT.pow(2)
                        {
                            return None;
                        }
                        slots[slot_index] = entries.len() as u32;
                        entries.push(value);
                        if is_overloaded(entries.len(), slots.len()) {
                            slots = rehash_entries(&entries, slots.len() * 4, &hash);
                        }
                        break entries.len() as u32 - 1;
                    }
                }
            };
            value_index += 1;
        }
    }
    Some(Dictionary { entries, keys })
}

/// A load factor of at most 1/8 makes collisions, and their mispredicted branches, rare. A table that
/// would outgrow the L2 cache is filled further, since a cache miss costs more.
#[inline(always)]
fn is_overloaded(entry_count: usize, slot_count: usize) -> bool {
    const MAX_CACHED_SLOT_COUNT: usize = 1 << 16;
    entry_count * 8 > slot_count
        && (slot_count < MAX_CACHED_SLOT_COUNT || entry_count * 3 > slot_count)
}

/// Builds a linear-probing table of `slot_count` slots, which must be a power of two.
#[inline(always)]
fn rehash_entries<T: Copy>(entries: &[T], slot_count: usize, hash: &impl Fn(T) -> u64) -> Vec<u32> {
    let mut slots = vec![EMPTY_SLOT; slot_count];
    let mask = slot_count - 1;
    for (key, &entry) in entries.iter().enumerate() {
        let mut slot_index = hash(entry) as usize & mask;
        while slots[slot_index] != EMPTY_SLOT {
            slot_index = (slot_index + 1) & mask;
        }
        slots[slot_index] = key as u32;
    }
    slots
}
