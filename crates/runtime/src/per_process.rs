//! Lazy initialization that is repeated in a forked child process.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, Ordering};

/// A lazily initialized static that each process initializes for itself.
///
/// Use it for a value that owns threads: a forked child inherits its parent's memory but none of
/// its threads. It takes no lock, because a lock held during a fork is never released in the child.
pub struct PerProcess<T> {
    slot: AtomicPtr<Slot<T>>,
    // `AtomicPtr` is `Sync` for every `T`; this restores the bound.
    value_type: PhantomData<T>,
}

struct Slot<T> {
    process_id: u32,
    value: T,
}

impl<T: Sync> PerProcess<T> {
    /// Creates an uninitialized cell.
    #[expect(clippy::new_without_default, reason = "only usable in a static")]
    pub const fn new() -> Self {
        Self {
            slot: AtomicPtr::new(std::ptr::null_mut()),
            value_type: PhantomData,
        }
    }

    /// Returns this process's value, calling `initialize` if there is none.
    ///
    /// Racing threads may each call `initialize`; all of them return the same value.
    pub fn get_or_init(&'static self, initialize: impl Fn() -> T) -> &'static T {
        let process_id = std::process::id();
        loop {
            let current = self.slot.load(Ordering::Acquire);
            // SAFETY: every stored pointer comes from a leaked box that is never freed or mutated.
            if let Some(slot) = unsafe { current.as_ref() }
                && slot.process_id == process_id
            {
                return &slot.value;
            }
            let value = initialize();
            let candidate = Box::into_raw(Box::new(Slot { process_id, value }));
            let exchange =
                self.slot
                    .compare_exchange(current, candidate, Ordering::AcqRel, Ordering::Acquire);
            if exchange.is_err() {
                // SAFETY: another thread won the race, so `candidate` was never shared.
                drop(unsafe { Box::from_raw(candidate) });
            }
        }
    }
}
