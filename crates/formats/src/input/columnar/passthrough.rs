//! Builds a table's row groups from the chunks of a Parquet row group. Only the columns that differ
//! from the table's are decoded.
//!
//! Every failure gives `None`. The caller then decodes all columns, which reports the cause.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow_schema::Field;
use parquet::arrow::ProjectionMask;
use parquet::file::reader::ChunkReader;
use rayon::prelude::*;
use tunnel_codec::external_parquet::SharedPages;
use tunnel_codec::mapping::MappedField;
use tunnel_codec::{
    Chunk, ChunkSlicer, CompressionCodec, Layout, RowGroup, encode_column, get_chunk_byte_range,
    has_sliceable_encodings,
};
use tunnel_runtime::cpu;
use tunnel_types::cast::measure_castable_rows;
use tunnel_types::limits::MIB;
use tunnel_types::{Column, Type};

use super::parquet_file::ParquetFile;
use super::parquet_reader::RowGroupReader;
use super::row_group_info::RowGroupInfo;
use crate::input::context::ReadContext;

/// The maximum size of the arrays of one output row group's converted columns.
const MAX_CONVERTED_BYTES: usize = 96 * MIB;

/// The source of each column of the table's layout in one row group of the input.
pub(super) struct PassthroughPlan {
    reader: Arc<RowGroupReader>,
    row_group: RowGroupInfo,
    /// In the order of the table's leaves.
    selections: Vec<ChunkSelection>,
    /// In the order of the table's columns.
    conversions: Vec<Conversion>,
}

/// An input chunk that is stored unchanged.
struct ChunkSelection {
    input_leaf_index: usize,
    table_leaf_index: usize,
    codec: CompressionCodec,
}

/// An input column that is decoded, cast and encoded.
struct Conversion {
    /// The index among the fields of the mapping.
    mapped_index: usize,
    /// The index among the fields of the file.
    input_index: usize,
    /// The index in [`Layout::stored_columns`].
    stored_index: usize,
    decoded_bytes: usize,
}

impl PassthroughPlan {
    /// Returns `None` if the input lacks a stored column or has a partition column, or if too much of
    /// it would be converted. If the row group is too large to pass through whole, a column that
    /// cannot be cut is converted too.
    pub(super) fn new(
        reader: &Arc<RowGroupReader>,
        row_group: RowGroupInfo,
        context: &ReadContext,
    ) -> Option<Self> {
        let mapping = &reader.converter.mapping;
        let mut mapped_indexes = HashMap::new();
        for MappedField {
            field_index,
            column,
            is_partition,
        } in mapping.fields()
        {
            if is_partition || mapping.get_constant(field_index).is_some() {
                return None;
            }
            mapped_indexes.insert(&column.name, field_index);
        }
        let parquet_schema = reader.footer.metadata.parquet_schema();
        let mut leaves_by_field = vec![Vec::new(); reader.footer.metadata.schema().fields().len()];
        for leaf_index in 0..parquet_schema.num_columns() {
            let input_index = parquet_schema.get_column_root_idx(leaf_index);
            leaves_by_field.get_mut(input_index)?.push(leaf_index);
        }

        // Only decoding whole rows counts the values that are truncated.
        let allows_conversion = context.allow_partial_passthrough
            && !context.text_options.value_format.truncate_to_microseconds;
        let mut plan = Self {
            reader: reader.clone(),
            row_group,
            selections: Vec::new(),
            conversions: Vec::new(),
        };
        let mut non_key_bytes = 0_usize;
        let layout = &mapping.destination.layout;
        for (stored_index, stored_column) in layout.stored_columns().iter().enumerate() {
            let column = &layout.columns()[stored_column.column_index];
            let mapped_index = *mapped_indexes.get(&column.name)?;
            let input_index = reader.converter.layout.get_stored_index(mapped_index)?;
            let input_leaves = &leaves_by_field[input_index];
            match plan.select_chunks(stored_index, input_index, input_leaves) {
                Some(selections) => plan.selections.extend(selections),
                None => {
                    let decoded_bytes = reader.estimate_leaf_bytes(&row_group, input_leaves);
                    // Key columns are exempt from the limits, since most writers declare them OPTIONAL.
                    if !mapping.destination.is_key_column(&column.name) {
                        if !allows_conversion {
                            return None;
                        }
                        non_key_bytes = non_key_bytes.saturating_add(decoded_bytes);
                    }
                    plan.conversions.push(Conversion {
                        mapped_index,
                        input_index,
                        stored_index,
                        decoded_bytes,
                    });
                }
            }
        }
        (non_key_bytes <= row_group.decoded_bytes / 2 && !plan.selections.is_empty())
            .then_some(plan)
    }

    /// Estimates the size as arrays of the converted columns of the whole row group.
    pub(super) fn estimate_converted_bytes(&self) -> usize {
        let sizes = self
            .conversions
            .iter()
            .map(|conversion| conversion.decoded_bytes);
        sizes.fold(0, usize::saturating_add)
    }

    /// Reads all rows.
    pub(super) fn read_row_group(&self) -> Option<RowGroup> {
        let read_chunk = |selection: &ChunkSelection| {
            let range = self.get_byte_range(selection);
            let length = (range.end - range.start) as usize;
            let data = self.reader.file.get_bytes(range.start, length).ok()?;
            Some(Chunk::new(selection.codec, data))
        };
        let chunks = self
            .selections
            .iter()
            .map(read_chunk)
            .collect::<Option<_>>()?;
        self.build_row_group(chunks, 0..self.row_group.row_count, None)
    }

    /// Adds the converted columns to `chunks`, which hold `rows` of the other columns.
    pub(super) fn build_row_group(
        &self,
        mut chunks: Vec<Chunk>,
        rows: Range<usize>,
        shared_pages: Option<&SharedPages>,
    ) -> Option<RowGroup> {
        if !self.conversions.is_empty() {
            let columns = self.convert_columns(rows.clone(), shared_pages)?;
            for (conversion, column_chunks) in self.conversions.iter().zip(columns) {
                let stored_column = &self.get_layout().stored_columns()[conversion.stored_index];
                let leaf_index = stored_column.leaf_range.start;
                chunks.splice(leaf_index..leaf_index, column_chunks);
            }
        }
        let row_group = RowGroup {
            row_count: rows.len(),
            partition_values: self.reader.converter.mapping.get_fixed_partition()?,
            chunks,
        };
        let is_within_limits = row_group.estimate_decoded_size().is_ok();
        is_within_limits.then_some(row_group)
    }

    fn get_layout(&self) -> &Layout {
        &self.reader.converter.mapping.destination.layout
    }

    fn get_byte_range(&self, selection: &ChunkSelection) -> Range<u64> {
        let metadata = self.reader.get_row_group(self.row_group.index);
        get_chunk_byte_range(metadata.column(selection.input_leaf_index))
    }

    /// Selects the chunks of one column, if they can all be stored unchanged.
    fn select_chunks(
        &self,
        stored_index: usize,
        input_index: usize,
        input_leaves: &[usize],
    ) -> Option<Vec<ChunkSelection>> {
        let layout = self.get_layout();
        let stored_column = &layout.stored_columns()[stored_index];
        let column = &layout.columns()[stored_column.column_index];
        let footer = &self.reader.footer;
        let field = footer.metadata.schema().field(input_index);
        if !footer.is_self_describing(input_index, &column.data_type)
            || column.data_type.is_nested() && !has_same_nesting(column, field)
            || input_leaves.len() != stored_column.leaf_range.len()
        {
            return None;
        }
        let metadata = self.reader.get_row_group(self.row_group.index);
        let leaf_pairs = input_leaves.iter().zip(stored_column.leaf_range.clone());
        let selections = leaf_pairs.map(|(&input_leaf_index, table_leaf_index)| {
            let chunk = metadata.column(input_leaf_index);
            let codec = layout.leaves()[table_leaf_index].get_passthrough_codec(chunk)?;
            (!self.row_group.is_too_large() || has_sliceable_encodings(chunk)).then_some(
                ChunkSelection {
                    input_leaf_index,
                    table_leaf_index,
                    codec,
                },
            )
        });
        selections.collect()
    }

    /// Returns the chunks of each conversion.
    fn convert_columns(
        &self,
        rows: Range<usize>,
        shared_pages: Option<&SharedPages>,
    ) -> Option<Vec<Vec<Chunk>>> {
        let reader = &self.reader;
        // A batch has the projected columns in the order of the file.
        let mut input_indexes: Vec<_> = self
            .conversions
            .iter()
            .map(|conversion| conversion.input_index)
            .collect();
        input_indexes.sort_unstable();
        let parquet_schema = reader.footer.metadata.parquet_schema();
        let projection = ProjectionMask::roots(parquet_schema, input_indexes.iter().copied());
        let batches = reader.read_batches(&self.row_group, rows, projection, shared_pages);

        let mut columns = vec![Vec::new(); self.conversions.len()];
        let mut converted_bytes = 0;
        for batch in batches.ok()? {
            let batch = batch.ok()?;
            let castable_rows = measure_castable_rows(&batch, 0).ok()?;
            converted_bytes += castable_rows.size_bytes;
            if castable_rows.row_count < batch.num_rows() || converted_bytes > MAX_CONVERTED_BYTES {
                return None;
            }
            for (conversion, arrays) in self.conversions.iter().zip(&mut columns) {
                let index = input_indexes.binary_search(&conversion.input_index).ok()?;
                let field = batch.schema_ref().field(index);
                let converter = &reader.converter;
                arrays.push(converter.convert_field(
                    conversion.mapped_index,
                    field,
                    batch.column(index),
                )?);
            }
        }
        let encoded_columns =
            self.conversions
                .par_iter()
                .zip(&columns)
                .map(|(conversion, arrays)| {
                    let arrays: Vec<_> = arrays.iter().collect();
                    encode_column(self.get_layout(), conversion.stored_index, &arrays).ok()
                });
        cpu::collect(encoded_columns)
    }
}

/// Cuts the unchanged chunks of a [`PassthroughPlan`] into consecutive rows.
pub(super) struct RowGroupSlicer {
    pub(super) plan: Arc<PassthroughPlan>,
    /// `None` after the last row, and after a failure.
    slicers: Option<Vec<ChunkSlicer<ParquetFile>>>,
}

impl RowGroupSlicer {
    pub(super) fn new(plan: PassthroughPlan) -> Self {
        let slicers = plan.selections.iter().map(|selection| {
            let leaf_type = &plan.get_layout().leaves()[selection.table_leaf_index];
            let range = plan.get_byte_range(selection);
            ChunkSlicer::new(plan.reader.file.clone(), range, selection.codec, leaf_type)
        });
        Self {
            slicers: Some(slicers.collect()),
            plan: Arc::new(plan),
        }
    }

    /// Returns `rows`, which must follow those of the previous call. Once it fails, it always does.
    pub(super) fn take_rows(&mut self, rows: &Range<usize>) -> Option<Vec<Chunk>> {
        let mut slicers = self.slicers.take()?;
        let chunks = slicers
            .par_iter_mut()
            .map(|slicer| slicer.take_rows(rows.len()).ok());
        let chunks = cpu::collect::<Option<_>, _>(chunks)?;
        if rows.end == self.plan.row_group.row_count {
            slicers.into_iter().try_for_each(ChunkSlicer::finish).ok()?;
        } else {
            self.slicers = Some(slicers);
        }
        Some(chunks)
    }
}

/// Returns whether equal definition and repetition levels have the same meaning in `column` and
/// `field`. Maps are excluded, so that a duplicate key is reported with its row.
fn has_same_nesting(column: &Column, field: &Field) -> bool {
    field.is_nullable() == column.nullable
        && !contains_map(&column.data_type)
        && Type::from_arrow(field.data_type()).is_ok_and(|data_type| data_type == column.data_type)
}

fn contains_map(data_type: &Type) -> bool {
    matches!(data_type, Type::Map(..)) || data_type.children().into_iter().any(contains_map)
}
