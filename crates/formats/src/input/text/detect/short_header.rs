//! Recognizes a header that lacks a name for the first field, as R writes one above row names.

use std::collections::HashSet;

use tunnel_codec::mapping::derive_column_names;
use tunnel_types::{Result, bail, format_name};

use super::candidate::SampleLine;
use super::expected_columns::ExpectedColumns;

/// The name that is suggested for the row names, if the table has no column for them.
const ROW_NAME_COLUMN: &str = "row_name";

/// Rejects `lines`, whose first is the header, if every row has one more field, and starts with a
/// unique one. Matching those fields to the names in order would shift every column.
pub(super) fn reject_short_header(
    lines: &[SampleLine],
    expected: Option<&ExpectedColumns>,
) -> Result<()> {
    let [header, rows @ ..] = lines else {
        return Ok(());
    };
    let field_count = header.fields.len() + 1;
    let mut row_names = HashSet::new();
    let is_short = rows.len() > 1
        && rows
            .iter()
            .any(|row| row.count_used_fields() == field_count)
        && rows
            .iter()
            .all(|row| row.fields.len() == field_count && row_names.insert(&row.fields[0]));
    if !is_short {
        return Ok(());
    }
    let names = derive_column_names(&header.fields);
    let unnamed_column = expected.map(|expected| {
        let mut columns = expected.required.iter();
        columns.find(|column| !names.iter().any(|name| column.has_name(name)))
    });
    let (first_name, lenient_hint) = match unnamed_column {
        Some(Some(column)) => (column.name.as_str(), ""),
        Some(None) => (ROW_NAME_COLUMN, " with `strict_schema=false`"),
        None => (ROW_NAME_COLUMN, ""),
    };
    bail!(
        BadData,
        "its header has {} names, but each row has {field_count} fields; if the first is a row \
         name, as R writes, set `header=true` and `names={}`{lenient_hint}, and otherwise quote each \
         value that contains the delimiter",
        names.len(),
        format_name(format_args!("{first_name},{}", names.join(",")))
    )
}
