//! Splits an Arrow payload, which arrives in arbitrary slices, into IPC record batch messages.

use std::collections::VecDeque;
use std::mem::{replace, take};

use arrow_ipc::Message;
use tunnel_types::limits::{MAX_ROW_GROUP_BYTES, MIB};
use tunnel_types::{Result, bail, error};

const PREFIX_BYTES: usize = size_of::<u32>();
/// Precedes the length of a header. Old writers omit it.
const CONTINUATION_MARKER: u32 = u32::MAX;
const MAX_HEADER_BYTES: usize = 16 * MIB;

pub(super) struct BatchMessage {
    pub(super) header: Vec<u8>,
    pub(super) body: Vec<u8>,
}

/// Returns the message that `header` encodes, and its record batch.
pub(super) fn parse_header(header: &[u8]) -> Result<(Message<'_>, arrow_ipc::RecordBatch<'_>)> {
    let message = arrow_ipc::root_as_message(header)
        .map_err(|cause| error!(BadData, "a message is not Arrow IPC: {cause}"))?;
    match message.header_as_record_batch() {
        Some(batch) => Ok((message, batch)),
        None => bail!(
            BadData,
            "an Arrow message is a {:?}; expected only record batches",
            message.header_type()
        ),
    }
}

/// The part of a message that is arriving.
enum Part {
    Prefix,
    Header,
    Body { header: Vec<u8> },
}

pub(super) struct MessageSplitter {
    part: Part,
    part_bytes: usize,
    buffer: Vec<u8>,
    messages: VecDeque<BatchMessage>,
}

impl MessageSplitter {
    pub(super) fn new() -> Self {
        Self {
            part: Part::Prefix,
            part_bytes: PREFIX_BYTES,
            buffer: Vec::new(),
            messages: VecDeque::new(),
        }
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        let body_sizes = self.messages.iter().map(|message| message.body.len());
        self.buffer.len() + body_sizes.sum::<usize>()
    }

    pub(super) fn push(&mut self, mut payload: &[u8]) -> Result<()> {
        loop {
            let missing_bytes = self.part_bytes - self.buffer.len();
            let Some(bytes) = payload.split_off(..missing_bytes) else {
                self.buffer.extend_from_slice(payload);
                return Ok(());
            };
            self.buffer.extend_from_slice(bytes);
            self.start_next_part()?;
        }
    }

    fn start_next_part(&mut self) -> Result<()> {
        let bytes = take(&mut self.buffer);
        (self.part, self.part_bytes) = match replace(&mut self.part, Part::Prefix) {
            Part::Prefix => match bytes.first_chunk().copied().map(u32::from_le_bytes) {
                // A length of 0 marks the end of a stream, which the framing also does.
                None | Some(0 | CONTINUATION_MARKER) => (Part::Prefix, PREFIX_BYTES),
                Some(length) if length as usize <= MAX_HEADER_BYTES => {
                    (Part::Header, length as usize)
                }
                Some(length) => bail!(
                    BadData,
                    "an Arrow message states a header of {length} bytes; expected at most {MAX_HEADER_BYTES}"
                ),
            },
            Part::Header => {
                let length = parse_header(&bytes)?.0.bodyLength();
                let Ok(body_bytes @ ..=MAX_ROW_GROUP_BYTES) = usize::try_from(length) else {
                    bail!(
                        Limit,
                        "an Arrow batch has {length} bytes, but the limit is {} MiB; write smaller batches",
                        MAX_ROW_GROUP_BYTES / MIB
                    );
                };
                (Part::Body { header: bytes }, body_bytes)
            }
            Part::Body { header } => {
                let body = bytes;
                self.messages.push_back(BatchMessage { header, body });
                (Part::Prefix, PREFIX_BYTES)
            }
        };
        Ok(())
    }

    pub(super) fn pop_message(&mut self) -> Option<BatchMessage> {
        self.messages.pop_front()
    }

    /// Checks that the payload ends between messages.
    pub(super) fn finish(&self) -> Result<()> {
        if !matches!(self.part, Part::Prefix) || !self.buffer.is_empty() {
            bail!(BadData, "the Arrow data ends within a message");
        }
        Ok(())
    }
}
