//! Reads the text and binary leaves of a Parquet file's lists and maps as views.
//!
//! One row of a list can repeat a dictionary entry without limit, so no batch size bounds its plain
//! array. A view only refers to the entry, and can be measured before it is expanded.

use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Fields, Schema};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use tunnel_types::Result;

/// Returns `metadata` with the view types in its Arrow schema.
pub(super) fn use_views_in_lists(metadata: &ArrowReaderMetadata) -> Result<ArrowReaderMetadata> {
    let plain_fields = metadata.schema().fields();
    let fields: Fields = plain_fields
        .iter()
        .map(|field| convert_field(field, false))
        .collect();
    if fields == *plain_fields {
        return Ok(metadata.clone());
    }
    let options = ArrowReaderOptions::new()
        .with_skip_arrow_metadata(true)
        .with_schema(Arc::new(Schema::new(fields)));
    Ok(ArrowReaderMetadata::try_new(
        metadata.metadata().clone(),
        options,
    )?)
}

fn convert_field(field: &FieldRef, is_repeated: bool) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Utf8 if is_repeated => DataType::Utf8View,
        DataType::Binary if is_repeated => DataType::BinaryView,
        DataType::List(element) => DataType::List(convert_field(element, true)),
        DataType::Map(entries, is_sorted) => {
            DataType::Map(convert_field(entries, true), *is_sorted)
        }
        DataType::Struct(children) => {
            let convert_child = |child| convert_field(child, is_repeated);
            DataType::Struct(children.iter().map(convert_child).collect())
        }
        _ => return field.clone(),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}
