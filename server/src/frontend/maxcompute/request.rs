//! An authenticated request, and the resolution of the table and partition that it names.

use http::HeaderMap;
use hyper::body::Incoming;
use tunnel_table::{Catalog, Table};
use tunnel_types::{ErrorKind, Schema, TableName, Target, bail, error};

use super::error::{ApiError, ApiResult};
use super::parameters::Parameters;
use super::resource::Resource;
use crate::auth::{Caller, Permission};

/// A request whose signature is valid. No permission has been checked.
pub(super) struct ApiRequest {
    pub(super) caller: Caller,
    pub(super) resource: Resource,
    pub(super) parameters: Parameters,
    pub(super) headers: HeaderMap,
    /// The `host:port` at which the client reached this replica. It has exactly one colon, unless
    /// the host is an IPv6 address.
    pub(super) authority: String,
    /// The body, which has no timeout or size limit yet.
    pub(super) body: Incoming,
}

/// Loads the table `name`.
///
/// # Errors
///
/// `NoPermission` unless `caller` has `permission` on it, and then `NoSuchTable`.
pub(super) async fn load_table(
    catalog: &Catalog,
    caller: &Caller,
    permission: Permission,
    name: &TableName,
) -> ApiResult<Table> {
    caller.require_permission(permission, name)?;
    let table = catalog.load_table(name).await;
    table.map_err(ApiError::map_kind(ErrorKind::NotFound, "NoSuchTable"))
}

/// Resolves `target`, which must name one whole partition if `schema` is partitioned.
///
/// # Errors
///
/// `InvalidArgument` otherwise.
pub(super) fn resolve_whole_partition(target: Target, schema: &Schema) -> ApiResult<Target> {
    let target = target.resolve(schema)?;
    if target.partition.len() != schema.partition_columns.len() {
        bail!(
            Invalid,
            "{target} does not name one partition; set `partition` to a value for each of {}",
            tunnel_types::format_name(schema.partition_columns.join(", "))
        );
    }
    Ok(target)
}

/// Checks that the partition that the resolved `target` names exists, if it names one.
///
/// # Errors
///
/// `NoSuchPartition` otherwise.
pub(super) fn require_partition(table: &Table, target: &Target) -> ApiResult<()> {
    if target.partition.is_empty() || table.snapshot.has_partition(target)? {
        return Ok(());
    }
    let error = error!(
        NotFound,
        "there is no partition {target}; add it with ALTER TABLE ... ADD PARTITION, or set `create_partition` on an upload"
    );
    Err(ApiError::new("NoSuchPartition", error))
}
