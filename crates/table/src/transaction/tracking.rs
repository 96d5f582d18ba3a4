//! What row tracking and in-commit timestamps add to a log entry.

use std::sync::Arc;

use delta_kernel::ROW_TRACKING_INITIAL_HIGH_WATER_MARK;
use delta_kernel::table_features::TableFeature;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tunnel_types::{Error, ErrorKind, Result, error};

use crate::delta::actions::{Action, CommitInfo, DomainMetadata, Metadata};
use crate::delta::definition::TableDefinition;
use crate::delta::log::Log;
use crate::delta::properties::{
    TIMESTAMPS_START_TIME_PROPERTY, TIMESTAMPS_START_VERSION_PROPERTY, is_property_enabled,
};
use crate::delta::snapshot::Snapshot;

/// The domain that holds a [`RowTracking`].
const ROW_TRACKING_DOMAIN: &str = "delta.rowTracking";
const SUSPENDED_PROPERTY: &str = "delta.rowTrackingSuspended";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RowTracking {
    /// The highest row id that was ever assigned.
    row_id_high_water_mark: i64,
}

/// If the table supports row tracking, assigns row ids to the files that `actions` add and that have
/// none, and appends the action that records the highest id.
pub(super) fn assign_row_ids(
    definition: &TableDefinition,
    read_snapshot: Option<&Snapshot>,
    version: u64,
    actions: &mut Vec<Action>,
) -> Result<()> {
    if !definition.is_feature_supported(&TableFeature::RowTracking)
        || is_property_enabled(&definition.metadata, SUSPENDED_PROPERTY)
    {
        return Ok(());
    }
    let domain = read_snapshot.and_then(|snapshot| snapshot.find_domain(ROW_TRACKING_DOMAIN));
    let previous_id = match domain.map(serde_json::from_str::<RowTracking>) {
        Some(Ok(tracking)) => tracking.row_id_high_water_mark,
        Some(Err(cause)) => {
            let context = "the table's row tracking metadata is invalid";
            return Err(Error::from_source(ErrorKind::Damaged, context, cause));
        }
        None => ROW_TRACKING_INITIAL_HIGH_WATER_MARK,
    };
    let mut last_id = previous_id;
    let added_files = actions.iter_mut().filter_map(|action| action.add.as_mut());
    for file in added_files.filter(|file| file.base_row_id.is_none()) {
        let row_count = file.parse_row_count().ok_or_else(|| {
            error!(
                Unsupported,
                "the table has row tracking, so the file {} cannot be added without a row count in its statistics",
                file.path
            )
        })?;
        let file = Arc::make_mut(file);
        file.base_row_id = Some(last_id.saturating_add(1));
        file.default_row_commit_version = Some(version as i64);
        last_id = last_id.saturating_add_unsigned(row_count);
    }
    if last_id != previous_id {
        let tracking = RowTracking {
            row_id_high_water_mark: last_id,
        };
        actions.push(Action::from(DomainMetadata {
            domain: ROW_TRACKING_DOMAIN.into(),
            configuration: json!(tracking).to_string(),
            removed: false,
        }));
    }
    Ok(())
}

/// Assigns `commit_info` an in-commit timestamp that is later than that of `read_snapshot`.
///
/// If the entry is the first with one in an existing table, this returns the metadata that says so.
pub(super) async fn assign_in_commit_timestamp(
    log: &Log,
    definition: &TableDefinition,
    read_snapshot: Option<&Snapshot>,
    commit_info: &mut CommitInfo,
) -> Result<Option<Metadata>> {
    if !definition.is_feature_enabled(&TableFeature::InCommitTimestamp) {
        return Ok(None);
    }
    let mut timestamp = log.environment().now_millis();
    if let Some(snapshot) = read_snapshot
        && let Some(previous_timestamp) = load_commit_timestamp(log, snapshot).await?
    {
        timestamp = timestamp.max(previous_timestamp.saturating_add(1));
    }
    commit_info.set_in_commit_timestamp(timestamp);
    let Some(snapshot) = read_snapshot.filter(|snapshot| !snapshot.has_in_commit_timestamps())
    else {
        return Ok(None);
    };
    let version = snapshot.version() + 1;
    let mut metadata = definition.metadata.clone();
    metadata.set_property(
        TIMESTAMPS_START_VERSION_PROPERTY,
        Some(&version.to_string()),
    );
    metadata.set_property(TIMESTAMPS_START_TIME_PROPERTY, Some(&timestamp.to_string()));
    Ok(Some(metadata))
}

/// Returns the time of the snapshot's last entry, unless a cleanup has deleted that entry.
async fn load_commit_timestamp(log: &Log, snapshot: &Snapshot) -> Result<Option<i64>> {
    let version = snapshot.version();
    if !snapshot.has_in_commit_timestamps() {
        let listing = log.list_versions(version).await?;
        return Ok(listing.entries.get(&version).copied());
    }
    if let Some(timestamp) = snapshot.in_commit_timestamp() {
        return Ok(Some(timestamp));
    }
    let actions = log.read_entry(version).await?.unwrap_or_default();
    let mut commit_infos = actions.iter().flat_map(|action| &action.commit_info);
    Ok(commit_infos.find_map(|info| info.get_in_commit_timestamp()))
}
