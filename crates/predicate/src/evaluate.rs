//! Evaluates a [`Condition`] for each row of a batch.

use std::ops::RangeInclusive;

use arrow_arith::boolean::{and_kleene, not, or_kleene};
use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type};
use arrow_array::{Array, ArrayRef, BinaryArray, BooleanArray, RecordBatch, StringArray};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use arrow_schema::DataType;
use arrow_select::take::take;
use tunnel_runtime::simd::run_vectorized;
use tunnel_types::arrays::{get_native_values, get_offsets_and_bytes};
use tunnel_types::{Result, Type, bail, error, quote_text};

use crate::compare::{compare_arrays, get_comparison_kernel};
use crate::condition::{Condition, Field, ValueTest};
use crate::key::compute_float_key;

pub(crate) fn evaluate_condition(
    condition: &Condition,
    batch: &RecordBatch,
) -> Result<BooleanArray> {
    let row_count = batch.num_rows();
    Ok(match condition {
        Condition::Constant(result) => repeat_result(*result, row_count),
        Condition::And(terms) => evaluate_chain(terms, false, batch)?,
        Condition::Or(terms) => evaluate_chain(terms, true, batch)?,
        Condition::Not(inner) => not(&evaluate_condition(inner, batch)?)?,
        Condition::Is(inner, expected) => {
            let results = evaluate_condition(inner, batch)?;
            let is_valid = get_validity(results.nulls(), row_count);
            BooleanArray::from(match expected {
                Some(true) => results.values() & &is_valid,
                Some(false) => &!results.values() & &is_valid,
                None => !&is_valid,
            })
        }
        Condition::IsNull(field) => {
            let (array, parent_nulls) = find_array(field, batch)?;
            let nulls = NullBuffer::union(parent_nulls.as_ref(), array.logical_nulls().as_ref());
            BooleanArray::from(!&get_validity(nulls.as_ref(), row_count))
        }
        Condition::Test(field, test) => {
            let (array, parent_nulls) = find_array(field, batch)?;
            add_nulls(test_array(array, field, test)?, parent_nulls)
        }
        Condition::CompareFields(left, operator, right) => {
            let (left_array, left_nulls) = find_array(left, batch)?;
            let (right_array, right_nulls) = find_array(right, batch)?;
            let results = compare_arrays(
                &expand_dictionary(left_array, left)?,
                *operator,
                &expand_dictionary(right_array, right)?,
            )?;
            add_nulls(add_nulls(results, left_nulls), right_nulls)
        }
    })
}

/// Evaluates `OR` if `decisive_result` is true, and otherwise `AND`.
fn evaluate_chain(
    terms: &[Condition],
    decisive_result: bool,
    batch: &RecordBatch,
) -> Result<BooleanArray> {
    let Some((first, rest)) = terms.split_first() else {
        return Ok(repeat_result(Some(!decisive_result), batch.num_rows()));
    };
    let mut results = evaluate_condition(first, batch)?;
    for term in rest {
        let decided_count = match decisive_result {
            true => results.true_count(),
            false => results.false_count(),
        };
        if decided_count == results.len() {
            break;
        }
        let kernel = if decisive_result {
            or_kleene
        } else {
            and_kleene
        };
        results = kernel(&results, &evaluate_condition(term, batch)?)?;
    }
    Ok(results)
}

fn repeat_result(result: Option<bool>, row_count: usize) -> BooleanArray {
    match result {
        Some(true) => BooleanBuffer::new_set(row_count).into(),
        Some(false) => BooleanBuffer::new_unset(row_count).into(),
        None => BooleanArray::new_null(row_count),
    }
}

fn get_validity(nulls: Option<&NullBuffer>, row_count: usize) -> BooleanBuffer {
    nulls.map_or_else(
        || BooleanBuffer::new_set(row_count),
        |nulls| nulls.inner().clone(),
    )
}

fn add_nulls(results: BooleanArray, nulls: Option<NullBuffer>) -> BooleanArray {
    let (values, own_nulls) = results.into_parts();
    BooleanArray::new(
        values,
        NullBuffer::union(own_nulls.as_ref(), nulls.as_ref()),
    )
}

/// Returns the array of `field`, and the rows in which a struct that contains it is NULL.
fn find_array<'a>(
    field: &Field,
    batch: &'a RecordBatch,
) -> Result<(&'a ArrayRef, Option<NullBuffer>)> {
    let build_error = || {
        let name = quote_text(&field.path.join("."));
        error!(Internal, "the batch lacks the predicate's column {name}")
    };
    let mut array = batch
        .column_by_name(&field.path[0])
        .ok_or_else(build_error)?;
    let mut parent_nulls = None;
    for name in &field.path[1..] {
        let parent = array.as_struct_opt().ok_or_else(build_error)?;
        parent_nulls = NullBuffer::union(parent_nulls.as_ref(), parent.nulls());
        array = parent.column_by_name(name).ok_or_else(build_error)?;
    }
    Ok((array, parent_nulls))
}

fn validate_array_type(array: &dyn Array, field: &Field) -> Result<()> {
    if *array.data_type() != field.data_type.to_arrow() {
        bail!(
            Internal,
            "the predicate's column {} is {} in the batch, expected {}",
            quote_text(&field.path.join(".")),
            array.data_type(),
            field.data_type
        );
    }
    Ok(())
}

fn expand_dictionary(array: &ArrayRef, field: &Field) -> Result<ArrayRef> {
    let expanded = match array.as_any_dictionary_opt() {
        Some(dictionary) => take(dictionary.values(), dictionary.keys(), None)?,
        None => array.clone(),
    };
    validate_array_type(&expanded, field)?;
    Ok(expanded)
}

fn test_array(array: &dyn Array, field: &Field, test: &ValueTest) -> Result<BooleanArray> {
    if let Some(dictionary) = array.as_any_dictionary_opt() {
        let entry_results = test_array(dictionary.values(), field, test)?;
        let results = take(&entry_results, dictionary.keys(), None)?;
        return Ok(results.as_boolean().clone());
    }
    validate_array_type(array, field)?;
    let values = match test {
        ValueTest::KeyRange(range) => test_key_range(array, range),
        ValueTest::KeySet(keys) => test_keys(
            array,
            |key| keys.contains(key.into()),
            |key| keys.contains(key),
        ),
        ValueTest::CompareBytes(operator, bytes) => {
            let kernel = get_comparison_kernel(*operator);
            return Ok(match field.data_type {
                Type::Binary => kernel(&array, &BinaryArray::new_scalar(bytes))?,
                _ => kernel(
                    &array,
                    &StringArray::new_scalar(String::from_utf8_lossy(bytes)),
                )?,
            });
        }
        ValueTest::ByteSet(values) => {
            let (offsets, bytes) = get_offsets_and_bytes(array)
                .ok_or_else(|| error!(Internal, "expected text or binary values"))?;
            BooleanBuffer::collect_bool(array.len(), |row| {
                values.contains(&bytes[offsets[row] as usize..offsets[row + 1] as usize])
            })
        }
        ValueTest::Like(pattern) => return pattern.match_array(array),
    };
    Ok(BooleanArray::new(values, array.nulls().cloned()))
}

fn test_key_range(array: &dyn Array, range: &RangeInclusive<i128>) -> BooleanBuffer {
    let min = i64::try_from((*range.start()).max(i64::MIN.into()));
    let max = i64::try_from((*range.end()).min(i64::MAX.into()));
    let (min, max) = min.ok().zip(max.ok()).unwrap_or((1, 0));
    test_keys(
        array,
        |key| (min <= key) & (key <= max),
        |key| range.contains(&key),
    )
}

/// Tests the key of each value, including those under NULLs. Only a DECIMAL needs `test_wide`,
/// whose 128-bit comparisons are not vectorized.
fn test_keys(
    array: &dyn Array,
    test: impl Fn(i64) -> bool,
    test_wide: impl Fn(i128) -> bool,
) -> BooleanBuffer {
    match array.data_type() {
        DataType::Boolean => {
            let values = array.as_boolean().values();
            BooleanBuffer::collect_bool(values.len(), |row| test(values.value(row).into()))
        }
        DataType::Int8 => test_slice(&get_native_values::<i8>(array), |key| test(key.into())),
        DataType::Int16 => test_slice(&get_native_values::<i16>(array), |key| test(key.into())),
        DataType::Int32 | DataType::Date32 => {
            test_slice(&get_native_values::<i32>(array), |key| test(key.into()))
        }
        DataType::Float32 => test_slice(array.as_primitive::<Float32Type>().values(), |value| {
            test(compute_float_key(value.into()))
        }),
        DataType::Float64 => test_slice(array.as_primitive::<Float64Type>().values(), |value| {
            test(compute_float_key(value))
        }),
        DataType::Decimal128(..) => test_slice(&get_native_values::<i128>(array), test_wide),
        _ => test_slice(&get_native_values::<i64>(array), test),
    }
}

/// Packs the results 64 at a time, in a loop without bounds checks that the compiler vectorizes.
fn test_slice<T: Copy>(values: &[T], test: impl Fn(T) -> bool) -> BooleanBuffer {
    #[inline(always)]
    fn pack_results<T: Copy>(chunk: &[T], test: impl Fn(T) -> bool) -> u64 {
        let mut word = 0;
        for (bit, &value) in chunk.iter().enumerate() {
            word |= u64::from(test(value)) << bit;
        }
        word.to_le()
    }
    let (chunks, remainder) = values.as_chunks::<64>();
    let mut words = vec![0; chunks.len() + 1];
    // The baseline instruction set cannot compare vectors of 64-bit integers.
    run_vectorized(
        #[inline(always)]
        || {
            for (word, chunk) in words.iter_mut().zip(chunks) {
                *word = pack_results(chunk, &test);
            }
        },
    );
    words[chunks.len()] = pack_results(remainder, &test);
    BooleanBuffer::new(words.into(), 0, values.len())
}
