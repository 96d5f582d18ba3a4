//! Cancellation by SIGINT and SIGTERM.

use std::time::{Duration, Instant};

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tunnel_types::{Error, Result, error};

use crate::exit;
use crate::output::console::Console;

/// Signals within this time of the first are duplicates: `timeout` signals both its child and its
/// process group.
const DUPLICATE_SIGNAL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a full output pipe may delay a forced exit.
const EXIT_MESSAGE_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns a token that the first SIGINT or SIGTERM cancels. A later one exits the process, unless
/// it is a duplicate.
pub(crate) fn install_signal_handlers(console: &Console) -> Result<CancellationToken> {
    let listen = |kind| signal(kind).map_err(|cause| Error::io("cannot listen for signals", cause));
    let mut interrupts = listen(SignalKind::interrupt())?;
    let mut terminations = listen(SignalKind::terminate())?;
    let cancellation = CancellationToken::new();
    let task_cancellation = cancellation.clone();
    let console = console.clone();
    tokio::spawn(async move {
        let mut history = SignalHistory::default();
        loop {
            tokio::select! {
                _ = interrupts.recv() => {}
                _ = terminations.recv() => {}
            }
            if history.record_signal(Instant::now()) {
                break;
            }
            task_cancellation.cancel();
        }
        let error = error!(
            Interrupted,
            "a second signal forced an exit, so the work in progress was not finished"
        );
        let printing = tokio::task::spawn_blocking(move || console.print_error(&error));
        let _ = tokio::time::timeout(EXIT_MESSAGE_TIMEOUT, printing).await;
        std::process::exit(exit::INTERRUPTED);
    });
    Ok(cancellation)
}

#[derive(Default)]
struct SignalHistory {
    first_signal_at: Option<Instant>,
}

impl SignalHistory {
    /// Returns whether a signal that arrives at `now` forces an exit.
    fn record_signal(&mut self, now: Instant) -> bool {
        now - *self.first_signal_at.get_or_insert(now) >= DUPLICATE_SIGNAL_INTERVAL
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_signal_after_the_interval_forces_an_exit() {
        let start = Instant::now();
        let mut history = SignalHistory::default();
        let forces_exit = [0, 1, 499, 500]
            .map(|millis| history.record_signal(start + Duration::from_millis(millis)));
        assert_eq!(forces_exit, [false, false, false, true]);
    }
}
