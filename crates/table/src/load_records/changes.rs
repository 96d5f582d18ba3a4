//! The `txn`s with which a log entry changes load records.

use std::collections::BTreeSet;

use tunnel_types::Result;

use super::state::{
    LoadName, LoadRecord, OVERWRITE_ROWS_TXN_ID, OVERWRITE_TXN_ID, REVISION_TXN_PREFIX,
    get_load_state, has_load_records, list_load_states,
};
use crate::delta::snapshot::Snapshot;
use crate::label_txns::UNSET_TXN_VERSION;
use crate::transaction::Transaction;

/// Makes `transaction` create or replace `record`, and give it a new revision.
pub fn write_load_record(transaction: &mut Transaction<'_>, record: &LoadRecord) {
    let version = transaction.commit_version();
    replace_record(transaction, &record.name, Some((record, version)));
}

/// Lets the readers of each record of `snapshot` see that `transaction` replaces all rows.
///
/// If it `adds_rows`, the loads that have read a record fail, since they may have the same rows.
pub(crate) fn mark_overwritten_loads(
    transaction: &mut Transaction<'_>,
    snapshot: &Snapshot,
    adds_rows: bool,
) {
    if !has_load_records(snapshot) {
        return;
    }
    let version = transaction.commit_version().cast_signed();
    transaction.add_txn(OVERWRITE_TXN_ID.into(), version);
    if adds_rows {
        transaction.add_txn(OVERWRITE_ROWS_TXN_ID.into(), version);
        for txn in snapshot.select_txns(REVISION_TXN_PREFIX) {
            renew_revision(transaction, txn.app_id.clone());
        }
    }
}

/// Gives each record of `current` its content in `source`, and a new revision if that differs.
pub(crate) fn restore_load_records(
    transaction: &mut Transaction<'_>,
    current: &Snapshot,
    source: &Snapshot,
) -> Result<()> {
    let mut states = list_load_states(current)?;
    states.extend(list_load_states(source)?);
    let names: BTreeSet<_> = states.into_iter().map(|state| state.record.name).collect();
    for name in names {
        let state = get_load_state(source, &name)?;
        // A version writes a record at most once, so it identifies the content.
        if state.version != get_load_state(current, &name)?.version {
            let content = state.version.map(|version| (&state.record, version));
            replace_record(transaction, &name, content);
        }
    }
    for app_id in [OVERWRITE_TXN_ID, OVERWRITE_ROWS_TXN_ID] {
        let version = source.get_txn_version(app_id);
        if version != current.get_txn_version(app_id) {
            transaction.add_txn(app_id.into(), version.unwrap_or(UNSET_TXN_VERSION));
        }
    }
    Ok(())
}

/// `content` is the new record with the version that wrote it, or `None` to remove the record.
pub(super) fn replace_record(
    transaction: &mut Transaction<'_>,
    name: &LoadName,
    content: Option<(&LoadRecord, u64)>,
) {
    let prefix = name.format_record_txn_prefix();
    let mut old_app_ids = Vec::new();
    if let Some(snapshot) = transaction.read_snapshot() {
        old_app_ids.extend(snapshot.select_txns(&prefix).map(|txn| txn.app_id.clone()));
    }
    if let Some((record, version)) = content {
        let app_id = record.format_txn_id();
        old_app_ids.retain(|old_app_id| *old_app_id != app_id);
        transaction.add_txn(app_id, version.cast_signed());
    }
    for app_id in old_app_ids {
        transaction.add_txn(app_id, UNSET_TXN_VERSION);
    }
    renew_revision(transaction, name.format_revision_txn_id());
}

fn renew_revision(transaction: &mut Transaction<'_>, app_id: String) {
    let revision = (transaction.generate_random() as i64 & i64::MAX).max(1);
    transaction.add_txn(app_id, revision);
}
