//! `tunnel migrate tree`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use tunnel_bulk::migrate::{
    DEFAULT_KEY_LAYOUT, DestinationLocation, Hooks, MigrationOptions, MigrationPaths,
    MigrationSummary, collect_owners, get_migration_status, migrate_tree,
};
use tunnel_jobs::{Job, JobEnvironment, JobKey};
use tunnel_types::Result;
use tunnel_types::units::{parse_duration, parse_size};

use super::migration_report::MigrationReport;
use crate::context::Context;
use crate::exit::{CommandResult, Failure};
use crate::jobs::{
    JobOutput, JobRequest, build_object_job_identity, create_unrecorded_job, run_job,
};
use crate::output::console::Console;

#[derive(Args)]
pub(crate) struct MigrateTree {
    /// The directory to copy. It is never modified
    source: PathBuf,
    /// A directory, or s3://BUCKET/PREFIX/
    destination: String,
    /// Counts the files that would be copied and lists those that would not. Writes nothing, and runs no hook
    #[arg(long)]
    dry_run: bool,
    /// Only shows which owners are pending, copying, locked, switched and failed
    #[arg(long, conflicts_with = "dry_run")]
    status: bool,
    /// The template of destination keys: {owner} or its path segments {1}, {2}..., ending in /{path}
    #[arg(long, value_name = "TEMPLATE", default_value = DEFAULT_KEY_LAYOUT)]
    key_layout: String,
    /// Replaces objects that this migration did not write, if their contents differ
    #[arg(long)]
    overwrite: bool,
    /// Treats files as deleted even if their owner has none left, or their file system is unmounted
    #[arg(long)]
    even_if_empty: bool,
    /// The maximum number of bytes to copy per second, such as 50MB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    bandwidth: Option<u64>,
    /// The number of files to copy concurrently
    #[arg(long, value_name = "N", default_value = "32")]
    workers: usize,

    /// The directory depth of the owners. An owner's name is its relative path
    #[arg(long, value_name = "N", default_value = "1", help_heading = "Owners")]
    owner_depth: usize,
    /// Migrates only this owner. May be repeated
    #[arg(long, value_name = "NAME", help_heading = "Owners")]
    owner: Vec<String>,
    /// Migrates only the owners in this file, one on each line
    #[arg(long, value_name = "FILE", help_heading = "Owners")]
    owners_from: Option<PathBuf>,
    /// The number of owners to migrate concurrently, and so the maximum number that are locked
    #[arg(long, value_name = "N", default_value = "16", help_heading = "Owners")]
    owners_at_once: usize,

    /// Blocks the writes of $TUNNEL_OWNER, and returns once those in flight have finished
    #[arg(long, value_name = "CMD", requires_all = ["switch", "unlock"], help_heading = "Hooks")]
    lock: Option<String>,
    /// Points $TUNNEL_OWNER to the destination
    #[arg(long, value_name = "CMD", requires_all = ["lock", "unlock"], help_heading = "Hooks")]
    switch: Option<String>,
    /// Allows the writes of $TUNNEL_OWNER again. Every hook must be idempotent
    #[arg(long, value_name = "CMD", requires_all = ["lock", "switch"], help_heading = "Hooks")]
    unlock: Option<String>,
    /// A hook that runs longer is killed, and counts as failed
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_duration, help_heading = "Hooks")]
    hook_timeout: Duration,
    /// Switches owners even if they have symbolic links, which are not copied
    #[arg(long, help_heading = "Hooks")]
    skip_links: bool,
}

impl MigrateTree {
    pub(super) async fn run(&self, context: &Context) -> CommandResult {
        let console = &context.console;
        let paths = MigrationPaths::resolve(&self.source, &self.destination)?;
        let migration_key = compute_migration_key(&paths);
        let history = context.locate_history()?;
        let journal_directory = history.get_shared_state_directory(&migration_key);
        let mut options = self.build_options(console, journal_directory)?;
        options.validate(&paths)?;
        if self.status {
            let status = get_migration_status(&paths, options).await?;
            return Ok(MigrationReport::new(status, console).print_status()?);
        }
        if self.dry_run {
            options.job = create_unrecorded_job(context)?;
            let migration = migrate_tree(&paths, options).await?;
            return self.report_outcome(migration, console).map(drop);
        }
        let request = JobRequest {
            identity: build_object_job_identity(context),
            restart: false,
            resumable: true,
            requires_journal: true,
        };
        let migrate = async |job: Job| {
            // This run continues every earlier job on the same paths, whatever its options were.
            if let Some(journal) = &job.journal {
                journal.save_state(&migration_key)?;
                journal.supersede_jobs(|other_key: JobKey| other_key == migration_key);
            }
            let migration = migrate_tree(&paths, MigrationOptions { job, ..options }).await?;
            let summary = self.report_outcome(migration, console)?;
            Ok(JobOutput { value: (), summary })
        };
        run_job(context, request, migrate).await.map(drop)
    }

    fn build_options(
        &self,
        console: &Console,
        journal_directory: PathBuf,
    ) -> Result<MigrationOptions> {
        Ok(MigrationOptions {
            journal_directory,
            hooks: self.build_hooks(),
            owner_depth: self.owner_depth,
            owners: collect_owners(&self.owner, self.owners_from.as_deref())?,
            key_layout: self.key_layout.clone(),
            overwrite: self.overwrite,
            skip_links: self.skip_links,
            allow_empty: self.even_if_empty,
            worker_count: self.workers,
            owner_concurrency: self.owners_at_once,
            max_bytes_per_second: self.bandwidth,
            dry_run: self.dry_run,
            render_message: Some(console.create_message_renderer()),
            job: Job::default(),
        })
    }

    fn build_hooks(&self) -> Option<Hooks> {
        Some(Hooks {
            lock: self.lock.clone()?,
            switch: self.switch.clone()?,
            unlock: self.unlock.clone()?,
            timeout: self.hook_timeout,
        })
    }

    /// Prints the result of a run. Returns its summary line, or fails if work remains.
    fn report_outcome(
        &self,
        migration: MigrationSummary,
        console: &Console,
    ) -> CommandResult<String> {
        let file_count = migration.report.copied_count + migration.report.failed_count;
        let has_started = !migration.owners.is_empty() || file_count > 0;
        if !has_started && let Some(error) = migration.error {
            return Err(error.into());
        }
        let report = MigrationReport::new(migration, console);
        let summary = report.format_summary(&self.destination, self.dry_run);
        console.print_summary(&report.to_json(self.dry_run), &summary);
        let Some(error) = report.build_incomplete_error() else {
            return Ok(summary);
        };
        console.reserve_stdout();
        Err(Failure {
            error,
            is_partial: !self.dry_run,
        })
    }
}

fn compute_migration_key(paths: &MigrationPaths) -> JobKey {
    match &paths.destination {
        DestinationLocation::Bucket { name, prefix } => {
            let environment = JobEnvironment::for_object_job();
            JobKey::for_tree_to_bucket(&paths.source, name, prefix, &environment)
        }
        DestinationLocation::Directory(directory) => {
            JobKey::for_tree_to_directory(&paths.source, directory)
        }
    }
}
