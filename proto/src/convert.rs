//! Converts between `v1` messages and the types of the data model.

use std::ops::Range;

use tunnel_types::{
    Column, Error, PartitionSelector, PartitionTerm, Result, RowSplits, Schema, SchemaMode,
    TableName, Target, UpsertOptions, UpsertSpec, WriteMode, bail, error, quote_text,
};

use crate::v1;

/// Converts the `target` field of a message.
///
/// # Errors
///
/// Returns `Invalid` if the field is not set, or if it has an invalid name or partition term.
pub fn decode_target(target: Option<v1::Target>) -> Result<Target> {
    match target {
        Some(target) => target.try_into(),
        None => bail!(Invalid, "the request names no table; set its target"),
    }
}

/// Converts the `mode` field of a message.
///
/// # Errors
///
/// Returns `Invalid` if `mode` is not a value of [`v1::Mode`].
pub fn decode_write_mode(mode: i32) -> Result<WriteMode> {
    v1::Mode::try_from(mode)
        .map(WriteMode::from)
        .map_err(|cause| error!(Invalid, "there is no mode {mode}").with_source(cause))
}

/// Converts the `schema_mode` field of a message.
///
/// # Errors
///
/// Returns `Invalid` if `mode` is not a value of [`v1::SchemaMode`].
pub fn decode_schema_mode(mode: i32) -> Result<SchemaMode> {
    match v1::SchemaMode::try_from(mode) {
        Ok(v1::SchemaMode::Keep) => Ok(SchemaMode::Keep),
        Ok(v1::SchemaMode::Evolve) => Ok(SchemaMode::Evolve),
        Ok(v1::SchemaMode::Overwrite) => Ok(SchemaMode::Overwrite),
        Err(cause) => Err(error!(Invalid, "there is no schema mode {mode}").with_source(cause)),
    }
}

impl From<SchemaMode> for v1::SchemaMode {
    fn from(mode: SchemaMode) -> Self {
        match mode {
            SchemaMode::Keep => Self::Keep,
            SchemaMode::Evolve => Self::Evolve,
            SchemaMode::Overwrite => Self::Overwrite,
        }
    }
}

impl From<WriteMode> for v1::Mode {
    fn from(mode: WriteMode) -> Self {
        match mode {
            WriteMode::Append => Self::Append,
            WriteMode::Overwrite => Self::Overwrite,
            WriteMode::OverwriteDynamic => Self::OverwriteDynamic,
            WriteMode::OverwriteAll => Self::OverwriteAll,
        }
    }
}

impl From<v1::Mode> for WriteMode {
    fn from(mode: v1::Mode) -> Self {
        match mode {
            v1::Mode::Append => Self::Append,
            v1::Mode::Overwrite => Self::Overwrite,
            v1::Mode::OverwriteDynamic => Self::OverwriteDynamic,
            v1::Mode::OverwriteAll => Self::OverwriteAll,
        }
    }
}

impl From<&Column> for v1::Column {
    fn from(column: &Column) -> Self {
        Self {
            name: column.name.clone(),
            r#type: column.data_type.to_string(),
            not_null: !column.nullable,
            comment: column.comment.clone(),
            type_inferred: column.is_type_inferred,
            json_key: column.json_key.clone(),
            json: column.is_json,
        }
    }
}

impl TryFrom<v1::Column> for Column {
    type Error = Error;

    fn try_from(column: v1::Column) -> Result<Self> {
        Ok(Self {
            name: column.name,
            data_type: column.r#type.parse()?,
            nullable: !column.not_null,
            comment: column.comment,
            is_type_inferred: column.type_inferred,
            json_key: column.json_key,
            is_json: column.json,
        })
    }
}

impl From<&Schema> for v1::Schema {
    fn from(schema: &Schema) -> Self {
        Self {
            columns: schema.columns.iter().map(Into::into).collect(),
            partition_columns: schema.partition_columns.clone(),
            comment: schema.comment.clone(),
        }
    }
}

impl TryFrom<v1::Schema> for Schema {
    type Error = Error;

    fn try_from(schema: v1::Schema) -> Result<Self> {
        let columns = schema.columns.into_iter().map(Column::try_from);
        Ok(Self {
            columns: columns.collect::<Result<_>>()?,
            partition_columns: schema.partition_columns,
            comment: schema.comment,
        })
    }
}

impl From<UpsertOptions> for v1::UpsertOptions {
    fn from(options: UpsertOptions) -> Self {
        Self {
            key: options.key,
            order_by: options.order_by,
            delete_where: options.delete_where,
            update_columns: options.update_columns,
        }
    }
}

impl From<v1::UpsertOptions> for UpsertOptions {
    fn from(options: v1::UpsertOptions) -> Self {
        Self {
            key: options.key,
            order_by: options.order_by,
            delete_where: options.delete_where,
            update_columns: options.update_columns,
        }
    }
}

impl v1::Upsert {
    /// Converts `spec`, given the result of its [`UpsertSpec::is_split_by_server`].
    pub fn new(spec: UpsertSpec, is_split_by_server: bool) -> Self {
        Self {
            key: spec.key,
            order_by: spec.order_by,
            delete_where: spec.delete_where,
            partial: spec.update_columns.is_some(),
            update_columns: spec.update_columns.unwrap_or_default(),
            predicate_columns: spec.predicate_columns.iter().map(Into::into).collect(),
            split_by_server: is_split_by_server,
        }
    }
}

impl TryFrom<v1::Upsert> for UpsertSpec {
    type Error = Error;

    fn try_from(upsert: v1::Upsert) -> Result<Self> {
        let predicate_columns = upsert.predicate_columns.into_iter().map(Column::try_from);
        Ok(Self {
            key: upsert.key,
            order_by: upsert.order_by,
            update_columns: upsert.partial.then_some(upsert.update_columns),
            delete_where: upsert.delete_where,
            predicate_columns: predicate_columns.collect::<Result<_>>()?,
        })
    }
}

impl From<&PartitionTerm> for v1::PartitionTerm {
    fn from(term: &PartitionTerm) -> Self {
        let (values, is_range) = match term.selector.clone() {
            PartitionSelector::Equals(value) => (vec![value], false),
            PartitionSelector::AnyOf(values) => (values, false),
            PartitionSelector::Between(low, high) => (vec![Some(low), Some(high)], true),
        };
        Self {
            column: term.column.clone(),
            values: values.into_iter().map(|text| v1::Cell { text }).collect(),
            range: is_range,
        }
    }
}

impl TryFrom<v1::PartitionTerm> for PartitionTerm {
    type Error = Error;

    fn try_from(term: v1::PartitionTerm) -> Result<Self> {
        let values: Vec<_> = term.values.into_iter().map(|cell| cell.text).collect();
        let selector = match (term.range, values.as_slice()) {
            (false, [value]) => PartitionSelector::Equals(value.clone()),
            (false, [_, ..]) => PartitionSelector::AnyOf(values),
            (true, [Some(low), Some(high)]) => {
                PartitionSelector::Between(low.clone(), high.clone())
            }
            _ => bail!(
                Invalid,
                "the partition term for {} has {} values; it needs at least one, or two that are not NULL for a range",
                quote_text(&term.column),
                values.len()
            ),
        };
        Ok(Self {
            column: term.column,
            selector,
        })
    }
}

impl From<&Target> for v1::Target {
    fn from(target: &Target) -> Self {
        Self {
            project: target.table.project().into(),
            table: target.table.table().into(),
            partition: target.partition.iter().map(Into::into).collect(),
        }
    }
}

impl TryFrom<v1::Target> for Target {
    type Error = Error;

    fn try_from(target: v1::Target) -> Result<Self> {
        let terms = target.partition.into_iter().map(PartitionTerm::try_from);
        Ok(Self {
            table: TableName::new(&target.project, &target.table)?,
            partition: terms.collect::<Result<_>>()?,
        })
    }
}

impl v1::Download {
    /// Divides `rows` at the download's splits. See [`RowSplits::split_range`].
    pub fn split_range(&self, rows: Range<u64>, target_bytes: u64) -> Vec<Range<u64>> {
        let splits = RowSplits {
            splits: &self.splits,
            row_count: self.rows,
            size_bytes: self.bytes,
        };
        splits.split_range(rows, target_bytes)
    }
}

#[cfg(test)]
mod tests {
    use tunnel_types::ErrorKind;

    use super::*;

    #[test]
    fn target_round_trips() {
        let target: Target = r"shop.sales/a=1,b=\N,c=(1,2),d=[3,4]".parse().unwrap();
        assert_eq!(decode_target(Some((&target).into())), Ok(target));
    }

    #[test]
    fn missing_target_and_malformed_terms_are_rejected() {
        assert_eq!(decode_target(None).unwrap_err().kind(), ErrorKind::Invalid);
        for (range, null_count) in [(false, 0), (true, 1), (true, 2)] {
            let term = v1::PartitionTerm {
                column: "a".into(),
                values: vec![v1::Cell { text: None }; null_count],
                range,
            };
            let error = PartitionTerm::try_from(term).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid);
        }
    }

    #[test]
    fn write_modes_round_trip_and_unknown_numbers_are_rejected() {
        for mode in WriteMode::ALL {
            assert_eq!(decode_write_mode(v1::Mode::from(mode).into()), Ok(mode));
        }
        for number in [-1, 4] {
            let error = decode_write_mode(number).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid);
        }
    }
}
