//! Splits a Parquet file into tasks. A row group that matches the table is passed through encoded,
//! in slices if it is large.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow_schema::SchemaRef;
use parquet::file::reader::Length;
use tunnel_codec::external_parquet::SharedPages;
use tunnel_codec::mapping::Destination;
use tunnel_codec::{Chunk, RowGroup, remove_unreferenced_entries, verify_row_group};
use tunnel_types::Result;
use tunnel_types::limits::MAX_ROW_GROUP_BYTES;

use super::converter::BatchConverter;
use super::pandas_index::FrameLayout;
use super::parquet_file::ParquetFile;
use super::parquet_reader::RowGroupReader;
use super::parquet_schema::ParquetFooter;
use super::passthrough::{PassthroughPlan, RowGroupSlicer};
use super::row_group_info::RowGroupInfo;
use crate::input::context::ReadContext;
use crate::input::file::InputFile;
use crate::input::source::Source;
use crate::input::task::{ContentHash, EmitTask, ParseOutput, ParseTask};

/// Reading is much faster than sending, so this limits the read-ahead, whose new pages the kernel
/// would have to zero.
const PASSTHROUGH_MEMORY_FACTOR: usize = 4;

/// Returns the Arrow schema of a Parquet file.
pub(in crate::input) fn read_schema(input: &InputFile) -> Result<SchemaRef> {
    let footer = ParquetFooter::read(&ParquetFile::open(input)?)?;
    Ok(build_layout(&footer, None)?.schema)
}

/// Emits one task for each row group that passes through whole, and one or more for each other.
pub(in crate::input) fn split_file(
    source: &dyn Source,
    input: &InputFile,
    destination: &Arc<Destination>,
    context: &Arc<ReadContext>,
    emit_task: EmitTask,
) -> Result<()> {
    let file = ParquetFile::open(input)?;
    let footer = ParquetFooter::read(&file)?;
    let layout = build_layout(&footer, Some(destination))?;
    let converter = BatchConverter::new(source, layout, footer.calendar, destination, context)?;
    let reader = Arc::new(RowGroupReader::new(file, footer, converter)?);
    let mut planner = TaskPlanner {
        reader: reader.clone(),
        context: context.clone(),
        passthrough_state: if context.allow_passthrough {
            PassthroughState::Unverified
        } else {
            PassthroughState::Disabled
        },
    };
    let row_groups = reader.footer.metadata.metadata().row_groups();
    let last_index = row_groups.iter().rposition(|group| group.num_rows() > 0);
    let mut hashed_bytes = 0;
    let mut first_row = 0;
    for index in 0..row_groups.len() {
        let row_group = reader.measure_row_group(index, first_row)?;
        let mut content_hash = 0;
        if context.is_sharded && row_group.row_count > 0 {
            // Equal footers do not imply equal values, so consecutive ranges cover the whole file.
            let end = if Some(index) == last_index {
                reader.file.len()
            } else {
                reader
                    .file
                    .len()
                    .min(hashed_bytes + row_group.stored_bytes as u64)
            };
            content_hash = reader.file.hash_range(hashed_bytes..end)?;
            hashed_bytes = end;
        }
        let passthrough = planner.plan_passthrough(row_group);
        // Block boundaries must not depend on a read that another run would complete.
        reader.file.check_reads()?;
        let flow = match passthrough {
            Some(strategy) => {
                let rows = 0..row_group.row_count;
                emit_task(planner.build_task(row_group, rows, strategy, None, content_hash))
            }
            None => planner.emit_row_ranges(row_group, content_hash, emit_task),
        };
        if flow.is_break() {
            return Ok(());
        }
        first_row += row_group.row_count as u64;
    }
    Ok(())
}

fn build_layout(footer: &ParquetFooter, destination: Option<&Destination>) -> Result<FrameLayout> {
    let count_rows = || Ok(Some(footer.count_rows()));
    FrameLayout::new(footer.metadata.schema(), destination, &count_rows)
}

/// How a task reads its rows.
enum ReadStrategy {
    /// It reads a whole row group.
    PassThrough(Arc<PassthroughPlan>),
    /// Like `PassThrough`, if planning has read it.
    AlreadyRead(RowGroup),
    /// Planning has cut these chunks from a large row group.
    Sliced(Arc<PassthroughPlan>, Vec<Chunk>),
    Decode,
}

/// Whether the row groups of one file may pass through.
#[derive(Clone, Copy)]
enum PassthroughState {
    Unverified,
    Enabled,
    Disabled,
}

/// Chooses how to read the row groups of one file, in order.
struct TaskPlanner {
    reader: Arc<RowGroupReader>,
    context: Arc<ReadContext>,
    passthrough_state: PassthroughState,
}

impl TaskPlanner {
    /// Emits tasks that each slice or decode some rows of `row_group`.
    fn emit_row_ranges(
        &self,
        row_group: RowGroupInfo,
        content_hash: u64,
        emit_task: EmitTask,
    ) -> ControlFlow<()> {
        let mut slicer = self.plan_slices(row_group);
        let rows_per_task = match slicer {
            Some(_) => row_group.compute_rows_per_slice(),
            None => row_group.compute_rows_per_decode_task(),
        };
        let leaf_count = self.reader.get_row_group(row_group.index).num_columns();
        let shared_pages =
            (rows_per_task < row_group.row_count).then(|| SharedPages::new(leaf_count));
        for start in (0..row_group.row_count).step_by(rows_per_task) {
            let rows = start..row_group.row_count.min(start + rows_per_task);
            let slice = slicer.as_mut().and_then(|slicer| {
                Some(ReadStrategy::Sliced(
                    slicer.plan.clone(),
                    slicer.take_rows(&rows)?,
                ))
            });
            // After a failure the same ranges are decoded, so it does not move block boundaries.
            let strategy = slice.unwrap_or(ReadStrategy::Decode);
            emit_task(self.build_task(
                row_group,
                rows,
                strategy,
                shared_pages.clone(),
                content_hash,
            ))?;
        }
        ControlFlow::Continue(())
    }

    /// Returns how to pass the whole row group through, or `None` if that is not possible.
    ///
    /// The first eligible row group is verified as the server would verify it, so that a writer's
    /// unusual encoding disables passthrough instead of failing the upload. With
    /// [`ReadContext::unverified_passthrough`], only its page headers are.
    fn plan_passthrough(&mut self, row_group: RowGroupInfo) -> Option<ReadStrategy> {
        let needs_verification = match self.passthrough_state {
            PassthroughState::Unverified => true,
            PassthroughState::Enabled => false,
            PassthroughState::Disabled => return None,
        };
        if row_group.is_too_small() || row_group.is_too_large() {
            return None;
        }
        let plan = PassthroughPlan::new(&self.reader, row_group, &self.context)?;
        if !needs_verification {
            return Some(ReadStrategy::PassThrough(Arc::new(plan)));
        }
        self.passthrough_state = PassthroughState::Disabled;
        let encoded = plan.read_row_group()?;
        verify_or_defer(&encoded, &self.reader, &self.context).ok()?;
        self.passthrough_state = PassthroughState::Enabled;
        Some(ReadStrategy::AlreadyRead(encoded))
    }

    fn plan_slices(&self, row_group: RowGroupInfo) -> Option<RowGroupSlicer> {
        let is_allowed = self.context.allow_passthrough && self.context.allow_partial_passthrough;
        if !is_allowed || !row_group.is_too_large() {
            return None;
        }
        PassthroughPlan::new(&self.reader, row_group, &self.context).map(RowGroupSlicer::new)
    }

    fn build_task(
        &self,
        row_group: RowGroupInfo,
        rows: Range<usize>,
        strategy: ReadStrategy,
        shared_pages: Option<SharedPages>,
        content_hash: u64,
    ) -> ParseTask {
        let stored_bytes =
            row_group.stored_bytes as u64 * rows.len() as u64 / row_group.row_count as u64;
        let estimate_decoding_memory = |decoded_bytes: usize| {
            let row_bytes = decoded_bytes / row_group.row_count;
            row_bytes
                .saturating_mul(2 * rows.len())
                .min(2 * MAX_ROW_GROUP_BYTES)
        };
        let memory_bytes = match &strategy {
            ReadStrategy::PassThrough(plan) => (PASSTHROUGH_MEMORY_FACTOR * row_group.stored_bytes)
                .max(estimate_decoding_memory(plan.estimate_converted_bytes())),
            ReadStrategy::AlreadyRead(_) => PASSTHROUGH_MEMORY_FACTOR * row_group.stored_bytes,
            ReadStrategy::Sliced(plan, chunks) => {
                let slice_bytes: usize = chunks.iter().map(|chunk| chunk.data.len()).sum();
                2 * slice_bytes + estimate_decoding_memory(plan.estimate_converted_bytes())
            }
            ReadStrategy::Decode => estimate_decoding_memory(row_group.decoded_bytes),
        };
        let reader = self.reader.clone();
        let context = self.context.clone();
        let parse = move || {
            let shared_pages = shared_pages.as_ref();
            let encoded_row_group = match strategy {
                ReadStrategy::PassThrough(plan) => plan.read_row_group(),
                ReadStrategy::AlreadyRead(encoded) => Some(encoded),
                ReadStrategy::Sliced(plan, chunks) => plan
                    .build_row_group(chunks, rows.clone(), shared_pages)
                    .and_then(|slice| finish_slice(slice, &reader, &context)),
                ReadStrategy::Decode => None,
            };
            match encoded_row_group {
                Some(_) => Ok(ParseOutput {
                    row_group: encoded_row_group,
                    ..ParseOutput::default()
                }),
                None => reader.decode_rows(&row_group, rows, shared_pages),
            }
        };
        ParseTask {
            block_bytes: 2 * stored_bytes,
            content_hash: ContentHash::Columnar(content_hash),
            memory_bytes,
            progress_bytes: stored_bytes,
            parse: Box::new(parse),
        }
    }
}

/// Removes the dictionary entries of other slices. Returns `None` if the rows must be decoded.
fn finish_slice(
    mut slice: RowGroup,
    reader: &RowGroupReader,
    context: &ReadContext,
) -> Option<RowGroup> {
    remove_unreferenced_entries(&reader.converter.mapping.destination.layout, &mut slice).ok()?;
    verify_or_defer(&slice, reader, context).ok()?;
    Some(slice)
}

/// Verifies `row_group` as the server will, or records that only the server verifies it.
fn verify_or_defer(
    row_group: &RowGroup,
    reader: &RowGroupReader,
    context: &ReadContext,
) -> Result<()> {
    let layout = &reader.converter.mapping.destination.layout;
    match &context.unverified_passthrough {
        Some(has_passed_through) => has_passed_through.store(true, Ordering::Relaxed),
        None => verify_row_group(layout, &mut row_group.clone())?,
    }
    Ok(())
}
