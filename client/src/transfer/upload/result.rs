//! The result of an upload.

use std::path::PathBuf;

use tunnel_proto::v1::Committed;
use tunnel_types::{BlockId, Schema, SessionId};

/// The result of [`Client::upload`](crate::Client::upload) or [`Client::upload_batches`](crate::Client::upload_batches).
#[derive(Clone, Debug, Default)]
pub struct UploadResult {
    /// The session that was written to. `None` if the input was only scanned.
    pub session: Option<SessionId>,
    /// The commit's result. `None` if the input was only scanned or had nothing new, and for a worker.
    pub committed: Option<Committed>,
    /// The number of input files.
    pub file_count: usize,
    /// The number of rows, without bad records.
    pub row_count: u64,
    /// The blocks that hold the rows, in ascending order.
    pub blocks: Vec<BlockId>,
    /// How many of those blocks an earlier run had sent.
    pub resumed_block_count: usize,
    /// The number of discarded bad records.
    pub bad_record_count: u64,
    /// The first file of bad records, if there were any. For an input with `k=v` directories, it is
    /// a directory with the same layout.
    pub bad_file: Option<PathBuf>,
    /// The reason for each discarded record, if [`Client::upload_source`](crate::Client::upload_source)
    /// had no file to write them to.
    pub bad_record_reasons: Vec<String>,
    /// The input's columns that the table lacks, and that were therefore not loaded. The names are
    /// sorted, and at most 1000. A field with no name is `column_N`.
    pub dropped_columns: Vec<String>,
    /// The data files in the input's directories and globs whose names exclude them, such as `_a.csv`.
    pub skipped_files: Vec<String>,
    /// How the first line of the first text file was interpreted: `"header"` or `"data"`.
    pub first_line: Option<&'static str>,
    /// The one-based number of that line, which is below any title and skipped lines.
    pub first_line_number: Option<u64>,
    /// Each name of a header that names no column, with the column that its field was loaded into by
    /// position. It describes the first such file, and is empty if there is none.
    pub column_mapping: Vec<(String, String)>,
    /// The number of timestamps that `truncate_to_microseconds` changed.
    pub truncated_value_count: u64,
    /// The table's schema, if this upload created the table.
    pub created_schema: Option<Schema>,
    /// What `evolve_schema` changed, such as `added note STRING` and `widened id from INT to BIGINT`.
    /// With `scan=only`, what it would change.
    pub schema_changes: Vec<String>,
    /// Whether `cursor` or `new_files` found nothing to load, so that nothing was committed.
    pub is_up_to_date: bool,
    /// With `new_files`, the number of listed files that earlier runs loaded.
    pub loaded_file_count: usize,
    /// With `new_files`, the loaded files whose content has changed since.
    /// It also has the files that may be copies of loaded ones.
    pub changed_files: Vec<String>,
    /// With `new_files`, the files that are left to a later run, since they may still be written to.
    pub deferred_files: Vec<String>,
    /// The high-water mark of an upload with `cursor`.
    pub cursor: Option<CursorResult>,
}

/// A source's high-water mark before and after an upload. Values are in the database's text form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CursorResult {
    /// The name under which the table stores the mark.
    pub name: String,
    /// The cursor column.
    pub column: String,
    /// The mark before the upload, if there was one.
    pub previous: Option<String>,
    /// The mark after the upload, if there is one.
    pub value: Option<String>,
    /// For an append with a lookback of 0, the number of rows that were found to have appeared below
    /// the mark since the previous run. They are not loaded.
    pub missed_row_count: u64,
}
