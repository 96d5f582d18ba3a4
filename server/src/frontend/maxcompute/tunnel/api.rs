//! Dispatches each tunnel call to its handler.

use super::call::TunnelCall;
use super::request_body::discard_body;
use super::{download, stream, upload, upsert};
use crate::frontend::maxcompute::context::MaxComputeContext;
use crate::frontend::maxcompute::error::ApiResult;
use crate::frontend::maxcompute::request::ApiRequest;
use crate::frontend::maxcompute::response::ApiResponse;

/// Serves `call`, which [`TunnelCall::classify`] returned for `request`.
pub(in crate::frontend::maxcompute) async fn serve_tunnel_call(
    context: &MaxComputeContext,
    call: TunnelCall,
    mut request: ApiRequest,
) -> ApiResult<ApiResponse> {
    let request = &mut request;
    let result = match call {
        TunnelCall::CreateUpload => upload::create_upload(context, request).await,
        TunnelCall::GetUpload => upload::get_upload(context, request).await,
        TunnelCall::WriteBlock => upload::write_block(context, request).await,
        TunnelCall::CommitUpload => upload::commit_upload(context, request).await,
        TunnelCall::CreateDownload => download::create_download(context, request).await,
        TunnelCall::GetDownload => download::get_download(context, request).await,
        TunnelCall::ReadRange => download::read_range(context, request).await,
        TunnelCall::Head => download::read_head(context, request).await,
        TunnelCall::Preview => download::read_preview(context, request).await,
        TunnelCall::CreateStream => stream::create_stream(context, request).await,
        TunnelCall::GetStream => stream::get_stream(context, request).await,
        TunnelCall::FlushStream => stream::flush_stream(context, request).await,
        TunnelCall::CreateUpsert => upsert::create_upsert(context, request).await,
        TunnelCall::GetUpsert => upsert::get_upsert(context, request).await,
        TunnelCall::FlushUpsert => upsert::flush_upsert(context, request).await,
        TunnelCall::CommitUpsert => upsert::commit_upsert(context, request).await,
        TunnelCall::AbortUpsert => upsert::abort_upsert(context, request).await,
    };
    if result.is_err() {
        discard_body(&mut request.body).await;
    }
    result
}
