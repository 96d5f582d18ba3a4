//! One pass over an upload's input: a scan, or sending its blocks and committing them.

use std::sync::Arc;

use arrow_array::RecordBatch;
use tunnel_codec::mapping::{Destination, format_name_list};
use tunnel_formats::input::ReadContext;
use tunnel_types::{BlockId, Result, bail, quote_text};

use super::bad_records::BadRecordWriter;
use super::input::UploadInput;
use super::options::ScanMode;
use super::pipeline::{Pipeline, PipelineOutput};
use super::result::UploadResult;
use super::worker::WorkerAssignment;
use crate::session::{BlockOptions, Blocks, CommitOptions, UploadSession};

/// Validates the input against `destination`, and sends nothing.
pub(super) async fn scan_input(
    input: &UploadInput<'_>,
    destination: &Arc<Destination>,
    context: &Arc<ReadContext>,
) -> Result<UploadResult> {
    input.target.validate_uploaded_values(&destination.schema)?;
    let mut bad_records = input.create_bad_record_writer();
    let pipeline = input.start_pass(destination, context, &[]);
    let output = input
        .options
        .job
        .run_until_cancelled(pipeline.process_input(None, &mut bad_records))
        .await?;
    finish_pass(input, destination, &output, bad_records)
}

/// Returns the input's rows for `destination`, or fails with `Limit` if they exceed `max_bytes`.
/// `input` must have a scan mode, so that no row group passes through.
pub(super) async fn collect_input(
    input: &UploadInput<'_>,
    destination: &Arc<Destination>,
    max_bytes: usize,
) -> Result<(Vec<RecordBatch>, UploadResult)> {
    input.target.validate_uploaded_values(&destination.schema)?;
    let mut bad_records = input.create_bad_record_writer();
    let pipeline = input.start_pass(destination, &input.create_read_context(None), &[]);
    let output = pipeline.collect_rows(max_bytes, &mut bad_records).await?;
    let result = finish_pass(input, destination, &output, bad_records)?;
    Ok((output.collected_batches, result))
}

/// Writes the input to `session`, and then commits it or, as a shard, reports its blocks.
pub(super) async fn send_input(
    input: &UploadInput<'_>,
    session: &UploadSession,
    context: &Arc<ReadContext>,
) -> Result<UploadResult> {
    let options = input.options;
    let status = session.initial_status();
    input.target.validate_uploaded_values(session.schema())?;
    let destination = session.build_destination()?;
    if options.scan == ScanMode::BeforeUpload {
        scan_input(input, &destination, context).await?;
    }
    let pipeline = input.start_pass(&destination, context, &status.blocks);
    let block_bytes = pipeline.plan.block_bytes;
    let (output, result) = options
        .job
        .run_until_cancelled(write_blocks(input, session, pipeline))
        .await?;

    // Cancellation no longer applies, so that a commit's outcome is always reported.
    let mut receipts = output.receipts;
    receipts.sort_by_key(|receipt| receipt.block);
    let blocks: Vec<_> = receipts
        .iter()
        .map(|receipt| BlockId(receipt.block))
        .collect();
    let committed = match options.assignment() {
        None => {
            let mut commit_options = CommitOptions {
                expect_rows: Some(result.row_count),
                ..options.commit.clone()
            };
            if let Some(tracker) = &input.tracker {
                tracker.add_to_commit(&mut commit_options)?;
            }
            Some(
                session
                    .commit(Blocks::Receipts(receipts), &commit_options)
                    .await?,
            )
        }
        Some(WorkerAssignment::Shard(shard)) => {
            let shard_input = input.fingerprint.format_shard_input(
                output.split.hash,
                output.split.columnar_hash,
                block_bytes,
            );
            session.finish_shard(shard, &blocks, &shard_input).await?;
            None
        }
        Some(WorkerAssignment::Block { .. }) => None,
    };
    let has_created_table =
        status.creates_table && committed.is_some_and(|committed| !committed.duplicate);
    Ok(UploadResult {
        session: Some(session.id()),
        committed,
        blocks,
        resumed_block_count: output.resumed_block_count,
        created_schema: has_created_table.then(|| session.schema().clone()),
        ..result
    })
}

/// Writes every block. The last is finished only after the row count is verified and the bad
/// records are durable, so that a failed worker leaves no complete set of blocks to commit.
async fn write_blocks(
    input: &UploadInput<'_>,
    session: &UploadSession,
    pipeline: Pipeline,
) -> Result<(PipelineOutput, UploadResult)> {
    let options = input.options;
    let block_options = BlockOptions {
        encoding: options.encoding,
        replace: matches!(
            options.assignment(),
            Some(WorkerAssignment::Block { replace: true, .. })
        ),
        source: input.fingerprint.combined_hash.clone(),
    };
    let mut bad_records = input.create_bad_record_writer();
    let destination = pipeline.destination.clone();
    let mut output = pipeline
        .process_input(Some((session, &block_options)), &mut bad_records)
        .await?;
    if let Some(expected_row_count) = options.commit.expect_rows
        && expected_row_count != output.row_count
    {
        bail!(
            BadData,
            "the input has {} rows for this upload, but `expect_rows` is {expected_row_count}; nothing was committed",
            output.row_count
        );
    }
    // An assigned block is written even if the input is empty.
    if let Some(WorkerAssignment::Block { id, .. }) = options.assignment() {
        output
            .last_writer
            .get_or_insert_with(|| session.block_with_options(id, &block_options));
    }
    let result = finish_pass(input, &destination, &output, bad_records)?;
    if let Some(writer) = output.last_writer.take() {
        output.receipts.push(writer.finish().await?);
    }
    Ok((output, result))
}

/// Makes the bad records durable, and returns the parts of the result that describe the input.
/// Fails if the input has only bad records, or lacks a column that an upsert's options name.
fn finish_pass(
    input: &UploadInput<'_>,
    destination: &Destination,
    output: &PipelineOutput,
    mut bad_records: BadRecordWriter,
) -> Result<UploadResult> {
    let bad_record_count = bad_records.record_count();
    let first_reason = bad_records.first_reason().map(str::to_owned);
    let bad_record_reasons = bad_records.take_unwritten_reasons();
    let bad_file = bad_records.finish()?;
    // A shard that read only part of the input cannot tell whether the rest has valid rows.
    if let Some(reason) = first_reason
        && output.row_count == 0
        && !output.split.has_unassigned_tasks
    {
        bail!(
            BadData,
            "every record is bad ({bad_record_count} in all), so nothing was uploaded; check the input and its options. The first is {reason}"
        );
    }
    validate_json_columns(input, destination)?;
    let mut dropped_columns = input.notices.list_dropped_columns();
    dropped_columns.retain(|name| !destination.ignores_field(name));
    if !dropped_columns.is_empty() {
        input.notices.emit_once("dropped_columns", || {
            format!(
                "the input has {}, which {} lacks, so those values are dropped",
                format_name_list(&dropped_columns),
                input.target.table
            )
        });
    }
    if output.empty_row_count > 0 {
        input.notices.emit_once("empty", || match output.empty_row_count {
            1 => "1 row has no value at all, and is a row of NULLs; `skip_empty_rows` omits it".into(),
            count => format!(
                "{count} rows have no value at all, and are rows of NULLs; `skip_empty_rows` omits them"
            ),
        });
    }
    let truncated_value_count = input.notices.count_truncated_values();
    if truncated_value_count > 0 {
        input.notices.emit_once("truncated_values", || {
            format!("times finer than a microsecond were truncated: {truncated_value_count} in all")
        });
    }
    Ok(UploadResult {
        column_mapping: input.notices.list_positional_mapping(),
        truncated_value_count,
        file_count: input.sources.len(),
        row_count: output.row_count,
        bad_record_count,
        bad_file,
        bad_record_reasons,
        dropped_columns,
        first_line: input.notices.first_line_role(),
        first_line_number: input.notices.first_line_number(),
        ..UploadResult::default()
    })
}

/// JSON has no header, so only a whole pass shows that no record has a column.
fn validate_json_columns(input: &UploadInput<'_>, destination: &Destination) -> Result<()> {
    let mut actual_names = input.notices.list_json_columns();
    let mut expected_names = destination.mandatory_json_names().iter();
    if !actual_names.is_empty()
        && let Some(name) = expected_names.find(|name| !actual_names.contains(name))
    {
        actual_names.extend(input.notices.list_dropped_columns());
        bail!(
            BadData,
            "no record has the key {}, which `update_columns`, `order_by` or `delete_where` names; nothing was committed. The input's keys are {}. Correct the name, or give a record that key, even as null",
            quote_text(name),
            format_name_list(&actual_names)
        );
    }
    Ok(())
}
