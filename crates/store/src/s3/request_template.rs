//! Captures a PUT that the SDK sent, and builds signed requests for other keys from it.

use std::sync::Arc;
use std::time::SystemTime;

use aws_sdk_s3::config::http::HttpRequest;
use aws_sdk_s3::config::interceptors::BeforeTransmitInterceptorContextRef;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{
    ConfigBag, Credentials, HttpClient, Intercept, ResolveCachedIdentity, RuntimeComponents,
};
use aws_sdk_s3::error::BoxError;
use aws_sdk_s3::primitives::{DateTime, DateTimeFormat};
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use aws_smithy_runtime_api::client::auth::AuthSchemeId;
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpConnector,
};
use aws_smithy_runtime_api::client::identity::Identity;
use aws_smithy_runtime_api::client::runtime_components::GetIdentityResolver;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::payload::Payload;

/// The characters of a key that are percent-encoded in a request path.
const KEY_ENCODE_SET: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~')
    .remove(b'/');

/// A request as the SDK sent it.
#[derive(Debug)]
pub(super) struct CapturedRequest {
    uri: String,
    authorization_header: String,
    date_header: String,
    components: RuntimeComponents,
    connector_settings: HttpConnectorSettings,
}

/// Records the request that it intercepts. Clones share the record.
#[derive(Clone, Debug, Default)]
pub(super) struct RequestCaptureInterceptor(Arc<Mutex<Option<CapturedRequest>>>);

impl RequestCaptureInterceptor {
    pub(super) fn take_request(&self) -> Option<CapturedRequest> {
        self.0.lock().take()
    }
}

impl Intercept for RequestCaptureInterceptor {
    fn name(&self) -> &'static str {
        "RequestCaptureInterceptor"
    }

    fn read_before_transmit(
        &self,
        context: &BeforeTransmitInterceptorContextRef<'_>,
        components: &RuntimeComponents,
        config: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let request = context.request();
        let get_header = |name| request.headers().get(name).unwrap_or_default().to_owned();
        // The HTTP client returns the same connection pool for equal settings.
        let mut connector_settings = HttpConnectorSettings::builder();
        if let Some(timeouts) = config.load::<TimeoutConfig>() {
            connector_settings.set_connect_timeout(timeouts.connect_timeout());
            connector_settings.set_read_timeout(timeouts.read_timeout());
        }
        *self.0.lock() = Some(CapturedRequest {
            uri: request.uri().into(),
            authorization_header: get_header("authorization"),
            date_header: get_header("x-amz-date"),
            components: components.clone(),
            connector_settings: connector_settings.build(),
        });
        Ok(())
    }
}

/// Everything that PUT requests to one bucket have in common.
pub(super) struct RequestTemplate {
    connector: SharedHttpConnector,
    /// The URI up to the key.
    base_uri: String,
    signer: RequestSigner,
}

impl RequestTemplate {
    /// Builds a template from a request for `key`. Returns `None` unless the request was signed for
    /// one region with SigV4 and the client's ordinary credentials.
    pub(super) async fn from_request(request: CapturedRequest, key: &str) -> Option<Self> {
        let uri_without_query = request.uri.split('?').next()?;
        let encoded_key = utf8_percent_encode(key, KEY_ENCODE_SET).to_string();
        let base_uri = uri_without_query.strip_suffix(&encoded_key)?;

        let components = &request.components;
        let resolver = components.identity_resolver(AuthSchemeId::from("sigv4"))?;
        let identity = components
            .identity_cache()
            .resolve_cached_identity(resolver, components, &ConfigBag::base())
            .await
            .ok()?;
        let access_key_id = identity.data::<Credentials>()?.access_key_id();
        let region = parse_signing_region(&request.authorization_header, access_key_id)?;
        let signing_time = parse_signing_time(&request.date_header)?;

        let http_client = components.http_client()?;
        Some(Self {
            connector: http_client.http_connector(&request.connector_settings, components),
            base_uri: base_uri.into(),
            signer: RequestSigner::new(identity, region, signing_time),
        })
    }

    pub(super) fn build_request(
        &self,
        key: &str,
        payload: &Payload,
        content_type: &str,
    ) -> Result<HttpRequest, BoxError> {
        let uri = format!(
            "{}{}",
            self.base_uri,
            utf8_percent_encode(key, KEY_ENCODE_SET)
        );
        self.signer.build_put_request(uri, payload, content_type)
    }

    pub(super) fn send_request(&self, request: HttpRequest) -> HttpConnectorFuture {
        self.connector.call(request)
    }
}

/// The SigV4 parameters of a template.
struct RequestSigner {
    identity: Identity,
    region: String,
    /// The timestamp of the captured request, which the store is known to accept.
    signing_time: SystemTime,
    settings: SigningSettings,
}

impl RequestSigner {
    fn new(identity: Identity, region: &str, signing_time: SystemTime) -> Self {
        let mut settings = SigningSettings::default();
        // Unlike other services, S3 signs the path exactly as it is sent.
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        // Only headers that must be signed are passed in. With no list, a clone does not allocate.
        settings.excluded_headers = None;
        Self {
            identity,
            region: region.into(),
            signing_time,
            settings,
        }
    }

    /// Builds a PUT whose signature covers the payload's checksum, so the body is not hashed with
    /// SHA-256.
    fn build_put_request(
        &self,
        uri: String,
        payload: &Payload,
        content_type: &str,
    ) -> Result<HttpRequest, BoxError> {
        let parameters = SigningParams::builder()
            .identity(&self.identity)
            .region(&self.region)
            .name("s3")
            .time(self.signing_time)
            .settings(self.settings.clone())
            .build()?
            .into();
        let checksum_header = payload.checksum_kind.get_header_name();
        let signed_headers = std::iter::once((checksum_header, payload.checksum.as_str()));
        let signable_request =
            SignableRequest::new("PUT", &uri, signed_headers, SignableBody::UnsignedPayload)?;
        let (instructions, _) = sign(signable_request, &parameters)?.into_parts();
        let (signature_headers, _) = instructions.into_parts();

        let mut request = HttpRequest::new(payload.to_byte_stream().into_inner());
        request.set_method("PUT")?;
        request.set_uri(uri)?;
        let headers = request.headers_mut();
        for header in signature_headers {
            headers.try_insert(header.name(), header.value().to_owned())?;
        }
        headers.insert(checksum_header, payload.checksum.clone());
        headers.insert("content-length", payload.size_bytes.to_string());
        headers.try_insert("content-type", content_type.to_owned())?;
        Ok(request)
    }
}

/// Returns the region in `AWS4-HMAC-SHA256 Credential=KEY/DATE/REGION/s3/aws4_request, ...`, or
/// `None` if the header has another algorithm, access key or service.
fn parse_signing_region<'a>(authorization: &'a str, access_key_id: &str) -> Option<&'a str> {
    let (credential, _) = authorization
        .strip_prefix("AWS4-HMAC-SHA256 Credential=")?
        .split_once(',')?;
    let (_, region) = credential
        .strip_prefix(access_key_id)?
        .strip_prefix('/')?
        .strip_suffix("/s3/aws4_request")?
        .split_once('/')?;
    Some(region)
}

/// Parses an `x-amz-date` value such as `20130524T000000Z`.
fn parse_signing_time(header: &str) -> Option<SystemTime> {
    let rfc3339_text = format!(
        "{}-{}-{}:{}:{}",
        header.get(..4)?,
        header.get(4..6)?,
        header.get(6..11)?,
        header.get(11..13)?,
        header.get(13..)?
    );
    let timestamp = DateTime::from_str(&rfc3339_text, DateTimeFormat::DateTime).ok()?;
    timestamp.try_into().ok()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::s3::payload::ChecksumKind;

    #[test]
    fn region_is_parsed_only_from_an_ordinary_signature() {
        let header =
            "AWS4-HMAC-SHA256 Credential=KEY/20130524/eu-west-1/s3/aws4_request, Signature=0";
        assert_eq!(parse_signing_region(header, "KEY"), Some("eu-west-1"));
        assert_eq!(parse_signing_region(header, "KE"), None);
        for (original, replacement) in [("/s3/", "/s3express/"), ("HMAC", "ECDSA-P256")] {
            let header = header.replace(original, replacement);
            assert_eq!(parse_signing_region(&header, "KEY"), None);
        }
    }

    #[test]
    fn signing_time_is_parsed_from_the_date_header() {
        let expected = SystemTime::UNIX_EPOCH + Duration::from_secs(1_369_357_323);
        assert_eq!(parse_signing_time("20130524T010203Z"), Some(expected));
        assert_eq!(parse_signing_time(""), None);
    }

    /// The expected signature was computed with Python's `hmac` from the SigV4 specification.
    #[test]
    fn signature_covers_the_unnormalized_path_checksum_and_session_token() -> Result<(), BoxError> {
        let credentials = Credentials::new("KEY", "secret", Some("token".into()), None, "test");
        let signing_time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_369_357_323);
        let signer = RequestSigner::new(credentials.into(), "eu-west-1", signing_time);
        let uri = "http://127.0.0.1:9000/bucket/a%20b//../c";
        let payload = Payload::new(vec!["body".into()], ChecksumKind::Crc32);
        let request = signer.build_put_request(uri.into(), &payload, "text/plain")?;
        assert_eq!(request.uri(), uri);
        assert_eq!(request.headers().get("x-amz-security-token"), Some("token"));
        assert_eq!(
            request.headers().get("authorization"),
            Some(
                "AWS4-HMAC-SHA256 Credential=KEY/20130524/eu-west-1/s3/aws4_request, \
                 SignedHeaders=host;x-amz-checksum-crc32;x-amz-content-sha256;x-amz-date;x-amz-security-token, \
                 Signature=52f4b0668ade17a921482bb853f4df3ad5fc6e47a17f761b5268e1c286356aab"
            )
        );
        Ok(())
    }
}
