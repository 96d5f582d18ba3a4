//! Assembles an Arrow column from the levels and values of its Parquet leaves.

use std::sync::atomic::{AtomicUsize, Ordering};

use arrow_array::{Array, ArrayRef};
use arrow_buffer::BooleanBuffer;
use tunnel_runtime::simd::run_vectorized;
use tunnel_types::limits::{MAX_ROW_GROUP_BYTES, MIB};
use tunnel_types::{Column, Result, Type, arrays, bail, error};

use super::leaf_array::{build_dictionary_array, build_leaf_array, to_null_buffer};
use super::nullability::is_nullable_child;
use crate::batch_size::estimate_array_size;
use crate::chunk::{Leaf, Levels, Values};
use crate::expand::expand_dictionary;

/// Limits the memory of one row group's nested columns. Page headers do not bound it, because
/// assembly expands their dictionaries and builds offsets for each list.
#[derive(Default)]
pub(crate) struct ExpansionLimit {
    used_bytes: AtomicUsize,
}

impl ExpansionLimit {
    fn consume(&self, size_bytes: usize) -> Result<()> {
        let used_bytes = self.used_bytes.fetch_add(size_bytes, Ordering::Relaxed) + size_bytes;
        if used_bytes > MAX_ROW_GROUP_BYTES {
            bail!(
                Limit,
                "a row group's nested columns expand past {} MiB; send smaller row groups",
                MAX_ROW_GROUP_BYTES / MIB
            );
        }
        Ok(())
    }
}

/// Which dictionary-encoded flat columns are assembled as dictionary arrays.
#[derive(Clone, Copy)]
pub(crate) enum DictionaryPolicy {
    /// Text and binary columns.
    ByteArraysOnly,
    /// Also other columns, if they have at least four keys for each entry.
    AnyType,
}

/// Assembles a column from all of its leaves.
pub(crate) fn assemble_column(
    column: &Column,
    mut leaves: Vec<Leaf>,
    expansion_limit: &ExpansionLimit,
    dictionary_policy: DictionaryPolicy,
) -> Result<ArrayRef> {
    let Levels::Flat(validity) = &leaves[0].levels else {
        let root = NodeLevels {
            entry_level: 0,
            non_null_level: column.nullable.into(),
            list_depth: 0,
        };
        return assemble_node(&column.data_type, root, &mut leaves, expansion_limit);
    };
    let validity = validity.clone();
    let Leaf { values, keys, .. } = leaves.remove(0);
    match (dictionary_policy, keys) {
        (DictionaryPolicy::AnyType, Some(keys))
            if keys.len() >= 4 * values.len() && keys.len() == validity.count_set_bits() =>
        {
            let all_valid = BooleanBuffer::new_set(values.len());
            let entries = build_leaf_array(&column.data_type, values, None, all_valid)?;
            build_dictionary_array(entries, keys, to_null_buffer(validity))
        }
        (DictionaryPolicy::AnyType | DictionaryPolicy::ByteArraysOnly, keys) => {
            build_leaf_array(&column.data_type, values, keys, validity)
        }
    }
}

/// The level thresholds of one node in a column's type tree.
#[derive(Clone, Copy)]
struct NodeLevels {
    /// The minimum definition level at which the node has an entry, which may be NULL.
    entry_level: u32,
    /// The minimum definition level at which that entry is not NULL.
    non_null_level: u32,
    /// The number of lists that enclose the node.
    list_depth: u32,
}

impl NodeLevels {
    #[inline(always)]
    fn starts_entry(self, definition_level: u32, repetition_level: u32) -> bool {
        (repetition_level <= self.list_depth) & (definition_level >= self.entry_level)
    }
}

/// The structure of a node's array, as one leaf's levels describe it.
#[derive(PartialEq)]
struct NodeShape {
    validity: BooleanBuffer,
    /// The offsets of a list, or a single 0 for any other type.
    offsets: Vec<i32>,
}

fn compute_node_shape(levels: &Levels, node: NodeLevels, is_list: bool) -> Result<NodeShape> {
    let Levels::Nested {
        definition,
        repetition,
    } = levels
    else {
        bail!(Internal, "a nested column has flat levels");
    };
    run_vectorized(
        #[inline(always)]
        || {
            let validity = compute_validity(definition, repetition, node);
            if !is_list {
                return Ok(NodeShape {
                    validity,
                    offsets: vec![0],
                });
            }
            if continues_empty_list(definition, repetition, node) {
                bail!(
                    BadData,
                    "the Parquet chunk is malformed: its repetition levels continue an empty list"
                );
            }
            let offsets = compute_list_offsets(definition, repetition, node, validity.len());
            Ok(NodeShape { validity, offsets })
        },
    )
}

/// Returns one bit for each entry of `node`.
///
/// Levels are unpredictable, so no loop here or in [`compute_list_offsets`] branches on them.
#[inline(always)]
fn compute_validity(definition: &[u32], repetition: &[u32], node: NodeLevels) -> BooleanBuffer {
    let levels = definition.iter().zip(repetition);
    // The row group limits keep these within 32 bits.
    let mut entry_count = 0_u32;
    let mut non_null_count = 0_u32;
    for (&definition_level, &repetition_level) in levels.clone() {
        let is_entry = node.starts_entry(definition_level, repetition_level);
        entry_count += u32::from(is_entry);
        non_null_count += u32::from(is_entry & (definition_level >= node.non_null_level));
    }
    let entry_count = entry_count as usize;
    if non_null_count as usize == entry_count {
        return BooleanBuffer::new_set(entry_count);
    }
    if entry_count == definition.len() {
        return BooleanBuffer::collect_bool(entry_count, |index| {
            definition[index] >= node.non_null_level
        });
    }
    // Writes an output for every level, and advances only past those that start an entry.
    let mut validity = vec![false; entry_count + 1];
    let mut entry_index = 0;
    for (&definition_level, &repetition_level) in levels {
        validity[entry_index] = definition_level >= node.non_null_level;
        entry_index += usize::from(node.starts_entry(definition_level, repetition_level));
    }
    BooleanBuffer::collect_bool(entry_count, |index| validity[index])
}

/// Reports whether a level continues a list of `node`, although it or its predecessor is no element.
#[inline(always)]
fn continues_empty_list(definition: &[u32], repetition: &[u32], node: NodeLevels) -> bool {
    let continuation_level = node.list_depth + 1;
    let (Some((&first_level, repetition)), Some(next_definition)) =
        (repetition.split_first(), definition.get(1..))
    else {
        return false;
    };
    let mut is_malformed = first_level == continuation_level;
    for ((&previous_level, &level), &repetition_level) in
        definition.iter().zip(next_definition).zip(repetition)
    {
        is_malformed |= (repetition_level == continuation_level)
            & (previous_level.min(level) <= node.non_null_level);
    }
    is_malformed
}

#[inline(always)]
fn compute_list_offsets(
    definition: &[u32],
    repetition: &[u32],
    node: NodeLevels,
    entry_count: usize,
) -> Vec<i32> {
    let mut offsets = vec![0; entry_count + 1];
    let mut entry_index = 0;
    let mut element_count = 0;
    for (&definition_level, &repetition_level) in definition.iter().zip(repetition) {
        offsets[entry_index] = element_count;
        let is_element =
            (repetition_level <= node.list_depth + 1) & (definition_level > node.non_null_level);
        element_count += i32::from(is_element);
        entry_index += usize::from(node.starts_entry(definition_level, repetition_level));
    }
    offsets[entry_count] = element_count;
    offsets
}

/// Assembles one node of a nested column from the leaves below it, and takes their values.
fn assemble_node(
    data_type: &Type,
    node: NodeLevels,
    mut leaves: &mut [Leaf],
    expansion_limit: &ExpansionLimit,
) -> Result<ArrayRef> {
    let is_list = matches!(data_type, Type::Array(_) | Type::Map(..));
    let shape = compute_node_shape(&leaves[0].levels, node, is_list)?;
    for leaf in &leaves[1..] {
        if compute_node_shape(&leaf.levels, node, is_list)? != shape {
            bail!(
                BadData,
                "the Parquet chunks of one column disagree on its NULLs or list lengths"
            );
        }
    }
    if !data_type.is_nested() {
        let leaf = &mut leaves[0];
        let values = std::mem::replace(&mut leaf.values, Values::Words(Vec::new()));
        let array = build_leaf_array(data_type, values, leaf.keys.take(), shape.validity)?;
        expansion_limit.consume(estimate_array_size(&array, 0..array.len()))?;
        return expand_dictionary(&array);
    }
    expansion_limit.consume(size_of_val(&shape.offsets[1..]))?;
    let required_child_node = if is_list {
        NodeLevels {
            entry_level: node.non_null_level + 1,
            non_null_level: node.non_null_level + 1,
            list_depth: node.list_depth + 1,
        }
    } else {
        node
    };
    let mut children = Vec::new();
    for (child_index, child_type) in data_type.children().into_iter().enumerate() {
        let mut child_node = required_child_node;
        child_node.non_null_level += u32::from(is_nullable_child(data_type, child_index));
        let child_leaves = leaves
            .split_off_mut(..child_type.leaves().len())
            .ok_or_else(|| error!(Internal, "a leaf of {data_type} is missing"))?;
        let child = assemble_node(child_type, child_node, child_leaves, expansion_limit)?;
        children.push(child);
    }
    let nulls = to_null_buffer(shape.validity);
    arrays::from_children(data_type, shape.offsets, children, nulls)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A nullable list: its definition levels are 0 for NULL, 1 for empty and 2 for an element.
    const LIST_NODE: NodeLevels = NodeLevels {
        entry_level: 0,
        non_null_level: 1,
        list_depth: 0,
    };

    fn compute_list_shape(definition: &[u32], repetition: &[u32]) -> Result<NodeShape> {
        let levels = Levels::Nested {
            definition: definition.into(),
            repetition: repetition.into(),
        };
        compute_node_shape(&levels, LIST_NODE, true)
    }

    #[test]
    fn list_shape_distinguishes_null_from_empty() {
        let shape = compute_list_shape(&[2, 2, 0, 1, 2], &[0, 1, 0, 0, 0]).unwrap();
        assert_eq!(shape.offsets, [0, 2, 2, 2, 3]);
        assert!(shape.validity.iter().eq([true, false, true, true]));
    }

    #[test]
    fn continuation_needs_two_elements() {
        for definition in [[0, 2], [1, 2], [2, 1]] {
            assert!(compute_list_shape(&definition, &[0, 1]).is_err());
        }
        assert!(compute_list_shape(&[2], &[1]).is_err());
    }
}
