//! Plans an append, which reads no row twice, and so needs a distinct value in each.

use std::collections::HashMap;
use std::ops::Bound::{self, Excluded, Included, Unbounded};

use tunnel_database::{CursorRange, CursorSummary};
use tunnel_types::calendar::MICROS_PER_DAY;
use tunnel_types::{Result, bail, quote_text};

use super::bounds::{find_ceiling, is_finite};
use super::plan::{CursorPlan, Planner, get_current_micros};
use super::record::{CountedRange, StoredCursor, StoredWindow};
use super::window::{HashUpdate, LateRows, WindowScanner, build_missed_rows_error};
use crate::transfer::upload::cursor_options::Lookback;

/// With no window, a larger range is not counted again, so that a run with few new rows stays cheap.
const MAX_RECOUNTED_ROWS: u64 = 10_000_000;

impl Planner<'_> {
    /// Reads each value above the mark, and each late one. `hashes` are the files of the record.
    pub(super) async fn plan_append(
        &mut self,
        lookback: Option<Lookback>,
        hashes: &HashMap<String, String>,
    ) -> Result<CursorPlan> {
        self.validate_append(lookback)?;
        let previous_mark = self.get_previous_mark();
        // The range includes the mark, to detect a second row with that value.
        let open_range = self.build_open_range(build_inclusive_bound(previous_mark.clone()));
        let summary = self.summarize_unique_values(&open_range).await?;
        match &summary.greatest {
            Some(value) => self.validate_append_mark(value, lookback)?,
            None => self.check_lower_values(lookback.is_some()).await?,
        }
        let mark = summary.greatest.or_else(|| previous_mark.clone());
        let mut plan = CursorPlan {
            range: CursorRange::new(
                self.column_index,
                previous_mark.clone().map_or(Unbounded, Excluded),
                build_inclusive_bound(mark.clone()),
            ),
            has_rows: mark != previous_mark,
            mark,
            appended_range: Some(CountedRange {
                start: previous_mark,
                row_count: summary.row_count,
            }),
            window: None,
            hash_update: HashUpdate::Replace(Vec::new()),
            missed_row_count: 0,
        };
        let previous_window = self.previous.and_then(|cursor| cursor.window.as_ref());
        if lookback.is_none() {
            self.add_late_rows(&mut plan, previous_window, hashes, summary.row_count)
                .await?;
        }
        if lookback.is_some() || previous_window.is_none() {
            self.inspect_previous_range(&mut plan, lookback).await?;
        }
        Ok(plan)
    }

    fn validate_append(&self, lookback: Option<Lookback>) -> Result<()> {
        if lookback.is_some_and(|lookback| lookback != Lookback::Count(0)) {
            bail!(
                Invalid,
                "`lookback` requires a key, since it reads rows again; use `key`, or omit it"
            );
        }
        if self
            .previous
            .is_some_and(|cursor| cursor.appended_range.is_none())
        {
            bail!(
                Invalid,
                "earlier runs upserted this source, so an append would add its changed rows twice; use `key`"
            );
        }
        Ok(())
    }

    /// Adds the late rows in `window` to `plan`, which has only those above the mark, and sets its
    /// window. Fails if there are late rows below `window`.
    async fn add_late_rows(
        &mut self,
        plan: &mut CursorPlan,
        window: Option<&StoredWindow>,
        hashes: &HashMap<String, String>,
        max_new_row_count: u64,
    ) -> Result<()> {
        let previous_mark = self.get_previous_mark().filter(|_| window.is_some());
        if let Some((window, mark)) = window.zip(previous_mark.as_deref()) {
            let range = window.build_range(self.column_index, mark);
            self.summarize_unique_values(&range).await?;
        }
        let mut scanner = WindowScanner {
            snapshot: self.snapshot,
            column_index: self.column_index,
            window,
            hashes,
        };
        let intervals = scanner.recount_intervals().await?;
        let late_rows = match &previous_mark {
            Some(mark) => scanner.find_late_rows(mark).await?,
            None => LateRows::default(),
        };
        let (next_window, hash_update) = scanner
            .advance_window(intervals, &late_rows, &plan.range, max_new_row_count)
            .await?;
        plan.window = Some(next_window);
        plan.hash_update = hash_update;
        if let Some(least_value) = late_rows.least_value {
            plan.range.lower = Included(least_value);
            plan.range.excluded_values = late_rows.loaded_values;
            plan.has_rows = true;
        }
        Ok(())
    }

    /// Used if there is no window: counts the rows that have appeared in the previous run's range.
    /// Those fail the run, unless `lookback` is 0.
    async fn inspect_previous_range(
        &mut self,
        plan: &mut CursorPlan,
        lookback: Option<Lookback>,
    ) -> Result<()> {
        let Some(StoredCursor {
            mark: Some(mark),
            appended_range: Some(counted_range),
            ..
        }) = self.previous
        else {
            return Ok(());
        };
        if counted_range.row_count > MAX_RECOUNTED_ROWS {
            return Ok(());
        }
        let lower = build_inclusive_bound(counted_range.start.clone());
        let range = CursorRange::new(self.column_index, lower, Included(mark.clone()));
        let row_count = self.snapshot.summarize(&range, false).await?.row_count;
        let missed_row_count = row_count.saturating_sub(counted_range.row_count);
        if missed_row_count > 0 {
            if lookback.is_none() {
                let column = self.get_column();
                return Err(build_missed_rows_error(column, mark, missed_row_count));
            }
            self.progress.send_notice(format!(
                "rows have appeared below the mark {} since it was committed, and are not loaded, since `lookback` is 0: {missed_row_count} in all",
                quote_text(mark)
            ));
        }
        plan.missed_row_count = missed_row_count;
        Ok(())
    }

    /// Fails unless each row in `range` has its own value.
    async fn summarize_unique_values(&mut self, range: &CursorRange) -> Result<CursorSummary> {
        let summary = self.snapshot.summarize(range, true).await?;
        let name = quote_text(&self.get_column().name);
        let row_count = summary.row_count;
        if summary.null_count > 0 {
            bail!(
                BadData,
                "`cursor` {name} is NULL in {} of the source's rows, which a later run could not tell from new ones; nothing was loaded. Use `key`, or exclude them in `query`",
                summary.null_count
            );
        }
        if let Some(distinct_count) = summary.distinct_count.filter(|count| *count < row_count) {
            bail!(
                BadData,
                "`cursor` {name} is not unique (rows: {row_count}, distinct values: {distinct_count}), so a later row with a loaded value would be skipped; nothing was loaded. Use `key`, or choose a unique column"
            );
        }
        Ok(summary)
    }

    /// Fails if no value can follow `mark`, and sends a notice if it is likely to hide rows.
    fn validate_append_mark(&self, mark: &str, lookback: Option<Lookback>) -> Result<()> {
        let column = self.get_column();
        let name = quote_text(&column.name);
        let value = quote_text(mark);
        if !is_finite(mark, column.cursor_kind) {
            bail!(
                BadData,
                "`cursor` {name} has the value {value}, which cannot be a mark; nothing was loaded. Use `key`, or exclude the row in `query`"
            );
        }
        // A local time is less than a day ahead of UTC.
        let max_micros = get_current_micros() + MICROS_PER_DAY;
        if lookback.is_some() && find_ceiling(mark, column.cursor_kind, max_micros).is_some() {
            self.progress.send_notice(format!(
                "`cursor` {name} has the value {value}, which is in the future, so later runs skip every row before that time; omit `lookback` to avoid that"
            ));
        }
        Ok(())
    }
}

fn build_inclusive_bound(value: Option<String>) -> Bound<String> {
    value.map_or(Unbounded, Included)
}
