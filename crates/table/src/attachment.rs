//! Names a Delta table that another program created. Nothing is written to the table's directory.

use tunnel_types::{ErrorKind, Result, TableName, bail, format_name};

use crate::attachment_path::{StoreRoots, strip_directory};
use crate::catalog::records::{CatalogRecord, RecordAddress, RecordSequence, list_sequences};
use crate::catalog::{Catalog, Table};
use crate::concurrency::collect_concurrently;
use crate::delta::location::Location;

/// Binds `name` to the Delta table at `location_text`: an absolute path, or a `file://` or `s3://` URL.
///
/// # Errors
///
/// - `AlreadyExists` if `name` has a table, or the directory overlaps that of another table.
/// - `Invalid` if the location is malformed, or is outside the stores of a replica that
///   [denies that](crate::StoreRegistry::deny_external_locations).
/// - `NotFound` if the directory has no Delta log, or one that has ended.
/// - An error of [`Snapshot::check_readable`](crate::Snapshot::check_readable), or of loading the log.
pub async fn attach_table(
    catalog: &Catalog,
    name: &TableName,
    location_text: &str,
) -> Result<Table> {
    let roots = StoreRoots::resolve(catalog.stores()).await?;
    let (location, url) = roots.parse_location(location_text).await?;
    let table = load_attachable_table(catalog, &location, &url).await?;
    catalog.stores().ensure_format_record().await?;
    let attachments = open_attachments(catalog);
    let table_id = catalog.environment().generate_nonce();
    loop {
        let reconciled = catalog.reconcile_name_for_write(name).await?;
        if reconciled.live_table.is_some() {
            bail!(
                AlreadyExists,
                "the table {name} exists already; choose another name, or drop it first"
            );
        }
        // The decision takes the next number, so no attachment can precede it unchecked.
        let decision_number = attachments.read_next_number().await?;
        let overlaps = |other: &Location| {
            roots.format_url(other).is_some_and(|other_url| {
                strip_directory(&url, &other_url)
                    .or(strip_directory(&other_url, &url))
                    .is_some()
            })
        };
        let other_name = match find_attached_name(catalog, decision_number, &overlaps).await? {
            Some(other_name) => Some(other_name),
            None => find_managed_name(catalog, &overlaps).await?,
        };
        if let Some(other_name) = other_name {
            bail!(
                AlreadyExists,
                "{} is, contains or is inside the directory of the table {other_name}; a directory can belong to only one table",
                format_name(&url)
            );
        }
        let record = CatalogRecord::new_live(&table_id, &location);
        let decision_address = attachments.build_address(decision_number);
        if catalog
            .open_sequence(name)
            .commit_claim(reconciled.head.next_number, record, decision_address)
            .await?
        {
            return Ok(table);
        }
    }
}

/// Fails if `location` was attached as `name`, and is no longer attached under any name. A detach
/// leaves no fence, so a writer that holds only the location must check this before it commits.
///
/// # Errors
///
/// Returns `Conflict` if the table is detached, `Damaged` for a corrupt catalog record, or the
/// store's error.
pub async fn check_not_detached(
    catalog: &Catalog,
    name: &TableName,
    location: &Location,
) -> Result<()> {
    if !location.is_attached()
        || catalog.read_recorded_location(name).await?.as_ref() == Some(location)
    {
        return Ok(());
    }
    let end_number = open_attachments(catalog).read_next_number().await?;
    let new_name = find_attached_name(catalog, end_number, |other| other == location).await?;
    if new_name.is_none() {
        bail!(
            Conflict,
            "the table {name} was detached; nothing was committed"
        );
    }
    Ok(())
}

fn open_attachments(catalog: &Catalog) -> RecordSequence<'_> {
    RecordSequence::new(&**catalog.stores().home(), None)
}

async fn load_attachable_table(catalog: &Catalog, location: &Location, url: &str) -> Result<Table> {
    let log = catalog.get_log(location)?;
    let url = format_name(url);
    let Some(snapshot) = log.reload_latest_snapshot().await? else {
        bail!(
            NotFound,
            "there is no Delta table at {url}; expected a directory that contains _delta_log. To load other files, upload them"
        );
    };
    if snapshot.fence().is_some() {
        bail!(
            NotFound,
            "the table at {url} was dropped or moved by the Tunnel that created it; describe it there to find its location"
        );
    }
    snapshot.check_readable()?;
    Ok(Table { log, snapshot })
}

/// Returns the current name of a table that is still attached, among the attachments before
/// `end_number` whose location satisfies `predicate`.
async fn find_attached_name(
    catalog: &Catalog,
    end_number: u64,
    predicate: impl Fn(&Location) -> bool,
) -> Result<Option<TableName>> {
    for decision in open_attachments(catalog).read_records(end_number).await? {
        if predicate(&decision.location)
            && let Some(claim_address) = decision.successor
            && let Some(name) = follow_renames(catalog, &decision.table_id, claim_address).await?
        {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

/// Returns the name that the table with a record at `address` has now, or `None` if it is detached.
async fn follow_renames(
    catalog: &Catalog,
    table_id: &str,
    mut address: RecordAddress,
) -> Result<Option<TableName>> {
    let mut current_name = None;
    while let Some(name) = &address.name
        && let Some(record) = catalog
            .open_sequence(name)
            .read_record(address.number)
            .await?
    {
        if record.table_id != table_id || (record.is_dropped && record.successor.is_none()) {
            return Ok(None);
        }
        current_name = Some(name.clone());
        match record.successor {
            Some(successor) => address = successor,
            None => address.number += 1,
        }
    }
    Ok(current_name)
}

/// Returns a name that has had a table that Tunnel created at a location that satisfies `predicate`.
async fn find_managed_name(
    catalog: &Catalog,
    predicate: impl Fn(&Location) -> bool,
) -> Result<Option<TableName>> {
    let sequences = list_sequences(&**catalog.stores().home()).await?;
    let predicate = &predicate;
    let keep_if_matching = |(name, last_number): (TableName, u64)| async move {
        let records = match catalog
            .open_sequence(&name)
            .read_records(last_number + 1)
            .await
        {
            // One corrupt record must not block every attach.
            Err(error) if error.kind() == ErrorKind::Damaged => return Ok(None),
            result => result?,
        };
        let mut locations = records.iter().map(|record| &record.location);
        let is_match = locations.any(|location| !location.is_attached() && predicate(location));
        Ok(is_match.then_some(name))
    };
    let reads = sequences.into_iter().map(keep_if_matching).collect();
    Ok(collect_concurrently(reads).await?.into_iter().next())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_fixtures::TableFixture;
    use crate::{ddl, rename_table};

    fn build_name(table: &str) -> TableName {
        TableName::new("lake", table).unwrap()
    }

    #[tokio::test]
    async fn concurrent_attachments_of_one_directory_have_one_winner() {
        let (fixture, other_fixture) = tokio::join!(TableFixture::new(), TableFixture::new());
        let url = other_fixture.load_table().await.log.url();
        let names = ["a", "b", "c", "d"].map(build_name);
        let attachments = names
            .iter()
            .map(|name| attach_table(&fixture.catalog, name, &url));
        let results = futures::future::join_all(attachments).await;
        assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 1);
        let is_attached = |name: &TableName| name.project() == "lake";
        let live_names = fixture.catalog.list_live_names(is_attached).await;
        assert_eq!(live_names.unwrap().len(), 1);
    }

    #[tokio::test]
    async fn directory_stays_taken_after_a_rename_and_until_a_detach() {
        let (fixture, other_fixture) = tokio::join!(TableFixture::new(), TableFixture::new());
        let catalog = &fixture.catalog;
        let url = other_fixture.load_table().await.log.url();
        let [old_name, new_name] = ["a", "b"].map(build_name);
        let table = attach_table(catalog, &old_name, &url).await.unwrap();
        let check_attached = || check_not_detached(catalog, &old_name, table.log.location());

        rename_table(catalog, &old_name, &new_name, "alice")
            .await
            .unwrap();
        let error = attach_table(catalog, &old_name, &url).await.err().unwrap();
        assert!(error.message().contains("lake.b"), "{error}");
        assert_eq!(check_attached().await, Ok(()));

        ddl::drop_table(catalog, &new_name, "alice", |_| {})
            .await
            .unwrap();
        assert!(check_attached().await.is_err());
        assert_eq!(catalog.list_locations(&new_name).await, Ok(Vec::new()));
        assert!(attach_table(catalog, &old_name, &url).await.is_ok());
        assert_eq!(other_fixture.load_table().await.snapshot.version(), 0);
    }
}
