//! A part of a sheet that can be decoded independently, on any thread.

use std::ops::{ControlFlow, Range};

use tunnel_types::Result;

use super::cell::{Row, RowCursor};
use super::xlsx::XmlRows;

/// A cell takes about this much XML.
const XML_BYTES_PER_CELL: usize = 32;

pub(super) enum ChunkContent {
    Xml(XmlRows),
    Decoded(Vec<Row<'static>>),
}

pub(super) struct Chunk {
    pub(super) content: ChunkContent,
    /// Rows with other numbers, such as those of the header and the footer, are skipped.
    pub(super) row_numbers: Range<u32>,
    /// The fraction of the sheet that ends with this chunk.
    pub(super) end_fraction: f64,
}

impl Chunk {
    pub(super) fn new(content: ChunkContent, end_fraction: f64) -> Self {
        Self {
            content,
            row_numbers: 0..u32::MAX,
            end_fraction,
        }
    }

    /// Returns the size of the chunk's XML, or an estimate of it.
    pub(super) fn estimate_size_bytes(&self) -> usize {
        match &self.content {
            ChunkContent::Xml(rows) => rows.size_bytes(),
            ChunkContent::Decoded(rows) => {
                let cell_count: usize = rows.iter().map(|row| row.cells.len()).sum();
                cell_count * XML_BYTES_PER_CELL
            }
        }
    }

    /// Passes each row from `cursor` on to `visit_row`. After a `Break`, returns where to continue.
    pub(super) fn visit_rows(
        &self,
        cursor: RowCursor,
        mut visit_row: impl FnMut(&Row) -> ControlFlow<()>,
    ) -> Result<Option<RowCursor>> {
        let mut visit_selected_row = |row: &Row| {
            if self.row_numbers.contains(&row.number) {
                visit_row(row)
            } else {
                ControlFlow::Continue(())
            }
        };
        match &self.content {
            ChunkContent::Xml(rows) => rows.visit_rows(cursor, &mut visit_selected_row),
            ChunkContent::Decoded(rows) => {
                let break_index = (cursor.offset..rows.len())
                    .find(|&index| visit_selected_row(&rows[index]).is_break());
                Ok(break_index.map(|index| RowCursor {
                    offset: index + 1,
                    previous_row_number: rows[index].number,
                }))
            }
        }
    }
}
