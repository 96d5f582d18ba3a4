//! Decodes a row group a few pages at a time.
//!
//! The first rows are then available early, one large column is decoded by several threads, and
//! decoded values are consumed while they are in the CPU cache.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use rayon::prelude::*;
use tunnel_runtime::cpu;
use tunnel_types::Result;

use super::decode::{build_partition_array, decode_leaves, validate_row_group_shape};
use super::encoded::{RowGroup, estimate_decoded_size};
use crate::chunk::{Chunk, decode_chunk, split_page_runs};
use crate::column_error::add_column_context;
use crate::layout::{Layout, StoredColumn};
use crate::levels::{DictionaryPolicy, ExpansionLimit, assemble_column};

/// The minimum uncompressed size of the pages of one column that are decoded together.
const MIN_RUN_BYTES: usize = 128 << 10;

/// Consecutive rows of one column.
struct ColumnRun {
    column_index: usize,
    first_row: usize,
    /// An estimate of the memory that decoding requires.
    decoded_bytes: usize,
    source: RunSource,
}

enum RunSource {
    /// Some pages of the flat leaf with this index.
    Pages(usize, Chunk),
    /// All pages of the column with this index in [`Layout::stored_columns`].
    StoredColumn(usize),
    /// The partition value with this index.
    PartitionValue(usize),
}

/// What the parts of one row group share.
struct SharedState {
    layout: Arc<Layout>,
    row_group: RowGroup,
    expansion_limit: ExpansionLimit,
}

/// Pages of a row group that can be decoded independently of its other parts.
pub struct RowGroupPart {
    shared: Arc<SharedState>,
    runs: Vec<ColumnRun>,
}

impl RowGroupPart {
    /// Splits the first `column_count` columns of `row_group` into parts that decode to about
    /// `target_bytes`, in the order in which a [`PartAssembler`] needs them.
    ///
    /// Returns `None` if no column can be split. That requires a flat column with several pages and
    /// no dictionary.
    ///
    /// # Errors
    ///
    /// Those of [`validate_row_group_shape`].
    pub fn split_row_group(
        layout: &Arc<Layout>,
        row_group: &RowGroup,
        column_count: usize,
        target_bytes: usize,
    ) -> Result<Option<Vec<Self>>> {
        validate_row_group_shape(layout, row_group)?;
        let mut runs = plan_column_runs(layout, row_group)?;
        runs.retain(|run| run.column_index < column_count);
        // A split column also confirms the declared row count, which sizes the partition columns.
        if runs.len() == column_count {
            return Ok(None);
        }
        runs.sort_by_key(|run| run.first_row);

        let shared = Arc::new(SharedState {
            layout: layout.clone(),
            row_group: row_group.clone(),
            expansion_limit: ExpansionLimit::default(),
        });
        let mut parts = Vec::<Self>::new();
        let mut part_bytes = 0;
        for run in runs {
            part_bytes += run.decoded_bytes;
            match parts.last_mut() {
                Some(part) if part_bytes <= target_bytes => part.runs.push(run),
                _ => {
                    part_bytes = run.decoded_bytes;
                    parts.push(Self {
                        shared: shared.clone(),
                        runs: vec![run],
                    });
                }
            }
        }
        Ok(Some(parts))
    }

    /// Estimates the bytes of memory that decoding requires.
    pub fn estimate_decoded_size(&self) -> usize {
        self.runs.iter().map(|run| run.decoded_bytes).sum()
    }

    /// Decodes the part on the CPU pool, and returns arrays with their column indexes. Each array is
    /// the result of `transform`, which must keep its length. A flat column may be a dictionary array.
    ///
    /// # Errors
    ///
    /// Those of [`decode_row_group`](crate::decode_row_group), and of `transform`.
    pub fn decode(
        &self,
        transform: impl Fn(usize, &ArrayRef) -> Result<ArrayRef> + Sync,
    ) -> Result<Vec<(usize, ArrayRef)>> {
        cpu::collect(self.runs.par_iter().map(|run| {
            let array = self.shared.decode_run(run)?;
            Ok((run.column_index, transform(run.column_index, &array)?))
        }))
    }
}

impl SharedState {
    fn decode_run(&self, run: &ColumnRun) -> Result<ArrayRef> {
        let Self {
            layout,
            row_group,
            expansion_limit,
        } = self;
        let column = &layout.columns()[run.column_index];
        let leaves = match &run.source {
            RunSource::PartitionValue(index) => {
                let value = row_group.partition_values[*index].as_deref();
                return build_partition_array(value, column, row_group.row_count);
            }
            RunSource::StoredColumn(index) => {
                let leaf_range = layout.stored_columns()[*index].leaf_range.clone();
                decode_leaves(layout, row_group, leaf_range, None)
            }
            RunSource::Pages(leaf_index, chunk) => {
                decode_chunk(&layout.leaves()[*leaf_index], chunk, None).map(|leaf| vec![leaf])
            }
        };
        leaves
            .and_then(|leaves| {
                assemble_column(column, leaves, expansion_limit, DictionaryPolicy::AnyType)
            })
            .map_err(|error| add_column_context(error, column))
    }
}

/// Returns at least one run for each column of `layout`. A column's runs are in row order.
fn plan_column_runs(layout: &Layout, row_group: &RowGroup) -> Result<Vec<ColumnRun>> {
    let mut runs = Vec::new();
    for (index, &column_index) in layout.partition_indexes().iter().enumerate() {
        runs.push(ColumnRun {
            column_index,
            first_row: 0,
            decoded_bytes: 0,
            source: RunSource::PartitionValue(index),
        });
    }
    for (index, stored_column) in layout.stored_columns().iter().enumerate() {
        if let Some(page_runs) = split_column(layout, row_group, stored_column)? {
            runs.extend(page_runs);
            continue;
        }
        let chunks = &row_group.chunks[stored_column.leaf_range.clone()];
        runs.push(ColumnRun {
            column_index: stored_column.column_index,
            first_row: 0,
            decoded_bytes: estimate_decoded_size(chunks)?,
            source: RunSource::StoredColumn(index),
        });
    }
    Ok(runs)
}

/// Returns `None` if the column must be decoded in full, which also reports a wrong row count.
fn split_column(
    layout: &Layout,
    row_group: &RowGroup,
    stored_column: &StoredColumn,
) -> Result<Option<Vec<ColumnRun>>> {
    let leaf_index = stored_column.leaf_range.start;
    if layout.leaves()[leaf_index].is_nested() {
        return Ok(None);
    }
    let chunk = &row_group.chunks[leaf_index];
    let mut runs = Vec::new();
    let mut row_count = 0;
    for page_run in split_page_runs(chunk, MIN_RUN_BYTES)? {
        let pages = page_run.slice_chunk(chunk);
        runs.push(ColumnRun {
            column_index: stored_column.column_index,
            first_row: row_count,
            decoded_bytes: estimate_decoded_size(std::slice::from_ref(&pages))?,
            source: RunSource::Pages(leaf_index, pages),
        });
        row_count += page_run.value_count;
    }
    Ok((runs.len() > 1 && row_count == row_group.row_count).then_some(runs))
}

/// Joins the arrays of decoded parts into batches. After a row group's last part it is empty, and
/// can take the parts of the next.
pub struct PartAssembler {
    /// For each column, the rows that are in no batch yet.
    pending_arrays: Vec<VecDeque<ArrayRef>>,
}

impl PartAssembler {
    /// Creates an assembler for parts that were split with this `column_count`.
    pub fn new(column_count: usize) -> Self {
        Self {
            pending_arrays: vec![VecDeque::new(); column_count],
        }
    }

    /// Takes the result of [`RowGroupPart::decode`] for the next part, and returns the rows that it
    /// completes. The batches' columns have no names, and their types may differ between batches.
    ///
    /// # Errors
    ///
    /// `BadData` if Arrow rejects a batch.
    pub fn push(&mut self, arrays: Vec<(usize, ArrayRef)>) -> Result<Vec<RecordBatch>> {
        for (column_index, array) in arrays {
            self.pending_arrays[column_index].push_back(array);
        }
        let mut batches = Vec::new();
        while let Some(row_count) = self.count_complete_rows() {
            let columns = self.pending_arrays.iter_mut().filter_map(|queue| {
                let array = queue.pop_front()?;
                if array.len() > row_count {
                    queue.push_front(array.slice(row_count, array.len() - row_count));
                }
                Some(("", array.slice(0, row_count)))
            });
            batches.push(RecordBatch::try_from_iter(columns)?);
        }
        Ok(batches)
    }

    /// Returns the length of the shortest first array, or `None` if a column has none.
    fn count_complete_rows(&self) -> Option<usize> {
        let queues = self.pending_arrays.iter();
        // `None` is less than any length.
        queues
            .map(|queue| queue.front().map(|array| array.len()))
            .min()?
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::{Float64Array, StringArray};
    use arrow_select::concat::concat;
    use fastrand::Rng;
    use tunnel_types::{Column, ErrorKind, Type};

    use super::*;
    use crate::expand::expand_dictionary;
    use crate::row_group::{decode_row_group, encode_row_groups};

    const ROW_COUNT: usize = 80_000;

    /// Has columns whose pages end at different rows, a dictionary and a partition column.
    fn build_row_group(row_count: usize) -> (Arc<Layout>, RowGroup) {
        let mut rng = Rng::with_seed(0);
        let doubles: Float64Array = (0..row_count)
            .map(|row| (row % 9 > 0).then(|| rng.f64()))
            .collect();
        let texts: StringArray = (0..row_count)
            .map(|row| (row % 7 > 0).then(|| format!("{:050x}", rng.u128(..))))
            .collect();
        let labels = StringArray::from_iter_values((0..row_count).map(|row| ["a", "b"][row % 2]));
        let regions = StringArray::from(vec!["north"; row_count]);
        let columns = vec![
            Column::new("amount", Type::Double),
            Column::new("region", Type::STRING),
            Column::new("body", Type::STRING),
            Column::new("label", Type::STRING),
        ];
        let layout = Layout::new(columns, &["region".into()]).unwrap();
        let arrays: Vec<ArrayRef> = vec![
            Arc::new(doubles),
            Arc::new(regions),
            Arc::new(texts),
            Arc::new(labels),
        ];
        let batch = RecordBatch::try_new(layout.arrow_schema().clone(), arrays).unwrap();
        let row_group = encode_row_groups(&layout, vec![batch]).unwrap().remove(0);
        (layout, row_group)
    }

    #[test]
    fn parts_assemble_to_the_rows_of_the_row_group() {
        let (layout, row_group) = build_row_group(ROW_COUNT);
        let expected_batch = decode_row_group(&layout, &row_group).unwrap();
        for (column_count, target_bytes) in [(4, 1), (4, 2 << 20), (4, usize::MAX), (1, 1)] {
            let parts =
                RowGroupPart::split_row_group(&layout, &row_group, column_count, target_bytes);
            let mut assembler = PartAssembler::new(column_count);
            let mut batches = Vec::new();
            for part in parts.unwrap().unwrap() {
                let arrays = part.decode(|_, array| expand_dictionary(array)).unwrap();
                batches.extend(assembler.push(arrays).unwrap());
            }
            assert!(batches.len() > 1);
            assert!(assembler.pending_arrays.iter().all(VecDeque::is_empty));
            for index in 0..column_count {
                let arrays: Vec<_> = batches.iter().map(|batch| &**batch.column(index)).collect();
                let expected_array = expand_dictionary(expected_batch.column(index)).unwrap();
                assert!(
                    *concat(&arrays).unwrap() == *expected_array,
                    "column {index}"
                );
            }
        }
    }

    #[test]
    fn row_group_of_single_pages_is_not_split() {
        let (layout, row_group) = build_row_group(100);
        assert!(
            RowGroupPart::split_row_group(&layout, &row_group, 4, 1)
                .unwrap()
                .is_none()
        );
    }

    #[test]
    fn column_with_another_row_count_is_rejected() {
        let (layout, mut row_group) = build_row_group(ROW_COUNT);
        row_group.chunks[0] = build_row_group(ROW_COUNT - 1).1.chunks.remove(0);
        let parts = RowGroupPart::split_row_group(&layout, &row_group, 4, usize::MAX);
        let result = parts.unwrap().unwrap()[0].decode(|_, array| Ok(array.clone()));
        assert_eq!(result.unwrap_err().kind(), ErrorKind::BadData);
    }
}
