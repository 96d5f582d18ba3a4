//! Encodes Arrow batches as row groups.

use arrow_array::{ArrayRef, RecordBatch};
use rayon::prelude::*;
use tunnel_runtime::cpu;
use tunnel_types::limits::{TARGET_ROW_GROUP_BYTES, TARGET_ROW_GROUP_ROWS};
use tunnel_types::{PartitionValues, Result};

use super::encoded::RowGroup;
use super::partition::map_partitions;
use super::size_budget::{ChunkSizes, select_upgrades};
use crate::batch_size::split_batch;
use crate::chunk::{Chunk, ChunkPlan, ChunkStatistics, verify_leaf};
use crate::column_error::add_column_context;
use crate::layout::Layout;
use crate::levels::{shred_column, shred_column_in_parts};

/// Whether the encoder also verifies values, which saves decoding its chunks for that.
#[derive(Clone, Copy)]
pub(super) enum Verification {
    Skip,
    /// The chunks of flat columns get their statistics.
    FlatColumns,
}

/// Encodes `batches`, which have the schema of `layout`. Without partition columns they become one
/// row group, and otherwise one or more for each partition.
///
/// # Errors
///
/// `BadData` if a NOT NULL column has a NULL, or a partition value is invalid. `Internal` if
/// compression fails.
pub fn encode_row_groups(layout: &Layout, batches: Vec<RecordBatch>) -> Result<Vec<RowGroup>> {
    encode_partitions(layout, batches, Verification::Skip)
}

pub(super) fn encode_partitions(
    layout: &Layout,
    batches: Vec<RecordBatch>,
    verification: Verification,
) -> Result<Vec<RowGroup>> {
    if batches.is_empty() {
        return Ok(Vec::new());
    }
    if layout.partition_indexes().is_empty() {
        let row_group = encode_stored_columns(layout, &batches, Vec::new(), verification)?;
        return Ok(vec![row_group]);
    }
    let partitions = map_partitions(layout, batches, |partition_values, batch| {
        // Slices of equal size avoid a tiny last row group.
        let slice_count = batch.num_rows().div_ceil(TARGET_ROW_GROUP_ROWS * 3 / 2);
        let max_rows = batch.num_rows().div_ceil(slice_count);
        let slices: Vec<_> = split_batch(batch, max_rows, 2 * TARGET_ROW_GROUP_BYTES).collect();
        let row_groups = slices.into_par_iter().map(|slice| {
            encode_stored_columns(layout, &[slice], partition_values.clone(), verification)
        });
        cpu::collect::<Result<Vec<_>>, _>(row_groups)
    })?;
    Ok(partitions.into_iter().flatten().collect())
}

/// Encodes `batches`, which have only the stored columns of `layout`, as one row group.
///
/// # Errors
///
/// Those of [`encode_column`].
pub fn encode_row_group(
    layout: &Layout,
    batches: &[RecordBatch],
    partition_values: PartitionValues,
) -> Result<RowGroup> {
    encode_stored_columns(layout, batches, partition_values, Verification::Skip)
}

fn encode_stored_columns(
    layout: &Layout,
    batches: &[RecordBatch],
    partition_values: PartitionValues,
    verification: Verification,
) -> Result<RowGroup> {
    let stored_indexes = 0..layout.stored_columns().len();
    let columns = stored_indexes.into_par_iter().map(|stored_index| {
        let arrays: Vec<_> = batches
            .iter()
            .map(|batch| batch.column(stored_index))
            .collect();
        let plans = plan_column(layout, stored_index, &arrays, verification)?.into_iter();
        plans
            .map(|plan| plan.start(layout))
            .collect::<Result<Vec<_>>>()
    });
    let columns = cpu::collect::<Result<Vec<_>>, _>(columns)?;
    let chunks = finish_chunks(columns.into_iter().flatten().collect())?;
    Ok(RowGroup {
        row_count: batches.iter().map(RecordBatch::num_rows).sum(),
        partition_values,
        chunks,
    })
}

/// Encodes the concatenation of `arrays` as the chunks of the column at `stored_index` in
/// [`Layout::stored_columns`].
///
/// # Errors
///
/// `BadData` if the column is NOT NULL and has a NULL. `Internal` if compression fails.
pub fn encode_column(
    layout: &Layout,
    stored_index: usize,
    arrays: &[&ArrayRef],
) -> Result<Vec<Chunk>> {
    let plans = plan_column(layout, stored_index, arrays, Verification::Skip)?;
    plans.into_iter().map(LeafPlan::encode).collect()
}

/// The plan of a chunk, with the statistics of its values if they were verified.
struct LeafPlan<'a> {
    plan: ChunkPlan<'a>,
    statistics: Option<ChunkStatistics>,
}

/// A chunk whose compressor may depend on the sizes of the other chunks of its row group.
enum PendingChunk<'a> {
    Encoded(Chunk),
    Upgradable(Box<LeafPlan<'a>>, ChunkSizes),
}

impl<'a> LeafPlan<'a> {
    fn encode(self) -> Result<Chunk> {
        Ok(Chunk {
            statistics: self.statistics,
            ..self.plan.encode()?
        })
    }

    /// Encodes the chunk while its values are in the CPU cache, unless it may get an upgrade.
    fn start(mut self, layout: &Layout) -> Result<PendingChunk<'a>> {
        if layout.has_size_budget()
            && let Some(saved_bytes) = self.plan.find_upgrade()?
        {
            let sizes = ChunkSizes {
                stored_bytes: self.plan.estimate_stored_bytes(),
                saved_bytes,
                uncompressed_bytes: self.plan.estimate_uncompressed_bytes(),
            };
            return Ok(PendingChunk::Upgradable(Box::new(self), sizes));
        }
        self.encode().map(PendingChunk::Encoded)
    }
}

impl PendingChunk<'_> {
    fn get_sizes(&self) -> ChunkSizes {
        match self {
            Self::Encoded(chunk) => ChunkSizes {
                stored_bytes: chunk.data.len(),
                saved_bytes: 0,
                uncompressed_bytes: 0,
            },
            Self::Upgradable(_, sizes) => *sizes,
        }
    }

    fn finish(self) -> Result<Chunk> {
        match self {
            Self::Encoded(chunk) => Ok(chunk),
            Self::Upgradable(leaf, _) => leaf.encode(),
        }
    }
}

/// Upgrades as many of a row group's chunks as its size budget requires, and encodes the rest.
fn finish_chunks(mut chunks: Vec<PendingChunk>) -> Result<Vec<Chunk>> {
    let sizes: Vec<_> = chunks.iter().map(PendingChunk::get_sizes).collect();
    if sizes.iter().all(|sizes| sizes.saved_bytes == 0) {
        return chunks.into_iter().map(PendingChunk::finish).collect();
    }
    for index in select_upgrades(&sizes) {
        if let PendingChunk::Upgradable(leaf, _) = &mut chunks[index] {
            leaf.plan.apply_upgrade();
        }
    }
    cpu::collect(chunks.into_par_iter().map(PendingChunk::finish))
}

fn plan_column<'a>(
    layout: &'a Layout,
    stored_index: usize,
    arrays: &[&ArrayRef],
    verification: Verification,
) -> Result<Vec<LeafPlan<'a>>> {
    let stored_column = &layout.stored_columns()[stored_index];
    let column = &layout.columns()[stored_column.column_index];
    let leaf_types = &layout.leaves()[stored_column.leaf_range.clone()];
    let add_context = |error| add_column_context(error, column);
    let mut statistics = None;
    let leaves = match verification {
        Verification::FlatColumns if !column.data_type.is_nested() => {
            let leaf = shred_column(column, leaf_types, arrays)
                .map_err(add_context)?
                .remove(0);
            statistics = Some(verify_leaf(&leaf_types[0], &leaf).map_err(add_context)?);
            vec![(leaf.levels, leaf.values.into())]
        }
        Verification::FlatColumns | Verification::Skip => {
            shred_column_in_parts(column, leaf_types, arrays).map_err(add_context)?
        }
    };
    let plans = leaf_types
        .iter()
        .zip(leaves)
        .map(|(leaf_type, (levels, values))| {
            Ok(LeafPlan {
                plan: ChunkPlan::new(leaf_type, levels, values)?,
                statistics: statistics.take(),
            })
        });
    plans.collect()
}
