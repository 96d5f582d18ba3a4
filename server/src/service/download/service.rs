//! The operations on download sessions.

use std::sync::Arc;

use futures::Stream;
use tunnel_codec::stream::StreamMessage;
use tunnel_table::{Catalog, Table, are_changes_retained};
use tunnel_types::{Error, ErrorKind, Result, SessionId, Target, bail, error};

use super::incremental::{SelectedVersions, select_versions};
use super::inline_rows::{is_small_plan, read_inline_rows};
use super::lease::{Lease, LeaseManager, has_moved};
use super::plan::{DownloadPlan, build_vacuumed_error};
use super::plan_cache::PlanCache;
use super::range_encoder::{RangeEncoder, WireEncoder};
use super::range_reader::{RangeProtection, RangeReader, ReadRangeRequest};
use super::request::{DownloadRequest, PlanOptions, RowFilter};
use super::session::{DownloadInfo, DownloadSession};
use super::unleased::{UnleasedId, UnleasedSessions};
use crate::auth::{Caller, Permission};
use crate::service::session_quota::SessionQuota;

/// A download session that holds a lease.
pub(crate) struct OpenDownload {
    pub(crate) id: SessionId,
    pub(crate) target: Target,
    pub(crate) version: u64,
    /// The caller that created it, or empty if that is not recorded.
    pub(crate) user: String,
    /// Milliseconds since the Unix epoch.
    pub(crate) renewed_at: i64,
}

/// Serves download sessions. Every operation requires the read permission on the table: a session
/// id is not a credential.
pub(crate) struct DownloadService {
    catalog: Arc<Catalog>,
    leases: Arc<LeaseManager>,
    quota: Arc<SessionQuota>,
    range_reader: Arc<RangeReader>,
    plans: Arc<PlanCache>,
    unleased_sessions: UnleasedSessions,
}

impl DownloadService {
    pub(crate) fn new(
        catalog: Arc<Catalog>,
        leases: Arc<LeaseManager>,
        quota: Arc<SessionQuota>,
        range_reader: RangeReader,
    ) -> Self {
        let plans = Arc::new(PlanCache::new(range_reader.memory_pool.clone()));
        Self {
            unleased_sessions: UnleasedSessions::new(catalog.clone(), plans.clone()),
            catalog,
            leases,
            quota,
            range_reader: Arc::new(range_reader),
            plans,
        }
    }

    /// Opens a session on the requested rows. It has a lease unless the result has those rows, or
    /// the store is full or read-only.
    pub(crate) async fn create_download(
        &self,
        caller: &Caller,
        request: DownloadRequest,
    ) -> Result<DownloadInfo> {
        let target = &request.target;
        let follows_latest = request.version.is_none() && request.as_of.is_none();
        caller.require_permission(Permission::Read, &target.table)?;
        if !request.allows_inline_rows {
            self.quota.admit_download(caller).await?;
        }
        loop {
            let table = self.catalog.load_table(&target.table).await?;
            let SelectedVersions {
                version: pinned_version,
                change_range,
            } = select_versions(&table, &request).await?;
            let vacuumed_error = build_vacuumed_error(&target.table, pinned_version, change_range);
            let options = PlanOptions::new(&request.filter, change_range);
            match self
                .plans
                .load_plan(&table, pinned_version, target, &options)
                .await
            {
                // Planning may read data files, before there is a lease.
                Err(error) if error.message() == vacuumed_error.message() => {}
                result => {
                    let plan = result?;
                    check_partition_exists(&plan)?;
                    if request.allows_inline_rows {
                        // Boxed to keep the future of the common case small.
                        let inlining = Box::pin(self.inline_plan(caller, &table, &plan));
                        if let Some(info) = inlining.await? {
                            return Ok(info);
                        }
                        self.quota.admit_download(caller).await?;
                    }
                    if let Some(session) = self.pin_plan(caller, &table, plan).await? {
                        log_download(caller, "download", &session);
                        return Ok(session.to_info());
                    }
                }
            }
            let latest_version = table.log.load_latest_snapshot().await?.version();
            let is_superseded =
                follows_latest && change_range.is_none() && latest_version > pinned_version;
            if !is_superseded && !has_moved(&table.log).await? {
                return Err(vacuumed_error);
            }
        }
    }

    /// Opens a session on the snapshot of `table` that stores nothing, and so need not be closed.
    /// Each of its ranges holds a lease only while it is read.
    pub(crate) async fn create_unleased_download(
        &self,
        caller: &Caller,
        table: &Table,
        target: &Target,
        filter: RowFilter,
    ) -> Result<DownloadInfo> {
        caller.require_permission(Permission::Read, &target.table)?;
        let options = PlanOptions::new(&filter, None);
        let plan = self
            .plans
            .load_plan(table, table.snapshot.version(), target, &options)
            .await?;
        let session = DownloadSession {
            id: self.unleased_sessions.register_plan(&plan),
            plan,
            lease: None,
        };
        log_download(caller, "download", &session);
        Ok(session.to_info())
    }

    /// Describes a session, and renews its lease.
    pub(crate) async fn get_download(
        &self,
        caller: &Caller,
        id: SessionId,
    ) -> Result<DownloadInfo> {
        let session = self.load_session(caller, id, &RowFilter::default()).await?;
        Ok(session.to_info())
    }

    /// Returns the leased sessions on the tables that the caller may read, oldest first.
    pub(crate) async fn list_downloads(&self, caller: &Caller) -> Result<Vec<OpenDownload>> {
        let scan = self.leases.scan_leases().await?;
        for url in &scan.damaged_urls {
            tracing::warn!(url, "a download lease is damaged");
        }
        let downloads = scan
            .leases
            .into_iter()
            .filter(|(_, lease)| {
                !self.leases.is_expired(lease)
                    && caller.has_permission(Permission::Read, &lease.target.table)
            })
            .map(|(id, lease)| OpenDownload {
                id,
                target: lease.target,
                version: lease.version,
                user: lease.user,
                renewed_at: lease.renewed_at,
            });
        Ok(downloads.collect())
    }

    /// Streams a range of a session's rows, and then a trailer. A local client may get the locations
    /// of stored chunks in place of their data.
    pub(crate) async fn read_range(
        &self,
        caller: Caller,
        request: ReadRangeRequest,
        is_client_local: bool,
    ) -> Result<impl Stream<Item = Result<StreamMessage>> + use<>> {
        let is_client_local = is_client_local && self.range_reader.allows_local_reads;
        let encoder = WireEncoder::new(request.encoding, is_client_local);
        self.read_range_with_encoder(caller, request, encoder).await
    }

    /// Streams a range of a session's rows as the messages of `encoder`.
    pub(crate) async fn read_range_with_encoder<E: RangeEncoder>(
        &self,
        caller: Caller,
        request: ReadRangeRequest,
        encoder: E,
    ) -> Result<impl Stream<Item = Result<E::Message>> + use<E>> {
        let session = self
            .load_session(&caller, request.session_id, &request.filter)
            .await?;
        // Such a session never ends, so its creation alone would not account for its reads.
        if session.lease.is_none() {
            log_download(&caller, "download range", &session);
        }
        let range_reader = self.range_reader.clone();
        range_reader
            .open_stream(
                caller,
                session,
                request,
                encoder,
                RangeProtection::TemporaryLease,
            )
            .await
    }

    /// Ends a session. Closing a session that does not exist succeeds.
    pub(crate) async fn close_download(&self, caller: &Caller, id: SessionId) -> Result<()> {
        match self.read_authorized_lease(caller, id).await {
            // The table of a damaged lease is unknown.
            Err(error) if error.kind() == ErrorKind::Damaged => caller.require_global_admin()?,
            Err(error) => return Err(error),
            Ok(Some(lease)) => caller.require_session_owner(&lease.user, &lease.target.table)?,
            Ok(None) => {}
        }
        self.discard_session(id).await
    }

    /// Ends a session without a permission check. Only for a session that the current call created.
    pub(crate) async fn discard_session(&self, id: SessionId) -> Result<()> {
        match UnleasedId::parse(id) {
            Some(_) => Ok(()),
            None => self.leases.release_lease(id).await,
        }
    }

    /// Creates a session for `plan`, or returns `None` if a vacuum has passed its version.
    ///
    /// The lease is written before the retention watermark is read, and vacuum does the reverse, so
    /// one of the two always sees the other.
    async fn pin_plan(
        &self,
        caller: &Caller,
        table: &Table,
        plan: Arc<DownloadPlan>,
    ) -> Result<Option<DownloadSession>> {
        let lease = self.leases.build_lease(&plan, &caller.name);
        let lease_id = self.leases.try_create_lease(&lease).await?;
        let id = lease_id.unwrap_or_else(|| self.unleased_sessions.register_plan(&plan));
        let is_retained = self.is_plan_retained(table, &plan).await;
        if !matches!(is_retained, Ok(true)) {
            self.discard_session(id).await?;
        }
        Ok(is_retained?.then(|| DownloadSession {
            id,
            plan,
            lease: lease_id.map(|_| lease),
        }))
    }

    /// Returns a session that has all rows of `plan`, or `None` if it needs a lease instead.
    async fn inline_plan(
        &self,
        caller: &Caller,
        table: &Table,
        plan: &Arc<DownloadPlan>,
    ) -> Result<Option<DownloadInfo>> {
        let is_latest =
            plan.version == table.snapshot.version() && plan.options.change_range.is_none();
        if !is_small_plan(plan) || !is_latest && !self.is_plan_retained(table, plan).await? {
            return Ok(None);
        }
        let id = self.unleased_sessions.register_plan(plan);
        let session = DownloadSession {
            id,
            plan: plan.clone(),
            lease: None,
        };
        let Some(inline_messages) = read_inline_rows(&self.range_reader, caller, id, plan).await?
        else {
            return Ok(None);
        };
        log_download(caller, "download", &session);
        Ok(Some(DownloadInfo {
            inline_messages,
            ..session.to_info()
        }))
    }

    async fn is_plan_retained(&self, table: &Table, plan: &DownloadPlan) -> Result<bool> {
        match plan.options.change_range {
            Some(range) => are_changes_retained(&plan.scan_plan, range).await,
            None => self.plans.is_version_retained(table, plan.version).await,
        }
    }

    /// Returns the session's lease, or `None` if it has none, was closed or has expired.
    async fn read_authorized_lease(&self, caller: &Caller, id: SessionId) -> Result<Option<Lease>> {
        tracing::Span::current().record("session", id.to_string());
        if UnleasedId::parse(id).is_some() {
            return Ok(None);
        }
        let lease = self.leases.read_lease(id).await?;
        if let Some(lease) = &lease {
            caller.require_permission(Permission::Read, &lease.target.table)?;
        }
        Ok(lease.filter(|lease| !self.leases.is_expired(lease)))
    }

    /// Returns an open session that the caller may read, and renews its lease. `filter` is that of
    /// [`ReadRangeRequest`].
    async fn load_session(
        &self,
        caller: &Caller,
        id: SessionId,
        filter: &RowFilter,
    ) -> Result<DownloadSession> {
        let mut lease = self.read_authorized_lease(caller, id).await?;
        let plan = match (&lease, UnleasedId::parse(id)) {
            (Some(lease), _) => self.find_leased_plan(lease).await?,
            (None, Some(unleased_id)) => {
                self.unleased_sessions
                    .find_plan(caller, unleased_id, filter)
                    .await?
            }
            (None, None) => None,
        };
        let plan = plan.ok_or_else(|| build_session_not_found_error(id))?;
        if let Some(lease) = &mut lease {
            self.leases.renew_lease_if_due(id, lease).await?;
        }
        Ok(DownloadSession { id, plan, lease })
    }

    /// Returns `None` if the log is gone, or if its version now has other files.
    async fn find_leased_plan(&self, lease: &Lease) -> Result<Option<Arc<DownloadPlan>>> {
        let Lease {
            target,
            location,
            version,
            fingerprint,
            options,
            ..
        } = lease;
        self.plans
            .restore_plan(
                &self.catalog,
                location,
                *version,
                target,
                options,
                *fingerprint,
            )
            .await
    }
}

fn log_download(caller: &Caller, action: &str, session: &DownloadSession) {
    let detail = format!("version {}, session {}", session.plan.version, session.id);
    caller.log_audit_event(action, session.plan.target(), detail);
}

fn build_session_not_found_error(id: SessionId) -> Error {
    match UnleasedId::parse(id) {
        Some(_) => error!(
            NotFound,
            "there is no download session {id}; it has no stored record, so its table may have been replaced, or only the process that created it can resolve its partitions and its filter. Create a download session with the same `version`"
        ),
        None => error!(
            NotFound,
            "there is no download session {id}; it may have expired or been closed. Create a new download session"
        ),
    }
}

/// Rejects a target that names a missing partition by its values, as it would a mistyped table name.
fn check_partition_exists(plan: &DownloadPlan) -> Result<()> {
    let target = plan.target();
    let has_only_fixed_values = !target.partition.is_empty()
        && target
            .partition
            .iter()
            .all(|term| target.get_fixed_value(&term.column).is_some());
    let is_incremental = plan.options.change_range.is_some();
    if has_only_fixed_values && !plan.target_exists && !is_incremental {
        bail!(
            NotFound,
            "there is no partition {target}; SHOW PARTITIONS lists the partitions"
        );
    }
    Ok(())
}
