//! The input side of an upload.
//!
//! One thread splits each [`Source`] into [`ParseTask`]s, which then run in parallel.

mod batch_source;
mod binary_evidence;
mod columnar;
mod command_process;
mod command_source;
mod context;
mod date_order;
mod decompressed_copy;
mod discovery;
mod file;
mod file_fingerprint;
mod file_source;
mod inference;
mod listed_file;
mod notices;
mod null_markers;
mod received;
mod source;
mod task;
#[cfg(test)]
mod tests;
mod text;
mod workbook;

pub use batch_source::BatchSource;
pub use binary_evidence::BinaryEncodingGuard;
pub use columnar::typed_batches::TypedBatchConverter;
pub use command_process::CommandProcess;
pub use command_source::CommandSource;
pub use context::ReadContext;
pub use date_order::DateOrderGuard;
pub use decompressed_copy::open_decompressed_copy;
pub use discovery::{
    DeltaTableLocation, FileListing, ResolvedInput, ResolvedSources, list_files, resolve_sources,
    resolve_sources_with_column,
};
pub use file::identify_compression;
pub use file_fingerprint::FileFingerprint;
pub use file_source::FileSource;
pub use inference::{
    InferredSchema, SchemaInference, SchemaOverrides, infer_evolved_columns, infer_table_schema,
};
pub use listed_file::ListedFile;
pub use notices::Notices;
pub use received::TextSummary;
pub use source::{InferenceScope, Source};
pub use task::{BadRecord, ContentHash, EmitTask, ParseOutput, ParseStep, ParseTask};
pub use text::{InputState, TextChunk, TextDecoder, TextPosition, TextSample};
