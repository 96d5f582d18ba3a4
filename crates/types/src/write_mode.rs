//! Whether an upload appends to a table or replaces rows in it.

use serde::{Deserialize, Serialize};

/// Determines which existing rows a commit removes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WriteMode {
    /// Keeps all existing rows.
    #[default]
    Append,
    /// Replaces an unpartitioned table, or the partitions that the target selects.
    Overwrite,
    /// Replaces the partitions for which the upload has rows.
    OverwriteDynamic,
    /// Replaces the whole table.
    OverwriteAll,
}

impl WriteMode {
    /// Every mode.
    pub const ALL: [Self; 4] = [
        Self::Append,
        Self::Overwrite,
        Self::OverwriteDynamic,
        Self::OverwriteAll,
    ];

    /// Returns the serialized name, such as `overwrite_dynamic`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Append => "append",
            Self::Overwrite => "overwrite",
            Self::OverwriteDynamic => "overwrite_dynamic",
            Self::OverwriteAll => "overwrite_all",
        }
    }

    /// Returns whether a commit in this mode may remove existing rows.
    pub fn is_overwrite(self) -> bool {
        match self {
            Self::Append => false,
            Self::Overwrite | Self::OverwriteDynamic | Self::OverwriteAll => true,
        }
    }

    /// Returns the number that represents this mode in a label's hash.
    ///
    /// The hashes are stored in Delta logs, so these numbers must never change.
    pub fn label_hash_code(self) -> u8 {
        match self {
            Self::Append => 0,
            Self::Overwrite => 1,
            Self::OverwriteDynamic => 2,
            Self::OverwriteAll => 3,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_names_and_hash_codes_are_stable() {
        for (mode, name, code) in [
            (WriteMode::Append, "append", 0),
            (WriteMode::Overwrite, "overwrite", 1),
            (WriteMode::OverwriteDynamic, "overwrite_dynamic", 2),
            (WriteMode::OverwriteAll, "overwrite_all", 3),
        ] {
            assert_eq!(mode.name(), name);
            assert_eq!(serde_json::to_value(mode).unwrap(), name);
            assert_eq!(mode.label_hash_code(), code);
        }
    }
}
