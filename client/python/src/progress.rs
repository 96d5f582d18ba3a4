//! Delivers the SDK's progress events to a Python callback on the calling thread.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tunnel_client::progress::{Progress, ProgressEvent, ProgressUnit};
use tunnel_types::escape_control_characters;

use crate::errors::render_message;

#[derive(Default)]
struct ProgressState {
    counts_rows: bool,
    completed: u64,
    total: Option<u64>,
    pending_notices: Vec<String>,
}

impl ProgressState {
    fn apply_event(&mut self, event: ProgressEvent) {
        match event {
            ProgressEvent::Started(unit, total) => {
                self.counts_rows = unit == ProgressUnit::Rows;
                self.completed = 0;
                self.total = total;
            }
            ProgressEvent::Estimated(total) => self.total = Some(total),
            ProgressEvent::Advanced(amount) => self.completed += amount,
            ProgressEvent::Notice(message) => {
                let message = render_message(message);
                self.pending_notices
                    .push(escape_control_characters(&message).into());
            }
        }
    }
}

/// Buffers events from any thread until [`Self::flush`] is called.
pub(crate) struct ProgressBridge {
    state: Arc<Mutex<ProgressState>>,
    callback: Py<PyAny>,
}

impl ProgressBridge {
    pub(crate) fn new(callback: Py<PyAny>) -> Self {
        Self {
            state: Arc::default(),
            callback,
        }
    }

    pub(crate) fn create_listener(&self) -> Progress {
        let state = self.state.clone();
        Progress::new(move |event| state.lock().apply_event(event))
    }

    /// Calls the callback with the current progress and the new notices, without holding the lock.
    pub(crate) fn flush(&self, py: Python) -> PyResult<()> {
        let arguments = {
            let mut state = self.state.lock();
            let unit = if state.counts_rows { "rows" } else { "bytes" };
            let notices = std::mem::take(&mut state.pending_notices);
            (state.completed, state.total, unit, notices)
        };
        self.callback.call1(py, arguments).map(drop)
    }
}
