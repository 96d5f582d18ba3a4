//! Checks and adapts the types of an input's fields for use in a table.

use tunnel_types::{Error, Type, error, quote_text, sanitize_column_name};

/// Builds the `Unsupported` error for an input type that no column can store.
pub fn build_unsupported_type_error(column_name: &str, type_name: &str) -> Error {
    error!(
        Unsupported,
        "column {}: Delta Lake has no type for {}; convert the column to text or a number first",
        quote_text(column_name),
        quote_text(type_name)
    )
}

/// Renames the struct fields in `data_type` to names that Delta Lake allows.
pub fn sanitize_field_names(data_type: Type) -> Type {
    match data_type {
        Type::Array(item_type) => Type::Array(sanitize_field_names(*item_type).into()),
        Type::Map(key_type, value_type) => {
            Type::Map(key_type, sanitize_field_names(*value_type).into())
        }
        Type::Struct(fields) => {
            let sanitize_field = |(name, field_type): (String, Type)| {
                (
                    sanitize_column_name(&name),
                    sanitize_field_names(field_type),
                )
            };
            Type::Struct(fields.into_iter().map(sanitize_field).collect())
        }
        scalar_type => scalar_type,
    }
}
