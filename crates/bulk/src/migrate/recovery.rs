//! Reconciles the journal with the destination, and recovers owners that an earlier run left
//! locked.

use std::sync::Arc;

use futures::{StreamExt, stream};
use tunnel_types::{Result, bail, format_name, quote_text};

use super::context::MigrationContext;
use super::destination::SwitchStage;
use super::journal::OwnerStep;
use super::owner::{OwnerMigration, run_for_each_owner};
use super::report::EntryStatus;

/// Unlocks every locked owner that can be unlocked. Without hooks, fails if any owner is locked.
pub(super) async fn recover_earlier_runs(context: &Arc<MigrationContext>) -> Result<()> {
    let MigrationContext {
        options, journal, ..
    } = &**context;
    let hooks = options.get_active_hooks();
    if let Some(hooks) = hooks {
        hooks
            .wait_for_orphaned_hooks(&journal.get_hooks_directory(), &options.job.progress)
            .await?;
    }
    // These only need the unlock hook, so they are released even if neither side is reachable.
    let needs_only_unlock = |step: OwnerStep| step.is_locked() && step != OwnerStep::Switching;
    recover_owners(context, journal.find_owners(needs_only_unlock)).await;
    verify_destination_has_records(context).await?;
    let switching_owners = journal.find_owners(|step| step == OwnerStep::Switching);
    recover_owners(context, switching_owners).await;
    let unfinished_owners = options
        .job
        .run_until_cancelled(import_switch_records(context))
        .await?;
    recover_owners(context, unfinished_owners).await;

    if hooks.is_none() && !options.dry_run && !journal.find_owners(OwnerStep::is_locked).is_empty()
    {
        bail!(
            Conflict,
            "nothing is copied without hooks while owners are locked"
        );
    }
    Ok(())
}

/// Does nothing in a run without active hooks.
async fn recover_owners(context: &Arc<MigrationContext>, owners: Vec<String>) {
    if context.options.get_active_hooks().is_some() {
        run_for_each_owner(context, owners, OwnerMigration::recover).await;
    }
}

/// Fails if owners were switched to a destination that has since been emptied or unmounted.
async fn verify_destination_has_records(context: &MigrationContext) -> Result<()> {
    let recorded_owners = context
        .journal
        .find_owners(|step| matches!(step, OwnerStep::Switching | OwnerStep::Switched));
    if let Some(owner) = recorded_owners.first()
        && context.switch_records.has_layout_record().await == Ok(false)
    {
        bail!(
            Conflict,
            "{} was switched to {}, which has lost its records and possibly its files; mount or restore it, \
             or, if no application has used it, delete {} to start over",
            quote_text(owner),
            context.destination.get_url(""),
            format_name(context.options.journal_directory.display())
        );
    }
    Ok(())
}

/// Applies the destination's switch records to the journal, in memory. Returns the owners whose
/// switch started but did not finish, and is missing from the journal.
pub(super) async fn import_switch_records(context: &MigrationContext) -> Result<Vec<String>> {
    let MigrationContext {
        journal,
        switch_records,
        ..
    } = context;
    let mut started_owners = switch_records.list_owners(SwitchStage::Started).await?;
    if started_owners.is_empty() {
        return Ok(started_owners);
    }
    switch_records
        .validate_layout(context.layout.signature())
        .await?;
    let is_missing_from_journal = |owner: &String| !journal.get_step(owner).has_started_switch();
    started_owners.retain(is_missing_from_journal);
    exclude_name_collisions(context, started_owners.clone()).await?;
    for owner in switch_records.list_owners(SwitchStage::Finished).await? {
        if is_missing_from_journal(&owner) {
            journal.set_step_in_memory(&owner, OwnerStep::Switched);
        }
    }
    started_owners.retain(is_missing_from_journal);
    for owner in &started_owners {
        journal.set_step_in_memory(owner, OwnerStep::Switching);
    }
    Ok(started_owners)
}

/// Finds owners whose name was switched from another source directory. They are marked as switched
/// so that nothing is copied or run for them, and are reported as failed.
async fn exclude_name_collisions(context: &MigrationContext, owners: Vec<String>) -> Result<()> {
    let check_collision = |owner: String| async move {
        let directory_id = context.get_directory_id(&owner);
        let records = &context.switch_records;
        let has_collision =
            !directory_id.is_empty() && records.has_different_origin(&owner, &directory_id).await?;
        Result::<_>::Ok(has_collision.then_some(owner))
    };
    let mut results = stream::iter(owners)
        .map(check_collision)
        .buffer_unordered(context.options.worker_count);
    while let Some(result) = results.next().await {
        let Some(owner) = result? else { continue };
        context
            .journal
            .set_step_in_memory(&owner, OwnerStep::Switched);
        let requested_owners = context.options.owners.as_ref();
        if requested_owners.is_none_or(|requested_owners| requested_owners.contains(&owner)) {
            let reason = "an owner with this name was switched from another directory, so this one is not copied";
            context
                .reporter
                .report_entry(owner, EntryStatus::Failed, reason);
        }
    }
    Ok(())
}
