//! Local disk and S3 behind one [`Store`] trait, with put-if-absent, durability and retries.

mod disk;
mod key;
mod mounted;
mod open;
mod retry;
pub mod s3;
mod single_flight;
mod traits;

pub use disk::{DiskStore, is_out_of_space, is_temporary_file, sync_directory};
pub use mounted::{MountedStore, strip_url_options};
pub use open::open_store;
pub use retry::{LockHolder, RetryScope, inherit_retry_timeout, with_retry_timeout};
pub use single_flight::SingleFlight;
pub use traits::{ObjectMeta, ObjectWriter, ReserveShare, Store};
