//! Evaluates a [`Condition`] for a set of rows of which only statistics are known.

use std::cmp::Ordering;

use tunnel_types::{Type, Value};

use crate::condition::{Condition, ValueTest};
use crate::key::{NAN_KEY, compute_key};

/// What is known about the values of one field in a set of rows, such as a file or a row group.
#[derive(Clone, Debug, PartialEq)]
pub struct ColumnBounds {
    /// An inclusive lower bound of the values other than NULL and NaN. No row needs to have it.
    pub min: Option<Value<'static>>,
    /// An inclusive upper bound of the values other than NULL and NaN. No row needs to have it.
    pub max: Option<Value<'static>>,
    /// Whether a row may be NULL, also because a struct that contains the field is.
    pub may_have_nulls: bool,
    /// Whether a row may have a value other than NULL and NaN.
    pub may_have_values: bool,
    /// Whether a row may be NaN. Ignored unless the field is FLOAT or DOUBLE.
    pub may_have_nan: bool,
}

impl ColumnBounds {
    /// The bounds of a field that has no statistics.
    pub const UNKNOWN: Self = Self {
        min: None,
        max: None,
        may_have_nulls: true,
        may_have_values: true,
        may_have_nan: true,
    };

    /// Returns the bounds of a field that has `value` in every row, such as a partition column.
    pub fn from_value(value: Value<'_>) -> Self {
        let is_null = value == Value::Null;
        let is_nan = is_nan(&value);
        let bound = (!is_null && !is_nan).then(|| value.into_owned());
        Self {
            may_have_nulls: is_null,
            may_have_values: bound.is_some(),
            may_have_nan: is_nan,
            min: bound.clone(),
            max: bound,
        }
    }

    fn includes_nan(&self, data_type: &Type) -> bool {
        self.may_have_nan && matches!(data_type, Type::Float | Type::Double)
    }

    fn includes_non_null(&self, data_type: &Type) -> bool {
        self.may_have_values || self.includes_nan(data_type)
    }
}

/// Which rows of a set satisfy a predicate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowMatch {
    /// The predicate is false or NULL for every row.
    None,
    /// The bounds do not determine the result, so the rows must be evaluated.
    Some,
    /// The predicate is true for every row.
    All,
}

/// A superset of the results that a condition has for the rows.
#[derive(Clone, Copy, Default)]
struct Outcomes {
    may_be_true: bool,
    may_be_false: bool,
    may_be_null: bool,
}

impl Outcomes {
    const TRUE_OR_FALSE: Self = Self::new(true, true);

    const fn new(may_be_true: bool, may_be_false: bool) -> Self {
        Self {
            may_be_true,
            may_be_false,
            may_be_null: false,
        }
    }

    fn from_result(result: Option<bool>) -> Self {
        Self {
            may_be_true: result == Some(true),
            may_be_false: result == Some(false),
            may_be_null: result.is_none(),
        }
    }

    fn negate(self) -> Self {
        Self {
            may_be_true: self.may_be_false,
            may_be_false: self.may_be_true,
            ..self
        }
    }

    fn and(self, other: Self) -> Self {
        Self {
            may_be_true: self.may_be_true && other.may_be_true,
            may_be_false: self.may_be_false || other.may_be_false,
            may_be_null: (self.may_be_null && (other.may_be_true || other.may_be_null))
                || (other.may_be_null && self.may_be_true),
        }
    }

    fn or(self, other: Self) -> Self {
        self.negate().and(other.negate()).negate()
    }
}

type BoundsLookup<'a> = dyn FnMut(&[String]) -> ColumnBounds + 'a;

pub(crate) fn match_bounds(condition: &Condition, get_bounds: &mut BoundsLookup) -> RowMatch {
    let outcomes = compute_outcomes(condition, get_bounds);
    if !outcomes.may_be_true {
        RowMatch::None
    } else if outcomes.may_be_false || outcomes.may_be_null {
        RowMatch::Some
    } else {
        RowMatch::All
    }
}

fn compute_outcomes(condition: &Condition, get_bounds: &mut BoundsLookup) -> Outcomes {
    match condition {
        Condition::Constant(result) => Outcomes::from_result(*result),
        Condition::And(terms) => terms
            .iter()
            .map(|term| compute_outcomes(term, get_bounds))
            .fold(Outcomes::from_result(Some(true)), Outcomes::and),
        Condition::Or(terms) => terms
            .iter()
            .map(|term| compute_outcomes(term, get_bounds))
            .fold(Outcomes::from_result(Some(false)), Outcomes::or),
        Condition::Not(inner) => compute_outcomes(inner, get_bounds).negate(),
        Condition::Is(inner, expected) => {
            let Outcomes {
                may_be_true,
                may_be_false,
                may_be_null,
            } = compute_outcomes(inner, get_bounds);
            match expected {
                Some(true) => Outcomes::new(may_be_true, may_be_false || may_be_null),
                Some(false) => Outcomes::new(may_be_false, may_be_true || may_be_null),
                None => Outcomes::new(may_be_null, may_be_true || may_be_false),
            }
        }
        Condition::IsNull(field) => {
            let bounds = get_bounds(&field.path);
            let may_be_non_null = bounds.includes_non_null(&field.data_type);
            Outcomes::new(bounds.may_have_nulls, may_be_non_null)
        }
        Condition::Test(field, test) => {
            test_bounds(test, &get_bounds(&field.path), &field.data_type)
        }
        Condition::CompareFields(left, _, right) => {
            let left_bounds = get_bounds(&left.path);
            let right_bounds = get_bounds(&right.path);
            let may_be_non_null = left_bounds.includes_non_null(&left.data_type)
                && right_bounds.includes_non_null(&right.data_type);
            Outcomes {
                may_be_null: left_bounds.may_have_nulls || right_bounds.may_have_nulls,
                ..Outcomes::new(may_be_non_null, may_be_non_null)
            }
        }
    }
}

fn is_nan(value: &Value) -> bool {
    matches!(value, Value::Float(float) if float.is_nan())
}

fn test_bounds(test: &ValueTest, bounds: &ColumnBounds, data_type: &Type) -> Outcomes {
    let mut outcomes = match data_type {
        _ if !bounds.may_have_values => Outcomes::default(),
        Type::Text(_) | Type::Binary => {
            let min = bounds.min.as_ref().and_then(get_bytes).unwrap_or_default();
            test_byte_bounds(test, min, bounds.max.as_ref().and_then(get_bytes))
        }
        _ => {
            let get_key = |bound: &Option<Value>| {
                let value = bound.as_ref().filter(|value| !is_nan(value))?;
                compute_key(value, data_type)
            };
            let min = get_key(&bounds.min).unwrap_or(i128::MIN);
            test_key_bounds(test, min, get_key(&bounds.max).unwrap_or(i128::MAX))
        }
    };
    if bounds.includes_nan(data_type) {
        let nan_outcomes = test_key_bounds(test, NAN_KEY.into(), NAN_KEY.into());
        outcomes.may_be_true |= nan_outcomes.may_be_true;
        outcomes.may_be_false |= nan_outcomes.may_be_false;
    }
    outcomes.may_be_null = bounds.may_have_nulls;
    outcomes
}

fn get_bytes<'a>(value: &'a Value<'static>) -> Option<&'a [u8]> {
    match value {
        Value::Text(text) => Some(text.as_bytes()),
        Value::Binary(bytes) => Some(bytes),
        _ => None,
    }
}

fn test_key_bounds(test: &ValueTest, min: i128, max: i128) -> Outcomes {
    match test {
        // Contradictory statistics prove nothing.
        _ if min > max => Outcomes::TRUE_OR_FALSE,
        ValueTest::KeyRange(range) => Outcomes::new(
            min.max(*range.start()) <= max.min(*range.end()),
            !range.contains(&min) || !range.contains(&max),
        ),
        ValueTest::KeySet(keys) => {
            let count = keys.values.count_between(&min, Some(&max));
            Outcomes::new(count > 0, count as u128 <= max.abs_diff(min))
        }
        _ => Outcomes::TRUE_OR_FALSE,
    }
}

fn test_byte_bounds(test: &ValueTest, min: &[u8], max: Option<&[u8]>) -> Outcomes {
    let is_constant = max == Some(min);
    match test {
        _ if max.is_some_and(|max| min > max) => Outcomes::TRUE_OR_FALSE,
        ValueTest::CompareBytes(operator, literal) => {
            let lowest = min.cmp(literal);
            let highest = max.map_or(Ordering::Greater, |max| max.cmp(literal));
            let mut results = [Ordering::Less, Ordering::Equal, Ordering::Greater]
                .into_iter()
                .filter(|ordering| (lowest..=highest).contains(ordering))
                .map(|ordering| operator.is_satisfied_by(ordering));
            Outcomes::new(
                results.clone().any(|result| result),
                results.any(|result| !result),
            )
        }
        ValueTest::ByteSet(values) => {
            let has_match = values.count_between(min, max) > 0;
            Outcomes::new(has_match, !has_match || !is_constant)
        }
        ValueTest::Like(pattern) => {
            let prefix = pattern.prefix.as_bytes();
            let is_below = max.is_some_and(|max| max < prefix);
            let is_above = min > prefix && !min.starts_with(prefix);
            let is_within =
                min.starts_with(prefix) && max.is_some_and(|max| max.starts_with(prefix));
            if is_below || is_above {
                Outcomes::from_result(Some(false))
            } else if is_within && pattern.is_prefix_sufficient {
                Outcomes::from_result(Some(true))
            } else if is_constant
                && let Ok(text) = str::from_utf8(min)
                && let Ok(result) = pattern.match_text(text)
            {
                Outcomes::from_result(Some(result))
            } else {
                Outcomes::TRUE_OR_FALSE
            }
        }
        _ => Outcomes::TRUE_OR_FALSE,
    }
}
