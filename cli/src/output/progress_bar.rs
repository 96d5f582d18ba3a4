//! The progress bar on standard error.

use std::time::Duration;

use indicatif::{ProgressDrawTarget, ProgressStyle};
use tunnel_runtime::progress::ProgressUnit;

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);
/// The bar's length while the total is unknown.
const UNKNOWN_TOTAL: u64 = u64::MAX;

/// Hidden until it is started, and always if standard error is not a terminal. Clones share one bar.
#[derive(Clone)]
pub(super) struct ProgressBar(indicatif::ProgressBar);

impl ProgressBar {
    pub(super) fn new() -> Self {
        Self(indicatif::ProgressBar::hidden())
    }

    pub(super) fn start(&self, unit: ProgressUnit, total: Option<u64>) {
        self.0.reset();
        self.set_style(unit, total);
        self.0.set_draw_target(ProgressDrawTarget::stderr());
        if !self.0.is_hidden() {
            self.0.enable_steady_tick(REDRAW_INTERVAL);
        }
    }

    pub(super) fn advance(&self, amount: u64) {
        self.0.inc(amount);
    }

    pub(super) fn set_total(&self, total: u64) {
        if self.0.length() == Some(UNKNOWN_TOTAL) {
            // Only a delete learns its total after it has started.
            self.set_style(ProgressUnit::Objects, Some(total));
        } else {
            self.0.set_length(total);
        }
    }

    /// Hides the bar while `write` runs.
    pub(super) fn suspend<T>(&self, write: impl FnOnce() -> T) -> T {
        self.0.suspend(write)
    }

    pub(super) fn clear(&self) {
        self.0.finish_and_clear();
    }

    fn set_style(&self, unit: ProgressUnit, total: Option<u64>) {
        let template = match (unit, total) {
            (ProgressUnit::Bytes, None) => "{spinner} {bytes}, {bytes_per_sec}",
            (ProgressUnit::Rows, None) => "{spinner} {human_pos} rows, {per_sec:0}",
            (ProgressUnit::Objects, None) => "{spinner} {human_pos} keys, {per_sec:0}",
            (ProgressUnit::Bytes, Some(_)) => {
                "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left"
            }
            (ProgressUnit::Rows, Some(_)) => {
                "{wide_bar} {human_pos} of {human_len} rows, {per_sec:0}, {eta} left"
            }
            (ProgressUnit::Objects, Some(_)) => {
                "{wide_bar} {human_pos} of {human_len} keys, {per_sec:0}, {eta} left"
            }
        };
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        self.0.set_length(total.unwrap_or(UNKNOWN_TOTAL));
        self.0.set_style(style);
    }
}
