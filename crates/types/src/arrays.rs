//! Assembles Arrow arrays of a column type from buffers, and accesses the buffers of such arrays.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{
    Array, ArrayRef, BinaryArray, GenericBinaryArray, GenericStringArray, ListArray, MapArray,
    OffsetSizeTrait, PrimitiveArray, StructArray,
};
use arrow_buffer::{ArrowNativeType, Buffer, NullBuffer, OffsetBuffer, ScalarBuffer};

use crate::data_type::{
    build_element_field, build_entries_field, build_entry_fields, build_struct_fields,
};
use crate::{Result, Type, bail};

/// Builds a fixed-width array by reinterpreting `values` as the native type of `data_type`.
///
/// # Errors
///
/// Returns `Internal` if `N` does not have the width of `data_type`, and `BadData` if `nulls` and
/// `values` differ in length.
pub fn from_native_values<N: ArrowNativeType>(
    data_type: &Type,
    values: Vec<N>,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    let build_array = match (data_type, size_of::<N>()) {
        (Type::TinyInt, 1) => build_primitive_array::<Int8Type>,
        (Type::SmallInt, 2) => build_primitive_array::<Int16Type>,
        (Type::Int, 4) => build_primitive_array::<Int32Type>,
        (Type::Date, 4) => build_primitive_array::<Date32Type>,
        (Type::Float, 4) => build_primitive_array::<Float32Type>,
        (Type::BigInt, 8) => build_primitive_array::<Int64Type>,
        (Type::Timestamp(_), 8) => build_primitive_array::<TimestampMicrosecondType>,
        (Type::Double, 8) => build_primitive_array::<Float64Type>,
        (Type::Decimal { .. }, 16) => build_primitive_array::<Decimal128Type>,
        (_, width) => bail!(Internal, "{data_type} is not {width} bytes wide"),
    };
    build_array(data_type, Buffer::from_vec(values), nulls)
}

fn build_primitive_array<T: ArrowPrimitiveType>(
    data_type: &Type,
    values: Buffer,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    let array = PrimitiveArray::<T>::try_new(values.into(), nulls)?;
    Ok(Arc::new(array.with_data_type(data_type.to_arrow())))
}

/// Builds an array from integers, each of which must be within [`Type::integer_range`].
///
/// # Errors
///
/// Fails as [`from_native_values`] does.
pub fn from_ints<N: Copy + Into<i64>>(
    data_type: &Type,
    ints: Vec<N>,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    let values = ints.iter().map(|&int| int.into());
    match data_type {
        Type::TinyInt => {
            from_native_values(data_type, values.map(|int| int as i8).collect(), nulls)
        }
        Type::SmallInt => {
            from_native_values(data_type, values.map(|int| int as i16).collect(), nulls)
        }
        Type::Int | Type::Date => {
            from_native_values(data_type, values.map(|int| int as i32).collect(), nulls)
        }
        Type::Decimal { .. } => {
            from_native_values(data_type, values.map(i128::from).collect(), nulls)
        }
        _ => {
            // Consuming the vector reuses its allocation when `N` is `i64`.
            let values: Vec<i64> = ints.into_iter().map(Into::into).collect();
            from_native_values(data_type, values, nulls)
        }
    }
}

/// Builds a FLOAT or DOUBLE array.
///
/// # Errors
///
/// Fails as [`from_native_values`] does.
pub fn from_floats(
    data_type: &Type,
    floats: Vec<f64>,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    match data_type {
        Type::Float => {
            let values = floats.iter().map(|&float| float as f32).collect();
            from_native_values(data_type, values, nulls)
        }
        _ => from_native_values(data_type, floats, nulls),
    }
}

/// Checks that `data` is UTF-8 and that every offset is on a character boundary.
///
/// # Errors
///
/// Returns `BadData` otherwise.
pub fn validate_utf8<O: OffsetSizeTrait>(offsets: &[O], data: &[u8]) -> Result<()> {
    let is_valid = data.is_ascii()
        || simdutf8::basic::from_utf8(data).is_ok_and(|text| {
            offsets
                .iter()
                .all(|&offset| text.is_char_boundary(offset.as_usize()))
        });
    if !is_valid {
        bail!(
            BadData,
            "a text value is not UTF-8; use a BINARY column for such values"
        );
    }
    Ok(())
}

/// Builds a text or BINARY array. `offsets` must start at 0 and be non-decreasing.
///
/// # Errors
///
/// Returns `BadData` if text is not UTF-8, or if the buffers' lengths are inconsistent.
pub fn from_bytes(
    data_type: &Type,
    offsets: Vec<i32>,
    data: Vec<u8>,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    let binary = BinaryArray::try_new(to_offset_buffer(offsets), data.into(), nulls)?;
    if *data_type == Type::Binary {
        return Ok(Arc::new(binary));
    }
    Ok(Arc::new(convert_binary_to_text(binary)?))
}

/// Like `OffsetBuffer::new`, whose check exits early and is therefore not vectorized.
fn to_offset_buffer(offsets: Vec<i32>) -> OffsetBuffer<i32> {
    let pairs = offsets.iter().zip(&offsets[1..]);
    let is_valid = pairs.fold(offsets[0] >= 0, |is_valid, (start, end)| {
        is_valid & (start <= end)
    });
    assert!(is_valid, "offsets must be non-negative and non-decreasing");
    // SAFETY: there is at least one offset, and the assertion above checked their values.
    unsafe { OffsetBuffer::new_unchecked(offsets.into()) }
}

/// Reinterprets the values of `binary` as text, without copying them.
///
/// # Errors
///
/// Fails as [`validate_utf8`] does.
pub fn convert_binary_to_text<O: OffsetSizeTrait>(
    binary: GenericBinaryArray<O>,
) -> Result<GenericStringArray<O>> {
    let (offsets, data, nulls) = binary.into_parts();
    validate_utf8::<O>(&offsets, &data)?;
    // SAFETY: `binary` had valid offsets and lengths, and `validate_utf8` checked the text.
    Ok(unsafe { GenericStringArray::new_unchecked(offsets, data, nulls) })
}

/// Builds an ARRAY, MAP or STRUCT array from its `children`. A STRUCT ignores `offsets`.
///
/// # Errors
///
/// Returns `BadData` if a map key is NULL or the arguments' lengths or types are inconsistent, and
/// `Internal` if `data_type` is not nested.
pub fn from_children(
    data_type: &Type,
    offsets: Vec<i32>,
    mut children: Vec<ArrayRef>,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    match data_type {
        Type::Array(element_type) => {
            let field = build_element_field(element_type);
            let offsets = to_offset_buffer(offsets);
            let list = ListArray::try_new(field, offsets, children.remove(0), nulls)?;
            Ok(Arc::new(list))
        }
        Type::Map(key_type, value_type) => {
            if children[0].null_count() > 0 {
                bail!(BadData, "a map has a NULL key");
            }
            let entry_fields = build_entry_fields(key_type, value_type);
            let entries = StructArray::try_new(entry_fields.clone(), children, None)?;
            let field = build_entries_field(entry_fields);
            let offsets = to_offset_buffer(offsets);
            let map = MapArray::try_new(field, offsets, entries, nulls, false)?;
            Ok(Arc::new(map))
        }
        Type::Struct(fields) => {
            let fields = build_struct_fields(fields);
            Ok(Arc::new(StructArray::try_new(fields, children, nulls)?))
        }
        _ => bail!(Internal, "expected a nested type, found {data_type}"),
    }
}

/// Returns the offsets and the children of `array`.
///
/// A struct array has no offsets, and a scalar array has neither.
pub fn get_children(array: &dyn Array) -> (Option<&[i32]>, Vec<ArrayRef>) {
    if let Some(list) = array.as_list_opt::<i32>() {
        (Some(list.offsets()), vec![list.values().clone()])
    } else if let Some(map) = array.as_map_opt() {
        (Some(map.offsets()), map.entries().columns().to_vec())
    } else if let Some(structs) = array.as_struct_opt() {
        (None, structs.columns().to_vec())
    } else {
        (None, Vec::new())
    }
}

/// Returns the offsets and the data of a text or binary array, or `None` for any other array.
pub fn get_offsets_and_bytes(array: &dyn Array) -> Option<(&[i32], &[u8])> {
    if let Some(strings) = array.as_string_opt::<i32>() {
        return Some((strings.value_offsets(), strings.value_data()));
    }
    let binary = array.as_binary_opt::<i32>()?;
    Some((binary.value_offsets(), binary.value_data()))
}

/// Returns the values of a fixed-width array, reinterpreted as `N`, which must have the same width.
pub fn get_native_values<N: ArrowNativeType>(array: &dyn Array) -> ScalarBuffer<N> {
    let data = array.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}
