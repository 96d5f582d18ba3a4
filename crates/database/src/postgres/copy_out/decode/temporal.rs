//! Decodes dates and timestamps, which count from 2000-01-01.

use tunnel_types::calendar::{DAY_RANGE, MICROS_PER_DAY, MICROS_RANGE, civil_from_days};
use tunnel_types::postgres::{EPOCH_DAYS, EPOCH_MICROS};

use super::wire::{Failure, STRING_HINT, to_fixed_bytes};

const MICROS_PER_SECOND: i64 = 1_000_000;

/// Returns the days since 1970-01-01.
#[inline]
pub(super) fn decode_date(value: &[u8]) -> Result<i32, Failure> {
    let days = i32::from_be_bytes(to_fixed_bytes(value)?);
    let unix_days = i64::from(days) + i64::from(EPOCH_DAYS);
    if DAY_RANGE.contains(&unix_days) {
        return Ok(unix_days as i32);
    }
    Err(reject_time(match days {
        i32::MAX => "infinity".into(),
        i32::MIN => "-infinity".into(),
        _ => format_date(unix_days, ""),
    }))
}

/// Returns the microseconds since 1970-01-01.
#[inline]
pub(super) fn decode_timestamp(value: &[u8]) -> Result<i64, Failure> {
    let micros = i64::from_be_bytes(to_fixed_bytes(value)?);
    let unix_micros = micros.saturating_add(EPOCH_MICROS);
    if MICROS_RANGE.contains(&unix_micros) {
        return Ok(unix_micros);
    }
    Err(reject_time(match micros {
        i64::MAX => "infinity".into(),
        i64::MIN => "-infinity".into(),
        _ => format_timestamp(micros),
    }))
}

fn reject_time(text: String) -> Failure {
    let reason = format!("is outside the years 1 to 9999; {STRING_HINT}");
    Failure::reject(text, reason)
}

/// Formats a date as PostgreSQL does, with `time` before the era.
#[cold]
fn format_date(unix_days: i64, time: &str) -> String {
    let (year, month, day) = civil_from_days(unix_days);
    if year > 0 {
        format!("{year:04}-{month:02}-{day:02}{time}")
    } else {
        format!("{:04}-{month:02}-{day:02}{time} BC", 1 - year)
    }
}

#[cold]
fn format_timestamp(micros: i64) -> String {
    let seconds = micros.rem_euclid(MICROS_PER_DAY) / MICROS_PER_SECOND;
    let time = format!(
        " {:02}:{:02}:{:02}.{:06}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60,
        micros.rem_euclid(MICROS_PER_SECOND)
    );
    format_date(
        micros.div_euclid(MICROS_PER_DAY) + i64::from(EPOCH_DAYS),
        &time,
    )
}
