//! The catalog's stored records. Each table name has a numbered sequence, whose last record is current.
//!
//! A change that spans two sequences writes a *claim* in the one that gains the table, and then the
//! claim's *decision* as the next record of the other. The claim takes effect exactly if the decision
//! names it. A writer that finds an undecided claim aborts it by writing another decision first.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use tunnel_store::{ReserveShare, Store};
use tunnel_types::{Result, TableName};

use crate::concurrency::collect_concurrently;
use crate::delta::location::Location;
use crate::records::{
    create_record, create_record_with_reserve, format_numbered_key, parse_numbered_key, read_record,
};

const CATALOG_PREFIX: &str = "_tunnel/catalog";
/// The sequence that decides the claims of all attached tables, and so orders them.
const ATTACHMENTS_PREFIX: &str = "_tunnel/attachments";

/// Identifies a record, which need not exist.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RecordAddress {
    /// `None` for the sequence of attachments.
    pub(crate) name: Option<TableName>,
    pub(crate) number: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CatalogRecord {
    /// Unchanged by a move, a rename or an undrop. Each attachment of a location has its own.
    #[serde(rename = "id")]
    pub(crate) table_id: String,
    pub(crate) location: Location,
    /// Whether the name has no table from this record on.
    #[serde(rename = "dropped")]
    pub(crate) is_dropped: bool,
    /// Set in a claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) decision: Option<RecordAddress>,
    /// Set in a decision, to the claim that it accepts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) successor: Option<RecordAddress>,
    /// In the claim of a rename: the locations from which the table has moved, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) earlier_locations: Vec<Location>,
}

impl CatalogRecord {
    pub(crate) fn new_live(table_id: &str, location: &Location) -> Self {
        Self {
            table_id: table_id.into(),
            location: location.clone(),
            is_dropped: false,
            decision: None,
            successor: None,
            earlier_locations: Vec::new(),
        }
    }

    pub(crate) fn new_dropped(table_id: &str, location: &Location) -> Self {
        Self {
            is_dropped: true,
            ..Self::new_live(table_id, location)
        }
    }
}

enum ClaimState {
    /// Also the state of a record that is not a claim.
    Accepted,
    Undecided,
    Aborted,
}

/// The end of a sequence.
pub(crate) struct SequenceHead {
    /// The last record, if it binds the name to a table.
    pub(crate) live_record: Option<CatalogRecord>,
    /// The last record, if it is a claim without a decision. No record may follow it until it has one.
    pub(crate) undecided_claim: Option<CatalogRecord>,
    pub(crate) next_number: u64,
}

/// The records of one table name, or of the attachments.
pub(crate) struct RecordSequence<'a> {
    home: &'a dyn Store,
    name: Option<TableName>,
    prefix: String,
}

impl<'a> RecordSequence<'a> {
    /// Opens the sequence of `name`, or that of the attachments.
    pub(crate) fn new(home: &'a dyn Store, name: Option<&TableName>) -> Self {
        let prefix = match name {
            Some(name) => format!("{CATALOG_PREFIX}/{}/{}", name.project(), name.table()),
            None => ATTACHMENTS_PREFIX.into(),
        };
        Self {
            home,
            name: name.cloned(),
            prefix,
        }
    }

    pub(crate) async fn read_next_number(&self) -> Result<u64> {
        let objects = self.home.list(&self.prefix, "").await?;
        let last_key = objects
            .iter()
            .rev()
            .find_map(|object| parse_numbered_key(&object.key));
        Ok(last_key.map_or(0, |(_, number)| number + 1))
    }

    pub(crate) async fn read_head(&self) -> Result<SequenceHead> {
        self.read_head_before(self.read_next_number().await?).await
    }

    /// Returns the head as it was before record `next_number` existed.
    pub(crate) async fn read_head_before(&self, next_number: u64) -> Result<SequenceHead> {
        let mut head = SequenceHead {
            live_record: None,
            undecided_claim: None,
            next_number,
        };
        if let Some(number) = next_number.checked_sub(1)
            && let Some(record) = self.read_record(number).await?
        {
            match self.read_claim_state(number, &record).await? {
                ClaimState::Accepted => head.live_record = (!record.is_dropped).then_some(record),
                ClaimState::Undecided => head.undecided_claim = Some(record),
                ClaimState::Aborted => {}
            }
        }
        Ok(head)
    }

    pub(crate) async fn read_record(&self, number: u64) -> Result<Option<CatalogRecord>> {
        read_record(self.home, &format_numbered_key(&self.prefix, number)).await
    }

    /// Returns the records numbered below `end_number`, oldest first, except claims that are not accepted.
    pub(crate) async fn read_records(&self, end_number: u64) -> Result<Vec<CatalogRecord>> {
        let read_if_accepted = |number| async move {
            let Some(record) = self.read_record(number).await? else {
                return Ok(None);
            };
            let state = self.read_claim_state(number, &record).await?;
            Ok(matches!(state, ClaimState::Accepted).then_some(record))
        };
        collect_concurrently((0..end_number).map(read_if_accepted).collect()).await
    }

    /// Returns whether `number` was free.
    pub(crate) async fn create_record(&self, number: u64, record: &CatalogRecord) -> Result<bool> {
        let key = format_numbered_key(&self.prefix, number);
        create_record(self.home, &key, record).await
    }

    /// Writes the record that follows a fence, unless `number` is taken. A vacuum of the table
    /// needs that record, so it may spend all of the reserved space.
    pub(crate) async fn record_fence(&self, number: u64, record: &CatalogRecord) -> Result<()> {
        let key = format_numbered_key(&self.prefix, number);
        create_record_with_reserve(self.home, &key, record, ReserveShare::All)
            .await
            .map(drop)
    }

    /// Writes `record` as a claim with `number`, and then its decision at `decision_address`. Returns
    /// whether the claim is accepted, which requires that both addresses were free.
    pub(crate) async fn commit_claim(
        &self,
        number: u64,
        record: CatalogRecord,
        decision_address: RecordAddress,
    ) -> Result<bool> {
        let decision = CatalogRecord {
            successor: Some(self.build_address(number)),
            ..CatalogRecord::new_dropped(&record.table_id, &record.location)
        };
        let claim = CatalogRecord {
            decision: Some(decision_address.clone()),
            ..record
        };
        if !self.create_record(number, &claim).await? {
            return Ok(false);
        }
        self.open_sequence_at(&decision_address)
            .create_record(decision_address.number, &decision)
            .await
    }

    /// Aborts `claim`, unless it is decided first. The record that aborts a rename repeats the one
    /// before it, so the table keeps its name.
    pub(crate) async fn abort_claim(&self, claim: &CatalogRecord) -> Result<()> {
        if let Some(address) = &claim.decision {
            let record = CatalogRecord::new_live(&claim.table_id, &claim.location);
            self.open_sequence_at(address)
                .create_record(address.number, &record)
                .await?;
        }
        Ok(())
    }

    pub(crate) fn build_address(&self, number: u64) -> RecordAddress {
        RecordAddress {
            name: self.name.clone(),
            number,
        }
    }

    fn open_sequence_at(&self, address: &RecordAddress) -> Self {
        Self::new(self.home, address.name.as_ref())
    }

    async fn read_claim_state(&self, number: u64, record: &CatalogRecord) -> Result<ClaimState> {
        let Some(address) = &record.decision else {
            return Ok(ClaimState::Accepted);
        };
        let sequence = self.open_sequence_at(address);
        let Some(decision) = sequence.read_record(address.number).await? else {
            return Ok(ClaimState::Undecided);
        };
        let is_accepted = decision.table_id == record.table_id
            && decision.successor == Some(self.build_address(number));
        Ok(if is_accepted {
            ClaimState::Accepted
        } else {
            ClaimState::Aborted
        })
    }
}

/// Iterates over the last of `records` for each table that has not been renamed, newest first.
pub(crate) fn select_owned_tables(
    records: &[CatalogRecord],
) -> impl Iterator<Item = &CatalogRecord> {
    let mut table_ids = HashSet::new();
    records
        .iter()
        .rev()
        .filter(move |record| table_ids.insert(&record.table_id) && record.successor.is_none())
}

/// Returns the locations that `records` have for the table with `table_id`, oldest first.
pub(crate) fn collect_locations(records: &[CatalogRecord], table_id: &str) -> Vec<Location> {
    let mut locations = Vec::new();
    for record in records.iter().filter(|record| record.table_id == table_id) {
        for location in record.earlier_locations.iter().chain([&record.location]) {
            if !locations.contains(location) {
                locations.push(location.clone());
            }
        }
    }
    locations
}

/// Returns every table name that was ever used, with the number of its last record.
pub(crate) async fn list_sequences(home: &dyn Store) -> Result<BTreeMap<TableName, u64>> {
    let parse_key = |key: &str| {
        let (prefix, number) = parse_numbered_key(key)?;
        let (project, table) = prefix.split_once('/')?;
        Some((TableName::new(project, table).ok()?, number))
    };
    let objects = home.list(CATALOG_PREFIX, "").await?;
    Ok(objects
        .iter()
        .filter_map(|object| parse_key(&object.key))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_format_of_claims_and_decisions_is_stable() {
        for json in [
            r#"{"id":"1","location":{"store":"attached:home","folder":"a"},"dropped":false,"decision":{"name":null,"number":0}}"#,
            r#"{"id":"1","location":{"store":"home","folder":"b"},"dropped":false,"decision":{"name":{"project":"p","table":"t"},"number":2},"earlier_locations":[{"store":"cold","folder":"a"}]}"#,
            r#"{"id":"1","location":{"store":"home","folder":"b"},"dropped":true,"successor":{"name":{"project":"p","table":"u"},"number":0}}"#,
        ] {
            let record: CatalogRecord = serde_json::from_str(json).unwrap();
            assert_eq!(serde_json::to_string(&record).unwrap(), json);
        }
    }
}
