//! The interface between an output writer and its destination.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use tunnel_store::Store;
use tunnel_types::Result;

/// What a [`Sink`] is, and what it supports.
#[derive(Clone, Copy, Debug)]
pub struct SinkProperties {
    /// The location is an existing directory, or its name ends in `/`.
    pub is_directory: bool,
    /// The sink is one byte stream, so it cannot hold several files, and bytes cannot be retracted.
    pub is_stream: bool,
    /// An unpublished file can be closed, read back and reopened at an offset, by a later run too.
    pub supports_append: bool,
    /// The maximum number of files to keep open at once.
    pub max_open_files: usize,
}

/// What a download is about to write.
#[derive(Clone, Debug)]
pub struct OutputDescription {
    /// The table version.
    pub version: u64,
    /// The id in the table's Delta metadata.
    pub table_id: String,
    /// The number of rows.
    pub row_count: u64,
    /// The total size of the data files from which the rows are selected.
    pub stored_bytes: u64,
}

/// A destination for a download: one file, or a directory of files.
///
/// Each `name` is relative to the sink's location, and the empty name is the location itself.
/// Except in a stream, a file must not be visible under its name before it is complete.
pub trait Sink: Send + Sync {
    /// Returns the sink's properties, which never change.
    fn properties(&self) -> SinkProperties;

    /// Is called once, before any row is fetched. The download waits for it.
    ///
    /// # Errors
    ///
    /// Any error with which the sink rejects the download.
    fn prepare(&self, _description: OutputDescription) -> BoxFuture<'_, Result<()>> {
        ready(Ok(())).boxed()
    }

    /// Opens a file for writing, and keeps its first `offset` bytes.
    ///
    /// `offset` is 0 unless the sink [supports appending](SinkProperties::supports_append).
    ///
    /// # Errors
    ///
    /// `Conflict` if another download is writing the file, and `Storage` if it cannot be opened.
    fn open_file(&self, name: &str, offset: u64) -> Result<Box<dyn SinkWriter>>;

    /// Like [`Self::open_file`] at offset 0. Where [`SinkWriter::finish`] publishes the file, it fails
    /// with `Conflict` instead of replacing another one.
    ///
    /// # Errors
    ///
    /// Those of [`Self::open_file`].
    fn open_new_file(&self, name: &str) -> Result<Box<dyn SinkWriter>> {
        self.open_file(name, 0)
    }

    /// Makes a finished file visible, unless [`SinkWriter::finish`] has already done so.
    ///
    /// # Errors
    ///
    /// `Storage` if the file cannot be published.
    fn publish_file(&self, _name: &str) -> Result<()> {
        Ok(())
    }

    /// Durably creates an unpublished file, unless it exists. Only a sink that
    /// [supports appending](SinkProperties::supports_append) has such files.
    ///
    /// # Errors
    ///
    /// `Storage` if the file cannot be created.
    fn reserve_file(&self, _name: &str) -> Result<()> {
        Ok(())
    }

    /// Deletes an unpublished file, on a best-effort basis.
    fn discard_file(&self, _name: &str) {}

    /// Reads bytes of an unpublished file, or returns `None` if they are not all readable. Blocks.
    fn read_partial_file(&self, _name: &str, _range: Range<u64>) -> Option<Bytes> {
        None
    }

    /// Opens the location as a directory, to inspect the files that it already contains.
    ///
    /// # Errors
    ///
    /// `Storage` if it cannot be opened, and `Internal` if the sink is a stream.
    fn open_directory(&self) -> Result<Box<dyn Store>>;
}

/// An open file of a [`Sink`]. Any lock on the file is held until the writer is dropped.
#[async_trait]
pub trait SinkWriter: Send + Sync {
    /// Appends `buffers` in order.
    ///
    /// # Errors
    ///
    /// `PipeClosed` if the reader of a pipe has exited, and otherwise the destination's error.
    async fn write(&mut self, buffers: Vec<Bytes>) -> Result<()>;

    /// Makes the written bytes durable. No write may follow.
    ///
    /// # Errors
    ///
    /// The destination's error, usually `Storage`.
    async fn finish(&mut self) -> Result<()>;
}
