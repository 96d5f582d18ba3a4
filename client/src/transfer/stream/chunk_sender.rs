//! Passes the chunks that the input thread finds to the CPU pool and then, in order, to the committer.

use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::mpsc;
use tunnel_codec::mapping::Destination;
use tunnel_formats::Format;
use tunnel_formats::input::{ParseOutput, ReadContext, TextChunk, TextDecoder};
use tunnel_jobs::Job;
use tunnel_runtime::cpu;
use tunnel_types::{Result, bail, error, format_name};
use xxhash_rust::xxh3::Xxh3;

use super::position::{FilePosition, StdinPosition, StoredPosition};

/// The size of one read, which is that of a typical chunk.
pub(super) const READ_BYTES: usize = 512 << 10;

/// The state of the input at a chunk, which yields the position after any prefix of that chunk.
pub(super) enum ChunkOrigin {
    /// A position at a file's start. A chunk with this origin is the previous file's last record.
    FileStart(FilePosition),
    File {
        /// The position before the chunk.
        position: FilePosition,
        head: Bytes,
    },
    Stdin {
        first_record_hash: u64,
        /// Has consumed the records before the chunk.
        hasher: Box<Xxh3>,
    },
}

impl ChunkOrigin {
    /// Returns the position after `chunk`.
    pub(super) fn build_position(&self, chunk: &TextChunk) -> StoredPosition {
        match self {
            Self::FileStart(position) => StoredPosition::File(position.clone()),
            Self::File { position, head } => {
                StoredPosition::File(position.advance_past(chunk, head))
            }
            Self::Stdin {
                first_record_hash,
                hasher,
            } => {
                let mut hasher = hasher.clone();
                hasher.update(chunk.bytes());
                StoredPosition::Stdin(StdinPosition {
                    end: chunk.end(),
                    first_record_hash: *first_record_hash,
                    records_hash: hasher.digest(),
                })
            }
        }
    }
}

pub(super) enum InputEvent {
    /// Reading has moved to the start of a file, so a restart no longer needs the previous one.
    FileStarted(FilePosition),
    Records {
        chunk: TextChunk,
        origin: ChunkOrigin,
        /// The bytes of input that the chunk follows and no earlier event covers, such as a header.
        skipped_bytes: u64,
        output: BoxFuture<'static, Result<ParseOutput>>,
    },
}

/// The input thread's connection to the rest of the stream.
pub(super) struct ChunkSender {
    pub(super) events: mpsc::Sender<InputEvent>,
    pub(super) format: Format,
    pub(super) destination: Arc<Destination>,
    pub(super) context: Arc<ReadContext>,
    pub(super) job: Job,
}

impl ChunkSender {
    pub(super) fn create_decoder(&self, name: &str) -> TextDecoder {
        let destination = self.destination.clone();
        TextDecoder::new(name, self.format, destination, self.context.clone())
    }

    /// Returns whether the stream is to commit what has arrived, and end. Fails with `Closed` if the
    /// committer has ended already.
    pub(super) fn is_stopping(&self) -> Result<bool> {
        if self.events.is_closed() {
            bail!(Closed, "the stream has ended");
        }
        Ok(self.job.cancellation.is_cancelled())
    }

    pub(super) fn send_notice(&self, message: String) {
        self.job.progress.send_notice(message);
    }

    /// Starts parsing `chunk`, and blocks while the queue is full. `previous_offset` is where the
    /// previous chunk of its input ended, or where reading started.
    pub(super) fn send_chunk(
        &self,
        chunk: TextChunk,
        origin: ChunkOrigin,
        previous_offset: u64,
    ) -> Result<()> {
        let parsed_chunk = chunk.clone();
        self.send_event(InputEvent::Records {
            skipped_bytes: chunk.start().offset.saturating_sub(previous_offset),
            output: cpu::spawn(move || parsed_chunk.parse_records()).boxed(),
            chunk,
            origin,
        })
    }

    pub(super) fn send_event(&self, event: InputEvent) -> Result<()> {
        let result = self.events.blocking_send(event);
        result.map_err(|_| error!(Closed, "the stream has ended"))
    }

    /// Reports that the bytes which `decoder` still holds are not committed.
    pub(super) fn report_incomplete_record(&self, name: &str, decoder: &TextDecoder) {
        let bytes = decoder.pending_bytes();
        if bytes.trim_ascii().is_empty() {
            return;
        }
        let content = match self.context.text_options.skip_footer {
            0 => "an incomplete record",
            _ => "a footer or an incomplete record",
        };
        let plural = if bytes.len() == 1 { "" } else { "s" };
        self.send_notice(format!(
            "{} ends with {content} ({} byte{plural}), which was not committed",
            format_name(name),
            bytes.len()
        ));
    }
}
