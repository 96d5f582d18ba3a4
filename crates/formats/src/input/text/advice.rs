//! Chooses the advice for a rejected record of delimited text, from what the record looks like.
//!
//! Following advice must give the right rows, so a line that is not a row is never answered with an
//! option that would load it.

use super::syntax::{BACKSLASH_QUOTE_ADVICE, FieldSyntax};
use crate::input::inference::is_typed_value;

/// The prefixes with which comments commonly start.
const COMMENT_PREFIXES: [&str; 4] = ["#", "//", "--", "%"];
/// Rejected lines that are longer than this in all are not taken for a footer.
const MAX_FOOTER_BYTES: usize = 4096;
/// The words that identify a line of totals, a row count or an end marker.
const SUMMARY_WORDS: [&str; 7] = ["total", "totals", "sum", "row", "rows", "records", "end"];

/// Returns whether `record` starts with `#`, and is not a spreadsheet's error such as `#N/A`.
pub(super) fn is_comment_like(record: &[u8]) -> bool {
    let errors = [
        "#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#####",
    ];
    record.starts_with(b"#")
        && !errors
            .iter()
            .any(|error| record.starts_with(error.as_bytes()))
}

/// Returns whether `text` has a word such as those of `Total` and `(3 rows)`.
pub(super) fn is_summary_line(text: &[u8]) -> bool {
    text.split(|byte| !byte.is_ascii_alphabetic()).any(|word| {
        SUMMARY_WORDS
            .iter()
            .any(|summary_word| word.eq_ignore_ascii_case(summary_word.as_bytes()))
    })
}

/// Returns advice if the escapes of another system explain why `record` is malformed.
pub(super) fn advise_on_escapes(record: &[u8], syntax: &FieldSyntax) -> Option<&'static str> {
    let dialect = &syntax.dialect;
    let contains = |needle: &[u8]| memchr::memmem::find(record, needle).is_some();
    if dialect.escape.is_some() {
        None
    } else if dialect.quote == Some(b'"') && contains(br#"\""#) {
        Some(BACKSLASH_QUOTE_ADVICE)
    } else if dialect.field_delimiter == b"\t"
        && (contains(b"\\\t") || record.trim_ascii_end().ends_with(b"\\"))
    {
        Some("a backslash precedes a delimiter, so set `dialect=mysql` if MySQL wrote the file")
    } else {
        None
    }
}

/// Returns advice if `record` is probably a comment or a footer.
///
/// If no valid row follows the record, `tail` is the text from its start to the end of the file.
pub(super) fn advise_on_annotation(
    record: &[u8],
    is_short: bool,
    tail: Option<&[u8]>,
    syntax: &FieldSyntax,
) -> Option<String> {
    let comment_prefix = COMMENT_PREFIXES.into_iter().find(|&prefix| match prefix {
        "#" => is_comment_like(record),
        _ => record.starts_with(prefix.as_bytes()),
    });
    if let Some(prefix) = comment_prefix {
        return Some(format!("if the line is a comment, set `comment={prefix}`"));
    }
    let tail = tail.filter(|tail| tail.len() <= MAX_FOOTER_BYTES)?;
    let line_count = syntax.dialect.count_footer_lines(tail);
    let line = String::from_utf8_lossy(record);
    let delimiter = String::from_utf8_lossy(&syntax.dialect.field_delimiter);
    let (first_field, other_fields) = line
        .split_once(&*delimiter)
        .filter(|_| !delimiter.is_empty())
        .unwrap_or((&line, ""));
    let is_padded =
        !other_fields.trim().is_empty() && other_fields.replace(&*delimiter, "").trim().is_empty();
    let is_footer = (is_short || is_padded || is_summary_line(first_field.as_bytes()))
        && !is_typed_value(first_field.trim_matches('"'), &syntax.value_format);
    is_footer.then(|| format!("if the line is a footer, set `skip_footer={line_count}`"))
}
