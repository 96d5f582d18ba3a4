//! Files whose rows are indexed, and the position of each row in the input.

use std::ops::Range;
use std::sync::Arc;

use tunnel_types::{Column, Type};

use super::indexed_rows::compute_index_bytes;
use super::key_scan::KeyScan;
use crate::scan::ScanFile;

/// The assumed size of a value of variable length: a UUID as text, and its offset. A pass that proves
/// it too low is divided.
const TYPICAL_VALUE_BYTES: usize = 40;
/// The assumed ratio of the size of decoded rows to that of their file.
const DECODED_SIZE_RATIO: u64 = 8;
/// Separates the positions of files whose rows have no input order.
const MAX_FILE_ROW_COUNT: u64 = 1 << 40;

/// Whole row groups of one file that are consecutive in the input.
#[derive(Clone)]
pub(super) struct RowRun {
    /// The indexes of the rows in their file.
    pub(super) rows: Range<u64>,
    pub(super) first_position: u64,
}

/// A scan whose rows have positions.
pub(super) struct InputSource {
    pub(super) scan: Arc<KeyScan>,
    /// For each file of the scan, the runs that cover its rows, in order.
    pub(super) runs: Arc<Vec<Vec<RowRun>>>,
}

impl InputSource {
    /// Assigns the rows of `scan` distinct positions, in scan order but not consecutive.
    pub(super) fn in_scan_order(scan: Arc<KeyScan>) -> Self {
        let build_runs = |file_index| {
            vec![RowRun {
                rows: 0..MAX_FILE_ROW_COUNT,
                first_position: file_index as u64 * MAX_FILE_ROW_COUNT,
            }]
        };
        Self {
            runs: Arc::new((0..scan.files().len()).map(build_runs).collect()),
            scan,
        }
    }

    /// Returns the position of the row at index `row` of the file at `file_index`.
    pub(super) fn get_position(&self, file_index: usize, row: u64) -> u64 {
        let runs = &self.runs[file_index];
        let run = &runs[runs.partition_point(|run| run.rows.end <= row)];
        run.first_position + (row - run.rows.start)
    }

    pub(super) fn estimate_row_count(&self) -> u64 {
        self.scan.files().iter().map(estimate_row_count).sum()
    }

    /// Estimates the memory of indexing one row.
    pub(super) fn estimate_row_index_bytes(&self) -> usize {
        let widths = self.scan.columns().iter().map(get_fixed_width);
        let value_bytes = widths.map(|width| width.unwrap_or(TYPICAL_VALUE_BYTES));
        compute_index_bytes(1, value_bytes.sum())
    }

    /// Estimates the memory of indexing all rows in one pass, with a wide margin.
    pub(super) fn estimate_index_bytes(&self) -> usize {
        let row_count = self.estimate_row_count() as usize;
        let typical_bytes = row_count.saturating_mul(2 * self.estimate_row_index_bytes());
        let mut widths = self.scan.columns().iter().map(get_fixed_width);
        if widths.all(|width| width.is_some()) {
            return typical_bytes;
        }
        let decoded_bytes = estimate_decoded_bytes(self.scan.files());
        typical_bytes.saturating_add(compute_index_bytes(0, decoded_bytes))
    }
}

/// Estimates the size of all columns of the selected rows of `files`, once they are decoded.
pub(super) fn estimate_decoded_bytes(files: &[ScanFile]) -> usize {
    let estimate_file = |file: &ScanFile| {
        let stored_row_count = file.add.parse_row_count().unwrap_or(0).max(1);
        let row_bytes = file.add.size.div_ceil(stored_row_count);
        let size_bytes = row_bytes.saturating_mul(estimate_row_count(file));
        size_bytes.saturating_mul(DECODED_SIZE_RATIO) as usize
    };
    files
        .iter()
        .map(estimate_file)
        .fold(0, usize::saturating_add)
}

/// Without statistics, each row is assumed to take 8 bytes of its file.
fn estimate_row_count(file: &ScanFile) -> u64 {
    file.parse_row_count().unwrap_or(file.add.size / 8)
}

fn get_fixed_width(column: &Column) -> Option<usize> {
    match &column.data_type {
        Type::Boolean => Some(1),
        data_type => data_type.to_arrow().primitive_width(),
    }
}
