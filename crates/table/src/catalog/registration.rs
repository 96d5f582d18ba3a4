//! Allocates the id and the location of a new table, and binds a name to it.

use tunnel_types::{Result, TableName};

use super::records::CatalogRecord;
use super::{Catalog, ReconciledName};
use crate::delta::location::Location;
use crate::stores::HOME_STORE;

/// An id and a location that are allocated to a table whose log has no entry yet.
#[derive(Clone, Debug)]
pub struct NewTable {
    /// The table's id in its Delta metadata and in the catalog.
    pub id: String,
    /// A location that no other table has had.
    pub location: Location,
}

impl Catalog {
    /// Allocates an id and a location in `store_name` (the home store if empty). Writes no log entry.
    ///
    /// # Errors
    ///
    /// Returns `NotFound` for an unknown store, or the store's error, as when it lacks conditional writes.
    pub async fn allocate_table(&self, name: &TableName, store_name: &str) -> Result<NewTable> {
        let store_name = if store_name.is_empty() {
            HOME_STORE
        } else {
            store_name
        };
        let store = self.stores.get(store_name)?;
        store.verify_conditional_writes().await?;
        self.stores.ensure_format_record().await?;
        store.refill_reserve().await;
        if store_name != HOME_STORE {
            self.stores.home().refill_reserve().await;
        }
        let id = self.environment.generate_nonce();
        let location = Location {
            store: store_name.into(),
            prefix: format!(
                "{}/{}-{}",
                name.project(),
                name.table(),
                id.replace('-', "")
            ),
        };
        Ok(NewTable { id, location })
    }

    /// Binds `name` to `table`, whose first log entry must exist. Returns whether the name is, or
    /// ever was, bound to that table, so that a repeated call has the same result.
    ///
    /// # Errors
    ///
    /// Returns an error of [`Self::find_table`].
    pub async fn register_table(&self, name: &TableName, table: &NewTable) -> Result<bool> {
        let sequence = self.open_sequence(name);
        loop {
            let ReconciledName { live_table, head } = self.reconcile_name_for_write(name).await?;
            let next_record_number = head.next_number;
            let records = sequence.read_records(next_record_number).await?;
            if records.iter().any(|record| record.table_id == table.id) {
                return Ok(true);
            }
            if live_table.is_some() {
                return Ok(false);
            }
            let snapshot = self
                .get_log(&table.location)?
                .find_latest_snapshot()
                .await?;
            if snapshot.is_none_or(|snapshot| snapshot.fence().is_some()) {
                // Since the records were read, another replica may have registered this same table,
                // and a move or a drop may have fenced it.
                if sequence.read_record(next_record_number).await?.is_some() {
                    continue;
                }
                // A table that lost the race for its name is never registered: its files may be deleted.
                return Ok(false);
            }
            let record = CatalogRecord::new_live(&table.id, &table.location);
            if sequence.create_record(next_record_number, &record).await? {
                return Ok(true);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_fixtures::{TableFixture, build_schema};
    use crate::{Operation, Transaction, ddl};

    #[tokio::test]
    async fn registration_is_exclusive_and_repeatable() {
        let fixture = TableFixture::new().await;
        let catalog = &fixture.catalog;
        let name = TableName::new("shop", "customers").unwrap();
        let mut tables = Vec::new();
        for _ in 0..2 {
            let table = catalog.allocate_table(&name, "").await.unwrap();
            let transaction = Transaction::create_table(
                catalog,
                &table,
                &name,
                &build_schema(),
                Operation::CreateTable,
                "alice",
            );
            let _ = transaction.unwrap().commit().await.unwrap();
            tables.push(table);
        }
        assert_eq!(catalog.register_table(&name, &tables[0]).await, Ok(true));
        assert_eq!(catalog.register_table(&name, &tables[1]).await, Ok(false));
        for table in &tables {
            ddl::write_drop_fence(catalog, &table.location, "alice")
                .await
                .unwrap();
        }
        assert_eq!(catalog.register_table(&name, &tables[0]).await, Ok(true));
        assert_eq!(catalog.register_table(&name, &tables[1]).await, Ok(false));
        assert!(catalog.find_table(&name).await.unwrap().is_none());
    }
}
