//! Table schemas and their validation.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_schema::{Field, SchemaRef};
use serde::{Deserialize, Serialize};

use crate::column_name::{is_same_name, validate_distinct_names, validate_names};
use crate::data_type::validate_nesting_depth;
use crate::limits::{MAX_COLUMNS, MAX_PARTITION_COLUMNS};
use crate::message::format_name;
use crate::{Result, Type, bail, quote_text};

/// The maximum number of column names that an error message lists.
const MAX_LISTED_COLUMNS: usize = 40;

/// A column of a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    /// The name, which is unique in the table regardless of case.
    pub name: String,
    /// The type of the values.
    #[serde(rename = "type")]
    pub data_type: Type,
    /// Whether the column allows NULL.
    pub nullable: bool,
    /// The column's comment, or an empty string.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub comment: String,
    /// Whether the type was inferred from text. Uploads then reject a number whose text the type
    /// would not preserve, such as `007`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_type_inferred: bool,
    /// The exact JSON key that fills the column, if that key differs only by case from another
    /// column's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub json_key: Option<String>,
    /// Whether a MaxCompute client declared this STRING column as JSON, the type that such clients
    /// are shown. It does not restrict the values.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_json: bool,
}

impl Column {
    /// Creates a nullable column with no comment.
    pub fn new(name: impl Into<String>, data_type: Type) -> Self {
        Self {
            name: name.into(),
            data_type,
            nullable: true,
            comment: String::new(),
            is_type_inferred: false,
            json_key: None,
            is_json: false,
        }
    }

    /// Returns whether the column's name is `name`, ignoring case.
    #[inline]
    pub fn has_name(&self, name: &str) -> bool {
        is_same_name(&self.name, name)
    }

    /// Returns the column with STRING for each VARCHAR and CHAR, at every depth. Stored rows are
    /// read as this type, because other engines do not enforce the length.
    pub fn without_length_limits(&self) -> Self {
        let mut column = self.clone();
        remove_length_limits(&mut column.data_type);
        column
    }
}

fn remove_length_limits(data_type: &mut Type) {
    match data_type {
        Type::Text(_) => *data_type = Type::STRING,
        Type::Array(element_type) => remove_length_limits(element_type),
        Type::Map(key_type, value_type) => {
            remove_length_limits(key_type);
            remove_length_limits(value_type);
        }
        Type::Struct(fields) => {
            for (_, field_type) in fields {
                remove_length_limits(field_type);
            }
        }
        _ => {}
    }
}

/// Returns the Arrow schema of a batch that has `columns`.
pub fn to_arrow_schema(columns: &[Column]) -> SchemaRef {
    let fields: Vec<_> = columns
        .iter()
        .map(|column| Field::new(&column.name, column.data_type.to_arrow(), column.nullable))
        .collect();
    Arc::new(arrow_schema::Schema::new(fields))
}

/// The columns and the partitioning of a table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    /// All columns, including the partition columns.
    pub columns: Vec<Column>,
    /// The names of the partition columns, in partitioning order.
    pub partition_columns: Vec<String>,
    /// The table's comment, or an empty string.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub comment: String,
}

impl Schema {
    /// Returns the column called `name`, ignoring case.
    ///
    /// # Errors
    ///
    /// Returns `Invalid` if there is no such column.
    pub fn find_column(&self, name: &str) -> Result<&Column> {
        if let Some(column) = self.columns.iter().find(|column| column.has_name(name)) {
            return Ok(column);
        }
        let listed_names: Vec<_> = self
            .columns
            .iter()
            .take(MAX_LISTED_COLUMNS)
            .map(|column| column.name.as_str())
            .collect();
        bail!(
            Invalid,
            "there is no column {}; the columns are {}",
            quote_text(name),
            format_name(listed_names.join(", "))
        )
    }

    /// Returns an equivalent of [`Self::find_column`] that finds an exact match in constant time.
    pub fn build_column_lookup<'a>(&'a self) -> impl Fn(&str) -> Result<&'a Column> {
        let columns_by_name: HashMap<_, _> = self
            .columns
            .iter()
            .map(|column| (column.name.as_str(), column))
            .collect();
        move |name| match columns_by_name.get(name) {
            Some(&column) => Ok(column),
            None => self.find_column(name),
        }
    }

    /// Returns whether `name` is exactly the name of a partition column.
    pub fn is_partition_column(&self, name: &str) -> bool {
        self.partition_columns.iter().any(|column| column == name)
    }

    /// Returns the columns that data files store: all but the partition columns.
    pub fn data_columns(&self) -> Vec<Column> {
        self.columns
            .iter()
            .filter(|column| !self.is_partition_column(&column.name))
            .cloned()
            .collect()
    }

    /// Validates the schema, and gives each partition column name the case of its column.
    ///
    /// # Errors
    ///
    /// Returns `Limit` for too many columns or too deep a type, and `Invalid` for an invalid or
    /// duplicate name, an invalid type, or an invalid choice of partition columns.
    pub fn validate(mut self) -> Result<Self> {
        self.validate_columns()?;
        self.partition_columns = self.resolve_partition_columns()?;
        if self.columns.len() == self.partition_columns.len() {
            bail!(
                Invalid,
                "a table needs at least one column that is not a partition column"
            );
        }
        Ok(self)
    }

    /// Validates what differs from `earlier_schema`, in which another engine may have used names
    /// that [`Self::validate`] rejects.
    ///
    /// # Errors
    ///
    /// Those of [`Self::validate`], except for the choice of partition columns.
    pub fn validate_change(&self, earlier_schema: &Self) -> Result<()> {
        validate_distinct_names(self.columns.iter().map(|column| &column.name))?;
        let earlier_types: HashMap<_, _> = earlier_schema
            .columns
            .iter()
            .map(|column| (&column.name, &column.data_type))
            .collect();
        for column in &self.columns {
            let earlier_type = earlier_types.get(&column.name).copied();
            if earlier_type.is_none() {
                validate_names([&column.name])?;
            }
            if earlier_type != Some(&column.data_type) {
                validate_column_type(column)?;
            }
        }
        validate_leaf_count(&self.columns)
    }

    fn validate_columns(&self) -> Result<()> {
        validate_names(self.columns.iter().map(|column| &column.name))?;
        self.columns.iter().try_for_each(validate_column_type)?;
        validate_leaf_count(&self.columns)
    }

    /// Validates the partition columns and returns their names as they appear in `columns`.
    fn resolve_partition_columns(&self) -> Result<Vec<String>> {
        let column_count = self.partition_columns.len();
        if column_count > MAX_PARTITION_COLUMNS {
            bail!(
                Limit,
                "a table may have at most {MAX_PARTITION_COLUMNS} partition columns, but the schema has {column_count}; use fewer"
            );
        }
        validate_names(&self.partition_columns)?;
        let mut names = Vec::new();
        for name in &self.partition_columns {
            let Column {
                name, data_type, ..
            } = self.find_column(name)?;
            if !data_type.can_partition_table() {
                bail!(
                    Invalid,
                    "column {} is {data_type}, which cannot partition a table; use a text, integer or date column",
                    format_name(name)
                );
            }
            names.push(name.clone());
        }
        Ok(names)
    }
}

pub(crate) fn validate_leaf_count(columns: &[Column]) -> Result<()> {
    let leaf_counts = columns.iter().map(|column| column.data_type.count_leaves());
    let leaf_count: usize = leaf_counts.sum();
    if leaf_count > MAX_COLUMNS {
        bail!(
            Limit,
            "a table may have at most {MAX_COLUMNS} columns, but the schema has {leaf_count}; split the table"
        );
    }
    Ok(())
}

fn validate_column_type(column: &Column) -> Result<()> {
    validate_type(&column.data_type)
        .map_err(|error| error.with_context(format_args!("column {}", format_name(&column.name))))
}

fn validate_type(data_type: &Type) -> Result<()> {
    validate_nesting_depth(data_type.depth())?;
    match data_type {
        Type::Struct(fields) if fields.is_empty() => {
            bail!(Invalid, "a STRUCT needs at least one field")
        }
        Type::Struct(fields) => validate_names(fields.iter().map(|(name, _)| name))?,
        Type::Map(key_type, _) if key_type.is_nested() => {
            bail!(Invalid, "a MAP key cannot be {key_type}; use a scalar type")
        }
        _ => {}
    }
    data_type.children().into_iter().try_for_each(validate_type)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    fn build_schema(columns: &[(&str, &str)], partition_columns: &[&str]) -> Schema {
        Schema {
            columns: columns
                .iter()
                .map(|(name, data_type)| Column::new(*name, data_type.parse().unwrap()))
                .collect(),
            partition_columns: partition_columns.iter().map(|&name| name.into()).collect(),
            comment: String::new(),
        }
    }

    #[test]
    fn serialized_form_is_stable() {
        let schema = build_schema(&[("a", "decimal(5,2)")], &["a"]);
        assert_eq!(
            serde_json::to_string(&schema).unwrap(),
            r#"{"columns":[{"name":"a","type":"DECIMAL(5,2)","nullable":true}],"partition_columns":["a"]}"#
        );
    }

    #[test]
    fn validation_normalizes_the_case_of_partition_columns() {
        let schema = build_schema(&[("id", "INT"), ("Day", "DATE")], &["DAY"]);
        assert_eq!(schema.validate().unwrap().partition_columns, ["Day"]);
    }

    #[test]
    fn invalid_schemas_are_rejected() {
        for schema in [
            build_schema(&[("a b", "INT")], &[]),
            build_schema(&[("a", "INT"), ("A", "INT")], &[]),
            build_schema(&[("a", "STRUCT<x:INT,X:INT>")], &[]),
            build_schema(&[("a", "MAP<ARRAY<INT>,INT>")], &[]),
            build_schema(&[("a", "INT")], &["a"]),
            build_schema(&[("a", "INT")], &["b"]),
            build_schema(&[("a", "INT"), ("b", "DOUBLE")], &["b"]),
        ] {
            assert_eq!(schema.validate().unwrap_err().kind(), ErrorKind::Invalid);
        }
    }
}
