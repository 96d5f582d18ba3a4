//! Streams, and the appender that commits their rows.
//!
//! The `service` opens a stream, and its `receiver` turns its messages into verified writes. The
//! `appender` adds each write to a `queue` of those that can share files, and takes them out in rounds.
//! The `round_writer` writes a round's files while the `round_committer` commits the previous round.
//! A `flush` is a stream of one append.

mod admission;
mod appender;
mod batch_intake;
mod flush;
mod identity;
mod progress;
mod queue;
mod receiver;
mod round_committer;
mod round_writer;
mod service;
mod spill;
mod write;

pub(crate) use appender::Appender;
pub(crate) use flush::{FlushSessionId, compute_schema_version};
pub(crate) use identity::StreamIdentity;
pub(crate) use progress::Acknowledgement;
pub(crate) use receiver::{AppendEnd, StreamInput};
pub(crate) use round_writer::WriteResources;
pub(crate) use service::{OpenStreamRequest, OpenedStream, StreamResume, StreamService};
pub(crate) use write::WriteRule;
