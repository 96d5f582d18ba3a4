//! The state of a load record, and how it is read from a snapshot.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tunnel_types::{Error, ErrorKind, Result, bail, quote_text};
use xxhash_rust::xxh3::xxh3_128;

use super::segment::Segment;
use crate::delta::actions::Txn;
use crate::delta::snapshot::{LOAD_RECORD_TXN_PREFIX, Snapshot};

/// The maximum length of a [`LoadName`].
const MAX_LOAD_NAME_BYTES: usize = 1024;
/// The maximum length of [`LoadRecord::value`].
pub const MAX_LOAD_VALUE_BYTES: usize = 8 << 10;
pub(super) const REVISION_TXN_PREFIX: &str = "tunnel/load-revision/";
pub(super) const OVERWRITE_TXN_ID: &str = "tunnel/load-overwrite";
pub(super) const OVERWRITE_ROWS_TXN_ID: &str = "tunnel/load-overwrite-rows";

/// The name of a load record, which is unique within its table.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LoadName(String);

impl LoadName {
    /// Validates `name`.
    ///
    /// # Errors
    ///
    /// Returns `Invalid` if it is empty or has a control character, or `Limit` if it is too long.
    pub fn parse(name: &str) -> Result<Self> {
        if name.len() > MAX_LOAD_NAME_BYTES {
            bail!(
                Limit,
                "the load record's name {} is {} bytes, but must be at most {MAX_LOAD_NAME_BYTES} bytes",
                quote_text(name),
                name.len()
            );
        }
        if name.is_empty() || name.contains(char::is_control) {
            bail!(
                Invalid,
                "the load record's name {} is empty or has a control character; use printable text",
                quote_text(name)
            );
        }
        Ok(Self(name.into()))
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn format_revision_txn_id(&self) -> String {
        format!("{REVISION_TXN_PREFIX}{:032x}", xxh3_128(self.0.as_bytes()))
    }

    pub(super) fn format_record_txn_prefix(&self) -> String {
        let hash = xxh3_128(self.0.as_bytes());
        format!("{LOAD_RECORD_TXN_PREFIX}{hash:032x}/")
    }
}

/// Writes the name in quotes, for messages.
impl fmt::Display for LoadName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", quote_text(&self.0))
    }
}

/// The content of a load record. Its serialized names are part of the store format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadRecord {
    /// Identifies the source.
    pub name: LoadName,
    /// Text that only clients interpret, such as a cursor.
    pub value: String,
    /// The list of loaded files, oldest first.
    pub segments: Vec<Segment>,
}

impl LoadRecord {
    pub(super) fn format_txn_id(&self) -> String {
        format!("{}{}", self.name.format_record_txn_prefix(), json!(self))
    }

    /// Returns the record that `txn` sets, if it sets one. Fails with `Damaged` if that is malformed.
    pub(crate) fn from_txn(txn: &Txn) -> Result<Option<Self>> {
        let suffix = txn.app_id.strip_prefix(LOAD_RECORD_TXN_PREFIX);
        let Some(suffix) = suffix.filter(|_| txn.version >= 0) else {
            return Ok(None);
        };
        let json = suffix.split_once('/').map_or("", |(_, json)| json);
        serde_json::from_str(json).map(Some).map_err(|cause| {
            let context = format!("the load record of version {} is invalid", txn.version);
            Error::from_source(ErrorKind::Damaged, context, cause)
        })
    }
}

/// A load record at one version of its table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadState {
    /// It has no value and no segments if it does not exist.
    pub record: LoadRecord,
    /// See [`get_load_revision`].
    pub revision: u64,
    /// The version that wrote the record, or `None` if it does not exist.
    pub version: Option<u64>,
    /// The last version after `version` that truncated or overwrote the whole table.
    pub overwritten_version: Option<u64>,
    /// Whether `overwritten_version` added rows, which may include input that the record lacks.
    pub has_overwrite_rows: bool,
}

impl LoadState {
    /// Returns the state of a record that has never existed.
    pub fn new(name: LoadName) -> Self {
        Self {
            record: LoadRecord {
                name,
                value: String::new(),
                segments: Vec::new(),
            },
            revision: 0,
            version: None,
            overwritten_version: None,
            has_overwrite_rows: false,
        }
    }
}

/// Returns the revision of the record `name`, which is 0 if it has never existed.
///
/// A revision is random, so it never recurs: not after a restore, and not in another table.
pub fn get_load_revision(snapshot: &Snapshot, name: &LoadName) -> u64 {
    let revision = snapshot.get_txn_version(&name.format_revision_txn_id());
    revision.map_or(0, i64::cast_unsigned)
}

/// Returns the state of the record `name`, whether or not it exists.
///
/// # Errors
///
/// Returns `Damaged` if the record is malformed.
pub fn get_load_state(snapshot: &Snapshot, name: &LoadName) -> Result<LoadState> {
    let state = parse_states(snapshot, &name.format_record_txn_prefix())?.pop();
    Ok(state.unwrap_or_else(|| LoadState {
        revision: get_load_revision(snapshot, name),
        ..LoadState::new(name.clone())
    }))
}

/// Returns the records of `snapshot`, in the order of their names.
///
/// # Errors
///
/// Returns `Damaged` if a record is malformed.
pub fn list_load_states(snapshot: &Snapshot) -> Result<Vec<LoadState>> {
    let mut states = parse_states(snapshot, LOAD_RECORD_TXN_PREFIX)?;
    states.sort_unstable_by(|left, right| left.record.name.cmp(&right.record.name));
    Ok(states)
}

pub(super) fn has_load_records(snapshot: &Snapshot) -> bool {
    let mut txns = snapshot.select_txns(LOAD_RECORD_TXN_PREFIX);
    txns.next().is_some()
}

fn parse_states(snapshot: &Snapshot, app_id_prefix: &str) -> Result<Vec<LoadState>> {
    let last_overwrite = snapshot.get_txn_version(OVERWRITE_TXN_ID);
    let has_overwrite_rows = snapshot.get_txn_version(OVERWRITE_ROWS_TXN_ID) == last_overwrite;
    let mut states = Vec::new();
    for txn in snapshot.select_txns(app_id_prefix) {
        if let Some(record) = LoadRecord::from_txn(txn)? {
            let overwritten_version = last_overwrite.filter(|&version| version > txn.version);
            states.push(LoadState {
                revision: get_load_revision(snapshot, &record.name),
                record,
                version: Some(txn.version.cast_unsigned()),
                overwritten_version: overwritten_version.map(i64::cast_unsigned),
                has_overwrite_rows: has_overwrite_rows && overwritten_version.is_some(),
            });
        }
    }
    Ok(states)
}
