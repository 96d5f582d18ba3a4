//! Rejects a file that has clear signs of another system's conventions, when no dialect is set.
//!
//! Such a file parses as CSV without an error, but into wrong values. Each check starts with a
//! vectorized search of the segment, and visits only the rows in which that finds something.

use memchr::memmem;
use serde::de::IgnoredAny;
use tunnel_types::quote_text;

use super::advice::{is_comment_like, is_summary_line};
use super::scanner::{DelimiterIndex, Record};
use super::syntax::FieldSyntax;
use crate::dialect::{EscapeStyle, append_unescaped, excel, stray_quotes};
use crate::input::inference::is_typed_value;

/// The number of rows that are inspected to conclude that a column is not text.
const MAX_TYPED_ROWS: usize = 100;

/// Evidence that the file needs another option.
pub(super) struct Sign {
    /// The offset of the record that shows it.
    pub(super) offset: usize,
    pub(super) message: String,
}

/// The rows of a segment or of a sample.
pub(super) struct SignFinder<'a> {
    pub(super) text: &'a [u8],
    pub(super) delimiters: &'a DelimiterIndex,
    pub(super) rows: &'a [Record],
    pub(super) syntax: &'a FieldSyntax,
}

impl<'a> SignFinder<'a> {
    /// Returns a sign of another system's NULL marker, escapes or quoting.
    pub(super) fn find_dialect_sign(&self) -> Option<Sign> {
        if !self.syntax.rejects_foreign_syntax {
            return None;
        }
        let is_tab_separated = self.syntax.dialect.field_delimiter == b"\t";
        if memchr::memchr2(b'\\', b'=', self.text).is_some() {
            let sign = self
                .find_null_marker()
                .or_else(|| is_tab_separated.then(|| self.find_escape_sequence())?)
                .or_else(|| is_tab_separated.then(|| self.find_escaped_line_end())?)
                .or_else(|| self.find_literal_formula());
            if sign.is_some() {
                return sign;
            }
        }
        is_tab_separated.then(|| self.find_stray_quote())?
    }

    /// For a new table, returns a comment or a footer that has the fields of a row, and so would
    /// turn a typed first column into text.
    ///
    /// `ends_file` is whether the file ends with these rows.
    pub(super) fn find_annotation(&self, ends_file: bool) -> Option<Sign> {
        if !self.syntax.rejects_foreign_syntax {
            return None;
        }
        let is_comment =
            |row: &&Record| is_comment_like(self.get_record(row)) && !self.is_hashtag_row(row);
        let is_footer = |row: &&Record| {
            let mut fields = self.iter_fields(row);
            let first_field = fields.next().unwrap_or_default();
            let is_alone = row.field_count > 2
                && fields.all(<[u8]>::is_empty)
                && !is_alphanumeric_code(first_field);
            !first_field.is_empty()
                && !self.is_typed_or_null(first_field)
                && (is_alone || is_summary_line(first_field))
        };
        let footer_length = self.rows.iter().rev().take_while(is_footer).count();
        let (rows, footer) = self.rows.split_at(self.rows.len() - footer_length);
        let (row, advice) = if let Some(comment) = self.iter_rows_with(b"#").find(is_comment) {
            (comment, "a comment; set `comment=#`".to_owned())
        } else {
            let row = footer.first().filter(|_| ends_file)?;
            let tail = &self.text[row.start as usize..];
            let line_count = self.syntax.dialect.count_footer_lines(tail);
            (row, format!("a footer; set `skip_footer={line_count}`"))
        };
        let first_fields: Vec<_> = rows
            .iter()
            .filter(|row| !is_comment(row))
            .filter_map(|row| {
                self.iter_fields(row)
                    .next()
                    .filter(|field| !field.is_empty())
            })
            .take(MAX_TYPED_ROWS)
            .collect();
        let is_typed_column = !first_fields.is_empty()
            && first_fields
                .iter()
                .all(|field| self.is_typed_or_null(field));
        is_typed_column.then(|| {
            let line = quote_bytes(self.get_record(row));
            build_sign(
                row,
                format!(
                    "{line} is among numbers or dates, and looks like {advice} to skip it, or \
                     `dialect=csv` to load it as a row"
                ),
            )
        })
    }

    /// Returns whether `row` is like `#rust,12`: one word after the `#`, and then typed values.
    fn is_hashtag_row(&self, row: &Record) -> bool {
        let mut fields = self.iter_fields(row).filter(|field| !field.is_empty());
        let is_hashtag = fields.next().is_some_and(|field| {
            matches!(field, [b'#', first, ..] if first.is_ascii_alphabetic() || !first.is_ascii())
                && !field.contains(&b' ')
        });
        is_hashtag && fields.any(|field| self.is_typed_or_null(field))
    }

    fn find_null_marker(&self) -> Option<Sign> {
        let syntax = self.syntax;
        // Snowflake writes the second form. With an escape, that is the text of the first.
        let is_marker = |field: &[u8]| {
            (field == br"\N" || field == br"\\N" && syntax.dialect.escape.is_none())
                && !syntax.is_null_indicator(field)
        };
        let (row, field) = self.find_field(br"\N", is_marker)?;
        let marker = String::from_utf8_lossy(field);
        let advice = match syntax.dialect.field_delimiter[..] {
            [b'\t'] => format!(
                "`dialect=postgres` or `dialect=mysql` for their exports, `null_indicator={marker}` \
                 if backslashes are otherwise data"
            ),
            [1] => "`dialect=hive`".to_owned(),
            _ => format!(
                "`null_indicator={marker}` (or `dialect=mysql` with `field_delimiter` and `quote` \
                 for MySQL's exports)"
            ),
        };
        let message = format!(
            "an unquoted {marker} is another system's NULL; set {advice}, or `dialect=csv` to keep \
             it as text"
        );
        Some(build_sign(row, message))
    }

    /// Finds `\n` or the like, unless some backslash in an unquoted field cannot be an escape.
    fn find_escape_sequence(&self) -> Option<Sign> {
        let syntax = self.syntax;
        let has_escape = syntax.dialect.escape == Some(b'\\');
        let mut evidence = None;
        for row in self.iter_rows_with(b"\\") {
            for field in self.iter_fields(row) {
                if field.first() == syntax.dialect.quote.as_ref() || syntax.is_null_indicator(field)
                {
                    continue;
                }
                if has_escape_sequence(field, has_escape)? {
                    evidence.get_or_insert((row, field));
                }
            }
        }
        let (row, field) = evidence?;
        let message = format!(
            "{} has backslash escapes, as a database's export does; set `dialect=postgres` or \
             `dialect=mysql` to decode them (with `null_indicator=NULL` for the output of MySQL's \
             client), or `dialect=csv` to keep them as text",
            quote_bytes(field)
        );
        Some(build_sign(row, message))
    }

    /// Finds a row that ends in a backslash, before a line that is not a row. MySQL writes a line
    /// break inside a value that way.
    fn find_escaped_line_end(&self) -> Option<Sign> {
        let dialect = &self.syntax.dialect;
        let row = self.iter_rows_with(b"\\\n").find(|row| {
            let next_text = &self.text[row.next_start as usize..];
            let next_row = self
                .rows
                .binary_search_by_key(&row.next_start, |row| row.start);
            self.get_record(row).ends_with(b"\\")
                && next_row.is_err()
                && !next_text.trim_ascii_start().is_empty()
                && !dialect.is_comment(next_text)
                && dialect.escape.is_none()
        })?;
        let message = "it ends in a backslash and continues on the next line, as in MySQL's exports; \
                       set `dialect=mysql`, or `dialect=csv` if the backslash is data";
        Some(build_sign(row, message.into()))
    }

    fn find_literal_formula(&self) -> Option<Sign> {
        // Without quoting, a download cannot mark such text as data.
        self.syntax.dialect.quote?;
        let is_formula = |field: &[u8]| {
            field.starts_with(b"=")
                && str::from_utf8(field)
                    .is_ok_and(|text| excel::parse_literal_formula(text).is_some())
        };
        let (row, field) = self.find_field(b"=\"", is_formula)?;
        let message = format!(
            "{} is a spreadsheet's formula for text; set `dialect=excel` to load the text inside \
             it, or `dialect=csv` to keep the formula",
            quote_bytes(field)
        );
        Some(build_sign(row, message))
    }

    fn find_stray_quote(&self) -> Option<Sign> {
        let dialect = &self.syntax.dialect;
        if !self.syntax.is_quote_assumed || dialect.record_delimiter != b"\n" {
            return None;
        }
        memchr::memchr(b'"', self.text)?;
        // No row has several lines, unless there are more lines than rows.
        let line_count = dialect.count_lines(self.text) + u64::from(!self.text.ends_with(b"\n"));
        if line_count <= self.rows.len() as u64 {
            return None;
        }
        let row = self.iter_rows_with(b"\"").find(|row| {
            let is_null = |field: &[u8]| self.syntax.is_null_indicator(field);
            stray_quotes::find_unquoted_witness(self.get_record(row), is_null).is_some()
        })?;
        let message = "a quote opens a field of several lines, each of which has the fields of a \
                       row; set `quote=none` if quotes are data, or `quote=\"` if it is one value";
        Some(build_sign(row, message.into()))
    }

    /// Returns the first field that satisfies `predicate`, which requires `needle` in it.
    fn find_field(
        &self,
        needle: &'static [u8],
        predicate: impl Fn(&[u8]) -> bool,
    ) -> Option<(&'a Record, &'a [u8])> {
        self.iter_rows_with(needle).find_map(|row| {
            let field = self.iter_fields(row).find(|field| predicate(field))?;
            Some((row, field))
        })
    }

    /// Returns each row that contains `needle`, once.
    fn iter_rows_with(&self, needle: &'static [u8]) -> impl Iterator<Item = &'a Record> {
        let finder = memmem::Finder::new(needle);
        let mut rows = self.rows;
        std::iter::from_fn(move || {
            loop {
                let start = rows.first()?.start as usize;
                let offset = (start + finder.find(&self.text[start..])?) as u32;
                rows = &rows[rows.iter().position(|row| row.next_start > offset)?..];
                // Otherwise the match is in a record that is not a row.
                if rows[0].start <= offset {
                    return rows.split_off_first();
                }
            }
        })
    }

    fn iter_fields(&self, row: &Record) -> impl Iterator<Item = &'a [u8]> {
        (0..row.field_count).map(move |field_index| {
            let (start, end) = self.delimiters.get_span(row, field_index);
            &self.text[start as usize..end as usize]
        })
    }

    fn get_record(&self, row: &Record) -> &'a [u8] {
        self.delimiters.get_record_bytes(row, self.text)
    }

    fn is_typed_or_null(&self, field: &[u8]) -> bool {
        let syntax = self.syntax;
        syntax
            .decode_field(&String::from_utf8_lossy(field))
            .is_ok_and(|text| text.is_none_or(|text| is_typed_value(&text, &syntax.value_format)))
    }
}

/// Returns whether `field` has a sequence that a database commonly writes, or `None` if one of its
/// backslashes shows that they are data. With `has_escape`, a doubled backslash is expected.
fn has_escape_sequence(field: &[u8], has_escape: bool) -> Option<bool> {
    let mut has_sequence = false;
    let mut rest = field;
    while let Some(offset) = memchr::memchr(b'\\', rest) {
        let letter = *rest.get(offset + 1)?;
        let is_valid = [EscapeStyle::Postgres, EscapeStyle::Mysql]
            .iter()
            .any(|style| style.is_sequence_letter(letter));
        match letter {
            b'n' | b'r' | b't' => has_sequence = true,
            b'\\' => has_sequence |= !has_escape,
            // ClickHouse escapes apostrophes.
            b'\'' | b'\t' | b'\n' => {}
            _ if is_valid => {}
            _ => return None,
        }
        rest = &rest[offset + 2..];
    }
    if has_windows_path(field) {
        // Prose such as `Plan A:\nwait` is no evidence for either reading.
        return field.contains(&b' ').then_some(false);
    }
    (!has_sequence || !is_json_only_with_backslashes(field)).then_some(has_sequence)
}

/// Returns whether `field` is a JSON object or array that decoding its escapes would invalidate.
fn is_json_only_with_backslashes(field: &[u8]) -> bool {
    let is_json = |text: &[u8]| serde_json::from_slice::<IgnoredAny>(text).is_ok();
    if !matches!(field, [b'{' | b'[', ..]) || !is_json(field) {
        return false;
    }
    let mut decoded = Vec::new();
    append_unescaped(field, b'\\', &mut decoded, |sequence, output| {
        let (byte, sequence_length) = EscapeStyle::Postgres.decode_sequence(sequence);
        output.push(byte);
        sequence_length
    });
    !is_json(&decoded)
}

/// Returns whether `field` is one word with a digit, such as `A3`, and so not the text of a footer.
fn is_alphanumeric_code(field: &[u8]) -> bool {
    field.iter().any(u8::is_ascii_digit) && !field.contains(&b' ')
}

/// Recognizes `C:\new`, `\\nas\temp`, `..\tests` and `%HOME%\temp`, whose backslashes could all be
/// escapes.
fn has_windows_path(field: &[u8]) -> bool {
    let has_drive = memmem::find_iter(field, br":\").any(|offset| {
        let mut word = field[..offset].iter().rev();
        word.next().is_some_and(u8::is_ascii_alphabetic)
            && !word.next().is_some_and(u8::is_ascii_alphanumeric)
            && field.get(offset + 2) != Some(&b'\\')
    });
    let has_server = field.strip_prefix(br"\\").is_some_and(|path| {
        let mut components = path.split(|&byte| byte == b'\\');
        let mut has_component = || components.next().is_some_and(|name| !name.is_empty());
        has_component() && has_component()
    });
    let mut components = field.split(|&byte| byte == b'\\');
    let is_relative = matches!(components.next(), Some(b"." | b".." | [b'%', _, .., b'%']))
        && components.next().is_some_and(|name| !name.is_empty());
    has_drive || has_server || is_relative
}

fn build_sign(row: &Record, message: String) -> Sign {
    Sign {
        offset: row.start as usize,
        message,
    }
}

fn quote_bytes(bytes: &[u8]) -> String {
    quote_text(&String::from_utf8_lossy(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backslashes_are_escapes_unless_one_cannot_be() {
        for (field, expected) in [
            (r"one\ntwo", Some(true)),
            (r"C:\\new", Some(true)),
            (r"\\x00ff", Some(true)),
            (r"note:\nsee", Some(true)),
            (r"\begin", Some(false)),
            (r"C:\new\table", None),
            (r"see D:\temp", Some(false)),
            (r"see D:\Users", None),
            (r"..\tests\readme.txt", None),
            (r"%APPDATA%\temp", None),
            (r"..\\tests", Some(true)),
            (r#"{"note":"one\ntwo"}"#, None),
            (r#"["C:\\data"]"#, None),
            (r#"{"note":"one\\ntwo"}"#, Some(true)),
            (r#"{\n"note":1}"#, Some(true)),
            (r"\\nas\temp", None),
            (r"\theta\alpha", None),
            (r"dir\", None),
        ] {
            assert_eq!(
                has_escape_sequence(field.as_bytes(), false),
                expected,
                "{field}"
            );
        }
    }
}
