//! An encoded row group.

use tunnel_types::limits::{MAX_ROW_GROUP_BYTES, MAX_ROW_GROUP_VALUES, MIB};
use tunnel_types::{PartitionValues, Result, bail};

use crate::chunk::{Chunk, scan_page_headers};

/// Rows of one partition, encoded as Parquet column chunks.
#[derive(Clone, Debug)]
pub struct RowGroup {
    /// The number of rows.
    pub row_count: usize,
    /// The value of each of the layout's partition columns.
    pub partition_values: PartitionValues,
    /// One chunk for each of the layout's leaves.
    pub chunks: Vec<Chunk>,
}

impl RowGroup {
    /// Returns the total size of the chunks.
    pub fn size_bytes(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.data.len()).sum()
    }

    /// Estimates from the page headers the bytes of memory that decoding requires.
    ///
    /// # Errors
    ///
    /// `BadData` if a page header is malformed or has an unsupported encoding. `Limit` if the row
    /// group has too many values or uncompressed bytes.
    pub fn estimate_decoded_size(&self) -> Result<usize> {
        estimate_decoded_size(&self.chunks)
    }
}

/// Does what [`RowGroup::estimate_decoded_size`] does, for some of a row group's chunks.
pub(super) fn estimate_decoded_size(chunks: &[Chunk]) -> Result<usize> {
    let mut value_count = 0;
    let mut uncompressed_bytes = 0;
    for chunk in chunks {
        let summary = scan_page_headers(chunk)?;
        value_count += summary.value_count;
        uncompressed_bytes += summary.uncompressed_bytes;
    }
    if value_count > MAX_ROW_GROUP_VALUES || uncompressed_bytes > MAX_ROW_GROUP_BYTES {
        bail!(
            Limit,
            "a row group expands past the limit of {} MiB or {MAX_ROW_GROUP_VALUES} values (it has {uncompressed_bytes} bytes and {value_count} values); send smaller row groups",
            MAX_ROW_GROUP_BYTES / MIB
        );
    }
    Ok(uncompressed_bytes + 8 * value_count)
}
