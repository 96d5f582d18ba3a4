//! A store in a local directory.
//!
//! A new file is visible before its directory is synced, and its writer may crash in between. A
//! file therefore keeps its temporary hard link until that sync, and a reader that finds a file
//! with two links syncs the directories before relying on it.

mod path;
mod reserve;
mod store;
mod writer;

pub use path::{is_temporary_file, sync_directory};
pub use reserve::is_out_of_space;
pub use store::DiskStore;
