//! Authentication and authorization: who the caller is, and which permissions it has.

mod authenticator;
mod caller;
mod grant;
mod signing_key;
mod token_repository;

pub(crate) use authenticator::Authenticator;
pub(crate) use caller::Caller;
pub(crate) use grant::{Grant, Permission};
pub(crate) use signing_key::{SigningKey, compute_hmac_sha256};
pub(crate) use token_repository::{AccessKeyRecord, TokenRecord, TokenRepository, hash_secret};
