//! Finds the table that a user's text names.

use tokio_postgres::Client;
use tokio_postgres::types::Type;
use tunnel_types::Result;

use super::session::convert_error;
use super::sql::{parse_table_name, quote_identifier};

/// Returns the quoted name of the table that `name` means in SQL, or else of the one that has
/// exactly this name, or else `None`.
///
/// # Errors
///
/// `Invalid` if `name` is malformed, or the database's error.
pub(super) async fn find_table_name(client: &Client, name: &str) -> Result<Option<String>> {
    let sql_name = parse_table_name(name)?;
    let exact_parts: Vec<_> = name.splitn(2, '.').map(quote_identifier).collect();
    for candidate in [sql_name, exact_parts.join("."), quote_identifier(name)] {
        let row = client
            .query_typed_one(
                "SELECT pg_catalog.to_regclass($1) IS NOT NULL",
                &[(&candidate, Type::TEXT)],
            )
            .await
            .map_err(convert_error)?;
        if row.try_get(0).map_err(convert_error)? {
            return Ok(Some(candidate));
        }
    }
    Ok(None)
}
