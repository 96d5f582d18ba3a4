//! The seeded source of every random choice.
//!
//! A seed identifies a run only while the order of draws is unchanged, and regression tests name
//! seeds. So adding, removing or reordering a draw invalidates those tests.

use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;

pub(crate) struct SimulationRng {
    generator: Mutex<fastrand::Rng>,
}

impl SimulationRng {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            generator: fastrand::Rng::with_seed(seed).into(),
        }
    }

    /// Returns an integer in `0..end`.
    pub(crate) fn generate_below(&self, end: u64) -> u64 {
        self.generator.lock().u64(..end)
    }

    pub(crate) fn generate_u128(&self) -> u128 {
        self.generator.lock().u128(..)
    }

    /// Returns true with a probability of `1 / denominator`.
    pub(crate) fn sample_one_in(&self, denominator: u64) -> bool {
        self.generate_below(denominator) == 0
    }

    pub(crate) fn choose<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.generate_below(choices.len() as u64) as usize]
    }

    /// Sleeps for a number of milliseconds in `range`, which is drawn when the future is first polled.
    pub(crate) async fn sleep_millis(&self, range: Range<u64>) {
        let millis = range.start + self.generate_below(range.end - range.start);
        tokio::time::sleep(Duration::from_millis(millis)).await;
    }
}
