//! The state of a table at one version: the result of replaying its log.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::Arc;

use tunnel_types::{PartitionValues, Result, Schema, Target};

use super::actions::{
    Action, Add, DomainMetadata, Fence, Metadata, Protocol, Remove, Txn, is_same_deletion_vector,
};
use super::anchor::Anchor;
use super::definition::TableDefinition;
use super::partition_txns::{collect_declared_partitions, hash_legacy_drop_txn, is_partition_txn};
use super::paths::{decode_path, get_file_name};
use super::physical_schema::PhysicalSchema;
use super::properties::parse_deleted_file_retention_millis;
use super::protocol::has_fence_feature;

/// The application id of the `txn` whose version is that of the last entry that followed a drop fence.
pub(crate) const UNDROP_TXN_ID: &str = "tunnel/undrop";
/// The application id of the `txn` whose version is a time, in milliseconds since the Unix epoch.
/// A vacuum has deleted the files of the tombstones up to it, which then expire.
pub(crate) const ERASED_TOMBSTONES_TXN_ID: &str = "tunnel/erased-tombstones";
/// The prefix of the `txn`s that refer to files of deleted keys. A negative version retires one.
pub(crate) const DELETED_KEYS_TXN_PREFIX: &str = "tunnel/deleted-keys/";
/// The prefix of the `txn`s that hold the state of channels. A negative version removes one.
pub(crate) const CHANNEL_TXN_PREFIX: &str = "tunnel/channel";
/// The prefix of the `txn`s that hold the state of load records. A negative version removes one.
const LOAD_TXN_PREFIX: &str = "tunnel/load-";
/// The prefix of those that hold a record's content, which may include the value of a row.
pub(crate) const LOAD_RECORD_TXN_PREFIX: &str = "tunnel/load-record/";
/// The prefix of the `txn`s that hold the offsets of streams without a channel.
pub const STREAM_TXN_PREFIX: &str = "tunnel/stream/";
/// Such a `txn` expires this long after its last update.
pub const STREAM_TXN_TTL_MILLIS: i64 = 2 * 3_600_000;
/// The prefix of the `txn`s of streams that have only one append, and so are far more numerous.
pub const FLUSH_TXN_PREFIX: &str = "tunnel/stream/flush-";
/// Such a `txn` expires after this long, which exceeds the retries of MaxCompute's clients.
const FLUSH_TXN_TTL_MILLIS: i64 = 20 * 60_000;
/// The prefix of the `txn`s of a [`CommitWindow`](crate::CommitWindow), which expire after
/// [`TXN_RETENTION_VERSIONS`].
pub(crate) const WINDOW_TXN_PREFIX: &str = "tunnel/upload/";
/// A snapshot has every `txn` of its last this many versions.
pub const TXN_RETENTION_VERSIONS: u64 = 100;

/// Data files, by key relative to the table's prefix.
pub type FileMap = HashMap<String, Arc<Add>>;

/// A table at one version.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    version: u64,
    definition: Arc<TableDefinition>,
    files: FileMap,
    /// By key relative to the table's prefix. A file has one for each deletion vector that it had.
    tombstones: HashMap<String, Vec<Arc<Remove>>>,
    /// By application id.
    txns: BTreeMap<String, Arc<Txn>>,
    /// By domain.
    domains: BTreeMap<String, Arc<DomainMetadata>>,
    fence: Option<Fence>,
    /// That of the last entry. A checkpoint has none.
    in_commit_timestamp: Option<i64>,
    /// The log file that was applied last.
    anchor: Option<Anchor>,
}

impl Snapshot {
    /// The version of the last entry that was applied.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The id in the table's metadata, which differs for a table that was dropped and created again.
    pub fn table_id(&self) -> &str {
        &self.metadata().id
    }

    /// The table's logical schema.
    pub fn schema(&self) -> &Schema {
        &self.definition.schema
    }

    /// How the columns of [`Self::schema`] are identified in data files and in `add` actions.
    pub fn physical_schema(&self) -> &Arc<PhysicalSchema> {
        &self.definition.physical_schema
    }

    /// The table's data files.
    pub fn files(&self) -> &FileMap {
        &self.files
    }

    /// The fence that ended the log, if any.
    pub fn fence(&self) -> Option<&Fence> {
        self.fence.as_ref()
    }

    pub(crate) fn definition(&self) -> &Arc<TableDefinition> {
        &self.definition
    }

    pub(crate) fn protocol(&self) -> &Protocol {
        &self.definition.protocol
    }

    pub(crate) fn metadata(&self) -> &Metadata {
        &self.definition.metadata
    }

    pub(crate) fn tombstones(&self) -> &HashMap<String, Vec<Arc<Remove>>> {
        &self.tombstones
    }

    pub(super) fn domains(&self) -> impl Iterator<Item = &Arc<DomainMetadata>> {
        self.domains.values()
    }

    /// Returns the configuration of the metadata domain `name`.
    pub(crate) fn find_domain(&self, name: &str) -> Option<&str> {
        Some(&self.domains.get(name)?.configuration)
    }

    pub(crate) fn in_commit_timestamp(&self) -> Option<i64> {
        self.in_commit_timestamp
    }

    /// Iterates over the decoded paths of the live files and of the tombstones.
    pub fn logged_paths(&self) -> impl Iterator<Item = &str> {
        let paths = self.files.keys().chain(self.tombstones.keys());
        paths.map(String::as_str)
    }

    pub(crate) fn anchor(&self) -> Option<&Anchor> {
        self.anchor.as_ref()
    }

    pub(super) fn set_anchor(&mut self, anchor: Anchor) {
        self.anchor = Some(anchor);
    }

    pub(crate) fn txns(&self) -> impl Iterator<Item = &Arc<Txn>> {
        self.txns.values()
    }

    /// Iterates over the `txn`s whose application id starts with `prefix`, in the order of those ids.
    pub(crate) fn select_txns(&self, prefix: &str) -> impl Iterator<Item = &Arc<Txn>> {
        let range = (Bound::Included(prefix), Bound::Unbounded);
        let txns = self.txns.range::<str, _>(range).map(|(_, txn)| txn);
        txns.take_while(move |txn| txn.app_id.starts_with(prefix))
    }

    /// Returns the number of files, tombstones and `txn`s.
    pub(super) fn count_actions(&self) -> u64 {
        (self.files.len() + self.tombstones.len() + self.txns.len()) as u64
    }

    /// Iterates over the `txn`s that a checkpoint needs. It omits expired ones, and those that mean
    /// the same as their absence, since their ids may hold the values of a partition.
    pub(super) fn list_effective_txns(&self, now_millis: i64) -> impl Iterator<Item = &Arc<Txn>> {
        self.txns().filter(move |txn| {
            let can_be_unset =
                is_partition_txn(txn) || txn.app_id.starts_with(DELETED_KEYS_TXN_PREFIX);
            (txn.version >= 0 || !can_be_unset) && !is_expired_txn(txn, self.version, now_millis)
        })
    }

    /// Returns this snapshot as `version`, without its files, tombstones, partitions and load records.
    pub(super) fn to_erased(&self, version: u64) -> Self {
        let mut txns = self.txns.clone();
        txns.retain(|id, txn| !is_partition_txn(txn) && !id.starts_with(LOAD_RECORD_TXN_PREFIX));
        Self {
            version,
            definition: self.definition.clone(),
            txns,
            domains: self.domains.clone(),
            ..Self::default()
        }
    }

    pub(super) fn remove_txn(&mut self, app_id: &str) {
        self.txns.remove(app_id);
    }

    /// Returns a predicate that selects the tombstones that are within the table's retention.
    ///
    /// Other engines' vacuum relies on those. If the retention is invalid, all are selected, except
    /// those that a vacuum has erased.
    pub(crate) fn build_tombstone_filter(
        &self,
        now_millis: i64,
    ) -> impl Fn(&Remove) -> bool + use<> {
        let retention_millis =
            parse_deleted_file_retention_millis(self.metadata()).unwrap_or(i64::MAX);
        let erased_millis = self.get_txn_version(ERASED_TOMBSTONES_TXN_ID);
        let retention_start_millis = now_millis
            .saturating_sub(retention_millis)
            .max(erased_millis.unwrap_or(i64::MIN));
        move |remove| remove.deletion_timestamp.unwrap_or(0) > retention_start_millis
    }

    /// Removes the tombstones and the `txn`s that expire by their age.
    pub(super) fn remove_expired_actions(&mut self, now_millis: i64) {
        self.txns
            .retain(|_, txn| !is_expired_txn(txn, self.version, now_millis));
        let is_retained = self.build_tombstone_filter(now_millis);
        self.tombstones.retain(|_, removes| {
            removes.retain(|remove| is_retained(remove));
            !removes.is_empty()
        });
    }

    /// Returns the version in the last `txn` action with `app_id`.
    pub fn get_txn_version(&self, app_id: &str) -> Option<i64> {
        self.txns.get(app_id).map(|txn| txn.version)
    }

    /// Returns the last version that undropped the table, if any did.
    pub fn get_undrop_version(&self) -> Option<u64> {
        self.get_txn_version(UNDROP_TXN_ID)?.try_into().ok()
    }

    /// Applies the actions of a log entry or a checkpoint. A failure leaves the snapshot unchanged.
    pub(crate) fn apply_actions(&mut self, version: u64, mut actions: Vec<Action>) -> Result<()> {
        let protocol = actions.iter_mut().find_map(|action| action.protocol.take());
        let metadata = actions.iter_mut().find_map(|action| action.metadata.take());
        // Only a protocol keeps other engines from writing past a fence, so a new one ends the fence.
        let keeps_fence = protocol.as_deref().is_none_or(has_fence_feature);
        if protocol.is_some() || metadata.is_some() {
            self.definition = Arc::new(TableDefinition::new(
                protocol.map_or_else(|| self.protocol().clone(), |protocol| *protocol),
                metadata.map_or_else(|| self.metadata().clone(), |metadata| *metadata),
            )?);
        }
        self.version = version;
        self.in_commit_timestamp = None;
        self.fence.take_if(|_| !keeps_fence);
        // An entry may remove a path and add it again, in either order, so removals go first.
        for remove in actions.iter_mut().filter_map(|action| action.remove.take()) {
            self.apply_remove(remove);
        }
        for action in actions {
            if let Some(add) = action.add {
                self.apply_add(add);
            }
            if let Some(txn) = action.txn.map(hash_legacy_drop_txn) {
                self.apply_txn(txn);
            }
            match action.domain_metadata {
                Some(domain) if domain.removed => self.domains.remove(&domain.domain),
                Some(domain) => self.domains.insert(domain.domain.clone(), domain),
                None => None,
            };
            if let Some(commit_info) = action.commit_info {
                self.in_commit_timestamp = commit_info.get_in_commit_timestamp();
                self.fence = commit_info.fence.or(self.fence.take());
            }
        }
        Ok(())
    }

    fn apply_txn(&mut self, txn: Arc<Txn>) {
        let has_prefix = |prefix| txn.app_id.starts_with(prefix);
        if txn.version < 0 && (has_prefix(CHANNEL_TXN_PREFIX) || has_prefix(LOAD_TXN_PREFIX)) {
            self.txns.remove(&txn.app_id);
        } else {
            self.txns.insert(txn.app_id.clone(), txn);
        }
    }

    /// A logical file is a path together with a deletion vector.
    fn apply_remove(&mut self, mut remove: Arc<Remove>) {
        let key = decode_path(&remove.path).into_owned();
        let is_removed = |vector| is_same_deletion_vector(vector, &remove.deletion_vector);
        if self
            .files
            .get(&key)
            .is_some_and(|file| is_removed(&file.deletion_vector))
        {
            self.files.remove(&key);
        }
        if remove.is_transient() {
            self.tombstones.remove(&key);
            return;
        }
        if remove.stats.is_some() || remove.tags.is_some() {
            let tombstone = Arc::make_mut(&mut remove);
            tombstone.stats = None;
            tombstone.tags = None;
        }
        let tombstones = self.tombstones.entry(key).or_default();
        tombstones
            .retain(|old| !is_same_deletion_vector(&old.deletion_vector, &remove.deletion_vector));
        tombstones.push(remove);
    }

    fn apply_add(&mut self, add: Arc<Add>) {
        let key = decode_path(&add.path).into_owned();
        if let Some(tombstones) = self.tombstones.get_mut(&key) {
            tombstones.retain(|remove| {
                !is_same_deletion_vector(&remove.deletion_vector, &add.deletion_vector)
            });
            if tombstones.is_empty() {
                self.tombstones.remove(&key);
            }
        }
        self.files.insert(key, add);
    }

    /// Returns the partition values of one of the table's files.
    ///
    /// # Errors
    ///
    /// Returns `Damaged` if a value does not have its column's type.
    pub fn parse_partition(&self, file: &Add) -> Result<PartitionValues> {
        file.parse_partition(self.schema(), self.physical_schema())
    }

    /// Returns the files in the partitions of `target`, which must be resolved.
    ///
    /// The order defines the row order of a scan. It is by file name, and so is independent of the
    /// order of the log's actions.
    ///
    /// # Errors
    ///
    /// Returns `Damaged` if a file has an invalid partition value.
    pub fn select_files(&self, target: &Target) -> Result<Vec<Arc<Add>>> {
        let mut selected = Vec::new();
        for (key, file) in &self.files {
            if target.partition.is_empty()
                || target.contains_partition(&self.parse_partition(file)?, self.schema())
            {
                let sort_key = (get_file_name(key), key);
                selected.push((sort_key, file));
            }
        }
        selected.sort_unstable_by_key(|(sort_key, _)| *sort_key);
        Ok(selected.into_iter().map(|(_, file)| file.clone()).collect())
    }

    /// Returns the partitions that have a file or are declared. An unpartitioned table has none.
    ///
    /// # Errors
    ///
    /// Returns `Damaged` if a file has an invalid partition value.
    pub fn list_partitions(&self) -> Result<BTreeSet<PartitionValues>> {
        let mut partitions =
            collect_partitions(self.files.values(), self.schema(), self.physical_schema())?;
        partitions.extend(self.list_declared_partitions());
        Ok(partitions)
    }

    /// Returns the partitions that exist even without a file.
    pub(crate) fn list_declared_partitions(&self) -> BTreeSet<PartitionValues> {
        collect_declared_partitions(self.txns(), self.schema())
    }

    /// Returns the partitions of `target`, which must be resolved, that exist even without a file.
    pub fn select_declared_partitions(&self, target: &Target) -> BTreeSet<PartitionValues> {
        let mut partitions = self.list_declared_partitions();
        partitions.retain(|partition| target.contains_partition(partition, self.schema()));
        partitions
    }

    /// Returns whether `target`, which must be resolved, has a file or a declared partition.
    ///
    /// # Errors
    ///
    /// Returns an error of [`Self::select_files`].
    pub fn has_partition(&self, target: &Target) -> Result<bool> {
        Ok(!self.select_files(target)?.is_empty()
            || !self.select_declared_partitions(target).is_empty())
    }

    /// Returns the number of partitions of `target`, which must be resolved.
    ///
    /// # Errors
    ///
    /// Returns an error of [`Self::list_partitions`].
    pub fn count_partitions(&self, target: &Target) -> Result<usize> {
        let mut partitions = self.list_partitions()?;
        partitions.retain(|partition| target.contains_partition(partition, self.schema()));
        Ok(partitions.len())
    }
}

fn is_expired_txn(txn: &Txn, snapshot_version: u64, now_millis: i64) -> bool {
    if txn.app_id.starts_with(WINDOW_TXN_PREFIX) {
        return txn.version.saturating_add_unsigned(TXN_RETENTION_VERSIONS)
            <= snapshot_version as i64;
    }
    let ttl_millis = match txn.app_id.starts_with(FLUSH_TXN_PREFIX) {
        true => FLUSH_TXN_TTL_MILLIS,
        false => STREAM_TXN_TTL_MILLIS,
    };
    let is_expired = |updated_millis| updated_millis < now_millis - ttl_millis;
    txn.app_id.starts_with(STREAM_TXN_PREFIX) && txn.last_updated.is_some_and(is_expired)
}

/// Returns the distinct partitions of `files`. An unpartitioned table has none.
fn collect_partitions<'a>(
    files: impl IntoIterator<Item = &'a Arc<Add>>,
    schema: &Schema,
    physical_schema: &PhysicalSchema,
) -> Result<BTreeSet<PartitionValues>> {
    if schema.partition_columns.is_empty() {
        return Ok(BTreeSet::new());
    }
    files
        .into_iter()
        .map(|file| file.parse_partition(schema, physical_schema))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_fixtures::{build_add, build_target};

    #[test]
    fn entry_may_remove_and_add_a_path_in_either_order() {
        let add = Action::from(build_add("a%20b"));
        let remove = Action::from(build_add("a%20b").to_remove(0));
        let mut snapshot = Snapshot::default();
        for actions in [vec![add.clone(), remove.clone()], vec![remove.clone(), add]] {
            snapshot.apply_actions(0, actions).unwrap();
            assert!(snapshot.files().contains_key("a b"));
            assert!(snapshot.tombstones().is_empty());
        }
        snapshot.apply_actions(1, vec![remove]).unwrap();
        assert!(snapshot.files().is_empty());
        assert!(snapshot.tombstones().contains_key("a b"));
    }

    #[test]
    fn transient_removal_leaves_no_tombstone() {
        let mut remove = build_add("a").to_remove(0);
        remove.mark_transient();
        let mut snapshot = Snapshot::default();
        for action in [Action::from(build_add("a")), remove.into()] {
            snapshot.apply_actions(0, vec![action]).unwrap();
        }
        assert_eq!(snapshot.count_actions(), 0);
    }

    #[test]
    fn offset_expires_only_without_a_channel() {
        let app_ids = [
            "tunnel/channel/a",
            "tunnel/stream/a",
            "tunnel/stream/flush-a",
        ];
        let actions = app_ids.map(|app_id| {
            Action::from(Txn {
                app_id: app_id.into(),
                version: 5,
                last_updated: Some(0),
            })
        });
        let mut snapshot = Snapshot::default();
        snapshot.apply_actions(0, actions.into()).unwrap();
        assert_eq!(
            snapshot.list_effective_txns(FLUSH_TXN_TTL_MILLIS).count(),
            3
        );
        assert_eq!(
            snapshot.list_effective_txns(STREAM_TXN_TTL_MILLIS).count(),
            2
        );
        assert_eq!(snapshot.list_effective_txns(i64::MAX).count(), 1);
        snapshot.remove_expired_actions(i64::MAX);
        assert!(snapshot.txns.keys().eq(["tunnel/channel/a"]));
    }

    #[test]
    fn invalid_entry_leaves_the_snapshot_unchanged() {
        let mut snapshot = Snapshot::default();
        let metadata = Metadata {
            schema_string: "{".into(),
            ..Metadata::default()
        };
        let actions = vec![build_add("a").into(), metadata.into()];
        assert!(snapshot.apply_actions(5, actions).is_err());
        assert_eq!(snapshot.version(), 0);
        assert!(snapshot.files().is_empty());
    }

    #[test]
    fn files_are_ordered_by_name_and_not_by_directory() {
        let mut snapshot = Snapshot::default();
        let actions = ["a/3", "c/1", "b/2", "a/2"].map(|path| build_add(path).into());
        snapshot.apply_actions(0, actions.into()).unwrap();
        let files = snapshot.select_files(&build_target(None)).unwrap();
        let paths: Vec<_> = files.iter().map(|file| &file.path).collect();
        assert_eq!(paths, ["c/1", "a/2", "b/2", "a/3"]);
    }
}
