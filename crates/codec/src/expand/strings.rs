//! Builds text arrays from dictionaries, and view arrays from plain ones.

use std::borrow::Cow;

use arrow_array::builder::make_view;
use arrow_array::types::{ByteArrayType, ByteViewType};
use arrow_array::{Array, GenericByteArray, GenericByteViewArray, StringArray, UInt32Array};
use arrow_buffer::OffsetBuffer;
use tunnel_runtime::simd::run_vectorized;

/// Expands the `entries` and `keys` of a dictionary array of short strings into a plain array.
///
/// Returns `None` if this fast path does not apply: there are more entries than keys, an entry
/// exceeds 128 bytes, or the result could overflow 32-bit offsets.
pub(super) fn expand_short_strings(
    entries: &StringArray,
    keys: &UInt32Array,
) -> Option<StringArray> {
    if entries.len() > keys.len() {
        return None;
    }
    match entries.offsets().lengths().max()? {
        ..=16 => expand_padded_entries::<16>(entries, keys),
        17..=32 => expand_padded_entries::<32>(entries, keys),
        33..=64 => expand_padded_entries::<64>(entries, keys),
        65..=128 => expand_padded_entries::<128>(entries, keys),
        _ => None,
    }
}

/// Pads each entry to `WIDTH` bytes, so that a row is a fixed-size copy instead of a `memcpy` call.
fn expand_padded_entries<const WIDTH: usize>(
    entries: &StringArray,
    keys: &UInt32Array,
) -> Option<StringArray> {
    i32::try_from(keys.len() * WIDTH).ok()?;
    // NULL rows refer to one more entry, which is empty.
    let mut padded_entries = vec![[0; WIDTH]; entries.len() + 1];
    let mut lengths = vec![0; entries.len() + 1];
    for index in 0..entries.len() {
        let entry = entries.value(index).as_bytes();
        padded_entries[index][..entry.len()].copy_from_slice(entry);
        lengths[index] = entry.len() as i32;
    }
    let mut row_keys = Cow::from(&keys.values()[..]);
    if let Some(nulls) = keys.nulls() {
        let row_keys = row_keys.to_mut();
        for row in (!nulls.inner()).set_indices() {
            row_keys[row] = entries.len() as u32;
        }
    }

    let lengths = &lengths[..];
    let mut offsets = Vec::with_capacity(keys.len() + 1);
    offsets.push(0);
    let mut end = 0;
    offsets.extend(row_keys.iter().map(move |&key| {
        end += lengths[key as usize];
        end
    }));
    let total_bytes = offsets[keys.len()] as usize;

    let mut data = Vec::<u8>::with_capacity(total_bytes + WIDTH);
    let uninitialized = data.spare_capacity_mut();
    let padded_entries = &padded_entries[..];
    let rows = offsets.iter().zip(row_keys.iter());
    run_vectorized(
        #[inline(always)]
        move || {
            for (&start, &key) in rows {
                let start = start as u32 as usize;
                uninitialized[start..start + WIDTH]
                    .write_copy_of_slice(&padded_entries[key as usize]);
            }
        },
    );
    // SAFETY: the rows were written in order, each from the end of the previous one, and each
    // retains a whole entry. So the first `total_bytes` bytes are initialized UTF-8, and the offsets
    // are non-decreasing and on character boundaries.
    unsafe {
        data.set_len(total_bytes);
        let offsets = OffsetBuffer::new_unchecked(offsets.into());
        Some(StringArray::new_unchecked(
            offsets,
            data.into(),
            keys.nulls().cloned(),
        ))
    }
}

/// Returns views of the values of `array`, which share its data buffer.
pub(super) fn convert_to_views<T, V>(array: &GenericByteArray<T>) -> GenericByteViewArray<V>
where
    T: ByteArrayType<Offset = i32>,
    V: ByteViewType<Native = T::Native>,
{
    let data = array.value_data();
    let views = array.value_offsets().windows(2).map(|bounds| {
        let value = &data[bounds[0] as usize..bounds[1] as usize];
        make_view(value, 0, bounds[0] as u32)
    });
    let buffers = vec![array.values().clone()];
    // SAFETY: each view is of one value of `array`, which has the same native type, in buffer 0.
    unsafe {
        GenericByteViewArray::new_unchecked(views.collect(), buffers.into(), array.nulls().cloned())
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::StringViewArray;
    use arrow_array::cast::AsArray;
    use arrow_select::take::take;

    use super::*;

    #[test]
    fn expansion_and_views_equal_take_at_every_entry_length() {
        let keys = (0..200_u32).map(|row| (row % 7 != 3).then_some(row % 3));
        let keys = UInt32Array::from_iter(keys).slice(5, 190);
        for length in 0..=128 {
            let entries = StringArray::from(vec!["é".into(), "x".repeat(length), String::new()]);
            let expected = take(&entries, &keys, None).unwrap();
            let expanded = expand_short_strings(&entries, &keys).unwrap();
            assert_eq!(&expanded, expected.as_string::<i32>());

            let slice = expanded.slice(9, 100);
            let views: StringViewArray = convert_to_views(&slice);
            views.to_data().validate_full().unwrap();
            assert!(views.iter().eq(slice.iter()));
        }
    }
}
