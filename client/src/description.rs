//! A table's schema, location and size.

use std::sync::Arc;

use tunnel_proto::{decode_target, v1};
use tunnel_types::{PrimaryKey, Result, Schema, Target};

use crate::transport::Transport;

/// A table's latest version. The counts cover only the partitions that `target` selects.
#[derive(Clone, Debug)]
pub struct TableDescription {
    /// The table and partitions that are described.
    pub target: Target,
    /// A path or URL that a Delta reader can open.
    pub location: String,
    /// The server's name for the store that holds the table, or empty if it is in none.
    pub store: String,
    /// Whether the table was attached, and not created by Tunnel.
    pub is_attached: bool,
    /// The latest version.
    pub version: u64,
    /// The schema at that version.
    pub schema: Schema,
    /// The effective primary key, if the table has one.
    pub primary_key: Option<PrimaryKey>,
    /// The number of rows.
    pub row_count: u64,
    /// The total size of the data files.
    pub size_bytes: u64,
    /// The number of data files.
    pub file_count: u64,
    /// The number of partitions.
    pub partition_count: u64,
    /// Whether [`Client::optimize_table`](crate::Client::optimize_table) would make reads notably faster.
    pub is_optimize_due: bool,
    /// The `LIFECYCLE` that a MaxCompute client set. It is only recorded, and never deletes data.
    pub lifecycle_days: Option<u32>,
}

pub(crate) async fn describe_table(
    transport: &Arc<Transport>,
    target: &Target,
) -> Result<TableDescription> {
    let request = v1::TableRequest {
        target: Some(target.into()),
    };
    let reply = transport
        .call_with_retry(request, async |mut stub, request| {
            stub.describe(request).await
        })
        .await?;
    Ok(TableDescription {
        target: decode_target(reply.target)?,
        location: reply.location,
        store: reply.store,
        is_attached: reply.attached,
        version: reply.version,
        schema: reply.schema.unwrap_or_default().try_into()?,
        primary_key: (!reply.primary_key.is_empty()).then_some(PrimaryKey {
            columns: reply.primary_key,
            order_by: reply.order_by,
        }),
        row_count: reply.rows,
        size_bytes: reply.bytes,
        file_count: reply.files,
        partition_count: reply.partitions,
        is_optimize_due: reply.optimize_due,
        lifecycle_days: reply.lifecycle_days,
    })
}
