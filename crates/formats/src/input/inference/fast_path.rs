//! Observes a whole column of a segment. Fields that cannot change the inferred type, which most
//! are, are only counted.

use tunnel_types::text::digits::POWERS_OF_TEN;
use tunnel_types::text::lossless::DOUBLE_SAFE_DIGITS;

use super::classify::observe_field;
use super::numbers::DigitCounts;
use super::state::{BOOLEAN, ColumnInference, DATE, INSTANT, LOCAL_TIME, NUMBER};
use crate::input::text::fast_parsers::{self, FixedPoint, Timestamp, Window};
use crate::input::text::{FieldSyntax, Span, strip_quotes};

/// Has the same effect as [`observe_field`] on each field.
pub(in crate::input) fn observe_column(
    column: &mut ColumnInference,
    text: &[u8],
    spans: &[Span],
    syntax: &FieldSyntax,
) {
    let can_use_fast_path = syntax.value_format.date_patterns.is_empty();
    let quote = syntax.unambiguous_quote();
    for &(start, end) in spans {
        let Some(field) = text.get(start as usize..end as usize) else {
            continue;
        };
        let (content_start, length) = strip_quotes(text, start as usize, field.len(), quote);
        let is_quoted = length != field.len();
        if can_use_fast_path
            && length > 0
            && let Some(window) = text[content_start..].first_chunk()
            && count_if_type_is_unchanged(column, window, length, syntax, is_quoted)
        {
            continue;
        }
        if column.is_conclusively_text() {
            return;
        }
        if let Ok(field) = str::from_utf8(field) {
            observe_field(column, field, syntax);
        }
    }
}

/// Counts the field and returns true if it has an already observed kind and needs no more digits.
#[inline(always)]
fn count_if_type_is_unchanged(
    column: &mut ColumnInference,
    window: &Window,
    length: usize,
    syntax: &FieldSyntax,
    is_quoted: bool,
) -> bool {
    let is_json_string = syntax.is_json && is_quoted;
    let needs_no_more_digits = |number: FixedPoint| {
        let is_below_one = number.unscaled < POWERS_OF_TEN[number.scale].into();
        number.digit_count <= DOUBLE_SAFE_DIGITS
            && column.numbers.covers_digits(DigitCounts {
                integer_digits: number.digit_count - number.scale - usize::from(is_below_one),
                scale: number.scale,
                has_trailing_zero: number.scale > 0 && window[length - 1] == b'0',
            })
    };
    if column.has_observed(NUMBER)
        && !is_json_string
        && fast_parsers::parse_fixed_point(window, length, syntax.decimal_point())
            .is_some_and(needs_no_more_digits)
    {
        column.numeric_count += 1;
        return true;
    }
    let has_observed_timestamp_kind = |timestamp: Timestamp| {
        if timestamp.is_truncated && !syntax.value_format.truncate_to_microseconds {
            false
        } else if timestamp.is_utc {
            column.has_observed(INSTANT)
        } else {
            column.has_observed(LOCAL_TIME) && syntax.value_format.time_zone.is_none()
        }
    };
    let is_type_unchanged = column.has_observed(BOOLEAN)
        && !is_json_string
        && fast_parsers::parse_boolean(window, length).is_some()
        || column.has_observed(DATE) && fast_parsers::parse_date(window, length).is_some()
        || column.has_observed(INSTANT | LOCAL_TIME)
            && fast_parsers::parse_timestamp(window, length)
                .is_some_and(has_observed_timestamp_kind);
    column.non_numeric_count += u64::from(is_type_unchanged && !is_json_string);
    is_type_unchanged
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::text::fixtures::build_syntax;

    #[test]
    fn observing_a_column_equals_observing_each_field() {
        let fields = [
            "0",
            "7",
            "-12",
            "007",
            "0.5",
            "0.25",
            "12.5",
            "2.50",
            "2025-01-31 17:45:00.1234567",
            "-1234.567",
            "\"88\"",
            "1e-5",
            "",
            "true",
            "FALSE",
            "123456789012345",
            "0.1234567890123456789",
            "9007199254740993",
            "1.",
            "2025-01-31",
            "2025-02-30",
            "2025-01-31 17:45:00",
            "2025-01-31T17:45:00.5Z",
            "31/01/2025",
            "n/a",
        ];
        let summarize = |column: &ColumnInference| {
            let counts = (column.numeric_count, column.non_numeric_count);
            (
                column.infer_type(),
                column.observed_kinds,
                column.numbers,
                counts,
            )
        };
        let mut rng = fastrand::Rng::with_seed(1);
        let syntax = build_syntax(",", "\n", None);
        for _ in 0..5000 {
            let subset: Vec<_> = (0..3).filter_map(|_| rng.choice(fields)).collect();
            let mut text = Vec::new();
            let mut spans = Vec::new();
            let mut expected = ColumnInference::default();
            for field in (0..8).filter_map(|_| rng.choice(&subset)) {
                spans.push((text.len() as u32, (text.len() + field.len()) as u32));
                text.extend(field.bytes().chain(*b","));
                observe_field(&mut expected, field, &syntax);
            }
            text.extend([0; fast_parsers::WINDOW_BYTES]);
            let mut actual = ColumnInference::default();
            observe_column(&mut actual, &text, &spans, &syntax);
            assert_eq!(summarize(&actual), summarize(&expected), "{subset:?}");
        }
    }
}
