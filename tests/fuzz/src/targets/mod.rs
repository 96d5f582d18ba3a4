//! One module for each target, with a `check_input` that panics on a failure, and a seed corpus.

pub mod batches;
pub mod csv;
pub mod database_values;
pub mod delta_log;
pub mod http_request;
pub mod maxcompute_body;
pub mod maxcompute_request;
pub mod names;
pub mod patterns;
pub mod postgres_copy;
pub mod predicate;
pub mod snappy;
pub mod sql;
pub mod stream_messages;
pub mod values;
pub mod workbook;
