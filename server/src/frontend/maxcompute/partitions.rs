//! Describes and lists partitions.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;
use tunnel_runtime::cpu;
use tunnel_table::{Add, Snapshot};
use tunnel_types::{PartitionValues, Result, TableName, Target, error, quote_text};

use super::context::MaxComputeContext;
use super::error::ApiResult;
use super::metadata::{FileTotals, parse_page_size};
use super::parameters::Parameters;
use super::request::{ApiRequest, load_table, require_partition, resolve_whole_partition};
use super::response::ApiResponse;
use super::xml::Element;
use crate::auth::Permission;

/// Represents NULL in a listing, as in MaxCompute's automatic partitions.
const NULL_VALUE: &str = "__NULL__";

/// The times of a partition, in seconds since the Unix epoch. Delta records none, so they are those
/// of its oldest and newest file, or else of the table's creation.
struct PartitionTimes {
    created_at: i64,
    modified_at: i64,
}

impl PartitionTimes {
    fn compute(snapshot: &Snapshot, files: &[Arc<Add>]) -> Self {
        let times = files.iter().map(|file| file.modification_time);
        let default_millis = snapshot.get_creation_time().unwrap_or_default();
        Self {
            created_at: times.clone().min().unwrap_or(default_millis) / 1000,
            modified_at: times.max().unwrap_or(default_millis) / 1000,
        }
    }
}

/// Describes the partition that `partition` names. The plain and the extended description are the same.
pub(super) async fn describe_partition(
    context: &MaxComputeContext,
    request: ApiRequest,
    name: &TableName,
) -> ApiResult<ApiResponse> {
    let table = load_table(&context.catalog, &request.caller, Permission::Read, name).await?;
    let target = request.parameters.parse_target(name)?;
    let target = resolve_whole_partition(target, table.snapshot.schema())?;
    require_partition(&table, &target)?;
    let document = cpu::spawn(move || {
        let snapshot = &table.snapshot;
        let files = snapshot.select_files(&target)?;
        let totals = FileTotals::compute(files.iter());
        let times = PartitionTimes::compute(snapshot, &files);
        let schema = json!({
            "createTime": times.created_at,
            "lastDDLTime": times.modified_at,
            "lastModifiedTime": times.modified_at,
            "partitionSize": totals.size_bytes,
            "partitionRecordNum": totals.row_count,
            "IsArchived": false,
            "IsExstore": false,
            "LifeCycle": snapshot.get_lifecycle_days().map_or(-1, i64::from),
            "PhysicalSize": totals.size_bytes,
            "FileNum": totals.file_count,
        });
        Ok(Element::new("Partition").with_field("Schema", schema))
    });
    Ok(document.await?.into_response())
}

/// Returns one page of the partitions that `partition` selects.
pub(super) async fn list_partitions(
    context: &MaxComputeContext,
    request: ApiRequest,
    name: &TableName,
) -> ApiResult<ApiResponse> {
    let table = load_table(&context.catalog, &request.caller, Permission::Read, name).await?;
    let parameters = request.parameters;
    let target = parameters.parse_target(name)?;
    let target = target.resolve(table.snapshot.schema())?;
    let document = cpu::spawn(move || build_page(&table.snapshot, &target, &parameters)).await?;
    Ok(document.into_response())
}

fn build_page(snapshot: &Snapshot, target: &Target, parameters: &Parameters) -> Result<Element> {
    // The Java SDK's listing of names expects them all in one response.
    let is_paged = parameters.contains("expectmarker") || parameters.contains("maxitems");
    let page_size = parse_page_size(parameters)?;
    let parse_marker = |text| {
        serde_json::from_str::<PartitionValues>(text)
            .map_err(|_| error!(Invalid, "{} is not a valid `marker`", quote_text(text)))
    };
    let marker = parameters.get_text("marker").map(parse_marker);

    let mut partitions = Vec::from_iter(group_files(snapshot, target)?);
    let is_reversed = parameters.is_enabled("reverse");
    if let Some(marker) = marker.transpose()? {
        partitions.retain(|(values, _)| *values != marker && (*values < marker) == is_reversed);
    }
    if is_reversed {
        partitions.reverse();
    }
    let mut next_marker = String::new();
    if is_paged && partitions.len() > page_size {
        partitions.truncate(page_size);
        next_marker = json!(partitions[page_size - 1].0).to_string();
    }
    let elements = partitions
        .iter()
        .map(|(values, files)| build_partition_element(snapshot, values, files));
    Ok(Element::new("Partitions")
        .with_field("Marker", next_marker)
        .with_field("MaxItems", page_size)
        .with_children(elements))
}

/// Returns the files of each partition of `target`. An unpartitioned table has no partition.
fn group_files(
    snapshot: &Snapshot,
    target: &Target,
) -> Result<BTreeMap<PartitionValues, Vec<Arc<Add>>>> {
    let mut partitions = BTreeMap::<_, Vec<_>>::new();
    if snapshot.schema().partition_columns.is_empty() {
        return Ok(partitions);
    }
    for values in snapshot.select_declared_partitions(target) {
        partitions.entry(values).or_default();
    }
    for file in snapshot.select_files(target)? {
        let values = snapshot.parse_partition(&file)?;
        partitions.entry(values).or_default().push(file);
    }
    Ok(partitions)
}

fn build_partition_element(
    snapshot: &Snapshot,
    values: &PartitionValues,
    files: &[Arc<Add>],
) -> Element {
    let texts = values
        .iter()
        .map(|value| value.as_deref().unwrap_or(NULL_VALUE));
    let terms = snapshot.schema().partition_columns.iter().zip(texts);
    let columns = terms.clone().map(|(name, value)| {
        Element::new("Column")
            .with_attribute("Name", name)
            .with_attribute("Value", value)
    });
    let names: Vec<_> = terms
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    let totals = FileTotals::compute(files.iter());
    let times = PartitionTimes::compute(snapshot, files);
    Element::new("Partition")
        .with_field("Name", names.join("/"))
        .with_children(columns)
        .with_field("CreationTime", times.created_at)
        .with_field("LastDDLTime", times.modified_at)
        .with_field("LastModifiedTime", times.modified_at)
        .with_field("PartitionSize", totals.size_bytes)
        .with_field("PartitionRecordCount", totals.row_count)
}
