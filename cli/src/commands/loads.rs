//! `tunnel loads`.

use clap::Subcommand;
use serde_json::{Value, json};
use tunnel_client::{LoadRecord, describe_cursor};
use tunnel_types::quote_text;

use crate::context::Context;
use crate::exit::CommandResult;
use crate::output::text::{format_count, format_json_table, format_lines};

#[derive(Subcommand)]
pub(crate) enum Loads {
    /// Lists a table's load records, or the loaded files of one
    List {
        /// [project.]table
        table: String,
        /// The record whose files to list
        name: Option<String>,
    },
    /// Deletes a load record or some of its files, so that the next run loads that input again. The rows stay
    Forget {
        /// [project.]table
        table: String,
        /// The record's name, from `tunnel loads list`
        name: String,
        /// Forgets only this file: a local path, or a name from `tunnel loads list`. May be repeated
        #[arg(long = "file", value_name = "FILE")]
        files: Vec<String>,
    },
}

impl Loads {
    pub(super) async fn run(self, context: &Context) -> CommandResult {
        match self {
            Self::List { table, name } => match name {
                None => list_records(context, &table).await,
                Some(name) => list_files(context, &table, &name).await,
            },
            Self::Forget { table, name, files } => {
                forget_record(context, &table, &name, &files).await
            }
        }
    }
}

async fn list_records(context: &Context, table: &str) -> CommandResult {
    let table = context.parse_target(table)?;
    let records = context
        .run_with_client(async |client| Ok(client.list_load_records(&table).await?))
        .await?;
    let result: Value = records.iter().map(record_to_json).collect();
    Ok(context.console.print_result(&result, || {
        format_json_table(&result, &["name", "version", "source", "column", "value"])
    })?)
}

fn record_to_json(record: &LoadRecord) -> Value {
    let cursor = describe_cursor(&record.value);
    let cursor = cursor.as_ref();
    json!({
        "name": record.name,
        "version": record.version,
        "has_files": record.has_files,
        "source": cursor.map(|cursor| &cursor.source),
        "column": cursor.map(|cursor| &cursor.column),
        "value": cursor.map(|cursor| &cursor.value),
    })
}

async fn list_files(context: &Context, table: &str, name: &str) -> CommandResult {
    let table = context.parse_target(table)?;
    let files = context
        .run_with_client(async |client| Ok(client.list_loaded_files(&table, name).await?))
        .await?;
    Ok(context
        .console
        .print_result(&json!(files), || format_lines(&files))?)
}

/// Forgets the whole record if `files` is empty.
async fn forget_record(
    context: &Context,
    table: &str,
    name: &str,
    files: &[String],
) -> CommandResult {
    let table = context.parse_target(table)?;
    let version = context
        .run_with_client(async |client| {
            Ok(match files {
                [] => client.forget_load_record(&table, name).await?,
                _ => client.forget_loaded_files(&table, name, files).await?,
            })
        })
        .await?;
    let record = format!("the load record {}", quote_text(name));
    let subject = match files.len() {
        0 => record,
        count => format!("{} in {record}", format_count(count as u64, "file")),
    };
    context.console.print_summary(
        &json!({"table": table.to_string(), "name": name, "files": files, "version": version}),
        &format!("forgot {subject} of {table}, in version {version}"),
    );
    Ok(())
}
