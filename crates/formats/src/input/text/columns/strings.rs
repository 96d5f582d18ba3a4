//! Parses text columns. Fields that need no decoding are copied in bulk, quotes and escapes are
//! removed without allocation, and the general parser handles the rest.

use arrow_array::ArrayRef;
use tunnel_runtime::simd::{copy_prefix, run_vectorized};
use tunnel_types::limits::{MAX_PARTITION_VALUE_BYTES, MAX_RECORD_BYTES};
use tunnel_types::{Result, Value, arrays};

use super::column_parser::{ColumnInput, ColumnParser};
use super::unquote::{copy_doubled_quotes, copy_json_string};
use crate::dialect::excel;
use crate::input::text::fast_parsers::WINDOW_BYTES;
use crate::input::text::simd::{Portable, SimdBackend};
use crate::input::text::span::Span;
use crate::input::text::syntax::FieldSyntax;

/// A byte that valid UTF-8 never contains.
const INVALID_UTF8_BYTE: u8 = 0xff;

pub(super) fn parse_strings(
    parser: &mut ColumnParser,
    max_chars: Option<usize>,
) -> Result<ArrayRef> {
    let ColumnInput {
        text,
        spans,
        syntax,
        column,
        is_partition,
        ..
    } = parser.input;
    // A field of at most this many bytes is within every length limit.
    let max_value_bytes = if is_partition {
        MAX_PARTITION_VALUE_BYTES
    } else {
        MAX_RECORD_BYTES
    };
    let max_copied_bytes = max_chars.unwrap_or(usize::MAX).min(max_value_bytes);
    let quote = syntax.quote();
    let unquoted_escape = syntax.dialect.unquoted_escape();
    let has_null_text = syntax.null_indicators.iter().any(|text| !text.is_empty());
    let is_spreadsheet = syntax.settings.is_spreadsheet;
    let special_starts = (has_null_text || is_spreadsheet || unquoted_escape.is_some())
        .then(|| mark_special_starts(syntax));
    // If a quoted field contains neither of these bytes, its value is the text between its quotes.
    let escape = if syntax.is_json {
        Some(b'\\')
    } else {
        syntax.dialect.escape
    };
    let quote_and_escape = syntax
        .unambiguous_quote()
        .map(|quote| [quote, escape.unwrap_or(quote)]);
    let has_only_doubled_quotes =
        quote_and_escape.is_some() && escape.is_none() && !syntax.dialect.has_bare_quotes;

    // No value is longer than its field, so the data buffer never grows.
    let field_bytes: usize = spans
        .iter()
        .map(|(start, end)| end.saturating_sub(*start) as usize)
        .sum();
    let mut offsets = vec![0; spans.len() + 1];
    let mut data = vec![0; field_bytes + WINDOW_BYTES];
    let mut unquoted_value = Vec::new();
    let mut row = 0;
    while row < spans.len() {
        let run = FieldRun {
            text,
            spans: &spans[row..],
            max_bytes: max_copied_bytes,
        };
        let run_offsets = &mut offsets[row..];
        row += match (&special_starts, unquoted_escape) {
            // An empty string may be invalid or NULL, so it needs the general parser.
            (None, _) if syntax.is_json => run.copy_values(
                #[inline(always)]
                |tail, length, output| {
                    if tail[0] != b'"' || length <= 2 {
                        return None;
                    }
                    copy_json_string(tail, length, output)
                },
                run_offsets,
                &mut data,
            ),
            _ if syntax.is_json => 0,
            (None, _) => {
                let quote = quote.unwrap_or(INVALID_UTF8_BYTE);
                run.copy_values(
                    #[inline(always)]
                    |tail, length, output| match tail[0] == quote {
                        false => copy_verbatim(tail, length, output),
                        true if has_only_doubled_quotes && length > 2 => {
                            copy_doubled_quotes(tail, length, output)
                        }
                        true => None,
                    },
                    run_offsets,
                    &mut data,
                )
            }
            (Some(starts), None) => run.copy_until(
                |tail, _| starts[usize::from(tail[0])],
                run_offsets,
                &mut data,
            ),
            (Some(starts), Some(escape)) => {
                let is_special = |tail: &[u8], length| {
                    starts[usize::from(tail[0])]
                        || find_first_of([escape; 2], tail, length)
                            .is_some_and(|offset| offset < length)
                };
                run.copy_until(is_special, run_offsets, &mut data)
            }
        };
        let Some(&(start, end)) = spans.get(row) else {
            break;
        };
        let tail = &text[start as usize..];
        let length = end.wrapping_sub(start) as usize;
        // The subtraction wraps for an empty field, which excludes it.
        let is_copyable = length.wrapping_sub(1) < max_copied_bytes
            && !(has_null_text && syntax.is_null_indicator(&tail[..length]))
            && !(is_spreadsheet && may_be_wrapped(tail, quote));
        let general_value;
        let data_offset = offsets[row] as usize;
        unquoted_value.clear();
        let value = if is_copyable && !syntax.is_json && Some(tail[0]) != quote {
            match unquoted_escape {
                None => &tail[..length],
                Some(escape) => {
                    syntax.unescape_field(&tail[..length], escape, &mut unquoted_value);
                    if is_valid_text(&unquoted_value, syntax) {
                        &unquoted_value
                    } else {
                        general_value = parser.parse_general(row);
                        get_text_bytes(&general_value)
                    }
                }
            }
        } else if parser.is_implicit_null((start, end)) {
            parser.set_null(row);
            &[]
        } else if !(is_copyable && length > 2 && Some(tail[0]) == quote) {
            general_value = parser.parse_general(row);
            get_text_bytes(&general_value)
        } else if let Some(needles) = quote_and_escape
            && find_first_of(needles, &tail[1..], length - 1) == Some(length - 2)
            && tail[length - 1] == needles[0]
        {
            &tail[1..length - 1]
        } else if !syntax.is_json
            && syntax
                .unquote_field(&tail[..length], &mut unquoted_value)
                .is_ok()
            && is_valid_text(&unquoted_value, syntax)
        {
            &unquoted_value
        } else {
            general_value = parser.parse_general(row);
            get_text_bytes(&general_value)
        };
        data[data_offset..data_offset + value.len()].copy_from_slice(value);
        row += 1;
        offsets[row] = (data_offset + value.len()) as i32;
    }
    data.truncate(offsets[row] as usize);
    arrays::from_bytes(&column.data_type, offsets, data, parser.take_nulls())
}

/// Returns, for each byte, whether a field that starts with it may differ from its value.
fn mark_special_starts(syntax: &FieldSyntax) -> [bool; 256] {
    let indicators = syntax.null_indicators.iter();
    let null_starts = indicators.filter_map(|indicator| indicator.bytes().next());
    let wrapper_starts = excel::WRAPPER_STARTS
        .into_iter()
        .filter(|_| syntax.settings.is_spreadsheet);
    let mut is_special = [false; 256];
    for byte in null_starts.chain(wrapper_starts).chain(syntax.quote()) {
        is_special[usize::from(byte)] = true;
    }
    is_special
}

/// Returns whether the field at the start of `tail` may hold a spreadsheet's wrapper around text.
fn may_be_wrapped(tail: &[u8], quote: Option<u8>) -> bool {
    excel::WRAPPER_STARTS.contains(&tail[usize::from(Some(tail[0]) == quote)])
}

/// Returns whether a decoded value is UTF-8. Only a numeric escape can make it invalid.
fn is_valid_text(value: &[u8], syntax: &FieldSyntax) -> bool {
    !syntax.dialect.escape_style.has_sequences() || str::from_utf8(value).is_ok()
}

/// The remaining fields of a column.
struct FieldRun<'a> {
    text: &'a [u8],
    spans: &'a [Span],
    max_bytes: usize,
}

impl FieldRun<'_> {
    /// Copies fields until one is empty, longer than `max_bytes` or special, and returns the number
    /// copied. `offsets[0]` is the offset in `data` for the first field.
    ///
    /// `is_special` takes the text from the start of a field, and the field's length.
    fn copy_until(
        self,
        is_special: impl Fn(&[u8], usize) -> bool,
        offsets: &mut [i32],
        data: &mut [u8],
    ) -> usize {
        self.copy_values(
            #[inline(always)]
            |tail, length, output| {
                if is_special(tail, length) {
                    return None;
                }
                copy_verbatim(tail, length, output)
            },
            offsets,
            data,
        )
    }

    /// As [`Self::copy_until`], but `copy_value` writes each value and returns its length, or returns
    /// `None` for a special field.
    #[inline(always)]
    fn copy_values(
        self,
        copy_value: impl Fn(&[u8], usize, &mut [u8]) -> Option<usize>,
        offsets: &mut [i32],
        data: &mut [u8],
    ) -> usize {
        let Self {
            text,
            spans,
            max_bytes,
        } = self;
        run_vectorized(
            #[inline(always)]
            move || {
                let mut data_offset = offsets[0] as u32 as usize;
                for (copied_count, (end_offset, &(start, end))) in
                    offsets[1..].iter_mut().zip(spans).enumerate()
                {
                    let length = end.wrapping_sub(start) as usize;
                    if length.wrapping_sub(1) >= max_bytes {
                        return copied_count;
                    }
                    let tail = &text[start as usize..];
                    let Some(value_bytes) = copy_value(tail, length, &mut data[data_offset..])
                    else {
                        return copied_count;
                    };
                    data_offset += value_bytes;
                    *end_offset = data_offset as i32;
                }
                spans.len()
            },
        )
    }
}

#[inline(always)]
fn copy_verbatim(tail: &[u8], length: usize, output: &mut [u8]) -> Option<usize> {
    copy_prefix(tail, length, output);
    Some(length)
}

/// Returns the offset of the first of `needles` in the first `length` bytes of `text`. If there is
/// none, the result is `None` or an offset of at least `length`.
#[inline(always)]
fn find_first_of(needles: [u8; 2], text: &[u8], length: usize) -> Option<usize> {
    match text.first_chunk() {
        Some(window) if length <= WINDOW_BYTES => {
            Some(Portable.find_either_byte(window, needles).trailing_zeros() as usize)
        }
        _ => memchr::memchr2(needles[0], needles[1], &text[..length]),
    }
}

/// Returns no bytes for NULL.
fn get_text_bytes<'a>(value: &'a Value) -> &'a [u8] {
    match value {
        Value::Text(text) => text.as_bytes(),
        _ => &[],
    }
}
