//! Parses `CREATE TABLE`.

use tunnel_types::{Column, Lexer, Result, Schema, bail};

use super::cursor::{
    Cursor, parse_column, parse_column_attributes, parse_column_definition,
    parse_parenthesized_list, parse_properties,
};
use super::dialect::Dialect;
use crate::service::ddl::statement::Statement;

/// The clauses of MaxCompute's `CREATE TABLE` that have no equivalent.
const UNSUPPORTED_CLAUSES: &str =
    "AS,CLUSTERED BY,RANGE CLUSTERED BY,AUTO PARTITIONED BY,INTO,STORED,ROW FORMAT,LOCATION";

/// Parses what follows CREATE TABLE.
pub(super) fn parse_create_table(cursor: &mut Cursor) -> Result<Statement> {
    let if_not_exists = cursor.lexer.consume_keywords("IF NOT EXISTS");
    let name = cursor.parse_table_name()?;
    let dialect = cursor.dialect;
    if dialect.is_maxcompute() {
        cursor.reject_clauses("AS,LIKE", "CREATE TABLE")?;
    }
    let mut schema = Schema::default();
    let mut primary_key = Vec::new();
    parse_parenthesized_list(&mut cursor.lexer, |lexer| {
        parse_table_element(lexer, dialect, &mut schema.columns, &mut primary_key)
    })?;
    let mut store = String::new();
    let mut properties = Vec::new();
    loop {
        if cursor.lexer.consume_keywords("COMMENT") {
            schema.comment = cursor.lexer.parse_string()?;
        } else if cursor.lexer.consume_keywords("STORE") {
            store = cursor
                .lexer
                .parse_string()
                .or_else(|_| cursor.lexer.parse_identifier())?;
        } else if cursor.lexer.consume_keywords("PARTITIONED BY") {
            schema.partition_columns = parse_parenthesized_list(&mut cursor.lexer, |lexer| {
                parse_partition_column(lexer, dialect, &mut schema.columns)
            })?;
        } else if cursor.lexer.consume_keywords("TBLPROPERTIES") {
            properties.extend(parse_properties(&mut cursor.lexer)?);
        } else if cursor.lexer.consume_keywords("LIFECYCLE") {
            properties.push(cursor.parse_lifecycle()?);
        } else if !(dialect.is_maxcompute() && cursor.lexer.consume_keywords("STORED AS ALIORC")) {
            if dialect.is_maxcompute() {
                cursor.reject_clauses(UNSUPPORTED_CLAUSES, "CREATE TABLE")?;
            }
            return Ok(Statement::CreateTable {
                name,
                schema,
                primary_key,
                store,
                properties,
                if_not_exists,
            });
        }
    }
}

/// Parses `PRIMARY KEY (columns)`, or a column, which `PRIMARY KEY` may follow.
fn parse_table_element(
    lexer: &mut Lexer,
    dialect: Dialect,
    columns: &mut Vec<Column>,
    primary_key: &mut Vec<String>,
) -> Result<()> {
    let names = if lexer.consume_keywords("PRIMARY KEY") {
        parse_parenthesized_list(lexer, Lexer::parse_identifier)?
    } else {
        let column = columns.push_mut(parse_column(lexer, dialect)?);
        if !lexer.consume_keywords("PRIMARY KEY") {
            return Ok(());
        }
        parse_column_attributes(lexer, column)?;
        vec![column.name.clone()]
    };
    if !primary_key.is_empty() {
        bail!(
            Invalid,
            "a table has only one PRIMARY KEY; for a composite key, write PRIMARY KEY (a, b) after the columns"
        );
    }
    *primary_key = names;
    Ok(())
}

/// Parses an item of `PARTITIONED BY`, and returns its name. An item with a type is appended to
/// `columns`; a bare name refers to one that is already there.
fn parse_partition_column(
    lexer: &mut Lexer,
    dialect: Dialect,
    columns: &mut Vec<Column>,
) -> Result<String> {
    let name = lexer.parse_identifier()?;
    if !lexer.is_next_symbol(',') && !lexer.is_next_symbol(')') {
        columns.push(parse_column_definition(lexer, name.clone(), dialect)?);
    }
    Ok(name)
}
