//! Groups small batches to the size of a row group.

use arrow_array::RecordBatch;
use tunnel_types::limits::{MAX_BATCH_ROWS, TARGET_ROW_GROUP_BYTES, TARGET_ROW_GROUP_ROWS};

use crate::batch_size::{estimate_batch_size, split_batch};
use crate::layout::Layout;

/// The minimum size counted for an array, since a tiny array's overhead exceeds its values.
const MIN_ARRAY_BYTES: usize = 128;

/// Buffers batches, without copying them, until they are enough to encode.
pub struct BatchCoalescer {
    target_rows: usize,
    target_bytes: usize,
    buffered_batches: Vec<RecordBatch>,
    buffered_row_count: usize,
    buffered_bytes: usize,
}

impl BatchCoalescer {
    /// Creates a coalescer for batches of `layout`. If the layout has partition columns, it buffers
    /// more than one row group, because the rows will be split by partition.
    pub fn new(layout: &Layout) -> Self {
        if layout.partition_indexes().is_empty() {
            Self::for_single_partition()
        } else {
            Self::with_targets(MAX_BATCH_ROWS, TARGET_ROW_GROUP_BYTES * 3 / 2)
        }
    }

    /// Creates a coalescer that buffers one row group.
    pub fn for_single_partition() -> Self {
        Self::with_targets(TARGET_ROW_GROUP_ROWS, TARGET_ROW_GROUP_BYTES)
    }

    fn with_targets(target_rows: usize, target_bytes: usize) -> Self {
        Self {
            target_rows,
            target_bytes,
            buffered_batches: Vec::new(),
            buffered_row_count: 0,
            buffered_bytes: 0,
        }
    }

    /// Adds a batch, and returns each group of batches that has reached the target size.
    pub fn push(&mut self, batch: RecordBatch) -> Vec<Vec<RecordBatch>> {
        let mut completed_groups = Vec::new();
        for slice in split_batch(batch, self.target_rows / 8, self.target_bytes / 8) {
            let min_bytes = MIN_ARRAY_BYTES * slice.num_columns();
            self.buffered_row_count += slice.num_rows();
            self.buffered_bytes += estimate_batch_size(&slice).max(min_bytes);
            self.buffered_batches.push(slice);
            if self.buffered_row_count >= self.target_rows
                || self.buffered_bytes >= self.target_bytes
            {
                completed_groups.push(self.take_buffered());
            }
        }
        completed_groups
    }

    /// Removes and returns the buffered batches, of which there may be none.
    pub fn take_buffered(&mut self) -> Vec<RecordBatch> {
        self.buffered_row_count = 0;
        self.buffered_bytes = 0;
        std::mem::take(&mut self.buffered_batches)
    }

    /// Returns the estimated size of the buffered batches.
    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }
}
