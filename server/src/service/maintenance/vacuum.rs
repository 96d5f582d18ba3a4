//! Runs a vacuum request: selects the tables and their locations, and reports the files that upload
//! sessions and leases use. [`tunnel_table::vacuum`] decides what to delete.

use std::collections::HashSet;

use tunnel_store::ObjectMeta;
use tunnel_table::vacuum::{
    FileUsage, PinnedVersions, VacuumOptions, vacuum_cancelled_move, vacuum_tables,
};
use tunnel_table::{Catalog, Location, VacuumSummary, build_table_not_found_error};
use tunnel_types::{Result, SessionId, TableName, Target};

use super::erasure::{RecordEraser, Summaries};
use crate::auth::{Caller, Permission};
use crate::service::download::lease::LeaseManager;
use crate::service::migration::{is_location_being_moved, list_cancelled_destinations};
use crate::service::upload::missing_commits::{
    MissingCommitDetector, is_round_file, parse_session_id,
};
use crate::service::upload::sweeper::UploadSweeper;

/// Keeps arithmetic on milliseconds from overflowing.
const MAX_RETENTION_SECONDS: u64 = 1 << 40;

/// The parameters of a vacuum.
pub(crate) struct VacuumRequest {
    /// By default, every table that the caller administers, including dropped ones, but not
    /// attached ones.
    pub(crate) target: Option<Target>,
    /// Versions that were current this recently are retained. By default, each table's own retention.
    pub(crate) retain_seconds: Option<u64>,
    /// The log keeps the versions that were current this recently. By default, each table's own
    /// retention, or else the whole log.
    pub(crate) retain_log_seconds: Option<u64>,
    /// If false, the files are only reported.
    pub(crate) delete: bool,
}

impl VacuumRequest {
    pub(super) fn to_options(&self) -> VacuumOptions {
        let to_millis = |seconds: u64| seconds.min(MAX_RETENTION_SECONDS) as i64 * 1000;
        VacuumOptions {
            retention_millis: self.retain_seconds.map(to_millis),
            log_retention_millis: self.retain_log_seconds.map(to_millis),
            dry_run: !self.delete,
            includes_attached: self.target.is_some(),
        }
    }
}

/// The result for one location of a table, or the error that ended the table's vacuum.
pub(crate) struct VacuumReport {
    pub(crate) table: TableName,
    pub(crate) result: Result<VacuumSummary>,
}

pub(super) struct VacuumJob<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) leases: &'a LeaseManager,
    pub(super) upload_sweeper: &'a UploadSweeper,
    pub(super) missing_commits: &'a MissingCommitDetector,
    pub(super) caller: &'a Caller,
    pub(super) options: VacuumOptions,
}

impl VacuumJob<'_> {
    /// Vacuums `table`, or else every table that the caller administers.
    pub(super) async fn run(&self, table: Option<TableName>) -> Result<Vec<VacuumReport>> {
        let names = self.select_tables(table.as_ref()).await?;
        let mut summaries = Summaries::new();
        let mut failures = Vec::new();
        let mut add_result = |name: &TableName, result| match result {
            Ok(summary) => {
                self.log_deletions(name, &summary);
                summaries.push((name.clone(), summary));
            }
            Err(error) => failures.push((name.clone(), Err(error))),
        };
        // These deletions need no write, so on a full disk they free space for the others.
        for name in &names {
            if let Err(error) = self.vacuum_cancelled_moves(name, &mut add_result).await {
                add_result(name, Err(error));
            }
        }
        let user = &self.caller.name;
        vacuum_tables(self.catalog, names, self, self.options, user, add_result).await;
        let is_selected = |name: &TableName| {
            table.as_ref().is_none_or(|table| table == name)
                && self.caller.has_permission(Permission::Admin, name)
        };
        let eraser = RecordEraser {
            catalog: self.catalog,
            leases: self.leases,
            sessions: &self.upload_sweeper.repository,
            options: self.options,
            is_selected: &is_selected,
        };
        eraser.erase_records(&mut summaries).await?;

        summaries.retain(|(_, summary)| !summary.is_empty());
        let results = summaries
            .into_iter()
            .map(|(name, summary)| (name, Ok(summary)));
        let mut reports: Vec<_> = results
            .chain(failures)
            .map(|(table, result)| VacuumReport { table, result })
            .collect();
        reports.sort_by(|left, right| {
            (&left.table, left.result.is_err()).cmp(&(&right.table, right.result.is_err()))
        });
        reports.dedup_by(|later, earlier| later.table == earlier.table && earlier.result.is_err());
        if table.is_some()
            && let Some(VacuumReport {
                result: Err(error), ..
            }) = reports.last()
        {
            return Err(error.clone());
        }
        if !self.options.dry_run {
            // Also expires abandoned uploads to tables that were never created.
            self.upload_sweeper.sweep_sessions().await?;
        }
        Ok(reports)
    }

    async fn select_tables(&self, table: Option<&TableName>) -> Result<Vec<TableName>> {
        let Some(name) = table else {
            let mut names = self.catalog.list_all_names().await?;
            names.retain(|name| self.caller.has_permission(Permission::Admin, name));
            return Ok(names);
        };
        self.caller.require_permission(Permission::Admin, name)?;
        if !self.catalog.list_all_names().await?.contains(name) {
            return Err(build_table_not_found_error(name));
        }
        Ok(vec![name.clone()])
    }

    async fn vacuum_cancelled_moves(
        &self,
        name: &TableName,
        add_result: &mut (impl FnMut(&TableName, Result<VacuumSummary>) + Send),
    ) -> Result<()> {
        for location in list_cancelled_destinations(self.catalog, name).await? {
            let log = self.catalog.get_log(&location)?;
            if let Some(summary) = vacuum_cancelled_move(&log, self.options).await? {
                add_result(name, Ok(summary));
            }
        }
        Ok(())
    }

    /// Logs the audit event for the deletions of `summary`, if it has any.
    fn log_deletions(&self, name: &TableName, summary: &VacuumSummary) {
        if self.options.dry_run || !summary.has_deletions() {
            return;
        }
        let mut detail = format!(
            "{} files, {} bytes, in {}",
            summary.files.file_count, summary.files.size_bytes, summary.url
        );
        if summary.log_files.file_count > 0 {
            detail += &format!(", and {} log files", summary.log_files.file_count);
        }
        self.caller.log_audit_event("vacuum", name, detail);
    }
}

impl FileUsage for VacuumJob<'_> {
    type WriterId = SessionId;

    fn parse_writer_id(key: &str) -> Option<SessionId> {
        parse_session_id(key)
    }

    fn is_sessionless_append(key: &str) -> bool {
        is_round_file(key)
    }

    async fn list_active_writers(&self) -> Result<HashSet<SessionId>> {
        self.upload_sweeper
            .list_active_writers(self.options.dry_run)
            .await
    }

    async fn list_pinned_versions(&self) -> Result<PinnedVersions> {
        let scan = self.leases.scan_leases().await?;
        let mut pinned_versions = PinnedVersions::default();
        for url in scan.damaged_urls {
            tracing::warn!(
                lease = url,
                "a lease is damaged, so vacuum retains every version until it expires"
            );
            pinned_versions.is_incomplete = true;
        }
        for (id, lease) in scan.leases {
            if let Some(range) = lease.options.change_range {
                let starts = &mut pinned_versions.range_starts;
                let start = starts.entry(lease.location.clone()).or_insert(u64::MAX);
                *start = range.since_version.min(*start);
            }
            let versions = pinned_versions
                .by_location
                .entry(lease.location)
                .or_default();
            versions.insert(lease.version, id.to_string());
        }
        Ok(pinned_versions)
    }

    async fn is_being_moved(&self, name: &TableName, location: &Location) -> Result<bool> {
        is_location_being_moved(self.catalog, name, location).await
    }

    async fn check_no_missing_commits(
        &self,
        location: &Location,
        objects: &[ObjectMeta],
    ) -> Result<()> {
        match self
            .missing_commits
            .find_missing_commits(location, objects)
            .await?
            .pop()
        {
            Some(error) => Err(error.with_context("nothing is deleted")),
            None => Ok(()),
        }
    }
}
