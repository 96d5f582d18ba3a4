//! Text encodings of the values that are hashed into resume fingerprints.
//!
//! Journals and open sessions store those hashes, so the output of every function here is a stored
//! format. It resembles Rust's `Debug` syntax, but must not follow renamed or added fields.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::format::Format;
use crate::text_options::TextOptions;

/// Encodes the options that determine how input files are parsed.
pub fn encode_read_options(format: Option<Format>, text_options: &TextOptions) -> String {
    // No `..`: adding a field must force a decision about its fingerprint.
    let TextOptions {
        field_delimiter,
        record_delimiter,
        quote,
        escape,
        ambiguous_quoting,
        header,
        skip_lines,
        names,
        null_indicators,
        charset,
        skip_empty_rows,
        value_format,
        dialect,
        comment,
        skip_footer,
        sheet,
    } = text_options;
    let fields = [
        ("field_delimiter", encode_optional_string(field_delimiter)),
        ("record_delimiter", encode_optional_string(record_delimiter)),
        ("quote", encode_option(quote.map(encode_option))),
        ("escape", encode_option(escape.map(encode_option))),
        ("quotes_unsettled", ambiguous_quoting.to_string()),
        ("header", encode_option(*header)),
        ("skip_lines", skip_lines.to_string()),
        ("names", encode_list(names, |name| encode_string(name))),
        (
            "null_indicators",
            encode_list(null_indicators, |text| encode_string(text)),
        ),
        ("charset", encode_optional_string(charset)),
        ("skip_empty_rows", skip_empty_rows.to_string()),
        ("values", value_format.to_fingerprint_text()),
    ];
    // These appear only if they are set, so that the text without them stays the same.
    let optional_fields = [
        dialect.map(|dialect| ("dialect", dialect.to_string())),
        comment
            .as_deref()
            .map(|prefix| ("comment", encode_string(prefix))),
        (*skip_footer > 0).then(|| ("skip_footer", skip_footer.to_string())),
        sheet.as_deref().map(|name| ("sheet", encode_string(name))),
    ];
    let fields: Vec<_> = fields
        .into_iter()
        .chain(optional_fields.into_iter().flatten())
        .map(|(key, value)| format!("{key}: {value}"))
        .collect();
    let format = encode_option(format.map(encode_format));
    format!("{format} TextOptions {{ {} }}", fields.join(", "))
}

/// Encodes the partition values of one source.
pub fn encode_partition_values(values: &[(String, Option<String>)]) -> String {
    encode_list(values, |(name, value)| {
        format!(
            "({}, {})",
            encode_string(name),
            encode_optional_string(value)
        )
    })
}

/// Encodes `text` as a double-quoted string with backslash escapes.
pub fn encode_string(text: &str) -> String {
    encode_bytes(text.as_bytes())
}

/// Encodes `path` like a string. Each byte that is not valid UTF-8 becomes `\xNN`.
pub(crate) fn encode_path(path: &Path) -> String {
    encode_bytes(path.as_os_str().as_bytes())
}

fn encode_bytes(bytes: &[u8]) -> String {
    let mut encoded = String::from('"');
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\'' => encoded.push(character),
                _ => encoded.extend(character.escape_debug()),
            }
        }
        encoded.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02X}")));
    }
    encoded.push('"');
    encoded
}

fn encode_format(format: Format) -> &'static str {
    match format {
        Format::Csv => "Csv",
        Format::Tsv => "Tsv",
        Format::Text => "Text",
        Format::JsonLines => "JsonLines",
        Format::Parquet => "Parquet",
        Format::Arrow => "Arrow",
        Format::ArrowStream => "ArrowStream",
        Format::Avro => "Avro",
        Format::Xlsx => "Xlsx",
    }
}

fn encode_option(value: Option<impl std::fmt::Display>) -> String {
    value.map_or_else(|| "None".into(), |value| format!("Some({value})"))
}

fn encode_optional_string(text: &Option<String>) -> String {
    encode_option(text.as_deref().map(encode_string))
}

fn encode_list<T>(items: &[T], encode_item: impl Fn(&T) -> String) -> String {
    let items: Vec<_> = items.iter().map(encode_item).collect();
    format!("[{}]", items.join(", "))
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use tunnel_types::text::{DecimalSeparator, TextFormat};

    use super::*;

    #[test]
    fn default_options_have_a_fixed_encoding() {
        assert_eq!(
            encode_read_options(None, &TextOptions::default()),
            "None TextOptions { field_delimiter: None, record_delimiter: None, quote: None, \
             escape: None, quotes_unsettled: false, header: None, skip_lines: 0, names: [], \
             null_indicators: [], charset: None, skip_empty_rows: false, values: TextFormat { \
             decimal_mark: Point, date_pattern: None, zone: None, exponential: false } }"
        );
    }

    #[test]
    fn every_option_has_a_fixed_encoding() {
        let options = TextOptions {
            field_delimiter: Some("\t§".into()),
            record_delimiter: Some("\r\n".into()),
            quote: Some(Some(b'\'')),
            escape: Some(None),
            ambiguous_quoting: true,
            header: Some(false),
            skip_lines: 2,
            names: vec!["it's".into(), "\"b\"".into()],
            null_indicators: vec!["\\N".into()],
            charset: Some("gbk".into()),
            skip_empty_rows: true,
            value_format: TextFormat {
                decimal_separator: DecimalSeparator::Explicit(b','),
                date_patterns: vec!["dd/MM/yyyy".parse().unwrap()],
                time_zone: Some("+08:00".parse().unwrap()),
                exponential: true,
                ..TextFormat::default()
            },
            ..TextOptions::default()
        };
        let expected = concat!(
            r#"Some(JsonLines) TextOptions { field_delimiter: Some("\t§"), "#,
            r#"record_delimiter: Some("\r\n"), quote: Some(Some(39)), escape: Some(None), "#,
            r#"quotes_unsettled: true, header: Some(false), skip_lines: 2, "#,
            r#"names: ["it's", "\"b\""], null_indicators: ["\\N"], charset: Some("gbk"), "#,
            "skip_empty_rows: true, values: TextFormat { decimal_mark: Given(44), ",
            "date_pattern: Some(Pattern([Field('d', 2), Literal('/'), Field('M', 2), ",
            "Literal('/'), Field('y', 4)])), zone: Some(+08:00), exponential: true } }",
        );
        assert_eq!(
            encode_read_options(Some(Format::JsonLines), &options),
            expected
        );
    }

    #[test]
    fn optional_options_have_a_fixed_encoding() {
        let options = TextOptions {
            dialect: Some("postgres-csv".parse().unwrap()),
            comment: Some("#".into()),
            skip_footer: 2,
            sheet: Some("Q1".into()),
            ..TextOptions::default()
        };
        let encoding = encode_read_options(Some(Format::Xlsx), &options);
        assert!(encoding.starts_with("Some(Xlsx) "), "{encoding}");
        let expected = r##"}, dialect: postgres-csv, comment: "#", skip_footer: 2, sheet: "Q1" }"##;
        assert!(encoding.ends_with(expected), "{encoding}");
    }

    #[test]
    fn formats_have_a_fixed_encoding() {
        let names = ["csv", "tsv", "text", "jsonl", "parquet", "arrow", "arrows"];
        assert_eq!(
            names.map(|name| encode_format(name.parse().unwrap())),
            [
                "Csv",
                "Tsv",
                "Text",
                "JsonLines",
                "Parquet",
                "Arrow",
                "ArrowStream"
            ]
        );
    }

    #[test]
    fn partition_values_and_paths_have_a_fixed_encoding() {
        let values = [
            ("day".into(), Some("\0\u{1}e\u{301}北".into())),
            ("p".into(), None),
        ];
        assert_eq!(
            encode_partition_values(&values),
            r#"[("day", Some("\0\u{1}e\u{301}北")), ("p", None)]"#
        );
        let path = Path::new(OsStr::from_bytes(b"/it's/\"\xff.csv"));
        assert_eq!(encode_path(path), r#""/it's/\"\xFF.csv""#);
    }
}
