//! The SQL statements that Tunnel supports.

use tunnel_predicate::Predicate;
use tunnel_table::schema_change::ColumnChange;
use tunnel_types::{Column, Schema, TableName, Target};

/// A parsed SQL statement. Names are not yet resolved against any table.
#[derive(Debug, PartialEq)]
pub enum Statement {
    /// `CREATE TABLE`.
    CreateTable {
        /// The table.
        name: TableName,
        /// Its schema, not yet validated.
        schema: Schema,
        /// The columns of the `PRIMARY KEY`, or none.
        primary_key: Vec<String>,
        /// The name in the `STORE` clause, or empty for the home store.
        store: String,
        /// The keys and values in the `TBLPROPERTIES` clause.
        properties: Vec<(String, Option<String>)>,
        /// Whether the statement has `IF NOT EXISTS`.
        if_not_exists: bool,
    },
    /// `DROP TABLE`.
    DropTable {
        /// The table.
        name: TableName,
        /// Whether the statement has `IF EXISTS`.
        if_exists: bool,
    },
    /// `UNDROP TABLE`.
    UndropTable {
        /// The name that the table had when it was dropped.
        name: TableName,
    },
    /// `TRUNCATE TABLE`.
    TruncateTable {
        /// The table.
        name: TableName,
        /// One target for each `PARTITION` clause, or the whole table if there is none.
        targets: Vec<Target>,
    },
    /// `DELETE FROM`.
    Delete {
        /// The table.
        name: TableName,
        /// The `WHERE` clause.
        filter: WhereClause,
    },
    /// `ALTER TABLE ... RENAME TO`.
    RenameTable {
        /// The table.
        name: TableName,
        /// Its new name. Without a project, it is in the table's project.
        new_name: TableName,
    },
    /// `ALTER TABLE ... SET TBLPROPERTIES` or `UNSET TBLPROPERTIES`.
    SetProperties {
        /// The table.
        name: TableName,
        /// Each key with its value, or with `None` to unset it.
        properties: Vec<(String, Option<String>)>,
    },
    /// `ALTER TABLE` with `ALTER COLUMN`, `CHANGE COLUMN`, `RENAME COLUMN` or `DROP COLUMNS`.
    AlterColumns {
        /// The table.
        name: TableName,
        /// The changes, in the order in which they apply.
        changes: Vec<ColumnChange>,
    },
    /// `ALTER TABLE ... ADD COLUMNS`.
    AddColumns {
        /// The table.
        name: TableName,
        /// The new columns.
        columns: Vec<Column>,
        /// Whether the statement has `IF NOT EXISTS`.
        if_not_exists: bool,
    },
    /// `ALTER TABLE ... SET COMMENT`.
    SetComment {
        /// The table.
        name: TableName,
        /// Its new comment.
        comment: String,
    },
    /// `ALTER TABLE ... ADD PARTITION`.
    AddPartitions {
        /// The table.
        name: TableName,
        /// One target for each `PARTITION` clause.
        targets: Vec<Target>,
        /// Whether the statement has `IF NOT EXISTS`.
        if_not_exists: bool,
    },
    /// `ALTER TABLE ... DROP PARTITION`.
    DropPartitions {
        /// The table.
        name: TableName,
        /// One target for each `PARTITION` clause.
        targets: Vec<Target>,
        /// Whether the statement has `IF EXISTS`.
        if_exists: bool,
    },
    /// `SHOW PROJECTS`.
    ShowProjects,
    /// `SHOW TBLPROPERTIES`.
    ShowProperties {
        /// The table.
        name: TableName,
    },
    /// `SHOW TABLES`.
    ShowTables {
        /// The project whose tables are listed.
        project: String,
    },
    /// `SHOW PARTITIONS`.
    ShowPartitions {
        /// The table.
        name: TableName,
    },
    /// `DESC` or `DESCRIBE`.
    Describe {
        /// The table.
        name: TableName,
    },
    /// `SELECT`.
    Select(Query),
    /// Any other statement, which needs a query engine.
    Unsupported {
        /// The first table that the statement appears to refer to.
        table: Option<TableName>,
    },
}

/// A `SELECT` from one table.
#[derive(Debug, PartialEq)]
pub struct Query {
    /// The table.
    pub name: TableName,
    /// What is selected.
    pub projection: Projection,
    /// The `WHERE` clause.
    pub filter: Option<WhereClause>,
    /// The row count in the `LIMIT` clause.
    pub limit: Option<u64>,
}

/// The select list of a [`Query`].
#[derive(Debug, PartialEq)]
pub enum Projection {
    /// The named columns, or none for `*`.
    Columns(Vec<String>),
    /// `count(*)`.
    RowCount {
        /// The name of the result's column.
        alias: String,
    },
}

/// The two readings of a `WHERE` clause, of which at least one is valid.
#[derive(Debug, PartialEq)]
pub struct WhereClause {
    /// Set if the clause has only `column = literal` and `column IS NULL`, joined by `AND`. On
    /// partition columns, those take the literals of a `PARTITION` clause.
    pub target: Option<Target>,
    /// The clause as a predicate, or why it is not one.
    pub predicate: tunnel_types::Result<Predicate>,
}

impl WhereClause {
    /// Reads the clause as a target if it only selects partitions of `schema`, and otherwise as a
    /// predicate on all of the table called `name`.
    pub(crate) fn resolve(
        self,
        name: &TableName,
        schema: &Schema,
    ) -> tunnel_types::Result<(Target, Option<Predicate>)> {
        let is_valid = |target: &Target| target.clone().resolve(schema).is_ok();
        match self.target.filter(is_valid) {
            Some(target) => Ok((target, None)),
            None => Ok((name.clone().into(), Some(self.predicate?))),
        }
    }
}
