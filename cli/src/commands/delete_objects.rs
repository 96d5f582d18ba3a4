//! `tunnel delete-objects`.

use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args, ValueEnum};
use indicatif::DecimalBytes;
use serde_json::{Value, json};
use tunnel_bulk::delete::{
    DeleteError, DeleteOptions, DeleteSummary, KeyFile, KeyFormat, KeyQuery, KeySource,
    delete_objects,
};
use tunnel_jobs::{Job, JobState};
use tunnel_types::{error, format_name};

use crate::context::Context;
use crate::exit::{CommandResult, Failure};
use crate::jobs::{JobOutput, JobRequest, build_object_job_identity, run_job};
use crate::output::console::Console;
use crate::output::text::{format_count, format_lines};

#[derive(Clone, Copy, ValueEnum)]
enum KeyFormatChoice {
    Lines,
    Nul,
    Csv,
    Parquet,
    Inventory,
}

impl From<KeyFormatChoice> for KeyFormat {
    fn from(choice: KeyFormatChoice) -> Self {
        match choice {
            KeyFormatChoice::Lines => Self::Lines,
            KeyFormatChoice::Nul => Self::Nul,
            KeyFormatChoice::Csv => Self::Csv,
            KeyFormatChoice::Parquet => Self::Parquet,
            KeyFormatChoice::Inventory => Self::Inventory,
        }
    }
}

#[derive(Args)]
#[command(group = ArgGroup::new("key_source"))]
pub(crate) struct DeleteObjects {
    /// s3://BUCKET/PREFIX/. Nothing outside it is deleted
    url: String,
    /// Deletes the objects. Without it, this is a dry run
    #[arg(long)]
    yes: bool,
    /// The maximum number of keys to delete per second. By default, as many as the store accepts
    #[arg(long, value_name = "N")]
    rate: Option<u64>,
    /// In a versioned bucket, permanently deletes every version
    #[arg(long)]
    all_versions: bool,
    /// The CSV file for keys that were not deleted. Defaults to one in the history directory
    #[arg(long, value_name = "FILE")]
    failed_file: Option<PathBuf>,
    /// Starts from the beginning instead of resuming an unfinished run of the same command
    #[arg(long)]
    restart: bool,

    /// Deletes only the keys in this file, s3:// object or S3 Inventory manifest.json; - is standard input
    #[arg(long, value_name = "FILE", group = "key_source", help_heading = "Keys")]
    keys_from: Option<PathBuf>,
    /// The format of --keys-from. Defaults to that of the file name, or else lines
    #[arg(
        long,
        value_enum,
        value_name = "FORMAT",
        requires = "keys_from",
        help_heading = "Keys"
    )]
    keys_format: Option<KeyFormatChoice>,
    /// Deletes only the keys that --query selects from postgres://USER@HOST/DB or mysql://USER@HOST/DB.
    /// The password is in the URL or in TUNNEL_DB_PASSWORD
    #[arg(long, value_name = "URL", group = "key_source", requires_all = ["query", "cursor", "key"], help_heading = "Keys")]
    from_db: Option<String>,
    /// A SELECT statement without pagination
    #[arg(long, value_name = "SQL", requires = "from_db", help_heading = "Keys")]
    query: Option<String>,
    /// The query's column to paginate by, such as a primary key
    #[arg(long, value_name = "COL", requires = "from_db", help_heading = "Keys")]
    cursor: Option<String>,
    /// The column that contains the keys. For a file, defaults to "key"
    #[arg(
        long,
        value_name = "COL",
        requires = "key_source",
        help_heading = "Keys"
    )]
    key: Option<String>,
    /// Prepended to each key from the file or database
    #[arg(
        long,
        value_name = "TEXT",
        requires = "key_source",
        help_heading = "Keys"
    )]
    key_prefix: Option<String>,

    /// Allows the URL to be a whole bucket
    #[arg(long, help_heading = "Safeguards")]
    whole_bucket: bool,
    /// Allows objects that belong to a Delta table or a Tunnel store
    #[arg(long, help_heading = "Safeguards")]
    including_tables: bool,
    /// Continues even if none of a sample of the keys exists
    #[arg(long, help_heading = "Safeguards")]
    even_if_absent: bool,
    /// Continues even if the store rejects all of the first 5,000 keys
    #[arg(long, help_heading = "Safeguards")]
    even_if_denied: bool,
}

impl DeleteObjects {
    pub(super) async fn run(&self, context: &Context) -> CommandResult {
        let console = &context.console;
        let identity = build_object_job_identity(context);
        let options = self.build_options(
            console,
            find_dry_run_key_count(context, &identity.arguments),
        );
        options.validate()?;
        let request = JobRequest {
            identity,
            restart: self.restart,
            resumable: options.is_resumable(),
            requires_journal: self.yes && self.failed_file.is_none(),
        };
        let output = run_job(context, request, async |job| {
            let deletion = delete_objects(&self.url, &DeleteOptions { job, ..options })
                .await
                .map_err(|error| self.convert_error(error))?;
            Ok(JobOutput {
                summary: self.format_summary(&deletion),
                value: deletion,
            })
        })
        .await?;

        let deletion = output.value;
        let result = self.build_json(&deletion, console.elapsed_seconds());
        console.print_summary(&result, &output.summary);
        if !self.yes && !console.is_json() {
            let lines = deletion.sample_keys.iter().map(|key| format!("  {key}"));
            console.write_stdout(&format_lines(lines))?;
        }
        let Some(failed_file) = &deletion.failed_file else {
            return Ok(());
        };
        console.reserve_stdout();
        Err(Failure {
            error: error!(
                Storage,
                "{} not deleted; fix the cause, and pass {} to `keys_from`, with no `key_prefix`",
                format_count(deletion.failed_count, "key"),
                format_name(failed_file.display())
            ),
            is_partial: true,
        })
    }

    fn build_options(&self, console: &Console, expected_key_count: Option<u64>) -> DeleteOptions {
        DeleteOptions {
            key_source: self.build_key_source(),
            key_prefix: self.key_prefix.clone().unwrap_or_default(),
            confirmed: self.yes,
            all_versions: self.all_versions,
            max_keys_per_second: self.rate,
            allow_whole_bucket: self.whole_bucket,
            allow_tables: self.including_tables,
            allow_absent: self.even_if_absent,
            allow_denied: self.even_if_denied,
            failed_file: self.failed_file.clone(),
            expected_key_count,
            render_message: Some(console.create_message_renderer()),
            job: Job::default(),
        }
    }

    fn build_key_source(&self) -> KeySource {
        if let Some(path) = &self.keys_from {
            KeySource::File(KeyFile {
                path: path.clone(),
                format: self.keys_format.map(Into::into),
                column: self.key.clone(),
            })
        } else if let Some(url) = &self.from_db {
            KeySource::Database(KeyQuery {
                url: url.clone(),
                password: std::env::var("TUNNEL_DB_PASSWORD").ok(),
                query: self.query.clone().unwrap_or_default(),
                cursor_column: self.cursor.clone().unwrap_or_default(),
                key_column: self.key.clone().unwrap_or_default(),
            })
        } else {
            KeySource::Listing
        }
    }

    fn convert_error(&self, DeleteError { error, summary }: DeleteError) -> Failure {
        if !self.yes || summary.key_count == 0 {
            return error.into();
        }
        let keys = format_count(summary.key_count, "key");
        let message = format!("{error}, after at least {keys} had been deleted");
        Failure {
            error: error.with_message(message),
            is_partial: true,
        }
    }

    fn build_json(&self, deletion: &DeleteSummary, elapsed_seconds: f64) -> Value {
        json!({
            "folder": self.url,
            "dry_run": !self.yes,
            "keys": deletion.key_count,
            "deleted": if self.yes { deletion.key_count } else { 0 },
            "bytes": deletion.size_bytes,
            "failed": deletion.failed_count,
            "failed_file": deletion.failed_file.as_deref().map(Path::to_string_lossy),
            "versioned": deletion.is_versioned,
            "samples": deletion.sample_keys,
            "seconds": elapsed_seconds,
        })
    }

    fn format_summary(&self, deletion: &DeleteSummary) -> String {
        let action = if self.yes {
            "deleted"
        } else {
            "dry run: --yes would delete"
        };
        let noun = if self.all_versions { "version" } else { "key" };
        let mut summary = format!("{action} {}", format_count(deletion.key_count, noun));
        if let Some(size_bytes) = deletion.size_bytes {
            summary += &format!(" ({})", DecimalBytes(size_bytes));
        }
        summary += &format!(" in {}", self.url);
        if deletion.failed_count > 0 {
            summary += &format!(", and not {} more", deletion.failed_count);
        }
        summary
    }
}

/// Returns the key count of this command's latest dry run, the only source of a listing's length.
fn find_dry_run_key_count(context: &Context, arguments: &[String]) -> Option<u64> {
    let history = context.locate_history().ok()?;
    let arguments = match &context.resumed_job {
        Some(job) => &job.arguments,
        None => arguments,
    };
    let dry_run_arguments = arguments.iter().filter(|argument| *argument != "--yes");
    let dry_run = history
        .find_job(None, |job| {
            job.state == JobState::Done && job.arguments.iter().eq(dry_run_arguments.clone())
        })
        .ok()?;
    let summary: DeleteSummary = history.load_state(&dry_run)?;
    Some(summary.processed_count())
}
