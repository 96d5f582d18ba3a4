//! The parameters of one pass over an owner, and the rules for counting its results.

use tunnel_types::{Error, ErrorKind, Result};

use super::scheduler::Phase;
use super::source::is_source_read_error;

/// A destination that rejects this many consecutive files is presumed to reject all.
const MAX_CONSECUTIVE_REJECTIONS: u32 = 100;

#[derive(Clone, Copy)]
pub(super) struct Pass {
    /// From 1, and unique among an owner's passes in one run.
    pub(super) number: u32,
    pub(super) phase: Phase,
    /// Whether a file that would have to be retried in the next pass fails instead.
    pub(super) is_last: bool,
    /// Set for exactly one pass, so that each skipped entry is reported once.
    pub(super) reports_skipped: bool,
}

#[derive(Default)]
pub(super) struct PassCounters {
    /// Files that differed from their copy, or had been deleted.
    pub(super) difference_count: u64,
    /// Differing files whose name was taken, possibly by a stale copy that the pass then deletes.
    pub(super) blocked_count: u64,
    /// Differing files that changed while they were read.
    pub(super) modified_during_read_count: u64,
    pub(super) failed_count: u64,
    consecutive_rejection_count: u32,
}

impl PassCounters {
    /// Counts the result of one file copy, and calls `report_failure` if it failed permanently.
    /// Returns an error if the pass must end.
    pub(super) fn count_copy_result(
        &mut self,
        pass: Pass,
        result: Result<()>,
        report_failure: impl FnOnce(&Error),
    ) -> Result<()> {
        self.difference_count += 1;
        let Err(error) = result else {
            self.consecutive_rejection_count = 0;
            return Ok(());
        };
        match error.kind() {
            ErrorKind::Conflict if !pass.is_last => self.modified_during_read_count += 1,
            ErrorKind::AlreadyExists if !pass.is_last => self.blocked_count += 1,
            _ if error.is_retryable() => return Err(error),
            kind => {
                self.failed_count += 1;
                report_failure(&error);
                if kind == ErrorKind::Storage && !is_source_read_error(&error) {
                    self.consecutive_rejection_count += 1;
                }
                if self.consecutive_rejection_count == MAX_CONSECUTIVE_REJECTIONS {
                    return Err(error.with_context(format!(
                        "stopped after {MAX_CONSECUTIVE_REJECTIONS} consecutive failures"
                    )));
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_count_error(
        counters: &mut PassCounters,
        kind: ErrorKind,
        is_last: bool,
    ) -> Result<()> {
        let pass = Pass {
            number: 1,
            phase: Phase::Live,
            is_last,
            reports_skipped: false,
        };
        counters.count_copy_result(pass, Err(Error::new(kind, "failed")), |_| {})
    }

    #[test]
    fn modified_and_blocked_files_fail_only_in_the_last_pass() {
        let mut counters = PassCounters::default();
        for is_last in [false, true] {
            build_count_error(&mut counters, ErrorKind::Conflict, is_last).unwrap();
            build_count_error(&mut counters, ErrorKind::AlreadyExists, is_last).unwrap();
            assert_eq!(counters.modified_during_read_count, 1);
            assert_eq!(counters.blocked_count, 1);
            assert_eq!(counters.failed_count, if is_last { 2 } else { 0 });
        }
        assert_eq!(counters.difference_count, 4);
    }

    #[test]
    fn unavailable_or_persistently_failing_destination_ends_the_pass() {
        let mut counters = PassCounters::default();
        assert!(build_count_error(&mut counters, ErrorKind::Unavailable, false).is_err());
        for _ in 1..MAX_CONSECUTIVE_REJECTIONS {
            build_count_error(&mut counters, ErrorKind::Storage, false).unwrap();
            build_count_error(&mut counters, ErrorKind::BadData, false).unwrap();
        }
        assert!(build_count_error(&mut counters, ErrorKind::Storage, false).is_err());
    }
}
