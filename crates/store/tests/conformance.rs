//! The behaviour that every store must have. The tests run in a temporary directory, or under the
//! location in `TUNNEL_TEST_STORE`.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use bytes::Bytes;
use futures::future::join_all;
use tunnel_store::{Store, open_store};
use tunnel_types::ErrorKind;

async fn open_test_store() -> (Arc<dyn Store>, tempfile::TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let root = std::env::var("TUNNEL_TEST_STORE")
        .unwrap_or_else(|_| directory.path().display().to_string());
    let location = format!("{root}/{}", uuid::Uuid::new_v4());
    (open_store(&location).await.unwrap(), directory)
}

async fn list_keys(store: &dyn Store, prefix: &str, start_after: &str) -> Vec<String> {
    let objects = store.list(prefix, start_after).await.unwrap();
    objects.into_iter().map(|object| object.key).collect()
}

#[tokio::test]
async fn concurrent_put_if_absent_has_exactly_one_winner() {
    let (store, _directory) = open_test_store().await;
    store.verify_conditional_writes().await.unwrap();
    for round in 0..10 {
        let key = format!("race/{round}");
        let writes = (0..8).map(|writer_id| store.put_if_absent(&key, vec![writer_id].into()));
        let results = join_all(writes).await;
        let winner_ids: Vec<_> = (0..8_u8)
            .filter(|&writer_id| *results[usize::from(writer_id)].as_ref().unwrap())
            .collect();
        assert_eq!(store.get(&key).await.unwrap().unwrap(), winner_ids);
        assert!(
            store.put_if_absent(&key, winner_ids.into()).await.unwrap(),
            "repeating the winning write must succeed"
        );
    }
}

#[tokio::test]
async fn put_replaces_and_delete_removes() {
    let (store, _directory) = open_test_store().await;
    for body in ["first", ""] {
        store.put("a/b", body.into()).await.unwrap();
        assert_eq!(store.get("a/b").await.unwrap(), Some(body.into()));
        assert_eq!(
            store.get_size("a/b").await.unwrap(),
            Some(body.len() as u64)
        );
    }
    let keys = vec!["a/b".into(), "missing/key".into()];
    store.delete(keys).await.unwrap();
    assert_eq!(store.get("a/b").await.unwrap(), None);
    assert_eq!(store.get_size("a/b").await.unwrap(), None);
}

#[tokio::test]
async fn list_returns_one_prefix_in_byte_order_after_any_key() {
    let (store, _directory) = open_test_store().await;
    let expected_keys = ["a b+c", "a%2Fb", "a/z", "a0", "k=北/x"];
    let prefixed_keys = expected_keys.iter().map(|key| format!("run/{key}"));
    for key in prefixed_keys.chain(["run2/a".into(), "run.txt".into()]) {
        store.put(&key, key.clone().into()).await.unwrap();
    }
    assert_eq!(list_keys(&*store, "run", "").await, expected_keys);
    assert_eq!(list_keys(&*store, "run", "a/z").await, expected_keys[3..]);
    assert!(list_keys(&*store, "absent", "").await.is_empty());
}

#[tokio::test]
async fn streamed_object_is_readable_in_any_range() {
    let (store, _directory) = open_test_store().await;
    let body: Bytes = (0..5_000_000_u32).flat_map(u32::to_le_bytes).collect();
    let mut writer = store.open_writer("large");
    for chunk in body.chunks(3_000_001) {
        writer.write(vec![body.slice_ref(chunk)]).await.unwrap();
    }
    writer.finish().await.unwrap();
    let end = body.len() as u64;
    for range in [0..end, 5..5, 8_388_000..8_389_000, end - 1..end] {
        let actual = store.get_range("large", range.clone()).await.unwrap();
        // `assert_eq!` would print megabytes on failure.
        assert!(actual == body[range.start as usize..range.end as usize]);
    }
    for range in [end - 1..end + 1, end + 5..end + 6] {
        let error = store.get_range("large", range).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Damaged);
    }
    let error = store.get_range("absent", 0..1).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn atomic_writers_of_one_key_publish_one_whole_object() {
    let (store, _directory) = open_test_store().await;
    let mut writers = [(); 2].map(|()| store.open_atomic_writer("prefix/a.parquet"));
    for writer in &mut writers {
        writer.write(vec!["body".into()]).await.unwrap();
    }
    assert_eq!(store.get("prefix/a.parquet").await.unwrap(), None);
    for writer in writers {
        writer.finish().await.unwrap();
        assert_eq!(
            store.get("prefix/a.parquet").await.unwrap().unwrap(),
            "body"
        );
    }
    assert_eq!(list_keys(&*store, "prefix", "").await, ["a.parquet"]);
}

#[tokio::test]
async fn dropped_writer_leaves_no_object() {
    let (store, _directory) = open_test_store().await;
    let mut writer = store.open_writer("prefix/dropped");
    writer.write(vec![vec![1; 9 << 20].into()]).await.unwrap();
    drop(writer);
    assert!(list_keys(&*store, "", "").await.is_empty());
}

#[tokio::test]
async fn key_outside_the_store_is_rejected() {
    let (store, _directory) = open_test_store().await;
    for key in ["../x", "a/../../x", "/etc/x", "a//b", ""] {
        let put_error = store.put(key, "x".into()).await.unwrap_err();
        assert_eq!(put_error.kind(), ErrorKind::Invalid, "{key}");
        let get_error = store.get(key).await.unwrap_err();
        assert_eq!(get_error.kind(), ErrorKind::Invalid, "{key}");
    }
}
