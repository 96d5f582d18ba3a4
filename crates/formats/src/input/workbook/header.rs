//! Finds the header and the columns of the table in a sheet, from a sample of its first rows. If the
//! sample is ambiguous, it fails with a message that names the option to set.

use std::collections::HashSet;
use std::ops::Range;

use tunnel_codec::mapping::{derive_column_names, format_name_list};
use tunnel_types::{Result, bail, error};

use super::cell::{Cell, CellValue, Row};
use super::cell_text::CellFormatter;
use crate::excel::DateSystem;
use crate::input::inference::is_typed_value;
use crate::input::text::{ExpectedColumns, FieldLayout};
use crate::text_options::TextOptions;

/// The header must be among this many rows that have values.
const MAX_HEADER_SEARCH_ROWS: usize = 30;

/// Where the table is in a sheet.
pub(super) struct TableLayout {
    pub(super) fields: FieldLayout,
    /// The sheet column of the first field.
    pub(super) first_column_index: usize,
    pub(super) header_row_number: Option<u32>,
    /// The number of rows with values above the header.
    pub(super) title_row_count: usize,
}

pub(super) struct HeaderDetector<'a> {
    /// The first rows with values, after those that the user skips. There is at least one.
    pub(super) rows: &'a [Row<'a>],
    pub(super) options: &'a TextOptions,
    pub(super) date_system: DateSystem,
}

impl HeaderDetector<'_> {
    /// `expected` is `None` if the sheet is read for a new table.
    pub(super) fn detect_layout(&self, expected: Option<&ExpectedColumns>) -> Result<TableLayout> {
        let options = self.options;
        let header_index = match (options.header, expected) {
            (Some(false), _) => None,
            (None, _) if !options.names.is_empty() => None,
            (_, Some(expected)) if options.names.is_empty() => self.match_header(expected)?,
            (Some(true), _) => Some(self.find_header_below_title().unwrap_or(0)),
            (None, _) => Some(self.find_header_of_new_table()?),
        };
        let table_rows = &self.rows[header_index.unwrap_or(0)..];
        let data_rows = &table_rows[usize::from(header_index.is_some())..];
        let mut columns = find_used_columns(table_rows);
        let mut names =
            header_index.map(|index| self.list_labels(&self.rows[index], columns.clone()));
        if header_index.is_none() || !options.names.is_empty() {
            // Empty columns on the left are fields if the others are too few.
            let field_count = match expected {
                Some(expected) if options.names.is_empty() => expected.required.len(),
                _ => options.names.len(),
            };
            columns.start = columns.start.min(columns.end.saturating_sub(field_count));
            columns.end = columns.end.max(columns.start + options.names.len());
            names = (!options.names.is_empty()).then(|| options.names.clone());
        }
        if let Some(names) = &mut names {
            names.resize(columns.len(), String::new());
        }
        let is_padding = |field_index: usize| {
            let column_index = columns.start + field_index;
            names
                .as_ref()
                .is_some_and(|names| names[field_index].trim().is_empty())
                && data_rows
                    .iter()
                    .all(|row| row.get_cell(column_index).is_none())
        };
        let is_padding_field = (0..columns.len()).map(is_padding).collect();
        Ok(TableLayout {
            fields: FieldLayout {
                names,
                is_padding_field,
            },
            first_column_index: columns.start,
            header_row_number: header_index.map(|index| self.rows[index].number),
            title_row_count: header_index.unwrap_or(0),
        })
    }

    /// Returns the index of the row that names the columns of an existing table, if there is one.
    fn match_header(&self, expected: &ExpectedColumns) -> Result<Option<usize>> {
        let destination = expected.destination;
        let find_named_columns = |row: &Row| -> HashSet<&str> {
            let labels = self.list_labels(row, find_used_columns(std::slice::from_ref(row)));
            derive_column_names(&labels)
                .iter()
                .zip(&labels)
                .filter(|(_, label)| !label.is_empty())
                .filter_map(|(name, _)| destination.find_column(name))
                .map(|index| destination.schema.columns[index].name.as_str())
                .collect()
        };
        // A field without a name, such as the index that pandas writes, becomes `column_N`.
        let required_names: Vec<_> = expected
            .required
            .iter()
            .map(|column| column.name.as_str())
            .filter(|name| !name.starts_with("column_"))
            .collect();
        let full_match = self
            .rows
            .iter()
            .take(MAX_HEADER_SEARCH_ROWS)
            .position(|row| {
                let names = find_named_columns(row);
                !names.is_empty() && required_names.iter().all(|name| names.contains(name))
            });
        if let Some(index) = full_match {
            let header = &self.rows[index];
            let is_set_apart = index > 0 && header.has_gap_after(&self.rows[index - 1]);
            let could_be_data = |row: &&Row| {
                row.cells.len() >= header.cells.len() && !(is_set_apart && row.cells.len() == 1)
            };
            if let Some(row) = self.rows[..index].iter().find(could_be_data) {
                bail!(
                    BadData,
                    "its header comes after {}, which may be data; skip the rows above the header \
                     with `skip_lines={}`, or set `header=false`",
                    self.describe_row(row),
                    header.number - 1
                );
            }
            return Ok(Some(index));
        }
        let index = self.find_header_below_title().unwrap_or(0);
        let row = &self.rows[index];
        let named_count = find_named_columns(row).len();
        if self.options.header == Some(true)
            || !expected.strict_schema && named_count == row.cells.len()
        {
            return Ok(Some(index));
        }
        if named_count > 0 {
            let names = find_named_columns(row);
            bail!(
                BadData,
                "{} names some columns of {}, but not {}; set `header=true` if it is a header (with \
                 `strict_schema=false` to fill those with NULL), or `header=false` if it is data",
                self.describe_row(row),
                destination.target.table,
                format_name_list(required_names.iter().filter(|name| !names.contains(*name)))
            );
        }
        if index > 0 {
            bail!(
                BadData,
                "{} may be a title, and no row names the columns of {}; set `header=true` if row {} \
                 is a header, or `header=false` if every row is data",
                self.describe_row(&self.rows[0]),
                destination.target.table,
                row.number
            );
        }
        Ok(None)
    }

    fn find_header_of_new_table(&self) -> Result<usize> {
        let header_index = self.find_header_below_title().and_then(|index| {
            if self.has_fuller_header_below(index) {
                Err(index + 1)
            } else {
                Ok(index)
            }
        });
        let index = header_index.map_err(|index| {
            error!(
                BadData,
                "{} may be a title or the header; set `skip_lines={}` if the header is row {}, or \
                 `header=true` if it is the first row",
                self.describe_row(&self.rows[index - 1]),
                self.rows[index].number - 1,
                self.rows[index].number
            )
        })?;
        let header = &self.rows[index];
        if self.has_typed_value(header) {
            let title_hint = match index {
                0 => String::new(),
                _ => format!(" and `skip_lines={}`", header.number - 1),
            };
            bail!(
                BadData,
                "{} looks like data; set `header=false`{title_hint}, optionally with `names`, or \
                 `header=true` if those are names",
                self.describe_row(header)
            );
        }
        if let [row, later_rows @ ..] = &self.rows[index + 1..]
            && self.is_second_header(row, later_rows)
        {
            bail!(
                BadData,
                "{} has words above numbers, as a second header would; set `skip_lines={}` and \
                 `names`, or `header=true` if it is data",
                self.describe_row(row),
                row.number
            );
        }
        Ok(index)
    }

    /// Returns the index of the first row that is not part of a title. If the row above it may be
    /// the header instead, returns that index as an error.
    fn find_header_below_title(&self) -> Result<usize, usize> {
        let rows = self.rows;
        if self.options.skip_lines > 0 {
            return Ok(0);
        }
        let width = self.estimate_width();
        let is_title = |index: usize| {
            let cell_count = rows[index].cells.len();
            // Such as `Period:` and a date, in a block that empty rows separate from a wider header.
            let is_above_header = || {
                (index + 1..rows.len().min(MAX_HEADER_SEARCH_ROWS))
                    .find(|&later_index| rows[later_index].has_gap_after(&rows[later_index - 1]))
                    .is_some_and(|header_index| {
                        rows[index..header_index]
                            .iter()
                            .all(|row| row.cells.len() < width)
                            && rows[header_index].cells.len() >= width
                            && !self.has_typed_value(&rows[header_index])
                    })
            };
            2 * cell_count <= width || cell_count == 2 && is_above_header()
        };
        let first_index =
            (0..rows.len().min(MAX_HEADER_SEARCH_ROWS)).find(|&index| !is_title(index));
        let Some(index @ 1..) = first_index else {
            // Only an empty row can show that a table of one column has a title.
            let has_title = width == 1
                && rows.len() > 2
                && rows[1].has_gap_after(&rows[0])
                && !self.has_typed_value(&rows[1])
                && self.has_typed_value(&rows[2]);
            return Ok(usize::from(has_title));
        };
        let row = &rows[index];
        let row_above = &rows[index - 1];
        // If only this row is wider than those above it, it may be a data row with notes beside it.
        let find_max_width = |rows: &[Row]| rows.iter().map(|row| row.cells.len()).max();
        let later_width = find_max_width(&rows[index + 1..]);
        if later_width.is_some() && later_width <= find_max_width(&rows[..index]) {
            return Err(index);
        }
        if row.has_gap_after(row_above) {
            return Ok(index);
        }
        let lacks_only_first_name = row_above.cells.len() + 1 == row.cells.len()
            && row_above.cells[0].column_index > row.cells[0].column_index;
        if self.has_typed_value(row) {
            return if lacks_only_first_name {
                Ok(index - 1)
            } else {
                Err(index)
            };
        }
        let has_typed_rows = rows[index + 1..]
            .iter()
            .any(|row| self.has_typed_value(row));
        if row_above.cells.len() == 1 && (has_typed_rows || width > 2) {
            Ok(index)
        } else {
            Err(index)
        }
    }

    /// Returns whether the row at `index` lacks a name, other than that of the first column, which the
    /// next row could supply because it has only words.
    fn has_fuller_header_below(&self, index: usize) -> bool {
        let row = &self.rows[index];
        self.rows.get(index + 1).is_some_and(|next_row| {
            let mut later_cells = next_row.cells.iter().skip(1);
            next_row.cells.len() > row.cells.len()
                && !self.has_typed_value(next_row)
                && later_cells.any(|cell| row.get_cell(cell.column_index).is_none())
        })
    }

    /// Returns the number of cells in a full row. One wider row, which may have a note, is ignored.
    fn estimate_width(&self) -> usize {
        let mut cell_counts: Vec<_> = self.rows.iter().map(|row| row.cells.len()).collect();
        cell_counts.sort_unstable();
        match cell_counts[..] {
            [.., second_largest @ (2..), largest]
                if largest == second_largest + 1 && cell_counts.len() > 4 =>
            {
                second_largest
            }
            _ => cell_counts.last().copied().unwrap_or(0),
        }
    }

    /// Returns whether `row` has unique words above several columns that are mostly typed.
    fn is_second_header(&self, row: &Row, later_rows: &[Row]) -> bool {
        let is_label = |label: &&Cell| {
            let cells = || {
                later_rows
                    .iter()
                    .filter_map(|row| row.get_cell(label.column_index))
            };
            let typed_count = cells().filter(|cell| self.is_typed(cell)).count();
            5 * typed_count > 4 * later_rows.len().max(1)
                && cells().all(|cell| cell.value != label.value)
        };
        let is_null = |cell: &Cell| {
            self.options
                .null_indicators
                .iter()
                .any(|indicator| cell.as_text() == Some(indicator))
        };
        !self.has_typed_value(row)
            && row
                .cells
                .iter()
                .filter(|cell| !is_null(cell))
                .filter(is_label)
                .count()
                > 1
    }

    fn has_typed_value(&self, row: &Row) -> bool {
        row.cells.iter().any(|cell| self.is_typed(cell))
    }

    fn is_typed(&self, cell: &Cell) -> bool {
        match &cell.value {
            CellValue::Text(text) => is_typed_value(text, &self.options.value_format),
            _ => true,
        }
    }

    /// Returns the text of `row` in each of `columns`, which include all of its cells.
    fn list_labels(&self, row: &Row, columns: Range<usize>) -> Vec<String> {
        let mut formatter = CellFormatter::new(self.date_system);
        let mut labels = vec![String::new(); columns.len()];
        for cell in &row.cells {
            labels[cell.column_index - columns.start] = formatter.format_label(cell);
        }
        labels
    }

    fn describe_row(&self, row: &Row) -> String {
        CellFormatter::new(self.date_system).describe_row(row)
    }
}

/// Returns the smallest range of columns that has every cell of `rows`.
fn find_used_columns(rows: &[Row]) -> Range<usize> {
    let column_indexes = || {
        rows.iter()
            .flat_map(|row| &row.cells)
            .map(|cell| cell.column_index)
    };
    column_indexes().min().unwrap_or(0)..column_indexes().max().map_or(0, |index| index + 1)
}
