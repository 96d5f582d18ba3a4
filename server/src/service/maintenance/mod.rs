//! Inspects and maintains tables: list, describe, history, restore, optimize, vacuum, check, channels and
//! load records.

pub(crate) mod background;
mod channels;
mod check;
mod erasure;
mod load_records;
mod optimize;
mod txn_expiry;
mod vacuum;

use std::sync::Arc;

use futures::Stream;
use tokio::sync::mpsc;
use tracing::Instrument;
use tunnel_runtime::{MemoryPool, spawn_stream};
use tunnel_table::{
    Catalog, RestoreResult, ScanPlan, Table, VersionSummary, is_optimize_due, read_recent_history,
    restore_snapshot,
};
use tunnel_types::{PrimaryKey, Result, Schema, TableName, Target};

use crate::auth::{Authenticator, Caller, Permission};
use crate::service::download::lease::{LeaseManager, PinnedVersion};
use crate::service::upload::missing_commits::MissingCommitDetector;
use crate::service::upload::sweeper::UploadSweeper;
use crate::stream_limiter::StreamLimiter;
use check::CheckJob;
pub(crate) use check::{CheckReport, CheckRequest, IntegrityProblem};
pub(crate) use load_records::{LoadRecordInfo, LoadedFilesRequest};
pub(crate) use txn_expiry::SessionTxnExpiry;
use vacuum::VacuumJob;
pub(crate) use vacuum::{VacuumReport, VacuumRequest};

/// The latest version of a table. The counts cover only the partitions of `target`.
pub(crate) struct TableDescription {
    /// The requested target, resolved against `schema`.
    pub(crate) target: Target,
    /// The path or URL at which a Delta reader opens the table.
    pub(crate) url: String,
    /// Empty if the table is attached outside the configured stores.
    pub(crate) store: String,
    pub(crate) is_attached: bool,
    pub(crate) version: u64,
    pub(crate) schema: Schema,
    /// `None` also if another engine has made the key invalid, which each write then reports.
    pub(crate) primary_key: Option<PrimaryKey>,
    pub(crate) row_count: u64,
    pub(crate) size_bytes: u64,
    pub(crate) file_count: u64,
    pub(crate) partition_count: u64,
    pub(crate) is_optimize_due: bool,
    pub(crate) lifecycle_days: Option<u32>,
}

/// Authorizes, runs and audits maintenance requests.
///
/// Every method that names a table returns `Denied` if the caller lacks the permission, and
/// `NotFound` if the table does not exist.
pub(crate) struct MaintenanceService {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) authenticator: Arc<Authenticator>,
    pub(crate) leases: Arc<LeaseManager>,
    pub(crate) upload_sweeper: Arc<UploadSweeper>,
    pub(crate) missing_commits: Arc<MissingCommitDetector>,
    pub(crate) stream_limiter: Arc<StreamLimiter>,
    pub(crate) read_memory_pool: Arc<MemoryPool>,
    pub(crate) write_memory_pool: Arc<MemoryPool>,
}

impl MaintenanceService {
    /// Returns the tables that the caller may read, in `project` or in all projects.
    pub(crate) async fn list_tables(
        &self,
        caller: &Caller,
        project: Option<&str>,
    ) -> Result<Vec<TableName>> {
        let is_listed = |name: &TableName| {
            project.is_none_or(|project| name.project() == project)
                && caller.has_permission(Permission::Read, name)
        };
        self.catalog.list_live_names(is_listed).await
    }

    /// Describes `target`, even if the table has a feature that prevents Tunnel from reading its rows.
    pub(crate) async fn describe_table(
        &self,
        caller: &Caller,
        target: Target,
    ) -> Result<TableDescription> {
        let Table { log, snapshot } = self.load_readable_table(caller, &target.table).await?;
        let schema = snapshot.schema();
        let target = target.resolve(schema)?;
        let files = snapshot.select_files(&target)?;
        let files = files.into_iter().map(Into::into).collect();
        let plan = ScanPlan::from_snapshot_files(log.clone(), &snapshot, target.clone(), files);
        let partition_count = snapshot.count_partitions(&target)?;
        let row_count = plan.load_row_offsets().await?.row_count();
        let files = plan.files().iter().map(|file| &file.add);
        let is_optimize_due = is_optimize_due(&snapshot, files, row_count)?;
        Ok(TableDescription {
            target,
            url: log.url(),
            store: if log.location().is_external() {
                String::new()
            } else {
                log.location().store_name().into()
            },
            is_attached: log.location().is_attached(),
            version: snapshot.version(),
            schema: schema.clone(),
            primary_key: snapshot.get_primary_key().ok().flatten(),
            row_count,
            size_bytes: plan.size_bytes(),
            file_count: plan.files().len() as u64,
            partition_count: partition_count as u64,
            is_optimize_due,
            lifecycle_days: snapshot.get_lifecycle_days(),
        })
    }

    /// Returns the table's last `limit` versions, or all of them, newest first.
    pub(crate) async fn list_history(
        &self,
        caller: &Caller,
        name: &TableName,
        limit: Option<u64>,
    ) -> Result<Vec<VersionSummary>> {
        let Table { log, snapshot } = self.load_readable_table(caller, name).await?;
        let latest_version = snapshot.version();
        drop(snapshot);
        read_recent_history(&log, latest_version, limit).await
    }

    /// Commits a new version with the files and schema of `version`, under a lease on that version.
    pub(crate) async fn restore_table(
        &self,
        caller: &Caller,
        target: Target,
        version: u64,
    ) -> Result<RestoreResult> {
        let name = target.into_table_name()?;
        caller.require_permission(Permission::Admin, &name)?;
        // Repeats if the table moves, since a lease protects only one location.
        loop {
            let PinnedVersion {
                id,
                lease,
                snapshot,
            } = self
                .leases
                .acquire_lease(name.clone().into(), Some(version), &caller.name)
                .await?;
            let result = restore_snapshot(
                &self.catalog,
                &name,
                &lease.location,
                &snapshot,
                &caller.name,
            )
            .await;
            if let Ok(Some(restore)) = &result {
                let detail = format!("version {version} as {}", restore.version);
                caller.log_audit_event("restore", &name, detail);
            }
            self.leases.release_after_commit(id, &result).await;
            if let Some(restore) = result? {
                return Ok(restore);
            }
        }
    }

    /// Vacuums one table, or all that the caller administers. Reports each location that has files
    /// to delete or keeps deleted values, and each table that failed.
    pub(crate) async fn vacuum_tables(
        &self,
        caller: &Caller,
        request: VacuumRequest,
    ) -> Result<Vec<VacuumReport>> {
        let job = VacuumJob {
            catalog: &self.catalog,
            leases: &self.leases,
            upload_sweeper: &self.upload_sweeper,
            missing_commits: &self.missing_commits,
            caller,
            options: request.to_options(),
        };
        let table = request.target.map(Target::into_table_name).transpose()?;
        job.run(table).await
    }

    /// Checks one table, or all that the caller may read. The check runs while the stream is polled.
    pub(crate) async fn check_tables(
        &self,
        caller: Caller,
        request: CheckRequest,
    ) -> Result<impl Stream<Item = Result<CheckReport>> + use<>> {
        let job = CheckJob {
            catalog: self.catalog.clone(),
            authenticator: self.authenticator.clone(),
            missing_commits: self.missing_commits.clone(),
            memory_pool: self.read_memory_pool.clone(),
            caller,
            request,
        };
        let targets = job.select_targets().await?;
        let stream_permit = self.stream_limiter.acquire_slot()?;
        let (sender, receiver) = mpsc::channel(1);
        let producer = async move {
            let _stream_permit = stream_permit;
            job.run(targets, sender).await
        };
        Ok(spawn_stream(receiver, producer.in_current_span()))
    }

    async fn load_readable_table(&self, caller: &Caller, name: &TableName) -> Result<Table> {
        caller.require_permission(Permission::Read, name)?;
        self.catalog.load_table(name).await
    }
}
