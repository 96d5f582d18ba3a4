//! Time zones and UTC offsets.

use std::fmt::{self, Debug, Display};
use std::str::FromStr;

use jiff::tz::{self, AmbiguousOffset};

use super::cursor::Cursor;
use super::date_time::ParsedDateTime;
use crate::{Error, Result, bail, error, quote_text};

/// Which instant a local time means if it occurs twice, because clocks go back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RepeatedHour {
    /// The instant before the clocks go back.
    Earlier,
    /// The instant after the clocks go back.
    Later,
}

impl Display for RepeatedHour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Earlier => "earlier",
            Self::Later => "later",
        })
    }
}

impl FromStr for RepeatedHour {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "earlier" => Ok(Self::Earlier),
            "later" => Ok(Self::Later),
            _ => bail!(
                Invalid,
                "expected earlier or later, but got {}",
                quote_text(text)
            ),
        }
    }
}

/// A time zone, parsed from an IANA name (`Europe/Berlin`) or a fixed offset (`+08:00`, `GMT+8`).
#[derive(Clone)]
pub struct TimeZone {
    name: String,
    rules: tz::TimeZone,
}

impl TimeZone {
    /// Returns the text from which the time zone was parsed.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the UTC offset in seconds at a local time, or the reason why there is none.
    pub(super) fn get_offset_at_local_time(
        &self,
        time: &ParsedDateTime,
        repeated_hour: Option<RepeatedHour>,
    ) -> Result<i32, String> {
        let local_time = jiff::civil::DateTime::new(
            time.year as i16,
            time.month as i8,
            time.day as i8,
            time.hour as i8,
            time.minute as i8,
            time.second as i8,
            0,
        )
        .map_err(|cause| cause.to_string())?;
        match self.rules.to_ambiguous_timestamp(local_time).offset() {
            AmbiguousOffset::Unambiguous { offset } => Ok(offset.seconds()),
            AmbiguousOffset::Fold { before, after } => match repeated_hour {
                Some(RepeatedHour::Earlier) => Ok(before.seconds()),
                Some(RepeatedHour::Later) => Ok(after.seconds()),
                None => Err(format!(
                    "occurs twice when clocks go back in {}; add its UTC offset, or set \
                     `repeated_hour=earlier` or `repeated_hour=later`",
                    self.name
                )),
            },
            AmbiguousOffset::Gap { .. } => Err(format!(
                "falls in the gap when clocks go forward in {}; correct it, or add its UTC offset",
                self.name
            )),
        }
    }

    /// Returns the UTC offset in seconds at an instant, or `None` if the instant is out of range.
    pub fn get_offset_at_instant(&self, micros: i64) -> Option<i32> {
        let instant = jiff::Timestamp::from_microsecond(micros).ok()?;
        Some(self.rules.to_offset(instant).seconds())
    }
}

impl Debug for TimeZone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl FromStr for TimeZone {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let rules = match parse_fixed_offset(name) {
            Some(offset) => tz::TimeZone::fixed(offset),
            None => tz::TimeZone::get(name).map_err(|cause| {
                error!(
                    Invalid,
                    "there is no time zone {}; use a name such as Asia/Shanghai, or an offset such as +08:00",
                    quote_text(name)
                )
                .with_source(cause)
            })?,
        };
        Ok(Self {
            name: name.into(),
            rules,
        })
    }
}

fn parse_fixed_offset(text: &str) -> Option<tz::Offset> {
    let mut cursor = Cursor::new(text);
    let offset_seconds = cursor.parse_utc_offset().filter(|_| cursor.is_at_end())?;
    tz::Offset::from_seconds(offset_seconds).ok()
}

/// The syntax of a formatted UTC offset.
#[derive(Clone, Copy)]
pub(super) enum OffsetStyle {
    /// `Z` or `+02:00`.
    Iso8601,
    /// `+0000` or `+0200`.
    Rfc822,
}

/// Appends a UTC offset, with seconds only if they are not zero.
pub(super) fn write_utc_offset(output: &mut Vec<u8>, offset_seconds: i32, style: OffsetStyle) {
    let separator = match style {
        OffsetStyle::Iso8601 if offset_seconds == 0 => return output.push(b'Z'),
        OffsetStyle::Iso8601 => ":",
        OffsetStyle::Rfc822 => "",
    };
    let sign = if offset_seconds < 0 { '-' } else { '+' };
    let magnitude = offset_seconds.abs();
    let hours = magnitude / 3600;
    let minutes = magnitude / 60 % 60;
    let seconds = magnitude % 60;
    output.extend(format!("{sign}{hours:02}{separator}{minutes:02}").bytes());
    if seconds != 0 {
        output.extend(format!("{separator}{seconds:02}").bytes());
    }
}
