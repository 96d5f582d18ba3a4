//! Column metadata as Python values.

use tunnel_client::Column;

/// The fields of `tunnel.Column`: name, type, nullable and comment.
pub(crate) type ColumnTuple = (String, String, bool, String);

pub(crate) fn to_column_tuples(columns: &[Column]) -> Vec<ColumnTuple> {
    let to_tuple = |column: &Column| {
        (
            column.name.clone(),
            column.data_type.to_string(),
            column.nullable,
            column.comment.clone(),
        )
    };
    columns.iter().map(to_tuple).collect()
}
