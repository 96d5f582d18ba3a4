//! Reads the sizes that pages declare, so that they can be validated before the `parquet` crate's
//! reader allocates memory for them.

use std::ops::Range;

use parquet::file::reader::ChunkReader;
use tunnel_types::Result;
use tunnel_types::limits::{MAX_ROW_GROUP_BYTES, MIB};

use super::error::build_malformed_chunk_error;
use super::pages::field_id;
use super::thrift::{self, Fields};
use super::{bits, delta, hybrid};

pub(crate) struct PageSizes {
    pub(crate) header_bytes: usize,
    pub(crate) compressed_bytes: usize,
    pub(crate) uncompressed_bytes: usize,
}

/// Reads the sizes from the page header at the start of `bytes`, for any page type and encoding.
pub(crate) fn read_page_sizes(bytes: &[u8]) -> Result<PageSizes> {
    let mut remaining = bytes;
    let fields = thrift::read_struct(&mut remaining, &mut Fields::default())?;
    Ok(PageSizes {
        header_bytes: bytes.len() - remaining.len(),
        compressed_bytes: thrift::get_size_field(&fields, field_id::COMPRESSED_SIZE)?,
        uncompressed_bytes: thrift::get_size_field(&fields, field_id::UNCOMPRESSED_SIZE)?,
    })
}

/// Like [`read_page_sizes`], for the page at the start of `range` in `file`.
pub(crate) fn read_page_sizes_at(file: &impl ChunkReader, range: Range<u64>) -> Result<PageSizes> {
    let read_sizes = |max_header_bytes: usize| {
        let length = max_header_bytes.min((range.end - range.start) as usize);
        read_page_sizes(&file.get_bytes(range.start, length)?)
    };
    // A header exceeds 256 bytes only if its statistics contain long values.
    read_sizes(256)
        .or_else(|_| read_sizes(MIB / 16))
        .or_else(|_| read_sizes(MAX_ROW_GROUP_BYTES))
}

/// Checks that none of the `list_count` delta-encoded lists of lengths at the start of `content`
/// declares more than `value_count` entries.
pub(crate) fn validate_length_lists(
    mut content: &[u8],
    list_count: usize,
    value_count: usize,
) -> Result<()> {
    for list_index in 0..list_count {
        let mut header = content;
        let _block_size = bits::read_varint(&mut header);
        let _miniblock_count = bits::read_varint(&mut header);
        let length_count = bits::read_varint(&mut header)? as usize;
        if length_count > value_count {
            return Err(build_malformed_chunk_error(format_args!(
                "a page has more lengths than values ({length_count} and {value_count})"
            )));
        }
        // The next list can only be located by decoding this one.
        if list_index + 1 < list_count {
            delta::decode(&mut content, length_count, true, &mut Vec::new())?;
        }
    }
    Ok(())
}

/// The encoded repetition or definition levels of a page.
#[derive(Clone, Copy)]
pub(crate) struct EncodedLevels<'a> {
    /// In the hybrid encoding, without a length prefix.
    pub(crate) bytes: &'a [u8],
    pub(crate) max_level: i16,
}

impl EncodedLevels<'_> {
    fn decode(self, level_count: usize) -> Result<Vec<u32>> {
        if self.max_level <= 0 {
            return Ok(vec![0; level_count]);
        }
        let mut levels = Vec::new();
        let bit_width = self.max_level.ilog2() as usize + 1;
        hybrid::decode(self.bytes, bit_width, level_count, &mut levels)?;
        Ok(levels)
    }
}

/// Finds the row of a chunk whose DELTA_BYTE_ARRAY values repeat the most bytes from their
/// predecessors. The size of a page does not bound those bytes.
#[derive(Default)]
pub(crate) struct PrefixCounter {
    /// The total for the last row, which may continue in the next page.
    last_row_bytes: usize,
    pub(crate) max_row_bytes: usize,
}

impl PrefixCounter {
    /// Adds the next page. `values` must have passed [`validate_length_lists`].
    pub(crate) fn add_page(
        &mut self,
        repetition_levels: EncodedLevels,
        definition_levels: EncodedLevels,
        level_count: usize,
        values: &[u8],
    ) -> Result<()> {
        let mut lengths = decode_prefix_lengths(values)?.into_iter();
        if repetition_levels.max_level <= 0 {
            self.max_row_bytes = self.max_row_bytes.max(lengths.fold(0, i64::max) as usize);
            return Ok(());
        }
        let max_definition_level = definition_levels.max_level as u32;
        let repetition_levels = repetition_levels.decode(level_count)?;
        let definition_levels = definition_levels.decode(level_count)?;
        for (repetition_level, definition_level) in
            repetition_levels.into_iter().zip(definition_levels)
        {
            if repetition_level == 0 {
                self.last_row_bytes = 0;
            }
            if definition_level == max_definition_level {
                let length = lengths.next().unwrap_or(0).max(0) as usize;
                self.last_row_bytes = self.last_row_bytes.saturating_add(length);
                self.max_row_bytes = self.max_row_bytes.max(self.last_row_bytes);
            }
        }
        Ok(())
    }
}

fn decode_prefix_lengths(mut content: &[u8]) -> Result<Vec<i64>> {
    let mut lengths = Vec::new();
    if content.is_empty() {
        return Ok(lengths);
    }
    let mut header = content;
    let _block_size = bits::read_varint(&mut header);
    let _miniblock_count = bits::read_varint(&mut header);
    let length_count = bits::read_varint(&mut header)? as usize;
    delta::decode(&mut content, length_count, true, &mut lengths)?;
    Ok(lengths)
}
