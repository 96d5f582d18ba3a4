//! The simulation's true time, which follows Tokio's paused clock.

use tokio::time::Instant;

/// 2025-01-01 00:00:00 UTC.
const START_UNIX_MILLIS: i64 = 1_735_689_600_000;

#[derive(Clone, Copy)]
pub(crate) struct SimulationClock {
    started_at: Instant,
}

impl SimulationClock {
    pub(crate) fn start() -> Self {
        Self {
            started_at: Instant::now(),
        }
    }

    pub(crate) fn elapsed_millis(self) -> i64 {
        self.started_at.elapsed().as_millis() as i64
    }

    /// Returns the time in milliseconds since the Unix epoch, without any replica's skew.
    pub(crate) fn now_millis(self) -> i64 {
        START_UNIX_MILLIS + self.elapsed_millis()
    }
}
