//! The text form of a cell's value: its number, or the date or time that the number encodes.

use std::fmt::Write;

use tunnel_codec::mapping::format_name_list;
use tunnel_types::Type;
use tunnel_types::calendar::{DAY_RANGE, civil_from_days};

use super::cell::{Cell, CellValue, Row};
use super::number_format::NumberFormat;
use crate::excel::{DateSystem, MAX_SIGNIFICANT_DIGITS, MILLIS_PER_DAY};

/// A number in a time format is a duration below this many days, and otherwise has a hidden date.
const MAX_TIME_DAYS: f64 = 366.0;
/// The magnitudes that are written without an exponent.
const POSITIONAL_RANGE: std::ops::Range<f64> = 1e-5..1e21;
/// Below this magnitude, rounding to Excel's precision affects only fraction digits.
const MAX_ROUNDED_MAGNITUDE: f64 = 1e14;

/// What the text of a cell is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TextUsage {
    Inference,
    TextColumn,
    /// An integer or DECIMAL column with this scale.
    ExactColumn(u8),
    OtherColumn,
}

impl TextUsage {
    pub(super) fn from_column_type(data_type: &Type) -> Self {
        match data_type {
            Type::Text(_) => Self::TextColumn,
            Type::TinyInt | Type::SmallInt | Type::Int | Type::BigInt => Self::ExactColumn(0),
            Type::Decimal { scale, .. } => Self::ExactColumn(*scale),
            _ => Self::OtherColumn,
        }
    }
}

/// The text of a value.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum CellText<'a> {
    /// A number or a boolean, in the syntax of JSON.
    Literal(&'a str),
    String(&'a str),
}

/// Formats the numbers of one workbook.
pub(super) struct CellFormatter {
    date_system: DateSystem,
    buffer: String,
}

impl CellFormatter {
    pub(super) fn new(date_system: DateSystem) -> Self {
        Self {
            date_system,
            buffer: String::new(),
        }
    }

    /// Formats a row for a message, as in `row 3 ("a", "b")`.
    pub(super) fn describe_row(&mut self, row: &Row) -> String {
        let labels = row.cells.iter().map(|cell| self.format_label(cell));
        format!("row {} ({})", row.number, format_name_list(labels))
    }

    /// Returns the text of a header cell, or of a cell in a message.
    pub(super) fn format_label(&mut self, cell: &Cell) -> String {
        match &cell.value {
            CellValue::Text(text) | CellValue::Error(text) => text.to_string(),
            CellValue::Number(digits, format) => {
                match self.format_number(digits, *format, TextUsage::TextColumn) {
                    Ok(CellText::Literal(text) | CellText::String(text)) => text.into(),
                    Err(_) => digits.to_string(),
                }
            }
            CellValue::Boolean(boolean) => boolean.to_string(),
            CellValue::MissingResult => String::new(),
        }
    }

    /// Returns the text of the number `digits`, or a reason that is worded to follow the digits.
    #[inline]
    pub(super) fn format_number<'a>(
        &'a mut self,
        digits: &'a str,
        format: NumberFormat,
        usage: TextUsage,
    ) -> Result<CellText<'a>, &'static str> {
        self.buffer.clear();
        match format {
            NumberFormat::Date
            | NumberFormat::DateTime
            | NumberFormat::Time
            | NumberFormat::Duration => {
                self.write_temporal(parse_finite(digits)?, format)?;
                return Ok(CellText::String(&self.buffer));
            }
            NumberFormat::Padded(pattern)
                if !pattern.has_hyphens()
                    || matches!(usage, TextUsage::Inference | TextUsage::TextColumn) =>
            {
                let integer = digits.strip_suffix(".0").unwrap_or(digits);
                if integer.bytes().all(|byte| byte.is_ascii_digit()) {
                    pattern.write_digits(integer, &mut self.buffer);
                    return Ok(CellText::String(&self.buffer));
                }
            }
            NumberFormat::General | NumberFormat::Fraction | NumberFormat::Padded(_) => {}
        }
        let needs_fraction = format == NumberFormat::Fraction && usage == TextUsage::Inference;
        if is_canonical(digits) {
            if !needs_fraction {
                return Ok(CellText::Literal(digits));
            }
            self.buffer.push_str(digits);
        } else {
            self.write_number(parse_finite(digits)?, usage);
        }
        // Whole amounts in a format such as 0.00 must not make a column of integers.
        if needs_fraction && !self.buffer.contains(['.', 'e']) {
            self.buffer.push_str(".0");
        }
        Ok(CellText::Literal(&self.buffer))
    }

    /// Writes the shortest digits that identify `number`. If an exact column cannot hold those, it
    /// writes the digits that Excel shows, which lack the rounding error of a calculation.
    fn write_number(&mut self, number: f64, usage: TextUsage) {
        write_shortest(&mut self.buffer, number);
        if let TextUsage::ExactColumn(scale) = usage
            && number.abs() < MAX_ROUNDED_MAGNITUDE
            && let Some((_, fraction)) = self.buffer.split_once('.')
            && fraction.len() > scale.into()
            && let Ok(rounded) = format!("{number:.0$e}", MAX_SIGNIFICANT_DIGITS - 1).parse()
        {
            self.buffer.clear();
            write_shortest(&mut self.buffer, rounded);
        }
    }

    /// `serial` is in days. It is rounded to milliseconds, which is the resolution of Excel.
    fn write_temporal(&mut self, serial: f64, format: NumberFormat) -> Result<(), &'static str> {
        const INVALID_DATE_REASON: &str =
            "has a date format, but is not a date of Excel's calendar";
        let millis = (serial * MILLIS_PER_DAY as f64).round() as i64;
        let lacks_date = self.date_system == DateSystem::From1900 && (0.0..1.0).contains(&serial);
        let is_duration = match format {
            NumberFormat::Duration => true,
            NumberFormat::Time => serial < MAX_TIME_DAYS,
            _ => lacks_date && millis != 0,
        };
        if is_duration {
            if millis < 0 {
                self.buffer.push('-');
            }
            write_time(&mut self.buffer, millis.unsigned_abs());
            return Ok(());
        }
        let days = self
            .date_system
            .convert_serial_to_days(millis.div_euclid(MILLIS_PER_DAY))
            .filter(|days| DAY_RANGE.contains(days))
            .ok_or(INVALID_DATE_REASON)?;
        let (year, month, day) = civil_from_days(days);
        write_digit_pair(&mut self.buffer, year as u64 / 100);
        write_digit_pair(&mut self.buffer, year as u64 % 100);
        for component in [month, day] {
            self.buffer.push('-');
            write_digit_pair(&mut self.buffer, component.into());
        }
        // A time that the format hides is part of the value.
        let millis_of_day = millis.rem_euclid(MILLIS_PER_DAY);
        if format != NumberFormat::Date || millis_of_day != 0 {
            self.buffer.push(' ');
            write_time(&mut self.buffer, millis_of_day as u64);
        }
        Ok(())
    }
}

fn parse_finite(digits: &str) -> Result<f64, &'static str> {
    fast_float2::parse(digits.trim_ascii())
        .ok()
        .filter(|number: &f64| number.is_finite())
        .ok_or("is stored as a number, but is not one")
}

/// Returns whether `digits` is an integer, or a short decimal with no redundant zero. Excel stores
/// other numbers with 17 digits, such as 9.9900000000000002 for 9.99.
#[inline]
fn is_canonical(digits: &str) -> bool {
    let unsigned = digits.strip_prefix('-').unwrap_or(digits).as_bytes();
    let integer_length = unsigned
        .iter()
        .position(|byte| !byte.is_ascii_digit())
        .unwrap_or(unsigned.len());
    match unsigned.split_at(integer_length) {
        ([] | [b'0', _, ..], _) => false,
        (_, []) => true,
        (_, [b'.', fraction @ .., b'1'..=b'9']) => {
            unsigned.len() <= MAX_SIGNIFICANT_DIGITS + 1 && fraction.iter().all(u8::is_ascii_digit)
        }
        _ => false,
    }
}

fn write_shortest(output: &mut String, number: f64) {
    // Writing to a `String` cannot fail.
    let _ = if number == 0.0 || POSITIONAL_RANGE.contains(&number.abs()) {
        write!(output, "{number}")
    } else {
        write!(output, "{number:e}")
    };
}

#[inline]
fn write_digit_pair(output: &mut String, number: u64) {
    output.push(char::from(b'0' + (number / 10 % 10) as u8));
    output.push(char::from(b'0' + (number % 10) as u8));
}

/// Writes `HH:mm:ss` and any milliseconds. The hours may exceed 24.
fn write_time(output: &mut String, millis: u64) {
    let seconds = millis / 1000;
    let hours = seconds / 3600;
    if hours >= 100 {
        output.push_str(&(hours / 100).to_string());
    }
    write_digit_pair(output, hours % 100);
    for component in [seconds / 60 % 60, seconds % 60] {
        output.push(':');
        write_digit_pair(output, component);
    }
    if !millis.is_multiple_of(1000) {
        output.push('.');
        write_digit_pair(output, millis % 1000 / 10);
        output.push(char::from(b'0' + (millis % 10) as u8));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_their_value_without_redundant_digits() {
        let mut formatter = CellFormatter::new(DateSystem::From1900);
        for (digits, usage, expected) in [
            ("9.9900000000000002", TextUsage::OtherColumn, "9.99"),
            ("12.0", TextUsage::Inference, "12"),
            ("1.5E-2", TextUsage::Inference, "0.015"),
            ("1E+300", TextUsage::Inference, "1e300"),
            ("1.2345E+18", TextUsage::TextColumn, "1234500000000000000"),
            ("9007199254740993", TextUsage::Inference, "9007199254740993"),
            (
                "0.30000000000000004",
                TextUsage::OtherColumn,
                "0.30000000000000004",
            ),
            ("0.30000000000000004", TextUsage::ExactColumn(2), "0.3"),
            (
                "0.33333333333333331",
                TextUsage::ExactColumn(2),
                "0.333333333333333",
            ),
            (
                "1234567890123456.5",
                TextUsage::ExactColumn(0),
                "1234567890123456.5",
            ),
        ] {
            let text = formatter.format_number(digits, NumberFormat::General, usage);
            assert_eq!(text, Ok(CellText::Literal(expected)));
        }
        assert_eq!(
            formatter.format_number("12", NumberFormat::Fraction, TextUsage::Inference),
            Ok(CellText::Literal("12.0"))
        );
        for digits in ["NaN", "1e999", "1,5", "-", "1}"] {
            let text = formatter.format_number(digits, NumberFormat::General, TextUsage::Inference);
            assert!(text.is_err(), "{digits}");
        }
    }

    #[test]
    fn serial_numbers_become_dates_times_and_durations() {
        let mut formatter = CellFormatter::new(DateSystem::From1900);
        for (digits, format, expected) in [
            ("1", NumberFormat::Date, Some("1900-01-01")),
            ("45688", NumberFormat::Date, Some("2025-01-31")),
            ("45688.5", NumberFormat::Date, Some("2025-01-31 12:00:00")),
            (
                "45688.99999999999",
                NumberFormat::DateTime,
                Some("2025-02-01 00:00:00"),
            ),
            (
                "45688.000001423614",
                NumberFormat::DateTime,
                Some("2025-01-31 00:00:00.123"),
            ),
            ("0.73958333333333337", NumberFormat::Time, Some("17:45:00")),
            ("45688.25", NumberFormat::Time, Some("2025-01-31 06:00:00")),
            ("-5.5", NumberFormat::Duration, Some("-132:00:00")),
            ("0", NumberFormat::Date, None),
            ("60", NumberFormat::Date, None),
            ("-1", NumberFormat::Date, None),
            ("1e300", NumberFormat::Date, None),
        ] {
            let text = formatter.format_number(digits, format, TextUsage::Inference);
            assert_eq!(text.ok(), expected.map(CellText::String), "{digits}");
        }
    }
}
