//! The result of a bulk deletion, which is also the state that its journal stores.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tunnel_database::CursorValue;
use tunnel_types::Error;

/// The position in a key source from which a job resumes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum SourcePosition {
    #[default]
    Start,
    /// After `record_count` records of one of the input's files.
    Records {
        /// Changes when the input does. It is empty for a pipe.
        #[serde(rename = "stamp")]
        fingerprint: String,
        #[serde(rename = "file")]
        file_index: usize,
        #[serde(rename = "records")]
        record_count: u64,
    },
    /// After all rows with this cursor value.
    Cursor(CursorValue),
}

/// The progress of a deletion, over all runs of its job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DeleteSummary {
    /// The number of keys that are now absent, or that a dry run would delete. S3 does not report
    /// whether they existed.
    #[serde(rename = "keys")]
    pub key_count: u64,
    /// The total size of those objects, if the key source reports sizes.
    #[serde(rename = "bytes")]
    pub size_bytes: Option<u64>,
    /// The number of keys that the store rejected, or that are invalid or outside the prefix.
    #[serde(rename = "failed")]
    pub failed_count: u64,
    /// The CSV file that lists the failed keys, if there are any.
    pub failed_file: Option<PathBuf>,
    /// The first few keys.
    #[serde(rename = "samples")]
    pub sample_keys: Vec<String>,
    /// Whether the bucket has versioning, in which case deleting a key only adds a delete marker.
    #[serde(rename = "versioned")]
    pub is_versioned: bool,
    pub(super) position: SourcePosition,
    /// The length of the failed file at `position`.
    #[serde(rename = "failed_bytes")]
    pub(super) failed_file_bytes: u64,
}

impl DeleteSummary {
    /// The number of keys that were deleted or failed.
    pub fn processed_count(&self) -> u64 {
        self.key_count + self.failed_count
    }
}

/// The error that ended a deletion, and the progress up to that point.
#[derive(Debug)]
pub struct DeleteError {
    /// Why the job ended.
    pub error: Error,
    /// A lower bound on what was deleted, since batches in flight are not counted.
    pub summary: Box<DeleteSummary>,
}

impl fmt::Display for DeleteError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(formatter)
    }
}

impl std::error::Error for DeleteError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn journal_state_format_is_stable() {
        let json = concat!(
            r#"{"keys":5,"bytes":70,"failed":2,"failed_file":"/h/failed.csv","samples":["d/a"],"#,
            r#""versioned":true,"position":{"Records":{"stamp":"1 2 3.4","file":1,"records":7}},"#,
            r#""failed_bytes":48}"#
        );
        let summary: DeleteSummary = serde_json::from_str(json).unwrap();
        assert_eq!(summary.key_count, 5);
        assert_eq!(summary.failed_count, 2);
        assert_eq!(summary.size_bytes, Some(70));
        assert_eq!(summary.failed_file_bytes, 48);
        assert_eq!(serde_json::to_string(&summary).unwrap(), json);
    }

    #[test]
    fn position_format_is_stable() {
        let positions = [
            SourcePosition::Start,
            SourcePosition::Cursor(CursorValue::Int(9)),
        ];
        assert_eq!(
            serde_json::to_string(&positions).unwrap(),
            r#"["Start",{"Cursor":{"Int":9}}]"#
        );
    }
}
