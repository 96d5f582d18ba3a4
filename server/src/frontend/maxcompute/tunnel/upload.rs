//! Upload sessions. The last write of a block wins, and a commit takes every complete block.

use futures::TryStreamExt;
use serde_json::json;
use tunnel_types::{BlockId, WriteMode, error};

use super::request_body::decode_body;
use super::session::{
    create_session, describe_schema, get_quota_name, load_session, resolve_write_target,
};
use crate::auth::Permission;
use crate::frontend::maxcompute::context::MaxComputeContext;
use crate::frontend::maxcompute::error::ApiResult;
use crate::frontend::maxcompute::request::ApiRequest;
use crate::frontend::maxcompute::response::{
    ApiResponse, build_empty_response, build_json_response,
};
use crate::service::upload::{BlockHeader, BlockMessage, Outcome, UploadInfo, UploadSession};

pub(super) async fn create_upload(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let (mode, permission) = match request.parameters.is_enabled("overwrite") {
        true => (WriteMode::Overwrite, Permission::Write),
        false => (WriteMode::Append, Permission::Append),
    };
    let (table, target) = resolve_write_target(context, request, permission).await?;
    let upload = create_session(context, request, table, target, mode, None).await?;
    Ok(describe_upload(request, &upload))
}

pub(super) async fn get_upload(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let session = load_upload(context, request).await?;
    let upload = context.services.uploads.describe_sealed_blocks(session);
    Ok(describe_upload(request, &upload.await?))
}

pub(super) async fn write_block(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let session = load_upload(context, request).await?;
    let header = BlockHeader {
        session_id: session.id,
        block_id: BlockId(request.parameters.parse_required("blockid")?),
        is_replacement: true,
        source: "MaxCompute".into(),
    };
    let caller = request.caller.clone();
    let columns = session.record.schema.data_columns();
    let messages = decode_body(request, &columns, &context.memory_pool)?.map_ok(BlockMessage::from);
    let uploads = &context.services.uploads;
    uploads.write_block(&caller, header, messages).await?;
    Ok(build_empty_response())
}

pub(super) async fn commit_upload(
    context: &MaxComputeContext,
    request: &mut ApiRequest,
) -> ApiResult<ApiResponse> {
    let session = load_upload(context, request).await?;
    let uploads = &context.services.uploads;
    uploads
        .commit_sealed_blocks(&request.caller, &session)
        .await?;
    let upload = uploads.describe_sealed_blocks(session).await?;
    Ok(describe_upload(request, &upload))
}

async fn load_upload(
    context: &MaxComputeContext,
    request: &ApiRequest,
) -> ApiResult<UploadSession> {
    let permission = Permission::Append;
    let session = load_session(context, request, permission, "uploadid", "NoSuchUpload").await?;
    if let Some(spec) = &session.record.upsert
        && (spec.delete_where.is_some() || spec.update_columns.is_some())
    {
        let error = error!(
            Invalid,
            "session {} has deletes or partial updates, which an upload session cannot send; create an upload session",
            session.id
        );
        return Err(error.into());
    }
    Ok(session)
}

fn describe_upload(request: &ApiRequest, upload: &UploadInfo) -> ApiResponse {
    let record = &upload.session.record;
    let status = match upload.outcome {
        None => "normal",
        Some(Outcome::Committed(_)) => "closed",
        Some(Outcome::Aborted) => "canceled",
        Some(Outcome::Expired) => "expired",
        Some(Outcome::Failed(_)) => "critical",
    };
    let blocks = (upload.blocks.iter())
        .map(|block| json!({"BlockID": block.block_id, "RecordCount": block.row_count}));
    build_json_response(&json!({
        "UploadID": upload.session.id,
        "Status": status,
        "Schema": describe_schema(&record.schema),
        "UploadedBlockList": Vec::from_iter(blocks),
        "IsOverwrite": record.mode.is_overwrite(),
        "Owner": record.user,
        "QuotaName": get_quota_name(request),
    }))
}
