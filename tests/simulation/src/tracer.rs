//! Records what a run covered, and prints its steps.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};

use parking_lot::Mutex;

use crate::clock::SimulationClock;

/// What a run covered.
#[derive(Debug, Default, PartialEq)]
pub struct Coverage {
    /// The number of occurrences of each operation, outcome and fault.
    pub event_counts: BTreeMap<&'static str, u64>,
    /// A hash of every store call and its time.
    pub trace_hash: u64,
}

pub(crate) struct Tracer {
    coverage: Mutex<Coverage>,
    clock: SimulationClock,
    is_verbose: bool,
}

impl Tracer {
    pub(crate) fn new(clock: SimulationClock, is_verbose: bool) -> Self {
        Self {
            coverage: Mutex::default(),
            clock,
            is_verbose,
        }
    }

    pub(crate) fn count_event(&self, name: &'static str) {
        *self.coverage.lock().event_counts.entry(name).or_default() += 1;
        self.log_step(name);
    }

    /// Adds `step` and the current time to the trace hash.
    pub(crate) fn hash_step(&self, step: impl Hash) {
        let mut coverage = self.coverage.lock();
        let mut hasher = DefaultHasher::new();
        (coverage.trace_hash, self.clock.now_millis(), step).hash(&mut hasher);
        coverage.trace_hash = hasher.finish();
    }

    /// Prints `message` with the elapsed time, if the run is verbose.
    pub(crate) fn log_step(&self, message: impl Display) {
        if self.is_verbose {
            println!("{:>9} {message}", self.clock.elapsed_millis());
        }
    }

    pub(crate) fn take_coverage(&self) -> Coverage {
        std::mem::take(&mut self.coverage.lock())
    }
}
