//! Cuts one data page into version 1 data pages, which end between rows.

use arrow_buffer::BooleanBufferBuilder;
use bytes::{Buf, Bytes};
use parquet::basic::{Encoding, Type as PhysicalType};
use tunnel_types::Result;
use tunnel_types::limits::MIB;

use super::content::ContentReader;
use crate::chunk::bits;
use crate::chunk::column_chunk::CompressionCodec;
use crate::chunk::decode::count_levels;
use crate::chunk::error::build_malformed_chunk_error;
use crate::chunk::hybrid::{self, RunPosition};
use crate::chunk::leaf_type::LeafType;
use crate::chunk::pages::{self, Page, PageHeader, PageKind};

/// A page of twice this size is cut, so that downloads can decode its parts in parallel.
const TARGET_PAGE_BYTES: usize = MIB;
/// The number of repetition levels that are decoded at once in a search for the end of a row.
const LEVEL_BATCH_SIZE: usize = 4096;

/// Returns the number of pages into which `page` is cut because of its size.
pub(super) fn count_output_pages(page: &Page) -> usize {
    (page.uncompressed_bytes / TARGET_PAGE_BYTES).max(1)
}

/// The levels and values of a data page that are in no output page yet.
pub(super) struct PageSlicer {
    /// The stored page, until a part of it is taken.
    whole_page: Option<Bytes>,
    encoding: Encoding,
    codec: CompressionCodec,
    remaining_level_count: usize,
    levels_per_page: usize,
    max_repetition_level: i16,
    max_definition_level: i16,
    repetition_levels: RunReader,
    definition_levels: RunReader,
    values: ValueReader,
}

enum ValueReader {
    Plain {
        content: ContentReader,
        /// `None` if each value has a length prefix.
        byte_width: Option<usize>,
    },
    PlainBooleans {
        bitmap: Bytes,
        next_index: usize,
    },
    RleBooleans(RunReader),
    DictionaryKeys(RunReader),
}

impl PageSlicer {
    /// `stored_page` is a data page with its header.
    pub(super) fn new(
        leaf_type: &LeafType,
        codec: CompressionCodec,
        stored_page: &Bytes,
    ) -> Result<Self> {
        let page = Page::read(&mut &stored_page[..])?;
        let mut content = ContentReader::new(&page, codec, stored_page)?;
        let max_repetition_level = leaf_type.descriptor.max_rep_level();
        let max_definition_level = leaf_type.descriptor.max_def_level();
        let mut read_level_section = |max_level: i16, is_rle: bool| match (max_level, is_rle) {
            (0, _) => Ok(Bytes::new()),
            (_, true) => content.take_length_prefixed(),
            (_, false) => Err(build_malformed_chunk_error("levels are not encoded as RLE")),
        };
        let [repetition_section, definition_section] = match page.kind {
            PageKind::DataV1 {
                is_repetition_rle,
                is_definition_rle,
            } => [
                read_level_section(max_repetition_level, is_repetition_rle)?,
                read_level_section(max_definition_level, is_definition_rle)?,
            ],
            PageKind::DataV2 {
                repetition_bytes,
                definition_bytes,
                ..
            } => [
                Bytes::copy_from_slice(&page.body[..repetition_bytes]),
                Bytes::copy_from_slice(&page.body[repetition_bytes..][..definition_bytes]),
            ],
            PageKind::Dictionary => return Err(build_malformed_chunk_error("not a data page")),
        };
        Ok(Self {
            whole_page: Some(stored_page.clone()),
            encoding: page.encoding,
            codec,
            remaining_level_count: page.value_count,
            levels_per_page: page.value_count.div_ceil(count_output_pages(&page)),
            max_repetition_level,
            max_definition_level,
            repetition_levels: RunReader::for_levels(repetition_section, max_repetition_level),
            definition_levels: RunReader::for_levels(definition_section, max_definition_level),
            values: ValueReader::new(leaf_type, &page, content)?,
        })
    }

    pub(super) fn is_finished(&self) -> bool {
        self.remaining_level_count == 0
    }

    /// Returns a page in which at most `remaining_row_count` rows start, and subtracts their number.
    /// Returns `None` if it would have no level.
    pub(super) fn take_page(&mut self, remaining_row_count: &mut usize) -> Result<Option<Bytes>> {
        let level_count = self.count_page_levels(remaining_row_count)?;
        if level_count == 0 {
            return Ok(None);
        }
        self.remaining_level_count -= level_count;
        if let Some(whole_page) = self.whole_page.take()
            && self.is_finished()
        {
            return Ok(Some(whole_page));
        }

        let mut prefix = Vec::new();
        let repetition_levels = &mut self.repetition_levels;
        repetition_levels.copy_section(level_count, self.max_repetition_level, &mut prefix)?;
        let definition_levels = &mut self.definition_levels;
        let value_count =
            definition_levels.copy_section(level_count, self.max_definition_level, &mut prefix)?;
        let (body, uncompressed_bytes) = self.values.take_body(value_count, prefix, self.codec)?;
        let header = PageHeader {
            is_dictionary: false,
            value_count: level_count,
            encoding: self.encoding,
            uncompressed_bytes,
        };
        let mut stored_page = Vec::new();
        pages::write_page(&header, &body, &mut stored_page);
        Ok(Some(stored_page.into()))
    }

    /// Returns the number of levels in the next output page, and subtracts the rows that start in it.
    fn count_page_levels(&mut self, remaining_row_count: &mut usize) -> Result<usize> {
        if self.max_repetition_level == 0 {
            let max_level_count = self.remaining_level_count.min(self.levels_per_page);
            let level_count = max_level_count.min(*remaining_row_count);
            *remaining_row_count -= level_count;
            return Ok(level_count);
        }
        let start = self.repetition_levels.position;
        let mut level_count = 0;
        'search: while level_count < self.remaining_level_count {
            let batch_size = LEVEL_BATCH_SIZE.min(self.remaining_level_count - level_count);
            for level in self.repetition_levels.take_values(batch_size)? {
                if level == 0 {
                    if *remaining_row_count == 0 || level_count >= self.levels_per_page {
                        break 'search;
                    }
                    *remaining_row_count -= 1;
                }
                level_count += 1;
            }
        }
        self.repetition_levels.position = start;
        Ok(level_count)
    }
}

impl ValueReader {
    /// `content` is at the start of the values of `page`.
    fn new(leaf_type: &LeafType, page: &Page, mut content: ContentReader) -> Result<Self> {
        let is_boolean = leaf_type.physical_type() == PhysicalType::BOOLEAN;
        match page.encoding {
            _ if page.has_dictionary_keys() => {
                let mut runs = content.into_remaining()?;
                // A page of only NULLs may omit the bit width.
                let bit_width = runs.try_get_u8().unwrap_or(0);
                Ok(Self::DictionaryKeys(RunReader::new(runs, bit_width.into())))
            }
            Encoding::PLAIN if is_boolean => Ok(Self::PlainBooleans {
                bitmap: content.into_remaining()?,
                next_index: 0,
            }),
            Encoding::PLAIN => Ok(Self::Plain {
                content,
                byte_width: leaf_type.byte_width(),
            }),
            Encoding::RLE if is_boolean => {
                let runs = content.take_length_prefixed()?;
                Ok(Self::RleBooleans(RunReader::new(runs, 1)))
            }
            encoding => Err(build_malformed_chunk_error(format_args!(
                "a page that is encoded as {encoding} cannot be cut"
            ))),
        }
    }

    /// Compresses `prefix` and the next `value_count` values. Also returns their uncompressed size.
    fn take_body(
        &mut self,
        value_count: usize,
        mut prefix: Vec<u8>,
        codec: CompressionCodec,
    ) -> Result<(Vec<u8>, usize)> {
        match self {
            Self::Plain {
                content,
                byte_width,
            } => {
                let value_bytes = match byte_width {
                    Some(byte_width) => value_count * *byte_width,
                    None => content.measure_length_prefixed(value_count)?,
                };
                let uncompressed_bytes = prefix.len() + value_bytes;
                let body = content.take_compressed(prefix, value_bytes, codec)?;
                return Ok((body, uncompressed_bytes));
            }
            Self::PlainBooleans { bitmap, next_index } => {
                let range = *next_index..*next_index + value_count;
                let bytes = bits::read_bytes(&mut &bitmap[..], range.end.div_ceil(8))?;
                *next_index = range.end;
                let mut builder = BooleanBufferBuilder::new(value_count);
                builder.append_packed_range(range, bytes);
                prefix.extend_from_slice(builder.as_slice());
            }
            // Their section has the form of levels whose maximum is 1.
            Self::RleBooleans(runs) => _ = runs.copy_section(value_count, 1, &mut prefix)?,
            Self::DictionaryKeys(runs) => {
                prefix.push(runs.bit_width as u8);
                runs.copy_values(value_count, &mut prefix)?;
            }
        }
        Ok((codec.compress(&prefix)?, prefix.len()))
    }
}

/// Reads values in the hybrid encoding in order.
struct RunReader {
    runs: Bytes,
    bit_width: usize,
    position: RunPosition,
}

impl RunReader {
    fn new(runs: Bytes, bit_width: usize) -> Self {
        Self {
            runs,
            bit_width,
            position: RunPosition::default(),
        }
    }

    fn for_levels(runs: Bytes, max_level: i16) -> Self {
        Self::new(runs, bits::get_bit_width(max_level as u64))
    }

    fn take_values(&mut self, count: usize) -> Result<Vec<u32>> {
        // Values are unpacked in groups of 8.
        let mut values = Vec::with_capacity(count + 16);
        let position = &mut self.position;
        hybrid::decode_from(&self.runs, position, self.bit_width, count, &mut values)?;
        Ok(values)
    }

    fn copy_values(&mut self, count: usize, output: &mut Vec<u8>) -> Result<()> {
        hybrid::copy_from(
            &self.runs,
            &mut self.position,
            self.bit_width,
            count,
            output,
        )
    }

    /// Writes the next `count` levels as a section of a page, and returns how many are `max_level`.
    fn copy_section(
        &mut self,
        count: usize,
        max_level: i16,
        output: &mut Vec<u8>,
    ) -> Result<usize> {
        if max_level == 0 {
            return Ok(count);
        }
        let start = self.position;
        let levels = self.take_values(count)?;
        self.position = start;
        let mut section = Vec::new();
        self.copy_values(count, &mut section)?;
        output.extend((section.len() as u32).to_le_bytes());
        output.extend(section);
        Ok(count_levels(&levels, max_level as u32))
    }
}
