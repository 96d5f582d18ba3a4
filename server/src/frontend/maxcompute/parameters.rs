//! The query parameters of a request.

use std::collections::BTreeMap;
use std::str::FromStr;

use tunnel_types::{Result, TableName, Target, bail, error, quote_text};

/// Decoded query parameters, sorted by name. Of repeated ones, the last counts.
#[derive(Clone, Debug)]
pub(super) struct Parameters(BTreeMap<String, String>);

impl Parameters {
    pub(super) fn parse(query: &str) -> Self {
        Self(
            url::form_urlencoded::parse(query.as_bytes())
                .into_owned()
                .collect(),
        )
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (&**name, &**value))
    }

    /// Returns whether `name` is present, with or without a value.
    pub(super) fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Returns whether `name` is present, and not `false`.
    pub(super) fn is_enabled(&self, name: &str) -> bool {
        self.0
            .get(name)
            .is_some_and(|value| !value.eq_ignore_ascii_case("false"))
    }

    /// Returns the value of `name`, unless it is absent or empty.
    pub(super) fn get_text(&self, name: &str) -> Option<&str> {
        self.0
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    /// Fails with `Invalid` if `name` has a value that is not a `T`.
    pub(super) fn parse_optional<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse_value = |text: &str| {
            text.parse()
                .map_err(|_| error!(Invalid, "{} is not a valid `{name}`", quote_text(text)))
        };
        self.get_text(name).map(parse_value).transpose()
    }

    /// Fails with `Invalid` unless `name` has a value that is a `T`.
    pub(super) fn parse_required<T: FromStr>(&self, name: &str) -> Result<T> {
        self.parse_optional(name)?
            .ok_or_else(|| error!(Invalid, "the parameter `{name}` is required"))
    }

    /// Returns the unresolved target that `partition` selects: all of `table` if it is absent.
    ///
    /// # Errors
    ///
    /// `Invalid` unless the value is `k=v,k=v`, where each `v` may be quoted.
    pub(super) fn parse_target(&self, table: &TableName) -> Result<Target> {
        let mut target = Target::from(table.clone());
        let Some(spec) = self.get_text("partition") else {
            return Ok(target);
        };
        // Clients escape nothing, and themselves split a specification at every comma.
        for term in spec.split(',') {
            let Some((column, value)) = term.split_once('=') else {
                bail!(
                    Invalid,
                    "{} is not a valid `partition`; expected k=v,k=v, with no comma in a value",
                    quote_text(spec)
                );
            };
            target = target.with_partition(column.trim(), remove_quotes(value));
        }
        Ok(target)
    }
}

fn remove_quotes(value: &str) -> &str {
    ['\'', '"']
        .into_iter()
        .find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote))
        .unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partition_values_are_literal_with_or_without_quotes() {
        let table = TableName::new("p", "t").unwrap();
        let expected = Target::from(table.clone())
            .with_partition("a", "(x/y)")
            .with_partition("b", "\\N");
        for query in ["partition=a=(x/y),b=\\N", "partition=a='(x/y)',+b=\"\\N\""] {
            assert_eq!(
                Parameters::parse(query).parse_target(&table).unwrap(),
                expected
            );
        }
        assert!(
            Parameters::parse("partition=a")
                .parse_target(&table)
                .is_err()
        );
    }
}
