//! Finalizes upload sessions that their clients abandoned, and archives those that have ended.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use tokio::sync::Mutex;
use tunnel_table::{collect_concurrently, run_concurrently};
use tunnel_types::{ErrorKind, Result, SessionId};

use super::archiver::archive_sessions;
use super::finalizer::SessionFinalizer;
use super::repository::SessionRepository;
use super::session::{SessionSummary, UploadSession};

/// On average, one in this many new sessions starts archiving in the background. The trigger needs
/// no state, so it also works for processes that make only one upload.
const SESSIONS_PER_ARCHIVE_RUN: u128 = 256;
/// Such a run archives nothing unless it can fill an object with this many sessions.
const MIN_BACKGROUND_SESSION_COUNT: usize = 64;

/// A session that is open, or is decided but has no outcome yet. Its staged files are still needed.
pub(crate) struct UnfinishedSession {
    pub(crate) session: UploadSession,
    /// Milliseconds since the Unix epoch.
    pub(crate) last_write_at: i64,
}

/// What a sweep finds for a session that is not archived.
enum SessionState {
    Unfinished(Box<UnfinishedSession>),
    /// It has no outcome, and its session record is damaged.
    Unreadable,
    Ended,
}

/// Scans the upload sessions in the home store.
pub(crate) struct UploadSweeper {
    pub(crate) repository: Arc<SessionRepository>,
    pub(crate) finalizer: Arc<SessionFinalizer>,
    /// Keeps this replica from archiving the same sessions twice.
    archive_lock: Mutex<()>,
}

impl UploadSweeper {
    pub(crate) fn new(
        repository: Arc<SessionRepository>,
        finalizer: Arc<SessionFinalizer>,
    ) -> Self {
        Self {
            repository,
            finalizer,
            archive_lock: Mutex::default(),
        }
    }

    /// Finalizes sessions that are decided or have timed out, archives ended ones, and returns the
    /// unfinished ones whose session record is intact.
    pub(crate) async fn sweep_sessions(&self) -> Result<Vec<UnfinishedSession>> {
        let summaries = self.repository.list_all_sessions().await?;
        let states = self.resolve_states(&summaries, false).await?;
        let sessions = states.into_iter().filter_map(|state| match state {
            SessionState::Unfinished(unfinished) => Some(*unfinished),
            SessionState::Unreadable | SessionState::Ended => None,
        });
        Ok(sessions.collect())
    }

    /// Sweeps, and returns the sessions whose files a vacuum must keep: those that may still commit
    /// them, and those whose outcome is unreadable. A dry run writes nothing.
    pub(crate) async fn list_active_writers(&self, is_dry_run: bool) -> Result<HashSet<SessionId>> {
        let summaries = self.repository.list_all_sessions().await?;
        let states = self.resolve_states(&summaries, is_dry_run).await?;
        let mut checks = Vec::new();
        for (&id, state) in summaries.keys().zip(states) {
            checks.push(async move {
                let is_active = match state {
                    SessionState::Unfinished(_) | SessionState::Unreadable => true,
                    SessionState::Ended => match self.repository.read_outcome(id).await {
                        Err(error) if error.kind() == ErrorKind::Damaged => true,
                        result => result.map(|_| false)?,
                    },
                };
                Ok(is_active.then_some(id))
            });
        }
        Ok(collect_concurrently(checks).await?.into_iter().collect())
    }

    /// Starts archiving in the background, if `new_session_id` is one of the ids that trigger it.
    pub(super) fn schedule_archiving(self: &Arc<Self>, new_session_id: SessionId) {
        if !new_session_id.0.is_multiple_of(SESSIONS_PER_ARCHIVE_RUN) {
            return;
        }
        let sweeper = self.clone();
        self.finalizer.catalog.background_tasks().spawn(async move {
            match sweeper.repository.list_all_sessions().await {
                Ok(summaries) => {
                    sweeper
                        .try_archive_sessions(&summaries, MIN_BACKGROUND_SESSION_COUNT)
                        .await;
                }
                Err(error) => tracing::warn!(%error, "could not list upload sessions"),
            }
        });
    }

    /// A failure, as on a full disk, must not fail the caller: a later run repeats the work.
    async fn try_archive_sessions(
        &self,
        summaries: &BTreeMap<SessionId, SessionSummary>,
        min_session_count: usize,
    ) {
        if let Ok(_guard) = self.archive_lock.try_lock()
            && let Err(error) =
                archive_sessions(&self.repository, summaries, min_session_count).await
        {
            tracing::warn!(%error, "could not archive ended upload sessions");
        }
    }

    /// Returns the state of each of `summaries`, in their order.
    async fn resolve_states(
        &self,
        summaries: &BTreeMap<SessionId, SessionSummary>,
        is_dry_run: bool,
    ) -> Result<Vec<SessionState>> {
        let mut resolutions = Vec::new();
        for (&id, summary) in summaries {
            resolutions.push(self.resolve_state(id, summary, is_dry_run));
        }
        let states = run_concurrently(resolutions).await?;
        if !is_dry_run {
            self.try_archive_sessions(summaries, 1).await;
        }
        Ok(states)
    }

    async fn resolve_state(
        &self,
        id: SessionId,
        summary: &SessionSummary,
        is_dry_run: bool,
    ) -> Result<SessionState> {
        if summary.has_ended() {
            return Ok(SessionState::Ended);
        }
        let session = match self.repository.find_session(id).await {
            Ok(Some(session)) => session,
            Ok(None) => return Ok(SessionState::Ended),
            Err(error) if error.kind() == ErrorKind::Damaged => {
                tracing::warn!(session = %id, %error, "skipped a damaged session");
                return Ok(SessionState::Unreadable);
            }
            Err(error) => return Err(error),
        };
        let last_write_at = summary.last_write_at;
        let has_timed_out = self.repository.has_timed_out(last_write_at);
        if is_dry_run {
            // A sweep would expire it.
            if has_timed_out && !summary.has_decision {
                return Ok(SessionState::Ended);
            }
        } else if has_timed_out || summary.has_decision {
            match self.finalizer.resolve_outcome(&session).await {
                Ok(Some(_)) => return Ok(SessionState::Ended),
                Ok(None) => {}
                Err(error) => tracing::warn!(session = %id, %error, "could not finalize a session"),
            }
        }
        Ok(SessionState::Unfinished(Box::new(UnfinishedSession {
            session,
            last_write_at,
        })))
    }
}
