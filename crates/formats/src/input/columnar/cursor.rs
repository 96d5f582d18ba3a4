//! Converts the rows of one task in steps, each of which bounds the size of its plain arrays.

use std::sync::Arc;

use arrow_array::RecordBatch;
use tunnel_types::Result;
use tunnel_types::limits::TARGET_ROW_GROUP_BYTES;

use super::converter::BatchConverter;
use crate::input::task::ParseOutput;

/// The rows of a task that have not been converted yet.
pub(super) struct RowCursor {
    converter: Arc<BatchConverter>,
    batches: Box<dyn Iterator<Item = Result<RecordBatch>> + Send>,
    /// The rest of a batch that was converted in part.
    pending_batch: Option<RecordBatch>,
    /// The zero-based index of the next row in its source.
    next_row: u64,
}

impl RowCursor {
    /// `first_row` is the zero-based index of the first row of `batches` in their source.
    pub(super) fn new(
        converter: Arc<BatchConverter>,
        batches: impl Iterator<Item = Result<RecordBatch>> + Send + 'static,
        first_row: u64,
    ) -> Self {
        Self {
            converter,
            batches: Box::new(batches),
            pending_batch: None,
            next_row: first_row,
        }
    }

    /// Converts about one row group. The output has a next step if rows remain.
    pub(super) fn convert_rows(mut self) -> Result<ParseOutput> {
        let mut output = ParseOutput::default();
        let mut size_bytes = 0;
        while let Some(batch) = self.take_batch()? {
            if size_bytes >= TARGET_ROW_GROUP_BYTES {
                self.pending_batch = Some(batch);
                output.next_step = Some(Box::new(move || self.convert_rows()));
                break;
            }
            let rows = self
                .converter
                .measure_castable_rows(&batch, self.next_row)?;
            let slice = batch.slice(0, rows.row_count);
            self.converter
                .convert_batch(&slice, self.next_row, &mut output)?;
            self.next_row += rows.row_count as u64;
            size_bytes += rows.size_bytes;
            let remaining_count = batch.num_rows() - rows.row_count;
            self.pending_batch =
                (remaining_count > 0).then(|| batch.slice(rows.row_count, remaining_count));
        }
        Ok(output)
    }

    fn take_batch(&mut self) -> Result<Option<RecordBatch>> {
        match self.pending_batch.take() {
            Some(batch) => Ok(Some(batch)),
            None => self.batches.next().transpose(),
        }
    }
}
