//! Replaces the dictionary arrays of decoded batches with arrays of the columns' own types.

mod strings;

use std::iter::zip;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::UInt32Type;
use arrow_array::{Array, ArrayRef, BinaryViewArray, RecordBatch, StringViewArray};
use arrow_schema::{DataType, FieldRef, SchemaRef};
use arrow_select::take::take;
use tunnel_types::limits::{MAX_BATCH_ROWS, TARGET_ROW_GROUP_BYTES};
use tunnel_types::{Result, arrays};

use self::strings::{convert_to_views, expand_short_strings};
use crate::batch_size::{estimate_array_size, split_batch};

const MAX_EXPANDED_BYTES: usize = 2 * TARGET_ROW_GROUP_BYTES;

/// Lazily converts a decoded batch into batches of `schema`, which has no dictionaries. Each is at
/// most twice the target size of a row group, unless it is a single row.
///
/// A top-level text or binary column may have a view type in `schema`. Its values are then not copied.
///
/// # Errors
///
/// An item is `BadData` if its columns do not conform to `schema`.
pub fn expand_dictionaries(
    batch: RecordBatch,
    schema: SchemaRef,
) -> impl Iterator<Item = Result<RecordBatch>> {
    expand_dictionaries_with_limit(batch, schema, MAX_EXPANDED_BYTES)
}

/// Like [`expand_dictionaries`], for batches of at most `max_bytes`.
///
/// # Errors
///
/// Those of [`expand_dictionaries`].
pub fn expand_dictionaries_with_limit(
    batch: RecordBatch,
    schema: SchemaRef,
    max_bytes: usize,
) -> impl Iterator<Item = Result<RecordBatch>> {
    // Measuring a dictionary array reads every key. An upper bound usually makes that unnecessary.
    let size_bound: usize = zip(batch.columns(), schema.fields())
        .map(|(array, field)| compute_size_bound(array, field))
        .sum();
    let max_bytes = if size_bound <= max_bytes {
        usize::MAX
    } else {
        max_bytes
    };
    split_batch(batch, MAX_BATCH_ROWS, max_bytes).map(move |slice| {
        // A column that `schema` lacks is kept, so that the batch is rejected.
        let columns = slice.columns().iter().enumerate().map(|(index, array)| {
            match schema.fields().get(index) {
                Some(field) if is_view(field) => build_views(array),
                _ => expand_dictionary(array),
            }
        });
        let columns = columns.collect::<Result<_>>()?;
        Ok(RecordBatch::try_new(Arc::clone(&schema), columns)?)
    })
}

fn is_view(field: &FieldRef) -> bool {
    matches!(field.data_type(), DataType::Utf8View | DataType::BinaryView)
}

fn compute_size_bound(array: &ArrayRef, field: &FieldRef) -> usize {
    if is_view(field) {
        return array.len() * size_of::<u128>();
    }
    let max_entry_length = array
        .as_dictionary_opt::<UInt32Type>()
        .and_then(|dictionary| arrays::get_offsets_and_bytes(dictionary.values()))
        .and_then(|(offsets, _)| offsets.windows(2).map(|bounds| bounds[1] - bounds[0]).max());
    match max_entry_length {
        Some(length) => array.len() * (4 + length as usize),
        None => estimate_array_size(array, 0..array.len()),
    }
}

/// Expands a dictionary array, and returns any other array unchanged.
pub(crate) fn expand_dictionary(array: &ArrayRef) -> Result<ArrayRef> {
    let Some(dictionary) = array.as_dictionary_opt::<UInt32Type>() else {
        return Ok(array.clone());
    };
    let entries = dictionary.values();
    let keys = dictionary.keys();
    if let Some(strings) = entries.as_string_opt()
        && let Some(expanded) = expand_short_strings(strings, keys)
    {
        return Ok(Arc::new(expanded));
    }
    Ok(take(entries, keys, None)?)
}

/// Converts a text or binary array, or a dictionary of one, to views. Returns any other array unchanged.
fn build_views(array: &ArrayRef) -> Result<ArrayRef> {
    if let Some(dictionary) = array.as_dictionary_opt::<UInt32Type>() {
        let entries = build_views(dictionary.values())?;
        return Ok(take(&entries, dictionary.keys(), None)?);
    }
    Ok(match array.data_type() {
        DataType::Utf8 => Arc::<StringViewArray>::new(convert_to_views(array.as_string())),
        DataType::Binary => Arc::<BinaryViewArray>::new(convert_to_views(array.as_binary())),
        _ => array.clone(),
    })
}
