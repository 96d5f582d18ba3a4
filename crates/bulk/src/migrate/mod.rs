//! Migrates a tree of files while it is in use.
//!
//! The tree is divided into *owners*: the directories at a fixed depth, each of which is locked and
//! switched to the destination as a unit. A run first recovers the owners that the journal or the
//! destination shows as locked. It then copies each remaining owner in passes, which compare the
//! source with a copy manifest, and switches it by running the user's hooks.

mod context;
mod copy_manifest;
mod destination;
mod discovery;
mod hooks;
mod journal;
mod layout;
mod mirror;
mod names;
mod options;
mod owner;
mod pass;
mod paths;
mod record_log;
mod recovery;
mod report;
mod run;
mod scheduler;
mod source;
mod source_guard;

pub use hooks::Hooks;
pub use journal::{OwnerStatus, OwnerStep};
pub use layout::DEFAULT_KEY_LAYOUT;
pub use options::{
    MAX_OWNER_CONCURRENCY, MAX_OWNER_DEPTH, MAX_WORKER_COUNT, MigrationOptions, collect_owners,
};
pub use paths::{DestinationLocation, MigrationPaths};
pub use report::{EntryStatus, FileReport, ReportedEntry};
pub use run::{MigrationSummary, get_migration_status, migrate_tree};
