//! Streams an object from memory to S3 as a multipart upload with concurrent parts.

use async_trait::async_trait;
use aws_sdk_s3::types::{ChecksumAlgorithm, CompletedMultipartUpload, CompletedPart};
use bytes::Bytes;
use tokio::task::JoinSet;
use tunnel_types::{Error, ErrorKind, Result, bail};

use super::bucket::Bucket;
use super::error::{MIN_BYTES_PER_SECOND, await_response, ignore_not_found};
use super::payload::{ChecksumKind, ChecksumStatus, DEFAULT_CONTENT_TYPE, Payload, WriteReceipt};
use crate::retry::inherit_retry_timeout;
use crate::traits::ObjectWriter;

/// The initial part size. An object of at most this size is written with a single request.
pub const PART_BYTES: usize = 8 << 20;
const MAX_CONCURRENT_PARTS: usize = 4;

/// Writes an object that becomes visible only when it is complete. Dropping the writer before then
/// aborts the upload.
pub struct MultipartWriter {
    bucket: Bucket,
    key: String,
    content_type: &'static str,
    /// `*` if an existing object must not be replaced.
    if_none_match: Option<&'static str>,
    /// The contents of the next part.
    buffers: Vec<Bytes>,
    buffered_bytes: usize,
    total_bytes: u64,
    /// Set while a multipart upload is open.
    upload_id: Option<String>,
    part_tasks: JoinSet<Result<(CompletedPart, ChecksumStatus)>>,
    completed_parts: Vec<CompletedPart>,
    checksum_status: ChecksumStatus,
}

impl MultipartWriter {
    /// Creates a writer for `key`. No request is sent until the first part is full.
    pub fn new(bucket: Bucket, key: &str) -> Self {
        Self {
            bucket,
            key: key.into(),
            content_type: DEFAULT_CONTENT_TYPE,
            if_none_match: None,
            buffers: Vec::new(),
            buffered_bytes: 0,
            total_bytes: 0,
            upload_id: None,
            part_tasks: JoinSet::new(),
            completed_parts: Vec::new(),
            checksum_status: ChecksumStatus::Verified,
        }
    }

    /// Sets the object's media type.
    #[must_use]
    pub fn with_content_type(mut self, content_type: &'static str) -> Self {
        self.content_type = content_type;
        self
    }

    /// Keeps the writer from replacing an object, unless the store rejects conditional writes.
    #[must_use]
    pub fn without_replacement(mut self) -> Self {
        self.if_none_match = Some("*");
        self
    }

    /// Completes the object. It is verified if the store confirmed the checksum of every part.
    ///
    /// # Errors
    ///
    /// Returns `Unavailable` or `Storage` if a request fails, and `Unavailable` if the store no
    /// longer has the upload. Returns `AlreadyExists` if it [must not replace](Self::without_replacement)
    /// the object at its key.
    pub async fn complete(mut self) -> Result<WriteReceipt> {
        if self.upload_id.is_some() {
            self.start_part_upload().await?;
            self.wait_for_parts(0).await?;
            self.completed_parts.sort_by_key(|part| part.part_number);
        }
        let receipt = match (self.publish_object().await, self.if_none_match) {
            (Err(error), Some(_)) if error.kind() == ErrorKind::Unsupported => {
                self.if_none_match = None;
                self.publish_object().await?
            }
            (Err(error), Some(_))
                if error.kind() == ErrorKind::AlreadyExists && self.is_published().await? =>
            {
                self.find_completed_object().await?
            }
            (result, _) => result?,
        };
        self.upload_id = None;
        Ok(receipt)
    }

    /// Sends the request that makes the object visible.
    async fn publish_object(&self) -> Result<WriteReceipt> {
        if self.upload_id.is_none() {
            let buffers = self.buffers.clone();
            return self
                .bucket
                .send_put_request(&self.key, buffers, self.content_type, self.if_none_match)
                .await;
        }
        match self.send_complete_request().await? {
            Some(etag) => Ok(WriteReceipt {
                checksum_status: self.checksum_status,
                etag,
            }),
            None => self.find_completed_object().await,
        }
    }

    /// Returns whether the existing object is this writer's, from an attempt whose response was lost.
    async fn is_published(&self) -> Result<bool> {
        let object = self.bucket.head_object(&self.key).await?;
        if object.is_none_or(|object| object.size_bytes != self.total_bytes) {
            return Ok(false);
        }
        if self.upload_id.is_none() {
            let content = ignore_not_found(self.bucket.get_object(&self.key, None, None).await)?;
            return Ok(content.is_some_and(|content| content == self.buffers.concat()));
        }
        // A completed upload no longer exists.
        let request = self
            .bucket
            .client()
            .list_parts()
            .bucket(self.bucket.name())
            .key(&self.key)
            .set_upload_id(self.upload_id.clone())
            .max_parts(1);
        let send_request = || await_response(0, request.clone().send());
        let result = self.bucket.retry_request(&self.key, send_request).await;
        Ok(result.is_err_and(|error| error.kind() == ErrorKind::NotFound))
    }

    /// An attempt whose response was lost may have completed the upload.
    async fn find_completed_object(&self) -> Result<WriteReceipt> {
        let object = self.bucket.head_object(&self.key).await?;
        let Some(object) = object.filter(|object| object.size_bytes == self.total_bytes) else {
            let url = self.bucket.get_url(&self.key);
            bail!(Unavailable, "{url}: S3 lost the multipart upload");
        };
        Ok(WriteReceipt {
            checksum_status: ChecksumStatus::Unverified,
            etag: object.etag,
        })
    }

    /// Sends `CompleteMultipartUpload`, and returns the ETag if the response confirms the object.
    async fn send_complete_request(&self) -> Result<Option<String>> {
        let parts = CompletedMultipartUpload::builder()
            .set_parts(Some(self.completed_parts.clone()))
            .build();
        let request = self
            .bucket
            .client()
            .complete_multipart_upload()
            .bucket(self.bucket.name())
            .key(&self.key)
            .set_upload_id(self.upload_id.clone())
            .set_if_none_match(self.if_none_match.map(str::to_owned))
            .multipart_upload(parts);
        // Extends the timeout by one second for each part.
        let timeout_bytes = self.completed_parts.len() * MIN_BYTES_PER_SECOND;
        let send_request = || await_response(timeout_bytes, request.clone().send());
        match self.bucket.retry_request(&self.key, send_request).await {
            Ok(response) => Ok(response.e_tag),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn count_started_parts(&self) -> usize {
        self.completed_parts.len() + self.part_tasks.len()
    }

    /// Waits until at most `max_in_flight` part uploads are running.
    async fn wait_for_parts(&mut self, max_in_flight: usize) -> Result<()> {
        while self.part_tasks.len() > max_in_flight
            && let Some(task_result) = self.part_tasks.join_next().await
        {
            let (part, checksum_status) = task_result.map_err(|cause| {
                Error::from_source(ErrorKind::Internal, "a part upload task failed", cause)
            })??;
            self.completed_parts.push(part);
            match checksum_status {
                ChecksumStatus::Verified => {}
                ChecksumStatus::Unverified => self.checksum_status = checksum_status,
            }
        }
        Ok(())
    }

    async fn create_upload(&mut self) -> Result<()> {
        let checksum_algorithm = match self.bucket.checksum_kind() {
            ChecksumKind::Crc32 => Some(ChecksumAlgorithm::Crc32),
            ChecksumKind::Md5 => None,
        };
        let request = self
            .bucket
            .client()
            .create_multipart_upload()
            .bucket(self.bucket.name())
            .key(&self.key)
            .content_type(self.content_type)
            .set_checksum_algorithm(checksum_algorithm);
        let send_request = || await_response(0, request.clone().send());
        let response = self.bucket.retry_request(&self.key, send_request).await?;
        self.upload_id = response.upload_id;
        Ok(())
    }

    /// Starts uploading the buffered bytes as the next part.
    async fn start_part_upload(&mut self) -> Result<()> {
        if self.upload_id.is_none() {
            self.create_upload().await?;
        }
        self.wait_for_parts(MAX_CONCURRENT_PARTS - 1).await?;
        let part_number = self.count_started_parts() as i32 + 1;
        self.buffered_bytes = 0;
        self.part_tasks.spawn(inherit_retry_timeout(upload_part(
            self.bucket.clone(),
            self.key.clone(),
            self.upload_id.clone(),
            part_number,
            std::mem::take(&mut self.buffers),
        )));
        Ok(())
    }
}

/// Returns the size of the part at `part_index`. Parts are equal, as some stores require, for the
/// first 16 GiB. Then they double every 1,000 parts, so that 10,000 parts hold over 4 TB.
fn compute_part_bytes(part_index: usize) -> usize {
    PART_BYTES << (part_index.saturating_sub(1000) / 1000)
}

async fn upload_part(
    bucket: Bucket,
    key: String,
    upload_id: Option<String>,
    part_number: i32,
    buffers: Vec<Bytes>,
) -> Result<(CompletedPart, ChecksumStatus)> {
    let payload = Payload::new(buffers, bucket.checksum_kind());
    let send_request = || {
        let request = bucket
            .client()
            .upload_part()
            .bucket(bucket.name())
            .key(&key)
            .set_upload_id(upload_id.clone())
            .part_number(part_number)
            .content_length(payload.size_bytes as i64)
            .set_checksum_crc32(payload.get_checksum(ChecksumKind::Crc32))
            .set_content_md5(payload.get_checksum(ChecksumKind::Md5))
            .body(payload.to_byte_stream());
        await_response(payload.size_bytes, request.send())
    };
    let response = bucket.retry_request(&key, send_request).await?;
    let receipt = payload.build_receipt(response.checksum_crc32(), response.e_tag());
    let part = CompletedPart::builder()
        .part_number(part_number)
        .set_e_tag(response.e_tag)
        .set_checksum_crc32(payload.get_checksum(ChecksumKind::Crc32))
        .build();
    Ok((part, receipt.checksum_status))
}

#[async_trait]
impl ObjectWriter for MultipartWriter {
    async fn write(&mut self, buffers: Vec<Bytes>) -> Result<()> {
        for mut buffer in buffers {
            self.total_bytes += buffer.len() as u64;
            while !buffer.is_empty() {
                let part_bytes = compute_part_bytes(self.count_started_parts());
                if self.buffered_bytes == part_bytes {
                    self.start_part_upload().await?;
                    continue;
                }
                let slice_bytes = buffer.len().min(part_bytes - self.buffered_bytes);
                self.buffers.push(buffer.split_to(slice_bytes));
                self.buffered_bytes += slice_bytes;
            }
        }
        Ok(())
    }

    async fn finish(self: Box<Self>) -> Result<()> {
        self.complete().await.map(drop)
    }
}

impl Drop for MultipartWriter {
    fn drop(&mut self) {
        if let Some(upload_id) = self.upload_id.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let bucket = self.bucket.clone();
            let key = std::mem::take(&mut self.key);
            let mut part_tasks = std::mem::take(&mut self.part_tasks);
            runtime.spawn(async move {
                part_tasks.shutdown().await;
                bucket.abort_upload(&key, &upload_id).await
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn part_sizes_are_equal_at_first_and_then_grow() {
        assert_eq!(compute_part_bytes(1999), PART_BYTES);
        assert_eq!(compute_part_bytes(2000), 2 * PART_BYTES);
        let max_object_bytes: usize = (0..10_000).map(compute_part_bytes).sum();
        assert!(max_object_bytes > 4_000_000_000_000);
    }
}
