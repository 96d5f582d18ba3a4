//! Reads a query's result in pages, and reconnects after transient errors.

use std::time::Duration;

use tunnel_runtime::Backoff;
use tunnel_types::{Error, Result};

use crate::address::DatabaseAddress;
use crate::connection::Connection;
use crate::cursor::CursorValue;
use crate::query::{KeysetQuery, RowFilter, RowVisitor};
use crate::spool::{SpoolWriter, SpooledValues};

const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

/// One row of a [`KeysetQuery`].
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// The value column as bytes. It is empty for NULL.
    pub value: Vec<u8>,
    /// The cursor column, or `None` for NULL.
    pub cursor: Option<CursorValue>,
}

/// Runs a [`KeysetQuery`] as a series of short, read-only statements.
///
/// The first statement opens the connection, and a failure to open it is not retried. After that,
/// a statement that fails with a transient error is retried on a new connection for a minute.
pub struct KeysetReader {
    address: DatabaseAddress,
    query: KeysetQuery,
    connection: Option<Connection>,
    has_connected: bool,
}

impl KeysetReader {
    /// Creates a reader without connecting.
    pub fn new(address: DatabaseAddress, query: KeysetQuery) -> Self {
        Self {
            address,
            query,
            connection: None,
            has_connected: false,
        }
    }

    /// Returns up to [`PAGE_ROW_COUNT`](crate::PAGE_ROW_COUNT) rows in cursor order: those after
    /// `start_after`, or the first ones. Rows with a NULL cursor are excluded.
    ///
    /// # Errors
    ///
    /// `Invalid` if the query or one of its columns is rejected, `Unauthenticated` or `Tls` if the
    /// connection is rejected, and `Unavailable` if the database cannot be reached.
    pub async fn fetch_page(&mut self, start_after: Option<&CursorValue>) -> Result<Vec<Row>> {
        self.fetch_rows(RowFilter::PageAfter(start_after)).await
    }

    /// Returns the row with the greatest cursor value.
    ///
    /// # Errors
    ///
    /// The same as [`Self::fetch_page`].
    pub async fn fetch_last_row(&mut self) -> Result<Option<Row>> {
        Ok(self.fetch_rows(RowFilter::Last).await?.pop())
    }

    /// Returns the values of all rows whose cursor equals `cursor`, or is NULL for `None`.
    ///
    /// Their number is unbounded. They are spooled so that a slow consumer does not keep the
    /// statement open.
    ///
    /// # Errors
    ///
    /// The same as [`Self::fetch_page`], and `Storage` if the temporary file cannot be written.
    pub async fn fetch_values_at(&mut self, cursor: Option<&CursorValue>) -> Result<SpooledValues> {
        let filter = RowFilter::EqualTo(cursor);
        let mut backoff = Backoff::new(RETRY_TIMEOUT);
        loop {
            let mut spool = SpoolWriter::new();
            let mut write_value = |value: &[u8], _| spool.write_value(value);
            match self.run_statement(filter, &mut write_value).await {
                Ok(()) => return spool.finish(),
                Err(error) => self.wait_before_retry(&mut backoff, error).await?,
            }
        }
    }

    async fn fetch_rows(&mut self, filter: RowFilter<'_>) -> Result<Vec<Row>> {
        let mut backoff = Backoff::new(RETRY_TIMEOUT);
        loop {
            let mut rows = Vec::new();
            let mut push_row = |value: &[u8], cursor| {
                rows.push(Row {
                    value: value.to_vec(),
                    cursor,
                });
                Ok(())
            };
            match self.run_statement(filter, &mut push_row).await {
                Ok(()) => return Ok(rows),
                Err(error) => self.wait_before_retry(&mut backoff, error).await?,
            }
        }
    }

    /// Keeps the connection only if the statement succeeds.
    async fn run_statement(
        &mut self,
        filter: RowFilter<'_>,
        visit_row: RowVisitor<'_>,
    ) -> Result<()> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => Connection::open(&self.address, &self.query).await?,
        };
        self.has_connected = true;
        connection.visit_rows(filter, visit_row).await?;
        self.connection = Some(connection);
        Ok(())
    }

    async fn wait_before_retry(&self, backoff: &mut Backoff, error: Error) -> Result<()> {
        let DatabaseAddress { host, port, .. } = &self.address;
        let error = error.with_context(format!("the database at {host}:{port}"));
        if self.has_connected {
            backoff.wait(error).await
        } else {
            Err(error)
        }
    }
}
