//! Partition terms, the `column=value` conditions of a target, and their syntax.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::{Column, Result, partition};

const NULL_LITERAL: &str = "\\N";
const QUOTES: [char; 2] = ['\'', '"'];
const TERM_SEPARATORS: [char; 2] = [',', '/'];

/// Selects values of a partition column. `None` is NULL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PartitionSelector {
    /// One value.
    #[serde(rename = "is")]
    Equals(Option<String>),
    /// Any of several values.
    AnyOf(Vec<Option<String>>),
    /// An inclusive range, in the order of the column's type.
    Between(String, String),
}

impl PartitionSelector {
    /// Returns whether the canonical `value` of `column` is selected.
    pub fn matches(&self, value: Option<&str>, column: &Column) -> bool {
        match self {
            Self::Equals(expected) => expected.as_deref() == value,
            Self::AnyOf(choices) => choices.iter().any(|choice| choice.as_deref() == value),
            Self::Between(low, high) => {
                if let Some(value) = value
                    && let Ok(value) = partition::parse_value(value, column)
                    && let Ok(low) = partition::parse_value(low, column)
                    && let Ok(high) = partition::parse_value(high, column)
                {
                    low <= value && value <= high
                } else {
                    false
                }
            }
        }
    }

    pub(super) fn canonicalize_values(&mut self, column: &Column) -> Result<()> {
        let values = match self {
            Self::Equals(value) => value.iter_mut().collect(),
            Self::AnyOf(values) => values.iter_mut().flatten().collect(),
            Self::Between(low, high) => vec![low, high],
        };
        for value in values {
            *value = partition::canonicalize_value(value, column)?;
        }
        Ok(())
    }
}

/// A condition on one partition column.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionTerm {
    /// The name of the partition column.
    pub column: String,
    /// The values that meet the condition.
    pub selector: PartitionSelector,
}

impl Display for PartitionTerm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}=", self.column)?;
        match &self.selector {
            PartitionSelector::Equals(value) => f.write_str(&format_value(value.as_deref())),
            PartitionSelector::AnyOf(values) => {
                let values: Vec<_> = values
                    .iter()
                    .map(|value| format_value(value.as_deref()))
                    .collect();
                write!(f, "({})", values.join(","))
            }
            PartitionSelector::Between(low, high) => {
                let low = format_value(Some(low));
                let high = format_value(Some(high));
                write!(f, "[{low},{high}]")
            }
        }
    }
}

/// Formats a value, with quotes if it would otherwise be parsed differently.
pub(super) fn format_value(value: Option<&str>) -> String {
    let Some(text) = value else {
        return NULL_LITERAL.into();
    };
    let needs_quotes = text == NULL_LITERAL
        || text.trim() != text
        || text.contains([',', '/', '\'', '"', '(', ')', '[', ']']);
    if needs_quotes {
        format!("'{}'", text.replace('\'', "''"))
    } else {
        text.into()
    }
}

/// Consumes one term and its trailing separator from `input`. Returns `None` on a syntax error.
pub(super) fn parse_term(input: &mut &str) -> Option<PartitionTerm> {
    let (column, rest) = input.split_once('=')?;
    if column.contains(TERM_SEPARATORS) {
        return None;
    }
    *input = rest;
    let selector = parse_selector(input)?;
    if !input.is_empty() {
        *input = input.strip_prefix(TERM_SEPARATORS)?;
    }
    Some(PartitionTerm {
        column: column.trim().to_owned(),
        selector,
    })
}

fn parse_selector(input: &mut &str) -> Option<PartitionSelector> {
    // Leading whitespace is significant only in an unquoted single value.
    if input.trim_start().starts_with(['(', '[', '\'', '"']) {
        *input = input.trim_start();
    }
    if input.starts_with('(') {
        parse_value_list(input, ')').map(PartitionSelector::AnyOf)
    } else if input.starts_with('[') {
        let [low, high] = parse_value_list(input, ']')?.try_into().ok()?;
        Some(PartitionSelector::Between(low?, high?))
    } else {
        parse_value(input, &TERM_SEPARATORS).map(PartitionSelector::Equals)
    }
}

/// Consumes a comma-separated list, from its opening bracket through `closing_bracket`.
fn parse_value_list(input: &mut &str, closing_bracket: char) -> Option<Vec<Option<String>>> {
    let mut values = Vec::new();
    while !input.starts_with(closing_bracket) {
        // Skip the opening bracket or the comma.
        *input = input.get(1..)?.trim_start();
        values.push(parse_value(input, &[',', closing_bracket])?);
    }
    *input = &input[1..];
    Some(values)
}

/// Consumes a value up to one of `terminators`. Returns `None` on a syntax error, and `Some(None)`
/// for NULL.
fn parse_value(input: &mut &str, terminators: &[char]) -> Option<Option<String>> {
    let Some(quote) = input.chars().next().filter(|c| QUOTES.contains(c)) else {
        let (value, rest) = input.split_at(input.find(terminators).unwrap_or(input.len()));
        *input = rest;
        return Some((value != NULL_LITERAL).then(|| value.to_owned()));
    };
    // A doubled quote ends one segment and starts the next.
    let mut segments = Vec::new();
    while let Some(content) = input.strip_prefix(quote) {
        let (segment, rest) = content.split_once(quote)?;
        segments.push(segment);
        *input = rest;
    }
    let is_terminated = input.is_empty() || input.starts_with(terminators);
    is_terminated.then(|| Some(segments.join(&quote.to_string())))
}
