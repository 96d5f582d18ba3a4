//! Fuzzes date patterns.
//!
//! An input is eight bytes for a timestamp to format, the pattern, a newline, and a text to parse.

use tunnel_types::calendar::{MICROS_PER_DAY, MICROS_RANGE};
use tunnel_types::text::time::DEFAULT_YEAR_PIVOT;
use tunnel_types::text::{self, TextFormat};
use tunnel_types::{TimestampKind, Type, Value};

use crate::harness::ignore_input_error;

const MICROS_PER_HOUR: i64 = MICROS_PER_DAY / 24;
/// The period from 1970 in which a two-digit year round-trips.
const TWO_DIGIT_YEAR_MICROS: i64 = 98 * 365 * MICROS_PER_DAY;

/// Checks that parsed values are in range, and that a pattern's output is never parsed as another time.
pub fn check_input(input: &[u8]) {
    let Some((&micros, rest)) = input.split_first_chunk() else {
        return;
    };
    let micros = i64::from_le_bytes(micros);
    let rest = String::from_utf8_lossy(rest);
    let (pattern, text) = rest.split_once('\n').unwrap_or((&rest, ""));
    let Some(pattern) = ignore_input_error(pattern.parse()) else {
        return;
    };
    let format = TextFormat {
        date_patterns: vec![pattern],
        year_pivot: Some(DEFAULT_YEAR_PIVOT),
        time_zone: (micros % 2 == 1).then(|| "+05:30".parse().unwrap()),
        ..TextFormat::default()
    };
    // `tolerance` is in the type's unit. A pattern that has no minutes truncates to the hour.
    for (data_type, unit_micros, tolerance) in [
        (Type::Date, MICROS_PER_DAY, 1),
        (Type::Timestamp(TimestampKind::DateTime), 1, MICROS_PER_HOUR),
        (Type::Timestamp(TimestampKind::Instant), 1, MICROS_PER_HOUR),
    ] {
        let parse_time = |text: &str| {
            text::parse_value(text, &data_type, &format)
                .ok()?
                .as_integer()
        };
        let format_time = |micros: i64| {
            let mut output = Vec::new();
            text::write_value(
                &mut output,
                &Value::Int(micros / unit_micros),
                &data_type,
                &format,
            );
            String::from_utf8(output).unwrap()
        };
        let range = data_type.integer_range().unwrap();
        assert!(parse_time(text).is_none_or(|value| range.contains(&value)));
        format_time(micros.clamp(*MICROS_RANGE.start(), *MICROS_RANGE.end()));

        let expected_micros = micros.rem_euclid(TWO_DIGIT_YEAR_MICROS);
        let formatted = format_time(expected_micros);
        if let Some(actual) = parse_time(&formatted) {
            let difference = i128::from(expected_micros / unit_micros) - actual;
            assert!(
                (0..tolerance.into()).contains(&difference),
                "{formatted} as {data_type}"
            );
        }
    }
}

/// Returns the seed corpus.
pub fn generate_seeds() -> Vec<Vec<u8>> {
    [
        "yyyy-MM-dd HH:mm:ss\n2025-01-31 17:45:00",
        "yyyyMMddHHmmssSSS\n20250131174500123",
        "EEE, d MMM yy hh:mm a Z\nFri, 31 Jan 25 05:45 PM +0200",
        "EEEE MMMM dd uuuu\nFriday January 31 2025",
        "yyyy年M月d日'T'H''m''s.SSSSSSXXX\n2025年1月31日T7'5'0.000001Z",
        "dd/MM/yyyy\n2025-01-31",
    ]
    .map(|text| [&1_738_345_500_123_457_i64.to_le_bytes(), text.as_bytes()].concat())
    .into()
}
