//! Detects the decimal separator from the sampled values of the fields that may hold fractions.

use std::borrow::Cow;

use tunnel_types::Type;
use tunnel_types::text::number::{ParseNumberError, normalize_number};
use tunnel_types::text::{AccountingNumber, DecimalSeparator, TextFormat};

/// The number of digits after a thousands separator.
const THOUSANDS_GROUP_DIGITS: u8 = 3;

/// The non-empty sampled values of one field.
pub(super) struct FieldSample<'a> {
    values: Vec<Cow<'a, str>>,
    /// The type of its column, unless the table is new.
    data_type: Option<&'a Type>,
}

/// Returns `Comma` if a field has an unambiguous decimal comma and none has a decimal point.
///
/// Semicolons delimit fields where the comma is the decimal separator, so `2.155` in such a file is a
/// fraction only if some value shows that its points are decimal points. If some field has a
/// decimal comma, that value must be in the same field.
pub(super) fn detect_decimal_separator(
    fields: &[FieldSample],
    is_semicolon_delimited: bool,
) -> DecimalSeparator {
    let has_numeric_field_with = |separator: char| {
        let mut numeric_fields = fields.iter().filter(|field| field.is_numeric());
        numeric_fields.any(|field| field.has_decimal_separator(separator))
    };
    let suggests_point =
        |field: &FieldSample| field.has_decimal_separator('.') || field.matches_column_scale();
    let may_group_thousands =
        |field: &FieldSample| field.has_ambiguous_point() && !suggests_point(field);
    let has_decimal_comma = has_numeric_field_with(',');
    if has_decimal_comma && !has_numeric_field_with('.') {
        DecimalSeparator::Comma
    } else if has_decimal_comma && fields.iter().any(may_group_thousands)
        || is_semicolon_delimited && !fields.iter().any(suggests_point)
    {
        DecimalSeparator::Undetermined
    } else {
        DecimalSeparator::Either
    }
}

impl<'a> FieldSample<'a> {
    /// Trims `values`, and removes the currency signs and parentheses that `format` reads.
    pub(super) fn new(
        values: impl Iterator<Item = &'a str>,
        data_type: Option<&'a Type>,
        format: &TextFormat,
    ) -> Self {
        let extract_number = |value: &'a str| match AccountingNumber::parse(value) {
            Some(parsed) if format.accounting_numbers => Cow::Owned(parsed.number),
            _ => Cow::Borrowed(value),
        };
        Self {
            values: values.map(str::trim).map(extract_number).collect(),
            data_type,
        }
    }

    /// A numeric column stays so if some values are malformed, or are NULL markers.
    fn is_numeric(&self) -> bool {
        let mut bytes = self.values.iter().flat_map(|value| value.bytes());
        self.data_type.is_some()
            || bytes.all(|byte| byte.is_ascii_digit() || b"+-.,eE".contains(&byte))
    }

    /// Returns whether some value is a number such as `2.155`.
    fn has_ambiguous_point(&self) -> bool {
        self.values.iter().any(|value| {
            value.contains('.')
                && normalize_number(value, DecimalSeparator::Undetermined)
                    .is_err_and(|error| error == ParseNumberError::Ambiguous)
        })
    }

    /// Returns whether some value is a number in which `separator` must be the decimal separator. An
    /// ordinal such as `17.` is not one.
    fn has_decimal_separator(&self, separator: char) -> bool {
        self.values.iter().any(|value| {
            value.rfind([',', '.']) == value.rfind(separator)
                && normalize_number(value, DecimalSeparator::Undetermined)
                    .is_ok_and(|number| number.contains('.') && !number.ends_with('.'))
        })
    }

    /// Returns whether the column is a DECIMAL with three fraction digits and every value has a point
    /// before as many, as in a download of that column.
    fn matches_column_scale(&self) -> bool {
        let has_three_fraction_digits = |value: &Cow<str>| {
            value
                .split_once('.')
                .is_some_and(|(_, fraction)| fraction.len() == usize::from(THOUSANDS_GROUP_DIGITS))
        };
        matches!(
            self.data_type,
            Some(Type::Decimal {
                scale: THOUSANDS_GROUP_DIGITS,
                ..
            })
        ) && !self.values.is_empty()
            && self.values.iter().all(has_three_fraction_digits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimal_comma_makes_points_without_evidence_ambiguous() {
        let format = TextFormat {
            accounting_numbers: true,
            ..TextFormat::default()
        };
        for (columns, expected) in [
            (&["1.234|7,50|n/a"][..], DecimalSeparator::Comma),
            (&["1.234 €|(7,50 €)"], DecimalSeparator::Comma),
            (&["17.|18.", "2.155", "2,5"], DecimalSeparator::Comma),
            (&["1.5", "2.155|546", "2,5"], DecimalSeparator::Undetermined),
            (&["1.5|2.155", "2,5"], DecimalSeparator::Either),
        ] {
            let fields: Vec<_> = columns
                .iter()
                .map(|values| FieldSample::new(values.split('|'), Some(&Type::Double), &format))
                .collect();
            let separator = detect_decimal_separator(&fields, false);
            assert_eq!(separator, expected, "{columns:?}");
        }
    }

    #[test]
    fn points_in_a_semicolon_file_need_evidence() {
        let decimal_type = Type::decimal(9, 3).unwrap();
        for (values, data_type, expected) in [
            (
                &["2.155", "546", "12.000"][..],
                None,
                DecimalSeparator::Undetermined,
            ),
            (
                &["2.155", "546"],
                Some(&decimal_type),
                DecimalSeparator::Undetermined,
            ),
            (
                &["2.155", "12.000"],
                Some(&decimal_type),
                DecimalSeparator::Either,
            ),
            (&["2.155", "0.125", "n/a"], None, DecimalSeparator::Either),
            (&["2.155", "1,5"], None, DecimalSeparator::Comma),
        ] {
            let values_iter = values.iter().copied();
            let fields = [FieldSample::new(
                values_iter,
                data_type,
                &TextFormat::default(),
            )];
            assert_eq!(
                detect_decimal_separator(&fields, true),
                expected,
                "{values:?}"
            );
            assert_ne!(
                detect_decimal_separator(&fields, false),
                DecimalSeparator::Undetermined
            );
        }
    }
}
