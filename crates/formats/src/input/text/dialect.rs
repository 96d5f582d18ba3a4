//! The delimiters, quote and escape of a text file.

use memchr::memmem;

use crate::dialect::EscapeStyle;

/// The record delimiter that replaces the commas of a top-level JSON array. It is a control
/// character, so valid JSON cannot contain it.
pub(super) const JSON_ELEMENT_DELIMITER: u8 = 0x1e;

/// The bytes that structure one text file, as detection resolved them from the options and from any
/// named [`Dialect`](crate::Dialect).
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ScanDialect {
    /// Empty if each record is one field.
    pub(super) field_delimiter: Vec<u8>,
    pub(super) record_delimiter: Vec<u8>,
    /// Whether a CR before the record delimiter is part of the delimiter.
    pub(super) accepts_crlf: bool,
    pub(super) quote: Option<u8>,
    pub(super) escape: Option<u8>,
    /// Whether inner quotes are escaped or bare instead of doubled. A quote then closes its field
    /// only if a delimiter follows.
    pub(super) has_bare_quotes: bool,
    pub(super) escape_style: EscapeStyle,
    /// The prefix of a line that is not a record, and in which no byte is special.
    pub(super) comment_prefix: Option<Vec<u8>>,
    /// The number of lines at the end of the file that are not records.
    pub(super) footer_line_count: usize,
}

impl ScanDialect {
    /// Returns the dialect of records that have one field, and no quotes or escapes.
    pub(super) fn from_record_delimiter(record_delimiter: &[u8]) -> Self {
        Self {
            field_delimiter: Vec::new(),
            record_delimiter: record_delimiter.into(),
            accepts_crlf: false,
            quote: None,
            escape: None,
            has_bare_quotes: false,
            escape_style: EscapeStyle::Literal,
            comment_prefix: None,
            footer_line_count: 0,
        }
    }

    /// Returns the escape if it applies outside quotes too.
    #[inline]
    pub(super) fn unquoted_escape(&self) -> Option<u8> {
        self.escape
            .filter(|_| self.escape_style != EscapeStyle::Quoted)
    }

    /// Returns whether an escape applies to the byte at `offset`, which is outside quotes.
    #[inline]
    pub(super) fn is_escaped(&self, text: &[u8], offset: usize) -> bool {
        self.unquoted_escape().is_some_and(|escape| {
            let preceding_bytes = text[..offset].iter().rev();
            preceding_bytes.take_while(|&&byte| byte == escape).count() % 2 == 1
        })
    }

    /// Returns whether `text`, which starts at a record boundary, starts with a comment.
    #[inline]
    pub(super) fn is_comment(&self, text: &[u8]) -> bool {
        let prefix = self.comment_prefix.as_ref();
        prefix.is_some_and(|prefix| text.starts_with(prefix))
    }

    /// Returns whether a line of `text`, inside or outside quotes, starts with the comment prefix.
    pub(super) fn may_have_comment(&self, text: &[u8]) -> bool {
        let prefix = self.comment_prefix.as_ref();
        prefix.is_some_and(|prefix| self.has_line_with_prefix(text, prefix))
    }

    pub(super) fn has_line_with_prefix(&self, text: &[u8], prefix: &[u8]) -> bool {
        text.starts_with(prefix)
            || memmem::find(text, &[&self.record_delimiter, prefix].concat()).is_some()
    }

    /// Returns where the footer starts if the file ends with `text`. If more text follows, the footer
    /// starts no earlier.
    pub(super) fn find_footer_start(&self, text: &[u8]) -> usize {
        let Some(last_line_index) = self.footer_line_count.checked_sub(1) else {
            return text.len();
        };
        let delimiter = &self.record_delimiter[..];
        let lines = &text[..self.find_final_record_end(text)];
        memmem::rfind_iter(lines.strip_suffix(delimiter).unwrap_or(lines), delimiter)
            .nth(last_line_index)
            .map_or(0, |offset| offset + delimiter.len())
    }

    /// Returns the footer line count that also skips `tail`, the end of the text before the footer.
    pub(super) fn count_footer_lines(&self, tail: &[u8]) -> usize {
        let has_partial_line = !tail.ends_with(&self.record_delimiter);
        let line_count = memmem::find_iter(tail, &self.record_delimiter).count();
        self.footer_line_count + line_count + usize::from(has_partial_line)
    }

    /// Counts the line ends in `text`, or its record delimiters if those are not line ends.
    pub(super) fn count_lines(&self, text: &[u8]) -> u64 {
        let line_count = match self.record_delimiter[..] {
            [b'\r'] => memchr::memchr_iter(b'\r', text).count(),
            [JSON_ELEMENT_DELIMITER] | [.., b'\n'] => memchr::memchr_iter(b'\n', text).count(),
            _ => memmem::find_iter(text, &self.record_delimiter).count(),
        };
        line_count as u64
    }

    /// Returns where the records end in `text`, which is the end of a file. This excludes a final
    /// line end that is not a delimiter, since editors append one.
    pub(super) fn find_final_record_end(&self, text: &[u8]) -> usize {
        let ends_with = |delimiter: &[u8]| !delimiter.is_empty() && text.ends_with(delimiter);
        if ends_with(&self.record_delimiter) || ends_with(&self.field_delimiter) {
            return text.len();
        }
        match text {
            [records @ .., b'\r', b'\n'] | [records @ .., b'\n'] => records.len(),
            _ => text.len(),
        }
    }
}
