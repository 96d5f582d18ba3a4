//! An upload's journal state, and the decision whether its session or small upload can be resumed.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tunnel_formats::input::InferenceScope;
use tunnel_jobs::{Job, Journal};
use tunnel_proto::v1::{Committed, UploadState};
use tunnel_types::{Error, ErrorKind, Result, SessionId, bail, error};

use super::attempt::ReadPolicy;
use super::fingerprint::Fingerprint;
use super::input::UploadInput;
use crate::session::{SmallUploadAttempt, UploadSession};
use crate::transport::Transport;

/// How long a server keeps a session's records after it ends.
const SESSION_RETENTION: Duration = Duration::from_secs(7 * 86_400);

pub(super) const EARLIER_COMMIT_NOTICE: &str =
    "the earlier run of this upload had already committed, so nothing is sent";

/// The serialized names are a stored format.
#[derive(Serialize, Deserialize)]
struct JournalState {
    #[serde(rename = "session")]
    session_id: SessionId,
    #[serde(rename = "at")]
    saved_at: SystemTime,
    #[serde(rename = "input")]
    combined_hash: String,
    #[serde(rename = "load")]
    input_hash: String,
    #[serde(rename = "widened")]
    is_inferred_from_whole_input: bool,
    /// Whether the session has [`ReadPolicy::defers_verification`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    defers_verification: bool,
    /// Whether the session has [`ReadPolicy::allow_partial_passthrough`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    allow_partial_passthrough: bool,
    /// Set if the upload has no session. `session_id` is then its id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    small_upload: Option<SmallUploadAttempt>,
}

impl JournalState {
    fn new(session_id: SessionId, fingerprint: &Fingerprint) -> Self {
        Self {
            session_id,
            saved_at: SystemTime::now(),
            combined_hash: fingerprint.combined_hash.clone(),
            input_hash: fingerprint.input_hash.clone(),
            is_inferred_from_whole_input: false,
            defers_verification: false,
            allow_partial_passthrough: false,
            small_upload: None,
        }
    }

    fn load(job: &Job) -> Option<Self> {
        job.journal.as_deref().and_then(Journal::load_state)
    }

    /// Fails unless an upload that the server does not know may start from the beginning.
    fn check_restart_on_other_server(&self, job: &Job) -> Result<()> {
        // This server would still know a recent session, so that one was on another server.
        let is_recent = self
            .saved_at
            .elapsed()
            .is_ok_and(|age| age < SESSION_RETENTION);
        if !is_recent || job.must_resume {
            bail!(
                NotFound,
                "this server does not know session {}, which the earlier run used; check that the table's history does not list it, and upload again",
                self.session_id
            );
        }
        Ok(())
    }
}

/// What an earlier run of the job means for a small upload.
pub(super) enum EarlierRun {
    /// There was none, or it can never commit.
    Absent,
    /// It used a session, so [`find_resumable_upload`] decides.
    Session,
    /// Its small upload of the same input has not committed, but still may.
    Pending(SmallUploadAttempt),
    /// Its small upload of the same input has committed.
    Committed(SessionId, Committed),
}

pub(super) struct ResumedUpload {
    /// Open or committed.
    pub(super) session: UploadSession,
    /// How the earlier run read the input.
    pub(super) read_policy: ReadPolicy,
}

pub(super) fn save_session(
    journal: &Journal,
    session_id: SessionId,
    fingerprint: &Fingerprint,
    read_policy: ReadPolicy,
) -> Result<()> {
    journal.save_state(&JournalState {
        is_inferred_from_whole_input: read_policy.inference_scope == InferenceScope::WholeInput,
        defers_verification: read_policy.defers_verification,
        allow_partial_passthrough: read_policy.allow_partial_passthrough,
        ..JournalState::new(session_id, fingerprint)
    })
}

pub(super) fn save_small_upload(
    journal: &Journal,
    attempt: SmallUploadAttempt,
    fingerprint: &Fingerprint,
) -> Result<()> {
    let state = JournalState::new(attempt.id, fingerprint);
    journal.save_state(&JournalState {
        small_upload: Some(attempt),
        ..state
    })
}

/// Supersedes the unfinished uploads of the same input, since resuming one would duplicate its rows.
pub(super) fn supersede_earlier_uploads(journal: &Journal, fingerprint: &Fingerprint) {
    journal.supersede_jobs(|state: JournalState| state.input_hash == fingerprint.input_hash);
}

/// Returns the session that the job's journal names, or `None` if the upload starts from the beginning.
pub(super) async fn find_resumable_upload(
    transport: &Arc<Transport>,
    input: &UploadInput<'_>,
) -> Result<Option<ResumedUpload>> {
    if input.tracker.is_some() {
        return Ok(None);
    }
    let job = &input.options.job;
    let Some(state) = JournalState::load(job).filter(|state| state.small_upload.is_none()) else {
        return Ok(None);
    };
    let session = match UploadSession::attach(transport, state.session_id).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return state.check_restart_on_other_server(job).map(|()| None);
        }
        result => result?,
    };
    let is_unchanged = state.combined_hash == input.fingerprint.combined_hash;
    match session.initial_status().state() {
        // Blocks from two snapshots would not be one state of the database.
        UploadState::Open if input.is_snapshot => session.abort().await.map(|()| None),
        UploadState::Open | UploadState::Committed if is_unchanged => {
            let inference_scope = if state.is_inferred_from_whole_input {
                InferenceScope::WholeInput
            } else {
                InferenceScope::Sample
            };
            Ok(Some(ResumedUpload {
                session,
                read_policy: ReadPolicy {
                    inference_scope,
                    defers_verification: state.defers_verification,
                    allow_partial_passthrough: state.allow_partial_passthrough,
                },
            }))
        }
        UploadState::Open => {
            // An abort and a commit exclude each other, so after this the earlier run cannot commit.
            session.abort().await?;
            check_restart_with_changed_input(job).map(|()| None)
        }
        UploadState::Committed => Err(build_changed_after_commit_error()),
        UploadState::Aborted | UploadState::Expired | UploadState::Failed => Ok(None),
    }
}

/// Returns the state of the job's earlier run. It aborts a small upload whose input has changed.
pub(super) async fn find_earlier_run(
    transport: &Transport,
    input: &UploadInput<'_>,
) -> Result<EarlierRun> {
    let job = &input.options.job;
    let Some(state) = JournalState::load(job) else {
        return Ok(EarlierRun::Absent);
    };
    let Some(attempt) = &state.small_upload else {
        return Ok(EarlierRun::Session);
    };
    let is_unchanged = state.combined_hash == input.fingerprint.combined_hash;
    let result = if is_unchanged {
        attempt.find_commit(transport, input.target).await
    } else {
        attempt.abort(transport, input.target).await
    };
    match result {
        Ok(Some(committed)) if is_unchanged => Ok(EarlierRun::Committed(attempt.id, committed)),
        Ok(Some(_)) => Err(build_changed_after_commit_error()),
        Ok(None) if is_unchanged => Ok(EarlierRun::Pending(attempt.clone())),
        Ok(None) => check_restart_with_changed_input(job).map(|()| EarlierRun::Absent),
        Err(error) if error.kind() == ErrorKind::NotFound => state
            .check_restart_on_other_server(job)
            .map(|()| EarlierRun::Absent),
        Err(error) => Err(error),
    }
}

/// Fails if the job must resume the earlier run, which was aborted. Otherwise sends a notice.
fn check_restart_with_changed_input(job: &Job) -> Result<()> {
    if job.must_resume {
        bail!(
            Conflict,
            "the input changed after this upload began, so it cannot be resumed; nothing was committed. Run it again to upload the current input"
        );
    }
    job.progress.send_notice(
        "the input changed after an interrupted run, which committed nothing, so the upload starts again",
    );
    Ok(())
}

fn build_changed_after_commit_error() -> Error {
    error!(
        Conflict,
        "the earlier run of this upload committed, and the input has changed since; run it again to add the current input"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_state_round_trips_unchanged() {
        let text = concat!(
            r#"{"session":"01a2f2794feb752a937e128f300871a4","#,
            r#""at":{"secs_since_epoch":1799364366,"nanos_since_epoch":330464155},"#,
            r#""input":"f6a2","load":"ea33","widened":false}"#
        );
        let state: JournalState = serde_json::from_str(text).unwrap();
        assert_eq!(state.combined_hash, "f6a2");
        assert_eq!(state.input_hash, "ea33");
        assert_eq!(serde_json::to_string(&state).unwrap(), text);
    }
}
