//! Reads the mark, loads the rows past it, and starts again if another run commits first.

use std::sync::Arc;

use futures::FutureExt;
use tunnel_database::{DatabaseInput, DatabaseSnapshot};
use tunnel_types::{ErrorKind, Result, Target, bail, quote_text};

use super::bounds::validate_column;
use super::plan::{CursorPlan, Planner};
use super::record::{StoredCursor, StoredSource, qualify_record_name};
use super::window::HashUpdate;
use crate::load_records::{LoadRecord, list_load_records, read_load_record};
use crate::session::{CommitOptions, LoadUpdate};
use crate::transfer::upload::cursor_options::CursorOptions;
use crate::transfer::upload::load_tracker::{
    LoadTracker, MAX_ATTEMPTS, build_up_to_date_result, is_upsert, report_overwrite,
    validate_append_after_overwrite,
};
use crate::transfer::upload::options::UploadOptions;
use crate::transfer::upload::result::{CursorResult, UploadResult};
use crate::transfer::upload::run::upload_sources;
use crate::transport::Transport;

/// Uploads the rows of `database` that are past the mark, and commits the new mark with them.
pub(in crate::transfer::upload) async fn upload_new_rows(
    transport: &Arc<Transport>,
    database: &DatabaseInput,
    cursor: &CursorOptions,
    target: &Target,
    options: &UploadOptions,
) -> Result<UploadResult> {
    let load = CursorLoad {
        transport,
        database,
        cursor,
        target,
        options,
    };
    let job = &options.job;
    let mut attempt_count = 0;
    loop {
        attempt_count += 1;
        let Some(attempt) = job.run_until_cancelled(load.prepare().boxed()).await? else {
            continue;
        };
        let name = attempt.record.name.clone();
        let revision = attempt.record.revision;
        let error = match load.upload(attempt).boxed().await {
            Err(error) if attempt_count < MAX_ATTEMPTS => error,
            result => return result,
        };
        match error.kind() {
            // Another upload created the table first.
            ErrorKind::AlreadyExists => {}
            ErrorKind::Conflict => {
                let read = read_load_record(transport, target, &name).boxed();
                if job.run_until_cancelled(read).await?.revision == revision {
                    return Err(error);
                }
            }
            _ => return Err(error),
        }
        job.progress
            .send_notice("another run committed first, so the new rows are determined again");
    }
}

impl LoadTracker for LoadUpdate {
    fn add_to_commit(&self, commit: &mut CommitOptions) -> Result<()> {
        commit.load_update = Some(self.clone());
        Ok(())
    }
}

fn build_update(record: &LoadRecord, value: String, hash_update: HashUpdate) -> LoadUpdate {
    let convert_to_files = |hashes: Vec<String>| {
        let files = hashes.into_iter().map(|hash| (hash, String::new()));
        files.collect()
    };
    match hash_update {
        HashUpdate::Add(hashes) => record.build_update(value, convert_to_files(hashes)),
        HashUpdate::Replace(hashes) => record.build_replacement(value, convert_to_files(hashes)),
    }
}

/// A plan, with the snapshot and the revision of the record that it is based on.
struct PreparedAttempt {
    snapshot: DatabaseSnapshot,
    record: LoadRecord,
    source: StoredSource,
    column: String,
    previous: Option<StoredCursor>,
    plan: CursorPlan,
}

struct CursorLoad<'a> {
    transport: &'a Arc<Transport>,
    database: &'a DatabaseInput,
    cursor: &'a CursorOptions,
    target: &'a Target,
    options: &'a UploadOptions,
}

impl CursorLoad<'_> {
    /// Returns `None` if another run has just written the record, maybe from a later snapshot.
    async fn prepare(&self) -> Result<Option<PreparedAttempt>> {
        // The records are read before the snapshot is taken. Otherwise a run could replace rows
        // with older ones, after another run had committed in between.
        let records = match list_load_records(self.transport, self.target).await {
            Err(error) if error.kind() == ErrorKind::NotFound && self.options.create.is_some() => {
                Vec::new()
            }
            result => result?,
        };
        let mut snapshot = DatabaseSnapshot::open(self.database).await?;
        let column_index = snapshot.find_cursor_column(&self.cursor.column)?;
        validate_column(&snapshot.columns()[column_index])?;
        let column = snapshot.columns()[column_index].name.clone();
        let source = StoredSource::new(snapshot.identity(), &self.database.selection);
        let name = match &self.cursor.name {
            Some(name) => qualify_record_name(name),
            None => source.derive_record_name(),
        };
        let listed_record = records.iter().find(|record| record.name == name);
        let record = match listed_record {
            Some(record) if !record.has_files => record.clone(),
            _ => {
                let record = read_load_record(self.transport, self.target, &name).await?;
                let revision = record.version.map(|_| record.revision);
                if revision != listed_record.map(|record| record.revision) {
                    return Ok(None);
                }
                record
            }
        };

        let is_upsert = is_upsert(&record, self.options);
        let previous = match StoredCursor::from_record(&record)? {
            Some(stored) => self.accept_mark(stored, &record, &source, &column, is_upsert)?,
            None => {
                self.validate_new_source(&records, &source, is_upsert)?;
                None
            }
        };
        let mut planner = Planner {
            snapshot: &mut snapshot,
            column_index,
            previous: previous.as_ref(),
            progress: &self.options.job.progress,
        };
        let plan = if is_upsert {
            planner.plan_upsert(self.cursor.lookback).await?
        } else {
            planner
                .plan_append(self.cursor.lookback, &record.files)
                .await?
        };
        if plan.has_rows {
            validate_append_after_overwrite(&self.target.table, &record, self.options)?;
        }
        if previous
            .as_ref()
            .is_some_and(|cursor| cursor.mark.is_some())
        {
            report_overwrite(&self.target.table, &record, &self.options.job.progress);
        }
        Ok(Some(PreparedAttempt {
            snapshot,
            record,
            source,
            column,
            previous,
            plan,
        }))
    }

    /// Returns `stored` if its mark applies to `column` of `source`, or `None` to read every row.
    fn accept_mark(
        &self,
        stored: StoredCursor,
        record: &LoadRecord,
        source: &StoredSource,
        column: &str,
        is_upsert: bool,
    ) -> Result<Option<StoredCursor>> {
        let table = &self.target.table;
        let name = quote_text(&record.name);
        if stored.column != column {
            bail!(
                Invalid,
                "the mark {name} of {table} is for the column {}, but `cursor` is {}; pass that column, or forget the load record to load every row again",
                quote_text(&stored.column),
                quote_text(column)
            );
        }
        if self.cursor.name.is_none() && stored.source.has_other_server(source) {
            let problem = format!(
                "the mark {name} of {table} is from another server than the one that now has {}",
                source.describe()
            );
            self.report_ambiguous_source(&problem, &record.name, is_upsert)?;
            return Ok(None);
        }
        Ok(Some(stored))
    }

    /// Checks that `source`, which has no record, is not one that `records` has under another name.
    fn validate_new_source(
        &self,
        records: &[LoadRecord],
        source: &StoredSource,
        is_upsert: bool,
    ) -> Result<()> {
        let table = &self.target.table;
        let mut has_other_marks = false;
        for record in records {
            let Ok(Some(stored)) = StoredCursor::from_record(record) else {
                continue;
            };
            has_other_marks = true;
            // A new `cursor_name` declares that another address is another source.
            let is_declared_new =
                self.cursor.name.is_some() && !stored.source.has_same_address(source);
            if stored.source.may_equal(source) && !is_declared_new {
                let problem = format!(
                    "{} may be the source of the mark {} of {table}, which is {}",
                    source.describe(),
                    quote_text(&record.name),
                    stored.source.describe()
                );
                return self.report_ambiguous_source(&problem, &record.name, is_upsert);
            }
        }
        if has_other_marks {
            self.options.job.progress.send_notice(format!(
                "{table} has marks only for other sources, so every row of {} is read",
                source.describe()
            ));
        }
        Ok(())
    }

    /// An upsert can safely read every row. An append would either repeat rows or skip them.
    fn report_ambiguous_source(&self, problem: &str, name: &str, is_upsert: bool) -> Result<()> {
        let name = quote_text(name);
        if !is_upsert {
            bail!(
                Invalid,
                "{problem}; nothing was loaded. Set `cursor_name` to {name} to continue from that mark, or to a new name if this is another database"
            );
        }
        self.options.job.progress.send_notice(format!(
            "{problem}, so every row is read; with `cursor_name` {name}, a run continues from that mark"
        ));
        Ok(())
    }

    async fn upload(&self, attempt: PreparedAttempt) -> Result<UploadResult> {
        let plan = attempt.plan;
        // With no rows, a run still commits to create the table, to start or end a window, to pass
        // the missed rows, or to record that an overwrite had no row that the mark does not cover.
        let previous = attempt.previous.as_ref();
        let is_up_to_date = !plan.has_rows
            && previous.is_some_and(|cursor| cursor.window.is_some() == plan.window.is_some())
            && plan.missed_row_count == 0
            && !attempt.record.has_overwrite_rows;
        let previous_mark = attempt.previous.and_then(|cursor| cursor.mark);
        let next = StoredCursor {
            source: attempt.source,
            column: attempt.column,
            mark: plan.mark,
            appended_range: plan.appended_range,
            window: plan.window,
        };
        let result = if is_up_to_date {
            build_up_to_date_result(&self.options.commit, "row")?
        } else {
            let update = build_update(&attempt.record, next.encode()?, plan.hash_update);
            let sources = vec![attempt.snapshot.into_source(Some(&plan.range))];
            let tracker = Arc::new(update);
            upload_sources(
                self.transport,
                sources,
                self.target,
                self.options,
                Some(tracker),
            )
            .await?
        };
        let cursor = CursorResult {
            name: attempt.record.name,
            column: next.column,
            value: match result.committed {
                Some(_) => next.mark,
                None => previous_mark.clone(),
            },
            previous: previous_mark,
            missed_row_count: plan.missed_row_count,
        };
        Ok(UploadResult {
            cursor: Some(cursor),
            ..result
        })
    }
}
