//! Finds the rows that have appeared below an append's mark, as after a commit out of order.
//!
//! The *window* is the range of the greatest loaded values. The record's files are the hashes of
//! those values, so a value in the window with no stored hash is that of a late row. Below the
//! window, the record has only row counts, which detect a late row but cannot identify it.

use std::collections::HashMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};

use tunnel_database::{CursorKind, CursorRange, DatabaseSnapshot, SourceColumn};
use tunnel_types::{Error, Result, bail, error, quote_text};
use xxhash_rust::xxh3::xxh3_64;

use super::record::{CountedInterval, StoredWindow};

/// The number of values that a window has when it is rebuilt.
const MIN_WINDOW_VALUES: usize = 100_000;
/// A window is rebuilt beyond this size. Until then, a run stores only its own values.
const MAX_WINDOW_VALUES: usize = 2 * MIN_WINDOW_VALUES;
/// Counting intervals separately keeps a deletion of old rows from offsetting a late row.
const MAX_COUNTED_INTERVALS: usize = 3;
const MISSED_ROWS_HINT: &str = "To load them, forget the table's load record, and either truncate the table or from now on set `key` to the cursor column. To leave out the rows below the mark, run once with `lookback=0`";

/// The rows in the window that are not loaded.
#[derive(Default)]
pub(super) struct LateRows {
    pub(super) row_count: u64,
    pub(super) least_value: Option<String>,
    /// The loaded values above `least_value`, in descending order.
    pub(super) loaded_values: Vec<String>,
    /// Incomplete if there are more than [`MAX_WINDOW_VALUES`].
    hashes: Vec<String>,
}

/// The change of a record's hashes.
pub(super) enum HashUpdate {
    Add(Vec<String>),
    Replace(Vec<String>),
}

/// Compares a stored window with a snapshot of its source.
pub(super) struct WindowScanner<'a> {
    pub(super) snapshot: &'a mut DatabaseSnapshot,
    pub(super) column_index: usize,
    /// `None` if the record has none.
    pub(super) window: Option<&'a StoredWindow>,
    /// The record's files, whose names are the hashes.
    pub(super) hashes: &'a HashMap<String, String>,
}

impl WindowScanner<'_> {
    /// Returns the intervals below the window with their current counts. Fails if one has grown.
    pub(super) async fn recount_intervals(&mut self) -> Result<Vec<CountedInterval>> {
        let mut intervals = self.get_intervals().to_vec();
        let mut lower = Unbounded;
        for interval in &mut intervals {
            let range = self.build_range(lower, Excluded(interval.end.clone()));
            let row_count = self.count_rows(&range).await?;
            if row_count > interval.row_count {
                let missed_row_count = row_count - interval.row_count;
                let column = self.get_column();
                return Err(build_missed_rows_error(
                    column,
                    &interval.end,
                    missed_row_count,
                ));
            }
            interval.row_count = row_count;
            lower = Included(interval.end.clone());
        }
        Ok(intervals)
    }

    /// Returns the late rows up to `mark`. The values in the window must be unique.
    pub(super) async fn find_late_rows(&mut self, mark: &str) -> Result<LateRows> {
        let mut late_rows = LateRows::default();
        // The loaded values that are below every late one so far.
        let mut lower_values = Vec::new();
        let mut range = self.build_window_range(mark);
        loop {
            let values = self.list_values(&range, MIN_WINDOW_VALUES).await?;
            let page_end = values.get(MIN_WINDOW_VALUES - 1).cloned();
            for value in values {
                let hash = hash_value(&value, self.get_column().cursor_kind);
                if self.hashes.contains_key(&hash) {
                    lower_values.push(value);
                    continue;
                }
                late_rows.row_count += 1;
                late_rows.least_value = Some(value);
                late_rows.loaded_values.append(&mut lower_values);
                if late_rows.hashes.len() <= MAX_WINDOW_VALUES {
                    late_rows.hashes.push(hash);
                }
            }
            let Some(page_end) = page_end else {
                break;
            };
            range.upper = Excluded(page_end);
        }
        self.validate_late_rows(&late_rows, mark).await?;
        Ok(late_rows)
    }

    /// Fails if loading `late_rows` could repeat a row.
    async fn validate_late_rows(&mut self, late_rows: &LateRows, mark: &str) -> Result<()> {
        let Some(least_value) = &late_rows.least_value else {
            return Ok(());
        };
        let range = CursorRange {
            excluded_values: late_rows.loaded_values.clone(),
            ..self.build_range(Included(least_value.clone()), Included(mark.into()))
        };
        let column_type = self.get_column().data_type.to_string();
        let selected_row_count = self.count_rows(&range).await?;
        let cause = match self.window {
            Some(window) if window.column_type != column_type => {
                format!("has changed from {} to {column_type}", window.column_type)
            }
            _ if selected_row_count != late_rows.row_count => {
                "has values that do not equal their own text".into()
            }
            _ => return Ok(()),
        };
        bail!(
            BadData,
            "`cursor` {} {cause}, so {} rows below the mark {} may be either loaded or late; nothing was loaded. {MISSED_ROWS_HINT}",
            quote_text(&self.get_column().name),
            late_rows.row_count,
            quote_text(mark)
        )
    }

    /// Returns the window after a run that loads `late_rows` and the rows of `new_range`, which has
    /// at most `max_new_row_count` rows and ends at the new mark. `intervals` have current counts.
    pub(super) async fn advance_window(
        &mut self,
        mut intervals: Vec<CountedInterval>,
        late_rows: &LateRows,
        new_range: &CursorRange,
        max_new_row_count: u64,
    ) -> Result<(StoredWindow, HashUpdate)> {
        let max_value_count = self.hashes.len() as u64 + late_rows.row_count + max_new_row_count;
        let update = match &new_range.upper {
            Included(_) if self.window.is_some() && max_value_count <= MAX_WINDOW_VALUES as u64 => {
                let values = self.list_values(new_range, MAX_WINDOW_VALUES).await?;
                HashUpdate::Add([self.hash_values(&values), late_rows.hashes.clone()].concat())
            }
            Included(mark) => HashUpdate::Replace(self.rebuild_window(mark, &mut intervals).await?),
            Excluded(_) | Unbounded => HashUpdate::Replace(Vec::new()),
        };
        let window = StoredWindow {
            column_type: self.get_column().data_type.to_string(),
            intervals,
        };
        Ok((window, update))
    }

    /// Returns the hashes of the greatest values up to `mark`, and adds the others to `intervals`.
    async fn rebuild_window(
        &mut self,
        mark: &str,
        intervals: &mut Vec<CountedInterval>,
    ) -> Result<Vec<String>> {
        let mut range = self.build_window_range(mark);
        let values = self.list_values(&range, MIN_WINDOW_VALUES).await?;
        if let Some(window_start) = values.get(MIN_WINDOW_VALUES - 1) {
            range.upper = Excluded(window_start.clone());
            intervals.push(CountedInterval {
                end: window_start.clone(),
                row_count: self.count_rows(&range).await?,
            });
        }
        if intervals.len() > MAX_COUNTED_INTERVALS {
            let oldest_interval = intervals.remove(0);
            intervals[0].row_count += oldest_interval.row_count;
        }
        Ok(self.hash_values(&values))
    }

    fn get_column(&self) -> &SourceColumn {
        &self.snapshot.columns()[self.column_index]
    }

    fn get_intervals(&self) -> &[CountedInterval] {
        self.window.map_or(&[], |window| &window.intervals)
    }

    fn build_window_range(&self, mark: &str) -> CursorRange {
        match self.window {
            Some(window) => window.build_range(self.column_index, mark),
            None => self.build_range(Unbounded, Included(mark.into())),
        }
    }

    fn build_range(&self, lower: Bound<String>, upper: Bound<String>) -> CursorRange {
        CursorRange::new(self.column_index, lower, upper)
    }

    fn hash_values(&self, values: &[String]) -> Vec<String> {
        let kind = self.get_column().cursor_kind;
        values.iter().map(|value| hash_value(value, kind)).collect()
    }

    async fn list_values(&mut self, range: &CursorRange, max_count: usize) -> Result<Vec<String>> {
        self.snapshot.list_greatest_values(range, max_count).await
    }

    async fn count_rows(&mut self, range: &CursorRange) -> Result<u64> {
        Ok(self.snapshot.summarize(range, false).await?.row_count)
    }
}

/// Returns the error for `row_count` late rows below `bound` that cannot be identified.
pub(super) fn build_missed_rows_error(column: &SourceColumn, bound: &str, row_count: u64) -> Error {
    error!(
        BadData,
        "the source has gained rows whose `cursor` {} is below {} ({row_count} in all), which is too far below the mark to tell them from the loaded rows; nothing was loaded. {MISSED_ROWS_HINT}",
        quote_text(&column.name),
        quote_text(bound)
    )
}

/// The result is a stored format. It does not depend on the scale or the precision of the column.
fn hash_value(value: &str, kind: CursorKind) -> String {
    let has_fraction = matches!(kind, CursorKind::Decimal | CursorKind::Timestamp);
    let text = if has_fraction && value.contains('.') {
        value.trim_end_matches('0').trim_end_matches('.')
    } else {
        value
    };
    format!("{:016x}", xxh3_64(text.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hash_ignores_only_the_trailing_zeros_of_a_fraction() {
        for (value, kind, expected_text) in [
            ("10.00", CursorKind::Decimal, "10"),
            ("10.50", CursorKind::Decimal, "10.5"),
            ("100", CursorKind::Decimal, "100"),
            ("10:00:00.000", CursorKind::Timestamp, "10:00:00"),
            ("1.10", CursorKind::Other, "1.10"),
        ] {
            let expected_hash = format!("{:016x}", xxh3_64(expected_text.as_bytes()));
            assert_eq!(hash_value(value, kind), expected_hash, "{value}");
        }
    }
}
