//! Reads the primitive values of a record from input that may end anywhere.

use tunnel_codec::zigzag::decode_zigzag;
use tunnel_types::limits::{MAX_NESTED_ITEMS, MAX_RECORD_BYTES, MIB};
use tunnel_types::{Error, error};

use crate::checksum::Checksum;

const MAX_VARINT_BYTES: usize = 10;

/// The reason why a read failed.
pub(super) enum ReadError {
    /// The input ends within the value.
    Truncated,
    /// The error is boxed so that a successful result fits in registers.
    Invalid(Box<Error>),
}

impl From<Error> for ReadError {
    #[cold]
    fn from(error: Error) -> Self {
        Self::Invalid(error.into())
    }
}

impl ReadError {
    pub(super) fn map_invalid(self, convert: impl FnOnce(Error) -> Error) -> Self {
        match self {
            Self::Truncated => Self::Truncated,
            Self::Invalid(error) => convert(*error).into(),
        }
    }
}

pub(super) type ReadResult<T> = Result<T, ReadError>;

#[cold]
pub(super) fn build_record_too_large_error() -> Error {
    error!(
        Limit,
        "a record may have at most {} MiB; split its values",
        MAX_RECORD_BYTES / MIB
    )
}

/// A position in one record. The methods that read a value add it to the record's CRC.
pub(super) struct RecordReader<'a> {
    pub(super) input: &'a [u8],
    pub(super) checksum: &'a mut Checksum,
    /// The number of scalar values, including NULLs, in the record's arrays and maps so far.
    pub(super) item_count: usize,
}

impl<'a> RecordReader<'a> {
    /// Unlike `prost`, distinguishes a truncated varint, which more input may complete, from an invalid one.
    #[inline(always)]
    pub(super) fn read_varint(&mut self) -> ReadResult<u64> {
        let mut value = 0;
        for index in 0..MAX_VARINT_BYTES {
            let &byte = self.input.get(index).ok_or(ReadError::Truncated)?;
            value |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                self.input = &self.input[index + 1..];
                return Ok(value);
            }
        }
        Err(error!(BadData, "a varint has more than {MAX_VARINT_BYTES} bytes").into())
    }

    #[inline(always)]
    pub(super) fn read_zigzag(&mut self) -> ReadResult<i64> {
        Ok(decode_zigzag(self.read_varint()?))
    }

    /// Reads a CRC. PyODPS sign-extends it to 64 bits.
    #[inline(always)]
    pub(super) fn read_crc(&mut self) -> ReadResult<u32> {
        Ok(self.read_varint()? as u32)
    }

    /// Reads a byte that is 0 or 1, without adding it to the CRC.
    #[inline(always)]
    pub(super) fn read_flag(&mut self) -> ReadResult<bool> {
        match self.input.split_off_first() {
            Some(&byte @ (0 | 1)) => Ok(byte == 1),
            Some(byte) => Err(error!(BadData, "a boolean is {byte}; expected 0 or 1").into()),
            None => Err(ReadError::Truncated),
        }
    }

    /// Reads the length of an array whose elements each have `leaf_count` scalar values.
    pub(super) fn read_length(&mut self, leaf_count: usize) -> ReadResult<usize> {
        let length = usize::try_from(self.read_varint()?).unwrap_or(usize::MAX);
        // One byte can be a NULL struct of thousands of fields, so the size of the input is no bound.
        let added_count = length.saturating_mul(leaf_count);
        self.item_count = self.item_count.saturating_add(added_count);
        if self.item_count > MAX_NESTED_ITEMS {
            let error = error!(
                Limit,
                "the arrays and maps of a record may have at most {MAX_NESTED_ITEMS} values; split them"
            );
            return Err(error.into());
        }
        Ok(length)
    }

    #[inline(always)]
    pub(super) fn read_integer(&mut self) -> ReadResult<i64> {
        let integer = self.read_zigzag()?;
        self.checksum.update(&integer.to_le_bytes());
        Ok(integer)
    }

    #[inline(always)]
    pub(super) fn read_fixed<const WIDTH: usize>(&mut self) -> ReadResult<[u8; WIDTH]> {
        let (bytes, rest) = self.input.split_first_chunk().ok_or(ReadError::Truncated)?;
        self.input = rest;
        self.checksum.update(bytes);
        Ok(*bytes)
    }

    #[inline(always)]
    pub(super) fn read_bytes(&mut self) -> ReadResult<&'a [u8]> {
        let length = self.read_varint()?;
        if length > MAX_RECORD_BYTES as u64 {
            return Err(build_record_too_large_error().into());
        }
        let bytes = self.input.split_off(..length as usize);
        let bytes = bytes.ok_or(ReadError::Truncated)?;
        self.checksum.update(bytes);
        Ok(bytes)
    }
}
