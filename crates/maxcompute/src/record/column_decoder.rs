//! Decodes the values of one column, or of one child of a nested column, into Arrow buffers.

use std::mem::take;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray};
use arrow_buffer::NullBufferBuilder;
use tunnel_types::{Error, Result, TextLength, TimestampKind, Type, arrays, error};

use super::reader::{ReadResult, RecordReader};
use crate::scalar::{
    decode_datetime, decode_text, decode_timestamp, parse_decimal, parse_short_decimal,
};

pub(super) struct ColumnDecoder {
    data_type: Type,
    leaf_count: usize,
    /// The valid range of an integer, a DATE or an unscaled DECIMAL.
    range: RangeInclusive<i128>,
    nulls: NullBufferBuilder,
    // Only the buffers that `data_type` needs are used.
    /// Booleans, integers, times and the bits of floats.
    integers: Vec<i64>,
    decimals: Vec<i128>,
    /// The offsets in `bytes` or in `children`, starting with 0.
    offsets: Vec<i32>,
    bytes: Vec<u8>,
    children: Vec<ColumnDecoder>,
}

impl ColumnDecoder {
    pub(super) fn new(data_type: &Type) -> Self {
        Self {
            data_type: data_type.clone(),
            leaf_count: data_type.count_leaves(),
            range: data_type.integer_range().unwrap_or(0..=0),
            nulls: NullBufferBuilder::new(0),
            integers: Vec::new(),
            decimals: Vec::new(),
            offsets: vec![0],
            bytes: Vec::new(),
            children: data_type.children().into_iter().map(Self::new).collect(),
        }
    }

    /// Appends the next value. After an error, the decoder is valid only for [`Self::truncate`].
    #[inline(always)]
    pub(super) fn read_value(&mut self, reader: &mut RecordReader) -> ReadResult<()> {
        match self.data_type {
            Type::Boolean => {
                let boolean = reader.read_flag()?;
                reader.checksum.update(&[boolean.into()]);
                self.integers.push(boolean.into());
            }
            Type::BigInt => self.integers.push(reader.read_integer()?),
            Type::TinyInt | Type::SmallInt | Type::Int | Type::Date => {
                let integer = reader.read_integer()?;
                if !self.range.contains(&integer.into()) {
                    return Err(self.build_range_error(integer).into());
                }
                self.integers.push(integer);
            }
            Type::Float => {
                let bits = i32::from_le_bytes(reader.read_fixed()?);
                self.integers.push(bits.into());
            }
            Type::Double => self.integers.push(i64::from_le_bytes(reader.read_fixed()?)),
            Type::Timestamp(TimestampKind::DateTime) => {
                self.integers.push(decode_datetime(reader.read_integer()?)?);
            }
            Type::Timestamp(TimestampKind::Ntz | TimestampKind::Instant) => {
                let seconds = reader.read_integer()?;
                let nanos = reader.read_zigzag()?;
                reader.checksum.update(&(nanos as i32).to_le_bytes());
                self.integers.push(decode_timestamp(seconds, nanos)?);
            }
            Type::Decimal { scale, .. } => self.push_decimal(reader.read_bytes()?, scale)?,
            Type::Text(length) => self.push_text(reader.read_bytes()?, length)?,
            Type::Binary => self.push_bytes(reader.read_bytes()?),
            Type::Array(_) | Type::Map(..) | Type::Struct(_) => self.read_nested_value(reader)?,
        }
        self.nulls.append_non_null();
        Ok(())
    }

    #[cold]
    fn build_range_error(&self, integer: i64) -> Error {
        let unit = if self.data_type == Type::Date {
            " days since 1970"
        } else {
            ""
        };
        let reason = self.data_type.describe_out_of_range();
        error!(BadData, "{integer}{unit} {reason}")
    }

    #[inline]
    fn push_decimal(&mut self, text: &[u8], scale: u8) -> ReadResult<()> {
        let unscaled = match parse_short_decimal(text, scale) {
            Some(unscaled) if self.range.contains(&unscaled) => unscaled,
            _ => parse_decimal(text, &self.data_type)?,
        };
        self.decimals.push(unscaled);
        Ok(())
    }

    #[inline(always)]
    fn push_text(&mut self, bytes: &[u8], length: TextLength) -> ReadResult<()> {
        self.push_bytes(decode_text(bytes, length)?);
        Ok(())
    }

    #[inline(always)]
    fn push_bytes(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.offsets.push(self.bytes.len() as i32);
    }

    /// The depth of the recursion is that of the column's type.
    fn read_nested_value(&mut self, reader: &mut RecordReader) -> ReadResult<()> {
        match (&self.data_type, self.children.as_mut_slice()) {
            (Type::Map(..), [keys, values]) => {
                let key_count = keys.read_elements(reader, false)?;
                let value_count = values.read_elements(reader, true)?;
                if key_count != value_count {
                    let error = error!(
                        BadData,
                        "a map has {key_count} keys, but {value_count} values"
                    );
                    return Err(error.into());
                }
            }
            (Type::Array(_), [elements]) => {
                elements.read_elements(reader, true)?;
            }
            (_, fields) => {
                return fields
                    .iter_mut()
                    .try_for_each(|field| field.read_item(reader, true));
            }
        }
        self.offsets.push(self.children[0].nulls.len() as i32);
        Ok(())
    }

    /// Appends the elements of an array, and returns their count.
    fn read_elements(&mut self, reader: &mut RecordReader, is_nullable: bool) -> ReadResult<usize> {
        let element_count = reader.read_length(self.leaf_count)?;
        for _ in 0..element_count {
            self.read_item(reader, is_nullable)?;
        }
        Ok(element_count)
    }

    /// Appends a value that follows a NULL flag. Only a map's keys are not nullable.
    fn read_item(&mut self, reader: &mut RecordReader, is_nullable: bool) -> ReadResult<()> {
        if !reader.read_flag()? {
            return self.read_value(reader);
        }
        if !is_nullable {
            return Err(error!(BadData, "a map has a NULL key; remove the entry").into());
        }
        self.push_null();
        Ok(())
    }

    pub(super) fn push_null(&mut self) {
        match self.data_type {
            Type::Decimal { .. } => self.decimals.push(0),
            Type::Text(_) | Type::Binary | Type::Array(_) | Type::Map(..) => {
                self.offsets.push(self.offsets[self.nulls.len()]);
            }
            Type::Struct(_) => self.children.iter_mut().for_each(Self::push_null),
            _ => self.integers.push(0),
        }
        self.nulls.append_null();
    }

    /// Discards all but the first `value_count` values, including any part of an incomplete one.
    pub(super) fn truncate(&mut self, value_count: usize) {
        self.nulls.truncate(value_count);
        self.integers.truncate(value_count);
        self.decimals.truncate(value_count);
        self.offsets.truncate(value_count + 1);
        let end_offset = self.offsets[self.offsets.len() - 1] as usize;
        self.bytes.truncate(end_offset);
        let child_count = match self.data_type {
            Type::Struct(_) => value_count,
            _ => end_offset,
        };
        for child in &mut self.children {
            child.truncate(child_count);
        }
    }

    /// Removes the values, and returns them as an array.
    pub(super) fn take_array(&mut self) -> Result<ArrayRef> {
        let data_type = &self.data_type;
        let nulls = self.nulls.finish();
        let integers = take(&mut self.integers);
        let offsets = std::mem::replace(&mut self.offsets, vec![0]);
        match data_type {
            Type::Boolean => {
                let bitmap = integers.iter().map(|&integer| integer != 0).collect();
                Ok(Arc::new(BooleanArray::new(bitmap, nulls)))
            }
            Type::Float => {
                let float_bits = integers.iter().map(|&bits| bits as i32).collect();
                arrays::from_native_values::<i32>(data_type, float_bits, nulls)
            }
            Type::Decimal { .. } => {
                arrays::from_native_values(data_type, take(&mut self.decimals), nulls)
            }
            Type::Text(_) | Type::Binary => {
                arrays::from_bytes(data_type, offsets, take(&mut self.bytes), nulls)
            }
            Type::Array(_) | Type::Map(..) | Type::Struct(_) => {
                let children = self.children.iter_mut().map(Self::take_array);
                arrays::from_children(data_type, offsets, children.collect::<Result<_>>()?, nulls)
            }
            Type::Double => arrays::from_native_values(data_type, integers, nulls),
            Type::TinyInt
            | Type::SmallInt
            | Type::Int
            | Type::BigInt
            | Type::Date
            | Type::Timestamp(_) => arrays::from_ints(data_type, integers, nulls),
        }
    }
}
