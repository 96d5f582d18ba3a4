//! Parses `ALTER TABLE`.

use tunnel_table::schema_change::ColumnChange;
use tunnel_types::{Lexer, Result, TableName, Type, bail, format_name};

use super::cursor::{
    Cursor, parse_column, parse_parenthesized_list, parse_properties, parse_property_key,
};
use crate::service::ddl::statement::Statement;

/// How the changes of MaxCompute's `ALTER TABLE` start that have no equivalent.
const UNSUPPORTED_CHANGES: &str = "PARTITION,TOUCH,CHANGEOWNER,CLUSTERED BY,RANGE CLUSTERED BY,\
    NOT CLUSTERED,INTO,MERGE,COMPACT,ARCHIVE,ENABLE,DISABLE";

/// Parses what follows ALTER TABLE.
pub(super) fn parse_alter_table(cursor: &mut Cursor) -> Result<Statement> {
    let name = cursor.parse_table_name()?;
    if cursor.consume_any_keywords(&["ADD COLUMNS", "ADD COLUMN"]) {
        let if_not_exists = cursor.lexer.consume_keywords("IF NOT EXISTS");
        let dialect = cursor.dialect;
        let columns = parse_list(&mut cursor.lexer, |lexer| parse_column(lexer, dialect))?;
        Ok(Statement::AddColumns {
            name,
            columns,
            if_not_exists,
        })
    } else if let Some(changes) = parse_column_changes(cursor)? {
        Ok(Statement::AlterColumns { name, changes })
    } else if cursor.lexer.consume_keywords("RENAME TO") {
        let new_name = cursor.parse_table_name_in(name.project())?;
        Ok(Statement::RenameTable { name, new_name })
    } else if cursor.lexer.consume_keywords("SET COMMENT") {
        let comment = cursor.lexer.parse_string()?;
        Ok(Statement::SetComment { name, comment })
    } else if cursor.lexer.consume_keywords("SET LIFECYCLE") {
        let properties = vec![cursor.parse_lifecycle()?];
        Ok(Statement::SetProperties { name, properties })
    } else if cursor.lexer.consume_keywords("SET TBLPROPERTIES") {
        let properties = parse_properties(&mut cursor.lexer)?;
        Ok(Statement::SetProperties { name, properties })
    } else if cursor.lexer.consume_keywords("UNSET TBLPROPERTIES") {
        cursor.lexer.consume_keywords("IF EXISTS");
        let keys = parse_parenthesized_list(&mut cursor.lexer, parse_property_key)?;
        let properties = keys.into_iter().map(|key| (key, None)).collect();
        Ok(Statement::SetProperties { name, properties })
    } else if cursor.lexer.consume_keywords("DROP CONSTRAINT") {
        bail!(
            Unsupported,
            "DROP CONSTRAINT is not supported; use ALTER TABLE {name} UNSET TBLPROPERTIES ('delta.constraints.NAME')"
        )
    } else if cursor.lexer.consume_keywords("ADD CONSTRAINT") {
        bail!(
            Unsupported,
            "ADD CONSTRAINT is not supported; add it with another Delta engine, and uploads enforce it"
        )
    } else {
        if cursor.dialect.is_maxcompute() {
            cursor.reject_clauses(UNSUPPORTED_CHANGES, "ALTER TABLE")?;
        }
        parse_partition_change(cursor, name)
    }
}

fn parse_partition_change(cursor: &mut Cursor, name: TableName) -> Result<Statement> {
    if cursor.lexer.consume_keywords("ADD") {
        let if_not_exists = cursor.lexer.consume_keywords("IF NOT EXISTS");
        let targets = cursor.parse_partition_clauses(&name)?;
        Ok(Statement::AddPartitions {
            name,
            targets,
            if_not_exists,
        })
    } else if cursor.lexer.consume_keywords("DROP") {
        let if_exists = cursor.lexer.consume_keywords("IF EXISTS");
        let targets = cursor.parse_partition_clauses(&name)?;
        Ok(Statement::DropPartitions {
            name,
            targets,
            if_exists,
        })
    } else {
        Err(cursor.lexer.build_syntax_error(
            "ADD COLUMNS, ALTER COLUMN, RENAME COLUMN, DROP COLUMN, ADD PARTITION, DROP PARTITION, RENAME TO or SET TBLPROPERTIES",
        ))
    }
}

/// Returns `None` if the next tokens do not start a change to existing columns.
fn parse_column_changes(cursor: &mut Cursor) -> Result<Option<Vec<ColumnChange>>> {
    let changes = if cursor.consume_any_keywords(&["DROP COLUMNS", "DROP COLUMN"]) {
        parse_list(&mut cursor.lexer, |lexer| {
            let name = parse_column_name(lexer)?;
            Ok(ColumnChange::Drop { name })
        })?
    } else if cursor.lexer.consume_keywords("RENAME COLUMN") {
        let name = parse_column_name(&mut cursor.lexer)?;
        if !cursor.lexer.consume_keywords("TO") {
            return Err(cursor.lexer.build_syntax_error("TO"));
        }
        let new_name = cursor.lexer.parse_identifier()?;
        vec![ColumnChange::Rename { name, new_name }]
    } else if cursor.consume_any_keywords(&["ALTER COLUMN", "ALTER"]) {
        let name = parse_column_name(&mut cursor.lexer)?;
        if !cursor.consume_any_keywords(&["TYPE", "SET DATA TYPE"]) {
            return Err(cursor.lexer.build_syntax_error("TYPE"));
        }
        let data_type = Type::parse(&mut cursor.lexer)?;
        vec![ColumnChange::SetType { name, data_type }]
    } else if cursor.consume_any_keywords(&["CHANGE COLUMN", "CHANGE"]) {
        parse_change_column(&mut cursor.lexer)?
    } else {
        return Ok(None);
    };
    Ok(Some(changes))
}

/// Parses what follows MaxCompute's CHANGE COLUMN: `old new TYPE [COMMENT 'text']`,
/// `old RENAME TO new` or `old COMMENT 'text'`.
fn parse_change_column(lexer: &mut Lexer) -> Result<Vec<ColumnChange>> {
    let name = parse_column_name(lexer)?;
    if lexer.consume_keywords("RENAME TO") {
        let new_name = lexer.parse_identifier()?;
        return Ok(vec![ColumnChange::Rename { name, new_name }]);
    }
    // Spark's `CHANGE COLUMN c TYPE INT` would otherwise rename the column to `TYPE`.
    let new_name = if lexer.consume_keywords("TYPE") {
        name.clone()
    } else {
        lexer.parse_identifier()?
    };
    // In `c COMMENT 'text'`, only the string shows that `COMMENT` is not a new name.
    if new_name.eq_ignore_ascii_case("comment")
        && let Ok(comment) = lexer.parse_string()
    {
        return Ok(vec![ColumnChange::SetComment { name, comment }]);
    }
    let mut changes = vec![ColumnChange::SetType {
        name: name.clone(),
        data_type: Type::parse(lexer)?,
    }];
    if lexer.consume_keywords("COMMENT") {
        changes.push(ColumnChange::SetComment {
            name: name.clone(),
            comment: lexer.parse_string()?,
        });
    }
    if new_name != name {
        changes.push(ColumnChange::Rename { name, new_name });
    }
    Ok(changes)
}

fn parse_column_name(lexer: &mut Lexer) -> Result<String> {
    let name = lexer.parse_identifier()?;
    if lexer.is_next_symbol('.') {
        bail!(
            Unsupported,
            "a field of {} cannot be altered on its own; to add or retype one, use ALTER COLUMN with the column's whole new type; to rename or drop one, upload the rows again with `overwrite_schema`",
            format_name(&name)
        );
    }
    Ok(name)
}

/// Parses comma-separated items, with or without parentheses.
fn parse_list<T>(
    lexer: &mut Lexer,
    parse_item: impl FnMut(&mut Lexer) -> Result<T>,
) -> Result<Vec<T>> {
    if lexer.is_next_symbol('(') {
        parse_parenthesized_list(lexer, parse_item)
    } else {
        lexer.parse_comma_separated(parse_item)
    }
}
