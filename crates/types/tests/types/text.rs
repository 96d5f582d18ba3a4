//! The text form of values.

use fastrand::Rng;
use tunnel_types::testing::{generate_type, generate_value};
use tunnel_types::text::{
    self, BinaryEncoding, DatePattern, DecimalSeparator, EpochUnit, RepeatedHour, TextFormat,
};
use tunnel_types::{Type, Value, calendar};

/// Parses `text`, and returns the value's default text, or the reason why it is rejected.
fn reformat_text(text: &str, data_type: &str, format: &TextFormat) -> String {
    let data_type: Type = data_type.parse().unwrap();
    match text::parse_value(text, &data_type, format) {
        Ok(value) => text::format_value(&value, &data_type),
        Err(reason) => reason,
    }
}

fn build_pattern_format(pattern: &str) -> TextFormat {
    TextFormat {
        date_patterns: vec![pattern.parse().unwrap()],
        ..TextFormat::default()
    }
}

#[test]
fn values_round_trip_through_text() {
    let default_format = TextFormat::default();
    let custom_format = TextFormat {
        decimal_separator: DecimalSeparator::Explicit(b','),
        time_zone: Some("Asia/Kolkata".parse().unwrap()),
        exponential: true,
        binary_encoding: Some(BinaryEncoding::Base64),
        ..TextFormat::default()
    };
    for seed in 0..20_000 {
        let format = if seed % 4 == 0 {
            &custom_format
        } else {
            &default_format
        };
        let mut rng = Rng::with_seed(seed);
        let data_type = generate_type(&mut rng, 2);
        let value = generate_value(&mut rng, &data_type, 20);
        let mut output = Vec::new();
        text::write_value(&mut output, &value, &data_type, format);
        let text = String::from_utf8(output).unwrap();
        // Unlike `==`, the `Debug` output distinguishes -0 from 0, and makes NaN equal to itself.
        assert_eq!(
            format!("{:?}", text::parse_value(&text, &data_type, format)),
            format!("{:?}", Ok::<_, String>(value)),
            "{data_type} as {text}"
        );
    }
}

#[test]
fn doubles_are_formatted_with_the_fewest_digits() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..50_000 {
        let value @ Value::Float(float) = generate_value(&mut rng, &Type::Double, 0) else {
            panic!("expected a float");
        };
        let actual = text::format_value(&value, &Type::Double);
        let expected = float.to_string();
        assert_eq!(
            actual.trim_end_matches(".0").len(),
            expected.len(),
            "{actual} for {expected}"
        );
    }
}

#[test]
fn calendar_agrees_with_jiff() {
    let mut date = jiff::civil::date(1, 1, 1);
    for days in calendar::DAY_RANGE.step_by(13) {
        assert_eq!(
            text::format_value(&Value::Int(days), &Type::Date),
            date.to_string()
        );
        assert_eq!(
            calendar::days_from_civil(date.year() as u32, date.month() as u32, date.day() as u32),
            Some(days)
        );
        date = date.saturating_add(jiff::Span::new().days(13));
    }
}

#[test]
fn unambiguous_text_is_parsed_and_other_text_is_rejected_with_a_reason() {
    for (text, data_type, expected) in [
        (" +42 ", "INT", "42"),
        ("5.0", "INT", "5"),
        ("1e3", "INT", "1000"),
        ("4.6", "INT", "has a fraction"),
        ("128", "TINYINT", "outside the range"),
        ("1,234,567.5", "DECIMAL(9,2)", "1234567.50"),
        ("1,234", "BIGINT", "`decimal_separator="),
        ("1.005", "DECIMAL(5,2)", "more digits after the point"),
        ("1e400", "DOUBLE", "too large"),
        ("1e-400", "DOUBLE", "too small"),
        ("Yes", "BOOLEAN", "true"),
        ("maybe", "BOOLEAN", "is not BOOLEAN"),
        ("2025/2/3", "DATE", "2025-02-03"),
        ("03.02.2025", "DATE", "2025-02-03"),
        ("3 Feb 2025", "DATE", "2025-02-03"),
        ("February 3, 2025", "DATE", "2025-02-03"),
        ("2025年2月3日", "DATE", "2025-02-03"),
        ("25/04/2025", "DATE", "2025-04-25"),
        ("04/05/2025", "DATE", "`date_format_pattern="),
        ("2025-02-29", "DATE", "not in the calendar"),
        ("2025-02-03 17:45:00", "DATE", "has a time of day"),
        ("4/25/2025 1:05 PM", "DATETIME", "2025-04-25 13:05:00"),
        (
            "2025-02-03T00:00:00.123456000",
            "DATETIME",
            "2025-02-03 00:00:00.123456",
        ),
        ("2025-02-03T00:00:00.1234567", "DATETIME", "finer than"),
        ("2025-02-03 10:00:00+02", "DATETIME", "has a time zone"),
        (
            "2025-02-03 10:00:00+0530",
            "TIMESTAMP",
            "2025-02-03 04:30:00Z",
        ),
    ] {
        let actual = reformat_text(text, data_type, &TextFormat::default());
        assert!(
            actual == expected || expected.len() > 6 && actual.contains(expected),
            "{text} as {data_type} returned {actual}"
        );
    }
}

#[test]
fn pattern_accepts_only_matching_or_iso_text() {
    let day_first = build_pattern_format("dd/MM/yyyy");
    assert_eq!(
        reformat_text("04/05/2025", "DATE", &day_first),
        "2025-05-04"
    );
    assert_eq!(
        reformat_text("2025-04-05", "DATE", &day_first),
        "2025-04-05"
    );
    assert!(reformat_text("04/25/2025", "DATE", &day_first).contains("not in the calendar"));

    let undelimited = build_pattern_format("yyyyMMddHHmmssSSS");
    assert_eq!(
        reformat_text("20250405010203456", "DATETIME", &undelimited),
        "2025-04-05 01:02:03.456"
    );
    let with_literals = build_pattern_format("MMM d ''yy 'at' hh:mm a");
    assert_eq!(
        reformat_text("Apr 5 '25 at 12:30 AM", "DATETIME", &with_literals),
        "2025-04-05 00:30:00"
    );
}

#[test]
fn dates_round_trip_through_patterns() {
    let date = text::parse_value("2025-01-11", &Type::Date, &TextFormat::default()).unwrap();
    for (pattern, expected) in [
        ("yyyyMd", "20250111"),
        ("M/d/yyyy", "1/11/2025"),
        ("yyyy-dd-MM ", "2025-11-01 "),
    ] {
        let format = build_pattern_format(pattern);
        let mut output = Vec::new();
        text::write_value(&mut output, &date, &Type::Date, &format);
        assert_eq!(output, expected.as_bytes());
        assert_eq!(
            text::parse_value(expected, &Type::Date, &format).unwrap(),
            date
        );
    }
}

#[test]
fn incomplete_or_ambiguous_patterns_are_rejected() {
    for (pattern, expected_message) in [
        ("yyyy-mm-dd", "mm is the minute"),
        ("XXXyyyyMMdd", "a number after its zone"),
        ("yyyyMMdd'T", "unclosed single quote"),
        ("yyyyMMdd hh", "no AM or PM"),
    ] {
        let error = pattern.parse::<DatePattern>().unwrap_err();
        assert!(error.message().contains(expected_message), "{error}");
    }
}

/// Asserts that each text is parsed as the expected text, or rejected with a reason that contains it.
fn assert_reformatted(format: &TextFormat, cases: &[(&str, &str, &str)]) {
    for &(text, data_type, expected) in cases {
        let actual = reformat_text(text, data_type, format);
        let is_reason = expected.contains(char::is_lowercase);
        assert!(
            actual == expected || is_reason && actual.contains(expected),
            "{text} as {data_type} returned {actual}"
        );
    }
}

#[test]
fn several_patterns_must_agree_on_a_value() {
    let patterns = ["dd/MM/yyyy", "MM/dd/yyyy", "dd-MMM-yyyy HH.mm"];
    let format = TextFormat {
        date_patterns: patterns.map(|pattern| pattern.parse().unwrap()).into(),
        ..TextFormat::default()
    };
    assert_reformatted(
        &format,
        &[
            ("13/01/2025", "DATE", "2025-01-13"),
            ("01/14/2025", "DATE", "2025-01-14"),
            ("05/05/2025", "DATE", "2025-05-05"),
            ("04/05/2025", "DATE", "matches several"),
            ("31-JAN-2025 17.45", "DATETIME", "2025-01-31 17:45:00"),
        ],
    );
}

#[test]
fn two_digit_year_in_the_future_needs_a_pivot() {
    let mut format = build_pattern_format("dd-MMM-yy");
    assert_reformatted(
        &format,
        &[
            ("09-JUL-18", "DATE", "2018-07-09"),
            ("09-JUL-69", "DATE", "1969-07-09"),
            ("17-NOV-68", "DATE", "1968 or 2068; set `year_pivot`"),
        ],
    );
    format.year_pivot = Some(2049);
    assert_reformatted(
        &format,
        &[
            ("17-NOV-49", "DATE", "2049-11-17"),
            ("17-NOV-50", "DATE", "1950-11-17"),
        ],
    );
    format.year_pivot = Some(49);
    assert!(format.validate().is_err());
}

#[test]
fn repeated_hour_needs_a_choice() {
    for (repeated_hour, expected) in [
        (None, "`repeated_hour=later`"),
        (Some(RepeatedHour::Earlier), "2025-10-26 00:30:00Z"),
        (Some(RepeatedHour::Later), "2025-10-26 01:30:00Z"),
    ] {
        let format = TextFormat {
            time_zone: Some("Europe/Berlin".parse().unwrap()),
            repeated_hour,
            ..TextFormat::default()
        };
        assert_reformatted(&format, &[("2025-10-26 02:30:00", "TIMESTAMP", expected)]);
    }
}

#[test]
fn epoch_numbers_need_a_unit() {
    let mut format = TextFormat::default();
    assert_reformatted(&format, &[("1738345500", "TIMESTAMP", "`epoch_unit`")]);
    format.epoch_unit = Some(EpochUnit::Seconds);
    assert_reformatted(
        &format,
        &[
            ("1738345500.25", "TIMESTAMP", "2025-01-31 17:45:00.250Z"),
            ("20250131", "DATETIME", "1970-08-23 09:02:11"),
            ("20250131", "DATE", "2025-01-31"),
            ("-86400", "DATE", "1969-12-31"),
            ("86400000", "DATE", "1972-09-27"),
            ("2025-01-31 17:45:00", "DATETIME", "2025-01-31 17:45:00"),
            ("1738345500000", "TIMESTAMP", "check the unit"),
            ("0.0000001", "TIMESTAMP", "`truncate_to_microseconds`"),
        ],
    );
    format.truncate_to_microseconds = true;
    assert_reformatted(
        &format,
        &[
            ("0.0000019", "DATETIME", "1970-01-01 00:00:00.000001"),
            (
                "1969-12-31 23:59:59.9999999",
                "DATETIME",
                "1969-12-31 23:59:59.999999",
            ),
        ],
    );
}

#[test]
fn accounting_numbers_need_the_option() {
    let mut format = TextFormat::default();
    assert_reformatted(&format, &[("$1,234.50", "DECIMAL(9,2)", "`dialect=excel`")]);
    format.accounting_numbers = true;
    assert_reformatted(
        &format,
        &[
            ("$1,234.50", "DECIMAL(9,2)", "1234.50"),
            ("(33.52)", "DOUBLE", "-33.52"),
            ("12.5%", "DOUBLE", "is not DOUBLE"),
        ],
    );
}

#[test]
fn lossless_numbers_reject_what_inference_would_keep_as_text() {
    let format = TextFormat {
        lossless_numbers: true,
        ..TextFormat::default()
    };
    assert_reformatted(
        &format,
        &[
            ("02134", "BIGINT", "a leading zero"),
            ("+4930123", "DOUBLE", "a plus sign"),
            ("12E3", "BIGINT", "the letter E"),
            ("9007199254740993", "DOUBLE", "too many digits"),
            (r#"["007"]"#, "ARRAY<BIGINT>", "a leading zero"),
            ("42.0", "BIGINT", "42"),
            ("1e+05", "BIGINT", "100000"),
            ("0.10000000000000001", "DOUBLE", "0.1"),
        ],
    );
}
