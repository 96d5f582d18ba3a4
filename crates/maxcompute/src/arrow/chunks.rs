//! The framing of an Arrow payload.
//!
//! A body is the chunk size, each full chunk followed by its CRC, and then the remainder followed by
//! the CRC of the whole payload. Each number is a big-endian `u32`.

use tunnel_types::limits::MIB;
use tunnel_types::{Result, bail};

use crate::checksum::Checksum;

const NUMBER_BYTES: usize = size_of::<u32>();
/// The chunk size that clients write by default.
const CHUNK_BYTES: usize = 64 << 10;
const MAX_CHUNK_BYTES: usize = 16 * MIB;

pub(super) struct ChunkReader {
    /// The start of the body, until the chunk size is known, and then the incomplete chunk.
    input: Vec<u8>,
    chunk_bytes: Option<usize>,
    payload_checksum: Checksum,
}

impl ChunkReader {
    pub(super) fn new() -> Self {
        Self {
            input: Vec::new(),
            chunk_bytes: None,
            payload_checksum: Checksum::new(),
        }
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        self.input.len()
    }

    /// Passes each chunk that `bytes` completes to `consume`, after verifying its CRC.
    pub(super) fn push(
        &mut self,
        bytes: &[u8],
        mut consume: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.input.extend_from_slice(bytes);
        let Some(chunk_bytes) = self.read_chunk_size()? else {
            return Ok(());
        };
        let frames = self.input.chunks_exact(chunk_bytes + NUMBER_BYTES);
        let consumed_bytes = self.input.len() - frames.remainder().len();
        for (chunk, crc) in frames.filter_map(<[u8]>::split_last_chunk) {
            let stated_crc = u32::from_be_bytes(*crc);
            let computed_crc = crc_fast::crc32_iscsi(chunk);
            if stated_crc != computed_crc {
                bail!(
                    Checksum,
                    "the CRC of an Arrow chunk is {stated_crc:08x}, but that of its data is {computed_crc:08x}; send the data again"
                );
            }
            self.payload_checksum.update(chunk);
            consume(chunk)?;
        }
        self.input.drain(..consumed_bytes);
        Ok(())
    }

    fn read_chunk_size(&mut self) -> Result<Option<usize>> {
        // A body of only one number has no chunk size: it is the CRC of an empty payload.
        if self.chunk_bytes.is_none()
            && let Some((size, [_, ..])) = self.input.split_first_chunk()
        {
            let chunk_bytes = u32::from_be_bytes(*size) as usize;
            if !(1..=MAX_CHUNK_BYTES).contains(&chunk_bytes) {
                bail!(
                    BadData,
                    "the body states Arrow chunks of {chunk_bytes} bytes; expected 1 to {MAX_CHUNK_BYTES}"
                );
            }
            self.chunk_bytes = Some(chunk_bytes);
            self.input.drain(..NUMBER_BYTES);
        }
        Ok(self.chunk_bytes)
    }

    /// Verifies the CRC of the payload, and returns the remainder.
    pub(super) fn finish(&mut self) -> Result<&[u8]> {
        if let Some((remainder, crc)) = self.input.split_last_chunk() {
            self.payload_checksum.update(remainder);
            if self.payload_checksum.finish() == u32::from_be_bytes(*crc) {
                return Ok(remainder);
            }
        }
        bail!(
            Checksum,
            "the body does not end with the CRC of its Arrow data, so it is incomplete or corrupt; close the writer, and send it again"
        )
    }
}

pub(super) struct ChunkWriter {
    output: Vec<u8>,
    /// The number of bytes that the current chunk lacks.
    free_bytes: usize,
    chunk_checksum: Checksum,
    payload_checksum: Checksum,
}

impl ChunkWriter {
    pub(super) fn new() -> Self {
        Self {
            output: (CHUNK_BYTES as u32).to_be_bytes().into(),
            free_bytes: CHUNK_BYTES,
            chunk_checksum: Checksum::new(),
            payload_checksum: Checksum::new(),
        }
    }

    pub(super) fn write_payload(&mut self, mut payload: &[u8]) {
        self.payload_checksum.update(payload);
        while !payload.is_empty() {
            let (part, rest) = payload.split_at(self.free_bytes.min(payload.len()));
            payload = rest;
            self.output.extend_from_slice(part);
            self.chunk_checksum.update(part);
            self.free_bytes -= part.len();
            if self.free_bytes == 0 {
                let crc = self.chunk_checksum.finish();
                self.output.extend(crc.to_be_bytes());
                self.free_bytes = CHUNK_BYTES;
            }
        }
    }

    pub(super) fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }

    pub(super) fn finish(mut self) -> Vec<u8> {
        let crc = self.payload_checksum.finish();
        self.output.extend(crc.to_be_bytes());
        self.output
    }
}
