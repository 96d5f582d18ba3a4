//! Decides whether a value can be a number in Excel without being changed.

use tunnel_types::calendar::MICROS_PER_DAY;
use tunnel_types::text::{self, TextFormat};
use tunnel_types::{TimestampKind, Type, Value};

use crate::excel::{MAX_SIGNIFICANT_DIGITS, convert_days_to_serial};

/// The smallest integer that has more digits than Excel keeps.
const MIN_INEXACT_INTEGER: u128 = 10_u128.pow(MAX_SIGNIFICANT_DIGITS as u32);

/// Returns the number for a numeric, date or timestamp value, or `None` if Excel would change it.
#[inline]
pub(super) fn convert_to_number(
    value: &Value,
    data_type: &Type,
    format: &TextFormat,
) -> Option<f64> {
    match (value, data_type) {
        (&Value::Int(days), Type::Date) => Some(convert_days_to_serial(days)? as f64),
        (&Value::Int(micros), Type::Timestamp(TimestampKind::Instant))
            if format.time_zone.is_some() =>
        {
            convert_timestamp(convert_to_local_time(micros, format)?)
        }
        (&Value::Int(micros), Type::Timestamp(_)) => convert_timestamp(micros),
        (&Value::Int(integer), _) => {
            (u128::from(integer.unsigned_abs()) < MIN_INEXACT_INTEGER).then_some(integer as f64)
        }
        (&Value::Decimal(unscaled, scale), _) => convert_decimal(unscaled, scale),
        // The double nearest to the shortest digits, so that 0.1 is not shown as 0.100000001490116.
        (&Value::Float(float), Type::Float) => {
            (float as f32).to_string().parse().ok().filter(is_storable)
        }
        (&Value::Float(float), _) => Some(float).filter(is_storable),
        _ => None,
    }
}

/// Excel has no NaN or infinity, and reads a subnormal number as 0.
fn is_storable(float: &f64) -> bool {
    float.is_normal() || *float == 0.0
}

fn convert_decimal(mut unscaled: i128, mut scale: u8) -> Option<f64> {
    /// Higher powers of ten are not exact in a double.
    const MAX_EXACT_SCALE: u8 = 22;
    let is_exact = |unscaled: i128, scale: u8| {
        unscaled.unsigned_abs() < MIN_INEXACT_INTEGER && scale <= MAX_EXACT_SCALE
    };
    while !is_exact(unscaled, scale) && scale > 0 && unscaled % 10 == 0 {
        unscaled /= 10;
        scale -= 1;
    }
    // Both operands are exact, so the quotient is the double nearest to the decimal.
    is_exact(unscaled, scale).then(|| unscaled as i64 as f64 / 10_u128.pow(scale.into()) as f64)
}

/// Excel resolves times to milliseconds.
fn convert_timestamp(micros: i64) -> Option<f64> {
    let serial = convert_days_to_serial(micros.div_euclid(MICROS_PER_DAY))?;
    let day_fraction = micros.rem_euclid(MICROS_PER_DAY) as f64 / MICROS_PER_DAY as f64;
    (micros % 1000 == 0).then_some(serial as f64 + day_fraction)
}

/// Returns the wall-clock time of an instant in the time zone of `format`, or `None` if that time
/// does not identify the instant, as in the hour that repeats when clocks go back.
fn convert_to_local_time(micros: i64, format: &TextFormat) -> Option<i64> {
    let time_zone = format.time_zone.as_ref()?;
    let local_micros = micros + i64::from(time_zone.get_offset_at_instant(micros)?) * 1_000_000;
    let local_text = text::format_value(
        &Value::Int(local_micros),
        &Type::Timestamp(TimestampKind::DateTime),
    );
    let zoned_format = TextFormat {
        time_zone: Some(time_zone.clone()),
        ..TextFormat::default()
    };
    let instant = text::parse_value(
        &local_text,
        &Type::Timestamp(TimestampKind::Instant),
        &zoned_format,
    );
    (instant == Ok(Value::Int(micros))).then_some(local_micros)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert_text(text: &str, type_name: &str, format: &TextFormat) -> Option<f64> {
        let data_type = type_name.parse().unwrap();
        let value = text::parse_value(text, &data_type, format).unwrap();
        convert_to_number(&value, &data_type, format)
    }

    #[test]
    fn only_values_that_excel_keeps_are_numbers() {
        for (text, type_name, expected) in [
            ("-999999999999999", "BIGINT", Some(-999_999_999_999_999.0)),
            ("1000000000000001", "BIGINT", None),
            (
                "1234567890123.45",
                "DECIMAL(18,2)",
                Some(1_234_567_890_123.45),
            ),
            ("12345678901234.56", "DECIMAL(18,2)", None),
            ("1.1", "DECIMAL(38,30)", Some(1.1)),
            ("0.1", "FLOAT", Some(0.1)),
            ("0.30000000000000004", "DOUBLE", Some(0.1 + 0.2)),
            ("NaN", "DOUBLE", None),
            ("5e-324", "DOUBLE", None),
            ("2025-01-31", "DATE", Some(45_688.0)),
            ("1900-02-28", "DATE", None),
            ("2025-01-31 18:00:00", "DATETIME", Some(45_688.75)),
            ("2025-01-31 18:00:00.000001", "DATETIME", None),
        ] {
            assert_eq!(
                convert_text(text, type_name, &TextFormat::default()),
                expected,
                "{text}"
            );
        }
    }

    #[test]
    fn instants_are_local_times_unless_ambiguous() {
        let format = TextFormat {
            time_zone: Some("Europe/Berlin".parse().unwrap()),
            ..TextFormat::default()
        };
        assert_eq!(
            convert_text("2025-01-31 17:00:00Z", "TIMESTAMP", &format),
            Some(45_688.75)
        );
        assert_eq!(
            convert_text("2025-10-26 01:30:00Z", "TIMESTAMP", &format),
            None
        );
    }
}
