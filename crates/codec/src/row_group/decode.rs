//! Decodes row groups into Arrow batches.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, DictionaryArray, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow_buffer::BooleanBuffer;
use arrow_schema::{Field, Schema};
use rayon::prelude::*;
use tunnel_runtime::cpu;
use tunnel_types::{Column, Result, Type, bail, partition};

use super::encoded::RowGroup;
use crate::chunk::{Leaf, Levels, RowSelection, count_levels, decode_chunk};
use crate::column_error::add_column_context;
use crate::layout::Layout;
use crate::levels::{DictionaryPolicy, ExpansionLimit, assemble_column};

/// Checks that `row_group` has the chunks and partition values of `layout`, and that its page
/// headers are within the limits. No page is decoded.
///
/// # Errors
///
/// `BadData` if a count differs, and those of [`RowGroup::estimate_decoded_size`].
pub fn validate_row_group_shape(layout: &Layout, row_group: &RowGroup) -> Result<()> {
    if row_group.chunks.len() != layout.leaves().len()
        || row_group.partition_values.len() != layout.partition_indexes().len()
    {
        bail!(
            BadData,
            "a row group has {} chunks and {} partition values, but the columns require {} and {}",
            row_group.chunks.len(),
            row_group.partition_values.len(),
            layout.leaves().len(),
            layout.partition_indexes().len()
        );
    }
    row_group.estimate_decoded_size().map(drop)
}

/// Decodes all columns of a row group, including its partition columns.
///
/// Text and binary columns may be dictionary arrays with 32-bit keys, which
/// [`expand_dictionaries`](crate::expand_dictionaries) converts.
///
/// # Errors
///
/// `BadData` if the row group is malformed or does not match `layout`. `Limit` if it expands past
/// the row group limits.
pub fn decode_row_group(layout: &Layout, row_group: &RowGroup) -> Result<RecordBatch> {
    decode_all_columns(layout, row_group, DictionaryPolicy::ByteArraysOnly)
}

/// Like [`decode_row_group`], but a flat column of any type may be a dictionary array.
///
/// # Errors
///
/// The same as [`decode_row_group`].
pub fn decode_row_group_with_dictionaries(
    layout: &Layout,
    row_group: &RowGroup,
) -> Result<RecordBatch> {
    decode_all_columns(layout, row_group, DictionaryPolicy::AnyType)
}

/// Like [`decode_row_group_with_dictionaries`], for the columns at `column_indexes` in
/// [`Layout::columns`], in that order. With a `selection`, which has one bit for each row, the
/// batch has only the selected rows, though a dictionary array keeps all of its entries.
///
/// # Errors
///
/// Those of [`decode_row_group`]. `Internal` if the length of `selection` is not the row count.
///
/// # Panics
///
/// Panics if one of `column_indexes` is out of range.
pub fn decode_columns(
    layout: &Layout,
    row_group: &RowGroup,
    column_indexes: &[usize],
    selection: Option<&BooleanBuffer>,
) -> Result<RecordBatch> {
    decode_projection(
        layout,
        row_group,
        column_indexes,
        selection,
        DictionaryPolicy::AnyType,
    )
}

fn decode_all_columns(
    layout: &Layout,
    row_group: &RowGroup,
    dictionary_policy: DictionaryPolicy,
) -> Result<RecordBatch> {
    let column_indexes: Vec<_> = (0..layout.columns().len()).collect();
    decode_projection(layout, row_group, &column_indexes, None, dictionary_policy)
}

fn decode_projection(
    layout: &Layout,
    row_group: &RowGroup,
    column_indexes: &[usize],
    selection: Option<&BooleanBuffer>,
    dictionary_policy: DictionaryPolicy,
) -> Result<RecordBatch> {
    validate_row_group_shape(layout, row_group)?;
    let selection = selection
        .map(|bitmap| build_row_selection(row_group, bitmap))
        .transpose()?;
    let selection = selection.as_ref();
    let row_count = selection.map_or(row_group.row_count, RowSelection::selected_count);
    let expansion_limit = ExpansionLimit::default();
    let arrays = column_indexes.par_iter().map(|&column_index| {
        let column = &layout.columns()[column_index];
        let preceding_partition_count =
            match layout.partition_indexes().binary_search(&column_index) {
                Ok(_) => return Ok(None),
                Err(count) => count,
            };
        let stored_column = &layout.stored_columns()[column_index - preceding_partition_count];
        decode_leaves(
            layout,
            row_group,
            stored_column.leaf_range.clone(),
            selection,
        )
        .and_then(|leaves| assemble_column(column, leaves, &expansion_limit, dictionary_policy))
        .map(Some)
        .map_err(|error| add_column_context(error, column))
    });
    let stored_arrays = cpu::collect::<Result<Vec<_>>, _>(arrays)?;
    // Partition columns are built last, when the chunks have confirmed the declared row count.
    let mut fields = Vec::new();
    let mut arrays = Vec::new();
    for (&column_index, stored_array) in column_indexes.iter().zip(stored_arrays) {
        let column = &layout.columns()[column_index];
        let array = match stored_array {
            Some(array) => array,
            None => {
                let partition_index = layout
                    .partition_indexes()
                    .partition_point(|&index| index < column_index);
                let value = row_group.partition_values[partition_index].as_deref();
                build_partition_array(value, column, row_count)?
            }
        };
        fields.push(Field::new(&column.name, array.data_type().clone(), true));
        arrays.push(array);
    }
    let schema = Arc::new(Schema::new(fields));
    let options = RecordBatchOptions::new().with_row_count(Some(row_count));
    Ok(RecordBatch::try_new_with_options(schema, arrays, &options)?)
}

/// Converts `selection`, which must have one bit for each row of `row_group`.
pub(super) fn build_row_selection(
    row_group: &RowGroup,
    selection: &BooleanBuffer,
) -> Result<RowSelection> {
    if selection.len() != row_group.row_count {
        bail!(
            Internal,
            "`selection` has {} bits, but the row group has {} rows",
            selection.len(),
            row_group.row_count
        );
    }
    Ok(RowSelection::new(selection))
}

pub(super) fn build_partition_array(
    value: Option<&str>,
    column: &Column,
    row_count: usize,
) -> Result<ArrayRef> {
    if value.is_some() && matches!(column.data_type, Type::Text(_)) {
        let keys = UInt32Array::from(vec![0; row_count]);
        let entries = partition::build_single_row_array(value, column)?;
        return Ok(Arc::new(DictionaryArray::try_new(keys, entries)?));
    }
    partition::build_constant_array(value, column, row_count)
}

/// Decodes the chunks in `leaf_range`, and checks that each has the row group's row count.
pub(super) fn decode_leaves(
    layout: &Layout,
    row_group: &RowGroup,
    leaf_range: Range<usize>,
    selection: Option<&RowSelection>,
) -> Result<Vec<Leaf>> {
    let decode_leaf = |leaf_index: usize| {
        let leaf = decode_chunk(
            &layout.leaves()[leaf_index],
            &row_group.chunks[leaf_index],
            selection,
        )?;
        if selection.is_some() {
            // The decoder has compared the row count with the length of `selection`.
            return Ok(leaf);
        }
        validate_row_count(row_group, &leaf)?;
        Ok(leaf)
    };
    leaf_range.map(decode_leaf).collect()
}

/// Checks that `leaf` has the row count of `row_group`.
pub(super) fn validate_row_count(row_group: &RowGroup, leaf: &Leaf) -> Result<()> {
    let row_count = count_rows(&leaf.levels);
    if row_count != row_group.row_count {
        bail!(
            BadData,
            "the batch declares {} rows, but its chunk has {row_count}",
            row_group.row_count
        );
    }
    Ok(())
}

/// Returns the number of rows, or 0 if the levels do not begin at the start of a row.
fn count_rows(levels: &Levels) -> usize {
    match levels {
        Levels::Flat(validity) => validity.len(),
        Levels::Nested { repetition, .. } if repetition.first() != Some(&0) => 0,
        Levels::Nested { repetition, .. } => count_levels(repetition, 0),
    }
}
