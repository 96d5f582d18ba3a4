//! Lists the names in the catalog, and the locations that a name has had.

use tunnel_types::{Result, TableName};

use super::Catalog;
use super::records::{collect_locations, list_sequences, select_owned_tables};
use crate::concurrency::collect_concurrently;
use crate::delta::location::Location;

impl Catalog {
    /// Returns every name that was ever registered, including those of dropped tables, in order.
    ///
    /// # Errors
    ///
    /// Returns the store's error.
    pub async fn list_all_names(&self) -> Result<Vec<TableName>> {
        let sequences = list_sequences(&**self.stores.home()).await?;
        Ok(sequences.into_keys().collect())
    }

    /// Returns the names that satisfy `predicate` and whose last record is of a live table, in order.
    ///
    /// # Errors
    ///
    /// Returns `Damaged` for a corrupt catalog record, or the store's error.
    pub async fn list_live_names(
        &self,
        predicate: impl Fn(&TableName) -> bool,
    ) -> Result<Vec<TableName>> {
        let mut sequences = list_sequences(&**self.stores.home()).await?;
        sequences.retain(|name, _| predicate(name));
        let keep_if_live = |(name, last_number): (TableName, u64)| async move {
            let sequence = self.open_sequence(&name);
            let head = sequence.read_head_before(last_number + 1).await?;
            Ok(head.live_record.map(|_| name))
        };
        let reads = sequences.into_iter().map(keep_if_live).collect();
        collect_concurrently(reads).await
    }

    /// Returns every location of the tables that have `name` or were dropped with it, oldest first.
    /// The location of a detached table is omitted.
    ///
    /// # Errors
    ///
    /// Returns an error of [`Self::find_table`].
    pub async fn list_locations(&self, name: &TableName) -> Result<Vec<Location>> {
        let sequence = self.open_sequence(name);
        let mut head = sequence.read_head().await?;
        // An attached table may be inaccessible, which must not hide the name's other locations.
        if let Some(record) = &head.live_record
            && !record.location.is_attached()
        {
            head = self.reconcile_head(name, head).await?.head;
        }
        let records = sequence.read_records(head.next_number).await?;
        let mut last_records: Vec<_> = select_owned_tables(&records)
            .filter(|record| !(record.is_dropped && record.location.is_attached()))
            .collect();
        last_records.reverse();
        Ok(last_records
            .into_iter()
            .flat_map(|record| collect_locations(&records, &record.table_id))
            .collect())
    }
}
