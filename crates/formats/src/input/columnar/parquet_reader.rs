//! Measures the row groups of a Parquet file, and decodes ranges of their rows.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatch;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ArrowReaderMetadata;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::Length;
use parquet::schema::types::ColumnDescPtr;
use tunnel_codec::external_parquet::{self, SharedPages};
use tunnel_runtime::cpu;
use tunnel_types::limits::{MAX_RECORD_BYTES, MAX_ROW_GROUP_VALUES, MIB};
use tunnel_types::{ErrorKind, Result, bail, error};

use super::converter::BatchConverter;
use super::cursor::RowCursor;
use super::list_views::use_views_in_lists;
use super::parquet_file::ParquetFile;
use super::parquet_schema::ParquetFooter;
use super::row_group_info::RowGroupInfo;
use crate::input::task::ParseOutput;

const DECODE_BATCH_ROWS: usize = 16_384;
/// Rows with long lists are decoded in smaller batches, of about this many values.
const DECODE_BATCH_VALUES: usize = 2 << 20;
/// The rows that are requested past the end of a row group, to find pages with more than its footer
/// declares. The `parquet` crate turns a short selection into a mask, which fails if rows are missing.
const SURPLUS_ROWS: usize = 1024;

/// The state that the tasks of one file share.
pub(super) struct RowGroupReader {
    pub(super) file: ParquetFile,
    pub(super) footer: ParquetFooter,
    pub(super) converter: Arc<BatchConverter>,
    /// Has the Arrow types to which rows are decoded.
    decode_metadata: ArrowReaderMetadata,
    /// The decoded size of a row, without its variable-length data.
    fixed_row_bytes: usize,
}

impl RowGroupReader {
    pub(super) fn new(
        file: ParquetFile,
        footer: ParquetFooter,
        converter: Arc<BatchConverter>,
    ) -> Result<Self> {
        let leaves = footer.metadata.parquet_schema().columns().iter();
        let fixed_row_bytes = leaves.map(get_slot_bytes).sum();
        Ok(Self {
            decode_metadata: use_views_in_lists(&footer.metadata)
                .map_err(|cause| file.classify_error(cause))?,
            file,
            footer,
            converter,
            fixed_row_bytes,
        })
    }

    pub(super) fn get_row_group(&self, index: usize) -> &RowGroupMetaData {
        self.footer.metadata.metadata().row_group(index)
    }

    pub(super) fn measure_row_group(&self, index: usize, first_row: u64) -> Result<RowGroupInfo> {
        let row_group = self.get_row_group(index);
        let chunk_sizes = row_group
            .columns()
            .iter()
            .map(|chunk| chunk.compressed_size() as u64);
        let stored_bytes = chunk_sizes.fold(0, u64::saturating_add);
        let row_count = match usize::try_from(row_group.num_rows()) {
            Ok(row_count) if stored_bytes <= self.file.len() => row_count,
            _ => {
                return Err(self.file.classify_error(error!(
                    BadData,
                    "row group {index} has an impossible size: {} rows and {stored_bytes} bytes, \
                     in a file of {} bytes",
                    row_group.num_rows(),
                    self.file.len()
                )));
            }
        };
        let uncompressed_bytes = row_group.total_byte_size().max(0) as usize;
        let fixed_bytes = row_count.saturating_mul(self.fixed_row_bytes);
        let chunks = row_group.columns().iter();
        let value_counts = chunks.map(|chunk| chunk.num_values().max(0) as usize);
        Ok(RowGroupInfo {
            index,
            first_row,
            row_count,
            value_count: value_counts.fold(0, usize::saturating_add),
            stored_bytes: stored_bytes as usize,
            uncompressed_bytes,
            decoded_bytes: uncompressed_bytes.saturating_add(fixed_bytes),
        })
    }

    /// Returns the share of [`RowGroupInfo::decoded_bytes`] of the leaves at `leaf_indexes`.
    pub(super) fn estimate_leaf_bytes(
        &self,
        row_group: &RowGroupInfo,
        leaf_indexes: &[usize],
    ) -> usize {
        let sizes = leaf_indexes.iter().map(|&leaf_index| {
            let chunk = self.get_row_group(row_group.index).column(leaf_index);
            let fixed_bytes =
                get_slot_bytes(&chunk.column_descr_ptr()).saturating_mul(row_group.row_count);
            fixed_bytes.saturating_add(chunk.uncompressed_size().max(0) as usize)
        });
        sizes.fold(0, usize::saturating_add)
    }

    /// Returns the number of rows to decode at once, from the mean number of values in a row.
    fn choose_batch_rows(&self, row_group: &RowGroupInfo) -> Result<usize> {
        let row_values = row_group.value_count / row_group.row_count;
        if row_values > MAX_ROW_GROUP_VALUES {
            bail!(
                Limit,
                "{}, row group {}: a row has at least {row_values} values, and so expands past the \
                 limit of {} MiB; split it over several rows",
                self.converter.source_name,
                row_group.index,
                MAX_RECORD_BYTES / MIB
            );
        }
        Ok((DECODE_BATCH_VALUES / row_values.max(1)).clamp(1, DECODE_BATCH_ROWS))
    }

    /// `rows` is relative to the start of the row group.
    pub(super) fn decode_rows(
        &self,
        row_group: &RowGroupInfo,
        rows: Range<usize>,
        shared_pages: Option<&SharedPages>,
    ) -> Result<ParseOutput> {
        let first_row = row_group.first_row + rows.start as u64;
        let batches = self.read_batches(row_group, rows, ProjectionMask::all(), shared_pages)?;
        RowCursor::new(self.converter.clone(), batches, first_row).convert_rows()
    }

    /// Like [`Self::decode_rows`], but returns the `projection` in the file's own types.
    pub(super) fn read_batches(
        &self,
        row_group: &RowGroupInfo,
        rows: Range<usize>,
        projection: ProjectionMask,
        shared_pages: Option<&SharedPages>,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
        let RowGroupInfo {
            index, row_count, ..
        } = *row_group;
        let batch_rows = self.choose_batch_rows(row_group)?;
        let surplus_count = if rows.end == row_count {
            SURPLUS_ROWS
        } else {
            0
        };
        let requested_rows = rows.start..rows.end + surplus_count;
        let file = self.file.clone();
        let batch_reader = cpu::catch_panic(|| {
            external_parquet::read_rows(
                file.clone(),
                &self.decode_metadata,
                index,
                requested_rows,
                projection,
                batch_rows,
                shared_pages,
            )
        });
        let mut batch_reader = batch_reader.map_err(|cause| match cause.kind() {
            ErrorKind::Limit => cause.with_context(&file.name),
            _ => file.classify_error(cause),
        })?;
        let mut next_row = rows.start;
        let mut read_batch = move || {
            let batch = batch_reader.next().transpose()?;
            match &batch {
                Some(batch) if next_row + batch.num_rows() > row_count => bail!(
                    BadData,
                    "row group {index} has more than the {row_count} rows that the footer declares"
                ),
                Some(batch) => next_row += batch.num_rows(),
                None if next_row != rows.end => bail!(
                    BadData,
                    "row group {index} ends after {next_row} rows, but the footer declares {row_count}"
                ),
                None => {}
            }
            Ok(batch)
        };
        Ok(std::iter::from_fn(move || {
            let batch = cpu::catch_panic(&mut read_batch);
            batch
                .map_err(|cause| file.classify_error(cause))
                .transpose()
        }))
    }
}

/// Returns the decoded size of a value of `leaf`, without its variable-length data.
fn get_slot_bytes(leaf: &ColumnDescPtr) -> usize {
    external_parquet::get_fixed_width(leaf).max(8)
}
