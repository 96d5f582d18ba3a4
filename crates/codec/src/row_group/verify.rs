//! Verifies row groups that another process encoded, and computes their statistics.

use arrow_array::RecordBatch;
use rayon::prelude::*;
use tunnel_runtime::cpu;
use tunnel_types::{Result, bail, maps, partition};

use super::decode::{decode_leaves, validate_row_count, validate_row_group_shape};
use super::encode::{Verification, encode_partitions};
use super::encoded::RowGroup;
use crate::chunk::{
    Chunk, decode_extremes, pack_plain_integers, validate_header_fields, verify_leaf,
};
use crate::column_error::{add_column_context, build_unexpected_null_error};
use crate::layout::{Layout, StoredColumn};
use crate::levels::{DictionaryPolicy, ExpansionLimit, assemble_column};

#[derive(Clone, Copy)]
enum RowOrigin {
    Upload,
    /// Like an upload, but its PLAIN integers are packed.
    Upsert,
    /// Another engine may have stored duplicate map keys, or partition values of any length.
    Table,
}

/// Checks that every value of `row_group` is valid for its column. Replaces the statistics of its
/// chunks, and canonicalizes its partition values.
///
/// # Errors
///
/// `BadData` if the row group is malformed, does not match `layout`, has a value that its column
/// does not allow, or has a map with a duplicate key. `Limit` if it expands past the row group
/// limits.
pub fn verify_row_group(layout: &Layout, row_group: &mut RowGroup) -> Result<()> {
    verify_all_columns(layout, row_group, RowOrigin::Upload)
}

/// Like [`verify_row_group`], and packs the PLAIN integers of top-level columns. That suits rows that
/// upserts and deletes will search repeatedly.
///
/// # Errors
///
/// The same as [`verify_row_group`].
pub fn verify_and_pack_row_group(layout: &Layout, row_group: &mut RowGroup) -> Result<()> {
    verify_all_columns(layout, row_group, RowOrigin::Upsert)
}

/// Like [`verify_row_group`], for rows that are already in a table, whose maps may have duplicate
/// keys.
///
/// # Errors
///
/// The same as [`verify_row_group`], except for duplicate keys and long partition values.
pub fn verify_stored_row_group(layout: &Layout, row_group: &mut RowGroup) -> Result<()> {
    verify_all_columns(layout, row_group, RowOrigin::Table)
}

/// Verifies only the columns that have a chunk without statistics, and sets their statistics.
/// `row_group` must have a chunk for each leaf of `layout`.
///
/// # Errors
///
/// The same as [`verify_stored_row_group`].
pub fn compute_missing_statistics(layout: &Layout, row_group: &mut RowGroup) -> Result<()> {
    verify_columns_without_statistics(layout, row_group, RowOrigin::Table)
}

/// Like [`encode_row_groups`](crate::encode_row_groups) and then [`verify_row_group`], but verifies
/// flat columns before they are encoded.
///
/// # Errors
///
/// Those of both functions.
pub fn encode_verified_row_groups(
    layout: &Layout,
    batches: Vec<RecordBatch>,
) -> Result<Vec<RowGroup>> {
    let mut row_groups = encode_partitions(layout, batches, Verification::FlatColumns)?;
    for row_group in &mut row_groups {
        complete_verification(layout, row_group, RowOrigin::Upload)?;
    }
    Ok(row_groups)
}

fn verify_all_columns(layout: &Layout, row_group: &mut RowGroup, origin: RowOrigin) -> Result<()> {
    for chunk in &mut row_group.chunks {
        chunk.statistics = None;
    }
    complete_verification(layout, row_group, origin)
}

/// Verifies all of `row_group` but the chunks that have statistics.
fn complete_verification(
    layout: &Layout,
    row_group: &mut RowGroup,
    origin: RowOrigin,
) -> Result<()> {
    validate_row_group_shape(layout, row_group)?;
    let partition_values = row_group.partition_values.iter_mut();
    for (value, &column_index) in partition_values.zip(layout.partition_indexes()) {
        let column = &layout.columns()[column_index];
        match value {
            Some(text) if matches!(origin, RowOrigin::Table) => {
                partition::parse_value(text, column)?;
            }
            Some(text) => *text = partition::canonicalize_value(text, column)?,
            None if column.nullable => {}
            None => return Err(add_column_context(build_unexpected_null_error(), column)),
        }
    }
    verify_columns_without_statistics(layout, row_group, origin)
}

fn verify_columns_without_statistics(
    layout: &Layout,
    row_group: &mut RowGroup,
    origin: RowOrigin,
) -> Result<()> {
    let expansion_limit = ExpansionLimit::default();
    let columns = layout.stored_columns().par_iter().map(|stored_column| {
        let chunks = &row_group.chunks[stored_column.leaf_range.clone()];
        if chunks.iter().all(|chunk| chunk.statistics.is_some()) {
            return Ok(chunks.to_vec());
        }
        verify_column(layout, row_group, stored_column, &expansion_limit, origin).map_err(|error| {
            add_column_context(error, &layout.columns()[stored_column.column_index])
        })
    });
    row_group.chunks = cpu::collect::<Result<Vec<_>>, _>(columns)?.concat();
    Ok(())
}

/// Verifies one column, and returns its chunks with their statistics.
fn verify_column(
    layout: &Layout,
    row_group: &RowGroup,
    stored_column: &StoredColumn,
    expansion_limit: &ExpansionLimit,
    origin: RowOrigin,
) -> Result<Vec<Chunk>> {
    let column = &layout.columns()[stored_column.column_index];
    let leaf_range = &stored_column.leaf_range;
    let leaf_types = &layout.leaves()[leaf_range.clone()];
    let mut chunks = row_group.chunks[leaf_range.clone()].to_vec();
    if !matches!(origin, RowOrigin::Table) {
        for (chunk, leaf_type) in chunks.iter().zip(leaf_types) {
            validate_header_fields(chunk, leaf_type.is_repeated())?;
        }
    }
    let needs_all_values = column.data_type.is_nested() || matches!(origin, RowOrigin::Upsert);
    let mut leaves = if needs_all_values {
        decode_leaves(layout, row_group, leaf_range.clone(), None)?
    } else {
        let leaf = decode_extremes(&leaf_types[0], &chunks[0])?;
        validate_row_count(row_group, &leaf)?;
        vec![leaf]
    };
    for ((chunk, leaf_type), leaf) in chunks.iter_mut().zip(leaf_types).zip(&leaves) {
        chunk.statistics = Some(verify_leaf(leaf_type, leaf)?);
    }
    if column.data_type.is_nested() {
        // Assembly checks that the levels of the leaves are consistent.
        let dictionary_policy = DictionaryPolicy::ByteArraysOnly;
        let array = assemble_column(column, leaves, expansion_limit, dictionary_policy)?;
        match origin {
            RowOrigin::Table => {}
            RowOrigin::Upload | RowOrigin::Upsert => {
                if let Some(row) = maps::find_duplicate_key_rows(&array).first() {
                    bail!(
                        BadData,
                        "row {row} of a batch {}",
                        maps::DUPLICATE_KEY_REASON
                    );
                }
            }
        }
    } else if let RowOrigin::Upsert = origin
        && let Some(packed) = pack_plain_integers(&leaf_types[0], &chunks[0], leaves.remove(0))?
    {
        chunks[0] = Chunk {
            statistics: chunks[0].statistics.take(),
            ..packed
        };
    }
    Ok(chunks)
}
