//! Renames, drops and retypes columns.

use std::collections::BTreeSet;

use tunnel_predicate::Predicate;
use tunnel_runtime::MemoryPool;
use tunnel_types::evolution::{has_same_storage, is_widening, validate_conversion};
use tunnel_types::{
    Column, ErrorKind, Result, Schema, TableName, Type, bail, format_name, quote_text,
};

use super::incompatible_change::record_incompatible_change;
use crate::catalog::{Catalog, Table};
use crate::commit_lock::CommitLock;
use crate::delta::physical_schema::ColumnMappingMode;
use crate::delta::protocol::ChangeKind;
use crate::delta::snapshot::Snapshot;
use crate::operation::Operation;
use crate::rewrite::{Conversion, FileSchema, FileSet, Rewriter};
use crate::transaction::{CommitResult, Transaction};

/// A change of one top-level column.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ColumnChange {
    /// Converts the column to another type, which must preserve every stored value.
    SetType {
        /// The column.
        name: String,
        /// Its new type.
        data_type: Type,
    },
    /// Replaces the column's comment.
    SetComment {
        /// The column.
        name: String,
        /// Its new comment, or an empty string for none.
        comment: String,
    },
    /// Renames the column.
    Rename {
        /// The column.
        name: String,
        /// Its new name.
        new_name: String,
    },
    /// Removes the column.
    Drop {
        /// The column.
        name: String,
    },
}

/// The result of [`alter_columns`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AlteredColumns {
    /// The new version, or the current one if the changes had no effect.
    pub version: u64,
    /// The number of data files that were replaced.
    pub rewritten_file_count: usize,
}

/// Applies `changes` in order, with one commit. At most one of them may be a rename.
///
/// Data files are rewritten unless the table has enabled the feature that makes it unnecessary:
/// column mapping or type widening. Other writers continue meanwhile, and their rows are included.
///
/// # Errors
///
/// Returns `Invalid` if a change names no column, gives an invalid schema or affects a constraint;
/// `BadData` if a stored value would change; `NotFound` if there is no such table; or an error of
/// [`Snapshot::check_writable`], of reading a file, or of [`Transaction::commit`].
pub async fn alter_columns(
    catalog: &Catalog,
    name: &TableName,
    changes: &[ColumnChange],
    memory_pool: &MemoryPool,
    user: &str,
) -> Result<AlteredColumns> {
    let mut lock = CommitLock::for_table(catalog, name).await?;
    let mut rewriter = Rewriter::new(name, memory_pool);
    let result = commit_changes(&mut lock, &mut rewriter, name, changes, user).await;
    lock.release();
    rewriter.finish().await;
    result.map_err(|error| match error.kind() {
        ErrorKind::BadData => error.with_context(format_args!("{name} was not changed")),
        _ => error,
    })
}

async fn commit_changes(
    lock: &mut CommitLock<'_>,
    rewriter: &mut Rewriter<'_>,
    name: &TableName,
    changes: &[ColumnChange],
    user: &str,
) -> Result<AlteredColumns> {
    loop {
        let table = lock
            .load_writable_table(name, ChangeKind::KeepsRows)
            .await?;
        table.snapshot.check_insertable()?;
        let plan = AlterPlan::new(&table.snapshot, changes)?;
        if plan.steps.is_empty() {
            return Ok(AlteredColumns {
                version: table.snapshot.version(),
                rewritten_file_count: 0,
            });
        }
        let target = rewriter.target().clone();
        let mut files = Vec::new();
        let mut replacements = Vec::new();
        let mut old_partitions = BTreeSet::new();
        let mut new_partitions = BTreeSet::new();
        if plan.needs_rewrite {
            let conversion = plan.build_conversion(&table)?;
            old_partitions = table.snapshot.select_declared_partitions(&target);
            for partition in &old_partitions {
                new_partitions.insert(conversion.convert_partition(partition.clone())?);
            }
            files = table.snapshot.select_files(&target)?;
            let file_set = FileSet {
                conversion,
                files: files.clone(),
            };
            match rewriter.rewrite_files(lock, &table, file_set).await? {
                Some(rewritten_files) => replacements = rewritten_files,
                None => continue,
            }
        }

        let rewritten_file_count = replacements.len();
        let mut transaction = Transaction::begin(lock, table, plan.to_operation(), user);
        plan.apply_steps(&mut transaction)?;
        transaction.replace_declared_partitions(&old_partitions, &new_partitions);
        for (file, replacement) in files.into_iter().zip(replacements) {
            transaction.rearrange_files(&[file], Some(replacement), |_| false);
        }
        match transaction.commit().await? {
            CommitResult::Committed { version } => {
                return Ok(AlteredColumns {
                    version,
                    rewritten_file_count,
                });
            }
            CommitResult::Duplicate { .. } | CommitResult::Conflict => {}
        }
    }
}

/// One change of a transaction's metadata.
enum Step {
    SetSchema(Schema),
    Rename { name: String, new_name: String },
}

/// The effect of some changes on one snapshot.
struct AlterPlan {
    /// The schema after the changes so far.
    schema: Schema,
    /// For each of its columns, that column in the snapshot.
    source_columns: Vec<Column>,
    steps: Vec<Step>,
    dropped_names: Vec<String>,
    needs_rewrite: bool,
    /// Whether rows that are being written with the earlier schema must be rejected.
    is_incompatible: bool,
}

impl AlterPlan {
    fn new(snapshot: &Snapshot, changes: &[ColumnChange]) -> Result<Self> {
        let mut plan = Self {
            schema: snapshot.schema().clone(),
            source_columns: snapshot.schema().columns.clone(),
            steps: Vec::new(),
            dropped_names: Vec::new(),
            needs_rewrite: false,
            is_incompatible: false,
        };
        for change in changes {
            match change {
                ColumnChange::SetType { name, data_type } => {
                    plan.set_type(snapshot, plan.find_index(name)?, data_type)?;
                }
                ColumnChange::SetComment { name, comment } => {
                    plan.set_comment(plan.find_index(name)?, comment);
                }
                ColumnChange::Rename { name, new_name } => {
                    plan.rename_column(snapshot, plan.find_index(name)?, new_name)?;
                }
                ColumnChange::Drop { name } => {
                    plan.drop_column(snapshot, plan.find_index(name)?)?
                }
            }
        }
        plan.schema.validate_change(snapshot.schema())?;
        Ok(plan)
    }

    fn find_index(&self, name: &str) -> Result<usize> {
        let column = self.schema.find_column(name)?;
        Ok(self
            .schema
            .columns
            .element_offset(column)
            .unwrap_or_default())
    }

    fn set_type(&mut self, snapshot: &Snapshot, index: usize, data_type: &Type) -> Result<()> {
        let column = &self.schema.columns[index];
        if column.data_type == *data_type {
            return Ok(());
        }
        validate_conversion(column, data_type)?;
        let is_partition = self.schema.is_partition_column(&column.name);
        if is_partition && !data_type.can_partition_table() {
            bail!(
                Invalid,
                "column {} partitions the table, so it cannot be {}; use a text, integer or date type",
                format_name(&column.name),
                format_name(data_type)
            );
        }
        let source = &self.source_columns[index];
        if !is_widening(&source.data_type, data_type) {
            check_not_constrained(snapshot, source)?;
            self.is_incompatible = true;
        }
        // A partition value's text depends on its type, and the file's checksum covers that text.
        let can_widen_in_place =
            !is_partition && snapshot.can_widen_in_place(&source.data_type, data_type);
        self.needs_rewrite |=
            !has_same_storage(&source.data_type, data_type) && !can_widen_in_place;
        self.schema.columns[index].data_type = data_type.clone();
        self.schema.columns[index].is_json = false;
        self.steps.push(Step::SetSchema(self.schema.clone()));
        Ok(())
    }

    fn set_comment(&mut self, index: usize, comment: &str) {
        if self.schema.columns[index].comment != comment {
            self.schema.columns[index].comment = comment.into();
            self.steps.push(Step::SetSchema(self.schema.clone()));
        }
    }

    fn rename_column(&mut self, snapshot: &Snapshot, index: usize, new_name: &str) -> Result<()> {
        if self.schema.columns[index].name == new_name {
            return Ok(());
        }
        if self.find_rename().is_some() {
            bail!(Invalid, "one statement can rename only one column");
        }
        self.remove_name(snapshot, index)?;
        let name = std::mem::replace(&mut self.schema.columns[index].name, new_name.into());
        for partition_column in &mut self.schema.partition_columns {
            if *partition_column == name {
                *partition_column = new_name.into();
            }
        }
        let new_name = new_name.into();
        self.steps.push(Step::Rename { name, new_name });
        Ok(())
    }

    fn drop_column(&mut self, snapshot: &Snapshot, index: usize) -> Result<()> {
        let name = self.schema.columns[index].name.clone();
        if self.schema.is_partition_column(&name) {
            bail!(
                Invalid,
                "column {} partitions the table, so it cannot be dropped; replace the table with `overwrite` and `overwrite_schema`",
                format_name(&name)
            );
        }
        if self.schema.columns.len() == self.schema.partition_columns.len() + 1 {
            bail!(
                Invalid,
                "column {} cannot be dropped, since a table needs at least one column that is not a partition column",
                format_name(&name)
            );
        }
        self.remove_name(snapshot, index)?;
        self.schema.columns.remove(index);
        self.source_columns.remove(index);
        self.dropped_names.push(name);
        self.steps.push(Step::SetSchema(self.schema.clone()));
        Ok(())
    }

    /// Records that the name of the column at `index` no longer refers to its values.
    fn remove_name(&mut self, snapshot: &Snapshot, index: usize) -> Result<()> {
        check_not_constrained(snapshot, &self.source_columns[index])?;
        self.is_incompatible = true;
        self.needs_rewrite |= snapshot.physical_schema().mode() == ColumnMappingMode::None;
        Ok(())
    }

    fn find_rename(&self) -> Option<(&String, &String)> {
        self.steps.iter().find_map(|step| match step {
            Step::Rename { name, new_name } => Some((name, new_name)),
            Step::SetSchema(_) => None,
        })
    }

    fn to_operation(&self) -> Operation {
        match self.find_rename() {
            Some((name, new_name)) => Operation::RenameColumn {
                name: name.clone(),
                new_name: new_name.clone(),
            },
            None if self.dropped_names.is_empty() => Operation::ChangeColumn,
            None => Operation::DropColumns {
                names: self.dropped_names.clone(),
            },
        }
    }

    fn apply_steps(&self, transaction: &mut Transaction<'_>) -> Result<()> {
        for step in &self.steps {
            match step {
                Step::SetSchema(schema) => transaction.set_schema(schema)?,
                Step::Rename { name, new_name } => {
                    transaction.rename_column(std::slice::from_ref(name), new_name)?;
                }
            }
        }
        if self.is_incompatible {
            record_incompatible_change(transaction);
        }
        Ok(())
    }

    fn build_conversion(&self, table: &Table) -> Result<Conversion> {
        // A transaction that is never committed shows which physical names the real one assigns.
        let mut transaction =
            Transaction::begin_without_lock(table.clone(), self.to_operation(), "");
        self.apply_steps(&mut transaction)?;
        Ok(Conversion {
            source: FileSchema::from(&*table.snapshot),
            destination: FileSchema {
                schema: self.schema.clone(),
                physical_schema: transaction.physical_schema().clone(),
            },
            source_columns: self.source_columns.iter().cloned().map(Some).collect(),
        })
    }
}

/// Fails if a CHECK constraint or an invariant depends on `column`.
fn check_not_constrained(snapshot: &Snapshot, column: &Column) -> Result<()> {
    for constraint in snapshot.list_constraints() {
        let expression = &constraint.expression;
        let predicate = Predicate::parse_constraint(expression)
            .and_then(|predicate| predicate.bind(&snapshot.schema().columns));
        let depends_on_column = match predicate {
            Ok(predicate) => predicate.column_names().contains(&column.name.as_str()),
            Err(_) => expression
                .to_lowercase()
                .contains(&column.name.to_lowercase()),
        };
        if depends_on_column {
            bail!(
                Invalid,
                "column {} cannot be changed while the constraint {} ({}) depends on it; drop the constraint first",
                format_name(&column.name),
                format_name(&constraint.name),
                quote_text(expression)
            );
        }
    }
    Ok(())
}
