//! Computes the CRC32C of a sequence of values.

use crc_fast::{CrcAlgorithm, Digest};

const BUFFER_BYTES: usize = 4096;

/// A CRC32C that buffers small values, since a call for each would cost more than decoding it.
pub(crate) struct Checksum {
    digest: Digest,
    buffer: Box<[u8; BUFFER_BYTES]>,
    buffered_bytes: usize,
}

impl Checksum {
    pub(crate) fn new() -> Self {
        Self {
            digest: Digest::new(CrcAlgorithm::Crc32Iscsi),
            buffer: Box::new([0; BUFFER_BYTES]),
            buffered_bytes: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn update(&mut self, bytes: &[u8]) {
        let end = self.buffered_bytes + bytes.len();
        match self.buffer.get_mut(self.buffered_bytes..end) {
            Some(slot) => {
                slot.copy_from_slice(bytes);
                self.buffered_bytes = end;
            }
            None => self.update_unbuffered(bytes),
        }
    }

    #[cold]
    fn update_unbuffered(&mut self, bytes: &[u8]) {
        self.digest.update(&self.buffer[..self.buffered_bytes]);
        self.digest.update(bytes);
        self.buffered_bytes = 0;
    }

    /// Returns the CRC of the bytes so far.
    pub(crate) fn compute(&self) -> u32 {
        let mut digest = self.digest;
        digest.update(&self.buffer[..self.buffered_bytes]);
        digest.finalize() as u32
    }

    /// Returns the CRC of the bytes so far, and starts again with none.
    #[inline]
    pub(crate) fn finish(&mut self) -> u32 {
        self.digest.update(&self.buffer[..self.buffered_bytes]);
        self.buffered_bytes = 0;
        self.digest.finalize_reset() as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn result_does_not_depend_on_the_size_of_updates() {
        let bytes: Vec<_> = (0..20_000).map(|index| (index % 251) as u8).collect();
        let mut checksum = Checksum::new();
        for size in [1, 7, BUFFER_BYTES, BUFFER_BYTES + 1] {
            bytes.chunks(size).for_each(|chunk| checksum.update(chunk));
            assert_eq!(checksum.compute(), crc_fast::crc32_iscsi(&bytes));
            assert_eq!(checksum.finish(), crc_fast::crc32_iscsi(&bytes));
        }
    }
}
