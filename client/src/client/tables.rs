//! The calls that run SQL, and that describe, attach and restore tables.

use futures::{Stream, TryStreamExt};
use tunnel_proto::v1;
use tunnel_types::{Result, Target};

use super::Client;
use crate::description::{self, TableDescription};
use crate::transport::Stub;
use crate::{attachment, sql};

impl Client {
    /// Runs SQL statements separated by `;`, and streams one result for each.
    ///
    /// `project` applies to table names without one; empty means the default project.
    ///
    /// # Errors
    ///
    /// The first failing statement's error ends the stream. If any statement may change a table, the
    /// call is never retried, and a lost connection is `OutcomeUnknown`.
    pub async fn run_sql(
        &self,
        statements: &str,
        project: &str,
    ) -> Result<impl Stream<Item = Result<v1::SqlResult>> + Unpin + use<>> {
        sql::run_statements(&self.transport, statements, project).await
    }

    /// Runs SQL statements in the default project, and discards their results.
    ///
    /// # Errors
    ///
    /// As for [`Self::run_sql`].
    pub async fn execute(&self, statements: &str) -> Result<()> {
        let results = self.run_sql(statements, "").await?;
        results.try_for_each(async |_| Ok(())).await
    }

    /// Returns the schema, location and size of a table or of some of its partitions.
    ///
    /// # Errors
    ///
    /// `NotFound` if the table does not exist.
    pub async fn describe_table(&self, target: &Target) -> Result<TableDescription> {
        description::describe_table(&self.transport, target).await
    }

    /// Lists a table's versions, newest first.
    ///
    /// # Errors
    ///
    /// `NotFound` if the table does not exist, and `Limit` if it has over 250,000 operations.
    pub async fn list_versions(&self, table: &Target) -> Result<Vec<v1::Version>> {
        self.list_recent_versions(table, None).await
    }

    /// Like [`Self::list_versions`], but with a `limit` it lists only that many versions.
    ///
    /// # Errors
    ///
    /// As for [`Self::list_versions`], and `Invalid` if `limit` is 0.
    pub async fn list_recent_versions(
        &self,
        table: &Target,
        limit: Option<u64>,
    ) -> Result<Vec<v1::Version>> {
        let request = v1::HistoryRequest {
            target: Some(table.into()),
            limit,
        };
        let send = async |mut stub: Stub, request| stub.history(request).await;
        let reply = self.transport.call_with_retry(request, send).await?;
        Ok(reply.versions)
    }

    /// Gives the name `table` to the existing Delta table at `location`, a directory or an `s3://`
    /// URL. Nothing is written there, and `DROP TABLE` only removes the name.
    ///
    /// # Errors
    ///
    /// - `AlreadyExists` if the name is taken, or the directory overlaps that of another table.
    /// - `NotFound` if there is no Delta table at `location`, and `Unsupported` if it has a reader
    ///   feature that Tunnel lacks.
    /// - On a server, `Denied` without `admin:*.*`, and `Invalid` for a location outside its stores.
    /// - `OutcomeUnknown` if the connection is lost, since the call is never retried.
    pub async fn attach_table(&self, table: &Target, location: &str) -> Result<v1::Attached> {
        attachment::attach_table(&self.transport, table, location).await
    }

    /// Commits a new version with the rows and columns of an earlier `version`.
    ///
    /// # Errors
    ///
    /// `NotFound` if the table or version does not exist. The call is never retried, so a lost
    /// connection is `OutcomeUnknown`.
    pub async fn restore_table(&self, table: &Target, version: u64) -> Result<v1::Restored> {
        let request = v1::RestoreRequest {
            target: Some(table.into()),
            version,
        };
        let hint = "the table's history shows whether it was restored";
        self.transport
            .call_once(hint, async |mut stub| stub.restore(request).await)
            .await
    }
}
