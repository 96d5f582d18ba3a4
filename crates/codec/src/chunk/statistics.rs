//! Validates a leaf's values against its type, and computes its statistics.

use bytes::Bytes;
use parquet::basic::Type as PhysicalType;
use tunnel_runtime::simd::run_vectorized;
use tunnel_types::arrays::validate_utf8;
use tunnel_types::{Result, Type, bail, quote_text};

use super::bits::decode_big_endian;
use super::column_chunk::ChunkStatistics;
use super::leaf::{ByteArrays, Leaf, Levels, Values, read_prefix};
use super::leaf_type::LeafType;

/// Text bounds are truncated to this many characters, as in Delta Lake.
const MAX_BOUND_CHARS: usize = 32;

/// The bounds of a leaf's values, in the encoding of Parquet statistics.
#[derive(Default)]
struct Bounds {
    min_max: Option<[Vec<u8>; 2]>,
    is_truncated: bool,
}

impl Bounds {
    fn exact(min_max: [Vec<u8>; 2]) -> Self {
        Self {
            min_max: Some(min_max),
            is_truncated: false,
        }
    }
}

/// Whether to check the range of integers and the length of text against the leaf's type.
#[derive(Clone, Copy, PartialEq)]
enum TypeLimits {
    Enforce,
    Ignore,
}

/// Checks that `leaf_type` allows every value of `leaf`, and returns the statistics.
pub(crate) fn verify_leaf(leaf_type: &LeafType, leaf: &Leaf) -> Result<ChunkStatistics> {
    summarize_leaf(leaf_type, leaf, TypeLimits::Enforce)
}

/// Returns the statistics of stored values, which another engine may have written outside the range
/// or length that `leaf_type` allows. Text must still be UTF-8.
pub(crate) fn compute_statistics(leaf_type: &LeafType, leaf: &Leaf) -> Result<ChunkStatistics> {
    summarize_leaf(leaf_type, leaf, TypeLimits::Ignore)
}

fn summarize_leaf(
    leaf_type: &LeafType,
    leaf: &Leaf,
    type_limits: TypeLimits,
) -> Result<ChunkStatistics> {
    if let (Values::Bytes(arrays), Type::Text(_)) = (&leaf.values, &leaf_type.data_type) {
        validate_utf8(&arrays.offsets, &arrays.data)?;
    }
    let referenced_entries = leaf
        .keys
        .as_ref()
        .and_then(|keys| filter_referenced_entries(&leaf.values, keys));
    let values = referenced_entries.as_ref().unwrap_or(&leaf.values);
    let bounds = match (values, &leaf_type.data_type) {
        (Values::Words(words), data_type) => {
            match (find_extreme_words(leaf_type, words, |word| word), data_type) {
                (None, _) => Bounds::default(),
                (Some(extremes), Type::Float | Type::Double) => {
                    encode_float_bounds(extremes, leaf_type.physical_type() == PhysicalType::FLOAT)
                }
                (Some([min, max]), _) => {
                    encode_integer_bounds(leaf_type, min.into(), max.into(), type_limits)?
                }
            }
        }
        (Values::Bytes(arrays), Type::Decimal { .. }) => {
            let widen = |(min, max): (i128, i128), value: i128| (min.min(value), max.max(value));
            let unscaled_values = arrays.iter().map(decode_big_endian);
            let (min, max) = unscaled_values.fold((i128::MAX, i128::MIN), widen);
            encode_integer_bounds(leaf_type, min, max, type_limits)?
        }
        (Values::Bytes(arrays), Type::Text(length)) => {
            if type_limits == TypeLimits::Enforce
                && let Some(max_chars) = length.max_chars()
            {
                validate_text_lengths(arrays, max_chars, &leaf_type.data_type)?;
            }
            compute_text_bounds(arrays)
        }
        (Values::Bytes(_), _) => Bounds::default(),
    };
    let non_null_count = match &leaf.levels {
        // The leaf may have only its extreme values.
        Levels::Flat(validity) => validity.count_set_bits(),
        Levels::Nested { .. } => leaf.keys.as_ref().map_or(leaf.values.len(), Vec::len),
    };
    let (min, max) = bounds
        .min_max
        .map(|[min, max]| (Bytes::from(min), Bytes::from(max)))
        .unzip();
    Ok(ChunkStatistics {
        null_count: (leaf.levels.len() - non_null_count) as u64,
        min,
        max,
        is_truncated: bounds.is_truncated,
    })
}

/// Returns the dictionary entries that some key references, or `None` if all are referenced.
pub(crate) fn filter_referenced_entries(entries: &Values, keys: &[u32]) -> Option<Values> {
    let mut is_referenced = vec![false; entries.len()];
    let mut referenced_count = 0;
    // The scan usually ends early, because all entries appear among the first keys.
    for key_batch in keys.chunks(entries.len().max(1024)) {
        key_batch
            .iter()
            .for_each(|&key| is_referenced[key as usize] = true);
        referenced_count = is_referenced.iter().filter(|&&flag| flag).count();
        if referenced_count == entries.len() {
            break;
        }
    }
    if referenced_count == entries.len() {
        return None;
    }
    let indexes: Vec<_> = (0..entries.len() as u32)
        .filter(|&index| is_referenced[index as usize])
        .collect();
    Some(entries.take(&indexes))
}

/// Returns the least and the greatest word of `items`, if there is any. NaNs are beyond all numbers.
#[inline(always)]
pub(super) fn find_extreme_words<T: Copy>(
    leaf_type: &LeafType,
    items: &[T],
    decode_word: impl Fn(T) -> i64,
) -> Option<[i64; 2]> {
    // Inverting the magnitude bits of negative floats makes their words sort in numeric order, with
    // NaNs at both ends. The transformation is its own inverse.
    let magnitude_mask = match leaf_type.physical_type() {
        PhysicalType::FLOAT => i64::from(i32::MAX),
        PhysicalType::DOUBLE => i64::MAX,
        _ => 0,
    };
    let invert_if_negative = |word: i64| word ^ (word >> 63 & magnitude_mask);
    let (min, max) = run_vectorized(
        #[inline(always)]
        || {
            items
                .iter()
                .map(|&item| invert_if_negative(decode_word(item)))
                .fold((i64::MAX, i64::MIN), |(min, max), sort_key| {
                    (min.min(sort_key), max.max(sort_key))
                })
        },
    );
    (min <= max).then(|| [min, max].map(invert_if_negative))
}

/// Encodes `min` and `max`, after checking them against any enforced range of the type.
fn encode_integer_bounds(
    leaf_type: &LeafType,
    min: i128,
    max: i128,
    type_limits: TypeLimits,
) -> Result<Bounds> {
    if min > max {
        return Ok(Bounds::default());
    }
    if type_limits == TypeLimits::Enforce
        && let Some(range) = leaf_type.data_type.integer_range()
        && !(range.contains(&min) && range.contains(&max))
    {
        bail!(
            BadData,
            "a value {}",
            leaf_type.data_type.describe_out_of_range()
        );
    }
    let byte_width = leaf_type.byte_width().unwrap_or(16);
    let encode_bound = |bound: i128| {
        if leaf_type.is_byte_array() {
            bound.to_be_bytes()[16 - byte_width..].to_vec()
        } else {
            bound.to_le_bytes()[..byte_width].to_vec()
        }
    };
    Ok(Bounds::exact([min, max].map(encode_bound)))
}

/// Returns no bounds if there is a NaN, because engines disagree on its sort order.
fn encode_float_bounds(extreme_words: [i64; 2], is_f32: bool) -> Bounds {
    let [min, max] = extreme_words.map(|word| {
        if is_f32 {
            f32::from_bits(word as u32).into()
        } else {
            f64::from_bits(word as u64)
        }
    });
    if min.is_nan() || max.is_nan() {
        return Bounds::default();
    }
    // Parquet requires a zero bound to cover both signed zeros.
    let min = if min == 0.0 { -0.0 } else { min };
    let max = if max == 0.0 { 0.0 } else { max };
    let encode_bound = |bound: f64| {
        if is_f32 {
            (bound as f32).to_le_bytes().to_vec()
        } else {
            bound.to_le_bytes().to_vec()
        }
    };
    Bounds::exact([min, max].map(encode_bound))
}

fn validate_text_lengths(texts: &ByteArrays, max_chars: usize, data_type: &Type) -> Result<()> {
    let count_chars = |text: &[u8]| text.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
    let is_too_long = |text: &&[u8]| text.len() > max_chars && count_chars(text) > max_chars;
    if let Some(text) = texts.iter().find(is_too_long) {
        bail!(
            BadData,
            "{} is longer than {data_type} allows",
            quote_text(&String::from_utf8_lossy(text))
        );
    }
    Ok(())
}

fn compute_text_bounds(texts: &ByteArrays) -> Bounds {
    let extremes = TextExtremes::from_offsets(&texts.offsets, &texts.data);
    let Some([min, max]) = extremes.into_texts() else {
        return Bounds::default();
    };
    let lower_bound = truncate_text(min);
    let max_prefix = truncate_text(max);
    let is_max_truncated = max_prefix.len() < max.len();
    let is_truncated = lower_bound.len() < min.len() || is_max_truncated;
    let upper_bound = if is_max_truncated {
        increment_text(max_prefix)
    } else {
        Some(max_prefix)
    };
    Bounds {
        min_max: upper_bound.map(|upper_bound| [lower_bound, upper_bound].map(String::into_bytes)),
        is_truncated,
    }
}

/// The least and the greatest of the texts that were added, each after its big-endian prefix.
/// Prefixes sort as the texts do, so most comparisons need only those.
pub(super) struct TextExtremes<'a> {
    /// Its prefix is `u128::MAX`, which no UTF-8 has, until a text is added.
    min: (u128, &'a [u8]),
    max: (u128, &'a [u8]),
}

impl Default for TextExtremes<'_> {
    fn default() -> Self {
        Self {
            min: (u128::MAX, &[]),
            max: (0, &[]),
        }
    }
}

impl<'a> TextExtremes<'a> {
    /// Finds the extremes of texts in Arrow's variable-length layout.
    pub(super) fn from_offsets(offsets: &[i32], data: &'a [u8]) -> Self {
        let mut extremes = Self::default();
        for &[start, end] in offsets.array_windows() {
            extremes.add_text(&data[start as usize..], (end - start) as usize);
        }
        extremes
    }

    /// Adds the first `length` bytes of `data`.
    #[inline(always)]
    pub(super) fn add_text(&mut self, data: &'a [u8], length: usize) {
        let prefix = read_prefix(data, length).swap_bytes();
        if prefix <= self.min.0 {
            self.min = self.min.min((prefix, &data[..length]));
        }
        if prefix >= self.max.0 {
            self.max = self.max.max((prefix, &data[..length]));
        }
    }

    /// Returns the least and the greatest text, if there is any.
    pub(super) fn into_texts(self) -> Option<[&'a [u8]; 2]> {
        (self.min.0 <= self.max.0).then_some([self.min.1, self.max.1])
    }
}

/// Returns a short prefix of the UTF-8 `text` that gives the same bounds.
pub(super) fn truncate_for_bound(text: &[u8]) -> &[u8] {
    let mut char_offsets = (0..text.len()).filter(|&offset| text[offset] & 0xc0 != 0x80);
    // One more character shows that the bound is truncated.
    &text[..char_offsets.nth(MAX_BOUND_CHARS + 1).unwrap_or(text.len())]
}

fn truncate_text(text: &[u8]) -> String {
    let prefix = String::from_utf8_lossy(&text[..text.len().min(4 * MAX_BOUND_CHARS)]);
    prefix.chars().take(MAX_BOUND_CHARS).collect()
}

/// Returns an upper bound of all texts that start with `prefix`, by incrementing the last character
/// that has a successor.
fn increment_text(mut prefix: String) -> Option<String> {
    let successor = std::iter::from_fn(|| prefix.pop())
        .find_map(|last_char| char::from_u32(last_char as u32 + 1))?;
    prefix.push(successor);
    Some(prefix)
}
