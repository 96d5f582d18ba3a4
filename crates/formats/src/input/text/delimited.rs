//! Indexes a segment of delimited text, and classifies each record as a row, skipped or rejected.

use std::collections::BTreeSet;

use tunnel_types::limits::MAX_RECORD_FIELDS;

use super::advice::advise_on_escapes;
use super::detect::DetectedFormat;
use super::field_index::{FieldIndex, FieldPositions, INVALID_UTF8_REASON};
use super::scanner::{DelimiterIndex, Record};
use super::span::Span;
use super::syntax::FieldSyntax;

/// Ctrl-Z, with which DOS programs end a file.
const DOS_END_OF_FILE: &[u8] = b"\x1a";

/// The conditions under which [`index_delimited`] skips and rejects records.
#[derive(Clone, Copy)]
pub(super) struct RecordRules {
    pub(super) strict_schema: bool,
    pub(super) skip_empty_rows: bool,
    /// Whether the whole segment is valid UTF-8. If not, each record is validated separately.
    pub(super) is_valid_utf8: bool,
}

pub(super) fn index_delimited(
    text: &[u8],
    detected: &DetectedFormat,
    rules: RecordRules,
) -> FieldIndex {
    let syntax = &detected.syntax;
    // Raw bytes need not be UTF-8, so the parser validates the fields of the other columns instead.
    let rules = RecordRules {
        is_valid_utf8: rules.is_valid_utf8 || syntax.has_raw_binary(),
        ..rules
    };
    let quote = syntax.dialect.quote;
    let mut delimiters = DelimiterIndex::new(text, &syntax.dialect);
    let records = std::mem::take(&mut delimiters.records);
    let field_count = detected.field_count() as u32;
    let validator = RecordValidator {
        text,
        syntax,
        delimiters: &delimiters,
        rules,
        field_count,
        header: detected.header.trim_ascii_end(),
        quote,
        required_empty_fields: (0..field_count)
            .filter(|&field_index| {
                rules.strict_schema && detected.is_padding_field[field_index as usize]
            })
            .collect(),
    };
    // In plain text of one column, an empty line is an empty string and not an empty row.
    let counts_empty_rows = field_count > 1 || syntax.null_indicators.iter().any(String::is_empty);
    let is_uniform = records
        .iter()
        .all(|record| record.field_count == field_count);
    // A repeated header starts with the header's first byte, a quote or a byte-order mark.
    let header_start = validator
        .header
        .iter()
        .copied()
        .find(|&byte| Some(byte) != quote)
        .unwrap_or(0);
    let may_start_header =
        |byte: u8| byte | 0x20 == header_start | 0x20 || !byte.is_ascii() || Some(byte) == quote;
    let may_have_end_marker = syntax.settings.end_marker.is_some_and(|marker| {
        field_count == 1 && syntax.dialect.has_line_with_prefix(text, marker.as_bytes())
    });
    let can_use_fast_path = is_uniform
        && !may_have_end_marker
        && !syntax.dialect.may_have_comment(text)
        && rules.is_valid_utf8
        && validator.required_empty_fields.is_empty()
        && header_start.is_ascii();

    let mut rows = Vec::with_capacity(records.len());
    let mut rejected_records = Vec::new();
    let mut empty_row_count = 0;
    for &record in &records {
        if can_use_fast_path
            && !delimiters.is_record_empty(&record)
            && !may_start_header(text[record.start as usize])
        {
            rows.push(record);
            continue;
        }
        if validator.is_skipped(&record) {
            continue;
        }
        match validator.find_rejection_reason(&record) {
            Some(reason) => rejected_records.push((record, reason.into())),
            None => {
                empty_row_count +=
                    u64::from(counts_empty_rows && delimiters.is_record_empty(&record));
                rows.push(record);
            }
        }
    }
    FieldIndex {
        unclosed_record: records
            .last()
            .copied()
            .filter(|_| delimiters.has_unclosed_quote),
        positions: FieldPositions::Delimited {
            delimiters,
            uniform_field_count: (is_uniform && rows.len() == records.len())
                .then_some(field_count as usize),
        },
        rows,
        rejected_records,
        empty_row_count,
    }
}

/// Returns the indexes of the fields that have a value in some row, although they are padding or
/// beyond the file's field count.
pub(super) fn find_unnamed_values(
    text: &[u8],
    index: &FieldIndex,
    detected: &DetectedFormat,
) -> BTreeSet<usize> {
    let mut field_indexes = BTreeSet::new();
    let FieldPositions::Delimited {
        delimiters,
        uniform_field_count,
    } = &index.positions
    else {
        return field_indexes;
    };
    let field_count = detected.field_count();
    let padding_fields: Vec<_> = (0..field_count)
        .filter(|&field_index| detected.is_padding_field[field_index])
        .collect();
    if uniform_field_count.is_some() && padding_fields.is_empty() {
        return field_indexes;
    }
    for row in &index.rows {
        let extra_fields = field_count..row.field_count as usize;
        let unnamed_fields = padding_fields.iter().copied().chain(extra_fields);
        field_indexes.extend(
            unnamed_fields.filter(|&field_index| {
                has_value(text, delimiters.get_span(row, field_index as u32))
            }),
        );
    }
    field_indexes
}

/// Returns whether a field is present, and neither empty nor `""`.
fn has_value(text: &[u8], (start, end): Span) -> bool {
    start < end && !(end - start == 2 && text[start as usize] == b'"')
}

struct RecordValidator<'a> {
    text: &'a [u8],
    syntax: &'a FieldSyntax,
    delimiters: &'a DelimiterIndex,
    rules: RecordRules,
    /// The expected number of fields.
    field_count: u32,
    /// The header without its line end. It is empty if the file has none.
    header: &'a [u8],
    quote: Option<u8>,
    /// The indexes of the fields that have no name, and so may not have a value.
    required_empty_fields: Vec<u32>,
}

impl RecordValidator<'_> {
    #[inline(always)]
    fn is_skipped(&self, record: &Record) -> bool {
        let bytes = self.delimiters.get_record_bytes(record, self.text);
        let is_blank_line = record.field_count == 1
            && self.field_count > 1
            && (bytes.trim_ascii().is_empty() || bytes == DOS_END_OF_FILE);
        let is_skipped_if_empty = self.rules.skip_empty_rows
            || record.field_count != self.field_count && record.field_count > 1;
        is_blank_line
            || self.syntax.dialect.is_comment(bytes)
            || self.syntax.settings.end_marker.map(str::as_bytes) == Some(bytes)
            || is_skipped_if_empty && self.delimiters.is_record_empty(record)
    }

    #[inline(always)]
    fn find_rejection_reason(&self, record: &Record) -> Option<String> {
        let bytes = self.delimiters.get_record_bytes(record, self.text);
        if !self.rules.is_valid_utf8 && str::from_utf8(bytes).is_err() {
            return Some(INVALID_UTF8_REASON.into());
        }
        if record.field_count as usize > MAX_RECORD_FIELDS {
            return Some(format!(
                "it has more than the limit of {MAX_RECORD_FIELDS} fields; check `field_delimiter` and `record_delimiter`"
            ));
        }
        if record.field_count != self.field_count && self.rules.strict_schema {
            return Some(describe_field_count_mismatch(
                record.field_count,
                self.field_count,
                advise_on_escapes(bytes, self.syntax),
            ));
        }
        if self.field_count > 1 && is_repeated_header(bytes, self.header, self.quote) {
            return Some(
                "it repeats the header, as in a file that holds several tables; split the file, or \
                 remove the line"
                    .into(),
            );
        }
        let mut required_empty_fields = self.required_empty_fields.iter();
        let field_index = required_empty_fields.find(|&&field_index| {
            has_value(self.text, self.delimiters.get_span(record, field_index))
        })?;
        Some(format!(
            "field {} has a value, but no name in the header; name it, or set `strict_schema=false`",
            field_index + 1
        ))
    }
}

fn describe_field_count_mismatch(
    actual_count: u32,
    expected_count: u32,
    advice: Option<&str>,
) -> String {
    let plural = if actual_count == 1 { "" } else { "s" };
    let mismatch = format!("it has {actual_count} field{plural}, not {expected_count}");
    if let Some(advice) = advice {
        return format!("{mismatch}; {advice}");
    }
    let hint = if actual_count > expected_count {
        "quote each value that contains the delimiter"
    } else {
        "fix the record"
    };
    format!(
        "{mismatch}; {hint}, or check `field_delimiter`, `quote`, `skip_lines` and `strict_schema`"
    )
}

/// Returns whether `record` equals `header`, ignoring case, quotes and a byte-order mark.
///
/// The exception is a record in which only the first field has additional quotes, because that is
/// how a download writes a data row that equals its header.
fn is_repeated_header(record: &[u8], header: &[u8], quote: Option<u8>) -> bool {
    let record = record.strip_prefix("\u{feff}".as_bytes()).unwrap_or(record);
    let normalize_byte = |byte: &u8| (Some(*byte) != quote).then(|| byte.to_ascii_lowercase());
    let to_lowercase = |text| String::from_utf8_lossy(text).to_lowercase();
    let matches_as_ascii = || {
        record
            .iter()
            .filter_map(normalize_byte)
            .eq(header.iter().filter_map(normalize_byte))
    };
    let matches_as_unicode = || {
        record.len() == header.len()
            && !header.is_ascii()
            && to_lowercase(record) == to_lowercase(header)
    };
    let is_marked_as_data = || {
        record.len() == header.len() + 2
            && record.first() == quote.as_ref()
            && header.first() != quote.as_ref()
    };
    !header.is_empty() && (matches_as_ascii() || matches_as_unicode()) && !is_marked_as_data()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_header_ignores_case_and_quotes_unless_marked_as_data() {
        for (record, expected) in [
            ("ID,Name", true),
            ("\u{feff}id,name", true),
            (r#""id","name""#, true),
            (r#""id",name"#, false),
            ("id,other", false),
        ] {
            assert_eq!(
                is_repeated_header(record.as_bytes(), b"id,name", Some(b'"')),
                expected,
                "{record}"
            );
        }
    }
}
