//! Stored tokens, and a replica's cache of them.
//!
//! Each name has a series of records, `_tunnel/tokens/NAME/N.json`, of which the last is current.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;
use tokio::time::Instant;
use tunnel_store::{LockHolder, Store};
use tunnel_table::records::{
    create_private_record, format_numbered_key, parse_numbered_key, read_record,
};
use tunnel_table::run_concurrently;
use tunnel_types::{Error, Result};

const TOKENS_PREFIX: &str = "_tunnel/tokens";

/// The stored form of a token. Times are milliseconds since the Unix epoch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TokenRecord {
    pub(crate) name: String,
    #[serde(rename = "hash")]
    pub(crate) secret_hash: String,
    pub(crate) grants: Vec<String>,
    pub(crate) created_at: i64,
    pub(crate) expires_at: Option<i64>,
    #[serde(rename = "revoked")]
    pub(crate) is_revoked: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) access_key: Option<AccessKeyRecord>,
}

/// The stored part of a token's access key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct AccessKeyRecord {
    pub(crate) id: String,
    /// Reveals a replica whose signing key is not the one that the secret was derived from.
    #[serde(rename = "hash")]
    pub(crate) secret_hash: String,
}

impl TokenRecord {
    pub(crate) fn is_expired(&self, now_millis: i64) -> bool {
        self.expires_at
            .is_some_and(|expires_at| expires_at <= now_millis)
    }
}

/// The last record of a name's series.
#[derive(Clone)]
pub(crate) struct CurrentToken {
    pub(crate) sequence_number: u64,
    pub(crate) record: TokenRecord,
}

pub(crate) type TokensByName = Arc<BTreeMap<String, CurrentToken>>;

/// Returns the SHA-256 of `secret` in hexadecimal.
pub(crate) fn hash_secret(secret: &str) -> String {
    format_hex(&Sha256::digest(secret))
}

pub(super) fn format_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Reads and writes token records in the home store.
pub(crate) struct TokenRepository {
    home_store: Arc<dyn Store>,
    cache: Mutex<TokenCache>,
    cache_holder: LockHolder,
    has_loaded_any_token: AtomicBool,
}

#[derive(Default)]
struct TokenCache {
    tokens: TokensByName,
    /// When the load that produced `tokens` started. `None` forces a reload.
    loaded_at: Option<Instant>,
    /// The last failed load and its end time. Every caller that waited for that load gets its
    /// error.
    last_failure: Option<(Error, Instant)>,
}

impl TokenRepository {
    pub(crate) fn new(home_store: Arc<dyn Store>) -> Self {
        Self {
            home_store,
            cache: Mutex::default(),
            cache_holder: LockHolder::default(),
            has_loaded_any_token: AtomicBool::new(false),
        }
    }

    /// Whether any load has found a token. It is never reset, so that a store that loses its tokens
    /// does not disable authentication.
    pub(super) fn has_loaded_any_token(&self) -> bool {
        self.has_loaded_any_token.load(Relaxed)
    }

    /// Returns the tokens as they were at most `max_age` ago.
    pub(crate) async fn get_tokens(&self, max_age: Duration) -> Result<TokensByName> {
        let requested_at = Instant::now();
        let mut cache = self.cache_holder.acquire_lock(self.cache.lock()).await?;
        if cache
            .loaded_at
            .is_some_and(|loaded_at| loaded_at + max_age >= requested_at)
        {
            return Ok(cache.tokens.clone());
        }
        if let Some((error, failed_at)) = &cache.last_failure
            && *failed_at > requested_at
        {
            return Err(error.clone());
        }
        let started_at = Instant::now();
        match self.load_tokens(&cache.tokens).await {
            Ok(tokens) => {
                self.has_loaded_any_token
                    .fetch_or(!tokens.is_empty(), Relaxed);
                cache.tokens = tokens.clone();
                cache.loaded_at = Some(started_at);
                Ok(tokens)
            }
            Err(error) => {
                cache.last_failure = Some((error.clone(), Instant::now()));
                Err(error)
            }
        }
    }

    /// Lists the store, and reads the records that are not in `cached_tokens`.
    async fn load_tokens(&self, cached_tokens: &TokensByName) -> Result<TokensByName> {
        let objects = self.home_store.list(TOKENS_PREFIX, "").await?;
        let last_numbers: BTreeMap<_, _> = objects
            .iter()
            .filter_map(|object| parse_numbered_key(&object.key))
            .collect();
        let reads = last_numbers
            .into_iter()
            .map(|(name, sequence_number)| async move {
                let record = match cached_tokens.get(name) {
                    Some(cached) if cached.sequence_number == sequence_number => {
                        Some(cached.record.clone())
                    }
                    _ => {
                        read_record(&*self.home_store, &format_token_key(name, sequence_number))
                            .await?
                    }
                };
                Ok(record.map(|record| {
                    (
                        name.to_owned(),
                        CurrentToken {
                            sequence_number,
                            record,
                        },
                    )
                }))
            });
        let reads = reads.collect();
        let tokens = run_concurrently(reads).await?;
        Ok(Arc::new(tokens.into_iter().flatten().collect()))
    }

    /// Appends `record` to its name's series. Returns false if `sequence_number` is already taken.
    pub(crate) async fn append_record(
        &self,
        sequence_number: u64,
        record: &TokenRecord,
    ) -> Result<bool> {
        let key = format_token_key(&record.name, sequence_number);
        let is_created = create_private_record(&*self.home_store, &key, record).await?;
        self.cache.lock().await.loaded_at = None;
        Ok(is_created)
    }
}

fn format_token_key(name: &str, sequence_number: u64) -> String {
    format_numbered_key(&format!("{TOKENS_PREFIX}/{name}"), sequence_number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn token_record_keeps_its_stored_form() {
        let json = r#"{"name":"reader","hash":"e5","grants":["read:default.sales"],"created_at":1,"expires_at":9,"revoked":false}"#;
        let record: TokenRecord = serde_json::from_str(json).unwrap();
        assert_eq!(serde_json::to_string(&record).unwrap(), json);
        assert_eq!(
            format_token_key("reader", 2),
            "_tunnel/tokens/reader/0000000002.json"
        );
        assert!(!record.is_expired(8));
        assert!(record.is_expired(9));
    }

    #[test]
    fn secret_hash_is_hexadecimal_sha256() {
        assert_eq!(
            hash_secret("abc"),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
        );
    }
}
