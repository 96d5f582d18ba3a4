//! The parser's state, and the parts of the grammar that several statements share.

use tunnel_table::Snapshot;
use tunnel_types::{
    Column, Lexer, PartitionSelector, PartitionTerm, Result, TableName, Target, Type, bail,
    quote_text,
};

use super::dialect::{Dialect, require_default_schema};

/// The unconsumed part of one request's SQL text.
pub(super) struct Cursor<'a> {
    pub(super) sql: &'a str,
    pub(super) lexer: Lexer,
    pub(super) default_project: &'a str,
    pub(super) dialect: Dialect,
}

impl Cursor<'_> {
    pub(super) fn consume_terminator(&mut self) -> bool {
        self.lexer.is_at_end() || self.lexer.consume_symbol(';')
    }

    pub(super) fn consume_any_keywords(&mut self, alternatives: &[&str]) -> bool {
        alternatives
            .iter()
            .any(|keywords| self.lexer.consume_keywords(keywords))
    }

    pub(super) fn is_at_terminator(&self) -> bool {
        self.lexer.is_at_end() || self.lexer.is_next_symbol(';')
    }

    /// Consumes one of the comma-separated `keywords`.
    pub(super) fn consume_listed_keyword(&mut self, keywords: &str) -> bool {
        keywords
            .split(',')
            .any(|keyword| self.lexer.consume_keywords(keyword))
    }

    pub(super) fn parse_table_name(&mut self) -> Result<TableName> {
        self.parse_table_name_in(self.default_project)
    }

    /// Parses a table name, which is in `project` unless it names another.
    pub(super) fn parse_table_name_in(&mut self, project: &str) -> Result<TableName> {
        let first_part = self.lexer.parse_identifier()?;
        if !self.lexer.consume_symbol('.') {
            return TableName::new(project, &first_part);
        }
        let second_part = self.lexer.parse_identifier()?;
        match self.dialect {
            Dialect::MaxCompute { .. } if self.lexer.consume_symbol('.') => {
                require_default_schema(&second_part)?;
                TableName::new(&first_part, &self.lexer.parse_identifier()?)
            }
            Dialect::MaxCompute { uses_schemas: true } => {
                require_default_schema(&first_part)?;
                TableName::new(project, &second_part)
            }
            _ => TableName::new(&first_part, &second_part),
        }
    }

    /// Consumes a `SET` statement of MaxCompute's dialect. Only those about schemas have an effect.
    pub(super) fn consume_setting(&mut self) -> Result<bool> {
        if !self.dialect.is_maxcompute() || !self.lexer.consume_keywords("SET") {
            return Ok(false);
        }
        let key = parse_property_key(&mut self.lexer)?;
        self.lexer.expect_symbol('=')?;
        let start_offset = self.lexer.get_next_offset();
        while !self.is_at_terminator() {
            self.lexer.skip_token();
        }
        let value = self.sql[start_offset..self.lexer.get_next_offset()].trim();
        self.dialect.apply_setting(&key, value)?;
        Ok(true)
    }

    /// Parses the days that follow `LIFECYCLE`, and returns the property that records them.
    pub(super) fn parse_lifecycle(&mut self) -> Result<(String, Option<String>)> {
        if !self.dialect.is_maxcompute() {
            bail!(
                Unsupported,
                "Tunnel never deletes rows by age; remove LIFECYCLE, and drop old partitions explicitly"
            );
        }
        let day_count: u32 = self.lexer.parse_integer()?;
        let name = Snapshot::LIFECYCLE_PROPERTY.into();
        Ok((name, Some(day_count.to_string())))
    }

    /// Fails with `Unsupported` if one of the comma-separated `clauses` comes next.
    pub(super) fn reject_clauses(&self, clauses: &str, statement: &str) -> Result<()> {
        let is_next = |clause: &&str| self.lexer.is_next_keywords(clause);
        match clauses.split(',').find(is_next) {
            Some(clause) => bail!(
                Unsupported,
                "{}: {statement} with {clause} is not supported",
                self.lexer.format_next_position()
            ),
            None => Ok(()),
        }
    }

    /// Parses one or more `PARTITION (...)` clauses, with optional commas between them.
    pub(super) fn parse_partition_clauses(&mut self, table: &TableName) -> Result<Vec<Target>> {
        let mut targets = Vec::new();
        while self.lexer.consume_keywords("PARTITION") {
            targets.push(Target {
                table: table.clone(),
                partition: parse_parenthesized_list(&mut self.lexer, parse_partition_term)?,
            });
            self.lexer.consume_symbol(',');
        }
        if targets.is_empty() {
            return Err(self.lexer.build_syntax_error("PARTITION"));
        }
        Ok(targets)
    }
}

pub(super) fn parse_parenthesized_list<T>(
    lexer: &mut Lexer,
    parse_item: impl FnMut(&mut Lexer) -> Result<T>,
) -> Result<Vec<T>> {
    lexer.expect_symbol('(')?;
    let items = lexer.parse_comma_separated(parse_item)?;
    lexer.expect_symbol(')')?;
    Ok(items)
}

pub(super) fn parse_column(lexer: &mut Lexer, dialect: Dialect) -> Result<Column> {
    let name = lexer.parse_identifier()?;
    parse_column_definition(lexer, name, dialect)
}

/// Parses the type and the attributes that follow a column's name.
pub(super) fn parse_column_definition(
    lexer: &mut Lexer,
    name: String,
    dialect: Dialect,
) -> Result<Column> {
    let mut column = Column::new(name, Type::STRING);
    column.is_json = dialect.is_maxcompute() && lexer.consume_keywords("JSON");
    if !column.is_json {
        column.data_type = Type::parse(lexer)?;
    }
    parse_column_attributes(lexer, &mut column)?;
    Ok(column)
}

/// Parses any number of `NOT NULL`, `NULL` and `COMMENT` clauses.
pub(super) fn parse_column_attributes(lexer: &mut Lexer, column: &mut Column) -> Result<()> {
    loop {
        if lexer.consume_keywords("NOT NULL") {
            column.nullable = false;
        } else if lexer.consume_keywords("COMMENT") {
            column.comment = lexer.parse_string()?;
        } else if !lexer.consume_keywords("NULL") {
            return Ok(());
        }
    }
}

/// Parses `column = literal` or `column IS NULL`.
pub(super) fn parse_partition_term(lexer: &mut Lexer) -> Result<PartitionTerm> {
    let column = lexer.parse_identifier()?;
    let value = if lexer.consume_keywords("IS NULL") {
        None
    } else {
        lexer.expect_symbol('=')?;
        lexer.parse_literal()?
    };
    Ok(PartitionTerm {
        column,
        selector: PartitionSelector::Equals(value),
    })
}

/// Parses `('key' = 'value', ...)`. A number or a boolean needs no quotes.
pub(super) fn parse_properties(lexer: &mut Lexer) -> Result<Vec<(String, Option<String>)>> {
    parse_parenthesized_list(lexer, |lexer| {
        let key = parse_property_key(lexer)?;
        lexer.expect_symbol('=')?;
        let Some(value) = lexer.parse_literal()? else {
            bail!(
                Invalid,
                "the property {} cannot be NULL; use UNSET TBLPROPERTIES to remove it",
                quote_text(&key)
            );
        };
        Ok((key, Some(value)))
    })
}

/// Parses a quoted string, or names that are joined by dots.
pub(super) fn parse_property_key(lexer: &mut Lexer) -> Result<String> {
    if let Ok(key) = lexer.parse_string() {
        return Ok(key);
    }
    let mut segments = vec![lexer.parse_identifier()?];
    while lexer.consume_symbol('.') {
        segments.push(lexer.parse_identifier()?);
    }
    Ok(segments.join("."))
}
