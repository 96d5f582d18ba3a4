//! Explains why a column is STRING, where the user may have expected another type.

use tunnel_types::text::{self, TextFormat};
use tunnel_types::{Type, quote_text};

use super::state::ColumnInference;
use crate::input::null_markers::is_null_marker;

/// The number of numbers for each other value at which a column is nearly numeric.
const NEARLY_NUMERIC_RATIO: u64 = 3;

pub(super) fn build_warning(column: &ColumnInference) -> Option<String> {
    if column.declared_type.is_some() || column.infer_type() != Type::STRING {
        return None;
    }
    let is_nearly_numeric = column.non_numeric_count > 0
        && column.numeric_count >= NEARLY_NUMERIC_RATIO * column.non_numeric_count
        && column.ambiguity.is_none();
    if is_nearly_numeric {
        Some(describe_non_numeric_values(&column.non_numeric_examples))
    } else if column.has_mixed_date_order() {
        Some("some of its dates have the day first, and some the month".into())
    } else if column.numbers.has_mixed_currencies {
        Some("its numbers have different currency signs".into())
    } else {
        column.ambiguity.clone()
    }
}

/// Advises an option only if it would keep the data, which none does for a code such as `02134`.
fn describe_non_numeric_values(examples: &[String]) -> String {
    let may_mean_null =
        |text: &String| is_null_marker(text) || !text.contains(|c: char| c.is_ascii_digit());
    let is_grouped_number = |text: &String| {
        !text.starts_with(['0', '+'])
            && text::parse_value(text, &Type::Double, &TextFormat::default()).is_ok()
    };
    let advice = if examples.iter().all(may_mean_null) {
        "; if that means NULL, set `null_indicator`"
    } else if examples.iter().all(is_grouped_number) {
        "; if that is a number, set the column's type with `types`"
    } else {
        ""
    };
    let examples: Vec<_> = examples.iter().map(|example| quote_text(example)).collect();
    format!(
        "it is nearly numeric, but holds {}{advice}",
        examples.join(", ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_never_erases_data() {
        let describe = |example: &str| describe_non_numeric_values(&[example.into()]);
        assert!(describe("n/a").ends_with("`null_indicator`"));
        assert!(describe("1 200").ends_with("`types`"));
        assert!(describe("02134").ends_with(r#"holds "02134""#));
    }
}
