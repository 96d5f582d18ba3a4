//! From sources to blocks: one thread splits the input into tasks, the CPU pool parses them, and
//! their rows are written in input order.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow_array::RecordBatch;
use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tunnel_codec::estimate_batch_size;
use tunnel_codec::mapping::Destination;
use tunnel_formats::input::{ContentHash, ParseOutput, ParseTask, ReadContext, Source};
use tunnel_proto::v1::Block;
use tunnel_runtime::progress::{Progress, ProgressEvent};
use tunnel_runtime::{cpu, run_blocking};
use tunnel_types::{BlockId, Result, bail, error};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::bad_records::BadRecordWriter;
use super::block_plan::BlockPlan;
use super::date_order::{compare_with_first_date, is_order_inferred, observe_dates};
use crate::session::{BlockOptions, BlockWriter, UploadSession};

/// The memory limit for tasks that are being parsed or are waiting to be written.
const MAX_IN_FLIGHT_KIB: usize = 96 << 10;
/// The number of blocks that may wait for their receipts while the next one is written.
const MAX_PENDING_RECEIPTS: usize = 2;

#[derive(Default)]
pub(super) struct PipelineOutput {
    /// The receipts of all blocks but `last_writer`'s, in no particular order.
    pub(super) receipts: Vec<Block>,
    /// The last block, which the caller finishes once its own checks have passed.
    pub(super) last_writer: Option<BlockWriter>,
    pub(super) resumed_block_count: usize,
    pub(super) row_count: u64,
    pub(super) empty_row_count: u64,
    pub(super) split: SplitSummary,
    /// The rows of [`Pipeline::collect_rows`].
    pub(super) collected_batches: Vec<RecordBatch>,
    /// By how much `collected_batches` may still grow. `None` if rows are not collected.
    remaining_bytes: Option<usize>,
}

/// Describes all tasks of the input, including those of other shards.
#[derive(Default)]
pub(super) struct SplitSummary {
    /// A hash of every task's size and text, by which shards prove that they read the same input.
    pub(super) hash: u64,
    /// A hash of the Parquet and Arrow content, if there is any.
    pub(super) columnar_hash: Option<u64>,
    /// Whether any task belongs to another shard.
    pub(super) has_unassigned_tasks: bool,
}

impl SplitSummary {
    fn add_task(&mut self, task: &ParseTask) {
        // A later task accounts for this part of a text segment.
        if task.block_bytes == 0 && matches!(task.content_hash, ContentHash::Text(_)) {
            return;
        }
        let text_hash = match task.content_hash {
            ContentHash::Text(hash) => hash,
            ContentHash::Columnar(hash) => {
                let seed = self.columnar_hash.unwrap_or(0);
                self.columnar_hash = Some(xxh3_64_with_seed(&hash.to_le_bytes(), seed));
                0
            }
        };
        self.hash = xxh3_64_with_seed(&(task.block_bytes ^ text_hash).to_le_bytes(), self.hash);
    }
}

struct ScheduledTask {
    source_index: usize,
    block_id: BlockId,
    progress_bytes: u64,
    is_text: bool,
    /// `None` if the task need not be parsed, since an earlier run completed its block.
    output: Option<BoxFuture<'static, Result<ParseOutput>>>,
    _memory_permit: Option<OwnedSemaphorePermit>,
}

pub(super) struct Pipeline {
    pub(super) sources: Arc<[Box<dyn Source>]>,
    pub(super) destination: Arc<Destination>,
    pub(super) context: Arc<ReadContext>,
    pub(super) plan: BlockPlan,
    pub(super) progress: Progress,
}

impl Pipeline {
    /// Writes the input to blocks of `session` or, with none, only validates it.
    pub(super) async fn process_input(
        self,
        session: Option<(&UploadSession, &BlockOptions)>,
        bad_records: &mut BadRecordWriter,
    ) -> Result<PipelineOutput> {
        self.run_tasks(session, PipelineOutput::default(), bad_records)
            .await
    }

    /// Keeps the input's rows in memory, or fails with `Limit` if they exceed `max_bytes`.
    pub(super) async fn collect_rows(
        self,
        max_bytes: usize,
        bad_records: &mut BadRecordWriter,
    ) -> Result<PipelineOutput> {
        let output = PipelineOutput {
            remaining_bytes: Some(max_bytes),
            ..PipelineOutput::default()
        };
        self.run_tasks(None, output, bad_records).await
    }

    async fn run_tasks(
        self,
        session: Option<(&UploadSession, &BlockOptions)>,
        mut output: PipelineOutput,
        bad_records: &mut BadRecordWriter,
    ) -> Result<PipelineOutput> {
        let pipeline = Arc::new(self);
        let (task_sender, mut tasks) = mpsc::channel(2 * cpu::get_thread_count() + 2);
        let (split_result_sender, split_result) = oneshot::channel();
        let splitter = pipeline.clone();
        // Unlike a blocking task, a thread that is stuck on a pipe does not delay the runtime's shutdown.
        std::thread::spawn(move || {
            split_result_sender.send(cpu::catch_panic(|| splitter.split_sources(&task_sender)))
        });

        let mut pending_receipts = VecDeque::new();
        let mut current_block_id = None;
        while let Some(task) = tasks.recv().await {
            let resumed_block = pipeline.plan.get_resumed_block(task.block_id);
            if current_block_id.replace(task.block_id) != Some(task.block_id) {
                if let Some(writer) = output.last_writer.take() {
                    pending_receipts.push_back(writer.close().await?);
                }
                if pending_receipts.len() > MAX_PENDING_RECEIPTS
                    && let Some(oldest_receipt) = pending_receipts.pop_front()
                {
                    output.receipts.push(oldest_receipt.await?);
                }
                if let Some(receipt) = resumed_block {
                    output.add_resumed_block(receipt);
                } else if let Some((session, options)) = session {
                    output.last_writer = Some(session.block_with_options(task.block_id, options));
                }
            }
            // Slower compression adds little to parsing text, but would dominate a columnar upload.
            if task.is_text
                && let Some(writer) = &mut output.last_writer
            {
                writer.enable_size_budget();
            }
            let mut pending_output = task.output;
            while let Some(parse_output) = pending_output {
                let mut parse_output = parse_output.await?;
                pending_output = parse_output
                    .next_step
                    .take()
                    .map(|step| cpu::spawn(step).boxed());
                bad_records.add_records(
                    std::mem::take(&mut parse_output.bad_records),
                    pipeline.sources[task.source_index].partition_values(),
                )?;
                if resumed_block.is_none() {
                    output.add_rows(parse_output).await?;
                }
            }
            pipeline
                .progress
                .send(ProgressEvent::Advanced(task.progress_bytes));
        }

        output.split = split_result.await.map_err(|cause| {
            error!(Internal, "the input thread stopped without a result").with_source(cause)
        })??;
        pipeline.context.binary_encoding.validate_columns()?;
        if output.split.has_unassigned_tasks
            && pipeline.context.date_order.has_observed_date()
            && !pipeline.has_stream()
        {
            let shard = pipeline.clone();
            run_blocking(move || {
                compare_with_first_date(&shard.sources, &shard.destination, &shard.context)
            })
            .await?;
        }
        if let Some(source) = pipeline.sources.iter().find(|source| source.has_changed()) {
            bail!(
                Conflict,
                "{} changed while it was read; upload it once its writer has finished",
                source.name()
            );
        }
        output
            .receipts
            .extend(try_join_all(pending_receipts).await?);
        Ok(output)
    }

    fn has_stream(&self) -> bool {
        let mut sources = self.sources.iter();
        sources.any(|source| source.size_bytes().is_none())
    }

    /// Splits every source into tasks, and assigns those to blocks.
    ///
    /// Blocks the thread, and returns early once the receiver of `tasks` is dropped.
    fn split_sources(&self, tasks: &mpsc::Sender<ScheduledTask>) -> Result<SplitSummary> {
        let memory = Arc::new(Semaphore::new(MAX_IN_FLIGHT_KIB));
        let mut block_id = self.plan.first_block_id;
        let mut filled_bytes = 0_u64;
        let mut summary = SplitSummary::default();
        // A stream cannot be read again to find its first date.
        let needs_first_date =
            self.has_stream() && is_order_inferred(&self.destination, &self.context);
        let mut date_result = Ok(());
        let mut emit_task = |source_index: usize, task: ParseTask| {
            if date_result.is_err() {
                return ControlFlow::Break(());
            }
            if filled_bytes >= self.plan.block_bytes {
                block_id.0 += 1;
                filled_bytes = 0;
            }
            filled_bytes += task.block_bytes;
            summary.add_task(&task);
            if self.plan.is_assigned(block_id) {
                return futures::executor::block_on(self.schedule_task(
                    task,
                    source_index,
                    block_id,
                    tasks,
                    &memory,
                ));
            }
            summary.has_unassigned_tasks = true;
            self.progress
                .send(ProgressEvent::Advanced(task.progress_bytes));
            if needs_first_date && !self.context.date_order.has_observed_date() {
                date_result = observe_dates(task);
            }
            if tasks.is_closed() || date_result.is_err() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        let sources = self.sources.iter().take_while(|_| !tasks.is_closed());
        for (source_index, source) in sources.enumerate() {
            source.split_into_tasks(&self.destination, &self.context, &mut |task| {
                emit_task(source_index, task)
            })?;
        }
        date_result.map(|()| summary)
    }

    /// Starts parsing `task` once there is queue capacity and memory for it.
    async fn schedule_task(
        &self,
        task: ParseTask,
        source_index: usize,
        block_id: BlockId,
        tasks: &mpsc::Sender<ScheduledTask>,
        memory: &Arc<Semaphore>,
    ) -> ControlFlow<()> {
        let Ok(queue_permit) = tasks.reserve().await else {
            return ControlFlow::Break(());
        };
        let memory_kib = (task.memory_bytes >> 10).min(MAX_IN_FLIGHT_KIB) as u32;
        let memory_permit = memory.clone().acquire_many_owned(memory_kib).await.ok();
        let is_text = matches!(task.content_hash, ContentHash::Text(_));
        // A resumed block is parsed again only for its dates and JSON keys, and for what the result
        // reports.
        let needs_parsing = self.plan.get_resumed_block(block_id).is_none()
            || is_text && is_order_inferred(&self.destination, &self.context)
            || self.context.max_bad_records > 0
            || !self.context.strict_schema
            || !self.destination.mandatory_json_names().is_empty()
            || self
                .context
                .text_options
                .value_format
                .truncate_to_microseconds;
        queue_permit.send(ScheduledTask {
            source_index,
            block_id,
            progress_bytes: task.progress_bytes,
            is_text,
            output: needs_parsing.then(|| cpu::spawn(task.parse).boxed()),
            _memory_permit: memory_permit,
        });
        ControlFlow::Continue(())
    }
}

impl PipelineOutput {
    fn add_resumed_block(&mut self, receipt: &Block) {
        self.receipts.push(receipt.clone());
        self.resumed_block_count += 1;
        self.row_count += receipt.rows;
    }

    /// Counts a task's rows, and writes them to the current block or collects them, if either applies.
    async fn add_rows(&mut self, rows: ParseOutput) -> Result<()> {
        let batch_row_count: usize = rows.batches.iter().map(|batch| batch.num_rows()).sum();
        let passthrough_row_count = rows
            .row_group
            .as_ref()
            .map_or(0, |row_group| row_group.row_count);
        self.row_count += (batch_row_count + passthrough_row_count) as u64;
        self.empty_row_count += rows.empty_row_count;
        if let Some(writer) = &mut self.last_writer {
            for batch in rows.batches {
                writer.write_validated_batch(batch).await?;
            }
            if let Some(row_group) = rows.row_group {
                writer.write_row_group(row_group).await?;
            }
        } else if let Some(remaining_bytes) = &mut self.remaining_bytes {
            if rows.row_group.is_some() {
                bail!(Internal, "an encoded row group cannot be collected");
            }
            let size_bytes: usize = rows.batches.iter().map(estimate_batch_size).sum();
            if size_bytes > *remaining_bytes {
                bail!(
                    Limit,
                    "the next rows have {size_bytes} bytes, but only {remaining_bytes} more can be collected"
                );
            }
            *remaining_bytes -= size_bytes;
            self.collected_batches.extend(rows.batches);
        }
        Ok(())
    }
}
