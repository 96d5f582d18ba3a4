//! Writes one block of an upload session.

use futures::FutureExt;
use pyo3::prelude::*;
use tokio::sync::Mutex;
use tunnel_client::{Block, Column};
use tunnel_types::{ErrorKind, error};

use crate::arrow::ImportedStream;
use crate::errors::to_py_err;
use crate::process_local::ProcessLocal;
use crate::record::convert_record;
use crate::runtime::block_on;

/// The fields of `tunnel.Receipt`: block id, attempt, row count, CRC-32 and stored bytes.
#[derive(FromPyObject, IntoPyObject)]
pub(crate) struct Receipt(u32, u32, u64, u32, u64);

impl From<Block> for Receipt {
    fn from(block: Block) -> Self {
        Self(
            block.block,
            block.attempt,
            block.rows,
            block.crc32,
            block.bytes,
        )
    }
}

impl From<Receipt> for Block {
    fn from(Receipt(block, attempt, rows, crc32, bytes): Receipt) -> Self {
        Self {
            block,
            attempt,
            rows,
            crc32,
            bytes,
            sealed: true,
            source: String::new(),
        }
    }
}

#[pyclass(frozen, module = "tunnel._native")]
pub(crate) struct BlockWriter {
    columns: Vec<Column>,
    /// Each write takes the writer out, and puts it back only if the block's content is known. A
    /// block with a partial write can therefore never be finished.
    writer: ProcessLocal<Mutex<Option<Box<tunnel_client::BlockWriter>>>>,
}

impl BlockWriter {
    pub(crate) fn new(writer: tunnel_client::BlockWriter, columns: &[Column]) -> Self {
        Self {
            columns: columns.into(),
            writer: ProcessLocal::new(Mutex::new(Some(Box::new(writer)))),
        }
    }
}

fn build_closed_writer_error() -> PyErr {
    to_py_err(error!(
        Closed,
        "the writer is closed, or an earlier write failed; open the block again, and write it from its start"
    ))
}

#[pymethods]
impl BlockWriter {
    fn write_stream(&self, py: Python, stream: &Bound<PyAny>) -> PyResult<()> {
        let mut slot = self.writer.try_lock()?;
        let mut writer = slot.take().ok_or_else(build_closed_writer_error)?;
        let mut stream = ImportedStream::from_object(stream)?;
        while let Some(batch) = stream.read_batch(py)? {
            block_on(py, writer.write(batch))?;
        }
        *slot = Some(writer);
        Ok(())
    }

    fn write_record(&self, py: Python, record: &Bound<PyAny>) -> PyResult<()> {
        let values = convert_record(record, &self.columns)?;
        let mut slot = self.writer.try_lock()?;
        let mut writer = slot.take().ok_or_else(build_closed_writer_error)?;
        let mut write = writer.write_record(values).boxed();
        // Most records are only appended to a buffer, which is faster than releasing the GIL.
        let result = match (&mut write).now_or_never() {
            Some(result) => result,
            None => block_on(py, (&mut write).map(Ok))?,
        };
        drop(write);
        // A rejected record leaves the block unchanged.
        let error = result.as_ref().err();
        if error.is_none_or(|error| error.kind() == ErrorKind::BadData) {
            *slot = Some(writer);
        }
        result.map_err(to_py_err)
    }

    fn finish(&self, py: Python) -> PyResult<Receipt> {
        let writer = self.writer.try_lock()?.take();
        let writer = writer.ok_or_else(build_closed_writer_error)?;
        block_on(py, writer.finish()).map(Receipt::from)
    }

    fn discard(&self) -> PyResult<()> {
        self.writer.try_lock()?.take();
        Ok(())
    }
}
