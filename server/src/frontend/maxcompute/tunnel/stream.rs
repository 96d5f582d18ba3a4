//! Stream sessions, each of whose flushes is committed at once. A session stores nothing.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tunnel_codec::Layout;
use tunnel_runtime::cpu;
use tunnel_table::Table;
use tunnel_types::{ErrorKind, Result, SessionId, Target, error, quote_text};

use super::request_body::{BodyEvent, decode_body};
use super::session::{
    RETRY_ID_HEADER, describe_schema, format_slot_address, get_header, get_quota_name,
    get_table_name, prepare_partition, resolve_write_target,
};
use crate::auth::Permission;
use crate::frontend::maxcompute::context::MaxComputeContext;
use crate::frontend::maxcompute::error::{ApiError, ApiResult};
use crate::frontend::maxcompute::request::{ApiRequest, load_table, require_partition};
use crate::frontend::maxcompute::response::{
    ApiResponse, build_empty_response, build_json_response, set_header,
};
use crate::service::stream::{FlushSessionId, StreamInput, compute_schema_version};
use crate::service::upload::SessionRecord;

pub(super) async fn create_stream(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let name = get_table_name(request)?;
    let parameters = &request.parameters;
    // With dynamic partitions, each flush names its own.
    let (table, target) = if parameters.is_enabled("dynamic_partition") {
        let table = load_table(&context.catalog, &request.caller, Permission::Append, name);
        (table.await?, name.clone().into())
    } else {
        resolve_write_target(context, request, Permission::Append).await?
    };
    let id = FlushSessionId::new(&table.snapshot);
    if let Some(version) = parameters.get_text("schema_version")
        && version != id.schema_version.to_string()
    {
        let error = error!(
            NotFound,
            "`schema_version` is {}, but that of {name} is {}; a new session has the current columns",
            quote_text(version),
            id.schema_version
        );
        return Err(ApiError::new("NoSuchSchema", error));
    }
    let record = plan_flush(context, request, &table, target, id).await?;
    prepare_partition(context, request, &table, &record.target).await?;
    Ok(describe_stream(request, id, &record))
}

pub(super) async fn get_stream(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let name = get_table_name(request)?;
    let table = load_table(&context.catalog, &request.caller, Permission::Append, name).await?;
    let id = parse_session_id(request)?;
    let target = request.parameters.parse_target(name)?;
    let record = plan_flush(context, request, &table, target, id).await?;
    Ok(describe_stream(request, id, &record))
}

pub(super) async fn flush_stream(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let (table, target) = resolve_write_target(context, request, Permission::Append).await?;
    let id = parse_session_id(request)?;
    if request.parameters.is_enabled("check_latest_schema")
        && let latest_version = compute_schema_version(table.snapshot.schema())
        && id.schema_version != latest_version
    {
        let error = error!(
            Conflict,
            "the columns of {} changed after the session was created; create a new session",
            target.table
        );
        let header_name = "odps-tunnel-latest-schema-version";
        let error = ApiError::new("SchemaModified", error);
        return Err(error.with_header(header_name, latest_version.to_string()));
    }
    if !request.parameters.is_enabled("dynamic_partition") {
        require_partition(&table, &target)?;
    }
    let record = plan_flush(context, request, &table, target, id).await?;
    let layout = record.build_batch_layout()?;
    let caller = request.caller.clone();
    let request_id = get_header(request, RETRY_ID_HEADER).map(str::to_owned);
    let mut response = build_empty_response();
    set_header(
        &mut response,
        "odps-tunnel-routed-server",
        format_slot_address(request),
    );
    set_header(&mut response, "odps-tunnel-slot-num", "1");

    let inputs = decode_body(request, layout.columns(), &context.memory_pool)?
        .and_then(move |event| build_inputs(layout.clone(), event))
        .map_ok(|inputs| stream::iter(inputs).map(Ok))
        .try_flatten()
        .boxed();
    let streams = &context.services.streams;
    streams
        .commit_flush(caller, table, record, request_id.as_deref(), inputs)
        .await?;
    Ok(response)
}

fn parse_session_id(request: &ApiRequest) -> Result<FlushSessionId> {
    let id: SessionId = request.parameters.parse_required("uploadid")?;
    Ok(id.into())
}

async fn plan_flush(
    context: &MaxComputeContext,
    request: &ApiRequest,
    table: &Table,
    target: Target,
    id: FlushSessionId,
) -> ApiResult<SessionRecord> {
    let streams = &context.services.streams;
    let record = streams.plan_flush(&request.caller, table, target, id).await;
    record.map_err(ApiError::map_kind(
        ErrorKind::NotFound,
        "StreamSessionNotFound",
    ))
}

/// Translates one event of a body to the messages of an append.
async fn build_inputs(layout: Arc<Layout>, event: BodyEvent) -> Result<Vec<StreamInput>> {
    match event {
        BodyEvent::Batch(batch) => {
            cpu::spawn(move || StreamInput::encode_batch(&layout, batch.rows)).await
        }
        BodyEvent::Progress => Ok(vec![StreamInput::default()]),
        BodyEvent::End => Ok(vec![StreamInput::build_flush_end()]),
    }
}

fn describe_stream(
    request: &ApiRequest,
    id: FlushSessionId,
    record: &SessionRecord,
) -> ApiResponse {
    build_json_response(&json!({
        "session_name": SessionId::from(id),
        "status": "normal",
        "schema": describe_schema(&record.schema),
        "schema_version": id.schema_version.to_string(),
        "slots": [["0", format_slot_address(request)]],
        // Java reads the first, and PyODPS the second.
        "quota_name": get_quota_name(request),
        "QuotaName": get_quota_name(request),
    }))
}
