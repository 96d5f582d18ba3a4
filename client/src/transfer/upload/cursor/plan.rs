//! Decides, within one snapshot, which rows a run reads and which mark it commits.

use std::ops::Bound::{self, Unbounded};
use std::time::SystemTime;

use tunnel_database::{CursorRange, DatabaseSnapshot, SourceColumn};
use tunnel_runtime::progress::Progress;
use tunnel_types::{Result, bail, quote_text};

use super::bounds::{find_ceiling, resolve_lookback, subtract_lookback};
use super::record::{CountedRange, StoredCursor, StoredWindow};
use super::window::HashUpdate;
use crate::transfer::upload::cursor_options::Lookback;

pub(super) struct CursorPlan {
    pub(super) range: CursorRange,
    pub(super) has_rows: bool,
    pub(super) mark: Option<String>,
    pub(super) appended_range: Option<CountedRange>,
    pub(super) window: Option<StoredWindow>,
    pub(super) hash_update: HashUpdate,
    pub(super) missed_row_count: u64,
}

pub(super) struct Planner<'a> {
    pub(super) snapshot: &'a mut DatabaseSnapshot,
    pub(super) column_index: usize,
    pub(super) previous: Option<&'a StoredCursor>,
    pub(super) progress: &'a Progress,
}

impl Planner<'_> {
    /// Reads every row that may have changed, since reading one again is harmless.
    pub(super) async fn plan_upsert(&mut self, lookback: Option<Lookback>) -> Result<CursorPlan> {
        let kind = self.get_column().cursor_kind;
        let is_lookback_zero = lookback == Some(Lookback::Count(0));
        let lookback = resolve_lookback(lookback, self.get_column())?;
        let previous_mark = self.get_previous_mark();
        let lower = previous_mark
            .as_deref()
            .map_or(Unbounded, |mark| subtract_lookback(mark, lookback, kind));
        let range = self.build_open_range(lower);
        let summary = self.snapshot.summarize(&range, false).await?;
        let mut greatest = summary.greatest;
        if greatest.is_none() {
            self.check_lower_values(is_lookback_zero).await?;
        }
        let now_micros = get_current_micros();
        // `NaN` sorts above `Infinity`, so there can be two ceilings.
        for _ in 0..2 {
            let value = greatest.as_deref();
            let Some(upper) = value.and_then(|value| find_ceiling(value, kind, now_micros)) else {
                break;
            };
            let lower_range = CursorRange {
                upper,
                ..range.clone()
            };
            greatest = self.snapshot.summarize(&lower_range, false).await?.greatest;
        }
        Ok(CursorPlan {
            range,
            has_rows: summary.row_count > 0,
            // This lowers the mark after a read from a lagging replica, so that the next run
            // corrects the rows that this one sets back.
            mark: greatest.or(previous_mark),
            appended_range: None,
            window: None,
            hash_update: HashUpdate::Replace(Vec::new()),
            missed_row_count: 0,
        })
    }

    pub(super) fn get_column(&self) -> &SourceColumn {
        &self.snapshot.columns()[self.column_index]
    }

    pub(super) fn get_previous_mark(&self) -> Option<String> {
        self.previous?.mark.clone()
    }

    /// Returns the values from `lower` on, and NULL.
    pub(super) fn build_open_range(&self, lower: Bound<String>) -> CursorRange {
        CursorRange {
            includes_nulls: self.get_column().is_nullable,
            ..CursorRange::new(self.column_index, lower, Unbounded)
        }
    }

    /// Fails if the source has values, although none in the range that was summarized: either its
    /// newest rows were deleted, or the column has started again. `is_accepted` asserts the former.
    pub(super) async fn check_lower_values(&mut self, is_accepted: bool) -> Result<()> {
        let Some(mark) = self.get_previous_mark() else {
            return Ok(());
        };
        let range = self.build_open_range(Unbounded);
        let Some(greatest) = self.snapshot.summarize(&range, false).await?.greatest else {
            return Ok(());
        };
        let problem = format!(
            "the greatest value of `cursor` {} is {}, but the mark is {}",
            quote_text(&self.get_column().name),
            quote_text(&greatest),
            quote_text(&mark)
        );
        if !is_accepted {
            bail!(
                BadData,
                "{problem}; nothing was loaded. If the column has started again, forget the table's load record. If only the newest rows were deleted, wait for a new row, or run once with `lookback=0`"
            );
        }
        self.progress.send_notice(format!(
            "{problem}; if the column has started again, its new rows are skipped until the table's load record is forgotten"
        ));
        Ok(())
    }
}

pub(super) fn get_current_micros() -> i64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    elapsed.as_micros() as i64
}
