//! A connection to either engine, prepared for one query.
//!
//! A pooler may hand the server's session to another client after any transaction. Each statement
//! therefore runs in its own read-only transaction, and changes no session setting. A connection
//! must be dropped after an error, which leaves the transaction open.

use tunnel_types::Result;

use crate::address::{DatabaseAddress, Engine};
use crate::mysql::MySqlConnection;
use crate::postgres::keyset::PostgresConnection;
use crate::query::{KeysetEngine, KeysetQuery, RowFilter, RowVisitor, StatementTemplate};

pub(crate) struct Connection {
    engine: Box<dyn KeysetEngine>,
    template: StatementTemplate,
}

impl Connection {
    /// Connects, and resolves the columns of `query`.
    pub(crate) async fn open(address: &DatabaseAddress, query: &KeysetQuery) -> Result<Self> {
        let mut engine: Box<dyn KeysetEngine> = match address.engine {
            Engine::Postgres => Box::new(PostgresConnection::open(address).await?),
            Engine::MySql => Box::new(MySqlConnection::open(address).await?),
        };
        engine.begin_transaction().await?;
        let template = engine.prepare_template(query).await?;
        engine.roll_back_transaction().await?;
        Ok(Self { engine, template })
    }

    pub(crate) async fn visit_rows(
        &mut self,
        filter: RowFilter<'_>,
        visit_row: RowVisitor<'_>,
    ) -> Result<()> {
        let statement = self.template.build_statement(filter);
        self.engine.begin_transaction().await?;
        self.engine
            .visit_rows(&statement, filter.bound_value(), visit_row)
            .await?;
        self.engine.roll_back_transaction().await
    }
}
