//! The representations from which a tile writes a column, and the slow path that formats any column.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, StringArray, UInt32Array};
use arrow_buffer::{Buffer, OffsetBuffer};
use tunnel_runtime::simd::SHORT_COPY_BYTES;
use tunnel_types::text::json;
use tunnel_types::{Column, Result, Type, Value, arrays, format_name};

use super::escaping::MAX_JSON_ESCAPE_BYTES;
use super::field::write_value_field;
use super::quoting::QuotingRules;
use super::strings::{Quoting, StringScanner};

const CACHE_LINE_BYTES: usize = 64;

/// A column, in a representation from which a tile can write it.
pub(super) enum ColumnFields {
    Primitive(PrimitiveColumn),
    /// Strings that are quoted as they are written.
    Strings {
        array: StringArray,
        reserved_text: Vec<u8>,
    },
    /// The final text of each row or, with `keys`, of each dictionary entry.
    Preformatted {
        offsets: OffsetBuffer<i32>,
        data: Buffer,
        keys: Option<UInt32Array>,
    },
    /// The final text and separator of each dictionary entry, in a fixed-width slot whose last
    /// byte is their length. The last slot is for NULL.
    Slots {
        slots: Buffer,
        slot_bytes: usize,
        keys: UInt32Array,
    },
}

/// Numbers, dates, timestamps or booleans that never need quoting.
pub(super) struct PrimitiveColumn {
    pub(super) array: ArrayRef,
    /// The array's native values, starting at its first row.
    pub(super) values: Buffer,
    /// The size of one of `values`, or 0 for booleans.
    pub(super) value_bytes: usize,
    pub(super) max_field_bytes: usize,
}

impl ColumnFields {
    /// Wraps a result of [`format_column`].
    pub(super) fn from_preformatted(fields: &ArrayRef, keys: Option<UInt32Array>) -> Self {
        let (offsets, data, _) = fields.as_binary::<i32>().clone().into_parts();
        Self::Preformatted {
            offsets,
            data,
            keys,
        }
    }

    /// Returns the capacity that every row needs, in addition to [`Self::add_variable_capacity`].
    pub(super) fn get_fixed_capacity(&self) -> usize {
        match self {
            Self::Primitive(column) => column.max_field_bytes,
            Self::Slots { slot_bytes, .. } => *slot_bytes,
            // Two quotes.
            Self::Strings { .. } => 2,
            Self::Preformatted { .. } => 0,
        }
    }

    /// Starts loading the fixed-width values or keys of `rows`, which may extend past the last row.
    ///
    /// The processor's own prefetcher loses track of many columns that are read in short runs.
    #[inline]
    pub(super) fn prefetch_rows(&self, rows: Range<usize>) {
        let (buffer, value_bytes): (&Buffer, usize) = match self {
            Self::Primitive(column) => (&column.values, column.value_bytes),
            Self::Slots { keys, .. } => (keys.values().inner(), size_of::<u32>()),
            Self::Strings { .. } | Self::Preformatted { .. } => return,
        };
        let byte_range = rows.start * value_bytes..buffer.len().min(rows.end * value_bytes);
        if let Some(bytes) = buffer.as_slice().get(byte_range) {
            bytes.chunks(CACHE_LINE_BYTES).for_each(prefetch_line);
        }
    }

    /// Adds to `capacities` what each row from `first_row` on needs for a variable-length value.
    pub(super) fn add_variable_capacity(
        &self,
        first_row: usize,
        capacities: &mut [usize],
        is_json: bool,
    ) {
        let max_escape_bytes = if is_json { MAX_JSON_ESCAPE_BYTES } else { 2 };
        let (offsets, keys, expansion_factor) = match self {
            Self::Preformatted { offsets, keys, .. } => (offsets, keys.as_ref(), 1),
            Self::Strings { array, .. } => (array.offsets(), None, max_escape_bytes),
            Self::Primitive(_) | Self::Slots { .. } => return,
        };
        let get_capacity = |bounds: &[i32]| (bounds[1] - bounds[0]) as usize * expansion_factor;
        let capacities = capacities.iter_mut();
        match keys {
            Some(keys) => capacities
                .zip(&keys.values()[first_row..])
                .for_each(|(capacity, &key)| *capacity += get_capacity(&offsets[key as usize..])),
            None => capacities
                .zip(offsets[first_row..].windows(2))
                .for_each(|(capacity, bounds)| *capacity += get_capacity(bounds)),
        }
    }
}

/// Starts loading the cache line in which `bytes` start.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn prefetch_line(bytes: &[u8]) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(bytes.as_ptr().cast()) }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch_line(_bytes: &[u8]) {}

/// Formats a column of any type, and returns its final fields as a binary array with no NULL.
///
/// A value that matches `reserved_text` is quoted.
pub(super) fn format_column(
    rules: &QuotingRules,
    array: &ArrayRef,
    column: &Column,
    reserved_text: &[u8],
) -> Result<ArrayRef> {
    let data_type = &column.data_type;
    let format = &rules.value_format;
    let strings = arrays::get_offsets_and_bytes(array).filter(|_| *data_type != Type::Binary);
    let result = if rules.is_json {
        collect_fields(rules, array, 0, |row, output| {
            json::write_value(
                output,
                &Value::from_array(array, row, data_type),
                data_type,
                format,
            );
            Ok(())
        })
    } else if let Some((offsets, data)) = strings {
        let offsets = &offsets[..=array.len()];
        let mut scanner = StringScanner::new(rules, offsets, data, reserved_text);
        let capacity = (offsets[array.len()] - offsets[0]) as usize * 9 / 8 + 64;
        collect_fields(rules, array, capacity, |row, output| {
            let start = offsets[row] as usize;
            let end = offsets[row + 1] as usize;
            let value = &data[start..end];
            match scanner.classify_value(start, end) {
                Quoting::Unquoted => output.extend_from_slice(value),
                Quoting::Quoted(_) => rules.write_field(value, true, reserved_text, output)?,
                Quoting::Undecided { has_special_byte } => {
                    rules.write_text(value, has_special_byte, reserved_text, output)?;
                }
            }
            Ok(())
        })
    } else {
        let mut scratch = Vec::new();
        collect_fields(rules, array, 0, |row, output| {
            let value = Value::from_array(array, row, data_type);
            write_value_field(
                rules,
                &value,
                data_type,
                reserved_text,
                &mut scratch,
                output,
            )
        })
    };
    let (offsets, mut data) = result.map_err(|error| {
        error.with_context(format_args!("column {}", format_name(&column.name)))
    })?;
    // The padding lets `copy_prefix` take its fixed-size path for the last fields too.
    data.extend_from_slice(&[0; SHORT_COPY_BYTES]);
    arrays::from_bytes(&Type::Binary, offsets, data, None)
}

/// Returns the offsets and bytes of a column's fields. `write_value` appends each non-NULL one.
fn collect_fields(
    rules: &QuotingRules,
    array: &ArrayRef,
    capacity: usize,
    mut write_value: impl FnMut(usize, &mut Vec<u8>) -> Result<()>,
) -> Result<(Vec<i32>, Vec<u8>)> {
    let mut offsets = Vec::with_capacity(array.len() + 1);
    let mut data = Vec::with_capacity(capacity);
    offsets.push(0);
    for row in 0..array.len() {
        if array.is_null(row) {
            data.extend_from_slice(&rules.null_text);
        } else {
            write_value(row, &mut data)?;
        }
        offsets.push(data.len() as i32);
    }
    Ok((offsets, data))
}
