//! Slices a batch by the size that it has after a cast.
//!
//! Dictionaries, run ends and views store a repeated value once, so the size of a batch in memory
//! does not bound that of its plain arrays.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int16Type, Int32Type, Int64Type, RunEndIndexType};
use arrow_array::{Array, GenericListViewArray, OffsetSizeTrait, RecordBatch, RunArray};
use arrow_buffer::ArrowNativeType;
use arrow_schema::DataType;

use super::error::CastError;
use crate::error;
use crate::limits::{MAX_RECORD_BYTES, MIB, TARGET_ROW_GROUP_BYTES};

/// The minimum size of a value, since even a BOOLEAN or a NULL takes a word while it is encoded.
const VALUE_BYTES: usize = 8;
/// Measuring stops at this size, which exceeds every limit. That bounds its time and all sums.
const MAX_MEASURED_BYTES: usize = 2 * MAX_RECORD_BYTES;
/// The allowance for the per-value overhead of a row whose data has the maximum size.
const ROW_OVERHEAD_BYTES: usize = MIB;

/// Returns how many leading rows of `batch` can be cast at once, and their size after the cast.
/// That is at least one row, unless `batch` is empty.
///
/// `padding_bytes` is added for each row, for columns that the cast fills with NULLs or a constant.
///
/// # Errors
///
/// `Limit`, with the row 0, if the first row alone exceeds [`MAX_RECORD_BYTES`].
pub fn measure_castable_rows(
    batch: &RecordBatch,
    padding_bytes: usize,
) -> Result<CastableRows, CastError> {
    let mut row_count = batch.num_rows();
    loop {
        let column_sizes = batch
            .columns()
            .iter()
            .map(|array| measure_rows(array, 0..row_count));
        let size_bytes = sum_sizes(column_sizes.chain([multiply_size(row_count, padding_bytes)]));
        if row_count > 1 && size_bytes > TARGET_ROW_GROUP_BYTES {
            row_count = (row_count / size_bytes.div_ceil(TARGET_ROW_GROUP_BYTES)).max(1);
            continue;
        }
        if size_bytes > MAX_RECORD_BYTES + ROW_OVERHEAD_BYTES {
            return Err(CastError {
                row: Some(0),
                error: error!(
                    Limit,
                    "the row expands past the limit of {} MiB, counting at least {VALUE_BYTES} bytes for each value; split it over several rows",
                    MAX_RECORD_BYTES / MIB
                ),
            });
        }
        return Ok(CastableRows {
            row_count,
            size_bytes,
        });
    }
}

/// The result of [`measure_castable_rows`].
#[derive(Clone, Copy, Debug)]
pub struct CastableRows {
    /// The number of leading rows.
    pub row_count: usize,
    /// An estimate of their size as plain arrays.
    pub size_bytes: usize,
}

fn sum_sizes(sizes: impl IntoIterator<Item = usize>) -> usize {
    let mut total_bytes = 0;
    for size_bytes in sizes {
        total_bytes += size_bytes.min(MAX_MEASURED_BYTES);
        if total_bytes >= MAX_MEASURED_BYTES {
            break;
        }
    }
    total_bytes
}

fn multiply_size(count: usize, size_bytes: usize) -> usize {
    count.saturating_mul(size_bytes).min(MAX_MEASURED_BYTES)
}

/// Estimates the size of `rows` as a plain array.
fn measure_rows(array: &dyn Array, rows: Range<usize>) -> usize {
    if rows.is_empty() {
        return 0;
    }
    let row_count = rows.len();
    let slot_bytes = multiply_size(row_count, VALUE_BYTES);
    let add_slots = |data_bytes: usize| sum_sizes([slot_bytes, data_bytes]);
    // The low 32 bits of a view are the length of its value.
    let measure_views = |views: &[u128]| {
        let lengths = views[rows.clone()].iter().map(|&view| view as u32 as usize);
        add_slots(lengths.sum())
    };
    match array.data_type() {
        DataType::Utf8 => add_slots(get_span(array.as_string::<i32>().offsets(), &rows).len()),
        DataType::LargeUtf8 => add_slots(get_span(array.as_string::<i64>().offsets(), &rows).len()),
        DataType::Binary => add_slots(get_span(array.as_binary::<i32>().offsets(), &rows).len()),
        DataType::LargeBinary => {
            add_slots(get_span(array.as_binary::<i64>().offsets(), &rows).len())
        }
        DataType::Utf8View => measure_views(array.as_string_view().views()),
        DataType::BinaryView => measure_views(array.as_binary_view().views()),
        DataType::FixedSizeBinary(width) => add_slots(multiply_size(row_count, width.as_usize())),
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            measure_rows(list.values(), get_span(list.offsets(), &rows)).max(slot_bytes)
        }
        DataType::LargeList(_) => {
            let list = array.as_list::<i64>();
            measure_rows(list.values(), get_span(list.offsets(), &rows)).max(slot_bytes)
        }
        DataType::Map(..) => {
            let map = array.as_map();
            measure_rows(map.entries(), get_span(map.offsets(), &rows)).max(slot_bytes)
        }
        DataType::FixedSizeList(_, length) => {
            let elements = rows.start * length.as_usize()..rows.end * length.as_usize();
            measure_rows(array.as_fixed_size_list().values(), elements).max(slot_bytes)
        }
        DataType::ListView(_) => measure_list_views(array.as_list_view::<i32>(), rows),
        DataType::LargeListView(_) => measure_list_views(array.as_list_view::<i64>(), rows),
        DataType::Struct(_) => {
            let children = array.as_struct().columns().iter();
            sum_sizes(children.map(|child| measure_rows(child, rows.clone()))).max(slot_bytes)
        }
        DataType::Dictionary(_, value_type) if !value_type.is_primitive() => {
            measure_dictionary(array, rows).max(slot_bytes)
        }
        DataType::RunEndEncoded(run_ends, _) => match run_ends.data_type() {
            DataType::Int16 => measure_runs(array.as_run::<Int16Type>(), rows),
            DataType::Int32 => measure_runs(array.as_run::<Int32Type>(), rows),
            _ => measure_runs(array.as_run::<Int64Type>(), rows),
        },
        DataType::Union(..) => {
            let union = array.as_union();
            sum_sizes(rows.map(|row| {
                let offset = union.value_offset(row);
                measure_rows(union.child(union.type_id(row)), offset..offset + 1)
            }))
        }
        data_type => {
            multiply_size(row_count, data_type.primitive_width().unwrap_or(0)).max(slot_bytes)
        }
    }
}

/// Returns the range of bytes or elements that `rows` cover.
fn get_span<O: OffsetSizeTrait>(offsets: &[O], rows: &Range<usize>) -> Range<usize> {
    offsets[rows.start].as_usize()..offsets[rows.end].as_usize()
}

fn measure_list_views<O: OffsetSizeTrait>(
    list: &GenericListViewArray<O>,
    rows: Range<usize>,
) -> usize {
    sum_sizes(rows.map(|row| {
        let start = list.value_offset(row).as_usize();
        let end = start + list.value_size(row).as_usize();
        measure_rows(list.values(), start..end).max(VALUE_BYTES)
    }))
}

fn measure_dictionary(array: &dyn Array, rows: Range<usize>) -> usize {
    let row_count = rows.len();
    let entries = array.as_any_dictionary().values();
    if entries.is_empty() || multiply_size(row_count, VALUE_BYTES) == MAX_MEASURED_BYTES {
        return multiply_size(row_count, VALUE_BYTES);
    }
    let measure_entry = |key: usize| measure_rows(entries, key..key + 1);
    // Usually there are few entries and all are short, and then no key needs to be read.
    if entries.len() <= row_count / 4 {
        let max_entry_bytes = (0..entries.len()).map(measure_entry).max().unwrap_or(0);
        let bound_bytes = multiply_size(row_count, max_entry_bytes);
        if bound_bytes <= TARGET_ROW_GROUP_BYTES / 8 {
            return bound_bytes;
        }
    }
    let slice = array.slice(rows.start, row_count);
    let keys = slice.as_any_dictionary().normalized_keys().into_iter();
    // The key of a NULL is arbitrary.
    sum_sizes(keys.enumerate().map(|(row, key)| {
        if slice.is_null(row) {
            VALUE_BYTES
        } else {
            measure_entry(key)
        }
    }))
}

fn measure_runs<R: RunEndIndexType>(array: &RunArray<R>, rows: Range<usize>) -> usize {
    let run_ends = array.run_ends();
    let mut start = run_ends.offset() + rows.start;
    let end = run_ends.offset() + rows.end;
    let runs = array.get_physical_index(rows.start)..=array.get_physical_index(rows.end - 1);
    sum_sizes(runs.map(|run| {
        let run_end = run_ends.values()[run].as_usize().min(end);
        let run_length = run_end - std::mem::replace(&mut start, run_end);
        multiply_size(run_length, measure_rows(array.values(), run..run + 1))
    }))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{ArrayRef, DictionaryArray, Int32Array, ListArray, StringArray};
    use arrow_buffer::OffsetBuffer;
    use arrow_schema::Field;

    use super::*;
    use crate::ErrorKind;

    /// Returns arrays of 1000 rows, in each layout that stores the value of 1 MiB only once.
    fn build_repeating_arrays() -> Vec<ArrayRef> {
        let entries = Arc::new(StringArray::from(vec!["x".repeat(MIB)]));
        let dictionary = DictionaryArray::new(Int32Array::from(vec![0; 1000]), entries.clone());
        let runs = RunArray::try_new(&Int32Array::from(vec![1000]), &*entries).unwrap();
        let views = arrow_cast::cast(&dictionary, &DataType::Utf8View).unwrap();
        vec![Arc::new(dictionary), Arc::new(runs), views]
    }

    #[test]
    fn repeated_value_counts_in_each_row() {
        for array in build_repeating_arrays() {
            let batch = RecordBatch::try_from_iter([("c", array.slice(10, 900))]).unwrap();
            let rows = measure_castable_rows(&batch, 0).unwrap();
            assert!((8..32).contains(&rows.row_count), "{rows:?}");
            assert_eq!(rows.size_bytes, rows.row_count * (MIB + VALUE_BYTES));
        }
    }

    #[test]
    fn row_that_expands_past_the_limit_is_rejected() {
        for array in build_repeating_arrays() {
            let field = Arc::new(Field::new("element", array.data_type().clone(), true));
            let list = ListArray::new(field, OffsetBuffer::from_lengths([1000]), array, None);
            let batch = RecordBatch::try_from_iter([("c", Arc::new(list) as ArrayRef)]).unwrap();
            let cast_error = measure_castable_rows(&batch, 0).unwrap_err();
            assert_eq!(cast_error.error.kind(), ErrorKind::Limit);
        }
    }
}
