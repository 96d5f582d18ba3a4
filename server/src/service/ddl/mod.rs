//! Executes SQL statements: DDL, SHOW, DESC, and a SELECT that maps to a download.

mod changes;
pub(crate) mod parser;
mod queries;
mod result;
pub(crate) mod statement;
mod tables;

use std::sync::Arc;

use tunnel_runtime::{MemoryPool, MemoryReservation, cpu};
use tunnel_table::{Catalog, Table, attach_table};
use tunnel_types::limits::MIB;
use tunnel_types::{Error, Result, TableName, bail};

use crate::auth::Caller;
use crate::service::download::DownloadService;
use crate::service::download::lease::LeaseManager;
use parser::{Dialect, MAX_SQL_BYTES, parse_statements_in};
pub(crate) use result::StatementResult;
use statement::Statement;

/// No further statement of a request runs once its results exceed this size.
const MAX_RESULT_BYTES: usize = 16 * MIB;
/// A request whose text and results are smaller than this never waits for memory.
const MIN_RESERVED_BYTES: usize = 64 << 10;
/// The memory of the tokens and statements of each byte of SQL text, at worst.
const PARSED_BYTES_PER_BYTE: usize = 64;
/// The capacity of the pool for statements, and of the pool for results.
const POOL_MIB: u32 = 64;

/// The memory of one request's results.
#[derive(Default)]
struct ResultMemory {
    total_bytes: usize,
    reserved_bytes: usize,
    reservations: Vec<MemoryReservation>,
}

impl ResultMemory {
    /// Accounts for the results so far. It is called before a statement, so that one that ran is
    /// never reported as failed.
    fn reserve_results(&mut self, pool: &MemoryPool) -> Result<()> {
        if self.total_bytes > MAX_RESULT_BYTES {
            bail!(
                Limit,
                "the results of the earlier statements exceed the limit of {} MiB for one request; send this statement and the later ones separately",
                MAX_RESULT_BYTES / MIB
            );
        }
        let unreserved_bytes = self.total_bytes - self.reserved_bytes;
        if unreserved_bytes >= MIN_RESERVED_BYTES {
            let Some(reservation) = pool.try_reserve(unreserved_bytes) else {
                bail!(
                    Limit,
                    "the server is at its limit of {POOL_MIB} MiB of unsent SQL results; send this statement and the later ones separately"
                );
            };
            self.reservations.push(reservation);
            self.reserved_bytes = self.total_bytes;
        }
        Ok(())
    }
}

/// Authorizes, executes and audits SQL statements.
pub(crate) struct DdlService {
    catalog: Arc<Catalog>,
    downloads: Arc<DownloadService>,
    leases: Arc<LeaseManager>,
    /// Bounds the memory for rewriting files.
    write_memory_pool: Arc<MemoryPool>,
    statement_pool: MemoryPool,
    /// Nothing waits for this pool, because a client decides how long its results are held.
    result_pool: MemoryPool,
}

impl DdlService {
    pub(crate) fn new(
        catalog: Arc<Catalog>,
        downloads: Arc<DownloadService>,
        leases: Arc<LeaseManager>,
        write_memory_pool: Arc<MemoryPool>,
    ) -> Self {
        Self {
            catalog,
            downloads,
            leases,
            write_memory_pool,
            statement_pool: MemoryPool::new(POOL_MIB),
            result_pool: MemoryPool::new(POOL_MIB),
        }
    }

    /// Returns the result of each statement in `sql`, up to and including the first failure.
    ///
    /// # Errors
    ///
    /// Returns a syntax error, or `Unsupported` for a statement that needs a query engine, before
    /// any statement runs. If there is only one statement, also returns its error.
    pub(crate) async fn execute_sql(
        &self,
        caller: &Caller,
        sql: &str,
        default_project: &str,
    ) -> Result<impl Iterator<Item = Result<StatementResult>> + use<>> {
        let (statements, _statement_reservation) = self
            .parse_sql(sql, default_project, Dialect::Tunnel)
            .await?;
        let statement_count = statements.len();
        let add_position = |error: Error, index: usize| match statement_count {
            1 => error,
            _ => error.with_context(format!("statement {} of {statement_count}", index + 1)),
        };
        for (index, statement) in statements.iter().enumerate() {
            if let Statement::Unsupported { table } = statement {
                let error =
                    queries::build_unsupported_query_error(&self.catalog, caller, table.as_ref())
                        .await;
                return Err(add_position(error, index));
            }
        }
        let mut results = Vec::new();
        let mut memory = ResultMemory::default();
        for (index, statement) in statements.into_iter().enumerate() {
            let result = match memory.reserve_results(&self.result_pool) {
                Ok(()) => Box::pin(self.execute_statement(caller, statement)).await,
                Err(error) => Err(error),
            };
            match result {
                Ok(result) => {
                    memory.total_bytes += result.estimate_size_bytes();
                    results.push(Ok(result));
                }
                Err(error) if statement_count == 1 => return Err(error),
                Err(error) => {
                    results.push(Err(add_position(error, index)));
                    break;
                }
            }
        }
        // The closure owns the reservations, so they last until the results are sent.
        Ok(results.into_iter().inspect(move |_| {
            let _ = &memory;
        }))
    }

    /// Returns the statements of `sql`, and the reservation to hold for as long as they exist.
    pub(crate) async fn parse_sql(
        &self,
        sql: &str,
        default_project: &str,
        dialect: Dialect,
    ) -> Result<(Vec<Statement>, Option<MemoryReservation>)> {
        let parsed_bytes = PARSED_BYTES_PER_BYTE * sql.len();
        // The parser rejects a longer text before it allocates anything.
        if parsed_bytes < MIN_RESERVED_BYTES || sql.len() > MAX_SQL_BYTES {
            return Ok((parse_statements_in(sql, default_project, dialect)?, None));
        }
        let reservation = self.statement_pool.reserve(parsed_bytes).await?;
        let sql = sql.to_owned();
        let default_project = default_project.to_owned();
        let parse = move || parse_statements_in(&sql, &default_project, dialect);
        Ok((cpu::spawn(parse).await?, Some(reservation)))
    }

    /// Binds `name` to the existing Delta table at `location`.
    ///
    /// # Errors
    ///
    /// Returns `Denied` unless the caller has `admin:*.*`, or an error of [`attach_table`].
    pub(crate) async fn attach_table(
        &self,
        caller: &Caller,
        name: &TableName,
        location: &str,
    ) -> Result<Table> {
        caller.require_global_admin()?;
        let table = attach_table(&self.catalog, name, location).await?;
        caller.log_audit_event("attach table", name, table.log.url());
        Ok(table)
    }

    /// Authorizes, executes and audits one statement.
    pub(crate) async fn execute_statement(
        &self,
        caller: &Caller,
        statement: Statement,
    ) -> Result<StatementResult> {
        let catalog = &*self.catalog;
        match statement {
            Statement::CreateTable {
                name,
                mut schema,
                primary_key,
                store,
                mut properties,
                if_not_exists,
            } => {
                tables::apply_primary_key(&primary_key, &mut schema, &mut properties)?;
                tables::create_table(
                    catalog,
                    caller,
                    &name,
                    schema,
                    &store,
                    &properties,
                    if_not_exists,
                )
                .await
            }
            Statement::DropTable { name, if_exists } => {
                tables::drop_table(catalog, caller, &name, if_exists).await
            }
            Statement::UndropTable { name } => {
                tables::undrop_table(catalog, &self.leases, caller, &name).await
            }
            Statement::RenameTable { name, new_name } => {
                tables::rename_table(catalog, caller, &name, &new_name).await
            }
            Statement::TruncateTable { name, targets } => {
                changes::truncate_table(catalog, caller, &name, &targets).await
            }
            Statement::Delete { name, filter } => {
                let memory_pool = &self.write_memory_pool;
                changes::delete_rows(catalog, memory_pool, caller, &name, filter).await
            }
            Statement::SetProperties { name, properties } => {
                changes::set_properties(catalog, caller, &name, &properties).await
            }
            Statement::SetComment { name, comment } => {
                changes::set_comment(catalog, caller, &name, &comment).await
            }
            Statement::AddColumns {
                name,
                columns,
                if_not_exists,
            } => changes::add_columns(catalog, caller, &name, columns, if_not_exists).await,
            Statement::AlterColumns { name, changes } => {
                let memory_pool = &self.write_memory_pool;
                changes::alter_columns(catalog, memory_pool, caller, &name, &changes).await
            }
            Statement::AddPartitions {
                name,
                targets,
                if_not_exists,
            } => changes::add_partitions(catalog, caller, &name, &targets, if_not_exists).await,
            Statement::DropPartitions {
                name,
                targets,
                if_exists,
            } => changes::drop_partitions(catalog, caller, &name, &targets, if_exists).await,
            Statement::ShowProjects => queries::show_projects(catalog, caller).await,
            Statement::ShowTables { project } => {
                queries::show_tables(catalog, caller, &project).await
            }
            Statement::ShowPartitions { name } => {
                queries::show_partitions(catalog, caller, &name).await
            }
            Statement::ShowProperties { name } => {
                queries::show_properties(catalog, caller, &name).await
            }
            Statement::Describe { name } => queries::describe_columns(catalog, caller, &name).await,
            Statement::Select(query) => {
                queries::select_rows(catalog, &self.downloads, caller, query).await
            }
            Statement::Unsupported { table } => {
                Err(queries::build_unsupported_query_error(catalog, caller, table.as_ref()).await)
            }
        }
    }
}
