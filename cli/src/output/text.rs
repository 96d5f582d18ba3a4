//! Human-readable formatting: counts, lists and aligned tables. Control characters are escaped.

use serde_json::Value;
use tunnel_types::escape_control_characters;
use unicode_width::UnicodeWidthStr;

/// Wider cells overflow their column instead of widening it.
const MAX_COLUMN_WIDTH: usize = 60;

/// The column widths of a table whose rows may be printed in several batches.
pub(crate) struct TableLayout {
    column_widths: Vec<usize>,
}

impl TableLayout {
    /// Sizes the columns to fit `header` and `rows`.
    pub(crate) fn new(header: &[impl AsRef<str>], rows: &[Vec<String>]) -> Self {
        let measure_column = |(index, name): (usize, &str)| {
            let cells = rows.iter().map(|row| row[index].as_str()).chain([name]);
            let widths = cells.map(|cell| escape_control_characters(cell).width());
            widths.max().unwrap_or(0).min(MAX_COLUMN_WIDTH)
        };
        let names = header.iter().map(AsRef::as_ref);
        Self {
            column_widths: names.enumerate().map(measure_column).collect(),
        }
    }

    /// Formats the column names and the separator line below them.
    pub(crate) fn format_header(&self, header: &[impl AsRef<str>]) -> String {
        let separators: Vec<_> = self
            .column_widths
            .iter()
            .map(|&width| "-".repeat(width))
            .collect();
        format!("{}{}\n", self.format_row(header), separators.join("-+-"))
    }

    pub(crate) fn format_rows(&self, rows: &[Vec<String>]) -> String {
        rows.iter().map(|row| self.format_row(row)).collect()
    }

    fn format_row(&self, row: &[impl AsRef<str>]) -> String {
        let padded_cells: Vec<_> = row
            .iter()
            .zip(&self.column_widths)
            .map(|(cell, width)| {
                let cell = escape_control_characters(cell.as_ref());
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                format!("{cell}{padding}")
            })
            .collect();
        format!("{}\n", padded_cells.join(" | ").trim_end())
    }
}

pub(crate) fn format_table(header: &[impl AsRef<str>], rows: &[Vec<String>]) -> String {
    let layout = TableLayout::new(header, rows);
    layout.format_header(header) + &layout.format_rows(rows)
}

/// Formats a JSON array of objects as a table with one column for each of `keys`.
pub(crate) fn format_json_table(objects: &Value, keys: &[&str]) -> String {
    let rows: Vec<_> = objects
        .as_array()
        .into_iter()
        .flatten()
        .map(|object| keys.iter().map(|key| format_cell(&object[key])).collect())
        .collect();
    format_table(keys, &rows)
}

/// Formats a JSON object with one field on each line. Omits empty fields and arrays of objects.
pub(crate) fn format_json_fields(object: &Value) -> String {
    let format_field = |(key, value): (&String, &Value)| {
        let cell = format_cell(value);
        if cell.is_empty() || value[0].is_object() {
            return None;
        }
        let label = format!("{}:", key.replace('_', " "));
        Some(format!("{label:<19}{}\n", escape_control_characters(&cell)))
    };
    let fields = object.as_object().into_iter().flatten();
    fields.filter_map(format_field).collect()
}

fn format_cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(format_cell).collect::<Vec<_>>().join(", "),
        Value::Bool(_) | Value::Number(_) | Value::Object(_) => value.to_string(),
    }
}

/// Formats each item as one line.
pub(crate) fn format_lines(lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    lines
        .into_iter()
        .map(|line| format!("{}\n", escape_control_characters(line.as_ref())))
        .collect()
}

/// Formats `1 row` or `2 rows`.
pub(crate) fn format_count(count: u64, noun: &str) -> String {
    let plural_suffix = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{plural_suffix}")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn table_columns_align_by_display_width() {
        let objects = json!([{"id": "北区", "tags": ["a", "b"]}, {"id": 7}]);
        let expected = "id   | tags\n-----+-----\n北区 | a, b\n7    |\n";
        assert_eq!(format_json_table(&objects, &["id", "tags"]), expected);
    }

    #[test]
    fn field_list_omits_empty_fields_and_nested_objects() {
        let object = json!({"row_count": 2, "label": null, "blocks": [{"id": 0}]});
        assert_eq!(format_json_fields(&object), "row count:         2\n");
    }
}
