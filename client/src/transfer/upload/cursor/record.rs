//! The load record of a cursor, and the rules that decide which source it belongs to.
//!
//! Names, hashes and serialized field names are stored formats. A query's text is stored only as a
//! hash, since it may contain a password.

use std::ops::Bound::{Included, Unbounded};

use serde::{Deserialize, Serialize};
use tunnel_database::{CursorRange, Selection, SourceIdentity};
use tunnel_types::{Error, ErrorKind, Result, escape_control_characters, quote_text};
use xxhash_rust::xxh3::xxh3_128;

use crate::load_records::LoadRecord;

const NAME_PREFIX: &str = "cursor:";
/// The length of the readable part of a derived name.
const MAX_NAME_STEM_CHARACTERS: usize = 64;

/// The source of a mark.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct StoredSource {
    /// `ENGINE://HOST:PORT`.
    address: String,
    database: String,
    /// `None` for a query.
    table: Option<String>,
    /// Covers the database, the table or the query, and the scope.
    relation_hash: String,
    server_id: Option<String>,
}

impl StoredSource {
    pub(super) fn new(identity: &SourceIdentity, selection: &Selection) -> Self {
        let host = identity.host.trim_end_matches('.').to_lowercase();
        let host = match host.as_str() {
            "127.0.0.1" | "::1" => "localhost",
            host => host,
        };
        Self {
            address: format!("{}://{host}:{}", identity.engine, identity.port),
            database: identity.database.clone(),
            table: matches!(selection, Selection::Table(_)).then(|| identity.relation.clone()),
            relation_hash: hash_fields(&[
                identity.engine,
                &identity.database,
                &identity.relation,
                &identity.scope,
            ]),
            server_id: identity.server_id.clone(),
        }
    }

    /// Returns the name of the source's record, unless the user chooses one.
    pub(super) fn derive_record_name(&self) -> String {
        let stem = self.table.as_deref().unwrap_or("query").chars();
        let stem: String = stem
            .filter(|character| character.is_alphanumeric() || "._".contains(*character))
            .take(MAX_NAME_STEM_CHARACTERS)
            .collect();
        let hash = hash_fields(&[&self.address, &self.relation_hash]);
        format!("{NAME_PREFIX}{stem}-{}", &hash[..16])
    }

    /// Returns whether both servers reported an identifier, and those differ.
    pub(super) fn has_other_server(&self, other: &Self) -> bool {
        let ids = self.server_id.as_ref().zip(other.server_id.as_ref());
        ids.is_some_and(|(id, other_id)| id != other_id)
    }

    /// Returns whether `other` may have the same rows. A clone of a server keeps its identifier, so
    /// nothing proves that it does.
    pub(super) fn may_equal(&self, other: &Self) -> bool {
        self.has_same_relation(other) && !self.has_other_server(other)
    }

    pub(super) fn has_same_relation(&self, other: &Self) -> bool {
        self.relation_hash == other.relation_hash
    }

    pub(super) fn has_same_address(&self, other: &Self) -> bool {
        self.address == other.address
    }

    pub(super) fn describe(&self) -> String {
        let relation = self.table.as_deref().unwrap_or("a query");
        let text = format!("{relation} at {}/{}", self.address, self.database);
        escape_control_characters(&text).into()
    }
}

fn hash_fields(fields: &[&str]) -> String {
    // No field can contain NUL.
    format!("{:032x}", xxh3_128(fields.join("\0").as_bytes()))
}

/// Returns the record name for the parameter `cursor_name`, in which the prefix is optional.
pub(super) fn qualify_record_name(name: &str) -> String {
    let stem = name.strip_prefix(NAME_PREFIX).unwrap_or(name);
    format!("{NAME_PREFIX}{stem}")
}

/// The number of rows that an append saw from `start` to its mark, inclusive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct CountedRange {
    pub(super) start: Option<String>,
    pub(super) row_count: u64,
}

/// The number of rows below `end`, from the `end` of the previous interval on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct CountedInterval {
    pub(super) end: String,
    pub(super) row_count: u64,
}

/// Describes the range of values whose hashes an append stores as the record's files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct StoredWindow {
    /// The type of the hashed values.
    pub(super) column_type: String,
    /// The rows below the window, in ascending order. The window starts where the last one ends.
    pub(super) intervals: Vec<CountedInterval>,
}

impl StoredWindow {
    /// Returns the range from the start of the window to `mark`.
    pub(super) fn build_range(&self, column_index: usize, mark: &str) -> CursorRange {
        let last_interval = self.intervals.last();
        let lower = last_interval.map_or(Unbounded, |interval| Included(interval.end.clone()));
        CursorRange::new(column_index, lower, Included(mark.into()))
    }
}

/// The value of a cursor's load record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct StoredCursor {
    pub(super) source: StoredSource,
    pub(super) column: String,
    /// `None` until a row with a value is loaded.
    pub(super) mark: Option<String>,
    /// `None` for an upsert.
    pub(super) appended_range: Option<CountedRange>,
    /// `None` for an upsert, and for an append with a lookback of 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) window: Option<StoredWindow>,
}

impl StoredCursor {
    /// Returns `None` if `record` does not exist.
    pub(super) fn from_record(record: &LoadRecord) -> Result<Option<Self>> {
        if record.version.is_none() {
            return Ok(None);
        }
        serde_json::from_str(&record.value).map_err(|cause| {
            let context = format!(
                "the load record {} is not a cursor; pass another `cursor_name`",
                quote_text(&record.name)
            );
            Error::from_source(ErrorKind::Invalid, context, cause)
        })
    }

    pub(super) fn encode(&self) -> Result<String> {
        serde_json::to_string(self).map_err(|cause| {
            Error::from_source(ErrorKind::Internal, "cannot serialize a cursor", cause)
        })
    }
}

/// What a load record says about a cursor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CursorDescription {
    /// The table or query and its database, with no user or password.
    pub source: String,
    /// The cursor column.
    pub column: String,
    /// The high-water mark, unless no row with a value has been loaded.
    pub value: Option<String>,
}

/// Interprets the [value](LoadRecord::value) of a load record. Returns `None` if it is not a cursor.
pub fn describe_cursor(record_value: &str) -> Option<CursorDescription> {
    let cursor: StoredCursor = serde_json::from_str(record_value).ok()?;
    Some(CursorDescription {
        source: cursor.source.describe(),
        column: cursor.column,
        value: cursor.mark,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_source(modify: impl FnOnce(&mut SourceIdentity)) -> StoredSource {
        let mut identity = SourceIdentity {
            engine: "postgres",
            host: "localhost".into(),
            port: 5432,
            database: "shop".into(),
            relation: "public.orders".into(),
            server_id: Some("1".into()),
            scope: String::new(),
        };
        modify(&mut identity);
        StoredSource::new(&identity, &Selection::Table("orders".into()))
    }

    #[test]
    fn name_changes_with_every_part_of_the_source_but_its_notation() {
        let name = build_source(|_| {}).derive_record_name();
        for host in ["LocalHost.", "127.0.0.1", "::1"] {
            let source = build_source(|identity| identity.host = host.into());
            assert_eq!(source.derive_record_name(), name);
        }
        for source in [
            build_source(|identity| identity.host = "127.0.0.2".into()),
            build_source(|identity| identity.port = 5433),
            build_source(|identity| identity.database = "other".into()),
            build_source(|identity| identity.relation = "public.or ders".into()),
            build_source(|identity| identity.scope = "tenant".into()),
        ] {
            assert_ne!(source.derive_record_name(), name);
        }
    }

    #[test]
    fn only_a_known_other_server_rules_out_a_move() {
        let source = build_source(|_| {});
        assert!(source.may_equal(&build_source(|identity| identity.port = 6432)));
        assert!(source.may_equal(&build_source(|identity| identity.server_id = None)));
        let other = build_source(|identity| identity.server_id = Some("2".into()));
        assert!(!source.may_equal(&other));
    }

    #[test]
    fn stored_value_round_trips_unchanged() {
        let text = concat!(
            r#"{"source":{"address":"mysql://h:1","database":"d","table":null,"#,
            r#""relation_hash":"ab","server_id":"1"},"column":"id","mark":"9","#,
            r#""appended_range":{"start":"3","row_count":7}}"#
        );
        let cursor: StoredCursor = serde_json::from_str(text).unwrap();
        assert_eq!(cursor.encode().unwrap(), text);
        let window = r#""window":{"column_type":"INT","intervals":[{"end":"2","row_count":1}]}"#;
        let text_with_window = format!("{},{window}}}", &text[..text.len() - 1]);
        let cursor: StoredCursor = serde_json::from_str(&text_with_window).unwrap();
        assert_eq!(cursor.encode().unwrap(), text_with_window);
        let description = describe_cursor(text).unwrap();
        assert_eq!(description.source, "a query at mysql://h:1/d");
        assert_eq!(describe_cursor(""), None);
    }
}
