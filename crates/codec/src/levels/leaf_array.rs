//! Builds the Arrow array of one leaf from its dense values and its validity.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, BooleanArray, DictionaryArray, UInt32Array, new_null_array};
use arrow_buffer::{ArrowNativeType, BooleanBuffer, NullBuffer};
use tunnel_runtime::simd::run_vectorized;
use tunnel_types::{Result, Type, arrays, bail};

use crate::chunk::{Values, decode_big_endian};

/// With at most this many non-NULL values in 64 rows, filling runs is faster than copying each row.
const MAX_SPARSE_VALUE_COUNT: u32 = 8;

/// Builds an array with one entry for each bit of `validity`. Text and binary values with `keys`
/// become a dictionary array.
pub(super) fn build_leaf_array(
    data_type: &Type,
    values: Values,
    keys: Option<Vec<u32>>,
    validity: BooleanBuffer,
) -> Result<ArrayRef> {
    let value_count = keys.as_ref().map_or(values.len(), Vec::len);
    let non_null_count = validity.count_set_bits();
    if value_count != non_null_count {
        bail!(
            BadData,
            "the Parquet chunk is malformed: its levels define {non_null_count} values, but it has {value_count}"
        );
    }
    let nulls = to_null_buffer(validity);
    match (values, data_type) {
        (Values::Words(words), Type::Int | Type::Date | Type::Float) => {
            build_converted_array(data_type, &words, keys, nulls, |word| word as i32)
        }
        (Values::Words(words), Type::Decimal { .. }) => {
            build_converted_array(data_type, &words, keys, nulls, i128::from)
        }
        (Values::Words(words), _) => {
            let words = materialize_values(words, keys, nulls.as_ref());
            match data_type {
                Type::Boolean => {
                    let bitmap = BooleanBuffer::collect_bool(words.len(), |row| words[row] != 0);
                    Ok(Arc::new(BooleanArray::new(bitmap, nulls)))
                }
                _ => arrays::from_ints(data_type, words, nulls),
            }
        }
        (Values::Bytes(byte_arrays), Type::Decimal { .. }) => {
            let decimals = byte_arrays.iter().map(decode_big_endian).collect();
            let decimals = materialize_values(decimals, keys, nulls.as_ref());
            arrays::from_native_values(data_type, decimals, nulls)
        }
        (Values::Bytes(byte_arrays), _) => match keys {
            Some(keys) => {
                let entries =
                    arrays::from_bytes(data_type, byte_arrays.offsets, byte_arrays.data, None)?;
                build_dictionary_array(entries, keys, nulls)
            }
            None => {
                // The final offset serves as the padding value.
                let mut offsets = insert_null_slots(byte_arrays.offsets, nulls.as_ref());
                offsets.push(byte_arrays.data.len() as i32);
                arrays::from_bytes(data_type, offsets, byte_arrays.data, nulls)
            }
        },
    }
}

/// Converts `words` to their native type first, since keys and NULLs only add to their number.
fn build_converted_array<N: ArrowNativeType>(
    data_type: &Type,
    words: &[i64],
    keys: Option<Vec<u32>>,
    nulls: Option<NullBuffer>,
    convert: impl Fn(i64) -> N,
) -> Result<ArrayRef> {
    // `materialize_values` appends one padding value.
    let mut values = Vec::with_capacity(words.len() + 1);
    values.extend(words.iter().map(|&word| convert(word)));
    let values = materialize_values(values, keys, nulls.as_ref());
    arrays::from_native_values(data_type, values, nulls)
}

/// Builds a dictionary array. `keys` and `entries` must be the keys and values of one decoded leaf.
pub(super) fn build_dictionary_array(
    entries: ArrayRef,
    mut keys: Vec<u32>,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    if entries.is_empty() {
        let row_count = nulls.map_or(0, |nulls| nulls.len());
        return Ok(new_null_array(entries.data_type(), row_count));
    }
    keys.push(0);
    let keys = UInt32Array::try_new(insert_null_slots(keys, nulls.as_ref()).into(), nulls)?;
    // SAFETY: the chunk decoder has checked that every key is less than the number of entries. So
    // is the padding key 0, because `entries` is not empty.
    let dictionary = unsafe { DictionaryArray::new_unchecked(keys, entries) };
    Ok(Arc::new(dictionary))
}

/// Converts a validity bitmap, and returns `None` if there is no NULL.
pub(super) fn to_null_buffer(validity: BooleanBuffer) -> Option<NullBuffer> {
    Some(NullBuffer::new(validity)).filter(|nulls| nulls.null_count() > 0)
}

/// Returns one value for each row, by looking up any `keys` and inserting a slot for each NULL.
fn materialize_values<T: Copy + Default>(
    mut values: Vec<T>,
    keys: Option<Vec<u32>>,
    nulls: Option<&NullBuffer>,
) -> Vec<T> {
    if let Some(keys) = keys {
        let entries = std::mem::replace(&mut values, Vec::with_capacity(keys.len() + 1));
        let entries = &entries[..];
        values.extend(keys.iter().map(move |&key| entries[key as usize]));
    }
    values.push(T::default());
    insert_null_slots(values, nulls)
}

/// Inserts a copy of the next value at each NULL. `dense_values` must end with one padding value,
/// which trailing NULLs copy and which is otherwise dropped.
fn insert_null_slots<T: Copy>(mut dense_values: Vec<T>, nulls: Option<&NullBuffer>) -> Vec<T> {
    let Some(nulls) = nulls else {
        dense_values.pop();
        return dense_values;
    };
    let mut spaced_values = Vec::with_capacity(nulls.len() + 2 * 64 + 1);
    let mut remaining_values = &dense_values[..];
    run_vectorized(
        #[inline(always)]
        || {
            for validity_word in nulls.inner().bit_chunks().iter_padded() {
                append_spaced_values(remaining_values, validity_word, &mut spaced_values);
                remaining_values = &remaining_values[validity_word.count_ones() as usize..];
            }
        },
    );
    spaced_values.truncate(nulls.len());
    spaced_values
}

/// Appends one value for each of the 64 bits of `validity_word`.
#[inline(always)]
fn append_spaced_values<T: Copy>(dense_values: &[T], mut validity_word: u64, output: &mut Vec<T>) {
    let mut dense_index = 0;
    if validity_word.count_ones() > MAX_SPARSE_VALUE_COUNT {
        return output.extend((0..64).map(move |bit_index| {
            let value = dense_values[dense_index];
            dense_index += (validity_word >> bit_index & 1) as usize;
            value
        }));
    }
    // Each value fills a fixed number of rows, and is then cut off after its own row.
    let start = output.len();
    output.extend(std::iter::repeat_n(dense_values[0], 64));
    while validity_word != 0 {
        output.truncate(start + validity_word.trailing_zeros() as usize + 1);
        dense_index += 1;
        output.extend(std::iter::repeat_n(dense_values[dense_index], 64));
        validity_word &= validity_word - 1;
    }
    output.truncate(start + 64);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn null_slots_copy_the_next_value_at_every_density() {
        let mut rng = fastrand::Rng::with_seed(0);
        for percent in 0..=100 {
            let validity: Vec<_> = (0..rng.usize(1..400))
                .map(|_| rng.u8(..100) < percent)
                .collect();
            let count_values = |rows: &[bool]| rows.iter().filter(|&&is_valid| is_valid).count();
            let expected: Vec<_> = (0..validity.len())
                .map(|row| count_values(&validity[..row]))
                .collect();
            let dense_values = (0..=count_values(&validity)).collect();
            assert_eq!(
                insert_null_slots(dense_values, Some(&validity.into())),
                expected
            );
        }
    }
}
