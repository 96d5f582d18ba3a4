//! Maps the columns of a range's last schema to the files that earlier schemas describe.
//!
//! Without column mapping, a renamed column has another name in earlier files, and a name there may
//! belong to a column that was dropped.

use std::collections::HashMap;
use std::iter;
use std::sync::Arc;

use tunnel_types::evolution::is_widening;
use tunnel_types::{Column, Error, Result, Schema, error, format_name, is_same_name};

use crate::delta::actions::{Action, Metadata};
use crate::delta::definition::TableDefinition;
use crate::delta::physical_schema::{ColumnMappingMode, PhysicalField, PhysicalSchema};
use crate::delta::snapshot::Snapshot;

/// The stored name of a column that a file must not provide. No file has a column of this name.
const ABSENT_COLUMN_NAME: &str = "\0";
const PARTITIONING_CHANGE: &str = "changed the partition columns";

/// A log entry that has a `metaData` action.
pub(super) struct SchemaChange {
    pub(super) version: u64,
    metadata: Metadata,
    rename: Option<ColumnRename>,
}

struct ColumnRename {
    old_name: String,
    new_name: String,
}

impl SchemaChange {
    pub(super) fn from_entry(version: u64, actions: &[Action]) -> Option<Self> {
        let metadata = actions
            .iter()
            .find_map(|action| action.metadata.as_deref())?;
        let parse_rename = |action: &Action| {
            let parameters = action
                .commit_info
                .as_ref()?
                .fields
                .get("operationParameters")?;
            Some(ColumnRename {
                old_name: parameters["oldColumnPath"].as_str()?.into(),
                new_name: parameters["newColumnPath"].as_str()?.into(),
            })
        };
        Some(Self {
            version,
            metadata: metadata.clone(),
            rename: actions.iter().find_map(parse_rename),
        })
    }
}

/// Consecutive versions that have one schema.
struct SchemaPeriod {
    /// The version that replaced the schema.
    end_version: u64,
    physical_schema: Result<Option<Arc<PhysicalSchema>>>,
}

/// How to read the files of each version of a range as rows of the range's last schema.
pub(super) struct SchemaHistory {
    /// Newest first. The last schema has no period.
    periods: Vec<SchemaPeriod>,
}

impl SchemaHistory {
    /// `changes` are those after `base` and up to `last`, in version order. Without `base`, the
    /// versions before the first change must not be requested.
    pub(super) fn new(base: Option<&Snapshot>, changes: &[SchemaChange], last: &Snapshot) -> Self {
        let mut periods = Vec::new();
        let mut lineage = Ok(ColumnLineage::new(last));
        for (index, change) in changes.iter().enumerate().rev() {
            let previous_change = index.checked_sub(1).map(|index| &changes[index].metadata);
            let Some(metadata) = previous_change.or(base.map(Snapshot::metadata)) else {
                break;
            };
            lineage = lineage.and_then(|lineage| {
                let definition = TableDefinition::new(last.protocol().clone(), metadata.clone())?;
                definition.check_readable()?;
                lineage.revert_change(change, &definition)
            });
            let physical_schema = match &lineage {
                Ok(lineage) => Ok(lineage.build_physical_schema(last)),
                Err(error) => Err(error.clone()),
            };
            periods.push(SchemaPeriod {
                end_version: change.version,
                physical_schema,
            });
        }
        Self { periods }
    }

    /// Returns the physical schema with which a file of `version` is read, or `None` for that of the
    /// last version.
    ///
    /// # Errors
    ///
    /// Returns `Conflict` if the rows of `version` do not fit the last schema.
    pub(super) fn get_physical_schema(&self, version: u64) -> Result<Option<Arc<PhysicalSchema>>> {
        let later_count = self
            .periods
            .partition_point(|period| period.end_version > version);
        let period = self.periods[..later_count].last();
        period.map_or(Ok(None), |period| period.physical_schema.clone())
    }
}

/// The columns of the last schema, as one schema of the range has them.
struct ColumnLineage {
    has_column_mapping: bool,
    /// Parallel to the columns of the last schema. `None` for one that this schema lacks.
    columns: Vec<Option<StoredColumn>>,
    partition_column_count: usize,
}

struct StoredColumn {
    column: Column,
    physical_name: String,
    is_partition_column: bool,
}

impl StoredColumn {
    fn new(column: &Column, schema: &Schema, physical_schema: &PhysicalSchema) -> Self {
        Self {
            column: column.clone(),
            physical_name: physical_schema.get_physical_name(&column.name).into(),
            is_partition_column: schema.is_partition_column(&column.name),
        }
    }
}

impl ColumnLineage {
    fn new(last: &Snapshot) -> Self {
        let schema = last.schema();
        let physical_schema = last.physical_schema();
        let build_column = |column| Some(StoredColumn::new(column, schema, physical_schema));
        Self {
            has_column_mapping: physical_schema.mode() != ColumnMappingMode::None,
            columns: schema.columns.iter().map(build_column).collect(),
            partition_column_count: schema.partition_columns.len(),
        }
    }

    /// Returns the lineage in `previous`, the definition that `change` replaced.
    fn revert_change(self, change: &SchemaChange, previous: &TableDefinition) -> Result<Self> {
        let TableDefinition {
            schema,
            physical_schema,
            ..
        } = previous;
        let had_column_mapping = physical_schema.mode() != ColumnMappingMode::None;
        if had_column_mapping && !self.has_column_mapping {
            return Err(build_incompatible_error(change, "removed column mapping"));
        }
        let previous_columns: HashMap<_, _> = schema
            .columns
            .iter()
            .map(|column| {
                let physical_name = physical_schema.get_physical_name(&column.name);
                (physical_name.to_lowercase(), column)
            })
            .collect();
        let mut columns = Vec::new();
        for later in &self.columns {
            let earlier = later.as_ref().and_then(|later| {
                let physical_name = match &change.rename {
                    Some(rename)
                        if !self.has_column_mapping
                            && is_same_name(&rename.new_name, &later.physical_name) =>
                    {
                        &rename.old_name
                    }
                    _ => &later.physical_name,
                };
                let column = previous_columns.get(&physical_name.to_lowercase())?;
                Some(StoredColumn::new(column, schema, physical_schema))
            });
            if let Some(later) = later {
                // A reader could not distinguish the NULLs of the new column from the values of the old one.
                if earlier.is_none() && schema.find_column(&later.column.name).is_ok() {
                    let description =
                        format!("replaced column {}", format_name(&later.column.name));
                    return Err(build_incompatible_error(change, &description));
                }
                check_column_change(change, earlier.as_ref(), later, had_column_mapping)?;
            }
            columns.push(earlier);
        }
        if schema.partition_columns.len() != self.partition_column_count {
            return Err(build_incompatible_error(change, PARTITIONING_CHANGE));
        }
        Ok(Self {
            has_column_mapping: had_column_mapping,
            columns,
            partition_column_count: self.partition_column_count,
        })
    }

    /// Returns `None` if the physical schema of `last` applies.
    fn build_physical_schema(&self, last: &Snapshot) -> Option<Arc<PhysicalSchema>> {
        // Column mapping never renames a physical column, nor uses its name again.
        if self.has_column_mapping {
            return None;
        }
        let mut physical_schema = PhysicalSchema::clone(last.physical_schema());
        for (column, stored) in iter::zip(&last.schema().columns, &self.columns) {
            let stored_name = stored
                .as_ref()
                .map_or(ABSENT_COLUMN_NAME, |stored| &stored.physical_name);
            if stored_name != physical_schema.get_physical_name(&column.name) {
                let last_field = physical_schema.find_field(&column.name);
                let field = PhysicalField {
                    name: column.name.clone(),
                    physical_name: stored_name.into(),
                    field_id: None,
                    children: last_field.map_or_default(|field| field.children.clone()),
                };
                physical_schema.fields.insert(column.name.clone(), field);
            }
        }
        Some(Arc::new(physical_schema))
    }
}

/// Checks that every value of `earlier`, or NULL if there was no such column, fits `later`.
fn check_column_change(
    change: &SchemaChange,
    earlier: Option<&StoredColumn>,
    later: &StoredColumn,
    had_column_mapping: bool,
) -> Result<()> {
    let name = format_name(&later.column.name);
    if earlier.is_some_and(|earlier| earlier.is_partition_column) != later.is_partition_column {
        return Err(build_incompatible_error(change, PARTITIONING_CHANGE));
    }
    let Some(earlier) = earlier else {
        if later.column.nullable {
            return Ok(());
        }
        let description = format!("added the NOT NULL column {name}");
        return Err(build_incompatible_error(change, &description));
    };
    let old_type = &earlier.column.data_type;
    let new_type = &later.column.data_type;
    // Mapped nested fields may be renamed or dropped. A scan matches them by their physical names.
    let has_mapped_fields = had_column_mapping && old_type.is_nested() && new_type.is_nested();
    if has_mapped_fields || is_widening(old_type, new_type) {
        return Ok(());
    }
    let description = format!("changed column {name} from {old_type} to {new_type}");
    Err(build_incompatible_error(change, &description))
}

fn build_incompatible_error(change: &SchemaChange, description: &str) -> Error {
    error!(
        Conflict,
        "version {} {description}, so earlier rows do not fit the schema; download the whole table without `since_version`, and continue from the version of that download",
        change.version
    )
}
