//! What a snapshot's protocol, properties and schema allow.

use std::collections::BTreeMap;
use std::sync::Arc;

use delta_kernel::table_features::TableFeature;
use tunnel_types::evolution::is_widening;
use tunnel_types::{PrimaryKey, Result, Schema, Type};

use super::column_references::{CLUSTERING_DOMAIN, check_column_references};
use super::constraints::{Constraint, check_insertable, check_rewritable, list_constraints};
use super::physical_schema::PhysicalSchema;
use super::primary_key::{check_key_columns, parse_primary_key};
use super::properties::{
    AUTO_COMPACT_PROPERTY, TIMESTAMPS_START_VERSION_PROPERTY, is_property_enabled,
};
use super::protocol::{ChangeKind, get_required_protocol};
use super::schema_update::replace_schema;
use super::snapshot::Snapshot;

impl Snapshot {
    /// The table property that records MaxCompute's `LIFECYCLE`, which has no effect.
    pub const LIFECYCLE_PROPERTY: &str = "tunnel.lifecycle";

    /// Returns the value of [`Self::LIFECYCLE_PROPERTY`], if it is a number of days.
    pub fn get_lifecycle_days(&self) -> Option<u32> {
        let text = self.metadata().get_property(Self::LIFECYCLE_PROPERTY)?;
        text.parse().ok()
    }

    /// Returns when the table was created, in milliseconds since the Unix epoch, if that is recorded.
    pub fn get_creation_time(&self) -> Option<i64> {
        self.metadata().created_time
    }

    /// Returns whether the boolean table property `name` is true.
    pub fn is_property_enabled(&self, name: &str) -> bool {
        is_property_enabled(self.metadata(), name)
    }

    /// Returns the value of `delta.autoOptimize.autoCompact`, if the table sets it.
    pub fn get_auto_compact(&self) -> Option<bool> {
        let value = self.metadata().get_property(AUTO_COMPACT_PROPERTY);
        value.map(|_| self.is_property_enabled(AUTO_COMPACT_PROPERTY))
    }

    /// Returns the table's properties.
    pub fn properties(&self) -> BTreeMap<String, String> {
        self.metadata().list_properties().collect()
    }

    /// Returns the table's effective primary key, if it has one.
    ///
    /// # Errors
    ///
    /// Returns `Invalid` if another engine has removed or retyped a column that the key names.
    pub fn get_primary_key(&self) -> Result<Option<PrimaryKey>> {
        parse_primary_key(self.definition())
    }

    /// Returns the CHECK constraints and invariants that every new row must satisfy.
    pub fn list_constraints(&self) -> Vec<Constraint> {
        list_constraints(self.metadata())
    }

    /// Returns whether `delta.enableDeletionVectors` is in effect.
    pub fn are_deletion_vectors_enabled(&self) -> bool {
        self.definition()
            .is_feature_enabled(&TableFeature::DeletionVectors)
    }

    /// Returns whether `delta.enableTypeWidening` is in effect.
    pub fn is_type_widening_enabled(&self) -> bool {
        self.definition()
            .is_feature_enabled(&TableFeature::TypeWidening)
    }

    /// Returns whether a column can change from `from_type` to `to_type` by type widening, so that
    /// no file is rewritten.
    pub fn can_widen_in_place(&self, from_type: &Type, to_type: &Type) -> bool {
        self.is_type_widening_enabled() && is_widening(from_type, to_type)
    }

    /// Returns whether a change to `schema` would raise the table's protocol.
    pub fn requires_protocol_upgrade(&self, schema: &Schema) -> bool {
        get_required_protocol(schema, Some(self.protocol())) != *self.protocol()
    }

    /// Returns the physical schema that the table would have after a change to `schema`.
    ///
    /// # Errors
    ///
    /// Returns an error of [`Transaction::set_schema`](crate::Transaction::set_schema).
    pub fn derive_physical_schema(&self, schema: &Schema) -> Result<Arc<PhysicalSchema>> {
        check_key_columns(self.definition(), schema)?;
        let definition = replace_schema(self.definition(), schema)?;
        let clustering = self.find_domain(CLUSTERING_DOMAIN);
        check_column_references(self.definition(), &definition, clustering)?;
        Ok(definition.physical_schema)
    }

    /// Returns whether each entry records its own commit time.
    pub fn has_in_commit_timestamps(&self) -> bool {
        self.definition()
            .is_feature_enabled(&TableFeature::InCommitTimestamp)
    }

    /// Returns the first version that records its commit time, if the table has that feature.
    pub fn get_in_commit_timestamp_start_version(&self) -> Option<u64> {
        let version = self
            .metadata()
            .get_property(TIMESTAMPS_START_VERSION_PROPERTY);
        let version = version.and_then(|text| text.parse().ok());
        self.has_in_commit_timestamps()
            .then(|| version.unwrap_or(0))
    }

    /// Returns whether the table forbids deleting its checkpoints individually.
    pub fn has_protected_checkpoints(&self) -> bool {
        self.definition()
            .is_feature_supported(&TableFeature::CheckpointProtection)
    }

    /// Checks that Tunnel can read the table's rows.
    ///
    /// # Errors
    ///
    /// Returns `Unsupported` if the table uses a reader feature or a type that Tunnel lacks, and
    /// `Damaged` if its protocol or metadata is invalid.
    pub fn check_readable(&self) -> Result<()> {
        self.definition().check_readable()
    }

    /// Checks that Tunnel interprets the whole log correctly, as moving or deleting files requires.
    ///
    /// # Errors
    ///
    /// Returns `Unsupported` if the table uses a reader or writer feature that Tunnel lacks.
    pub fn check_features(&self) -> Result<()> {
        self.definition().check_features()
    }

    /// Checks that Tunnel may commit `change` to the table.
    ///
    /// # Errors
    ///
    /// Returns `Unsupported` if the table uses a feature that Tunnel lacks, or if it is append-only
    /// and `change` may remove rows.
    pub fn check_writable(&self, change: ChangeKind) -> Result<()> {
        self.definition().check_writable(change)
    }

    /// Checks that Tunnel may write the table's existing rows to new files.
    pub(crate) fn check_rewritable(&self) -> Result<()> {
        check_rewritable(self.metadata())
    }

    /// Checks that Tunnel may add new rows, provided that they satisfy [`Self::list_constraints`].
    ///
    /// # Errors
    ///
    /// Returns `Unsupported` if a column is generated, is an identity column, has a default, or has
    /// NOT NULL or `void` inside a nested type.
    pub fn check_insertable(&self) -> Result<()> {
        check_insertable(self.metadata())
    }
}
