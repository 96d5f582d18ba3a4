//! The randomness, time and tracing that all parts of one run share.

use crate::clock::SimulationClock;
use crate::rng::SimulationRng;
use crate::tracer::Tracer;

const CONTENTION_INTERVAL_MILLIS: i64 = 5_000;

pub(crate) struct SimulationContext {
    pub(crate) rng: SimulationRng,
    pub(crate) clock: SimulationClock,
    pub(crate) tracer: Tracer,
    has_contention_points: bool,
}

impl SimulationContext {
    pub(crate) fn new(seed: u64, is_verbose: bool) -> Self {
        let clock = SimulationClock::start();
        Self {
            rng: SimulationRng::new(seed),
            clock,
            tracer: Tracer::new(clock, is_verbose),
            has_contention_points: seed.is_multiple_of(2),
        }
    }

    /// For even seeds, sleeps until just after the next multiple of the contention interval, when
    /// other clients may wake too. Random delays alone produce few races.
    pub(crate) async fn wait_for_contention_point(&self) {
        if self.has_contention_points {
            let elapsed_in_interval = self.clock.now_millis() % CONTENTION_INTERVAL_MILLIS;
            let delay_millis = (CONTENTION_INTERVAL_MILLIS - elapsed_in_interval) as u64;
            self.rng.sleep_millis(delay_millis..delay_millis + 10).await;
        }
    }
}
