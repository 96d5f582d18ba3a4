//! The calls that run a whole upload, download or stream.

use std::path::Path;

use arrow_array::RecordBatchReader;
use tunnel_database::DatabaseInput;
use tunnel_formats::input::Source;
use tunnel_formats::output::Sink;
use tunnel_types::{Result, Target};

use super::Client;
use crate::stream::{StreamOptions, StreamWriter};
use crate::transfer::download::{self, DownloadOptions, DownloadResult};
use crate::transfer::stream::{self, TextStreamError, TextStreamOptions, TextStreamResult};
use crate::transfer::upload::{self, UploadOptions, UploadResult};

impl Client {
    /// Uploads files, directories, globs, `s3://` URLs or `-` (standard input), and commits once.
    ///
    /// A failed upload commits nothing. See the [crate documentation](crate) for an example.
    ///
    /// # Errors
    ///
    /// - `Invalid` if the options break a [rule](UploadOptions::validate), or if bad records are
    ///   allowed and there is neither a bad file nor a journal to keep them.
    /// - `NotFound` if an input or the table does not exist.
    /// - `BadData` if a record does not fit the table.
    /// - `Conflict` if the input changed during the upload, the label was used for other rows, or the
    ///   table is not at [`if_version`](crate::CommitOptions::if_version).
    /// - `Interrupted` if the job is cancelled, and `OutcomeUnknown` if the commit's reply is lost.
    pub async fn upload(
        &self,
        paths: &[impl AsRef<Path>],
        target: &Target,
        options: &UploadOptions,
    ) -> Result<UploadResult> {
        let paths = paths.iter().map(|path| path.as_ref().to_owned()).collect();
        upload::upload_paths(&self.transport, paths, target, options).await
    }

    /// Uploads one snapshot of a PostgreSQL or MySQL table or query, and commits once.
    ///
    /// With [`UploadOptions::cursor`], it reads only the rows that earlier uploads have not loaded.
    ///
    /// # Errors
    ///
    /// Those of [`Self::upload`] and of the database. `BadData` also if an append's cursor column
    /// is NULL or not unique, and `Invalid` if the stored mark may be another source's.
    pub async fn upload_database(
        &self,
        database: &DatabaseInput,
        target: &Target,
        options: &UploadOptions,
    ) -> Result<UploadResult> {
        upload::upload_database(&self.transport, database, target, options).await
    }

    /// Uploads Arrow batches, and commits once. Columns are matched by name and converted exactly.
    ///
    /// # Errors
    ///
    /// As for [`Self::upload`].
    ///
    /// # Examples
    ///
    /// Create a table from a batch, and download it as JSON Lines:
    ///
    /// ```
    /// use std::sync::Arc;
    ///
    /// use tunnel_client::arrow_array::{ArrayRef, Int64Array, RecordBatch, RecordBatchIterator};
    /// use tunnel_client::{CreateTableOptions, DownloadOptions, UploadOptions};
    ///
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let directory = tempfile::tempdir()?;
    /// # let config = tunnel_server::Config::new(directory.path().join("store").to_string_lossy());
    /// # let server = tunnel_server::Server::open(config).await?;
    /// # let client = tunnel_client::Client::in_process(server.in_process());
    /// let ids: ArrayRef = Arc::new(Int64Array::from(vec![1, 2]));
    /// let batch = RecordBatch::try_from_iter([("id", ids)])?;
    /// let batches = RecordBatchIterator::new([Ok(batch.clone())], batch.schema());
    /// let options = UploadOptions {
    ///     create: Some(CreateTableOptions::default()),
    ///     ..UploadOptions::default()
    /// };
    /// let target = "orders".parse()?;
    /// client.upload_batches(batches, &target, &options).await?;
    ///
    /// let path = directory.path().join("orders.jsonl");
    /// client.download(&target, &path, &DownloadOptions::default()).await?;
    /// assert_eq!(std::fs::read_to_string(path)?, "{\"id\":1}\n{\"id\":2}\n");
    /// # Ok(())
    /// # }
    /// ```
    pub async fn upload_batches(
        &self,
        batches: impl RecordBatchReader + Send + 'static,
        target: &Target,
        options: &UploadOptions,
    ) -> Result<UploadResult> {
        upload::upload_batches(&self.transport, Box::new(batches), target, options).await
    }

    /// Uploads one [`Source`], which determines its own format, and commits once.
    ///
    /// Discarding bad records needs no file here: without one, the result has their
    /// [reasons](UploadResult::bad_record_reasons).
    ///
    /// # Errors
    ///
    /// As for [`Self::upload`].
    pub async fn upload_source(
        &self,
        source: Box<dyn Source>,
        target: &Target,
        options: &UploadOptions,
    ) -> Result<UploadResult> {
        upload::upload_source(&self.transport, source, target, options).await
    }

    /// Writes one version of `target` to a [`Sink`], without compression.
    ///
    /// # Errors
    ///
    /// As for [`Self::download`], and those of `sink`.
    pub async fn download_to_sink(
        &self,
        target: &Target,
        sink: Box<dyn Sink>,
        options: &DownloadOptions,
    ) -> Result<DownloadResult> {
        options.validate()?;
        download::download_to_sink(&self.transport, target, sink, Path::new(""), options).await
    }

    /// Writes one version of `target` to a file, a directory, an `s3://` URL or `-` (standard output).
    ///
    /// `path` is a directory if it is an existing one or ends in `/`. A file gets its final name
    /// only once it is complete. See [`Self::upload_batches`] for an example.
    ///
    /// `path` may also be a `postgres://` URL, with [`DownloadOptions::table`]. The rows are then
    /// written in one transaction.
    ///
    /// # Errors
    ///
    /// - `Invalid` if the options break a [rule](DownloadOptions::validate) or do not suit `path`.
    /// - `NotFound` if the table, version or session does not exist.
    /// - `AlreadyExists` if the directory holds other files, and `Conflict` if another download is writing the file.
    /// - `BadData` if a value needs quotes and quoting is off, or if the database table cannot store
    ///   a value exactly.
    /// - `OutcomeUnknown` if the result of the database's commit cannot be determined.
    /// - `Interrupted` if the job is cancelled, and `PipeClosed` if a pipe's reader exits.
    pub async fn download(
        &self,
        target: &Target,
        path: impl AsRef<Path>,
        options: &DownloadOptions,
    ) -> Result<DownloadResult> {
        download::download_table(&self.transport, target, path.as_ref(), options).await
    }

    /// Opens a stream into an existing table. See [`StreamWriter`] for an example.
    ///
    /// # Errors
    ///
    /// `Invalid` if the options break a [rule](StreamOptions::validate) or do not suit the table,
    /// and `NotFound` if the table does not exist.
    pub async fn open_stream(
        &self,
        target: &Target,
        options: &StreamOptions,
    ) -> Result<StreamWriter> {
        StreamWriter::open(&self.transport, target, options).await
    }

    /// Commits the records of standard input or of a [followed file](TextStreamOptions::follow) as
    /// they arrive, until the input ends or the job is cancelled.
    ///
    /// With a channel, a later call continues at the first uncommitted byte.
    ///
    /// # Errors
    ///
    /// The records before a faulty one stay committed, and the error counts them. Its kind is:
    /// - `Invalid` if the options break a [rule](TextStreamOptions::validate);
    /// - `NotFound` if the table does not exist, or the file of the channel's position is gone;
    /// - `BadData` if a record does not fit the table;
    /// - `Conflict` if the committed part of the input has changed;
    /// - otherwise that of [`StreamWriter::flush`].
    pub async fn stream_text(
        &self,
        target: &Target,
        options: &TextStreamOptions,
    ) -> Result<TextStreamResult, TextStreamError> {
        stream::stream_text(&self.transport, target, options).await
    }
}
