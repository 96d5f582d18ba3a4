//! The error of a failed array cast, which shows the value that caused it.

use arrow_array::Array;
use arrow_cast::display::array_value_to_string;
use arrow_schema::DataType;

use super::day_time::{format_date, read_day_times};
use crate::message::format_name;
use crate::{Column, Error, error, quote_text};

/// Follows the reason for rejecting a value that no type but STRING may be able to hold.
pub(super) const OUT_OF_RANGE_ADVICE: &str =
    "; a STRING column, which `types` sets in a new table, keeps it as text";

/// The reason why an array cannot be cast to a column's type.
#[derive(Debug)]
pub struct CastError {
    /// The first row that cannot be cast, or `None` if the failure is not specific to a row.
    pub row: Option<usize>,
    /// The error to report.
    pub error: Error,
}

impl CastError {
    /// Creates a `BadData` error whose message is the value at `row`, followed by `reason`.
    pub(super) fn from_row(array: &dyn Array, row: usize, reason: &str) -> Self {
        Self::from_text(row, format_array_value(array, row).as_deref(), reason)
    }

    /// Like [`Self::from_row`], given the `text` of the value if it has one.
    pub(super) fn from_text(row: usize, text: Option<&str>, reason: &str) -> Self {
        let value = text.map_or_else(|| "a value".into(), quote_text);
        Self {
            row: Some(row),
            error: error!(BadData, "{value} {reason}"),
        }
    }

    /// Translates the row of a child array to that of its parent.
    pub(super) fn map_row(self, find_parent_row: impl FnOnce(usize) -> usize) -> Self {
        Self {
            row: self.row.map(find_parent_row),
            ..self
        }
    }

    /// Prefixes the message with the name of `column`.
    pub(super) fn with_column(self, column: &Column) -> Self {
        let context = format!("column {}", format_name(&column.name));
        Self {
            row: self.row,
            error: self.error.with_context(context),
        }
    }
}

impl<E: Into<Error>> From<E> for CastError {
    fn from(error: E) -> Self {
        Self {
            row: None,
            error: error.into(),
        }
    }
}

/// Formats the value at `row` of an array of any Arrow type, or returns `None` if Arrow cannot.
pub fn format_array_value(array: &dyn Array, row: usize) -> Option<String> {
    let single_row = array.slice(row, 1);
    // Arrow formats neither infinity nor, without a time zone database, a timestamp with a zone.
    if let Some(&[time]) = read_day_times(&single_row).as_deref() {
        return Some(match array.data_type() {
            DataType::Timestamp(_, zone) => time.format_timestamp(zone.is_some()),
            _ => format_date(time.days),
        });
    }
    array_value_to_string(&single_row, 0)
        .ok()
        .filter(|text| !text.starts_with("ERROR: "))
}
