//! Reads a row range of a download session, from Python or through an exported Arrow C stream.

use std::ops::Range;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use arrow_array::{RecordBatch, RecordBatchIterator};
use arrow_schema::{ArrowError, DataType, Field, Schema, SchemaRef};
use futures::stream::BoxStream;
use futures::{FutureExt, TryStreamExt};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tokio::sync::Mutex;
use tunnel_client::DownloadSession;
use tunnel_types::{Result, error, escape_control_characters, to_arrow_schema};

use crate::arrow::{Batches, export_stream, import_requested_schema};
use crate::errors::to_py_err;
use crate::process_local::ProcessLocal;
use crate::runtime::{block_on, get_runtime, run_with_cleanup_timeout};

/// Closes a session that only one reader uses. Errors are ignored, since the session expires.
struct SessionGuard(Option<DownloadSession>);

impl SessionGuard {
    async fn close(&mut self) {
        if let Some(session) = self.0.take() {
            let _ = run_with_cleanup_timeout(session.close()).await;
        }
    }
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        if let Some(session) = self.0.take() {
            get_runtime().spawn(async move { run_with_cleanup_timeout(session.close()).await });
        }
    }
}

struct RangeStream {
    session: DownloadSession,
    rows: Range<u64>,
    /// Opened by the first read, whose consumer chooses the schema.
    batches: Option<BoxStream<'static, Result<RecordBatch>>>,
    session_guard: SessionGuard,
    is_finished: bool,
}

impl RangeStream {
    /// Every call must pass the same `schema`.
    async fn read_batch(&mut self, schema: &SchemaRef) -> Result<Option<RecordBatch>> {
        if self.is_finished {
            return Ok(None);
        }
        let batches = match self.batches.take() {
            Some(batches) => batches,
            None => self
                .session
                .read_with_schema(self.rows.clone(), schema.clone())?,
        };
        let batch = self.batches.insert(batches).try_next().await?;
        if batch.is_none() {
            self.is_finished = true;
            self.session_guard.close().await;
        }
        Ok(batch)
    }
}

/// Holds a stream until it is closed, fails or is moved to another consumer.
struct StreamSlot(ProcessLocal<Mutex<Option<RangeStream>>>);

impl StreamSlot {
    fn new(stream: Option<RangeStream>) -> Self {
        Self(ProcessLocal::new(Mutex::new(stream)))
    }

    fn take_stream(&self) -> PyResult<Option<RangeStream>> {
        Ok(self.0.try_lock()?.take())
    }

    /// A failure empties the slot, since the stream would otherwise continue after missing rows.
    fn read_with(
        &self,
        read: impl FnOnce(&mut RangeStream) -> PyResult<Option<RecordBatch>>,
    ) -> PyResult<Option<RecordBatch>> {
        let mut slot = self.0.try_lock()?;
        let mut stream = slot.take().ok_or_else(build_consumed_reader_error)?;
        let batch = read(&mut stream)?;
        *slot = Some(stream);
        Ok(batch)
    }
}

fn build_consumed_reader_error() -> PyErr {
    to_py_err(error!(
        Closed,
        "the reader is closed, has failed or was consumed, and can be read only once; open another"
    ))
}

/// Gives a view type to each text or binary field of `schema` for whose index and view type
/// `is_requested` returns true.
fn replace_with_views(
    schema: &Schema,
    is_requested: impl Fn(usize, &DataType) -> bool,
) -> SchemaRef {
    let fields = schema.fields().iter().enumerate().map(|(index, field)| {
        let view_type = match field.data_type() {
            DataType::Utf8 => DataType::Utf8View,
            DataType::Binary => DataType::BinaryView,
            _ => return field.clone(),
        };
        if !is_requested(index, &view_type) {
            return field.clone();
        }
        Arc::new(Field::clone(field).with_data_type(view_type))
    });
    Arc::new(Schema::new(Vec::from_iter(fields)))
}

/// The batches of an exported stream, which another library may read from any thread.
struct ExportedBatches {
    schema: SchemaRef,
    reader_slot: Arc<StreamSlot>,
    /// Filled at the first read. Some libraries export a stream only to inspect its schema, so the
    /// rows go to the first export that is read.
    owned_slot: Option<StreamSlot>,
    exporting_thread: ThreadId,
}

impl ExportedBatches {
    fn claim_slot(&mut self) -> PyResult<&StreamSlot> {
        let slot = match self.owned_slot.take() {
            Some(slot) => slot,
            None => StreamSlot::new(self.reader_slot.take_stream()?),
        };
        Ok(self.owned_slot.insert(slot))
    }

    fn read_batch(&mut self) -> PyResult<Option<RecordBatch>> {
        let schema = self.schema.clone();
        if thread::current().id() != self.exporting_thread {
            return self.claim_slot()?.read_with(|stream| {
                let result = get_runtime().block_on(stream.read_batch(&schema));
                result.map_err(to_py_err)
            });
        }
        Python::attach(|py| {
            let slot = self.claim_slot()?;
            let result = slot.read_with(|stream| block_on(py, stream.read_batch(&schema)));
            // The C stream interface reduces an exception to text, so Ctrl-C is raised again.
            if let Err(error) = &result
                && error.is_instance_of::<PyKeyboardInterrupt>(py)
            {
                // SAFETY: this function may be called at any time.
                unsafe { pyo3::ffi::PyErr_SetInterrupt() }
            }
            result
        })
    }
}

impl Iterator for ExportedBatches {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        let to_arrow_error = |error: PyErr| {
            let message = escape_control_characters(&error.to_string()).into_owned();
            ArrowError::ExternalError(message.into())
        };
        self.read_batch().map_err(to_arrow_error).transpose()
    }
}

#[pyclass(frozen, module = "tunnel._native")]
pub(crate) struct Reader {
    schema: SchemaRef,
    #[pyo3(get)]
    row_count: u64,
    #[pyo3(get)]
    version: u64,
    #[pyo3(get)]
    table_id: String,
    slot: Arc<StreamSlot>,
}

impl Reader {
    /// Must be called within the Tokio runtime.
    pub(crate) fn open(
        session: &DownloadSession,
        rows: Range<u64>,
        column_names: &[String],
        owns_session: bool,
    ) -> Result<Self> {
        let session_guard = SessionGuard(owns_session.then(|| session.clone()));
        let rows = session.resolve_range(rows)?;
        let columns = session
            .target()
            .select_columns(session.schema(), column_names)?;
        let stream = RangeStream {
            session: session.clone(),
            rows: rows.clone(),
            batches: None,
            session_guard,
            is_finished: false,
        };
        Ok(Self {
            schema: to_arrow_schema(&columns),
            row_count: rows.end - rows.start,
            version: session.version(),
            table_id: session.table_id().into(),
            slot: Arc::new(StreamSlot::new(Some(stream))),
        })
    }
}

#[pymethods]
impl Reader {
    /// Returns a reader of the same stream whose top-level text and binary columns are views. It must
    /// be called before the first read.
    fn with_views(&self) -> Self {
        Self {
            schema: replace_with_views(&self.schema, |_, _| true),
            row_count: self.row_count,
            version: self.version,
            table_id: self.table_id.clone(),
            slot: self.slot.clone(),
        }
    }

    /// Returns the schema, as a stream without batches.
    fn create_empty_stream(&self) -> Batches {
        Batches::new(self.schema.clone(), Vec::new())
    }

    fn read_batch(&self, py: Python) -> PyResult<Option<Batches>> {
        let batch = self
            .slot
            .read_with(|stream| block_on(py, stream.read_batch(&self.schema)))?;
        Ok(batch.map(|batch| Batches::new(self.schema.clone(), vec![batch])))
    }

    fn read_all(&self, py: Python, progress_callback: &Bound<PyAny>) -> PyResult<Batches> {
        let mut stream = self
            .slot
            .take_stream()?
            .ok_or_else(build_consumed_reader_error)?;
        let mut batches = Vec::new();
        let mut read_row_count = 0;
        while let Some(batch) = block_on(py, stream.read_batch(&self.schema))? {
            read_row_count += batch.num_rows();
            batches.push(batch);
            py.check_signals()?;
            let notices = Vec::<String>::new();
            progress_callback.call1((read_row_count, self.row_count, "rows", notices))?;
        }
        Ok(Batches::new(self.schema.clone(), batches))
    }

    /// Of `requested_schema`, only the view types are used. The consumer casts to any other type.
    fn export_stream<'py>(
        &self,
        py: Python<'py>,
        requested_schema: &Bound<PyAny>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        if self.slot.0.try_lock()?.is_none() {
            return Err(build_consumed_reader_error());
        }
        let requested_fields = import_requested_schema(requested_schema)
            .map(|schema| schema.fields)
            .unwrap_or_default();
        let schema = replace_with_views(&self.schema, |index, view_type| {
            let requested_field = requested_fields.get(index);
            requested_field.is_some_and(|field| field.data_type() == view_type)
        });
        let batches = ExportedBatches {
            schema: schema.clone(),
            reader_slot: self.slot.clone(),
            owned_slot: None,
            exporting_thread: thread::current().id(),
        };
        export_stream(py, RecordBatchIterator::new(batches, schema))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        let Some(mut stream) = self.slot.take_stream()? else {
            return Ok(());
        };
        drop(stream.batches);
        block_on(py, stream.session_guard.close().map(Ok))
    }
}
