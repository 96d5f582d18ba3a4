//! S3 access. A [`Bucket`] operates on raw keys, and an [`S3Store`] is a store under a prefix.
//!
//! Unless documented otherwise, a request is retried for 30 seconds while it fails with a transient
//! error, and then fails with `Unavailable`. A permanent failure is `Storage`.

mod bucket;
mod concurrency_limit;
mod config;
mod delete_requests;
mod deleter;
mod direct_put;
mod error;
mod listing;
mod multipart;
mod object;
mod payload;
mod request_template;
mod store;

pub use bucket::Bucket;
pub use config::{S3Config, split_url};
pub use deleter::{BatchDeleter, MAX_DELETE_BATCH_KEYS};
pub use direct_put::DirectPutClient;
pub use listing::{ListOptions, ListPage, PageToken};
pub use multipart::{MultipartWriter, PART_BYTES};
pub use object::S3Object;
pub use payload::{ChecksumStatus, DEFAULT_CONTENT_TYPE, WriteReceipt};
pub use store::S3Store;
