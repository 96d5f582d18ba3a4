//! The assignment of one input's fields to a destination's columns.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, new_null_array};
use arrow_schema::Field;
use tunnel_types::cast::{CastError, Caster, validate_map_keys};
use tunnel_types::text::{self, TextFormat};
use tunnel_types::{
    Column, PartitionValues, Result, SchemaMode, Value, bail, error, format_name, partition,
    quote_text,
};

use super::destination::Destination;
use super::names::{derive_column_names, format_name_list};

/// An input field and the column that it fills.
#[derive(Clone, Copy, Debug)]
pub struct MappedField<'a> {
    /// The index of the field in the input.
    pub field_index: usize,
    /// The column.
    pub column: &'a Column,
    /// Whether the column is a partition column.
    pub is_partition: bool,
}

/// The assignment of one input's fields to a destination's columns.
pub struct Mapping {
    /// The table or partition that the rows are written to.
    pub destination: Arc<Destination>,
    /// For each field, the index of its column in the schema, or `None` if the field is skipped.
    pub column_indexes: Vec<Option<usize>>,
    /// The result of [`Destination::resolve_constants`].
    constants: Vec<Option<Option<String>>>,
}

fn find_column_indexes(destination: &Destination, field_names: &[String]) -> Vec<Option<usize>> {
    derive_column_names(field_names)
        .iter()
        .map(|name| destination.find_column(name))
        .collect()
}

impl Mapping {
    /// Creates a mapping from explicit column indexes, without validating the fields.
    ///
    /// # Errors
    ///
    /// Those of [`Destination::resolve_constants`].
    pub fn new(
        destination: &Arc<Destination>,
        column_indexes: Vec<Option<usize>>,
        path_values: &[(String, Option<String>)],
        strict_schema: bool,
    ) -> Result<Self> {
        Ok(Self {
            destination: destination.clone(),
            column_indexes,
            constants: destination.resolve_constants(path_values, strict_schema)?,
        })
    }

    /// Creates and validates a mapping that matches fields to columns by name.
    ///
    /// # Errors
    ///
    /// Those of [`Self::new`] and [`Self::validate_fields`].
    pub fn by_name(
        destination: &Arc<Destination>,
        field_names: &[String],
        path_values: &[(String, Option<String>)],
        strict_schema: bool,
    ) -> Result<Self> {
        let column_indexes = find_column_indexes(destination, field_names);
        Self::new(destination, column_indexes, path_values, strict_schema)?
            .validate_fields(field_names, strict_schema)
    }

    /// Creates a strict mapping by name, for a writer that has no `strict_schema` option.
    ///
    /// # Errors
    ///
    /// Those of [`Self::validate_fields`].
    pub fn by_name_strict(destination: &Arc<Destination>, field_names: &[String]) -> Result<Self> {
        let column_indexes = find_column_indexes(destination, field_names);
        Self::new(destination, column_indexes, &[], true)?.check_fields(field_names, true, false)
    }

    /// Like [`Self::by_name_strict`], except that a session that evolves the schema lets the fields
    /// omit nullable columns.
    ///
    /// # Errors
    ///
    /// Those of [`Self::validate_fields`].
    pub fn by_name_for_session(
        destination: &Arc<Destination>,
        field_names: &[String],
        schema_mode: SchemaMode,
    ) -> Result<Self> {
        let has_extra_field =
            std::iter::zip(field_names, find_column_indexes(destination, field_names))
                .any(|(name, index)| index.is_none() && !destination.ignores_field(name));
        if schema_mode == SchemaMode::Evolve && !has_extra_field {
            return Self::by_name(destination, field_names, &[], false);
        }
        Self::by_name_strict(destination, field_names)
    }

    /// Checks that the fields match the columns. An unmapped field with an empty name is ignored.
    ///
    /// # Errors
    ///
    /// `BadData` if no field is mapped, two fields map to one column, or a NOT NULL column has
    /// neither a field nor a constant. With `strict_schema`, also if any column has neither, or any
    /// field is unmapped.
    pub fn validate_fields(self, field_names: &[String], strict_schema: bool) -> Result<Self> {
        self.check_fields(field_names, strict_schema, strict_schema)
    }

    fn check_fields(
        self,
        field_names: &[String],
        strict_schema: bool,
        suggest_lenient: bool,
    ) -> Result<Self> {
        let table = &self.destination.target.table;
        let columns = &self.destination.schema.columns;
        let mut has_field = vec![false; columns.len()];
        for &column_index in self.column_indexes.iter().flatten() {
            if self.destination.is_source_column(column_index) {
                bail!(
                    BadData,
                    "the input has a field {}, which is also `source_column`; name another column",
                    quote_text(&columns[column_index].name)
                );
            }
            if std::mem::replace(&mut has_field[column_index], true) {
                bail!(
                    BadData,
                    "two fields map to column {}; rename one",
                    format_name(&columns[column_index].name)
                );
            }
        }
        if !has_field.contains(&true) {
            bail!(
                BadData,
                "none of the input's fields ({}) is a column of {table}; check the file and the table, or replace the table with `overwrite` and `overwrite_schema`",
                format_name_list(field_names)
            );
        }
        let extra_fields: Vec<_> = field_names
            .iter()
            .zip(&self.column_indexes)
            .filter(|(name, index)| strict_schema && index.is_none() && !name.is_empty())
            .map(|(name, _)| name)
            .filter(|name| !self.destination.ignores_field(name))
            .collect();
        let missing_columns: Vec<_> = (0..columns.len())
            .filter(|&index| !has_field[index] && self.constants[index].is_none())
            .map(|index| &columns[index])
            .filter(|column| {
                strict_schema
                    || !column.nullable
                    || self.destination.is_named_by_option(&column.name)
            })
            .collect();
        let mut missing_names = missing_columns.iter().map(|column| &column.name);
        if let Some(name) = missing_names.find(|name| self.destination.is_named_by_option(name)) {
            bail!(
                BadData,
                "the input lacks {}, which `update_columns`, `order_by` or `delete_where` names; its fields are {}",
                quote_text(name),
                format_name_list(field_names)
            );
        }
        let extra_list = format_name_list(&extra_fields);
        let missing_list = format_name_list(missing_columns.iter().map(|column| &column.name));
        let partition_hint = self
            .destination
            .format_partition_hint(missing_columns.iter().copied());
        // A lenient upload would put the rows of a missing partition column in the NULL partition.
        let strict_hint = if suggest_lenient && partition_hint.is_empty() {
            ", or pass `strict_schema=false`"
        } else {
            ""
        };
        match (extra_fields.is_empty(), missing_columns.is_empty()) {
            (true, true) => Ok(self),
            (true, false) => bail!(
                BadData,
                "the input lacks {missing_list}, which {table} has; add the missing fields{strict_hint}{partition_hint}"
            ),
            (false, true) => bail!(
                BadData,
                "the input has {extra_list}, which {table} lacks; add the columns with `evolve_schema` or ALTER TABLE ADD COLUMNS{strict_hint}"
            ),
            (false, false) => bail!(
                BadData,
                "the input has {extra_list}, which {table} lacks, and it lacks {missing_list}; rename the fields, change the table with `evolve_schema` or `overwrite_schema`{strict_hint}"
            ),
        }
    }

    /// Returns the fields that are mapped to a column, in input order.
    pub fn fields(&self) -> impl Iterator<Item = MappedField<'_>> {
        (0..self.column_indexes.len()).filter_map(|field_index| self.get_field(field_index))
    }

    /// Returns the field at `field_index`, or `None` if it is skipped.
    pub fn get_field(&self, field_index: usize) -> Option<MappedField<'_>> {
        let schema = &self.destination.schema;
        let column = &schema.columns[self.column_indexes[field_index]?];
        Some(MappedField {
            field_index,
            column,
            is_partition: schema.is_partition_column(&column.name),
        })
    }

    /// Returns the value that a field must have, if the target or the path sets its column.
    #[inline]
    pub fn get_constant(&self, field_index: usize) -> Option<&Option<String>> {
        self.constants[self.column_indexes[field_index]?].as_ref()
    }

    /// Returns the values of the layout's partition columns, if they are all constants.
    pub fn get_fixed_partition(&self) -> Option<PartitionValues> {
        let layout = &self.destination.layout;
        let get_value = |&layout_index: &usize| {
            let name = &layout.columns()[layout_index].name;
            self.constants[self.destination.find_column(name)?].clone()
        };
        layout.partition_indexes().iter().map(get_value).collect()
    }

    /// Returns the index and a reason for each row of `array` that differs from the field's
    /// [constant](Self::get_constant).
    pub fn find_constant_mismatches<'a>(
        &'a self,
        field_index: usize,
        column: &'a Column,
        array: &'a ArrayRef,
    ) -> impl Iterator<Item = (usize, String)> + 'a {
        let expected = self.get_constant(field_index).map(|constant| {
            constant
                .as_deref()
                .and_then(|text| partition::parse_value(text, column).ok())
                .unwrap_or(Value::Null)
        });
        let format_for_message = |value: &Value| match value {
            Value::Null => "NULL".to_owned(),
            value => quote_text(&text::format_value(value, &column.data_type)),
        };
        let is_source_column = self.column_indexes[field_index]
            .is_some_and(|column_index| self.destination.is_source_column(column_index));
        let origin = if is_source_column {
            "`source_column`"
        } else {
            "the target or the directory name"
        };
        let checked_row_count = if expected.is_some() { array.len() } else { 0 };
        (0..checked_row_count).filter_map(move |row| {
            let expected = expected.as_ref()?;
            let actual = Value::from_array(array, row, &column.data_type);
            let is_nan = |value: &Value| matches!(value, Value::Float(float) if float.is_nan());
            if actual == *expected || is_nan(&actual) && is_nan(expected) {
                return None;
            }
            let reason = format!(
                "{} is not {}, the value that {origin} sets",
                format_for_message(&actual),
                format_for_message(expected)
            );
            Some((row, reason))
        })
    }

    /// Builds a batch of the destination's layout from pairs of a field index and its array. A
    /// column without an array is filled with its constant or with NULLs.
    ///
    /// # Errors
    ///
    /// `BadData` if an array does not match its column's type, nullability or `row_count`.
    pub fn assemble_batch(
        &self,
        field_arrays: Vec<(usize, ArrayRef)>,
        row_count: usize,
    ) -> Result<RecordBatch> {
        let destination = &self.destination;
        let columns = &destination.schema.columns;
        let mut column_arrays = vec![None; columns.len()];
        for (field_index, array) in field_arrays {
            if let Some(column_index) = self.column_indexes[field_index] {
                column_arrays[column_index] = Some(array);
            }
        }
        let mut arrays = Vec::with_capacity(columns.len());
        for ((column, array), constant) in columns.iter().zip(column_arrays).zip(&self.constants) {
            if destination.target.get_fixed_value(&column.name).is_some() {
                continue;
            }
            arrays.push(match (array, constant) {
                (Some(array), _) => array,
                (None, Some(Some(text))) => {
                    partition::build_constant_array(Some(text), column, row_count)?
                }
                (None, Some(None) | None) => {
                    new_null_array(&column.data_type.to_arrow(), row_count)
                }
            });
        }
        let schema = destination.layout.arrow_schema().clone();
        Ok(RecordBatch::try_new(schema, arrays)?)
    }

    /// Casts a batch of the input's fields, without loss, to a batch of the destination's layout.
    ///
    /// # Errors
    ///
    /// A [`CastError`], with the row where there is one, if a value cannot be cast exactly, a map
    /// has an invalid key, a value differs from its field's constant, or a row of an upsert lacks a
    /// value that it needs.
    pub fn cast_batch(
        &self,
        batch: &RecordBatch,
        format: &TextFormat,
    ) -> Result<RecordBatch, CastError> {
        self.cast_batch_with(batch, &mut Caster::new(format))
    }

    /// Like [`Self::cast_batch`], with the caller's `caster`.
    ///
    /// # Errors
    ///
    /// Those of [`Self::cast_batch`].
    pub fn cast_batch_with(
        &self,
        batch: &RecordBatch,
        caster: &mut Caster,
    ) -> Result<RecordBatch, CastError> {
        let mut field_arrays = Vec::new();
        for field in self.fields() {
            let input_field = batch.schema_ref().field(field.field_index);
            let array =
                self.cast_field(field, input_field, batch.column(field.field_index), caster)?;
            field_arrays.push((field.field_index, array));
        }
        let batch = self.assemble_batch(field_arrays, batch.num_rows())?;
        if let Some(marker) = self.destination.delete_marker()
            && let Some(null) = marker.find_invalid_nulls(&batch, 1)?.pop()
        {
            return Err(CastError {
                row: Some(null.row_index),
                error: null.to_error(),
            });
        }
        Ok(batch)
    }

    /// Casts `input_array`, the values of `input_field`, to the column of `field`.
    ///
    /// # Errors
    ///
    /// Those of [`Self::cast_batch`] that depend on only one column.
    pub fn cast_field(
        &self,
        field: MappedField,
        input_field: &Field,
        input_array: &ArrayRef,
        caster: &mut Caster,
    ) -> Result<ArrayRef, CastError> {
        let column = field.column;
        let array = caster.cast_column(input_field, input_array, column, field.is_partition)?;
        validate_map_keys(&array, column)?;
        let mismatch = self
            .find_constant_mismatches(field.field_index, column, &array)
            .next();
        match mismatch {
            Some((row, reason)) => Err(CastError {
                row: Some(row),
                error: error!(BadData, "column {}: {reason}", format_name(&column.name)),
            }),
            None => Ok(array),
        }
    }
}
