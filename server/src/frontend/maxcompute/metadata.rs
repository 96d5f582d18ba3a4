//! Describes projects and tables.

use std::sync::Arc;

use serde_json::{Value, json};
use tunnel_maxcompute::describe_columns;
use tunnel_runtime::cpu;
use tunnel_table::{Add, Snapshot, Table};
use tunnel_types::{Result, TableName};

use super::context::MaxComputeContext;
use super::error::ApiResult;
use super::parameters::Parameters;
use super::request::{ApiRequest, load_table};
use super::response::{ApiResponse, set_header};
use super::xml::{Element, format_date};
use crate::auth::Permission;
use crate::service::stream::compute_schema_version;

/// The owner of everything, since only grants decide who may use a table.
const OWNER: &str = "tunnel";
const TABLE_TYPE: &str = "MANAGED_TABLE";
const MAX_PAGE_SIZE: usize = 1000;

/// The totals of some data files.
pub(super) struct FileTotals {
    pub(super) file_count: u64,
    pub(super) size_bytes: u64,
    /// -1 if a file has no statistics, which clients take as unknown.
    pub(super) row_count: i64,
}

impl FileTotals {
    pub(super) fn compute<'a>(files: impl Iterator<Item = &'a Arc<Add>> + Clone) -> Self {
        let row_counts = files.clone().map(|file| file.parse_live_row_count());
        let row_count = row_counts.sum::<Option<u64>>();
        Self {
            file_count: files.clone().count() as u64,
            size_bytes: files.map(|file| file.size).sum(),
            row_count: row_count.map_or(-1, u64::cast_signed),
        }
    }
}

/// Returns the number of items that one page of a listing may have.
pub(super) fn parse_page_size(parameters: &Parameters) -> Result<usize> {
    let page_size = parameters.parse_optional("maxitems")?;
    Ok(page_size.unwrap_or(MAX_PAGE_SIZE).clamp(1, MAX_PAGE_SIZE))
}

/// A project is only a namespace, so every valid name exists.
pub(super) fn describe_project(name: &str) -> ApiResponse {
    let property = Element::new("Property")
        .with_field("Name", "odps.sql.type.system.odps2")
        .with_field("Value", true);
    let mut response = Element::new("Project")
        .with_field("Name", name)
        .with_field("Type", "managed")
        .with_field("Owner", OWNER)
        .with_field("State", "AVAILABLE")
        .with_child(Element::new("Properties").with_child(property))
        .with_child(Element::new("ExtendedProperties"))
        .into_response();
    set_header(&mut response, "x-odps-owner", OWNER);
    set_header(&mut response, "x-odps-creation-time", format_date(0));
    set_header(&mut response, "last-modified", format_date(0));
    response
}

/// Returns one page of the tables of `project` that the caller may read.
pub(super) async fn list_tables(
    context: &MaxComputeContext,
    request: ApiRequest,
    project: &str,
) -> ApiResult<ApiResponse> {
    let parameters = &request.parameters;
    let page_size = parse_page_size(parameters)?;
    let get_name = |name| parameters.get_text(name).unwrap_or_default();
    let prefix = get_name("name").to_ascii_lowercase();
    let accepts = |name, value| parameters.get_text(name).is_none_or(|text| text == value);
    let has_matches = accepts("owner", OWNER) && accepts("type", TABLE_TYPE);

    let maintenance = &context.services.maintenance;
    let names = maintenance.list_tables(&request.caller, Some(project));
    let names = names.await?;
    let mut names: Vec<_> = names
        .iter()
        .map(TableName::table)
        .filter(|name| has_matches && name.starts_with(&prefix) && *name > get_name("marker"))
        .collect();
    names.sort_unstable();
    let has_next_page = names.len() > page_size;
    names.truncate(page_size);
    let marker = names.last().copied().filter(|_| has_next_page);
    let document = Element::new("Tables")
        .with_field("Marker", marker.unwrap_or_default())
        .with_field("MaxItems", page_size)
        .with_children(names.into_iter().map(build_table_element));
    Ok(document.into_response())
}

fn build_table_element(name: &str) -> Element {
    Element::new("Table")
        .with_field("Name", name)
        .with_field("Owner", OWNER)
        .with_field("Type", TABLE_TYPE)
}

/// Describes a table. The plain and the extended description are the same.
pub(super) async fn describe_table(
    context: &MaxComputeContext,
    request: ApiRequest,
    name: &TableName,
) -> ApiResult<ApiResponse> {
    let Table { log, snapshot } =
        load_table(&context.catalog, &request.caller, Permission::Read, name).await?;
    let listing = log.list_versions(snapshot.version()).await?;
    let created_at = snapshot.get_creation_time().unwrap_or_default();
    let modified_at = listing.entries.get(&snapshot.version()).copied();
    let modified_at = modified_at.unwrap_or_default().max(created_at);
    let document = build_table_element(name.table())
        .with_field("TableId", snapshot.table_id())
        .with_field("Project", name.project())
        .with_field("Comment", &snapshot.schema().comment)
        .with_field("TableLabel", "0")
        .with_field("CreationTime", format_date(created_at))
        .with_field("LastModifiedTime", format_date(modified_at));
    let schema = cpu::spawn(move || build_table_schema(&snapshot, created_at, modified_at)).await?;
    let schema = Element::new("Schema")
        .with_attribute("format", "Json")
        .with_text(schema);
    Ok(document.with_child(schema).into_response())
}

fn build_table_schema(snapshot: &Snapshot, created_at: i64, modified_at: i64) -> Result<Value> {
    let schema = snapshot.schema();
    let partition_columns: Vec<_> = schema
        .partition_columns
        .iter()
        .map(|name| schema.find_column(name).cloned())
        .collect::<Result<_>>()?;
    let totals = FileTotals::compute(snapshot.files().values());
    let properties = snapshot.properties().into_iter();
    // PyODPS copies these into the DDL that it generates, which has clauses for Tunnel's own.
    let properties: Value = properties
        .filter(|(name, _)| !name.starts_with("tunnel."))
        .collect();
    Ok(json!({
        "columns": describe_columns(&schema.data_columns()),
        "partitionKeys": describe_columns(&partition_columns),
        "comment": schema.comment,
        "owner": OWNER,
        "tableLabel": "0",
        "createTime": created_at / 1000,
        "lastDDLTime": modified_at / 1000,
        "lastModifiedTime": modified_at / 1000,
        "isVirtualView": false,
        "isMaterializedView": false,
        "lifecycle": snapshot.get_lifecycle_days().map_or(-1, i64::from),
        "size": totals.size_bytes,
        "recordNum": totals.row_count,
        "tableProperties": properties.to_string(),
        "IsArchived": false,
        "PhysicalSize": totals.size_bytes,
        "FileNum": totals.file_count,
        "Reserved": build_reserved_fields(snapshot).to_string(),
    }))
}

/// Clients upsert only into a table that is transactional, so every table with a key is shown as one.
fn build_reserved_fields(snapshot: &Snapshot) -> Value {
    let schema = snapshot.schema();
    let primary_key = snapshot.get_primary_key().ok().flatten();
    let is_transactional = primary_key.is_some() || snapshot.is_property_enabled("transactional");
    let mut fields = json!({
        "schema_version": compute_schema_version(schema).to_string(),
        "Transactional": is_transactional.to_string(),
    });
    if let Some(mut key) = primary_key {
        key.columns.retain(|name| !schema.is_partition_column(name));
        fields["PrimaryKey"] = json!(key.columns);
    }
    fields
}
