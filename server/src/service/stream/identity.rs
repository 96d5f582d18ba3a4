//! What identifies a stream across its connections, and how a replica resumes it from that.

use tunnel_table::{Catalog, Table};
use tunnel_types::{Error, ErrorKind, Result, SessionId, TableName, bail, error};
use xxhash_rust::xxh3::xxh3_64;

use super::round_writer::build_renamed_error;
use crate::auth::Caller;
use crate::service::upload::{CreateUploadRequest, SessionRecord, plan_session};

/// The client stores it. It grants nothing, so a replica need not trust it.
#[derive(Clone, Debug)]
pub(crate) struct StreamIdentity {
    pub(crate) table_id: String,
    pub(crate) id: SessionId,
    /// 0 if the stream has no channel.
    pub(crate) epoch: u64,
    /// The version from which the stream's columns were derived.
    pub(crate) schema_version: u64,
    pub(crate) schema_hash: u64,
}

/// Returns a hash of everything that determines how a client encodes the rows of `record`.
pub(super) fn compute_schema_hash(record: &SessionRecord) -> Result<u64> {
    let parameters = (
        &record.target,
        &record.schema,
        &record.physical_schema,
        &record.upsert,
    );
    let json = serde_json::to_vec(&parameters).map_err(|cause| {
        Error::from_source(ErrorKind::Internal, "cannot serialize a schema", cause)
    })?;
    Ok(xxh3_64(&json))
}

/// Returns the parameters that the stream had when it was opened, with the constraints of `table`.
pub(super) async fn plan_resumed_stream(
    catalog: &Catalog,
    caller: &Caller,
    request: CreateUploadRequest,
    table: &Table,
    identity: &StreamIdentity,
) -> Result<SessionRecord> {
    let name = request.target.table.clone();
    if table.snapshot.table_id() != identity.table_id {
        return Err(build_renamed_error(&name));
    }
    let mut record = plan_session(catalog, caller, request.clone(), Some(table)).await?;
    if compute_schema_hash(&record)? != identity.schema_hash {
        let earlier_table = load_earlier_table(table, &name, identity.schema_version).await?;
        record = plan_session(catalog, caller, request, Some(&earlier_table)).await?;
        if compute_schema_hash(&record)? != identity.schema_hash {
            bail!(
                Conflict,
                "`target`, `upsert` or the columns of {name} differ from those that the stream was opened with; open a new stream"
            );
        }
        record.replace_constraints(&table.snapshot)?;
    }
    record.base_version = record.base_version.min(Some(identity.schema_version));
    Ok(record)
}

pub(super) async fn load_earlier_table(
    table: &Table,
    name: &TableName,
    version: u64,
) -> Result<Table> {
    match table.log.load_snapshot(table.snapshot.clone(), version).await {
        Ok(snapshot) => Ok(Table {
            log: table.log.clone(),
            snapshot,
        }),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Err(error!(
            Conflict,
            "the columns of {name} changed after the stream was opened, and its log no longer has version {version} with the earlier ones; open a new stream"
        )
        .with_source(cause)),
        Err(error) => Err(error),
    }
}
