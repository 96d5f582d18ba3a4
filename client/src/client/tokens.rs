//! The calls that create, list and revoke tokens.

use std::time::Duration;

use tunnel_proto::v1;
use tunnel_types::Result;

use super::Client;
use crate::transport::Stub;

impl Client {
    /// Creates a token with `grants` such as `read:sales.*`. Only this reply contains its secret.
    ///
    /// # Errors
    ///
    /// `Invalid` if the name or a grant is malformed, and `AlreadyExists` if the name is in use. The
    /// call is never retried, so a lost connection is `OutcomeUnknown`.
    pub async fn create_token(
        &self,
        name: &str,
        grants: &[String],
        lifetime: Option<Duration>,
    ) -> Result<v1::Token> {
        self.request_token(name, grants, lifetime, false).await
    }

    /// Like [`Self::create_token`], and the reply also has an `access_id` and an `access_key`, with
    /// which MaxCompute's clients sign requests as this token.
    ///
    /// # Errors
    ///
    /// Those of [`Self::create_token`], and `Invalid` if the server has no `TUNNEL_SIGNING_KEY`.
    pub async fn create_access_key(
        &self,
        name: &str,
        grants: &[String],
        lifetime: Option<Duration>,
    ) -> Result<v1::Token> {
        self.request_token(name, grants, lifetime, true).await
    }

    async fn request_token(
        &self,
        name: &str,
        grants: &[String],
        lifetime: Option<Duration>,
        has_access_key: bool,
    ) -> Result<v1::Token> {
        let request = v1::CreateTokenRequest {
            name: name.into(),
            grants: grants.into(),
            lifetime_seconds: lifetime.map(|lifetime| lifetime.as_secs()),
            access_key: has_access_key,
        };
        let hint = "revoke the token if it is listed, and create it again";
        self.transport
            .call_once(hint, async |mut stub| stub.create_token(request).await)
            .await
    }

    /// Lists the server's tokens, without their secrets.
    ///
    /// # Errors
    ///
    /// `Denied` unless the caller has the admin permission on every table.
    pub async fn list_tokens(&self) -> Result<Vec<v1::Token>> {
        let send = async |mut stub: Stub, request| stub.list_tokens(request).await;
        let reply = self
            .transport
            .call_with_retry(v1::ListTokensRequest {}, send)
            .await?;
        Ok(reply.tokens)
    }

    /// Revokes the token named `name`.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such token, and `Denied` as for [`Self::list_tokens`].
    pub async fn revoke_token(&self, name: &str) -> Result<()> {
        let request = v1::RevokeTokenRequest { name: name.into() };
        let send = async |mut stub: Stub, request| stub.revoke_token(request).await;
        self.transport
            .call_with_retry(request, send)
            .await
            .map(drop)
    }
}
