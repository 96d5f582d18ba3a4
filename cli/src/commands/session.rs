//! `tunnel session`.

use clap::{ArgGroup, Args, Subcommand};
use serde_json::{Value, json};
use tunnel_client::json::add_merge_counts;
use tunnel_client::{
    Blocks, Client, CommitOptions, DownloadSession, SessionId, SessionOptions, UploadState,
    VersionRef, v1,
};
use tunnel_jobs::format_timestamp;
use tunnel_proto::decode_target;
use tunnel_types::{Error, ErrorKind, Result, bail};

use super::table::optional_string_to_json;
use crate::context::Context;
use crate::exit::CommandResult;
use crate::options::query::QueryArgs;
use crate::options::upsert::UpsertArgs;
use crate::options::write_mode::WriteModeArgs;
use crate::output::console::Console;
use crate::output::merge_counts::format_merge_counts;
use crate::output::text::{format_count, format_json_fields, format_json_table};

#[derive(Subcommand)]
pub(crate) enum Session {
    /// Opens a session, and prints only its id
    Create(Box<CreateSession>),
    /// Commits a session's blocks to its table atomically. Idempotent
    Commit(CommitSession),
    /// Shows a session's state and blocks
    Show { id: SessionId },
    /// Ends a session. The blocks of an upload are deleted
    Abort { id: SessionId },
    /// Lists the open upload or download sessions
    List {
        /// Lists the open download sessions instead
        #[arg(long)]
        download: bool,
    },
}

impl Session {
    pub(super) async fn run(self, context: &Context) -> CommandResult {
        let console = &context.console;
        context
            .run_with_client(async |client| {
                match self {
                    Self::Create(command) => command.run(client, context).await?,
                    Self::Commit(command) => command.run(client, console).await?,
                    Self::Show { id } => show_session(client, console, id).await?,
                    Self::Abort { id } => abort_session(client, console, id).await?,
                    Self::List { download: false } => list_uploads(client, console).await?,
                    Self::List { download: true } => list_downloads(client, console).await?,
                }
                Ok(())
            })
            .await
    }
}

#[derive(Args)]
#[command(mut_group("query", |group| group.requires("download")))]
pub(crate) struct CreateSession {
    /// [project.]table[/k=v,k=v]
    target: String,
    #[command(flatten)]
    write_mode: WriteModeArgs,
    #[command(flatten)]
    upsert: UpsertArgs,
    /// Opens a download session, which pins one version for all its readers
    #[arg(long, conflicts_with_all = ["overwrite", "label", "key", "order_by", "delete_where", "update_columns"])]
    download: bool,
    #[command(flatten)]
    query: QueryArgs,
}

impl CreateSession {
    async fn run(self, client: &Client, context: &Context) -> Result<()> {
        let console = &context.console;
        let target = context.parse_target(&self.target)?;
        if self.download {
            let session = client
                .create_download(&target, self.query.to_query()?)
                .await?;
            return console.print_result(&download_to_json(&session), || {
                format!("{}\n", session.id())
            });
        }
        let upsert = self.upsert.to_options();
        let options = SessionOptions {
            upsert: upsert.find_set_parameter().map(|_| upsert),
            ..self.write_mode.to_options()
        };
        let session = client.create_upload(&target, &options).await?;
        let result = json!({
            "session": session.id(),
            "kind": "upload",
            "target": session.target().to_string(),
        });
        console.print_result(&result, || format!("{}\n", session.id()))
    }
}

#[derive(Args)]
#[command(group = ArgGroup::new("block_selection").required(true))]
pub(crate) struct CommitSession {
    id: SessionId,
    /// The ids of the blocks to commit, such as 0-7,9
    #[arg(long, value_name = "IDS", value_parser = Blocks::parse_ids, group = "block_selection")]
    blocks: Option<Blocks>,
    /// Commits every block. Requires that all shards have finished, or --expect-rows
    #[arg(long, group = "block_selection")]
    all: bool,
    /// Fails unless the blocks contain exactly N rows
    #[arg(long, value_name = "N")]
    expect_rows: Option<u64>,
    /// Discards blocks that were written but are not listed
    #[arg(long)]
    discard_unnamed: bool,
    /// Allows an overwrite with no rows
    #[arg(long)]
    allow_empty: bool,
    /// Commits only if the table is still at version N, and has this ID. Otherwise the session fails
    #[arg(long, value_name = "N[@ID]")]
    if_version: Option<VersionRef>,
}

impl CommitSession {
    async fn run(self, client: &Client, console: &Console) -> Result<()> {
        let session = client.attach_upload(self.id).await?;
        let options = CommitOptions {
            expect_rows: self.expect_rows,
            discard_unnamed: self.discard_unnamed,
            allow_empty: self.allow_empty,
            if_version: self.if_version,
            ..CommitOptions::default()
        };
        let blocks = self.blocks.unwrap_or(Blocks::All);
        let commit = session.commit(blocks, &options).await?;

        let target = session.target().to_string();
        let contents = format!(
            "{} in {}",
            format_count(commit.rows, "row"),
            format_count(commit.blocks, "block")
        );
        let mut summary = if commit.duplicate {
            format!("{target} already has the {contents} under this label, so nothing was added")
        } else {
            format!(
                "committed {contents} to {target}, as version {}",
                commit.version
            )
        };
        if let Some(counts) = format_merge_counts(&commit) {
            summary = format!("{summary}; {counts}");
        }
        let mut result = json!({
            "session": self.id,
            "target": target,
            "version": commit.version,
            "rows": commit.rows,
            "blocks": commit.blocks,
            "bytes": commit.bytes,
            "duplicate": commit.duplicate,
        });
        add_merge_counts(&mut result, &commit);
        console.print_summary(&result, &summary);
        Ok(())
    }
}

enum AnySession {
    Upload(Box<v1::Upload>),
    Download(DownloadSession),
    DamagedUpload(Error),
    DamagedDownload(Error),
}

async fn find_session(client: &Client, id: SessionId) -> Result<AnySession> {
    match client.get_upload_status(id).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) if error.kind() == ErrorKind::Damaged => {
            return Ok(AnySession::DamagedUpload(error));
        }
        result => return result.map(|upload| AnySession::Upload(upload.into())),
    }
    match client.attach_download(id).await {
        Err(error) if error.kind() == ErrorKind::NotFound => bail!(
            NotFound,
            "there is no session {id}; check the id and the server. A small upload has no session, and only its table's history lists its id"
        ),
        Err(error) if error.kind() == ErrorKind::Damaged => Ok(AnySession::DamagedDownload(error)),
        result => result.map(AnySession::Download),
    }
}

async fn show_session(client: &Client, console: &Console, id: SessionId) -> Result<()> {
    match find_session(client, id).await? {
        AnySession::DamagedUpload(error) | AnySession::DamagedDownload(error) => Err(error),
        AnySession::Download(session) => {
            let result = download_to_json(&session);
            console.print_result(&result, || format_json_fields(&result))
        }
        AnySession::Upload(upload) => {
            let row_count: u64 = upload.blocks.iter().map(|block| block.rows).sum();
            let mut result = upload_to_json(&upload, console)?;
            result["rows"] = row_count.into();
            result["blocks"] = upload.blocks.iter().map(block_to_json).collect();
            console.print_result(&result, || {
                let keys = ["block", "attempt", "sealed", "rows", "bytes"];
                let blocks = format_json_table(&result["blocks"], &keys);
                format!("{}\n{blocks}", format_json_fields(&result))
            })
        }
    }
}

async fn abort_session(client: &Client, console: &Console, id: SessionId) -> Result<()> {
    // An abort is also how a session with a corrupt record is discarded.
    match find_session(client, id).await? {
        AnySession::Upload(_) | AnySession::DamagedUpload(_) => client.abort_upload(id).await?,
        AnySession::Download(_) | AnySession::DamagedDownload(_) => {
            client.close_download(id).await?
        }
    }
    console.print_summary(
        &json!({"session": id, "state": "aborted"}),
        &format!("ended session {id}"),
    );
    Ok(())
}

async fn list_uploads(client: &Client, console: &Console) -> Result<()> {
    let uploads = client.list_open_uploads().await?;
    let result = uploads
        .iter()
        .map(|upload| upload_to_json(upload, console))
        .collect::<Result<Value>>()?;
    console.print_result(&result, || {
        format_json_table(
            &result,
            &["session", "target", "mode", "label", "expires_at"],
        )
    })
}

async fn list_downloads(client: &Client, console: &Console) -> Result<()> {
    let to_json = |download: v1::OpenDownload| {
        Ok(json!({
            "session": download.session,
            "kind": "download",
            "target": decode_target(download.target)?.to_string(),
            "version": download.version,
            "user": optional_string_to_json(&download.user),
            "renewed_at": format_timestamp(download.renewed_at),
        }))
    };
    let downloads = client.list_open_downloads().await?;
    let result = downloads
        .into_iter()
        .map(to_json)
        .collect::<Result<Value>>()?;
    console.print_result(&result, || {
        format_json_table(
            &result,
            &["session", "target", "version", "user", "renewed_at"],
        )
    })
}

/// Formats a protobuf enum value such as `MODE_OVERWRITE_ALL` as `overwrite-all`.
fn format_enum_name(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix)
        .to_lowercase()
        .replace('_', "-")
}

fn upload_to_json(upload: &v1::Upload, console: &Console) -> Result<Value> {
    let is_open = upload.state() == UploadState::Open;
    Ok(json!({
        "session": upload.session,
        "kind": "upload",
        "target": decode_target(upload.target.clone())?.to_string(),
        "mode": format_enum_name(upload.mode().as_str_name(), "MODE_"),
        "key": upload.upsert.as_ref().map(|upsert| &upsert.key),
        "label": optional_string_to_json(&upload.label),
        "state": format_enum_name(upload.state().as_str_name(), "UPLOAD_STATE_"),
        "expires_at": is_open.then(|| format_timestamp(upload.expires_at)),
        "version": upload.committed.map(|commit| commit.version),
        "failure": optional_string_to_json(&console.render_message(&upload.failure)),
    }))
}

fn block_to_json(block: &v1::Block) -> Value {
    json!({
        "block": block.block,
        "attempt": block.attempt,
        "sealed": block.sealed,
        "rows": block.rows,
        "bytes": block.bytes,
    })
}

fn download_to_json(session: &DownloadSession) -> Value {
    json!({
        "session": session.id(),
        "kind": "download",
        "target": session.target().to_string(),
        "version": session.version(),
        "table_id": session.table_id(),
        "rows": session.rows(),
    })
}
