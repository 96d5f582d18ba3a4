//! Buffers an unbounded result in memory, and beyond a threshold in a temporary file.

use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

use tempfile::SpooledTempFile;
use tunnel_types::{Error, Result};

const MAX_MEMORY_BYTES: usize = 4 << 20;

fn convert_io_error(cause: io::Error) -> Error {
    Error::io(std::env::temp_dir().display(), cause)
}

/// Writes length-prefixed values.
pub(crate) struct SpoolWriter {
    file: BufWriter<SpooledTempFile>,
    value_count: u64,
}

impl SpoolWriter {
    pub(crate) fn new() -> Self {
        Self {
            file: BufWriter::new(tempfile::spooled_tempfile(MAX_MEMORY_BYTES)),
            value_count: 0,
        }
    }

    pub(crate) fn write_value(&mut self, value: &[u8]) -> Result<()> {
        self.value_count += 1;
        self.file
            .write_all(&value.len().to_le_bytes())
            .and_then(|()| self.file.write_all(value))
            .map_err(convert_io_error)
    }

    pub(crate) fn finish(self) -> Result<SpooledValues> {
        let mut file = self
            .file
            .into_inner()
            .map_err(|cause| convert_io_error(cause.into_error()))?;
        file.rewind().map_err(convert_io_error)?;
        Ok(SpooledValues {
            file: BufReader::new(file),
            remaining_count: self.value_count,
            buffer: Vec::new(),
        })
    }
}

/// The buffered values of a statement that has completed.
pub struct SpooledValues {
    file: BufReader<SpooledTempFile>,
    remaining_count: u64,
    buffer: Vec<u8>,
}

impl SpooledValues {
    /// Returns the next value, or `None` after the last. NULL is an empty value.
    ///
    /// # Errors
    ///
    /// `Storage` if the temporary file cannot be read.
    pub fn read_value(&mut self) -> Result<Option<&[u8]>> {
        if self.remaining_count == 0 {
            return Ok(None);
        }
        self.remaining_count -= 1;
        let mut length = [0; size_of::<usize>()];
        self.file
            .read_exact(&mut length)
            .map_err(convert_io_error)?;
        self.buffer.resize(usize::from_le_bytes(length), 0);
        self.file
            .read_exact(&mut self.buffer)
            .map_err(convert_io_error)?;
        Ok(Some(&self.buffer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_round_trip_beyond_the_memory_threshold() {
        let large_value = vec![7; MAX_MEMORY_BYTES + 1];
        let values = [b"a\n\0".as_slice(), b"", &large_value, b"z"];
        let mut writer = SpoolWriter::new();
        for value in values {
            writer.write_value(value).unwrap();
        }
        let mut spool = writer.finish().unwrap();
        for value in values {
            assert_eq!(spool.read_value().unwrap(), Some(value));
        }
        assert_eq!(spool.read_value().unwrap(), None);
    }
}
