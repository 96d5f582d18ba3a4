//! An adaptive limit on concurrent requests: additive increase, multiplicative decrease.

use tokio::sync::{Mutex, Semaphore, SemaphorePermit};
use tunnel_types::{Error, ErrorKind, Result};

const INITIAL_LIMIT: usize = 16;
const MAX_LIMIT: usize = 64;
/// After the first throttling, the limit grows by one for every `limit` times this many successes.
const SUCCESSES_PER_PERMIT: usize = 4;

/// A semaphore whose size grows while requests succeed, and halves when the store throttles them.
pub(super) struct ConcurrencyLimit {
    permits: Semaphore,
    state: Mutex<LimitState>,
}

struct LimitState {
    limit: usize,
    /// Permits in use that exceed `limit`, and are discarded when they are released.
    excess_permit_count: usize,
    /// Successes since `limit` last changed. `None` until the first throttling, and until then
    /// every success raises the limit.
    success_count: Option<usize>,
    /// The number of decreases so far. Requests throttled in the same epoch cause one decrease.
    epoch: u64,
}

impl ConcurrencyLimit {
    pub(super) fn new() -> Self {
        Self {
            permits: Semaphore::new(INITIAL_LIMIT),
            state: Mutex::new(LimitState {
                limit: INITIAL_LIMIT,
                excess_permit_count: 0,
                success_count: None,
                epoch: 0,
            }),
        }
    }

    pub(super) async fn acquire_permit(&self) -> Result<SemaphorePermit<'_>> {
        self.permits.acquire().await.map_err(|cause| {
            Error::from_source(
                ErrorKind::Internal,
                "cannot acquire a request permit",
                cause,
            )
        })
    }

    pub(super) async fn release_permit(&self, permit: SemaphorePermit<'_>) {
        let mut state = self.state.lock().await;
        if state.excess_permit_count > 0 {
            state.excess_permit_count -= 1;
            permit.forget();
        }
    }

    pub(super) async fn get_epoch(&self) -> u64 {
        self.state.lock().await.epoch
    }

    pub(super) async fn record_success(&self) {
        let mut state = self.state.lock().await;
        let successes_per_increase = SUCCESSES_PER_PERMIT * state.limit;
        state.success_count = state
            .success_count
            .map(|count| (count + 1) % successes_per_increase);
        if state.success_count.unwrap_or(0) == 0 && state.limit < MAX_LIMIT {
            state.limit += 1;
            self.permits.add_permits(1);
        }
    }

    /// Halves the limit, unless it has already decreased since the request started in `epoch`.
    pub(super) async fn record_throttling(&self, epoch: u64) {
        let mut state = self.state.lock().await;
        if epoch != state.epoch {
            return;
        }
        let decrease = state.limit / 2;
        state.limit -= decrease;
        state.excess_permit_count += decrease - self.permits.forget_permits(decrease);
        state.success_count = Some(0);
        state.epoch += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn limit_grows_with_each_success_up_to_the_maximum() {
        let limit = ConcurrencyLimit::new();
        limit.record_success().await;
        assert_eq!(limit.permits.available_permits(), INITIAL_LIMIT + 1);
        for _ in 0..MAX_LIMIT {
            limit.record_success().await;
        }
        assert_eq!(limit.permits.available_permits(), MAX_LIMIT);
    }

    #[tokio::test]
    async fn requests_throttled_together_halve_the_limit_once() -> Result<()> {
        let limit = ConcurrencyLimit::new();
        let mut permits = Vec::new();
        for _ in 0..INITIAL_LIMIT {
            permits.push(limit.acquire_permit().await?);
        }
        let epoch = limit.get_epoch().await;
        for permit in permits {
            limit.record_throttling(epoch).await;
            limit.release_permit(permit).await;
        }
        let halved_limit = INITIAL_LIMIT / 2;
        assert_eq!(limit.permits.available_permits(), halved_limit);

        for _ in 0..SUCCESSES_PER_PERMIT * halved_limit {
            limit.record_success().await;
        }
        assert_eq!(limit.permits.available_permits(), halved_limit + 1);
        Ok(())
    }
}
