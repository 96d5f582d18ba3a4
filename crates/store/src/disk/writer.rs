//! Streaming writes to a disk store.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use async_trait::async_trait;
use bytes::Bytes;
use tunnel_runtime::run_blocking;
use tunnel_types::{Result, error};

use super::path::{DEFAULT_FILE_MODE, DiskPath};
use crate::traits::ObjectWriter;

/// A file that is being written. Dropping it before [`Self::finish`] removes it.
pub(super) struct PartialFile {
    location: DiskPath,
    /// The path to publish the file at, if `location` is temporary.
    final_path: Option<PathBuf>,
    /// Set from the first write until the file is finished.
    file: Option<File>,
}

impl PartialFile {
    /// Writes directly to `location`.
    pub(super) fn new(location: DiskPath) -> Self {
        Self {
            location,
            final_path: None,
            file: None,
        }
    }

    /// Writes to a temporary file, which is published at `location` when it is finished.
    pub(super) fn with_temporary_name(mut location: DiskPath) -> Self {
        // The temporary name has the prefix and extension of the final name, so the same cleanup
        // rules apply to a file that a crash leaves behind.
        let final_path = location.path.clone();
        let extension = final_path.extension().unwrap_or_default().display();
        let (_, random_suffix) = uuid::Uuid::new_v4().as_u64_pair();
        location
            .path
            .set_extension(format!("{random_suffix:016x}.{extension}"));
        Self {
            location,
            final_path: Some(final_path),
            file: None,
        }
    }

    fn get_or_create_file(&mut self) -> io::Result<&mut File> {
        let file = match self.file.take() {
            Some(file) => file,
            None => self.location.create_file(DEFAULT_FILE_MODE)?,
        };
        Ok(self.file.insert(file))
    }

    fn write_buffers(&mut self, buffers: &[Bytes]) -> io::Result<()> {
        buffers
            .iter()
            .try_for_each(|buffer| self.get_or_create_file()?.write_all(buffer))
    }

    fn finish(&mut self) -> io::Result<()> {
        self.get_or_create_file()?.sync_all()?;
        let written_path = &self.location.path;
        if let Some(final_path) = &self.final_path {
            // A link fails if another writer's copy exists; only a rename can replace that.
            fs::hard_link(written_path, final_path)
                .or_else(|_| fs::rename(written_path, final_path))?;
            // If the sync fails, the second link must stay to mark the file as unsynced.
            self.file = None;
        }
        self.location.sync_parent_directories()?;
        if self.final_path.is_some() {
            let _ = fs::remove_file(written_path);
        }
        self.file = None;
        Ok(())
    }
}

impl Drop for PartialFile {
    fn drop(&mut self) {
        if self.file.is_some() {
            let _ = self.location.remove_file();
        }
    }
}

/// Runs the operations of a [`PartialFile`] on the blocking thread pool.
pub(super) struct DiskWriter {
    /// `None` while an operation is running, and after one has failed.
    file: Option<Result<PartialFile>>,
}

impl DiskWriter {
    /// If `file` is an error, the first operation returns it.
    pub(super) fn new(file: Result<PartialFile>) -> Self {
        Self { file: Some(file) }
    }

    async fn run_operation(
        &mut self,
        operation: impl FnOnce(&mut PartialFile) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let mut file = self
            .file
            .take()
            .ok_or_else(|| error!(Internal, "a file writer was used after a failed write"))??;
        let file = run_blocking(move || match operation(&mut file) {
            Ok(()) => Ok(file),
            Err(cause) => Err(file.location.convert_error(cause)),
        })
        .await?;
        self.file = Some(Ok(file));
        Ok(())
    }
}

#[async_trait]
impl ObjectWriter for DiskWriter {
    async fn write(&mut self, buffers: Vec<Bytes>) -> Result<()> {
        self.run_operation(move |file| file.write_buffers(&buffers))
            .await
    }

    async fn finish(mut self: Box<Self>) -> Result<()> {
        self.run_operation(PartialFile::finish).await
    }
}
