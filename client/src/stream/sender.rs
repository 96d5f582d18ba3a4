//! The background task of a stream, which resumes it on any replica after a transient error.

use std::sync::Arc;
use std::time::Duration;

use tunnel_proto::v1::{StreamHeader, StreamIdentity, StreamResume};
use tunnel_types::{Error, ErrorKind, Result, bail, error};

use super::call::StreamCall;
use super::queue::AppendQueue;
use crate::transport::{Transport, mark_outcome_unknown};

/// The table records the offset of a stream without a channel for an hour. After that, resending an
/// unacknowledged append could add its rows twice.
const MAX_RESEND_AGE_WITHOUT_CHANNEL: Duration = Duration::from_mins(50);

pub(super) struct StreamSender {
    pub(super) transport: Arc<Transport>,
    pub(super) header: StreamHeader,
    pub(super) identity: Option<StreamIdentity>,
    pub(super) queue: Arc<AppendQueue>,
}

impl StreamSender {
    /// Sends the queue until it is closed and committed, or the stream fails.
    pub(super) async fn run(mut self, first_call: StreamCall) {
        let error = self.send_with_retry(first_call).await.err();
        let error = error.map(|error| self.add_recovery_hint(error));
        self.queue.finish(error);
    }

    async fn send_with_retry(&mut self, mut call: StreamCall) -> Result<()> {
        let mut retry = self.transport.start_call();
        // The committed offset when `retry` was started.
        let mut retry_offset = None;
        loop {
            let error = match call.send_queue(&self.queue).await {
                Ok(()) => error!(Unavailable, "the server ended the stream"),
                Err(error) if error.is_retryable() => error,
                Err(error) => return Err(error),
            };
            // An idle stream resumes only at its next append, and so outlasts any outage.
            let is_idle = self.queue.get_oldest_append_age().is_none();
            if !self.queue.wait_for_append().await {
                return Ok(());
            }
            let offset = self.queue.get_commit().offset;
            if retry_offset.replace(offset) != Some(offset) {
                retry = self.transport.start_call();
            }
            if !is_idle {
                retry.wait(error).await?;
            }
            // A resume never raises the epoch, so it cannot take the channel from a newer writer.
            self.header.resume = Some(StreamResume {
                identity: self.identity.clone(),
                offset,
            });
            let (resumed_call, opened) =
                StreamCall::open(&self.transport, &self.header, &mut retry).await?;
            self.queue.acknowledge(opened.offset, opened.version)?;
            self.check_resend_is_safe()?;
            call = resumed_call;
        }
    }

    fn check_resend_is_safe(&self) -> Result<()> {
        let age = self.queue.get_oldest_append_age().unwrap_or_default();
        if self.header.channel.is_empty() && age > MAX_RESEND_AGE_WITHOUT_CHANNEL {
            bail!(
                Unavailable,
                "an append has been unacknowledged for {} minutes, which is too long to resume a stream that has no `channel`",
                age.as_secs() / 60
            );
        }
        Ok(())
    }

    /// After a transient error or a store's, the server may have committed unacknowledged appends.
    fn add_recovery_hint(&self, mut error: Error) -> Error {
        if error.kind() == ErrorKind::Storage {
            error = error.with_kind(ErrorKind::Unavailable);
        }
        let offset = self.queue.get_commit().offset;
        let next_step = if self.header.channel.is_empty() {
            "check the table for later ones"
        } else {
            "open the channel again, and continue from its offset"
        };
        let hint = format!("the rows up to offset {offset} are committed, so {next_step}");
        mark_outcome_unknown(error, &hint)
    }
}
