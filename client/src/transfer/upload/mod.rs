//! Uploads files, a database's rows or Arrow batches.
//!
//! [`entry`] opens the sources, of which [`cursor`] and [`new_files`] select what is new.
//! [`run`] resolves the schema and owns the session. [`send`] makes one pass over the [`input`]
//! through the [`pipeline`], and commits. A [`small`] input needs no session.

mod attempt;
mod bad_records;
mod block_plan;
mod changed_file_policy;
mod create;
mod cursor;
mod cursor_options;
mod date_order;
mod delta_source;
mod entry;
mod fingerprint;
mod input;
mod load_tracker;
mod new_files;
mod options;
mod pipeline;
mod result;
mod resume;
mod run;
mod send;
mod small;
mod worker;

pub(crate) use bad_records::{
    get_numbered_path, validate_bad_file_options, validate_bad_record_count,
};
pub use bad_records::{get_reasons_path, list_bad_files};
pub use changed_file_policy::ChangedFilePolicy;
pub use create::CreateTableOptions;
pub use cursor::{CursorDescription, describe_cursor};
pub use cursor_options::{CursorOptions, Lookback};
pub(crate) use entry::{upload_batches, upload_database, upload_paths, upload_source};
pub(crate) use input::MAX_BAD_RECORD_LIMIT;
pub(crate) use options::InputKind;
pub use options::{ScanMode, UploadOptions};
pub use result::{CursorResult, UploadResult};
pub use worker::{WorkerAssignment, WorkerOptions};
