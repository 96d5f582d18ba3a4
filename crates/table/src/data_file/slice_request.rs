//! Decides from a footer how the columns of one row group are read, and how much memory that takes.

use std::iter;
use std::sync::Arc;

use arrow_array::ArrayRef;
use parquet::basic::{Encoding, Type as PhysicalType};
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use tunnel_codec::stream::{ChunkHeader, ChunkLocations, RowGroupHeader};
use tunnel_codec::{
    CompressionCodec, Layout, StoredColumn, get_chunk_byte_range, read_chunk_statistics,
};
use tunnel_types::limits::{MAX_BATCH_ROWS, MAX_ROW_GROUP_BYTES, MIB, TARGET_ROW_GROUP_BYTES};
use tunnel_types::{Column, PartitionValues};

use super::field_source::FieldSource;
use super::reader::DataFileReader;
use crate::PhysicalSchema;

/// The maximum size of a decoded batch that has more than one row.
pub(super) const MAX_BATCH_BYTES: usize = 4 * MIB;
/// The memory that decoding a row group in steps uses beyond its pages: the input and the output of
/// encoding one row group.
const MAX_STREAMING_BYTES: usize = 2 * TARGET_ROW_GROUP_BYTES;
/// A larger row group of another writer is split, since a client buffers several.
const MAX_EXTERNAL_STORED_BYTES: usize = 64 * MIB;

/// The form in which the rows of a slice are consumed.
#[derive(Clone, Copy)]
pub enum SliceOutput {
    /// [`FetchedSlice::into_row_groups`](crate::FetchedSlice::into_row_groups).
    RowGroups,
    /// [`FetchedSlice::into_batches`](crate::FetchedSlice::into_batches).
    Batches,
}

/// An open data file, and what its table says about its columns.
pub(crate) struct TableFile {
    pub(crate) reader: Arc<DataFileReader>,
    pub(crate) physical_schema: Arc<PhysicalSchema>,
    /// The name and the text of each column that has one value for the whole file.
    pub(crate) constants: Vec<(String, Option<String>)>,
}

impl TableFile {
    /// Returns where the file stores `column`, or `None` if it does not.
    pub(crate) fn find_field(&self, column: &Column) -> Option<FieldSource> {
        self.reader.find_field(column, &self.physical_schema)
    }

    /// Returns the text of `column`, if it has one value for the whole file.
    pub(crate) fn find_constant(&self, column: &Column) -> Option<&Option<String>> {
        let (_, value) = self
            .constants
            .iter()
            .find(|(name, _)| *name == column.name)?;
        Some(value)
    }
}

/// How the chunks of one stored column of a layout are obtained.
pub(super) enum ColumnSource {
    /// The file does not store the column. This is the text of its value, or `None` for NULL.
    Constant(Option<String>),
    /// The file's chunks have the layout's types. There is a file leaf for each leaf of the column.
    Passthrough(FieldSource, Vec<(usize, CompressionCodec)>),
    /// The column must be decoded by the `parquet` crate, and cast.
    Cast(FieldSource),
}

impl ColumnSource {
    pub(super) fn field(&self) -> Option<&FieldSource> {
        match self {
            Self::Constant(_) => None,
            Self::Passthrough(field, _) | Self::Cast(field) => Some(field),
        }
    }
}

/// The columns of one read of a row group.
pub(crate) struct SliceRequest {
    pub(super) reader: Arc<DataFileReader>,
    pub(super) row_group_index: usize,
    pub(super) layout: Arc<Layout>,
    /// The file's values for the partition columns of `layout`.
    pub(super) partition_values: PartitionValues,
    /// One for each stored column of `layout`.
    pub(super) sources: Vec<ColumnSource>,
    /// For each stored column, its selected rows if they are already decoded. Empty if none is.
    pub(super) decoded_arrays: Vec<Option<ArrayRef>>,
}

impl SliceRequest {
    pub(crate) fn new(file: &TableFile, row_group_index: usize, layout: Arc<Layout>) -> Self {
        let get_partition_value = |&column_index: &usize| {
            let value = file.find_constant(&layout.columns()[column_index]);
            value.cloned().flatten()
        };
        let metadata = file.reader.metadata().row_group(row_group_index);
        let resolve_source = |column| resolve_column_source(file, metadata, &layout, column);
        Self {
            reader: file.reader.clone(),
            row_group_index,
            partition_values: layout
                .partition_indexes()
                .iter()
                .map(get_partition_value)
                .collect(),
            sources: layout.stored_columns().iter().map(resolve_source).collect(),
            decoded_arrays: Vec::new(),
            layout,
        }
    }

    /// Takes the selected rows of each column for which `find_array` has them from there, and not
    /// from the file. Has no effect unless the request [is native](Self::is_native).
    pub(crate) fn set_decoded_arrays(&mut self, find_array: impl Fn(&Column) -> Option<ArrayRef>) {
        if !self.is_native() {
            return;
        }
        let find_stored_array = |stored_column: &StoredColumn| {
            let column = &self.layout.columns()[stored_column.column_index];
            find_array(column).filter(|array| *array.data_type() == column.data_type.to_arrow())
        };
        let stored_columns = self.layout.stored_columns().iter();
        self.decoded_arrays = stored_columns.map(find_stored_array).collect();
    }

    pub(super) fn is_decoded(&self, stored_index: usize) -> bool {
        matches!(self.decoded_arrays.get(stored_index), Some(Some(_)))
    }

    pub(super) fn metadata(&self) -> &RowGroupMetaData {
        self.reader.metadata().row_group(self.row_group_index)
    }

    /// The number of rows in the whole row group.
    pub(super) fn row_count(&self) -> usize {
        self.metadata().num_rows() as usize
    }

    /// Returns the file's leaves that the read fetches.
    pub(super) fn list_leaves(&self) -> Vec<usize> {
        let fields = (0..self.sources.len())
            .filter(|&stored_index| !self.is_decoded(stored_index))
            .filter_map(|stored_index| self.sources[stored_index].field());
        fields.flat_map(|field| field.leaf_range.clone()).collect()
    }

    /// Whether Tunnel wrote the file, with the layout's type for every column.
    pub(crate) fn is_native(&self) -> bool {
        self.reader.has_checksums() && !self.has_cast_column()
    }

    pub(super) fn has_cast_column(&self) -> bool {
        self.sources
            .iter()
            .any(|source| matches!(source, ColumnSource::Cast(_)))
    }

    /// Returns a header with the locations of the stored chunks, if those are on disk, have
    /// checksums, and are all that the layout needs.
    pub(crate) fn locate_chunks(self) -> Option<RowGroupHeader> {
        let path = self.reader.get_unread_path()?;
        let mut chunks = Vec::new();
        let mut offsets = Vec::new();
        for source in &self.sources {
            let ColumnSource::Passthrough(_, leaves) = source else {
                return None;
            };
            for &(leaf_index, codec) in leaves {
                let column = self.metadata().column(leaf_index);
                let byte_range = get_chunk_byte_range(column);
                offsets.push(byte_range.start);
                chunks.push(ChunkHeader {
                    codec,
                    size_bytes: byte_range.end - byte_range.start,
                    crc: self
                        .reader
                        .get_chunk_crc(self.row_group_index, leaf_index)?,
                    statistics: read_chunk_statistics(column),
                });
            }
        }
        (!chunks.is_empty()).then(|| RowGroupHeader {
            locations: Some(ChunkLocations { path, offsets }),
            ..RowGroupHeader::new(self.row_count(), self.partition_values, chunks)
        })
    }

    /// Whether it saves work, within bounded memory, to build one row group from the chunks that
    /// can pass through and from the other columns encoded again.
    pub(super) fn is_assembly_worthwhile(&self) -> bool {
        let is_passthrough =
            |source: &ColumnSource| matches!(source, ColumnSource::Passthrough(..));
        let is_cast = |source: &&ColumnSource| matches!(source, ColumnSource::Cast(_));
        let all_sizes = self.measure_chunks(self.sources.iter());
        let cast_sizes = self.measure_chunks(self.sources.iter().filter(is_cast));
        self.sources.iter().any(is_passthrough)
            && self.row_count() <= MAX_BATCH_ROWS
            && all_sizes.stored_bytes <= MAX_EXTERNAL_STORED_BYTES
            && all_sizes.decoded_bytes <= MAX_ROW_GROUP_BYTES
            && cast_sizes.get_total_expanded_bytes() <= MAX_STREAMING_BYTES
    }

    /// Estimates the peak memory of fetching the chunks, and of consuming `selected_row_count` of
    /// their rows as `output`.
    pub(crate) fn estimate_memory_bytes(
        &self,
        selected_row_count: usize,
        output: SliceOutput,
    ) -> usize {
        let sizes = self.measure_chunks(self.sources.iter());
        let is_native = self.is_native();
        let max_output_bytes = match output {
            SliceOutput::RowGroups if is_native && selected_row_count == self.row_count() => {
                return sizes.stored_bytes;
            }
            // The selected rows keep their dictionaries.
            SliceOutput::RowGroups if is_native => {
                let row_bytes = sizes.decoded_bytes.div_ceil(self.row_count().max(1));
                row_bytes
                    .saturating_mul(selected_row_count)
                    .saturating_add(sizes.stored_bytes)
            }
            // A batch and its encoded form, for the current batch and the next.
            SliceOutput::Batches if is_native => 4 * MAX_BATCH_BYTES,
            SliceOutput::RowGroups | SliceOutput::Batches => MAX_STREAMING_BYTES,
        };
        let slice_bytes = sizes
            .get_total_expanded_bytes()
            .min(sizes.decoded_bytes.saturating_mul(selected_row_count));
        sizes
            .stored_bytes
            .saturating_add(sizes.decoded_bytes)
            .saturating_add(sizes.nested_bytes.min(MAX_STREAMING_BYTES))
            .saturating_add(slice_bytes.saturating_mul(2).min(max_output_bytes))
    }

    fn measure_chunks<'a>(&self, sources: impl Iterator<Item = &'a ColumnSource>) -> ChunkSizes {
        let mut sizes = ChunkSizes::default();
        let mut column_count = self.partition_values.len();
        for source in sources {
            column_count += 1;
            for leaf_index in source
                .field()
                .map_or(0..0, |field| field.leaf_range.clone())
            {
                sizes.add_chunk(self.metadata().column(leaf_index));
            }
        }
        // Every column decodes to a value for each row, even one that has no chunk.
        let value_bytes = self.row_count().saturating_mul(8 * column_count);
        sizes.decoded_bytes = sizes.decoded_bytes.saturating_add(value_bytes);
        sizes
    }
}

fn resolve_column_source(
    file: &TableFile,
    metadata: &RowGroupMetaData,
    layout: &Layout,
    stored_column: &StoredColumn,
) -> ColumnSource {
    let column = &layout.columns()[stored_column.column_index];
    if let Some(value) = file.find_constant(column) {
        return ColumnSource::Constant(value.clone());
    }
    let Some(field) = file.find_field(column) else {
        return ColumnSource::Constant(None);
    };
    let leaf_types = &layout.leaves()[stored_column.leaf_range.clone()];
    let find_codecs = |leaf_indexes: Vec<usize>| {
        iter::zip(leaf_indexes, leaf_types)
            .map(|(leaf_index, leaf_type)| {
                let chunk = metadata.column(leaf_index);
                let codec = leaf_type.get_passthrough_codec(chunk)?;
                let is_usable = has_supported_encodings(chunk)
                    && !file.reader.requires_rebase(&leaf_type.data_type);
                is_usable.then_some((leaf_index, codec))
            })
            .collect()
    };
    // Equal maximum levels imply equal levels only if the column itself is equally nullable.
    let leaf_indexes = field
        .list_leaves(&column.data_type)
        .filter(|_| field.is_nullable() == column.nullable);
    match leaf_indexes.and_then(find_codecs) {
        Some(leaves) => ColumnSource::Passthrough(field, leaves),
        None => ColumnSource::Cast(field),
    }
}

fn has_supported_encodings(chunk: &ColumnChunkMetaData) -> bool {
    !chunk.encodings().any(|encoding| {
        matches!(
            encoding,
            Encoding::DELTA_BYTE_ARRAY | Encoding::BYTE_STREAM_SPLIT
        )
    })
}

/// The sizes of some chunks, according to the footer.
#[derive(Default)]
struct ChunkSizes {
    stored_bytes: usize,
    /// The decoded size, if dictionaries are not expanded.
    decoded_bytes: usize,
    /// An upper bound of what the expansion of dictionaries adds.
    expansion_bytes: usize,
    /// The part of `expansion_bytes` in nested columns, which are expanded as they are decoded.
    nested_bytes: usize,
}

impl ChunkSizes {
    fn add_chunk(&mut self, chunk: &ColumnChunkMetaData) {
        let add = |total: &mut usize, size_bytes: usize| *total = total.saturating_add(size_bytes);
        let expansion_bytes = estimate_dictionary_expansion(chunk);
        add(&mut self.stored_bytes, chunk.compressed_size() as usize);
        add(&mut self.decoded_bytes, chunk.uncompressed_size() as usize);
        add(&mut self.expansion_bytes, expansion_bytes);
        if chunk.column_path().parts().len() > 1 {
            // A nested leaf has two levels for each value.
            let value_bytes = (chunk.num_values() as usize).saturating_mul(16);
            add(&mut self.decoded_bytes, value_bytes);
            add(&mut self.nested_bytes, expansion_bytes);
        }
    }

    fn get_total_expanded_bytes(&self) -> usize {
        self.decoded_bytes.saturating_add(self.expansion_bytes)
    }
}

/// Returns an upper bound of the size that a chunk's dictionary entries, or its shared prefixes,
/// expand to.
fn estimate_dictionary_expansion(chunk: &ColumnChunkMetaData) -> usize {
    let can_expand = chunk.encodings().any(|encoding| {
        matches!(
            encoding,
            Encoding::RLE_DICTIONARY | Encoding::PLAIN_DICTIONARY | Encoding::DELTA_BYTE_ARRAY
        )
    });
    if chunk.column_type() != PhysicalType::BYTE_ARRAY || !can_expand {
        return 0;
    }
    match chunk.unencoded_byte_array_data_bytes() {
        Some(size_bytes) => size_bytes as usize,
        None => (chunk.num_values() as usize).saturating_mul(chunk.uncompressed_size() as usize),
    }
}
