//! Adapts the process to its limits on open files and on address space, and makes a server release
//! idle memory.

use std::ffi::c_long;
use std::io;
use std::num::NonZero;
use std::time::Duration;

use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};

/// The address space for each pair of a CPU thread and an async worker, whose stacks take 10 MiB.
const BYTES_PER_WORKER: u64 = 256 << 20;
/// The address space for each blocking thread, whose stack takes 2 MiB.
const BYTES_PER_BLOCKING_THREAD: u64 = 16 << 20;
const MIN_BLOCKING_THREADS: u64 = 32;
/// Tokio's default.
const MAX_BLOCKING_THREADS: u64 = 512;
/// Tokio gives its idle blocking threads work in turn, so a busy server keeps all that a burst has
/// started unless this is shorter than a turn. Each thread's cache in the allocator grows to megabytes.
const SERVER_THREAD_KEEP_ALIVE: Duration = Duration::from_millis(5);

/// Raises the soft limit to the hard limit, since each open partition and stream uses a descriptor.
pub(crate) fn raise_open_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
}

/// Builds the async runtime. Under `ulimit -v`, it first bounds what threads reserve, so that most
/// of the address space is left for data. Must precede any use of the CPU pool.
pub(crate) fn build_runtime(is_server: bool) -> io::Result<Runtime> {
    let mut builder = Builder::new_multi_thread();
    if is_server {
        builder.thread_keep_alive(SERVER_THREAD_KEEP_ALIVE);
        allow_partial_huge_page_purge();
    }
    if let Some(limit_bytes) = getrlimit(Resource::As).current {
        use_single_malloc_arena();
        let core_count = std::thread::available_parallelism().map_or(1, NonZero::get);
        let worker_count = (limit_bytes / BYTES_PER_WORKER).clamp(1, core_count as u64) as usize;
        let blocking_thread_count = (limit_bytes / BYTES_PER_BLOCKING_THREAD)
            .clamp(MIN_BLOCKING_THREADS, MAX_BLOCKING_THREADS);
        tunnel_runtime::cpu::set_thread_count(worker_count);
        builder
            .worker_threads(worker_count)
            .max_blocking_threads(blocking_thread_count as usize);
    }
    builder.enable_all().build()
}

/// By default mimalloc returns only whole huge pages to the kernel, so one small, long-lived object
/// keeps 2 MiB resident, and a server's memory grows with its uptime.
fn allow_partial_huge_page_purge() {
    use mimalloc::sys::mi_option_allow_thp;

    const PURGE_WHOLE_HUGE_PAGES: c_long = 2;
    const SPLIT_HUGE_PAGES: c_long = 1;
    if mimalloc::option_get(mi_option_allow_thp) == PURGE_WHOLE_HUGE_PAGES {
        mimalloc::option_set(mi_option_allow_thp, SPLIT_HUGE_PAGES);
    }
}

/// glibc reserves a 64 MiB arena for each thread that calls `malloc`, as every thread does when it
/// starts, although Rust's allocations go to mimalloc.
fn use_single_malloc_arena() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::c_int;

        const M_ARENA_MAX: c_int = -8;
        unsafe extern "C" {
            fn mallopt(parameter: c_int, value: c_int) -> c_int;
        }
        // SAFETY: the signature is that of `malloc.h`, and no other thread is running yet.
        unsafe { mallopt(M_ARENA_MAX, 1) };
    }
}
