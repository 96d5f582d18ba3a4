//! Download sessions on tables and on the results of `SELECT *`, and reads of a table's first rows.

use http::header::ACCEPT_ENCODING;
use serde_json::json;
use tunnel_maxcompute::{BodyEncoder, ClientKind, ContentEncoding, WireFormat, describe_columns};
use tunnel_table::Table;
use tunnel_types::limits::MIB;
use tunnel_types::{Column, ErrorKind, Result, Target, error, quote_text};

use super::csv::CsvEncoder;
use super::response_body::{RowEncoder, RowSelection, stream_rows};
use super::session::{
    check_session_target, describe_schema, get_client_kind, get_header, get_quota_name,
    get_table_name, get_wire_format, list_partition_columns,
};
use crate::auth::Permission;
use crate::frontend::maxcompute::context::MaxComputeContext;
use crate::frontend::maxcompute::error::{ApiError, ApiResult};
use crate::frontend::maxcompute::instance_id::Instance;
use crate::frontend::maxcompute::request::{
    ApiRequest, load_table, require_partition, resolve_whole_partition,
};
use crate::frontend::maxcompute::resource::Resource;
use crate::frontend::maxcompute::response::{ApiResponse, build_json_response, set_header};
use crate::service::download::{DownloadInfo, DownloadRequest, RowFilter};

/// Clients never close a session, so a lease for each would soon reach `limits.open_sessions`. Only
/// a session whose files have at least this size gets one.
const MIN_LEASED_BYTES: u64 = 16 * MIB as u64;

pub(super) async fn create_download(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    if let Resource::Instance(_) = request.resource {
        return get_download(context, request).await;
    }
    let mut download = open_table(context, request).await?;
    resolve_whole_partition(download.target.clone(), &download.schema)?;
    if download.size_bytes >= MIN_LEASED_BYTES {
        let parameters = DownloadRequest::from(download.target.clone());
        let downloads = &context.services.downloads;
        match downloads.create_download(&request.caller, parameters).await {
            Err(error) if error.kind() == ErrorKind::Limit => {}
            result => download = result?,
        }
    }
    Ok(describe_download(request, &download))
}

pub(super) async fn get_download(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let download = load_download(context, request).await?;
    Ok(describe_download(request, &download))
}

pub(super) async fn read_range(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let download = load_download(context, request).await?;
    let format = get_wire_format(request);
    let default_columns = match request.resource {
        Resource::Instance(_) => list_all_columns(&download),
        _ => download.schema.data_columns(),
    };
    let mut columns = select_columns(request, "columns", &download)?.unwrap_or(default_columns);
    // The Arrow format has no schema message, and only Java assumes the requested order.
    if !matches!(format, WireFormat::Records)
        && !matches!(get_client_kind(request), ClientKind::Java)
    {
        let all_columns = list_all_columns(&download);
        columns.sort_by_cached_key(|column| all_columns.iter().position(|other| other == column));
    }
    let range = request.parameters.get_text("rowrange").map(parse_row_range);
    let range = range.transpose()?;
    let encoding = ContentEncoding::from_accept_encoding(get_header(request, ACCEPT_ENCODING));
    let encoder = RowEncoder::Wire(BodyEncoder::new(&columns, format, encoding)?.into());
    let selection = RowSelection {
        download: &download,
        columns: &columns,
        start_row: range.map_or(0, |(start_row, _)| start_row),
        row_count: range.map(|(_, row_count)| row_count),
    };
    let downloads = &context.services.downloads;
    let mut response = stream_rows(downloads, &request.caller, selection, encoder).await?;
    if let Some(name) = encoding.header_value() {
        set_header(&mut response, "content-encoding", name);
    }
    Ok(response)
}

pub(super) async fn read_head(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let build_encoder = |columns: &[Column]| {
        let encoder = CsvEncoder::new(columns, context.time_zone.clone());
        Ok(RowEncoder::Csv(encoder))
    };
    read_first_rows(context, request, "linenum", "cols", build_encoder).await
}

pub(super) async fn read_preview(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let format = WireFormat::Preview(get_client_kind(request));
    let build_encoder = |columns: &[Column]| {
        let encoder = BodyEncoder::new(columns, format, ContentEncoding::Identity)?;
        Ok(RowEncoder::Wire(encoder.into()))
    };
    read_first_rows(context, request, "limit", "columns", build_encoder).await
}

/// Reads as many rows as the parameter `limit_name` says, or all if it is absent or negative.
async fn read_first_rows(
    context: &MaxComputeContext,
    request: &ApiRequest,
    limit_name: &str,
    columns_name: &str,
    build_encoder: impl FnOnce(&[Column]) -> Result<RowEncoder>,
) -> ApiResult<ApiResponse> {
    let download = open_table(context, request).await?;
    let limit = request.parameters.parse_optional::<i64>(limit_name)?;
    let columns = select_columns(request, columns_name, &download)?;
    let columns = columns.unwrap_or_else(|| list_all_columns(&download));
    let encoder = build_encoder(&columns)?;
    let selection = RowSelection {
        download: &download,
        columns: &columns,
        start_row: 0,
        row_count: limit.and_then(|limit| limit.try_into().ok()),
    };
    Ok(stream_rows(
        &context.services.downloads,
        &request.caller,
        selection,
        encoder,
    )
    .await?)
}

/// Opens a session with no lease on the latest version of the request's table and partitions.
async fn open_table(context: &MaxComputeContext, request: &ApiRequest) -> ApiResult<DownloadInfo> {
    let name = get_table_name(request)?;
    let table = load_table(&context.catalog, &request.caller, Permission::Read, name).await?;
    let target = request.parameters.parse_target(name)?;
    let target = target.resolve(table.snapshot.schema())?;
    require_partition(&table, &target)?;
    Ok(open_snapshot(context, request, &table, &target).await?)
}

async fn open_snapshot(
    context: &MaxComputeContext,
    request: &ApiRequest,
    table: &Table,
    target: &Target,
) -> Result<DownloadInfo> {
    let downloads = &context.services.downloads;
    downloads
        .create_unleased_download(&request.caller, table, target, RowFilter::default())
        .await
}

/// Returns the request's session. That of an instance follows from the instance's id alone.
async fn load_download(
    context: &MaxComputeContext,
    request: &ApiRequest,
) -> ApiResult<DownloadInfo> {
    let caller = &request.caller;
    if let Resource::Instance(id) = &request.resource {
        let rows = Instance::parse_id(id)?.into_selected_rows()?;
        let name = &rows.target.table;
        let mut table = load_table(&context.catalog, caller, Permission::Read, name).await?;
        if table.snapshot.table_id() != rows.table_id {
            let error = error!(
                NotFound,
                "{name} was dropped after the instance read it; run the query again"
            );
            return Err(ApiError::new("NoSuchTable", error));
        }
        table.snapshot = table
            .log
            .load_snapshot(table.snapshot, rows.version)
            .await?;
        return Ok(open_snapshot(context, request, &table, &rows.target).await?);
    }
    caller.require_permission(Permission::Read, get_table_name(request)?)?;
    let id = request.parameters.parse_required("downloadid")?;
    let download = context.services.downloads.get_download(caller, id).await;
    let download = download.map_err(ApiError::map_kind(ErrorKind::NotFound, "NoSuchDownload"))?;
    check_session_target(request, &download.target, &download.schema)?;
    Ok(download)
}

fn describe_download(request: &ApiRequest, download: &DownloadInfo) -> ApiResponse {
    let schema = match request.resource {
        Resource::Instance(_) => {
            json!({"columns": describe_columns(&list_all_columns(download)), "partitionKeys": []})
        }
        _ => describe_schema(&download.schema),
    };
    build_json_response(&json!({
        "DownloadID": download.id,
        "Status": "normal",
        "RecordCount": download.row_count,
        "Schema": schema,
        "Owner": request.caller.name,
        "QuotaName": get_quota_name(request),
        "SupportReadByRawSize": false,
    }))
}

/// Returns every column, with the partition columns last.
fn list_all_columns(download: &DownloadInfo) -> Vec<Column> {
    let schema = &download.schema;
    [schema.data_columns(), list_partition_columns(schema)].concat()
}

/// Returns the columns that the parameter `name` lists, if it is set.
fn select_columns(
    request: &ApiRequest,
    name: &str,
    download: &DownloadInfo,
) -> Result<Option<Vec<Column>>> {
    let select = |text: &str| {
        let names = Vec::from_iter(text.split(',').map(str::to_owned));
        download.target.select_columns(&download.schema, &names)
    };
    request.parameters.get_text(name).map(select).transpose()
}

/// Parses `(START,COUNT)`.
fn parse_row_range(text: &str) -> Result<(u64, u64)> {
    let parse_pair = || {
        let (start, count) = text.strip_prefix('(')?.strip_suffix(')')?.split_once(',')?;
        Some((start.trim().parse().ok()?, count.trim().parse().ok()?))
    };
    parse_pair().ok_or_else(|| {
        error!(
            Invalid,
            "{} is not a valid `rowrange`; expected (START,COUNT), with neither negative",
            quote_text(text)
        )
    })
}
