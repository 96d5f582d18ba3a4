//! Small JSON records in a store, written once with create-if-absent.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tunnel_store::{ReserveShare, Store};
use tunnel_types::{Error, ErrorKind, Result, error};

/// Reads the record at `key`, or returns `None` if there is none.
///
/// # Errors
///
/// Returns `Damaged` if the object is not a valid `T`, or the store's error.
pub async fn read_record<T: DeserializeOwned>(store: &dyn Store, key: &str) -> Result<Option<T>> {
    let Some(body) = store.get(key).await? else {
        return Ok(None);
    };
    serde_json::from_slice(&body).map(Some).map_err(|cause| {
        let context = format!("{} is damaged", store.get_url(key));
        Error::from_source(ErrorKind::Damaged, context, cause)
    })
}

/// Writes `record` unless `key` exists. Returns whether `key` now holds this record.
///
/// # Errors
///
/// Returns `Internal` if `record` cannot be serialized, or the store's error.
pub async fn create_record(
    store: &dyn Store,
    key: &str,
    record: &(impl Serialize + Sync),
) -> Result<bool> {
    store.put_if_absent(key, encode_record(key, record)?).await
}

/// Like [`create_record`], but on a disk only the file's owner can read the record.
///
/// # Errors
///
/// Those of [`create_record`].
pub async fn create_private_record(
    store: &dyn Store,
    key: &str,
    record: &(impl Serialize + Sync),
) -> Result<bool> {
    let body = encode_record(key, record)?;
    store.put_private_if_absent(key, body).await
}

/// Like [`create_record`], but on a full disk it spends up to `share` of the reserved space.
///
/// # Errors
///
/// Those of [`create_record`].
pub async fn create_record_with_reserve(
    store: &dyn Store,
    key: &str,
    record: &(impl Serialize + Sync),
    share: ReserveShare,
) -> Result<bool> {
    let body = encode_record(key, record)?;
    store.put_if_absent_with_reserve(key, body, share).await
}

fn encode_record(key: &str, record: &impl Serialize) -> Result<Bytes> {
    serde_json::to_vec(record)
        .map(Bytes::from)
        .map_err(|cause| {
            let context = format!("cannot serialize the record {key}");
            Error::from_source(ErrorKind::Internal, context, cause)
        })
}

/// Writes `record` unless `key` exists, and returns the record that `key` holds.
///
/// # Errors
///
/// Returns `Unavailable` if an existing record is deleted before it can be read, or an error of
/// [`create_record`] or [`read_record`].
pub async fn create_or_read_record<T: Serialize + DeserializeOwned + Sync>(
    store: &dyn Store,
    key: &str,
    record: T,
) -> Result<T> {
    if create_record(store, key, &record).await? {
        return Ok(record);
    }
    read_record(store, key).await?.ok_or_else(|| {
        let url = store.get_url(key);
        error!(Unavailable, "{url} was deleted concurrently; try again")
    })
}

/// Returns the key of record `number` in the sequence under `prefix`. Keys sort by number.
pub fn format_numbered_key(prefix: &str, number: u64) -> String {
    format!("{prefix}/{number:010}.json")
}

/// Returns the prefix and the number of a key made by [`format_numbered_key`].
pub fn parse_numbered_key(key: &str) -> Option<(&str, u64)> {
    let (prefix, file_name) = key.rsplit_once('/').unwrap_or(("", key));
    let number = file_name.strip_suffix(".json")?.parse().ok()?;
    Some((prefix, number))
}

#[cfg(test)]
mod tests {
    use tunnel_store::DiskStore;

    use super::*;

    #[test]
    fn numbered_keys_round_trip() {
        assert_eq!(format_numbered_key("a/b", 42), "a/b/0000000042.json");
        assert_eq!(parse_numbered_key("a/b/0000000042.json"), Some(("a/b", 42)));
        assert_eq!(parse_numbered_key("0000000042.json"), Some(("", 42)));
        assert_eq!(parse_numbered_key("a/0000000042.json.tmp"), None);
    }

    #[tokio::test]
    async fn first_record_at_a_key_wins() {
        let directory = tempfile::tempdir().unwrap();
        let store = DiskStore::new(directory.path()).unwrap();
        assert_eq!(create_or_read_record(&store, "key", 1).await, Ok(1));
        assert_eq!(create_or_read_record(&store, "key", 2).await, Ok(1));
        let error = read_record::<String>(&store, "key").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Damaged);
    }
}
