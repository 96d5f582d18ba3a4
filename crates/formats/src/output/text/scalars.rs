//! Writes one column of numbers, dates, timestamps or booleans to a [tile](super::tile).

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_buffer::ArrowNativeType;
use tunnel_runtime::simd::run_vectorized;
use tunnel_types::text::digits::{self, Slot};
use tunnel_types::{TimestampKind, Type};

use super::column::PrimitiveColumn;
use super::quoting::QuotingRules;
use super::tile::{TILE_ROWS, Tile, iterate_set_bits};

/// With at most this many non-NULL values, computing their digits one at a time is faster than
/// computing all rows' with SIMD.
const MAX_SPARSE_VALUE_COUNT: u32 = 12;

/// Appends a field and the separator to every row of `tile`.
///
/// Returns `None` if the column must be preformatted, as when a float's text exceeds a slot.
#[expect(
    clippy::redundant_closure,
    reason = "the closures carry `#[inline(always)]`"
)]
pub(super) fn write_primitives(
    tile: &mut Tile,
    column: &PrimitiveColumn,
    data_type: &Type,
    rules: &QuotingRules,
) -> Option<()> {
    let decimal_point = rules.value_format.decimal_point();
    let accepts_non_finite = rules.has_default_non_finite_text();
    let style = rules.settings.scalar_style;
    let is_json = rules.is_json;
    match *data_type {
        Type::Boolean => {
            let values = column
                .array
                .as_boolean()
                .values()
                .slice(tile.first_row, tile.row_count);
            tile.write_fields(column.array.nulls(), |output, row| {
                if style.has_numeric_booleans {
                    output[0] = b'0' + u8::from(values.value(row));
                    return Some(1);
                }
                Some(digits::write_boolean(
                    output.first_chunk_mut()?,
                    values.value(row),
                ))
            })
        }
        Type::TinyInt => write_integers::<i8>(tile, column),
        Type::SmallInt => write_integers::<i16>(tile, column),
        Type::Int => write_integers::<i32>(tile, column),
        Type::BigInt => write_integers::<i64>(tile, column),
        Type::Date => write_with_digits(
            tile,
            column,
            |days| days,
            #[inline(always)]
            |days| [digits::compute_date_group(days)],
            #[inline(always)]
            move |output, days: i32, [digits]| {
                write_temporal(output, is_json, |slot| {
                    digits::write_date_with_digits(slot, days.into(), digits)
                })
            },
        ),
        // NaN and infinity take the slow path where their text differs, as it does in JSON.
        Type::Float => write_with_digits(
            tile,
            column,
            |value| value,
            |_| [],
            move |output, value: f32, []| {
                digits::write_float(output.first_chunk_mut()?, value, decimal_point)
                    .filter(|_| accepts_non_finite || value.is_finite())
            },
        ),
        Type::Double => write_with_digits(
            tile,
            column,
            |value| value,
            #[inline(always)]
            |value| digits::compute_double_groups(value),
            #[inline(always)]
            move |output, value: f64, digits| {
                let slot = output.first_chunk_mut()?;
                digits::write_double_with_digits(slot, value, digits, decimal_point)
                    .filter(|_| accepts_non_finite || value.is_finite())
            },
        ),
        Type::Decimal { scale, .. } => write_with_digits(
            tile,
            column,
            |value: i128| value as i32,
            #[inline(always)]
            |low_bits| [digits::compute_int_group(low_bits.wrapping_abs().into())],
            #[inline(always)]
            move |output, value, [digits]| {
                let slot = output.first_chunk_mut()?;
                Some(digits::write_decimal_with_digits(
                    slot,
                    value,
                    digits,
                    scale,
                    decimal_point,
                ))
            },
        ),
        Type::Timestamp(kind) => {
            let has_suffix = kind == TimestampKind::Instant && !style.omits_utc_suffix;
            write_with_digits(
                tile,
                column,
                #[inline(always)]
                |micros| digits::pack_timestamp(micros),
                #[inline(always)]
                |packed| digits::compute_timestamp_groups(packed),
                #[inline(always)]
                move |output, micros: i64, digits| {
                    write_temporal(
                        output,
                        is_json,
                        #[inline(always)]
                        |slot| {
                            let length = digits::write_datetime_with_digits(slot, micros, digits);
                            slot[length] = b'Z';
                            length + usize::from(has_suffix)
                        },
                    )
                },
            )
        }
        Type::Text(_) | Type::Binary | Type::Array(_) | Type::Map(..) | Type::Struct(_) => None,
    }
}

fn write_integers<N: ArrowNativeType + Into<i64>>(
    tile: &mut Tile,
    column: &PrimitiveColumn,
) -> Option<()> {
    write_with_digits(
        tile,
        column,
        |value| value,
        #[inline(always)]
        |value: N| [digits::compute_int_group(value.into())],
        #[inline(always)]
        |output, value: N, [digits]| {
            Some(digits::write_int_with_digits(
                output.first_chunk_mut()?,
                value.into(),
                digits,
            ))
        },
    )
}

/// Writes a date or a timestamp with `write_text`, and encloses it in quotes if `is_json`.
#[inline(always)]
fn write_temporal(
    output: &mut [u8],
    is_json: bool,
    write_text: impl FnOnce(&mut Slot) -> usize,
) -> Option<usize> {
    let quote_bytes = usize::from(is_json);
    output[0] = b'"';
    let length = write_text(output[quote_bytes..].first_chunk_mut()?);
    output[quote_bytes + length] = b'"';
    Some(length + 2 * quote_bytes)
}

/// Computes the packed digits of all rows, and then writes each row with `write_value`.
///
/// Each step is a loop of its own, so that `pack_value` does not prevent the vectorization of
/// `compute_groups`, and the iterations are short enough for the processor to overlap them.
#[inline(always)]
fn write_with_digits<N: ArrowNativeType, P: Copy + Default, const GROUP_COUNT: usize>(
    tile: &mut Tile,
    column: &PrimitiveColumn,
    pack_value: impl Fn(N) -> P,
    compute_groups: impl Fn(P) -> [u32; GROUP_COUNT],
    write_value: impl Fn(&mut [u8], N, [u64; GROUP_COUNT]) -> Option<usize>,
) -> Option<()> {
    let values = &column.values.typed_data::<N>()[tile.first_row..][..tile.row_count];
    let validity = tile.get_validity_mask(column.array.nulls());
    let mut row_digits = [[[0; 8]; TILE_ROWS]; GROUP_COUNT];
    run_vectorized(
        #[inline(always)]
        || {
            if validity.count_ones() <= MAX_SPARSE_VALUE_COUNT {
                for row in iterate_set_bits(validity) {
                    let groups = compute_groups(pack_value(values[row]));
                    for (digits, group) in row_digits.iter_mut().zip(groups) {
                        digits[row] = digits::pack_digits(group.into()).to_le_bytes();
                    }
                }
                return;
            }
            let mut packed_values = [P::default(); TILE_ROWS];
            for (packed, &value) in packed_values.iter_mut().zip(values) {
                *packed = pack_value(value);
            }
            let mut row_groups = [[0; TILE_ROWS]; GROUP_COUNT];
            for (row, &packed) in packed_values.iter().enumerate() {
                for (groups, group) in row_groups.iter_mut().zip(compute_groups(packed)) {
                    groups[row] = group;
                }
            }
            for (groups, digits) in row_groups.iter().zip(&mut row_digits) {
                digits::pack_digit_groups(groups, digits);
            }
        },
    );
    let row_digits = &row_digits;
    tile.write_masked_fields(
        validity,
        #[inline(always)]
        move |output, row| {
            let digits = std::array::from_fn(|index| u64::from_le_bytes(row_digits[index][row]));
            write_value(output, values[row], digits)
        },
    )
}
