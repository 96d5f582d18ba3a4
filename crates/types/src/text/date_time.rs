//! The fields of a parsed date and time, and the names of months and weekdays.

pub(super) const MONTH_NAMES: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

/// Starts at the weekday of 1970-01-01, so that the index is the day number modulo 7.
pub(super) const WEEKDAY_NAMES: [&str; 7] = [
    "Thursday",
    "Friday",
    "Saturday",
    "Sunday",
    "Monday",
    "Tuesday",
    "Wednesday",
];

/// The order of the numeric day and month in a date that ends with its year.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DateOrder {
    /// `31/01/2025`
    DayFirst,
    /// `01/31/2025`
    MonthFirst,
}

/// The fields of a date and time as they appear in text, before any range is checked.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ParsedDateTime {
    /// The year.
    pub year: u32,
    /// Whether the text has only the last two digits of the year, so that its century is assumed.
    pub has_two_digit_year: bool,
    /// The month, starting at 1.
    pub month: u32,
    /// The day of the month, starting at 1.
    pub day: u32,
    /// The hour on a 24-hour clock.
    pub hour: u32,
    /// The minute.
    pub minute: u32,
    /// The second.
    pub second: u32,
    /// The fraction of the second, in nanoseconds.
    pub nanos: u32,
    /// Whether the text has a time of day.
    pub has_time: bool,
    /// The UTC offset in seconds east of Greenwich, if the text has one.
    pub offset_seconds: Option<i32>,
    /// Whether the text is equally valid with the day and the month swapped, or matches another
    /// pattern as another time.
    pub is_ambiguous: bool,
    /// The order of the day and the month, if the text implies one without a pattern.
    pub date_order: Option<DateOrder>,
}

impl ParsedDateTime {
    pub(super) fn from_date(year: u32, month: u32, day: u32) -> Self {
        Self {
            year,
            month,
            day,
            ..Self::default()
        }
    }
}
