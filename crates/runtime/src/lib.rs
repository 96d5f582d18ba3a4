//! The execution resources that Tunnel's crates share: the CPU pool, the memory pool, the retry
//! policy, the rate limiter, progress events and file reads.

mod clock;
pub mod cpu;
mod file;
mod memory_pool;
mod per_process;
pub mod progress;
mod rate_limiter;
mod retry;
pub mod simd;
mod task;

pub use clock::to_unix_millis;
pub use file::read_exact_at;
pub use memory_pool::{MemoryPool, MemoryReservation, attach_reservations};
pub use per_process::PerProcess;
pub use rate_limiter::RateLimiter;
pub use retry::Backoff;
pub use task::{run_blocking, spawn_stream};
