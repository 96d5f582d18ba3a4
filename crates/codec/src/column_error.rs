//! Errors that refer to one column.

use tunnel_types::{Column, Error, error, format_name};

/// Prefixes `error` with the name of the column.
pub(crate) fn add_column_context(error: Error, column: &Column) -> Error {
    error.with_context(format_args!("column {}", format_name(&column.name)))
}

/// Builds the error for a NULL in a NOT NULL column.
pub(crate) fn build_unexpected_null_error() -> Error {
    error!(BadData, "a value is NULL, but the column is NOT NULL")
}
