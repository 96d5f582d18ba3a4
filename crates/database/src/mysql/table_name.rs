//! The parameter `table`.

use tunnel_types::{Result, bail, quote_text};

/// `NAME` or `DATABASE.NAME`, without quotes.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct QualifiedName {
    pub(super) database: Option<String>,
    pub(super) table: String,
}

impl QualifiedName {
    /// Parses `text`, each part of which may be in backticks or double quotes.
    pub(super) fn parse(text: &str) -> Result<Self> {
        if let Some((first_part, remainder)) = split_part(text) {
            if remainder.is_empty() {
                return Ok(Self {
                    database: None,
                    table: first_part,
                });
            }
            if let Some((table, "")) = remainder.strip_prefix('.').and_then(split_part) {
                return Ok(Self {
                    database: Some(first_part),
                    table,
                });
            }
        }
        bail!(
            Invalid,
            "`table` {} is not NAME or DATABASE.NAME; enclose a part that contains a dot in backticks",
            quote_text(text)
        )
    }
}

/// Returns the leading name of `text` and what follows it, unless the name is empty or unclosed.
fn split_part(text: &str) -> Option<(String, &str)> {
    let quote = text.chars().next()?;
    if !matches!(quote, '`' | '"') {
        let (name, remainder) = text.split_at(text.find('.').unwrap_or(text.len()));
        return (!name.is_empty()).then(|| (name.to_owned(), remainder));
    }
    let mut segments = Vec::new();
    let mut remainder = text;
    while let Some(quoted_text) = remainder.strip_prefix(quote) {
        let (segment, suffix) = quoted_text.split_once(quote)?;
        segments.push(segment);
        remainder = suffix;
    }
    let name = segments.join(&quote.to_string());
    (!name.is_empty()).then_some((name, remainder))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_literal_unless_quoted() {
        for (text, database, table) in [
            ("orders", None, "orders"),
            ("a`; DROP b", None, "a`; DROP b"),
            ("shop.order items", Some("shop"), "order items"),
            ("`a.b`", None, "a.b"),
            ("\"a\".`b``c`", Some("a"), "b`c"),
        ] {
            let name = QualifiedName::parse(text).unwrap();
            assert_eq!(name.database.as_deref(), database);
            assert_eq!(name.table, table);
        }
    }

    #[test]
    fn malformed_names_are_rejected() {
        for text in ["", "a.", ".a", "a.b.c", "`a", "``", "`a`b"] {
            assert!(QualifiedName::parse(text).is_err(), "{text}");
        }
    }
}
