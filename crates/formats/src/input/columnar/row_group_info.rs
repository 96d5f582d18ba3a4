//! The size of a Parquet row group, and the ranges of rows into which it is split.

use tunnel_types::limits::{MAX_BATCH_ROWS, MAX_ROW_GROUP_VALUES, MIB, TARGET_ROW_GROUP_ROWS};

// A row group passes through only if it is large enough to store efficiently, by rows or by bytes,
// and small enough for the server to decode at once.
const MIN_PASSTHROUGH_ROWS: usize = TARGET_ROW_GROUP_ROWS / 4;
const MIN_PASSTHROUGH_STORED_BYTES: usize = 4 * MIB;
const MAX_PASSTHROUGH_STORED_BYTES: usize = 32 * MIB;
const MAX_PASSTHROUGH_DECODED_BYTES: usize = 192 * MIB;
const TARGET_SLICE_UNCOMPRESSED_BYTES: usize = 64 * MIB;
/// Spark and pyarrow end a page after this many rows, so slices of a multiple of it cut fewer pages.
const COMMON_PAGE_ROWS: usize = 20_000;

const TARGET_TASK_DECODED_BYTES: usize = 16 * MIB;

/// The position and size of a row group, from the footer.
#[derive(Clone, Copy)]
pub(super) struct RowGroupInfo {
    pub(super) index: usize,
    /// The zero-based index of its first row in the file.
    pub(super) first_row: u64,
    pub(super) row_count: usize,
    /// The number of values in all leaves, including NULLs.
    pub(super) value_count: usize,
    pub(super) stored_bytes: usize,
    pub(super) uncompressed_bytes: usize,
    /// An estimate of its size as Arrow arrays.
    pub(super) decoded_bytes: usize,
}

impl RowGroupInfo {
    pub(super) fn is_too_small(&self) -> bool {
        self.row_count == 0
            || self.row_count < MIN_PASSTHROUGH_ROWS
                && self.stored_bytes < MIN_PASSTHROUGH_STORED_BYTES
    }

    pub(super) fn is_too_large(&self) -> bool {
        self.row_count > MAX_BATCH_ROWS
            || self.stored_bytes > MAX_PASSTHROUGH_STORED_BYTES
            || self.decoded_bytes > MAX_PASSTHROUGH_DECODED_BYTES
    }

    /// Aims at no more than half of each limit, since rows differ in size.
    pub(super) fn compute_rows_per_slice(&self) -> usize {
        let slice_count = (self.row_count.div_ceil(MAX_BATCH_ROWS / 2))
            .max(self.value_count.div_ceil(MAX_ROW_GROUP_VALUES / 2))
            .max(self.stored_bytes.div_ceil(MAX_PASSTHROUGH_STORED_BYTES / 2))
            .max(
                self.uncompressed_bytes
                    .div_ceil(TARGET_SLICE_UNCOMPRESSED_BYTES),
            );
        match self.row_count.div_ceil(slice_count) {
            row_count if row_count < 4 * COMMON_PAGE_ROWS => row_count.max(1),
            row_count => row_count.next_multiple_of(COMMON_PAGE_ROWS),
        }
    }

    pub(super) fn compute_rows_per_decode_task(&self) -> usize {
        let row_count =
            self.row_count.saturating_mul(TARGET_TASK_DECODED_BYTES) / self.decoded_bytes.max(1);
        row_count.clamp(1, TARGET_ROW_GROUP_ROWS)
    }
}
