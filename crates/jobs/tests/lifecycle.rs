//! Starting, resuming and ending jobs, without a command line.
#![allow(clippy::unwrap_used)]

use std::path::Path;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tunnel_jobs::{
    History, JobEnvironment, JobIdentity, JobKey, JobRun, JobStart, JobState, Journal, RunOptions,
    format_timestamp,
};
use tunnel_types::{ErrorKind, error};

fn build_identity(name: &str) -> JobIdentity {
    JobIdentity {
        key: JobKey::from_parameters(&[name], &JobEnvironment::default()),
        arguments: vec![name.into()],
    }
}

fn build_options(directory: &Path) -> RunOptions {
    RunOptions {
        history_directory: Some(directory.into()),
        resumable: true,
        ..RunOptions::default()
    }
}

fn start_run(directory: &Path, name: &str) -> JobRun {
    let start = JobStart::Identity(build_identity(name));
    JobRun::start(start, build_options(directory)).unwrap()
}

fn get_journal(run: &JobRun) -> Arc<Journal> {
    run.create_context(CancellationToken::new())
        .journal
        .unwrap()
}

/// Runs a job that saves the state 7 and is then interrupted, and returns its id.
fn create_unfinished_job(directory: &Path, name: &str) -> String {
    let run = start_run(directory, name);
    get_journal(&run).save_state(&7).unwrap();
    let state = run.record_outcome(Err(&error!(Interrupted, "interrupted")));
    assert_eq!(state, JobState::Unfinished);
    run.id().unwrap().into()
}

fn get_state(directory: &Path, id: &str) -> JobState {
    let record = History::new(directory).find_job(Some(id), |_| true);
    record.unwrap().state
}

#[test]
fn same_identity_resumes_until_the_job_is_done() {
    let directory = tempfile::tempdir().unwrap();
    let id = create_unfinished_job(directory.path(), "a");
    assert_ne!(start_run(directory.path(), "b").id(), Some(id.as_str()));

    let run = start_run(directory.path(), "a");
    assert_eq!(run.id(), Some(id.as_str()));
    assert_eq!(get_journal(&run).load_state(), Some(7));
    assert_eq!(run.record_outcome(Ok("done")), JobState::Done);
    drop(run);
    assert_ne!(start_run(directory.path(), "a").id(), Some(id.as_str()));
}

#[test]
fn job_is_unfinished_only_with_saved_state_and_a_resumable_error() {
    let directory = tempfile::tempdir().unwrap();
    let stateless_run = start_run(directory.path(), "a");
    let state = stateless_run.record_outcome(Err(&error!(Unavailable, "timeout")));
    assert_eq!(state, JobState::Failed);

    let run = start_run(directory.path(), "b");
    get_journal(&run).save_state(&7).unwrap();
    let state = run.record_outcome(Err(&error!(Invalid, "bad option")));
    assert_eq!(state, JobState::Failed);
}

#[test]
fn invalid_option_on_explicit_resume_keeps_the_job() {
    let directory = tempfile::tempdir().unwrap();
    create_unfinished_job(directory.path(), "a");
    let record = History::new(directory.path()).find_resumable_job(None);
    let start = JobStart::Resume(record.unwrap());
    let run = JobRun::start(start, build_options(directory.path())).unwrap();
    let state = run.record_outcome(Err(&error!(Invalid, "bad option")));
    assert_eq!(state, JobState::Unfinished);
}

#[test]
fn restart_and_supersede_abandon_unfinished_jobs() {
    let directory = tempfile::tempdir().unwrap();
    let restarted_id = create_unfinished_job(directory.path(), "a");
    let superseded_id = create_unfinished_job(directory.path(), "b");
    let start = JobStart::Restart(build_identity("a"));
    let run = JobRun::start(start, build_options(directory.path())).unwrap();
    assert_eq!(get_state(directory.path(), &restarted_id), JobState::Failed);

    get_journal(&run).supersede_jobs(|state: i32| state == 8);
    assert_eq!(
        get_state(directory.path(), &superseded_id),
        JobState::Unfinished
    );
    get_journal(&run).supersede_jobs(|state: i32| state == 7);
    assert_eq!(
        get_state(directory.path(), &superseded_id),
        JobState::Failed
    );
}

#[test]
fn running_job_is_not_shared_or_purged() {
    let directory = tempfile::tempdir().unwrap();
    let history = History::new(directory.path());
    let run = start_run(directory.path(), "a");
    let record = history.find_job(run.id(), |_| true).unwrap();
    assert_ne!(start_run(directory.path(), "a").id(), run.id());

    let resume_result = JobRun::start(
        JobStart::Resume(record.clone()),
        build_options(directory.path()),
    );
    assert_eq!(resume_result.err().unwrap().kind(), ErrorKind::Conflict);
    history.purge_jobs(i64::MAX).unwrap();
    assert_eq!(history.list_jobs().len(), 1);

    drop(run);
    assert_eq!(
        get_state(directory.path(), &record.id),
        JobState::Unfinished
    );
}

#[test]
fn unwritable_history_fails_only_if_a_journal_is_required() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_eq!(start_run(file.path(), "a").id(), None);
    let options = RunOptions {
        requires_journal: true,
        ..build_options(file.path())
    };
    let result = JobRun::start(JobStart::Identity(build_identity("a")), options);
    assert_eq!(result.err().unwrap().kind(), ErrorKind::Storage);
}

#[test]
fn notices_and_errors_are_rendered_in_the_history() {
    let directory = tempfile::tempdir().unwrap();
    let options = RunOptions {
        render_message: Some(Arc::new(str::to_uppercase)),
        ..build_options(directory.path())
    };
    let run = JobRun::start(JobStart::Identity(build_identity("a")), options).unwrap();
    let job = run.create_context(CancellationToken::new());
    job.progress.send_notice("notice");
    run.record_outcome(Err(&error!(BadData, "error")));

    let history = History::new(directory.path());
    let record = history.find_job(run.id(), |_| true).unwrap();
    assert_eq!(record.summary, "ERROR");
    let log = std::fs::read_to_string(history.get_log_path(&record)).unwrap();
    assert!(log.ends_with("Z NOTICE\nERROR\n"), "{log}");
}

#[test]
fn timestamp_is_truncated_to_seconds() {
    assert_eq!(format_timestamp(1_369_357_323_999), "2013-05-24T01:02:03Z");
    assert_eq!(format_timestamp(-1), "1969-12-31T23:59:59Z");
}
