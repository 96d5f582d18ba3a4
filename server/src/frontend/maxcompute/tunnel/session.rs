//! What the kinds of sessions share: their requests' table and headers, and their replies' schema.

use http::header::{AsHeaderName, USER_AGENT};
use serde_json::{Value, json};
use tunnel_maxcompute::{ClientKind, WireFormat, describe_columns};
use tunnel_table::Table;
use tunnel_types::{
    Column, ErrorKind, Result, Schema, SchemaMode, TableName, Target, UpsertOptions, WriteMode,
    bail, error,
};

use crate::auth::Permission;
use crate::frontend::maxcompute::context::MaxComputeContext;
use crate::frontend::maxcompute::error::{ApiError, ApiResult};
use crate::frontend::maxcompute::request::{
    ApiRequest, load_table, require_partition, resolve_whole_partition,
};
use crate::frontend::maxcompute::resource::Resource;
use crate::service::upload::{CreateUploadRequest, UploadInfo, UploadSession};

/// Equal in a request and its retries.
pub(super) const RETRY_ID_HEADER: &str = "odps-tunnel-retry-trace-id";

pub(super) fn get_header(request: &ApiRequest, name: impl AsHeaderName) -> Option<&str> {
    let value = request.headers.get(name)?.to_str().ok();
    value.filter(|value| !value.is_empty())
}

pub(super) fn get_table_name(request: &ApiRequest) -> Result<&TableName> {
    match &request.resource {
        Resource::Table(name)
        | Resource::Streams(name)
        | Resource::Upserts(name)
        | Resource::Preview(name) => Ok(name),
        other => bail!(Internal, "a tunnel call on a table has the path {other:?}"),
    }
}

pub(super) fn get_client_kind(request: &ApiRequest) -> ClientKind {
    ClientKind::from_user_agent(get_header(request, USER_AGENT))
}

pub(super) fn get_wire_format(request: &ApiRequest) -> WireFormat {
    match request.resource {
        _ if !request.parameters.contains("arrow") => WireFormat::Records,
        Resource::Instance(_) => WireFormat::InstanceArrow(get_client_kind(request)),
        _ => WireFormat::Arrow(get_client_kind(request)),
    }
}

/// There are no quotas, so a session reports the one that it was asked for.
pub(super) fn get_quota_name(request: &ApiRequest) -> &str {
    (request.parameters.get_text("quotaName")).unwrap_or("default")
}

/// Returns the address of a session's only slot. Clients split it at its one colon.
pub(super) fn format_slot_address(request: &ApiRequest) -> String {
    match request.authority.rsplit_once(':') {
        Some((host, port)) if host.contains(':') => format!("localhost:{port}"),
        _ => request.authority.clone(),
    }
}

pub(super) fn list_partition_columns(schema: &Schema) -> Vec<Column> {
    let names = schema.partition_columns.iter();
    let columns = names.filter_map(|name| schema.find_column(name).ok());
    columns.cloned().collect()
}

pub(super) fn describe_schema(schema: &Schema) -> Value {
    json!({
        "columns": describe_columns(&schema.data_columns()),
        "partitionKeys": describe_columns(&list_partition_columns(schema)),
    })
}

/// Loads the request's table, and resolves the one partition that a write names.
pub(super) async fn resolve_write_target(
    context: &MaxComputeContext,
    request: &ApiRequest,
    permission: Permission,
) -> ApiResult<(Table, Target)> {
    let name = get_table_name(request)?;
    let table = load_table(&context.catalog, &request.caller, permission, name).await?;
    let schema = table.snapshot.schema();
    let target = request.parameters.parse_target(name)?;
    target.validate_uploaded_values(schema)?;
    let target = resolve_whole_partition(target, schema)?;
    Ok((table, target))
}

/// Checks that the partition of a new session exists, or adds it if `create_partition` is set.
pub(super) async fn prepare_partition(
    context: &MaxComputeContext,
    request: &ApiRequest,
    table: &Table,
    target: &Target,
) -> ApiResult<()> {
    let result = require_partition(table, target);
    if result.is_ok() || !request.parameters.is_enabled("create_partition") {
        return result;
    }
    let uploads = &context.services.uploads;
    Ok(uploads
        .declare_partition(&request.caller, table, target)
        .await?)
}

/// Opens an upload session on `target`, which [`resolve_write_target`] returned with `table`.
pub(super) async fn create_session(
    context: &MaxComputeContext,
    request: &ApiRequest,
    table: Table,
    target: Target,
    mode: WriteMode,
    upsert: Option<UpsertOptions>,
) -> ApiResult<UploadInfo> {
    prepare_partition(context, request, &table, &target).await?;
    drop(table);
    let parameters = CreateUploadRequest {
        target,
        mode,
        label: None,
        new_table_schema: None,
        new_table_store: None,
        existing_partitions_only: !request.parameters.is_enabled("create_partition"),
        schema_mode: SchemaMode::Keep,
        input_schema: None,
        upsert,
    };
    let uploads = &context.services.uploads;
    Ok(uploads.create_upload(&request.caller, parameters).await?)
}

/// Loads the upload session in the parameter `id_name`. An unknown id has the code `missing_code`.
pub(super) async fn load_session(
    context: &MaxComputeContext,
    request: &ApiRequest,
    permission: Permission,
    id_name: &str,
    missing_code: &'static str,
) -> ApiResult<UploadSession> {
    let caller = &request.caller;
    caller.require_permission(permission, get_table_name(request)?)?;
    let id = request.parameters.parse_required(id_name)?;
    let session = context.services.uploads.load_session(caller, id).await;
    let session = session.map_err(ApiError::map_kind(ErrorKind::NotFound, missing_code))?;
    let record = &session.record;
    check_session_target(request, &record.target, &record.schema)?;
    resolve_whole_partition(record.target.clone(), &record.schema)?;
    Ok(session)
}

/// Fails with `Invalid` if the request names another table or partition than its session's `target`.
pub(super) fn check_session_target(
    request: &ApiRequest,
    target: &Target,
    schema: &Schema,
) -> Result<()> {
    let requested = request.parameters.parse_target(get_table_name(request)?)?;
    if requested.table == target.table
        && (requested.partition.is_empty() || requested.clone().resolve(schema)? == *target)
    {
        return Ok(());
    }
    Err(error!(
        Invalid,
        "the session is for {target}, but the request names {requested}; pass the table and the partition that the session was created with"
    ))
}
