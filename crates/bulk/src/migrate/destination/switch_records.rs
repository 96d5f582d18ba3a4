//! Records at the destination of which owners have been switched. They outlive any journal.
//!
//! ```text
//! .tunnel-migrate/shape              the key layout's signature, written before any switch
//! .tunnel-migrate/switching/OWNER    the switch has started
//! .tunnel-migrate/switched/OWNER     the switch has finished
//! ```

use std::sync::Arc;

use tunnel_store::Store;
use tunnel_types::{Result, bail};

use crate::migrate::layout::describe_signature;
use crate::migrate::names::RECORDS_DIRECTORY;

#[derive(Clone, Copy)]
pub(crate) enum SwitchStage {
    /// Recorded before the switch hook first runs. From then on, the owner is never copied.
    Started,
    /// Recorded after the unlock hook. From then on, no hook runs for the owner.
    Finished,
}

impl SwitchStage {
    fn get_prefix(self) -> String {
        match self {
            Self::Started => format!("{RECORDS_DIRECTORY}/switching"),
            Self::Finished => format!("{RECORDS_DIRECTORY}/switched"),
        }
    }

    fn get_record_key(self, owner: &str) -> String {
        format!("{}/{owner}", self.get_prefix())
    }
}

fn get_signature_key() -> String {
    format!("{RECORDS_DIRECTORY}/shape")
}

pub(crate) struct SwitchRecords {
    store: Arc<dyn Store>,
}

impl SwitchRecords {
    pub(super) fn new(store: Arc<dyn Store>) -> Self {
        Self { store }
    }

    /// `directory_id` distinguishes the owner from one with the same name in another source.
    pub(crate) async fn record_stage(
        &self,
        stage: SwitchStage,
        owner: &str,
        directory_id: String,
    ) -> Result<()> {
        let key = stage.get_record_key(owner);
        self.store.put(&key, directory_id.into()).await
    }

    pub(crate) async fn list_owners(&self, stage: SwitchStage) -> Result<Vec<String>> {
        let objects = self.store.list(&stage.get_prefix(), "").await?;
        let keys = objects.into_iter().map(|object| object.key);
        Ok(keys.filter(|key| !is_temp_file(key)).collect())
    }

    /// Whether the owner is known to have been switched from a directory other than `directory_id`.
    pub(crate) async fn has_different_origin(
        &self,
        owner: &str,
        directory_id: &str,
    ) -> Result<bool> {
        let key = SwitchStage::Started.get_record_key(owner);
        let recorded_id = self.store.get(&key).await?;
        Ok(recorded_id.is_some_and(|id| !id.is_empty() && id != directory_id))
    }

    pub(crate) async fn record_layout(&self, signature: &str) -> Result<()> {
        let body = signature.to_owned().into();
        self.store.put(&get_signature_key(), body).await
    }

    pub(crate) async fn has_layout_record(&self) -> Result<bool> {
        let size_bytes = self.store.get_size(&get_signature_key()).await?;
        Ok(size_bytes.is_some())
    }

    /// Fails if owners were switched with another layout, since they would not be recognized.
    pub(crate) async fn validate_layout(&self, signature: &str) -> Result<()> {
        if let Some(recorded_signature) = self.store.get(&get_signature_key()).await?
            && recorded_signature != signature
        {
            bail!(
                Invalid,
                "owners were switched to {} with different options; pass {}",
                self.store.get_url(""),
                describe_signature(&String::from_utf8_lossy(&recorded_signature))
            );
        }
        Ok(())
    }
}

/// Whether `key` is a temporary file that a killed process left in a disk store.
fn is_temp_file(key: &str) -> bool {
    let file_name = key.rsplit('/').next().unwrap_or(key);
    let id = file_name
        .strip_prefix('.')
        .and_then(|name| name.strip_suffix(".tmp"));
    id.is_some_and(|id| id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tunnel_store::DiskStore;

    use super::SwitchStage::{Finished, Started};
    use super::*;

    #[tokio::test]
    async fn stored_records_are_recognized() {
        let directory = tempfile::tempdir().unwrap();
        let records = SwitchRecords::new(Arc::new(DiskStore::new(directory.path()).unwrap()));
        assert_eq!(records.has_layout_record().await, Ok(false));
        let signature = "--owner-depth 2 --key-layout '{owner}/{path}'";
        for (key, content) in [
            ("shape", signature),
            ("switching/a/ann", "17"),
            ("switching/a/bob", ""),
            ("switching/a/.0123456789abcdef0123456789abcdef.tmp", ""),
            ("switched/a/ann", "17"),
        ] {
            let path = directory.path().join(".tunnel-migrate").join(key);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }

        let started_owners = records.list_owners(Started).await.unwrap();
        assert_eq!(started_owners, ["a/ann", "a/bob"]);
        assert_eq!(records.list_owners(Finished).await.unwrap(), ["a/ann"]);
        assert_eq!(records.has_different_origin("a/ann", "17").await, Ok(false));
        assert_eq!(records.has_different_origin("a/ann", "18").await, Ok(true));
        assert_eq!(records.has_different_origin("a/bob", "18").await, Ok(false));
        assert_eq!(records.validate_layout(signature).await, Ok(()));
        let error = records.validate_layout("other").await.unwrap_err();
        assert!(error.message().contains("`owner_depth=2`"));
    }
}
