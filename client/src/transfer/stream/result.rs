//! What a stream of text committed.

use std::fmt;
use std::path::PathBuf;

use tunnel_codec::mapping::format_name_list;
use tunnel_types::{Error, Schema};

/// What one run of [`Client::stream_text`](crate::Client::stream_text) committed.
#[derive(Clone, Debug, Default)]
pub struct TextStreamResult {
    /// The number of rows.
    pub row_count: u64,
    /// The version of the last commit, if there was one.
    pub version: Option<u64>,
    /// The channel's offset, which grows with the committed bytes of input.
    pub offset: u64,
    /// The number of discarded records.
    pub bad_record_count: u64,
    /// The file that holds them, if there are any.
    pub bad_file: Option<PathBuf>,
    /// The input's columns that the table lacks, which were not loaded.
    pub dropped_columns: Vec<String>,
    /// The table's schema, if this run created it.
    pub created_schema: Option<Schema>,
}

/// The failure of a stream of text. Unlike a failed upload, it leaves its earlier commits in place.
#[derive(Debug)]
pub struct TextStreamError {
    /// Why the stream ended.
    pub error: Error,
    /// What the server had acknowledged by then.
    pub committed: Box<TextStreamResult>,
}

impl TextStreamError {
    /// Returns whether the stream changed the table before it failed.
    pub fn is_partial(&self) -> bool {
        self.committed.row_count > 0 || self.committed.created_schema.is_some()
    }
}

impl fmt::Display for TextStreamError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let error = &self.error;
        let mut changes = Vec::new();
        if let Some(schema) = &self.committed.created_schema {
            let names = format_name_list(schema.columns.iter().map(|column| &column.name));
            changes.push(format!("the table ({names}) was created"));
        }
        match self.committed.row_count {
            0 => {}
            1 => changes.push("1 row was committed".into()),
            count => changes.push(format!("{count} rows were committed")),
        }
        if changes.is_empty() {
            return write!(formatter, "{error}");
        }
        write!(
            formatter,
            "{error}. Before that, {}",
            changes.join(", and ")
        )
    }
}

impl std::error::Error for TextStreamError {}

impl From<Error> for TextStreamError {
    fn from(error: Error) -> Self {
        Self {
            error,
            committed: Box::default(),
        }
    }
}

impl From<TextStreamError> for Error {
    fn from(failure: TextStreamError) -> Self {
        let message = failure.to_string();
        failure.error.with_message(message)
    }
}
