//! Units of parsing work, and their results.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow_array::RecordBatch;
use tunnel_codec::RowGroup;
use tunnel_types::Result;

/// The hash of a task's input. A shard's stored fingerprint keeps the two kinds in separate parts.
#[derive(Clone, Copy)]
pub enum ContentHash {
    /// A hash of delimited text or JSON.
    Text(u64),
    /// A hash of Parquet or Arrow data.
    Columnar(u64),
}

/// A range of input that can be parsed independently, on any thread.
pub struct ParseTask {
    /// How much of an upload block the task fills. It depends only on the input, so that block
    /// boundaries are the same in every run.
    pub block_bytes: u64,
    /// A hash with which shards verify that they read the same input. The hashes of a source's tasks
    /// together cover all of its content. It is 0 for an upload that is not sharded.
    pub content_hash: ContentHash,
    /// An estimate of the memory that parsing needs.
    pub memory_bytes: usize,
    /// The number of stored input bytes that the task accounts for in progress reports.
    pub progress_bytes: u64,
    /// Parses the range.
    pub parse: ParseStep,
}

/// Parses the rows of a task, or as many of them as fit in memory at once.
pub type ParseStep = Box<dyn FnOnce() -> Result<ParseOutput> + Send>;

/// The result of a [`ParseTask`].
#[derive(Default)]
pub struct ParseOutput {
    /// The valid rows, in the destination's layout.
    pub batches: Vec<RecordBatch>,
    /// Parquet column chunks that match the destination's layout and need no re-encoding.
    pub row_group: Option<RowGroup>,
    /// The rejected records, in input order.
    pub bad_records: Vec<BadRecord>,
    /// The number of rows whose fields were all empty.
    pub empty_row_count: u64,
    /// Parses the task's remaining rows, if they expand too much to be part of this output.
    pub next_step: Option<ParseStep>,
}

/// A record that cannot be loaded.
pub struct BadRecord {
    /// The file, line, column and value, and why the record was rejected.
    pub reason: String,
    /// The record as it was in the input. A row of columnar input is a line of JSON.
    pub bytes: Vec<u8>,
    /// The bytes that a file of such records must start with, to be readable like the input.
    pub header: Arc<[u8]>,
}

/// A callback that receives each task, and returns `Break` to stop the splitting.
pub type EmitTask<'a> = &'a mut dyn FnMut(ParseTask) -> ControlFlow<()>;
