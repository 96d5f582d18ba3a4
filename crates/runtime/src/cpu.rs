//! The process-wide thread pool for CPU-bound work, which must not run on async workers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::FutureExt;
use rayon::iter::{FromParallelIterator, ParallelIterator};
use rayon::{ThreadPool, ThreadPoolBuilder};
use tunnel_types::{Result, error};

use crate::per_process::PerProcess;

/// The stack size of a main thread. A worker that waits runs other jobs on top of its own stack.
const WORKER_STACK_BYTES: usize = 8 << 20;

/// The configured pool size; 0 means one thread for each core.
static THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);

fn get_pool() -> &'static ThreadPool {
    static POOL: PerProcess<ThreadPool> = PerProcess::new();
    POOL.get_or_init(|| {
        ThreadPoolBuilder::new()
            .stack_size(WORKER_STACK_BYTES)
            .num_threads(THREAD_COUNT.load(Ordering::Relaxed))
            .build()
            .expect("cannot spawn the threads of the CPU pool")
    })
}

/// Collects a parallel iterator on the pool.
///
/// `ParallelIterator::collect` may use rayon's global pool, which deadlocks in a forked process.
#[expect(clippy::disallowed_methods)]
pub fn collect<C: FromParallelIterator<I::Item> + Send, I: ParallelIterator>(items: I) -> C {
    get_pool().install(|| items.collect())
}

/// Queues `work` on the pool immediately, and returns a future of its result.
///
/// `work` is skipped if the future is dropped before it starts.
///
/// # Errors
///
/// Returns the error of `work`, or `Internal` if it panics, as the Parquet and Arrow readers can on
/// a malformed file.
pub fn spawn<T, F>(work: F) -> impl Future<Output = Result<T>> + Send + Unpin + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> Result<T> + Send + 'static,
{
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let job = move || {
        if !sender.is_closed() {
            let _ = sender.send(catch_panic(work));
        }
    };
    let pool = get_pool();
    match pool.current_thread_index() {
        // A worker runs the job inline, because blocking on another worker could deadlock the pool.
        Some(_) => job(),
        None => pool.spawn_fifo(job),
    }
    receiver.map(|received| {
        received.unwrap_or_else(|cause| {
            Err(error!(Internal, "the CPU pool dropped a job").with_source(cause))
        })
    })
}

/// Runs `work` on the current thread.
///
/// # Errors
///
/// Returns the error of `work`, or `Internal` with the panic message if it panics.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let message = payload
            .downcast_ref::<String>()
            .map(String::as_str)
            .or_else(|| payload.downcast_ref::<&str>().copied())
            .unwrap_or("a panic");
        Err(error!(Internal, "could not process the data: {message}"))
    })
}

/// Returns the number of threads in the pool.
pub fn get_thread_count() -> usize {
    get_pool().current_num_threads()
}

/// Sets the number of threads in the pool. It has no effect after the pool's first use.
pub fn set_thread_count(thread_count: usize) {
    THREAD_COUNT.store(thread_count, Ordering::Relaxed);
}

#[cfg(test)]
mod tests {
    use tunnel_types::ErrorKind;

    use super::*;

    #[tokio::test]
    async fn panic_in_job_is_internal_error() {
        let error = spawn::<(), _>(|| panic!("index {}", 7)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Internal);
        assert!(error.to_string().ends_with("index 7"));
    }

    #[tokio::test]
    async fn nested_job_completes_inline() {
        let nested_result = spawn(|| Ok(spawn(|| Ok(7)).now_or_never())).await.unwrap();
        assert_eq!(nested_result.unwrap().unwrap(), 7);
    }
}
