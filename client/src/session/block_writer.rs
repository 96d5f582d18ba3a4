//! Writes one block: coalesces rows, encodes them on the CPU pool, and queues them for the block's stream.

use std::future::ready;
use std::sync::Arc;

use arrow_array::RecordBatch;
use futures::FutureExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tunnel_codec::mapping::Mapping;
use tunnel_codec::{
    BatchCoalescer, BatchEncoding, EncodedBatch, Layout, RowGroup, encode_batches,
    estimate_batch_size,
};
use tunnel_proto::v1::{Block, BlockHeader};
use tunnel_runtime::cpu;
use tunnel_types::cast::{CastError, cast_value, measure_castable_rows};
use tunnel_types::limits::{MAX_BATCH_ROWS, MIB, TARGET_ROW_GROUP_BYTES};
use tunnel_types::text::TextFormat;
use tunnel_types::{
    BlockId, ColumnBuilder, Error, ErrorKind, Result, Value, bail, error, format_name, partition,
};

use super::block_stream::{BlockItem, BlockStream};
use super::options::BlockOptions;
use super::upload_context::UploadContext;

/// Records are converted to a batch once they reach either limit.
const MAX_BUFFERED_RECORDS: usize = 8192;
const MAX_BUFFERED_RECORD_BYTES: usize = 4 * MIB;

/// Writes one block of an [`UploadSession`](crate::UploadSession).
///
/// Rows are encoded and sent in the background, so a server's error may be returned by a later
/// call. A writer that is dropped before [`finish`](Self::finish) adds nothing to its session.
pub struct BlockWriter {
    context: Arc<UploadContext>,
    /// The layout of `context`, with or without a size budget.
    layout: Arc<Layout>,
    encoding: BatchEncoding,
    coalescer: BatchCoalescer,
    /// One for each column, or none while no record is buffered.
    column_builders: Vec<ColumnBuilder>,
    buffered_record_count: usize,
    queue: mpsc::Sender<BlockItem>,
    /// `None` once its result has been returned.
    stream_task: Option<AbortOnDropHandle<Result<Block>>>,
}

impl BlockWriter {
    pub(super) fn new(context: Arc<UploadContext>, id: BlockId, options: &BlockOptions) -> Self {
        let header = BlockHeader {
            session: context.id.into(),
            block: id.0,
            replace: options.replace,
            source: options.source.clone(),
        };
        let (queue, items) = mpsc::channel((cpu::get_thread_count() / 4).clamp(1, 3));
        let stream = BlockStream::new(header, items);
        let stream_task = tokio::spawn(stream.send_with_retry(context.transport.clone()));
        Self {
            coalescer: BatchCoalescer::new(&context.layout),
            layout: context.layout.clone(),
            context,
            encoding: options.encoding,
            column_builders: Vec::new(),
            buffered_record_count: 0,
            queue,
            stream_task: Some(AbortOnDropHandle::new(stream_task)),
        }
    }

    /// Adds a batch, whose columns are matched by name and converted exactly.
    ///
    /// # Errors
    ///
    /// `BadData` if a column or value does not fit the table, and `Limit` if a row is too large. The
    /// batch then adds no row, and the writer remains usable. Otherwise as for [`Self::finish`].
    pub async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        let destination = self.context.build_destination()?;
        let fields = batch.schema_ref().fields();
        let field_names: Vec<_> = fields.iter().map(|field| field.name().clone()).collect();
        let mapping = Arc::new(Mapping::by_name_for_session(
            &destination,
            &field_names,
            self.context.schema_mode,
        )?);
        let cast_rows_from = |start_row: usize| {
            let mapping = mapping.clone();
            let batch = batch.clone();
            cpu::spawn(move || cast_slice(&mapping, &batch, start_row))
        };
        let first_slice = cast_rows_from(0).await?;
        let first_row_count = first_slice.num_rows();
        // A large batch is cast twice, since no row may be written before all are known to fit.
        let mut start_row = first_row_count;
        while start_row < batch.num_rows() {
            start_row += cast_rows_from(start_row).await?.num_rows();
        }
        self.flush_records().await?;
        self.write_validated_batch(first_slice).await?;
        start_row = first_row_count;
        while start_row < batch.num_rows() {
            let slice = cast_rows_from(start_row).await?;
            start_row += slice.num_rows();
            self.write_validated_batch(slice).await?;
        }
        Ok(())
    }

    /// Adds one record, with a value for each of the session's [columns](crate::UploadSession::columns).
    ///
    /// # Errors
    ///
    /// `BadData` if the number of values is wrong, or one does not fit its column. The block is then
    /// unchanged, and the writer remains usable. Otherwise as for [`Self::finish`].
    pub async fn write_record<'a>(
        &mut self,
        record: impl IntoIterator<Item = Value<'a>>,
    ) -> Result<()> {
        let columns = self.context.layout.columns();
        let mut values: Vec<_> = record.into_iter().collect();
        if values.len() != columns.len() {
            bail!(
                BadData,
                "the record has {} values, but the session has {} columns",
                values.len(),
                columns.len()
            );
        }
        let key = self
            .context
            .upsert
            .as_ref()
            .map_or(&[][..], |spec| &spec.key);
        for (value, column) in values.iter_mut().zip(columns) {
            if *value == Value::Null && key.contains(&column.name) {
                bail!(
                    BadData,
                    "column {}: the value is NULL, but the column is part of the key",
                    format_name(&column.name)
                );
            }
            let is_partition = self.context.schema.is_partition_column(&column.name);
            *value = cast_value(std::mem::replace(value, Value::Null), &column.data_type)
                .and_then(|value| partition::validate_value(value, column, is_partition))
                .map_err(|reason| {
                    error!(
                        BadData,
                        "column {}: the value {reason}",
                        format_name(&column.name)
                    )
                })?;
        }
        if self.column_builders.is_empty() {
            self.column_builders = columns
                .iter()
                .map(|column| ColumnBuilder::new(&column.data_type))
                .collect();
        }
        for (builder, value) in self.column_builders.iter_mut().zip(&values) {
            builder.push(value);
        }
        self.buffered_record_count += 1;
        let buffered_bytes: usize = self
            .column_builders
            .iter()
            .map(ColumnBuilder::estimate_size_bytes)
            .sum();
        if self.buffered_record_count >= MAX_BUFFERED_RECORDS
            || buffered_bytes > MAX_BUFFERED_RECORD_BYTES
        {
            self.flush_records().await?;
        }
        Ok(())
    }

    /// Ends the block, and returns its receipt, which proves that the block is durable.
    ///
    /// # Errors
    ///
    /// - `Conflict` if the block was already written with other rows, and [`BlockOptions::replace`] is not set.
    /// - `Closed` if the session has ended, or an earlier call returned the stream's error.
    /// - `Limit` if a row or the block exceeds a limit.
    pub async fn finish(self) -> Result<Block> {
        self.close().await?.await
    }

    /// Encodes the rest of the block with a [size budget](Layout::with_size_budget).
    pub(crate) fn enable_size_budget(&mut self) {
        if !self.layout.has_size_budget() {
            self.layout = self.layout.with_size_budget();
        }
    }

    /// Adds a batch that already has exactly the session's Arrow schema.
    pub(crate) async fn write_validated_batch(&mut self, batch: RecordBatch) -> Result<()> {
        for batches in self.coalescer.push(batch) {
            self.enqueue_batches(batches).await?;
        }
        Ok(())
    }

    /// Adds a row group without re-encoding it.
    pub(crate) async fn write_row_group(&mut self, row_group: RowGroup) -> Result<()> {
        self.flush_coalescer().await?;
        let batches = vec![EncodedBatch::RowGroup(row_group)];
        self.enqueue_item(|| BlockItem::Batches(ready(Ok(batches)).boxed()))
            .await
    }

    /// Queues all remaining rows. The returned receipt can be awaited while the next block is written.
    pub(crate) async fn close(
        mut self,
    ) -> Result<impl Future<Output = Result<Block>> + Send + use<>> {
        self.flush_records().await?;
        self.flush_coalescer().await?;
        self.enqueue_item(|| BlockItem::End).await?;
        Ok(async move { self.wait_for_receipt().await })
    }

    async fn flush_records(&mut self) -> Result<()> {
        if std::mem::take(&mut self.buffered_record_count) == 0 {
            return Ok(());
        }
        let arrays = self
            .column_builders
            .drain(..)
            .map(ColumnBuilder::finish)
            .collect::<Result<_>>()?;
        let batch = RecordBatch::try_new(self.context.layout.arrow_schema().clone(), arrays)
            .map_err(|cause| {
                Error::from_source(
                    ErrorKind::Internal,
                    "cannot build a batch of records",
                    cause,
                )
            })?;
        self.write_validated_batch(batch).await
    }

    async fn flush_coalescer(&mut self) -> Result<()> {
        let batches = self.coalescer.take_buffered();
        self.enqueue_batches(batches).await
    }

    async fn enqueue_batches(&mut self, batches: Vec<RecordBatch>) -> Result<()> {
        if batches.is_empty() {
            return Ok(());
        }
        let layout = self.layout.clone();
        let encoding = self.encoding;
        let has_oversized_row = batches.iter().any(|batch| {
            batch.num_rows() == 1 && estimate_batch_size(batch) > TARGET_ROW_GROUP_BYTES
        });
        let start_encoding = || cpu::spawn(move || encode_batches(&layout, batches, encoding));
        if has_oversized_row {
            // Wait here, so that the caller cannot build the next such row in the meantime.
            let result = start_encoding().await;
            return self
                .enqueue_item(|| BlockItem::Batches(ready(result).boxed()))
                .await;
        }
        self.enqueue_item(|| BlockItem::Batches(start_encoding().boxed()))
            .await
    }

    /// Calls `create_item`, which may start work, only once the queue has capacity for it.
    async fn enqueue_item(&mut self, create_item: impl FnOnce() -> BlockItem) -> Result<()> {
        let result = self
            .queue
            .reserve()
            .await
            .map(|permit| permit.send(create_item()));
        if result.is_err() {
            // The stream has stopped, so return its error.
            self.wait_for_receipt().await?;
        }
        Ok(())
    }

    async fn wait_for_receipt(&mut self) -> Result<Block> {
        let Some(stream_task) = self.stream_task.take() else {
            bail!(
                Closed,
                "the block has failed; write it again from its start"
            );
        };
        stream_task.await.map_err(|cause| {
            Error::from_source(ErrorKind::Internal, "the block's stream failed", cause)
        })?
    }
}

/// Converts as many rows from `start_row` as fit in memory at once, which is at least one.
pub(crate) fn cast_slice(
    mapping: &Mapping,
    batch: &RecordBatch,
    start_row: usize,
) -> Result<RecordBatch> {
    let add_row_context = |cast_error: CastError| match cast_error.row {
        Some(row) => cast_error
            .error
            .with_context(format_args!("row {} of the batch", start_row + row)),
        None => cast_error.error,
    };
    let rest = batch.slice(
        start_row,
        (batch.num_rows() - start_row).min(MAX_BATCH_ROWS),
    );
    let rows = measure_castable_rows(&rest, 0).map_err(add_row_context)?;
    mapping
        .cast_batch(&rest.slice(0, rows.row_count), &TextFormat::default())
        .map_err(add_row_context)
}
