//! Compares the scanner with the `csv` crate and with known fields, at every read size.

use fastrand::Rng;

use super::{DelimiterIndex, find_complete_records_end};
use crate::dialect::EscapeStyle;
use crate::input::text::fixtures::build_syntax;
use crate::input::text::syntax::FieldSyntax;

/// Returns the decoded records when `text` is read `read_bytes` at a time, and each segment is
/// scanned independently.
fn scan_in_segments(text: &str, syntax: &FieldSyntax, read_bytes: usize) -> Vec<Vec<String>> {
    let mut start = 0;
    let mut end = 0;
    let mut records = Vec::new();
    while start < text.len() {
        end = text.len().min(end + read_bytes);
        let segment_bytes = if end == text.len() {
            end - start
        } else {
            find_complete_records_end(&text.as_bytes()[start..end], &syntax.dialect).unwrap_or(0)
        };
        let segment = &text[start..start + segment_bytes];
        let index = DelimiterIndex::new(segment.as_bytes(), &syntax.dialect);
        assert!(!index.has_unclosed_quote);
        for record in &index.records {
            let decode_field = |field_index| {
                let (field_start, field_end) = index.get_span(record, field_index);
                let field = &segment[field_start as usize..field_end as usize];
                syntax.decode_field(field).unwrap().unwrap().into_owned()
            };
            records.push((0..record.field_count).map(decode_field).collect());
        }
        start += segment.len();
    }
    records
}

fn generate_text(rng: &mut Rng, alphabet: &str) -> String {
    let alphabet: Vec<_> = alphabet.chars().collect();
    let max_length = if rng.u8(..12) == 0 { 90 } else { 6 };
    (0..rng.u8(..max_length))
        .map(|_| rng.choice(&alphabet).unwrap())
        .collect()
}

#[test]
fn scanner_matches_csv_crate_at_every_read_size() {
    let syntax = build_syntax(",", "\n", None);
    for seed in 0..120 {
        let mut rng = Rng::with_seed(seed);
        let line_end = rng.choice(["\n", "\r\n"]).unwrap();
        let unquoted_alphabet = if seed % 2 == 0 { "ab é" } else { "ab é\"" };
        let mut text = String::new();
        for _ in 0..rng.u8(1..12) {
            let generate_field = |_| {
                if rng.bool() {
                    let value = generate_text(&mut rng, "a,\"\n\r北");
                    format!("\"{}\"", value.replace('"', "\"\""))
                } else {
                    generate_text(&mut rng, unquoted_alphabet)
                        .trim_start_matches('"')
                        .to_owned()
                }
            };
            let fields: Vec<_> = (0..3).map(generate_field).collect();
            text += &(fields.join(",") + line_end);
        }
        if seed % 3 == 0 {
            text.truncate(text.len() - line_end.len());
        }
        let mut reader = csv::ReaderBuilder::new()
            .has_headers(false)
            .from_reader(text.as_bytes());
        let expected: Vec<Vec<_>> = reader
            .records()
            .map(|record| record.unwrap().iter().map(String::from).collect())
            .collect();
        for read_bytes in 1..=text.len() {
            assert_eq!(
                scan_in_segments(&text, &syntax, read_bytes),
                expected,
                "seed {seed}, {read_bytes} bytes at a time"
            );
        }
    }
}

#[test]
fn quoted_line_ends_and_data_quotes_do_not_move_record_boundaries() {
    let quoted_records = "1,\"top\n7,decoy\n8,decoy\"\n2,plain\n3,\"q\"\"\n9,z\"\n";
    let inch_marks = "1,pipe 3\" wide\n2,\"two\nlines\"\n3,rod 5\" long\n4,nut\n";
    let syntax = build_syntax(",", "\n", None);
    for (text, values) in [
        (
            quoted_records,
            &["top\n7,decoy\n8,decoy", "plain", "q\"\n9,z"][..],
        ),
        (
            inch_marks,
            &["pipe 3\" wide", "two\nlines", "rod 5\" long", "nut"],
        ),
    ] {
        let expected: Vec<_> = values
            .iter()
            .enumerate()
            .map(|(row, value)| vec![(row + 1).to_string(), value.to_string()])
            .collect();
        for read_bytes in 1..=text.len() {
            assert_eq!(scan_in_segments(text, &syntax, read_bytes), expected);
        }
    }
}

#[test]
fn multi_byte_delimiters_and_escapes_round_trip_at_every_read_size() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let (field_delimiter, record_delimiter) = rng
            .choice([("||", "\n"), ("|", "|$"), ("§", "$$"), (",", "\n")])
            .unwrap();
        let escape = rng.bool().then_some(b'\\');
        let rows: Vec<Vec<_>> = (0..5)
            .map(|_| {
                (0..3)
                    .map(|_| generate_text(&mut rng, "a|$§\"\\\n,"))
                    .collect()
            })
            .collect();
        let format_field = |value: &String| match escape {
            _ if value.chars().all(|character| character == 'a') => value.clone(),
            Some(_) => format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"")),
            None => format!("\"{}\"", value.replace('"', "\"\"")),
        };
        let format_record = |row: &Vec<String>| {
            let fields: Vec<_> = row.iter().map(format_field).collect();
            fields.join(field_delimiter) + record_delimiter
        };
        let text: String = rows.iter().map(format_record).collect();
        let syntax = build_syntax(field_delimiter, record_delimiter, escape);
        for read_bytes in 1..=text.len() {
            assert_eq!(
                scan_in_segments(&text, &syntax, read_bytes),
                rows,
                "seed {seed}"
            );
        }
    }
}

#[test]
fn masks_and_state_machine_agree_on_escapes() {
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let mut dialect = build_syntax(",", "\n", Some(b'\\')).dialect;
        dialect.has_bare_quotes = false;
        dialect.escape_style = rng
            .choice([EscapeStyle::Quoted, EscapeStyle::Mysql])
            .unwrap();
        dialect.quote = rng.bool().then_some(b'"');
        let fragments = ["a", ",", "\n", "\\", "\\\\", ",\"a,\\\"\n\\\\\","];
        let text: String = (0..rng.u8(..80))
            .filter_map(|_| rng.choice(fragments))
            .collect();
        let list_records = |index: DelimiterIndex| -> Vec<_> {
            let records = index.records.iter();
            records
                .map(|record| (record.start, record.field_count))
                .collect()
        };
        let expected = list_records(DelimiterIndex::new(text.as_bytes(), &dialect));
        // A comment sends the text to the state machine.
        dialect.comment_prefix = Some(b"#".into());
        let index = DelimiterIndex::new(format!("#,\"\\\n{text}").as_bytes(), &dialect);
        let actual: Vec<_> = list_records(index)[1..]
            .iter()
            .map(|&(start, field_count)| (start - 5, field_count))
            .collect();
        assert_eq!(actual, expected, "seed {seed}");
    }
}
