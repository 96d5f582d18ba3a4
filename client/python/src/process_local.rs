//! Guards native objects against use after a fork and use from two threads at once.

use pyo3::prelude::*;
use tokio::sync::{Mutex, MutexGuard};
use tunnel_types::error;

use crate::errors::to_py_err;
use crate::runtime::get_runtime;

/// A value that depends on the threads and sockets of the process that created it.
pub(crate) struct ProcessLocal<T> {
    process_id: u32,
    /// `None` only during drop.
    value: Option<T>,
}

impl<T> ProcessLocal<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            process_id: std::process::id(),
            value: Some(value),
        }
    }

    /// Fails in a forked child.
    pub(crate) fn get(&self) -> PyResult<&T> {
        match &self.value {
            Some(value) if self.process_id == std::process::id() => Ok(value),
            _ => Err(to_py_err(error!(
                Invalid,
                "this writer or reader was opened before a fork; pass its session to the child process, and open a new one there"
            ))),
        }
    }
}

impl<T> ProcessLocal<Mutex<T>> {
    /// Fails if another thread holds the lock, since waiting for it with the GIL could deadlock.
    pub(crate) fn try_lock(&self) -> PyResult<MutexGuard<'_, T>> {
        self.get()?.try_lock().map_err(|_| {
            to_py_err(error!(
                Invalid,
                "another thread is using this writer or reader; open one for each thread"
            ))
        })
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.process_id == std::process::id() {
            let _runtime_guard = get_runtime().enter();
            self.value = None;
        } else {
            // Dropping it would wake the parent's threads, or wait for locks that they held.
            std::mem::forget(self.value.take());
        }
    }
}
