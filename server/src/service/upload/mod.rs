//! Upload sessions.
//!
//! The `block_writer` stages and seals each attempt at a block. The `committer` selects one attempt
//! per block and stores the session's decision. The `finalizer` carries a decision out: the
//! `publisher` adds the files to the table's log, and then the outcome is stored. Later, the
//! `archiver` replaces the records of ended sessions with lines in the `archive`.

mod archive;
mod archiver;
mod attempt_comparator;
mod batch_verifier;
mod block_receiver;
mod block_writer;
mod channel_commit;
mod committer;
mod constraints;
pub(crate) mod damaged_sessions;
mod digest;
pub(crate) mod erasure;
mod finalizer;
mod group_append;
mod keys;
mod load_commit;
mod logged_commit;
pub(crate) mod missing_commits;
mod order_digest;
mod publisher;
mod read_state;
mod records;
mod repository;
mod sealed_blocks;
mod selection;
mod service;
mod session;
mod session_plan;
mod session_schema;
mod session_txns;
mod staged_commit;
mod staged_files;
mod staged_outcome;
mod staging;
pub(crate) mod sweeper;
pub(crate) mod txn_expiry;
mod upsert;
mod validation;
mod write_preparer;

pub(crate) use attempt_comparator::AttemptComparator;
pub(crate) use batch_verifier::BatchVerifier;
pub(crate) use block_receiver::{BlockMessage, BlockReceiver, DeferredBatch};
pub(crate) use block_writer::{BlockHeader, BlockWriter};
pub(crate) use channel_commit::ChannelOffset;
pub(crate) use committer::Committer;
pub(crate) use digest::Digests;
pub(crate) use finalizer::SessionFinalizer;
pub(crate) use load_commit::LoadUpdate;
pub(crate) use publisher::Publisher;
pub(crate) use records::{CommitSummary, Outcome, SessionRecord};
pub(crate) use repository::SessionRepository;
pub(crate) use selection::CommitRequest;
pub(crate) use service::{FinishShardRequest, UploadInfo, UploadService};
pub(crate) use session::{BlockInfo, UploadSession};
pub(crate) use session_plan::{CreateUploadRequest, find_writable_table, plan_session};
pub(crate) use staged_commit::compute_label_hash;
pub(crate) use staged_files::StagedFiles;
pub(crate) use staging::{BatchData, RowGroupBuffer};
pub(crate) use upsert::build_mixed_updates_error;
pub(crate) use write_preparer::ReadyWrite;
