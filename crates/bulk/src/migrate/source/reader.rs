//! Reads one version of a source file.

use std::error::Error as StdError;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use rustix::fs::{Mode, OFlags, SeekFrom};
use rustix::io::Errno;
use tunnel_runtime::run_blocking;
use tunnel_store::s3::PART_BYTES;
use tunnel_types::{Error, ErrorKind, Result, error};

use super::fingerprint::FileFingerprint;
use crate::migrate::scheduler::CopyQueue;

/// Reads a file in chunks, and fails with `Conflict` as soon as its fingerprint changes. A file
/// that changed therefore never yields its last chunk.
pub(crate) struct SourceFileReader<'a> {
    path: Arc<Path>,
    fingerprint: FileFingerprint,
    queue: &'a CopyQueue,
    /// `None` before the first chunk.
    file: Option<File>,
    offset: u64,
    crc: u32,
}

impl<'a> SourceFileReader<'a> {
    pub(crate) fn new(path: PathBuf, fingerprint: FileFingerprint, queue: &'a CopyQueue) -> Self {
        Self {
            path: path.into(),
            fingerprint,
            queue,
            file: None,
            offset: 0,
            crc: 0,
        }
    }

    pub(crate) fn path(&self) -> &Arc<Path> {
        &self.path
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.fingerprint.size_bytes()
    }

    /// The CRC-32 of the chunks read so far.
    pub(crate) fn crc(&self) -> u32 {
        self.crc
    }

    /// Returns at least one chunk, and exactly one for a file of up to [`PART_BYTES`].
    pub(crate) async fn read_chunk(&mut self) -> Result<Option<Bytes>> {
        if self.file.is_some() && self.offset == self.size_bytes() {
            return Ok(None);
        }
        let chunk_bytes = (self.size_bytes() - self.offset).min(PART_BYTES as u64);
        self.queue.acquire_bandwidth(chunk_bytes).await;
        let path = self.path.clone();
        let open_file = self.file.take();
        let fingerprint = self.fingerprint;
        let offset = self.offset;
        let mut hasher = crc32fast::Hasher::new_with_initial(self.crc);
        let (file, chunk, crc) = run_blocking(move || {
            let file = open_file.map_or_else(|| open_source_file(&path), Ok)?;
            let chunk = read_unmodified_range(&file, fingerprint, offset, chunk_bytes as usize)?;
            hasher.update(&chunk);
            Ok((file, chunk, hasher.finalize()))
        })
        .await?;
        self.file = Some(file);
        self.offset += chunk_bytes;
        self.crc = crc;
        Ok(Some(chunk.into()))
    }
}

fn open_source_file(path: &Path) -> Result<File> {
    // The file may have been replaced by a symbolic link, or by a pipe that would block forever.
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = match rustix::fs::open(path, flags, Mode::empty()) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Err(build_modified_error()),
        result => File::from(result.map_err(convert_read_error)?),
    };
    // A write updates the timestamps before the data. SEEK_DATA takes the inode lock, and so waits
    // for a write in progress.
    let _ = rustix::fs::seek(&file, SeekFrom::Data(0));
    Ok(file)
}

fn read_unmodified_range(
    file: &File,
    fingerprint: FileFingerprint,
    offset: u64,
    length: usize,
) -> Result<Vec<u8>> {
    let mut buffer = Vec::with_capacity(length);
    let read_result = fill_buffer(file, &mut buffer, offset, length);
    // A modification takes precedence over a read error, which it may have caused.
    let metadata = file.metadata().map_err(convert_read_error)?;
    if FileFingerprint::from_metadata(&metadata) != fingerprint {
        return Err(build_modified_error());
    }
    read_result.map_err(convert_read_error)?;
    if buffer.len() != length {
        return Err(build_modified_error());
    }
    Ok(buffer)
}

/// Reads until `buffer` has `length` bytes or the file ends.
fn fill_buffer(file: &File, buffer: &mut Vec<u8>, offset: u64, length: usize) -> io::Result<()> {
    while buffer.len() < length {
        let position = offset + buffer.len() as u64;
        match rustix::io::pread(file, rustix::buffer::spare_capacity(buffer), position) {
            Ok(0) => break,
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

fn build_modified_error() -> Error {
    error!(Conflict, "it changed while it was being copied")
}

/// Distinguishes an I/O error of the source from one of the destination, as both are `Storage`.
#[derive(Debug)]
struct SourceReadError(io::Error);

impl fmt::Display for SourceReadError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl StdError for SourceReadError {}

fn convert_read_error(cause: impl Into<io::Error>) -> Error {
    let cause = SourceReadError(cause.into());
    Error::from_source(ErrorKind::Storage, "it cannot be read", cause)
}

/// Whether `error` is an I/O error from a [`SourceFileReader`].
pub(crate) fn is_source_read_error(error: &Error) -> bool {
    error
        .source()
        .is_some_and(|cause| cause.is::<SourceReadError>())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::migrate::scheduler::{Phase, Scheduler};

    fn create_reader<'a>(path: &Path, scheduler: &'a Scheduler) -> SourceFileReader<'a> {
        let fingerprint = FileFingerprint::from_metadata(&path.metadata().unwrap());
        SourceFileReader::new(path.into(), fingerprint, scheduler.get_queue(Phase::Live))
    }

    #[tokio::test]
    async fn small_file_is_exactly_one_chunk() {
        let scheduler = Scheduler::new(1, None);
        let file = tempfile::NamedTempFile::new().unwrap();
        for content in ["", "abc"] {
            fs::write(file.path(), content).unwrap();
            let mut reader = create_reader(file.path(), &scheduler);
            assert_eq!(reader.read_chunk().await, Ok(Some(content.into())));
            assert_eq!(reader.read_chunk().await, Ok(None));
            assert_eq!(reader.crc(), crc32fast::hash(content.as_bytes()));
        }
    }

    #[tokio::test]
    async fn modified_or_deleted_file_is_a_conflict() {
        let scheduler = Scheduler::new(1, None);
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut reader = create_reader(file.path(), &scheduler);
        fs::write(file.path(), "longer").unwrap();
        assert_eq!(reader.read_chunk().await, Err(build_modified_error()));
        let mut reader = create_reader(file.path(), &scheduler);
        drop(file);
        assert_eq!(reader.read_chunk().await, Err(build_modified_error()));
    }

    #[test]
    fn read_error_is_attributed_to_the_source() {
        let error = convert_read_error(Errno::ACCESS);
        assert_eq!(error.kind(), ErrorKind::Storage);
        assert!(is_source_read_error(&error));
        assert!(!is_source_read_error(&Error::io(
            "to",
            Errno::ACCESS.into()
        )));
    }
}
