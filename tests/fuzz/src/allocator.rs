//! A global allocator that limits the total allocated memory.
//!
//! libFuzzer's `-malloc_limit_mb` requires a sanitizer, and limits only single allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::backtrace::Backtrace;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tunnel_types::limits::MAX_ROW_GROUP_BYTES;

/// Enough for the largest row group, its decoded form, and a vector that doubles its capacity.
const DEFAULT_LIMIT_BYTES: usize = 4 * MAX_ROW_GROUP_BYTES;

static ALLOCATED_BYTES: AtomicUsize = AtomicUsize::new(0);
static LIMIT_BYTES: AtomicUsize = AtomicUsize::new(DEFAULT_LIMIT_BYTES);

struct LimitedAllocator;

#[global_allocator]
static ALLOCATOR: LimitedAllocator = LimitedAllocator;

fn record_allocation(size_bytes: usize) {
    let allocated_bytes = ALLOCATED_BYTES.fetch_add(size_bytes, Relaxed);
    let limit_bytes = LIMIT_BYTES.load(Relaxed);
    if allocated_bytes + size_bytes > limit_bytes {
        // Capturing the backtrace allocates.
        LIMIT_BYTES.store(usize::MAX, Relaxed);
        let backtrace = Backtrace::force_capture();
        eprintln!(
            "out of memory: allocating {size_bytes} bytes with {allocated_bytes} in use exceeds the limit of {limit_bytes}\n{backtrace}"
        );
        std::process::abort();
    }
}

// SAFETY: every call is forwarded unchanged to the system allocator.
unsafe impl GlobalAlloc for LimitedAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_allocation(layout.size());
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        record_allocation(layout.size());
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        ALLOCATED_BYTES.fetch_sub(layout.size(), Relaxed);
        record_allocation(new_size);
        unsafe { System.realloc(pointer, layout, new_size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        ALLOCATED_BYTES.fetch_sub(layout.size(), Relaxed);
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs `task`, and aborts the process if its peak memory usage exceeds `limit_bytes`.
pub(crate) fn run_with_memory_limit<T>(limit_bytes: usize, task: impl FnOnce() -> T) -> T {
    let previous_limit = LIMIT_BYTES.swap(ALLOCATED_BYTES.load(Relaxed) + limit_bytes, Relaxed);
    let result = task();
    LIMIT_BYTES.store(previous_limit, Relaxed);
    result
}
