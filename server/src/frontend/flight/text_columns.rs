//! Validates the text of an IPC batch with SIMD. Arrow's own validation is scalar outside ASCII,
//! and would be a third of the work on such text.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{ArrowError, DataType, FieldRef, Fields, Schema, SchemaRef};
use tunnel_types::Result;
use tunnel_types::arrays::convert_binary_to_text;

/// Returns the result of `read_batch` for `schema`. It first reads the top-level text columns as
/// binary, which has the same buffers, and validates them itself.
pub(super) fn read_with_fast_text_validation(
    schema: SchemaRef,
    read_batch: impl Fn(SchemaRef) -> Result<RecordBatch, ArrowError>,
) -> Result<RecordBatch> {
    let binary_fields: Fields = schema.fields().iter().map(to_binary_field).collect();
    if binary_fields != *schema.fields()
        && let Ok(binary_batch) = read_batch(Arc::new(Schema::new(binary_fields)))
        && let Ok(batch) = restore_text_columns(&binary_batch, &schema)
    {
        return Ok(batch);
    }
    // Arrow's error names the invalid value, and it ignores any bytes outside the offsets.
    Ok(read_batch(schema)?)
}

fn to_binary_field(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Utf8 => DataType::Binary,
        DataType::LargeUtf8 => DataType::LargeBinary,
        _ => return field.clone(),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

fn restore_text_columns(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let mut columns = Vec::with_capacity(batch.num_columns());
    for (array, field) in batch.columns().iter().zip(schema.fields()) {
        let column: ArrayRef = match field.data_type() {
            DataType::Utf8 => Arc::new(convert_binary_to_text(array.as_binary::<i32>().clone())?),
            DataType::LargeUtf8 => {
                Arc::new(convert_binary_to_text(array.as_binary::<i64>().clone())?)
            }
            _ => array.clone(),
        };
        columns.push(column);
    }
    Ok(RecordBatch::try_new(schema.clone(), columns)?)
}
