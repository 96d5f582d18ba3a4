//! Compares the parsing of whole columns with the general parser's result for each field.

use fastrand::Rng;
use tunnel_types::{Column, Value};

use super::{ColumnInput, parse_column};
use crate::input::context::ReadContext;
use crate::input::text::fast_parsers::WINDOW_BYTES;
use crate::input::text::fixtures::build_syntax;
use crate::input::text::syntax::FieldSyntax;

fn assert_column_matches_general_parser(fields: &[String], type_name: &str, syntax: &FieldSyntax) {
    let mut text = Vec::new();
    let mut spans = Vec::new();
    for field in fields {
        spans.push((text.len() as u32, (text.len() + field.len()) as u32));
        text.extend(field.bytes().chain(*b",1"));
    }
    text.resize(text.len() + WINDOW_BYTES, 0);
    let column = Column::new("c", type_name.parse().unwrap());
    let context = ReadContext {
        max_bad_records: fields.len(),
        ..ReadContext::default()
    };
    let input = ColumnInput {
        text: &text,
        spans: &spans,
        syntax,
        context: &context,
        column: &column,
        is_partition: false,
    };
    let parsed = parse_column(input).unwrap();
    for (row, field) in fields.iter().enumerate() {
        let is_accepted = parsed
            .rejected_rows
            .iter()
            .all(|(rejected_row, _)| *rejected_row != row);
        let actual = is_accepted.then(|| Value::from_array(&parsed.array, row, &column.data_type));
        let expected = syntax.parse_value(field, &column.data_type).ok();
        // Compared as text, because -0.0 equals 0.0.
        assert_eq!(
            format!("{actual:?}"),
            format!("{expected:?}"),
            "{field:?} as {type_name}"
        );
    }
}

/// Returns one of `templates` with a random digit for each 9. With probability
/// 1 / `mutation_odds`, it is then truncated or has one character replaced.
fn generate_field(rng: &mut Rng, templates: &[&str], mutation_odds: u8) -> String {
    let template = rng.choice(templates).unwrap().chars();
    let mut field: Vec<_> = template
        .map(|character| {
            if character == '9' {
                rng.digit(10)
            } else {
                character
            }
        })
        .collect();
    if !field.is_empty() && rng.u8(..mutation_odds) == 0 {
        let index = rng.usize(..field.len());
        if rng.bool() {
            field[index] = rng
                .choice(['-', '.', '0', '/', ':', ' ', '"', 'e', 'é'])
                .unwrap();
        } else {
            field.truncate(index);
        }
    }
    field.into_iter().collect()
}

#[test]
fn scalar_column_matches_general_parser() {
    let numbers = [
        "",
        "9",
        "-9",
        "99",
        "9.9",
        "-9.99",
        "0.999",
        "-0",
        "99999999",
        "999999.999",
        "-9999999999",
        "9.99999999999999",
        "9999999999999999",
        "-999999999999999",
        "99999999999999999",
        "\"99\"",
    ];
    let dates = ["", "9999-09-19", "9900-02-29", "2099-19-39", "0000-01-01"];
    let booleans = ["", "t", "f", "9", "true", "\"f\""];
    let timestamps = [
        "2099-09-19 19:59:59+00",
        "2099-09-19T19:59:59.999+09:00",
        "2099-09-19 19:59:59.999999900",
    ];
    let strings = [
        "",
        "a9",
        "\"\"",
        "\"a,9\"",
        "\"a\"\"9\"",
        &"é9".repeat(16),
        &format!("\"{}\"", "ab9".repeat(22)),
    ];
    let syntax = FieldSyntax {
        null_indicators: vec![String::new()],
        ..build_syntax(",", "\n", None)
    };
    for seed in 0..400 {
        let mut rng = Rng::with_seed(seed);
        for (type_name, templates) in [
            ("TINYINT", &numbers[..]),
            ("INT", &numbers),
            ("BIGINT", &numbers),
            ("DOUBLE", &numbers),
            ("DECIMAL(9,2)", &numbers),
            ("DECIMAL(38,18)", &numbers),
            ("BOOLEAN", &booleans),
            ("DATE", &dates),
            ("TIMESTAMP", &timestamps),
            ("STRING", &strings),
            ("VARCHAR(3)", &strings),
        ] {
            // One out-of-range value sends its whole chunk to the next tier, so a column must have
            // few templates to exercise the first tier.
            let templates: Vec<_> = (0..rng.u8(1..4))
                .map(|_| *rng.choice(templates).unwrap())
                .collect();
            let fields: Vec<_> = (0..rng.u8(..140))
                .map(|_| generate_field(&mut rng, &templates, 4))
                .collect();
            assert_column_matches_general_parser(&fields, type_name, &syntax);
        }
    }
}

/// Returns up to 40 of `fragments` between quotes, so that they fall at every offset of a window.
fn generate_quoted_field(rng: &mut Rng, fragments: &[&str]) -> String {
    let content: String = (0..rng.u8(..40))
        .map(|_| match rng.u8(..3) {
            0 => "a".repeat(rng.usize(..80)),
            _ => (*rng.choice(fragments).unwrap()).to_owned(),
        })
        .collect();
    format!("\"{content}\"")
}

#[test]
fn quoted_text_column_matches_general_parser() {
    let csv_syntax = build_syntax(",", "\n", None);
    let json_syntax = FieldSyntax {
        is_json: true,
        ..build_syntax("", "\n", None)
    };
    let csv_fragments = ["\"\"", "数据", "\n", ",", "\\", "\""];
    let json_fragments = [
        r#"\""#,
        r"\\",
        r"\n",
        "数据",
        r"\u00e9",
        r"\ud83d\ude00",
        r"\ud83d",
    ];
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        for (syntax, fragments) in [
            (&csv_syntax, &csv_fragments[..]),
            (&json_syntax, &json_fragments),
        ] {
            // The last fragment makes most fields invalid.
            let fragments = &fragments[..fragments.len() - usize::from(rng.bool())];
            let fields: Vec<_> = (0..20)
                .map(|_| generate_quoted_field(&mut rng, fragments))
                .collect();
            assert_column_matches_general_parser(&fields, "STRING", syntax);
        }
    }
}

#[test]
fn nested_json_column_matches_general_parser() {
    let syntax = FieldSyntax {
        is_json: true,
        ..build_syntax("", "\n", None)
    };
    let cases: [(&str, &[&str]); 4] = [
        (
            "ARRAY<INT>",
            &[
                "[]",
                "[ 19 , null,-29]",
                r#"["19"]"#,
                r#"[""]"#,
                "[1.9]",
                r#""[19]""#,
                "{}",
            ],
        ),
        (
            "ARRAY<ARRAY<STRING>>",
            &[
                r#"[["a,9",""],null,[]]"#,
                r#"[["\"]\n", 19, {"a":[1]}]]"#,
                "[19]",
            ],
        ),
        (
            "MAP<INT,DOUBLE>",
            &[
                "{}",
                r#"{"19":1.9, "329" : null}"#,
                r#"{"":1e9}"#,
                r#"{"x":1}"#,
            ],
        ),
        (
            "STRUCT<a:INT,b:ARRAY<DATE>>",
            &[
                "{}",
                r#"{"a":19,"b":["2099-01-19"]}"#,
                r#"{"b":null, "a":1}"#,
                r#"{"A":1}"#,
                r#"{"a":null,"a":2}"#,
                r#"{"c":1}"#,
            ],
        ),
    ];
    let is_json_value = |field: &String| {
        serde_json::from_str::<serde::de::IgnoredAny>(field).is_ok() && field.trim() == field
    };
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        for (type_name, templates) in cases {
            let fields: Vec<_> = (0..rng.u8(..4))
                .map(|_| generate_field(&mut rng, templates, 10))
                .filter(is_json_value)
                .collect();
            assert_column_matches_general_parser(&fields, type_name, &syntax);
        }
    }
}
