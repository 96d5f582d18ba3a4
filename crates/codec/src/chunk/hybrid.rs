//! Parquet's RLE/bit-packing hybrid encoding, for levels and dictionary keys.

use std::ops::Range;

use arrow_buffer::bit_chunk_iterator::UnalignedBitChunk;
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
use tunnel_types::Result;

use super::bits;
use super::error::build_malformed_chunk_error;
use super::selection::IndexCursor;

/// An RLE run must replace this many bit-packed bytes to offset its own header and the next one.
const MIN_RLE_RUN_BYTES: usize = 8;

fn write_rle_run(value: u32, run_length: usize, bit_width: usize, output: &mut Vec<u8>) {
    bits::write_varint((run_length as u64) << 1, output);
    output.extend_from_slice(&value.to_le_bytes()[..bit_width.div_ceil(8)]);
}

/// Writes `value_count` values as runs of groups of eight.
///
/// `get_uniform_value` returns the value of a full group whose values are all equal. `pack_groups`
/// bit-packs the groups from a start index to an exclusive end index.
#[inline(always)]
fn write_runs(
    value_count: usize,
    bit_width: usize,
    output: &mut Vec<u8>,
    get_uniform_value: impl Fn(usize) -> Option<u32>,
    pack_groups: impl Fn(usize, usize, &mut Vec<u8>),
) {
    let write_packed_run = |start: usize, end: usize, output: &mut Vec<u8>| {
        if start < end {
            bits::write_varint(((end - start) as u64) << 1 | 1, output);
            pack_groups(start, end, output);
        }
    };
    let full_group_count = value_count / 8;
    let mut written_group_count = 0;
    let mut group_index = 0;
    while group_index < full_group_count {
        let run_start = group_index;
        group_index += 1;
        let Some(value) = get_uniform_value(run_start) else {
            continue;
        };
        while group_index < full_group_count && get_uniform_value(group_index) == Some(value) {
            group_index += 1;
        }
        let run_group_count = group_index - run_start;
        if run_group_count * bit_width >= MIN_RLE_RUN_BYTES {
            write_packed_run(written_group_count, run_start, output);
            write_rle_run(value, run_group_count * 8, bit_width, output);
            written_group_count = group_index;
        }
    }
    write_packed_run(written_group_count, value_count.div_ceil(8), output);
}

/// Appends the encoding of `values`, each of which fits in `bit_width` bits.
pub(super) fn encode(values: &[u32], bit_width: usize, output: &mut Vec<u8>) {
    let groups = values.as_chunks::<8>().0;
    let get_uniform_value = |group_index: usize| {
        let group = &groups[group_index];
        (*group == [group[0]; 8]).then_some(group[0])
    };
    let pack_groups = |start: usize, end: usize, output: &mut Vec<u8>| {
        let run_values = &values[start * 8..values.len().min(end * 8)];
        bits::pack_u32(run_values, bit_width, output);
    };
    write_runs(
        values.len(),
        bit_width,
        output,
        get_uniform_value,
        pack_groups,
    );
}

/// Appends the encoding of `bitmap` with a bit width of 1.
pub(super) fn encode_bitmap(bitmap: &BooleanBuffer, output: &mut Vec<u8>) {
    if bitmap.count_set_bits() == bitmap.len() {
        return write_rle_run(1, bitmap.len(), 1, output);
    }
    let bytes = bitmap.sliced();
    let get_uniform_value = |group_index: usize| {
        let byte = bytes[group_index];
        matches!(byte, 0 | 0xff).then_some(u32::from(byte & 1))
    };
    let pack_groups = |start: usize, end: usize, output: &mut Vec<u8>| {
        output.extend_from_slice(&bytes[start..end]);
        // Bits past the end of a sliced bitmap belong to other rows.
        let padding_bit_count = (end * 8).saturating_sub(bitmap.len());
        if let Some(last_byte) = output.last_mut() {
            *last_byte &= 0xff >> padding_bit_count;
        }
    };
    write_runs(bitmap.len(), 1, output, get_uniform_value, pack_groups);
}

enum Run<'a> {
    Repeated(u32),
    /// The bit-packed values, followed by the rest of the input.
    Packed(&'a [u8]),
}

/// The position of a value in encoded input. The default is the first value.
#[derive(Clone, Copy, Default)]
pub(super) struct RunPosition {
    /// The offset of the header of the value's run.
    run_offset: usize,
    index_in_run: usize,
}

/// Consumes a run, and returns it with its length. Values after the first `max_length` are ignored,
/// and need not be present.
#[inline(always)]
fn read_run<'a>(
    input: &mut &'a [u8],
    bit_width: usize,
    max_length: usize,
) -> Result<(Run<'a>, usize)> {
    if bit_width > 32 {
        return Err(build_malformed_chunk_error(format_args!(
            "keys are {bit_width} bits wide; the maximum is 32"
        )));
    }
    let header = bits::read_varint(input)?;
    let header_count = (header >> 1).min(1 << 32) as usize;
    if header_count == 0 {
        return Err(build_malformed_chunk_error("a run is empty"));
    }
    if header & 1 == 1 {
        let run_length = max_length.min(header_count * 8);
        let packed = *input;
        bits::read_bytes(input, (run_length * bit_width).div_ceil(8))?;
        return Ok((Run::Packed(packed), run_length));
    }
    let value_bytes = bits::read_bytes(input, bit_width.div_ceil(8))?;
    let value = u32::from_le_bytes(bits::read_padded(value_bytes));
    if bits::get_bit_width(value.into()) > bit_width {
        return Err(build_malformed_chunk_error(format_args!(
            "the run value {value} does not fit in {bit_width} bits"
        )));
    }
    Ok((Run::Repeated(value), max_length.min(header_count)))
}

/// Calls `visit_run` with each run and the indexes of its values, until `value_count` values from
/// `position` have been visited. Only the first run's indexes can start after 0.
#[inline(always)]
fn read_runs<'a>(
    input: &'a [u8],
    position: &mut RunPosition,
    bit_width: usize,
    value_count: usize,
    mut visit_run: impl FnMut(Run<'a>, Range<usize>),
) -> Result<()> {
    let mut remaining_input = &input[position.run_offset..];
    let mut remaining_count = value_count;
    let mut start = position.index_in_run;
    while remaining_count > 0 {
        let run_offset = input.len() - remaining_input.len();
        let (run, end) = read_run(&mut remaining_input, bit_width, start + remaining_count)?;
        // The previous read may have ended exactly with its run.
        if start < end {
            visit_run(run, start..end);
        }
        *position = RunPosition {
            run_offset,
            index_in_run: end,
        };
        remaining_count -= end - start;
        start = 0;
    }
    Ok(())
}

/// Appends `value_count` values to `output`.
pub(super) fn decode(
    input: &[u8],
    bit_width: usize,
    value_count: usize,
    output: &mut Vec<u32>,
) -> Result<()> {
    decode_from(
        input,
        &mut RunPosition::default(),
        bit_width,
        value_count,
        output,
    )
}

/// Like [`decode`], but starts at `position`, and advances it.
pub(super) fn decode_from(
    input: &[u8],
    position: &mut RunPosition,
    bit_width: usize,
    value_count: usize,
    output: &mut Vec<u32>,
) -> Result<()> {
    read_runs(input, position, bit_width, value_count, |run, indexes| {
        let start = output.len();
        match run {
            Run::Repeated(value) => output.resize(start + indexes.len(), value),
            Run::Packed(packed) => {
                let surplus_count = indexes.start % 8;
                output.resize(
                    start + (surplus_count + indexes.len()).next_multiple_of(8),
                    0,
                );
                let groups = &packed[indexes.start / 8 * bit_width..];
                bits::unpack_u32(groups, bit_width, &mut output[start..]);
                if surplus_count > 0 {
                    output.drain(start..start + surplus_count);
                }
                output.truncate(start + indexes.len());
            }
        }
    })
}

/// Appends the encoding of `value_count` values from `position`, and advances it. Whole groups are
/// copied, and each value of a partial group becomes a run of its own.
pub(super) fn copy_from(
    input: &[u8],
    position: &mut RunPosition,
    bit_width: usize,
    value_count: usize,
    output: &mut Vec<u8>,
) -> Result<()> {
    read_runs(input, position, bit_width, value_count, |run, indexes| {
        let packed = match run {
            Run::Repeated(value) => return write_rle_run(value, indexes.len(), bit_width, output),
            Run::Packed(packed) => packed,
        };
        let mut index = indexes.start;
        while index < indexes.end {
            let group_count = (indexes.end - index) / 8;
            if index.is_multiple_of(8) && group_count > 0 {
                bits::write_varint((group_count as u64) << 1 | 1, output);
                output
                    .extend_from_slice(&packed[index / 8 * bit_width..][..group_count * bit_width]);
                index += 8 * group_count;
            } else {
                write_rle_run(
                    bits::unpack_u64(packed, bit_width, index) as u32,
                    1,
                    bit_width,
                    output,
                );
                index += 1;
            }
        }
    })
}

/// Like [`decode`], but unpacks only the values at `indexes`, which must be ascending.
pub(super) fn decode_selected(
    input: &[u8],
    bit_width: usize,
    value_count: usize,
    indexes: &[u32],
    output: &mut Vec<u32>,
) -> Result<()> {
    let mut cursor = IndexCursor::new(indexes);
    let position = &mut RunPosition::default();
    read_runs(input, position, bit_width, value_count, |run, range| {
        let run_indexes = cursor.advance(range.len());
        match run {
            Run::Repeated(value) => output.resize(output.len() + run_indexes.len(), value),
            Run::Packed(packed) => {
                output.extend(
                    run_indexes.map(|index| bits::unpack_u64(packed, bit_width, index) as u32),
                );
            }
        }
    })
}

/// Appends `bit_count` bits to `output`, and returns how many of them are set.
pub(super) fn decode_bitmap(
    input: &[u8],
    bit_count: usize,
    output: &mut BooleanBufferBuilder,
) -> Result<usize> {
    let start = output.len();
    let position = &mut RunPosition::default();
    read_runs(input, position, 1, bit_count, |run, indexes| match run {
        Run::Repeated(value) => output.append_n(indexes.len(), value == 1),
        Run::Packed(packed) => output.append_packed_range(indexes, packed),
    })?;
    Ok(UnalignedBitChunk::new(output.as_slice(), start, bit_count).count_ones())
}
