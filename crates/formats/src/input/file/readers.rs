//! Blocking readers for S3 objects, for shared files and for counting progress.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use tunnel_store::s3::{Bucket, S3Object};
use tunnel_types::{Error, ErrorKind, Result};

const RANGE_BYTES: u64 = 8 << 20;
const MAX_CONCURRENT_RANGES: usize = 4;

pub(in crate::input) type ByteReader = Box<dyn Read + Send>;

/// Reads `max_bytes` from `reader`, or fewer if it ends first.
pub(in crate::input) fn read_prefix(
    reader: &mut ByteReader,
    max_bytes: usize,
) -> io::Result<Vec<u8>> {
    let mut prefix = Vec::new();
    reader.take(max_bytes as u64).read_to_end(&mut prefix)?;
    Ok(prefix)
}

/// The number of bytes that a [`CountingReader`] has read. Clones share the count.
#[derive(Clone, Default)]
pub(in crate::input) struct ByteCounter(Arc<AtomicU64>);

impl ByteCounter {
    /// Returns the number of bytes that were read since the previous call.
    pub(in crate::input) fn take_count(&self) -> u64 {
        self.0.swap(0, Ordering::Relaxed)
    }
}

pub(super) struct CountingReader<R> {
    inner: R,
    counter: ByteCounter,
}

impl<R> CountingReader<R> {
    pub(super) fn new(inner: R, counter: ByteCounter) -> Self {
        Self { inner, counter }
    }
}

impl<R: Read> Read for CountingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.inner.read(buffer)?;
        self.counter
            .0
            .fetch_add(byte_count as u64, Ordering::Relaxed);
        Ok(byte_count)
    }
}

/// Reads a file from its own offset, so that several readers can share the file.
pub(super) struct PositionalReader {
    file: Arc<File>,
    offset: u64,
}

impl PositionalReader {
    pub(super) fn new(file: Arc<File>, offset: u64) -> Self {
        Self { file, offset }
    }
}

impl Read for PositionalReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.file.read_at(buffer, self.offset)?;
        self.offset += byte_count as u64;
        Ok(byte_count)
    }
}

/// Reads an S3 object from a blocking thread, and prefetches the following byte ranges.
pub(super) struct ObjectReader {
    ranges: BoxStream<'static, Result<Bytes>>,
    current_range: Cursor<Bytes>,
    runtime: Handle,
}

impl ObjectReader {
    pub(super) fn new(bucket: &Bucket, object: &S3Object, runtime: Handle) -> Self {
        let range_starts = (0..object.size_bytes).step_by(RANGE_BYTES as usize);
        let bucket = bucket.clone();
        let object = object.clone();
        let ranges = stream::iter(range_starts)
            .map(move |start| spawn_range_request(bucket.clone(), object.clone(), start))
            .buffered(MAX_CONCURRENT_RANGES)
            .boxed();
        Self {
            ranges,
            current_range: Cursor::default(),
            runtime,
        }
    }
}

/// The request is a task of its own, so that it progresses while the reader is not being polled.
fn spawn_range_request(
    bucket: Bucket,
    object: S3Object,
    start: u64,
) -> impl Future<Output = Result<Bytes>> {
    let range = start..object.size_bytes.min(start + RANGE_BYTES);
    let task = AbortOnDropHandle::new(tokio::spawn(async move {
        bucket
            .get_object(&object.key, Some(range), Some(&object.etag))
            .await
    }));
    async {
        task.await.map_err(|cause| {
            Error::from_source(ErrorKind::Internal, "an S3 read task failed", cause)
        })?
    }
}

impl Read for ObjectReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current_range.position() == self.current_range.get_ref().len() as u64
            && let Some(range) = self.runtime.block_on(self.ranges.next())
        {
            self.current_range = Cursor::new(range.map_err(io::Error::other)?);
        }
        self.current_range.read(buffer)
    }
}
