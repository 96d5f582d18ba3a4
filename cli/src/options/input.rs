//! The options that select an upload's input, and the part of it that is new.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use tunnel_client::{ChangedFilePolicy, CursorOptions, InputSpec};
use tunnel_types::Result;
use tunnel_types::units::parse_duration;

const INPUT_HEADING: &str = "Input";
const INCREMENTAL_HEADING: &str = "Incremental loads";

#[derive(Args)]
pub(crate) struct InputArgs {
    /// Reads this bash command's output instead of PATH, and commits only if every step and pipeline stage exits with 0
    #[arg(long, value_name = "COMMAND", help_heading = INPUT_HEADING)]
    exec: Option<String>,
    /// The database's table or view to read
    #[arg(long, value_name = "[SCHEMA.]NAME", help_heading = INPUT_HEADING)]
    table: Option<String>,
    /// The database query whose rows to read, in a read-only transaction
    #[arg(long, value_name = "SQL", help_heading = INPUT_HEADING)]
    query: Option<String>,
    /// Stores each row's file name, relative to the directory or pattern, in this STRING column
    #[arg(long, value_name = "COL", help_heading = INPUT_HEADING)]
    pub(crate) source_column: Option<String>,

    /// Loads only the files that the table has no record of, and commits their records with the rows
    #[arg(long, help_heading = INCREMENTAL_HEADING)]
    pub(crate) new_files: bool,
    /// What --new-files does with a loaded file whose content has changed
    #[arg(long, value_name = "fail|skip|reload", default_value = "fail", help_heading = INCREMENTAL_HEADING)]
    pub(crate) changed_files: ChangedFilePolicy,
    /// With --new-files, leaves files that were modified within this time, such as 5m, to a later run
    #[arg(long, value_name = "TIME", value_parser = parse_duration, help_heading = INCREMENTAL_HEADING)]
    pub(crate) min_age: Option<Duration>,
    /// Loads only the database's rows above this column's stored high-water mark, and commits the new mark with the rows
    #[arg(long, value_name = "COL", help_heading = INCREMENTAL_HEADING)]
    cursor: Option<String>,
    /// With a key, also reads this far below the mark, for transactions that commit out of order. Defaults to 1h for a time or a date, and 1000 for a number. Without a key, 0 turns off the search for late rows
    #[arg(long, value_name = "TIME|N", help_heading = INCREMENTAL_HEADING)]
    lookback: Option<String>,
    /// Stores the mark under this name, so that it survives a change of the URL or the query
    #[arg(long, value_name = "NAME", help_heading = INCREMENTAL_HEADING)]
    cursor_name: Option<String>,
}

impl InputArgs {
    pub(crate) fn to_spec(&self, paths: Vec<PathBuf>) -> Result<InputSpec> {
        InputSpec::from_parameters(
            paths,
            self.exec.clone(),
            self.table.clone(),
            self.query.clone(),
        )
    }

    pub(crate) fn to_cursor_options(&self) -> Result<Option<CursorOptions>> {
        CursorOptions::from_parameters(
            self.cursor.clone(),
            self.lookback.as_deref(),
            self.cursor_name.clone(),
        )
    }
}
