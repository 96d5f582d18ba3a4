//! Fetches a session's rows, encodes them, and writes them to a sink.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use futures::TryStreamExt;
use tunnel_formats::output::{
    Manifest, OutputDescription, OutputOptions, OutputWriter, SegmentEncoder, Sink, SinkProperties,
    encode_segments,
};
use tunnel_formats::{Compression, Format};
use tunnel_jobs::Job;
use tunnel_runtime::progress::{ProgressEvent, ProgressUnit};
use tunnel_runtime::run_blocking;
use tunnel_types::{ErrorKind, Result, bail};

use super::columns::select_columns;
use super::options::{DownloadOptions, DownloadResult, RowSelection};
use super::resume::{DownloadStart, EarlierOutput};
use crate::session::{ChunkUse, DownloadSession};

/// The resume log's name among a job's files. It is a stored name.
const RESUME_LOG_NAME: &str = "marks";

/// Writes the selected rows of the session, and continues or deletes what an earlier run wrote.
pub(super) async fn write_output(
    start: &DownloadStart,
    sink: Box<dyn Sink>,
    path: &Path,
    options: &DownloadOptions,
) -> Result<DownloadResult> {
    let session = &start.session;
    let job = &options.job;
    let properties = sink.properties();
    let output_options = resolve_output_options(path, properties, options)?;
    let rows = resolve_rows(session, options)?;
    let row_count = rows.end - rows.start;
    let columns = select_columns(session.schema(), session.target(), options, &output_options)?;
    let layout = session.build_layout(&columns.fetched_names)?;
    let encoder = SegmentEncoder::new(
        output_options,
        &options.text,
        layout.clone(),
        columns.output_count,
    )?;
    encoder.validate_row_count(row_count)?;
    let encoder = Arc::new(encoder);
    let manifest = Manifest {
        target: session.target().to_string(),
        version: session.version(),
        table_id: session.table_id().into(),
        predicate: session.predicate().map(Into::into),
        since_version: session.since_version(),
        has_changes: session.has_changes(),
        start_row: rows.start,
        row_count,
    };

    let description = OutputDescription {
        version: manifest.version,
        table_id: manifest.table_id.clone(),
        row_count,
        stored_bytes: session.size_bytes(),
    };
    job.run_until_cancelled(sink.prepare(description)).await?;

    let writer =
        OutputWriter::new(sink, encoder.clone(), manifest).with_overwrite(options.overwrite);
    let is_resuming = match start.earlier_output {
        EarlierOutput::Absent => false,
        EarlierOutput::Current => true,
        EarlierOutput::Stale => {
            writer.delete_unfinished_output().await?;
            false
        }
    };
    writer.check_directory(is_resuming).await?;
    let (mut writer, journal_result) = start_journal(writer, start, job, properties).await?;
    if let Err(error) = journal_result {
        // A download is how rows are saved from a full disk, so it must not need the history.
        writer.close_resume_log();
        job.progress.send_notice(format!(
            "this job cannot be resumed if it stops, since its history cannot be written ({error})"
        ));
    }
    let resumed_row_count = writer.row_count();
    if is_resuming {
        job.progress.send_notice(format!(
            "resuming the download of version {}, of which {resumed_row_count} rows are already written",
            session.version()
        ));
    }
    job.progress
        .send(ProgressEvent::Started(ProgressUnit::Rows, Some(row_count)));
    job.progress
        .send(ProgressEvent::Advanced(resumed_row_count));

    let write_rows = async {
        writer.mark_unfinished().await?;
        let chunk_use = match output_options.format {
            Format::Parquet => ChunkUse::Stored,
            _ => ChunkUse::Decoded,
        };
        let remaining_rows = rows.start + resumed_row_count..rows.end;
        let batches = session.read_encoded(remaining_rows, &layout, chunk_use);
        let mut segments = encode_segments(&encoder, batches, session.predicate().is_some());
        while let Some(segment) = segments.try_next().await? {
            job.progress
                .send(ProgressEvent::Advanced(segment.row_count() as u64));
            writer.write_segment(segment).await?;
        }
        if writer.row_count() != row_count {
            bail!(
                Internal,
                "row count mismatch: wrote {} rows, but expected {row_count}",
                writer.row_count()
            );
        }
        // A shard of another download may have finished in the meantime.
        if output_options.shard.is_some() {
            writer.check_directory(true).await?;
        }
        writer.finish().await
    };
    let result = job.run_until_cancelled(write_rows).await;
    if let Err(error) = &result {
        let can_resume = writer.has_resume_log() && Job::can_resume_after(error);
        // After a conflict, the partial file belongs to another download.
        if error.kind() == ErrorKind::Conflict {
            writer.repair_directory().await;
        } else if !can_resume {
            writer.discard_files().await;
        }
    }
    let summary = match result {
        Err(error) if writer.has_deleted_export() => {
            let context =
                "the earlier download is deleted and this one is unfinished, so run it again";
            return Err(error.with_context(context));
        }
        result => result?,
    };
    for notice in encoder.list_notices() {
        job.progress.send_notice(notice);
    }
    Ok(DownloadResult {
        version: session.version(),
        table_id: session.table_id().into(),
        row_count,
        resumed_row_count,
        file_count: summary.file_count,
        size_bytes: summary.size_bytes,
    })
}

/// Opens the resume log, and then saves the job's state. Also returns whether both succeeded.
async fn start_journal(
    mut writer: OutputWriter,
    start: &DownloadStart,
    job: &Job,
    sink: SinkProperties,
) -> Result<(OutputWriter, Result<()>)> {
    let Some(journal) = job.journal.as_ref().filter(|_| !sink.is_stream) else {
        return Ok((writer, Ok(())));
    };
    let mut result = Ok(());
    if sink.supports_append {
        let log_path = journal.get_file_path(RESUME_LOG_NAME);
        let is_resuming = matches!(start.earlier_output, EarlierOutput::Current);
        (writer, result) = run_blocking(move || {
            let result = writer.open_resume_log(&log_path, is_resuming);
            Ok((writer, result))
        })
        .await?;
    }
    // A saved state implies that the directory was checked and that the resume log is its session's.
    if let Some(state) = &start.unsaved_state {
        result = result.and_then(|()| journal.save_state(state));
    }
    Ok((writer, result))
}

fn resolve_output_options(
    path: &Path,
    sink: SinkProperties,
    options: &DownloadOptions,
) -> Result<OutputOptions> {
    let file_name = path.to_string_lossy();
    let is_directory = sink.is_directory || options.max_file_bytes.is_some();
    let default_format = if is_directory || sink.is_stream {
        Format::Csv
    } else {
        Format::Text
    };
    let format = options
        .format
        .or(Format::from_file_name(&file_name))
        .unwrap_or(default_format);
    let compression = Compression::from_file_name(&file_name);
    if is_directory && sink.is_stream {
        bail!(
            Invalid,
            "a stream cannot be split by size; omit `max_file_size`, or write to a directory"
        );
    }
    if compression.is_some() && !format.is_text() {
        bail!(
            Invalid,
            "only text is compressed with gzip or zstd, and the format is {}; change the path or `format`",
            format.extension()
        );
    }
    Ok(OutputOptions {
        format,
        compression,
        is_directory,
        max_file_bytes: options.max_file_bytes,
        shard: options.rows.shard(),
    })
}

pub(super) fn resolve_rows(
    session: &DownloadSession,
    options: &DownloadOptions,
) -> Result<Range<u64>> {
    let get_end =
        |start: u64, max_count: Option<u64>| start.saturating_add(max_count.unwrap_or(u64::MAX));
    let rows = match options.rows {
        RowSelection::All => session.resolve_range(..)?,
        RowSelection::Range { start, count } => {
            session.resolve_range(start..get_end(start, count))?
        }
        RowSelection::Shard(shard) => shard.of(session.rows()),
    };
    Ok(rows.start..rows.end.min(get_end(rows.start, options.limit)))
}
