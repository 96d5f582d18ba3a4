//! Formats batches as text: one [tile](super::tile) of rows at a time, column by column.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::UInt32Type;
use arrow_array::{Array, ArrayRef, RecordBatch};
use tunnel_types::limits::MIB;
use tunnel_types::text::digits::SLOT_BYTES;
use tunnel_types::text::json;
use tunnel_types::{Column, Result, Type, arrays, bail};

use super::column::{ColumnFields, PrimitiveColumn, format_column};
use super::dictionary::{SlotTableBuilder, build_range_dictionary};
use super::multiline::{mark_multiline_rows, may_resemble_stray_quotes};
use super::nested::{FormattedChildren, assemble_json_values};
use super::quoting::{BYTE_ORDER_MARK, QuotingRules};
use super::rows::RowWriter;
use crate::dialect::NestedSyntax;
use crate::format::Format;
use crate::output::error::to_internal_error;
use crate::text_options::TextOptions;

/// A tile reserves capacity for worst-case escaping, so a larger string array is preformatted.
const MAX_TILED_STRING_BYTES: i32 = 2 * MIB as i32;
/// The capacity to reserve for a boolean, an integer, a float or a date.
const MAX_NUMBER_BYTES: usize = 25;

/// Formats batches as delimited text or JSON Lines.
pub struct TextFormatter {
    rules: QuotingRules,
    columns: Vec<Column>,
    row_writer: RowWriter,
    /// What precedes the rows: any byte-order mark, and any header line.
    header: Vec<u8>,
    has_header_line: bool,
}

impl TextFormatter {
    /// Creates a formatter for batches with `columns`. `format` must be a text format.
    ///
    /// # Errors
    ///
    /// `BadData` if quoting is off and a column name cannot be written in the header; `Invalid`
    /// if JSON Lines has a dialect.
    pub fn new(format: Format, options: &TextOptions, columns: Vec<Column>) -> Result<Self> {
        if let (Format::JsonLines, Some(dialect)) = (format, options.dialect) {
            bail!(
                Invalid,
                "`dialect={dialect}` applies to delimited text, and the format is jsonl; omit it, or set `format=csv`"
            );
        }
        let (format, options) = options.apply_dialect(format);
        let rules = QuotingRules::new(format, &options, columns.len());
        let separators = build_separators(&rules, &columns);
        let mut header = Vec::new();
        if rules.settings.is_spreadsheet {
            header.extend_from_slice(BYTE_ORDER_MARK);
        }
        let has_header_by_default = format != Format::Text && !rules.settings.is_headerless;
        let has_header_line = !rules.is_json && options.header.unwrap_or(has_header_by_default);
        if has_header_line {
            for (column, separator) in columns.iter().zip(&separators) {
                header.extend_from_slice(separator);
                rules.write_text(column.name.as_bytes(), true, &[], &mut header)?;
            }
            header.extend_from_slice(&rules.record_delimiter);
        }
        Ok(Self {
            row_writer: RowWriter::new(&separators, &rules.null_text),
            rules,
            columns,
            header,
            has_header_line,
        })
    }

    /// Returns what precedes the rows of each file: any byte-order mark, and any header line.
    pub fn header(&self) -> &[u8] {
        &self.header
    }

    /// Formats the dictionary entries of a decoded batch, once for all of its slices.
    ///
    /// The result is only meaningful to [`Self::format_batch`].
    ///
    /// # Errors
    ///
    /// `BadData` if a value or a NULL could not be read back from the text.
    pub fn prepare_batch(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let mut columns = Vec::with_capacity(batch.num_columns());
        for (index, array) in batch.columns().iter().enumerate() {
            columns.push((
                &self.columns[index].name,
                self.prepare_column(index, array)?,
            ));
        }
        RecordBatch::try_from_iter(columns).map_err(to_internal_error)
    }

    /// Returns the text of a [prepared](Self::prepare_batch) batch, or of a slice of one.
    ///
    /// # Errors
    ///
    /// `BadData` if a value needs quotes and quoting is off.
    pub fn format_batch(&self, batch: &RecordBatch) -> Result<Vec<u8>> {
        if !may_resemble_stray_quotes(&self.rules) {
            return self.format_rows(batch.columns(), None);
        }
        let mut row_offsets = Vec::new();
        let text = self.format_rows(batch.columns(), Some(&mut row_offsets))?;
        Ok(mark_multiline_rows(&self.rules, text, &row_offsets[1..]))
    }

    /// Does what [`Self::prepare_batch`] does, for any rows of the column at `index`.
    pub(crate) fn prepare_column(&self, index: usize, array: &ArrayRef) -> Result<ArrayRef> {
        let column = &self.columns[index];
        self.rules.validate_nulls(array, column)?;
        let dictionary = match array.as_dictionary_opt::<UInt32Type>() {
            Some(dictionary) => Some(dictionary.clone()),
            None => build_range_dictionary(array, &column.data_type)?,
        };
        let Some(dictionary) = dictionary else {
            return Ok(array.clone());
        };
        let entries = dictionary.values();
        Ok(match self.build_slot_table(index, entries)? {
            Some(slots) => Arc::new(dictionary.with_values(slots)),
            None if matches!(column.data_type, Type::Text(_) | Type::Binary) => {
                Arc::new(dictionary.with_values(self.preformat_array(index, entries)?))
            }
            None => arrow_select::take::take(entries, dictionary.keys(), None)
                .map_err(to_internal_error)?,
        })
    }

    /// Formats a dictionary's entries as slots, or returns `None` if they are too many or too long.
    fn build_slot_table(&self, index: usize, entries: &ArrayRef) -> Result<Option<ArrayRef>> {
        let Some(mut builder) = SlotTableBuilder::try_new(entries) else {
            return Ok(None);
        };
        let fields = self.select_representation(index, entries)?;
        let is_complete = self.row_writer.write_column(
            &self.rules,
            &self.columns,
            index,
            fields,
            entries.len(),
            |field| builder.push(field),
        );
        if !is_complete {
            return Ok(None);
        }
        builder.finish()
    }

    /// Returns the text that the column's values must be quoted to differ from.
    ///
    /// An upload would skip a row that equals the header as a repeated header.
    fn get_reserved_text(&self, index: usize) -> &[u8] {
        if index == 0 && self.columns.len() > 1 && self.has_header_line {
            self.columns[0].name.as_bytes()
        } else {
            &[]
        }
    }

    /// Reports whether the column at `index` is an ARRAY or a STRUCT whose text is JSON.
    fn has_json_syntax(&self, index: usize) -> bool {
        matches!(
            self.columns[index].data_type,
            Type::Array(_) | Type::Struct(_)
        ) && self.rules.settings.nested_syntax == NestedSyntax::Json
    }

    /// Returns a column's final fields, as a binary array with no NULL.
    fn preformat_array(&self, index: usize, array: &ArrayRef) -> Result<ArrayRef> {
        let column = &self.columns[index];
        if !self.has_json_syntax(index) {
            return format_column(&self.rules, array, column, self.get_reserved_text(index));
        }
        if self.rules.is_json {
            let (offsets, text) = self.format_nested_as_json(array, &column.data_type)?;
            return arrays::from_bytes(&Type::Binary, offsets, text, None);
        }
        self.preformat_strings(index, &self.convert_nested_to_strings(index, array)?)
    }

    /// Like [`Self::preformat_array`], for the text of the column's values.
    fn preformat_strings(&self, index: usize, strings: &ArrayRef) -> Result<ArrayRef> {
        let string_column = Column::new(&self.columns[index].name, Type::STRING);
        format_column(
            &self.rules,
            strings,
            &string_column,
            self.get_reserved_text(index),
        )
    }

    fn convert_nested_to_strings(&self, index: usize, array: &ArrayRef) -> Result<ArrayRef> {
        let (offsets, text) = self.format_nested_as_json(array, &self.columns[index].data_type)?;
        arrays::from_bytes(&Type::STRING, offsets, text, array.nulls().cloned())
    }

    /// Returns the offsets and bytes of an ARRAY or STRUCT column as JSON.
    ///
    /// A struct is formatted as a row of JSON Lines, and an array's elements as rows of one bare field.
    fn format_nested_as_json(
        &self,
        array: &ArrayRef,
        data_type: &Type,
    ) -> Result<(Vec<i32>, Vec<u8>)> {
        let options = TextOptions {
            value_format: self.rules.value_format.clone(),
            ..TextOptions::default()
        };
        let child_columns = match data_type {
            Type::Struct(fields) => fields
                .iter()
                .map(|(name, field_type)| Column::new(name, field_type.clone()))
                .collect(),
            _ => vec![Column::new("", data_type.children()[0].clone())],
        };
        let mut formatter = Self::new(Format::JsonLines, &options, child_columns)?;
        let (list_offsets, mut child_arrays) = arrays::get_children(array);
        if let Some(list_offsets) = list_offsets {
            let separators = [Vec::new(), b",".into()];
            formatter.row_writer = RowWriter::new(&separators, &formatter.rules.null_text);
            let element_count = list_offsets[array.len()] - list_offsets[0];
            child_arrays[0] =
                child_arrays[0].slice(list_offsets[0] as usize, element_count as usize);
        }
        let mut offsets = Vec::with_capacity(child_arrays[0].len() + 1);
        let text = formatter.format_rows(&child_arrays, Some(&mut offsets))?;
        Ok(assemble_json_values(
            array,
            list_offsets,
            &FormattedChildren { text, offsets },
        ))
    }

    /// Returns the fastest representation from which a tile can write `array`.
    fn select_representation(&self, index: usize, array: &ArrayRef) -> Result<ColumnFields> {
        if let Some(dictionary) = array.as_dictionary_opt::<UInt32Type>() {
            let keys = dictionary.keys().clone();
            return Ok(match dictionary.values().as_fixed_size_binary_opt() {
                Some(slots) => ColumnFields::Slots {
                    slots: slots.values().clone(),
                    slot_bytes: slots.value_length() as usize,
                    keys,
                },
                None => ColumnFields::from_preformatted(dictionary.values(), Some(keys)),
            });
        }
        if array.as_string_opt::<i32>().is_some() {
            return self.select_string_representation(index, array);
        }
        if self.has_json_syntax(index) && !self.rules.is_json {
            let strings = self.convert_nested_to_strings(index, array)?;
            return self.select_string_representation(index, &strings);
        }
        let data_type = &self.columns[index].data_type;
        let max_field_bytes = match data_type {
            Type::Text(_) | Type::Binary => None,
            _ if data_type.is_nested() || !self.rules.never_needs_quoting(data_type) => None,
            Type::Decimal { .. } | Type::Timestamp(_) => Some(SLOT_BYTES),
            _ => Some(MAX_NUMBER_BYTES),
        };
        let Some(max_field_bytes) = max_field_bytes else {
            let fields = self.preformat_array(index, array)?;
            return Ok(ColumnFields::from_preformatted(&fields, None));
        };
        let data = array.to_data();
        let value_bytes = data.data_type().primitive_width().unwrap_or(0);
        Ok(ColumnFields::Primitive(PrimitiveColumn {
            array: array.clone(),
            values: data.buffers()[0].slice(data.offset() * value_bytes),
            value_bytes,
            max_field_bytes,
        }))
    }

    fn select_string_representation(&self, index: usize, array: &ArrayRef) -> Result<ColumnFields> {
        let strings = array.as_string::<i32>();
        let offsets = strings.value_offsets();
        if offsets[strings.len()] - offsets[0] > MAX_TILED_STRING_BYTES {
            let fields = self.preformat_strings(index, array)?;
            return Ok(ColumnFields::from_preformatted(&fields, None));
        }
        Ok(ColumnFields::Strings {
            array: strings.clone(),
            reserved_text: self.get_reserved_text(index).into(),
        })
    }

    /// Formats rows. Replaces any `row_offsets` with the start of each row, and the end of the last.
    ///
    /// If a column turns out to need preformatting, it restarts from row 0.
    fn format_rows(
        &self,
        arrays: &[ArrayRef],
        mut row_offsets: Option<&mut Vec<usize>>,
    ) -> Result<Vec<u8>> {
        let mut fields = arrays
            .iter()
            .enumerate()
            .map(|(index, array)| self.select_representation(index, array))
            .collect::<Result<Vec<_>>>()?;
        loop {
            let result = self.row_writer.write_rows(
                &self.rules,
                &self.columns,
                &fields,
                arrays[0].len(),
                row_offsets.as_deref_mut(),
            );
            match result {
                Ok(text) => return Ok(text),
                Err(index) => {
                    let array = self.preformat_array(index, &arrays[index])?;
                    fields[index] = ColumnFields::from_preformatted(&array, None);
                }
            }
        }
    }
}

/// Returns the text before each field, and then the text that ends a row.
fn build_separators(rules: &QuotingRules, columns: &[Column]) -> Vec<Vec<u8>> {
    let build_separator = |(index, column): (usize, &Column)| {
        if rules.is_json {
            let mut separator = vec![if index == 0 { b'{' } else { b',' }];
            json::write_string(&mut separator, &column.name);
            separator.push(b':');
            separator
        } else if index == 0 {
            Vec::new()
        } else {
            rules.field_delimiter.clone()
        }
    };
    let row_terminator = if rules.is_json {
        b"}\n".into()
    } else {
        rules.record_delimiter.clone()
    };
    columns
        .iter()
        .enumerate()
        .map(build_separator)
        .chain([row_terminator])
        .collect()
}
