//! Builds responses.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response};
use http_body_util::{BodyExt, Full};
use serde_json::Value;

use crate::frontend::http::handler::HttpBody;

/// If its body yields an error, the connection is reset, which breaks the HTTP framing.
pub(super) type ApiResponse = Response<HttpBody>;

/// Builds a response with the status 200.
pub(super) fn build_response(content_type: &'static str, content: impl Into<Bytes>) -> ApiResponse {
    let body = Full::new(content.into()).map_err(|never| match never {});
    let mut response = Response::new(body.boxed_unsync());
    let content_type = HeaderValue::from_static(content_type);
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

pub(super) fn build_json_response(value: &Value) -> ApiResponse {
    build_response("application/json", value.to_string())
}

pub(super) fn build_empty_response() -> ApiResponse {
    build_response("text/plain", Bytes::new())
}

/// Sets the header `name`, which is in lower case. A `value` with control characters is omitted.
pub(super) fn set_header(response: &mut ApiResponse, name: &'static str, value: impl AsRef<str>) {
    if let Ok(value) = HeaderValue::from_str(value.as_ref()) {
        response.headers_mut().insert(name, value);
    }
}
