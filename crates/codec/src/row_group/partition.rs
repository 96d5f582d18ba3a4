//! Splits rows by the values of their partition columns.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::HashMap;
use std::ops::Range;

use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow_schema::{ArrowError, SchemaRef};
use arrow_select::concat::concat;
use arrow_select::interleave::interleave;
use arrow_select::take::take;
use rayon::prelude::*;
use tunnel_runtime::cpu;
use tunnel_types::{PartitionValues, Result, Type, Value, bail, partition};

use crate::batch_size::estimate_array_size;
use crate::layout::Layout;

/// Gathering a partition's rows visits every array of a column. That is faster than sorting the whole
/// column if rows have this many bytes, and each partition has this many in each array.
const MIN_GATHERED_BYTES: usize = 64;

/// A stored column, from which the rows of each partition are taken.
enum SourceColumn {
    /// The rows in partition order.
    Sorted(ArrayRef),
    /// The arrays of the input. Their rows are copied only once, just before they are used.
    Unsorted(Vec<ArrayRef>),
}

/// The input rows in partition order.
struct RowOrder {
    indexes: UInt32Array,
    /// The index of each batch's first row.
    batch_starts: Vec<usize>,
}

impl RowOrder {
    /// Returns the batch, and the row within it, for the sorted rows at `range`.
    fn locate_rows(&self, range: Range<usize>) -> Vec<(usize, usize)> {
        let mut batch_index = 0;
        // The rows of one partition are in input order.
        let locate_row = |&row: &u32| {
            let row = row as usize;
            while self
                .batch_starts
                .get(batch_index + 1)
                .is_some_and(|&start| start <= row)
            {
                batch_index += 1;
            }
            (batch_index, row - self.batch_starts[batch_index])
        };
        self.indexes.values()[range]
            .iter()
            .map(locate_row)
            .collect()
    }
}

/// Calls `convert` in parallel with the values and the stored columns of each partition, and returns
/// the results in order of first appearance. Rows keep their order within a partition. `layout` must
/// have a partition column.
pub(super) fn map_partitions<T: Send>(
    layout: &Layout,
    batches: Vec<RecordBatch>,
    convert: impl Fn(PartitionValues, RecordBatch) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let Some(schema) = batches.first().map(RecordBatch::schema) else {
        return Ok(Vec::new());
    };
    // Each column's arrays are freed as soon as they are concatenated, so that the whole input is
    // never in memory twice.
    let collect_arrays = |column_index: usize| -> Vec<ArrayRef> {
        let arrays = batches.iter().map(|batch| batch.column(column_index));
        arrays.cloned().collect()
    };
    let partition_indexes = layout.partition_indexes();
    let stored_indexes: Vec<_> = layout
        .stored_columns()
        .iter()
        .map(|stored_column| stored_column.column_index)
        .collect();
    let key_columns: Vec<_> = partition_indexes
        .iter()
        .copied()
        .map(collect_arrays)
        .collect();
    let stored_columns: Vec<_> = stored_indexes.iter().copied().map(collect_arrays).collect();
    let batch_starts = batches.iter().scan(0, |end, batch| {
        Some(std::mem::replace(end, *end + batch.num_rows()))
    });
    let batch_starts = batch_starts.collect();
    drop(batches);

    let key_arrays = key_columns.into_iter().map(concat_arrays);
    let key_arrays = key_arrays.collect::<Result<Vec<_>, _>>()?;
    let mut partition_ids = vec![0_u32; key_arrays[0].len()];
    let mut first_rows = Vec::new();
    for (array, &column_index) in key_arrays.iter().zip(partition_indexes) {
        let data_type = &layout.columns()[column_index].data_type;
        first_rows = refine_partition_ids(&mut partition_ids, array, data_type)?;
    }

    let offsets = compute_partition_offsets(&partition_ids, first_rows.len());
    let row_order = (!partition_ids.is_sorted()).then(|| RowOrder {
        indexes: sort_rows(&partition_ids, &offsets),
        batch_starts,
    });
    let columns = stored_columns
        .into_par_iter()
        .map(|arrays| prepare_column(arrays, row_order.as_ref(), first_rows.len()));
    let columns: Vec<_> = cpu::collect::<Result<_, _>, _>(columns)?;
    let stored_schema = SchemaRef::from(schema.project(&stored_indexes)?);

    let partitions = first_rows.par_iter().zip(offsets.par_windows(2));
    cpu::collect(partitions.map(|(&first_row, bounds)| {
        let format_key = |(array, &column_index): (&ArrayRef, &usize)| {
            let column = &layout.columns()[column_index];
            let value = Value::from_array(array, first_row, &column.data_type);
            partition::format_value(&value, column)
        };
        let partition_values = key_arrays.iter().zip(partition_indexes).map(format_key);
        let range = bounds[0]..bounds[1];
        let batch = RecordBatch::try_new_with_options(
            stored_schema.clone(),
            take_partition(&columns, row_order.as_ref(), range.clone())?,
            &RecordBatchOptions::new().with_row_count(Some(range.len())),
        )?;
        convert(partition_values.collect::<Result<_>>()?, batch)
    }))
}

/// `row_order` is `None` if the rows are already in partition order.
fn prepare_column(
    arrays: Vec<ArrayRef>,
    row_order: Option<&RowOrder>,
    partition_count: usize,
) -> Result<SourceColumn, ArrowError> {
    let Some(row_order) = row_order else {
        return concat_arrays(arrays).map(SourceColumn::Sorted);
    };
    let sizes = arrays
        .iter()
        .map(|array| estimate_array_size(array, 0..array.len()));
    let min_bytes =
        MIN_GATHERED_BYTES * row_order.indexes.len().max(partition_count * arrays.len());
    if sizes.sum::<usize>() >= min_bytes {
        return Ok(SourceColumn::Unsorted(arrays));
    }
    take(&concat_arrays(arrays)?, &row_order.indexes, None).map(SourceColumn::Sorted)
}

/// Returns the sorted rows at `range` of each column.
fn take_partition(
    columns: &[SourceColumn],
    row_order: Option<&RowOrder>,
    range: Range<usize>,
) -> Result<Vec<ArrayRef>, ArrowError> {
    let locations =
        LazyCell::new(|| row_order.map_or_else(Vec::new, |order| order.locate_rows(range.clone())));
    let take_rows = |column: &SourceColumn| match column {
        SourceColumn::Sorted(array) => Ok(array.slice(range.start, range.len())),
        SourceColumn::Unsorted(arrays) => interleave(
            &arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>(),
            &locations,
        ),
    };
    columns.iter().map(take_rows).collect()
}

fn concat_arrays(arrays: Vec<ArrayRef>) -> Result<ArrayRef, ArrowError> {
    concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())
}

/// Renumbers `partition_ids` so that rows with different values in `array` have different ids.
/// Returns the first row of each partition.
fn refine_partition_ids(
    partition_ids: &mut [u32],
    array: &dyn Array,
    data_type: &Type,
) -> Result<Vec<usize>> {
    #[derive(PartialEq, Eq, Hash)]
    enum Key<'a> {
        Null,
        Integer(i128),
        Text(Cow<'a, str>),
        Binary(Cow<'a, [u8]>),
    }
    let mut new_ids = HashMap::with_hasher(foldhash::fast::RandomState::default());
    let mut first_rows = Vec::new();
    for (row, partition_id) in partition_ids.iter_mut().enumerate() {
        let key = match Value::from_array(array, row, data_type) {
            Value::Null => Key::Null,
            Value::Text(text) => Key::Text(text),
            Value::Binary(bytes) => Key::Binary(bytes),
            Value::Bool(boolean) => Key::Integer(boolean.into()),
            Value::Int(integer) => Key::Integer(integer.into()),
            Value::Decimal(unscaled, _) => Key::Integer(unscaled),
            Value::Float(float) => Key::Integer(float.to_bits().into()),
            Value::List(_) | Value::Map(_) => {
                bail!(Unsupported, "a partition column cannot be {data_type}")
            }
        };
        *partition_id = *new_ids.entry((*partition_id, key)).or_insert_with(|| {
            first_rows.push(row);
            first_rows.len() as u32 - 1
        });
    }
    Ok(first_rows)
}

/// Returns the start of each partition among the sorted rows, followed by the row count.
fn compute_partition_offsets(partition_ids: &[u32], partition_count: usize) -> Vec<usize> {
    let mut offsets = vec![0; partition_count + 1];
    for &partition_id in partition_ids {
        offsets[partition_id as usize + 1] += 1;
    }
    for index in 1..offsets.len() {
        offsets[index] += offsets[index - 1];
    }
    offsets
}

/// Returns the row indexes in partition order, by a stable counting sort.
fn sort_rows(partition_ids: &[u32], offsets: &[usize]) -> UInt32Array {
    let mut next_positions = offsets.to_vec();
    let mut row_order = vec![0; partition_ids.len()];
    for (row, &partition_id) in partition_ids.iter().enumerate() {
        let position = &mut next_positions[partition_id as usize];
        row_order[*position] = row as u32;
        *position += 1;
    }
    row_order.into()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::cast::AsArray;
    use arrow_array::types::Int32Type;
    use arrow_array::{Int32Array, StringArray};
    use tunnel_types::Column;

    use super::*;

    #[test]
    fn partitions_and_their_rows_keep_the_input_order() {
        let columns = vec![
            Column::new("p", Type::STRING),
            Column::new("n", Type::Int),
            Column::new("s", Type::STRING),
        ];
        let layout = Layout::new(columns, &["p".to_owned()]).unwrap();
        let keys = StringArray::from(vec![Some("b"), None, Some("a"), Some("b"), None]);
        // These are long enough to be gathered for each partition.
        let build_text = |number: i32| number.to_string().repeat(4 * MIN_GATHERED_BYTES);
        let texts = StringArray::from_iter_values((0..5).map(build_text));
        let arrays: Vec<ArrayRef> = vec![
            Arc::new(keys),
            Arc::new(Int32Array::from_iter_values(0..5)),
            Arc::new(texts),
        ];
        let batch = RecordBatch::try_new(layout.arrow_schema().clone(), arrays).unwrap();

        let batches = vec![batch.slice(0, 2), batch.slice(2, 0), batch.slice(2, 3)];
        let partitions = map_partitions(&layout, batches, |values, batch| Ok((values, batch)));
        let partitions = partitions.unwrap();
        let actual: Vec<_> = partitions
            .iter()
            .map(|(values, batch)| {
                let numbers = batch.column(0).as_primitive::<Int32Type>();
                let texts = numbers.values().iter().copied().map(build_text);
                assert_eq!(
                    batch.column(1).as_string::<i32>(),
                    &StringArray::from_iter_values(texts)
                );
                (values[0].as_deref(), numbers.values().to_vec())
            })
            .collect();
        let expected = [
            (Some("b"), vec![0, 3]),
            (None, vec![1, 4]),
            (Some("a"), vec![2]),
        ];
        assert_eq!(actual, expected);
    }
}
