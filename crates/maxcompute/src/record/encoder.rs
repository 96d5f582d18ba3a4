//! Encodes batches as a body of records.

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch};
use arrow_buffer::{ArrowNativeType, BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use prost::encoding::encode_varint;
use tunnel_codec::zigzag::encode_zigzag;
use tunnel_types::text::digits::SLOT_BYTES;
use tunnel_types::{Column, TimestampKind, Type, arrays};

use super::tags::{FOOTER_COUNT, FOOTER_CRC, RECORD_END, build_column_tag, get_field_number};
use crate::checksum::Checksum;
use crate::conversion::{CastResult, convert_column, encode_common_leaf};
use crate::scalar::{encode_timestamp, format_decimal};

pub(crate) struct RecordEncoder {
    columns: Vec<Column>,
    record_checksum: Checksum,
    stream_checksum: Checksum,
    record_count: i64,
}

impl RecordEncoder {
    pub(crate) fn new(columns: &[Column]) -> Self {
        Self {
            columns: columns.to_vec(),
            record_checksum: Checksum::new(),
            stream_checksum: Checksum::new(),
            record_count: 0,
        }
    }

    pub(crate) fn encode_batch(&mut self, batch: &RecordBatch) -> CastResult<Vec<u8>> {
        let mut fields = Vec::new();
        for (index, (column, array)) in self.columns.iter().zip(batch.columns()).enumerate() {
            let array = convert_column(array, column, &encode_common_leaf)?;
            let tag = build_column_tag(index, &column.data_type);
            fields.push((tag, ColumnView::new(&array, &column.data_type)));
        }
        let mut writer = RecordWriter {
            output: Vec::new(),
            checksum: &mut self.record_checksum,
        };
        for row in 0..batch.num_rows() {
            for (tag, view) in fields.iter().filter(|(_, view)| !view.is_null(row)) {
                writer.write_varint(*tag);
                let field_number = get_field_number(*tag);
                writer.checksum.update(&field_number.to_le_bytes());
                writer.write_value(view, row);
            }
            let crc = writer.checksum.finish();
            writer.write_varint(RECORD_END);
            writer.write_varint(crc.into());
            self.stream_checksum.update(&crc.to_le_bytes());
        }
        self.record_count += batch.num_rows() as i64;
        Ok(writer.output)
    }

    /// Returns the footer.
    pub(crate) fn finish(mut self) -> Vec<u8> {
        let mut writer = RecordWriter {
            output: Vec::new(),
            checksum: &mut self.record_checksum,
        };
        writer.write_varint(FOOTER_COUNT);
        writer.write_zigzag(self.record_count);
        writer.write_varint(FOOTER_CRC);
        writer.write_varint(self.stream_checksum.finish().into());
        writer.output
    }
}

/// The buffers of an array, which are read by row with no downcast.
struct ColumnView {
    nulls: Option<NullBuffer>,
    values: Values,
}

enum Values {
    Booleans(BooleanBuffer),
    Integers(ScalarBuffer<i64>),
    FloatBits(ScalarBuffer<u32>),
    DoubleBits(ScalarBuffer<u64>),
    Timestamps(ScalarBuffer<i64>),
    Decimals(ScalarBuffer<i128>, u8),
    Bytes(ScalarBuffer<i32>, Buffer),
    /// An ARRAY has one child, and a MAP has two.
    Lists(Vec<i32>, Vec<ColumnView>),
    Structs(Vec<ColumnView>),
}

impl ColumnView {
    /// `array` is a result of [`encode_common_leaf`].
    fn new(array: &dyn Array, data_type: &Type) -> Self {
        let values = match data_type {
            Type::Boolean => Values::Booleans(array.as_boolean().values().clone()),
            Type::TinyInt => widen_integers::<i8>(array),
            Type::SmallInt => widen_integers::<i16>(array),
            Type::Int | Type::Date => widen_integers::<i32>(array),
            Type::BigInt | Type::Timestamp(TimestampKind::DateTime) => {
                Values::Integers(arrays::get_native_values(array))
            }
            Type::Float => Values::FloatBits(arrays::get_native_values(array)),
            Type::Double => Values::DoubleBits(arrays::get_native_values(array)),
            Type::Timestamp(TimestampKind::Ntz | TimestampKind::Instant) => {
                Values::Timestamps(arrays::get_native_values(array))
            }
            Type::Decimal { scale, .. } => {
                Values::Decimals(arrays::get_native_values(array), *scale)
            }
            Type::Text(_) => {
                let (offsets, bytes, _) = array.as_string::<i32>().clone().into_parts();
                Values::Bytes(offsets.into_inner(), bytes)
            }
            Type::Binary => {
                let (offsets, bytes, _) = array.as_binary::<i32>().clone().into_parts();
                Values::Bytes(offsets.into_inner(), bytes)
            }
            Type::Array(_) | Type::Map(..) | Type::Struct(_) => {
                let (offsets, children) = arrays::get_children(array);
                let pairs = children.iter().zip(data_type.children());
                let children = pairs.map(|(child, child_type)| Self::new(child, child_type));
                match offsets {
                    Some(offsets) => Values::Lists(offsets.to_vec(), children.collect()),
                    None => Values::Structs(children.collect()),
                }
            }
        };
        Self {
            nulls: array.nulls().cloned(),
            values,
        }
    }

    #[inline]
    fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }
}

fn widen_integers<N: ArrowNativeType + Into<i64>>(array: &dyn Array) -> Values {
    let integers = arrays::get_native_values::<N>(array);
    Values::Integers(integers.iter().map(|&integer| integer.into()).collect())
}

/// The methods that write a value add it to the record's CRC.
struct RecordWriter<'a> {
    output: Vec<u8>,
    checksum: &'a mut Checksum,
}

impl RecordWriter<'_> {
    #[inline]
    fn write_varint(&mut self, value: u64) {
        encode_varint(value, &mut self.output);
    }

    #[inline]
    fn write_zigzag(&mut self, value: i64) {
        self.write_varint(encode_zigzag(value));
    }

    #[inline]
    fn write_integer(&mut self, value: i64) {
        self.write_zigzag(value);
        self.checksum.update(&value.to_le_bytes());
    }

    #[inline(always)]
    fn write_fixed(&mut self, bytes: &[u8]) {
        self.output.extend_from_slice(bytes);
        self.checksum.update(bytes);
    }

    #[inline]
    fn write_bytes(&mut self, bytes: &[u8]) {
        self.write_varint(bytes.len() as u64);
        self.write_fixed(bytes);
    }

    fn write_value(&mut self, view: &ColumnView, row: usize) {
        let get_range = |offsets: &[i32]| offsets[row] as usize..offsets[row + 1] as usize;
        match &view.values {
            Values::Booleans(booleans) => self.write_fixed(&[booleans.value(row).into()]),
            Values::Integers(integers) => self.write_integer(integers[row]),
            Values::FloatBits(bits) => self.write_fixed(&bits[row].to_le_bytes()),
            Values::DoubleBits(bits) => self.write_fixed(&bits[row].to_le_bytes()),
            Values::Timestamps(micros) => {
                let (seconds, nanos) = encode_timestamp(micros[row]);
                self.write_integer(seconds);
                self.write_zigzag(nanos.into());
                self.checksum.update(&nanos.to_le_bytes());
            }
            Values::Decimals(decimals, scale) => {
                self.write_bytes(format_decimal(&mut [0; SLOT_BYTES], decimals[row], *scale));
            }
            Values::Bytes(offsets, bytes) => self.write_bytes(&bytes[get_range(offsets)]),
            Values::Lists(offsets, children) => {
                for child in children {
                    let elements = get_range(offsets);
                    self.write_varint(elements.len() as u64);
                    elements.for_each(|element| self.write_item(child, element));
                }
            }
            Values::Structs(fields) => fields.iter().for_each(|field| self.write_item(field, row)),
        }
    }

    /// Writes a NULL flag, and then the value unless it is NULL.
    fn write_item(&mut self, view: &ColumnView, row: usize) {
        let is_null = view.is_null(row);
        self.output.push(is_null.into());
        if !is_null {
            self.write_value(view, row);
        }
    }
}
