//! Lays out [tiles](super::tile) in a scratch buffer, and joins their rows.

use std::cell::Cell;

use tunnel_runtime::simd::SHORT_COPY_BYTES;
use tunnel_types::Column;
use tunnel_types::limits::MIB;
use tunnel_types::text::digits::SLOT_BYTES;

use super::column::ColumnFields;
use super::quoting::QuotingRules;
use super::scalars::write_primitives;
use super::tile::{ColumnSuffix, MAX_INLINE_SEPARATOR_BYTES, PaddedText, TILE_ROWS, Tile};

/// Constant-size copies may write this far past a row's last field.
const ROW_PADDING_BYTES: usize = SLOT_BYTES + MAX_INLINE_SEPARATOR_BYTES;
/// A larger scratch buffer is freed after use.
const MAX_RETAINED_SCRATCH_BYTES: usize = 2 * MIB;
/// Bounds the memory that is reserved because of a first tile with unusually long rows.
const MAX_EXTRAPOLATED_BYTES: usize = 8 * MIB;

thread_local! {
    /// Reusing it across batches avoids zeroing it, and keeps it in the CPU cache.
    static SCRATCH_BUFFER: Cell<Vec<u8>> = Cell::default();
}

/// Writes fields with the text between them.
pub(super) struct RowWriter {
    /// The text before a row's first field.
    row_prefix: PaddedText,
    suffixes: Vec<ColumnSuffix>,
}

/// What [`RowWriter::write_tiles`] produces.
#[derive(Clone, Copy)]
enum TileOutput {
    /// Complete rows.
    Rows,
    /// The fields of the column with this index, each followed by its inline separator.
    Column(usize),
}

/// The rows of a finished tile, each of which is followed by padding.
struct TileRows<'a> {
    scratch: &'a [u8],
    starts: &'a [usize],
    ends: &'a [usize],
}

impl RowWriter {
    /// `separators` has the text before each field, and then the text that ends a row.
    pub(super) fn new(separators: &[Vec<u8>], null_text: &[u8]) -> Self {
        let build_suffix = |separator: &Vec<u8>| ColumnSuffix::new(separator, null_text);
        Self {
            row_prefix: PaddedText::new(&separators[0]),
            suffixes: separators[1..].iter().map(build_suffix).collect(),
        }
    }

    /// Returns the text of all rows. Replaces any `row_offsets` with the start of each row, and the
    /// end of the last.
    ///
    /// # Errors
    ///
    /// The index of a column that must be preformatted.
    pub(super) fn write_rows(
        &self,
        rules: &QuotingRules,
        columns: &[Column],
        fields: &[ColumnFields],
        row_count: usize,
        mut row_offsets: Option<&mut Vec<usize>>,
    ) -> Result<Vec<u8>, usize> {
        if let Some(offsets) = &mut row_offsets {
            offsets.clear();
            offsets.push(0);
        }
        let mut text = Vec::new();
        let append_tile = |rows: TileRows| {
            if text.capacity() == 0 {
                let tile_bytes: usize = rows.iter_lengths().sum();
                let estimated_bytes = tile_bytes * row_count / rows.starts.len() * 9 / 8;
                let capacity = estimated_bytes.min(MAX_EXTRAPOLATED_BYTES).max(tile_bytes);
                text.reserve(capacity + SHORT_COPY_BYTES);
            }
            if let Some(offsets) = &mut row_offsets {
                let mut offset = text.len();
                offsets.extend(rows.iter_lengths().map(move |length| {
                    offset += length;
                    offset
                }));
            }
            rows.append_to(&mut text);
        };
        self.write_tiles(
            rules,
            columns,
            fields,
            TileOutput::Rows,
            row_count,
            append_tile,
        )?;
        Ok(text)
    }

    /// Calls `emit_field` with each field of the column at `index` and then with NULL, each followed
    /// by its inline separator. Returns false if the column must be preformatted.
    pub(super) fn write_column(
        &self,
        rules: &QuotingRules,
        columns: &[Column],
        index: usize,
        fields: ColumnFields,
        row_count: usize,
        mut emit_field: impl FnMut(&[u8]),
    ) -> bool {
        let emit_tile = |rows: TileRows| {
            for (&start, &end) in rows.starts.iter().zip(rows.ends) {
                emit_field(&rows.scratch[start..end]);
            }
        };
        let output = TileOutput::Column(index);
        let result = self.write_tiles(rules, columns, &[fields], output, row_count, emit_tile);
        emit_field(self.suffixes[index].null_field.as_bytes());
        result.is_ok()
    }

    /// Calls `emit_tile` with each tile. Fails with the index of a column that must be preformatted.
    fn write_tiles(
        &self,
        rules: &QuotingRules,
        columns: &[Column],
        fields: &[ColumnFields],
        output: TileOutput,
        row_count: usize,
        mut emit_tile: impl FnMut(TileRows),
    ) -> Result<(), usize> {
        let first_index = match output {
            TileOutput::Rows => 0,
            TileOutput::Column(index) => index,
        };
        let writes_rows = matches!(output, TileOutput::Rows);
        let suffixes = &self.suffixes[first_index..];
        let field_bytes: usize = fields
            .iter()
            .zip(suffixes)
            .map(|(fields, suffix)| fields.get_fixed_capacity() + suffix.get_capacity())
            .sum();
        let fixed_capacity = self.row_prefix.as_bytes().len() + field_bytes + ROW_PADDING_BYTES;

        let mut scratch = SCRATCH_BUFFER.take();
        for first_row in (0..row_count).step_by(TILE_ROWS) {
            let tile_row_count = TILE_ROWS.min(row_count - first_row);
            // Holds each row's capacity, until an exclusive prefix sum turns those into offsets.
            let mut row_starts = [fixed_capacity; TILE_ROWS];
            let capacities = &mut row_starts[..tile_row_count];
            for fields in fields {
                fields.add_variable_capacity(first_row, capacities, rules.is_json);
            }
            let total_capacity = capacities.iter_mut().fold(0, |start, capacity| {
                start + std::mem::replace(capacity, start)
            });
            scratch.resize(scratch.len().max(total_capacity), 0);
            let mut cursors = row_starts;
            let mut tile = Tile {
                scratch: &mut scratch,
                cursors: &mut cursors,
                first_row,
                row_count: tile_row_count,
                suffix: &suffixes[0],
            };
            if writes_rows {
                tile.append_text(&self.row_prefix);
            }
            for ((index, fields), suffix) in (first_index..).zip(fields).zip(suffixes) {
                fields.prefetch_rows(first_row + TILE_ROWS..first_row + 2 * TILE_ROWS);
                tile.suffix = suffix;
                write_tile_column(&mut tile, fields, &columns[index], rules).ok_or(index)?;
                if writes_rows {
                    tile.append_text(&suffix.long_separator);
                }
            }
            emit_tile(TileRows {
                scratch: &scratch,
                starts: &row_starts[..tile_row_count],
                ends: &cursors[..tile_row_count],
            });
        }
        if scratch.capacity() <= MAX_RETAINED_SCRATCH_BYTES {
            SCRATCH_BUFFER.set(scratch);
        }
        Ok(())
    }
}

/// Appends a field and the inline separator to every row of `tile`.
///
/// Returns `None` if the column must be preformatted.
fn write_tile_column(
    tile: &mut Tile,
    fields: &ColumnFields,
    column: &Column,
    rules: &QuotingRules,
) -> Option<()> {
    match fields {
        ColumnFields::Primitive(values) => write_primitives(tile, values, &column.data_type, rules),
        ColumnFields::Strings { array, .. } if rules.is_json => tile.write_json_strings(array),
        ColumnFields::Strings {
            array,
            reserved_text,
        } => tile.write_delimited_strings(array, reserved_text, rules),
        ColumnFields::Preformatted {
            offsets,
            data,
            keys,
        } => tile.write_preformatted(offsets, data, keys.as_ref()),
        ColumnFields::Slots {
            slots,
            slot_bytes,
            keys,
        } => {
            tile.write_slots(slots, *slot_bytes, keys);
            Some(())
        }
    }
}

impl TileRows<'_> {
    fn iter_lengths(&self) -> impl Iterator<Item = usize> {
        self.starts
            .iter()
            .zip(self.ends)
            .map(|(start, end)| end - start)
    }

    fn append_to(&self, text: &mut Vec<u8>) {
        let bounds = self.starts.iter().zip(self.ends);
        if self.iter_lengths().any(|length| length > SHORT_COPY_BYTES) {
            return bounds
                .for_each(|(&start, &end)| text.extend_from_slice(&self.scratch[start..end]));
        }
        // The elements of a list are rows of a few bytes, for which a call of `memcpy` is slow.
        let mut joined_rows = [0; TILE_ROWS * SHORT_COPY_BYTES];
        let mut length = 0;
        for (&start, &end) in bounds {
            joined_rows[length..length + SHORT_COPY_BYTES]
                .copy_from_slice(&self.scratch[start..start + SHORT_COPY_BYTES]);
            length += end - start;
        }
        text.extend_from_slice(&joined_rows[..length]);
    }
}
