//! Indexing and fast paths for JSON. Each fast path either agrees with `serde_json` or declines.

mod case_collisions;
mod escapes;
mod framing;
mod indexer;
mod members;
mod nested;
mod object_splitter;

pub(super) use case_collisions::find_case_collisions;
pub(super) use escapes::decode_escape;
pub(super) use framing::{
    JsonFraming, detect_json_format, frame_json_records, is_comment_line, is_framing_undecided,
};
pub(super) use indexer::{SpanLayout, convert_key_to_column_name, index_json};
pub(super) use nested::parse_nested_column;
pub(super) use object_splitter::JsonObjectScanner;
