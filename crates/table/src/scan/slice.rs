//! The unit in which a scan is read: some rows of one row group.

use std::ops::Range;
use std::sync::Arc;

use tunnel_codec::stream::RowGroupHeader;
use tunnel_codec::{Layout, RowGroup};
use tunnel_predicate::ColumnBounds;
use tunnel_runtime::cpu;
use tunnel_types::{Column, Result, error};

use super::column_bounds::read_row_group_bounds;
use super::file::OpenFile;
use super::matched_values::MatchedValues;
use super::matches::MatchingRows;
use crate::data_file::reader::classify_read_error;
use crate::data_file::row_selection::RowSelection;
use crate::data_file::slice_reader::FetchedSlice;
use crate::data_file::slice_request::{SliceOutput, SliceRequest};

/// Consecutive rows of a scan, all in one row group of a data file.
pub struct RowGroupSlice {
    file: Arc<OpenFile>,
    row_group_index: usize,
    matching_rows: MatchingRows,
    matching_row_count: usize,
    matched_values: Option<Arc<MatchedValues>>,
    /// The slice's zero-based ranks among the matching rows.
    ranks: Range<usize>,
}

impl RowGroupSlice {
    pub(super) fn new(
        file: Arc<OpenFile>,
        row_group_index: usize,
        matching_rows: MatchingRows,
        matching_row_count: usize,
    ) -> Self {
        Self {
            file,
            row_group_index,
            matching_rows,
            matching_row_count,
            matched_values: None,
            ranks: 0..matching_row_count,
        }
    }

    pub(super) fn with_values(self, matched_values: Option<Arc<MatchedValues>>) -> Self {
        Self {
            matched_values,
            ..self
        }
    }

    /// The number of rows in the slice.
    pub fn row_count(&self) -> usize {
        self.ranks.len()
    }

    pub(crate) fn row_group_index(&self) -> usize {
        self.row_group_index
    }

    /// Returns the indexes in the file of all rows of the row group, selected or not.
    pub(crate) fn get_stored_rows(&self) -> Range<u64> {
        self.file.get_row_range(self.row_group_index)
    }

    /// Returns what the footer says about the values of the scalar `columns` in the row group.
    pub(crate) fn read_bounds(&self, columns: &[Column]) -> Result<Vec<ColumnBounds>> {
        let read_bounds = |column| read_row_group_bounds(&self.file, self.row_group_index, column);
        columns.iter().map(read_bounds).collect()
    }

    /// The stored size of the whole row group, estimated as the average for its file.
    pub fn estimated_size_bytes(&self) -> u64 {
        self.file.table_file.reader.size_bytes() / self.file.row_group_count() as u64
    }

    /// Reads the slice as row groups of `layout`, as [`FetchedSlice::into_row_groups`] does.
    ///
    /// # Errors
    ///
    /// Returns `Damaged` if the file is missing or corrupt, `Unsupported` if another engine stored a
    /// value that does not fit its column, or the store's error.
    pub async fn read(self, layout: Arc<Layout>) -> Result<Vec<RowGroup>> {
        let slice = self.fetch_chunks(layout).await?;
        cpu::spawn(move || slice.into_row_groups()?.collect()).await
    }

    /// Fetches the stored chunks of the columns of `layout`, to be decoded incrementally.
    ///
    /// # Errors
    ///
    /// Returns `Damaged` if the file is missing or truncated, or the store's error.
    pub async fn fetch_chunks(self, layout: Arc<Layout>) -> Result<FetchedSlice> {
        let selection = self.select_rows().await?;
        let mut request = self.build_request(layout);
        if let Some(values) = &self.matched_values {
            request.set_decoded_arrays(|column| values.slice_column(&column.name, &self.ranks));
        }
        FetchedSlice::fetch(request, selection).await
    }

    /// Returns a header with which a process on this machine can read the slice from its file, if it
    /// is a whole row group that needs no conversion to `layout`.
    pub fn locate_chunks(&self, layout: Arc<Layout>) -> Option<RowGroupHeader> {
        let is_whole = self.row_count() == self.file.count_stored_rows(self.row_group_index);
        is_whole.then(|| self.build_request(layout).locate_chunks())?
    }

    /// Estimates the peak memory of [`Self::fetch_chunks`] and of consuming its result as `output`.
    pub fn estimate_memory_bytes(&self, layout: Arc<Layout>, output: SliceOutput) -> usize {
        let read_bytes = self
            .build_request(layout)
            .estimate_memory_bytes(self.row_count(), output);
        match &self.matching_rows {
            MatchingRows::Recomputed(filter, _) => {
                read_bytes.max(filter.estimate_memory_bytes(&self.file, self.row_group_index))
            }
            MatchingRows::All | MatchingRows::Retained { .. } => read_bytes,
        }
    }

    /// Whether Tunnel wrote the row group, with the type that `layout` has for every column.
    pub(crate) fn is_native(&self, layout: Arc<Layout>) -> bool {
        self.build_request(layout).is_native()
    }

    /// Whether a dictionary page may have entries that no row references. The Java and Rust Parquet
    /// libraries build each from its chunk's values, but an upload may keep any writer's chunks.
    pub(crate) fn may_have_unreferenced_entries(&self) -> bool {
        let reader = &self.file.table_file.reader;
        let writer = reader.metadata().file_metadata().created_by();
        let is_exact =
            |name: &str| name.starts_with("parquet-mr") || name.starts_with("parquet-rs");
        reader.has_checksums() || !writer.is_some_and(is_exact)
    }

    fn build_request(&self, layout: Arc<Layout>) -> SliceRequest {
        SliceRequest::new(&self.file.table_file, self.row_group_index, layout)
    }

    async fn select_rows(&self) -> Result<RowSelection> {
        let ranks = self.ranks.clone();
        let index = self.row_group_index;
        let bitmap = match &self.matching_rows {
            MatchingRows::All => return self.file.select_visible_rows(index, ranks).await,
            MatchingRows::Retained { bitmap, .. } => bitmap.clone(),
            MatchingRows::Recomputed(filter, conjunct_indexes) => {
                let file = self.file.clone();
                let rows =
                    filter
                        .clone()
                        .evaluate_rows(file, index, conjunct_indexes.clone(), None);
                // Boxed to keep the future of the common case small.
                Box::pin(rows).await?.bitmap
            }
        };
        if bitmap.len() != self.file.count_stored_rows(index)
            || bitmap.count_set_bits() != self.matching_row_count
        {
            let cause = error!(Damaged, "row group {index} changed during the download");
            return Err(classify_read_error(
                &self.file.table_file.reader.url(),
                cause,
            ));
        }
        Ok(RowSelection::from_bitmap(&bitmap, ranks))
    }
}

/// Restricts the whole slices of one file to `rows`, and drops those that become empty.
pub(super) fn trim_slices(mut slices: Vec<RowGroupSlice>, rows: &Range<u64>) -> Vec<RowGroupSlice> {
    let mut first_row = 0;
    slices.retain_mut(|slice| {
        let row_count = slice.row_count() as u64;
        let start = rows.start.saturating_sub(first_row);
        let end = rows.end.saturating_sub(first_row).min(row_count);
        slice.ranks = start as usize..end as usize;
        first_row += row_count;
        start < end
    });
    slices
}
