//! The text of pandas periods, which are stored as the number of periods since 1970.

use super::day_time::{DayTime, NANOS_PER_SECOND, format_date};

const WEEKDAYS: [&str; 7] = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"];
/// 1969-12-28, the Sunday that ends week 0, in days since 1970-01-01.
const FIRST_WEEK_END_DAYS: i64 = -4;

/// The length of a period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PeriodUnit {
    Year,
    Quarter,
    Month,
    /// `last_weekday` is 0 for Sunday.
    Week {
        last_weekday: i64,
    },
    Day,
    /// An hour or less, with this many nanoseconds.
    Time(i64),
}

impl PeriodUnit {
    /// Parses a pandas frequency, such as `M` or `2Q-DEC`. A multiple does not affect the ordinal.
    pub(super) fn from_frequency(frequency: &str) -> Option<Self> {
        let frequency = frequency.trim_start_matches(|c: char| c.is_ascii_digit());
        let (unit, anchor) = frequency.split_once('-').unwrap_or((frequency, "SUN"));
        Some(match unit {
            "Y" | "A" => Self::Year,
            "Q" => Self::Quarter,
            "M" => Self::Month,
            "W" => Self::Week {
                last_weekday: WEEKDAYS.iter().position(|&name| name == anchor)? as i64,
            },
            "D" => Self::Day,
            "h" | "H" => Self::Time(3600 * NANOS_PER_SECOND),
            "min" | "T" => Self::Time(60 * NANOS_PER_SECOND),
            "s" | "S" => Self::Time(NANOS_PER_SECOND),
            "ms" | "L" => Self::Time(1_000_000),
            "us" | "U" => Self::Time(1000),
            "ns" | "N" => Self::Time(1),
            _ => return None,
        })
    }

    /// Formats a period as pandas does, except that a time always has seconds.
    pub(super) fn format_ordinal(self, ordinal: i64) -> String {
        let get_year = |periods_per_year| i128::from(ordinal.div_euclid(periods_per_year)) + 1970;
        match self {
            Self::Year => format!("{:04}", get_year(1)),
            Self::Quarter => format!("{:04}Q{}", get_year(4), ordinal.rem_euclid(4) + 1),
            Self::Month => format!("{:04}-{:02}", get_year(12), ordinal.rem_euclid(12) + 1),
            Self::Week { last_weekday } => {
                let last_day = ordinal
                    .saturating_mul(7)
                    .saturating_add(FIRST_WEEK_END_DAYS + last_weekday);
                let first_day = last_day.saturating_sub(6);
                format!("{}/{}", format_date(first_day), format_date(last_day))
            }
            Self::Day => format_date(ordinal),
            Self::Time(nanos_per_unit) => {
                DayTime::from_count(ordinal, nanos_per_unit).format_timestamp(false)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinal_is_formatted_by_its_frequency() {
        for (frequency, ordinal, expected) in [
            ("Y-DEC", 55, "2025"),
            ("Q-DEC", -1, "1969Q4"),
            ("2M", 660, "2025-01"),
            ("W-SUN", 1, "1969-12-29/1970-01-04"),
            ("D", 20_119, "2025-01-31"),
            ("h", 25, "1970-01-02 01:00:00"),
        ] {
            let unit = PeriodUnit::from_frequency(frequency).unwrap();
            assert_eq!(unit.format_ordinal(ordinal), expected);
        }
        assert_eq!(PeriodUnit::from_frequency("B"), None);
    }
}
