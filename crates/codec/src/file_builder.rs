//! Joins verified row groups into a Parquet file without re-encoding them.

use std::sync::Arc;

use bytes::Bytes;
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, KeyValue, ParquetMetaData, ParquetMetaDataWriter,
    RowGroupMetaData,
};
use tunnel_types::{Error, ErrorKind, Result, bail};

use crate::chunk::{Chunk, LeafType, scan_page_headers};
use crate::footer::{CHUNK_CRCS_KEY, format_chunk_crc, to_parquet_statistics};
use crate::layout::Layout;
use crate::row_group::RowGroup;

/// The first and the last bytes of a Parquet file.
pub const PARQUET_MAGIC: &[u8] = b"PAR1";

/// Produces the bytes of a Parquet file in order, and retains only the metadata for its footer.
pub struct FileBuilder {
    layout: Arc<Layout>,
    row_groups: Vec<RowGroupMetaData>,
    /// The value for [`CHUNK_CRCS_KEY`].
    chunk_crcs: String,
    size_bytes: u64,
}

impl FileBuilder {
    /// Creates a builder for a file with the stored columns of `layout`.
    pub fn new(layout: Arc<Layout>) -> Self {
        Self {
            layout,
            row_groups: Vec::new(),
            chunk_crcs: String::new(),
            size_bytes: 0,
        }
    }

    /// Returns the number of bytes produced so far.
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// Returns the number of chunks added so far.
    pub fn chunk_count(&self) -> usize {
        self.row_groups.len() * self.layout.leaves().len()
    }

    /// Adds a row group, and returns the buffers to append to the file.
    ///
    /// # Errors
    ///
    /// `BadData` or `Limit` if a page header is malformed or exceeds the row group limits.
    /// `Internal` if the row group has too few chunks.
    pub fn push(&mut self, row_group: RowGroup) -> Result<Vec<Bytes>> {
        let mut buffers = self.start_file_if_empty();
        let row_group_offset = self.size_bytes as i64;
        let mut columns = Vec::new();
        for (leaf_type, chunk) in self.layout.leaves().iter().zip(row_group.chunks) {
            columns.push(build_chunk_metadata(leaf_type, &chunk, self.size_bytes)?);
            self.chunk_crcs += &format_chunk_crc(chunk.crc);
            self.size_bytes += chunk.data.len() as u64;
            buffers.push(chunk.data);
        }
        let uncompressed_bytes = columns
            .iter()
            .map(ColumnChunkMetaData::uncompressed_size)
            .sum();
        let metadata = RowGroupMetaData::builder(self.layout.parquet_schema().clone())
            .set_num_rows(row_group.row_count as i64)
            .set_total_byte_size(uncompressed_bytes)
            .set_file_offset(row_group_offset)
            .set_column_metadata(columns)
            .build()
            .map_err(convert_footer_error)?;
        self.row_groups.push(metadata);
        Ok(buffers)
    }

    /// Returns the remaining buffers of the file. The last one is the footer, including its length
    /// and the closing magic number.
    ///
    /// # Errors
    ///
    /// `Internal` if the footer cannot be serialized.
    pub fn finish(mut self) -> Result<Vec<Bytes>> {
        let mut buffers = self.start_file_if_empty();
        let format_version = 1;
        let row_count = self.row_groups.iter().map(RowGroupMetaData::num_rows).sum();
        let created_by = format!("tunnel version {}", env!("CARGO_PKG_VERSION"));
        let key_values = vec![KeyValue::new(CHUNK_CRCS_KEY.into(), self.chunk_crcs)];
        let file_metadata = FileMetaData::new(
            format_version,
            row_count,
            Some(created_by),
            Some(key_values),
            self.layout.parquet_schema().clone(),
            None,
        );
        let metadata = ParquetMetaData::new(file_metadata, self.row_groups);
        let mut footer = Vec::new();
        ParquetMetaDataWriter::new(&mut footer, &metadata)
            .finish()
            .map_err(convert_footer_error)?;
        set_type_defined_column_orders(&mut footer, self.layout.leaves().len())?;
        buffers.push(footer.into());
        Ok(buffers)
    }

    /// Returns the opening magic number, unless it has been produced already.
    fn start_file_if_empty(&mut self) -> Vec<Bytes> {
        if self.size_bytes > 0 {
            return Vec::new();
        }
        self.size_bytes = PARQUET_MAGIC.len() as u64;
        vec![Bytes::from_static(PARQUET_MAGIC)]
    }
}

fn convert_footer_error(cause: ParquetError) -> Error {
    Error::from_source(ErrorKind::Internal, "cannot build a Parquet footer", cause)
}

fn build_chunk_metadata(
    leaf_type: &LeafType,
    chunk: &Chunk,
    file_offset: u64,
) -> Result<ColumnChunkMetaData> {
    let summary = scan_page_headers(chunk)?;
    let has_dictionary = summary.data_page_offset > 0;
    let mut builder = ColumnChunkMetaData::builder(leaf_type.descriptor.clone())
        .set_compression_codec(chunk.codec.to_parquet())
        .set_encodings(summary.encodings)
        .set_num_values(summary.value_count as i64)
        .set_total_compressed_size(chunk.data.len() as i64)
        .set_total_uncompressed_size(summary.uncompressed_bytes as i64)
        .set_dictionary_page_offset(has_dictionary.then_some(file_offset as i64))
        .set_data_page_offset(file_offset as i64 + summary.data_page_offset as i64);
    if let Some(statistics) = &chunk.statistics {
        builder = builder.set_statistics(to_parquet_statistics(leaf_type, statistics));
    }
    builder.build().map_err(convert_footer_error)
}

/// Rewrites every column order in a serialized footer as `TYPE_ORDER`.
///
/// The `parquet` crate always writes `IEEE_754_TOTAL_ORDER` for floats, which older readers reject.
/// The orders are the last field of the metadata. Each is three bytes, and the first is the Thrift
/// field header that selects the order.
fn set_type_defined_column_orders(footer: &mut [u8], leaf_count: usize) -> Result<()> {
    const TYPE_ORDER: u8 = 0x1c;
    const IEEE_754_TOTAL_ORDER: u8 = 0x2c;
    // The orders are followed by a stop byte, the 4-byte metadata length and the magic number.
    let orders_end = footer.len() - 1 - 4 - PARQUET_MAGIC.len();
    let orders = &mut footer[orders_end - 3 * leaf_count..orders_end];
    for order in orders.as_chunks_mut().0 {
        match order {
            [field_header @ (TYPE_ORDER | IEEE_754_TOTAL_ORDER), 0, 0] => {
                *field_header = TYPE_ORDER
            }
            _ => bail!(
                Internal,
                "the Parquet footer does not end with its column orders"
            ),
        }
    }
    Ok(())
}
