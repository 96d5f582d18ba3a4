//! Reads selected rows of one row group. Stored chunks pass through where possible, and all else is
//! decoded lazily, in batches of bounded size.

use std::iter;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions, new_null_array};
use arrow_buffer::BooleanBuffer;
use arrow_schema::SchemaRef;
use arrow_select::filter::filter_record_batch;
use bytes::Bytes;
use parquet::arrow::ProjectionMask;
use tunnel_codec::{
    BatchCoalescer, Chunk, CompressionCodec, Layout, RowGroup, decode_columns, decode_row_group,
    encode_column, encode_row_group, expand_dictionaries_with_limit, external_parquet,
    select_rows_with_arrays, verify_stored_row_group,
};
use tunnel_runtime::cpu;
use tunnel_types::limits::TARGET_ROW_GROUP_ROWS;
use tunnel_types::partition::build_constant_array;
use tunnel_types::{Column, PartitionValues, Result, bail};

use super::byte_ranges::FetchedRanges;
use super::reader::{DataFileReader, classify_read_error};
use super::row_selection::RowSelection;
use super::slice_request::{ColumnSource, MAX_BATCH_BYTES, SliceRequest};

/// The batch size for decoding a row group with the `parquet` crate.
const EXTERNAL_BATCH_ROWS: usize = TARGET_ROW_GROUP_ROWS / 4;

/// A lazy sequence whose items are CPU-bound to produce. It must not be advanced after an error.
pub type SliceIterator<T> = Box<dyn Iterator<Item = Result<T>> + Send>;

/// The stored chunks of a slice, not yet verified or decoded. Its methods belong on the CPU pool.
pub struct FetchedSlice {
    request: Arc<SliceRequest>,
    selection: RowSelection,
    ranges: FetchedRanges,
}

impl FetchedSlice {
    pub(crate) async fn fetch(request: SliceRequest, selection: RowSelection) -> Result<Self> {
        let reader = &request.reader;
        let ranges = reader
            .fetch_chunks(request.row_group_index, &request.list_leaves())
            .await
            .map_err(|cause| classify_read_error(&reader.url(), cause))?;
        Ok(Self {
            request: request.into(),
            selection,
            ranges,
        })
    }

    /// Returns the rows as row groups. If all rows of a row group are selected, each chunk that has
    /// its column's type is returned as stored, unless the row group is very large.
    ///
    /// # Errors
    ///
    /// The result or an item is `Damaged` if the file is corrupt, and `Unsupported` if another engine
    /// stored a value that does not fit its column.
    pub fn into_row_groups(self) -> Result<SliceIterator<RowGroup>> {
        let request = &self.request;
        run_classified(&request.reader, || {
            if let Some(row_group) = self.build_single_row_group()? {
                return Ok(Box::new(iter::once(Ok(row_group))) as SliceIterator<_>);
            }
            self.verify_checksums()?;
            let stored_indexes = (0..request.sources.len()).collect();
            let row_groups = encode_batches(
                request.layout.clone(),
                request.partition_values.clone(),
                self.decode_and_cast(stored_indexes)?,
            );
            Ok(classify_errors(request.reader.clone(), row_groups))
        })
    }

    /// Returns the rows as batches of the layout's Arrow schema, each of at most 4 MiB or of one row.
    ///
    /// # Errors
    ///
    /// Those of [`Self::into_row_groups`].
    pub fn into_batches(self) -> Result<SliceIterator<RecordBatch>> {
        let request = self.request.clone();
        let reader = request.reader.clone();
        let schema = request.layout.arrow_schema().clone();
        let split_batch = move |batch| -> SliceIterator<_> {
            let batches = expand_dictionaries_with_limit(batch, schema.clone(), MAX_BATCH_BYTES);
            Box::new(batches)
        };
        let batches = run_classified(&reader, || {
            if request.is_native() {
                return Ok(split_batch(self.decode_native_rows()?));
            }
            self.verify_checksums()?;
            let stored_batches = self.decode_and_cast((0..request.sources.len()).collect())?;
            Ok(Box::new(stored_batches.flat_map(move |batch| {
                match batch.and_then(|batch| insert_partition_columns(&request, &batch)) {
                    Ok(batch) => split_batch(batch),
                    Err(error) => Box::new(iter::once(Err(error))),
                }
            })))
        })?;
        Ok(classify_errors(reader, batches))
    }

    /// Returns the whole row group, whatever is selected, if Tunnel wrote it with the layout's types.
    pub(crate) fn build_native_row_group(&self) -> Result<Option<RowGroup>> {
        let assemble = || run_classified(&self.request.reader, || self.assemble_row_group());
        self.request.is_native().then(assemble).transpose()
    }

    /// Returns the selected rows, provided that every stored chunk can pass through.
    pub(crate) fn build_stored_row_group(&self) -> Result<Option<RowGroup>> {
        if self.request.has_cast_column() {
            return Ok(None);
        }
        run_classified(&self.request.reader, || self.build_single_row_group())
    }

    /// Returns one bit for each row of the row group, or `None` if all are selected.
    pub(crate) fn build_selection_bitmap(&self) -> Option<BooleanBuffer> {
        self.selection.to_bitmap(self.request.row_count())
    }

    /// Returns the selected rows as one row group, or `None` if they must be decoded in steps.
    fn build_single_row_group(&self) -> Result<Option<RowGroup>> {
        let request = &self.request;
        let assemble_selected_rows = || {
            let row_group = self.assemble_row_group()?;
            match self.build_selection_bitmap() {
                Some(bitmap) => {
                    let arrays = Vec::from_iter(request.decoded_arrays.iter().map(Option::as_ref));
                    select_rows_with_arrays(&request.layout, &row_group, &bitmap, &arrays)
                }
                None => Ok(row_group),
            }
        };
        if request.is_native() {
            return assemble_selected_rows().map(Some);
        }
        // The `parquet` crate skips the pages outside a short span, and casts only selected rows.
        let selects_most_pages = if request.has_cast_column() {
            self.selection.is_whole(request.row_count())
        } else {
            self.selection.span.len() > request.row_count() / 2
        };
        if !selects_most_pages || !request.is_assembly_worthwhile() {
            return Ok(None);
        }
        if request.reader.has_checksums() {
            return assemble_selected_rows().map(Some);
        }
        // Another writer's chunks pass through only if the decoder of every client accepts them.
        // Otherwise the `parquet` crate, which is more lenient, reads them or reports the error.
        let verified_row_group = cpu::catch_panic(|| {
            let mut row_group = assemble_selected_rows()?;
            verify_stored_row_group(&request.layout, &mut row_group)?;
            Ok(row_group)
        });
        Ok(verified_row_group.ok())
    }

    /// Builds the whole row group. If a column must be cast, all rows must be selected. The
    /// chunk of a column that is already decoded is empty.
    fn assemble_row_group(&self) -> Result<RowGroup> {
        let request = &self.request;
        let layout = &request.layout;
        let mut chunks = Vec::with_capacity(layout.leaves().len());
        for (stored_index, source) in request.sources.iter().enumerate() {
            let arrays = match source {
                _ if request.is_decoded(stored_index) => {
                    chunks.push(Chunk::new(CompressionCodec::Uncompressed, Bytes::new()));
                    continue;
                }
                ColumnSource::Passthrough(_, leaves) => {
                    for &(leaf_index, codec) in leaves {
                        let chunk = self.extract_chunk(leaf_index)?;
                        chunks.push(Chunk { codec, ..chunk });
                    }
                    continue;
                }
                ColumnSource::Constant(value) => {
                    let column = get_stored_column(layout, stored_index);
                    vec![build_constant(value, column, request.row_count())?]
                }
                ColumnSource::Cast(field) => {
                    for leaf_index in field.leaf_range.clone() {
                        self.extract_chunk(leaf_index)?;
                    }
                    let batches = self.decode_and_cast(vec![stored_index])?;
                    let arrays = batches.map(|batch| Ok(batch?.column(0).clone()));
                    arrays.collect::<Result<_>>()?
                }
            };
            chunks.extend(encode_column(
                layout,
                stored_index,
                &Vec::from_iter(&arrays),
            )?);
        }
        Ok(RowGroup {
            row_count: request.row_count(),
            partition_values: request.partition_values.clone(),
            chunks,
        })
    }

    fn extract_chunk(&self, leaf_index: usize) -> Result<Chunk> {
        let request = &self.request;
        request
            .reader
            .extract_chunk(&self.ranges, request.row_group_index, leaf_index)
    }

    fn verify_checksums(&self) -> Result<()> {
        if self.request.reader.has_checksums() {
            for leaf_index in self.request.list_leaves() {
                self.extract_chunk(leaf_index)?;
            }
        }
        Ok(())
    }

    /// Decodes the selected rows of a native row group, and keeps their dictionaries.
    fn decode_native_rows(&self) -> Result<RecordBatch> {
        let request = &self.request;
        let layout = &request.layout;
        let row_group = self.assemble_row_group()?;
        let span = &self.selection.span;
        if self.selection.mask.is_none() && request.decoded_arrays.is_empty() {
            return Ok(decode_row_group(layout, &row_group)?.slice(span.start, span.len()));
        }
        let mut arrays = vec![None; layout.columns().len()];
        for (column, array) in iter::zip(layout.stored_columns(), &request.decoded_arrays) {
            arrays[column.column_index] = array.clone();
        }
        let column_indexes = Vec::from_iter((0..arrays.len()).filter(|&i| arrays[i].is_none()));
        let bitmap = self.build_selection_bitmap();
        let batch = decode_columns(layout, &row_group, &column_indexes, bitmap.as_ref())?;
        if column_indexes.len() == arrays.len() {
            return Ok(batch);
        }
        for (column_index, array) in iter::zip(column_indexes, batch.columns()) {
            arrays[column_index] = Some(array.clone());
        }
        let columns = iter::zip(layout.columns(), arrays.into_iter().flatten());
        let columns = columns.map(|(column, array)| (&column.name, array, true));
        Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
    }

    /// Decodes the selected rows of some stored columns with the `parquet` crate, and casts them to
    /// the layout's types.
    fn decode_and_cast(&self, stored_indexes: Vec<usize>) -> Result<SliceIterator<RecordBatch>> {
        let caster = BatchCaster::new(self.request.clone(), stored_indexes)?;
        let metadata = self.request.reader.arrow_metadata();
        let row_group_index = self.request.row_group_index;
        let RowSelection { span, mask } = self.selection.clone();
        let mut stored_batches = external_parquet::read_rows(
            self.ranges.clone(),
            metadata,
            row_group_index,
            span.clone(),
            ProjectionMask::roots(metadata.parquet_schema(), caster.field_indexes.clone()),
            EXTERNAL_BATCH_ROWS,
            None,
        )?;
        let mut row_count = 0;
        let mut read_batch = move || {
            while let Some(mut batch) = stored_batches.next().transpose()? {
                let first_row = row_count;
                row_count += batch.num_rows();
                if let Some(mask) = &mask {
                    let batch_mask = mask.slice(first_row, batch.num_rows());
                    batch = filter_record_batch(&batch, &BooleanArray::new(batch_mask, None))?;
                }
                if batch.num_rows() > 0 {
                    return caster.cast_batch(&batch).map(Some);
                }
            }
            if row_count != span.len() {
                bail!(
                    Damaged,
                    "row group {row_group_index} has fewer rows than its footer declares: read {row_count}, expected {}",
                    span.len()
                );
            }
            Ok(None)
        };
        Ok(Box::new(iter::from_fn(move || read_batch().transpose())))
    }
}

/// Converts the batches of the `parquet` crate to some stored columns of a layout.
struct BatchCaster {
    request: Arc<SliceRequest>,
    stored_indexes: Vec<usize>,
    /// The file's top-level fields that the input batches have, in ascending order.
    field_indexes: Vec<usize>,
    output_schema: SchemaRef,
}

impl BatchCaster {
    fn new(request: Arc<SliceRequest>, stored_indexes: Vec<usize>) -> Result<Self> {
        let mut field_indexes = Vec::new();
        let mut column_indexes = Vec::new();
        for &stored_index in &stored_indexes {
            let field = request.sources[stored_index].field();
            field_indexes.extend(field.map(|field| field.field_index));
            column_indexes.push(request.layout.stored_columns()[stored_index].column_index);
        }
        field_indexes.sort_unstable();
        field_indexes.dedup();
        let output_schema = request.layout.arrow_schema().project(&column_indexes)?;
        Ok(Self {
            request,
            stored_indexes,
            field_indexes,
            output_schema: output_schema.into(),
        })
    }

    fn cast_batch(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let request = &self.request;
        let cast_column = |&stored_index: &usize| {
            let column = get_stored_column(&request.layout, stored_index);
            match &request.sources[stored_index] {
                ColumnSource::Constant(value) => build_constant(value, column, batch.num_rows()),
                ColumnSource::Passthrough(field, _) | ColumnSource::Cast(field) => {
                    let batch_index = self
                        .field_indexes
                        .partition_point(|&index| index < field.field_index);
                    request
                        .reader
                        .cast_array(batch.column(batch_index), field, column)
                }
            }
        };
        let arrays = self.stored_indexes.iter().map(cast_column);
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(
            self.output_schema.clone(),
            arrays.collect::<Result<_>>()?,
            &options,
        )?)
    }
}

fn get_stored_column(layout: &Layout, stored_index: usize) -> &Column {
    &layout.columns()[layout.stored_columns()[stored_index].column_index]
}

fn build_constant(value: &Option<String>, column: &Column, row_count: usize) -> Result<ArrayRef> {
    match value {
        Some(text) => build_constant_array(Some(text), &column.without_length_limits(), row_count),
        None => Ok(new_null_array(&column.data_type.to_arrow(), row_count)),
    }
}

/// Completes a batch of the stored columns of the request's layout.
fn insert_partition_columns(request: &SliceRequest, batch: &RecordBatch) -> Result<RecordBatch> {
    let layout = &request.layout;
    let mut arrays = batch.columns().to_vec();
    for (value, &column_index) in iter::zip(&request.partition_values, layout.partition_indexes()) {
        let array = build_constant(value, &layout.columns()[column_index], batch.num_rows())?;
        arrays.insert(column_index, array);
    }
    Ok(RecordBatch::try_new(layout.arrow_schema().clone(), arrays)?)
}

/// Encodes `batches`, which have the stored columns of `layout`, as row groups of one partition.
fn encode_batches(
    layout: Arc<Layout>,
    partition_values: PartitionValues,
    batches: SliceIterator<RecordBatch>,
) -> SliceIterator<RowGroup> {
    let mut batches = batches.fuse();
    let mut coalescer = BatchCoalescer::for_single_partition();
    let mut completed_groups = Vec::new().into_iter();
    let mut encode_next = move || -> Result<Option<RowGroup>> {
        let group = loop {
            if let Some(group) = completed_groups.next() {
                break group;
            }
            match batches.next() {
                Some(batch) => completed_groups = coalescer.push(batch?).into_iter(),
                None => break coalescer.take_buffered(),
            }
        };
        (!group.is_empty())
            .then(|| encode_row_group(&layout, &group, partition_values.clone()))
            .transpose()
    };
    Box::new(iter::from_fn(move || encode_next().transpose()))
}

/// Runs `work`, and reports a decoding error or a panic as damage to the file.
pub(crate) fn run_classified<T>(
    reader: &DataFileReader,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    cpu::catch_panic(work).map_err(|cause| classify_read_error(&reader.url(), cause))
}

fn classify_errors<T: 'static>(
    reader: Arc<DataFileReader>,
    mut items: SliceIterator<T>,
) -> SliceIterator<T> {
    Box::new(iter::from_fn(move || {
        run_classified(&reader, || items.next().transpose()).transpose()
    }))
}
