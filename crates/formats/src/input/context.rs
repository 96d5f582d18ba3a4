//! The options and state that all sources and tasks of one upload attempt share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::binary_evidence::BinaryEncodingGuard;
use super::date_order::DateOrderGuard;
use super::inference::SchemaInference;
use super::notices::Notices;
use crate::text_options::TextOptions;

/// Options and shared state for reading sources.
#[derive(Default)]
pub struct ReadContext {
    /// The options for text input.
    pub text_options: TextOptions,
    /// Whether the fields must match the table's columns one to one.
    pub strict_schema: bool,
    /// The number of bad records that the upload tolerates. A task stops collecting them once it
    /// has one more than this.
    pub max_bad_records: usize,
    /// Whether Parquet row groups that match the table may be sent without being decoded.
    pub allow_passthrough: bool,
    /// If set, only the server verifies the row groups that pass through, and the flag records that
    /// one did. Otherwise a file whose first such row group is not valid is decoded. That changes
    /// its tasks, so all runs of a session must agree on this.
    pub unverified_passthrough: Option<Arc<AtomicBool>>,
    /// Whether parts of a row group may pass through: slices of a large one, and the columns that need
    /// no conversion. That changes its tasks, so all runs of a session must agree on this.
    pub allow_partial_passthrough: bool,
    /// Whether other workers upload shards of the same input, so that tasks need a content hash.
    pub is_sharded: bool,
    /// If the upload creates the table or changes its schema, the inference that produced its schema.
    pub inference: Option<SchemaInference>,
    /// Set when the input has a value or a column that the inferred schema cannot hold.
    pub needs_wider_type: AtomicBool,
    /// The order of day and month in the dates that were parsed so far.
    pub date_order: DateOrderGuard,
    /// What the BINARY values that were parsed so far say about their encoding.
    pub binary_encoding: BinaryEncodingGuard,
    /// The receiver of notices for the user.
    pub notices: Arc<Notices>,
}

impl ReadContext {
    /// Records that the inferred schema is too narrow, so that the caller can infer it again from
    /// the whole input.
    pub(super) fn request_wider_type(&self) {
        self.needs_wider_type.store(true, Ordering::Relaxed);
    }
}
