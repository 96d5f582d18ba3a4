//! What an existing table requires of a text file.

use std::collections::HashSet;

use tunnel_codec::mapping::Destination;
use tunnel_types::{Column, Result};

/// The columns of the table that a file is loaded into.
pub(crate) struct ExpectedColumns<'a> {
    pub(crate) destination: &'a Destination,
    /// The columns that the file must supply, because neither the target nor its path does.
    pub(crate) required: Vec<&'a Column>,
    pub(crate) strict_schema: bool,
}

impl<'a> ExpectedColumns<'a> {
    pub(crate) fn new(
        destination: &'a Destination,
        partition_values: &[(String, Option<String>)],
        strict_schema: bool,
    ) -> Result<Self> {
        let constants = destination.resolve_constants(partition_values, strict_schema)?;
        let columns = destination.schema.columns.iter().zip(constants);
        let required = columns
            .filter(|(_, constant)| constant.is_none())
            .map(|(column, _)| column);
        Ok(Self {
            destination,
            required: required.collect(),
            strict_schema,
        })
    }

    /// Returns the number of columns in the table.
    pub(super) fn column_count(&self) -> usize {
        self.destination.schema.columns.len()
    }

    /// Returns the numbers of fields that a row may have: the required columns, or all columns.
    pub(super) fn list_field_counts(&self) -> [usize; 2] {
        [self.required.len(), self.column_count()]
    }

    /// Returns the indexes of the columns that unnamed fields fill, in order: all columns if the
    /// file has a field for each, and otherwise the required ones.
    pub(crate) fn list_positional_columns(&self, is_padding_field: &[bool]) -> Vec<usize> {
        let columns = &self.destination.schema.columns;
        let field_count = is_padding_field.len();
        let has_trailing_delimiter =
            is_padding_field.last() == Some(&true) && self.required.len() < field_count;
        let has_all_columns = field_count == columns.len() && !has_trailing_delimiter;
        let required_names: HashSet<_> = self.required.iter().map(|column| &column.name).collect();
        (0..columns.len())
            .filter(|&index| has_all_columns || required_names.contains(&columns[index].name))
            .collect()
    }
}
