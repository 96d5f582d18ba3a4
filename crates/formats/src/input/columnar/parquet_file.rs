//! Concurrent random access to a Parquet file.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};
use tunnel_runtime::read_exact_at;
use tunnel_types::{Error, Result};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::errors::classify_decode_error;
use crate::input::file::InputFile;

/// Readers from `get_read` only read page headers, so their buffers are small.
const PAGE_HEADER_BUFFER_BYTES: usize = 1024;
/// Shards compare the resulting hashes, so this size is a stored format.
const HASH_BUFFER_BYTES: u64 = 256 << 10;

/// An open file that tasks read by position, without a shared seek offset.
#[derive(Clone)]
pub(super) struct ParquetFile {
    pub(super) name: Arc<str>,
    file: Arc<File>,
    size_bytes: u64,
    /// The first OS error from a read. The `parquet` crate converts such errors to text, where they
    /// cannot be distinguished from corrupt data.
    os_error_code: Arc<OnceLock<i32>>,
}

impl ParquetFile {
    pub(super) fn open(input: &InputFile) -> Result<Self> {
        let file = input.open_seekable()?;
        let metadata = file
            .metadata()
            .map_err(|cause| input.classify_read_error(cause))?;
        Ok(Self {
            name: input.name.clone(),
            file,
            size_bytes: metadata.len(),
            os_error_code: Arc::default(),
        })
    }

    /// Converts a failure to decode this file: to `Storage` if a read has failed, and otherwise
    /// as [`classify_decode_error`] does.
    pub(super) fn classify_error(&self, cause: Error) -> Error {
        let os_error = self.check_reads().err();
        os_error.unwrap_or_else(|| classify_decode_error(&self.name, cause))
    }

    /// Fails if the operating system has failed any read of the file.
    pub(super) fn check_reads(&self) -> Result<()> {
        match self.os_error_code.get() {
            Some(&code) => Err(Error::io(&self.name, io::Error::from_raw_os_error(code))),
            None => Ok(()),
        }
    }

    /// Hashes the stored bytes in `range`, which must be within the file.
    pub(super) fn hash_range(&self, range: Range<u64>) -> Result<u64> {
        let mut hash = 0;
        for start in range.clone().step_by(HASH_BUFFER_BYTES as usize) {
            let length = HASH_BUFFER_BYTES.min(range.end - start) as usize;
            let bytes = self
                .get_bytes(start, length)
                .map_err(|cause| self.classify_error(cause.into()))?;
            hash = xxh3_64_with_seed(&bytes, hash);
        }
        Ok(hash)
    }

    fn record_os_error(&self, cause: &io::Error) {
        if let Some(code) = cause.raw_os_error()
            && cause.kind() != io::ErrorKind::Interrupted
        {
            self.os_error_code.get_or_init(|| code);
        }
    }
}

impl Length for ParquetFile {
    fn len(&self) -> u64 {
        self.size_bytes
    }
}

impl ChunkReader for ParquetFile {
    type T = BufReader<FileCursor>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        let cursor = FileCursor {
            parquet_file: self.clone(),
            offset: start,
        };
        Ok(BufReader::with_capacity(PAGE_HEADER_BUFFER_BYTES, cursor))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let end = start.saturating_add(length as u64);
        if end > self.size_bytes {
            return Err(ParquetError::EOF(format!(
                "the file has {} bytes, but its data ends at byte {end}",
                self.size_bytes
            )));
        }
        let bytes = read_exact_at(&self.file, start, length)
            .inspect_err(|cause| self.record_os_error(cause))?;
        Ok(bytes)
    }
}

/// A sequential reader with its own offset into a [`ParquetFile`].
pub(super) struct FileCursor {
    parquet_file: ParquetFile,
    offset: u64,
}

impl Read for FileCursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = self.parquet_file.file.read_at(buffer, self.offset);
        let byte_count = result.inspect_err(|cause| self.parquet_file.record_os_error(cause))?;
        self.offset += byte_count as u64;
        Ok(byte_count)
    }
}
