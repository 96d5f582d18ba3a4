//! The queue between the task that reads a range and its client, which detects stalls.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::{Stream, stream};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use tunnel_types::{Result, bail};

use crate::stream_limiter::STALL_TIMEOUT;

/// How long a stream first keeps its memory while its client is stalled and others wait for memory.
/// It doubles after each stall, up to [`STALL_TIMEOUT`], so that a slow client causes few rereads.
const INITIAL_GRACE_PERIOD: Duration = Duration::from_millis(50);

pub(super) struct MessageSender<T> {
    sender: mpsc::Sender<T>,
    receiver: Weak<Mutex<mpsc::Receiver<T>>>,
    idle_timeout: Duration,
    grace_period: Duration,
    /// When the current wait for capacity started.
    blocked_at: Option<Instant>,
}

/// Creates a queue of one message.
pub(super) fn create_queue<T>(idle_timeout: Duration) -> (MessageSender<T>, impl Stream<Item = T>) {
    let (sender, receiver) = mpsc::channel(1);
    let receiver = Arc::new(Mutex::new(receiver));
    let sender = MessageSender {
        sender,
        receiver: Arc::downgrade(&receiver),
        idle_timeout,
        grace_period: INITIAL_GRACE_PERIOD,
        blocked_at: None,
    };
    let messages = stream::poll_fn(move |context| receiver.lock().poll_recv(context));
    (sender, messages)
}

impl<T> MessageSender<T> {
    /// Sends `message`. Returns false instead if the client stalls for the grace period while
    /// `is_memory_contended`.
    ///
    /// # Errors
    ///
    /// `Unavailable` if the client reads nothing for the idle timeout, or is gone.
    pub(super) async fn send_unless_stalled(
        &mut self,
        message: T,
        is_memory_contended: impl Fn() -> bool,
    ) -> Result<bool> {
        let has_capacity = self.wait_for_capacity(is_memory_contended).await?;
        if has_capacity {
            // This is the only sender, so the send fails only if the client is gone.
            let _ = self.sender.try_send(message);
        }
        Ok(has_capacity)
    }

    /// Waits until the client reads again. The queued message is first replaced by `detach_message`,
    /// so that it does not retain a larger buffer meanwhile.
    ///
    /// # Errors
    ///
    /// Those of [`Self::send_unless_stalled`].
    pub(super) async fn wait_for_client(&mut self, detach_message: fn(T) -> T) -> Result<()> {
        if let Some(receiver) = self.receiver.upgrade() {
            let mut receiver = receiver.lock();
            if let Ok(message) = receiver.try_recv() {
                let _ = self.sender.try_send(detach_message(message));
            }
        }
        self.wait_for_capacity(|| false).await.map(drop)
    }

    async fn wait_for_capacity(&mut self, is_memory_contended: impl Fn() -> bool) -> Result<bool> {
        let blocked_at = *self.blocked_at.get_or_insert_with(Instant::now);
        loop {
            let poll_interval = self.grace_period.min(self.idle_timeout);
            match timeout(poll_interval, self.sender.reserve()).await {
                Ok(Ok(_)) => {
                    self.blocked_at = None;
                    return Ok(true);
                }
                Err(_) if blocked_at.elapsed() < self.idle_timeout => {}
                Ok(Err(_)) | Err(_) => bail!(
                    Unavailable,
                    "the stream was not read for {} s and was terminated; request the remaining rows",
                    blocked_at.elapsed().as_secs()
                ),
            }
            if is_memory_contended() {
                self.grace_period = STALL_TIMEOUT.min(2 * self.grace_period);
                return Ok(false);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;

    #[tokio::test]
    async fn stall_is_reported_under_contention_and_ends_the_stream_at_the_idle_timeout() {
        let (mut sender, mut messages) = create_queue(Duration::from_secs(1));
        assert_eq!(sender.send_unless_stalled(1, || true).await, Ok(true));
        assert_eq!(sender.send_unless_stalled(2, || true).await, Ok(false));
        let error = sender
            .wait_for_client(|number| number + 10)
            .await
            .unwrap_err();
        assert!(error.is_retryable());
        assert_eq!(messages.next().await, Some(11));
    }
}
