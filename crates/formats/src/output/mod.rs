//! Writers for downloaded rows.
//!
//! [`encode_segments`] turns batches into [`EncodedSegment`]s on the CPU pool, and an
//! [`OutputWriter`] appends those, in order, to the files of a [`Sink`].

mod earlier_export;
mod encoder;
mod error;
mod file;
mod framing;
mod manifest;
mod marker;
mod options;
mod overwrite;
mod pipeline;
mod resume;
mod segment;
mod sink;
mod sinks;
mod task;
#[cfg(test)]
mod tests;
mod text;
mod workbook;
mod writer;

pub use encoder::SegmentEncoder;
pub use manifest::Manifest;
pub use options::OutputOptions;
pub use pipeline::{encode_segments, map_batch_slices};
pub use segment::EncodedSegment;
pub use sink::{OutputDescription, Sink, SinkProperties, SinkWriter};
pub use sinks::open_sink;
pub use text::TextFormatter;
pub use writer::{OutputSummary, OutputWriter};
