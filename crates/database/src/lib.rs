//! PostgreSQL and MySQL connections: a table or a query as an upload's source, PostgreSQL as a
//! download's sink, and keyset pagination of a user's SELECT statement.

mod address;
mod connection;
mod cursor;
mod mysql;
mod postgres;
mod query;
mod reader;
mod source;
mod spool;
mod tls;

pub use address::{DatabaseAddress, is_database_url, redact_password};
pub use cursor::CursorValue;
pub use mysql::fuzzing::{decode_mysql_value, quote_mysql_table_name};
pub use postgres::copy_in::{
    CopyEncoder, EncodedRows, RejectedValue, TableWriteOptions, TableWriter, fuzz_text_encoders,
};
pub use postgres::copy_out::fuzzing::{decode_copy_rows, quote_postgres_table_name};
pub use query::{KeysetQuery, PAGE_ROW_COUNT, ResultColumn};
pub use reader::{KeysetReader, Row};
pub use source::cursor_range::{CursorRange, CursorSummary};
pub use source::input::{DatabaseInput, Selection};
pub use source::relation::{CursorKind, SourceColumn, SourceIdentity};
pub use source::snapshot::DatabaseSnapshot;
pub use spool::SpooledValues;
