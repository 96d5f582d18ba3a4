//! Appends segments to a sink's files, which it splits by partition and size.

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use tunnel_types::{PartitionValues, Result};

use super::earlier_export::EarlierExport;
use super::encoder::SegmentEncoder;
use super::file::OutputFile;
use super::manifest::Manifest;
use super::marker::{create_marker, delete_marker, delete_unused_marker};
use super::overwrite::Overwrite;
use super::resume::{ResumeLog, ResumeRecord};
use super::segment::EncodedSegment;
use super::sink::{Sink, SinkWriter};
use crate::format::PARTIAL_FILE_SUFFIX;

/// The data files of a finished download.
#[derive(Clone, Copy, Debug)]
pub struct OutputSummary {
    /// The number of data files.
    pub file_count: usize,
    /// Their total size.
    pub size_bytes: u64,
}

/// Appends segments to a sink's files, which it splits by partition and size.
pub struct OutputWriter {
    sink: Box<dyn Sink>,
    encoder: Arc<SegmentEncoder>,
    manifest: Manifest,
    files: Vec<OutputFile>,
    /// The index of each partition's unfinished file.
    active_files: HashMap<PartitionValues, usize>,
    /// The open files by index, least recently used first.
    open_writers: VecDeque<(usize, Box<dyn SinkWriter>)>,
    resume_log: Option<ResumeLog>,
    /// Holds the last finished file's lock, which excludes a concurrent download to the same path
    /// until the file is published.
    last_finished_writer: Option<Box<dyn SinkWriter>>,
    overwrite: Option<Overwrite>,
}

impl OutputWriter {
    /// Creates a writer for the segments of `encoder`. It opens no file yet.
    pub fn new(sink: Box<dyn Sink>, encoder: Arc<SegmentEncoder>, manifest: Manifest) -> Self {
        Self {
            sink,
            encoder,
            manifest,
            files: Vec::new(),
            active_files: HashMap::new(),
            open_writers: VecDeque::new(),
            resume_log: None,
            last_finished_writer: None,
            overwrite: None,
        }
    }

    /// Sets whether an earlier download in the output directory is replaced. It is deleted just
    /// before the first new file becomes visible, so it survives any failure until then.
    pub fn with_overwrite(mut self, overwrite: bool) -> Self {
        let options = *self.encoder.options();
        self.overwrite = (overwrite && options.is_directory).then(|| Overwrite::new(options));
        self
    }

    /// Returns whether an overwrite has begun to delete a finished download.
    pub fn has_deleted_export(&self) -> bool {
        self.overwrite
            .as_ref()
            .is_some_and(|overwrite| overwrite.has_deleted_export)
    }

    /// Returns the number of rows written, including those restored from an earlier run.
    pub fn row_count(&self) -> u64 {
        self.files.iter().map(|file| file.row_count).sum()
    }

    /// Checks that an output directory contains no files of another download.
    ///
    /// Shards may share a directory if their count, target, version and format are equal.
    /// `allow_own_files` permits files with the names that this download writes. An
    /// [overwrite](Self::with_overwrite) permits the files of any download, and no others.
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if there is such a file, or the store's error if listing fails.
    pub async fn check_directory(&self, allow_own_files: bool) -> Result<()> {
        let options = self.encoder.options();
        if !options.is_directory {
            return Ok(());
        }
        let directory = self.sink.open_directory()?;
        if self.overwrite.is_some() {
            return EarlierExport::load(&*directory).await.map(drop);
        }
        self.manifest
            .check_directory(&*directory, options, allow_own_files)
            .await
    }

    /// Deletes the data files that an interrupted run with the same options left in an output
    /// directory. If it contains any finished download, nothing is deleted.
    ///
    /// # Errors
    ///
    /// `Conflict` if another download is writing one of the files, or the store's error.
    pub async fn delete_unfinished_output(&self) -> Result<()> {
        let options = self.encoder.options();
        if !options.is_directory {
            return Ok(());
        }
        let directory = self.sink.open_directory()?;
        let objects = directory.list("", "").await?;
        let mut keys: Vec<_> = objects.into_iter().map(|object| object.key).collect();
        let manifest_name = options.format_manifest_name();
        if keys
            .iter()
            .any(|key| key.rsplit('/').next() == Some(&manifest_name))
        {
            return Ok(());
        }
        let is_own_file = |key: &str| {
            let mut components = key.rsplit('/');
            components
                .next()
                .is_some_and(|name| options.is_own_file_name(name))
                && components.all(|directory_name| directory_name.contains('='))
        };
        if !self.sink.properties().supports_append {
            // Such a sink publishes each file as soon as it is complete.
            keys.retain(|key| is_own_file(key));
            return directory.delete(keys).await;
        }
        let partial_names = keys
            .iter()
            .filter_map(|key| key.strip_suffix(PARTIAL_FILE_SUFFIX));
        for name in partial_names.filter(|name| is_own_file(name)) {
            let _locked_file = self.sink.open_file(name, 0)?;
            self.sink.discard_file(name);
        }
        Ok(())
    }

    /// Records each later segment in the log at `path`. Blocks.
    ///
    /// With `is_resuming`, first restores the logged segments that the partial files still hold.
    /// Otherwise clears the log. Does nothing for a format whose files cannot be continued.
    ///
    /// # Errors
    ///
    /// `Storage` if the log cannot be opened or truncated.
    pub fn open_resume_log(&mut self, path: &Path, is_resuming: bool) -> Result<()> {
        if !self.encoder.options().can_continue_files() {
            return Ok(());
        }
        let restore = |record| is_resuming && self.restore_segment(record).is_some();
        self.resume_log = Some(ResumeLog::open(path, restore)?);
        Ok(())
    }

    /// Returns whether segments are being recorded in a resume log.
    pub fn has_resume_log(&self) -> bool {
        self.resume_log.is_some()
    }

    /// Stops recording segments.
    pub fn close_resume_log(&mut self) {
        self.resume_log = None;
    }

    /// Marks an output directory as unfinished until its manifest is written. Call it before the
    /// first segment is written.
    ///
    /// # Errors
    ///
    /// `Conflict` if another overwrite of the directory is running, or the sink's error.
    pub async fn mark_unfinished(&mut self) -> Result<()> {
        let options = self.encoder.options();
        if !options.is_directory {
            return Ok(());
        }
        match &mut self.overwrite {
            Some(overwrite) => overwrite.acquire_marker(&*self.sink).await,
            None => create_marker(&*self.sink, options, Bytes::new()).await,
        }
    }

    /// Appends a segment to its partition's file, or to a new file if that one is full.
    ///
    /// # Errors
    ///
    /// The sink's error.
    pub async fn write_segment(&mut self, segment: EncodedSegment) -> Result<()> {
        let file_index = self.select_file(&segment).await?;
        let size_bytes = segment.body.size_bytes();
        let metadata = segment.body.to_metadata();
        let file = &mut self.files[file_index];
        let offset = file.size_bytes;
        let buffers = file.encode_segment(segment.body, segment.row_count).await?;
        let end_offset = file.size_bytes;

        let writer = self.append_buffers(file_index, offset, buffers).await?;
        self.open_writers.push_back((file_index, writer));
        if let Some(resume_log) = &mut self.resume_log
            && let Some(metadata) = metadata
        {
            resume_log.append_record(&ResumeRecord {
                file_index,
                partition_values: segment.partition_values,
                row_count: segment.row_count,
                end_offset,
                size_bytes,
                crc: segment.crc,
                metadata,
            });
        }
        Ok(())
    }

    /// Finishes and publishes every file, and then a directory's manifest.
    ///
    /// An output with no rows gets one file with no rows.
    ///
    /// # Errors
    ///
    /// The sink's error.
    pub async fn finish(&mut self) -> Result<OutputSummary> {
        if self.files.is_empty() {
            let file = self.encoder.create_file(0, &Vec::new())?;
            self.add_file(file);
        }
        for file_index in 0..self.files.len() {
            if !self.files[file_index].is_finished() {
                self.finish_file(file_index).await?;
            }
        }
        self.prepare_publication().await?;
        for file in &self.files {
            self.sink.publish_file(&file.name)?;
        }
        if self.encoder.options().is_directory {
            self.write_manifest().await?;
        }
        Ok(OutputSummary {
            file_count: self.files.len(),
            size_bytes: self.files.iter().map(|file| file.size_bytes).sum(),
        })
    }

    /// Deletes the unpublished files, on a best-effort basis.
    pub async fn discard_files(&self) {
        for file in &self.files {
            self.sink.discard_file(&file.name);
        }
        let options = self.encoder.options();
        if let Some(overwrite) = &self.overwrite {
            overwrite.delete_unused_marker(&*self.sink).await;
        } else if options.is_directory {
            delete_unused_marker(&*self.sink, options).await;
        }
    }

    /// After a `Conflict`, undoes what an overwrite has added to another one's directory, on a
    /// best-effort basis.
    pub async fn repair_directory(&self) {
        if let Some(overwrite) = &self.overwrite {
            // The conflict is the error to report.
            let _ = overwrite.repair_directory(&*self.sink, &self.files).await;
        }
    }

    /// An overwrite has deleted all earlier files when it publishes one, so it never replaces any.
    fn open_file(&self, name: &str, offset: u64) -> Result<Box<dyn SinkWriter>> {
        if self.overwrite.is_some() && offset == 0 {
            return self.sink.open_new_file(name);
        }
        self.sink.open_file(name, offset)
    }

    async fn prepare_publication(&mut self) -> Result<()> {
        match &mut self.overwrite {
            Some(overwrite) => {
                overwrite
                    .prepare_publication(&*self.sink, &self.files)
                    .await
            }
            None => Ok(()),
        }
    }

    /// Makes `file` the active file of its partition, and returns its index.
    fn add_file(&mut self, file: OutputFile) -> usize {
        let file_index = self.files.len();
        self.active_files
            .insert(file.partition_values.clone(), file_index);
        self.files.push(file);
        file_index
    }

    fn restore_segment(&mut self, record: ResumeRecord) -> Option<()> {
        if record.file_index != self.files.len() {
            let file = self.files.get_mut(record.file_index)?;
            return record.restore_segment(file, &*self.sink);
        }
        let mut file = self
            .encoder
            .create_file(record.file_index, &record.partition_values)
            .ok()?;
        record.restore_segment(&mut file, &*self.sink)?;
        self.add_file(file);
        Some(())
    }

    /// Returns the index of the file that takes `segment`, after finishing a full one.
    async fn select_file(&mut self, segment: &EncodedSegment) -> Result<usize> {
        if let Some(&file_index) = self.active_files.get(&segment.partition_values) {
            let file = &self.files[file_index];
            let size_bytes = file.estimate_size_with(&segment.body);
            let row_count = file.row_count + segment.row_count as u64;
            let max_file_bytes = self.encoder.options().max_file_bytes;
            if max_file_bytes.is_none_or(|max_bytes| size_bytes <= max_bytes)
                && self.encoder.fits_one_file(row_count)
            {
                return Ok(file_index);
            }
            self.finish_file(file_index).await?;
        }
        let file = self
            .encoder
            .create_file(self.files.len(), &segment.partition_values)?;
        Ok(self.add_file(file))
    }

    /// Appends `buffers` at `offset`, and returns the file's writer, removed from `open_writers`.
    async fn append_buffers(
        &mut self,
        file_index: usize,
        offset: u64,
        buffers: Vec<Bytes>,
    ) -> Result<Box<dyn SinkWriter>> {
        let position = self
            .open_writers
            .iter()
            .position(|(index, _)| *index == file_index);
        let mut writer = match position.and_then(|position| self.open_writers.remove(position)) {
            Some((_, writer)) => writer,
            None => {
                self.enforce_open_file_limit().await?;
                self.open_file(&self.files[file_index].name, offset)?
            }
        };
        writer.write(buffers).await?;
        Ok(writer)
    }

    /// Closes the least recently used file if no other may be opened.
    async fn enforce_open_file_limit(&mut self) -> Result<()> {
        let properties = self.sink.properties();
        if self.open_writers.len() < properties.max_open_files {
            return Ok(());
        }
        if properties.supports_append && self.encoder.options().can_continue_files() {
            self.open_writers.pop_front();
        } else if let Some(&(file_index, _)) = self.open_writers.front() {
            // The file cannot be reopened, so its partition continues in a new one.
            Box::pin(self.finish_file(file_index)).await?;
        }
        Ok(())
    }

    async fn finish_file(&mut self, file_index: usize) -> Result<()> {
        let file = &mut self.files[file_index];
        if self.active_files.get(&file.partition_values) == Some(&file_index) {
            self.active_files.remove(&file.partition_values);
        }
        let offset = file.size_bytes;
        let footer = file.finish()?;
        let mut writer = self.append_buffers(file_index, offset, footer).await?;
        if !self.sink.properties().supports_append {
            // Such a sink publishes each file as soon as it is complete.
            self.prepare_publication().await?;
        }
        writer.finish().await?;
        self.last_finished_writer = Some(writer);
        Ok(())
    }

    async fn write_manifest(&mut self) -> Result<()> {
        let options = self.encoder.options();
        let name = options.format_manifest_name();
        let manifest = self.manifest.to_json(options, &self.files);
        let mut locked_writer = None;
        if let Some(overwrite) = &mut self.overwrite {
            overwrite.check_files(&*self.sink, &self.files).await?;
            locked_writer = overwrite.manifest_writer.take();
        }
        let mut writer = match locked_writer {
            Some(writer) => writer,
            None => self.open_file(&name, 0)?,
        };
        writer.write(vec![format!("{manifest:#}\n").into()]).await?;
        writer.finish().await?;
        self.sink.publish_file(&name)?;
        if let Some(overwrite) = &self.overwrite {
            overwrite.check_marker(&*self.sink).await?;
        }
        // On disk, the marker has become the manifest, so any marker is a later download's.
        if !self.sink.properties().supports_append {
            delete_marker(&*self.sink, options).await;
        }
        Ok(())
    }
}
