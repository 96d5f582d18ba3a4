//! Keyset pagination. Cursor values are transmitted as text and cast back to the column's type.

use std::pin::pin;

use async_trait::async_trait;
use futures::TryStreamExt;
use tokio_postgres::Client;
use tokio_postgres::types::Type;
use tunnel_types::Result;

use super::session::{Session, connect, convert_error, run_command};
use super::sql::quote_identifier;
use super::subquery::{fetch_column_names, validate_subquery};
use crate::address::DatabaseAddress;
use crate::cursor::CursorValue;
use crate::query::{KeysetEngine, KeysetQuery, RowVisitor, StatementTemplate};

const BEGIN_TRANSACTION: &str = concat!(
    "BEGIN READ ONLY;",
    // These make the text form of every cursor value round-trip exactly.
    "SET LOCAL extra_float_digits = 3; SET LOCAL DateStyle = ISO;",
    // A merge join scans the joined table from its start for every page, as slowly as OFFSET.
    "SET LOCAL enable_mergejoin = off",
);

pub(crate) struct PostgresConnection {
    client: Session,
}

impl PostgresConnection {
    pub(crate) async fn open(address: &DatabaseAddress) -> Result<Self> {
        let client = connect(address).await?;
        Ok(Self { client })
    }
}

#[async_trait]
impl KeysetEngine for PostgresConnection {
    async fn begin_transaction(&mut self) -> Result<()> {
        run_command(&self.client, BEGIN_TRANSACTION).await
    }

    async fn roll_back_transaction(&mut self) -> Result<()> {
        run_command(&self.client, "ROLLBACK").await
    }

    async fn prepare_template(&mut self, query: &KeysetQuery) -> Result<StatementTemplate> {
        prepare_template(&self.client, query).await
    }

    async fn visit_rows(
        &mut self,
        statement: &str,
        parameter: Option<&CursorValue>,
        visit_row: RowVisitor<'_>,
    ) -> Result<()> {
        let parameter = match parameter {
            Some(CursorValue::Bytes(text)) => str::from_utf8(text).ok(),
            _ => None,
        };
        let rows = self
            .client
            .query_typed_raw(statement, parameter.map(|text| (text, Type::TEXT)))
            .await
            .map_err(convert_error)?;
        let mut rows = pin!(rows);
        while let Some(row) = rows.try_next().await.map_err(convert_error)? {
            let value: Option<&[u8]> = row.try_get(0).map_err(convert_error)?;
            let cursor_text: Option<&str> = row.try_get(1).map_err(convert_error)?;
            let cursor = cursor_text.map(|text| CursorValue::Bytes(text.into()));
            visit_row(value.unwrap_or_default(), cursor)?;
        }
        Ok(())
    }
}

async fn prepare_template(client: &Client, query: &KeysetQuery) -> Result<StatementTemplate> {
    let subquery = query.to_subquery();
    validate_subquery(client, &subquery).await?;
    let names = fetch_column_names(client, &subquery).await?;
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let value_name = names[query.value_column.find_index(&names)?];
    let cursor_name = names[query.cursor_column.find_index(&names)?];
    let mut value = format!("q.{}", quote_identifier(value_name));
    if fetch_type_name(client, &subquery, &value).await? != r#""pg_catalog"."bytea""# {
        value = format!("convert_to({value}::text, 'UTF8')");
    }
    let cursor = format!("q.{}", quote_identifier(cursor_name));
    let cursor_type = fetch_type_name(client, &subquery, &cursor).await?;
    Ok(StatementTemplate {
        select: format!("SELECT {value}, {cursor}::text FROM {subquery}"),
        cursor,
        placeholder: format!("CAST($1::text AS {cursor_type})"),
    })
}

/// Returns the quoted, qualified type of `column`. COALESCE reduces a domain to its base type.
async fn fetch_type_name(client: &Client, subquery: &str, column: &str) -> Result<String> {
    let statement = format!(
        "SELECT n.nspname::text, t.typname::text FROM pg_catalog.pg_type t \
         JOIN pg_catalog.pg_namespace n ON n.oid = t.typnamespace \
         WHERE t.oid = pg_typeof(COALESCE((SELECT {column} FROM {subquery} LIMIT 0), NULL))::oid"
    );
    let row = client
        .query_typed_one(&statement, &[])
        .await
        .map_err(convert_error)?;
    let schema = quote_identifier(row.try_get(0).map_err(convert_error)?);
    let name = quote_identifier(row.try_get(1).map_err(convert_error)?);
    Ok(format!("{schema}.{name}"))
}
