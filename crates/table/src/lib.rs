//! Delta Lake tables: the log, the catalog, transactions, scans, data files, DDL, restore and vacuum.
//!
//! A [`Catalog`] resolves a table name to a [`Table`]: a [`Log`] and a [`Snapshot`] of it. Every log
//! entry is written by a [`Transaction`], and every read is planned by a [`ScanPlan`].
//!
//! A process holds only caches. All state is in the stores, and replicas coordinate only through
//! objects that are created if absent.

mod attachment;
mod attachment_path;
mod catalog;
mod changes;
pub mod channels;
mod commit_lock;
mod commit_pause;
mod commit_window;
mod concurrency;
mod confirmation;
mod copier;
mod data_file;
pub mod ddl;
mod delete;
mod delta;
mod dropped_columns;
mod environment;
mod external;
mod group_commit;
mod history;
mod label_txns;
pub mod labels;
pub mod load_records;
pub mod merge;
mod operation;
mod operation_record;
mod optimize;
mod partitions;
mod rebase;
pub mod records;
mod rename;
mod restore;
pub mod retention;
mod rewrite;
mod row_removal;
mod scan;
pub mod schema_change;
mod stores;
#[cfg(test)]
mod test_fixtures;
mod time_travel;
mod transaction;
mod undrop;
pub mod upsert;
pub mod vacuum;
mod verification;
mod writer_guard;

pub use attachment::{attach_table, check_not_detached};
pub use catalog::{Catalog, NewTable, Table, build_table_not_found_error};
pub use changes::{
    ChangeRange, are_changes_retained, are_rows_unchanged_since, build_changes_vacuumed_error,
    may_have_removed_rows_since, plan_changes,
};
pub use commit_lock::CommitLock;
pub use commit_pause::CommitPause;
pub use commit_window::{CommitWindow, WindowState};
pub use concurrency::{MAX_CONCURRENT_REQUESTS, collect_concurrently, run_concurrently};
pub use copier::FileCopier;
pub use data_file::slice_reader::{FetchedSlice, SliceIterator};
pub use data_file::slice_request::SliceOutput;
pub use data_file::writer::DataFileWriter;
pub use delete::{DeleteResult, delete_rows};
pub use delta::actions::{Add, Fence, StringMap};
pub use delta::audit::{DamagedLogFile, audit_log};
pub use delta::constraints::Constraint;
pub use delta::deletion_vector::DeletionVector;
pub use delta::entry::format_entry_key;
pub use delta::listing::LogListing;
pub use delta::location::Location;
pub use delta::log::Log;
pub use delta::paths::get_file_name;
pub use delta::physical_schema::{ColumnMappingMode, PhysicalField, PhysicalSchema};
pub use delta::properties::parse_interval_millis;
pub use delta::protocol::ChangeKind;
pub use delta::snapshot::{
    FLUSH_TXN_PREFIX, FileMap, STREAM_TXN_PREFIX, STREAM_TXN_TTL_MILLIS, Snapshot,
};
pub use delta::txn_expiry::{TXN_RETENTION_VERSIONS, TxnExpiry};
pub use environment::{Environment, SystemEnvironment};
pub use external::{ExternalScan, plan_external_scan};
pub use group_commit::{DefinitionState, EntryChanges, GroupMember, SharedEntry};
pub use history::{VersionSummary, read_history, read_recent_history, read_version_summaries};
pub use operation::Operation;
pub use operation_record::OperationRecord;
pub use optimize::{OptimizeMode, OptimizeResult, is_optimize_due, optimize_table};
pub use rename::rename_table;
pub use restore::{RestoreResult, restore_snapshot};
pub use rewrite::{FileSchema, Rewriter};
pub use row_removal::{FileUpdate, RemovalMethod, RowRemoval, RowRemover};
pub use scan::{FilterResources, RowGroupSlice, RowOffsets, ScanFile, ScanPlan};
pub use stores::{HOME_STORE, StoreRegistry};
pub use time_travel::find_version_at_time;
pub use transaction::{CommitResult, Transaction, select_overwritten_files};
pub use undrop::DroppedTable;
pub use vacuum::{LocationState, VacuumSummary};
pub use verification::{FileVerifier, VerifiedFile};
pub use writer_guard::{FileValidity, RevocationState, WriterGuard, generate_file_id};
