//! Progress events that a long-running job reports to its caller.

use std::sync::Arc;

/// The unit of the amounts in a job's progress events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProgressUnit {
    /// Bytes read or copied.
    Bytes,
    /// Table rows.
    Rows,
    /// Objects in a bucket.
    Objects,
}

/// A change in a job's progress.
#[derive(Debug)]
pub enum ProgressEvent<'a> {
    /// The job started or restarted from zero, with its total amount if that is known.
    Started(ProgressUnit, Option<u64>),
    /// A revised estimate of the total amount.
    Estimated(u64),
    /// The amount completed since the previous event.
    Advanced(u64),
    /// A message for the user, such as a warning.
    Notice(&'a str),
}

type Listener = dyn Fn(ProgressEvent) + Send + Sync;

/// Delivers progress events to a listener. The default value discards them.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<Listener>>);

impl Progress {
    /// Creates a handle that calls `listener` on the thread that sends each event.
    pub fn new(listener: impl Fn(ProgressEvent) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(listener)))
    }

    /// Delivers `event` to the listener.
    pub fn send(&self, event: ProgressEvent) {
        if let Some(listener) = &self.0 {
            listener(event);
        }
    }

    /// Delivers `message` as a [`ProgressEvent::Notice`].
    pub fn send_notice(&self, message: impl AsRef<str>) {
        self.send(ProgressEvent::Notice(message.as_ref()));
    }
}
