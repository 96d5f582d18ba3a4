//! Zero-copy exchange of batches with other libraries through the Arrow C stream interface.

use std::ffi::CStr;

use arrow_array::ffi::FFI_ArrowSchema;
use arrow_array::ffi_stream::{FFI_ArrowArrayStream, RecordBatchStreamReader};
use arrow_array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow_schema::{Field, Schema, SchemaRef};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tunnel_codec::mapping::build_unsupported_type_error;
use tunnel_runtime::cpu::catch_panic;
use tunnel_types::{Result, bail};

use crate::errors::to_py_err;

const STREAM_CAPSULE_NAME: &CStr = c"arrow_array_stream";
const SCHEMA_CAPSULE_NAME: &CStr = c"arrow_schema";
const STRUCT_FORMAT: &str = "+s";

/// A stream from another library. It is read on the calling thread, because its producer may be a
/// generator or a database cursor that is bound to that thread.
pub(crate) struct ImportedStream(RecordBatchStreamReader);

impl ImportedStream {
    pub(crate) fn from_object(object: &Bound<PyAny>) -> PyResult<Self> {
        let stream = take_ffi_stream(object)?;
        object
            .py()
            .detach(|| catch_panic(|| Self::from_ffi(stream)))
            .map_err(to_py_err)
    }

    /// Validates the schema first, so that an error names the column.
    fn from_ffi(mut stream: FFI_ArrowArrayStream) -> Result<Self> {
        let mut schema = FFI_ArrowSchema::empty();
        if stream.release().is_some()
            && let Some(get_schema) = stream.get_schema()
            // SAFETY: the stream has not been released, and `schema` is valid for writes.
            && unsafe { get_schema(&raw mut stream, &raw mut schema) } == 0
        {
            if schema.format() != STRUCT_FORMAT {
                bail!(
                    Invalid,
                    "the data is one column, not a table; put it in a table or a data frame, under its column name"
                );
            }
            schema.children().try_for_each(validate_field)?;
        }
        Ok(Self(RecordBatchStreamReader::try_new(stream)?))
    }

    pub(crate) fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    pub(crate) fn read_batch(&mut self, py: Python) -> PyResult<Option<RecordBatch>> {
        let result = py.detach(|| catch_panic(|| Ok(self.0.next().transpose()?)));
        py.check_signals()?;
        result.map_err(|error| to_py_err(error.with_context("cannot read the data")))
    }
}

/// Reads all of `table` while holding the GIL, so its stream must neither block nor run Python code.
pub(crate) fn import_in_memory_batches(table: &Bound<PyAny>) -> PyResult<Vec<RecordBatch>> {
    let stream = take_ffi_stream(table)?;
    let read_batches = || {
        let batches = ImportedStream::from_ffi(stream)?.0;
        Ok(batches.collect::<Result<_, _>>()?)
    };
    catch_panic(read_batches).map_err(to_py_err)
}

fn take_ffi_stream(object: &Bound<PyAny>) -> PyResult<FFI_ArrowArrayStream> {
    let capsule = object
        .call_method0("__arrow_c_stream__")?
        .cast_into::<PyCapsule>()?;
    let pointer = capsule.pointer_checked(Some(STREAM_CAPSULE_NAME))?;
    // SAFETY: a capsule with this name holds a stream, which its consumer may move out.
    Ok(unsafe { FFI_ArrowArrayStream::from_raw(pointer.as_ptr().cast()) })
}

fn validate_field(schema: &FFI_ArrowSchema) -> Result<()> {
    Field::try_from(schema).map_err(|cause| {
        build_unsupported_type_error(schema.name().unwrap_or_default(), schema.format())
            .with_source(cause)
    })?;
    Ok(())
}

/// Reads the `requested_schema` of a consumer. Returns `None` unless it is a capsule of a schema
/// with known types, since a producer may ignore the request.
pub(crate) fn import_requested_schema(requested_schema: &Bound<PyAny>) -> Option<Schema> {
    let capsule = requested_schema.cast::<PyCapsule>().ok()?;
    let pointer = capsule.pointer_checked(Some(SCHEMA_CAPSULE_NAME)).ok()?;
    // SAFETY: a capsule with this name holds a schema, which lives as long as the capsule.
    let schema = unsafe { pointer.cast::<FFI_ArrowSchema>().as_ref() };
    catch_panic(|| Ok(Schema::try_from(schema)?)).ok()
}

pub(crate) fn export_stream<'py>(
    py: Python<'py>,
    reader: impl RecordBatchReader + Send + 'static,
) -> PyResult<Bound<'py, PyCapsule>> {
    let stream = FFI_ArrowArrayStream::new(Box::new(reader));
    PyCapsule::new_with_value(py, stream, STREAM_CAPSULE_NAME)
}

/// Batches in memory, which an Arrow library can import any number of times.
#[pyclass(frozen, module = "tunnel._native")]
pub(crate) struct Batches {
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
}

impl Batches {
    pub(crate) fn new(schema: SchemaRef, batches: Vec<RecordBatch>) -> Self {
        Self { schema, batches }
    }
}

#[pymethods]
impl Batches {
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        // The interface allows a producer to ignore the request. The consumer then casts.
        drop(requested_schema);
        let batches = self.batches.clone().into_iter().map(Ok);
        export_stream(py, RecordBatchIterator::new(batches, self.schema.clone()))
    }

    /// The number of rows.
    fn __len__(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }
}
