//! The rows and cells of a sheet, independent of the file format.

use std::borrow::Cow;

use super::number_format::NumberFormat;

/// The functions with which a totals row summarizes a column.
const AGGREGATE_FUNCTIONS: [&str; 5] = ["SUM", "SUBTOTAL", "AVERAGE", "COUNT", "COUNTA"];

/// A row that has at least one cell with a value.
#[derive(Clone, Debug, Default)]
pub(super) struct Row<'a> {
    /// The one-based number that Excel shows.
    pub(super) number: u32,
    /// The cells that have a value, by ascending column.
    pub(super) cells: Vec<Cell<'a>>,
}

/// The end of a sequence of rows.
#[derive(Default)]
pub(super) struct SheetTail {
    pub(super) rows: Vec<Row<'static>>,
    /// The reference and the last row number of the lowest merged range that spans several rows.
    pub(super) merged_range: Option<(String, u32)>,
}

/// A position between two rows of a chunk. The default is the start.
#[derive(Clone, Copy, Default)]
pub(super) struct RowCursor {
    /// In bytes of XML, or in rows if they are already decoded.
    pub(super) offset: usize,
    pub(super) previous_row_number: u32,
}

#[derive(Clone, Debug)]
pub(super) struct Cell<'a> {
    /// Zero-based.
    pub(super) column_index: usize,
    pub(super) value: CellValue<'a>,
    pub(super) origin: CellOrigin,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum CellValue<'a> {
    /// Never empty.
    Text(Cow<'a, str>),
    /// The digits as they are stored. The format determines whether they are a date.
    Number(Cow<'a, str>, NumberFormat),
    Boolean(bool),
    /// Such as `#DIV/0!`.
    Error(Cow<'a, str>),
    /// A formula that was saved without its result.
    MissingResult,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CellOrigin {
    Constant,
    Formula,
    /// A formula that summarizes other cells of its own column.
    ColumnTotal,
}

impl CellOrigin {
    /// Classifies the `formula` of a cell in the column `column_index`.
    pub(super) fn from_formula(formula: &str, column_index: usize) -> Self {
        let arguments = formula
            .split_once('(')
            .filter(|(function, _)| AGGREGATE_FUNCTIONS.contains(function))
            .and_then(|(function, rest)| Some((function, rest.strip_suffix(')')?)));
        let range = match arguments {
            Some(("SUBTOTAL", arguments)) => match arguments.split_once(',') {
                // The totals row of an Excel table names a whole column, as in `Sales[amount]`.
                Some((_, range)) if range.ends_with(']') && !range.contains([':', '#']) => {
                    return Self::ColumnTotal;
                }
                Some((_, range)) => range,
                None => return Self::Formula,
            },
            Some((_, range)) => range,
            None => return Self::Formula,
        };
        let is_in_own_column = |reference: &str| {
            parse_reference(&reference.replace('$', ""))
                .is_some_and(|(index, _)| index == column_index)
        };
        match range.split_once(':') {
            Some((start, end)) if is_in_own_column(start) && is_in_own_column(end) => {
                Self::ColumnTotal
            }
            _ => Self::Formula,
        }
    }
}

impl Row<'_> {
    pub(super) fn to_owned_row(&self) -> Row<'static> {
        let copy_text = |text: &str| Cow::Owned(text.to_owned());
        let copy_cell = |cell: &Cell| Cell {
            column_index: cell.column_index,
            origin: cell.origin,
            value: match &cell.value {
                CellValue::Text(text) => CellValue::Text(copy_text(text)),
                CellValue::Number(digits, format) => CellValue::Number(copy_text(digits), *format),
                CellValue::Boolean(boolean) => CellValue::Boolean(*boolean),
                CellValue::Error(code) => CellValue::Error(copy_text(code)),
                CellValue::MissingResult => CellValue::MissingResult,
            },
        };
        Row {
            number: self.number,
            cells: self.cells.iter().map(copy_cell).collect(),
        }
    }

    pub(super) fn get_cell(&self, column_index: usize) -> Option<&Cell<'_>> {
        let index = self
            .cells
            .binary_search_by_key(&column_index, |cell| cell.column_index);
        index.ok().map(|index| &self.cells[index])
    }

    /// Returns the total length of the text cells.
    pub(super) fn count_text_bytes(&self) -> usize {
        self.cells
            .iter()
            .filter_map(Cell::as_text)
            .map(str::len)
            .sum()
    }

    pub(super) fn has_column_total(&self) -> bool {
        self.cells
            .iter()
            .any(|cell| cell.origin == CellOrigin::ColumnTotal)
    }

    /// Returns whether empty rows separate this row from `previous_row`.
    pub(super) fn has_gap_after(&self, previous_row: &Row) -> bool {
        self.number > previous_row.number + 1
    }
}

impl Cell<'_> {
    pub(super) fn as_text(&self) -> Option<&str> {
        match &self.value {
            CellValue::Text(text) => Some(text),
            _ => None,
        }
    }
}

/// Parses a reference such as `C5` into a zero-based column index and a row number.
#[inline]
pub(super) fn parse_reference(reference: &str) -> Option<(usize, u32)> {
    let (column_index, row_digits) = split_reference(reference)?;
    Some((column_index, row_digits.parse().ok()?))
}

/// Returns the zero-based column index of a reference, and the text after its letters.
#[inline]
pub(super) fn split_reference(reference: &str) -> Option<(usize, &str)> {
    let mut column_number = 0;
    let mut letter_count = 0;
    for letter in reference
        .bytes()
        .take(3)
        .take_while(u8::is_ascii_alphabetic)
    {
        column_number = 26 * column_number + usize::from(letter & 0x1f);
        letter_count += 1;
    }
    Some((column_number.checked_sub(1)?, &reference[letter_count..]))
}

/// Formats a reference such as `C5`.
pub(super) fn format_reference(column_index: usize, row_number: u32) -> String {
    let mut reference = row_number.to_string();
    let mut column_number = column_index + 1;
    while column_number > 0 {
        reference.insert(0, char::from(b'A' + ((column_number - 1) % 26) as u8));
        column_number = (column_number - 1) / 26;
    }
    reference
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_round_trip() {
        for (reference, column_index) in [("A7", 0), ("Z7", 25), ("AA7", 26), ("XFD7", 16_383)] {
            assert_eq!(parse_reference(reference), Some((column_index, 7)));
            assert_eq!(format_reference(column_index, 7), reference);
        }
        for reference in ["", "7", "A", "AAAA7", "é7"] {
            assert_eq!(parse_reference(reference), None, "{reference}");
        }
    }

    #[test]
    fn only_an_aggregate_of_the_own_column_is_a_total() {
        for (formula, expected) in [
            ("SUM(C2:C9)", CellOrigin::ColumnTotal),
            ("AVERAGE($C$2:$C$9)", CellOrigin::ColumnTotal),
            ("SUBTOTAL(9,C2:C9)", CellOrigin::ColumnTotal),
            ("SUBTOTAL(109,Sales[amount])", CellOrigin::ColumnTotal),
            ("SUM(A9:B9)", CellOrigin::Formula),
            ("SUM($B$2:B9)", CellOrigin::Formula),
            ("SUM(C2:C9)+B10", CellOrigin::Formula),
            ("SUM(Other!C2:C9)", CellOrigin::Formula),
            ("SUBTOTAL(3,Sales[[#This Row],[id]])", CellOrigin::Formula),
            ("", CellOrigin::Formula),
        ] {
            assert_eq!(CellOrigin::from_formula(formula, 2), expected, "{formula}");
        }
    }
}
