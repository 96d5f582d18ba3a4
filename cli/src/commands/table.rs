//! `tunnel attach`, `tunnel describe` and `tunnel history`.

use clap::Args;
use serde_json::{Value, json};
use tunnel_client::json::columns_to_json;
use tunnel_client::v1;
use tunnel_types::text::time::format_epoch_millis;

use crate::context::Context;
use crate::exit::CommandResult;
use crate::output::text::{format_json_fields, format_json_table};

const HISTORY_COLUMNS: [&str; 9] = [
    "version",
    "time",
    "operation",
    "rows_added",
    "rows_removed",
    "files_removed",
    "user",
    "label",
    "session",
];

#[derive(Args)]
pub(crate) struct Attach {
    /// The name to give the table: [project.]table
    table: String,
    /// The directory or s3:// URL that contains _delta_log. On a server, it must be inside a store
    location: String,
}

impl Attach {
    pub(super) async fn run(self, context: &Context) -> CommandResult {
        let target = context.parse_target(&self.table)?;
        let table = context
            .run_with_client(async |client| {
                Ok(client.attach_table(&target, &self.location).await?)
            })
            .await?;
        let result = json!({
            "table": target.to_string(),
            "location": table.location,
            "version": table.version,
        });
        let summary = format!(
            "attached {} as {target}, at version {}",
            table.location, table.version
        );
        context.console.print_summary(&result, &summary);
        Ok(())
    }
}

#[derive(Args)]
pub(crate) struct Describe {
    /// [project.]table[/k=v,k=v]
    table: String,
}

impl Describe {
    pub(super) async fn run(self, context: &Context) -> CommandResult {
        let target = context.parse_target(&self.table)?;
        let table = context
            .run_with_client(async |client| Ok(client.describe_table(&target).await?))
            .await?;
        let is_partitioned = !table.schema.partition_columns.is_empty();
        let result = json!({
            "table": table.target.to_string(),
            "comment": table.schema.comment,
            "location": table.location,
            "store": optional_string_to_json(&table.store),
            "attached": table.is_attached,
            "version": table.version,
            "rows": table.row_count,
            "bytes": table.size_bytes,
            "files": table.file_count,
            "optimize_due": table.is_optimize_due,
            "lifecycle_days": table.lifecycle_days,
            "lifecycle": table.lifecycle_days.map(|_| "only recorded; Tunnel never deletes data by age"),
            "primary_key": table.primary_key.as_ref().map(|key| &key.columns),
            "order_by": table.primary_key.as_ref().and_then(|key| key.order_by.as_ref()),
            "partition_columns": table.schema.partition_columns,
            "partitions": is_partitioned.then_some(table.partition_count),
            "columns": columns_to_json(&table.schema),
        });
        context.console.print_result(&result, || {
            let keys = ["name", "type", "nullable", "comment"];
            let columns = format_json_table(&result["columns"], &keys);
            format!("{}\n{columns}", format_json_fields(&result))
        })?;
        Ok(())
    }
}

/// Converts an unset protobuf string to null.
pub(super) fn optional_string_to_json(text: &str) -> Value {
    if text.is_empty() {
        Value::Null
    } else {
        text.into()
    }
}

#[derive(Args)]
pub(crate) struct History {
    /// [project.]table
    table: String,
    /// Lists only the last N versions
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
}

impl History {
    pub(super) async fn run(self, context: &Context) -> CommandResult {
        let target = context.parse_target(&self.table)?;
        let versions = context
            .run_with_client(async |client| {
                Ok(client.list_recent_versions(&target, self.limit).await?)
            })
            .await?;
        let result: Value = versions.iter().map(version_to_json).collect();
        context
            .console
            .print_result(&result, || format_json_table(&result, &HISTORY_COLUMNS))?;
        Ok(())
    }
}

fn version_to_json(version: &v1::Version) -> Value {
    json!({
        "version": version.version,
        "time": format_epoch_millis(version.time),
        "operation": version.operation,
        "user": optional_string_to_json(&version.user),
        "session": optional_string_to_json(&version.session),
        "label": optional_string_to_json(&version.label),
        "rows_added": version.rows_added,
        "rows_removed": version.rows_removed,
        "files_added": version.files_added,
        "files_removed": version.files_removed,
    })
}
