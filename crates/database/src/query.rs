//! The SQL of keyset pagination that both engines share.

use async_trait::async_trait;
use tunnel_types::{Error, Result, error, format_name, quote_text};

use crate::cursor::CursorValue;

/// The maximum number of rows in a page.
pub const PAGE_ROW_COUNT: usize = 10_000;

/// A column of a query's result, as the user named it.
#[derive(Clone, Debug)]
pub struct ResultColumn {
    /// The column's name. If no column matches exactly, case and a table qualifier are ignored.
    pub name: String,
    /// The parameter that supplied the name, for error messages.
    pub parameter: &'static str,
}

impl ResultColumn {
    pub(crate) fn find_index(&self, column_names: &[&str]) -> Result<usize> {
        let unqualified_name = self.name.rsplit('.').next().unwrap_or(&self.name);
        let exact_match = column_names.iter().position(|name| *name == self.name);
        let index = exact_match.or_else(|| {
            column_names
                .iter()
                .position(|name| name.eq_ignore_ascii_case(unqualified_name))
        });
        index.ok_or_else(|| {
            error!(
                Invalid,
                "`{}` {} is not among the query's columns ({}); add it to the SELECT list",
                self.parameter,
                quote_text(&self.name),
                format_name(column_names.join(", "))
            )
        })
    }
}

/// A SELECT statement, of which one column is read in the order of another.
#[derive(Clone, Debug)]
pub struct KeysetQuery {
    /// A SELECT statement without parameters or pagination.
    pub sql: String,
    /// The column to read.
    pub value_column: ResultColumn,
    /// The column to paginate by. It should be indexed.
    pub cursor_column: ResultColumn,
}

impl KeysetQuery {
    pub(crate) fn to_subquery(&self) -> String {
        format_subquery(&self.sql)
    }
}

/// Returns `sql` without its surrounding whitespace and its terminator.
pub(crate) fn trim_statement(sql: &str) -> &str {
    let is_terminator = |character: char| character == ';' || character.is_whitespace();
    sql.trim().trim_end_matches(is_terminator)
}

/// Returns `sql` as a subquery with the alias `q`. The line breaks keep a trailing SQL comment from
/// including the closing parenthesis.
pub(crate) fn format_subquery(sql: &str) -> String {
    format!("(\n{}\n) AS q", trim_statement(sql))
}

pub(crate) fn build_parameterized_query_error() -> Error {
    error!(
        Invalid,
        "the query has a bind parameter; write a plain SELECT with no pagination"
    )
}

/// The rows that one statement selects.
#[derive(Clone, Copy)]
pub(crate) enum RowFilter<'a> {
    /// The page after a cursor value, or the first page for `None`.
    PageAfter(Option<&'a CursorValue>),
    /// Every row with this cursor value, or with a NULL cursor for `None`.
    EqualTo(Option<&'a CursorValue>),
    /// The row with the greatest cursor value.
    Last,
}

impl<'a> RowFilter<'a> {
    /// Returns the value to bind to the statement's placeholder, if it has one.
    pub(crate) fn bound_value(self) -> Option<&'a CursorValue> {
        match self {
            Self::PageAfter(value) | Self::EqualTo(value) => value,
            Self::Last => None,
        }
    }
}

/// Receives each row's value, which is empty for NULL, and its cursor.
pub(crate) type RowVisitor<'a> =
    &'a mut (dyn FnMut(&[u8], Option<CursorValue>) -> Result<()> + Send);

/// What each engine implements for keyset pagination.
#[async_trait]
pub(crate) trait KeysetEngine: Send + Sync {
    /// Starts a read-only transaction.
    async fn begin_transaction(&mut self) -> Result<()>;

    /// Unlike COMMIT, this also reverts any setting that the user's query changed.
    async fn roll_back_transaction(&mut self) -> Result<()>;

    /// Resolves the columns of `query`.
    async fn prepare_template(&mut self, query: &KeysetQuery) -> Result<StatementTemplate>;

    /// Runs `statement`, with `parameter` bound to its placeholder if it has one.
    async fn visit_rows(
        &mut self,
        statement: &str,
        parameter: Option<&CursorValue>,
        visit_row: RowVisitor<'_>,
    ) -> Result<()>;
}

/// The engine-specific SQL fragments of a paginated statement.
pub(crate) struct StatementTemplate {
    /// `SELECT value, cursor FROM subquery`.
    pub(crate) select: String,
    /// The qualified and quoted cursor column.
    pub(crate) cursor: String,
    /// The expression that represents a bound cursor value.
    pub(crate) placeholder: String,
}

impl StatementTemplate {
    pub(crate) fn build_statement(&self, filter: RowFilter) -> String {
        let Self {
            select,
            cursor,
            placeholder,
        } = self;
        let condition = match filter {
            RowFilter::PageAfter(None) => {
                format!("IS NOT NULL ORDER BY {cursor} LIMIT {PAGE_ROW_COUNT}")
            }
            RowFilter::PageAfter(Some(_)) => {
                format!("> {placeholder} ORDER BY {cursor} LIMIT {PAGE_ROW_COUNT}")
            }
            RowFilter::EqualTo(None) => "IS NULL".to_owned(),
            RowFilter::EqualTo(Some(_)) => format!("= {placeholder}"),
            RowFilter::Last => format!("IS NOT NULL ORDER BY {cursor} DESC LIMIT 1"),
        };
        format!("{select} WHERE {cursor} {condition}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_column(name: &str) -> ResultColumn {
        ResultColumn {
            name: name.into(),
            parameter: "cursor",
        }
    }

    #[test]
    fn exact_column_name_takes_precedence() {
        let names = ["ID", "id", "path"];
        assert_eq!(make_column("id").find_index(&names), Ok(1));
        assert_eq!(make_column("photos.PATH").find_index(&names), Ok(2));
        let error = make_column("owner").find_index(&names).unwrap_err();
        assert!(error.message().starts_with("`cursor` \"owner\""));
        assert!(error.message().contains("(ID, id, path)"));
    }

    #[test]
    fn subquery_tolerates_terminators_and_trailing_comments() {
        for (sql, expected) in [
            (" SELECT 1 ; ;\n", "(\nSELECT 1\n) AS q"),
            ("SELECT 1 -- all", "(\nSELECT 1 -- all\n) AS q"),
        ] {
            let query = KeysetQuery {
                sql: sql.into(),
                value_column: make_column("a"),
                cursor_column: make_column("b"),
            };
            assert_eq!(query.to_subquery(), expected);
        }
    }

    #[test]
    fn statement_has_a_placeholder_exactly_when_a_value_is_bound() {
        let template = StatementTemplate {
            select: "S".into(),
            cursor: "c".into(),
            placeholder: "?".into(),
        };
        let value = Some(&CursorValue::Int(1));
        for (filter, expected) in [
            (
                RowFilter::PageAfter(None),
                "S WHERE c IS NOT NULL ORDER BY c LIMIT 10000",
            ),
            (
                RowFilter::PageAfter(value),
                "S WHERE c > ? ORDER BY c LIMIT 10000",
            ),
            (RowFilter::EqualTo(None), "S WHERE c IS NULL"),
            (RowFilter::EqualTo(value), "S WHERE c = ?"),
            (
                RowFilter::Last,
                "S WHERE c IS NOT NULL ORDER BY c DESC LIMIT 1",
            ),
        ] {
            assert_eq!(template.build_statement(filter), expected);
            assert_eq!(filter.bound_value().is_some(), expected.contains('?'));
        }
    }
}
