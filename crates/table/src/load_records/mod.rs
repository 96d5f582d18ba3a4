//! Load records: what a scheduled load has already added to a table, such as a cursor or a list of files.
//!
//! A record's state is in `txn` actions, and so is committed in the same entry as its rows. A negative
//! version removes one of them. `HASH` is that of the record's name.
//!
//! ```text
//! tunnel/load-record/HASH/JSON  the version that wrote the record, which is JSON
//! tunnel/load-revision/HASH     a random number that each change replaces; it outlives the record
//! tunnel/load-overwrite         the last version that replaced all rows while the table had a record
//! tunnel/load-overwrite-rows    the last of those versions that also added rows
//! ```
//!
//! A record only refers to its list of files, which is in immutable *segments* beside the log, so a
//! snapshot does not grow with that list.

pub(crate) mod changes;
mod forget;
pub(crate) mod segment;
mod segment_writer;
pub(crate) mod state;
#[cfg(test)]
mod tests;

pub use changes::write_load_record;
pub use forget::forget_load_record;
pub use segment::{FilePage, Segment, is_segment_key};
pub use segment_writer::SegmentWriter;
pub use state::{
    LoadName, LoadRecord, LoadState, MAX_LOAD_VALUE_BYTES, get_load_revision, get_load_state,
    list_load_states,
};
