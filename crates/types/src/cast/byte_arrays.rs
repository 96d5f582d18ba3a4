//! Converts large and view arrays of text or bytes to arrays with 32-bit offsets.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::ByteViewType;
use arrow_array::{Array, ArrayRef, BinaryArray, GenericByteViewArray, StringArray};
use arrow_buffer::OffsetBuffer;
use arrow_schema::DataType;

use crate::{Result, Type, arrays, bail};

/// The maximum length of a value that is stored inside its view.
const MAX_INLINE_BYTES: usize = 12;

fn validate_data_size(size_bytes: usize) -> Result<()> {
    if i32::try_from(size_bytes).is_err() {
        bail!(
            Limit,
            "one batch has {size_bytes} bytes in this column, which exceeds the limit of 2 GiB; send smaller batches"
        );
    }
    Ok(())
}

/// Converts a `LargeUtf8` or `LargeBinary` array.
///
/// Unlike Arrow's cast, it reads only the array's own slice of the data buffer, however large that
/// buffer is.
pub(super) fn narrow_offsets(array: &ArrayRef) -> Result<ArrayRef> {
    let (offsets, data) = match array.as_string_opt::<i64>() {
        Some(strings) => (strings.value_offsets(), strings.values()),
        None => {
            let binary = array.as_binary::<i64>();
            (binary.value_offsets(), binary.values())
        }
    };
    let start = offsets[0];
    let size_bytes = (offsets[array.len()] - start) as usize;
    validate_data_size(size_bytes)?;
    let offsets = offsets.iter().map(|offset| (offset - start) as i32);
    let offsets = OffsetBuffer::new(offsets.collect());
    let data = data.slice_with_length(start as usize, size_bytes);
    let nulls = array.nulls().cloned();
    Ok(match array.data_type() {
        // SAFETY: the values and the NULLs are those of a valid string array.
        DataType::LargeUtf8 => {
            Arc::new(unsafe { StringArray::new_unchecked(offsets, data, nulls) })
        }
        _ => Arc::new(BinaryArray::try_new(offsets, data, nulls)?),
    })
}

/// Converts a `Utf8View` or `BinaryView` array to an array of `data_type`.
///
/// Unlike Arrow's cast, it copies each inline value with one fixed-size move.
pub(super) fn materialize_views<T: ByteViewType>(
    array: &GenericByteViewArray<T>,
    data_type: &Type,
) -> Result<ArrayRef> {
    let views = array.views();
    let mut total_bytes = 0;
    let mut offsets = vec![0; array.len() + 1];
    for (row, (view, end)) in views.iter().zip(&mut offsets[1..]).enumerate() {
        // The low 32 bits of a view are the length of its value.
        total_bytes += if array.is_valid(row) {
            *view as u32 as usize
        } else {
            0
        };
        *end = total_bytes as i32;
    }
    validate_data_size(total_bytes)?;
    let mut data = vec![0; total_bytes + MAX_INLINE_BYTES];
    for (row, (view, &[start, end])) in views.iter().zip(offsets.array_windows()).enumerate() {
        let start = start as usize;
        let end = end as usize;
        if end - start <= MAX_INLINE_BYTES {
            data[start..start + MAX_INLINE_BYTES].copy_from_slice(&view.to_le_bytes()[4..]);
        } else {
            data[start..end].copy_from_slice(array.value(row).as_ref());
        }
    }
    data.truncate(total_bytes);
    arrays::from_bytes(data_type, offsets, data, array.nulls().cloned())
}
