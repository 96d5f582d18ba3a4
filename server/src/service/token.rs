//! Creates, lists and revokes tokens.

use std::sync::Arc;
use std::time::Duration;

use tunnel_table::Catalog;
use tunnel_types::{Result, bail, quote_text};

use crate::auth::{
    AccessKeyRecord, Caller, Grant, SigningKey, TokenRecord, TokenRepository, hash_secret,
};

const MAX_NAME_BYTES: usize = 128;
const RESERVED_NAMES: [&str; 3] = [
    Caller::ADMIN_NAME,
    Caller::ANONYMOUS_NAME,
    Caller::LOCAL_NAME,
];
/// About 4,000 years. Longer lifetimes are clamped, so that the expiry time cannot overflow.
const MAX_LIFETIME_SECONDS: u64 = 1 << 37;

pub(crate) struct CreateTokenRequest {
    pub(crate) name: String,
    pub(crate) grants: Vec<String>,
    /// `None` means that the token never expires.
    pub(crate) lifetime_seconds: Option<u64>,
    pub(crate) has_access_key: bool,
}

/// A new token with its secrets, which are not stored and cannot be retrieved again.
pub(crate) struct IssuedToken {
    pub(crate) record: TokenRecord,
    pub(crate) secret: String,
    /// The secret of the record's access key.
    pub(crate) access_secret: Option<String>,
}

/// Manages tokens. Every operation requires the grant `admin:*.*`.
pub(crate) struct TokenService {
    pub(crate) repository: Arc<TokenRepository>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) signing_key: SigningKey,
}

impl TokenService {
    /// Creates a token. The name of a revoked or expired token can be reused.
    pub(crate) async fn create_token(
        &self,
        caller: &Caller,
        request: CreateTokenRequest,
    ) -> Result<IssuedToken> {
        caller.require_global_admin()?;
        let name = normalize_name(&request.name)?;
        let grants = normalize_grants(&request.grants)?;

        let environment = self.catalog.environment();
        let secret = format!(
            "tnl_{}{}",
            environment.generate_nonce(),
            environment.generate_nonce()
        )
        .replace('-', "");
        let (access_key, access_secret) = request
            .has_access_key
            .then(|| self.generate_access_key())
            .transpose()?
            .unzip();
        let created_at = environment.now_millis();
        let expires_at = request
            .lifetime_seconds
            .map(|seconds| created_at + seconds.min(MAX_LIFETIME_SECONDS) as i64 * 1000);
        let record = TokenRecord {
            name,
            secret_hash: hash_secret(&secret),
            grants,
            created_at,
            expires_at,
            is_revoked: false,
            access_key,
        };

        self.catalog.stores().ensure_format_record().await?;
        if !self.insert_record(&record).await? {
            bail!(
                AlreadyExists,
                "a token named {} already exists; revoke it first, or choose another name",
                record.name
            );
        }
        caller.log_audit_event("grant", &record.name, record.grants.join(" "));
        Ok(IssuedToken {
            record,
            secret,
            access_secret,
        })
    }

    /// Returns a new access key and its secret.
    fn generate_access_key(&self) -> Result<(AccessKeyRecord, String)> {
        let nonce = self.catalog.environment().generate_nonce();
        let id = format!("TNL{nonce}").replace('-', "");
        let secret = self.signing_key.derive_secret(&id)?;
        let secret_hash = hash_secret(&secret);
        Ok((AccessKeyRecord { id, secret_hash }, secret))
    }

    /// Returns false if a valid token has the record's name.
    async fn insert_record(&self, record: &TokenRecord) -> Result<bool> {
        let tokens = self.repository.get_tokens(Duration::ZERO).await?;
        let now_millis = self.catalog.environment().now_millis();
        let sequence_number = match tokens.get(&record.name) {
            None => 0,
            Some(current) if current.record.is_revoked || current.record.is_expired(now_millis) => {
                current.sequence_number + 1
            }
            Some(_) => return Ok(false),
        };
        self.repository.append_record(sequence_number, record).await
    }

    /// Returns the tokens that are not revoked, sorted by name.
    pub(crate) async fn list_tokens(&self, caller: &Caller) -> Result<Vec<TokenRecord>> {
        caller.require_global_admin()?;
        let tokens = self.repository.get_tokens(Duration::ZERO).await?;
        let records = tokens.values().map(|token| &token.record);
        Ok(records
            .filter(|record| !record.is_revoked)
            .cloned()
            .collect())
    }

    /// Revokes a token. Revoking it again succeeds.
    pub(crate) async fn revoke_token(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.require_global_admin()?;
        loop {
            let tokens = self.repository.get_tokens(Duration::ZERO).await?;
            let Some(current) = tokens.get(&name.to_ascii_lowercase()) else {
                bail!(
                    NotFound,
                    "there is no token named {}; `tunnel token list` lists the tokens",
                    quote_text(name)
                );
            };
            let revocation = TokenRecord {
                is_revoked: true,
                ..current.record.clone()
            };
            if current.record.is_revoked
                || self
                    .repository
                    .append_record(current.sequence_number + 1, &revocation)
                    .await?
            {
                caller.log_audit_event("revoke", name, "");
                return Ok(());
            }
        }
    }
}

/// Validates a token name, which becomes part of a store key, and returns it in lower case.
fn normalize_name(name: &str) -> Result<String> {
    let name = name.to_ascii_lowercase();
    let is_valid = name.starts_with(char::is_alphanumeric)
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_-.@".contains(&byte))
        && name.len() <= MAX_NAME_BYTES
        && !RESERVED_NAMES.contains(&name.as_str());
    if !is_valid {
        bail!(
            Invalid,
            "{} is not a valid token name; use up to {MAX_NAME_BYTES} letters, digits and _-.@, starting with a letter or digit, and not admin, anonymous or local",
            quote_text(&name)
        );
    }
    Ok(name)
}

fn normalize_grants(grants: &[String]) -> Result<Vec<String>> {
    if grants.is_empty() {
        bail!(Invalid, "a token needs a grant, such as read:default.*");
    }
    grants
        .iter()
        .map(|grant| Ok(grant.parse::<Grant>()?.to_string()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn token_names_are_lowercased_and_validated() {
        assert_eq!(
            normalize_name("Ann@Example.org").unwrap(),
            "ann@example.org"
        );
        assert!(normalize_name(&"a".repeat(128)).is_ok());
        for name in [
            "",
            "Admin",
            "local",
            "anonymous",
            "..",
            "a/b",
            "é",
            &"a".repeat(129),
        ] {
            assert!(normalize_name(name).is_err(), "{name}");
        }
    }

    #[test]
    fn token_needs_at_least_one_valid_grant() {
        assert!(normalize_grants(&[]).is_err());
        assert!(normalize_grants(&["read:*".into(), "read".into()]).is_err());
        assert_eq!(normalize_grants(&["Read:*".into()]).unwrap(), ["read:*.*"]);
    }
}
