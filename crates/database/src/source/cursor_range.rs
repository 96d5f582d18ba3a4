//! Ranges of a cursor column's values.

use std::ops::Bound;

/// The rows whose cursor value is in a range. Values are text, as their `CursorKind` describes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CursorRange {
    /// The index of the cursor column among the snapshot's columns.
    pub column_index: usize,
    /// The lower bound.
    pub lower: Bound<String>,
    /// The upper bound.
    pub upper: Bound<String>,
    /// Whether the range also has the rows whose cursor value is NULL.
    pub includes_nulls: bool,
    /// The values within the bounds that the range lacks, in descending order.
    pub excluded_values: Vec<String>,
}

/// The cursor values of the rows in a [`CursorRange`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CursorSummary {
    /// The number of rows, including those with a NULL value.
    pub row_count: u64,
    /// The number of rows with a NULL value.
    pub null_count: u64,
    /// The number of distinct non-NULL values, if it was requested.
    pub distinct_count: Option<u64>,
    /// The greatest value, unless all are NULL.
    pub greatest: Option<String>,
}

impl CursorRange {
    /// Creates the range of the non-NULL values between two bounds.
    pub fn new(column_index: usize, lower: Bound<String>, upper: Bound<String>) -> Self {
        Self {
            column_index,
            lower,
            upper,
            includes_nulls: false,
            excluded_values: Vec::new(),
        }
    }

    pub(crate) fn has_lower_bound(&self) -> bool {
        self.lower != Bound::Unbounded
    }

    /// Returns the SQL condition on the expression `column`, or `None` if every row satisfies it.
    pub(crate) fn build_condition(
        &self,
        column: &str,
        format_literal: impl Fn(&str) -> String,
    ) -> Option<String> {
        let build_comparison = |bound: &Bound<String>, operator: char| match bound {
            Bound::Included(value) => {
                Some(format!("{column} {operator}= {}", format_literal(value)))
            }
            Bound::Excluded(value) => {
                Some(format!("{column} {operator} {}", format_literal(value)))
            }
            Bound::Unbounded => None,
        };
        let comparisons = [
            build_comparison(&self.lower, '>'),
            build_comparison(&self.upper, '<'),
            // The first comparison skips the search, which an older server does linearly, for most rows.
            self.excluded_values.first().map(|greatest| {
                let values = self.excluded_values.iter();
                let literals: Vec<_> = values.map(|value| format_literal(value)).collect();
                let greatest = format_literal(greatest);
                format!(
                    "({column} > {greatest} OR {column} NOT IN ({}))",
                    literals.join(", ")
                )
            }),
        ];
        let comparisons: Vec<_> = comparisons.into_iter().flatten().collect();
        if comparisons.is_empty() {
            return (!self.includes_nulls).then(|| format!("({column} IS NOT NULL)"));
        }
        let mut condition = comparisons.join(" AND ");
        if self.includes_nulls {
            condition = format!("{condition} OR {column} IS NULL");
        }
        Some(format!("({condition})"))
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Bound::{Excluded, Included, Unbounded};

    use super::*;

    #[test]
    fn condition_has_each_bound_and_the_null_rule() {
        for (lower, upper, includes_nulls, expected) in [
            (Unbounded, Unbounded, true, None),
            (Unbounded, Unbounded, false, Some("(c IS NOT NULL)")),
            (Included("1"), Unbounded, false, Some("(c >= '1')")),
            (
                Excluded("1"),
                Included("2"),
                true,
                Some("(c > '1' AND c <= '2' OR c IS NULL)"),
            ),
        ] {
            let range = CursorRange {
                includes_nulls,
                ..CursorRange::new(0, lower.map(String::from), upper.map(String::from))
            };
            let condition = range.build_condition("c", |value| format!("'{value}'"));
            assert_eq!(condition.as_deref(), expected);
        }
    }

    #[test]
    fn condition_omits_the_excluded_values() {
        let range = CursorRange {
            excluded_values: vec!["5".into(), "3".into()],
            ..CursorRange::new(0, Included("1".into()), Unbounded)
        };
        let condition = range.build_condition("c", str::to_owned).unwrap();
        assert_eq!(condition, "(c >= 1 AND (c > 5 OR c NOT IN (5, 3)))");
    }
}
