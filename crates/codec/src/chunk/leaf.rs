//! The decoded content of a chunk: its levels and values.

use arrow_buffer::BooleanBuffer;
use tunnel_runtime::simd::{SHORT_COPY_BYTES, copy_prefix};

use super::bits;

/// The decoded content of a chunk.
pub(crate) struct Leaf {
    pub(crate) levels: Levels,
    /// The non-null values, or the dictionary entries if there are `keys`.
    pub(crate) values: Values,
    /// The dictionary key of each non-null value. Every key is less than `values.len()`.
    pub(crate) keys: Option<Vec<u32>>,
}

/// The positions of a leaf's values within its rows.
pub(crate) enum Levels {
    /// The validity bitmap of a top-level column.
    Flat(BooleanBuffer),
    /// Parquet's definition and repetition levels. Repetition levels are all 0 outside arrays and
    /// maps.
    Nested {
        definition: Vec<u32>,
        repetition: Vec<u32>,
    },
}

impl Levels {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Flat(validity) => validity.len(),
            Self::Nested { definition, .. } => definition.len(),
        }
    }
}

/// A dense sequence of non-null values.
pub(crate) enum Values {
    /// Booleans, integers and the bits of floats, each sign-extended to a 64-bit word.
    Words(Vec<i64>),
    /// Text, binary values and wide decimals.
    Bytes(ByteArrays),
}

impl Values {
    pub(crate) fn new(is_byte_array: bool, capacity: usize) -> Self {
        if is_byte_array {
            Self::Bytes(ByteArrays::with_capacity(capacity))
        } else {
            // Conversion to Arrow appends one padding value, which must not reallocate.
            Self::Words(Vec::with_capacity(capacity + 1))
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Words(words) => words.len(),
            Self::Bytes(arrays) => arrays.offsets.len() - 1,
        }
    }

    /// Returns the values at `indexes`.
    pub(super) fn take(&self, indexes: &[u32]) -> Self {
        match self {
            Self::Words(words) => {
                Self::Words(indexes.iter().map(|&index| words[index as usize]).collect())
            }
            Self::Bytes(arrays) => {
                let mut taken = ByteArrays::with_capacity(indexes.len());
                taken.gather(&arrays.offsets, &arrays.data, indexes);
                Self::Bytes(taken)
            }
        }
    }
}

/// Byte arrays in Arrow's variable-length layout.
pub(crate) struct ByteArrays {
    /// The start of each value in `data`, followed by the end of the last. The first offset is 0.
    pub(crate) offsets: Vec<i32>,
    pub(crate) data: Vec<u8>,
}

impl ByteArrays {
    pub(super) fn with_capacity(value_count: usize) -> Self {
        let mut offsets = Vec::with_capacity(value_count + 1);
        offsets.push(0);
        Self {
            offsets,
            data: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, value: &[u8]) {
        self.data.extend_from_slice(value);
        self.offsets.push(self.data.len() as i32);
    }

    /// Appends the values at `indexes` of the byte arrays with `offsets` and `data`.
    pub(super) fn gather(&mut self, offsets: &[i32], data: &[u8], indexes: &[u32]) {
        let first_index = self.offsets.len() - 1;
        let mut end = self.data.len() as i32;
        self.offsets.extend(indexes.iter().map(|&index| {
            end += offsets[index as usize + 1] - offsets[index as usize];
            end
        }));
        self.data.resize(end as usize + SHORT_COPY_BYTES, 0);
        for (&index, bounds) in indexes.iter().zip(self.offsets[first_index..].windows(2)) {
            let source = &data[offsets[index as usize] as usize..];
            let length = (bounds[1] - bounds[0]) as usize;
            copy_prefix(source, length, &mut self.data[bounds[0] as usize..]);
        }
        self.data.truncate(end as usize);
    }

    #[inline(always)]
    pub(crate) fn get(&self, index: usize) -> &[u8] {
        &self.data[self.offsets[index] as usize..self.offsets[index + 1] as usize]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.offsets
            .windows(2)
            .map(|bounds| &self.data[bounds[0] as usize..bounds[1] as usize])
    }
}

/// Returns up to 16 of the first `length` bytes of `data`, as a zero-padded little-endian integer.
#[inline(always)]
pub(super) fn read_prefix(data: &[u8], length: usize) -> u128 {
    const MASKS_BY_LENGTH: [u128; 17] = {
        let mut masks = [u128::MAX; 17];
        let mut length = 0;
        while length < 16 {
            masks[length] = (1 << (8 * length)) - 1;
            length += 1;
        }
        masks
    };
    u128::from_le_bytes(bits::read_padded(data)) & MASKS_BY_LENGTH[length.min(16)]
}
