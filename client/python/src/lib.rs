//! `tunnel._native`: the Rust SDK as blocking calls. The Python package defines the public API.
//!
//! Python code runs only on the calling thread, and no call blocks while it holds the GIL.

mod arrow;
mod block_writer;
mod client;
mod columns;
mod command;
mod download;
mod errors;
mod exit_status;
mod keywords;
mod load_records;
mod options;
mod process_local;
mod progress;
mod query;
mod reader;
mod record;
mod runtime;
mod stream_writer;
mod text_stream;
mod transfer;
mod upload;

use pyo3::prelude::*;

#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(exit_status::fail_at_exit, module)?)?;
    module.add_function(wrap_pyfunction!(command::run_command, module)?)?;
    module.add_class::<arrow::Batches>()?;
    module.add_class::<block_writer::BlockWriter>()?;
    module.add_class::<client::Client>()?;
    module.add_class::<download::DownloadSession>()?;
    module.add_class::<reader::Reader>()?;
    module.add_class::<stream_writer::StreamWriter>()?;
    module.add_class::<transfer::Transfer>()?;
    module.add_class::<upload::UploadSession>()
}
