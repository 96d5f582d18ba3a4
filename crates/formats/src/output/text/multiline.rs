//! Keeps a multi-line field of tab-separated output from looking like a stray quote.

use super::quoting::QuotingRules;
use crate::dialect::stray_quotes::find_unquoted_witness;

/// Reports whether an upload of this output would check it for stray quotes.
pub(super) fn may_resemble_stray_quotes(rules: &QuotingRules) -> bool {
    !rules.is_json
        && rules.field_delimiter == b"\t"
        && rules.record_delimiter.ends_with(b"\n")
        && rules.quote == Some(b'"')
        && rules.escape.is_none()
}

/// Quotes one more field in each row of `text` that could be read as several rows. `row_ends` has
/// the end offset of each row.
pub(super) fn mark_multiline_rows(
    rules: &QuotingRules,
    text: Vec<u8>,
    row_ends: &[usize],
) -> Vec<u8> {
    if memchr::memchr_iter(b'\n', &text).count() == row_ends.len() {
        return text;
    }
    let mut marked_text = Vec::with_capacity(text.len());
    let mut row_start = 0;
    for &row_end in row_ends {
        let row = &text[row_start..row_end];
        let record = &row[..row.len() - rules.record_delimiter.len()];
        match find_unquoted_witness(record, |field| field == rules.null_text) {
            Some(field) => {
                for part in [
                    &row[..field.start],
                    b"\"",
                    &row[field.clone()],
                    b"\"",
                    &row[field.end..],
                ] {
                    marked_text.extend_from_slice(part);
                }
            }
            None => marked_text.extend_from_slice(row),
        }
        row_start = row_end;
    }
    marked_text
}
