//! Reads and decompresses the blocks of an Avro container file.
//!
//! The reader of `arrow-avro` is sequential, accepts a file that ends inside a block, and does not
//! bound a block's size, so only its record decoder is used.

use std::io::{self, BufRead, Read};

use arrow_avro::compression::CompressionCodec;
use tunnel_types::limits::{MAX_BATCH_ROWS, MAX_ROW_GROUP_BYTES, MIB};
use tunnel_types::{Error, ErrorKind, Result, bail, error};

use crate::input::file::build_xz_decoder;

const MAX_BLOCK_BYTES: usize = MAX_ROW_GROUP_BYTES;
const MAX_VARINT_BYTES: u32 = 10;

/// A block as it is stored.
pub(super) struct Block {
    pub(super) row_count: usize,
    pub(super) data: Vec<u8>,
}

/// Reads the next block, or returns `None` at the end of the file.
pub(super) fn read_block(
    reader: &mut impl BufRead,
    sync_marker: [u8; 16],
) -> io::Result<Option<Block>> {
    if reader.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let row_count = read_length(reader)?;
    let size_bytes = read_length(reader)?;
    if size_bytes > MAX_BLOCK_BYTES {
        return Err(io::Error::other(build_block_limit_error()));
    }
    let mut data = Vec::with_capacity(size_bytes.min(MIB));
    reader.take(size_bytes as u64).read_to_end(&mut data)?;
    let mut actual_marker = [0; 16];
    reader.read_exact(&mut actual_marker)?;
    if actual_marker != sync_marker {
        return Err(io::Error::other("a block lacks the sync marker"));
    }
    Ok(Some(Block { row_count, data }))
}

/// Reads a zigzag varint that must not be negative.
fn read_length(reader: &mut impl Read) -> io::Result<usize> {
    let mut zigzag = 0_u64;
    for index in 0..MAX_VARINT_BYTES {
        let mut byte = [0];
        reader.read_exact(&mut byte)?;
        zigzag |= u64::from(byte[0] & 0x7f) << (7 * index);
        if byte[0] < 0x80 {
            if zigzag & 1 == 1 {
                break;
            }
            return Ok((zigzag >> 1) as usize);
        }
    }
    Err(io::Error::other("a block has an invalid count or size"))
}

impl Block {
    /// Returns the block with its encoded records as `data`.
    pub(super) fn decompress(self, codec: Option<CompressionCodec>) -> Result<Self> {
        let stored = self.data.as_slice();
        let data = match codec {
            None => Ok(self.data),
            Some(CompressionCodec::Deflate) => {
                read_bounded(flate2::bufread::DeflateDecoder::new(stored))
            }
            Some(CompressionCodec::Snappy) => decompress_snappy(stored),
            Some(CompressionCodec::ZStandard) => {
                zstd::Decoder::with_buffer(stored).and_then(read_bounded)
            }
            Some(CompressionCodec::Bzip2) => read_bounded(bzip2::bufread::BzDecoder::new(stored)),
            Some(CompressionCodec::Xz) => build_xz_decoder(stored).and_then(read_bounded),
        };
        let data = data.map_err(|cause| {
            cause.downcast().unwrap_or_else(|cause| {
                Error::from_source(ErrorKind::BadData, "a block cannot be decompressed", cause)
            })
        })?;
        // Only a record of nothing but the type null is empty.
        if self.row_count > data.len().max(MAX_BATCH_ROWS) {
            bail!(
                BadData,
                "a block of {} bytes claims {} records",
                data.len(),
                self.row_count
            );
        }
        Ok(Self { data, ..self })
    }
}

fn read_bounded(decoder: impl Read) -> io::Result<Vec<u8>> {
    let mut data = Vec::new();
    let mut decoder = decoder.take(MAX_BLOCK_BYTES as u64 + 1);
    if decoder.read_to_end(&mut data)? > MAX_BLOCK_BYTES {
        return Err(io::Error::other(build_block_limit_error()));
    }
    Ok(data)
}

/// `stored` ends with the CRC-32 of the decompressed data.
fn decompress_snappy(stored: &[u8]) -> io::Result<Vec<u8>> {
    let (compressed, crc) = stored
        .split_last_chunk()
        .ok_or(io::ErrorKind::UnexpectedEof)?;
    if snap::raw::decompress_len(compressed)? > MAX_BLOCK_BYTES {
        return Err(io::Error::other(build_block_limit_error()));
    }
    let data = snap::raw::Decoder::new().decompress_vec(compressed)?;
    if crc32fast::hash(&data) != u32::from_be_bytes(*crc) {
        return Err(io::Error::other("its checksum does not match"));
    }
    Ok(data)
}

fn build_block_limit_error() -> Error {
    error!(
        Limit,
        "an Avro block expands past the limit of {} MiB; write the file with a smaller sync interval",
        MAX_BLOCK_BYTES / MIB
    )
}
