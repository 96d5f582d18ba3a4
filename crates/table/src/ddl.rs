//! Creates, drops and truncates tables, adds columns, adds and drops partitions, and sets comments and properties.
//!
//! Each function commits at most one entry to a table, and retries after conflicts. `user` is
//! recorded in that entry.

use tunnel_types::{Column, Result, Schema, TableName, bail, format_name};

use crate::catalog::Catalog;
use crate::catalog::records::CatalogRecord;
use crate::commit_lock::CommitLock;
use crate::delta::location::Location;
use crate::delta::protocol::ChangeKind;
use crate::operation::Operation;
pub use crate::partitions::{AddedPartitions, add_partitions, drop_partitions, truncate_table};
use crate::transaction::{CommitResult, Transaction};

/// Creates an empty table in `store_name` (the home store if empty). Returns false if `name` exists.
///
/// # Errors
///
/// Returns an error of [`Schema::validate`], [`Catalog::allocate_table`] or [`Transaction::commit`].
pub async fn create_table(
    catalog: &Catalog,
    name: &TableName,
    schema: Schema,
    store_name: &str,
    user: &str,
) -> Result<bool> {
    create_table_with_properties(catalog, name, schema, store_name, &[], user).await
}

/// Like [`create_table`], and sets `properties` in the same commit.
///
/// # Errors
///
/// Returns an error of [`create_table`] or [`Transaction::set_properties`].
pub async fn create_table_with_properties(
    catalog: &Catalog,
    name: &TableName,
    schema: Schema,
    store_name: &str,
    properties: &[(String, Option<String>)],
    user: &str,
) -> Result<bool> {
    let schema = schema.validate()?;
    if catalog.find_table(name).await?.is_some() {
        return Ok(false);
    }
    let table = catalog.allocate_table(name, store_name).await?;
    let mut transaction =
        Transaction::create_table(catalog, &table, name, &schema, Operation::CreateTable, user)?;
    if !properties.is_empty() {
        transaction.set_properties(properties)?;
    }
    // No other writer has this location, so the commit cannot conflict.
    let _ = transaction.commit().await?;
    let is_registered = catalog.register_table(name, &table).await?;
    if !is_registered {
        write_drop_fence(catalog, &table.location, user).await?;
    }
    Ok(is_registered)
}

/// Drops the table called `name`, and returns its location, or `None` if there is no such table. Its
/// files stay until a vacuum. An attached table is only detached, even if it is inaccessible.
///
/// `on_dropped` receives the location as soon as the drop has taken effect, even if the catalog
/// record then cannot be written.
///
/// # Errors
///
/// Returns an error of [`Catalog::find_table`], [`CommitLock::load_table`] or [`Transaction::commit`].
pub async fn drop_table(
    catalog: &Catalog,
    name: &TableName,
    user: &str,
    on_dropped: impl FnOnce(&Location),
) -> Result<Option<Location>> {
    let sequence = catalog.open_sequence(name);
    loop {
        let head = sequence.read_head().await?;
        let Some(record) = head.live_record else {
            return Ok(None);
        };
        if record.location.is_attached() {
            let next_record = CatalogRecord::new_dropped(&record.table_id, &record.location);
            if sequence
                .create_record(head.next_number, &next_record)
                .await?
            {
                on_dropped(&record.location);
                return Ok(Some(record.location));
            }
        } else if let Some(location) = fence_named_table(catalog, name, &record, user).await? {
            on_dropped(&location);
            catalog.reconcile_name(name).await?;
            return Ok(Some(location));
        } else if catalog.find_table(name).await?.is_none() {
            return Ok(None);
        }
    }
}

/// Writes the drop fence of the table of `record`, and returns its location. Returns `None` if the
/// table was dropped or renamed first.
async fn fence_named_table(
    catalog: &Catalog,
    name: &TableName,
    record: &CatalogRecord,
    user: &str,
) -> Result<Option<Location>> {
    let mut lock = CommitLock::new(catalog, &record.location)?;
    loop {
        let table = lock.load_table().await?;
        // A rename commits a log entry after its records, so it is either seen here or conflicts.
        let head = catalog.open_sequence(name).read_head().await?;
        let has_name = head
            .live_record
            .is_some_and(|last_record| last_record.table_id == record.table_id);
        if !has_name || table.snapshot.fence().is_some() {
            return Ok(None);
        }
        let location = table.log.location().clone();
        let transaction = Transaction::begin(&mut lock, table, Operation::DropTable, user);
        if let CommitResult::Committed { .. } = transaction.commit().await? {
            return Ok(Some(location));
        }
    }
}

/// Ends the log of the table that was at `location` with a drop fence, unless it already has one.
///
/// # Errors
///
/// Returns an error of [`CommitLock::load_table`] or [`Transaction::commit`].
pub async fn write_drop_fence(catalog: &Catalog, location: &Location, user: &str) -> Result<()> {
    let mut lock = CommitLock::new(catalog, location)?;
    loop {
        let table = lock.load_table().await?;
        if table.snapshot.fence().is_some() {
            return Ok(());
        }
        // Whatever the result, the next iteration checks for the fence.
        let _ = Transaction::begin(&mut lock, table, Operation::DropTable, user)
            .commit()
            .await?;
    }
}

/// Appends `columns` to the table's schema.
///
/// # Errors
///
/// Returns `Invalid` if a column is NOT NULL, `NotFound` if there is no such table, or an error of
/// [`Schema::validate_change`], [`Snapshot::check_writable`](crate::Snapshot::check_writable) or
/// [`Transaction::commit`].
pub async fn add_columns(
    catalog: &Catalog,
    name: &TableName,
    columns: &[Column],
    user: &str,
) -> Result<()> {
    if let Some(column) = columns.iter().find(|column| !column.nullable) {
        bail!(
            Invalid,
            "the new column {} cannot be NOT NULL, since existing rows have no value for it",
            format_name(&column.name)
        );
    }
    let apply_change = |transaction: &mut Transaction<'_>, previous_schema: &Schema| {
        let mut schema = previous_schema.clone();
        schema.columns.extend_from_slice(columns);
        schema.validate_change(previous_schema)?;
        transaction.set_schema(&schema)
    };
    commit_metadata_change(catalog, name, Operation::AddColumns, user, apply_change).await
}

/// Replaces the table's comment. An empty one removes it.
///
/// # Errors
///
/// Returns `NotFound` if there is no such table, or an error of [`Schema::validate_change`],
/// [`Snapshot::check_writable`](crate::Snapshot::check_writable) or [`Transaction::commit`].
pub async fn set_comment(
    catalog: &Catalog,
    name: &TableName,
    comment: &str,
    user: &str,
) -> Result<()> {
    // Spark records a comment in the same way.
    let operation = Operation::SetProperties {
        properties: vec![("comment".into(), Some(comment.into()))],
    };
    let apply_change = |transaction: &mut Transaction<'_>, previous_schema: &Schema| {
        let mut schema = previous_schema.clone();
        schema.comment = comment.into();
        schema.validate_change(previous_schema)?;
        transaction.set_schema(&schema)
    };
    commit_metadata_change(catalog, name, operation, user, apply_change).await
}

/// Sets each of `properties`, or unsets it if its value is `None`.
///
/// # Errors
///
/// Returns `NotFound` if there is no such table, or an error of [`Transaction::set_properties`],
/// [`Snapshot::check_writable`](crate::Snapshot::check_writable) or [`Transaction::commit`].
pub async fn set_properties(
    catalog: &Catalog,
    name: &TableName,
    properties: &[(String, Option<String>)],
    user: &str,
) -> Result<()> {
    let operation = Operation::SetProperties {
        properties: properties.to_vec(),
    };
    let apply_change =
        |transaction: &mut Transaction<'_>, _: &Schema| transaction.set_properties(properties);
    commit_metadata_change(catalog, name, operation, user, apply_change).await
}

/// Commits a change that affects no file. `apply_change` receives each attempt's transaction, and the
/// schema that it read.
async fn commit_metadata_change(
    catalog: &Catalog,
    name: &TableName,
    operation: Operation,
    user: &str,
    apply_change: impl Fn(&mut Transaction<'_>, &Schema) -> Result<()>,
) -> Result<()> {
    let mut lock = CommitLock::for_table(catalog, name).await?;
    loop {
        let table = lock
            .load_writable_table(name, ChangeKind::KeepsRows)
            .await?;
        let schema = table.snapshot.schema().clone();
        let mut transaction = Transaction::begin(&mut lock, table, operation.clone(), user);
        apply_change(&mut transaction, &schema)?;
        match transaction.commit().await? {
            CommitResult::Committed { .. } | CommitResult::Duplicate { .. } => return Ok(()),
            CommitResult::Conflict => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tunnel_types::Type;

    use super::*;
    use crate::test_fixtures::{TableFixture, build_schema};

    #[tokio::test]
    async fn name_is_reusable_only_after_a_drop() {
        let TableFixture { catalog, name, .. } = &TableFixture::new().await;
        assert_eq!(
            create_table(catalog, name, build_schema(), "", "alice").await,
            Ok(false)
        );
        let drop_orders = || drop_table(catalog, name, "alice", |_| {});
        assert!(drop_orders().await.unwrap().is_some());
        assert_eq!(drop_orders().await, Ok(None));
        assert_eq!(
            create_table(catalog, name, build_schema(), "", "alice").await,
            Ok(true)
        );
        assert_eq!(catalog.list_locations(name).await.unwrap().len(), 2);
    }

    #[tokio::test]
    async fn added_column_must_be_nullable_and_distinct() {
        let fixture = TableFixture::new().await;
        let add_column =
            async |column| add_columns(&fixture.catalog, &fixture.name, &[column], "alice").await;
        let column = Column::new("total", Type::Int);
        assert!(
            add_column(Column {
                nullable: false,
                ..column.clone()
            })
            .await
            .is_err()
        );
        assert_eq!(add_column(column.clone()).await, Ok(()));
        assert!(add_column(column.clone()).await.is_err());
        assert_eq!(
            fixture.load_table().await.snapshot.schema().columns[2..],
            [column]
        );
    }
}
