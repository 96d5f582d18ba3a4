//! The rows of a segment, and the position of each of their fields.

use super::rejection::Rejection;
use super::scanner::{DelimiterIndex, Record};
use super::span::{ABSENT_SPAN, Span};

/// The reason for rejecting a record that is not valid UTF-8.
pub(super) const INVALID_UTF8_REASON: &str =
    "its bytes are not UTF-8; set `charset` to the file's encoding, such as windows-1252 or gbk";

/// Where the spans of a segment's fields are stored.
pub(super) enum FieldPositions {
    Delimited {
        delimiters: DelimiterIndex,
        /// The number of fields, if every record is a row and has exactly that many.
        uniform_field_count: Option<usize>,
    },
    /// For each field, its span in each row. A field that no row has may have no spans.
    Json(Vec<Vec<Span>>),
    /// For each field, the spans of its non-null values, whose rows are not recorded.
    CompactJson(Vec<Vec<Span>>),
}

pub(super) struct FieldIndex {
    pub(super) positions: FieldPositions,
    /// The records that are structurally valid rows.
    pub(super) rows: Vec<Record>,
    /// The records that are not, each with the reason.
    pub(super) rejected_records: Vec<(Record, Rejection)>,
    /// The number of rows whose fields are all empty.
    pub(super) empty_row_count: u64,
    /// A record with a quote that is never closed, which therefore extends to the end of the file.
    pub(super) unclosed_record: Option<Record>,
}

impl FieldIndex {
    /// Replaces the content of `spans` with the span of one field in each row or, for
    /// [`FieldPositions::CompactJson`], in each row that has it.
    pub(super) fn collect_spans(&self, field_index: usize, spans: &mut Vec<Span>) {
        spans.clear();
        match &self.positions {
            FieldPositions::Delimited {
                delimiters,
                uniform_field_count,
            } => match *uniform_field_count {
                Some(field_count) if (1..field_count).contains(&field_index) => {
                    spans.extend(delimiters.iter_column_spans(field_index, field_count));
                }
                _ => spans.extend(
                    self.rows
                        .iter()
                        .map(|row| delimiters.get_span(row, field_index as u32)),
                ),
            },
            FieldPositions::Json(spans_by_field) => {
                spans.extend_from_slice(spans_by_field.get(field_index).map_or(&[], Vec::as_slice));
                spans.resize(self.rows.len(), ABSENT_SPAN);
            }
            FieldPositions::CompactJson(spans_by_field) => {
                spans.extend_from_slice(spans_by_field.get(field_index).map_or(&[], Vec::as_slice));
            }
        }
    }
}
