//! Deletes objects under an S3 prefix: all of them, or those listed in a file or a database.
//!
//! Batches of keys are validated, deleted concurrently, and counted in their original order. The
//! journal therefore needs a single position: every key before it is deleted or in the failed file.

mod batch;
mod deletion;
mod denials;
mod failed_keys;
mod guard;
mod keys;
mod options;
mod scope;
mod summary;
mod worker;

pub use deletion::delete_objects;
pub use options::{DeleteOptions, KeyFile, KeyFormat, KeyQuery, KeySource};
pub use summary::{DeleteError, DeleteSummary};
pub use tunnel_database::redact_password;
