//! A connection, and the operations that start from it.

use std::path::PathBuf;

use futures::{FutureExt, TryStreamExt};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tunnel_client::{Connection, Predicate, Target, parse_target, v1};
use tunnel_types::{PartitionSelector, PartitionTerm, Result, error, to_arrow_schema};

use crate::arrow::{Batches, ImportedStream};
use crate::columns::{ColumnTuple, to_column_tuples};
use crate::download::DownloadSession;
use crate::errors::to_py_err;
use crate::keywords::Keywords;
use crate::load_records::LoadRecord;
use crate::options::{
    take_batch_upload_options, take_download_options, take_input_spec, take_schema_overrides,
    take_session_options, take_settings, take_stream_options, take_text_stream_options,
    take_upload_options,
};
use crate::process_local::ProcessLocal;
use crate::progress::ProgressBridge;
use crate::query::take_download_query;
use crate::runtime::block_on;
use crate::stream_writer::StreamWriter;
use crate::text_stream::{Streamed, run_text_stream};
use crate::transfer::{Transfer, create_batch_channel};
use crate::upload::UploadSession;

#[derive(IntoPyObject)]
struct ConnectionInfo {
    is_embedded: bool,
    /// The store of an embedded server, or else the endpoint.
    location: String,
    project: String,
}

/// Becomes a dict with the fields of `tunnel.Description`.
#[derive(IntoPyObject)]
struct TableDescription {
    target: String,
    location: String,
    version: u64,
    rows: u64,
    bytes: u64,
    files: u64,
    partitions: u64,
    optimize_due: bool,
    lifecycle_days: Option<u32>,
    columns: Vec<ColumnTuple>,
    partition_columns: Vec<String>,
    primary_key: Vec<String>,
    order_by: Option<String>,
}

/// Becomes a dict with the fields of `tunnel.Channel`.
#[derive(IntoPyObject)]
struct Channel {
    name: String,
    offset: u64,
    epoch: u64,
    position: String,
}

/// Becomes a dict with the fields of `tunnel.Optimized`.
#[derive(IntoPyObject)]
struct Optimized {
    version: u64,
    removed_files: u64,
    added_files: u64,
    purged_rows: u64,
    skipped_files: u64,
}

/// A statement's rows as text or, for a SELECT, the session, columns and limit to read.
#[derive(Default, IntoPyObject)]
struct SqlResult {
    rows: Vec<Vec<Option<String>>>,
    session: Option<DownloadSession>,
    columns: Vec<String>,
    limit: Option<u64>,
    /// The value of `count(*)`.
    row_count: Option<u64>,
}

#[pyclass(frozen, module = "tunnel._native")]
pub(crate) struct Client(ProcessLocal<Connection>);

impl Client {
    fn get_sdk_client(&self) -> PyResult<&tunnel_client::Client> {
        Ok(&self.0.get()?.client)
    }

    fn parse_target(&self, target: &str) -> PyResult<Target> {
        parse_target(target, &self.0.get()?.project).map_err(to_py_err)
    }
}

/// Returns the result of the last statement, and closes the sessions of earlier SELECTs.
async fn run_statements(connection: &Connection, statements: &str) -> Result<SqlResult> {
    let client = &connection.client;
    let mut results = client.run_sql(statements, &connection.project).await?;
    let mut last_result = SqlResult::default();
    let mut open_session: Option<tunnel_client::DownloadSession> = None;
    while let Some(result) = results.try_next().await? {
        if let Some(session) = open_session {
            session.close().await?;
        }
        open_session = result
            .download
            .map(|status| client.attach_download_from_status(status))
            .transpose()?;
        let to_texts = |cells: Vec<v1::Cell>| cells.into_iter().map(|cell| cell.text).collect();
        let rows = result.rows.into_iter().map(|row| to_texts(row.cells));
        last_result = SqlResult {
            rows: rows.collect(),
            session: open_session.clone().map(DownloadSession::new),
            columns: result.columns,
            limit: result.limit,
            row_count: result.row_count,
        };
    }
    Ok(last_result)
}

#[pymethods]
impl Client {
    #[new]
    fn new(py: Python, settings: &Bound<PyDict>, progress_callback: Py<PyAny>) -> PyResult<Self> {
        let mut settings = Keywords::convert_all(settings, take_settings)?;
        let progress = ProgressBridge::new(progress_callback);
        settings.progress = progress.create_listener();
        let connection = block_on(py, settings.connect())?;
        progress.flush(py)?;
        Ok(Self(ProcessLocal::new(connection)))
    }

    fn get_info(&self) -> PyResult<ConnectionInfo> {
        let connection = self.0.get()?;
        Ok(ConnectionInfo {
            is_embedded: connection.is_embedded(),
            location: connection.location.clone(),
            project: connection.project.clone(),
        })
    }

    fn wait_for_background_tasks(&self, py: Python) -> PyResult<()> {
        block_on(py, self.0.get()?.wait_for_background_tasks().map(Ok))
    }

    /// Returns `target` restricted to the partition values, which are quoted as needed.
    fn format_target(
        &self,
        target: &str,
        partition: Vec<(String, Option<String>)>,
    ) -> PyResult<String> {
        let mut target = self.parse_target(target)?;
        let terms = partition.into_iter().map(|(column, value)| PartitionTerm {
            column,
            selector: PartitionSelector::Equals(value),
        });
        target.partition.extend(terms);
        let text = target.to_string();
        // A key that contains target syntax would select other partitions.
        if !self
            .parse_target(&text)
            .is_ok_and(|parsed| parsed == target)
        {
            return Err(to_py_err(error!(
                Invalid,
                "a key of `partition` is not a valid column name"
            )));
        }
        Ok(text)
    }

    fn run_sql(&self, py: Python, statements: &str) -> PyResult<SqlResult> {
        block_on(py, run_statements(self.0.get()?, statements))
    }

    fn attach_table(&self, py: Python, table: &str, location: &str) -> PyResult<()> {
        let table = self.parse_target(table)?;
        block_on(py, self.get_sdk_client()?.attach_table(&table, location)).map(drop)
    }

    fn describe_table(&self, py: Python, target: &str) -> PyResult<TableDescription> {
        let target = self.parse_target(target)?;
        let table = block_on(py, self.get_sdk_client()?.describe_table(&target))?;
        let primary_key = table.primary_key.as_ref();
        Ok(TableDescription {
            primary_key: primary_key.map_or_default(|key| key.columns.clone()),
            order_by: primary_key.and_then(|key| key.order_by.clone()),
            target: table.target.to_string(),
            location: table.location,
            version: table.version,
            rows: table.row_count,
            bytes: table.size_bytes,
            files: table.file_count,
            partitions: table.partition_count,
            optimize_due: table.is_optimize_due,
            lifecycle_days: table.lifecycle_days,
            columns: to_column_tuples(&table.schema.columns),
            partition_columns: table.schema.partition_columns,
        })
    }

    fn list_channels(&self, py: Python, table: &str) -> PyResult<Vec<Channel>> {
        let table = self.parse_target(table)?;
        let channels = block_on(py, self.get_sdk_client()?.list_channels(&table))?;
        let channels = channels.into_iter().map(|channel| Channel {
            name: channel.name,
            offset: channel.offset,
            epoch: channel.epoch,
            position: channel.position,
        });
        Ok(channels.collect())
    }

    fn drop_channel(&self, py: Python, table: &str, name: &str) -> PyResult<u64> {
        let table = self.parse_target(table)?;
        block_on(py, self.get_sdk_client()?.drop_channel(&table, name))
    }

    fn list_load_records(&self, py: Python, table: &str) -> PyResult<Vec<LoadRecord>> {
        let table = self.parse_target(table)?;
        let records = block_on(py, self.get_sdk_client()?.list_load_records(&table))?;
        Ok(records.into_iter().map(Into::into).collect())
    }

    fn list_loaded_files(&self, py: Python, table: &str, name: &str) -> PyResult<Vec<String>> {
        let table = self.parse_target(table)?;
        block_on(py, self.get_sdk_client()?.list_loaded_files(&table, name))
    }

    fn forget_load_record(&self, py: Python, table: &str, name: &str) -> PyResult<u64> {
        let table = self.parse_target(table)?;
        block_on(py, self.get_sdk_client()?.forget_load_record(&table, name))
    }

    fn forget_loaded_files(
        &self,
        py: Python,
        table: &str,
        name: &str,
        files: Vec<String>,
    ) -> PyResult<u64> {
        let client = self.get_sdk_client()?;
        let table = self.parse_target(table)?;
        block_on(py, client.forget_loaded_files(&table, name, &files))
    }

    fn optimize_table(&self, py: Python, target: &str, purge: bool) -> PyResult<Optimized> {
        let target = self.parse_target(target)?;
        let result = block_on(py, self.get_sdk_client()?.optimize_table(&target, purge))?;
        Ok(Optimized {
            version: result.version,
            removed_files: result.removed_files,
            added_files: result.added_files,
            purged_rows: result.purged_rows,
            skipped_files: result.skipped_files,
        })
    }

    /// Returns a stream without batches that has the columns of an upload to `target`, and those
    /// that `delete_where` adds.
    fn create_empty_stream(
        &self,
        py: Python,
        target: &str,
        delete_where: Option<&str>,
    ) -> PyResult<Batches> {
        let target = self.parse_target(target)?;
        let whole_table = Target::from(target.table.clone());
        let schema = block_on(py, self.get_sdk_client()?.describe_table(&whole_table))?.schema;
        let target = target.resolve(&schema).map_err(to_py_err)?;
        let mut columns = target.get_batch_columns(&schema);
        if let Some(text) = delete_where {
            let predicate_columns = Predicate::parse(text)
                .and_then(|predicate| predicate.infer_missing_columns(&schema.columns));
            columns.extend(predicate_columns.map_err(to_py_err)?);
        }
        Ok(Batches::new(to_arrow_schema(&columns), Vec::new()))
    }

    fn stream_text(
        &self,
        target: &str,
        options: &Bound<PyDict>,
        progress_callback: Py<PyAny>,
        should_stop: &Bound<PyAny>,
    ) -> PyResult<Streamed> {
        let client = self.get_sdk_client()?.clone();
        let target = self.parse_target(target)?;
        let options = Keywords::convert_all(options, take_text_stream_options)?;
        run_text_stream(client, target, options, progress_callback, should_stop)
    }

    fn start_upload(
        &self,
        paths: Vec<PathBuf>,
        target: &str,
        options: &Bound<PyDict>,
        progress_callback: Py<PyAny>,
    ) -> PyResult<Transfer> {
        let client = self.get_sdk_client()?.clone();
        let target = self.parse_target(target)?;
        let (input, mut options) = Keywords::convert_all(options, |keywords| {
            Ok((
                take_input_spec(keywords, paths)?,
                take_upload_options(keywords)?,
            ))
        })?;
        Ok(Transfer::start(progress_callback, None, |job| async move {
            options.job = job;
            client.upload_input(&input, &target, &options).await
        }))
    }

    /// `first_stream` supplies the schema. The transfer accepts further streams.
    fn start_stream_upload(
        &self,
        first_stream: &Bound<PyAny>,
        target: &str,
        options: &Bound<PyDict>,
        progress_callback: Py<PyAny>,
    ) -> PyResult<Transfer> {
        let client = self.get_sdk_client()?.clone();
        let target = self.parse_target(target)?;
        let mut options = Keywords::convert_all(options, take_batch_upload_options)?;
        // Fail before a batch is consumed from a stream that can be read only once.
        options.validate_with_job().map_err(to_py_err)?;
        let (input, reader) = create_batch_channel(ImportedStream::from_object(first_stream)?);
        let upload = |job| async move {
            options.job = job;
            client.upload_batches(reader, &target, &options).await
        };
        Ok(Transfer::start(progress_callback, Some(input), upload))
    }

    fn start_download(
        &self,
        target: &str,
        path: PathBuf,
        options: &Bound<PyDict>,
        progress_callback: Py<PyAny>,
    ) -> PyResult<Transfer> {
        let client = self.get_sdk_client()?.clone();
        let target = self.parse_target(target)?;
        let mut options = Keywords::convert_all(options, take_download_options)?;
        Ok(Transfer::start(progress_callback, None, |job| async move {
            options.job = job;
            client.download(&target, path, &options).await
        }))
    }

    /// With a `schema_source`, the commit creates a missing table with that stream's schema.
    fn create_upload(
        &self,
        py: Python,
        target: &str,
        schema_source: Option<Bound<PyAny>>,
        input_schema_source: Option<Bound<PyAny>>,
        options: &Bound<PyDict>,
    ) -> PyResult<UploadSession> {
        let client = self.get_sdk_client()?;
        let target = self.parse_target(target)?;
        let (mut session_options, overrides) = Keywords::convert_all(options, |keywords| {
            Ok((
                take_session_options(keywords)?,
                take_schema_overrides(keywords)?,
            ))
        })?;
        overrides
            .clone()
            .enable_with_schema_mode(schema_source.is_some(), session_options.schema_mode)
            .map_err(to_py_err)?;
        let import_schema = |source: Option<Bound<PyAny>>| {
            let stream = source.as_ref().map(ImportedStream::from_object);
            PyResult::Ok(stream.transpose()?.map(|stream| stream.schema()))
        };
        let table_schema = import_schema(schema_source)?;
        let input_schema = import_schema(input_schema_source)?;
        let session = block_on(py, async {
            let infer_schema = |arrow_schema| overrides.infer_schema(arrow_schema, &target);
            session_options.create = table_schema.map(infer_schema).transpose()?;
            session_options.input_schema = input_schema.map(infer_schema).transpose()?;
            client.create_upload(&target, &session_options).await
        })?;
        Ok(UploadSession::new(client, session))
    }

    fn open_stream(
        &self,
        py: Python,
        target: &str,
        options: &Bound<PyDict>,
    ) -> PyResult<StreamWriter> {
        let options = Keywords::convert_all(options, take_stream_options)?;
        let client = self.get_sdk_client()?;
        let target = self.parse_target(target)?;
        block_on(py, client.open_stream(&target, &options)).map(StreamWriter::new)
    }

    fn attach_upload(&self, py: Python, session_id: &str) -> PyResult<UploadSession> {
        let client = self.get_sdk_client()?;
        let session_id = session_id.parse().map_err(to_py_err)?;
        let session = block_on(py, client.attach_upload(session_id))?;
        Ok(UploadSession::new(client, session))
    }

    fn create_download(
        &self,
        py: Python,
        target: &str,
        options: &Bound<PyDict>,
        allows_inline_rows: bool,
    ) -> PyResult<DownloadSession> {
        let mut query = Keywords::convert_all(options, take_download_query)?;
        query.allows_inline_rows = allows_inline_rows;
        let client = self.get_sdk_client()?;
        let target = self.parse_target(target)?;
        block_on(py, client.create_download(&target, query)).map(DownloadSession::new)
    }

    fn attach_download(&self, py: Python, session_id: &str) -> PyResult<DownloadSession> {
        let client = self.get_sdk_client()?;
        let session_id = session_id.parse().map_err(to_py_err)?;
        block_on(py, client.attach_download(session_id)).map(DownloadSession::new)
    }
}
