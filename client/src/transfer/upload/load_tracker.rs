//! What the incremental loads share: the interface by which they commit their progress together with
//! their rows, and their results and notices.

use tunnel_runtime::progress::Progress;
use tunnel_types::{Result, TableName, bail, quote_text};

use super::options::UploadOptions;
use super::result::UploadResult;
use crate::load_records::LoadRecord;
use crate::session::CommitOptions;

/// Each repeated attempt follows another run's commit, or defers one more file.
pub(super) const MAX_ATTEMPTS: usize = 20;

/// Supplies the load records of an upload: a source's cursor, or the files that were read.
pub(super) trait LoadTracker: Send + Sync {
    /// Adds the records to `commit`. It is called after every row has been sent.
    fn add_to_commit(&self, commit: &mut CommitOptions) -> Result<()>;
}

/// Returns the result of a run that found no new `item_noun`. Fails if `commit` expects rows.
pub(super) fn build_up_to_date_result(
    commit: &CommitOptions,
    item_noun: &str,
) -> Result<UploadResult> {
    if let Some(expected_row_count @ 1..) = commit.expect_rows {
        bail!(
            BadData,
            "there is no new {item_noun}, but `expect_rows` is {expected_row_count}; nothing was committed"
        );
    }
    Ok(UploadResult {
        is_up_to_date: true,
        ..UploadResult::default()
    })
}

/// Returns whether an upload with `options` to the table of `record` replaces rows by key.
pub(super) fn is_upsert(record: &LoadRecord, options: &UploadOptions) -> bool {
    options.session.upsert.is_some() || record.has_primary_key
}

/// Fails if the input that `record` lacks may be in `table` already, because an overwrite added rows
/// after the record was written. With `if_version`, the user declares that it is not.
pub(super) fn validate_append_after_overwrite(
    table: &TableName,
    record: &LoadRecord,
    options: &UploadOptions,
) -> Result<()> {
    let if_version = options.commit.if_version.as_ref();
    if let Some(version) = record.overwritten_version
        && record.has_overwrite_rows
        && !is_upsert(record, options)
        && if_version.is_none_or(|expected| expected.version < version)
    {
        bail!(
            Conflict,
            "version {version} overwrote {table} after the last run, and may have added the input that the load record {} lacks, which this run would repeat; nothing was loaded. To load the whole source again, truncate the table and forget that load record. If the overwrite had none of the new input, run once with `if_version` set to the table's current version",
            quote_text(&record.name)
        );
    }
    Ok(())
}

/// Sends a notice if `table` has lost the rows that `record` describes.
pub(super) fn report_overwrite(table: &TableName, record: &LoadRecord, progress: &Progress) {
    if let Some(version) = record.overwritten_version {
        progress.send_notice(format!(
            "version {version} truncated or overwrote {table}, but kept the load record {}, so the input that it covers is not loaded again; to start again, truncate the table and forget that load record",
            quote_text(&record.name)
        ));
    }
}
