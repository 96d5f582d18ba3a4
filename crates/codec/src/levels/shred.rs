//! Shreds an Arrow column into the levels and values of its Parquet leaves.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, UInt32Array};
use arrow_buffer::{ArrowNativeType, BooleanBufferBuilder};
use arrow_select::filter::filter;
use arrow_select::take::take;
use tunnel_types::{Column, Result, Type, arrays};

use super::nested_levels::{Entries, NestedLevels};
use super::nullability::is_nullable_child;
use crate::chunk::{BytePart, Leaf, LeafType, Levels, ValueParts, Values};
use crate::column_error::build_unexpected_null_error;

/// Shreds the concatenation of `column_arrays` into one leaf, without keys, for each leaf type.
pub(crate) fn shred_column(
    column: &Column,
    leaf_types: &[LeafType],
    column_arrays: &[&ArrayRef],
) -> Result<Vec<Leaf>> {
    validate_nulls(column, column_arrays)?;
    if column.data_type.is_nested() {
        shred_nested_column(column, leaf_types, column_arrays)
    } else {
        let leaf = shred_flat_column(&leaf_types[0], column_arrays)?;
        Ok(vec![leaf])
    }
}

/// Shreds as [`shred_column`] does, but leaves the values of a text or binary column in its arrays.
pub(crate) fn shred_column_in_parts(
    column: &Column,
    leaf_types: &[LeafType],
    column_arrays: &[&ArrayRef],
) -> Result<Vec<(Levels, ValueParts)>> {
    if !matches!(column.data_type, Type::Text(_) | Type::Binary) {
        let leaves = shred_column(column, leaf_types, column_arrays)?.into_iter();
        return Ok(leaves
            .map(|leaf| (leaf.levels, leaf.values.into()))
            .collect());
    }
    validate_nulls(column, column_arrays)?;
    let mut parts = Vec::with_capacity(column_arrays.len());
    let levels = remove_nulls(column_arrays, |array| {
        parts.push(BytePart::from_array(array))
    })?;
    Ok(vec![(levels, ValueParts::Bytes(parts))])
}

fn validate_nulls(column: &Column, column_arrays: &[&ArrayRef]) -> Result<()> {
    if !column.nullable && column_arrays.iter().any(|array| array.null_count() > 0) {
        return Err(build_unexpected_null_error());
    }
    Ok(())
}

/// Returns an empty sequence with capacity for the values of `value_arrays`.
fn allocate_values<'a>(
    leaf_type: &LeafType,
    value_arrays: impl Iterator<Item = &'a ArrayRef> + Clone,
) -> Values {
    let value_count = value_arrays.clone().map(|array| array.len()).sum();
    let mut values = Values::new(leaf_type.is_byte_array(), value_count);
    if let Values::Bytes(byte_arrays) = &mut values {
        let data_bytes = value_arrays
            .filter_map(|array| arrays::get_offsets_and_bytes(array))
            .map(|(offsets, _)| (offsets[offsets.len() - 1] - offsets[0]) as usize)
            .sum();
        byte_arrays.data.reserve(data_bytes);
    }
    values
}

fn shred_flat_column(leaf_type: &LeafType, column_arrays: &[&ArrayRef]) -> Result<Leaf> {
    let mut values = allocate_values(leaf_type, column_arrays.iter().copied());
    let levels = remove_nulls(column_arrays, |array| {
        append_values(array, leaf_type, &mut values)
    })?;
    Ok(Leaf {
        levels,
        values,
        keys: None,
    })
}

/// Calls `visit_values` with the non-null values of each array, and returns the validity of all.
fn remove_nulls(
    column_arrays: &[&ArrayRef],
    mut visit_values: impl FnMut(&dyn Array),
) -> Result<Levels> {
    let mut validity =
        BooleanBufferBuilder::new(column_arrays.iter().map(|array| array.len()).sum());
    for array in column_arrays {
        match array.nulls().filter(|nulls| nulls.null_count() > 0) {
            None => {
                validity.append_n(array.len(), true);
                visit_values(array.as_ref());
            }
            Some(nulls) => {
                validity.append_buffer(nulls.inner());
                let is_valid = BooleanArray::new(nulls.inner().clone(), None);
                visit_values(filter(array, &is_valid)?.as_ref());
            }
        }
    }
    Ok(Levels::Flat(validity.finish()))
}

/// Appends the values of a scalar array that has no NULL.
fn append_values(array: &dyn Array, leaf_type: &LeafType, values: &mut Values) {
    fn append_widened<N: ArrowNativeType + Into<i64>>(array: &dyn Array, words: &mut Vec<i64>) {
        let native_values = arrays::get_native_values::<N>(array);
        words.extend(native_values.iter().map(|&value| value.into()));
    }
    match values {
        Values::Words(words) => match array.data_type().primitive_width() {
            None => words.extend(array.as_boolean().values().iter().map(i64::from)),
            Some(1) => append_widened::<i8>(array, words),
            Some(2) => append_widened::<i16>(array, words),
            Some(4) => append_widened::<i32>(array, words),
            Some(8) => words.extend_from_slice(&arrays::get_native_values(array)),
            // A decimal whose precision fits in INT32 or INT64.
            Some(_) => {
                let decimals = arrays::get_native_values::<i128>(array);
                words.extend(decimals.iter().map(|&decimal| decimal as i64));
            }
        },
        Values::Bytes(byte_arrays) => match arrays::get_offsets_and_bytes(array) {
            Some((offsets, data)) => {
                let shift = byte_arrays.data.len() as i32 - offsets[0];
                let shifted_offsets = offsets[1..].iter().map(|offset| offset + shift);
                byte_arrays.offsets.extend(shifted_offsets);
                let data_range = offsets[0] as usize..offsets[array.len()] as usize;
                byte_arrays.data.extend_from_slice(&data[data_range]);
            }
            None => {
                let skipped_bytes = 16 - leaf_type.byte_width().unwrap_or(16);
                for decimal in arrays::get_native_values::<i128>(array).iter() {
                    byte_arrays.push(&decimal.to_be_bytes()[skipped_bytes..]);
                }
            }
        },
    }
}

/// Accumulates one leaf of a nested column.
#[derive(Default)]
struct NestedLeafBuilder {
    definition_levels: Vec<u8>,
    repetition_levels: Vec<u8>,
    /// The values that the levels define.
    value_arrays: Vec<ArrayRef>,
}

impl NestedLeafBuilder {
    fn append(&mut self, array: &dyn Array, levels: NestedLevels) -> Result<()> {
        self.definition_levels.extend(levels.definition);
        self.repetition_levels.extend(levels.repetition);
        self.value_arrays.push(match levels.entries {
            Entries::Range(range) => array.slice(range.start as usize, range.len()),
            Entries::Indexes(indexes) => take(array, &UInt32Array::from(indexes), None)?,
        });
        Ok(())
    }

    fn finish(self, leaf_type: &LeafType) -> Leaf {
        let mut values = allocate_values(leaf_type, self.value_arrays.iter());
        for array in &self.value_arrays {
            append_values(array, leaf_type, &mut values);
        }
        let widen = |levels: Vec<u8>| levels.into_iter().map(u32::from).collect();
        Leaf {
            levels: Levels::Nested {
                definition: widen(self.definition_levels),
                repetition: widen(self.repetition_levels),
            },
            values,
            keys: None,
        }
    }
}

fn shred_nested_column(
    column: &Column,
    leaf_types: &[LeafType],
    column_arrays: &[&ArrayRef],
) -> Result<Vec<Leaf>> {
    let mut builders = Vec::new();
    builders.resize_with(leaf_types.len(), NestedLeafBuilder::default);
    for array in column_arrays {
        shred_array(
            array,
            &column.data_type,
            column.nullable,
            NestedLevels::for_rows(array.len()),
            &mut builders.iter_mut(),
        )?;
    }
    let typed_builders = builders.into_iter().zip(leaf_types);
    Ok(typed_builders
        .map(|(builder, leaf_type)| builder.finish(leaf_type))
        .collect())
}

/// Shreds the entries of `array` that `levels` reach into the next builders, depth first.
fn shred_array(
    array: &dyn Array,
    data_type: &Type,
    is_nullable: bool,
    mut levels: NestedLevels,
    builders: &mut std::slice::IterMut<NestedLeafBuilder>,
) -> Result<()> {
    if is_nullable {
        levels.enter_nullable(array.nulls());
    }
    if !data_type.is_nested() {
        if let Some(builder) = builders.next() {
            builder.append(array, levels)?;
        }
        return Ok(());
    }
    let (offsets, children) = arrays::get_children(array);
    if let Some(offsets) = offsets {
        levels = levels.enter_lists(offsets);
    }
    let typed_children = children.iter().zip(data_type.children());
    for (child_index, (child, child_type)) in typed_children.enumerate() {
        let is_nullable = is_nullable_child(data_type, child_index);
        shred_array(child, child_type, is_nullable, levels.clone(), builders)?;
    }
    Ok(())
}
