//! Finds the boundaries of the records and fields in delimited text.

mod kernels;
mod sinks;
#[cfg(test)]
mod tests;

use tunnel_types::limits::MIB;

use kernels::scan_delimiters;
use sinks::{AllDelimiters, BoundedDelimiters, LastRecordDelimiter};

use super::dialect::ScanDialect;
use super::span::{ABSENT_SPAN, Span};

/// Only a huge record makes a text longer than this, and only then must its index be bounded.
const MAX_UNBOUNDED_TEXT_BYTES: usize = 12 * MIB;

/// The position of one record in a text and in its [`DelimiterIndex`].
#[derive(Clone, Copy)]
pub(super) struct Record {
    /// The offset of its first byte.
    pub(super) start: u32,
    /// The index of its first field among all fields of the text.
    pub(super) first_field_index: u32,
    pub(super) field_count: u32,
    /// The offset after its record delimiter.
    pub(super) next_start: u32,
}

/// The records of a text, and the end offset of every field.
pub(super) struct DelimiterIndex {
    field_ends: Vec<u32>,
    pub(super) records: Vec<Record>,
    /// Whether the text ends inside a quoted field.
    pub(super) has_unclosed_quote: bool,
    field_delimiter_bytes: u32,
}

/// Returns the offset after the last record delimiter in `text`, which starts at a record boundary.
pub(super) fn find_complete_records_end(text: &[u8], dialect: &ScanDialect) -> Option<usize> {
    let is_absent = |byte: Option<u8>| byte.is_none_or(|byte| memchr::memchr(byte, text).is_none());
    let delimiter_offset = match dialect.record_delimiter[..] {
        [record_byte] if is_absent(dialect.quote) => memchr::memrchr_iter(record_byte, text)
            .find(|&offset| !dialect.is_escaped(text, offset))?,
        _ => {
            scan_delimiters::<LastRecordDelimiter>(text, dialect)
                .sink
                .offset? as usize
        }
    };
    Some(delimiter_offset + dialect.record_delimiter.len())
}

impl DelimiterIndex {
    /// Indexes `text`, whose last record need not end with a delimiter.
    pub(super) fn new(text: &[u8], dialect: &ScanDialect) -> Self {
        let (delimiters, has_unclosed_quote) = if text.len() > MAX_UNBOUNDED_TEXT_BYTES {
            let output = scan_delimiters::<BoundedDelimiters>(text, dialect);
            (output.sink.delimiters, output.has_unclosed_quote)
        } else {
            let output = scan_delimiters::<AllDelimiters>(text, dialect);
            (output.sink, output.has_unclosed_quote)
        };
        let mut field_ends = delimiters.field_ends.into_vec();
        let mut cumulative_counts = delimiters.cumulative_field_counts.into_vec();
        let text_length = text.len() as u32;
        let record_delimiter_bytes = dialect.record_delimiter.len() as u32;
        let complete_records_end = cumulative_counts.last().map_or(0, |&count| {
            field_ends[count as usize - 1] + record_delimiter_bytes
        });
        if complete_records_end < text_length {
            field_ends.push(text_length);
            cumulative_counts.push(field_ends.len() as u32);
        }
        let mut start = 0;
        let mut first_field_index = 0;
        let records = cumulative_counts.into_iter().map(|cumulative_count| {
            let end = &mut field_ends[cumulative_count as usize - 1];
            let record = Record {
                start,
                first_field_index,
                field_count: cumulative_count - first_field_index,
                next_start: (*end + record_delimiter_bytes).min(text_length),
            };
            let last_offset = (*end as usize).wrapping_sub(1);
            *end -= u32::from(
                dialect.accepts_crlf
                    && *end > start
                    && text[last_offset] == b'\r'
                    && !(dialect.quote.is_none() && dialect.is_escaped(text, last_offset)),
            );
            start = record.next_start;
            first_field_index = cumulative_count;
            record
        });
        Self {
            records: records.collect(),
            field_ends,
            has_unclosed_quote,
            field_delimiter_bytes: dialect.field_delimiter.len() as u32,
        }
    }

    /// Returns the span of one field of `record`, or [`ABSENT_SPAN`] if it has fewer fields.
    #[inline(always)]
    pub(super) fn get_span(&self, record: &Record, field_index: u32) -> Span {
        let index = (record.first_field_index + field_index) as usize;
        match field_index {
            0 => (record.start, self.field_ends[index]),
            _ if field_index < record.field_count => (
                self.field_ends[index - 1] + self.field_delimiter_bytes,
                self.field_ends[index],
            ),
            _ => ABSENT_SPAN,
        }
    }

    /// Returns the span of one field in every record. All records must have `field_count` fields,
    /// and `field_index` must not be 0.
    pub(super) fn iter_column_spans(
        &self,
        field_index: usize,
        field_count: usize,
    ) -> impl Iterator<Item = Span> {
        let delimiter_bytes = self.field_delimiter_bytes;
        let records = self.field_ends.chunks_exact(field_count);
        records.map(move |ends| (ends[field_index - 1] + delimiter_bytes, ends[field_index]))
    }

    /// Returns the bytes of `record`, without its record delimiter.
    #[inline]
    pub(super) fn get_record_bytes<'a>(&self, record: &Record, text: &'a [u8]) -> &'a [u8] {
        &text[record.start as usize..self.get_record_end(record) as usize]
    }

    /// Returns whether every field of `record` is empty.
    #[inline]
    pub(super) fn is_record_empty(&self, record: &Record) -> bool {
        self.get_record_end(record) - record.start
            == (record.field_count - 1) * self.field_delimiter_bytes
    }

    #[inline(always)]
    fn get_record_end(&self, record: &Record) -> u32 {
        self.field_ends[(record.first_field_index + record.field_count) as usize - 1]
    }
}
