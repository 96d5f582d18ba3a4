//! Decodes one field of delimited text or JSON: its quotes, escapes and NULL indicators.

use std::borrow::Cow;

use tunnel_types::text::{self, TextFormat, json};
use tunnel_types::{Type, Value};

use super::dialect::ScanDialect;
use crate::dialect::hive::HiveSyntax;
use crate::dialect::{
    BinarySyntax, Dialect, DialectSettings, EscapeStyle, NestedSyntax, append_unescaped, excel,
    postgres,
};

/// The advice for a malformed record in which a backslash precedes a quote.
pub(super) const BACKSLASH_QUOTE_ADVICE: &str = "a backslash precedes a quote, so set \
    `dialect=spark` if backslashes escape only inside quotes, as Spark's do, or `escape=\\` if they \
    do everywhere";

/// The rules for decoding the fields of one file.
///
/// An `Err` of its methods is a reason, worded to follow the field's text in a message.
#[derive(Clone)]
pub(crate) struct FieldSyntax {
    pub(crate) dialect: ScanDialect,
    /// Whether fields are JSON values.
    pub(crate) is_json: bool,
    /// The unquoted fields that mean NULL.
    pub(crate) null_indicators: Vec<String>,
    /// Whether a leading quote may be either data or quoting, so that such a field is rejected.
    pub(crate) ambiguous_quoting: bool,
    /// Whether the quote is the default, and not the choice of the user or of a dialect.
    pub(super) is_quote_assumed: bool,
    /// Whether signs of another system's syntax fail the upload.
    pub(super) rejects_foreign_syntax: bool,
    pub(crate) settings: &'static DialectSettings,
    pub(crate) value_format: TextFormat,
}

impl FieldSyntax {
    /// Returns the syntax of delimited text that has no NULL indicator.
    pub(super) fn new(dialect: ScanDialect, value_format: TextFormat) -> Self {
        Self {
            dialect,
            is_json: false,
            null_indicators: Vec::new(),
            ambiguous_quoting: false,
            is_quote_assumed: false,
            rejects_foreign_syntax: false,
            settings: Dialect::Csv.settings(),
            value_format,
        }
    }

    /// Returns whether a BINARY field holds the bytes themselves, which need not be UTF-8.
    pub(crate) fn has_raw_binary(&self) -> bool {
        self.settings.binary_syntax == BinarySyntax::Raw
            && self.value_format.binary_encoding.is_none()
    }

    #[inline]
    pub(crate) fn is_null_indicator(&self, field: &[u8]) -> bool {
        let mut indicators = self.null_indicators.iter();
        indicators.any(|indicator| indicator.as_bytes() == field)
    }

    /// Returns the byte that opens a quoted field.
    #[inline]
    pub(crate) fn quote(&self) -> Option<u8> {
        if self.is_json {
            Some(b'"')
        } else {
            self.dialect.quote
        }
    }

    /// Returns the quote if a fast path may strip it, which it may not if quoting is ambiguous.
    #[inline]
    pub(crate) fn unambiguous_quote(&self) -> Option<u8> {
        self.quote().filter(|_| !self.ambiguous_quoting)
    }

    /// Returns the decimal separator of an unquoted number.
    #[inline]
    pub(crate) fn decimal_point(&self) -> u8 {
        if self.is_json {
            b'.'
        } else {
            self.value_format.decimal_point()
        }
    }

    /// Appends the content of a delimited field that starts with a quote to `output`.
    pub(crate) fn unquote_field(&self, field: &[u8], output: &mut Vec<u8>) -> Result<(), String> {
        if self.ambiguous_quoting {
            return Err(self.describe_ambiguous_quote().into());
        }
        let dialect = &self.dialect;
        let quote = field[0];
        let escape = dialect.escape.unwrap_or(quote);
        let mut rest = &field[1..];
        while let Some(offset) = memchr::memchr2(quote, escape, rest) {
            output.extend_from_slice(&rest[..offset]);
            let sequence_length = match rest[offset..] {
                [last] if last == quote => return Ok(()),
                // If the field also has a line end, a bare quote more likely means that two records
                // have merged.
                [byte, ..]
                    if byte == quote
                        && dialect.has_bare_quotes
                        && !field.contains(&dialect.record_delimiter[0]) =>
                {
                    output.push(quote);
                    rest = &rest[offset + 1..];
                    continue;
                }
                [byte, next, ..] if byte == quote && (next != quote || dialect.has_bare_quotes) => {
                    break;
                }
                [byte, _, ..] if byte == quote => {
                    output.push(quote);
                    1
                }
                [_, _, ..] => self.append_escaped_byte(escape, &rest[offset + 1..], output),
                _ => break,
            };
            rest = &rest[offset + 1 + sequence_length..];
        }
        let advice = if dialect.escape.is_none() && memchr::memmem::find(field, br#"\""#).is_some()
        {
            BACKSLASH_QUOTE_ADVICE
        } else {
            "double each quote inside a quoted field, or set `escape` (a character, or none) or \
             `quote`"
        };
        Err(format!("has text after its closing quote; {advice}"))
    }

    fn describe_ambiguous_quote(&self) -> &'static str {
        if self.dialect.field_delimiter == [1] {
            "starts with a quote, which Hive and MaxCompute keep and CSV removes; set \
             `dialect=hive` or `csv_format=false` to keep quotes, or `csv_format=true` to read CSV"
        } else {
            "starts with a quote, which MaxCompute keeps and CSV removes; set \
             `csv_format=false` to keep quotes, or `csv_format=true` to read CSV"
        }
    }

    /// Appends what `escape` and the start of `sequence` stand for, and returns the number of bytes
    /// of `sequence` that this consumes.
    fn append_escaped_byte(&self, escape: u8, sequence: &[u8], output: &mut Vec<u8>) -> usize {
        let dialect = &self.dialect;
        let (byte, sequence_length) = dialect.escape_style.decode_sequence(sequence);
        let is_delimiter = || {
            dialect.field_delimiter.first() == Some(&byte)
                // A file of one column is not split, but its writer had a field delimiter.
                || dialect.field_delimiter.is_empty() && matches!(byte, b',' | b'\t')
                || dialect.record_delimiter[0] == byte
                || dialect.quote.is_none() && matches!(byte, b'\r' | b'\n')
        };
        let is_escape_consumed = dialect.escape_style.has_sequences()
            || byte == escape
            || Some(byte) == dialect.quote
            || dialect.escape_style == EscapeStyle::Literal && is_delimiter();
        if !is_escape_consumed {
            output.push(escape);
        }
        output.push(byte);
        sequence_length
    }

    /// Appends the content of an unquoted field, in which `escape` applies, to `output`.
    pub(crate) fn unescape_field(&self, field: &[u8], escape: u8, output: &mut Vec<u8>) {
        append_unescaped(field, escape, output, |sequence, output| {
            self.append_escaped_byte(escape, sequence, output)
        });
    }

    /// Returns the bytes of a delimited field without quotes and escapes, or `None` for NULL.
    pub(crate) fn decode_bytes<'a>(
        &self,
        field: &'a [u8],
    ) -> Result<Option<Cow<'a, [u8]>>, String> {
        if self.is_null_indicator(field) {
            return Ok(None);
        }
        let escape = self.dialect.unquoted_escape();
        let mut output = Vec::new();
        if !field.is_empty() && field.first() == self.dialect.quote.as_ref() {
            self.unquote_field(field, &mut output)?;
        } else if let Some(escape) = escape.filter(|escape| field.contains(escape)) {
            self.unescape_field(field, escape, &mut output);
        } else {
            return Ok(Some(field.into()));
        }
        Ok(Some(output.into()))
    }

    /// Returns the text of a delimited field without quotes and escapes, or `None` for NULL.
    pub(crate) fn decode_field<'a>(&self, field: &'a str) -> Result<Option<Cow<'a, str>>, String> {
        let text: Cow<str> = match self.decode_bytes(field.as_bytes())? {
            None => return Ok(None),
            Some(Cow::Borrowed(_)) => field.into(),
            Some(Cow::Owned(bytes)) => String::from_utf8(bytes)
                .map_err(|_| "has escapes for bytes that are not UTF-8")?
                .into(),
        };
        Ok(Some(if self.settings.is_spreadsheet {
            excel::unwrap_text(text)
        } else {
            text
        }))
    }

    /// Parses a raw field as `data_type`. Blank text is NULL, except for text and binary types.
    pub(crate) fn parse_value<'a>(
        &self,
        field: &'a str,
        data_type: &Type,
    ) -> Result<Value<'a>, String> {
        let format = &self.value_format;
        let blank_is_null = !matches!(data_type, Type::Text(_) | Type::Binary);
        if self.is_json {
            return if blank_is_null && field == "\"\"" {
                Ok(Value::Null)
            } else {
                json::parse_value(field, data_type, format)
            };
        }
        if self.settings.nested_syntax == NestedSyntax::Hive && data_type.is_nested() {
            return self.parse_hive_value(field, data_type);
        }
        match self.decode_field(field)? {
            None => Ok(Value::Null),
            Some(text) if blank_is_null && text.trim().is_empty() => Ok(Value::Null),
            Some(Cow::Borrowed(text)) => self.parse_text(text, data_type),
            Some(Cow::Owned(text)) => self.parse_text(&text, data_type).map(Value::into_owned),
        }
    }

    /// Parses the decoded text of a delimited field.
    #[inline]
    fn parse_text<'a>(&self, text: &'a str, data_type: &Type) -> Result<Value<'a>, String> {
        let format = &self.value_format;
        if self.settings.nested_syntax == NestedSyntax::Postgres && data_type.is_nested() {
            return postgres::parse_value(text, data_type, format);
        }
        if self.settings.binary_syntax == BinarySyntax::BracketedHex
            && *data_type == Type::Binary
            && let Some(pairs) = text
                .strip_prefix('[')
                .and_then(|rest| rest.strip_suffix(']'))
        {
            return text::parse_value(&pairs.replace(' ', ""), data_type, format)
                .map(Value::into_owned);
        }
        text::parse_value(text, data_type, format).map_err(|reason| {
            match self.suggest_nested_dialect(text, data_type) {
                Some(dialect) => format!(
                    "is not {data_type}, written as JSON; if another system exported it, set \
                     `dialect={dialect}`"
                ),
                None => reason,
            }
        })
    }

    /// Returns the dialect in whose syntax `text` is a nested value of `data_type`.
    #[cold]
    fn suggest_nested_dialect(&self, text: &str, data_type: &Type) -> Option<Dialect> {
        if !data_type.is_nested() {
            return None;
        }
        let is_postgres_value = || {
            matches!(
                (data_type, text.as_bytes()),
                (Type::Array(_), [b'{', ..]) | (Type::Struct(_), [b'(', ..])
            ) && postgres::parse_value(text, data_type, &self.value_format).is_ok()
        };
        match self.dialect.field_delimiter[..] {
            [1] => (!text.starts_with(['[', '{'])).then_some(Dialect::Hive),
            [b'\t'] => is_postgres_value().then_some(Dialect::Postgres),
            _ => is_postgres_value().then_some(Dialect::PostgresCsv),
        }
    }

    fn parse_hive_value(&self, field: &str, data_type: &Type) -> Result<Value<'static>, String> {
        // Without quotes, escapes belong to the leaves, where they protect the separators.
        let escape = self.dialect.escape.filter(|_| self.dialect.quote.is_none());
        let text = match escape {
            Some(_) => (!self.is_null_indicator(field.as_bytes())).then_some(field.into()),
            None => self.decode_field(field)?,
        };
        let syntax = HiveSyntax {
            escape,
            null_text: self.null_indicators.first().map_or(&[], String::as_bytes),
            format: &self.value_format,
        };
        text.map_or(Ok(Value::Null), |text| syntax.parse_value(&text, data_type))
    }
}
