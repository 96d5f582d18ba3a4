//! `tunnel migrate table`.

use clap::{ArgGroup, Args};
use indicatif::DecimalBytes;
use serde_json::{Value, json};
use tunnel_client::{Client, v1};
use tunnel_jobs::{Job, format_timestamp};
use tunnel_types::units::parse_size;
use tunnel_types::{Error, Result, Target};

use crate::context::Context;
use crate::exit::CommandResult;
use crate::jobs::create_unrecorded_job;
use crate::output::console::Console;
use crate::output::text::{format_count, format_json_fields};

#[derive(Args)]
#[command(group(ArgGroup::new("action").required(true).args(["to", "status", "cancel"])))]
pub(crate) struct MigrateTable {
    /// [project.]table
    table: String,
    /// The destination store, by its --add-store name on the server; "home" is the server's home store
    #[arg(long, value_name = "STORE")]
    to: Option<String>,
    /// The maximum number of bytes to copy per second, such as 50MB
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with_all = ["status", "cancel"])]
    bandwidth: Option<u64>,
    /// Shows the progress of the table's latest move
    #[arg(long)]
    status: bool,
    /// Cancels a move before its switch, and deletes what it has copied
    #[arg(long)]
    cancel: bool,
}

impl MigrateTable {
    pub(super) async fn run(self, context: &Context) -> CommandResult {
        let console = &context.console;
        let target = context.parse_target(&self.table)?;
        context
            .run_with_client(async |client| {
                match &self.to {
                    Some(store) => self.move_table(client, context, &target, store).await?,
                    None if self.cancel => cancel_move(client, console, &target).await?,
                    None => {
                        let result = move_to_json(&client.get_move_status(&target).await?);
                        console.print_result(&result, || format_json_fields(&result))?;
                    }
                }
                Ok(())
            })
            .await
    }

    async fn move_table(
        &self,
        client: &Client,
        context: &Context,
        target: &Target,
        store: &str,
    ) -> Result<()> {
        let job = create_unrecorded_job(context)?;
        let status = client
            .move_table(target, store, self.bandwidth, &job)
            .await
            .map_err(add_resume_hint)?;
        let summary = if status.from_store == status.to_store {
            format!("{target} is in the store {store}, at {}", status.location)
        } else {
            context.console.print_notice(
                "point other engines to the new location; `tunnel vacuum` deletes the old copy once it is older than --retain",
            );
            format!(
                "moved {target} to the store {store}, at {}: {} ({})",
                status.location,
                format_count(status.files, "file"),
                DecimalBytes(status.bytes)
            )
        };
        context
            .console
            .print_summary(&move_to_json(&status), &summary);
        Ok(())
    }
}

fn add_resume_hint(error: Error) -> Error {
    if !Job::can_resume_after(&error) {
        return error;
    }
    let message = format!(
        "{error}. The table is intact; run the same command to resume, or pass `cancel` instead of `to`"
    );
    error.with_message(message)
}

async fn cancel_move(client: &Client, console: &Console, target: &Target) -> Result<()> {
    let status = client.cancel_move(target).await?;
    let summary = format!(
        "cancelled the move of {target} to {}, and deleted its copy",
        status.to_store
    );
    console.print_summary(&move_to_json(&status), &summary);
    Ok(())
}

fn move_to_json(status: &v1::Move) -> Value {
    let state = match status.state() {
        v1::MoveState::Copying => "copying",
        v1::MoveState::Switched => "switched",
        v1::MoveState::Cancelled => "cancelled",
    };
    json!({
        "table": status.table,
        "state": state,
        "from": status.from_store,
        "to": status.to_store,
        "location": status.location,
        "started": format_timestamp(status.started_at),
        "files": status.files,
        "files_copied": status.files_copied,
        "bytes": status.bytes,
        "bytes_copied": status.bytes_copied,
    })
}
