//! Request bodies, and their checksums.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use aws_sdk_s3::primitives::ByteStream;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use md5::{Digest, Md5};

pub(super) const CRC32_HEADER: &str = "x-amz-checksum-crc32";
/// The media type of an object whose format is unknown.
pub const DEFAULT_CONTENT_TYPE: &str = "application/octet-stream";

/// The checksum that accompanies each upload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ChecksumKind {
    Crc32,
    /// For stores that reject the `x-amz-checksum-*` headers. It takes more CPU time.
    Md5,
}

impl ChecksumKind {
    pub(super) fn get_header_name(self) -> &'static str {
        match self {
            Self::Crc32 => CRC32_HEADER,
            Self::Md5 => "content-md5",
        }
    }
}

/// Whether the store confirmed the uploaded bytes by returning their checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChecksumStatus {
    /// The store returned the expected checksum.
    Verified,
    /// The store returned no checksum or a different one, or the response was not checked.
    Unverified,
}

/// The store's acknowledgement of an object or a part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WriteReceipt {
    /// Whether the store confirmed the bytes.
    pub checksum_status: ChecksumStatus,
    /// The entity tag, or an empty string if the store returned none.
    pub etag: String,
}

/// A request body that is sent without copying. The store checks a checksum instead of a signed
/// SHA-256.
pub(super) struct Payload {
    buffers: Vec<Bytes>,
    pub(super) size_bytes: usize,
    pub(super) checksum_kind: ChecksumKind,
    /// In base64, as the header expects it.
    pub(super) checksum: String,
}

impl Payload {
    pub(super) fn new(buffers: Vec<Bytes>, checksum_kind: ChecksumKind) -> Self {
        let checksum = match checksum_kind {
            ChecksumKind::Crc32 => {
                let mut hasher = crc32fast::Hasher::new();
                buffers.iter().for_each(|buffer| hasher.update(buffer));
                BASE64_STANDARD.encode(hasher.finalize().to_be_bytes())
            }
            ChecksumKind::Md5 => {
                let mut hasher = Md5::new();
                buffers.iter().for_each(|buffer| hasher.update(buffer));
                BASE64_STANDARD.encode(hasher.finalize())
            }
        };
        Self {
            size_bytes: buffers.iter().map(Bytes::len).sum(),
            checksum_kind,
            checksum,
            buffers,
        }
    }

    /// Returns the checksum if it is of this `kind`.
    pub(super) fn get_checksum(&self, kind: ChecksumKind) -> Option<String> {
        (self.checksum_kind == kind).then(|| self.checksum.clone())
    }

    /// Compares the checksum with the headers of a response. An ETag is the MD5 in hexadecimal,
    /// except under some kinds of encryption.
    pub(super) fn build_receipt(&self, crc32: Option<&str>, etag: Option<&str>) -> WriteReceipt {
        let etag = etag.unwrap_or_default();
        let is_verified = match self.checksum_kind {
            ChecksumKind::Crc32 => crc32 == Some(&self.checksum),
            ChecksumKind::Md5 => u128::from_str_radix(etag.trim_matches('"'), 16)
                .is_ok_and(|md5| BASE64_STANDARD.encode(md5.to_be_bytes()) == self.checksum),
        };
        WriteReceipt {
            checksum_status: if is_verified {
                ChecksumStatus::Verified
            } else {
                ChecksumStatus::Unverified
            },
            etag: etag.into(),
        }
    }

    pub(super) fn to_byte_stream(&self) -> ByteStream {
        ByteStream::from_body_1_x(BufferBody(self.buffers.iter().cloned().collect()))
    }
}

/// An HTTP body with one frame for each buffer.
struct BufferBody(VecDeque<Bytes>);

impl Body for BufferBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.pop_front().map(|buffer| Ok(Frame::data(buffer))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.iter().map(|buffer| buffer.len() as u64).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::ChecksumStatus::{Unverified, Verified};
    use super::*;

    #[test]
    fn md5_is_confirmed_only_by_a_matching_etag() {
        let payload = Payload::new(vec!["a".into(), "bc".into()], ChecksumKind::Md5);
        assert_eq!(payload.get_checksum(ChecksumKind::Crc32), None);
        for (etag, expected) in [
            (Some("\"900150983cd24fb0d6963f7d28e17f72\""), Verified),
            (Some("\"900150983cd24fb0d6963f7d28e17f73\""), Unverified),
            (None, Unverified),
        ] {
            assert_eq!(payload.build_receipt(None, etag).checksum_status, expected);
        }
    }
}
