//! Converts the dates that Spark wrote in its legacy calendar, which is Julian before 1582-10-15.

use super::day_time::DayTime;

/// 1582-10-15, the first day on which both calendars agree.
const GREGORIAN_START_DAYS: i64 = -141_427;
/// 1900-01-01. Before it, the legacy calendar also has other UTC offsets.
const STANDARD_OFFSETS_START_DAYS: i64 = -25_567;
/// The number of days from 0000-03-01 in the Julian calendar to 1970-01-01.
const JULIAN_EPOCH_OFFSET_DAYS: i64 = 719_470;
const DAYS_PER_FOUR_YEARS: i64 = 1461;

/// Which values of a file are in Spark's legacy calendar. By default, none is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LegacyCalendar {
    /// Whether dates, and instants other than INT96, are.
    pub(super) has_dates: bool,
    pub(super) has_int96: bool,
    /// Whether the writer's time zone is known to be UTC.
    is_utc: bool,
}

impl LegacyCalendar {
    /// Applies Spark's own rules to the metadata of a Parquet or Avro file. `get_value` returns the
    /// value of a key.
    pub fn from_metadata<'a>(get_value: impl Fn(&str) -> Option<&'a str>) -> Self {
        let has_key = |key| get_value(key).is_some();
        // Early versions of Spark record their schema, but not their version.
        let version = get_value("org.apache.spark.version")
            .or(has_key("org.apache.spark.sql.parquet.row.metadata").then_some("2"));
        let Some(version) = version else {
            return Self::default();
        };
        let numbers = version.split('.').map_while(|number| number.parse().ok());
        let version: Vec<u32> = numbers.collect();
        let is_before = |other: [u32; 2]| !version.is_empty() && version[..] < other[..];
        Self {
            has_dates: is_before([3, 0]) || has_key("org.apache.spark.legacyDateTime"),
            has_int96: is_before([3, 1]) || has_key("org.apache.spark.legacyINT96"),
            is_utc: matches!(
                get_value("org.apache.spark.timeZone"),
                Some("UTC" | "Etc/UTC" | "GMT" | "Etc/GMT" | "Z" | "+00:00")
            ),
        }
    }

    /// Returns whether a stored date or 64-bit instant may differ from its value.
    pub fn affects_dates(self) -> bool {
        self.has_dates
    }

    /// Returns the time that has the same year, month and day in the proleptic Gregorian calendar,
    /// or the [reason](crate::text#reasons) why it is unknown.
    pub(super) fn rebase_time(
        self,
        time: DayTime,
        is_instant: bool,
    ) -> Result<DayTime, &'static str> {
        if time.is_infinite() {
            return Ok(time);
        }
        if is_instant && !self.is_utc && time.days < STANDARD_OFFSETS_START_DAYS {
            return Err(
                "is before 1900 in Spark's legacy calendar, and so depends on the writer's time zone \
                 rules; rewrite the file with Spark's rebase modes for writing set to CORRECTED",
            );
        }
        if time.days >= GREGORIAN_START_DAYS {
            return Ok(time);
        }
        // Years start in March here, so that the leap day is the last day of its year.
        let quarter_days = 4 * (time.days + JULIAN_EPOCH_OFFSET_DAYS) + 3;
        let year = quarter_days.div_euclid(DAYS_PER_FOUR_YEARS);
        let is_leap_day = quarter_days.rem_euclid(DAYS_PER_FOUR_YEARS) / 4 == 365;
        if is_leap_day && (year + 1) % 100 == 0 && (year + 1) % 400 != 0 {
            return Err(
                "is a February 29 of Spark's legacy calendar, which the Gregorian calendar lacks; \
                 correct the date",
            );
        }
        let days = time.days + 2 - year.div_euclid(100) + year.div_euclid(400);
        Ok(DayTime { days, ..time })
    }
}

#[cfg(test)]
mod tests {
    use super::super::day_time::format_date;
    use super::*;

    fn parse_metadata(entries: &[(&str, &'static str)]) -> LegacyCalendar {
        LegacyCalendar::from_metadata(|key| {
            let suffix = key.strip_prefix("org.apache.spark.")?;
            let entry = entries.iter().find(|(name, _)| *name == suffix)?;
            Some(entry.1)
        })
    }

    #[test]
    fn version_and_flags_select_the_calendar() {
        for (entries, expected) in [
            (&[][..], (false, false)),
            (&[("sql.parquet.row.metadata", "{}")], (true, true)),
            (&[("version", "2.4.8")], (true, true)),
            (&[("version", "3.0.1")], (false, true)),
            (&[("version", "10.0.0")], (false, false)),
            (
                &[("version", "4.0.0"), ("legacyDateTime", "")],
                (true, false),
            ),
        ] {
            let calendar = parse_metadata(entries);
            assert_eq!((calendar.has_dates, calendar.has_int96), expected);
        }
    }

    #[test]
    fn julian_date_keeps_its_year_month_and_day() {
        let calendar = parse_metadata(&[("version", "2.4.8")]);
        let rebase_days = |days, is_instant| {
            let time = calendar.rebase_time(DayTime { days, nanos: 0 }, is_instant);
            time.ok().map(|time| format_date(time.days))
        };
        for (days, expected) in [
            (-719_164, Some("0001-01-01")),
            (-354_280, Some("1000-01-01")),
            (-354_222, Some("1000-02-28")),
            (-354_221, None),
            (-354_220, Some("1000-03-01")),
            (-141_428, Some("1582-10-04")),
            (-141_427, Some("1582-10-15")),
        ] {
            assert_eq!(rebase_days(days, false).as_deref(), expected);
        }
        assert_eq!(rebase_days(-25_568, true), None);
        assert_eq!(rebase_days(-25_567, true).as_deref(), Some("1900-01-01"));
    }
}
