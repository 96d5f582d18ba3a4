//! Tells a multi-line field of tab-separated text from several records that a stray quote merged.
//!
//! Much TSV has no quoting, so a quote at the start of a field may be data. It then seems to open a
//! field that runs to the next quote, and each line of that record has all the fields of a row. The
//! reader rejects such a record, unless its first plain field is quoted too, which shows that the
//! writer uses quotes. The formatter quotes that field.

use std::ops::Range;

const QUOTE: u8 = b'"';
const TAB: u8 = b'\t';

/// If `record` may be several records, returns the range of the field whose quotes would show that
/// it is one: the first that has one line and is not NULL.
///
/// `record` has no final line end, and doubles its inner quotes.
pub(crate) fn find_unquoted_witness(
    record: &[u8],
    is_null: impl Fn(&[u8]) -> bool,
) -> Option<Range<usize>> {
    memchr::memchr(b'\n', record)?;
    let field_count = split_fields(record).count();
    let has_all_fields = |line| memchr::memchr_iter(TAB, line).count() + 1 == field_count;
    if !record.split(|&byte| byte == b'\n').all(has_all_fields) {
        return None;
    }
    split_fields(record)
        .find(|range| {
            let field = &record[range.clone()];
            !field.is_empty() && !field.contains(&b'\n') && !is_null(field)
        })
        .filter(|range| record[range.start] != QUOTE)
}

fn split_fields(record: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut next_start = 0;
    std::iter::from_fn(move || {
        let start = next_start;
        let rest = record.get(start..)?;
        let is_quoted = rest.first() == Some(&QUOTE);
        let mut in_quotes = false;
        let length = rest.iter().position(|&byte| {
            in_quotes ^= is_quoted && byte == QUOTE;
            byte == TAB && !in_quotes
        });
        let end = start + length.unwrap_or(rest.len());
        next_start = end + 1;
        Some(start..end)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn record_is_ambiguous_only_if_each_line_is_a_full_row() {
        for (record, expected) in [
            ("1\t\"open\n2\tplain\n3\t12\"", Some(0..1)),
            ("\"open\t1\n12\"\t2", Some(12..13)),
            ("\"1\"\t\"open\n2\tplain\n3\t12\"", None),
            ("NULL\t\"open\n2\t12\"", None),
            ("1\t\"two\nlines\"", None),
            ("1\t\"a\tb\"", None),
        ] {
            let witness = find_unquoted_witness(record.as_bytes(), |field| field == b"NULL");
            assert_eq!(witness, expected, "{record:?}");
        }
    }
}
