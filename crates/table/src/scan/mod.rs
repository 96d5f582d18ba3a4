//! Plans every read: maps a snapshot, a projection and a predicate to files, row groups and rows.

mod column_bounds;
mod file;
mod filter;
mod footer_bounds;
mod log_bounds;
mod matched_values;
mod matches;
mod plan;
mod row_offsets;
mod slice;
#[cfg(test)]
mod tests;
mod text_bounds;

pub use file::ScanFile;
pub use matches::FilterResources;
pub use plan::ScanPlan;
pub use row_offsets::RowOffsets;
pub use slice::RowGroupSlice;
