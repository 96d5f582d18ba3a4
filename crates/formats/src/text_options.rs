//! The options of text formats, and their validation.

use encoding_rs::Encoding;
use tunnel_types::text::{DecimalSeparator, TextFormat};
use tunnel_types::{Result, bail, error, quote_text};

use crate::dialect::{BinarySyntax, Dialect, DialectSettings};
use crate::format::Format;

const MAX_DELIMITER_BYTES: usize = 64;

/// Options for reading and writing text. An upload detects the options that are unset.
#[derive(Clone, Debug, Default)]
pub struct TextOptions {
    /// The system whose conventions apply wherever another option is unset. Without one, an upload
    /// rejects a file that has clear signs of another system's NULL marker, escapes or quoting.
    pub dialect: Option<Dialect>,
    /// The string between the fields of a record.
    pub field_delimiter: Option<String>,
    /// The string after each record.
    pub record_delimiter: Option<String>,
    /// The quote character, `"` by default. `Some(None)` disables quoting.
    pub quote: Option<Option<u8>>,
    /// The character before a quote inside a value. By default, the quote is doubled.
    /// `Some(None)` means that such a quote is neither escaped nor doubled.
    pub escape: Option<Option<u8>>,
    /// Whether the delimiters were set with MaxCompute's options. A leading quote in plain text may
    /// then be data or CSV quoting, so it is rejected unless `quote` is set.
    pub ambiguous_quoting: bool,
    /// Whether the first line holds column names.
    pub header: Option<bool>,
    /// The number of lines to skip at the start of each input file.
    pub skip_lines: usize,
    /// The number of lines, blank ones too, to skip at the end of each input file.
    pub skip_footer: usize,
    /// The prefix of the input lines that are comments.
    pub comment: Option<String>,
    /// The name of the sheet of a workbook, to read or to write.
    pub sheet: Option<String>,
    /// Field names, which replace those of the header.
    pub names: Vec<String>,
    /// The unquoted fields that mean NULL. By default, the empty field.
    pub null_indicators: Vec<String>,
    /// A WHATWG encoding label, such as `gbk` or `windows-1252`. The default is UTF-8, and a
    /// byte-order mark takes precedence.
    pub charset: Option<String>,
    /// Whether to skip records whose fields are all empty. Otherwise they are rows of NULLs.
    pub skip_empty_rows: bool,
    /// The text representation of numbers, dates and times.
    pub value_format: TextFormat,
}

impl TextOptions {
    /// Parses a user's value for `quote` or `escape`. `none` and the empty string return `None`.
    ///
    /// # Errors
    ///
    /// `Invalid` unless `text` is one ASCII character other than a letter, a digit, CR or LF.
    pub fn parse_quote_char(text: &str) -> Result<Option<u8>> {
        match text.as_bytes() {
            [] | b"none" => Ok(None),
            &[byte] if is_valid_quote_char(byte) => Ok(Some(byte)),
            _ => bail!(
                Invalid,
                "expected none, or one ASCII character other than a letter, a digit or a line \
                 break, but got {}",
                quote_text(text)
            ),
        }
    }

    /// Parses a user's value for the decimal separator.
    ///
    /// # Errors
    ///
    /// `Invalid` unless `text` is `.` or `,`.
    pub fn parse_decimal_separator(text: &str) -> Result<DecimalSeparator> {
        match text.as_bytes() {
            &[byte @ (b'.' | b',')] => Ok(DecimalSeparator::Explicit(byte)),
            _ => bail!(
                Invalid,
                r#"expected "." or ",", but got {}"#,
                quote_text(text)
            ),
        }
    }

    /// Returns the encoding that `charset` names, or UTF-8 if it is unset.
    ///
    /// # Errors
    ///
    /// `Invalid` if `charset` is not a WHATWG encoding label.
    pub fn resolve_encoding(&self) -> Result<&'static Encoding> {
        let Some(label) = &self.charset else {
            return Ok(encoding_rs::UTF_8);
        };
        Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
            error!(
                Invalid,
                "there is no charset {}; use a name such as utf-8, utf-16le, gbk, shift_jis or \
                 windows-1252",
                quote_text(label)
            )
        })
    }

    /// Checks that the options describe text that can be parsed unambiguously.
    ///
    /// # Errors
    ///
    /// `Invalid` if the quote, the escape, the decimal separator, a delimiter, the comment prefix or
    /// the charset is not allowed, or if the field delimiter contains the record delimiter.
    pub fn validate(&self) -> Result<()> {
        self.validate_characters()?;
        let (_, options) = self.apply_dialect(Format::Csv);
        options.validate_delimiter("field_delimiter", options.field_delimiter.as_deref())?;
        options.validate_delimiter("record_delimiter", options.record_delimiter.as_deref())?;
        options.validate_delimiters_are_distinct()?;
        options.validate_comment()?;
        self.resolve_encoding()?;
        self.value_format.validate()?;
        Ok(())
    }

    /// Returns the settings of the dialect, which by default are those of CSV.
    pub(crate) fn dialect_settings(&self) -> &'static DialectSettings {
        self.dialect.unwrap_or(Dialect::Csv).settings()
    }

    /// Returns the format of a delimited file whose name indicates `format`, and these options with
    /// the dialect's value for each that is unset.
    pub(crate) fn apply_dialect(&self, format: Format) -> (Format, Self) {
        let mut options = self.clone();
        if matches!(self.dialect, None | Some(Dialect::Csv)) {
            return (format, options);
        }
        let settings = self.dialect_settings();
        let field_delimiter = match settings.field_delimiter {
            Some(",") if format == Format::Tsv => Some("\t"),
            delimiter => delimiter,
        };
        options.field_delimiter = options.field_delimiter.or(field_delimiter.map(Into::into));
        options.record_delimiter = options
            .record_delimiter
            .or(settings.record_delimiter.map(Into::into));
        options
            .quote
            .get_or_insert(settings.has_quotes.then_some(b'"'));
        options.escape = options.escape.or(settings.escape.map(Some));
        // With the escape, the marker is not the text of any value, and would be decoded as `N`.
        let is_marker_reserved = options.escape == Some(Some(b'\\'));
        let indicators = &mut options.null_indicators;
        if let Some(marker) = settings.null_indicator.map(String::from)
            && (indicators.is_empty() || is_marker_reserved && !indicators.contains(&marker))
        {
            indicators.push(marker);
        }
        if let BinarySyntax::Encoded(encoding) = settings.binary_syntax {
            options.value_format.binary_encoding.get_or_insert(encoding);
        }
        options.value_format.accounting_numbers |= settings.is_spreadsheet;
        // No dialect has the verbatim lines of plain text.
        let format = if format == Format::Text {
            Format::Csv
        } else {
            format
        };
        (format, options)
    }

    /// Applies the rules of the parsers above to fields that a caller set directly.
    fn validate_characters(&self) -> Result<()> {
        for (parameter, character) in [("quote", self.quote), ("escape", self.escape)] {
            if let Some(byte) = character.flatten() {
                Self::parse_quote_char(&char::from(byte).to_string())
                    .map_err(|cause| cause.with_context(format_args!("`{parameter}`")))?;
            }
        }
        if let DecimalSeparator::Explicit(byte) = self.value_format.decimal_separator {
            Self::parse_decimal_separator(&char::from(byte).to_string())
                .map_err(|cause| cause.with_context("`decimal_separator`"))?;
        }
        Ok(())
    }

    fn validate_delimiter(&self, parameter: &str, delimiter: Option<&str>) -> Result<()> {
        let Some(delimiter) = delimiter else {
            return Ok(());
        };
        if !(1..=MAX_DELIMITER_BYTES).contains(&delimiter.len()) {
            bail!(
                Invalid,
                "`{parameter}` has {} bytes; a delimiter needs 1 to {MAX_DELIMITER_BYTES} bytes",
                delimiter.len()
            );
        }
        let reserved_bytes = [self.quote.unwrap_or(Some(b'"')), self.escape.flatten()];
        if delimiter
            .bytes()
            .any(|byte| reserved_bytes.contains(&Some(byte)))
        {
            bail!(
                Invalid,
                "`{parameter}` {} contains the quote or escape character; choose another delimiter",
                quote_text(delimiter)
            );
        }
        if self.escape.flatten().is_some()
            && self.dialect_settings().escape_style.has_sequences()
            && delimiter.starts_with(|first: char| first.is_ascii_alphanumeric())
        {
            bail!(
                Invalid,
                "`{parameter}` {} starts with a letter or a digit, which `dialect` cannot escape; \
                 choose another delimiter",
                quote_text(delimiter)
            );
        }
        Ok(())
    }

    fn validate_comment(&self) -> Result<()> {
        let Some(prefix) = &self.comment else {
            return Ok(());
        };
        let starts_with_quote = prefix.bytes().next() == self.quote.unwrap_or(Some(b'"'));
        if prefix.is_empty() || starts_with_quote || prefix.contains(['\r', '\n']) {
            bail!(
                Invalid,
                "`comment` is {}; expected a prefix such as #, with no line break and no quote at \
                 its start",
                quote_text(prefix)
            );
        }
        Ok(())
    }

    fn validate_delimiters_are_distinct(&self) -> Result<()> {
        let Some(field_delimiter) = &self.field_delimiter else {
            return Ok(());
        };
        let record_delimiters = match &self.record_delimiter {
            Some(delimiter) => vec![delimiter.as_str()],
            None => vec!["\n", "\r"],
        };
        for record_delimiter in record_delimiters {
            if field_delimiter.contains(record_delimiter) {
                bail!(
                    Invalid,
                    "`field_delimiter` {} contains the record delimiter {}; choose distinct \
                     delimiters",
                    quote_text(field_delimiter),
                    quote_text(record_delimiter)
                );
            }
        }
        Ok(())
    }
}

fn is_valid_quote_char(byte: u8) -> bool {
    byte.is_ascii() && !byte.is_ascii_alphanumeric() && !matches!(byte, b'\r' | b'\n')
}

#[cfg(test)]
mod tests {
    use tunnel_types::ErrorKind;

    use super::*;

    #[test]
    fn quote_char_is_one_symbol_or_none() {
        assert_eq!(TextOptions::parse_quote_char("'"), Ok(Some(b'\'')));
        assert_eq!(TextOptions::parse_quote_char("none"), Ok(None));
        assert_eq!(TextOptions::parse_quote_char(""), Ok(None));
        for text in ["a", "7", "\n", "''", "§"] {
            assert!(TextOptions::parse_quote_char(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn escaped_null_marker_is_kept_after_other_indicators() {
        for (dialect, expected) in [
            (Dialect::Postgres, &["NULL", r"\N"][..]),
            (Dialect::Mysql, &["NULL", r"\N"]),
            (Dialect::Hive, &["NULL"]),
            (Dialect::Spark, &["NULL"]),
        ] {
            let options = TextOptions {
                dialect: Some(dialect),
                null_indicators: vec!["NULL".into()],
                ..TextOptions::default()
            };
            let (_, options) = options.apply_dialect(Format::Csv);
            assert_eq!(options.null_indicators, expected, "{dialect}");
        }
    }

    #[test]
    fn validation_names_the_invalid_parameter() {
        type SetOption = fn(&mut TextOptions);
        let cases: [(SetOption, &str); _] = [
            (|options| options.comment = Some(String::new()), "`comment`"),
            (
                |options| {
                    options.dialect = Some(Dialect::Postgres);
                    options.field_delimiter = Some("n".into());
                },
                "cannot escape",
            ),
            (|options| options.quote = Some(Some(b'q')), "`quote`"),
            (|options| options.escape = Some(Some(0xe9)), "`escape`"),
            (
                |options| options.value_format.decimal_separator = DecimalSeparator::Explicit(b';'),
                "`decimal_separator`",
            ),
            (
                |options| options.field_delimiter = Some(String::new()),
                "`field_delimiter` has 0",
            ),
            (
                |options| options.record_delimiter = Some("x".repeat(65)),
                "`record_delimiter` has 65",
            ),
            (
                |options| options.field_delimiter = Some("\",".into()),
                "quote or escape",
            ),
            (
                |options| options.field_delimiter = Some(",\r".into()),
                "record delimiter",
            ),
            (|options| options.charset = Some("utf-9".into()), "charset"),
        ];
        assert_eq!(TextOptions::default().validate(), Ok(()));
        for (set_option, expected_message) in cases {
            let mut options = TextOptions::default();
            set_option(&mut options);
            let error = options.validate().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid);
            assert!(error.message().contains(expected_message), "{error}");
        }
    }
}
