//! Describes columns and their types as MaxCompute does.

use serde_json::{Value, json};
use tunnel_types::{Column, TextLength, Type};

/// The clients fail to parse a CHAR or a VARCHAR that is longer than these.
const MAX_CHAR_LENGTH: u32 = 255;
const MAX_VARCHAR_LENGTH: u32 = 65_535;

/// Returns the narrowest text type of MaxCompute that holds every value of `length`.
pub(crate) fn to_wire_length(length: TextLength) -> TextLength {
    match length {
        TextLength::Char(1..=MAX_CHAR_LENGTH) => length,
        TextLength::Char(max_chars @ 1..=MAX_VARCHAR_LENGTH)
        | TextLength::Varchar(max_chars @ 1..=MAX_VARCHAR_LENGTH) => TextLength::Varchar(max_chars),
        _ => TextLength::Unbounded,
    }
}

/// Returns MaxCompute's name of `data_type`.
///
/// A DECIMAL always has its precision and scale. Without them, PyODPS would assume (54,18) and
/// send Arrow's `decimal256`.
pub fn format_type_name(data_type: &Type) -> String {
    match data_type {
        Type::Text(length) => Type::Text(to_wire_length(*length))
            .to_string()
            .to_lowercase(),
        Type::Array(element_type) => format!("array<{}>", format_type_name(element_type)),
        Type::Map(key_type, value_type) => format!(
            "map<{},{}>",
            format_type_name(key_type),
            format_type_name(value_type)
        ),
        Type::Struct(fields) => {
            let fields: Vec<_> = fields.iter().map(format_struct_field).collect();
            format!("struct<{}>", fields.join(","))
        }
        _ => data_type.to_string().to_lowercase(),
    }
}

fn format_struct_field((name, field_type): &(String, Type)) -> String {
    let type_name = format_type_name(field_type);
    // Old Java SDKs keep the backticks as part of the name, so a simple name has none.
    if name.chars().all(|c| c.is_alphanumeric() || c == '_') {
        format!("{name}:{type_name}")
    } else {
        format!("`{}`:{type_name}", name.replace('`', "``"))
    }
}

/// Returns the JSON array for the `columns` or the `partitionKeys` of a table or a session.
pub fn describe_columns(columns: &[Column]) -> Value {
    let describe_column = |(index, column): (usize, &Column)| {
        let type_name = if column.is_json && column.data_type == Type::STRING {
            "json".into()
        } else {
            format_type_name(&column.data_type)
        };
        json!({
            "name": column.name,
            "type": type_name,
            "comment": column.comment,
            // Clients read the first from a table, and the second from a session.
            "isNullable": column.nullable,
            "nullable": column.nullable,
            "column_id": index,
        })
    };
    columns.iter().enumerate().map(describe_column).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn type_names_are_within_the_limits_of_the_clients() {
        for (declared, expected) in [
            ("DECIMAL", "decimal(38,18)"),
            ("DECIMAL(10)", "decimal(10,0)"),
            ("CHAR(255)", "char(255)"),
            ("CHAR(256)", "varchar(256)"),
            ("ARRAY<VARCHAR(65536)>", "array<string>"),
            (
                "STRUCT<Id:INT,`a:b`:MAP<DATE,TIMESTAMP_NTZ>>",
                "struct<Id:int,`a:b`:map<date,timestamp_ntz>>",
            ),
        ] {
            assert_eq!(format_type_name(&declared.parse().unwrap()), expected);
        }
    }
}
