//! An authenticated caller, and the permission checks that services make on it.

use std::fmt::Display;

use tunnel_types::{Result, TableName, bail};

use super::grant::{Grant, Permission};

/// The identity and grants of the client that made a call.
#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub(crate) name: String,
    pub(super) grants: Vec<Grant>,
    /// The hash of the stored token that the caller presented, if any.
    pub(super) token_hash: Option<String>,
}

impl Caller {
    /// The holder of the configured admin token.
    pub(crate) const ADMIN_NAME: &str = "admin";
    /// Any caller of a server that requires no token.
    pub(crate) const ANONYMOUS_NAME: &str = "anonymous";
    /// A caller in the server's own process.
    pub(crate) const LOCAL_NAME: &str = "local";

    /// Creates a caller that has every permission.
    pub(crate) fn superuser(name: &str) -> Self {
        Self {
            name: name.into(),
            grants: vec![Grant::GLOBAL_ADMIN],
            token_hash: None,
        }
    }

    pub(crate) fn has_permission(&self, permission: Permission, table: &TableName) -> bool {
        self.grants
            .iter()
            .any(|grant| grant.allows(permission, table))
    }

    /// Fails with `Denied` unless the caller has `permission` on `table`.
    pub(crate) fn require_permission(
        &self,
        permission: Permission,
        table: &TableName,
    ) -> Result<()> {
        if !self.has_permission(permission, table) {
            self.log_audit_event("deny", table, permission);
            bail!(
                Denied,
                "the token {} lacks the permission {permission}:{table}; request a token with that grant",
                self.name
            );
        }
        Ok(())
    }

    /// Fails with `Denied` unless the caller may end a session on `table` that `owner` created. That
    /// takes the `write` permission if the session is another token's. An empty `owner` is unknown.
    pub(crate) fn require_session_owner(&self, owner: &str, table: &TableName) -> Result<()> {
        if owner.is_empty() || owner == self.name {
            return Ok(());
        }
        self.require_permission(Permission::Write, table)
            .map_err(|error| error.with_context(format_args!("the session belongs to {owner}")))
    }

    /// Fails with `Denied` unless the caller has the grant `admin:*.*`.
    pub(crate) fn require_global_admin(&self) -> Result<()> {
        if !self.is_global_admin() {
            self.log_audit_event("deny", "*.*", Permission::Admin);
            bail!(
                Denied,
                "the token {} lacks the permission admin:*.*; use the server's admin token",
                self.name
            );
        }
        Ok(())
    }

    /// Whether this caller has `admin:*.*`.
    pub(crate) fn is_global_admin(&self) -> bool {
        self.grants.contains(&Grant::GLOBAL_ADMIN)
    }

    /// Logs an action of this caller, with the log target `audit`.
    pub(crate) fn log_audit_event(
        &self,
        action: &str,
        subject: impl Display,
        detail: impl Display,
    ) {
        tracing::info!(
            target: "audit",
            user = self.name,
            action,
            subject = subject.to_string(),
            detail = detail.to_string()
        );
    }
}
