//! Enforces the limits on open sessions: the store's, and each token's share of it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Mutex as AsyncMutex;
use tokio::time::Instant;
use tunnel_types::{Result, SessionId, bail, format_name};

use super::download::lease::LeaseManager;
use super::upload::sweeper::UploadSweeper;
use crate::auth::Caller;
use crate::config::Limits;

/// The callers that hold no stored token, and so have no share. No token can have these names.
const UNLIMITED_USERS: [&str; 3] = [
    Caller::ADMIN_NAME,
    Caller::ANONYMOUS_NAME,
    Caller::LOCAL_NAME,
];

/// Limits open sessions. Uploads and downloads are counted separately, so that readers cannot
/// exhaust the writers' quota.
pub(crate) struct SessionQuota {
    upload_sweeper: Arc<UploadSweeper>,
    leases: Arc<LeaseManager>,
    uploads: SessionCounter,
    downloads: SessionCounter,
    /// The creator of each lease at the last recount, so that a recount reads only new leases.
    lease_users: Mutex<HashMap<SessionId, String>>,
}

struct SessionCounter {
    max_count: u32,
    max_count_per_token: u32,
    /// What the caller can do about a reached limit.
    hint: &'static str,
    /// An upper bound on each user's open sessions, except those that other replicas opened since
    /// the last recount.
    estimates: Mutex<HashMap<String, u32>>,
    /// When the last on-demand recount started. Callers that were waiting by then share its result.
    recounted_at: AsyncMutex<Option<Instant>>,
}

impl SessionCounter {
    fn new(limits: &Limits, hint: &'static str) -> Self {
        Self {
            max_count: limits.open_sessions,
            max_count_per_token: limits.open_sessions_per_token,
            hint,
            estimates: Mutex::default(),
            recounted_at: AsyncMutex::default(),
        }
    }

    /// Counts a session of `user`. If the estimates are at a limit, `recount` first corrects them.
    async fn admit_session(
        &self,
        user: &str,
        recount: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        if self.increment_count(user).is_ok() {
            return Ok(());
        }
        let requested_at = Instant::now();
        let mut recounted_at = self.recounted_at.lock().await;
        if recounted_at.is_none_or(|recounted_at| recounted_at < requested_at) {
            *recounted_at = Some(Instant::now());
            recount.await?;
        }
        self.increment_count(user)
    }

    fn increment_count(&self, user: &str) -> Result<()> {
        let Self {
            max_count,
            max_count_per_token,
            hint,
            ..
        } = *self;
        let mut estimates = self.estimates.lock();
        if estimates.values().sum::<u32>() >= max_count {
            bail!(
                Limit,
                "the store is at its limit of {max_count} open sessions; {hint}, or raise limits.open_sessions"
            );
        }
        let count = estimates.entry(user.into()).or_default();
        if *count >= max_count_per_token && !UNLIMITED_USERS.contains(&user) {
            bail!(
                Limit,
                "the token {} is at its limit of {max_count_per_token} open sessions; {hint}, or raise limits.open_sessions_per_token",
                format_name(user)
            );
        }
        *count += 1;
        Ok(())
    }

    /// Replaces the estimates, given the user of each open session.
    fn set_counts<'a>(&self, users: impl Iterator<Item = &'a String>) {
        let mut counts = HashMap::new();
        for user in users {
            *counts.entry(user.clone()).or_default() += 1;
        }
        *self.estimates.lock() = counts;
    }
}

impl SessionQuota {
    pub(crate) fn new(
        upload_sweeper: Arc<UploadSweeper>,
        leases: Arc<LeaseManager>,
        limits: &Limits,
    ) -> Self {
        Self {
            upload_sweeper,
            leases,
            uploads: SessionCounter::new(limits, "commit or abort some (`tunnel session list`)"),
            downloads: SessionCounter::new(limits, "close some downloads, wait for them to expire"),
            lease_users: Mutex::default(),
        }
    }

    /// Counts a new upload session, or fails with `Limit`.
    pub(crate) async fn admit_upload(&self, caller: &Caller) -> Result<()> {
        self.uploads
            .admit_session(&caller.name, self.recount_uploads())
            .await
    }

    /// Counts a new download session, or fails with `Limit`.
    pub(crate) async fn admit_download(&self, caller: &Caller) -> Result<()> {
        self.downloads
            .admit_session(&caller.name, self.recount_downloads())
            .await
    }

    /// Ends expired sessions, and sets the estimates to the number that remain in the store.
    pub(crate) async fn sweep_and_recount(&self) -> Result<()> {
        let upload_result = self.recount_uploads().await;
        upload_result.and(self.recount_downloads().await)
    }

    async fn recount_uploads(&self) -> Result<()> {
        let sessions = self.upload_sweeper.sweep_sessions().await?;
        let users = sessions
            .iter()
            .map(|unfinished| &unfinished.session.record.user);
        self.uploads.set_counts(users);
        Ok(())
    }

    async fn recount_downloads(&self) -> Result<()> {
        let ids = self.leases.sweep_leases().await?;
        let mut users = HashMap::new();
        let mut new_ids = Vec::new();
        for id in ids {
            match self.lease_users.lock().get(&id) {
                Some(user) => drop(users.insert(id, user.clone())),
                None => new_ids.push(id),
            }
        }
        let new_leases = self.leases.read_leases(new_ids).await?.leases;
        users.extend(new_leases.into_iter().map(|(id, lease)| (id, lease.user)));
        self.downloads.set_counts(users.values());
        *self.lease_users.lock() = users;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn token_is_limited_to_its_share_and_the_admin_only_by_the_total() {
        let limits = Limits {
            open_sessions: 4,
            open_sessions_per_token: 1,
            ..Limits::default()
        };
        let counter = SessionCounter::new(&limits, "");
        let users = ["alice", "alice", "bob", "admin", "admin", "admin"];
        let results = users.map(|user| counter.increment_count(user).is_ok());
        assert_eq!(results, [true, false, true, true, true, false]);
        counter.set_counts([String::from("bob")].iter());
        assert!(counter.increment_count("alice").is_ok());
        assert!(counter.increment_count("bob").is_err());
    }
}
