//! Shares workers, memory and bandwidth among owners.
//!
//! Each queue is FIFO, and an owner has at most one file waiting in it. Owners therefore alternate
//! file by file, and a single owner can use every worker. Locked owners have a separate queue, so
//! that they never wait for the others.

use std::sync::Arc;

use tokio::sync::{Mutex, Semaphore, SemaphorePermit};
use tunnel_runtime::RateLimiter;
use tunnel_store::s3::PART_BYTES;

/// The memory of one multipart upload: the parts in flight and the next one.
const LARGE_FILE_MEMORY_BYTES: u64 = 6 * PART_BYTES as u64;
/// The memory that all single-part files of a queue share.
const SMALL_FILES_MEMORY_BYTES: usize = 48 << 20;
const MAX_LARGE_FILES_LIVE: usize = 2;
const MAX_LARGE_FILES_LOCKED: usize = 1;
const BANDWIDTH_QUANTA_PER_SECOND: u64 = 20;
const MAX_QUANTUM_BYTES: u64 = 1 << 28;

/// Whether an owner still accepts writes while it is copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Live,
    Locked,
}

pub(super) struct Scheduler {
    live_queue: CopyQueue,
    locked_queue: CopyQueue,
}

impl Scheduler {
    /// Each queue has `worker_count` workers. They share the bandwidth limit.
    pub(super) fn new(worker_count: usize, max_bytes_per_second: Option<u64>) -> Self {
        let rate_limiter = max_bytes_per_second.map(|rate| Arc::new(RateLimiter::new(rate)));
        let create_queue = |max_large_files: usize| CopyQueue {
            workers: Semaphore::new(worker_count),
            small_file_memory: Semaphore::new(SMALL_FILES_MEMORY_BYTES),
            large_file_memory: Semaphore::new(max_large_files * LARGE_FILE_MEMORY_BYTES as usize),
            bandwidth_limit: rate_limiter
                .clone()
                .zip(max_bytes_per_second)
                .map(|(rate_limiter, rate)| BandwidthLimit::new(rate_limiter, rate)),
        };
        Self {
            live_queue: create_queue(MAX_LARGE_FILES_LIVE),
            locked_queue: create_queue(MAX_LARGE_FILES_LOCKED),
        }
    }

    pub(super) fn get_queue(&self, phase: Phase) -> &CopyQueue {
        match phase {
            Phase::Live => &self.live_queue,
            Phase::Locked => &self.locked_queue,
        }
    }
}

/// Limits an owner to one waiting small file and one waiting large file. An owner is in one
/// [`Phase`] at a time, so both queues share its slots.
#[derive(Default)]
pub(super) struct OwnerQueueSlots {
    small_file: Mutex<()>,
    large_file: Mutex<()>,
}

/// The worker and memory of one file copy, which are released on drop.
pub(super) struct CopyPermit<'a> {
    _memory: Option<SemaphorePermit<'a>>,
    _worker: Option<SemaphorePermit<'a>>,
}

pub(super) struct CopyQueue {
    workers: Semaphore,
    small_file_memory: Semaphore,
    /// Separate, since small files would otherwise wait for minutes behind large ones.
    large_file_memory: Semaphore,
    bandwidth_limit: Option<BandwidthLimit>,
}

impl CopyQueue {
    /// Waits until a file of `size_bytes` may be copied.
    pub(super) async fn acquire_permit(
        &self,
        slots: &OwnerQueueSlots,
        size_bytes: u64,
    ) -> CopyPermit<'_> {
        let (slot, memory) = if size_bytes > PART_BYTES as u64 {
            (&slots.large_file, &self.large_file_memory)
        } else {
            (&slots.small_file, &self.small_file_memory)
        };
        let _slot_guard = slot.lock().await;
        CopyPermit {
            _memory: acquire_units(memory, size_bytes.min(LARGE_FILE_MEMORY_BYTES)).await,
            _worker: acquire_units(&self.workers, 1).await,
        }
    }

    /// Waits until the bandwidth limit allows reading `size_bytes`.
    pub(super) async fn acquire_bandwidth(&self, size_bytes: u64) {
        if let Some(limit) = &self.bandwidth_limit {
            limit.acquire(size_bytes).await;
        }
    }
}

/// A queue's access to the shared rate limiter. It reserves at most one quantum ahead, so the
/// other queue never waits long.
struct BandwidthLimit {
    rate_limiter: Arc<RateLimiter>,
    quantum_bytes: u64,
    reservable_bytes: Semaphore,
}

impl BandwidthLimit {
    fn new(rate_limiter: Arc<RateLimiter>, bytes_per_second: u64) -> Self {
        let quantum_bytes =
            (bytes_per_second / BANDWIDTH_QUANTA_PER_SECOND).clamp(1, MAX_QUANTUM_BYTES);
        Self {
            rate_limiter,
            quantum_bytes,
            reservable_bytes: Semaphore::new(quantum_bytes as usize),
        }
    }

    async fn acquire(&self, size_bytes: u64) {
        let reserved_bytes = size_bytes.min(self.quantum_bytes);
        let _reservation = acquire_units(&self.reservable_bytes, reserved_bytes).await;
        for offset in (0..size_bytes).step_by(self.quantum_bytes as usize) {
            let step_bytes = (size_bytes - offset).min(self.quantum_bytes);
            self.rate_limiter.acquire(step_bytes).await;
        }
    }
}

/// These semaphores are never closed, so the result is always `Some`.
async fn acquire_units(semaphore: &Semaphore, unit_count: u64) -> Option<SemaphorePermit<'_>> {
    semaphore.acquire_many(unit_count as u32).await.ok()
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::join_all;

    use super::*;

    fn try_acquire(queue: &CopyQueue, size_bytes: u64) -> Option<CopyPermit<'_>> {
        let slots = OwnerQueueSlots::default();
        queue.acquire_permit(&slots, size_bytes).now_or_never()
    }

    #[test]
    fn locked_owners_do_not_wait_for_live_owners() {
        let scheduler = Scheduler::new(1, None);
        let _permit = try_acquire(scheduler.get_queue(Phase::Live), 1).unwrap();
        assert!(try_acquire(scheduler.get_queue(Phase::Live), 1).is_none());
        assert!(try_acquire(scheduler.get_queue(Phase::Locked), 1).is_some());
    }

    #[test]
    fn large_files_are_bounded_and_do_not_block_small_files() {
        let scheduler = Scheduler::new(8, None);
        let queue = scheduler.get_queue(Phase::Live);
        let permits = [(); MAX_LARGE_FILES_LIVE].map(|()| try_acquire(queue, 1 << 40).unwrap());
        assert!(try_acquire(queue, 1 << 40).is_none());
        assert!(try_acquire(queue, PART_BYTES as u64).is_some());
        drop(permits);
        assert!(try_acquire(queue, 1 << 40).is_some());
    }

    #[tokio::test]
    async fn owners_alternate_file_by_file() {
        let scheduler = Scheduler::new(1, None);
        let queue = scheduler.get_queue(Phase::Live);
        let slots: [OwnerQueueSlots; 2] = Default::default();
        let order = parking_lot::Mutex::new(Vec::new());
        let copy_file = async |owner: usize| {
            let _permit = queue.acquire_permit(&slots[owner], 1).await;
            order.lock().push(owner);
            tokio::task::yield_now().await;
        };
        join_all([0, 0, 0, 0, 1, 1].map(&copy_file)).await;
        assert_eq!(*order.lock(), [0, 0, 1, 0, 1, 0]);
    }
}
