//! Reads Parquet files from other writers with the `parquet` crate.
//!
//! That crate allocates whatever size a header declares, so declared sizes are validated first. A
//! size above the row group limits is accepted only in proportion to the bytes actually stored.

mod shared_pages;

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Fields, Schema, TimeUnit};
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, RowGroups, RowSelection,
    RowSelector,
};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels};
use parquet::basic::{Encoding, Type as PhysicalType};
use parquet::column::page::{Page, PageIterator, PageMetadata, PageReader};
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, ParquetMetaData, RowGroupMetaData,
};
use parquet::file::reader::ChunkReader;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;
use tunnel_types::cast::{extension_names, set_extension_name};
use tunnel_types::limits::{MAX_ROW_GROUP_BYTES, MAX_ROW_GROUP_VALUES, MIB};
use tunnel_types::{Error, Result, bail};

pub use self::shared_pages::SharedPages;
use crate::chunk::declared_sizes::{
    EncodedLevels, PrefixCounter, read_page_sizes_at, validate_length_lists,
};
use crate::footer::get_chunk_byte_range;

/// The maximum compression ratio of a page that decompresses to more than the row group limit.
const MAX_COMPRESSION_RATIO: usize = 1024;
/// The size that the dictionary entries of one batch may expand to, unless it is a single row.
const MAX_EXPANDED_BATCH_BYTES: usize = 16 * MIB;

/// Derives the Arrow schema of a file from its Parquet schema alone. INT96 timestamps are read as
/// microseconds, because nanoseconds overflow outside the years 1677 to 2262.
///
/// # Errors
///
/// `BadData` if the Parquet schema has no Arrow equivalent.
pub fn build_reader_metadata(metadata: Arc<ParquetMetaData>) -> Result<ArrowReaderMetadata> {
    let metadata = correct_file_row_count(metadata);
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let default_metadata = ArrowReaderMetadata::try_new(metadata.clone(), options.clone())?;
    let leaves = default_metadata.parquet_schema().columns();
    let mut physical_types = leaves.iter().map(|leaf| leaf.physical_type());
    let default_fields = default_metadata.schema().fields();
    let fields: Fields = default_fields
        .iter()
        .map(|field| convert_int96_fields(field, &mut physical_types))
        .collect();
    if fields == *default_fields {
        return Ok(default_metadata);
    }
    let options = options.with_schema(Arc::new(Schema::new(fields)));
    Ok(ArrowReaderMetadata::try_new(metadata, options)?)
}

/// Sets the file's row count to the sum of its row groups'. Some writers leave it at 0, and the
/// reader would then return no rows.
fn correct_file_row_count(metadata: Arc<ParquetMetaData>) -> Arc<ParquetMetaData> {
    let file_metadata = metadata.file_metadata();
    let row_groups = metadata.row_groups();
    let row_counts = row_groups.iter().map(RowGroupMetaData::num_rows);
    let row_count = row_counts.fold(0, i64::saturating_add);
    if row_count == file_metadata.num_rows() {
        return metadata;
    }
    let corrected = FileMetaData::new(
        file_metadata.version(),
        row_count,
        None,
        None,
        file_metadata.schema_descr_ptr(),
        None,
    );
    Arc::new(ParquetMetaData::new(corrected, row_groups.to_vec()))
}

/// Gives each INT96 leaf of `field` a microsecond type and [`extension_names::INT96_MICROS`].
/// Consumes one physical type for each leaf.
fn convert_int96_fields(
    field: &FieldRef,
    physical_types: &mut dyn Iterator<Item = PhysicalType>,
) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(children) => {
            let convert_child = |child| convert_int96_fields(child, physical_types);
            DataType::Struct(children.iter().map(convert_child).collect())
        }
        DataType::List(item) => DataType::List(convert_int96_fields(item, physical_types)),
        DataType::Map(entries, is_sorted) => {
            DataType::Map(convert_int96_fields(entries, physical_types), *is_sorted)
        }
        leaf_type => match physical_types.next() {
            Some(PhysicalType::INT96) => {
                let data_type = DataType::Timestamp(TimeUnit::Microsecond, None);
                let field = field.as_ref().clone().with_data_type(data_type);
                return set_extension_name(field, extension_names::INT96_MICROS).into();
            }
            _ => leaf_type.clone(),
        },
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

/// Returns the size in bytes of a FIXED_LEN_BYTE_ARRAY value, which a decoded NULL occupies too.
/// Returns 0 for other types.
pub fn get_fixed_width(leaf: &ColumnDescPtr) -> usize {
    match leaf.physical_type() {
        PhysicalType::FIXED_LEN_BYTE_ARRAY => leaf.type_length().max(0) as usize,
        _ => 0,
    }
}

/// Returns a reader for `rows` of one row group, which validates each page before decoding it. Its
/// batches have fewer than `max_batch_rows` rows if that many could expand past 16 MiB. Readers of
/// the same row group may have the same `shared_pages`.
///
/// # Errors
///
/// `BadData` if a page header is malformed or declares an implausible size. `Limit` if the
/// shared prefixes in a row expand past 256 MiB. `Storage` if `file` cannot be read.
pub fn read_rows(
    file: impl ChunkReader + 'static,
    metadata: &ArrowReaderMetadata,
    row_group_index: usize,
    rows: Range<usize>,
    projection: ProjectionMask,
    max_batch_rows: usize,
    shared_pages: Option<&SharedPages>,
) -> Result<ParquetRecordBatchReader> {
    let fields = metadata.schema().fields();
    let row_group = ValidatingRowGroup {
        file: Arc::new(file),
        file_metadata: metadata.metadata(),
        row_group: metadata.metadata().row_group(row_group_index),
        shared_pages,
    };
    let mut row_bytes = 0_usize;
    let mut prefix_bytes = 0_usize;
    for leaf_index in 0..row_group.row_group.num_columns() {
        if projection.leaf_included(leaf_index) {
            let mut prefixes = PrefixCounter::default();
            let leaf_bytes = row_group.estimate_row_expansion(leaf_index, &mut prefixes)?;
            row_bytes = row_bytes.saturating_add(leaf_bytes);
            prefix_bytes = prefix_bytes.saturating_add(prefixes.max_row_bytes);
        }
    }
    if prefix_bytes > MAX_ROW_GROUP_BYTES {
        bail!(
            Limit,
            "row group {row_group_index}: the DELTA_BYTE_ARRAY values of a row expand past the \
             limit of {} MiB; split it over several rows",
            MAX_ROW_GROUP_BYTES / MIB
        );
    }
    let max_batch_rows = max_batch_rows.min((MAX_EXPANDED_BATCH_BYTES / row_bytes.max(1)).max(1));
    let levels =
        parquet_to_arrow_field_levels(metadata.parquet_schema(), projection, Some(fields))?;
    let selection = RowSelection::from(vec![
        RowSelector::skip(rows.start),
        RowSelector::select(rows.len()),
    ]);
    Ok(ParquetRecordBatchReader::try_new_with_row_groups(
        &levels,
        &row_group,
        rows.len().min(max_batch_rows),
        Some(selection),
    )?)
}

fn to_parquet_error(error: Error) -> ParquetError {
    ParquetError::External(Box::new(error))
}

/// Checks the uncompressed size that each page of a chunk declares.
fn validate_page_headers(file: &impl ChunkReader, column: &ColumnChunkMetaData) -> Result<()> {
    let fixed_width = get_fixed_width(&column.column_descr_ptr());
    if fixed_width > MAX_ROW_GROUP_BYTES {
        bail!(
            BadData,
            "a column claims values of {fixed_width} bytes; the maximum is {MAX_ROW_GROUP_BYTES}"
        );
    }
    let chunk_range = get_chunk_byte_range(column);
    let mut page_offset = chunk_range.start;
    while page_offset < chunk_range.end {
        let sizes = read_page_sizes_at(file, page_offset..chunk_range.end)?;
        let max_bytes = MAX_ROW_GROUP_BYTES.max(MAX_COMPRESSION_RATIO * sizes.compressed_bytes);
        if sizes.uncompressed_bytes > max_bytes {
            bail!(
                BadData,
                "a page of {} bytes claims to expand to {} bytes; the maximum is {max_bytes}",
                sizes.compressed_bytes,
                sizes.uncompressed_bytes
            );
        }
        page_offset += (sizes.header_bytes + sizes.compressed_bytes) as u64;
    }
    Ok(())
}

/// Checks the value counts that a decompressed page declares.
fn validate_page(page: &Page, leaf: &ColumnDescPtr) -> Result<()> {
    let value_count = page.num_values() as usize;
    let page_bytes = page.buffer().len();
    let length_list_count = match page.encoding() {
        Encoding::DELTA_LENGTH_BYTE_ARRAY => 1,
        Encoding::DELTA_BYTE_ARRAY => 2,
        _ => 0,
    };
    let max_value_count = match page {
        Page::DictionaryPage { .. } => 8 * page_bytes,
        _ if length_list_count > 0 || leaf.max_rep_level() > 0 => MAX_ROW_GROUP_VALUES
            .min(MAX_ROW_GROUP_BYTES / get_fixed_width(leaf).max(1))
            .max(8 * page_bytes),
        // Any other page is decoded one batch at a time, whatever its value count.
        _ => usize::MAX,
    };
    if value_count > max_value_count {
        bail!(
            BadData,
            "a page of {page_bytes} bytes claims {value_count} values; the maximum is {max_value_count}"
        );
    }
    match split_page(page, leaf).map(|sections| sections.values) {
        Some(values @ [_, ..]) => validate_length_lists(values, length_list_count, value_count),
        Some([]) | None => Ok(()),
    }
}

/// The parts of a decompressed data page.
struct PageSections<'a> {
    /// The repetition levels, and then the definition levels.
    levels: [EncodedLevels<'a>; 2],
    values: &'a [u8],
}

/// Returns `None` for a dictionary page, and if the levels extend past the end of the page, which
/// the reader reports itself.
fn split_page<'a>(page: &'a Page, leaf: &ColumnDescPtr) -> Option<PageSections<'a>> {
    let mut remaining = &page.buffer()[..];
    let mut levels = [leaf.max_rep_level(), leaf.max_def_level()].map(|max_level| EncodedLevels {
        bytes: &[],
        max_level,
    });
    match *page {
        Page::DictionaryPage { .. } => return None,
        Page::DataPageV2 {
            def_levels_byte_len,
            rep_levels_byte_len,
            ..
        } => {
            for (section, length) in levels
                .iter_mut()
                .zip([rep_levels_byte_len, def_levels_byte_len])
            {
                section.bytes = remaining.split_off(..length as usize)?;
            }
        }
        Page::DataPage {
            num_values,
            def_level_encoding,
            rep_level_encoding,
            ..
        } => {
            for (section, encoding) in levels
                .iter_mut()
                .zip([rep_level_encoding, def_level_encoding])
            {
                if section.max_level <= 0 {
                    continue;
                }
                if encoding == Encoding::RLE {
                    let (length, rest) = remaining.split_first_chunk()?;
                    remaining = rest;
                    section.bytes = remaining.split_off(..u32::from_le_bytes(*length) as usize)?;
                } else {
                    // The deprecated BIT_PACKED levels predate the delta encodings, so they are skipped.
                    let bit_width = section.max_level.ilog2() as usize + 1;
                    remaining = remaining.get((num_values as usize * bit_width).div_ceil(8)..)?;
                }
            }
        }
    }
    Some(PageSections {
        levels,
        values: remaining,
    })
}

/// One row group, whose chunks are read through [`ValidatingPageReader`]s.
struct ValidatingRowGroup<'a, F> {
    file: Arc<F>,
    file_metadata: &'a ParquetMetaData,
    row_group: &'a RowGroupMetaData,
    shared_pages: Option<&'a SharedPages>,
}

impl<F: ChunkReader + 'static> ValidatingRowGroup<'_, F> {
    /// Estimates the decoded size of a row's byte arrays in one leaf. Page sizes do not bound it,
    /// since every value may repeat the longest dictionary entry or the previous value.
    /// The leaf's DELTA_BYTE_ARRAY pages are added to `prefixes`.
    fn estimate_row_expansion(
        &self,
        leaf_index: usize,
        prefixes: &mut PrefixCounter,
    ) -> Result<usize> {
        let column = self.row_group.column(leaf_index);
        let row_count = self.num_rows().max(1);
        let values_per_row = (column.num_values() as usize).div_ceil(row_count);
        if column.column_type() != PhysicalType::BYTE_ARRAY {
            return Ok(values_per_row.saturating_mul(get_fixed_width(&column.column_descr_ptr())));
        }
        let total_bytes = column
            .unencoded_byte_array_data_bytes()
            .unwrap_or(column.uncompressed_size());
        let average_bytes = total_bytes as usize / row_count;
        let has_encoding = |expected| column.encodings().any(|encoding| encoding == expected);
        let has_prefixes = has_encoding(Encoding::DELTA_BYTE_ARRAY);
        let has_dictionary =
            has_encoding(Encoding::RLE_DICTIONARY) || has_encoding(Encoding::PLAIN_DICTIONARY);
        if !has_dictionary && !has_prefixes {
            return Ok(average_bytes);
        }
        validate_page_headers(&*self.file, column)?;
        let leaf = column.column_descr_ptr();
        let pages = SerializedPageReader::new(self.file.clone(), column, row_count, None)?;
        let mut max_entry_bytes = 0;
        // Only the first page can be a dictionary.
        for page in pages.take(if has_prefixes { usize::MAX } else { 1 }) {
            let page = page?;
            validate_page(&page, &leaf)?;
            if let Page::DictionaryPage { buf, .. } = &page {
                max_entry_bytes = find_max_entry_length(buf);
            } else if page.encoding() == Encoding::DELTA_BYTE_ARRAY
                && let Some(sections) = split_page(&page, &leaf)
            {
                let [repetition_levels, definition_levels] = sections.levels;
                let level_count = page.num_values() as usize;
                prefixes.add_page(
                    repetition_levels,
                    definition_levels,
                    level_count,
                    sections.values,
                )?;
            }
        }
        let dictionary_bytes = values_per_row.saturating_mul(max_entry_bytes);
        Ok(average_bytes
            .max(dictionary_bytes)
            .max(prefixes.max_row_bytes))
    }
}

/// Returns the length of the longest of the length-prefixed entries of a dictionary page.
fn find_max_entry_length(mut entries: &[u8]) -> usize {
    let mut max_length = 0;
    while let Some((prefix, remaining)) = entries.split_first_chunk() {
        let length = remaining.len().min(u32::from_le_bytes(*prefix) as usize);
        max_length = max_length.max(length);
        entries = &remaining[length..];
    }
    max_length
}

impl<F: ChunkReader + 'static> RowGroups for ValidatingRowGroup<'_, F> {
    fn num_rows(&self) -> usize {
        self.row_group.num_rows() as usize
    }

    fn column_chunks(&self, leaf_index: usize) -> Result<Box<dyn PageIterator>, ParquetError> {
        let column = self.row_group.column(leaf_index);
        validate_page_headers(&*self.file, column).map_err(to_parquet_error)?;
        let page_reader = ValidatingPageReader {
            inner: SerializedPageReader::new(self.file.clone(), column, self.num_rows(), None)?,
            leaf: column.column_descr_ptr(),
        };
        let mut page_reader: Box<dyn PageReader> = Box::new(page_reader);
        if let Some(shared_pages) = self.shared_pages {
            page_reader = shared_pages.wrap_reader(leaf_index, page_reader);
        }
        Ok(Box::new(SingleChunkIterator(Some(page_reader))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::once(self.row_group))
    }

    fn metadata(&self) -> &ParquetMetaData {
        self.file_metadata
    }
}

struct SingleChunkIterator(Option<Box<dyn PageReader>>);

impl Iterator for SingleChunkIterator {
    type Item = Result<Box<dyn PageReader>, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl PageIterator for SingleChunkIterator {}

/// Validates each page before the decoder receives it.
struct ValidatingPageReader<F: ChunkReader> {
    inner: SerializedPageReader<F>,
    leaf: ColumnDescPtr,
}

impl<F: ChunkReader> Iterator for ValidatingPageReader<F> {
    type Item = Result<Page, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

impl<F: ChunkReader> PageReader for ValidatingPageReader<F> {
    fn get_next_page(&mut self) -> Result<Option<Page>, ParquetError> {
        let page = self.inner.get_next_page()?;
        if let Some(page) = &page {
            validate_page(page, &self.leaf).map_err(to_parquet_error)?;
        }
        Ok(page)
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>, ParquetError> {
        self.inner.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<(), ParquetError> {
        self.inner.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> Result<bool, ParquetError> {
        self.inner.at_record_boundary()
    }
}
