//! Changes the type of an array without converting its values.

use arrow_array::{ArrayRef, make_array};
use arrow_schema::{ArrowError, DataType};

/// Returns an array of `arrow_type` that shares the buffers of `array`.
pub(super) fn reinterpret_array(
    array: &ArrayRef,
    arrow_type: DataType,
) -> Result<ArrayRef, ArrowError> {
    if *array.data_type() == arrow_type {
        return Ok(array.clone());
    }
    let builder = array.to_data().into_builder().data_type(arrow_type);
    Ok(make_array(builder.build()?))
}
