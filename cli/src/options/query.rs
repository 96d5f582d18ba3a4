//! The options that select the version and the rows of a download.

use clap::Args;
use tunnel_client::{DownloadQuery, VersionRef};
use tunnel_types::text::time::parse_epoch_millis;
use tunnel_types::{Error, ErrorKind, Result};

#[derive(Args)]
#[group(id = "query", multiple = true)]
pub(crate) struct QueryArgs {
    /// Selects the rows for which this SQL condition is true, such as "amount > 0 AND city = 'Porto'"
    #[arg(long = "where", value_name = "PREDICATE")]
    predicate: Option<String>,
    /// Reads this version of the table. Defaults to the latest
    #[arg(long, value_name = "N")]
    version: Option<u64>,
    /// Reads the version that was current at this time, such as "2025-01-31 17:45:00". UTC, unless it has an offset
    #[arg(long, value_name = "TIME", value_parser = parse_epoch_millis)]
    as_of: Option<i64>,
    /// Selects the rows that were added after version N. With @ID, fails unless that is the table's id
    #[arg(long, value_name = "N[@ID]")]
    since_version: Option<VersionRef>,
    /// With --since-version, also selects removed rows, and adds the columns _change_type and _commit_version
    #[arg(long)]
    changes: bool,
}

impl QueryArgs {
    pub(crate) fn is_incremental(&self) -> bool {
        self.since_version.is_some()
    }

    /// The predicate is parsed here, since clap would repeat all of its text in an error.
    pub(crate) fn to_query(&self) -> Result<DownloadQuery> {
        let predicate = self.predicate.as_deref().map(str::parse).transpose();
        // An unsupported construct is a usage error, like a syntax error.
        let predicate = predicate.map_err(|error: Error| match error.kind() {
            ErrorKind::Unsupported => error.with_kind(ErrorKind::Invalid),
            _ => error,
        })?;
        Ok(DownloadQuery {
            version: self.version,
            as_of_millis: self.as_of,
            since_version: self.since_version.clone(),
            changes: self.changes,
            predicate,
            ..DownloadQuery::default()
        })
    }
}
