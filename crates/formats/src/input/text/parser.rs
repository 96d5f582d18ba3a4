//! Parses one segment into a batch of valid rows and a list of bad records.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, BooleanArray};
use encoding_rs::{Encoding, UTF_8};
use tunnel_codec::mapping::{MappedField, Mapping};
use tunnel_types::limits::{MAX_ROW_GROUP_BYTES, MIB};
use tunnel_types::{Column, Error, ErrorKind, Result, bail, quote_text};

use super::advice::{advise_on_annotation, advise_on_escapes};
use super::columns::{ColumnInput, ParsedColumn, parse_column, remove_invalid_utf8};
use super::delimited::{RecordRules, find_unnamed_values, index_delimited};
use super::detect::{DetectedFormat, ExpectedColumns};
use super::dialect::{JSON_ELEMENT_DELIMITER, ScanDialect};
use super::fast_parsers::WINDOW_BYTES;
use super::field_index::{FieldIndex, FieldPositions};
use super::foreign_syntax::SignFinder;
use super::json::{SpanLayout, convert_key_to_column_name, index_json, is_comment_line};
use super::rejection::{Rejection, RejectionKind};
use super::scanner::Record;
use super::segmenter::{TextSegment, build_undecodable_text_error};
use super::span::Span;
use crate::input::context::ReadContext;
use crate::input::task::{BadRecord, ParseOutput};

/// The state that the tasks of one text file share.
pub(super) struct SegmentParser {
    file_name: Arc<str>,
    encoding: &'static Encoding,
    /// The header of the bad-record file.
    bad_file_header: Arc<[u8]>,
    detected: DetectedFormat,
    mapping: Mapping,
    /// The index of each column that has a [`Column::json_key`], by that key.
    column_index_by_json_key: HashMap<String, usize>,
    context: Arc<ReadContext>,
}

impl SegmentParser {
    pub(super) fn new(
        file_name: Arc<str>,
        encoding: &'static Encoding,
        detected: DetectedFormat,
        mapping: Mapping,
        context: Arc<ReadContext>,
    ) -> Self {
        // There is no UTF-16 encoder, so such records stay UTF-8, which a byte-order mark declares.
        let byte_order_mark = if encoding.output_encoding() == encoding {
            ""
        } else {
            "\u{feff}"
        };
        let header = transcode_from_utf8(&detected.header, encoding);
        let columns = mapping.destination.schema.columns.iter().enumerate();
        let column_index_by_json_key = columns
            .filter_map(|(index, column)| Some((column.json_key.clone()?, index)))
            .collect();
        Self {
            file_name,
            encoding,
            bad_file_header: [byte_order_mark.as_bytes(), &header].concat().into(),
            detected,
            mapping,
            column_index_by_json_key,
            context,
        }
    }

    pub(super) fn dialect(&self) -> &ScanDialect {
        &self.detected.syntax.dialect
    }

    /// Returns whether the input's header assigns some field to another column than its index would.
    pub(super) fn has_reordering_header(&self, expected: &ExpectedColumns) -> bool {
        let positional_columns = expected.list_positional_columns(&self.detected.is_padding_field);
        let mut pairs = self.mapping.column_indexes.iter().zip(positional_columns);
        !self.detected.header.is_empty()
            && pairs.any(|(&named_index, positional_index)| named_index != Some(positional_index))
    }

    pub(super) fn parse_segment(&self, mut segment: TextSegment) -> Result<ParseOutput> {
        let text_length = segment.text.len();
        segment.text.resize(text_length + WINDOW_BYTES + 1, 0);
        let utf8_error = simdutf8::compat::from_utf8(&segment.text).err();
        let mut index = self.index_fields(&segment, text_length, utf8_error)?;
        self.reject_foreign_syntax(&segment, text_length, &index)?;
        let has_raw_bytes = utf8_error.is_some() && self.detected.syntax.has_raw_binary();

        let mut rejected_records = std::mem::take(&mut index.rejected_records);
        let mut is_row_valid = vec![true; index.rows.len()];
        let mut field_arrays = Vec::new();
        let mut spans = Vec::new();
        let mut nested_bytes = 0;
        for field in self.mapping.fields() {
            index.collect_spans(field.field_index, &mut spans);
            let mut rejected_rows = if has_raw_bytes {
                remove_invalid_utf8(&segment.text, &mut spans, field.column)
            } else {
                Vec::new()
            };
            let column = self.parse_field(&segment.text, &spans, field)?;
            if field.column.data_type.is_nested() {
                nested_bytes += column.array.to_data().get_slice_memory_size().unwrap_or(0);
                self.validate_nested_size(&segment, nested_bytes)?;
            }
            if column.truncated_count > 0 {
                self.context
                    .notices
                    .add_truncated_values(column.truncated_count);
            }
            rejected_rows.extend(column.rejected_rows);
            for (row, rejection) in rejected_rows {
                if std::mem::replace(&mut is_row_valid[row], false) {
                    rejected_records.push((index.rows[row], rejection));
                }
            }
            if self.mapping.get_constant(field.field_index).is_none() {
                field_arrays.push((field.field_index, column.array));
            }
        }
        self.reject_invalid_nulls(
            &index.rows,
            &field_arrays,
            &mut is_row_valid,
            &mut rejected_records,
        )?;
        rejected_records.sort_by_key(|(record, _)| record.start);

        if let Some(unclosed_record) = index.unclosed_record {
            self.reject_unclosed_quote(&segment, unclosed_record, &rejected_records)?;
        }
        let last_valid_row = is_row_valid.iter().rposition(|&is_valid| is_valid);
        let valid_rows_end = last_valid_row.map_or(0, |row| index.rows[row].next_start);
        let rejected_records = rejected_records.into_iter().map(|(record, rejection)| {
            let is_trailing = segment.ends_file && record.start >= valid_rows_end;
            match self.advise_on_record(&segment.text[..text_length], &record, is_trailing) {
                Some(advice) => (record, rejection.with_advice(&advice)),
                None => (record, rejection),
            }
        });
        let bad_records = self.build_bad_records(&segment, rejected_records)?;
        if bad_records.len() > self.context.max_bad_records {
            // The upload is going to fail, and `is_row_valid` may be incomplete.
            return Ok(ParseOutput {
                bad_records,
                ..ParseOutput::default()
            });
        }
        let row_count = remove_rejected_rows(&mut field_arrays, is_row_valid)?;
        Ok(ParseOutput {
            batches: vec![self.mapping.assemble_batch(field_arrays, row_count)?],
            row_group: None,
            bad_records,
            empty_row_count: index.empty_row_count,
            next_step: None,
        })
    }

    /// Rejects the valid rows that lack a value which their role in an upsert requires.
    fn reject_invalid_nulls(
        &self,
        rows: &[Record],
        field_arrays: &[(usize, ArrayRef)],
        is_row_valid: &mut [bool],
        rejected_records: &mut Vec<(Record, Rejection)>,
    ) -> Result<()> {
        let Some(marker) = self.mapping.destination.delete_marker() else {
            return Ok(());
        };
        let max_count = self.context.max_bad_records + 1;
        let mut rejections = rejected_records.iter().map(|(_, rejection)| rejection);
        // If the task is going to fail, `is_row_valid` may be incomplete.
        if rejections.len() >= max_count || rejections.any(Rejection::fails_task) {
            return Ok(());
        }
        let mut valid_arrays = field_arrays.to_vec();
        let row_count = remove_rejected_rows(&mut valid_arrays, is_row_valid.to_vec())?;
        let batch = self.mapping.assemble_batch(valid_arrays, row_count)?;
        let invalid_nulls = marker.find_invalid_nulls(&batch, max_count)?;
        if invalid_nulls.is_empty() {
            return Ok(());
        }
        let valid_rows = Vec::from_iter((0..rows.len()).filter(|&row| is_row_valid[row]));
        for null in invalid_nulls {
            let row = valid_rows[null.row_index];
            is_row_valid[row] = false;
            let rejection = Rejection::from(null.reason.to_owned()).with_column(null.column);
            rejected_records.push((rows[row], rejection));
        }
        Ok(())
    }

    /// Each nested value has a limit, but one record may have thousands of them. A segment of
    /// several records is too short to reach this size.
    fn validate_nested_size(&self, segment: &TextSegment, size_bytes: usize) -> Result<()> {
        if size_bytes > MAX_ROW_GROUP_BYTES {
            bail!(
                Limit,
                "{}, line {}: the record's nested values expand past the limit of {} MiB; split it \
                 over several rows",
                self.file_name,
                segment.first_line,
                MAX_ROW_GROUP_BYTES / MIB
            );
        }
        Ok(())
    }

    /// `text_length` is the length of the segment without its padding.
    fn index_fields(
        &self,
        segment: &TextSegment,
        text_length: usize,
        utf8_error: Option<simdutf8::compat::Utf8Error>,
    ) -> Result<FieldIndex> {
        // Transcoding stops at the first error, so the rest of the file cannot be loaded.
        if let Some(utf8_error) = utf8_error
            && self.encoding != UTF_8
        {
            let line = self.get_line_number(segment, utf8_error.valid_up_to());
            return Err(build_undecodable_text_error(
                &self.file_name,
                line,
                self.encoding,
            ));
        }
        let text = &segment.text[..text_length];
        if self.detected.syntax.is_json {
            return Ok(self.index_json_fields(text, utf8_error.is_none()));
        }
        let rules = RecordRules {
            strict_schema: self.context.strict_schema,
            skip_empty_rows: self.context.text_options.skip_empty_rows,
            is_valid_utf8: utf8_error.is_none(),
        };
        let index = index_delimited(text, &self.detected, rules);
        if !rules.strict_schema {
            for field_index in find_unnamed_values(text, &index, &self.detected) {
                self.context.notices.record_dropped_field(field_index, "");
            }
        }
        Ok(index)
    }

    fn index_json_fields(&self, text: &[u8], is_valid_utf8: bool) -> FieldIndex {
        let resolve_key = |key: &str| self.resolve_json_key(key);
        let mut index = index_json(
            text,
            is_valid_utf8,
            self.dialect(),
            SpanLayout::ByRow,
            resolve_key,
        );
        if !index.rows.is_empty() {
            let fields = self.mapping.fields();
            for field in
                fields.filter(|field| self.mapping.get_constant(field.field_index).is_some())
            {
                self.context.notices.record_json_column(&field.column.name);
            }
        }
        if let Some(prefix) = &self.context.text_options.comment {
            index.rejected_records.retain(|(record, _)| {
                let end = text.len().min(record.next_start as usize);
                !is_comment_line(&text[record.start as usize..end], prefix)
            });
        }
        index
    }

    /// Fails if the rows show that the file needs another option. That is not the fault of one
    /// record, so it cannot be discarded.
    fn reject_foreign_syntax(
        &self,
        segment: &TextSegment,
        text_length: usize,
        index: &FieldIndex,
    ) -> Result<()> {
        let FieldPositions::Delimited { delimiters, .. } = &index.positions else {
            return Ok(());
        };
        let finder = SignFinder {
            text: &segment.text[..text_length],
            delimiters,
            rows: &index.rows,
            syntax: &self.detected.syntax,
        };
        let sign = finder.find_dialect_sign().or_else(|| {
            let is_new_table = self.context.inference.is_some();
            is_new_table.then(|| finder.find_annotation(segment.ends_file))?
        });
        if let Some(sign) = sign {
            let line = self.get_line_number(segment, sign.offset);
            bail!(BadData, "{}, line {line}: {}", self.file_name, sign.message);
        }
        Ok(())
    }

    /// Returns advice if a rejected record of `text` is probably a comment or, if `is_trailing` says
    /// that no valid row follows it in the file, a footer.
    fn advise_on_record(&self, text: &[u8], record: &Record, is_trailing: bool) -> Option<String> {
        let syntax = &self.detected.syntax;
        if syntax.is_json {
            return None;
        }
        let start = record.start as usize;
        let is_short = (record.field_count as usize) < self.detected.field_count();
        let tail = is_trailing.then(|| &text[start..]);
        advise_on_annotation(
            &text[start..record.next_start as usize],
            is_short,
            tail,
            syntax,
        )
    }

    /// Returns the index of the column for `key`, `None` to ignore it, or the reason to reject it.
    fn resolve_json_key(&self, key: &str) -> Result<Option<usize>, Rejection> {
        let destination = &self.mapping.destination;
        let name = convert_key_to_column_name(key);
        let exact_match = self.column_index_by_json_key.get(&name).copied();
        match exact_match.or_else(|| destination.find_column(&name)) {
            None if destination.ignores_field(&name) => Ok(None),
            None if self.context.inference.is_some() => {
                self.context.request_wider_type();
                Err(Rejection::from_narrow_schema(&format!(
                    "it has the key {}, which is not in the table",
                    quote_text(key)
                )))
            }
            None if self.context.strict_schema => Err(format!(
                "it has the key {}, which {} lacks; set `evolve_schema` to add the column, or `strict_schema=false`",
                quote_text(key),
                destination.target.table
            )
            .into()),
            None => {
                self.context.notices.record_dropped_column(key);
                Ok(None)
            }
            Some(column_index) => {
                let column = &destination.schema.columns[column_index];
                self.context.notices.record_json_column(&column.name);
                Ok(Some(column_index))
            }
        }
    }

    /// Parses one field of every row, and rejects the values that differ from the field's constant.
    fn parse_field(&self, text: &[u8], spans: &[Span], field: MappedField) -> Result<ParsedColumn> {
        let MappedField {
            field_index,
            column,
            is_partition,
        } = field;
        let syntax = &self.detected.syntax;
        // A JSON object may omit a column that has a constant, even if the column is NOT NULL.
        let is_optional = syntax.is_json && self.mapping.get_constant(field_index).is_some();
        let nullable_column = is_optional.then(|| Column {
            nullable: true,
            ..column.clone()
        });
        let mut parsed = parse_column(ColumnInput {
            text,
            spans,
            syntax,
            context: &self.context,
            column: nullable_column.as_ref().unwrap_or(column),
            is_partition,
        })?;
        let is_present = |(start, end): Span| start <= end;
        let mismatches = self
            .mapping
            .find_constant_mismatches(field_index, column, &parsed.array)
            .filter(|&(row, _)| is_present(spans[row]))
            .take(self.context.max_bad_records + 1)
            .map(|(row, reason)| (row, Rejection::from(reason).with_column(column)));
        parsed.rejected_rows.extend(mismatches);
        Ok(parsed)
    }

    /// An unclosed quote absorbs all later records, so it cannot be discarded as one bad record.
    /// Returns `Ok` only if an earlier bad record is going to fail the upload instead.
    fn reject_unclosed_quote(
        &self,
        segment: &TextSegment,
        unclosed_record: Record,
        rejected_records: &[(Record, Rejection)],
    ) -> Result<()> {
        let has_earlier_rejection = rejected_records
            .first()
            .is_some_and(|(record, _)| record.start != unclosed_record.start);
        if has_earlier_rejection && self.context.max_bad_records == 0 {
            return Ok(());
        }
        let record = &segment.text[unclosed_record.start as usize..];
        let first_line = record.split(|&byte| byte == b'\n').next().unwrap_or(record);
        let advice = advise_on_escapes(first_line, &self.detected.syntax)
            .unwrap_or("close it, or set `quote=none`");
        bail!(
            BadData,
            "{}, line {}: a quote is opened and never closed; {advice}",
            self.file_name,
            self.get_line_number(segment, unclosed_record.start as usize)
        )
    }

    fn get_line_number(&self, segment: &TextSegment, offset: usize) -> u64 {
        segment.first_line + self.dialect().count_lines(&segment.text[..offset])
    }

    /// `rejected_records` must be in input order. Fails if one does not fit the inferred schema.
    fn build_bad_records(
        &self,
        segment: &TextSegment,
        rejected_records: impl Iterator<Item = (Record, Rejection)>,
    ) -> Result<Vec<BadRecord>> {
        let mut line = segment.first_line;
        let mut counted_bytes = 0;
        let mut bad_records = Vec::new();
        for (record, rejection) in rejected_records.take(self.context.max_bad_records + 1) {
            let start = record.start as usize;
            line += self
                .dialect()
                .count_lines(&segment.text[counted_bytes..start]);
            counted_bytes = start;
            let reason = rejection.format_message(&self.file_name, line);
            if rejection.kind == RejectionKind::KeyCollision && self.context.inference.is_some() {
                self.context.request_wider_type();
                bail!(BadData, "{reason}");
            }
            if rejection.fails_task() {
                bail!(BadData, "{reason}");
            }
            bad_records.push(BadRecord {
                reason,
                bytes: self.format_bad_record(&segment.text[start..record.next_start as usize]),
                header: self.bad_file_header.clone(),
            });
        }
        Ok(bad_records)
    }

    /// Returns a record in the file's encoding, with a delimiter at its end. An element of a JSON
    /// array becomes one line.
    fn format_bad_record(&self, record_bytes: &[u8]) -> Vec<u8> {
        let record_delimiter = &self.dialect().record_delimiter;
        let mut bytes = record_bytes.to_vec();
        if *record_delimiter == [JSON_ELEMENT_DELIMITER] {
            bytes.retain(|byte| !matches!(*byte, JSON_ELEMENT_DELIMITER | b'\r' | b'\n'));
            bytes.push(b'\n');
        } else if !bytes.ends_with(record_delimiter) {
            bytes.extend(record_delimiter);
        }
        transcode_from_utf8(&bytes, self.encoding)
    }
}

/// Transcodes UTF-8 back to the input's encoding. Invalid UTF-8 is returned unchanged.
fn transcode_from_utf8(text: &[u8], encoding: &'static Encoding) -> Vec<u8> {
    match str::from_utf8(text) {
        Ok(text) => encoding.encode(text).0.into_owned(),
        Err(_) => text.to_vec(),
    }
}

/// Filters each array by `is_row_valid`, and returns the number of remaining rows.
fn remove_rejected_rows(
    field_arrays: &mut [(usize, ArrayRef)],
    is_row_valid: Vec<bool>,
) -> Result<usize> {
    let valid_row_count = is_row_valid.iter().filter(|&&is_valid| is_valid).count();
    if valid_row_count < is_row_valid.len() {
        let predicate = BooleanArray::from(is_row_valid);
        for (_, array) in field_arrays {
            *array = arrow_select::filter::filter(array, &predicate).map_err(|cause| {
                Error::from_source(
                    ErrorKind::Internal,
                    "cannot remove the rejected rows",
                    cause,
                )
            })?;
        }
    }
    Ok(valid_row_count)
}
