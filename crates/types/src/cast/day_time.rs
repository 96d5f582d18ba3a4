//! One exact representation for dates and timestamps of every unit and range, and its text.

use arrow_array::Array;
use arrow_schema::{DataType, TimeUnit};

use crate::arrays::get_native_values;
use crate::calendar::{MICROS_PER_DAY, civil_from_days};

pub(super) const NANOS_PER_SECOND: i64 = 1_000_000_000;
const NANOS_PER_DAY: i64 = 86_400 * NANOS_PER_SECOND;
/// The Julian day number of 1970-01-01.
const EPOCH_JULIAN_DAY: i64 = 2_440_588;

/// A day and a time within it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct DayTime {
    /// The days since 1970-01-01.
    pub(super) days: i64,
    /// The nanoseconds since midnight.
    pub(super) nanos: i64,
}

impl DayTime {
    const INFINITY: Self = Self::from_days(i64::MAX);
    const NEGATIVE_INFINITY: Self = Self::from_days(i64::MIN);

    const fn from_days(days: i64) -> Self {
        Self { days, nanos: 0 }
    }

    /// Converts a number of units since 1970. `nanos_per_unit` must divide a day.
    #[inline(always)]
    pub(super) fn from_count(count: i64, nanos_per_unit: i64) -> Self {
        let units_per_day = NANOS_PER_DAY / nanos_per_unit;
        Self {
            days: count.div_euclid(units_per_day),
            nanos: count.rem_euclid(units_per_day) * nanos_per_unit,
        }
    }

    /// Converts the nanoseconds and the Julian day of a Parquet INT96.
    pub(super) fn from_int96(bytes: [u8; 12]) -> Self {
        let [nanos @ .., day_0, day_1, day_2, day_3] = bytes;
        let julian_day = i32::from_le_bytes([day_0, day_1, day_2, day_3]);
        let mut time = Self::from_count(i64::from_le_bytes(nanos), 1);
        time.days += i64::from(julian_day) - EPOCH_JULIAN_DAY;
        if time.days < i64::MIN / MICROS_PER_DAY - 1 {
            // Spark's microseconds overflow after the year 287,000, and wrap back when it reads them.
            let micros = time.days.wrapping_mul(MICROS_PER_DAY);
            return Self::from_count(micros.wrapping_add(time.nanos / 1000), 1000);
        }
        time
    }

    pub(super) fn is_infinite(self) -> bool {
        self == Self::INFINITY || self == Self::NEGATIVE_INFINITY
    }

    /// Formats the time as a column's value is formatted, but with all of its digits.
    pub(super) fn format_timestamp(self, is_instant: bool) -> String {
        let date = format_date(self.days);
        if self.is_infinite() {
            return date;
        }
        let time = format_time_of_day(self.nanos.into());
        let zone = if is_instant { "Z" } else { "" };
        format!("{date} {time}{zone}")
    }
}

pub(super) fn get_nanos_per_unit(unit: TimeUnit) -> i64 {
    match unit {
        TimeUnit::Second => NANOS_PER_SECOND,
        TimeUnit::Millisecond => 1_000_000,
        TimeUnit::Microsecond => 1000,
        TimeUnit::Nanosecond => 1,
    }
}

/// Returns the values of a date or timestamp array, or `None` for an array of another type.
///
/// DuckDB and PostgreSQL store infinity as the extreme integers. As nanoseconds, those are valid
/// times, which pandas uses.
pub(super) fn read_day_times(array: &dyn Array) -> Option<Vec<DayTime>> {
    Some(match array.data_type() {
        DataType::Date32 => {
            let convert_days = |&days: &i32| match days {
                i32::MAX => DayTime::INFINITY,
                _ if days <= -i32::MAX => DayTime::NEGATIVE_INFINITY,
                _ => DayTime::from_days(days.into()),
            };
            let values = get_native_values::<i32>(array);
            values.iter().map(convert_days).collect()
        }
        DataType::Timestamp(TimeUnit::Second, _) => read_counts::<NANOS_PER_SECOND>(array),
        DataType::Timestamp(TimeUnit::Millisecond, _) | DataType::Date64 => {
            read_counts::<1_000_000>(array)
        }
        DataType::Timestamp(TimeUnit::Microsecond, _) => read_counts::<1000>(array),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => read_counts::<1>(array),
        _ => return None,
    })
}

/// The unit is a constant, so that the divisions compile to multiplications.
fn read_counts<const NANOS_PER_UNIT: i64>(array: &dyn Array) -> Vec<DayTime> {
    let convert_count = |&count: &i64| match count {
        i64::MAX if NANOS_PER_UNIT > 1 => DayTime::INFINITY,
        _ if NANOS_PER_UNIT > 1 && count <= -i64::MAX => DayTime::NEGATIVE_INFINITY,
        _ => DayTime::from_count(count, NANOS_PER_UNIT),
    };
    let values = get_native_values::<i64>(array);
    values.iter().map(convert_count).collect()
}

/// Formats a day in ISO 8601, where a year outside 0 to 9999 has a sign.
pub(super) fn format_date(days: i64) -> String {
    match days {
        i64::MAX => "infinity".into(),
        i64::MIN => "-infinity".into(),
        _ => match civil_from_days(days) {
            (year @ 0..=9999, month, day) => format!("{year:04}-{month:02}-{day:02}"),
            (year, month, day) => format!("{year:+05}-{month:02}-{day:02}"),
        },
    }
}

/// Formats nanoseconds since midnight, with no fraction or one of 3, 6 or 9 digits.
pub(super) fn format_time_of_day(nanos: i128) -> String {
    let sign = if nanos < 0 { "-" } else { "" };
    let seconds = nanos.abs() / i128::from(NANOS_PER_SECOND);
    let fraction = match nanos.abs() % i128::from(NANOS_PER_SECOND) {
        0 => String::new(),
        fraction if fraction % 1_000_000 == 0 => format!(".{:03}", fraction / 1_000_000),
        fraction if fraction % 1000 == 0 => format!(".{:06}", fraction / 1000),
        fraction => format!(".{fraction:09}"),
    };
    let hours = seconds / 3600;
    let minutes = seconds / 60 % 60;
    format!(
        "{sign}{hours:02}:{minutes:02}:{:02}{fraction}",
        seconds % 60
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn int96_gives_back_the_microseconds_that_spark_wrote() {
        for micros in [
            0,
            -1,
            253_402_300_799_999_999,
            9_089_380_393_200_000_000_i64,
        ] {
            let julian_micros = micros.wrapping_add(EPOCH_JULIAN_DAY * MICROS_PER_DAY);
            let nanos = julian_micros % MICROS_PER_DAY * 1000;
            let julian_day = (julian_micros / MICROS_PER_DAY) as i32;
            let bytes = [&nanos.to_le_bytes()[..], &julian_day.to_le_bytes()].concat();
            let time = DayTime::from_int96(bytes.try_into().unwrap());
            assert_eq!(time, DayTime::from_count(micros, 1000));
        }
    }
}
