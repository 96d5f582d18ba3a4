//! Converts between dates of the proleptic Gregorian calendar and days since 1970-01-01.

use std::ops::RangeInclusive;

/// The number of microseconds in a day.
pub const MICROS_PER_DAY: i64 = 86_400_000_000;
/// The days from 0001-01-01 to 9999-12-31: the dates that every Delta engine supports.
pub const DAY_RANGE: RangeInclusive<i64> = -719_162..=2_932_896;
/// [`DAY_RANGE`] in microseconds since 1970-01-01 00:00:00.
pub const MICROS_RANGE: RangeInclusive<i64> =
    *DAY_RANGE.start() * MICROS_PER_DAY..=(*DAY_RANGE.end() + 1) * MICROS_PER_DAY - 1;

/// The number of days from 0000-03-01, where a 400-year era starts, to 1970-01-01.
const EPOCH_OFFSET_DAYS: i64 = 719_468;
const DAYS_PER_ERA: i64 = 146_097;
const DAYS_PER_FOUR_YEARS: u32 = 1461;

/// Returns the days since 1970-01-01, or `None` if the date does not exist in the years 1 to 9999.
#[inline(always)]
pub fn days_from_civil(year: u32, month: u32, day: u32) -> Option<i64> {
    let is_in_range = (year <= 9999) & (month <= 12) & (day <= 31);
    let (days, is_valid) =
        is_in_range.then(|| days_from_civil_branchless(year as u16, month as u8, day as u8))?;
    is_valid.then_some(days.into())
}

/// Returns the days since 1970-01-01, and whether the date exists in the years 1 to 9999.
///
/// It is branchless, so that a loop over it is vectorized.
#[inline(always)]
pub fn days_from_civil_branchless(year: u16, month: u8, day: u8) -> (i32, bool) {
    let year = i32::from(year);
    let month = i32::from(month);
    let day = i32::from(day);
    // Exact for any number below 43,699.
    let divide_by_100 = |number: i32| (number * 5243) >> 19;
    let is_leap_year = year & (3 + 12 * i32::from(divide_by_100(year) * 100 == year)) == 0;
    let days_in_month = if month == 2 {
        28 + i32::from(is_leap_year)
    } else {
        30 + ((month ^ month >> 3) & 1)
    };
    let is_valid = (1..=9999).contains(&year)
        & (1..=12).contains(&month)
        & (day >= 1)
        & (day <= days_in_month);
    // Starting the year in March makes the leap day its last day.
    let year_borrow = i32::from(month <= 2);
    let year = year - year_borrow;
    let month = month + 12 * year_borrow;
    let leap_day_count = (year >> 2) - divide_by_100(year) + (divide_by_100(year) >> 2);
    let days_before_month = (979 * month - 2919) >> 5;
    let days = year * 365 + leap_day_count + days_before_month + day - 1 - EPOCH_OFFSET_DAYS as i32;
    (days, is_valid)
}

/// Returns the year, month and day of a day in [`DAY_RANGE`], or an unspecified date outside it.
#[inline(always)]
pub fn civil_from_days_in_range(days: i32) -> (u32, u32, u32) {
    let quarter_days = (days.wrapping_add(EPOCH_OFFSET_DAYS as i32) as u32 & 0x3f_ffff) * 4 + 3;
    let century = quarter_days / DAYS_PER_ERA as u32;
    let quarter_days_of_century = (quarter_days % DAYS_PER_ERA as u32) | 3;
    let year_of_century = quarter_days_of_century / DAYS_PER_FOUR_YEARS;
    let day_of_year = quarter_days_of_century % DAYS_PER_FOUR_YEARS / 4;
    let months_since_march = (5 * day_of_year + 2) / 153;
    let year_carry = u32::from(months_since_march >= 10);
    (
        century * 100 + year_of_century + year_carry,
        months_since_march + 3 - 12 * year_carry,
        day_of_year - (153 * months_since_march + 2) / 5 + 1,
    )
}

/// Returns the year, month and day of any number of days since 1970-01-01.
pub fn civil_from_days(days: i64) -> (i64, u32, u32) {
    let (year, month, day) = civil_from_days_in_range(days.rem_euclid(DAYS_PER_ERA) as i32);
    let era = days.div_euclid(DAYS_PER_ERA);
    (era * 400 + i64::from(year), month, day)
}
