//! Finds a table with fewer requests than [`Catalog::find_table`] makes, or by its id.

use tunnel_types::{Result, TableName};

use super::{Catalog, Table};

impl Catalog {
    /// Returns the table that `name` had when this replica last resolved it, with a snapshot that may
    /// be stale. Does no I/O.
    pub fn get_cached_table(&self, name: &TableName) -> Option<Table> {
        let (location, _) = self.get_cached_location(name)?;
        let log = self.get_log(&location).ok()?;
        let snapshot = log.get_cached_snapshot()?;
        snapshot
            .fence()
            .is_none()
            .then_some(Table { log, snapshot })
    }

    /// Like [`Self::get_cached_table`], but returns `None` if a rename, a drop or a move has been
    /// recorded for `name` since. The snapshot may still be stale.
    ///
    /// # Errors
    ///
    /// Returns `Damaged` for a corrupt catalog record, or the store's error.
    pub async fn confirm_cached_table(&self, name: &TableName) -> Result<Option<Table>> {
        let Some((location, record_number)) = self.get_cached_location(name) else {
            return Ok(None);
        };
        if !self.is_last_record(name, &location, record_number).await? {
            return Ok(None);
        }
        let table = self.get_cached_table(name);
        Ok(table.filter(|table| *table.log.location() == location))
    }

    /// Loads the table with `table_id` if it has ever had `name`. It may have been renamed or dropped.
    ///
    /// # Errors
    ///
    /// Returns `Damaged` for a corrupt catalog record, or an error of [`Self::resolve_location`].
    pub async fn find_table_by_id(
        &self,
        name: &TableName,
        table_id: &str,
    ) -> Result<Option<Table>> {
        let sequence = self.open_sequence(name);
        let head = sequence.read_head().await?;
        let records = sequence.read_records(head.next_number).await?;
        let record = records
            .iter()
            .rfind(|record| record.table_id == table_id && !record.location.is_attached());
        match record {
            Some(record) => self.resolve_location(&record.location).await.map(Some),
            None => Ok(None),
        }
    }
}
