//! Decodes a chunk's pages into levels and values.

use arrow_buffer::BooleanBufferBuilder;
use parquet::basic::{Encoding, Type as PhysicalType};
use tunnel_runtime::simd::run_vectorized;
use tunnel_types::Result;

use super::column_chunk::Chunk;
use super::error::build_malformed_chunk_error;
use super::extremes::append_extremes;
use super::leaf::{Leaf, Levels, Values};
use super::leaf_type::LeafType;
use super::page_values::PageValues;
use super::pages::{self, Page, PageKind};
use super::selection::{RowSelection, SelectionCursor, ValueSelection};
use super::{bits, hybrid};

/// Memory for more levels is not reserved in advance, since page headers only declare their number.
const MAX_RESERVED_LEVELS: usize = 4 << 20;

/// Decodes a chunk. Its structure is validated, but the range of its values is not.
///
/// With a `selection`, the leaf has only the selected rows, but all dictionary entries.
/// Outside arrays and maps, a page without a selected row is not decompressed.
pub(crate) fn decode_chunk(
    leaf_type: &LeafType,
    chunk: &Chunk,
    selection: Option<&RowSelection>,
) -> Result<Leaf> {
    read_pages(ChunkDecoder::new(leaf_type, chunk, selection)?, chunk)
}

/// Like [`decode_chunk`] for a flat leaf, but a page's values may be reduced to the least and the
/// greatest. The result can only be verified.
pub(crate) fn decode_extremes(leaf_type: &LeafType, chunk: &Chunk) -> Result<Leaf> {
    let mut decoder = ChunkDecoder::new(leaf_type, chunk, None)?;
    decoder.keeps_only_extremes = true;
    read_pages(decoder, chunk)
}

fn read_pages(mut decoder: ChunkDecoder, chunk: &Chunk) -> Result<Leaf> {
    pages::with_scratch_buffer(|scratch| {
        let mut input = &chunk.data[..];
        while !input.is_empty() {
            let page = Page::read(&mut input)?;
            if !decoder.skip_unselected_page(&page) {
                let content = page.locate_content(chunk.codec)?.decompress(scratch)?;
                decoder.read_page(&page, content)?;
            }
        }
        decoder.finish()
    })
}

/// The encoded sections of a data page.
struct PageSections<'a> {
    repetition_levels: &'a [u8],
    definition_levels: &'a [u8],
    values: &'a [u8],
}

/// Accumulates the content of a chunk's pages.
struct ChunkDecoder<'a> {
    leaf_type: &'a LeafType,
    max_repetition_level: u32,
    max_definition_level: u32,
    /// The number of values, including NULLs, for which to reserve memory.
    capacity: usize,
    cursor: Option<SelectionCursor<'a>>,
    /// Used only for a flat leaf.
    validity: BooleanBufferBuilder,
    repetition_levels: Vec<u32>,
    definition_levels: Vec<u32>,
    values: Values,
    keys: Option<Vec<u32>>,
    dictionary_entry_count: usize,
    keeps_only_extremes: bool,
}

impl<'a> ChunkDecoder<'a> {
    fn new(
        leaf_type: &'a LeafType,
        chunk: &Chunk,
        selection: Option<&'a RowSelection>,
    ) -> Result<Self> {
        let summary = pages::scan_page_headers(chunk)?;
        let selection_size = selection.map_or(usize::MAX, RowSelection::selected_count);
        let capacity = summary.value_count.min(selection_size);
        let mut values = Values::new(leaf_type.is_byte_array(), capacity);
        if let Values::Bytes(arrays) = &mut values
            && summary.data_page_offset == 0
        {
            // Reserving once avoids a reallocation, and a copy, for each page.
            let chunk_bytes = summary.uncompressed_bytes.min(16 * chunk.data.len());
            arrays
                .data
                .reserve(chunk_bytes * capacity / summary.value_count.max(1));
        }
        // Levels are unpacked in groups of 8.
        let level_capacity = if leaf_type.is_nested() {
            capacity.min(MAX_RESERVED_LEVELS) + 8
        } else {
            0
        };
        Ok(Self {
            leaf_type,
            max_repetition_level: leaf_type.descriptor.max_rep_level() as u32,
            max_definition_level: leaf_type.descriptor.max_def_level() as u32,
            capacity,
            cursor: selection.map(SelectionCursor::new),
            validity: BooleanBufferBuilder::new(summary.value_count),
            repetition_levels: Vec::with_capacity(level_capacity),
            definition_levels: Vec::with_capacity(level_capacity),
            values,
            keys: None,
            dictionary_entry_count: 0,
            keeps_only_extremes: false,
        })
    }

    /// Advances past `page` if it is known to have no selected row, and returns whether it did.
    fn skip_unselected_page(&mut self, page: &Page) -> bool {
        let has_one_value_per_row =
            self.max_repetition_level == 0 && !matches!(page.kind, PageKind::Dictionary);
        match &mut self.cursor {
            Some(cursor) if has_one_value_per_row => cursor.skip_unselected_rows(page.value_count),
            _ => false,
        }
    }

    fn read_page(&mut self, page: &Page, mut content: &[u8]) -> Result<()> {
        match page.kind {
            PageKind::Dictionary => self.read_dictionary_page(page, content),
            PageKind::DataV1 {
                is_repetition_rle,
                is_definition_rle,
            } => {
                let mut sections = PageSections {
                    repetition_levels: &[],
                    definition_levels: &[],
                    values: &[],
                };
                // Levels in any other encoding stay empty, which fails when they are decoded.
                if self.max_repetition_level > 0 && is_repetition_rle {
                    sections.repetition_levels = bits::read_length_prefixed(&mut content)?;
                }
                if self.max_definition_level > 0 && is_definition_rle {
                    sections.definition_levels = bits::read_length_prefixed(&mut content)?;
                }
                sections.values = content;
                self.read_data_page(page, &sections)
            }
            PageKind::DataV2 {
                repetition_bytes,
                definition_bytes,
                ..
            } => {
                let sections = PageSections {
                    repetition_levels: &page.body[..repetition_bytes],
                    definition_levels: &page.body[repetition_bytes..][..definition_bytes],
                    values: content,
                };
                self.read_data_page(page, &sections)
            }
        }
    }

    fn read_dictionary_page(&mut self, page: &Page, content: &[u8]) -> Result<()> {
        // Parquet has no boolean dictionaries, and one would decode to 64 times its declared size.
        if self.leaf_type.physical_type() == PhysicalType::BOOLEAN {
            return Err(build_malformed_chunk_error(
                "a BOOLEAN has a dictionary page",
            ));
        }
        if !matches!(page.encoding, Encoding::PLAIN | Encoding::PLAIN_DICTIONARY) {
            return Err(build_malformed_chunk_error(format_args!(
                "the dictionary page is encoded as {}, not PLAIN",
                page.encoding
            )));
        }
        let entries = PageValues {
            encoding: Encoding::PLAIN,
            content,
            value_count: page.value_count,
            selection: ValueSelection::All,
        };
        entries.read_values(self.leaf_type, &mut self.values)?;
        // Keys are unpacked in groups of 8.
        self.keys = Some(Vec::with_capacity(self.capacity + 8));
        self.dictionary_entry_count = page.value_count;
        Ok(())
    }

    fn read_data_page(&mut self, page: &Page, sections: &PageSections) -> Result<()> {
        let non_null_count = self.read_levels(sections, page.value_count)?;
        let actual_null_count = page.value_count - non_null_count;
        if let PageKind::DataV2 { null_count, .. } = page.kind
            && null_count != actual_null_count
        {
            return Err(build_malformed_chunk_error(format_args!(
                "a page declares {null_count} NULLs, but its levels have {actual_null_count}"
            )));
        }
        let page_values = PageValues {
            encoding: page.encoding,
            content: sections.values,
            value_count: non_null_count,
            selection: self.retain_selected_levels(page.value_count)?,
        };
        if non_null_count == 0 {
            return Ok(());
        }
        if let Some(keys) = &mut self.keys
            && page.has_dictionary_keys()
        {
            return page_values.read_keys(self.dictionary_entry_count, keys);
        }
        let first_index = self.values.len() as u32;
        if !self.keeps_only_extremes
            || append_extremes(&page_values, self.leaf_type, &mut self.values).is_none()
        {
            page_values.read_values(self.leaf_type, &mut self.values)?;
        }
        // A writer whose dictionary is full falls back to another encoding. Each such value is
        // appended to the dictionary as a new entry.
        if let Some(keys) = &mut self.keys {
            keys.extend(first_index..self.values.len() as u32);
        }
        Ok(())
    }

    /// Removes the unselected rows from the last `level_count` levels, which are those of one page.
    fn retain_selected_levels(&mut self, level_count: usize) -> Result<ValueSelection> {
        match &mut self.cursor {
            None => Ok(ValueSelection::All),
            Some(cursor) if self.leaf_type.is_nested() => {
                let start = self.definition_levels.len() - level_count;
                cursor.retain_nested_levels(
                    &mut self.repetition_levels,
                    &mut self.definition_levels,
                    start,
                    self.max_definition_level,
                )
            }
            Some(cursor) => {
                let start = self.validity.len() - level_count;
                cursor.retain_flat_levels(&mut self.validity, start)
            }
        }
    }

    /// Appends `level_count` levels, and returns how many of them have a value.
    fn read_levels(&mut self, sections: &PageSections, level_count: usize) -> Result<usize> {
        if self.leaf_type.is_nested() {
            let start = self.definition_levels.len();
            read_nested_levels(
                sections.repetition_levels,
                self.max_repetition_level,
                level_count,
                &mut self.repetition_levels,
            )?;
            let max_level = self.max_definition_level;
            read_nested_levels(
                sections.definition_levels,
                max_level,
                level_count,
                &mut self.definition_levels,
            )?;
            Ok(count_levels(&self.definition_levels[start..], max_level))
        } else if self.max_definition_level > 0 {
            hybrid::decode_bitmap(sections.definition_levels, level_count, &mut self.validity)
        } else {
            self.validity.append_n(level_count, true);
            Ok(level_count)
        }
    }

    fn finish(mut self) -> Result<Leaf> {
        if let Some(cursor) = self.cursor {
            cursor.finish()?;
        }
        let levels = if self.leaf_type.is_nested() {
            Levels::Nested {
                definition: self.definition_levels,
                repetition: self.repetition_levels,
            }
        } else {
            Levels::Flat(self.validity.finish())
        };
        Ok(Leaf {
            levels,
            values: self.values,
            keys: self.keys,
        })
    }
}

/// Returns how many of `levels` equal `level`.
pub(crate) fn count_levels(levels: &[u32], level: u32) -> usize {
    // The row group limits keep the count within 32 bits, which doubles the values in a vector.
    let matches = levels.iter().map(move |&other| u32::from(other == level));
    run_vectorized(
        #[inline(always)]
        || matches.sum::<u32>() as usize,
    )
}

fn read_nested_levels(
    section: &[u8],
    max_level: u32,
    level_count: usize,
    levels: &mut Vec<u32>,
) -> Result<()> {
    let start = levels.len();
    if max_level == 0 {
        levels.resize(start + level_count, 0);
        return Ok(());
    }
    let bit_width = bits::get_bit_width(max_level.into());
    hybrid::decode(section, bit_width, level_count, levels)?;
    let actual_max_level = run_vectorized(
        #[inline(always)]
        || levels[start..].iter().fold(0, |max, &level| level.max(max)),
    );
    if actual_max_level > max_level {
        return Err(build_malformed_chunk_error(format_args!(
            "a level is {actual_max_level}, but the maximum for the column is {max_level}"
        )));
    }
    Ok(())
}
