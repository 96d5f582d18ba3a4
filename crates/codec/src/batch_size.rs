//! Estimates the size of Arrow batches, and splits large ones.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::types::UInt32Type;
use arrow_array::{Array, ArrayRef, RecordBatch};
use tunnel_types::arrays;

/// Estimates the bytes that a batch occupies in memory once its dictionaries are expanded.
pub fn estimate_batch_size(batch: &RecordBatch) -> usize {
    estimate_rows_size(batch, 0..batch.num_rows())
}

fn estimate_rows_size(batch: &RecordBatch, rows: Range<usize>) -> usize {
    batch
        .columns()
        .iter()
        .map(|array| estimate_array_size(array, rows.clone()))
        .sum()
}

/// Estimates the bytes that `rows` occupy without a dictionary, counting at least 4 for each value.
pub(crate) fn estimate_array_size(array: &dyn Array, rows: Range<usize>) -> usize {
    let get_element_range =
        |offsets: &[i32]| offsets[rows.start] as usize..offsets[rows.end] as usize;
    let offset_bytes = 4 * rows.len();
    if let Some(byte_width) = array.data_type().primitive_width() {
        return rows.len() * byte_width.max(4);
    }
    if let Some((offsets, _)) = arrays::get_offsets_and_bytes(array) {
        return offset_bytes + get_element_range(offsets).len();
    }
    if let Some(dictionary) = array.as_dictionary_opt::<UInt32Type>()
        && let Some((offsets, _)) = arrays::get_offsets_and_bytes(dictionary.values())
    {
        let get_entry_length = |&key: &u32| {
            offsets
                .get(key as usize + 1)
                .map_or(0, |end| (end - offsets[key as usize]) as usize)
        };
        let keys = &dictionary.keys().values()[rows];
        return offset_bytes + keys.iter().map(get_entry_length).sum::<usize>();
    }
    let (offsets, children) = arrays::get_children(array);
    let child_rows = offsets.map_or(rows.clone(), get_element_range);
    // Even an empty list has a level in each of its leaves.
    let estimate_child_size = |child: &ArrayRef| {
        offset_bytes * count_leaves(child) + estimate_array_size(child, child_rows.clone())
    };
    offset_bytes.max(children.iter().map(estimate_child_size).sum())
}

fn count_leaves(array: &dyn Array) -> usize {
    let (_, children) = arrays::get_children(array);
    let leaf_count: usize = children.iter().map(|child| count_leaves(child)).sum();
    leaf_count.max(1)
}

/// Returns an upper bound of the number of Parquet values in `rows` of all `columns`.
fn count_values(columns: &[ArrayRef], rows: Range<usize>) -> usize {
    let count_column_values = |array: &ArrayRef| match arrays::get_children(array) {
        (_, children) if children.is_empty() => rows.len(),
        (None, children) => count_values(&children, rows.clone()),
        (Some(offsets), children) => {
            let offsets = &offsets[rows.start..=rows.end];
            let empty_lists = offsets.windows(2).filter(|bounds| bounds[0] == bounds[1]);
            let child_rows = offsets[0] as usize..offsets[rows.len()] as usize;
            empty_lists.count() * count_leaves(array) + count_values(&children, child_rows)
        }
    };
    columns.iter().map(count_column_values).sum()
}

/// Finds by bisection the first of `rows` that has more than `max_values` values.
pub(crate) fn find_oversized_row(
    batch: &RecordBatch,
    rows: Range<usize>,
    max_values: usize,
) -> Option<usize> {
    if count_values(batch.columns(), rows.clone()) <= max_values {
        return None;
    }
    if rows.len() == 1 {
        return Some(rows.start);
    }
    let middle = rows.start + rows.len() / 2;
    find_oversized_row(batch, rows.start..middle, max_values)
        .or_else(|| find_oversized_row(batch, middle..rows.end, max_values))
}

/// Splits a batch into zero-copy slices of at most `max_rows` rows and `max_bytes` estimated bytes.
/// A single row that exceeds `max_bytes` becomes a slice of its own.
pub fn split_batch(
    batch: RecordBatch,
    max_rows: usize,
    max_bytes: usize,
) -> impl Iterator<Item = RecordBatch> {
    let mut start = 0;
    let mut row_count = max_rows;
    std::iter::from_fn(move || {
        // Start from twice the previous slice, and shrink by at least 1/16 until it fits.
        row_count = (row_count * 2).min(max_rows).min(batch.num_rows() - start);
        while row_count > 1 && max_bytes < usize::MAX {
            let size_bytes = estimate_rows_size(&batch, start..start + row_count);
            if size_bytes <= max_bytes {
                break;
            }
            let scaled_row_count = row_count * max_bytes / size_bytes;
            row_count = scaled_row_count.clamp(1, row_count - row_count.div_ceil(16));
        }
        let slice = (row_count > 0).then(|| batch.slice(start, row_count));
        start += row_count;
        slice
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::types::Int32Type;
    use arrow_array::{ListArray, StringArray};

    use super::*;

    #[test]
    fn split_batch_respects_both_limits_and_isolates_a_large_row() {
        let texts = (0..100).map(|row| "x".repeat(if row == 40 { 500 } else { 6 }));
        let array: ArrayRef = Arc::new(StringArray::from_iter_values(texts));
        let batch = RecordBatch::try_from_iter([("c", array)]).unwrap();
        let slices: Vec<_> = split_batch(batch, 8, 100).collect();
        assert_eq!(slices.iter().map(RecordBatch::num_rows).sum::<usize>(), 100);
        for slice in slices {
            assert!(slice.num_rows() <= 8);
            assert!(estimate_batch_size(&slice) <= 100 || slice.num_rows() == 1);
        }
    }

    #[test]
    fn first_oversized_row_is_found() {
        let lists = [3, 0, 11, 10, 12].map(|length| Some(vec![Some(1); length]));
        let array: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists));
        let batch = RecordBatch::try_from_iter([("c", array)]).unwrap();
        assert_eq!(find_oversized_row(&batch, 0..5, 10), Some(2));
        assert_eq!(find_oversized_row(&batch, 0..5, 12), None);
    }
}
