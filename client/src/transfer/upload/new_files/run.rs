//! Lists the files, loads the new ones, and plans again if a file or the record changed meanwhile.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::FutureExt;
use tokio_util::sync::CancellationToken;
use tunnel_formats::input::{FileListing, ListedFile, list_files};
use tunnel_runtime::{cpu, run_blocking};
use tunnel_types::{Error, ErrorKind, Result, Target, bail, quote_text};

use super::plan::{LoadPlan, PlanOptions, plan_load};
use super::recorded::RECORD_NAME;
use super::report::{list_paths, reject_changed_files, report_plan};
use crate::load_records::{LoadRecord, commit_without_rows, list_load_records, read_load_record};
use crate::session::CommitOptions;
use crate::transfer::upload::changed_file_policy::ChangedFilePolicy;
use crate::transfer::upload::load_tracker::{
    LoadTracker, MAX_ATTEMPTS, build_up_to_date_result, report_overwrite,
    validate_append_after_overwrite,
};
use crate::transfer::upload::options::{ScanMode, UploadOptions};
use crate::transfer::upload::result::UploadResult;
use crate::transfer::upload::run::{report_skipped_files, upload_sources};
use crate::transport::Transport;

/// Uploads the files of `paths` that `target`'s table has not loaded, and records them in that commit.
pub(in crate::transfer::upload) async fn upload_new_files(
    transport: &Arc<Transport>,
    paths: Vec<PathBuf>,
    target: &Target,
    options: &UploadOptions,
) -> Result<UploadResult> {
    let job = &options.job;
    let read_record = || read_load_record(transport, target, RECORD_NAME).boxed();
    let listing = list_files(paths, options.format, options.source_column.as_deref()).boxed();
    let (listing, mut record) = job
        .run_until_cancelled(futures::future::try_join(listing, read_record()))
        .await?;
    let FileListing {
        files,
        skipped_files,
    } = listing;
    let files = Arc::new(files);
    validate_bad_file(&files, options)?;
    report_skipped_files(&skipped_files, options);

    let mut attempt_count = 0;
    let (load, result) = loop {
        attempt_count += 1;
        let load = job
            .run_until_cancelled(FileLoad::plan(files.clone(), record, options))
            .await?;
        if options.changed_files == ChangedFilePolicy::Fail {
            reject_changed_files(&files, &load.plan, &target.table)?;
        }
        if !load.plan.pending_files.is_empty() {
            validate_append_after_overwrite(&target.table, &load.record, options)?;
        } else if attempt_count == 1 {
            let confirmation = load.confirm_overwrite(transport, target, options).boxed();
            job.run_until_cancelled(confirmation).await?;
        }
        let error = match load.upload(transport, target, options).boxed().await {
            Ok(result) => break (load, result),
            Err(error) if attempt_count < MAX_ATTEMPTS && may_follow_from_change(&error) => error,
            Err(error) => return Err(error),
        };
        record = job.run_until_cancelled(read_record()).await?;
        let is_conflict = matches!(error.kind(), ErrorKind::Conflict | ErrorKind::AlreadyExists);
        if is_conflict && record.revision != load.record.revision {
            job.progress.send_notice(
                "another run loaded files first, so the new files are determined again",
            );
        } else if !load.has_changed_file().await? {
            return Err(error);
        }
    };

    let plan = &load.plan;
    report_plan(&files, plan, options.changed_files, &job.progress);
    report_overwrite(&target.table, &load.record, &job.progress);
    let mut changed_files = list_paths(&files, &plan.changed_files);
    changed_files.extend(list_paths(&files, &plan.ambiguous_files));
    let result = UploadResult {
        skipped_files,
        loaded_file_count: plan.loaded_file_count,
        changed_files,
        deferred_files: list_paths(&files, &plan.deferred_files),
        ..result
    };
    // Freeing a large listing and its record takes a measurable share of a run.
    drop(cpu::spawn(move || {
        drop((files, load));
        Ok(())
    }));
    Ok(result)
}

/// Returns whether a concurrent run, or a write to a file while it is read, can cause `error`.
fn may_follow_from_change(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::Conflict
            | ErrorKind::AlreadyExists
            | ErrorKind::BadData
            | ErrorKind::NotFound
            | ErrorKind::Storage
    )
}

/// Fails if `bad_file` is a listed file, even one that this run does not read.
fn validate_bad_file(files: &[ListedFile], options: &UploadOptions) -> Result<()> {
    let Some(Ok(bad_file)) = options.bad_file.as_deref().map(Path::canonicalize) else {
        return Ok(());
    };
    let is_bad_file = |file: &&ListedFile| {
        file.canonical_path()
            .is_some_and(|path| path.starts_with(&bad_file))
    };
    if let Some(file) = files.iter().find(is_bad_file) {
        bail!(
            Invalid,
            "{} is both an input and the bad file; choose a `bad_file` outside the input",
            quote_text(file.path())
        );
    }
    Ok(())
}

/// One attempt: a plan, with the listing and the revision of the record that it is based on.
struct FileLoad {
    files: Arc<Vec<ListedFile>>,
    record: LoadRecord,
    plan: LoadPlan,
}

impl FileLoad {
    async fn plan(
        files: Arc<Vec<ListedFile>>,
        record: LoadRecord,
        options: &UploadOptions,
    ) -> Result<Arc<Self>> {
        let plan_options = PlanOptions {
            changed_files: options.changed_files,
            min_age: options.min_age,
        };
        let cancellation = CancellationToken::new();
        let _cancel_on_drop = cancellation.clone().drop_guard();
        run_blocking(move || {
            let plan = plan_load(&files, &record.files, plan_options, &cancellation)?;
            Ok(Arc::new(Self {
                files,
                record,
                plan,
            }))
        })
        .await
    }

    fn list_pending_files(&self) -> impl Iterator<Item = &ListedFile> {
        self.plan
            .pending_files
            .iter()
            .map(|(index, _)| &self.files[*index])
    }

    async fn has_changed_file(self: &Arc<Self>) -> Result<bool> {
        let load = self.clone();
        run_blocking(move || Ok(load.list_pending_files().any(ListedFile::has_changed))).await
    }

    /// Lets later runs continue after an overwrite, if the listing has exactly the recorded files.
    /// The overwrite then had no file of this source that the record lacks.
    async fn confirm_overwrite(
        &self,
        transport: &Arc<Transport>,
        target: &Target,
        options: &UploadOptions,
    ) -> Result<()> {
        let counts = [self.files.len(), self.record.files.len()];
        if !self.record.has_overwrite_rows
            || options.scan == ScanMode::Only
            || counts != [self.plan.loaded_file_count; 2]
        {
            return Ok(());
        }
        let update = self.record.build_update(String::new(), Vec::new());
        match commit_without_rows(transport, target, update).await {
            Err(error) if error.kind() != ErrorKind::Conflict => Err(error),
            Ok(_) | Err(_) => Ok(()),
        }
    }

    async fn upload(
        self: &Arc<Self>,
        transport: &Arc<Transport>,
        target: &Target,
        options: &UploadOptions,
    ) -> Result<UploadResult> {
        let sources: Vec<_> = self
            .list_pending_files()
            .map(ListedFile::create_source)
            .collect();
        if sources.is_empty() {
            if self.record.version.is_none() && options.create.is_none() {
                // Unlike the read of one record, this fails if the table does not exist.
                list_load_records(transport, target).await?;
            }
            return build_up_to_date_result(&options.commit, "file");
        }
        upload_sources(transport, sources, target, options, Some(self.clone())).await
    }
}

impl LoadTracker for FileLoad {
    fn add_to_commit(&self, commit: &mut CommitOptions) -> Result<()> {
        let new_entries = self
            .plan
            .pending_files
            .iter()
            .map(|(index, location)| (location, self.files[*index].get_fingerprint()));
        let refreshed_entries = self
            .plan
            .refreshed_entries
            .iter()
            .map(|(location, fingerprint)| (location, *fingerprint));
        // A location occurs once, with the fingerprint of what this commit loads if there is one.
        let entries: BTreeMap<_, _> = refreshed_entries.chain(new_entries).collect();
        let entries = entries
            .into_iter()
            .map(|(location, fingerprint)| (location.clone(), fingerprint.to_string()));
        commit.load_update = Some(self.record.build_update(String::new(), entries.collect()));
        Ok(())
    }
}
