//! The input of the chunk encoder: non-null values, which may still be in their Arrow buffers.

use std::ops::Range;

use arrow_array::Array;
use arrow_buffer::{Buffer, ScalarBuffer};

use super::leaf::{Values, read_prefix};

/// A dense sequence of non-null values. Unlike in [`Values`], byte arrays need not be contiguous.
pub(crate) enum ValueParts {
    Words(Vec<i64>),
    Bytes(Vec<BytePart>),
}

impl ValueParts {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Words(words) => words.len(),
            Self::Bytes(parts) => parts.iter().map(BytePart::len).sum(),
        }
    }
}

impl From<Values> for ValueParts {
    fn from(values: Values) -> Self {
        match values {
            Values::Words(words) => Self::Words(words),
            Values::Bytes(arrays) => Self::Bytes(vec![BytePart {
                offsets: arrays.offsets.into(),
                data: arrays.data.into(),
            }]),
        }
    }
}

/// Consecutive byte arrays in Arrow's variable-length layout.
pub(crate) struct BytePart {
    offsets: ScalarBuffer<i32>,
    data: Buffer,
}

impl BytePart {
    /// Shares the buffers of `array`, which must be a text or binary array with no NULL.
    pub(crate) fn from_array(array: &dyn Array) -> Self {
        let data = array.to_data();
        Self {
            offsets: ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len() + 1),
            data: data.buffers()[1].clone(),
        }
    }

    fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    pub(super) fn as_slice(&self) -> ByteSlice<'_> {
        ByteSlice {
            offsets: &self.offsets,
            data: &self.data,
        }
    }
}

/// A range of the values of a [`BytePart`].
#[derive(Clone, Copy)]
pub(super) struct ByteSlice<'a> {
    offsets: &'a [i32],
    data: &'a [u8],
}

impl<'a> ByteSlice<'a> {
    /// Returns the concatenation of the values.
    pub(super) fn get_bytes(self) -> &'a [u8] {
        &self.data[self.offsets[0] as usize..self.offsets[self.offsets.len() - 1] as usize]
    }

    pub(super) fn iter_lengths(self) -> impl Iterator<Item = i64> {
        let bounds = self.offsets.windows(2);
        bounds.map(|bounds| i64::from(bounds[1] - bounds[0]))
    }

    pub(super) fn iter(self) -> impl Iterator<Item = &'a [u8]> {
        let bounds = self.offsets.windows(2);
        bounds.map(move |bounds| &self.data[bounds[0] as usize..bounds[1] as usize])
    }

    /// Yields each value with its first 16 bytes as a zero-padded little-endian integer.
    #[inline(always)]
    pub(super) fn iter_with_prefixes(self) -> impl Iterator<Item = (u128, &'a [u8])> {
        self.offsets.windows(2).map(
            #[inline(always)]
            move |bounds| {
                let remaining = &self.data[bounds[0] as usize..];
                let length = (bounds[1] - bounds[0]) as usize;
                (read_prefix(remaining, length), &remaining[..length])
            },
        )
    }
}

/// Yields the slices that hold the values at `range` of the concatenation of `parts`.
pub(super) fn slice_parts(
    parts: &[BytePart],
    range: Range<usize>,
) -> impl Iterator<Item = ByteSlice<'_>> {
    let mut part_start = 0;
    parts.iter().filter_map(move |part| {
        let start = range.start.saturating_sub(part_start);
        let end = range.end.saturating_sub(part_start).min(part.len());
        part_start += part.len();
        (start < end).then(|| ByteSlice {
            offsets: &part.offsets[start..=end],
            data: &part.data,
        })
    })
}

#[cfg(test)]
mod tests {
    use arrow_array::StringArray;

    use super::*;

    #[test]
    fn every_range_is_sliced_across_parts() {
        let texts = ["a", "", "bc", "def", "g", "hi"];
        let array = StringArray::from_iter_values(texts);
        let parts = [(0, 2), (2, 0), (2, 3), (5, 1)]
            .map(|(start, length)| BytePart::from_array(&array.slice(start, length)));
        for start in 0..=texts.len() {
            for end in start..=texts.len() {
                let slices = slice_parts(&parts, start..end);
                let actual: Vec<_> = slices.flat_map(ByteSlice::iter).collect();
                assert_eq!(actual, texts.map(str::as_bytes)[start..end]);
            }
        }
    }
}
