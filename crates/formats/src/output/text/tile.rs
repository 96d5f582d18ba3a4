//! The formatter's inner loops, which write one column of up to 64 rows: a tile.
//!
//! Each row of a tile has its own range of a scratch buffer and its own cursor. A column's loop
//! therefore handles one type, and has no data dependency between rows.
//!
//! Closures carry `#[inline(always)]` so that they are compiled with the CPU features that
//! `run_vectorized` enables.

use arrow_array::{Array, StringArray, UInt32Array};
use arrow_buffer::NullBuffer;
use arrow_buffer::bit_chunk_iterator::BitChunks;
use tunnel_runtime::simd::{SHORT_COPY_BYTES, copy_prefix, run_vectorized};

use super::escaping::{JSON_ESCAPES, write_json_string, write_quoted_field};
use super::quoting::QuotingRules;
use super::strings::{Quoting, StringScanner};

/// The validity bits of a tile's rows fit in one `u64`.
pub(super) const TILE_ROWS: usize = 64;
/// The longest separator that is written in the same loop as its field.
pub(super) const MAX_INLINE_SEPARATOR_BYTES: usize = 16;

/// The text between fields, or that of a NULL field.
pub(super) struct PaddedText {
    /// At least [`SHORT_COPY_BYTES`] long, so that copying a short text has a constant size. The
    /// next write overwrites the excess.
    bytes: Vec<u8>,
    length: usize,
}

impl PaddedText {
    pub(super) fn new(text: &[u8]) -> Self {
        let mut bytes = text.to_vec();
        bytes.resize(text.len().max(SHORT_COPY_BYTES), 0);
        Self {
            bytes,
            length: text.len(),
        }
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

/// What follows each field of one column.
pub(super) struct ColumnSuffix {
    /// The separator, if it is short enough to be written in the same loop as the field.
    inline_separator: PaddedText,
    /// Otherwise the separator, which [`Tile::append_text`] writes.
    pub(super) long_separator: PaddedText,
    /// The text of NULL, and then `inline_separator`.
    pub(super) null_field: PaddedText,
}

impl ColumnSuffix {
    pub(super) fn new(separator: &[u8], null_text: &[u8]) -> Self {
        let is_inline = separator.len() <= MAX_INLINE_SEPARATOR_BYTES;
        let (inline_separator, long_separator) =
            separator.split_at(if is_inline { separator.len() } else { 0 });
        Self {
            inline_separator: PaddedText::new(inline_separator),
            long_separator: PaddedText::new(long_separator),
            null_field: PaddedText::new(&[null_text, inline_separator].concat()),
        }
    }

    /// Returns the most that a row needs for a NULL and the separator.
    pub(super) fn get_capacity(&self) -> usize {
        self.null_field.length + self.long_separator.length
    }
}

pub(super) struct Tile<'a> {
    pub(super) scratch: &'a mut [u8],
    /// For each row, the offset in `scratch` of its next byte.
    pub(super) cursors: &'a mut [usize; TILE_ROWS],
    /// The index in the batch of the tile's first row.
    pub(super) first_row: usize,
    /// From 1 to [`TILE_ROWS`].
    pub(super) row_count: usize,
    /// That of the current column.
    pub(super) suffix: &'a ColumnSuffix,
}

impl Tile<'_> {
    /// Appends the same text to every row.
    pub(super) fn append_text(&mut self, text: &PaddedText) {
        self.append_text_to_rows(text, self.get_row_mask());
    }

    fn append_text_to_rows(&mut self, text: &PaddedText, row_mask: u64) {
        #[inline(always)]
        fn append_padded(tile: &mut Tile, padded: &[u8], length: usize, row_mask: u64) {
            let scratch = &mut *tile.scratch;
            let cursors = &mut *tile.cursors;
            for row in iterate_set_bits(row_mask) {
                let start = cursors[row];
                scratch[start..start + padded.len()].copy_from_slice(padded);
                cursors[row] = start + length;
            }
        }
        let PaddedText { ref bytes, length } = *text;
        match length {
            0 => {}
            1..=8 => append_padded(self, &bytes[..8], length, row_mask),
            9..=SHORT_COPY_BYTES => {
                append_padded(self, &bytes[..SHORT_COPY_BYTES], length, row_mask)
            }
            _ => append_padded(self, bytes, length, row_mask),
        }
    }

    /// Returns a mask with a bit set for each of the tile's rows.
    fn get_row_mask(&self) -> u64 {
        u64::MAX >> (TILE_ROWS - self.row_count)
    }

    /// Returns a mask with a bit set for each of the tile's rows that is not NULL.
    pub(super) fn get_validity_mask(&self, nulls: Option<&NullBuffer>) -> u64 {
        nulls.map_or(self.get_row_mask(), |nulls| {
            let bit_offset = nulls.offset() + self.first_row;
            let bits = BitChunks::new(nulls.validity(), bit_offset, self.row_count);
            bits.iter_padded().next().unwrap_or(0)
        })
    }

    pub(super) fn write_slots(&mut self, slots: &[u8], slot_bytes: usize, keys: &UInt32Array) {
        match slot_bytes {
            8 => self.write_sized_slots::<8>(slots, keys),
            16 => self.write_sized_slots::<16>(slots, keys),
            _ => self.write_sized_slots::<32>(slots, keys),
        }
    }

    fn write_sized_slots<const SLOT_BYTES: usize>(&mut self, slots: &[u8], keys: &UInt32Array) {
        let (slots, _) = slots.as_chunks::<SLOT_BYTES>();
        let null_key = slots.len() - 1;
        let mut validity = self.get_validity_mask(keys.nulls());
        let scratch = &mut *self.scratch;
        let mut write_slot = |cursor: &mut usize, key: usize| {
            let start = *cursor;
            let slot = &slots[key];
            scratch[start..start + SLOT_BYTES].copy_from_slice(slot);
            *cursor = start + usize::from(slot[SLOT_BYTES - 1]);
        };
        let rows = self.cursors[..self.row_count]
            .iter_mut()
            .zip(&keys.values()[self.first_row..]);
        if validity == u64::MAX {
            return rows.for_each(|(cursor, &key)| write_slot(cursor, key as usize));
        }
        for (cursor, &key) in rows {
            let key = std::hint::select_unpredictable(validity & 1 == 1, key as usize, null_key);
            write_slot(cursor, key);
            validity >>= 1;
        }
    }

    pub(super) fn write_preformatted(
        &mut self,
        offsets: &[i32],
        data: &[u8],
        keys: Option<&UInt32Array>,
    ) -> Option<()> {
        let first_row = self.first_row;
        let Some(keys) = keys else {
            let offsets = &offsets[first_row..];
            return self.write_fields(
                None,
                #[inline(always)]
                move |output, row| Some(copy_field(&offsets[row..], data, output)),
            );
        };
        let key_values = &keys.values()[first_row..];
        self.write_fields(
            keys.nulls(),
            #[inline(always)]
            move |output, row| {
                Some(copy_field(
                    &offsets[key_values[row] as usize..],
                    data,
                    output,
                ))
            },
        )
    }

    pub(super) fn write_json_strings(&mut self, array: &StringArray) -> Option<()> {
        let offsets = &array.value_offsets()[self.first_row..];
        let data = array.value_data();
        let escapes = &*JSON_ESCAPES;
        self.write_fields(
            array.nulls(),
            #[inline(always)]
            move |output, row| {
                let start = offsets[row] as usize;
                let length = offsets[row + 1] as usize - start;
                Some(write_json_string(&data[start..], length, escapes, output))
            },
        )
    }

    /// Returns `None` at a value that cannot be written. The slow path then reports the error.
    pub(super) fn write_delimited_strings(
        &mut self,
        array: &StringArray,
        reserved_text: &[u8],
        rules: &QuotingRules,
    ) -> Option<()> {
        let offsets = &array.value_offsets()[self.first_row..=self.first_row + self.row_count];
        let data = array.value_data();
        let mut scanner = StringScanner::new(rules, offsets, data, reserved_text);
        let mut field = Vec::new();
        self.write_fields(
            array.nulls(),
            #[inline(always)]
            move |output, row| {
                let start = offsets[row] as usize;
                let end = offsets[row + 1] as usize;
                match scanner.classify_value(start, end) {
                    Quoting::Unquoted => Some(copy_field(&offsets[row..], data, output)),
                    Quoting::Quoted(quote_and_escape) => Some(write_quoted_field(
                        &data[start..],
                        end - start,
                        quote_and_escape,
                        output,
                    )),
                    Quoting::Undecided { has_special_byte } => {
                        let value = &data[start..end];
                        field.clear();
                        rules
                            .write_text(value, has_special_byte, reserved_text, &mut field)
                            .ok()?;
                        // The row has capacity for two quotes, and two bytes for each byte.
                        if field.len() > 2 * value.len() + 2 {
                            return None;
                        }
                        output[..field.len()].copy_from_slice(&field);
                        Some(field.len())
                    }
                }
            },
        )
    }

    /// Appends a field and the inline separator to every row.
    ///
    /// `write_value` gets a buffer and the index in the tile of each non-NULL row, in ascending
    /// order. It writes the value at the start of the buffer, and returns the length.
    #[inline(always)]
    pub(super) fn write_fields(
        &mut self,
        nulls: Option<&NullBuffer>,
        write_value: impl FnMut(&mut [u8], usize) -> Option<usize>,
    ) -> Option<()> {
        self.write_masked_fields(self.get_validity_mask(nulls), write_value)
    }

    /// Like [`Self::write_fields`], given the result of [`Self::get_validity_mask`].
    #[inline(always)]
    pub(super) fn write_masked_fields(
        &mut self,
        validity: u64,
        mut write_value: impl FnMut(&mut [u8], usize) -> Option<usize>,
    ) -> Option<()> {
        let suffix = self.suffix;
        // NULLs have a loop of their own, because a branch on each row's validity is unpredictable.
        let null_mask = self.get_row_mask() & !validity;
        if null_mask != 0 {
            self.append_text_to_rows(&suffix.null_field, null_mask);
        }
        let separator: [u8; MAX_INLINE_SEPARATOR_BYTES] =
            *suffix.inline_separator.bytes.first_chunk()?;
        let separator_length = suffix.inline_separator.length;
        let scratch = &mut *self.scratch;
        let cursors = &mut *self.cursors;
        run_vectorized(
            #[inline(always)]
            move || {
                for row in iterate_set_bits(validity) {
                    let start = cursors[row];
                    let output = &mut scratch[start..];
                    let length = write_value(output, row)?;
                    output[length..][..MAX_INLINE_SEPARATOR_BYTES].copy_from_slice(&separator);
                    cursors[row] = start + length + separator_length;
                }
                Some(())
            },
        )
    }
}

/// Yields the index of each set bit, in ascending order.
#[inline(always)]
pub(super) fn iterate_set_bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(
        #[inline(always)]
        move || {
            let index = (mask != 0).then_some(mask.trailing_zeros() as usize)?;
            mask &= mask - 1;
            Some(index)
        },
    )
}

/// Copies `data[offsets[0]..offsets[1]]` to the start of `output`, and returns its length.
#[inline(always)]
fn copy_field(offsets: &[i32], data: &[u8], output: &mut [u8]) -> usize {
    let source = &data[offsets[0] as usize..];
    let length = (offsets[1] - offsets[0]) as usize;
    copy_prefix(source, length, output);
    length
}
