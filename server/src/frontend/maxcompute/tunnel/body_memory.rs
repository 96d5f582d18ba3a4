//! Reserves the memory that the decoder of one body holds.

use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard};
use tokio::time::timeout;
use tunnel_runtime::{MemoryPool, MemoryReservation};
use tunnel_types::limits::MIB;
use tunnel_types::{Error, ErrorKind, Result};

/// What a decoder may hold without a reservation. `limits.streams` bounds the number of decoders.
const UNRESERVED_BYTES: usize = 3 * MIB;
const RESERVATION_STEP_BYTES: usize = MIB;
/// The holders of the memory may belong to a client that is blocked on this body.
const RESERVATION_TIMEOUT: Duration = Duration::from_secs(30);

/// Decoders hold memory while they wait for more, so they could deadlock on an exhausted pool. The
/// holder of this lock may therefore exceed the pool, by the size of one record or batch.
static OVERFLOW_LOCK: Mutex<()> = Mutex::const_new(());

/// The reservations of one body.
pub(super) struct BodyMemory<'a> {
    pool: &'a MemoryPool,
    /// Each reservation, with its size.
    parts: Vec<(usize, MemoryReservation)>,
    reserved_bytes: usize,
    overflow_guard: Option<MutexGuard<'static, ()>>,
}

impl<'a> BodyMemory<'a> {
    pub(super) fn new(pool: &'a MemoryPool) -> Self {
        Self {
            pool,
            parts: Vec::new(),
            reserved_bytes: 0,
            overflow_guard: None,
        }
    }

    /// Waits until the decoder may hold `size_bytes`, or fails with `Unavailable` after a timeout.
    pub(super) async fn resize_reservation(&mut self, size_bytes: usize) -> Result<()> {
        let required_bytes = size_bytes
            .saturating_sub(UNRESERVED_BYTES)
            .next_multiple_of(RESERVATION_STEP_BYTES);
        if required_bytes <= self.reserved_bytes {
            self.release_surplus(required_bytes);
        } else if self.overflow_guard.is_none() {
            let reserving = self.reserve_part(required_bytes - self.reserved_bytes);
            timeout(RESERVATION_TIMEOUT, reserving).await.map_err(|cause| {
                let message = "other requests hold the memory for decoding bodies; send the rows again, or raise limits.http_memory_mib";
                Error::from_source(ErrorKind::Unavailable, message, cause)
            })??;
        }
        Ok(())
    }

    fn release_surplus(&mut self, required_bytes: usize) {
        self.overflow_guard = None;
        while let Some(&(part_bytes, _)) = self.parts.last()
            && self.reserved_bytes - part_bytes >= required_bytes
        {
            self.parts.pop();
            self.reserved_bytes -= part_bytes;
        }
    }

    /// Waits for `part_bytes` of the pool, or for the right to exceed it.
    async fn reserve_part(&mut self, part_bytes: usize) -> Result<()> {
        tokio::select! {
            biased;
            reservation = self.pool.reserve(part_bytes) => {
                self.parts.push((part_bytes, reservation?));
                self.reserved_bytes += part_bytes;
            }
            guard = OVERFLOW_LOCK.lock() => self.overflow_guard = Some(guard),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn try_resize(memory: &mut BodyMemory, reserved_mib: usize) -> bool {
        let resizing = memory.resize_reservation(UNRESERVED_BYTES + reserved_mib * MIB);
        resizing.now_or_never().is_some()
    }

    #[tokio::test]
    async fn exactly_one_body_exceeds_an_exhausted_pool() {
        let pool = MemoryPool::new(4);
        let mut first = BodyMemory::new(&pool);
        let mut second = BodyMemory::new(&pool);
        assert!(try_resize(&mut first, 2) && try_resize(&mut second, 2));
        assert!(try_resize(&mut first, 100));
        assert!(!try_resize(&mut second, 3));
        assert!(try_resize(&mut first, 2) && try_resize(&mut second, 3));
        assert!(try_resize(&mut first, 0) && try_resize(&mut second, 0));
        assert_eq!(pool.reserved_bytes(), 0);
    }
}
