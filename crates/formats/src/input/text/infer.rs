//! Runs schema inference over the segments of a text file, in parallel.

use rayon::prelude::*;
use tunnel_runtime::cpu;
use tunnel_types::Result;
use tunnel_types::limits::{MAX_COLUMNS, MIB};

use super::delimited::{RecordRules, index_delimited};
use super::detect::{DetectedFormat, FieldName};
use super::json::{SpanLayout, convert_key_to_column_name, find_case_collisions, index_json};
use super::open::TextFile;
use super::segmenter::{TextSegment, choose_segment_bytes};
use crate::format::Format;
use crate::input::context::ReadContext;
use crate::input::file::{InputFile, OpenMode};
use crate::input::inference::{
    ColumnInference, MAX_INFERRED_FIELDS, SchemaInference, observe_column, observe_existing_column,
};
use crate::input::source::InferenceScope;

/// The amount of a file's text that [`InferenceScope::Sample`] reads.
const SAMPLE_BYTES: usize = 2 * MIB;

/// Adds the columns of `file` to `inference`. Returns whether the whole file was read.
pub(in crate::input) fn infer_schema(
    file: &InputFile,
    format: Format,
    context: &ReadContext,
    scope: InferenceScope,
    inference: &mut SchemaInference,
) -> Result<bool> {
    let text_file = TextFile::open(file, format, context, None, OpenMode::Sample)?;
    if text_file.is_empty() {
        return Ok(text_file.segmenter.has_read_whole_file());
    }
    let TextFile {
        mut segmenter,
        detected,
    } = text_file;
    let observer = SegmentObserver::new(&file.name, &detected, context, inference)?;
    let segment_bytes = choose_segment_bytes(detected.field_count());
    let mut remaining_bytes = match scope {
        InferenceScope::Sample if file.size_bytes().is_some() => SAMPLE_BYTES,
        // A stream cannot be inferred again, so all of its buffered prefix is used.
        InferenceScope::Sample | InferenceScope::WholeInput => usize::MAX,
    };
    loop {
        // Long records make larger segments, of which fewer are in memory at once.
        let max_batch_bytes = remaining_bytes.min(2 * cpu::get_thread_count() * segment_bytes);
        let mut batch_bytes = 0;
        let mut segments = Vec::new();
        while batch_bytes < max_batch_bytes
            && let Some(segment) =
                segmenter.read_segment(segment_bytes, &detected.syntax.dialect)?
        {
            batch_bytes += segment.text.len().max(segment_bytes);
            segments.push(segment);
        }
        if segments.is_empty() {
            return Ok(segmenter.has_read_whole_file() && segmenter.is_drained());
        }
        remaining_bytes = remaining_bytes.saturating_sub(batch_bytes);
        let observe_segment = |segment| observer.observe_segment(&segment, inference);
        let observations: Vec<_> = cpu::collect(segments.into_par_iter().map(observe_segment));
        for observation in observations {
            inference.merge(observation)?;
            inference.validate_field_count()?;
        }
    }
}

pub(super) struct SegmentObserver<'a> {
    pub(super) file_name: &'a str,
    pub(super) detected: &'a DetectedFormat,
    /// Empty for JSON, whose fields are discovered in each segment.
    pub(super) field_names: Vec<Option<FieldName>>,
    pub(super) strict_schema: bool,
}

impl<'a> SegmentObserver<'a> {
    /// Creates the observer of a file, and adds the columns of its header to `inference`.
    pub(super) fn new(
        file_name: &'a str,
        detected: &'a DetectedFormat,
        context: &ReadContext,
        inference: &mut SchemaInference,
    ) -> Result<Self> {
        let field_names = detected.derive_field_names();
        for field in field_names.iter().flatten() {
            inference.merge_column(
                &field.column_name,
                &field.original_name,
                Ok(ColumnInference::default()),
            )?;
        }
        Ok(Self {
            file_name,
            detected,
            field_names,
            strict_schema: context.strict_schema,
        })
    }

    /// Returns the evidence in `segment`, except for columns that are conclusively text in `earlier`.
    pub(super) fn observe_segment(
        &self,
        segment: &TextSegment,
        earlier: &SchemaInference,
    ) -> SchemaInference {
        let text = &segment.text;
        let syntax = &self.detected.syntax;
        let mut field_names = self.field_names.clone();
        let is_valid_utf8 = simdutf8::basic::from_utf8(text).is_ok();
        let index = if syntax.is_json {
            index_json(
                text,
                is_valid_utf8,
                &syntax.dialect,
                SpanLayout::Compact,
                |key| {
                    field_names.push(Some(FieldName {
                        column_name: convert_key_to_column_name(key),
                        original_name: key.to_owned(),
                    }));
                    Ok(Some(field_names.len() - 1))
                },
            )
        } else {
            let rules = RecordRules {
                strict_schema: self.strict_schema,
                skip_empty_rows: false,
                is_valid_utf8,
            };
            index_delimited(text, self.detected, rules)
        };
        let mut inference = SchemaInference::default();
        if syntax.is_json {
            let names = field_names
                .iter()
                .flatten()
                .map(|field| field.column_name.clone());
            inference.colliding_names = find_case_collisions(text, &index.rows, names);
        }
        let mut spans = Vec::new();
        let mut nested_field_count = 0;
        for (field_index, field) in field_names.iter().enumerate() {
            // The evidence so far already fails the inference.
            if inference.count_columns() > MAX_COLUMNS || nested_field_count > MAX_INFERRED_FIELDS {
                break;
            }
            let Some(field) = field else {
                continue;
            };
            if let Some(table_column) = earlier.find_table_column(&field.column_name) {
                index.collect_spans(field_index, &mut spans);
                let column =
                    inference.get_or_insert_column(&table_column.name, &field.original_name);
                observe_existing_column(column, &table_column.data_type, text, &spans, syntax);
                nested_field_count += column.count_nested_fields();
            } else if !earlier.is_conclusively_text(&field.column_name) {
                index.collect_spans(field_index, &mut spans);
                let column =
                    inference.get_or_insert_case_variant(&field.column_name, &field.original_name);
                observe_column(column, text, &spans, syntax);
                nested_field_count += column.count_nested_fields();
            }
        }
        inference.first_bad_record = index.rejected_records.first().map(|(record, rejection)| {
            let line =
                segment.first_line + syntax.dialect.count_lines(&text[..record.start as usize]);
            rejection.format_message(self.file_name, line)
        });
        inference
    }
}
