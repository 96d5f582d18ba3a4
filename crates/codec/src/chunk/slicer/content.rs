//! Reads a page's content in order, and compresses parts of it again.
//!
//! Snappy encoders compress each 64 KiB independently. So a page of any size is decompressed a few
//! blocks at a time, and a part of it reuses the compressed form of the blocks that it contains.

use bytes::Bytes;
use tunnel_types::Result;

use crate::chunk::bits;
use crate::chunk::column_chunk::CompressionCodec;
use crate::chunk::page_values::LENGTH_PREFIX_BYTES;
use crate::chunk::pages::Page;
use crate::chunk::snappy_decoder::{decompress_snappy_elements, strip_snappy_header};

const SNAPPY_BLOCK_BYTES: usize = 64 << 10;

pub(super) struct ContentReader {
    /// The decompressed content that is still needed.
    buffer: Vec<u8>,
    /// The index in `buffer` of the first byte that has not been taken.
    position: usize,
    /// `None` if `buffer` reaches the end of the content, and did not come from independent blocks.
    blocks: Option<SnappyBlocks>,
}

/// The compressed form of a [`ContentReader`]'s buffer, which starts with a block.
struct SnappyBlocks {
    /// The page with its header.
    stored_page: Bytes,
    content_bytes: usize,
    /// The size of the content that precedes the buffer.
    discarded_bytes: usize,
    /// The elements of each block in the buffer.
    buffered_blocks: Vec<Bytes>,
    unread_elements: Bytes,
}

impl ContentReader {
    /// `page` was read from `stored_page`.
    pub(super) fn new(page: &Page, codec: CompressionCodec, stored_page: &Bytes) -> Result<Self> {
        let content = page.locate_content(codec)?;
        let elements = (content.codec == CompressionCodec::Snappy)
            .then(|| strip_snappy_header(content.stored, content.size_bytes))
            .flatten();
        let blocks = elements.map(|elements| SnappyBlocks {
            stored_page: stored_page.clone(),
            content_bytes: content.size_bytes,
            discarded_bytes: 0,
            buffered_blocks: Vec::new(),
            unread_elements: stored_page.slice_ref(elements),
        });
        Ok(Self {
            buffer: match blocks {
                Some(_) => Vec::new(),
                None => content.decompress_to_vec()?,
            },
            position: 0,
            blocks,
        })
    }

    /// Takes a length, and returns that many bytes.
    pub(super) fn take_length_prefixed(&mut self) -> Result<Bytes> {
        let size_bytes = self.measure_length_prefixed(1)?;
        let bytes = Bytes::copy_from_slice(&self.peek(size_bytes)?[LENGTH_PREFIX_BYTES..]);
        self.position += size_bytes;
        Ok(bytes)
    }

    /// Returns the size of the next `value_count` values, each of which starts with its length.
    pub(super) fn measure_length_prefixed(&mut self, value_count: usize) -> Result<usize> {
        let mut size_bytes = 0;
        for _ in 0..value_count {
            let prefix = &self.peek(size_bytes + LENGTH_PREFIX_BYTES)?[size_bytes..];
            let length = u32::from_le_bytes(bits::read_padded(prefix));
            size_bytes += LENGTH_PREFIX_BYTES + length as usize;
        }
        Ok(size_bytes)
    }

    /// Returns all bytes that have not been taken.
    pub(super) fn into_remaining(mut self) -> Result<Bytes> {
        self.fill_buffer(usize::MAX)?;
        Ok(Bytes::from(self.buffer).slice(self.position..))
    }

    /// Takes `length` bytes, and returns the compressed form of `prefix` followed by them.
    pub(super) fn take_compressed(
        &mut self,
        mut prefix: Vec<u8>,
        length: usize,
        codec: CompressionCodec,
    ) -> Result<Vec<u8>> {
        self.peek(length)?;
        let range = self.position..self.position + length;
        let first_block = range.start.div_ceil(SNAPPY_BLOCK_BYTES);
        let end_block = range.end / SNAPPY_BLOCK_BYTES;
        let body = match &self.blocks {
            Some(blocks) if first_block < end_block => {
                let mut body = Vec::new();
                bits::write_varint((prefix.len() + length) as u64, &mut body);
                prefix.extend(&self.buffer[range.start..first_block * SNAPPY_BLOCK_BYTES]);
                append_snappy_elements(&prefix, &mut body)?;
                for block in &blocks.buffered_blocks[first_block..end_block] {
                    body.extend_from_slice(block);
                }
                let suffix = &self.buffer[end_block * SNAPPY_BLOCK_BYTES..range.end];
                append_snappy_elements(suffix, &mut body)?;
                body
            }
            _ => {
                prefix.extend(&self.buffer[range.clone()]);
                codec.compress(&prefix)?
            }
        };
        self.position = range.end;
        if let Some(blocks) = &mut self.blocks {
            let finished_bytes = end_block * SNAPPY_BLOCK_BYTES;
            blocks.buffered_blocks.drain(..end_block);
            blocks.discarded_bytes += finished_bytes;
            self.buffer.drain(..finished_bytes);
            self.position -= finished_bytes;
        }
        Ok(body)
    }

    /// Returns the next `length` bytes, without taking them.
    #[inline]
    fn peek(&mut self, length: usize) -> Result<&[u8]> {
        if self.buffer.len() < self.position + length {
            self.fill_buffer(self.position + length)?;
        }
        bits::read_bytes(&mut &self.buffer[self.position..], length)
    }

    /// Decompresses blocks until the buffer has `min_length` bytes, or the content ends. If one is
    /// not independent, it decompresses the whole page instead.
    fn fill_buffer(&mut self, min_length: usize) -> Result<()> {
        while let Some(blocks) = &mut self.blocks
            && self.buffer.len() < min_length.min(blocks.content_bytes - blocks.discarded_bytes)
        {
            if blocks.append_block(&mut self.buffer).is_none() {
                let page = Page::read(&mut &blocks.stored_page[..])?;
                let content = page.locate_content(CompressionCodec::Snappy)?;
                self.buffer = content.decompress_to_vec()?;
                self.position += blocks.discarded_bytes;
                self.blocks = None;
            }
        }
        Ok(())
    }
}

impl SnappyBlocks {
    /// Decompresses the next block to the end of `buffer`. Returns `None` if it is malformed, or
    /// depends on another block.
    fn append_block(&mut self, buffer: &mut Vec<u8>) -> Option<()> {
        let start = buffer.len();
        let unread_bytes = self.content_bytes - self.discarded_bytes - start;
        buffer.resize(start + unread_bytes.min(SNAPPY_BLOCK_BYTES), 0);
        let stored_bytes = decompress_snappy_elements(&self.unread_elements, &mut buffer[start..])?;
        let block = self.unread_elements.split_to(stored_bytes);
        self.buffered_blocks.push(block);
        (unread_bytes > SNAPPY_BLOCK_BYTES || self.unread_elements.is_empty()).then_some(())
    }
}

/// Appends the compressed form of `content`, without the length that starts a Snappy stream.
fn append_snappy_elements(content: &[u8], output: &mut Vec<u8>) -> Result<()> {
    let stream = CompressionCodec::Snappy.compress(content)?;
    let mut elements = &stream[..];
    bits::read_varint(&mut elements)?;
    output.extend_from_slice(elements);
    Ok(())
}

#[cfg(test)]
mod tests {
    use parquet::basic::Encoding;

    use super::*;
    use crate::chunk::pages::{PageHeader, write_page};

    #[test]
    fn block_that_depends_on_a_discarded_one_is_read_from_the_whole_page() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut content: Vec<_> = (0..3 * SNAPPY_BLOCK_BYTES).map(|_| rng.u8(..4)).collect();
        let mut body = Vec::new();
        bits::write_varint(content.len() as u64 + 8, &mut body);
        append_snappy_elements(&content, &mut body).unwrap();
        // A copy of the first 8 bytes, with a four-byte offset.
        body.push(7 << 2 | 3);
        body.extend((content.len() as u32).to_le_bytes());
        content.extend_from_within(..8);
        let header = PageHeader {
            is_dictionary: false,
            value_count: content.len(),
            encoding: Encoding::PLAIN,
            uncompressed_bytes: content.len(),
        };
        let mut stored_page = Vec::new();
        write_page(&header, &body, &mut stored_page);
        let stored_page = Bytes::from(stored_page);

        let codec = CompressionCodec::Snappy;
        let page = Page::read(&mut &stored_page[..]).unwrap();
        let mut reader = ContentReader::new(&page, codec, &stored_page).unwrap();
        for (index, part) in content.chunks(2 * SNAPPY_BLOCK_BYTES + 5).enumerate() {
            let compressed = reader.take_compressed(vec![9], part.len(), codec).unwrap();
            let actual = snap::raw::Decoder::new().decompress_vec(&compressed);
            assert!(actual.unwrap() == [&[9], part].concat());
            assert_eq!(reader.blocks.is_some(), index == 0);
        }
    }
}
