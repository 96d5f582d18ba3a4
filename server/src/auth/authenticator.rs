//! Maps a bearer token or an access key to a [`Caller`].

use std::sync::Arc;
use std::time::Duration;

use subtle::ConstantTimeEq;
use tunnel_table::Environment;
use tunnel_types::{Error, Result, bail, quote_text};

use super::caller::Caller;
use super::signing_key::SigningKey;
use super::token_repository::{TokenRecord, TokenRepository, hash_secret};

/// How long a replica uses its cached tokens, and so how long a revoked token may still work.
const TOKEN_CACHE_TTL: Duration = Duration::from_secs(2);

/// Authenticates callers against the admin token and the stored tokens.
pub(crate) struct Authenticator {
    repository: Arc<TokenRepository>,
    environment: Arc<dyn Environment>,
    admin_token_hash: Option<String>,
    signing_key: SigningKey,
}

impl Authenticator {
    pub(crate) fn new(
        repository: Arc<TokenRepository>,
        environment: Arc<dyn Environment>,
        admin_token: Option<&str>,
        signing_key: SigningKey,
    ) -> Self {
        Self {
            repository,
            environment,
            admin_token_hash: admin_token.map(hash_secret),
            signing_key,
        }
    }

    /// Whether calls need a token. Once the store has had a token, they always do.
    pub(crate) async fn requires_token(&self) -> Result<bool> {
        Ok(self.admin_token_hash.is_some()
            || self.repository.has_loaded_any_token()
            || !self
                .repository
                .get_tokens(TOKEN_CACHE_TTL)
                .await?
                .is_empty())
    }

    /// Returns the caller that `secret` identifies. If the server requires a token, a secret that
    /// is missing, unknown, revoked or expired fails with `Unauthenticated`.
    pub(crate) async fn authenticate(&self, secret: Option<&str>) -> Result<Caller> {
        let Some(secret_hash) = secret.map(hash_secret) else {
            if self.requires_token().await? {
                bail!(
                    Unauthenticated,
                    "this server needs a token; set TUNNEL_TOKEN"
                );
            }
            return Ok(Caller::superuser(Caller::ANONYMOUS_NAME));
        };
        if let Some(admin_token_hash) = &self.admin_token_hash
            && equals_in_constant_time(admin_token_hash, &secret_hash)
        {
            return Ok(Caller::superuser(Caller::ADMIN_NAME));
        }
        self.authenticate_stored_token(&secret_hash).await
    }

    /// Returns the caller whose access key is `access_id`, if `verify_signature` accepts the key's
    /// secret. Fails with `Unauthenticated` if the key is unknown, revoked or expired.
    pub(crate) async fn authenticate_access_key<E: From<Error>>(
        &self,
        access_id: &str,
        verify_signature: impl FnOnce(&str) -> Result<(), E>,
    ) -> Result<Caller, E> {
        let has_id = |record: &TokenRecord| {
            let key = record.access_key.as_ref();
            key.is_some_and(|key| key.id == access_id)
        };
        let Some(record) = self.find_token(has_id).await? else {
            bail!(
                Unauthenticated,
                "this server does not recognize the access id {}; create a token with `access_key`",
                quote_text(access_id)
            );
        };
        let secret = self.signing_key.derive_secret(access_id)?;
        let stored_hash = record.access_key.as_ref().map(|key| &key.secret_hash);
        if !stored_hash.is_some_and(|hash| equals_in_constant_time(hash, &hash_secret(&secret))) {
            bail!(
                Unauthenticated,
                "the access key was created with another TUNNEL_SIGNING_KEY than this replica has; correct that variable, or create a new key"
            );
        }
        verify_signature(&secret)?;
        Ok(self.build_caller(&record)?)
    }

    /// Fails if the caller's token was revoked or has expired since the call began. Streams call
    /// this as they progress.
    pub(crate) async fn revalidate_token(&self, caller: &Caller) -> Result<()> {
        if let Some(secret_hash) = &caller.token_hash {
            self.authenticate_stored_token(secret_hash).await?;
        }
        Ok(())
    }

    async fn find_token(
        &self,
        is_match: impl Fn(&TokenRecord) -> bool,
    ) -> Result<Option<TokenRecord>> {
        // A token that is missing from the cache may just have been created on another replica.
        for max_age in [TOKEN_CACHE_TTL, Duration::ZERO] {
            let tokens = self.repository.get_tokens(max_age).await?;
            if let Some(token) = tokens.values().find(|token| is_match(&token.record)) {
                return Ok(Some(token.record.clone()));
            }
        }
        Ok(None)
    }

    async fn authenticate_stored_token(&self, secret_hash: &str) -> Result<Caller> {
        let has_hash =
            |record: &TokenRecord| equals_in_constant_time(&record.secret_hash, secret_hash);
        if let Some(record) = self.find_token(has_hash).await? {
            return self.build_caller(&record);
        }
        if self.requires_token().await? {
            bail!(
                Unauthenticated,
                "this server does not recognize the token; check TUNNEL_TOKEN"
            );
        }
        Ok(Caller::superuser(Caller::ANONYMOUS_NAME))
    }

    fn build_caller(&self, record: &TokenRecord) -> Result<Caller> {
        let name = &record.name;
        if record.is_revoked {
            bail!(
                Unauthenticated,
                "the token {name} was revoked; request a new one"
            );
        }
        if record.is_expired(self.environment.now_millis()) {
            bail!(
                Unauthenticated,
                "the token {name} has expired; request a new one"
            );
        }
        Ok(Caller {
            name: name.clone(),
            grants: record
                .grants
                .iter()
                .map(|grant| grant.parse())
                .collect::<Result<_>>()?,
            token_hash: Some(record.secret_hash.clone()),
        })
    }
}

fn equals_in_constant_time(left: &str, right: &str) -> bool {
    left.as_bytes().ct_eq(right.as_bytes()).into()
}
