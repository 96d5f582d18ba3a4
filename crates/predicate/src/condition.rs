//! The tree of a predicate whose names and literals are resolved against a schema.

use std::borrow::Borrow;
use std::hash::Hash;
use std::ops::RangeInclusive;

use foldhash::HashSet;
use tunnel_types::Type;

use crate::pattern::LikePattern;
use crate::syntax::Operator;

/// A set of at most this many values is searched without hashing.
const MAX_LINEAR_SEARCH_VALUES: usize = 8;

/// About one in this many absent keys passes the filter of a [`KeySet`].
const FILTER_BITS_PER_KEY: usize = 64;

/// A condition with SQL's three-valued logic, in which `None` is NULL.
#[derive(Clone, Debug)]
pub(crate) enum Condition {
    Constant(Option<bool>),
    And(Vec<Condition>),
    Or(Vec<Condition>),
    Not(Box<Condition>),
    /// Whether the inner condition has the given result. Never NULL.
    Is(Box<Condition>, Option<bool>),
    IsNull(Field),
    /// NULL where the field is NULL.
    Test(Field, ValueTest),
    CompareFields(Field, Operator, Field),
}

/// A column, or a struct field at any depth.
#[derive(Clone, Debug)]
pub(crate) struct Field {
    /// The names as the schema spells them.
    pub(crate) path: Vec<String>,
    pub(crate) data_type: Type,
}

/// A test of one value that is not NULL.
#[derive(Clone, Debug)]
pub(crate) enum ValueTest {
    /// Whether the value's [key](crate::key) is in the range.
    KeyRange(RangeInclusive<i128>),
    KeySet(KeySet),
    /// A comparison of text or binary values, byte by byte.
    CompareBytes(Operator, Vec<u8>),
    ByteSet(ValueSet<Vec<u8>>),
    Like(LikePattern),
}

impl Condition {
    /// Calls `visit` for each field reference, from left to right.
    pub(crate) fn visit_fields<'a>(&'a self, visit: &mut impl FnMut(&'a Field)) {
        match self {
            Self::Constant(_) => {}
            Self::And(terms) | Self::Or(terms) => {
                terms.iter().for_each(|term| term.visit_fields(visit));
            }
            Self::Not(inner) | Self::Is(inner, _) => inner.visit_fields(visit),
            Self::IsNull(field) | Self::Test(field, _) => visit(field),
            Self::CompareFields(left, _, right) => {
                visit(left);
                visit(right);
            }
        }
    }

    /// Estimates the number of bytes that the condition occupies.
    pub(crate) fn estimate_memory(&self) -> usize {
        // A set stores each value twice, and its hash table is at least half full.
        let child_bytes = match self {
            Self::And(terms) | Self::Or(terms) => terms.iter().map(Self::estimate_memory).sum(),
            Self::Not(inner) | Self::Is(inner, _) => inner.estimate_memory(),
            Self::Test(_, ValueTest::KeySet(keys)) => {
                3 * size_of_val(&keys.values.sorted[..]) + size_of_val(&keys.filter[..])
            }
            Self::Test(_, ValueTest::ByteSet(values)) => {
                let content_bytes: usize = values.sorted.iter().map(Vec::len).sum();
                3 * size_of_val(&values.sorted[..]) + 2 * content_bytes
            }
            Self::Test(_, ValueTest::CompareBytes(_, bytes)) => bytes.len(),
            _ => 0,
        };
        2 * size_of::<Self>() + child_bytes
    }
}

/// The values of an `IN` list: hashed for testing rows, and sorted for testing bounds.
#[derive(Clone, Debug)]
pub(crate) struct ValueSet<T> {
    sorted: Vec<T>,
    hashed: HashSet<T>,
}

impl<T: Clone + Hash + Ord> ValueSet<T> {
    pub(crate) fn new(mut values: Vec<T>) -> Self {
        values.sort_unstable();
        values.dedup();
        Self {
            hashed: values.iter().cloned().collect(),
            sorted: values,
        }
    }

    #[inline]
    pub(crate) fn contains<Q>(&self, value: &Q) -> bool
    where
        T: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        if self.sorted.len() <= MAX_LINEAR_SEARCH_VALUES {
            self.sorted.iter().any(|item| item.borrow() == value)
        } else {
            self.hashed.contains(value)
        }
    }

    /// Counts the values from `min` to `max`, inclusive. `None` is unbounded.
    pub(crate) fn count_between<Q>(&self, min: &Q, max: Option<&Q>) -> usize
    where
        T: Borrow<Q>,
        Q: Ord + ?Sized,
    {
        let start = self.sorted.partition_point(|item| item.borrow() < min);
        self.sorted[start..].partition_point(|item| max.is_none_or(|max| item.borrow() <= max))
    }
}

/// The keys of an `IN` list, with a Bloom filter that rejects most other keys faster than the set.
#[derive(Clone, Debug)]
pub(crate) struct KeySet {
    pub(crate) values: ValueSet<i128>,
    /// One bit is set for each key. The length is a power of two.
    filter: Vec<u64>,
}

impl KeySet {
    pub(crate) fn new(keys: Vec<i128>) -> Self {
        let values = ValueSet::new(keys);
        let word_count = values.sorted.len() * FILTER_BITS_PER_KEY / u64::BITS as usize;
        let mut filter = vec![0; word_count.next_power_of_two()];
        for &key in &values.sorted {
            let (word_index, mask) = locate_filter_bit(key, filter.len());
            filter[word_index] |= mask;
        }
        Self { values, filter }
    }

    #[inline(always)]
    pub(crate) fn contains(&self, key: i128) -> bool {
        let (word_index, mask) = locate_filter_bit(key, self.filter.len());
        self.filter[word_index] & mask != 0 && self.search_values(key)
    }

    #[inline(never)]
    fn search_values(&self, key: i128) -> bool {
        self.values.contains(&key)
    }
}

/// Returns the word and the bit of `key` in a filter of `word_count` words, by Fibonacci hashing.
#[inline(always)]
fn locate_filter_bit(key: i128, word_count: usize) -> (usize, u64) {
    let hash = (key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bit_index = hash >> (u64::BITS - u64::BITS.ilog2() - word_count.trailing_zeros());
    ((bit_index / 64) as usize, 1 << (bit_index % 64))
}
