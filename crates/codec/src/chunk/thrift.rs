//! The subset of Thrift's compact protocol that Parquet page headers use.

use std::ops::Index;

use tunnel_types::Result;

use super::bits;
use super::error::build_malformed_chunk_error;

/// The byte that ends a struct.
pub(super) const STOP: u8 = 0;

const TYPE_TRUE: u8 = 1;
const TYPE_FALSE: u8 = 2;
const TYPE_I16: u8 = 4;
const TYPE_I32: u8 = 5;
const TYPE_I64: u8 = 6;
const TYPE_BINARY: u8 = 8;
const TYPE_STRUCT: u8 = 12;

const MAX_STRUCT_DEPTH: usize = 3;

const FIELD_ID_LIMIT: usize = 9;

/// The fields of a struct. Indexing by field id gives the value of an integer or a boolean.
#[derive(Default)]
pub(super) struct Fields {
    values: [Option<i64>; FIELD_ID_LIMIT],
    types: [u8; FIELD_ID_LIMIT],
    /// The id of the last field that is a struct.
    pub(super) last_struct_id: usize,
}

impl Fields {
    /// Returns whether the fields with the ids 1 to `last_id` are all present as `i32`.
    pub(super) fn has_i32_fields(&self, last_id: usize) -> bool {
        self.types[1..=last_id]
            .iter()
            .all(|&field_type| field_type == TYPE_I32)
    }
}

impl Index<usize> for Fields {
    type Output = Option<i64>;

    fn index(&self, field_id: usize) -> &Option<i64> {
        &self.values[field_id]
    }
}

/// Reads a struct. The fields of the last struct directly inside it are stored in `nested_fields`.
pub(super) fn read_struct(input: &mut &[u8], nested_fields: &mut Fields) -> Result<Fields> {
    read_struct_at_depth(input, nested_fields, 0)
}

fn read_struct_at_depth(
    input: &mut &[u8],
    nested_fields: &mut Fields,
    depth: usize,
) -> Result<Fields> {
    let mut fields = Fields::default();
    let mut field_id = 0_i64;
    loop {
        let field_header = bits::read_bytes(input, 1)?[0];
        if field_header == STOP {
            return Ok(fields);
        }
        field_id = match field_header >> 4 {
            0 => bits::read_zigzag(input)?,
            id_delta => field_id.saturating_add(id_delta.into()),
        };
        let field_type = field_header & 0x0f;
        let value = match field_type {
            TYPE_TRUE => Some(1),
            TYPE_FALSE => Some(0),
            TYPE_I16 | TYPE_I32 | TYPE_I64 => Some(bits::read_zigzag(input)?),
            TYPE_BINARY => {
                let length = bits::read_varint(input)?;
                bits::read_bytes(input, length as usize)?;
                None
            }
            TYPE_STRUCT if depth < MAX_STRUCT_DEPTH => {
                *nested_fields = read_struct_at_depth(input, &mut Fields::default(), depth + 1)?;
                fields.last_struct_id = field_id as usize;
                None
            }
            _ => {
                return Err(build_malformed_chunk_error(format_args!(
                    "field {field_id} of a page header has the unexpected Thrift type {field_type}"
                )));
            }
        };
        if let index @ ..FIELD_ID_LIMIT = field_id as usize {
            fields.values[index] = value;
            fields.types[index] = field_type;
        }
    }
}

/// Returns a required field that holds a size or a count.
pub(super) fn get_size_field(fields: &Fields, field_id: usize) -> Result<usize> {
    match fields[field_id] {
        Some(size @ 0..=0x7fff_ffff) => Ok(size as usize),
        Some(size) => Err(build_malformed_chunk_error(format_args!(
            "a page header has the invalid size {size}"
        ))),
        None => Err(build_malformed_chunk_error(
            "a page header is missing a size",
        )),
    }
}

/// Appends `i32` fields whose ids follow the previous field's consecutively.
pub(super) fn write_i32_fields(values: &[i64], output: &mut Vec<u8>) {
    for &value in values {
        output.push(1 << 4 | TYPE_I32);
        bits::write_zigzag(value, output);
    }
}

/// Begins a struct field whose id exceeds the previous field's by `id_delta`.
pub(super) fn begin_struct_field(id_delta: u8, output: &mut Vec<u8>) {
    output.push(id_delta << 4 | TYPE_STRUCT);
}
