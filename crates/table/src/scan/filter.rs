//! Applies a predicate to one file or one row group: by statistics, and then to the rows.

use std::iter;
use std::sync::Arc;

use arrow_array::{Array, RecordBatch, RecordBatchOptions};
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
use tunnel_codec::{Layout, RowGroup, decode_columns, refine_selection};
use tunnel_predicate::{BoundPredicate, ColumnBounds, RowMatch};
use tunnel_runtime::{MemoryReservation, cpu};
use tunnel_types::{Column, Result, Type, Value, error};

use super::column_bounds::parse_constant_bounds;
use super::file::{OpenFile, ScanContext, ScanFile};
use super::footer_bounds::read_footer_bounds;
use super::log_bounds::LogStatistics;
use super::matched_values::{EvaluatedBatch, MatchedValues};
use crate::data_file::reader::DataFileReader;
use crate::data_file::slice_reader::{FetchedSlice, run_classified};
use crate::data_file::slice_request::{SliceOutput, SliceRequest};

/// The number of conjuncts, from the last, whose matching values may be kept.
const MAX_HELD_BATCHES: usize = 2;

/// A field that the predicate names.
struct FilterField {
    path: Vec<String>,
    /// The index of its top-level column in [`ScanFilter::layout`].
    column_index: usize,
    /// Its index in each enclosing struct, from the outermost.
    member_indexes: Vec<usize>,
    data_type: Type,
    /// The index of its column in [`ScanContext::constant_names`].
    constant_index: Option<usize>,
}

/// The conjuncts of the predicate that read the same columns.
struct Conjunct {
    predicate: BoundPredicate,
    /// Indexes in [`ScanFilter::layout`].
    column_indexes: Vec<usize>,
}

/// A predicate on the columns of a scan.
pub(super) struct ScanFilter {
    /// The columns that the predicate reads.
    layout: Arc<Layout>,
    fields: Vec<FilterField>,
    conjuncts: Vec<Conjunct>,
}

/// What statistics say about the rows of a file or of a row group.
pub(super) enum BoundsMatch {
    None,
    All,
    /// The indexes of the conjuncts that must be evaluated for each row.
    Undecided(Vec<usize>),
}

/// The result of [`ScanFilter::evaluate_rows`].
pub(super) struct EvaluatedRows {
    /// One bit for each row of the row group.
    pub(super) bitmap: BooleanBuffer,
    pub(super) values: MatchedValues,
}

impl ScanFilter {
    /// `predicate` must be bound to the columns of `context`.
    pub(super) fn new(context: &ScanContext, predicate: &BoundPredicate) -> Result<Self> {
        let column_names = predicate.column_names();
        let find_column = context.schema.build_column_lookup();
        let mut columns = Vec::new();
        for name in &column_names {
            columns.push(find_column(name)?.without_length_limits());
        }
        let mut fields = Vec::new();
        for path in predicate.leaf_paths() {
            fields.push(resolve_field(context, &columns, path)?);
        }
        let mut groups = Vec::<(Vec<usize>, Vec<BoundPredicate>)>::new();
        for conjunct in predicate.split_conjuncts() {
            let names = conjunct.column_names();
            let indexes: Vec<_> = (0..column_names.len())
                .filter(|&index| names.contains(&column_names[index]))
                .collect();
            match groups.iter_mut().find(|(other, _)| *other == indexes) {
                Some((_, group)) => group.push(conjunct),
                None => groups.push((indexes, vec![conjunct])),
            }
        }
        let conjuncts = groups.into_iter().map(|(column_indexes, group)| Conjunct {
            predicate: BoundPredicate::from_conjuncts(group),
            column_indexes,
        });
        Ok(Self {
            layout: Layout::new(columns, &context.schema.partition_columns)?,
            fields,
            conjuncts: conjuncts.collect(),
        })
    }

    /// Applies the file's partition values and its statistics in the log.
    pub(super) fn match_file(&self, context: &ScanContext, file: &ScanFile) -> Result<BoundsMatch> {
        let is_constant = |field: &FilterField| field.constant_index.is_some();
        let constants = if self.fields.iter().any(is_constant) {
            context.parse_constants(file)?
        } else {
            Vec::new()
        };
        // The statistics of a file with a deletion vector need not cover its deleted rows.
        let may_read_deleted_rows = file.rows.is_some() && file.add.deletion_vector.is_some();
        let uses_statistics = !may_read_deleted_rows && !self.fields.iter().all(is_constant);
        let statistics = uses_statistics.then(|| LogStatistics::parse(&file.add));
        self.match_bounds(|field| match (field.constant_index, &statistics) {
            (Some(index), _) => self.parse_constant_bounds(field, &constants[index]),
            (None, Some(Some(statistics))) if !field.data_type.is_nested() => {
                let path = context
                    .get_physical_schema(file)
                    .to_physical_path(&field.path);
                Ok(statistics.get_bounds(&path, &field.data_type))
            }
            (None, _) => Ok(ColumnBounds::UNKNOWN),
        })
    }

    /// Applies the file's partition values and the statistics in its footer.
    pub(super) fn match_row_group(
        &self,
        file: &OpenFile,
        row_group_index: usize,
    ) -> Result<BoundsMatch> {
        let file = &file.table_file;
        self.match_bounds(|field| {
            if let Some(index) = field.constant_index {
                return self.parse_constant_bounds(field, &file.constants[index].1);
            }
            let column_source = file.find_field(&self.layout.columns()[field.column_index]);
            let mut source = column_source.as_ref();
            for &index in &field.member_indexes {
                match source.map(|parent| parent.get_child(index)) {
                    Some(Some(child)) => source = child,
                    Some(None) => return Ok(ColumnBounds::UNKNOWN),
                    None => break,
                }
            }
            Ok(match source {
                None => ColumnBounds::from_value(Value::Null),
                Some(_) if field.data_type.is_nested() => ColumnBounds::UNKNOWN,
                Some(source) => {
                    read_footer_bounds(&file.reader, row_group_index, source, &field.data_type)
                }
            })
        })
    }

    fn parse_constant_bounds(
        &self,
        field: &FilterField,
        text: &Option<String>,
    ) -> Result<ColumnBounds> {
        parse_constant_bounds(text, &self.layout.columns()[field.column_index])
    }

    fn match_bounds(
        &self,
        get_bounds: impl Fn(&FilterField) -> Result<ColumnBounds>,
    ) -> Result<BoundsMatch> {
        let bounds: Vec<_> = self.fields.iter().map(get_bounds).collect::<Result<_>>()?;
        let find_bounds = |path: &[String]| {
            let mut fields = iter::zip(&self.fields, &bounds);
            let field = fields.find(|(field, _)| field.path == path);
            field.map_or(ColumnBounds::UNKNOWN, |(_, bounds)| bounds.clone())
        };
        let mut undecided_indexes = Vec::new();
        for (index, conjunct) in self.conjuncts.iter().enumerate() {
            let row_match = if conjunct.column_indexes.is_empty() {
                match_constant_predicate(&conjunct.predicate)?
            } else {
                conjunct.predicate.evaluate_bounds(find_bounds)
            };
            match row_match {
                RowMatch::None => return Ok(BoundsMatch::None),
                RowMatch::Some => undecided_indexes.push(index),
                RowMatch::All => {}
            }
        }
        Ok(if undecided_indexes.is_empty() {
            BoundsMatch::All
        } else {
            BoundsMatch::Undecided(undecided_indexes)
        })
    }

    /// Estimates the peak memory of [`Self::evaluate_rows`].
    pub(super) fn estimate_memory_bytes(&self, file: &OpenFile, row_group_index: usize) -> usize {
        let row_count = file.count_stored_rows(row_group_index);
        SliceRequest::new(&file.table_file, row_group_index, self.layout.clone())
            .estimate_memory_bytes(row_count, SliceOutput::Batches)
    }

    /// Finds the rows of a row group that are visible and satisfy the conjuncts at
    /// `conjunct_indexes`. `reservation` is held until the decoding has ended.
    pub(super) async fn evaluate_rows(
        self: Arc<Self>,
        file: Arc<OpenFile>,
        row_group_index: usize,
        conjunct_indexes: Vec<usize>,
        reservation: Option<MemoryReservation>,
    ) -> Result<EvaluatedRows> {
        file.check_selectable(row_group_index)?;
        let visible_row_count = file.count_visible_rows(row_group_index);
        let selection = file.select_visible_rows(row_group_index, 0..visible_row_count);
        let request = SliceRequest::new(&file.table_file, row_group_index, self.layout.clone());
        let slice = FetchedSlice::fetch(request, selection.await?).await?;
        cpu::spawn(move || {
            let _reservation = reservation;
            let conjuncts = Vec::from_iter(conjunct_indexes.iter().map(|&i| &self.conjuncts[i]));
            let visible_rows = slice.build_selection_bitmap();
            let reader = &file.table_file.reader;
            match slice.build_native_row_group()? {
                Some(row_group) => {
                    self.evaluate_row_group(reader, &row_group, visible_rows, &conjuncts)
                }
                None => Ok(EvaluatedRows {
                    bitmap: refine_rows(visible_rows, evaluate_batches(slice, &conjuncts)?),
                    values: MatchedValues::default(),
                }),
            }
        })
        .await
    }

    /// Decodes the columns of each conjunct only for the rows that the earlier ones accept.
    fn evaluate_row_group(
        &self,
        reader: &DataFileReader,
        row_group: &RowGroup,
        mut rows: Option<BooleanBuffer>,
        conjuncts: &[&Conjunct],
    ) -> Result<EvaluatedRows> {
        let mut batches = Vec::new();
        for conjunct in conjuncts {
            if rows.as_ref().is_some_and(|rows| rows.count_set_bits() == 0) {
                break;
            }
            let batch = run_classified(reader, || {
                decode_columns(
                    &self.layout,
                    row_group,
                    &conjunct.column_indexes,
                    rows.as_ref(),
                )
            })?;
            let mask = evaluate_batch(&conjunct.predicate, &batch)?;
            rows = Some(refine_rows(rows, mask.clone()));
            batches.push(EvaluatedBatch { batch, mask });
            // Conjuncts can share columns, so their number does not bound the memory of `batches`.
            if batches.len() > MAX_HELD_BATCHES {
                batches.remove(0);
            }
        }
        Ok(EvaluatedRows {
            bitmap: rows.unwrap_or_else(|| BooleanBuffer::new_set(row_group.row_count)),
            values: MatchedValues::collect(batches, row_group.row_count)?,
        })
    }
}

fn resolve_field(
    context: &ScanContext,
    columns: &[Column],
    path: &[String],
) -> Result<FilterField> {
    let build_error = || {
        error!(
            Internal,
            "the predicate's field {path:?} is not in the scan"
        )
    };
    let (column_name, member_names) = path.split_first().ok_or_else(build_error)?;
    let column_index = (columns
        .iter()
        .position(|column| column.name == *column_name))
    .ok_or_else(build_error)?;
    let mut data_type = &columns[column_index].data_type;
    let mut member_indexes = Vec::new();
    for member_name in member_names {
        let Type::Struct(members) = data_type else {
            return Err(build_error());
        };
        let index = members.iter().position(|(name, _)| name == member_name);
        let index = index.ok_or_else(build_error)?;
        member_indexes.push(index);
        data_type = &members[index].1;
    }
    Ok(FilterField {
        path: path.to_vec(),
        column_index,
        member_indexes,
        data_type: data_type.clone(),
        constant_index: context
            .constant_names()
            .position(|name| name == column_name),
    })
}

/// Evaluates a predicate that names no column.
fn match_constant_predicate(predicate: &BoundPredicate) -> Result<RowMatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(1));
    let schema = Arc::new(arrow_schema::Schema::empty());
    let batch = RecordBatch::try_new_with_options(schema, Vec::new(), &options)?;
    Ok(if evaluate_batch(predicate, &batch)?.value(0) {
        RowMatch::All
    } else {
        RowMatch::None
    })
}

/// Returns one bit for each selected row of `slice`.
fn evaluate_batches(slice: FetchedSlice, conjuncts: &[&Conjunct]) -> Result<BooleanBuffer> {
    let mut mask = BooleanBufferBuilder::new(0);
    for batch in slice.into_batches()? {
        let batch = batch?;
        let mut batch_mask = BooleanBuffer::new_set(batch.num_rows());
        for conjunct in conjuncts {
            batch_mask = &batch_mask & &evaluate_batch(&conjunct.predicate, &batch)?;
        }
        mask.append_buffer(&batch_mask);
    }
    Ok(mask.finish())
}

/// Returns one bit for each row, which is set if the predicate is true rather than false or NULL.
fn evaluate_batch(predicate: &BoundPredicate, batch: &RecordBatch) -> Result<BooleanBuffer> {
    let result = predicate.evaluate(batch)?;
    Ok(match result.nulls() {
        Some(nulls) => result.values() & nulls.inner(),
        None => result.values().clone(),
    })
}

/// Applies `mask`, which has one bit for each selected row, to `rows`. `None` is all rows.
fn refine_rows(rows: Option<BooleanBuffer>, mask: BooleanBuffer) -> BooleanBuffer {
    match rows {
        Some(rows) => refine_selection(&rows, &mask),
        None => mask,
    }
}
