//! The options that all workbooks of one download share, and the values that were written differently.

use std::sync::atomic::{AtomicU64, Ordering};

use tunnel_types::text::TextFormat;
use tunnel_types::{Column, Result, error, format_name, quote_text};

use crate::excel::MAX_SHEET_ROWS;
use crate::text_options::TextOptions;

const DEFAULT_SHEET_NAME: &str = "Sheet1";

pub(in crate::output) struct WorkbookSettings {
    pub(super) columns: Vec<Column>,
    pub(super) sheet_name: String,
    pub(super) has_header: bool,
    /// Written for NULL. If it is empty, so is the cell.
    pub(super) null_indicator: String,
    pub(super) value_format: TextFormat,
    /// For each column, the number of numbers and times that were written as text.
    inexact_counts: Vec<AtomicU64>,
    /// The number of empty strings that are indistinguishable from NULL.
    empty_string_count: AtomicU64,
    /// The number of rows whose cells are all empty.
    empty_row_count: AtomicU64,
}

impl WorkbookSettings {
    pub(in crate::output) fn new(options: &TextOptions, columns: &[Column]) -> Result<Self> {
        let sheet_name = options.sheet.as_deref().unwrap_or(DEFAULT_SHEET_NAME);
        rust_xlsxwriter::utility::check_sheet_name(sheet_name).map_err(|cause| {
            error!(
                Invalid,
                "`sheet` is {}; Excel requires 1 to 31 characters, none of []:*?/\\, and no \
                 apostrophe at either end",
                quote_text(sheet_name)
            )
            .with_source(cause)
        })?;
        Ok(Self {
            columns: columns.into(),
            sheet_name: sheet_name.into(),
            has_header: options.header.unwrap_or(true),
            null_indicator: options.null_indicators.first().cloned().unwrap_or_default(),
            value_format: options.value_format.clone(),
            inexact_counts: columns.iter().map(|_| AtomicU64::new(0)).collect(),
            empty_string_count: AtomicU64::new(0),
            empty_row_count: AtomicU64::new(0),
        })
    }

    /// Returns the number of data rows that fit in a sheet.
    pub(in crate::output) fn max_row_count(&self) -> u64 {
        MAX_SHEET_ROWS - u64::from(self.has_header)
    }

    pub(super) fn record_inexact_value(&self, column_index: usize) {
        self.inexact_counts[column_index].fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn record_empty_string(&self) {
        self.empty_string_count.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn record_empty_row(&self) {
        self.empty_row_count.fetch_add(1, Ordering::Relaxed);
    }

    /// Describes the values that were not written as their type suggests.
    pub(in crate::output) fn list_notices(&self) -> Vec<String> {
        let format_count = |(column, count): (&Column, &AtomicU64)| {
            let count = count.load(Ordering::Relaxed);
            (count > 0).then(|| format!("{count} in column {}", format_name(&column.name)))
        };
        let counts: Vec<_> = self
            .columns
            .iter()
            .zip(&self.inexact_counts)
            .filter_map(format_count)
            .collect();
        let mut notices = Vec::new();
        if !counts.is_empty() {
            notices.push(format!(
                "values that Excel would change as numbers or dates were written as text: {}",
                counts.join(", ")
            ));
        }
        if let count @ 1.. = self.empty_string_count.load(Ordering::Relaxed) {
            notices.push(format!(
                "empty strings ({count}) were written as empty cells, as NULLs are; to tell them \
                 apart, set `null_indicator`"
            ));
        }
        if let count @ 1.. = self.empty_row_count.load(Ordering::Relaxed) {
            notices.push(format!(
                "rows in which every value is NULL or empty ({count}) were written as empty rows, \
                 which an upload skips; to keep NULLs, set `null_indicator`"
            ));
        }
        notices
    }
}
