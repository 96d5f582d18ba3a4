//! Cuts a chunk of another writer's Parquet file into smaller chunks, at any row.
//!
//! Whole pages are copied. Only a page that holds a cut, or that is very large, is rewritten, and
//! its values keep their encoding.

mod content;
mod page;

use std::ops::Range;

use bytes::Bytes;
use parquet::basic::Encoding;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::ChunkReader;
use tunnel_types::limits::{MAX_ROW_GROUP_BYTES, MAX_ROW_GROUP_VALUES, MIB};
use tunnel_types::{Result, bail};

use self::page::{PageSlicer, count_output_pages};
use super::column_chunk::{Chunk, CompressionCodec};
use super::declared_sizes::read_page_sizes_at;
use super::error::build_malformed_chunk_error;
use super::leaf_type::LeafType;
use super::pages::{Page, PageKind};

/// The maximum uncompressed size of a slice's data pages. Larger ones are decoded in steps instead.
const MAX_SLICE_BYTES: usize = 128 * MIB;

/// Returns whether the values of `column` are all plain or dictionary-encoded, so that a
/// [`ChunkSlicer`] can cut them. A footer also lists the encodings of levels.
#[expect(
    deprecated,
    reason = "Spark declares BIT_PACKED for levels that it omits"
)]
pub fn has_sliceable_encodings(column: &ColumnChunkMetaData) -> bool {
    column.encodings().all(|encoding| {
        matches!(
            encoding,
            Encoding::PLAIN
                | Encoding::PLAIN_DICTIONARY
                | Encoding::RLE_DICTIONARY
                | Encoding::RLE
                | Encoding::BIT_PACKED
        )
    })
}

/// Returns consecutive rows of a chunk in a file as chunks. It holds one of its pages at a time.
pub struct ChunkSlicer<F> {
    file: F,
    leaf_type: LeafType,
    codec: CompressionCodec,
    /// The position in `file` of the pages that have not been read.
    unread_range: Range<u64>,
    dictionary_page: Option<Bytes>,
    /// The page that holds the last cut.
    partial_page: Option<PageSlicer>,
}

impl<F: ChunkReader> ChunkSlicer<F> {
    /// Creates a slicer for the chunk at `byte_range` of `file`.
    pub fn new(
        file: F,
        byte_range: Range<u64>,
        codec: CompressionCodec,
        leaf_type: &LeafType,
    ) -> Self {
        Self {
            file,
            leaf_type: leaf_type.clone(),
            codec,
            unread_range: byte_range,
            dictionary_page: None,
            partial_page: None,
        }
    }

    /// Returns the next `row_count` rows, whose values are not verified. If they use the dictionary,
    /// the chunk has all of its entries. The slicer must not be used after an error.
    ///
    /// # Errors
    ///
    /// `BadData` if a page is malformed or has an unsupported encoding, or if too few rows remain.
    /// `Limit` if a page exceeds the row group limits, or the rows expand past 128 MiB.
    /// `Storage` if the file cannot be read.
    pub fn take_rows(&mut self, row_count: usize) -> Result<Chunk> {
        let mut pages = Vec::new();
        let mut uncompressed_bytes = 0;
        let mut uses_dictionary = false;
        let mut remaining_count = row_count;
        while let Some(stored_page) = self.take_page(&mut remaining_count)? {
            let page = Page::read(&mut &stored_page[..])?;
            uses_dictionary |= page.has_dictionary_keys();
            uncompressed_bytes += page.uncompressed_bytes;
            if uncompressed_bytes > MAX_SLICE_BYTES {
                bail!(
                    Limit,
                    "{row_count} rows of a chunk expand past {MAX_SLICE_BYTES} bytes"
                );
            }
            pages.push(stored_page);
        }
        if remaining_count > 0 {
            return Err(build_malformed_chunk_error(format_args!(
                "the pages end {remaining_count} rows early"
            )));
        }
        if uses_dictionary {
            pages.splice(..0, self.dictionary_page.clone());
        }
        Ok(Chunk::new(self.codec, pages.concat().into()))
    }

    /// Checks that all rows were taken.
    ///
    /// # Errors
    ///
    /// `BadData` if a row remains, and those of [`Self::take_rows`].
    pub fn finish(mut self) -> Result<()> {
        match self.take_page(&mut 1)? {
            Some(_) => Err(build_malformed_chunk_error(
                "the pages have more rows than their row group",
            )),
            None => Ok(()),
        }
    }

    /// Returns a data page in which at most `remaining_count` rows start, and subtracts their number.
    /// Returns `None` if the next level starts a further row, or if there is none.
    fn take_page(&mut self, remaining_count: &mut usize) -> Result<Option<Bytes>> {
        if let Some(partial_page) = &mut self.partial_page {
            if !partial_page.is_finished() {
                return partial_page.take_page(remaining_count);
            }
            self.partial_page = None;
        }
        // The last row of a repeated leaf may continue in the next page.
        let is_repeated = self.leaf_type.is_repeated();
        if *remaining_count == 0 && !is_repeated {
            return Ok(None);
        }
        let Some(stored_page) = self.read_data_page()? else {
            return Ok(None);
        };
        let page = Page::read(&mut &stored_page[..])?;
        if !is_repeated && page.value_count <= *remaining_count && count_output_pages(&page) == 1 {
            *remaining_count -= page.value_count;
            return Ok(Some(stored_page));
        }
        let slicer = PageSlicer::new(&self.leaf_type, self.codec, &stored_page)?;
        self.partial_page.insert(slicer).take_page(remaining_count)
    }

    /// Reads up to the next data page that has any level.
    fn read_data_page(&mut self) -> Result<Option<Bytes>> {
        while !self.unread_range.is_empty() {
            let sizes = read_page_sizes_at(&self.file, self.unread_range.clone())?;
            let stored_bytes = sizes.header_bytes + sizes.compressed_bytes;
            let stored_page = self.file.get_bytes(self.unread_range.start, stored_bytes)?;
            self.unread_range.start += stored_bytes as u64;
            let page = Page::read(&mut &stored_page[..])?;
            if page.uncompressed_bytes > MAX_ROW_GROUP_BYTES
                || page.value_count > MAX_ROW_GROUP_VALUES
            {
                bail!(
                    Limit,
                    "a page of {} bytes and {} values exceeds the limits of a row group",
                    page.uncompressed_bytes,
                    page.value_count
                );
            }
            match page.kind {
                PageKind::Dictionary if self.dictionary_page.is_some() => {
                    return Err(build_malformed_chunk_error(
                        "there are two dictionary pages",
                    ));
                }
                PageKind::Dictionary => self.dictionary_page = Some(stored_page),
                PageKind::DataV1 { .. } | PageKind::DataV2 { .. } if page.value_count == 0 => {}
                PageKind::DataV1 { .. } | PageKind::DataV2 { .. } => return Ok(Some(stored_page)),
            }
        }
        Ok(None)
    }
}
