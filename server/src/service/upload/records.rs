//! The stored records of an upload session. Their serialized names are part of the store format.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tunnel_codec::Layout;
use tunnel_table::merge::MergeCounts;
use tunnel_table::schema_change::WriteSchema;
use tunnel_table::upsert::{Segment, list_key_properties};
use tunnel_table::{Add, ChangeKind, FileSchema, Location, PhysicalSchema, Snapshot};
use tunnel_types::{
    BlockId, Error, PrimaryKey, Result, Schema, SchemaMode, SessionId, Target, UpsertSpec,
    WriteMode, error,
};

use super::channel_commit::ChannelCommit;
use super::constraints::{
    ConstraintChecker, RowConstraint, covers_constraints, list_row_constraints,
};
use super::load_commit::LoadCommit;
use super::order_digest::OrderDigest;

/// The attempt number that a commit takes for each of its blocks.
pub(super) type SelectedAttempts = BTreeMap<BlockId, u32>;

/// The parameters with which a session was created.
#[derive(Debug, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub(crate) struct SessionRecord {
    pub(crate) target: Target,
    pub(crate) schema: Schema,
    /// How the staged files identify the columns of `schema`.
    #[serde(default, skip_serializing_if = "PhysicalSchema::is_identity")]
    pub(crate) physical_schema: Arc<PhysicalSchema>,
    #[serde(alias = "upsert_mode")]
    pub(crate) mode: WriteMode,
    pub(crate) label: Option<String>,
    /// Where files are staged: the table's location when the session was created.
    pub(crate) location: Location,
    /// The id of the table that the commit creates, if it creates one.
    #[serde(rename = "creates")]
    pub(crate) new_table_id: Option<String>,
    pub(super) existing_partitions_only: bool,
    /// Milliseconds since the Unix epoch.
    pub(super) created_at: i64,
    /// The name of the caller that created the session. Empty in records of earlier releases.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) user: String,
    /// The table's version when the session was created. Its commit has a later one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) base_version: Option<u64>,
    /// What the commit does to the schema of an existing table.
    #[serde(default, skip_serializing_if = "SchemaMode::is_default")]
    pub(crate) schema_mode: SchemaMode,
    /// The table's schema at `base_version`, if `schema` is an evolution of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) evolved_from: Option<FileSchema>,
    /// The table's constraints at `base_version`, which every block is checked against.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) constraints: Vec<RowConstraint>,
    /// The table's key at `base_version`, or the one that the commit declares for a new table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) primary_key: Option<PrimaryKey>,
    /// Set if the commit merges the rows by key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) upsert: Option<UpsertSpec>,
}

/// An earlier release would ignore `upsert` and append the rows. It rejects a record without `mode`,
/// so an upsert stores that field under another name.
impl Serialize for SessionRecord {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.upsert.is_none() {
            return Self::serialize(self, serializer);
        }
        let mut fields =
            Self::serialize(self, serde_json::value::Serializer).map_err(S::Error::custom)?;
        let mode = fields
            .as_object_mut()
            .and_then(|fields| fields.remove("mode"));
        fields["upsert_mode"] = mode.into();
        fields.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for SessionRecord {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize(deserializer)
    }
}

impl SessionRecord {
    /// Returns the part of `schema` that the staged data files have.
    pub(super) fn get_written_schema(&self) -> Cow<'_, Schema> {
        match &self.upsert {
            Some(spec) => Cow::Owned(spec.build_file_schema(&self.schema)),
            None => Cow::Borrowed(&self.schema),
        }
    }

    /// Builds the layout of the batches that clients send.
    pub(crate) fn build_batch_layout(&self) -> Result<Arc<Layout>> {
        Layout::for_upload(&self.target, &self.schema, self.upsert.as_ref())
    }

    /// See [`UpsertSpec::is_split_by_server`].
    pub(crate) fn is_split_by_server(&self) -> bool {
        let upsert = self.upsert.as_ref();
        upsert.is_some_and(|spec| spec.is_split_by_server(&self.schema, &self.target))
    }

    /// Whether each manifest stores a digest. Files that the server split lack some of the rows, so
    /// theirs cannot be computed later.
    pub(super) fn needs_digest(&self) -> bool {
        self.label.is_some() || self.is_split_by_server()
    }

    /// Fails with `Unsupported` if a constraint reads a column that the session does not write.
    pub(super) fn build_constraint_checker(&self) -> Result<ConstraintChecker> {
        ConstraintChecker::new(&self.constraints, &self.get_written_schema(), &self.target)
    }

    /// Returns whether the commit may remove rows.
    pub(crate) fn get_change_kind(&self) -> ChangeKind {
        match self.upsert {
            Some(_) => ChangeKind::RemovesRows,
            None => ChangeKind::from_write_mode(self.mode),
        }
    }

    /// Returns whether `snapshot` has the key and the ordering column that the session started with.
    pub(crate) fn matches_primary_key(&self, snapshot: &Snapshot) -> bool {
        snapshot
            .get_primary_key()
            .is_ok_and(|key| key == self.primary_key)
    }

    /// Returns whether the verified rows satisfy every constraint of `snapshot`.
    pub(crate) fn covers_constraints(&self, snapshot: &Snapshot) -> bool {
        covers_constraints(&self.constraints, snapshot)
    }

    /// Makes rows be verified against the constraints of `snapshot`. Fails like
    /// [`Self::build_constraint_checker`].
    pub(crate) fn replace_constraints(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.constraints = list_row_constraints(snapshot);
        self.build_constraint_checker().map(drop)
    }

    /// Returns whether the rows of both writes are verified and stored in the same way.
    pub(crate) fn can_share_files(&self, other: &Self) -> bool {
        self.target == other.target
            && self.schema == other.schema
            && self.physical_schema == other.physical_schema
            && self.constraints == other.constraints
            && self.primary_key == other.primary_key
            && self.upsert == other.upsert
    }

    /// Returns the properties of the table that the commit creates.
    pub(super) fn list_new_table_properties(&self) -> Vec<(String, Option<String>)> {
        let key = self.primary_key.as_ref();
        key.map_or_default(|key| list_key_properties(key, &[]))
    }

    pub(crate) fn as_write_schema(&self) -> WriteSchema<'_> {
        WriteSchema {
            mode: self.schema_mode,
            schema: &self.schema,
            physical_schema: &self.physical_schema,
            base_version: self.base_version.unwrap_or(0),
            evolved_from: self.evolved_from.as_ref(),
        }
    }
}

/// The contents of one attempt at a block. Storing it seals the attempt: its files are durable.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct AttemptManifest {
    #[serde(rename = "rows")]
    pub(super) row_count: u64,
    /// The CRC in the stream's trailer.
    pub(super) crc: u32,
    /// The digest of the rows, if the session [needs one](SessionRecord::needs_digest).
    pub(super) digest: Option<u64>,
    /// Empty unless the session is an upsert with a label.
    #[serde(default, skip_serializing_if = "OrderDigest::is_empty")]
    pub(super) order_digest: OrderDigest,
    /// Whether this attempt supersedes earlier attempts that have different rows.
    #[serde(rename = "replaces")]
    pub(super) is_replacement: bool,
    /// Set if its rows conflict with another attempt's. A rejected attempt is ignored.
    #[serde(rename = "refused")]
    pub(super) is_rejected: bool,
    /// The client's description of the input.
    pub(super) source: String,
    pub(super) files: Vec<Add>,
    /// An upsert's deletes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) delete_files: Vec<Add>,
    /// The order of an upsert's rows in `files` and `delete_files`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) segments: Vec<Segment>,
    /// The number of the block's attempts that were sealed before this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) predecessor_count: Option<NonZeroUsize>,
    /// Equal in the blocks that one request and its retries appended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) request_hash: Option<u64>,
    /// Narrows [`UpsertSpec::update_columns`]. The files still have all of the session's columns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) update_columns: Option<Vec<String>>,
    /// Set once a vacuum has removed the files' paths and values, which leaves only their sizes.
    #[serde(default, rename = "erased", skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_erased: bool,
}

impl AttemptManifest {
    /// Iterates over the files of rows, and then over those of deletes.
    pub(super) fn list_all_files(&self) -> impl Iterator<Item = &Add> {
        self.files.iter().chain(&self.delete_files)
    }

    /// Drops the files' statistics, which an ended session no longer needs.
    pub(super) fn without_statistics(mut self) -> Self {
        for file in self.files.iter_mut().chain(&mut self.delete_files) {
            file.stats = None;
        }
        self
    }
}

/// Records that one of several workers has written all its blocks.
#[derive(Debug, Serialize, Deserialize, PartialEq)]
pub(super) struct ShardRecord {
    #[serde(rename = "shard")]
    pub(super) shard_index: u32,
    #[serde(rename = "shards")]
    pub(super) shard_count: u32,
    #[serde(rename = "blocks")]
    pub(super) block_ids: Vec<BlockId>,
    /// Identifies the common input and how it was split. It must be equal in all shards.
    #[serde(rename = "input")]
    pub(super) input_fingerprint: String,
}

impl ShardRecord {
    /// Returns whether both shards split the same input in the same way. The fingerprint's second
    /// line, a content hash, is absent from some stored records, and is compared only if both have it.
    pub(super) fn has_same_input(&self, other: &Self) -> bool {
        let (base, content_hash) = self.split_fingerprint();
        let (other_base, other_content_hash) = other.split_fingerprint();
        self.shard_count == other.shard_count
            && base == other_base
            && content_hash
                .zip(other_content_hash)
                .is_none_or(|(left, right)| left == right)
    }

    pub(super) fn has_content_hash(&self) -> bool {
        self.split_fingerprint().1.is_some()
    }

    fn split_fingerprint(&self) -> (&str, Option<&str>) {
        match self.input_fingerprint.split_once('\n') {
            Some((base, content_hash)) => (base, Some(content_hash)),
            None => (&self.input_fingerprint, None),
        }
    }
}

/// The state of the table when a commit was decided, which its caller could expect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct ReadState {
    pub(super) version: u64,
    /// A hash of the paths of the files that the commit would have overwritten.
    pub(super) overwritten_files_hash: u64,
}

/// How a session is to end. Commit, abort and expiry all create the same key, so exactly one wins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Decision {
    Commit {
        user: String,
        attempts: SelectedAttempts,
        /// `None` if the commit does not depend on it, and in the decisions of earlier releases.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        read_state: Option<ReadState>,
        /// The commit takes effect only as the version that follows this one.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        if_version: Option<u64>,
        /// The channel that the commit moves.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        channel: Option<ChannelCommit>,
        /// The load record that the commit replaces.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        load: Option<Box<LoadCommit>>,
    },
    Abort,
    Expire,
}

impl Decision {
    /// Returns the attempts of a decision to commit.
    pub(super) fn selected_attempts(&self) -> Option<&SelectedAttempts> {
        match self {
            Self::Commit { attempts, .. } => Some(attempts),
            Self::Abort | Self::Expire => None,
        }
    }

    /// Returns the change of a load record, if this is a decision to commit one.
    pub(super) fn get_load_commit(&self) -> Option<&LoadCommit> {
        match self {
            Self::Commit { load, .. } => load.as_deref(),
            Self::Abort | Self::Expire => None,
        }
    }

    /// Returns the attempt number that this decision commits for `block_id`.
    pub(super) fn get_selected_attempt(&self, block_id: BlockId) -> Option<u32> {
        self.selected_attempts()?.get(&block_id).copied()
    }
}

/// The result of a successful commit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CommitSummary {
    /// The table version that holds the rows.
    pub(crate) version: u64,
    #[serde(rename = "rows")]
    pub(crate) row_count: u64,
    #[serde(rename = "blocks")]
    pub(crate) block_count: u64,
    #[serde(rename = "bytes")]
    pub(crate) size_bytes: u64,
    /// Set if the table already had these rows under the session's label, so nothing was added.
    #[serde(rename = "duplicate")]
    pub(crate) is_duplicate: bool,
    /// Set if the session is an upsert.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) merge_counts: Option<MergeCounts>,
}

/// The result of carrying out a [`Decision`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Outcome {
    Committed(CommitSummary),
    Aborted,
    Expired,
    Failed(Error),
}

impl Outcome {
    /// Returns the summary if the session's own files were added to the table.
    pub(super) fn as_published(&self) -> Option<&CommitSummary> {
        match self {
            Self::Committed(summary) => (!summary.is_duplicate).then_some(summary),
            Self::Aborted | Self::Expired | Self::Failed(_) => None,
        }
    }

    /// Returns the error for a write to a session that ended with this outcome.
    pub(super) fn to_closed_error(&self, id: SessionId) -> Error {
        let state = match self {
            Self::Committed(summary) => format!("was committed as version {}", summary.version),
            Self::Aborted => "was aborted".into(),
            Self::Expired => "has expired".into(),
            Self::Failed(cause) => format!("has failed ({cause})"),
        };
        error!(
            Closed,
            "session {id} {state}; create a new session for further rows"
        )
    }

    /// Returns the reply to a commit of a session that ended with this outcome.
    pub(super) fn into_commit_result(self, id: SessionId) -> Result<CommitSummary> {
        match self {
            Self::Committed(summary) => Ok(summary),
            Self::Failed(cause) => Err(cause),
            Self::Aborted | Self::Expired => Err(self.to_closed_error(id)),
        }
    }
}

/// What the archive keeps of an ended session, besides its parameters.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct EndedSession {
    pub(super) decision: Decision,
    pub(super) outcome: Outcome,
    /// The manifests of the attempts that the decision selected.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) manifests: BTreeMap<BlockId, AttemptManifest>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) shards: Vec<ShardRecord>,
    /// Milliseconds since the Unix epoch.
    pub(super) last_write_at: i64,
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;

    use super::*;

    fn assert_round_trip<T: Serialize + DeserializeOwned>(json: &str) -> T {
        let record = serde_json::from_str(json).unwrap();
        assert_eq!(serde_json::to_string(&record).unwrap(), json);
        record
    }

    #[test]
    fn session_record_keeps_its_stored_form() {
        let record: SessionRecord = assert_round_trip(
            r#"{"target":{"table":{"project":"default","table":"sales"},"partition":[]},"schema":{"columns":[{"name":"id","type":"BIGINT","nullable":false},{"name":"city","type":"STRING","nullable":true}],"partition_columns":["city"]},"mode":"overwrite_all","label":"first","location":{"store":"home","folder":"default/sales-a6"},"creates":"a6","existing_partitions_only":false,"created_at":1798895493280}"#,
        );
        assert_eq!(record.mode, WriteMode::OverwriteAll);
        assert_eq!(record.new_table_id.as_deref(), Some("a6"));
    }

    #[test]
    fn upsert_record_lacks_the_field_that_earlier_releases_require() {
        let json = r#"{"target":{"table":{"project":"default","table":"t"},"partition":[]},"schema":{"columns":[],"partition_columns":[]},"mode":"overwrite","label":null,"location":{"store":"home","folder":"t"},"creates":null,"existing_partitions_only":false,"created_at":1,"upsert":{"key":["id"]}}"#;
        let record: SessionRecord = serde_json::from_str(json).unwrap();
        let fields = serde_json::to_value(&record).unwrap();
        assert_eq!(fields.get("mode"), None);
        let stored_record: SessionRecord = serde_json::from_value(fields).unwrap();
        assert_eq!(stored_record.mode, WriteMode::Overwrite);
        assert_eq!(stored_record.upsert, record.upsert);
    }

    #[test]
    fn attempt_manifest_keeps_its_stored_form() {
        let manifest: AttemptManifest = assert_round_trip(
            r#"{"rows":1,"crc":1817029724,"digest":6306337421746372018,"replaces":true,"refused":false,"source":"91c9","files":[{"path":"city=Porto/a.parquet","partitionValues":{"city":"Porto"},"size":449,"modificationTime":1798895493304,"dataChange":true,"stats":"{\"numRecords\":1}","tags":{"tunnel.footer":"358:bdf8ffa2"}}]}"#,
        );
        assert!(manifest.is_replacement);
        assert!(!manifest.is_rejected);
    }

    #[test]
    fn shard_record_keeps_its_stored_form() {
        let record: ShardRecord =
            assert_round_trip(r#"{"shard":1,"shards":3,"blocks":[4,5],"input":"ab"}"#);
        assert_eq!(record.shard_index, 1);
        assert_eq!(record.shard_count, 3);
    }

    #[test]
    fn decision_keeps_its_stored_form() {
        let decision: Decision =
            assert_round_trip(r#"{"commit":{"user":"local","attempts":{"0":2}}}"#);
        assert_eq!(decision.get_selected_attempt(BlockId(0)), Some(2));
        assert_round_trip::<Decision>(
            r#"{"commit":{"user":"local","attempts":{},"read_state":{"version":3,"overwritten_files_hash":9},"if_version":3}}"#,
        );
        assert!(matches!(assert_round_trip(r#""abort""#), Decision::Abort));
        assert!(matches!(assert_round_trip(r#""expire""#), Decision::Expire));
    }

    #[test]
    fn outcome_keeps_its_stored_form() {
        let summary = CommitSummary {
            version: 2,
            row_count: 7,
            block_count: 1,
            size_bytes: 449,
            is_duplicate: false,
            merge_counts: None,
        };
        for (json, expected) in [
            (
                r#"{"committed":{"version":2,"rows":7,"blocks":1,"bytes":449,"duplicate":false}}"#,
                Outcome::Committed(summary),
            ),
            (r#""aborted""#, Outcome::Aborted),
            (r#""expired""#, Outcome::Expired),
        ] {
            assert_eq!(assert_round_trip::<Outcome>(json), expected);
        }
        let failure = Outcome::Failed(error!(BadData, "reason"));
        assert_eq!(
            assert_round_trip::<Outcome>(r#"{"failed":{"kind":"bad-data","message":"reason"}}"#),
            failure
        );
    }
}
