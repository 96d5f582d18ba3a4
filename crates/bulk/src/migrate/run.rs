//! The entry points of a tree migration, and the sequence of one run.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::sync::Arc;

use tunnel_runtime::progress::{ProgressEvent, ProgressUnit};
use tunnel_types::{Error, Result, bail, format_name};

use super::context::MigrationContext;
use super::discovery::{list_source, select_owners};
use super::journal::{OwnerStatus, OwnerStep};
use super::names::ROOT_OWNER;
use super::options::MigrationOptions;
use super::owner::{OwnerMigration, run_for_each_owner};
use super::paths::MigrationPaths;
use super::recovery::{import_switch_records, recover_earlier_runs};
use super::report::{EntryStatus, FileReport};

/// The state of a migration at the end of a run.
#[derive(Debug)]
pub struct MigrationSummary {
    /// The selected owners and any other owner that is locked, sorted by name.
    pub owners: Vec<(String, OwnerStatus)>,
    /// What this run did with files.
    pub report: FileReport,
    /// The error that ended the run early.
    pub error: Option<Error>,
}

/// Copies a tree and, given hooks, switches its owners to the destination. It resumes where
/// earlier runs stopped.
///
/// Stop it by cancelling its job. Dropping the future may leave owners locked until the next run.
///
/// # Errors
///
/// Only errors that prevent the run from starting: `Invalid` for invalid options, `Conflict` if
/// another process is migrating the source, and `Storage` if the journal cannot be opened. Later
/// errors are returned in the summary.
pub async fn migrate_tree(
    paths: &MigrationPaths,
    options: MigrationOptions,
) -> Result<MigrationSummary> {
    let is_writable = !options.dry_run;
    let context = MigrationContext::open(paths, options, is_writable).await?;
    let _source_lock = is_writable.then(|| lock_source(&context)).transpose()?;
    let mut selected_owners = BTreeSet::new();
    let result = run_migration(&context, &mut selected_owners).await;
    Ok(build_summary(&context, selected_owners, result.err()))
}

/// Returns the status of each owner without modifying anything. It works during a run.
///
/// # Errors
///
/// `Invalid` for invalid options, `NotFound` if the source or a requested owner does not exist, and
/// any error from reading the journal or the destination.
pub async fn get_migration_status(
    paths: &MigrationPaths,
    options: MigrationOptions,
) -> Result<MigrationSummary> {
    let context = MigrationContext::open(paths, options, false).await?;
    import_switch_records(&context).await?;
    let mut owners = list_source(&context, false).await?.owners;
    owners.extend(find_switched_owners(&context));
    let selected_owners = select_owners(&context, &owners)?;
    Ok(build_summary(&context, selected_owners, None))
}

/// Excludes runs that use another journal, which could overwrite an owner that this run has
/// switched. Runs without hooks may share the source. A file system without locks is not an error.
fn lock_source(context: &MigrationContext) -> Result<Option<File>> {
    let Ok(directory) = File::open(&context.source) else {
        return Ok(None);
    };
    let result = match context.options.hooks {
        Some(_) => directory.try_lock(),
        None => directory.try_lock_shared(),
    };
    if let Err(TryLockError::WouldBlock) = result {
        bail!(
            Conflict,
            "a migration of {} is running in another process; wait for it",
            format_name(context.source.display())
        );
    }
    Ok(Some(directory))
}

/// Sets `selected_owners` as soon as they are known, so that a failed run can report them.
async fn run_migration(
    context: &Arc<MigrationContext>,
    selected_owners: &mut BTreeSet<String>,
) -> Result<()> {
    recover_earlier_runs(context).await?;

    let options = &context.options;
    let selects_all_owners = options.owners.is_none();
    let includes_root = options.includes_root_files();
    let listing = list_source(context, selects_all_owners && !includes_root).await?;
    let switched_owners = find_switched_owners(context);
    context
        .layout
        .validate_disjoint_prefixes(listing.owners.iter().chain(&switched_owners))?;
    *selected_owners = select_owners(context, &listing.owners)?;
    if options.get_active_hooks().is_some() {
        let signature = context.layout.signature();
        let write_record = context.switch_records.record_layout(signature);
        options.job.run_until_cancelled(write_record).await?;
    }
    report_deleted_owners(context, &listing.owners);

    let mut pending_owners = Vec::new();
    if includes_root && (listing.has_root_entries || context.get_manifest_path(ROOT_OWNER).exists())
    {
        pending_owners.push(ROOT_OWNER.to_owned());
    }
    let is_pending = |owner: &&String| needs_copy(context, owner);
    pending_owners.extend(selected_owners.iter().filter(is_pending).cloned());
    migrate_owners(context, pending_owners).await?;

    if includes_root
        && listing.has_root_entries
        && let Some(reason) = context.journal.get_status(ROOT_OWNER).reason
    {
        bail!(Storage, "the top level of the source failed: {reason}");
    }
    if selects_all_owners {
        selected_owners.extend(report_new_owners(context, &listing.owners).await?);
    }
    Ok(())
}

fn find_switched_owners(context: &MigrationContext) -> Vec<String> {
    context
        .journal
        .find_owners(|step| step == OwnerStep::Switched)
}

/// An owner that is still locked after recovery is left for the next run.
fn needs_copy(context: &MigrationContext, owner: &str) -> bool {
    use OwnerStep::*;
    match context.journal.get_step(owner) {
        Pending | Copying | Copied | Failed => true,
        Locking | Switching | Unlocking | Switched => false,
    }
}

async fn migrate_owners(context: &Arc<MigrationContext>, owners: Vec<String>) -> Result<()> {
    for owner in &owners {
        context
            .journal
            .set_step_in_memory(owner, OwnerStep::Pending);
    }
    let progress = &context.options.job.progress;
    progress.send(ProgressEvent::Started(ProgressUnit::Bytes, None));
    let owners = owners.into_iter().take_while(|_| !context.is_cancelled());
    run_for_each_owner(context, owners, OwnerMigration::migrate).await;
    if context.is_cancelled() {
        bail!(Interrupted, "interrupted");
    }
    Ok(())
}

/// Reports owners that an earlier run copied and that no longer exist at the source.
fn report_deleted_owners(context: &MigrationContext, existing_owners: &BTreeSet<String>) {
    let is_unswitched = |step| step != OwnerStep::Switched;
    for owner in context.journal.find_owners(is_unswitched) {
        if owner != ROOT_OWNER
            && !existing_owners.contains(&owner)
            && context.get_manifest_path(&owner).exists()
        {
            let reason =
                "this owner no longer exists at the source; any copies remain at the destination";
            context
                .reporter
                .report_entry(owner, EntryStatus::DestinationOnly, reason);
        }
    }
}

/// Reports and returns the owners that were created during the run.
async fn report_new_owners(
    context: &Arc<MigrationContext>,
    initial_owners: &BTreeSet<String>,
) -> Result<BTreeSet<String>> {
    let mut owners = list_source(context, false).await?.owners;
    owners.retain(|owner| !initial_owners.contains(owner) && needs_copy(context, owner));
    for owner in &owners {
        let reason = "this owner appeared during the run";
        context
            .reporter
            .report_entry(owner.clone(), EntryStatus::NewOwner, reason);
        context
            .journal
            .set_step_in_memory(owner, OwnerStep::Pending);
    }
    Ok(owners)
}

fn build_summary(
    context: &MigrationContext,
    mut owners: BTreeSet<String>,
    error: Option<Error>,
) -> MigrationSummary {
    owners.extend(context.journal.find_owners(OwnerStep::is_locked));
    let attach_status = |owner: String| {
        let status = context.journal.get_status(&owner);
        (owner, status)
    };
    MigrationSummary {
        owners: owners.into_iter().map(attach_status).collect(),
        report: context.reporter.to_report(),
        error: context.abort_cause().cloned().or(error),
    }
}
