//! Authorizes and audits the statements that change a table's columns, partitions, rows or properties.

use tunnel_runtime::MemoryPool;
use tunnel_table::schema_change::{self, ColumnChange};
use tunnel_table::{Catalog, DeleteResult, ddl};
use tunnel_types::{Column, Result, TableName, Target};

use super::result::StatementResult;
use super::statement::WhereClause;
use crate::auth::{Caller, Permission};

pub(super) async fn add_columns(
    catalog: &Catalog,
    caller: &Caller,
    name: &TableName,
    mut columns: Vec<Column>,
    if_not_exists: bool,
) -> Result<StatementResult> {
    caller.require_permission(Permission::Write, name)?;
    if if_not_exists {
        let snapshot = catalog.load_table(name).await?.snapshot;
        let find_column = snapshot.schema().build_column_lookup();
        columns.retain(|column| find_column(&column.name).is_err());
        if columns.is_empty() {
            let message = format!("{name} has these columns already");
            return Ok(StatementResult::Message(message));
        }
    }
    ddl::add_columns(catalog, name, &columns, &caller.name).await?;
    let column_names: Vec<_> = columns.iter().map(|column| column.name.as_str()).collect();
    caller.log_audit_event("add columns", name, column_names.join(" "));
    Ok(StatementResult::Message(format!(
        "added {} to {name}",
        column_names.join(", ")
    )))
}

pub(super) async fn add_partitions(
    catalog: &Catalog,
    caller: &Caller,
    name: &TableName,
    targets: &[Target],
    if_not_exists: bool,
) -> Result<StatementResult> {
    caller.require_permission(Permission::Write, name)?;
    let result = ddl::add_partitions(catalog, name, targets, if_not_exists, &caller.name).await?;
    if !result.names.is_empty() {
        caller.log_audit_event("add partition", name, result.names.join(" "));
    }
    let format_message = |(target, is_new): (&Target, bool)| {
        if is_new {
            format!("added partition {target}")
        } else {
            format!("partition {target} exists already")
        }
    };
    let messages: Vec<_> = targets
        .iter()
        .zip(result.is_new)
        .map(format_message)
        .collect();
    Ok(StatementResult::Message(messages.join("; ")))
}

pub(super) async fn drop_partitions(
    catalog: &Catalog,
    caller: &Caller,
    name: &TableName,
    targets: &[Target],
    if_exists: bool,
) -> Result<StatementResult> {
    caller.require_permission(Permission::Admin, name)?;
    let is_dropped = ddl::drop_partitions(catalog, name, targets, if_exists, &caller.name).await?;
    if is_dropped.contains(&true) {
        let target_names: Vec<_> = targets.iter().map(Target::to_string).collect();
        caller.log_audit_event("drop partition", target_names.join(" "), "");
    }
    let format_message = |(target, is_dropped): (&Target, bool)| {
        if is_dropped {
            format!("dropped partition {target}")
        } else {
            format!("there is no partition {target}")
        }
    };
    let messages: Vec<_> = targets.iter().zip(is_dropped).map(format_message).collect();
    Ok(StatementResult::Message(messages.join("; ")))
}

pub(super) async fn alter_columns(
    catalog: &Catalog,
    memory_pool: &MemoryPool,
    caller: &Caller,
    name: &TableName,
    changes: &[ColumnChange],
) -> Result<StatementResult> {
    let get_permission = |change: &ColumnChange| match change {
        ColumnChange::SetType { .. }
        | ColumnChange::SetComment { .. }
        | ColumnChange::Rename { .. } => Permission::Write,
        ColumnChange::Drop { .. } => Permission::Admin,
    };
    let permission = changes.iter().map(get_permission).max();
    caller.require_permission(permission.unwrap_or(Permission::Write), name)?;
    let result =
        schema_change::alter_columns(catalog, name, changes, memory_pool, &caller.name).await?;
    let descriptions: Vec<_> = changes.iter().map(describe_column_change).collect();
    let description = descriptions.join(", ");
    caller.log_audit_event("alter columns", name, &description);
    let mut message = format!("{description} in {name}");
    match result.rewritten_file_count {
        0 => {}
        1 => message += "; rewrote 1 file",
        file_count => message += &format!("; rewrote {file_count} files"),
    }
    Ok(StatementResult::Message(message))
}

fn describe_column_change(change: &ColumnChange) -> String {
    match change {
        ColumnChange::SetType { name, data_type } => format!("changed {name} to {data_type}"),
        ColumnChange::SetComment { name, .. } => format!("set the comment of {name}"),
        ColumnChange::Rename { name, new_name } => format!("renamed {name} to {new_name}"),
        ColumnChange::Drop { name } => format!("dropped {name}"),
    }
}

pub(super) async fn truncate_table(
    catalog: &Catalog,
    caller: &Caller,
    name: &TableName,
    targets: &[Target],
) -> Result<StatementResult> {
    caller.require_permission(Permission::Write, name)?;
    let is_changed = ddl::truncate_table(catalog, name, targets, &caller.name).await?;
    let target_names: Vec<_> = targets.iter().map(Target::to_string).collect();
    let subject = target_names.join(" ");
    if is_changed {
        caller.log_audit_event("truncate", &subject, "");
    }
    Ok(StatementResult::Message(format!("truncated {subject}")))
}

/// The audit event omits the predicate, which may have the deleted values.
pub(super) async fn delete_rows(
    catalog: &Catalog,
    memory_pool: &MemoryPool,
    caller: &Caller,
    name: &TableName,
    filter: WhereClause,
) -> Result<StatementResult> {
    caller.require_permission(Permission::Write, name)?;
    let (target, predicate) =
        filter.resolve(name, catalog.load_table(name).await?.snapshot.schema())?;
    let DeleteResult { version, row_count } = tunnel_table::delete_rows(
        catalog,
        &target,
        predicate.as_ref(),
        memory_pool,
        &caller.name,
    )
    .await?;
    if row_count > 0 {
        caller.log_audit_event(
            "delete",
            name,
            format_args!("version {version} rows {row_count}"),
        );
    }
    let noun = if row_count == 1 { "row" } else { "rows" };
    let message = format!("deleted {row_count} {noun} from {name}");
    Ok(StatementResult::Deleted { message, row_count })
}

pub(super) async fn set_comment(
    catalog: &Catalog,
    caller: &Caller,
    name: &TableName,
    comment: &str,
) -> Result<StatementResult> {
    caller.require_permission(Permission::Write, name)?;
    ddl::set_comment(catalog, name, comment, &caller.name).await?;
    caller.log_audit_event("set comment", name, "");
    Ok(StatementResult::Message(format!(
        "set the comment of {name}"
    )))
}

pub(super) async fn set_properties(
    catalog: &Catalog,
    caller: &Caller,
    name: &TableName,
    properties: &[(String, Option<String>)],
) -> Result<StatementResult> {
    caller.require_permission(Permission::Admin, name)?;
    ddl::set_properties(catalog, name, properties, &caller.name).await?;
    let describe_change = |(key, value): &(String, Option<String>)| match value {
        Some(_) => format!("set {key}"),
        None => format!("unset {key}"),
    };
    let descriptions: Vec<_> = properties.iter().map(describe_change).collect();
    let description = descriptions.join(", ");
    caller.log_audit_event("set properties", name, &description);
    Ok(StatementResult::Message(format!("{description} in {name}")))
}
