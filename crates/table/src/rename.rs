//! Gives a table another name. Its location, history and open sessions are unaffected.

use tunnel_types::{Result, TableName, bail};

use crate::catalog::records::{CatalogRecord, collect_locations};
use crate::catalog::{Catalog, build_table_not_found_error};
use crate::commit_lock::CommitLock;
use crate::delta::location::Location;
use crate::operation::Operation;
use crate::transaction::{CommitResult, Transaction};

/// Renames the table `name` to `new_name`. One record decides it, so the table always has exactly
/// one of the two names.
///
/// # Errors
///
/// Returns `NotFound` if there is no table `name`, `AlreadyExists` if there is a table `new_name`,
/// or an error of [`Catalog::find_table`] or [`Transaction::commit`].
pub async fn rename_table(
    catalog: &Catalog,
    name: &TableName,
    new_name: &TableName,
    user: &str,
) -> Result<()> {
    let location = transfer_name(catalog, name, new_name).await?;
    if location.is_attached() {
        return Ok(());
    }
    let operation = Operation::RenameTable {
        old_name: name.clone(),
        new_name: new_name.clone(),
    };
    let is_live = commit_rename_entry(catalog, &location, operation, user)
        .await
        .map_err(|cause| {
            cause.with_context(format_args!(
                "{name} is renamed to {new_name}, but its history may not show that"
            ))
        })?;
    if !is_live {
        bail!(
            NotFound,
            "the table {name} was dropped concurrently; UNDROP TABLE {new_name} restores it"
        );
    }
    Ok(())
}

/// Writes the catalog records, and returns the table's location.
async fn transfer_name(
    catalog: &Catalog,
    name: &TableName,
    new_name: &TableName,
) -> Result<Location> {
    let source = catalog.open_sequence(name);
    loop {
        let source_head = catalog.reconcile_name(name).await?.head;
        let Some(record) = source_head.live_record else {
            return Err(build_table_not_found_error(name));
        };
        let destination_head = catalog.reconcile_name_for_write(new_name).await?.head;
        if destination_head.live_record.is_some() {
            bail!(
                AlreadyExists,
                "the table {new_name} exists already; choose another name, or drop it first"
            );
        }
        let records = source.read_records(source_head.next_number).await?;
        let mut earlier_locations = collect_locations(&records, &record.table_id);
        earlier_locations.retain(|location| *location != record.location);
        let claim = CatalogRecord {
            earlier_locations,
            ..CatalogRecord::new_live(&record.table_id, &record.location)
        };
        let decision_address = source.build_address(source_head.next_number);
        if catalog
            .open_sequence(new_name)
            .commit_claim(destination_head.next_number, claim, decision_address)
            .await?
        {
            return Ok(record.location);
        }
    }
}

/// Records the rename in the table's history. The entry also makes a concurrent drop of the old name
/// lose its race for the log, and resolve that name again. Returns false if such a drop won.
async fn commit_rename_entry(
    catalog: &Catalog,
    location: &Location,
    operation: Operation,
    user: &str,
) -> Result<bool> {
    let mut lock = CommitLock::new(catalog, location)?;
    loop {
        let table = lock.load_table().await?;
        if table.snapshot.fence().is_some() {
            return Ok(false);
        }
        // An unknown writer feature may have requirements for every entry.
        if table.snapshot.check_features().is_err() {
            return Ok(true);
        }
        let transaction = Transaction::begin(&mut lock, table, operation.clone(), user);
        if let CommitResult::Committed { .. } = transaction.commit().await? {
            return Ok(true);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::records::RecordAddress;
    use crate::ddl;
    use crate::test_fixtures::{TableFixture, build_schema};

    #[tokio::test]
    async fn rename_invalidates_another_replica_and_transfers_the_locations() {
        let fixture = TableFixture::new().await;
        let TableFixture { catalog, name, .. } = &fixture;
        let location = fixture.load_table().await.log.location().clone();
        let new_name = TableName::new("archive", "orders").unwrap();
        let replica = fixture.open_replica().await;
        rename_table(&replica, name, &new_name, "alice")
            .await
            .unwrap();

        assert!(catalog.find_table(name).await.unwrap().is_none());
        assert_eq!(catalog.list_locations(name).await, Ok(Vec::new()));
        assert_eq!(catalog.list_locations(&new_name).await, Ok(vec![location]));
        assert_eq!(catalog.list_live_names(|_| true).await, Ok(vec![new_name]));
    }

    #[tokio::test]
    async fn claim_of_an_interrupted_rename_has_no_effect() {
        let fixture = TableFixture::new().await;
        let TableFixture { catalog, name, .. } = &fixture;
        let new_name = TableName::new("archive", "orders").unwrap();
        let record = catalog.open_sequence(name).read_record(0).await.unwrap();
        let record = record.unwrap();
        let decision_address = RecordAddress {
            name: Some(name.clone()),
            number: 1,
        };
        let claim = CatalogRecord {
            decision: Some(decision_address.clone()),
            ..record.clone()
        };
        let destination = catalog.open_sequence(&new_name);
        destination.create_record(0, &claim).await.unwrap();
        assert_eq!(
            catalog.list_live_names(|_| true).await,
            Ok(vec![name.clone()])
        );

        let is_created = ddl::create_table(catalog, &new_name, build_schema(), "", "bob").await;
        assert_eq!(is_created, Ok(true));
        let late_result = destination.commit_claim(0, record.clone(), decision_address);
        assert_eq!(late_result.await, Ok(false));
        assert_eq!(*fixture.load_table().await.log.location(), record.location);
        assert_eq!(catalog.list_locations(&new_name).await.unwrap().len(), 1);
    }
}
