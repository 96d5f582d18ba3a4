//! Frames a stream of batches as checksummed messages.
//!
//! A plain batch is one message. A row group is a header followed by the bytes of its chunks, which
//! may be split at any position. A trailer ends the stream and covers all of its batches.

mod checksum;
mod decoder;
mod encoder;
mod message;

pub use checksum::{StreamChecksum, Trailer};
pub use decoder::{DecodeEvent, StreamDecoder};
pub use encoder::StreamEncoder;
pub use message::{ChunkHeader, ChunkLocations, RowGroupHeader, StreamMessage};
