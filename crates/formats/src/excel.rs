//! The limits and the calendar of Excel, which the reader and the writer of workbooks share.

/// The number of rows in a sheet.
pub(crate) const MAX_SHEET_ROWS: u64 = 1 << 20;
/// The number of decimal digits that Excel keeps of a number that is typed or shown.
pub(crate) const MAX_SIGNIFICANT_DIGITS: usize = 15;
pub(crate) const MILLIS_PER_DAY: i64 = 86_400_000;

/// The serial number of 1970-01-01 in each date system.
const UNIX_EPOCH_SERIAL_1900: i64 = 25_569;
const UNIX_EPOCH_SERIAL_1904: i64 = 24_107;
/// The serial number of 1900-02-29, which exists only in Excel.
const FALSE_LEAP_DAY_SERIAL: i64 = 60;

/// How a workbook numbers its days.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum DateSystem {
    /// Day 1 is 1900-01-01.
    #[default]
    From1900,
    /// Day 0 is 1904-01-01, as in early versions for the Macintosh.
    From1904,
}

impl DateSystem {
    /// Returns the days since 1970-01-01, or `None` if Excel has no such date.
    pub(crate) fn convert_serial_to_days(self, serial: i64) -> Option<i64> {
        match (self, serial) {
            (Self::From1904, 0..) => Some(serial - UNIX_EPOCH_SERIAL_1904),
            (Self::From1900, 1..FALSE_LEAP_DAY_SERIAL) => Some(serial + 1 - UNIX_EPOCH_SERIAL_1900),
            (Self::From1900, _) if serial > FALSE_LEAP_DAY_SERIAL => {
                Some(serial - UNIX_EPOCH_SERIAL_1900)
            }
            _ => None,
        }
    }
}

/// Returns the serial number, in the 1900 system, of a number of days since 1970-01-01. Returns
/// `None` before 1900-03-01, where programs disagree about serial numbers.
pub(crate) fn convert_days_to_serial(days: i64) -> Option<i64> {
    Some(days + UNIX_EPOCH_SERIAL_1900).filter(|&serial| serial > FALSE_LEAP_DAY_SERIAL)
}

#[cfg(test)]
mod tests {
    use tunnel_types::calendar::days_from_civil;

    use super::*;

    #[test]
    fn serial_numbers_skip_the_false_leap_day() {
        for (date_system, serial, expected_days) in [
            (DateSystem::From1900, 59, days_from_civil(1900, 2, 28)),
            (DateSystem::From1900, 60, None),
            (DateSystem::From1900, 61, days_from_civil(1900, 3, 1)),
            (DateSystem::From1904, 0, days_from_civil(1904, 1, 1)),
            (DateSystem::From1904, -1, None),
        ] {
            assert_eq!(date_system.convert_serial_to_days(serial), expected_days);
        }
        let convert_date =
            |month, day| days_from_civil(1900, month, day).and_then(convert_days_to_serial);
        assert_eq!(convert_date(3, 1), Some(61));
        assert_eq!(convert_date(2, 28), None);
    }
}
