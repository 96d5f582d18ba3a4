//! What an upsert adds to a session: its key, the validation of its rows, and its staged changes.

use arrow_array::RecordBatch;
use tunnel_codec::{Layout, RowGroup};
use tunnel_table::upsert::{StagedChanges, resolve_upsert};
use tunnel_types::{Error, Result, UpsertOptions, UpsertSpec, bail, error, format_name};

use super::constraints::ConstraintChecker;
use super::records::{AttemptManifest, SessionRecord};

/// Returns the changes of `manifests`, which are in block order.
pub(super) fn collect_changes(manifests: &[&AttemptManifest]) -> StagedChanges {
    let mut changes = StagedChanges::default();
    for manifest in manifests {
        changes.append(StagedChanges {
            files: manifest.files.clone(),
            delete_files: manifest.delete_files.clone(),
            segments: manifest.segments.clone(),
        });
    }
    changes
}

/// Returns the [`AttemptManifest::update_columns`] of a block that updates only `names`, or every
/// column if that is empty.
pub(super) fn resolve_block_update_columns(
    record: &SessionRecord,
    names: Vec<String>,
) -> Result<Option<Vec<String>>> {
    if names.is_empty() {
        return Ok(None);
    }
    let Some(session_spec) = (record.upsert.as_ref()).filter(|spec| spec.update_columns.is_none())
    else {
        bail!(
            Invalid,
            "a block can name its updated columns only in an upsert that has no `update_columns`"
        );
    };
    let options = UpsertOptions {
        key: session_spec.key.clone(),
        order_by: session_spec.order_by.clone(),
        delete_where: None,
        update_columns: names,
    };
    let spec = resolve_upsert(
        Some(&options),
        None,
        &record.schema,
        &record.target,
        record.mode,
    )?;
    let spec = spec.unwrap_or_default();
    // The rows were checked with the input's values in the other columns, which are not stored.
    let written_schema = spec.build_file_schema(&record.schema);
    ConstraintChecker::new(&record.constraints, &written_schema, &record.target)?;
    Ok(spec.update_columns)
}

/// Fails with `Unsupported` unless all blocks with rows update the same columns, as a merge requires.
pub(super) fn check_same_update_columns<'a>(
    manifests: impl Iterator<Item = &'a AttemptManifest>,
) -> Result<()> {
    let manifests = manifests.filter(|manifest| manifest.row_count > 0);
    let mut column_lists = manifests.map(|manifest| &manifest.update_columns);
    if let Some(first) = column_lists.next()
        && column_lists.any(|columns| columns != first)
    {
        return Err(build_mixed_updates_error());
    }
    Ok(())
}

/// Returns the error for a session whose rows do not all update the same columns.
pub(crate) fn build_mixed_updates_error() -> Error {
    error!(
        Unsupported,
        "the session has partial updates together with deletes, whole rows or updates of other columns; nothing was committed. Use a separate session for each list of updated columns"
    )
}

/// Returns the merge's parameters for the blocks of `manifests`, or `None` if it is not an upsert.
pub(super) fn build_merge_spec(
    record: &SessionRecord,
    manifests: &[&AttemptManifest],
) -> Option<UpsertSpec> {
    let mut spec = record.upsert.clone()?;
    let find_columns = |manifest: &&AttemptManifest| manifest.update_columns.clone();
    spec.update_columns = (manifests.iter().find_map(find_columns)).or(spec.update_columns);
    Some(spec)
}

/// Rejects NULL keys, which the columns of a table without a primary key may allow.
pub(super) struct KeyChecker {
    /// The indexes of the key's columns in the batch layout.
    column_indexes: Vec<usize>,
}

impl KeyChecker {
    /// Without an `upsert`, every row is accepted.
    pub(super) fn new(upsert: Option<&UpsertSpec>, layout: &Layout) -> Self {
        let key = upsert.map_or(&[][..], |spec| &spec.key);
        let find_index = |name: &String| {
            let mut columns = layout.columns().iter();
            columns.position(|column| column.name == *name)
        };
        Self {
            column_indexes: key.iter().filter_map(find_index).collect(),
        }
    }

    pub(super) fn check_batch(&self, layout: &Layout, batch: &RecordBatch) -> Result<()> {
        for &column_index in &self.column_indexes {
            if batch.column(column_index).logical_null_count() > 0 {
                return Err(build_null_key_error(layout, column_index));
            }
        }
        Ok(())
    }

    /// `row_group` must be verified, so that its statistics are the server's own.
    pub(super) fn check_row_group(&self, layout: &Layout, row_group: &RowGroup) -> Result<()> {
        for &column_index in &self.column_indexes {
            let has_null = match layout.partition_indexes().binary_search(&column_index) {
                Ok(partition_index) => row_group.partition_values[partition_index].is_none(),
                Err(preceding_count) => {
                    let stored_column = &layout.stored_columns()[column_index - preceding_count];
                    let chunk = &row_group.chunks[stored_column.leaf_range.start];
                    let statistics = chunk.statistics.as_ref();
                    statistics.is_none_or(|statistics| statistics.null_count > 0)
                }
            };
            if has_null {
                return Err(build_null_key_error(layout, column_index));
            }
        }
        Ok(())
    }
}

fn build_null_key_error(layout: &Layout, column_index: usize) -> Error {
    error!(
        BadData,
        "column {} is part of the key, but a row has NULL in it; correct or remove that row",
        format_name(&layout.columns()[column_index].name)
    )
}

/// Fails if a client has split the rows of a session that [the server splits](UpsertSpec::is_split_by_server).
pub(super) fn check_not_partitioned(row_group: &RowGroup) -> Result<()> {
    if !row_group.partition_values.is_empty() {
        bail!(
            Unsupported,
            "the rows of this upsert were split by partition, which loses their order; upgrade the client, or send partition columns as chunks, as `Upsert.split_by_server` requires"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{ArrayRef, Int32Array};
    use tunnel_codec::{encode_row_groups, verify_row_group};
    use tunnel_types::{Column, Type};

    use super::*;

    #[test]
    fn null_is_rejected_only_in_a_key_column_in_either_encoding() {
        let columns = ["day", "id", "total"].map(|name| Column::new(name, Type::Int));
        let layout = Layout::new(columns.into(), &["day".into()]).unwrap();
        let spec = UpsertSpec {
            key: vec!["id".into(), "day".into()],
            ..UpsertSpec::default()
        };
        let checker = KeyChecker::new(Some(&spec), &layout);
        for null_index in 0..3 {
            let build_array = |index| -> ArrayRef {
                Arc::new(Int32Array::from(vec![(index != null_index).then_some(1)]))
            };
            let arrays = (0..3).map(build_array).collect();
            let batch = RecordBatch::try_new(layout.arrow_schema().clone(), arrays).unwrap();
            let is_valid = null_index == 2;
            assert_eq!(checker.check_batch(&layout, &batch).is_ok(), is_valid);

            let mut row_group = encode_row_groups(&layout, vec![batch]).unwrap().remove(0);
            verify_row_group(&layout, &mut row_group).unwrap();
            assert_eq!(
                checker.check_row_group(&layout, &row_group).is_ok(),
                is_valid
            );
        }
    }
}
