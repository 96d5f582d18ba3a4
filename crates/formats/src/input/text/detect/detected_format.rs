//! The result of detection.

use tunnel_codec::mapping::derive_column_names;
use tunnel_types::text::TextFormat;

use crate::input::text::dialect::ScanDialect;
use crate::input::text::syntax::FieldSyntax;

/// The syntax, header and fields of a text file.
pub(crate) struct DetectedFormat {
    pub(crate) syntax: FieldSyntax,
    /// The offset of the first row in the file's text.
    pub(crate) first_row_offset: usize,
    /// The header with its line end, or nothing if the file has no header.
    pub(crate) header: Vec<u8>,
    /// The name of each field, if the header or the user provides names.
    pub(crate) names: Option<Vec<String>>,
    /// For each field, whether it has no name and is empty in the whole sample, like the field after
    /// a trailing delimiter.
    pub(crate) is_padding_field: Vec<bool>,
    /// The number of non-blank lines above the header.
    pub(crate) title_line_count: usize,
    /// Whether the header has a space after each delimiter but some rows do not, so that the spaces
    /// are data.
    pub(crate) keeps_leading_spaces: bool,
}

#[derive(Clone)]
pub(crate) struct FieldName {
    /// The name of the field's column in a new table.
    pub(crate) column_name: String,
    /// The name in the input, which is empty if the input has none.
    pub(crate) original_name: String,
}

impl DetectedFormat {
    /// Returns the format of a JSON file, which has no header and no fixed fields.
    pub(crate) fn for_json(record_delimiter: u8, value_format: TextFormat) -> Self {
        let dialect = ScanDialect::from_record_delimiter(&[record_delimiter]);
        Self {
            syntax: FieldSyntax {
                is_json: true,
                ..FieldSyntax::new(dialect, value_format)
            },
            first_row_offset: 0,
            header: Vec::new(),
            names: None,
            is_padding_field: Vec::new(),
            title_line_count: 0,
            keeps_leading_spaces: false,
        }
    }

    pub(crate) fn field_count(&self) -> usize {
        self.is_padding_field.len()
    }

    /// Returns the names of each field, or `None` for a padding field.
    pub(crate) fn derive_field_names(&self) -> Vec<Option<FieldName>> {
        let original_names = self
            .names
            .clone()
            .unwrap_or_else(|| vec![String::new(); self.field_count()]);
        let names = derive_column_names(&original_names)
            .into_iter()
            .zip(original_names);
        names
            .zip(&self.is_padding_field)
            .map(|((column_name, original_name), is_padding)| {
                (!is_padding).then_some(FieldName {
                    column_name,
                    original_name,
                })
            })
            .collect()
    }
}
