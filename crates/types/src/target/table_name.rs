//! Validated table names.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::{Result, bail, quote_text};

pub(super) const DEFAULT_PROJECT: &str = "default";
const MAX_NAME_BYTES: usize = 128;

/// The lowercase name of a table and of its project. Both are safe to use as path components.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    project: String,
    table: String,
}

impl TableName {
    /// Validates both names and converts them to lowercase. An empty `project` means `default`.
    ///
    /// # Errors
    ///
    /// Returns `Invalid` unless each name is 1 to 128 ASCII letters, digits and underscores, and
    /// does not start with an underscore.
    pub fn new(project: &str, table: &str) -> Result<Self> {
        let project = match project {
            "" => DEFAULT_PROJECT,
            project => project,
        };
        Ok(Self {
            project: normalize_name(project, "project")?,
            table: normalize_name(table, "table")?,
        })
    }

    /// Returns the project's name.
    pub fn project(&self) -> &str {
        &self.project
    }

    /// Returns the table's name within its project.
    pub fn table(&self) -> &str {
        &self.table
    }
}

fn normalize_name(name: &str, object_kind: &str) -> Result<String> {
    let is_valid = (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.starts_with('_')
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if !is_valid {
        bail!(
            Invalid,
            "{} is not a valid {object_kind} name; use 1 to {MAX_NAME_BYTES} letters, digits and _, with no leading _",
            quote_text(name)
        );
    }
    Ok(name.to_ascii_lowercase())
}

impl Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.project, self.table)
    }
}
