//! Recognizes the rows at the end of a sheet that are not data: totals and notes.

use super::cell::{Cell, Row};

/// The number of rows above any skipped footer that are examined.
pub(super) const MAX_FOOTER_SEARCH_ROWS: usize = 20;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum FooterEvidence {
    /// A formula summarizes its column.
    TotalFormula,
    /// The rows differ from those above them in position or in type.
    Layout,
    /// A row is labelled as a total, but otherwise resembles the others.
    Label,
}

/// Returns the index of the first row that may belong to a footer. `rows` are the last data rows of
/// a table with `field_count` fields.
pub(super) fn find_footer(rows: &[Row], field_count: usize) -> Option<(usize, FooterEvidence)> {
    let is_note = |row: &Row| matches!(&row.cells[..], [cell] if cell.as_text().is_some());
    let is_set_apart = |index: usize| {
        let row = &rows[index];
        let previous_row = &rows[index - 1];
        let cell_above = previous_row.get_cell(row.cells[0].column_index);
        row.has_gap_after(previous_row) || cell_above.is_some_and(|cell| cell.as_text().is_none())
    };
    let last_index = rows.iter().rposition(|row| !is_note(row))?;
    let first_note_index = last_index + 1;
    let body = &rows[..first_note_index];
    let is_total = |row: &Row| row.has_column_total() || has_total_label(row);
    let first_total_index = body.iter().rposition(|row| !is_total(row))? + 1;
    let totals = &body[first_total_index..];
    if totals.iter().any(Row::has_column_total) {
        return Some((first_total_index, FooterEvidence::TotalFormula));
    }
    if !totals.is_empty() && is_set_apart(first_total_index) {
        return Some((first_total_index, FooterEvidence::Layout));
    }
    let note_index =
        (first_note_index..rows.len()).find(|&index| field_count > 1 && is_set_apart(index));
    match note_index {
        Some(index) if totals.is_empty() => Some((index, FooterEvidence::Layout)),
        Some(_) => Some((first_total_index, FooterEvidence::Layout)),
        None => (!totals.is_empty()).then_some((first_total_index, FooterEvidence::Label)),
    }
}

fn has_total_label(row: &Row) -> bool {
    let label = row
        .cells
        .first()
        .and_then(Cell::as_text)
        .unwrap_or_default();
    let label = label.trim().trim_end_matches(':');
    ["total", "totals", "grand total", "sum"]
        .iter()
        .any(|word| word.eq_ignore_ascii_case(label))
}
