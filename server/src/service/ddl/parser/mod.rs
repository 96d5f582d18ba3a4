//! Parses the SQL statements that Tunnel supports, in MaxCompute's and Spark's syntax.

mod alter;
mod create;
mod cursor;
mod delete;
mod dialect;
mod select;
#[cfg(test)]
mod tests;
mod unsupported;

use tunnel_types::limits::MIB;
use tunnel_types::{Lexer, Result, TableName, bail};

use super::statement::Statement;
use alter::parse_alter_table;
use create::parse_create_table;
use cursor::Cursor;
use delete::parse_delete;
pub(crate) use dialect::{Dialect, require_default_schema};
use select::parse_select;
use unsupported::parse_unsupported_statement;

/// The maximum size of the text of one request.
pub(super) const MAX_SQL_BYTES: usize = 2 * MIB;
const MAX_STATEMENT_COUNT: usize = 10_000;

/// Parses statements that are separated by semicolons. Unqualified table names are in `default_project`.
///
/// # Errors
///
/// Returns `Invalid` for a syntax error or if `sql` has no statement, `Unsupported` for a
/// `LIFECYCLE` clause or a predicate outside the grammar, `Limit` for more than 2 MiB or 10,000 statements, or the error for an invalid
/// name or type.
pub fn parse_statements(sql: &str, default_project: &str) -> Result<Vec<Statement>> {
    parse_statements_in(sql, default_project, Dialect::Tunnel)
}

/// Like [`parse_statements`], in `dialect`.
pub(crate) fn parse_statements_in(
    sql: &str,
    default_project: &str,
    dialect: Dialect,
) -> Result<Vec<Statement>> {
    if sql.len() > MAX_SQL_BYTES {
        bail!(
            Limit,
            "the SQL text has {} bytes, but the limit is {} MiB; split it into several requests",
            sql.len(),
            MAX_SQL_BYTES / MIB
        );
    }
    let sql = &*dialect.normalize_text(sql)?;
    let mut cursor = Cursor {
        sql,
        lexer: Lexer::new(sql)?,
        default_project,
        dialect,
    };
    let mut statements = Vec::new();
    while !cursor.lexer.is_at_end() {
        if cursor.lexer.consume_symbol(';') || cursor.consume_setting()? {
            continue;
        }
        if statements.len() == MAX_STATEMENT_COUNT {
            bail!(
                Limit,
                "the SQL text exceeds the limit of {MAX_STATEMENT_COUNT} statements; split it into several requests"
            );
        }
        statements.push(parse_statement(&mut cursor)?);
    }
    if statements.is_empty() {
        bail!(Invalid, "there is no statement; try \"SHOW TABLES\"");
    }
    Ok(statements)
}

/// Parses one statement and its terminator.
fn parse_statement(cursor: &mut Cursor) -> Result<Statement> {
    let statement = if cursor.lexer.consume_keywords("CREATE TABLE") {
        parse_create_table(cursor)?
    } else if cursor.lexer.consume_keywords("DROP TABLE") {
        let if_exists = cursor.lexer.consume_keywords("IF EXISTS");
        let name = cursor.parse_table_name()?;
        Statement::DropTable { name, if_exists }
    } else if cursor.lexer.consume_keywords("UNDROP TABLE") {
        let name = cursor.parse_table_name()?;
        Statement::UndropTable { name }
    } else if cursor.consume_any_keywords(&["TRUNCATE TABLE", "TRUNCATE"]) {
        parse_truncate_table(cursor)?
    } else if cursor.lexer.consume_keywords("ALTER TABLE") {
        parse_alter_table(cursor)?
    } else if cursor.lexer.consume_keywords("SHOW PROJECTS") {
        Statement::ShowProjects
    } else if cursor.lexer.consume_keywords("SHOW TABLES") {
        parse_show_tables(cursor)?
    } else if cursor.lexer.consume_keywords("SHOW PARTITIONS") {
        let name = cursor.parse_table_name()?;
        Statement::ShowPartitions { name }
    } else if cursor.lexer.consume_keywords("SHOW TBLPROPERTIES") {
        let name = cursor.parse_table_name()?;
        Statement::ShowProperties { name }
    } else if cursor.consume_any_keywords(&["DESC", "DESCRIBE"]) {
        let name = cursor.parse_table_name()?;
        Statement::Describe { name }
    } else if cursor.lexer.consume_keywords("SELECT") {
        return parse_select(cursor);
    } else if cursor.lexer.consume_keywords("DELETE") {
        return parse_delete(cursor);
    } else {
        return parse_unsupported_statement(cursor);
    };
    if !cursor.consume_terminator() {
        return Err(cursor.lexer.build_syntax_error("\";\" or the end"));
    }
    Ok(statement)
}

fn parse_truncate_table(cursor: &mut Cursor) -> Result<Statement> {
    let name = cursor.parse_table_name()?;
    let targets = if cursor.is_at_terminator() {
        vec![name.clone().into()]
    } else {
        cursor.parse_partition_clauses(&name)?
    };
    Ok(Statement::TruncateTable { name, targets })
}

fn parse_show_tables(cursor: &mut Cursor) -> Result<Statement> {
    let project = if cursor.consume_any_keywords(&["IN", "FROM"]) {
        cursor.lexer.parse_identifier()?
    } else {
        cursor.default_project.into()
    };
    // A placeholder table name validates and normalizes the project name.
    let project = TableName::new(&project, "any")?.project().into();
    Ok(Statement::ShowTables { project })
}
