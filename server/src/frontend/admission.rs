//! Bounds the connections that have not presented a valid token, so that they cannot use up the
//! process's file descriptors.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio_util::sync::CancellationToken;

/// The unauthenticated connections of a listener. When there are too many, the oldest is evicted.
#[derive(Clone)]
pub(super) struct UnauthenticatedConnections {
    max_count: usize,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    next_number: u64,
    eviction_signals: BTreeMap<u64, CancellationToken>,
}

impl UnauthenticatedConnections {
    /// Allows them a quarter of the process's limit on open files.
    pub(super) fn new() -> Self {
        let file_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self::with_max_count(usize::try_from(file_limit / 4).unwrap_or(usize::MAX))
    }

    fn with_max_count(max_count: usize) -> Self {
        Self {
            max_count,
            state: Arc::default(),
        }
    }

    pub(super) fn admit_connection(&self) -> Arc<Admission> {
        let mut state = self.state.lock();
        if state.eviction_signals.len() >= self.max_count
            && let Some((_, oldest)) = state.eviction_signals.pop_first()
        {
            oldest.cancel();
        }
        let number = state.next_number;
        state.next_number += 1;
        let eviction_signal = CancellationToken::new();
        state
            .eviction_signals
            .insert(number, eviction_signal.clone());
        Arc::new(Admission {
            number,
            eviction_signal,
            state: self.state.clone(),
        })
    }
}

/// One connection's entry in [`UnauthenticatedConnections`].
pub(super) struct Admission {
    number: u64,
    /// Cancelled when the connection must close.
    pub(super) eviction_signal: CancellationToken,
    state: Arc<Mutex<State>>,
}

impl Admission {
    /// Exempts the connection from eviction. Call it when one of its calls is authenticated.
    pub(super) fn remove_entry(&self) {
        self.state.lock().eviction_signals.remove(&self.number);
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.remove_entry();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_oldest_unauthenticated_connection_is_evicted() {
        let connections = UnauthenticatedConnections::with_max_count(2);
        let authenticated = connections.admit_connection();
        authenticated.remove_entry();
        drop(connections.admit_connection());
        let others = [(); 3].map(|()| connections.admit_connection());
        assert!(!authenticated.eviction_signal.is_cancelled());
        let is_evicted = others.map(|admission| admission.eviction_signal.is_cancelled());
        assert_eq!(is_evicted, [true, false, false]);
    }
}
