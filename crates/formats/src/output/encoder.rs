//! Converts fetched batches to segments in the output format. Its methods run on the CPU pool.

use std::io::Write;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_ipc::writer::{DictionaryTracker, IpcDataGenerator, IpcWriteOptions};
use bytes::Bytes;
use flate2::write::GzEncoder;
use tunnel_codec::{self as codec, EncodedBatch, FileBuilder, Layout, RowGroup, RowGroupPart};
use tunnel_types::{Error, PartitionValues, Result, Value, bail, partition};

use super::error::to_internal_error;
use super::file::OutputFile;
use super::framing::{ARROW_FILE_PREFIX, Framing, build_schema_message};
use super::options::OutputOptions;
use super::segment::{EncodedSegment, SegmentBody, serialize_ipc_message};
use super::task::{EncodeTask, Tasks, plan_columnar_tasks, plan_text_tasks};
use super::text::TextFormatter;
use super::workbook::{MAX_BUFFERED_BYTES, WorkbookSettings, WorkbookWriter};
use crate::format::{Compression, Format};
use crate::text_options::TextOptions;

const ZSTD_LEVEL: i32 = 3;
const GZIP_LEVEL: u32 = 4;

enum FormatEncoder {
    Text(Box<TextFormatter>),
    Parquet,
    ArrowFile,
    ArrowStream,
    Workbook(Arc<WorkbookSettings>),
}

/// Converts fetched batches to segments in the output format.
pub struct SegmentEncoder {
    options: OutputOptions,
    format_encoder: FormatEncoder,
    fetched_layout: Arc<Layout>,
    /// A prefix of the fetched columns. The rest are partition columns that only name directories.
    output_layout: Arc<Layout>,
    max_segment_bytes: u64,
}

impl SegmentEncoder {
    /// Creates an encoder that writes the first `output_column_count` columns of `fetched_layout`.
    ///
    /// # Errors
    ///
    /// `BadData` if quoting is off and a column name cannot be written in the header; `Invalid`
    /// if the format cannot be written, or Excel does not allow the name of the sheet.
    pub fn new(
        options: OutputOptions,
        text_options: &TextOptions,
        fetched_layout: Arc<Layout>,
        output_column_count: usize,
    ) -> Result<Self> {
        let format = options.format;
        let output_layout =
            Layout::new(fetched_layout.columns()[..output_column_count].into(), &[])?;
        let format_encoder = match format {
            Format::Csv | Format::Tsv | Format::Text | Format::JsonLines => {
                let columns = output_layout.columns().into();
                FormatEncoder::Text(TextFormatter::new(format, text_options, columns)?.into())
            }
            Format::Parquet => FormatEncoder::Parquet,
            Format::Arrow => FormatEncoder::ArrowFile,
            Format::ArrowStream => FormatEncoder::ArrowStream,
            Format::Xlsx => {
                let settings = WorkbookSettings::new(text_options, output_layout.columns())?;
                FormatEncoder::Workbook(settings.into())
            }
            Format::Avro => bail!(
                Invalid,
                "Tunnel reads Avro, but does not write it; choose another `format`"
            ),
        };
        let max_segment_bytes = match options.max_file_bytes {
            None => u64::MAX,
            Some(max_file_bytes) if format.is_text() || format == Format::Xlsx => {
                max_file_bytes / 8
            }
            Some(max_file_bytes) => max_file_bytes.saturating_mul(3) / 4,
        };
        Ok(Self {
            options,
            format_encoder,
            fetched_layout,
            output_layout,
            max_segment_bytes,
        })
    }

    pub(super) fn options(&self) -> &OutputOptions {
        &self.options
    }

    /// Checks that the output can hold `row_count` rows, before any is fetched.
    ///
    /// # Errors
    ///
    /// `Limit` if the output is one workbook, and a sheet has fewer rows.
    pub fn validate_row_count(&self, row_count: u64) -> Result<()> {
        if let FormatEncoder::Workbook(settings) = &self.format_encoder
            && !self.options.is_directory
            && !self.fits_one_file(row_count)
        {
            bail!(
                Limit,
                "the download has {row_count} rows, but a sheet holds {}; write to a directory with \
                 `format=xlsx` to get several workbooks, or select fewer rows",
                settings.max_row_count()
            );
        }
        Ok(())
    }

    /// Describes the values that the format could not hold as their type, once all rows are written.
    pub fn list_notices(&self) -> Vec<String> {
        match &self.format_encoder {
            FormatEncoder::Workbook(settings) => settings.list_notices(),
            _ => Vec::new(),
        }
    }

    pub(super) fn fits_one_file(&self, row_count: u64) -> bool {
        match &self.format_encoder {
            FormatEncoder::Workbook(settings) => row_count <= settings.max_row_count(),
            _ => true,
        }
    }

    /// Returns the initial state of the output's file number `file_index`.
    pub(super) fn create_file(
        &self,
        file_index: usize,
        partition_values: &PartitionValues,
    ) -> Result<OutputFile> {
        let name = if self.options.is_directory {
            let columns = self.fetched_layout.columns();
            let indexes = self.fetched_layout.partition_indexes().iter();
            let column_names: Vec<_> = indexes.map(|&index| columns[index].name.clone()).collect();
            let directory = partition::format_directory_path(&column_names, partition_values)?;
            directory + &self.options.format_file_name(file_index)
        } else {
            String::new()
        };
        let max_footer_bytes = match self.format_encoder {
            FormatEncoder::Text(_) => 0,
            FormatEncoder::Workbook(_) => MAX_BUFFERED_BYTES,
            _ => 256 + 200 * self.output_layout.leaves().len() as u64,
        };
        let (framing, header) = self.create_framing()?;
        Ok(OutputFile::new(
            name,
            partition_values.clone(),
            framing,
            header,
            max_footer_bytes,
        ))
    }

    /// Returns a new file's framing and header.
    fn create_framing(&self) -> Result<(Framing, Bytes)> {
        let schema = self.output_layout.arrow_schema();
        Ok(match &self.format_encoder {
            FormatEncoder::Text(formatter) => (
                Framing::Text,
                self.compress_text(formatter.header().into())?,
            ),
            FormatEncoder::Parquet => {
                let builder = FileBuilder::new(self.output_layout.clone());
                (Framing::Parquet(builder), Bytes::new())
            }
            FormatEncoder::ArrowFile => {
                let framing = Framing::ArrowFile {
                    schema: schema.clone(),
                    blocks: Vec::new(),
                };
                let header = [ARROW_FILE_PREFIX, &build_schema_message(schema)?].concat();
                (framing, header.into())
            }
            FormatEncoder::ArrowStream => (Framing::ArrowStream, build_schema_message(schema)?),
            FormatEncoder::Workbook(settings) => {
                let writer = WorkbookWriter::new(settings.clone())?;
                (Framing::Workbook(writer.into()), Bytes::new())
            }
        })
    }

    pub(super) fn get_output_column_count(&self) -> usize {
        self.output_layout.columns().len()
    }

    /// Splits a row group into parts of about `target_bytes`, and returns them with its partition
    /// values. Returns `None` if it must be decoded in full, as for any format but text.
    pub(super) fn split_row_group(
        &self,
        row_group: &RowGroup,
        target_bytes: usize,
    ) -> Result<Option<(Vec<RowGroupPart>, PartitionValues)>> {
        if !self.options.format.is_text() {
            return Ok(None);
        }
        let layout = &self.fetched_layout;
        let column_count = self.get_output_column_count();
        let Some(parts) =
            RowGroupPart::split_row_group(layout, row_group, column_count, target_bytes)?
        else {
            return Ok(None);
        };
        let partition_values = self.format_partition_values(|position, index| {
            let value = row_group.partition_values[position].as_deref();
            partition::build_single_row_array(value, &layout.columns()[index])
        })?;
        Ok(Some((parts, partition_values)))
    }

    /// Decodes a result of [`Self::split_row_group`], as [`Self::decode_batch`] does a batch.
    pub(super) fn decode_part(&self, part: &RowGroupPart) -> Result<Vec<(usize, ArrayRef)>> {
        let FormatEncoder::Text(formatter) = &self.format_encoder else {
            bail!(
                Internal,
                "a row group was split for a format that is not text"
            );
        };
        part.decode(|index, array| formatter.prepare_column(index, array))
    }

    /// Returns the values that name a directory, if the output has any. `get_array` returns a
    /// partition column's array, given its position among those columns and its index among all.
    fn format_partition_values(
        &self,
        get_array: impl Fn(usize, usize) -> Result<ArrayRef>,
    ) -> Result<PartitionValues> {
        let mut partition_values = Vec::new();
        if self.options.is_directory {
            for (position, &index) in self.fetched_layout.partition_indexes().iter().enumerate() {
                let column = &self.fetched_layout.columns()[index];
                let array = get_array(position, index)?;
                let value = Value::from_array(&array, 0, &column.data_type);
                partition_values.push(partition::format_value(&value, column)?);
            }
        }
        Ok(partition_values)
    }

    /// Decodes consecutive batches into tasks. Dictionaries are expanded lazily, to bound memory.
    pub(super) fn plan_tasks(&self, encoded_batches: &[EncodedBatch]) -> Result<Tasks> {
        if let [EncodedBatch::RowGroup(row_group)] = encoded_batches
            && self.options.format == Format::Parquet
            && (row_group.size_bytes() as u64) < self.max_segment_bytes
        {
            let partition_values = if self.options.is_directory {
                row_group.partition_values.clone()
            } else {
                Vec::new()
            };
            let task =
                EncodeTask::Passthrough(self.project_row_group(row_group)?, partition_values);
            return Ok(Box::new(std::iter::once(Ok(task))));
        }

        let mut runs: Vec<(PartitionValues, Vec<RecordBatch>)> = Vec::new();
        for encoded_batch in encoded_batches.iter().filter(|batch| batch.row_count() > 0) {
            let (partition_values, batch) = self.decode_batch(encoded_batch)?;
            match runs.last_mut() {
                Some((run_values, batches)) if *run_values == partition_values => {
                    batches.push(batch)
                }
                _ => runs.push((partition_values, vec![batch])),
            }
        }
        let is_row_oriented = matches!(
            self.format_encoder,
            FormatEncoder::Text(_) | FormatEncoder::Workbook(_)
        );
        let schema = self.output_layout.arrow_schema().clone();
        let tasks = runs
            .into_iter()
            .flat_map(move |(partition_values, batches)| {
                if is_row_oriented {
                    plan_text_tasks(batches, partition_values)
                } else {
                    plan_columnar_tasks(batches, partition_values, schema.clone())
                }
            });
        Ok(Box::new(tasks))
    }

    /// Returns a batch's partition values and its output columns.
    fn decode_batch(&self, encoded_batch: &EncodedBatch) -> Result<(PartitionValues, RecordBatch)> {
        let layout = &self.fetched_layout;
        let batch = match encoded_batch {
            EncodedBatch::RowGroup(row_group) if self.options.format.is_text() => {
                codec::decode_row_group_with_dictionaries(layout, row_group)?
            }
            _ => codec::decode_batch(layout, encoded_batch)?,
        };
        let partition_values =
            self.format_partition_values(|_, index| Ok(batch.column(index).clone()))?;
        let output_indexes: Vec<_> = (0..self.output_layout.columns().len()).collect();
        let mut batch = batch.project(&output_indexes).map_err(to_internal_error)?;
        if let FormatEncoder::Text(formatter) = &self.format_encoder {
            batch = formatter.prepare_batch(&batch)?;
        }
        Ok((partition_values, batch))
    }

    /// Selects a row group's output columns. Only partition columns, which have no chunks, are encoded.
    fn project_row_group(&self, row_group: &RowGroup) -> Result<RowGroup> {
        codec::validate_row_group_shape(&self.fetched_layout, row_group)?;
        let row_count = row_group.row_count;
        let mut stored_columns = self.fetched_layout.stored_columns().iter().peekable();
        let mut partition_values = row_group.partition_values.iter();
        let mut chunks = Vec::new();
        for (index, column) in self.output_layout.columns().iter().enumerate() {
            if let Some(stored) = stored_columns.next_if(|stored| stored.column_index == index) {
                chunks.extend_from_slice(&row_group.chunks[stored.leaf_range.clone()]);
            } else {
                let value = partition_values.next().and_then(Option::as_deref);
                let array = partition::build_constant_array(value, column, row_count)?;
                chunks.extend(codec::encode_column(&self.output_layout, index, &[&array])?);
            }
        }
        Ok(RowGroup {
            row_count,
            partition_values: Vec::new(),
            chunks,
        })
    }

    /// Encodes a task as segments of at most `max_segment_bytes`, or else of one row.
    pub(super) fn encode_task(&self, task: EncodeTask) -> Result<Vec<EncodedSegment>> {
        let (batches, partition_values) = match task {
            EncodeTask::Passthrough(row_group, partition_values) => {
                let row_count = row_group.row_count;
                let body = SegmentBody::RowGroup(row_group);
                return Ok(vec![self.build_segment(
                    body,
                    row_count,
                    partition_values,
                )?]);
            }
            EncodeTask::Batches(batches, partition_values) => (batches, partition_values),
        };
        let body = self.encode_body(&batches)?;
        let row_count: usize = batches.iter().map(RecordBatch::num_rows).sum();
        if body.size_bytes() <= self.max_segment_bytes || row_count == 1 {
            return Ok(vec![self.build_segment(
                body,
                row_count,
                partition_values,
            )?]);
        }
        // Aim at 7/8 of the limit, so that few slices need a second split.
        let slice_rows = row_count as u64 * self.max_segment_bytes / body.size_bytes() * 7 / 8;
        let slice_rows = slice_rows.max(1) as usize;
        let mut segments = Vec::new();
        for slice in codec::split_batch(concat_batches(&batches)?, slice_rows, usize::MAX) {
            let task = EncodeTask::Batches(vec![slice], partition_values.clone());
            segments.extend(self.encode_task(task)?);
        }
        Ok(segments)
    }

    fn encode_body(&self, batches: &[RecordBatch]) -> Result<SegmentBody> {
        match &self.format_encoder {
            FormatEncoder::Text(formatter) => {
                // A text task has exactly one batch.
                let text = formatter.format_batch(&batches[0])?;
                self.compress_text(text).map(SegmentBody::Text)
            }
            FormatEncoder::Parquet => {
                codec::encode_row_group(&self.output_layout, batches, Vec::new())
                    .map(SegmentBody::RowGroup)
            }
            FormatEncoder::ArrowFile | FormatEncoder::ArrowStream => {
                encode_ipc_body(&concat_batches(batches)?)
            }
            FormatEncoder::Workbook(_) => concat_batches(batches).map(SegmentBody::SheetRows),
        }
    }

    fn build_segment(
        &self,
        mut body: SegmentBody,
        row_count: usize,
        partition_values: PartitionValues,
    ) -> Result<EncodedSegment> {
        if let SegmentBody::RowGroup(row_group) = &mut body {
            codec::compute_missing_statistics(&self.output_layout, row_group)?;
        }
        Ok(EncodedSegment {
            row_count,
            partition_values,
            crc: body.compute_crc(),
            body,
        })
    }

    /// Returns one gzip member or zstd frame, so that segments can be compressed in parallel.
    fn compress_text(&self, text: Vec<u8>) -> Result<Bytes> {
        let compressed = match self.options.compression {
            None => Ok(text),
            Some(Compression::Bzip2 | Compression::Xz | Compression::Zip) => bail!(
                Invalid,
                "Tunnel reads bzip2, xz and zip, but does not write them; end the name in .gz or .zst"
            ),
            Some(Compression::Zstd) => zstd::bulk::compress(&text, ZSTD_LEVEL),
            Some(Compression::Gzip) => {
                let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::new(GZIP_LEVEL));
                encoder.write_all(&text).and_then(|()| encoder.finish())
            }
        };
        compressed
            .map(Bytes::from)
            .map_err(|cause| Error::io("cannot compress the output", cause))
    }
}

fn concat_batches(batches: &[RecordBatch]) -> Result<RecordBatch> {
    arrow_select::concat::concat_batches(batches[0].schema_ref(), batches)
        .map_err(to_internal_error)
}

fn encode_ipc_body(batch: &RecordBatch) -> Result<SegmentBody> {
    let mut tracker = DictionaryTracker::new(false);
    let (_, message) = IpcDataGenerator::default()
        .encode(
            batch,
            &mut tracker,
            &IpcWriteOptions::default(),
            &mut Default::default(),
        )
        .map_err(to_internal_error)?;
    let (bytes, metadata_bytes) = serialize_ipc_message(message)?;
    Ok(SegmentBody::IpcMessage {
        bytes,
        metadata_bytes,
    })
}
