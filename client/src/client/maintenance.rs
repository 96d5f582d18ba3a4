//! The calls that optimize, vacuum, check and move tables.

use std::time::Duration;

use tunnel_jobs::Job;
use tunnel_proto::v1;
use tunnel_types::{Result, Target};

use super::Client;
use crate::maintenance::{self, CheckOptions};
use crate::transport::Stub;
use crate::vacuum::{self, VacuumOptions};

impl Client {
    /// Merges the small files of `target`, and rewrites those with many deleted rows. With `purge`,
    /// it rewrites every file that stores a deleted value, so that a vacuum can erase it.
    ///
    /// # Errors
    ///
    /// `NotFound` if the table does not exist, and `Conflict` if other writers prevent a purge.
    pub async fn optimize_table(&self, target: &Target, purge: bool) -> Result<v1::Optimized> {
        let request = v1::OptimizeRequest {
            target: Some(target.into()),
            purge,
        };
        let send = async |mut stub: Stub, request| stub.optimize(request).await;
        self.transport.call_with_retry(request, send).await
    }

    /// Finds the files that no version of the last `retention` needs, in one table or in all.
    /// Deletes them only if `delete` is set. A `retention` of `None` is each table's
    /// `delta.deletedFileRetentionDuration`, or else 7 days.
    ///
    /// # Errors
    ///
    /// `NotFound` if `table` does not exist. With no `table`, each table's error is in the result.
    pub async fn vacuum_tables(
        &self,
        table: Option<&Target>,
        retention: impl Into<Option<Duration>>,
        delete: bool,
    ) -> Result<Vec<v1::VacuumedTable>> {
        let options = VacuumOptions {
            retention: retention.into(),
            log_retention: None,
            delete,
        };
        self.vacuum_with_options(table, &options).await
    }

    /// Like [`Self::vacuum_tables`], but can also clean up the log, and so erase deleted values.
    ///
    /// # Errors
    ///
    /// Those of [`Self::vacuum_tables`], or `Unsupported` if the server ignored
    /// [`VacuumOptions::log_retention`].
    pub async fn vacuum_with_options(
        &self,
        table: Option<&Target>,
        options: &VacuumOptions,
    ) -> Result<Vec<v1::VacuumedTable>> {
        vacuum::vacuum_tables(&self.transport, table, options).await
    }

    /// Checks the integrity of one table, or of all that the caller may read.
    ///
    /// # Errors
    ///
    /// `Invalid` if the options break a [rule](CheckOptions::validate), `NotFound` if `target` does
    /// not exist, and `Interrupted` if `job` is cancelled. Corruption is reported in the result.
    pub async fn check(
        &self,
        target: Option<&Target>,
        options: CheckOptions,
        job: &Job,
    ) -> Result<Vec<v1::Checked>> {
        maintenance::check_tables(&self.transport, target, options, job).await
    }

    /// Moves a table to the server's store named `store`, or resumes such a move.
    ///
    /// # Errors
    ///
    /// `Conflict` if it is being moved to another store. `Interrupted` if `job` is cancelled: the table then
    /// stays in its current store, and the copied files are kept for the next call.
    pub async fn move_table(
        &self,
        table: &Target,
        store: &str,
        bytes_per_second: Option<u64>,
        job: &Job,
    ) -> Result<v1::Move> {
        let request = v1::MoveTableRequest {
            target: Some(table.into()),
            store: store.into(),
            bytes_per_second,
        };
        maintenance::move_table(&self.transport, request, job).await
    }

    /// Returns the state and progress of a table's latest move.
    ///
    /// # Errors
    ///
    /// `NotFound` if the table does not exist or was never moved.
    pub async fn get_move_status(&self, table: &Target) -> Result<v1::Move> {
        let send = async |mut stub: Stub, request| stub.get_move(request).await;
        self.transport
            .call_with_retry(build_table_request(table), send)
            .await
    }

    /// Cancels a table's latest move, and deletes the files that it has copied.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no move, and `Closed`, with no effect, if the table has switched stores.
    pub async fn cancel_move(&self, table: &Target) -> Result<v1::Move> {
        let send = async |mut stub: Stub, request| stub.cancel_move(request).await;
        self.transport
            .call_with_retry(build_table_request(table), send)
            .await
    }
}

fn build_table_request(table: &Target) -> v1::TableRequest {
    v1::TableRequest {
        target: Some(table.into()),
    }
}
