//! Derives true bounds of a file's values from the `stats` of its `add` action.
//!
//! Writers truncate text and times, round decimals and omit NaN, and any of them may have rewritten
//! the statistics in a checkpoint. So each inexact kind of bound is widened, whoever wrote the file.

use std::borrow::Cow;
use std::fmt;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tunnel_predicate::ColumnBounds;
use tunnel_types::text::{self, TextFormat};
use tunnel_types::{TimestampKind, Type, Value};

use super::text_bounds::{widen_text_max, widen_text_min};
use crate::data_file::footer::get_footer_tag;
use crate::delta::actions::Add;

/// Writers drop the fraction of a millisecond or of a second, and the seconds of a UTC offset.
const TIMESTAMP_MARGIN_MICROS: i64 = 60_000_000;
/// The relative error of a decimal that passed through a double, with a margin for several roundings.
const DECIMAL_RELATIVE_MARGIN: f64 = 1e-14;
const MICROS_PER_DAY: i64 = 86_400_000_000;
/// 1900-01-02. An earlier bound may be in another calendar than the stored values.
const FIRST_UNAMBIGUOUS_DAY: i64 = -25_566;

/// The statistics of one file. A column's values are parsed only on request.
#[derive(Deserialize)]
pub(super) struct LogStatistics<'a> {
    #[serde(rename = "numRecords")]
    row_count: Option<u64>,
    #[serde(rename = "minValues", borrow)]
    min_values: Option<&'a RawValue>,
    #[serde(rename = "maxValues", borrow)]
    max_values: Option<&'a RawValue>,
    #[serde(rename = "nullCount", borrow)]
    null_counts: Option<&'a RawValue>,
    /// Tunnel records no bounds for a column that has a NaN.
    #[serde(skip)]
    is_from_tunnel: bool,
}

impl<'a> LogStatistics<'a> {
    /// Returns `None` if the file has no valid statistics.
    pub(super) fn parse(file: &'a Add) -> Option<Self> {
        let statistics = serde_json::from_str(file.stats.as_ref()?).ok()?;
        Some(Self {
            is_from_tunnel: get_footer_tag(file).is_some(),
            ..statistics
        })
    }

    /// Returns the bounds of the live values of the scalar field at `physical_path`.
    pub(super) fn get_bounds(&self, physical_path: &[String], data_type: &Type) -> ColumnBounds {
        let find_json = |section: Option<&'a RawValue>| {
            let find_member = |object, name: &String| find_member(object, name);
            let value = physical_path.iter().try_fold(section?, find_member)?;
            Some(value.get())
        };
        let parse_bound = |section, side| parse_bound(find_json(section)?, data_type, side);
        let min = parse_bound(self.min_values, Side::Min);
        let max = parse_bound(self.max_values, Side::Max);
        // With a deletion vector, a count means something only if it is 0 or the stored row count.
        let null_count = find_json(self.null_counts).and_then(|json| json.parse::<u64>().ok());
        let is_float = matches!(data_type, Type::Float | Type::Double);
        let has_both_bounds = min.is_some() && max.is_some();
        // A NaN in one bound shows that the writer's comparisons were not ordered.
        let are_bounds_valid = has_both_bounds || !is_float;
        ColumnBounds {
            min: min.filter(|_| are_bounds_valid),
            max: max.filter(|_| are_bounds_valid),
            may_have_nulls: null_count != Some(0),
            may_have_values: null_count.is_none() || null_count != self.row_count,
            may_have_nan: is_float && !(self.is_from_tunnel && has_both_bounds),
        }
    }
}

#[derive(Clone, Copy)]
enum Side {
    Min,
    Max,
}

/// Parses and widens a bound. Returns `None` if it says nothing certain.
fn parse_bound(json: &str, data_type: &Type, side: Side) -> Option<Value<'static>> {
    let sign = match side {
        Side::Min => -1,
        Side::Max => 1,
    };
    let parse_string = || serde_json::from_str::<String>(json).ok();
    let parse_time = |time_type: &Type| {
        let text = parse_string()?;
        match text::parse_value(&text, time_type, &TextFormat::default()) {
            Ok(Value::Int(time)) => Some(time),
            _ => None,
        }
    };
    let parse_number = || json.parse().ok().filter(|number: &f64| number.is_finite());
    match data_type {
        Type::Boolean => json.parse().ok().map(Value::Bool),
        Type::TinyInt | Type::SmallInt | Type::Int | Type::BigInt => {
            json.parse().ok().map(Value::Int)
        }
        // The text may be the shortest form of a FLOAT, even if the column is now a DOUBLE.
        Type::Float | Type::Double => {
            let number = parse_number()? as f32;
            let bound = match side {
                Side::Min => number.next_down(),
                Side::Max => number.next_up(),
            };
            Some(bound.into())
        }
        &Type::Decimal { scale, .. } => {
            let unscaled = parse_number()? * 10_f64.powi(scale.into());
            let margin = unscaled.abs() * DECIMAL_RELATIVE_MARGIN + 1.0;
            let bound = (unscaled + margin * sign as f64) as i128;
            let range = data_type.integer_range()?;
            range
                .contains(&bound)
                .then_some(Value::Decimal(bound, scale))
        }
        Type::Text(_) => match side {
            Side::Min => Some(widen_text_min(&parse_string()?)),
            Side::Max => widen_text_max(&parse_string()?),
        },
        Type::Date => {
            let day = parse_time(data_type)?;
            (day >= FIRST_UNAMBIGUOUS_DAY).then_some(Value::Int(day))
        }
        // Some writers add a `Z` to a time that has no zone.
        Type::Timestamp(_) => {
            let micros = parse_time(&Type::Timestamp(TimestampKind::Instant))?;
            let bound = Value::Int(micros + sign * TIMESTAMP_MARGIN_MICROS);
            (micros >= FIRST_UNAMBIGUOUS_DAY * MICROS_PER_DAY).then_some(bound)
        }
        Type::Binary | Type::Array(_) | Type::Map(..) | Type::Struct(_) => None,
    }
}

/// Returns the member `name` of a JSON object, without building the others.
fn find_member<'a>(object: &'a RawValue, name: &str) -> Option<&'a RawValue> {
    #[derive(Deserialize)]
    struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

    struct MemberVisitor<'n>(&'n str);

    impl<'de> Visitor<'de> for MemberVisitor<'_> {
        type Value = Option<&'de RawValue>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
            let mut value = None;
            while let Some(Key(key)) = members.next_key()? {
                if key == self.0 {
                    value = Some(members.next_value()?);
                } else {
                    members.next_value::<IgnoredAny>()?;
                }
            }
            Ok(value)
        }
    }

    let mut deserializer = serde_json::Deserializer::from_str(object.get());
    deserializer.deserialize_map(MemberVisitor(name)).ok()?
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_fixtures::build_add;

    /// Returns the bounds of the field `s.x`, from the statistics of a file of 3 rows.
    fn parse_bounds(sql_type: &str, min: &str, max: &str, null_count: &str) -> ColumnBounds {
        let nest = |json| format!(r#"{{"x":0,"s":{{"y":[1],"\u0078":{json}}}}}"#);
        let [min, max, null_count] = [min, max, null_count].map(nest);
        let file = Add {
            stats: Some(format!(
                r#"{{"numRecords":3,"minValues":{min},"maxValues":{max},"nullCount":{null_count}}}"#
            )),
            ..build_add("a")
        };
        let statistics = LogStatistics::parse(&file).unwrap();
        statistics.get_bounds(&["s".into(), "x".into()], &sql_type.parse().unwrap())
    }

    #[test]
    fn inexact_bounds_are_widened_to_cover_the_stored_value() {
        for (sql_type, json, stored_text) in [
            ("BIGINT", "9007199254740993", "9007199254740993"),
            ("DOUBLE", "0.1", "0.10000000149011612"),
            ("DOUBLE", "1e300", "1e300"),
            (
                "DECIMAL(38,2)",
                "1.2345678901234568e22",
                "12345678901234567890123.45",
            ),
            ("DECIMAL(9,2)", "-0.07", "-0.07"),
            ("STRING", r#""abc""#, "abcdef"),
            ("DATE", r#""2024-02-29""#, "2024-02-29"),
            (
                "TIMESTAMP",
                r#""2024-01-01T00:00:00.123-08:00""#,
                "2024-01-01 08:00:00.123999",
            ),
            (
                "TIMESTAMP_NTZ",
                r#""2024-01-01T00:00:00Z""#,
                "2024-01-01 00:00:00.999999",
            ),
            ("TIMESTAMP_NTZ", r#""2024-01-01""#, "2024-01-01 00:00:00"),
        ] {
            let bounds = parse_bounds(sql_type, json, json, "0");
            let data_type = sql_type.parse().unwrap();
            let value = text::parse_value(stored_text, &data_type, &TextFormat::default()).unwrap();
            assert!(bounds.min.unwrap() <= value, "{json}");
            assert!(bounds.max.unwrap() >= value, "{json}");
        }
    }

    #[test]
    fn doubtful_statistics_say_nothing() {
        assert!(parse_bounds("DOUBLE", "1", "2", "0").may_have_nan);
        for (sql_type, min, max) in [
            ("DOUBLE", "1", r#""NaN""#),
            ("INT", "null", "1.5"),
            ("DATE", r#""1500-01-01""#, r#""today""#),
            ("BINARY", r#""a""#, r#""b""#),
        ] {
            let bounds = parse_bounds(sql_type, min, max, "null");
            assert_eq!((bounds.min, bounds.max), (None, None));
            assert!(bounds.may_have_nulls && bounds.may_have_values);
        }
    }

    #[test]
    fn null_count_excludes_nulls_or_values() {
        assert!(!parse_bounds("INT", "1", "2", "0").may_have_nulls);
        assert!(!parse_bounds("INT", "null", "null", "3").may_have_values);
    }
}
