//! Tests of load records in a table on disk.

use tunnel_runtime::MemoryPool;
use tunnel_types::{ErrorKind, SessionId, WriteMode};

use super::{
    FilePage, LoadName, LoadRecord, LoadState, Segment, SegmentWriter, forget_load_record,
    get_load_state, write_load_record,
};
use crate::operation::Operation;
use crate::restore::restore_snapshot;
use crate::retention::raise_watermark;
use crate::test_fixtures::TableFixture;
use crate::transaction::Transaction;

fn build_name() -> LoadName {
    LoadName::parse("a/b").unwrap()
}

async fn load_state(fixture: &TableFixture) -> LoadState {
    get_load_state(&fixture.load_table().await.snapshot, &build_name()).unwrap()
}

/// Sets the record's value, and appends the page `json` to its files.
async fn commit_record(fixture: &TableFixture, value: &str, json: &'static str) {
    let mut record = load_state(fixture).await.record;
    record.value = value.into();
    let table = fixture.load_table().await;
    let writer = SegmentWriter {
        table_log: &table.log,
        staging_log: &table.log,
        writer_id: SessionId(table.snapshot.version().into()),
        memory_pool: &MemoryPool::new(8),
    };
    let page = FilePage::from_json(json.into());
    let segments = &mut record.segments;
    writer.append_page(segments, page).await.unwrap();
    let mut transaction = Transaction::begin_without_lock(table, Operation::AddColumns, "alice");
    write_load_record(&mut transaction, &record);
    let _ = transaction.commit().await.unwrap();
}

async fn restore_version(fixture: &TableFixture, version: u64) -> Result<(), ErrorKind> {
    let table = fixture.load_table().await;
    let log = &table.log;
    let source = log.load_snapshot(table.snapshot, version).await.unwrap();
    let TableFixture { catalog, name, .. } = fixture;
    let result = restore_snapshot(catalog, name, log.location(), &source, "bob").await;
    result.map(drop).map_err(|error| error.kind())
}

#[test]
fn record_keeps_its_stored_form() {
    let record = LoadRecord {
        name: build_name(),
        value: "7".into(),
        segments: vec![Segment {
            writer_id: SessionId(0xab),
            checksum: 255,
            size_bytes: 9,
        }],
    };
    let json = r#"{"name":"a/b","value":"7","segments":[{"writer":"000000000000000000000000000000ab","checksum":255,"bytes":9}]}"#;
    assert_eq!(serde_json::from_str::<LoadRecord>(json).unwrap(), record);
    assert_eq!(
        record.segments[0].format_key(),
        "_tunnel_loaded_files/000000000000000000000000000000ab-loaded-files-00000000000000ff.json"
    );
}

#[tokio::test]
async fn later_fingerprint_replaces_the_earlier_in_a_merge() {
    let fixture = TableFixture::new().await;
    commit_record(&fixture, "", r#"[["a","1"],["b","1"]]"#).await;
    commit_record(&fixture, "", r#"[["c","2"],["a","2"]]"#).await;
    let [segment] = load_state(&fixture).await.record.segments[..] else {
        panic!("expected one segment");
    };
    let log = fixture.load_table().await.log;
    let page = segment.read_page(&log).await.unwrap();
    assert_eq!(page.json(), r#"[["a","2"],["b","1"],["c","2"]]"#);

    std::fs::write(fixture.resolve_path(&segment.format_key()).await, "[]").unwrap();
    let error = segment.read_page(&log).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Damaged);
}

#[tokio::test]
async fn restore_moves_a_record_in_both_directions_and_never_repeats_a_revision() {
    let fixture = TableFixture::new().await;
    let mut states = vec![load_state(&fixture).await];
    for value in ["1", "2"] {
        commit_record(&fixture, value, r#"[["a","1"]]"#).await;
        states.push(load_state(&fixture).await);
    }
    fixture
        .commit_file(WriteMode::OverwriteAll, "a", "eu")
        .await;
    states.push(load_state(&fixture).await);
    assert_eq!(states[3].overwritten_version, Some(3));
    assert!(states[3].has_overwrite_rows);
    assert_ne!(states[3].revision, states[2].revision);
    let result = forget_load_record(&fixture.catalog, &fixture.name, &build_name(), "bob").await;
    assert_eq!(result, Ok(Some(4)));
    states.push(load_state(&fixture).await);
    assert_eq!(states[4].version, None);

    for version in [1, 3, 0, 2, 4] {
        restore_version(&fixture, version).await.unwrap();
        let state = load_state(&fixture).await;
        assert!(states.iter().all(|old| old.revision != state.revision));
        let expected_state = LoadState {
            revision: state.revision,
            ..states[version as usize].clone()
        };
        assert_eq!(state, expected_state);
        states.push(state);
    }
}

#[tokio::test]
async fn restore_fails_if_a_vacuum_may_be_deleting_its_segments() {
    let fixture = TableFixture::new().await;
    commit_record(&fixture, "", r#"[["a","1"]]"#).await;
    commit_record(&fixture, "", r#"[["b","1"]]"#).await;
    let log = fixture.load_table().await.log;
    raise_watermark(&log, 2).await.unwrap();
    assert_eq!(restore_version(&fixture, 1).await, Err(ErrorKind::NotFound));
    assert_eq!(restore_version(&fixture, 0).await, Ok(()));
}
