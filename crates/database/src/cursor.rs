//! Values of the column by which a query is paginated.

use serde::{Deserialize, Serialize};

/// A cursor value, exactly as the database returned it. Job journals store its serialized form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CursorValue {
    /// A signed integer.
    Int(i64),
    /// An unsigned integer.
    Unsigned(u64),
    /// The bits of an `f64`.
    Float(u64),
    /// Binary data, or the text form of any other type.
    Bytes(Vec<u8>),
}

impl CursorValue {
    /// Returns the approximate numeric value, or `None` if the value is not a number.
    pub fn to_f64(&self) -> Option<f64> {
        match self {
            Self::Int(number) => Some(*number as f64),
            Self::Unsigned(number) => Some(*number as f64),
            Self::Float(bits) => Some(f64::from_bits(*bits)),
            Self::Bytes(text) => str::from_utf8(text).ok()?.parse().ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn serialized_form_is_stable() {
        let json = r#"[{"Int":-1},{"Unsigned":2},{"Float":4609434218613702656},{"Bytes":[52,50]}]"#;
        let values: Vec<CursorValue> = serde_json::from_str(json).unwrap();
        let numbers: Vec<_> = values.iter().filter_map(CursorValue::to_f64).collect();
        assert_eq!(numbers, [-1.0, 2.0, 1.5, 42.0]);
        assert_eq!(serde_json::to_string(&values).unwrap(), json);
    }

    #[test]
    fn text_has_no_numeric_value() {
        assert_eq!(CursorValue::Bytes(b"2020-01-01".into()).to_f64(), None);
    }
}
