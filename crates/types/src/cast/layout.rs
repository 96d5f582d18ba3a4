//! Takes arrays of any Arrow layout apart, into the plain arrays that a cast handles.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, UInt64Array, UnionArray, make_array};
use arrow_buffer::NullBuffer;
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{DataType, FieldRef};
use arrow_select::take::take;

use super::byte_arrays::{materialize_views, narrow_offsets};
use crate::{Result, Type, arrays};

/// Removes one level of dictionary, run-end, view, large or fixed-size layout.
///
/// Returns `None` if `array` already has a plain layout.
pub(super) fn convert_to_plain_layout(array: &ArrayRef) -> Result<Option<ArrayRef>> {
    use DataType::*;
    let cast_strictly = |arrow_type: &DataType| {
        let options = CastOptions {
            safe: false,
            ..CastOptions::default()
        };
        cast_with_options(array, arrow_type, &options)
    };
    let plain_array = match array.data_type() {
        Dictionary(_, value_type) => cast_strictly(value_type)?,
        RunEndEncoded(_, values) => cast_strictly(values.data_type())?,
        LargeUtf8 | LargeBinary => narrow_offsets(array)?,
        Utf8View => materialize_views(array.as_string_view(), &Type::STRING)?,
        BinaryView => materialize_views(array.as_binary_view(), &Type::Binary)?,
        FixedSizeBinary(_) => cast_strictly(&Binary)?,
        LargeList(element)
        | FixedSizeList(element, _)
        | ListView(element)
        | LargeListView(element) => {
            let field = element.as_ref().clone().with_nullable(true);
            cast_strictly(&List(field.into()))?
        }
        _ => return Ok(None),
    };
    Ok(Some(plain_array))
}

/// Returns the fields and the children of a struct array, each with the struct's NULLs applied.
///
/// A child's slot under a NULL struct holds arbitrary data, which must not fail a cast.
pub(super) fn get_masked_children(array: &dyn Array) -> Result<Vec<(FieldRef, ArrayRef)>> {
    let apply_parent_nulls = |(field, child): (&FieldRef, ArrayRef)| {
        let has_no_null_buffer = matches!(
            child.data_type(),
            DataType::Null | DataType::RunEndEncoded(..) | DataType::Union(..)
        );
        if array.nulls().is_none() || has_no_null_buffer {
            return Ok((field.clone(), child));
        }
        let nulls = NullBuffer::union(array.nulls(), child.nulls());
        let data = child.to_data().into_builder().nulls(nulls).build()?;
        Ok((field.clone(), make_array(data)))
    };
    let (_, children) = arrays::get_children(array);
    let fields = array.as_struct().fields().iter();
    fields.zip(children).map(apply_parent_nulls).collect()
}

/// The values of a union that have one of its types.
pub(super) struct UnionMember {
    pub(super) field: FieldRef,
    pub(super) values: ArrayRef,
    /// For each value, its row in the union.
    pub(super) rows: Vec<usize>,
}

/// Groups the rows of `union` by their type.
pub(super) fn split_union(union: &UnionArray) -> Result<Vec<UnionMember>> {
    let build_member = |(type_id, field): (i8, &FieldRef)| {
        let has_type = |&row: &usize| union.type_id(row) == type_id;
        let rows: Vec<_> = (0..union.len()).filter(has_type).collect();
        let offsets = rows.iter().map(|&row| union.value_offset(row) as u64);
        let offsets = UInt64Array::from_iter_values(offsets);
        Ok(UnionMember {
            field: field.clone(),
            values: take(union.child(type_id), &offsets, None)?,
            rows,
        })
    };
    union.fields().iter().map(build_member).collect()
}
