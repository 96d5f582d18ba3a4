//! Decodes the values or dictionary keys of one page.

use parquet::basic::{Encoding, Type as PhysicalType};
use tunnel_runtime::simd::{SHORT_COPY_BYTES, run_vectorized};
use tunnel_types::{Error, Result, error};

use super::error::build_malformed_chunk_error;
use super::leaf::{ByteArrays, Values};
use super::leaf_type::LeafType;
use super::selection::{IndexCursor, ValueSelection};
use super::{bits, delta, hybrid};

/// The size of the length that precedes a PLAIN value of variable length.
pub(super) const LENGTH_PREFIX_BYTES: usize = 4;

/// The encoded non-null values of a page.
pub(super) struct PageValues<'a> {
    pub(super) encoding: Encoding,
    pub(super) content: &'a [u8],
    pub(super) value_count: usize,
    pub(super) selection: ValueSelection,
}

impl PageValues<'_> {
    /// Appends the selected keys, and checks that each is less than `entry_count`.
    pub(super) fn read_keys(mut self, entry_count: usize, keys: &mut Vec<u32>) -> Result<()> {
        let bit_width = bits::read_bytes(&mut self.content, 1)?[0].into();
        let start = keys.len();
        match &self.selection {
            ValueSelection::All => hybrid::decode(self.content, bit_width, self.value_count, keys)?,
            ValueSelection::Indexes(indexes) => {
                hybrid::decode_selected(self.content, bit_width, self.value_count, indexes, keys)?;
            }
        }
        let max_key = run_vectorized(
            #[inline(always)]
            || keys[start..].iter().fold(0, |max, &key| key.max(max)),
        );
        if max_key as usize >= entry_count {
            return Err(build_malformed_chunk_error(format_args!(
                "key {max_key} is out of range for a dictionary of {entry_count} entries"
            )));
        }
        Ok(())
    }

    /// Appends the selected values. The page's values must occupy all of its content.
    pub(super) fn read_values(mut self, leaf_type: &LeafType, values: &mut Values) -> Result<()> {
        match values {
            Values::Words(words) => self.read_words(leaf_type, words)?,
            Values::Bytes(arrays) => self.read_byte_arrays(leaf_type, arrays)?,
        }
        // Trailing bytes indicate that the values have a different width.
        if !self.content.is_empty() {
            return Err(build_malformed_chunk_error(format_args!(
                "a page has {} trailing bytes after its {} values",
                self.content.len(),
                self.value_count
            )));
        }
        Ok(())
    }

    fn read_words(&mut self, leaf_type: &LeafType, words: &mut Vec<i64>) -> Result<()> {
        let input = &mut self.content;
        let value_count = self.value_count;
        match (self.encoding, leaf_type.physical_type()) {
            (Encoding::PLAIN, PhysicalType::BOOLEAN) => {
                let bitmap = bits::read_bytes(input, value_count.div_ceil(8))?;
                let get_bit = |index: usize| i64::from(bitmap[index / 8] >> (index % 8) & 1);
                match &self.selection {
                    ValueSelection::All => words.extend((0..value_count).map(get_bit)),
                    ValueSelection::Indexes(indexes) => {
                        words.extend(indexes.iter().map(|&index| get_bit(index as usize)));
                    }
                }
            }
            (Encoding::RLE, PhysicalType::BOOLEAN) => {
                let runs = bits::read_length_prefixed(input)?;
                let mut booleans = Vec::new();
                hybrid::decode(runs, 1, value_count, &mut booleans)?;
                self.selection.gather(&booleans, i64::from, words);
            }
            (Encoding::PLAIN, PhysicalType::INT32 | PhysicalType::FLOAT) => {
                let encoded = bits::read_bytes(input, value_count * 4)?.as_chunks().0;
                let decode_word = |bytes| i64::from(i32::from_le_bytes(bytes));
                self.selection.gather(encoded, decode_word, words);
            }
            (Encoding::PLAIN, _) => {
                let encoded = bits::read_bytes(input, value_count * 8)?.as_chunks().0;
                self.selection.gather(encoded, i64::from_le_bytes, words);
            }
            (
                Encoding::DELTA_BINARY_PACKED,
                physical_type @ (PhysicalType::INT32 | PhysicalType::INT64),
            ) => {
                let is_int32 = physical_type == PhysicalType::INT32;
                match &self.selection {
                    ValueSelection::All => delta::decode(input, value_count, is_int32, words)?,
                    ValueSelection::Indexes(indexes) => {
                        let mut cursor = IndexCursor::new(indexes);
                        delta::decode_batches(input, value_count, is_int32, |batch| {
                            words.extend(cursor.advance(batch.len()).map(|index| batch[index]));
                        })?;
                    }
                }
            }
            (encoding, _) => return Err(build_encoding_error(leaf_type, encoding)),
        }
        Ok(())
    }

    fn read_byte_arrays(&mut self, leaf_type: &LeafType, arrays: &mut ByteArrays) -> Result<()> {
        match (self.encoding, leaf_type.physical_type()) {
            (Encoding::PLAIN, _) => self.read_plain_byte_arrays(leaf_type.byte_width(), arrays),
            (Encoding::DELTA_LENGTH_BYTE_ARRAY, PhysicalType::BYTE_ARRAY) => {
                self.read_delta_length_byte_arrays(arrays)
            }
            (encoding, _) => Err(build_encoding_error(leaf_type, encoding)),
        }
    }

    fn read_plain_byte_arrays(
        &mut self,
        byte_width: Option<usize>,
        arrays: &mut ByteArrays,
    ) -> Result<()> {
        if let Some(length) = byte_width {
            return self.read_uniform_byte_arrays(0, length, arrays);
        }
        if let Some(length) = find_uniform_length(self.content, self.value_count) {
            return self.read_uniform_byte_arrays(LENGTH_PREFIX_BYTES, length, arrays);
        }
        // A local slice stays in registers.
        let mut input = self.content;
        match &self.selection {
            ValueSelection::All => {
                arrays.data.reserve(input.len());
                for _ in 0..self.value_count {
                    let encoded = input;
                    let length = bits::read_length_prefixed(&mut input)?.len();
                    push_prefix(&encoded[LENGTH_PREFIX_BYTES..], length, arrays);
                }
            }
            ValueSelection::Indexes(indexes) => {
                let mut remaining_indexes = indexes.iter().peekable();
                for index in 0..self.value_count as u32 {
                    let value = bits::read_length_prefixed(&mut input)?;
                    if remaining_indexes.next_if_eq(&&index).is_some() {
                        arrays.push(value);
                    }
                }
            }
        }
        self.content = input;
        Ok(())
    }

    /// Reads PLAIN values that each have `length` bytes, after a prefix of `prefix_bytes`.
    fn read_uniform_byte_arrays(
        &mut self,
        prefix_bytes: usize,
        length: usize,
        arrays: &mut ByteArrays,
    ) -> Result<()> {
        let stride = prefix_bytes + length;
        let encoded = bits::read_bytes(&mut self.content, self.value_count * stride)?;
        let get_source = |index: usize| &encoded[index * stride + prefix_bytes..];
        match &self.selection {
            ValueSelection::All => {
                arrays.data.reserve(encoded.len());
                for index in 0..self.value_count {
                    push_prefix(get_source(index), length, arrays);
                }
            }
            ValueSelection::Indexes(indexes) => {
                for &index in indexes {
                    push_prefix(get_source(index as usize), length, arrays);
                }
            }
        }
        Ok(())
    }

    fn read_delta_length_byte_arrays(&mut self, arrays: &mut ByteArrays) -> Result<()> {
        let input = &mut self.content;
        match &self.selection {
            ValueSelection::All => {
                let data = read_delta_lengths(input, self.value_count, &mut arrays.offsets)?;
                arrays.data.extend_from_slice(data);
            }
            ValueSelection::Indexes(indexes) => {
                let mut page_offsets = Vec::with_capacity(self.value_count + 1);
                page_offsets.push(0);
                let data = read_delta_lengths(input, self.value_count, &mut page_offsets)?;
                arrays.gather(&page_offsets, data, indexes);
            }
        }
        Ok(())
    }
}

/// Returns the length of the `value_count` PLAIN byte arrays in `content`, if all have the same, as
/// identifiers and hashes do. Their positions then do not depend on each other.
fn find_uniform_length(content: &[u8], value_count: usize) -> Option<usize> {
    let stride = content.len().checked_div(value_count)?;
    let length = stride.checked_sub(LENGTH_PREFIX_BYTES)?;
    let prefix = u32::try_from(length).ok()?.to_le_bytes();
    let mut values = content.chunks_exact(stride);
    let is_uniform = stride * value_count == content.len()
        && values.all(|value| value.first_chunk() == Some(&prefix));
    is_uniform.then_some(length)
}

/// Appends the first `length` bytes of `source` as a value. A short one is copied as a block of fixed
/// size, which avoids a `memcpy` call.
#[inline(always)]
fn push_prefix(source: &[u8], length: usize, arrays: &mut ByteArrays) {
    let end = arrays.data.len() + length;
    match source.first_chunk::<SHORT_COPY_BYTES>() {
        Some(block)
            if length <= SHORT_COPY_BYTES && end + block.len() <= arrays.data.capacity() =>
        {
            arrays.data.extend_from_slice(block);
            arrays.data.truncate(end);
        }
        _ => arrays.data.extend_from_slice(&source[..length]),
    }
    arrays.offsets.push(end as i32);
}

/// Consumes `value_count` DELTA_LENGTH_BYTE_ARRAY values, and returns their concatenation. Appends
/// the end of each to `offsets`, whose last element is the start of the first.
pub(super) fn read_delta_lengths<'a>(
    input: &mut &'a [u8],
    value_count: usize,
    offsets: &mut Vec<i32>,
) -> Result<&'a [u8]> {
    let start = offsets.last().map_or(0, |&offset| offset as usize);
    let mut end = start;
    delta::decode_batches(input, value_count, true, |lengths| {
        // A local sum stays in a register.
        let mut offset = end;
        offsets.extend(lengths.iter().map(|&length| {
            offset += length as u32 as usize;
            offset as i32
        }));
        end = offset;
    })?;
    // This fails if a length is negative or an offset has overflowed.
    bits::read_bytes(input, end - start)
}

#[cold]
fn build_encoding_error(leaf_type: &LeafType, encoding: Encoding) -> Error {
    error!(
        BadData,
        "the Parquet chunk is of another type: {} cannot be encoded as {encoding}",
        leaf_type.data_type
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode_plain(values: &[&[u8]]) -> Vec<u8> {
        let mut content = Vec::new();
        for value in values {
            content.extend((value.len() as u32).to_le_bytes());
            content.extend_from_slice(value);
        }
        content
    }

    #[test]
    fn length_is_uniform_only_if_every_prefix_has_it() {
        let content = encode_plain(&[b"ab", b"cd", b"ef"]);
        assert_eq!(find_uniform_length(&content, 3), Some(2));
        assert_eq!(find_uniform_length(&content, 2), None);
        assert_eq!(find_uniform_length(&content, 0), None);
        let content = encode_plain(&[b"ab", b"c", b"def"]);
        assert_eq!(find_uniform_length(&content, 3), None);
    }
}
