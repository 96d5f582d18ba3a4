//! Encodes levels and values as a chunk, with the encoding and compression that suit the values.

use parquet::basic::Type as PhysicalType;
use rayon::prelude::*;
use tunnel_runtime::cpu;
use tunnel_types::Result;
use tunnel_types::limits::MIB;

use super::column_chunk::Chunk;
use super::compress::{
    CompressorSelection, ContentKind, NO_COMPRESSION, SamplePage, select_compressor, select_upgrade,
};
use super::dictionary::{Dictionary, build_dictionary};
use super::leaf::{Leaf, Levels, Values};
use super::leaf_type::LeafType;
use super::page_encoder::{
    ChunkContent, EncodedPage, PageRange, compute_plain_size, encode_data_page,
    encode_dictionary_page, split_into_pages,
};
use super::value_parts::ValueParts;
use super::{delta, pages};

const MAX_PAGE_VALUES: usize = 32_768;
const TARGET_PAGE_BYTES: usize = MIB;
const MAX_PAGE_HEADER_BYTES: usize = 32;
const MAX_DICTIONARY_BYTES: usize = 4 * MIB;
const MAX_INTEGER_KEY_BIT_WIDTH: usize = 16;
/// A chunk with fewer values is too small for its encoding to matter.
const MIN_PACKED_VALUE_COUNT: usize = 1024;
/// The pages of a larger chunk are encoded in parallel, since it may be most of its row group.
const MAX_SEQUENTIAL_CHUNK_BYTES: usize = 4 * MIB;

/// A chunk whose encoding and compressor are selected, but of which only a sample is encoded.
pub(crate) struct ChunkPlan<'a> {
    leaf_type: &'a LeafType,
    levels: Levels,
    content: ChunkContent,
    /// Each data page, with its encoding if it is the sample.
    data_pages: Vec<(PageRange, Option<EncodedPage>)>,
    dictionary_page: Option<EncodedPage>,
    selection: CompressorSelection,
    upgrade: Option<CompressorSelection>,
}

impl<'a> ChunkPlan<'a> {
    /// Plans the chunk of one leaf, with a fast compressor.
    pub(crate) fn new(leaf_type: &'a LeafType, levels: Levels, values: ValueParts) -> Result<Self> {
        let content = match select_dictionary(leaf_type, &values) {
            Some(dictionary) => ChunkContent::Dictionary(dictionary),
            None => ChunkContent::Values(values),
        };
        Self::with_content(leaf_type, levels, content)
    }

    fn with_content(
        leaf_type: &'a LeafType,
        levels: Levels,
        content: ChunkContent,
    ) -> Result<Self> {
        let (dictionary_page, levels_per_page) = match &content {
            ChunkContent::Dictionary(dictionary) => (
                Some(encode_dictionary_page(leaf_type, &dictionary.entries)),
                MAX_PAGE_VALUES,
            ),
            ChunkContent::Values(values) => {
                let value_bytes = compute_plain_size(leaf_type, values).max(1);
                (
                    None,
                    (levels.len() * TARGET_PAGE_BYTES / value_bytes).clamp(1, MAX_PAGE_VALUES),
                )
            }
        };
        let ranges = split_into_pages(leaf_type, &levels, levels_per_page);
        // The middle page could have only NULLs, so the sample is the page with the middle value.
        let middle_value_count = ranges
            .last()
            .map_or(0, |range| range.values.end)
            .div_ceil(2);
        let sample_index = ranges.partition_point(|range| range.values.end < middle_value_count);
        let data_pages = ranges.into_iter().enumerate().map(|(index, range)| {
            let sample = (index == sample_index)
                .then(|| encode_data_page(leaf_type, &levels, &content, &range));
            (range, sample)
        });
        let data_pages = data_pages.collect();
        let mut plan = Self {
            leaf_type,
            levels,
            content,
            data_pages,
            dictionary_page,
            selection: NO_COMPRESSION,
            upgrade: None,
        };
        if leaf_type.allows_compression {
            plan.selection = select_compressor(&plan.list_samples(), plan.get_content_kind())?;
        }
        Ok(plan)
    }

    /// The dictionary page represents itself, and one data page represents all data pages.
    fn list_samples(&self) -> Vec<SamplePage<'_>> {
        let dictionary_sample = self.dictionary_page.iter().map(|page| SamplePage {
            body: &page.body,
            represented_bytes: page.body.len(),
        });
        let value_count = self
            .data_pages
            .last()
            .map_or(0, |(range, _)| range.values.end);
        let data_sample = self.data_pages.iter().filter_map(|(range, page)| {
            let body = &page.as_ref()?.body;
            Some(SamplePage {
                body,
                represented_bytes: body.len() * value_count.max(1) / range.values.len().max(1),
            })
        });
        dictionary_sample.chain(data_sample).collect()
    }

    fn get_content_kind(&self) -> ContentKind {
        match self.leaf_type.physical_type() {
            PhysicalType::DOUBLE if self.dictionary_page.is_none() => ContentKind::PlainDoubles,
            _ if self.leaf_type.is_byte_array() => ContentKind::ByteArrays,
            _ => ContentKind::Other,
        }
    }

    /// Estimates the size of the chunk before compression.
    pub(crate) fn estimate_uncompressed_bytes(&self) -> usize {
        self.list_samples()
            .iter()
            .map(|sample| sample.represented_bytes)
            .sum()
    }

    /// Estimates the size of the chunk with its current compressor.
    pub(crate) fn estimate_stored_bytes(&self) -> usize {
        self.estimate_uncompressed_bytes() - self.selection.saved_bytes
    }

    /// Looks for a slower compressor that is worth its time, and estimates the bytes that it saves.
    pub(crate) fn find_upgrade(&mut self) -> Result<Option<usize>> {
        if self.leaf_type.allows_compression {
            self.upgrade = select_upgrade(
                &self.list_samples(),
                self.get_content_kind(),
                self.selection,
            )?;
        }
        Ok(self
            .upgrade
            .map(|upgrade| upgrade.saved_bytes - self.selection.saved_bytes))
    }

    /// Selects the compressor that [`Self::find_upgrade`] found, if any.
    pub(crate) fn apply_upgrade(&mut self) {
        self.selection = self.upgrade.take().unwrap_or(self.selection);
    }

    /// Writes the chunk, without statistics.
    pub(crate) fn encode(self) -> Result<Chunk> {
        let is_parallel = self.estimate_uncompressed_bytes() > MAX_SEQUENTIAL_CHUNK_BYTES;
        let Self {
            leaf_type,
            levels,
            content,
            data_pages,
            dictionary_page,
            selection,
            ..
        } = self;
        // A page is compressed right after it is encoded, while it is in the CPU cache.
        let finish_page = |(range, sample): (PageRange, Option<EncodedPage>)| {
            let page =
                sample.unwrap_or_else(|| encode_data_page(leaf_type, &levels, &content, &range));
            page.compress(selection.compressor)
        };
        let data_pages: Result<Vec<_>> = if is_parallel {
            cpu::collect(data_pages.into_par_iter().with_max_len(1).map(finish_page))
        } else {
            data_pages.into_iter().map(finish_page).collect()
        };
        let mut finished_pages = data_pages?;
        if let Some(page) = dictionary_page {
            finished_pages.insert(0, page.compress(selection.compressor)?);
        }
        let max_bytes = finished_pages
            .iter()
            .map(|page| page.body.len() + MAX_PAGE_HEADER_BYTES);
        let mut output = Vec::with_capacity(max_bytes.sum());
        for page in finished_pages {
            pages::write_page(&page.header, &page.body, &mut output);
        }
        Ok(Chunk::new(selection.compressor.codec(), output.into()))
    }
}

/// Encodes a decoded leaf as a chunk without statistics. Byte arrays keep their dictionary, less
/// its unreferenced entries, if that is smaller than the values.
pub(crate) fn reencode_leaf(leaf_type: &LeafType, leaf: Leaf) -> Result<Chunk> {
    let Some(keys) = &leaf.keys else {
        // The writer has already decided against a dictionary.
        let content = ChunkContent::Values(leaf.values.into());
        return ChunkPlan::with_content(leaf_type, leaf.levels, content)?.encode();
    };
    if let Values::Bytes(entries) = &leaf.values
        && !keys.is_empty()
    {
        let dictionary = Dictionary::from_referenced_entries(&leaf.values, keys);
        let key_bytes = keys.len() * dictionary.get_key_bit_width() / 8;
        let dictionary_bytes = compute_plain_size(leaf_type, &dictionary.entries) + key_bytes;
        // This also bounds the memory of the expansion below.
        let expanded_bytes = keys
            .iter()
            .map(|&key| entries.get(key as usize).len())
            .sum();
        if dictionary_bytes < expanded_bytes {
            // Entries repeat if the writer of the leaf fell back from its dictionary.
            let content = ChunkContent::Dictionary(dictionary.merge_equal_entries());
            return ChunkPlan::with_content(leaf_type, leaf.levels, content)?.encode();
        }
    }
    ChunkPlan::new(leaf_type, leaf.levels, leaf.values.take(keys).into())?.encode()
}

/// Returns a smaller chunk for `leaf`, which was decoded from `chunk`, if that has PLAIN integers.
///
/// Most writers compress those with Snappy, which is several times slower to read than packed deltas.
pub(crate) fn pack_plain_integers(
    leaf_type: &LeafType,
    chunk: &Chunk,
    leaf: Leaf,
) -> Result<Option<Chunk>> {
    let is_integer = matches!(
        leaf_type.physical_type(),
        PhysicalType::INT32 | PhysicalType::INT64
    );
    if !is_integer
        || leaf.values.len() < MIN_PACKED_VALUE_COUNT
        || !pages::scan_page_headers(chunk)?.has_plain_data_page
    {
        return Ok(None);
    }
    let packed_chunk = reencode_leaf(leaf_type, leaf)?;
    Ok((packed_chunk.data.len() < chunk.data.len()).then_some(packed_chunk))
}

/// Builds a dictionary if it is clearly smaller than the alternative encoding.
fn select_dictionary(leaf_type: &LeafType, values: &ValueParts) -> Option<Dictionary> {
    let value_count = values.len();
    let max_entries = match (values, leaf_type.physical_type()) {
        (_, PhysicalType::BOOLEAN) => 0,
        (ValueParts::Words(words), PhysicalType::INT32 | PhysicalType::INT64) => {
            let delta_bit_width = delta::estimate_bit_width(words);
            let entry_bit_width = 8 * leaf_type.byte_width().unwrap_or(8);
            // The entries and keys together must save at least one bit per value.
            let compute_max_entries = |key_bit_width: usize| {
                let available_bits = value_count * (delta_bit_width - 1 - key_bit_width);
                (available_bits / entry_bit_width).min(1 << key_bit_width)
            };
            let key_bit_widths = 1..delta_bit_width.min(MAX_INTEGER_KEY_BIT_WIDTH + 1);
            key_bit_widths.map(compute_max_entries).max().unwrap_or(0)
        }
        _ => {
            let plain_bytes = compute_plain_size(leaf_type, values).max(1);
            (value_count / 3).min(MAX_DICTIONARY_BYTES * value_count / plain_bytes)
        }
    };
    if max_entries == 0 {
        return None;
    }
    build_dictionary(values, max_entries)
}
