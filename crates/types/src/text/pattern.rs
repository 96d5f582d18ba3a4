//! Date patterns in Java's syntax, such as `yyyy-MM-dd HH:mm:ss`.

use std::iter;
use std::str::FromStr;

use super::cursor::{Cursor, MAX_FRACTION_DIGITS};
use super::date_time::{MONTH_NAMES, ParsedDateTime, WEEKDAY_NAMES};
use super::time_zone::{OffsetStyle, write_utc_offset};
use crate::calendar::{self, MICROS_PER_DAY};
use crate::{Error, Result, bail, quote_text};

const FIELD_LETTERS: &str = "yuMdHhmsSaEXxZz";
const MAX_FIELD_WIDTH: usize = 9;
/// The last year that two digits mean in POSIX.
pub const DEFAULT_YEAR_PIVOT: i16 = 2068;

#[derive(Clone, Copy, Debug)]
enum Element {
    Literal(char),
    /// A pattern letter and its width, which is the number of times that it is repeated.
    Field(char, usize),
}

/// A date or timestamp pattern in Java's syntax, such as `yyyy-MM-dd HH:mm:ss`.
#[derive(Clone, Debug)]
pub struct DatePattern {
    elements: Vec<Element>,
}

impl FromStr for DatePattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut elements = Vec::new();
        let mut chars = text.chars().peekable();
        let mut is_in_quotes = false;
        while let Some(c) = chars.next() {
            if c == '\'' && chars.next_if_eq(&'\'').is_none() {
                is_in_quotes = !is_in_quotes;
            } else if is_in_quotes || !c.is_ascii_alphabetic() {
                elements.push(Element::Literal(c));
            } else {
                let width = 1 + iter::from_fn(|| chars.next_if_eq(&c)).count();
                if !FIELD_LETTERS.contains(c) || width > MAX_FIELD_WIDTH {
                    bail!(
                        Invalid,
                        "the date pattern {} has an unknown field {}; use yyyy, MM, MMM, dd, HH, hh, mm, ss, SSS, a, EEE and XXX, \
                         with other letters in single quotes",
                        quote_text(text),
                        c.to_string().repeat(width.min(MAX_FIELD_WIDTH))
                    );
                }
                elements.push(Element::Field(c, width));
            }
        }
        let pattern = Self { elements };
        let problem = if is_in_quotes {
            Some("has an unclosed single quote")
        } else {
            pattern.find_problem()
        };
        match problem {
            Some(problem) => bail!(Invalid, "the date pattern {} {problem}", quote_text(text)),
            None => Ok(pattern),
        }
    }
}

impl DatePattern {
    /// Returns the reason why the pattern does not determine one date and time, if there is one.
    fn find_problem(&self) -> Option<&'static str> {
        if !(self.has_any_field("yu") && self.has_any_field("M") && self.has_any_field("d")) {
            Some("needs yyyy, MM and dd (mm is the minute)")
        } else if self.has_any_field("h") && !self.has_any_field("a") {
            Some("has a 12-hour field but no AM or PM; use HH, or add the field a")
        } else if (0..self.elements.len()).any(|index| self.is_undelimited_offset(index)) {
            Some(
                "has a number after its zone, which would be parsed as part of the offset; put a space between them",
            )
        } else {
            None
        }
    }

    fn has_any_field(&self, letters: &str) -> bool {
        self.elements.iter().any(|element| match *element {
            Element::Field(letter, _) => letters.contains(letter),
            Element::Literal(_) => false,
        })
    }

    /// Returns whether digits directly follow the element at `index`, so only its width delimits it.
    fn is_followed_by_digits(&self, index: usize) -> bool {
        match self.elements.get(index + 1) {
            Some(&Element::Field('M', width)) => width <= 2,
            Some(&Element::Field(letter, _)) => "yudHhmsS".contains(letter),
            Some(&Element::Literal(c)) => c.is_ascii_digit(),
            None => false,
        }
    }

    /// Returns whether the element at `index` is a UTC offset that would consume the next number.
    fn is_undelimited_offset(&self, index: usize) -> bool {
        let is_offset = matches!(
            self.elements[index],
            Element::Field('X' | 'x' | 'Z' | 'z', _)
        );
        let is_followed_by_offset_symbol = matches!(
            self.elements.get(index + 1),
            Some(Element::Literal(':' | '+' | '-'))
        );
        is_offset && self.is_followed_by_digits(index + usize::from(is_followed_by_offset_symbol))
    }

    pub(super) fn has_time(&self) -> bool {
        self.has_any_field("Hh")
    }

    /// Returns the pattern's part of [`to_fingerprint_text`](super::TextFormat::to_fingerprint_text).
    pub(super) fn to_fingerprint_text(&self) -> String {
        let format_element = |element: &Element| match *element {
            Element::Literal('"') => "Literal('\"')".into(),
            Element::Literal(c) => format!("Literal('{}')", c.escape_debug()),
            Element::Field(letter, width) => format!("Field('{letter}', {width})"),
        };
        let elements: Vec<_> = self.elements.iter().map(format_element).collect();
        format!("Pattern([{}])", elements.join(", "))
    }

    /// Parses the whole of `text`, or returns `None` if it does not match the pattern. A
    /// two-digit year is one of the 100 years up to `year_pivot`.
    pub(super) fn parse_date_time(&self, text: &str, year_pivot: i16) -> Option<ParsedDateTime> {
        let mut cursor = Cursor::new(text);
        let mut parsed = ParsedDateTime {
            has_time: self.has_time(),
            ..ParsedDateTime::default()
        };
        let mut am_pm_hours = 0;
        for (index, element) in self.elements.iter().enumerate() {
            let is_fixed_width = self.is_followed_by_digits(index);
            let mut parse_number = |width: usize| {
                if is_fixed_width {
                    cursor.parse_fixed_width(width.max(2))
                } else {
                    cursor.parse_number(width.max(2))
                }
            };
            match *element {
                Element::Field('M', width @ ..=2) => parsed.month = parse_number(width)?,
                Element::Field('d', width) => parsed.day = parse_number(width)?,
                Element::Field('H', width) => parsed.hour = parse_number(width)?,
                Element::Field('h', width) => {
                    parsed.hour = parse_number(width).filter(|hour| (1..=12).contains(hour))? % 12;
                }
                Element::Field('m', width) => parsed.minute = parse_number(width)?,
                Element::Field('s', width) => parsed.second = parse_number(width)?,
                Element::Field('y' | 'u', 2) => {
                    let year_pivot = i64::from(year_pivot);
                    let digits = i64::from(cursor.parse_fixed_width(2)?);
                    let year = year_pivot - (year_pivot - digits).rem_euclid(100);
                    parsed.year = year.try_into().ok()?;
                    parsed.has_two_digit_year = true;
                }
                Element::Field('y' | 'u', _) => parsed.year = cursor.parse_fixed_width(4)?,
                Element::Field('M', _) => parsed.month = cursor.parse_name(&MONTH_NAMES)?,
                Element::Field('S', width) if is_fixed_width => {
                    parsed.nanos = cursor.parse_nanos(width)?;
                }
                Element::Field('S', _) => parsed.nanos = cursor.parse_nanos(MAX_FRACTION_DIGITS)?,
                Element::Field('a', _) => am_pm_hours = cursor.parse_am_pm()?,
                Element::Field('E', _) => drop(cursor.parse_name(&WEEKDAY_NAMES)?),
                Element::Field(..) => parsed.offset_seconds = Some(cursor.parse_utc_offset()?),
                Element::Literal(c) => {
                    // The text has been trimmed, so whitespace is optional at either end.
                    let is_optional =
                        c.is_whitespace() && [0, text.len()].contains(&cursor.remaining_bytes());
                    if !cursor.consume_prefix(c.encode_utf8(&mut [0; 4])) && !is_optional {
                        return None;
                    }
                }
            }
        }
        if self.has_any_field("h") {
            parsed.hour += am_pm_hours;
        }
        cursor.is_at_end().then_some(parsed)
    }

    /// Appends a local time whose UTC offset is `offset_seconds`.
    pub(super) fn write_date_time(
        &self,
        output: &mut Vec<u8>,
        local_micros: i64,
        offset_seconds: i32,
    ) {
        let days = local_micros.div_euclid(MICROS_PER_DAY);
        let micros_of_day = local_micros.rem_euclid(MICROS_PER_DAY);
        let (year, month, day) = calendar::civil_from_days(days);
        let second_of_day = micros_of_day / 1_000_000;
        let hour = second_of_day / 3600;
        let nanos = micros_of_day % 1_000_000 * 1000;
        for (index, element) in self.elements.iter().enumerate() {
            let min_width = if self.is_followed_by_digits(index) {
                2
            } else {
                1
            };
            let format_number = |number: i64, width: usize| {
                format!("{number:0width$}", width = width.max(min_width))
            };
            let text = match *element {
                Element::Literal(c) => c.to_string(),
                Element::Field('y' | 'u', 2) => format_number(year.rem_euclid(100), 2),
                Element::Field('y' | 'u', _) => format_number(year, 4),
                Element::Field('M', width @ ..=2) => format_number(month.into(), width),
                Element::Field('M', width) => format_name(MONTH_NAMES[month as usize - 1], width),
                Element::Field('d', width) => format_number(day.into(), width),
                Element::Field('H', width) => format_number(hour, width),
                Element::Field('h', width) => format_number((hour + 11) % 12 + 1, width),
                Element::Field('m', width) => format_number(second_of_day / 60 % 60, width),
                Element::Field('s', width) => format_number(second_of_day % 60, width),
                Element::Field('S', width) => {
                    format_number(nanos, MAX_FRACTION_DIGITS)[..width].to_owned()
                }
                Element::Field('a', _) => (if hour < 12 { "AM" } else { "PM" }).to_owned(),
                Element::Field('E', width) => {
                    format_name(WEEKDAY_NAMES[days.rem_euclid(7) as usize], width)
                }
                Element::Field(letter, _) => {
                    let style = match letter {
                        'Z' => OffsetStyle::Rfc822,
                        _ => OffsetStyle::Iso8601,
                    };
                    write_utc_offset(output, offset_seconds, style);
                    continue;
                }
            };
            output.extend(text.bytes());
        }
    }
}

/// Returns a month or weekday name, abbreviated to three letters unless `width` is greater.
fn format_name(name: &str, width: usize) -> String {
    if width > 3 { name } else { &name[..3] }.to_owned()
}
