//! Derives the secrets of access keys.
//!
//! A server must know a secret to verify a signature, so a hash of it is not enough. Deriving it
//! from a key in the environment keeps the store free of credentials.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use tunnel_types::{Result, bail};

use super::token_repository::format_hex;

/// Part of every derivation, so a change would invalidate all access keys.
const DERIVATION_LABEL: &str = "tunnel access key ";

/// The replica's `TUNNEL_SIGNING_KEY`, if it has one.
#[derive(Clone)]
pub(crate) struct SigningKey(pub(crate) Option<String>);

impl SigningKey {
    /// Returns the secret of the access key `access_id`, or fails with `Invalid` if there is no key.
    pub(crate) fn derive_secret(&self, access_id: &str) -> Result<String> {
        let Some(key) = &self.0 else {
            bail!(
                Invalid,
                "access keys need TUNNEL_SIGNING_KEY in the server's environment; set it to a long random secret, the same on every replica"
            );
        };
        let message = [DERIVATION_LABEL, access_id].concat();
        Ok(format_hex(&compute_hmac_sha256(key.as_bytes(), &message)))
    }
}

pub(crate) fn compute_hmac_sha256(key: &[u8], message: &str) -> Vec<u8> {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC accepts a key of any length");
    mac.chain_update(message).finalize().into_bytes().to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derivation_is_stable() {
        let secret = SigningKey(Some("key".into())).derive_secret("id");
        assert_eq!(
            secret.unwrap(),
            "24d38bbb818c0c8f45ca060a2bedc9750af1e62fd6048f1b538df8a1501ef3d2"
        );
        assert!(SigningKey(None).derive_secret("id").is_err());
    }
}
