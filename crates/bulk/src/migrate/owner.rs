//! The protocol for one owner: copy while live, lock, copy the changes, switch, unlock.
//!
//! - Each intent is durable before its hook runs, so a later run knows which owners may be locked.
//! - Before the intent to switch, any failure is followed by an unlock. After it, only a successful
//!   switch is, because writes to the source would be lost.
//! - The destination records the switch before the hook runs, so no run overwrites what the
//!   application later writes there.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use tunnel_runtime::{Backoff, run_blocking};
use tunnel_types::{Error, ErrorKind, Result, bail, error, quote_text};

use super::context::MigrationContext;
use super::copy_manifest::CopyManifest;
use super::destination::SwitchStage;
use super::hooks::{HookKind, Hooks};
use super::journal::{OwnerStatus, OwnerStep};
use super::mirror::OwnerMirror;
use super::names::ROOT_OWNER;
use super::pass::Pass;
use super::scheduler::Phase;

const MAX_LIVE_PASSES: u32 = 5;
/// The pass between the last listing of the destination and the lock.
const PRE_LOCK_PASS_NUMBER: u32 = MAX_LIVE_PASSES + 1;
/// One pass copies the changes, one copies files whose names were blocked, and one verifies.
const MAX_LOCKED_PASSES: u32 = 3;
/// Little can change during a pass this short, so another pass would not shorten the lock.
const SHORT_PASS_DURATION: Duration = Duration::from_millis(200);
/// How long a failing switch or unlock hook is retried.
const HOOK_RETRY_TIMEOUT: Duration = Duration::from_secs(3);

/// Runs `operation` for each owner in its own task, with at most `owner_concurrency` at once.
pub(super) async fn run_for_each_owner<F>(
    context: &Arc<MigrationContext>,
    owners: impl IntoIterator<Item = String>,
    operation: fn(OwnerMigration) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let spawn_task = |name| {
        let context = context.clone();
        tokio::spawn(operation(OwnerMigration { context, name }))
    };
    let mut results = stream::iter(owners)
        .map(spawn_task)
        .buffer_unordered(context.options.owner_concurrency);
    while let Some(result) = results.next().await {
        if let Err(cause) = result {
            let error = Error::from_source(ErrorKind::Internal, "an owner's task failed", cause);
            context.abort_run(error);
        }
    }
}

/// Its operations record their outcome as the owner's status, and must run to completion.
pub(super) struct OwnerMigration {
    context: Arc<MigrationContext>,
    name: String,
}

impl OwnerMigration {
    pub(super) async fn migrate(self) {
        self.record_status(OwnerStep::Copying.into());
        let hooks = self.context.options.get_active_hooks();
        let result = self.run_cancellable(self.copy_live(hooks.is_some())).await;
        match (result, hooks) {
            (Err(error), _) => self.mark_failed(&error),
            (Ok(_), None) => self.record_status(OwnerStep::Copied.into()),
            (Ok(mirror), Some(hooks)) => self.cut_over(hooks, &mirror).await,
        }
    }

    /// Unlocks an owner that an earlier run may have left locked.
    pub(super) async fn recover(self) {
        use OwnerStep::*;
        let Some(hooks) = self.context.options.get_active_hooks() else {
            return;
        };
        match self.context.journal.get_step(&self.name) {
            Locking => {
                let cause = error!(Interrupted, "interrupted");
                self.roll_back(hooks, &cause).await;
            }
            Switching => self.switch_and_unlock(hooks, None).await,
            Unlocking => self.unlock_after_switch(hooks, None).await,
            Pending | Copying | Switched | Copied | Failed => {}
        }
    }

    async fn run_cancellable<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let result = self.context.options.job.run_until_cancelled(work).await;
        // The store has already retried until its timeout, so other owners would fail as well.
        if let Err(error) = &result
            && error.is_retryable()
        {
            self.context.abort_run(error.clone());
        }
        result
    }

    async fn copy_live(&self, will_lock: bool) -> Result<Arc<OwnerMirror>> {
        let mirror = OwnerMirror::open(self.context.clone(), &self.name).await?;
        let result = self.run_live_passes(&mirror, will_lock).await;
        // The files that were copied count as completed even if others failed.
        if !will_lock {
            mirror.with_manifest(CopyManifest::mark_completed).await?;
        }
        result.map(|()| mirror)
    }

    async fn run_live_passes(&self, mirror: &Arc<OwnerMirror>, will_lock: bool) -> Result<()> {
        let max_pass_count = if self.context.options.dry_run {
            1
        } else {
            MAX_LIVE_PASSES
        };
        for number in 1..=max_pass_count {
            let started_at = Instant::now();
            let pass = Pass {
                number,
                phase: Phase::Live,
                is_last: number == max_pass_count && !will_lock,
                reports_skipped: number == 1 && !will_lock,
            };
            let counters = mirror.run_pass(pass).await?;
            let is_ready_to_lock = started_at.elapsed() < SHORT_PASS_DURATION
                && counters.blocked_count + counters.modified_during_read_count == 0;
            if counters.difference_count == 0 || (will_lock && is_ready_to_lock) {
                break;
            }
        }
        if will_lock {
            // The passes may have taken hours. A listing under the lock would prolong it.
            mirror.reconcile_manifest().await?;
            let pass = Pass {
                number: PRE_LOCK_PASS_NUMBER,
                phase: Phase::Live,
                is_last: false,
                reports_skipped: false,
            };
            mirror.run_pass(pass).await?;
        }
        Ok(())
    }

    /// Succeeds only after a pass that finds no difference.
    async fn run_locked_passes(&self, mirror: &Arc<OwnerMirror>) -> Result<()> {
        let mut max_difference_count = u64::MAX;
        for round in 1..=MAX_LOCKED_PASSES {
            let pass = Pass {
                number: PRE_LOCK_PASS_NUMBER + round,
                phase: Phase::Locked,
                is_last: round > 1,
                reports_skipped: round == 1,
            };
            let counters = mirror.run_pass(pass).await?;
            if counters.difference_count == 0 {
                return Ok(());
            }
            if counters.modified_during_read_count > 0
                || counters.difference_count > max_difference_count
            {
                break;
            }
            // If the lock works, only the blocked files can differ in the next pass.
            max_difference_count = counters.blocked_count;
        }
        bail!(
            Conflict,
            "its files changed while it was locked; the lock hook must block all writes and wait for those in flight"
        )
    }

    async fn cut_over(&self, hooks: &Hooks, mirror: &Arc<OwnerMirror>) {
        if self.context.is_cancelled() {
            return self.record_status(OwnerStep::Pending.into());
        }
        if let Err(error) = self.persist_intent(OwnerStep::Locking).await {
            return self.mark_failed(&error);
        }
        let locked_at = Instant::now();
        match self.lock_and_copy(hooks, mirror).await {
            Ok(()) => self.switch_and_unlock(hooks, Some(locked_at)).await,
            Err(error) => self.roll_back(hooks, &error).await,
        }
        if self.context.journal.get_step(&self.name) == OwnerStep::Switched {
            mirror.delete_manifest();
        }
    }

    async fn lock_and_copy(&self, hooks: &Hooks, mirror: &Arc<OwnerMirror>) -> Result<()> {
        self.run_hook(hooks, HookKind::Lock).await?;
        self.run_cancellable(self.run_locked_passes(mirror)).await
    }

    /// Unlocks the owner while the source is still authoritative.
    async fn roll_back(&self, hooks: &Hooks, cause: &Error) {
        match self.run_hook_with_retry(hooks, HookKind::Unlock).await {
            Ok(()) => self.mark_failed(cause),
            Err(error) => {
                let error = error.with_context(format!("{cause}; then"));
                self.mark_stuck(OwnerStep::Locking, &error);
            }
        }
    }

    /// Cancellation does not interrupt this.
    async fn switch_and_unlock(&self, hooks: &Hooks, locked_at: Option<Instant>) {
        match self.switch_to_destination(hooks).await {
            Ok(()) => self.unlock_after_switch(hooks, locked_at).await,
            Err(error) => self.mark_stuck(OwnerStep::Switching, &error),
        }
    }

    async fn switch_to_destination(&self, hooks: &Hooks) -> Result<()> {
        self.persist_intent(OwnerStep::Switching).await?;
        self.record_switch_stage(SwitchStage::Started).await?;
        self.run_hook_with_retry(hooks, HookKind::Switch).await
    }

    async fn unlock_after_switch(&self, hooks: &Hooks, locked_at: Option<Instant>) {
        // Without this record a later run only repeats the switch hook, so unlock regardless.
        let _ = self.persist_intent(OwnerStep::Unlocking).await;
        if let Err(error) = self.run_hook_with_retry(hooks, HookKind::Unlock).await {
            return self.mark_stuck(OwnerStep::Unlocking, &error);
        }
        self.record_status(OwnerStatus {
            step: OwnerStep::Switched,
            reason: None,
            locked_seconds: locked_at.map(|instant| instant.elapsed().as_secs_f64()),
        });
        // Without this record a run that has lost the journal only repeats the last two hooks.
        let _ = self.record_switch_stage(SwitchStage::Finished).await;
    }

    async fn run_hook(&self, hooks: &Hooks, kind: HookKind) -> Result<()> {
        let hooks_directory = self.context.journal.get_hooks_directory();
        hooks.run_hook(kind, &self.name, &hooks_directory).await
    }

    async fn run_hook_with_retry(&self, hooks: &Hooks, kind: HookKind) -> Result<()> {
        Backoff::new(HOOK_RETRY_TIMEOUT)
            .retry(|| self.run_hook(hooks, kind))
            .await
    }

    async fn record_switch_stage(&self, stage: SwitchStage) -> Result<()> {
        let directory_id = self.context.get_directory_id(&self.name);
        let records = &self.context.switch_records;
        records.record_stage(stage, &self.name, directory_id).await
    }

    /// Records a step durably.
    async fn persist_intent(&self, step: OwnerStep) -> Result<()> {
        let context = self.context.clone();
        let name = self.name.clone();
        run_blocking(move || {
            context.journal.record_status(&name, step.into())?;
            context.journal.sync()
        })
        .await
    }

    /// Records a status that is safe to lose in a crash, and therefore is not synced.
    fn record_status(&self, status: OwnerStatus) {
        if let Err(error) = self.context.journal.record_status(&self.name, status) {
            self.context.abort_run(error);
        }
    }

    fn record_failure(&self, step: OwnerStep, outcome: &str, error: &Error) {
        let subject = if self.name == ROOT_OWNER {
            "the top level of the source".into()
        } else {
            format!("owner {}", quote_text(&self.name))
        };
        let progress = &self.context.options.job.progress;
        progress.send_notice(format!("{subject} {outcome}: {error}"));
        self.record_status(OwnerStatus {
            step,
            reason: Some(error.message().into()),
            locked_seconds: None,
        });
    }

    /// An interrupted owner returns to `Pending` instead.
    fn mark_failed(&self, error: &Error) {
        if error.kind() == ErrorKind::Interrupted {
            self.record_status(OwnerStep::Pending.into());
        } else {
            self.record_failure(OwnerStep::Failed, "failed", error);
        }
    }

    fn mark_stuck(&self, step: OwnerStep, error: &Error) {
        self.record_failure(step, "stays locked", error);
        self.context.count_stuck_owner();
    }
}
