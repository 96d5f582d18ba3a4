//! The state that the simulated clients share.

use std::cell::{Cell, RefCell};

use tunnel_types::{ErrorKind, Result};

use crate::cluster::{Cluster, is_transient_error};
use crate::history::History;
use crate::rng::SimulationRng;

pub(super) const TABLE_NAMES: [&str; 2] = ["t", "u"];

/// Lower numbers are reserved for the rows of labeled uploads.
const FIRST_UNIQUE_NUMBER: i64 = 1000;

pub(super) struct Workload<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) history: RefCell<History>,
    next_unique_number: Cell<i64>,
}

impl<'a> Workload<'a> {
    pub(super) fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            history: RefCell::default(),
            next_unique_number: Cell::new(FIRST_UNIQUE_NUMBER),
        }
    }

    pub(super) fn rng(&self) -> &SimulationRng {
        &self.cluster.context.rng
    }

    pub(super) fn count_event(&self, name: &'static str) {
        self.cluster.context.tracer.count_event(name);
    }

    pub(super) fn allocate_number(&self) -> i64 {
        self.next_unique_number
            .replace(self.next_unique_number.get() + 1)
    }

    /// Counts a success as `event_name`, and returns its value. Returns `None` for an error that is
    /// transient or of one of `allowed_kinds`. Any other error fails the run.
    pub(super) fn check_result<T>(
        &self,
        event_name: &'static str,
        result: Result<T>,
        allowed_kinds: &[ErrorKind],
    ) -> Result<Option<T>> {
        match result {
            Ok(value) => {
                self.count_event(event_name);
                Ok(Some(value))
            }
            Err(error) if is_transient_error(&error) || allowed_kinds.contains(&error.kind()) => {
                let tracer = &self.cluster.context.tracer;
                tracer.log_step(format_args!("{event_name} failed: {error}"));
                Ok(None)
            }
            Err(error) => Err(error.with_context(event_name)),
        }
    }
}
