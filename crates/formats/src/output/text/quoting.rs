//! The rules for quotes, escapes and NULLs, which guarantee that an upload reads the text back unchanged.

use arrow_array::Array;
use memchr::memmem;
use tunnel_types::text::{self, TextFormat};
use tunnel_types::{Column, Result, Type, bail, format_name, quote_text};

use super::escaping::find_byte;
use crate::dialect::{DialectSettings, EscapeStyle, excel};
use crate::format::Format;
use crate::text_options::TextOptions;

pub(super) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// If fields may be quoted, MySQL loads this unquoted word as NULL.
const MYSQL_NULL_WORD: &[u8] = b"NULL";
const HIVE_ESCAPE_ADVICE: &str = "set `escape=\\`, as for a table that is declared with ESCAPED BY";

pub(super) struct QuotingRules {
    pub(super) is_json: bool,
    /// Empty for plain text with one column, where each line is one value.
    pub(super) field_delimiter: Vec<u8>,
    pub(super) record_delimiter: Vec<u8>,
    pub(super) quote: Option<u8>,
    /// `None` if a quote is escaped by doubling it.
    pub(super) escape: Option<u8>,
    pub(super) settings: &'static DialectSettings,
    pub(super) null_text: Vec<u8>,
    /// Whether an empty field would be read back as NULL.
    is_empty_null: bool,
    pub(super) value_format: TextFormat,
    /// A value that contains none of these bytes contains no delimiter, quote, escape or backslash.
    special_bytes: [u8; 6],
    /// For each byte, whether a value that starts with it may need more than its special bytes do.
    is_special_start: [bool; 256],
    /// For each byte, whether every value that contains it is quoted.
    forces_quotes: [bool; 256],
    /// The length of `null_text` if a value without a special byte can equal it, and otherwise 0.
    plain_null_length: usize,
}

impl QuotingRules {
    /// The dialect must already be [applied](TextOptions::apply_dialect) to `options`.
    pub(super) fn new(format: Format, options: &TextOptions, column_count: usize) -> Self {
        let is_json = format == Format::JsonLines;
        let settings = options.dialect_settings();
        let is_raw_lines = format == Format::Text && column_count == 1;
        let field_delimiter = match options.field_delimiter.as_deref() {
            _ if is_raw_lines => "",
            Some(delimiter) => delimiter,
            None if format == Format::Tsv => "\t",
            None => ",",
        };
        let record_delimiter = match options.record_delimiter.as_deref() {
            Some(delimiter) if !is_json => delimiter,
            None if settings.is_spreadsheet => "\r\n",
            _ => "\n",
        };
        let quote = options.quote.unwrap_or((!is_raw_lines).then_some(b'"'));
        let escape = options
            .escape
            .flatten()
            .filter(|&escape| Some(escape) != quote);
        let null_text = if is_json {
            Some("null")
        } else {
            options.null_indicators.first().map(String::as_str)
        };
        let special_bytes = [
            field_delimiter.bytes().next(),
            record_delimiter.bytes().next(),
            quote,
            escape.or(Some(b'\\')),
            Some(b'\r'),
            Some(b'\n'),
        ];
        let mut is_special_start = [false; 256];
        is_special_start[usize::from(BYTE_ORDER_MARK[0])] = true;
        for &byte in excel::FORMULA_STARTS.iter().chain(&[excel::TEXT_GUARD]) {
            is_special_start[usize::from(byte)] = settings.is_spreadsheet;
        }
        is_special_start[usize::from(MYSQL_NULL_WORD[0])] =
            quote.is_some() && settings.escape_style == EscapeStyle::Mysql;
        let mut forces_quotes = [false; 256];
        if let Some(quote) = quote {
            for text in [
                field_delimiter.as_bytes(),
                record_delimiter.as_bytes(),
                &[quote],
                b"\r",
                b"\n",
            ] {
                if let [byte] = *text {
                    forces_quotes[usize::from(byte)] = true;
                }
            }
        }
        let plain_null_text =
            null_text.filter(|text| !text.bytes().any(|byte| special_bytes.contains(&Some(byte))));
        Self {
            settings,
            is_special_start,
            forces_quotes,
            plain_null_length: plain_null_text.map_or(0, str::len),
            is_json,
            field_delimiter: field_delimiter.into(),
            record_delimiter: record_delimiter.into(),
            quote,
            escape,
            null_text: null_text.unwrap_or("").into(),
            is_empty_null: null_text.map_or(!is_raw_lines, str::is_empty),
            value_format: options.value_format.clone(),
            special_bytes: special_bytes.map(|byte| byte.unwrap_or(b'\n')),
        }
    }

    /// Reports whether every value of a numeric, boolean or temporal type can be written in its
    /// default representation, without inspecting the text. In JSON, that of a temporal type has quotes.
    pub(super) fn never_needs_quoting(&self, data_type: &Type) -> bool {
        let format = &self.value_format;
        let has_custom_format = if matches!(data_type, Type::Date | Type::Timestamp(_)) {
            !format.date_patterns.is_empty() || format.time_zone.is_some()
        } else {
            format.exponential
        };
        if has_custom_format {
            return false;
        }
        if self.is_json {
            return format.decimal_point() == b'.';
        }
        let can_occur_in_value = |&byte: &u8| {
            byte.is_ascii_alphanumeric()
                || b"-.: ".contains(&byte)
                || byte == format.decimal_point()
        };
        let null_text = String::from_utf8_lossy(&self.null_text);
        let is_null_text_a_value = text::parse_value(&null_text, data_type, format).is_ok();
        !is_null_text_a_value && !self.special_bytes.iter().any(can_occur_in_value)
    }

    /// Returns the index of the first byte that may need quoting or escaping in a delimited field,
    /// or else the length.
    #[inline(always)]
    pub(super) fn find_special_byte(&self, bytes: &[u8]) -> usize {
        let special_bytes = self.special_bytes;
        find_byte(
            bytes,
            #[inline(always)]
            move |byte| {
                let add_match = |is_match, &special_byte: &u8| is_match | (byte == special_byte);
                special_bytes.iter().fold(byte == 0, add_match)
            },
        )
    }

    /// Reports whether a value with no special byte needs no quotes. May return false negatives.
    #[inline(always)]
    pub(super) fn is_safe_unquoted(&self, value: &[u8], reserved_text: &[u8]) -> bool {
        let length = value.len();
        length > 0
            && length != self.plain_null_length
            && length != reserved_text.len()
            && !self.has_special_start(value)
    }

    /// Reports whether the first byte of `value`, which is not empty, needs the slow path.
    #[inline(always)]
    pub(super) fn has_special_start(&self, value: &[u8]) -> bool {
        self.is_special_start[usize::from(value[0])]
    }

    /// Reports whether a tile can write NaN and infinity, whose text is then the default.
    pub(super) fn has_default_non_finite_text(&self) -> bool {
        !(self.is_json
            || self.settings.scalar_style.writes_long_infinity
            || self.settings.is_spreadsheet)
    }

    /// Returns the quote and its escape if every value that contains `byte` is quoted.
    #[inline(always)]
    pub(super) fn get_forced_quote(&self, byte: u8) -> Option<[u8; 2]> {
        let quote = self
            .quote
            .filter(|_| self.forces_quotes[usize::from(byte)])?;
        Some([quote, self.escape.unwrap_or(quote)])
    }

    /// Reports whether a reader would find a delimiter that starts inside `value`.
    fn contains_delimiter(&self, value: &[u8]) -> bool {
        let contains = |delimiter: &[u8]| match delimiter {
            [] => false,
            [byte] => memchr::memchr(*byte, value).is_some(),
            _ => [&self.field_delimiter, &self.record_delimiter]
                .iter()
                .any(|next_delimiter| {
                    memmem::find(&[value, next_delimiter].concat(), delimiter)
                        .is_some_and(|position| position < value.len())
                }),
        };
        let are_line_breaks_special =
            self.quote.is_some() || self.record_delimiter.ends_with(b"\n");
        contains(&self.field_delimiter)
            || contains(&self.record_delimiter)
            || are_line_breaks_special && memchr::memchr2(b'\r', b'\n', value).is_some()
    }

    /// Appends text as [`Self::write_field`] does, guarded if a spreadsheet would evaluate it.
    pub(super) fn write_text(
        &self,
        text: &[u8],
        may_have_special_byte: bool,
        reserved_text: &[u8],
        output: &mut Vec<u8>,
    ) -> Result<()> {
        if self.settings.is_spreadsheet && excel::needs_guard(text) {
            let guarded_text = [&[excel::TEXT_GUARD], text].concat();
            return self.write_field(&guarded_text, true, reserved_text, output);
        }
        self.write_field(text, may_have_special_byte, reserved_text, output)
    }

    /// Appends `value` as a delimited field, quoted and escaped as needed.
    ///
    /// A value that matches `reserved_text` is quoted. Fails if the value needs quotes and quoting is off.
    pub(super) fn write_field(
        &self,
        value: &[u8],
        may_have_special_byte: bool,
        reserved_text: &[u8],
        output: &mut Vec<u8>,
    ) -> Result<()> {
        let Some(quote) = self.quote else {
            return self.write_unquoted_field(value, may_have_special_byte, output);
        };
        let escape = self.escape.unwrap_or(quote);
        let unquoted_escape = self.get_unquoted_escape().unwrap_or(quote);
        let needs_quotes = self.matches_null(value)
            || matches_header_name(value, reserved_text)
            || value.starts_with(BYTE_ORDER_MARK)
            || self.settings.escape_style == EscapeStyle::Mysql && value == MYSQL_NULL_WORD
            || may_have_special_byte
                && (self.contains_delimiter(value)
                    || memchr::memchr2(quote, unquoted_escape, value).is_some()
                    || self.resembles_foreign_syntax(value));
        if !needs_quotes {
            output.extend_from_slice(value);
            return Ok(());
        }
        output.push(quote);
        let mut run_start = 0;
        for position in memchr::memchr2_iter(quote, escape, value) {
            output.extend_from_slice(&value[run_start..position]);
            output.push(escape);
            run_start = position;
        }
        output.extend_from_slice(&value[run_start..]);
        output.push(quote);
        Ok(())
    }

    /// Appends `value` as a field, when quoting is off.
    fn write_unquoted_field(
        &self,
        value: &[u8],
        may_have_special_byte: bool,
        output: &mut Vec<u8>,
    ) -> Result<()> {
        let start = output.len();
        let quote_value = || quote_text(&String::from_utf8_lossy(value));
        let is_hive = self.settings.escape_style == EscapeStyle::Hive;
        match self.get_unquoted_escape() {
            Some(escape) => self.append_with_escapes(value, escape, output),
            None if may_have_special_byte && self.contains_delimiter(value) => {
                let advice = if is_hive {
                    HIVE_ESCAPE_ADVICE
                } else {
                    "set `quote` or `escape`, use a .csv name, or choose other delimiters"
                };
                bail!(
                    BadData,
                    "{} holds a delimiter, and quoting is off, so the file could not be read back; {advice}",
                    quote_value()
                );
            }
            None => output.extend_from_slice(value),
        }
        if self.matches_null(&output[start..]) {
            bail!(
                BadData,
                "{} would read back as NULL, since quoting is off; set `quote` or `null_indicator`{}",
                quote_value(),
                if is_hive { "" } else { ", or use a .csv name" }
            );
        }
        Ok(())
    }

    fn append_with_escapes(&self, value: &[u8], escape: u8, output: &mut Vec<u8>) {
        let style = self.settings.escape_style;
        let escapes_zero = matches!(style, EscapeStyle::Postgres | EscapeStyle::Mysql);
        let mut rest = value;
        // At the start of a file, these would be taken for a byte-order mark or a gzip signature.
        if style.has_sequences()
            && let [first @ (0x1f | 0xfe | 0xff), ..] | [first @ 0xef, 0xbb, 0xbf, ..] = *value
        {
            style.append_sequence(escape, first, output);
            rest = &value[1..];
        }
        loop {
            let (run, after_run) = rest.split_at(self.find_special_byte(rest));
            output.extend_from_slice(run);
            match after_run.first() {
                None => return,
                Some(0) if !escapes_zero && !self.special_bytes.contains(&0) => output.push(0),
                Some(&byte) => style.append_sequence(escape, byte, output),
            }
            rest = &after_run[1..];
        }
    }

    /// Returns the escape if it applies outside quotes too.
    fn get_unquoted_escape(&self) -> Option<u8> {
        self.escape
            .filter(|_| self.settings.escape_style != EscapeStyle::Quoted)
    }

    fn matches_null(&self, field: &[u8]) -> bool {
        if field.is_empty() {
            self.is_empty_null
        } else {
            field == self.null_text
        }
    }

    /// Reports whether `value`, if unquoted, may be taken for another system's NULL, end marker or
    /// escape sequence.
    fn resembles_foreign_syntax(&self, value: &[u8]) -> bool {
        matches!(value, br"\N" | br"\\N" | br"\.")
            || self.field_delimiter == b"\t" && value.contains(&b'\\')
    }

    /// Fails if `array` has a NULL that would be read back as an empty string.
    pub(super) fn validate_nulls(&self, array: &dyn Array, column: &Column) -> Result<()> {
        if array.null_count() > 0
            && self.null_text.is_empty()
            && !self.is_empty_null
            && matches!(column.data_type, Type::Text(_) | Type::Binary)
        {
            bail!(
                BadData,
                "column {} has a NULL, which plain text cannot distinguish from an empty line; set `null_indicator`, or use a .csv name",
                format_name(&column.name)
            );
        }
        Ok(())
    }
}

/// Reports whether an upload would match `value` to `name` when it detects a repeated header.
fn matches_header_name(value: &[u8], name: &[u8]) -> bool {
    let value = value.strip_prefix(BYTE_ORDER_MARK).unwrap_or(value);
    let to_lowercase = |text| String::from_utf8_lossy(text).to_lowercase();
    !name.is_empty()
        && value.len() == name.len()
        && (value.eq_ignore_ascii_case(name)
            || !name.is_ascii() && to_lowercase(value) == to_lowercase(name))
}

#[cfg(test)]
mod tests {
    use tunnel_types::ErrorKind;

    use super::*;

    fn format_field(options: &TextOptions, value: &str) -> Result<String> {
        let rules = QuotingRules::new(Format::Csv, options, 2);
        let mut output = Vec::new();
        rules.write_field(value.as_bytes(), true, b"id", &mut output)?;
        Ok(String::from_utf8(output).unwrap())
    }

    #[test]
    fn fields_are_quoted_only_if_ambiguous() {
        for (value, expected) in [
            ("plain", "plain"),
            ("", r#""""#),
            ("a,b", r#""a,b""#),
            ("a\nb", "\"a\nb\""),
            (r#"a"b"#, r#""a""b""#),
            ("ID", r#""ID""#),
            (r"\N", r#""\N""#),
            (r"C:\new", r"C:\new"),
        ] {
            assert_eq!(
                format_field(&TextOptions::default(), value).unwrap(),
                expected
            );
        }
    }

    #[test]
    fn value_that_ends_in_part_of_a_delimiter_is_quoted() {
        let options = TextOptions {
            field_delimiter: Some("||".into()),
            ..TextOptions::default()
        };
        assert_eq!(format_field(&options, "a|b").unwrap(), "a|b");
        assert_eq!(format_field(&options, "a|").unwrap(), r#""a|""#);
    }

    #[test]
    fn ambiguous_value_is_rejected_if_quoting_is_off() {
        let options = TextOptions {
            quote: Some(None),
            ..TextOptions::default()
        };
        for value in ["a,b", ""] {
            assert_eq!(
                format_field(&options, value).unwrap_err().kind(),
                ErrorKind::BadData
            );
        }
    }
}
