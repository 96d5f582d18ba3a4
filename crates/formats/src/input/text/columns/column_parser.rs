//! The type-independent part of parsing a column: NULLs, quotes, rejected values, and the fallback
//! from the fast parsers to the general one.
//!
//! A fixed-width value is parsed by the first of up to three tiers that accepts it:
//! 1. `parse_chunk` handles 64 fields at once, without branches.
//! 2. `parse_fast` handles one field in a common representation.
//! 3. The general parser handles any field, and `convert_value` converts its result.

use arrow_buffer::{BooleanBuffer, NullBuffer};
use tunnel_runtime::simd::run_vectorized;
use tunnel_types::text;
use tunnel_types::{Column, Type, Value, partition, quote_text};

use super::field_parser::FieldParser;
use crate::input::context::ReadContext;
use crate::input::text::fast_parsers::{WINDOW_BYTES, Window};
use crate::input::text::rejection::Rejection;
use crate::input::text::simd::{
    CHUNK_FIELDS, ParsedDecimals, SimdBackend, detect_accelerated_backend,
};
use crate::input::text::span::{Span, strip_quotes};
use crate::input::text::syntax::FieldSyntax;

/// With at most this many non-NULL fields in a chunk, the second tier is faster than the first.
const MAX_SPARSE_VALUE_COUNT: u32 = 8;

/// The fields of one column in a segment.
#[derive(Clone, Copy)]
pub(crate) struct ColumnInput<'a> {
    /// The segment, padded with more than [`WINDOW_BYTES`] bytes.
    pub(crate) text: &'a [u8],
    /// The span of the field in each row.
    pub(crate) spans: &'a [Span],
    pub(crate) syntax: &'a FieldSyntax,
    pub(crate) context: &'a ReadContext,
    pub(crate) column: &'a Column,
    pub(crate) is_partition: bool,
}

pub(super) struct ColumnParser<'a> {
    pub(super) input: ColumnInput<'a>,
    pub(super) field_parser: FieldParser<'a>,
    /// One bit for each row, rounded up to whole chunks.
    validity: Vec<u8>,
    empty_is_null: bool,
    /// A NULL indicator of two bytes, such as `\N`, which chunks match without the general parser.
    null_marker: Option<[u8; 2]>,
    /// The index of each rejected row, with the reason.
    pub(super) rejected_rows: Vec<(usize, Rejection)>,
}

impl<'a> ColumnParser<'a> {
    pub(super) fn new(input: ColumnInput<'a>) -> Self {
        let column = input.column;
        Self {
            input,
            field_parser: FieldParser::new(input.context, column, input.syntax, input.is_partition),
            validity: vec![0xff; input.spans.len().next_multiple_of(CHUNK_FIELDS) / 8],
            empty_is_null: column.nullable
                && input.syntax.parse_value("", &column.data_type) == Ok(Value::Null),
            null_marker: input
                .syntax
                .null_indicators
                .iter()
                .find_map(|indicator| indicator.as_bytes().try_into().ok())
                .filter(|_| column.nullable),
            rejected_rows: Vec::new(),
        }
    }

    /// Returns the null buffer. It must be called once, after all rows are parsed.
    pub(super) fn take_nulls(&mut self) -> Option<NullBuffer> {
        let validity = std::mem::take(&mut self.validity);
        let nulls = NullBuffer::new(BooleanBuffer::new(
            validity.into(),
            0,
            self.input.spans.len(),
        ));
        (nulls.null_count() > 0).then_some(nulls)
    }

    #[inline(always)]
    pub(super) fn set_null(&mut self, row: usize) {
        self.validity[row / 8] &= !(1 << (row % 8));
    }

    /// Returns whether a field is empty or absent, and that means NULL in this column.
    #[inline(always)]
    pub(super) fn is_implicit_null(&self, (start, end): Span) -> bool {
        start == end && self.empty_is_null || start > end && self.input.column.nullable
    }

    /// Returns false if a NULL indicator, such as -999, is also a valid value. Only the general
    /// parser checks for indicators.
    fn can_use_fast_path(&self) -> bool {
        let ColumnInput { syntax, column, .. } = self.input;
        let is_valid_value = |indicator: &String| {
            !indicator.is_empty()
                && text::parse_value(indicator, &column.data_type, &syntax.value_format).is_ok()
        };
        syntax.is_json || !syntax.null_indicators.iter().any(is_valid_value)
    }

    /// Parses numbers in three tiers, of which the first is the SIMD decimal parser.
    ///
    /// `convert_decimal` takes a sign mask, an unscaled value and a scale, as in [`ParsedDecimals`].
    /// It returns the column's value, and whether the number fits the column.
    #[inline(always)]
    pub(super) fn parse_numbers<T: Copy + Default>(
        &mut self,
        convert_decimal: impl Fn(i64, u64, usize) -> (T, bool),
        parse_fast: impl Fn(&'a Window, usize) -> Option<T>,
        convert_value: impl Fn(Value) -> T,
    ) -> Vec<T> {
        let text = self.input.text;
        let decimal_point = self.input.syntax.decimal_point();
        let backend = detect_accelerated_backend();
        let mut decimals = ParsedDecimals::ZEROS;
        self.parse_in_chunks(
            #[inline(always)]
            move |spans, values| {
                let Some(backend) = backend else {
                    return u64::MAX;
                };
                let unparsed_mask =
                    backend.parse_decimals(text, spans, decimal_point, &mut decimals);
                // All ones if any number does not fit, which sends the whole chunk to the next tier.
                let mut out_of_range_mask = 0;
                for (index, slot) in values.iter_mut().enumerate() {
                    let (value, fits_column) = convert_decimal(
                        decimals.sign_masks[index],
                        decimals.unscaled[index],
                        decimals.scales[index] as usize,
                    );
                    *slot = value;
                    out_of_range_mask |= u64::from(fits_column).wrapping_sub(1);
                }
                unparsed_mask | out_of_range_mask
            },
            parse_fast,
            convert_value,
        )
    }

    /// Parses values in three tiers. `parse_chunk` returns a mask of the fields that it declined.
    #[inline(always)]
    pub(super) fn parse_in_chunks<T: Copy + Default>(
        &mut self,
        mut parse_chunk: impl FnMut(&[Span; CHUNK_FIELDS], &mut [T; CHUNK_FIELDS]) -> u64,
        parse_fast: impl Fn(&'a Window, usize) -> Option<T>,
        convert_value: impl Fn(Value) -> T,
    ) -> Vec<T> {
        if !self.can_use_fast_path() {
            return self.parse_each_field(parse_fast, convert_value);
        }
        let row_count = self.input.spans.len();
        let (chunks, tail) = self.input.spans.as_chunks();
        let padded_tail = std::array::from_fn(|index| tail.get(index).copied().unwrap_or_default());
        let mut values = Vec::with_capacity(row_count + CHUNK_FIELDS);
        let mut unparsed_masks = Vec::<u64>::with_capacity(chunks.len() + 1);
        run_vectorized(
            #[inline(always)]
            || {
                let mut chunk_values = [T::default(); CHUNK_FIELDS];
                let validity_chunks = self.validity.as_chunks_mut().0;
                let mut null_mask = 0_u64;
                for (spans, validity) in chunks.iter().chain([&padded_tail]).zip(validity_chunks) {
                    // The previous chunk predicts how many NULLs this one has.
                    let mut unparsed_mask = if null_mask.count_zeros() <= MAX_SPARSE_VALUE_COUNT {
                        chunk_values.fill(T::default());
                        u64::MAX
                    } else {
                        parse_chunk(spans, &mut chunk_values)
                    };
                    null_mask = 0;
                    if unparsed_mask != 0 && self.empty_is_null {
                        null_mask = find_fields_of_length(spans, 0);
                    }
                    if unparsed_mask & !null_mask != 0
                        && let Some(marker) = self.null_marker
                    {
                        null_mask |= find_null_markers(self.input.text, spans, marker);
                    }
                    *validity = (!null_mask).to_le_bytes();
                    unparsed_mask &= !null_mask;
                    values.extend_from_slice(&chunk_values);
                    unparsed_masks.push(unparsed_mask.to_le());
                }
            },
        );
        values.truncate(row_count);
        let unparsed_rows = BooleanBuffer::new(unparsed_masks.into(), 0, row_count);
        self.parse_rows(
            unparsed_rows.set_indices(),
            &mut values,
            parse_fast,
            convert_value,
        );
        values
    }

    /// Parses values with only the second and third tiers.
    #[inline(always)]
    pub(super) fn parse_each_field<T: Copy + Default>(
        &mut self,
        parse_fast: impl Fn(&'a Window, usize) -> Option<T>,
        convert_value: impl Fn(Value) -> T,
    ) -> Vec<T> {
        let mut values = vec![T::default(); self.input.spans.len()];
        self.parse_rows(0..values.len(), &mut values, parse_fast, convert_value);
        values
    }

    #[inline(always)]
    fn parse_rows<T: Copy + Default>(
        &mut self,
        rows: impl Iterator<Item = usize>,
        values: &mut [T],
        parse_fast: impl Fn(&'a Window, usize) -> Option<T>,
        convert_value: impl Fn(Value) -> T,
    ) {
        let ColumnInput {
            text,
            spans,
            syntax,
            column,
            ..
        } = self.input;
        let can_use_fast_path = self.can_use_fast_path();
        // Inference never treats a JSON string as a number. And a number in a JSON string has the
        // user's decimal separator, whereas the fast parsers expect that of JSON.
        let json_strings_need_general_parser = syntax.is_json
            && (self.field_parser.is_inferring_type()
                || syntax.value_format.decimal_point() != b'.')
            && !matches!(column.data_type, Type::Date | Type::Timestamp(_));
        let quote = syntax
            .unambiguous_quote()
            .filter(|_| !json_strings_need_general_parser);
        run_vectorized(
            #[inline(always)]
            || {
                for row in rows {
                    let slot = &mut values[row];
                    let (start, end) = spans[row];
                    if self.is_implicit_null((start, end)) {
                        *slot = T::default();
                        self.set_null(row);
                        continue;
                    }
                    let (start, length) = strip_quotes(
                        text,
                        start as usize,
                        end.wrapping_sub(start) as usize,
                        quote,
                    );
                    *slot = match text[start..].first_chunk::<WINDOW_BYTES>() {
                        Some(window)
                            if can_use_fast_path
                                && let Some(value) = parse_fast(window, length) =>
                        {
                            value
                        }
                        _ => convert_value(self.parse_general(row)),
                    };
                }
            },
        );
    }

    /// Parses one row with the general parser. A rejected value is recorded and returned as NULL.
    #[inline(never)]
    pub(super) fn parse_general(&mut self, row: usize) -> Value<'a> {
        let ColumnInput {
            text,
            spans,
            column,
            is_partition,
            ..
        } = self.input;
        let (start, end) = spans[row];
        let is_null_indicator = |field| self.input.syntax.is_null_indicator(field);
        if column.nullable
            && text
                .get(start as usize..end as usize)
                .is_some_and(is_null_indicator)
        {
            self.set_null(row);
            return Value::Null;
        }
        let field = text
            .get(start as usize..end as usize)
            .and_then(|bytes| simdutf8::basic::from_utf8(bytes).ok());
        let result = field
            .map_or(Ok(Value::Null), |field| {
                self.field_parser.parse_field(field)
            })
            .and_then(|value| Ok(partition::validate_value(value, column, is_partition)?));
        let value = result.unwrap_or_else(|rejection| {
            self.reject_row(row, field, rejection);
            Value::Null
        });
        if matches!(value, Value::Null) {
            self.set_null(row);
        }
        value
    }

    /// Records a rejected row, unless there are already enough to fail the upload.
    fn reject_row(&mut self, row: usize, field: Option<&str>, rejection: Rejection) {
        let ColumnInput {
            syntax,
            context,
            column,
            ..
        } = self.input;
        if self.rejected_rows.len() > context.max_bad_records {
            return;
        }
        let decoded_field = field
            .filter(|_| !syntax.is_json)
            .and_then(|field| syntax.decode_field(field).ok()?);
        let quoted_field = quote_text(decoded_field.as_deref().or(field).unwrap_or(""));
        let rejection = rejection.with_subject(&quoted_field).with_column(column);
        self.rejected_rows.push((row, rejection));
    }
}

/// Returns a mask of the fields that have `length` bytes.
#[inline(always)]
fn find_fields_of_length(spans: &[Span; CHUNK_FIELDS], length: u32) -> u64 {
    spans
        .iter()
        .enumerate()
        .map(|(index, &(start, end))| u64::from(end.wrapping_sub(start) == length) << index)
        .fold(0, |mask, bit| mask | bit)
}

/// Returns a mask of the fields that equal `marker`.
#[inline(always)]
fn find_null_markers(text: &[u8], spans: &[Span; CHUNK_FIELDS], marker: [u8; 2]) -> u64 {
    let mut prefixes = [0; CHUNK_FIELDS];
    for (prefix, &(start, _)) in prefixes.iter_mut().zip(spans) {
        let bytes = &text[start as usize..start as usize + 2];
        *prefix = u16::from_le_bytes([bytes[0], bytes[1]]);
    }
    let prefix_mask = prefixes
        .iter()
        .enumerate()
        .map(|(index, &prefix)| u64::from(prefix == u16::from_le_bytes(marker)) << index)
        .fold(0, |mask, bit| mask | bit);
    prefix_mask & find_fields_of_length(spans, 2)
}
