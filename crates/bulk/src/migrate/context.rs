//! The state that all owners of one run share.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use tunnel_runtime::run_blocking;
use tunnel_types::{Error, Result, error};

use super::destination::{Destination, SwitchRecords};
use super::journal::MigrationJournal;
use super::layout::KeyLayout;
use super::options::MigrationOptions;
use super::paths::MigrationPaths;
use super::report::Reporter;
use super::scheduler::Scheduler;

/// When this many owners cannot be unlocked, the hooks are presumed broken and the run aborts,
/// since it would otherwise lock every owner.
const MAX_STUCK_OWNERS: usize = 5;

pub(super) struct MigrationContext {
    pub(super) source: PathBuf,
    pub(super) options: MigrationOptions,
    pub(super) layout: KeyLayout,
    pub(super) journal: MigrationJournal,
    pub(super) destination: Destination,
    pub(super) switch_records: SwitchRecords,
    pub(super) scheduler: Scheduler,
    pub(super) reporter: Reporter,
    stuck_owner_count: AtomicUsize,
    abort_cause: OnceLock<Error>,
}

impl MigrationContext {
    pub(super) async fn open(
        paths: &MigrationPaths,
        mut options: MigrationOptions,
        is_writable: bool,
    ) -> Result<Arc<Self>> {
        options.validate(paths)?;
        // With a child token, aborting the run cancels nothing else of the caller's.
        options.job.cancellation = options.job.cancellation.child_token();
        let layout = KeyLayout::parse(&options.key_layout, options.owner_depth)?;
        let journal_directory = options.journal_directory.clone();
        let journal =
            run_blocking(move || MigrationJournal::open(&journal_directory, is_writable)).await?;
        let destination = Destination::open(&paths.destination).await?;
        let job_journal = options.job.journal.as_ref();
        let reporter = Reporter::new(
            job_journal.map(|journal| journal.get_file_path("exceptions.csv")),
            options.job.progress.clone(),
            options.render_message.clone(),
        );
        Ok(Arc::new(Self {
            source: paths.source.clone(),
            layout,
            journal,
            switch_records: destination.open_switch_records(),
            destination,
            scheduler: Scheduler::new(options.worker_count, options.max_bytes_per_second),
            reporter,
            stuck_owner_count: AtomicUsize::new(0),
            abort_cause: OnceLock::new(),
            options,
        }))
    }

    /// Cancels the run. The first cause becomes its error.
    pub(super) fn abort_run(&self, cause: Error) {
        let _ = self.abort_cause.set(cause);
        self.options.job.cancellation.cancel();
    }

    pub(super) fn abort_cause(&self) -> Option<&Error> {
        self.abort_cause.get()
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.options.job.cancellation.is_cancelled()
    }

    /// Counts an owner that this run has to leave locked.
    pub(super) fn count_stuck_owner(&self) {
        if self.stuck_owner_count.fetch_add(1, Ordering::Relaxed) + 1 == MAX_STUCK_OWNERS {
            self.abort_run(error!(
                Storage,
                "stopped after {MAX_STUCK_OWNERS} owners stayed locked, to lock no more owners"
            ));
        }
    }

    pub(super) fn get_manifest_path(&self, owner: &str) -> PathBuf {
        self.journal
            .get_manifest_path(owner, self.layout.signature())
    }

    /// Returns the inode number of the owner's directory, which identifies it on any machine that
    /// mounts the source. It is empty if the directory does not exist.
    pub(super) fn get_directory_id(&self, owner: &str) -> String {
        let metadata = self.source.join(owner).metadata();
        metadata.map_or(String::new(), |metadata| metadata.ino().to_string())
    }
}
