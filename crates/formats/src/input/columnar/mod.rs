//! Inputs that declare their column types: Arrow, Avro and Parquet.

pub(super) mod arrow;
mod arrow_limits;
pub(super) mod avro;
mod avro_blocks;
mod avro_schema;
mod converter;
mod cursor;
mod errors;
mod list_views;
mod pandas_index;
pub(super) mod parquet;
mod parquet_file;
mod parquet_reader;
mod parquet_schema;
mod passthrough;
mod row_group_info;
pub(super) mod typed_batches;
