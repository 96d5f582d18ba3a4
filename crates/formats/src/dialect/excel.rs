//! Text in CSV for a spreadsheet, which evaluates a field that looks like a formula.

use std::borrow::Cow;

/// The prefix that makes a spreadsheet treat a field as text.
pub(crate) const TEXT_GUARD: u8 = b'\'';
/// The bytes with which a formula may start.
pub(crate) const FORMULA_STARTS: &[u8] = b"=+-@\t\r";
/// [`unwrap_text`] changes only text that starts with one of these bytes.
pub(crate) const WRAPPER_STARTS: [u8; 2] = [b'=', TEXT_GUARD];

/// Returns whether `text` must be written after a [`TEXT_GUARD`]. That includes text that already
/// looks guarded, so that removing one guard restores any text.
pub(crate) fn needs_guard(text: &[u8]) -> bool {
    text.iter()
        .find(|&&byte| byte != TEXT_GUARD)
        .is_some_and(|byte| FORMULA_STARTS.contains(byte))
}

/// Returns the text of a formula that is one string literal, such as `="007"`.
pub(crate) fn parse_literal_formula(text: &str) -> Option<Cow<'_, str>> {
    let content = text.strip_prefix("=\"")?.strip_suffix('"')?;
    if !content.contains('"') {
        return Some(content.into());
    }
    let has_single_quote = content.split("\"\"").any(|part| part.contains('"'));
    (!has_single_quote).then(|| content.replace("\"\"", "\"").into())
}

/// Removes a guard, or the formula around a string literal.
pub(crate) fn unwrap_text(text: Cow<'_, str>) -> Cow<'_, str> {
    let unwrapped = match text.strip_prefix(char::from(TEXT_GUARD)) {
        Some(guarded) => needs_guard(guarded.as_bytes()).then(|| guarded.to_owned()),
        None => parse_literal_formula(&text).map(Cow::into_owned),
    };
    unwrapped.map_or(text, Cow::Owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_guards_and_string_literals_are_unwrapped() {
        for (text, expected) in [
            (r#"="007""#, "007"),
            (r#"="3"" pipe""#, r#"3" pipe"#),
            (r#"="a"&"b""#, r#"="a"&"b""#),
            (r#"=""#, r#"=""#),
            ("'=1+1", "=1+1"),
            ("''-1", "'-1"),
            (r#"'="007""#, r#"="007""#),
            ("'tis", "'tis"),
        ] {
            assert_eq!(unwrap_text(text.into()), expected);
        }
    }
}
