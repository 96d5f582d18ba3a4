//! Upload and download sessions, which any number of processes can share by id.

mod block_stream;
mod block_writer;
mod download;
mod download_query;
mod inline_rows;
mod load_update;
mod local_read;
mod options;
mod range_reader;
mod replay;
mod small_upload;
mod upload;
mod upload_context;

pub(crate) use block_stream::validate_message_size;
pub use block_writer::BlockWriter;
pub(crate) use block_writer::cast_slice;
pub(crate) use download::ChunkUse;
pub use download::DownloadSession;
pub use download_query::DownloadQuery;
pub use load_update::LoadUpdate;
pub(crate) use load_update::MAX_CONCURRENT_PAGES;
pub use options::{BlockOptions, Blocks, CommitOptions, SessionOptions};
pub use small_upload::SmallUpload;
pub(crate) use small_upload::{EncodedRows, SmallUploadAttempt};
pub use upload::UploadSession;
pub(crate) use upload::{abort_upload, get_upload_status};
