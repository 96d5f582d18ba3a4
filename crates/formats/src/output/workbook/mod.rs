//! Excel workbooks, which are written row by row in constant memory.

mod cell;
mod settings;
mod writer;

pub(super) use settings::WorkbookSettings;
pub(super) use writer::{MAX_BUFFERED_BYTES, WorkbookWriter, estimate_compressed_size};
