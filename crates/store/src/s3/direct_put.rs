//! Uploads of many small objects, without the SDK's per-request overhead.
//!
//! Every few seconds one PUT goes through the SDK, which resolves the endpoint, region,
//! credentials, proxy and TLS settings. The others are built from a template of that request and
//! sent directly on the SDK's connection pool. A failed direct request is retried through the SDK,
//! so callers see only the SDK's errors.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tunnel_types::{Error, Result, error};

use super::bucket::Bucket;
use super::error::{await_response, run_with_timeout};
use super::payload::{CRC32_HEADER, Payload, WriteReceipt};
use super::request_template::{RequestCaptureInterceptor, RequestTemplate};

/// Far below the 15 minutes for which S3 accepts the timestamp of a signature.
const TEMPLATE_TTL: Duration = Duration::from_secs(10);
/// How long all requests go through the SDK after the store has rejected a direct request.
const FALLBACK_DURATION: Duration = Duration::from_secs(60);

/// Writes small objects with less CPU time per request than [`Bucket::put_object`].
pub struct DirectPutClient {
    bucket: Bucket,
    cache: Mutex<CachedTemplate>,
}

struct CachedTemplate {
    /// `None` while requests must go through the SDK.
    template: Option<Arc<RequestTemplate>>,
    /// The first SDK request that succeeds after this instant replaces the template.
    expires_at: Instant,
}

impl DirectPutClient {
    /// Creates a client that shares the connection pool of `bucket`.
    pub fn new(bucket: Bucket) -> Self {
        Self {
            bucket,
            cache: Mutex::new(CachedTemplate {
                template: None,
                expires_at: Instant::now(),
            }),
        }
    }

    /// Writes or replaces an object with one request.
    ///
    /// # Errors
    ///
    /// Returns `Unavailable` or `Storage` if the request fails.
    pub async fn put_object(
        &self,
        key: &str,
        body: Bytes,
        content_type: &str,
    ) -> Result<WriteReceipt> {
        let payload = &Payload::new(vec![body], self.bucket.checksum_kind());
        let mut unused_template = self.get_template();
        let send_request = || {
            // Only the first attempt may be direct.
            let template = unused_template.take();
            async move {
                match template {
                    Some(template) => {
                        self.put_directly(&template, key, payload, content_type)
                            .await
                    }
                    None => Box::pin(self.put_with_sdk(key, payload, content_type)).await,
                }
            }
        };
        self.bucket.retry_request(key, send_request).await
    }

    fn get_template(&self) -> Option<Arc<RequestTemplate>> {
        let cache = self.cache.lock();
        let is_valid = Instant::now() < cache.expires_at;
        cache.template.clone().filter(|_| is_valid)
    }

    fn set_template(&self, template: Option<RequestTemplate>, ttl: Duration) {
        *self.cache.lock() = CachedTemplate {
            template: template.map(Arc::new),
            expires_at: Instant::now() + ttl,
        };
    }

    /// Sends one request without the SDK. Every error is retryable.
    async fn put_directly(
        &self,
        template: &RequestTemplate,
        key: &str,
        payload: &Payload,
        content_type: &str,
    ) -> Result<WriteReceipt> {
        let request = template
            .build_request(key, payload, content_type)
            .map_err(|cause| build_direct_put_error().with_source(cause))?;
        let response = run_with_timeout(payload.size_bytes, template.send_request(request))
            .await?
            .map_err(|cause| build_direct_put_error().with_source(cause))?;
        let headers = response.headers();
        match response.status().as_u16() {
            200 if headers.contains_key("etag") => {
                return Ok(payload.build_receipt(headers.get(CRC32_HEADER), headers.get("etag")));
            }
            // Throttling and server errors do not indicate a fault in the template.
            429 | 500.. => {}
            _ => self.set_template(None, FALLBACK_DURATION),
        }
        Err(build_direct_put_error())
    }

    async fn put_with_sdk(
        &self,
        key: &str,
        payload: &Payload,
        content_type: &str,
    ) -> Result<WriteReceipt> {
        let interceptor = RequestCaptureInterceptor::default();
        let request = self
            .bucket
            .build_put_request(key, payload, content_type)
            .customize()
            .interceptor(interceptor.clone());
        let response = await_response(payload.size_bytes, request.send()).await?;
        let is_expired = self.cache.lock().expires_at <= Instant::now();
        if is_expired && let Some(captured_request) = interceptor.take_request() {
            let template = RequestTemplate::from_request(captured_request, key).await;
            self.set_template(template, TEMPLATE_TTL);
        }
        Ok(payload.build_receipt(response.checksum_crc32(), response.e_tag()))
    }
}

fn build_direct_put_error() -> Error {
    error!(Unavailable, "a direct PUT request to S3 failed")
}

#[cfg(test)]
mod tests {
    use std::io::{self, BufRead, BufReader, Write};
    use std::net::{TcpListener, TcpStream};

    use aws_sdk_s3::config::{BehaviorVersion, Credentials, Region};
    use aws_sdk_s3::error::BoxError;

    use super::*;
    use crate::s3::payload::{ChecksumKind, ChecksumStatus};

    /// The sender and path of each request, such as `direct /bucket/key`.
    type RequestLog = Arc<Mutex<Vec<String>>>;

    /// Answers one bodiless PUT. A direct request for a key named after a status gets that status.
    fn handle_request(mut stream: &TcpStream, log: &RequestLog) -> io::Result<()> {
        let lines: Vec<_> = BufReader::new(stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let request_line = lines.first().ok_or(io::ErrorKind::UnexpectedEof)?;
        let path = request_line.split([' ', '?']).nth(1).unwrap_or_default();
        let is_from_sdk = lines.iter().any(|line| line.starts_with("user-agent"));
        let sender = if is_from_sdk { "sdk" } else { "direct" };
        log.lock().push(format!("{sender} {path}"));
        let status = match path.trim_start_matches("/bucket/").parse() {
            Ok(status) if !is_from_sdk => status,
            _ => 200,
        };
        write!(
            stream,
            "HTTP/1.1 {status} Status\r\netag: \"0\"\r\n{CRC32_HEADER}: AAAAAA==\r\n\
             content-length: 0\r\nconnection: close\r\n\r\n"
        )
    }

    fn start_mock_bucket(log: RequestLog) -> io::Result<Bucket> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let config = aws_sdk_s3::Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .credentials_provider(Credentials::new("KEY", "secret", None, None, "test"))
            .region(Region::from_static("eu-west-1"))
            .endpoint_url(format!("http://{}", listener.local_addr()?))
            .force_path_style(true)
            .build();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let _ = handle_request(&stream, &log);
            }
        });
        Ok(Bucket::from_client(
            "bucket",
            aws_sdk_s3::Client::from_conf(config),
            ChecksumKind::Crc32,
        ))
    }

    #[tokio::test]
    async fn requests_are_direct_until_the_store_rejects_one() -> Result<(), BoxError> {
        let log = RequestLog::default();
        let client = DirectPutClient::new(start_mock_bucket(log.clone())?);
        for key in ["a b", "c d", "503", "403", "e"] {
            let receipt = client.put_object(key, Bytes::new(), "text/plain").await?;
            assert_eq!(receipt.checksum_status, ChecksumStatus::Verified);
        }
        let expected_requests = [
            "sdk /bucket/a%20b",
            "direct /bucket/c%20d",
            "direct /bucket/503",
            "sdk /bucket/503",
            "direct /bucket/403",
            "sdk /bucket/403",
            "sdk /bucket/e",
        ];
        assert_eq!(*log.lock(), expected_requests);
        Ok(())
    }
}
