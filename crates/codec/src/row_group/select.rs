//! Re-encodes a selection of the rows of a row group, without converting them to Arrow.

use arrow_array::ArrayRef;
use arrow_buffer::bit_util::expand;
use arrow_buffer::{BooleanBuffer, Buffer};
use rayon::prelude::*;
use tunnel_runtime::cpu;
use tunnel_types::{Result, bail};

use super::decode::{build_row_selection, validate_row_group_shape};
use super::encoded::RowGroup;
use crate::chunk::{Chunk, Leaf, LeafType, compute_statistics, decode_chunk, reencode_leaf};
use crate::column_error::add_column_context;
use crate::layout::Layout;
use crate::levels::shred_column;

/// Encodes the rows whose bit is set in `selection` as a row group with statistics.
///
/// The result has no value of an unselected row, even in a dictionary page. Values are copied as
/// they are stored: their range and length are not validated against the column's type.
///
/// # Errors
///
/// `BadData` if the row group is malformed or does not match `layout`. `Limit` if it expands past
/// the row group limits. `Internal` if the length of `selection` is not the row count, or if
/// compression fails.
pub fn select_rows(
    layout: &Layout,
    row_group: &RowGroup,
    selection: &BooleanBuffer,
) -> Result<RowGroup> {
    select_rows_with_arrays(layout, row_group, selection, &[])
}

/// Like [`select_rows`], for a caller that has already decoded the selected rows of some columns.
/// Those are in `arrays`, by index in [`Layout::stored_columns`], and their chunks are ignored.
///
/// # Errors
///
/// Those of [`select_rows`]. `Internal` if the length of an array is not the selected row count.
pub fn select_rows_with_arrays(
    layout: &Layout,
    row_group: &RowGroup,
    selection: &BooleanBuffer,
    arrays: &[Option<&ArrayRef>],
) -> Result<RowGroup> {
    validate_row_group_shape(layout, row_group)?;
    let selection = build_row_selection(row_group, selection)?;
    let row_count = selection.selected_count();
    if let Some(array) = arrays
        .iter()
        .flatten()
        .find(|array| array.len() != row_count)
    {
        bail!(
            Internal,
            "one of `arrays` has {} rows, but `selection` has {row_count}",
            array.len()
        );
    }
    let has_statistics = row_group
        .chunks
        .iter()
        .all(|chunk| chunk.statistics.is_some());
    if row_count == row_group.row_count && has_statistics && arrays.iter().all(Option::is_none) {
        return Ok(row_group.clone());
    }
    let stored_columns = layout.stored_columns().par_iter().enumerate();
    let columns = stored_columns.map(|(stored_index, stored_column)| {
        let leaf_types = &layout.leaves()[stored_column.leaf_range.clone()];
        let column = &layout.columns()[stored_column.column_index];
        let chunks: Result<Vec<_>> = match arrays.get(stored_index) {
            Some(&Some(array)) => shred_column(column, leaf_types, &[array]).and_then(|leaves| {
                let leaves = leaf_types.iter().zip(leaves);
                leaves
                    .map(|(leaf_type, leaf)| encode_with_statistics(leaf_type, leaf))
                    .collect()
            }),
            _ => leaf_types
                .iter()
                .zip(&row_group.chunks[stored_column.leaf_range.clone()])
                .map(|(leaf_type, chunk)| {
                    let leaf = decode_chunk(leaf_type, chunk, Some(&selection))?;
                    encode_with_statistics(leaf_type, leaf)
                })
                .collect(),
        };
        chunks.map_err(|error| add_column_context(error, column))
    });
    Ok(RowGroup {
        row_count,
        partition_values: row_group.partition_values.clone(),
        chunks: cpu::collect::<Result<Vec<_>>, _>(columns)?.concat(),
    })
}

fn encode_with_statistics(leaf_type: &LeafType, leaf: Leaf) -> Result<Chunk> {
    let statistics = compute_statistics(leaf_type, &leaf)?;
    Ok(Chunk {
        statistics: Some(statistics),
        ..reencode_leaf(leaf_type, leaf)?
    })
}

/// Returns `selection` without the rows that `mask` rejects. `mask` has one bit for each set bit of
/// `selection`, as does a predicate's result on a batch from
/// [`decode_columns`](crate::decode_columns).
///
/// # Panics
///
/// Panics if the length of `mask` is not the number of set bits in `selection`.
pub fn refine_selection(selection: &BooleanBuffer, mask: &BooleanBuffer) -> BooleanBuffer {
    assert_eq!(
        mask.len(),
        selection.count_set_bits(),
        "`mask` must have one bit for each set bit of `selection`"
    );
    let mut mask_words = mask.bit_chunks().iter_padded();
    let mut buffered_bits = 0_u128;
    let mut buffered_bit_count = 0;
    let refine_word = |selection_word: u64| {
        let bit_count = selection_word.count_ones();
        if buffered_bit_count < bit_count {
            buffered_bits |= u128::from(mask_words.next().unwrap_or(0)) << buffered_bit_count;
            buffered_bit_count += u64::BITS;
        }
        let refined_word = expand(buffered_bits as u64, selection_word);
        buffered_bits >>= bit_count;
        buffered_bit_count -= bit_count;
        refined_word.to_le()
    };
    let words: Buffer = selection
        .bit_chunks()
        .iter_padded()
        .map(refine_word)
        .collect();
    BooleanBuffer::new(words, 0, selection.len())
}
