//! Keeps the values that a predicate decoded for its matching rows, so that reading those rows need
//! not fetch and decompress the same chunks again.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow_buffer::BooleanBuffer;
use arrow_select::filter::filter;
use arrow_select::take::take;
use tunnel_codec::refine_selection;
use tunnel_runtime::{MemoryPool, MemoryReservation};
use tunnel_types::Result;
use tunnel_types::arrays::get_offsets_and_bytes;
use tunnel_types::limits::MIB;

/// Values are kept if at most one in this many rows matches. Encoding more costs more than
/// decompressing all.
const MIN_ROWS_PER_MATCH: usize = 4;
/// A chunk with a dictionary is slow to decode only if it has an entry for one in this many rows.
const MAX_ROWS_PER_ENTRY: usize = 4;
/// The maximum size of one column's values.
const MAX_ARRAY_BYTES: usize = 4 * MIB;

/// One conjunct's columns, for the rows that the earlier conjuncts accept, and its result.
pub(super) struct EvaluatedBatch {
    pub(super) batch: RecordBatch,
    pub(super) mask: BooleanBuffer,
}

/// The values of some flat columns in the matching rows of one row group.
#[derive(Default)]
pub(super) struct MatchedValues {
    /// Each column's name and values, which are never a dictionary array.
    columns: Vec<(String, ArrayRef)>,
    reservation: Option<MemoryReservation>,
}

impl MatchedValues {
    /// Collects the values that are worth keeping from the last `batches` of a row group that has
    /// `stored_row_count` rows.
    pub(super) fn collect(batches: Vec<EvaluatedBatch>, stored_row_count: usize) -> Result<Self> {
        let mut columns = Vec::<(String, ArrayRef)>::new();
        let mut later_mask: Option<BooleanBuffer> = None;
        for EvaluatedBatch { batch, mut mask } in batches.into_iter().rev() {
            if let Some(later_mask) = &later_mask {
                mask = refine_selection(&mask, later_mask);
            }
            if !(1..=stored_row_count / MIN_ROWS_PER_MATCH).contains(&mask.count_set_bits()) {
                break;
            }
            for (field, array) in batch.schema_ref().fields().iter().zip(batch.columns()) {
                if columns.iter().all(|(name, _)| name != field.name())
                    && let Some(values) = select_values(array, &mask, stored_row_count)?
                {
                    columns.push((field.name().clone(), values));
                }
            }
            later_mask = Some(mask);
        }
        Ok(Self {
            columns,
            reservation: None,
        })
    }

    /// Returns the values with their memory reserved, or `None` if there are none or they do not fit.
    pub(super) fn reserve_memory(mut self, pool: &MemoryPool) -> Option<Self> {
        let arrays = self.columns.iter().map(|(_, array)| array);
        let size_bytes = arrays.map(Array::get_array_memory_size).sum();
        if self.columns.is_empty() || size_bytes > pool.capacity_bytes() {
            return None;
        }
        self.reservation = Some(pool.try_reserve(size_bytes)?);
        Some(self)
    }

    /// Returns the values of the column `column_name` in the matching rows with `ranks`.
    pub(super) fn slice_column(&self, column_name: &str, ranks: &Range<usize>) -> Option<ArrayRef> {
        let (_, array) = self.columns.iter().find(|(name, _)| name == column_name)?;
        Some(array.slice(ranks.start, ranks.len()))
    }
}

/// Returns the values of `array` that `mask` selects, unless they are large or fast to decode again.
fn select_values(
    array: &ArrayRef,
    mask: &BooleanBuffer,
    stored_row_count: usize,
) -> Result<Option<ArrayRef>> {
    let predicate = BooleanArray::new(mask.clone(), None);
    let values = match array.as_any_dictionary_opt() {
        None if array.data_type().is_nested() => return Ok(None),
        None => filter(array, &predicate)?,
        Some(dictionary) => {
            let entries = dictionary.values();
            if entries.len() < stored_row_count / MAX_ROWS_PER_ENTRY
                || get_max_value_bytes(entries) * mask.count_set_bits() > MAX_ARRAY_BYTES
            {
                return Ok(None);
            }
            take(entries, &filter(dictionary.keys(), &predicate)?, None)?
        }
    };
    Ok((values.get_array_memory_size() <= MAX_ARRAY_BYTES).then_some(values))
}

/// Returns the length of the longest value of a text or binary `array`, and 0 for any other type.
fn get_max_value_bytes(array: &ArrayRef) -> usize {
    let offsets = get_offsets_and_bytes(array).map_or(&[][..], |(offsets, _)| offsets);
    let lengths = offsets.windows(2).map(|bounds| bounds[1] - bounds[0]);
    lengths.max().unwrap_or(0) as usize
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::types::{Int32Type, Int64Type};
    use arrow_array::{DictionaryArray, Int64Array};

    use super::*;

    fn collect_values(is_match: fn(i64) -> bool) -> MatchedValues {
        let evaluate = |columns: Vec<(&str, ArrayRef)>, mask| EvaluatedBatch {
            batch: RecordBatch::try_from_iter(columns).unwrap(),
            mask,
        };
        let names = Vec::from_iter((0..100).map(|row| format!("n{row}")));
        let names = DictionaryArray::<Int32Type>::from_iter(names.iter().map(String::as_str));
        let kinds = DictionaryArray::<Int32Type>::from_iter(["a"; 100]);
        let even_ids = Int64Array::from_iter_values((0..100).step_by(2));
        let id_mask = BooleanBuffer::from_iter(even_ids.values().iter().map(|&id| is_match(id)));
        let batches = vec![
            evaluate(
                vec![
                    ("name", Arc::new(names) as ArrayRef),
                    ("kind", Arc::new(kinds) as ArrayRef),
                ],
                BooleanBuffer::collect_bool(100, |row| row % 2 == 0),
            ),
            evaluate(vec![("id", Arc::new(even_ids) as ArrayRef)], id_mask),
        ];
        MatchedValues::collect(batches, 100).unwrap()
    }

    #[test]
    fn columns_of_every_conjunct_keep_only_the_rows_that_all_accept() {
        let values = collect_values(|id| id % 30 == 0);
        let ids = values.slice_column("id", &(1..4)).unwrap();
        assert_eq!(ids.as_primitive::<Int64Type>().values()[..], [30, 60, 90]);
        let names = values.slice_column("name", &(1..3)).unwrap();
        let names = Vec::from_iter(names.as_string::<i32>().iter().flatten());
        assert_eq!(names, ["n30", "n60"]);
        assert!(values.slice_column("kind", &(0..1)).is_none());
    }

    #[test]
    fn nothing_is_kept_if_no_row_or_many_rows_match() {
        let pool = MemoryPool::new(1);
        assert!(collect_values(|_| false).reserve_memory(&pool).is_none());
        assert!(collect_values(|_| true).reserve_memory(&pool).is_none());
    }
}
