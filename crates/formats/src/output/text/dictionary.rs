//! Lookup tables, which let the formatter format each distinct value only once.

use std::sync::Arc;

use arrow_array::types::UInt32Type;
use arrow_array::{Array, ArrayRef, DictionaryArray, FixedSizeBinaryArray, UInt32Array};
use tunnel_runtime::simd::run_vectorized;
use tunnel_types::{Result, Type, arrays};

use crate::output::error::to_internal_error;

/// The slots of more entries than this would not stay in a core's cache.
const MAX_SLOT_COUNT: usize = 16 << 10;
const MIN_SLOT_BYTES: usize = 8;
const MAX_SLOT_BYTES: usize = 32;
const MIN_ROWS_PER_ENTRY: usize = 8;

/// Encodes a DATE or INT array as a dictionary of every value from its minimum to its maximum.
///
/// Returns `None` for other types, or if that range is too wide for the number of rows.
pub(super) fn build_range_dictionary(
    array: &ArrayRef,
    data_type: &Type,
) -> Result<Option<DictionaryArray<UInt32Type>>> {
    if !matches!(data_type, Type::Date | Type::Int) {
        return Ok(None);
    }
    let values = arrays::get_native_values::<i32>(array);
    let extend_range = |(min, max): (i32, i32), &value: &i32| (min.min(value), max.max(value));
    let (min, max) = run_vectorized(
        #[inline(always)]
        || values.iter().fold((i32::MAX, i32::MIN), extend_range),
    );
    if max.abs_diff(min) as usize >= MAX_SLOT_COUNT.min(values.len() / MIN_ROWS_PER_ENTRY) {
        return Ok(None);
    }
    let keys = values.iter().map(|&value| value.abs_diff(min)).collect();
    let keys = UInt32Array::new(keys, array.nulls().cloned());
    let entries = arrays::from_native_values(data_type, (min..=max).collect(), None)?;
    DictionaryArray::try_new(keys, entries)
        .map(Some)
        .map_err(to_internal_error)
}

/// Builds the table of [`ColumnFields::Slots`](super::column::ColumnFields::Slots).
pub(super) struct SlotTableBuilder {
    /// Each slot is padded with its text's length, so it can be truncated to any sufficient width.
    slots: Vec<[u8; MAX_SLOT_BYTES]>,
    max_text_bytes: usize,
}

impl SlotTableBuilder {
    /// Returns `None` if a dictionary's `entries` are too many, or too long before formatting.
    pub(super) fn try_new(entries: &ArrayRef) -> Option<Self> {
        let has_long_entry = |(offsets, _): (&[i32], _)| {
            offsets
                .windows(2)
                .any(|bounds| bounds[1] - bounds[0] >= MAX_SLOT_BYTES as i32)
        };
        if entries.len() > MAX_SLOT_COUNT
            || arrays::get_offsets_and_bytes(entries).is_some_and(has_long_entry)
        {
            return None;
        }
        Some(Self {
            slots: Vec::with_capacity(entries.len() + 1),
            max_text_bytes: 0,
        })
    }

    #[inline]
    pub(super) fn push(&mut self, text: &[u8]) {
        let mut slot = [text.len() as u8; MAX_SLOT_BYTES];
        let length = text.len().min(MAX_SLOT_BYTES - 1);
        slot[..length].copy_from_slice(&text[..length]);
        self.max_text_bytes = self.max_text_bytes.max(text.len());
        self.slots.push(slot);
    }

    /// Returns the slots at the smallest sufficient width, or `None` if a text fits no slot.
    pub(super) fn finish(self) -> Result<Option<ArrayRef>> {
        let slot_bytes = (self.max_text_bytes + 1)
            .next_power_of_two()
            .max(MIN_SLOT_BYTES);
        if slot_bytes > MAX_SLOT_BYTES {
            return Ok(None);
        }
        let mut bytes = Vec::with_capacity(self.slots.len() * slot_bytes + MAX_SLOT_BYTES);
        for (index, slot) in self.slots.iter().enumerate() {
            bytes.extend_from_slice(slot);
            bytes.truncate((index + 1) * slot_bytes);
        }
        let table = FixedSizeBinaryArray::try_new(slot_bytes as i32, bytes.into(), None)
            .map_err(to_internal_error)?;
        Ok(Some(Arc::new(table)))
    }
}
