//! The checksums of row groups and streams, as tunnel.proto defines them.

// These bytes never occur in UTF-8, so they delimit partition values unambiguously.
const TEXT_TERMINATOR: u8 = 0xff;
const NULL_MARKER: u8 = 0xfe;

pub(super) fn compute_row_group_crc(
    chunk_crcs: impl IntoIterator<Item = u32>,
    partition_values: &[Option<String>],
) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for crc in chunk_crcs {
        hasher.update(&crc.to_le_bytes());
    }
    for value in partition_values {
        match value {
            Some(text) => {
                hasher.update(text.as_bytes());
                hasher.update(&[TEXT_TERMINATOR]);
            }
            None => hasher.update(&[NULL_MARKER]),
        }
    }
    hasher.finalize()
}

/// The totals of a stream. A stream without a trailer is incomplete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trailer {
    /// The number of rows in all batches.
    pub row_count: u64,
    /// The CRC-32 of the batches' CRCs, in order.
    pub crc: u32,
}

/// Accumulates the totals for a stream's trailer.
#[derive(Clone, Default)]
pub struct StreamChecksum {
    row_count: u64,
    hasher: crc32fast::Hasher,
}

impl StreamChecksum {
    /// Adds the next batch of the stream.
    pub fn add_batch(&mut self, row_count: u64, crc: u32) {
        self.row_count += row_count;
        self.hasher.update(&crc.to_le_bytes());
    }

    /// Returns the trailer for the batches added so far.
    pub fn trailer(&self) -> Trailer {
        Trailer {
            row_count: self.row_count,
            crc: self.hasher.clone().finalize(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn row_group_crc_covers_the_bytes_that_the_protocol_specifies() {
        let partition_values = [Some("ab".to_owned()), None, Some(String::new())];
        assert_eq!(
            compute_row_group_crc([0x0403_0201], &partition_values),
            crc32fast::hash(b"\x01\x02\x03\x04ab\xff\xfe\xff")
        );
    }
}
