//! Recognizes the text that other systems write for a missing value, so that a message can advise
//! `null_indicator` where that option erases no data.

use tunnel_types::quote_text;

/// Compared without case and without punctuation, so that `na` also stands for `N/A` and `<NA>`.
const MARKER_WORDS: [&str; 12] = [
    "",
    "null",
    "nil",
    "none",
    "na",
    "nan",
    "nat",
    "missing",
    "unknown",
    "undefined",
    "inf",
    "infinity",
];
const MARKER_PUNCTUATION: &str = " #()*+-./:<>?_\u{2013}\u{2014}";
const MAX_MARKER_BYTES: usize = 32;

/// Returns whether `text` is a common marker, such as `NULL`, `n/a`, `\N`, `-` or `0000-00-00`.
pub(super) fn is_null_marker(text: &str) -> bool {
    if text.len() > MAX_MARKER_BYTES {
        return false;
    }
    let word = text.replace(|c: char| MARKER_PUNCTUATION.contains(c), "");
    let is_zero_date =
        word.len() >= 8 && word.len() < text.len() && word.bytes().all(|byte| byte == b'0');
    text == "\\N"
        || is_zero_date
        || MARKER_WORDS
            .iter()
            .any(|marker| marker.eq_ignore_ascii_case(&word))
}

/// Returns the advice for reading `marker` as NULL. It repeats `current_indicators`, because the
/// option replaces a dialect's own.
pub(super) fn format_null_advice(marker: &str, current_indicators: &[String]) -> String {
    let indicators = current_indicators.iter().map(String::as_str);
    let parameters: Vec<_> = indicators
        .filter(|indicator| !indicator.is_empty())
        .chain([marker])
        .map(|indicator| format!("`null_indicator={}`", quote_text(indicator)))
        .collect();
    format!("if it means NULL, set {}", parameters.join(" and "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markers_are_distinguished_from_data() {
        for text in [
            "NULL",
            "#N/A",
            "\\N",
            "-infinity",
            "--",
            "0000-00-00 00:00:00",
        ] {
            assert!(is_null_marker(text), "{text}");
        }
        for text in [
            "02134",
            "00000000",
            "1 200",
            "N",
            "NA==",
            "$ -",
            "[]",
            "2025-02-30",
        ] {
            assert!(!is_null_marker(text), "{text}");
        }
    }

    #[test]
    fn advice_keeps_the_current_indicators() {
        assert_eq!(
            format_null_advice("n/a", &[String::new(), "\\N".into()]),
            r#"if it means NULL, set `null_indicator="\N"` and `null_indicator="n/a"`"#
        );
    }
}
