//! The interface between an upload and its inputs.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use tunnel_codec::mapping::Destination;
use tunnel_types::Result;

use super::context::ReadContext;
use super::inference::SchemaInference;
use super::task::EmitTask;

/// How much of the input schema inference reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InferenceScope {
    /// The start of the input.
    Sample,
    /// All of the input, except that a stream is only ever sampled.
    WholeInput,
}

/// One input of an upload, such as a file or a reader of Arrow batches.
///
/// The provided methods describe an input that can be read only once.
pub trait Source: Send + Sync {
    /// Returns the name that messages use for this source.
    fn name(&self) -> &str;

    /// Returns the path or URL, whose extension indicates the format and the compression.
    fn path(&self) -> Option<&str> {
        None
    }

    /// Returns the stored size, or `None` if the source can be read only once. An upload can be
    /// resumed or restarted only if all of its sources have a size.
    fn size_bytes(&self) -> Option<u64> {
        None
    }

    /// Returns a key that is equal for two names of the same input, such as a relative and an
    /// absolute path. It is hashed into resume fingerprints.
    fn encode_identity(&self) -> String {
        self.name().to_owned()
    }

    /// Returns a token for the content as it was when the source was created. It differs whenever
    /// the content may differ, and is hashed into resume fingerprints.
    fn encode_version(&self) -> String {
        String::new()
    }

    /// Returns whether the content may have changed since the source was created.
    fn has_changed(&self) -> bool {
        false
    }

    /// Returns the column names and values that apply to every row, such as those of the
    /// `name=value` directories in a file's path.
    fn partition_values(&self) -> &[(String, Option<String>)] {
        &[]
    }

    /// Returns the name of the column in which the source stores its file name, if there is one.
    fn source_column(&self) -> Option<&str> {
        None
    }

    /// Returns the columns that partition the source, and so by default a table created from it.
    fn partition_columns(&self) -> &[String] {
        &[]
    }

    /// Returns the columns that cannot be NULL, and so are NOT NULL in a table created from the source.
    fn not_null_columns(&self) -> &[String] {
        &[]
    }

    /// Returns the regular file that the source reads, which the upload must not overwrite.
    fn local_path(&self) -> Option<&Path> {
        None
    }

    /// Returns whether the source has at most `max_bytes`, and can be split into tasks repeatedly.
    ///
    /// A single-use source becomes repeatable if it ends within `max_bytes`. It gives up after the
    /// read that passes `deadline`, and keeps a read error until it is split. Blocks the calling thread.
    fn buffer_if_small(&self, max_bytes: usize, _deadline: Instant) -> bool {
        self.size_bytes()
            .is_some_and(|size_bytes| size_bytes <= max_bytes as u64)
    }

    /// Splits the input into tasks that produce rows for `destination`, and passes them to
    /// `emit_task` in input order until it returns `Break`. Blocks the calling thread.
    ///
    /// The tasks must depend only on the content and the arguments, because shards and resumed
    /// uploads derive block boundaries from them without coordination.
    ///
    /// # Errors
    ///
    /// `BadData` if the input is malformed or its fields do not match `destination`; `Limit` if a
    /// record is too long; `Unsupported` for a format or a column type that Tunnel cannot read;
    /// `Invalid` if a single-use source was already read; `Storage` if reading fails.
    fn split_into_tasks(
        &self,
        destination: &Arc<Destination>,
        context: &Arc<ReadContext>,
        emit_task: EmitTask,
    ) -> Result<()>;

    /// Adds the source's columns to `inference`, without consuming the source. Returns whether the
    /// result covers the whole source. Blocks the calling thread.
    ///
    /// # Errors
    ///
    /// `BadData` if the input is malformed or a column's type conflicts with an earlier source's;
    /// `Limit` if there are too many columns; `Unsupported` for a format or a column type that
    /// Tunnel cannot read; `Storage` if reading fails.
    fn infer_schema(
        &self,
        context: &ReadContext,
        scope: InferenceScope,
        inference: &mut SchemaInference,
    ) -> Result<bool>;
}
