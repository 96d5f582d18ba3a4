//! The options of an upload that loads only a database's new rows.

use std::str::FromStr;
use std::time::Duration;

use tunnel_types::units::parse_duration;
use tunnel_types::{Error, Result, bail, error, quote_text};

const MAX_NAME_BYTES: usize = 200;

/// Selects rows by a column whose values grow as rows are added or changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CursorOptions {
    /// The column of the table or of the query's result. The parameter `cursor`.
    pub column: String,
    /// How far below the mark an upsert reads again, for transactions that commit out of order.
    /// Defaults to an hour for a time or a date, and to 1000 for a number. An append accepts only
    /// 0, with which it does not search for late rows.
    pub lookback: Option<Lookback>,
    /// The name under which the table stores the mark. Defaults to one that is derived from the
    /// source. The parameter `cursor_name`.
    pub name: Option<String>,
}

/// A distance between two cursor values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookback {
    /// For a timestamp column, or for a date column, where it is rounded up to whole days.
    Duration(Duration),
    /// For a numeric column. 0 applies to a column of any type.
    Count(u64),
}

impl FromStr for Lookback {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Ok(count) = text.trim().parse() {
            return Ok(Self::Count(count));
        }
        parse_duration(text).map(Self::Duration).map_err(|_| {
            error!(
                Invalid,
                "`lookback` is {}; expected a duration such as 15m, or a whole number for a numeric column",
                quote_text(text)
            )
        })
    }
}

impl CursorOptions {
    /// Creates the default options for `column`.
    pub fn new(column: impl Into<String>) -> Self {
        Self {
            column: column.into(),
            lookback: None,
            name: None,
        }
    }

    /// Builds the options from an interface's separate parameters, or returns `None` if none is set.
    ///
    /// # Errors
    ///
    /// `Invalid` if `lookback` is malformed, or if it or `name` is set without `column`.
    pub fn from_parameters(
        column: Option<String>,
        lookback: Option<&str>,
        name: Option<String>,
    ) -> Result<Option<Self>> {
        let Some(column) = column else {
            if lookback.is_some() || name.is_some() {
                bail!(Invalid, "`lookback` and `cursor_name` require `cursor`");
            }
            return Ok(None);
        };
        Ok(Some(Self {
            column,
            lookback: lookback.map(str::parse).transpose()?,
            name,
        }))
    }

    pub(super) fn validate(&self) -> Result<()> {
        if self.column.is_empty() {
            bail!(Invalid, "`cursor` is empty; expected a column name");
        }
        if let Some(name) = &self.name
            && (name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control))
        {
            bail!(
                Invalid,
                "`cursor_name` is {}; expected 1 to {MAX_NAME_BYTES} bytes with no control character",
                quote_text(name)
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookback_is_a_count_or_a_duration() {
        assert_eq!("0".parse(), Ok(Lookback::Count(0)));
        assert_eq!(
            "90s".parse(),
            Ok(Lookback::Duration(Duration::from_secs(90)))
        );
        for text in ["", "-1", "1.5", "-1h", "soon"] {
            let error = text.parse::<Lookback>().unwrap_err();
            assert!(error.message().starts_with("`lookback`"), "{error}");
        }
    }

    #[test]
    fn other_parameters_require_the_column() {
        assert_eq!(CursorOptions::from_parameters(None, None, None), Ok(None));
        CursorOptions::from_parameters(None, Some("1h"), None).unwrap_err();
        CursorOptions::from_parameters(None, None, Some("orders".into())).unwrap_err();
    }
}
