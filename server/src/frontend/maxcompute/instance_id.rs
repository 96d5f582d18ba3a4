//! Instance ids. An instance ends before the call that creates it returns, and its id holds its
//! outcome, so that any replica can answer for it and nothing is stored.
//!
//! An id grants nothing: a download of its rows checks the permissions of its own caller.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use tunnel_types::{Result, TableName, Target, bail, error, quote_text};

/// Ends every id, since PyODPS gives a meaning to some suffixes.
const ID_SUFFIX: &str = "0";

/// A terminated instance, which has one SQL task.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Instance {
    /// In milliseconds since the Unix epoch.
    #[serde(rename = "t")]
    pub(super) started_at: i64,
    #[serde(rename = "u")]
    pub(super) owner: String,
    #[serde(rename = "n")]
    pub(super) task_name: String,
    #[serde(rename = "o")]
    pub(super) outcome: Outcome,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Outcome {
    Success,
    /// With the text of the task's result.
    Failure(String),
    Rows(SelectedRows),
}

/// The result of `SELECT *`: every column of the table, its partition columns last.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SelectedRows {
    /// The table, or those of its partitions that the `WHERE` clause selects. It is unresolved.
    pub(super) target: Target,
    pub(super) table_id: String,
    /// The table's version when the statement ran.
    pub(super) version: u64,
}

impl Instance {
    pub(super) fn format_id(&self) -> String {
        let json = serde_json::to_vec(self).expect("an instance has no map with non-string keys");
        BASE64_URL_SAFE_NO_PAD.encode(json) + ID_SUFFIX
    }

    /// Fails with `NotFound` if [`Self::format_id`] could not have returned `id`.
    pub(super) fn parse_id(id: &str) -> Result<Self> {
        let instance = id
            .strip_suffix(ID_SUFFIX)
            .and_then(|text| BASE64_URL_SAFE_NO_PAD.decode(text).ok())
            .and_then(|json| serde_json::from_slice(&json).ok());
        instance.ok_or_else(|| error!(NotFound, "there is no instance {}", quote_text(id)))
    }

    /// Fails with `Unsupported` unless the instance is a successful `SELECT *`.
    pub(super) fn into_selected_rows(self) -> Result<SelectedRows> {
        let Outcome::Rows(mut rows) = self.outcome else {
            bail!(
                Unsupported,
                "the instance has no rows to download, because it is not a successful SELECT"
            );
        };
        // The id is a client's input, and deserialization does not validate names.
        let table = &rows.target.table;
        rows.target.table = TableName::new(table.project(), table.table())?;
        Ok(rows)
    }
}
