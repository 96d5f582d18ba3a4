//! Encodes a range of a chunk's levels and values as one page.

use std::ops::Range;

use parquet::basic::{Encoding, Type as PhysicalType};
use tunnel_types::Result;

use super::compress::Compressor;
use super::dictionary::Dictionary;
use super::leaf::Levels;
use super::leaf_type::LeafType;
use super::pages::PageHeader;
use super::value_parts::{ByteSlice, ValueParts, slice_parts};
use super::{bits, delta, hybrid};

/// The non-null values of a chunk, in the form in which they are written.
pub(super) enum ChunkContent {
    Values(ValueParts),
    Dictionary(Dictionary),
}

/// The indexes of a data page's levels and of its non-null values.
pub(super) struct PageRange {
    levels: Range<usize>,
    pub(super) values: Range<usize>,
}

pub(super) struct EncodedPage {
    pub(super) header: PageHeader,
    pub(super) body: Vec<u8>,
}

impl EncodedPage {
    pub(super) fn compress(self, compressor: Compressor) -> Result<Self> {
        if compressor == Compressor::None {
            return Ok(self);
        }
        let body = compressor.compress_to_vec(&self.body)?;
        Ok(Self { body, ..self })
    }
}

pub(super) fn encode_dictionary_page(leaf_type: &LeafType, entries: &ValueParts) -> EncodedPage {
    let mut body = Vec::with_capacity(compute_plain_size(leaf_type, entries));
    write_plain(leaf_type, entries, 0..entries.len(), &mut body);
    let header = PageHeader {
        is_dictionary: true,
        value_count: entries.len(),
        encoding: Encoding::PLAIN,
        uncompressed_bytes: body.len(),
    };
    EncodedPage { header, body }
}

pub(super) fn encode_data_page(
    leaf_type: &LeafType,
    levels: &Levels,
    content: &ChunkContent,
    range: &PageRange,
) -> EncodedPage {
    let value_bytes = match content {
        ChunkContent::Dictionary(_) => 4,
        ChunkContent::Values(_) => leaf_type.byte_width().unwrap_or(4),
    };
    let mut body =
        Vec::with_capacity(range.values.len() * value_bytes + range.levels.len() / 4 + 256);
    write_levels(leaf_type, levels, range.levels.clone(), &mut body);
    let encoding = match content {
        ChunkContent::Dictionary(dictionary) => {
            write_keys(dictionary, range.values.clone(), &mut body)
        }
        ChunkContent::Values(values) => {
            write_values(leaf_type, values, range.values.clone(), &mut body)
        }
    };
    let header = PageHeader {
        is_dictionary: false,
        value_count: range.levels.len(),
        encoding,
        uncompressed_bytes: body.len(),
    };
    EncodedPage { header, body }
}

pub(super) fn compute_plain_size(leaf_type: &LeafType, values: &ValueParts) -> usize {
    match (leaf_type.byte_width(), values) {
        (None, ValueParts::Bytes(parts)) => {
            let data_bytes: usize = parts
                .iter()
                .map(|part| part.as_slice().get_bytes().len())
                .sum();
            data_bytes + 4 * values.len()
        }
        (byte_width, _) => values.len() * byte_width.unwrap_or(8),
    }
}

/// Gives each page `levels_per_page` levels, and any more that are needed to end a row.
pub(super) fn split_into_pages(
    leaf_type: &LeafType,
    levels: &Levels,
    levels_per_page: usize,
) -> Vec<PageRange> {
    let max_definition_level = leaf_type.descriptor.max_def_level() as u32;
    let mut ranges = Vec::new();
    let mut start = 0;
    let mut value_index = 0;
    while start < levels.len() {
        let mut end = levels.len().min(start + levels_per_page);
        let non_null_count = match levels {
            Levels::Flat(validity) => validity.slice(start, end - start).count_set_bits(),
            Levels::Nested {
                definition,
                repetition,
            } => {
                end += repetition[end..]
                    .iter()
                    .take_while(|&&level| level > 0)
                    .count();
                let page_levels = definition[start..end].iter();
                page_levels
                    .filter(|&&level| level == max_definition_level)
                    .count()
            }
        };
        ranges.push(PageRange {
            levels: start..end,
            values: value_index..value_index + non_null_count,
        });
        start = end;
        value_index += non_null_count;
    }
    ranges
}

fn write_levels(leaf_type: &LeafType, levels: &Levels, range: Range<usize>, output: &mut Vec<u8>) {
    let max_definition_level = leaf_type.descriptor.max_def_level();
    let max_repetition_level = leaf_type.descriptor.max_rep_level();
    match levels {
        Levels::Flat(validity) => write_level_section(max_definition_level, output, |_, output| {
            hybrid::encode_bitmap(&validity.slice(range.start, range.len()), output);
        }),
        Levels::Nested {
            definition,
            repetition,
        } => {
            write_level_section(max_repetition_level, output, |bit_width, output| {
                hybrid::encode(&repetition[range.clone()], bit_width, output);
            });
            write_level_section(max_definition_level, output, |bit_width, output| {
                hybrid::encode(&definition[range], bit_width, output);
            });
        }
    }
}

/// Writes a length-prefixed section by calling `encode` with the bit width of the levels. Parquet
/// omits the section if `max_level` is 0.
fn write_level_section(
    max_level: i16,
    output: &mut Vec<u8>,
    encode: impl FnOnce(usize, &mut Vec<u8>),
) {
    if max_level == 0 {
        return;
    }
    let start = output.len() + 4;
    output.resize(start, 0);
    encode(bits::get_bit_width(max_level as u64), output);
    let length = (output.len() - start) as u32;
    output[start - 4..start].copy_from_slice(&length.to_le_bytes());
}

fn write_keys(dictionary: &Dictionary, range: Range<usize>, output: &mut Vec<u8>) -> Encoding {
    let bit_width = dictionary.get_key_bit_width();
    output.push(bit_width as u8);
    hybrid::encode(&dictionary.keys[range], bit_width, output);
    Encoding::RLE_DICTIONARY
}

/// Writes a range of values without a dictionary, and returns the encoding used.
fn write_values(
    leaf_type: &LeafType,
    values: &ValueParts,
    range: Range<usize>,
    output: &mut Vec<u8>,
) -> Encoding {
    // Some readers fail on a delta-encoded page without values, so an empty range is PLAIN.
    match (values, leaf_type.physical_type()) {
        (ValueParts::Words(words), physical_type @ (PhysicalType::INT32 | PhysicalType::INT64))
            if !range.is_empty() =>
        {
            delta::encode(&words[range], physical_type == PhysicalType::INT32, output);
            Encoding::DELTA_BINARY_PACKED
        }
        (ValueParts::Bytes(parts), PhysicalType::BYTE_ARRAY) if !range.is_empty() => {
            let mut lengths = Vec::with_capacity(range.len());
            let slices: Vec<_> = slice_parts(parts, range).collect();
            for slice in &slices {
                lengths.extend(slice.iter_lengths());
            }
            delta::encode(&lengths, true, output);
            output.reserve_exact(slices.iter().map(|slice| slice.get_bytes().len()).sum());
            for slice in slices {
                output.extend_from_slice(slice.get_bytes());
            }
            Encoding::DELTA_LENGTH_BYTE_ARRAY
        }
        _ => {
            write_plain(leaf_type, values, range, output);
            Encoding::PLAIN
        }
    }
}

fn write_plain(
    leaf_type: &LeafType,
    values: &ValueParts,
    range: Range<usize>,
    output: &mut Vec<u8>,
) {
    match (values, leaf_type.byte_width()) {
        (ValueParts::Words(words), Some(1)) => {
            let pack_byte = |booleans: &[i64]| {
                let from_last = booleans.iter().rev();
                from_last.fold(0, |byte, &bit| byte << 1 | bit as u8)
            };
            output.extend(words[range].chunks(8).map(pack_byte));
        }
        (ValueParts::Words(words), Some(4)) => {
            let encode_word = |&word: &i64| (word as i32).to_le_bytes();
            output.extend(words[range].iter().flat_map(encode_word));
        }
        (ValueParts::Words(words), _) => {
            output.extend(words[range].iter().flat_map(|word| word.to_le_bytes()));
        }
        (ValueParts::Bytes(parts), byte_width) => {
            for value in slice_parts(parts, range).flat_map(ByteSlice::iter) {
                if byte_width.is_none() {
                    output.extend_from_slice(&(value.len() as u32).to_le_bytes());
                }
                output.extend_from_slice(value);
            }
        }
    }
}
