//! The named dialects, and the settings of each.

use std::fmt;
use std::str::FromStr;

use tunnel_types::text::{self, BinaryEncoding, TextFormat};
use tunnel_types::{Error, Result, TimestampKind, Type, Value, error, quote_text};

use super::escapes::EscapeStyle;

/// The system whose delimited text is read or written. It supplies a default for each
/// [text option](crate::TextOptions) that is unset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// The default rules, without the check for signs of another dialect.
    Csv,
    /// PostgreSQL's `COPY` in text format.
    Postgres,
    /// PostgreSQL's `COPY` in CSV format.
    PostgresCsv,
    /// MySQL's `SELECT ... INTO OUTFILE` and `LOAD DATA`, with their defaults.
    Mysql,
    /// Hive's text files, which are delimited by `\001`, `\002` and `\003`.
    Hive,
    /// Spark's CSV, in which a backslash escapes only inside quotes.
    Spark,
    /// CSV that Excel saves or opens.
    Excel,
}

/// The text of BINARY values, unless the user sets an encoding.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BinarySyntax {
    Hex,
    Encoded(BinaryEncoding),
    /// The bytes themselves, so that the file need not be UTF-8.
    Raw,
    /// Hexadecimal, which on input may also have the form `[00 FF]`.
    BracketedHex,
}

/// The text of ARRAY, MAP and STRUCT values.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum NestedSyntax {
    Json,
    Postgres,
    Hive,
}

/// How the written form of scalars differs from the default. Every form is read in every dialect.
#[derive(Clone, Copy)]
pub(crate) struct ScalarStyle {
    /// Whether booleans are `1` and `0`.
    pub(crate) has_numeric_booleans: bool,
    /// Whether a TIMESTAMP in UTC lacks its `Z`.
    pub(crate) omits_utc_suffix: bool,
    /// Whether infinity is `Infinity` instead of `inf`.
    pub(crate) writes_long_infinity: bool,
}

pub(crate) struct DialectSettings {
    /// `None` if uploads detect it.
    pub(crate) field_delimiter: Option<&'static str>,
    /// `None` if uploads detect it.
    pub(crate) record_delimiter: Option<&'static str>,
    /// Whether a CR before the LF that ends a record is part of the delimiter.
    pub(crate) accepts_crlf: bool,
    pub(crate) has_quotes: bool,
    pub(crate) escape: Option<u8>,
    pub(crate) escape_style: EscapeStyle,
    /// `None` for the empty field.
    pub(crate) null_indicator: Option<&'static str>,
    /// Whether the system writes and expects no header by default.
    pub(crate) is_headerless: bool,
    /// A line that marks the end of the data, and is not a row.
    pub(crate) end_marker: Option<&'static str>,
    pub(crate) binary_syntax: BinarySyntax,
    pub(crate) nested_syntax: NestedSyntax,
    pub(crate) scalar_style: ScalarStyle,
    /// Whether output has a byte-order mark and CRLF, text is [guarded](super::excel) against
    /// evaluation, and numbers may be in accounting formats.
    pub(crate) is_spreadsheet: bool,
}

const DEFAULT_SCALARS: ScalarStyle = ScalarStyle {
    has_numeric_booleans: false,
    omits_utc_suffix: false,
    writes_long_infinity: false,
};

const JAVA_SCALARS: ScalarStyle = ScalarStyle {
    writes_long_infinity: true,
    ..DEFAULT_SCALARS
};

const CSV: DialectSettings = DialectSettings {
    field_delimiter: None,
    record_delimiter: None,
    accepts_crlf: true,
    has_quotes: true,
    escape: None,
    escape_style: EscapeStyle::Literal,
    null_indicator: None,
    is_headerless: false,
    end_marker: None,
    binary_syntax: BinarySyntax::Hex,
    nested_syntax: NestedSyntax::Json,
    scalar_style: DEFAULT_SCALARS,
    is_spreadsheet: false,
};

const POSTGRES_CSV: DialectSettings = DialectSettings {
    field_delimiter: Some(","),
    record_delimiter: Some("\n"),
    escape_style: EscapeStyle::Quoted,
    is_headerless: true,
    binary_syntax: BinarySyntax::Encoded(BinaryEncoding::PostgresHex),
    nested_syntax: NestedSyntax::Postgres,
    ..CSV
};

const POSTGRES: DialectSettings = DialectSettings {
    field_delimiter: Some("\t"),
    has_quotes: false,
    escape: Some(b'\\'),
    escape_style: EscapeStyle::Postgres,
    null_indicator: Some(r"\N"),
    end_marker: Some(r"\."),
    ..POSTGRES_CSV
};

const MYSQL: DialectSettings = DialectSettings {
    field_delimiter: Some("\t"),
    record_delimiter: Some("\n"),
    // MySQL does not escape a CR, even at the end of the last field.
    accepts_crlf: false,
    has_quotes: false,
    escape: Some(b'\\'),
    escape_style: EscapeStyle::Mysql,
    null_indicator: Some(r"\N"),
    is_headerless: true,
    binary_syntax: BinarySyntax::Raw,
    scalar_style: ScalarStyle {
        has_numeric_booleans: true,
        omits_utc_suffix: true,
        ..DEFAULT_SCALARS
    },
    ..CSV
};

const HIVE: DialectSettings = DialectSettings {
    field_delimiter: Some("\u{1}"),
    record_delimiter: Some("\n"),
    has_quotes: false,
    // Only a table that is declared with ESCAPED BY has an escape.
    escape_style: EscapeStyle::Hive,
    null_indicator: Some(r"\N"),
    is_headerless: true,
    binary_syntax: BinarySyntax::Encoded(BinaryEncoding::Base64),
    nested_syntax: NestedSyntax::Hive,
    scalar_style: ScalarStyle {
        omits_utc_suffix: true,
        ..JAVA_SCALARS
    },
    ..CSV
};

const SPARK: DialectSettings = DialectSettings {
    field_delimiter: Some(","),
    record_delimiter: Some("\n"),
    escape: Some(b'\\'),
    escape_style: EscapeStyle::Quoted,
    is_headerless: true,
    binary_syntax: BinarySyntax::BracketedHex,
    scalar_style: JAVA_SCALARS,
    ..CSV
};

const EXCEL: DialectSettings = DialectSettings {
    is_spreadsheet: true,
    ..CSV
};

impl Dialect {
    /// Every dialect.
    pub const ALL: [Self; 7] = [
        Self::Csv,
        Self::Postgres,
        Self::PostgresCsv,
        Self::Mysql,
        Self::Hive,
        Self::Spark,
        Self::Excel,
    ];

    /// Returns the name by which users select the dialect. Upload fingerprints store it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Csv => "csv",
            Self::Postgres => "postgres",
            Self::PostgresCsv => "postgres-csv",
            Self::Mysql => "mysql",
            Self::Hive => "hive",
            Self::Spark => "spark",
            Self::Excel => "excel",
        }
    }

    pub(crate) fn settings(self) -> &'static DialectSettings {
        match self {
            Self::Csv => &CSV,
            Self::Postgres => &POSTGRES,
            Self::PostgresCsv => &POSTGRES_CSV,
            Self::Mysql => &MYSQL,
            Self::Hive => &HIVE,
            Self::Spark => &SPARK,
            Self::Excel => &EXCEL,
        }
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Dialect {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL
            .into_iter()
            .find(|dialect| dialect.name().eq_ignore_ascii_case(name))
            .ok_or_else(|| {
                error!(
                    Invalid,
                    "there is no dialect {}; use one of {}",
                    quote_text(name),
                    Self::ALL.map(Self::name).join(", ")
                )
            })
    }
}

impl ScalarStyle {
    /// Appends the text of `value`, as [`text::write_value`] does, in this style.
    pub(crate) fn write_value(
        self,
        output: &mut Vec<u8>,
        value: &Value,
        data_type: &Type,
        format: &TextFormat,
    ) {
        match *value {
            Value::Bool(boolean) if self.has_numeric_booleans => {
                output.push(b'0' + u8::from(boolean));
            }
            Value::Float(float) if self.writes_long_infinity && float.is_infinite() => {
                let text = if float < 0.0 { "-Infinity" } else { "Infinity" };
                output.extend_from_slice(text.as_bytes());
            }
            _ => text::write_value(output, value, data_type, format),
        }
        if self.omits_utc_suffix
            && *data_type == Type::Timestamp(TimestampKind::Instant)
            && format.date_patterns.is_empty()
            && output.pop_if(|byte| *byte == b'Z').is_some()
            // Without an offset, the text would be read back as a time in that zone.
            && format.time_zone.is_some()
        {
            output.extend_from_slice(b"+00:00");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_back_and_an_unknown_name_lists_them() {
        for dialect in Dialect::ALL {
            assert_eq!(dialect.to_string().parse(), Ok(dialect));
        }
        let error = "oracle".parse::<Dialect>().unwrap_err();
        assert!(error.message().contains("postgres-csv, mysql"), "{error}");
    }
}
