//! What is committed of one stream's appends, and how the stream has ended.

use futures::{Stream, stream};
use tokio::sync::watch;
use tunnel_types::{Error, ErrorKind, Result};

use super::write::AppendResult;

/// Reports that every append up to `offset` is in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Acknowledgement {
    pub(crate) offset: u64,
    pub(crate) version: u64,
}

struct State {
    acknowledgement: Acknowledgement,
    /// The first error. Nothing is acknowledged after it.
    error: Option<Error>,
}

/// The state that a stream's receiver, its writes and its responses share. Only the latest
/// acknowledgement is kept, so a client that does not read delays nobody.
#[derive(Clone)]
pub(super) struct StreamProgress(watch::Sender<State>);

impl StreamProgress {
    pub(super) fn new(acknowledgement: Acknowledgement) -> Self {
        Self(watch::Sender::new(State {
            acknowledgement,
            error: None,
        }))
    }

    pub(super) fn get_offset(&self) -> u64 {
        self.0.borrow().acknowledgement.offset
    }

    pub(super) fn get_version(&self) -> u64 {
        self.0.borrow().acknowledgement.version
    }

    /// Records the result of the append that ends at `offset`.
    pub(super) fn complete_append(&self, offset: u64, result: Result<AppendResult>) {
        match result {
            Ok(AppendResult { version, .. }) => {
                self.0.send_if_modified(|state| {
                    if state.error.is_none() {
                        state.acknowledgement = Acknowledgement { offset, version };
                    }
                    state.error.is_none()
                });
            }
            // A resumed stream learns the outcome from its offset.
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {
                self.fail(error.with_kind(ErrorKind::Unavailable));
            }
            Err(error) => self.fail(error),
        }
    }

    /// Ends the stream with `error`, unless it has already failed.
    pub(super) fn fail(&self, error: Error) {
        self.0.send_modify(|state| {
            state.error.get_or_insert(error);
        });
    }

    /// Fails if the stream has failed.
    pub(super) fn check(&self) -> Result<()> {
        self.0.borrow().error.clone().map_or(Ok(()), Err)
    }

    /// Waits until the appends up to `offset` are committed, or the stream has failed.
    pub(super) async fn wait_for_offset(&self, offset: u64) -> Result<()> {
        let is_complete =
            |state: &State| state.error.is_some() || state.acknowledgement.offset >= offset;
        // It cannot fail, since `self` is a sender.
        let _ = self.0.subscribe().wait_for(is_complete).await;
        self.check()
    }

    /// Returns the later acknowledgements. They end with the stream's error, or else once every
    /// clone of `self` is dropped.
    pub(super) fn subscribe(&self) -> impl Stream<Item = Result<Acknowledgement>> + use<> {
        let initial_state = Some((self.0.subscribe(), self.get_offset()));
        stream::unfold(initial_state, async |subscription| {
            let (mut receiver, sent_offset) = subscription?;
            let has_response =
                |state: &State| state.error.is_some() || state.acknowledgement.offset > sent_offset;
            let item = {
                let state = receiver.wait_for(has_response).await.ok()?;
                match &state.error {
                    Some(error) if state.acknowledgement.offset == sent_offset => {
                        Err(error.clone())
                    }
                    _ => Ok(state.acknowledgement),
                }
            };
            let offset = item.as_ref().ok().map(|item| item.offset);
            Some((item, offset.map(|offset| (receiver, offset))))
        })
    }
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;
    use tunnel_types::error;

    use super::*;

    const START: Acknowledgement = Acknowledgement {
        offset: 0,
        version: 0,
    };
    const COMMITTED: Result<AppendResult> = Ok(AppendResult {
        version: 7,
        size_bytes: 0,
    });

    #[tokio::test]
    async fn last_acknowledgement_precedes_the_error_and_none_follows_it() {
        let progress = StreamProgress::new(START);
        let responses = progress.subscribe();
        progress.complete_append(10, COMMITTED);
        progress.complete_append(20, COMMITTED);
        progress.complete_append(30, Err(error!(Conflict, "fenced")));
        progress.complete_append(40, COMMITTED);
        let offsets = responses.map(|item| item.map(|item| item.offset));
        let expected = [Ok(20), Err(error!(Conflict, "fenced"))];
        assert_eq!(offsets.collect::<Vec<_>>().await, expected);
    }

    #[tokio::test]
    async fn clean_end_keeps_the_last_acknowledgement() {
        let progress = StreamProgress::new(START);
        let responses = progress.subscribe();
        progress.complete_append(10, COMMITTED);
        drop(progress);
        let offsets = responses.map(|item| item.unwrap().offset);
        assert_eq!(offsets.collect::<Vec<_>>().await, [10]);
    }
}
