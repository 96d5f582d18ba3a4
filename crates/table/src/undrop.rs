//! Restores a dropped table in place: one log entry lifts its fence, and then a record names it again.
//!
//! If the process stops between the two, the table has no name and vacuum keeps its files, and the
//! next undrop writes only the record. The entry has a `txn`, by which the sessions and the move that
//! the drop ended stay ended.

use tunnel_types::{Result, TableName, bail, format_name};

use crate::catalog::records::{CatalogRecord, select_owned_tables};
use crate::catalog::{Catalog, Table};
use crate::commit_lock::CommitLock;
use crate::delta::location::Location;
use crate::delta::snapshot::UNDROP_TXN_ID;
use crate::operation::Operation;
use crate::restore::find_missing_file;
use crate::retention::read_watermark;
use crate::transaction::{CommitResult, Transaction};

/// The table that was last dropped with a name.
pub struct DroppedTable {
    name: TableName,
    table_id: String,
    table: Table,
    /// The number of the record that would name the table again.
    next_record_number: u64,
}

impl DroppedTable {
    /// Finds the table that was last dropped as `name`.
    ///
    /// # Errors
    ///
    /// Returns `AlreadyExists` if `name` has a table, `NotFound` if none was dropped, `Invalid` if
    /// the last was only detached, or an error of [`Catalog::find_table`].
    pub async fn find(catalog: &Catalog, name: &TableName) -> Result<Self> {
        let head = catalog.reconcile_name_for_write(name).await?.head;
        if head.live_record.is_some() {
            bail!(
                AlreadyExists,
                "the table {name} exists; to restore one that was dropped with that name, rename this one first"
            );
        }
        let sequence = catalog.open_sequence(name);
        let records = sequence.read_records(head.next_number).await?;
        let Some(record) = select_owned_tables(&records).next() else {
            bail!(
                NotFound,
                "no table was dropped with the name {name}; use the last name that the table had"
            );
        };
        if record.location.is_attached() {
            bail!(
                Invalid,
                "{name} was detached, which did not change its files; attach {} again",
                format_name(catalog.get_log(&record.location)?.url())
            );
        }
        Ok(Self {
            name: name.clone(),
            table_id: record.table_id.clone(),
            table: catalog.resolve_location(&record.location).await?,
            next_record_number: head.next_number,
        })
    }

    /// The table's location.
    pub fn location(&self) -> &Location {
        self.table.log.location()
    }

    /// The last version that is not a fence.
    pub fn last_version(&self) -> u64 {
        let snapshot = &self.table.snapshot;
        snapshot.version() - u64::from(snapshot.fence().is_some())
    }

    /// Restores the table, and returns its version. Returns `None` after a concurrent change, in
    /// which case the caller starts again.
    ///
    /// The caller must already protect the files of [`Self::last_version`] from vacuum.
    ///
    /// # Errors
    ///
    /// Returns `NotFound` if a vacuum has passed the drop or a file is missing, or an error of
    /// [`Transaction::commit`].
    pub async fn undrop(&self, catalog: &Catalog, user: &str) -> Result<Option<u64>> {
        let mut version = self.table.snapshot.version();
        if self.table.snapshot.fence().is_some() {
            if !self.lift_fence(catalog, user).await? {
                return Ok(None);
            }
            version += 1;
        }
        let record = CatalogRecord::new_live(&self.table_id, self.location());
        let is_named = catalog
            .open_sequence(&self.name)
            .create_record(self.next_record_number, &record)
            .await?;
        Ok(is_named.then_some(version))
    }

    /// Returns false if another entry follows the fence first.
    async fn lift_fence(&self, catalog: &Catalog, user: &str) -> Result<bool> {
        let Table { log, snapshot } = &self.table;
        let name = &self.name;
        let last_version = self.last_version();
        let is_vacuumed = read_watermark(log).await? > last_version;
        let source = log.load_snapshot(snapshot.clone(), last_version).await?;
        let missing_path = if is_vacuumed {
            None
        } else {
            find_missing_file(log, &source).await?
        };

        let mut lock = CommitLock::new(catalog, self.location())?;
        let latest = lock.load_table().await?;
        // After a concurrent undrop, a vacuum may pass the fence and the table is still intact.
        if latest.log.location() != self.location()
            || latest.snapshot.version() != snapshot.version()
        {
            return Ok(false);
        }
        if is_vacuumed {
            bail!(
                NotFound,
                "{name} cannot be undropped, since a vacuum has deleted its files; restore it from a backup"
            );
        }
        if let Some(path) = missing_path {
            bail!(
                NotFound,
                "{name} cannot be undropped, since its file {} is missing or has the wrong size; restore that from a backup",
                format_name(path)
            );
        }
        let mut transaction = Transaction::begin(&mut lock, latest, Operation::UndropTable, user);
        transaction.set_protocol(source.protocol().clone());
        transaction.add_txn(UNDROP_TXN_ID.into(), transaction.commit_version() as i64);
        let result = transaction.commit().await?;
        Ok(matches!(result, CommitResult::Committed { .. }))
    }
}

#[cfg(test)]
mod tests {
    use tunnel_types::{ErrorKind, WriteMode};

    use super::*;
    use crate::retention::{collect_files_since, raise_watermark};
    use crate::test_fixtures::TableFixture;
    use crate::{ddl, rename_table};

    /// Returns a fixture whose table has one file, and a fence as version 2.
    async fn create_dropped_table() -> (TableFixture, DroppedTable) {
        let fixture = TableFixture::new().await;
        fixture.commit_file(WriteMode::Append, "a", "eu").await;
        ddl::drop_table(&fixture.catalog, &fixture.name, "alice", |_| {})
            .await
            .unwrap();
        let table = DroppedTable::find(&fixture.catalog, &fixture.name).await;
        (fixture, table.unwrap())
    }

    #[tokio::test]
    async fn interrupted_undrop_is_completed_by_the_next() {
        let (fixture, table) = create_dropped_table().await;
        let TableFixture { catalog, name, .. } = &fixture;
        assert_eq!(table.lift_fence(catalog, "alice").await, Ok(true));
        assert!(catalog.find_table(name).await.unwrap().is_none());

        let replica = fixture.open_replica().await;
        let table = DroppedTable::find(&replica, name).await.unwrap();
        assert_eq!(table.undrop(&replica, "alice").await, Ok(Some(3)));
        let Table { log, snapshot } = fixture.load_table().await;
        assert_eq!(snapshot.get_undrop_version(), Some(3));
        assert_eq!(snapshot.protocol().reader_features, None);
        // A watermark at the lifted fence must not make the table's files obsolete.
        let retained_files = collect_files_since(&log, 2, &snapshot).await.unwrap();
        assert_eq!(retained_files.data_files.len(), 1);
    }

    #[tokio::test]
    async fn undrop_fails_once_a_vacuum_has_passed_the_fence() {
        let (fixture, table) = create_dropped_table().await;
        raise_watermark(&table.table.log, 2).await.unwrap();
        let error = table.undrop(&fixture.catalog, "alice").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
    }

    #[tokio::test]
    async fn renamed_table_cannot_be_undropped_with_its_old_name() {
        let (fixture, table) = create_dropped_table().await;
        let TableFixture { catalog, name, .. } = &fixture;
        table.undrop(catalog, "alice").await.unwrap();
        let new_name = TableName::new("shop", "archive").unwrap();
        rename_table(catalog, name, &new_name, "alice")
            .await
            .unwrap();
        let error = DroppedTable::find(catalog, name).await.err().unwrap();
        assert_eq!(error.kind(), ErrorKind::NotFound);
    }
}
