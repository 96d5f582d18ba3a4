//! Keys and history files recorded from release 0.1.0, which every later release must resume.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::Path;

use tunnel_jobs::{History, JobEnvironment, JobIdentity, JobKey, JobState};

const JOB_ID: &str = "1a2f278a446e91c4";
const JOB_KEY: &str = "b012e4c58a1f3fff6348e5609045dedc";
const JOB_JSON: &str = r#"{"id":"1a2f278a446e91c4","key":"b012e4c58a1f3fff6348e5609045dedc","arguments":["migrate","tree","source","s3://bucket/prefix/"],"folder":"/tmp/fixture","started_at":1799364322374,"state":"unfinished","summary":"interrupted"}"#;
const MIGRATION_KEY: &str = "4a3114eba11c56a8d76030ba081e69aa";

fn build_environment() -> JobEnvironment {
    JobEnvironment {
        working_directory: Some("/tmp/fixture".into()),
        s3_endpoints: vec!["http://127.0.0.1:46369".into()],
    }
}

#[test]
fn key_with_escaped_characters_is_stable() {
    let environment = JobEnvironment {
        working_directory: Some("/tmp/fixture/it's \"北\"e\u{301}".into()),
        s3_endpoints: Vec::new(),
    };
    let parameters = ["upload", "it's \"北\"e\u{301}\\\t.csv", "t", "--create"];
    let key = JobKey::from_parameters(&parameters, &environment);
    assert_eq!(key.as_str(), "c6f1b36a3a5120449bc9447f77ec84a5");
}

#[test]
fn key_with_an_s3_endpoint_is_stable() {
    let key = JobKey::from_parameters(&["delete-objects", "s3://b"], &build_environment());
    assert_eq!(key.as_str(), "b8ffc7e863672ae43ef732eedc89bb48");
}

#[test]
fn tree_migration_keys_are_stable() {
    let source = Path::new("/tmp/fixture/source");
    let directory_key =
        JobKey::for_tree_to_directory(source, Path::new("/tmp/fixture/destination"));
    assert_eq!(directory_key.as_str(), "cd510d3bee35a4cebe77c8e14fb6bf35");
    let bucket_key = JobKey::for_tree_to_bucket(source, "bucket", "prefix/", &build_environment());
    assert_eq!(bucket_key.as_str(), MIGRATION_KEY);
}

#[test]
fn stored_job_is_found_and_resumed() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    fs::create_dir(root.join(JOB_ID)).unwrap();
    fs::create_dir(root.join("pending")).unwrap();
    for (path, contents) in [
        (format!("{JOB_ID}/job.json"), JOB_JSON.to_owned()),
        (
            format!("{JOB_ID}/state.json"),
            format!("\"{MIGRATION_KEY}\""),
        ),
        (format!("pending/{JOB_KEY}"), format!("\"{JOB_ID}\"")),
    ] {
        fs::write(root.join(path), contents).unwrap();
    }

    let history = History::new(root);
    let record = history.find_resumable_job(None).unwrap();
    assert_eq!(record.state, JobState::Unfinished);
    assert_eq!(serde_json::to_string(&record).unwrap(), JOB_JSON);

    let identity = JobIdentity {
        key: JobKey::from_parameters(&record.arguments, &build_environment()),
        arguments: record.arguments,
    };
    let journal = history.open_journal(identity, false).unwrap();
    assert_eq!(journal.id(), JOB_ID);
    let migration_key: JobKey = journal.load_state().unwrap();
    assert_eq!(
        history.get_shared_state_directory(&migration_key),
        root.join("kept").join(MIGRATION_KEY)
    );
}
