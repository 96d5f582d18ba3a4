//! Local files. Each is written under a temporary name, locked, and renamed once it is complete.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use bytes::Bytes;
use tunnel_store::{DiskStore, Store, sync_directory};
use tunnel_types::limits::MIB;
use tunnel_types::{Error, Result, error, format_name};

use super::blocking_writer::BlockingWriter;
use crate::format::PARTIAL_FILE_SUFFIX;
use crate::output::sink::{Sink, SinkProperties, SinkWriter};

/// The number of written bytes after which their writeback is started.
const WRITEBACK_BYTES: u64 = 8 * MIB as u64;

pub(super) struct LocalSink {
    root: PathBuf,
    is_directory: bool,
}

impl LocalSink {
    pub(super) fn new(root: PathBuf, is_directory: bool) -> Self {
        Self { root, is_directory }
    }

    fn resolve_path(&self, name: &str) -> PathBuf {
        if name.is_empty() {
            self.root.clone()
        } else {
            self.root.join(name)
        }
    }
}

impl Sink for LocalSink {
    fn properties(&self) -> SinkProperties {
        SinkProperties {
            is_directory: self.is_directory,
            is_stream: false,
            supports_append: true,
            max_open_files: 128,
        }
    }

    fn open_file(&self, name: &str, offset: u64) -> Result<Box<dyn SinkWriter>> {
        let path = self.resolve_path(name);
        let file =
            open_partial_file(&path, offset).map_err(|cause| Error::io(path.display(), cause))?;
        let file = WritebackFile {
            file,
            pending_range: offset..offset,
        };
        let writer = BlockingWriter::new(path.display().to_string(), file);
        Ok(Box::new(LocalWriter(writer)))
    }

    fn publish_file(&self, name: &str) -> Result<()> {
        let path = self.resolve_path(name);
        fs::rename(get_partial_path(&path), &path)
            .and_then(|()| path.parent().map_or(Ok(()), sync_directory))
            .map_err(|cause| Error::io(path.display(), cause))
    }

    fn reserve_file(&self, name: &str) -> Result<()> {
        let path = get_partial_path(&self.resolve_path(name));
        fs::create_dir_all(&self.root)
            .and_then(|()| File::options().append(true).create(true).open(&path))
            .and_then(|_| sync_directory(&self.root))
            .map_err(|cause| Error::io(self.root.display(), cause))
    }

    fn discard_file(&self, name: &str) {
        let _ = fs::remove_file(get_partial_path(&self.resolve_path(name)));
    }

    fn read_partial_file(&self, name: &str, range: Range<u64>) -> Option<Bytes> {
        let length = usize::try_from(range.end.checked_sub(range.start)?).ok()?;
        let file = File::open(get_partial_path(&self.resolve_path(name))).ok()?;
        let mut buffer = vec![0; length];
        file.read_exact_at(&mut buffer, range.start).ok()?;
        Some(buffer.into())
    }

    fn open_directory(&self) -> Result<Box<dyn Store>> {
        Ok(Box::new(DiskStore::new(&self.root)?))
    }
}

fn get_partial_path(path: &Path) -> PathBuf {
    let mut partial_path = path.as_os_str().to_owned();
    partial_path.push(PARTIAL_FILE_SUFFIX);
    partial_path.into()
}

/// Opens and locks the partial file of `path`, and truncates it to `offset` bytes.
fn open_partial_file(path: &Path, offset: u64) -> io::Result<File> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    // Truncate only after locking, since the file may belong to a running download.
    let partial_path = get_partial_path(path);
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(&partial_path)?;
    let is_locked = matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock));
    // That download may have published the file, and released its lock, since it was opened.
    let inode = file.metadata()?.ino();
    let is_published = path
        .metadata()
        .is_ok_and(|metadata| metadata.ino() == inode)
        && !partial_path.exists();
    if is_locked || is_published {
        return Err(io::Error::other(error!(
            Conflict,
            "another download is writing {}; wait for it, or choose another name",
            format_name(path.display())
        )));
    }
    if let Ok(replaced_file) = path.metadata() {
        file.set_permissions(replaced_file.permissions())?;
    }
    file.set_len(offset)?;
    file.seek(io::SeekFrom::End(0))?;
    Ok(file)
}

/// A file that reaches the disk while it is being written, so that its final sync is short.
struct WritebackFile {
    file: File,
    /// The written bytes whose writeback has not been started.
    pending_range: Range<u64>,
}

impl Write for WritebackFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written_bytes = self.file.write(bytes)?;
        let Range { start, end } = &mut self.pending_range;
        *end += written_bytes as u64;
        if *end - *start >= WRITEBACK_BYTES {
            // Linux starts writing the dirty pages of the range. This is only a hint, and the sync
            // reports any failure to write them.
            #[cfg(target_os = "linux")]
            let _ = rustix::fs::fadvise(
                &self.file,
                *start,
                std::num::NonZero::new(*end - *start),
                rustix::fs::Advice::DontNeed,
            );
            *start = *end;
        }
        Ok(written_bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

struct LocalWriter(BlockingWriter<WritebackFile>);

#[async_trait]
impl SinkWriter for LocalWriter {
    async fn write(&mut self, buffers: Vec<Bytes>) -> Result<()> {
        self.0.write_buffers(buffers).await
    }

    async fn finish(&mut self) -> Result<()> {
        self.0.run_operation(|inner| inner.file.sync_all()).await
    }
}

#[cfg(test)]
mod tests {
    use tunnel_types::ErrorKind;

    use super::*;

    #[tokio::test]
    async fn file_is_locked_and_invisible_until_published() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("rows.csv");
        let sink = LocalSink::new(path.clone(), false);

        let mut writer = sink.open_file("", 0).unwrap();
        writer
            .write(vec!["1\n".into(), "2\n".into()])
            .await
            .unwrap();
        writer.finish().await.unwrap();
        let conflict = sink.open_file("", 0).err().unwrap();
        assert_eq!(conflict.kind(), ErrorKind::Conflict);
        assert!(!path.exists());

        sink.publish_file("").unwrap();
        assert_eq!(fs::read_to_string(path).unwrap(), "1\n2\n");
    }

    #[tokio::test]
    async fn reopening_keeps_only_the_bytes_before_the_offset() {
        let directory = tempfile::tempdir().unwrap();
        let sink = LocalSink::new(directory.path().into(), true);
        for (offset, text) in [(0, "1\n2\n3\n"), (2, "4\n")] {
            let mut writer = sink.open_file("p=1/rows.csv", offset).unwrap();
            writer.write(vec![text.into()]).await.unwrap();
        }
        assert_eq!(
            sink.read_partial_file("p=1/rows.csv", 0..4).unwrap(),
            "1\n4\n"
        );
        assert_eq!(sink.read_partial_file("p=1/rows.csv", 0..5), None);
    }
}
