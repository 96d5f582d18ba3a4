//! A rate limiter for bytes, requests or keys.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

/// Delays callers so that their combined rate stays at or below a limit.
pub struct RateLimiter {
    units_per_second: f64,
    next_start_time: Mutex<Instant>,
}

impl RateLimiter {
    /// Creates a limiter. A rate of 0 is treated as 1.
    pub fn new(units_per_second: u64) -> Self {
        Self {
            units_per_second: units_per_second.max(1) as f64,
            next_start_time: Mutex::new(Instant::now()),
        }
    }

    /// Waits until work of `unit_count` units may start. Idle time does not accumulate into a burst.
    pub async fn acquire(&self, unit_count: u64) {
        let duration = Duration::from_secs_f64(unit_count as f64 / self.units_per_second);
        let mut next_start_time = self.next_start_time.lock().await;
        let start_time = Instant::now().max(*next_start_time);
        *next_start_time = start_time + duration;
        drop(next_start_time);
        sleep_until(start_time).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn idle_time_allows_no_burst() {
        let limiter = RateLimiter::new(100);
        tokio::time::sleep(Duration::from_secs(60)).await;
        let start_time = Instant::now();
        for _ in 0..4 {
            limiter.acquire(100).await;
        }
        assert_eq!(start_time.elapsed(), Duration::from_secs(3));
    }
}
