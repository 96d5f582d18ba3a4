//! Lets a reader of another format use the mapping, the inference and the parsers of text input, by
//! rendering its rows as JSON Lines whose keys are column names.

use std::sync::Arc;

use tunnel_codec::mapping::Destination;
use tunnel_types::Result;
use tunnel_types::text::TextFormat;

use super::detect::{DetectedFormat, ExpectedColumns, FieldName};
use super::field_mapping::{map_fields, record_dropped_fields};
use super::infer::SegmentObserver;
use super::parser::SegmentParser;
use super::segmenter::TextSegment;
use crate::format::Format;
use crate::input::context::ReadContext;
use crate::input::inference::SchemaInference;
use crate::input::task::ParseOutput;

/// The fields of an input, which are mapped to columns as those of a delimited file are.
pub(crate) struct FieldLayout {
    /// The name of each field, if a header or the user provides names.
    pub(crate) names: Option<Vec<String>>,
    /// For each field, whether it has no name and is empty in the whole sample.
    pub(crate) is_padding_field: Vec<bool>,
}

impl FieldLayout {
    /// Returns the names of each field, or `None` for a padding field.
    pub(crate) fn derive_field_names(&self) -> Vec<Option<FieldName>> {
        self.to_delimited_format().derive_field_names()
    }

    /// Returns the column index of each field, and records the fields that are dropped.
    pub(crate) fn map_to_columns(
        &self,
        expected: &ExpectedColumns,
        destination: &Arc<Destination>,
        partition_values: &[(String, Option<String>)],
        context: &ReadContext,
    ) -> Result<Vec<Option<usize>>> {
        let detected = self.to_delimited_format();
        let mapping = map_fields(&detected, expected, destination, partition_values, context)?;
        record_dropped_fields(&detected, &mapping, &context.notices);
        Ok(mapping.column_indexes)
    }

    fn to_delimited_format(&self) -> DetectedFormat {
        let mut detected = DetectedFormat::for_json(b'\n', TextFormat::default());
        detected.syntax.is_json = false;
        detected.names = self.names.clone();
        detected.is_padding_field = self.is_padding_field.clone();
        detected
    }
}

/// Parses the rendered rows of one input.
pub(crate) struct JsonRowParser(SegmentParser);

impl JsonRowParser {
    pub(crate) fn new(
        input_name: Arc<str>,
        expected: &ExpectedColumns,
        destination: &Arc<Destination>,
        partition_values: &[(String, Option<String>)],
        context: &Arc<ReadContext>,
    ) -> Result<Self> {
        let detected = build_json_format(context);
        let mapping = map_fields(&detected, expected, destination, partition_values, context)?;
        Ok(Self(SegmentParser::new(
            input_name,
            encoding_rs::UTF_8,
            detected,
            mapping,
            context.clone(),
        )))
    }

    /// `first_line` is the number that messages give to the first line of `json_lines`.
    pub(crate) fn parse_rows(&self, json_lines: Vec<u8>, first_line: u64) -> Result<ParseOutput> {
        if json_lines.is_empty() {
            return Ok(ParseOutput::default());
        }
        self.0
            .parse_segment(TextSegment::new(json_lines, first_line))
    }
}

/// Returns the evidence in `json_lines`, except for columns that are conclusively text in `earlier`.
pub(crate) fn observe_json_rows(
    json_lines: Vec<u8>,
    context: &ReadContext,
    earlier: &SchemaInference,
) -> SchemaInference {
    let observer = SegmentObserver {
        file_name: "",
        detected: &build_json_format(context),
        field_names: Vec::new(),
        strict_schema: context.strict_schema,
    };
    observer.observe_segment(&TextSegment::new(json_lines, 1), earlier)
}

fn build_json_format(context: &ReadContext) -> DetectedFormat {
    let (_, options) = context.text_options.apply_dialect(Format::JsonLines);
    DetectedFormat::for_json(b'\n', options.value_format)
}
